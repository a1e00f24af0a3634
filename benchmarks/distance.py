"""A proxy that holds each request back, in a process of its own so that it does not share the client's GIL."""

import multiprocessing
import time
from contextlib import contextmanager

from tests.support.servers import Proxy


def _serve(endpoint, seconds, pipe):
    with Proxy(endpoint) as proxy:
        proxy.fault = lambda _: time.sleep(seconds)
        pipe.send(proxy.url)
        pipe.recv()


@contextmanager
def delayed(endpoint, seconds):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(endpoint, seconds, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
