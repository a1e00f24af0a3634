import dataclasses
import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.formats.samples import A
from tests.support.servers import Reply, s3_error
from ti_loader import Embedding

FORK = multiprocessing.get_context("fork")
# A child's first full collection would walk and copy all that pytest has loaded. In 16 children at once that stops
# each for seconds, which counts against the registry's deadlines.
os.register_at_fork(after_in_child=gc.freeze)


def rows(registry, reference):
    return registry.get(reference).vectors[0]


def numbered(number):
    return torch.full((1, 8), float(number))


def number_of(embedding):
    return int(embedding.vectors[0][0, 0])


def raw(vectors):
    return vectors.numpy().tobytes()


def bytes_in(folder):
    found = []
    for path in Path(folder).rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):  # A background thread may have just removed it.
            found.append(path.read_bytes())
    return b"".join(found)


class Place(NamedTuple):
    location: Any
    bucket: Any

    def everything(self):
        """Every stored byte, read without ti_loader. It includes hidden files and old object versions."""
        return self.bucket.everything() if self.bucket else bytes_in(self.location)

    def read(self, key):
        if not self.bucket:
            return (self.location / key).read_bytes()
        return self.bucket.client.get_object(Bucket=self.bucket.name, Key=f"e/{key}")["Body"].read()

    def write(self, key, data):
        """Change the store by hand. None removes the key."""
        if not self.bucket:
            (self.location / key).write_bytes(data) if data else (self.location / key).unlink()
        elif data:
            self.bucket.put(f"e/{key}", data)
        else:
            self.bucket.client.delete_object(Bucket=self.bucket.name, Key=f"e/{key}")


def together(count, work):
    """What each of some threads that start at once returns or raises."""
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        calls = [pool.submit(lambda: (barrier.wait(), work())[1]) for _ in range(count)]
    return [call.exception() or call.result() for call in calls]


def eventually(is_true, seconds=30):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def elsewhere(work):
    """Do something in another process, which shares no cache in memory with this one."""
    (process := FORK.Process(target=work)).start()
    process.join()
    assert process.exitcode == 0


def killed_at(step, place, work):
    """Run `work` in a process that is killed after its request, or its flush to disk, of that number."""

    def in_child():
        calls, flush = itertools.count(1), os.fsync
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == step else flush(file)
        work()

    def kill(request):
        reply = place.bucket.proxy.forward(request)
        if next(requests) == step:
            process.kill()
        return reply

    process, requests = FORK.Process(target=in_child), itertools.count(1)
    if place.bucket:
        place.bucket.proxy.fault = kill
    process.start()
    process.join()
    if place.bucket:
        place.bucket.proxy.fault = lambda _: None
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


SECRETS = [raw(A), b"SECRET"]


def publish_secret(registry, name="a"):
    embedding = Embedding("SECRET-trigger", A, metadata={"who": "SECRET"}, source="/home/SECRET.pt")
    version = registry.publish(embedding, name, description="SECRET face", note="SECRET order")
    registry.set_alias(name, "prod", version, note="SECRET approved")


def traces(data):
    return [secret for secret in SECRETS if secret in data]


FAULTS = {
    "reply lost": lambda proxy, request: proxy.forward(request) and Reply(0),
    "request lost": lambda proxy, request: Reply(0),
    "409": lambda proxy, request: s3_error(409, "ConditionalRequestConflict"),
    "503": lambda proxy, request: s3_error(503, "SlowDown"),
    "cut short": lambda proxy, request: dataclasses.replace(proxy.forward(request), cut=True),
    "disk full": lambda proxy, request: s3_error(507, "XMinioStorageFull"),
}
