"""Whether a store is down. While it is, callers who have a cached answer do not ask it, and so do not wait."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ti_loader.errors import TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.storage.base import Store, no_answer
from ti_loader.threads.chores import Chore
from ti_loader.threads.deadlines import Flight

MAX_PROBES = 128  # A store that trickles its answers could otherwise take any number of threads.


class Outage:
    """Begins when a request fails or is slow while no other is answered. Any answer ends it.

    Attributes:
        ended: When the last outage ended. A request from before that may still hang, and is not worth waiting for.
    """

    def __init__(self, root: Store, refresh_seconds: float, timeout_seconds: float) -> None:
        self._root = root
        self._probing, self._timeout = Chore(min(1, max(0.25, refresh_seconds / 2))), timeout_seconds
        self._answered = self.ended = -math.inf
        self._probed: dict[int, bool] = {}  # By process, because a forked child has no thread that probes.
        self._probes = threading.Semaphore(MAX_PROBES)

    @property
    def is_on(self) -> bool:
        return os.getpid() in self._probed

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Wraps a request. A refusal is an answer too."""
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
        """A request that began at `asked` has had no answer."""
        if self._answered < asked and not self.is_on:
            self._probed[os.getpid()] = True
            self._probing.start(self._start_probe)

    def probe(self) -> bool:
        """Whether the store answers at all. The root is asked, since one name or namespace may fail alone."""
        asked = time.monotonic()
        with suppress(TILoaderError), self.asking():
            self._root.get(layout.MARK)
        return self._answered >= asked

    def _start_probe(self) -> None:
        """Ask again without waiting, since the last probe may hang long after the store is back."""

        def probe_and_leave() -> None:
            try:
                self.probe()
            finally:
                self._probes.release()

        if self.is_on and self._probes.acquire(blocking=False):
            Flight(probe_and_leave, self._timeout, no_answer(self._root.location, self._timeout))
