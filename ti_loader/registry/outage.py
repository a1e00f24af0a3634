"""Tracks whether a store is down. While it is, callers who have a cached answer use that and do not wait."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ti_loader.errors import TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.storage.base import Store, no_answer
from ti_loader.threads.deadlines import TimedTask
from ti_loader.threads.periodic import PeriodicCall

MAX_PROBES = 128  # A store that trickles its answers could otherwise take any number of threads.


class OutageMonitor:
    """Knows whether a store is in an outage, and during one probes the store in the background.

    An outage begins when a request fails or is slow and no other request has been answered since it began. Any answer
    ends it.

    Attributes:
        ended: When the last outage ended. A request from before that may still hang, and is not worth waiting for.
    """

    def __init__(self, root: Store, refresh_seconds: float, timeout_seconds: float) -> None:
        self._root = root
        self._probing, self._timeout = PeriodicCall(min(1, max(0.25, refresh_seconds / 2))), timeout_seconds
        self._answered = self.ended = -math.inf
        # The processes in which an outage is on. A forked child has no thread that probes, so it starts without one.
        self._probed: dict[int, bool] = {}
        self._probes = threading.Semaphore(MAX_PROBES)

    @property
    def is_on(self) -> bool:
        return os.getpid() in self._probed

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Wrap a request to the store, to note its answer. An error such as "not found" counts as an answer."""
        try:
            yield
        except UnavailableError:
            raise
        except TILoaderError:
            self._note_answer()
            raise
        self._note_answer()

    def _note_answer(self) -> None:
        self._answered = time.monotonic()
        if self._probed.pop(os.getpid(), None):
            self.ended = self._answered

    def suspect(self, asked: float) -> None:
        """Report that a request which began at `asked` has had no answer. This may begin an outage."""
        if self._answered < asked and not self.is_on:
            self._probed[os.getpid()] = True
            self._probing.start(self._start_probe)

    def probe(self) -> bool:
        """Tell whether the store answers at all. The root is asked, since one name or namespace may fail alone."""
        asked = time.monotonic()
        with suppress(TILoaderError), self.asking():
            self._root.get(layout.MARK)
        return self._answered >= asked

    def _start_probe(self) -> None:
        """Start another probe without waiting for the last, which may hang long after the store is back."""

        def probe_and_leave() -> None:
            try:
                self.probe()
            finally:
                self._probes.release()

        if self.is_on and self._probes.acquire(blocking=False):
            TimedTask(probe_and_leave, self._timeout, no_answer(self._root.location, self._timeout))
