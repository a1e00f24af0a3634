"""Calls a method at intervals on a background thread."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue


class PeriodicCall:
    """Calls a method every `seconds`, until the object that the method belongs to is garbage-collected."""

    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, threading.TIMEOUT_MAX)
        self._claims: dict[int, object] = {}  # By process: a forked child has to start its own thread.

    def start(self, method: Callable[[], object]) -> None:
        """Start the thread that calls the method. This does nothing if this process has started it already."""
        if self._claims.setdefault(os.getpid(), claim := object()) is claim:
            dropped: SimpleQueue[object] = SimpleQueue()  # Unlike an Event, it is safe in the garbage collector.
            arguments = weakref.WeakMethod(method, dropped.put), dropped, self.seconds
            threading.Thread(target=_repeat, args=arguments, name="ti_loader periodic call", daemon=True).start()


def _repeat(method: Callable[[], Callable[[], object] | None], dropped: SimpleQueue[object], seconds: float) -> None:
    while True:
        with suppress(Empty):
            dropped.get(timeout=seconds)
            return
        if alive := method():
            alive()
        del alive  # Otherwise this thread would keep the object alive while it sleeps.
