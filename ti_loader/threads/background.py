"""Runs a job on another thread at once, reusing an idle thread if there is one.

`ThreadPoolExecutor` would queue the job behind others that hang, and would wait for those when the program exits.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from ti_loader.threads.locks import after_fork

if TYPE_CHECKING:
    import asyncio

IDLE_SECONDS = 2
_idle: list[SimpleQueue[Callable[[], object]]] = []  # The inbox of each thread that waits for a job.
after_fork(_idle.clear)


def start(job: Callable[[], object]) -> None:
    """Run a job on a daemon thread, without waiting for it."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="ti_loader request", daemon=True).start()
    inbox.put(job)


def in_thread[T](work: Callable[[], T]) -> "asyncio.Future[T]":
    """Start work on another thread, and return a future that the running event loop can await."""
    import asyncio

    result: Future[T] = Future()

    def job() -> None:
        result.set_running_or_notify_cancel()
        try:
            result.set_result(work())
        except Exception as error:  # noqa: BLE001  # Whoever awaits it gets it.
            result.set_exception(error)

    start(job)
    return asyncio.wrap_future(result)


def _serve(inbox: SimpleQueue[Callable[[], object]]) -> None:
    """Run the jobs that arrive in an inbox, and end the thread once none has come for `IDLE_SECONDS`."""
    while True:
        try:
            job = inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # Then `start` has just taken this inbox, and a job is on its way.
                _idle.remove(inbox)
                return
        else:
            job()
            del job  # An idle thread must not keep alive the vectors that its last job held.
            _idle.append(inbox)
