"""Running a job on another thread, at once.

`ThreadPoolExecutor` would queue it behind jobs that hang, and wait for those when the program exits.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from ti_loader.threads.locks import after_fork

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
IDLE_SECONDS = 2
_idle: list[SimpleQueue[Callable[[], object]]] = []  # The inbox of each thread that waits for a job.
after_fork(_idle.clear)


def start(job: Callable[[], object]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="ti_loader request", daemon=True).start()
    inbox.put(job)


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Start work, and give its result or its error to the running event loop."""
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
    while True:
        try:
            job = inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # Then `start` has just taken this inbox, and a job is on its way.
                _idle.remove(inbox)
                return
        else:
            job()
            del job  # It may hold vectors.
            _idle.append(inbox)
