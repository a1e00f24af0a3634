"""Waiting for work that may never end.

A socket's timeout bounds one silence, not a request: retries, a slow trickle and a search for credentials all add up.
So such work runs on a thread of its own, and the caller stops waiting when its time is up.
"""

import copy
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from ti_loader.threads import background
from ti_loader.threads.locks import fork_safe_lock

T = TypeVar("T")
_this_thread = threading.local()  # Libraries call back into the work, and have no argument for its deadline.
_lock = fork_safe_lock()


class Flight(Generic[T]):
    """Work that starts at once, and that any number of threads can wait for.

    Args:
        work: What to do.
        seconds: How long it may take, from its start or from its last call of `note_progress`.
        late: The error for those who wait in vain.
        until: An earlier deadline, as a time of `time.monotonic`. It holds until the first progress.
    """

    def __init__(self, work: Callable[[], T], seconds: float, late: Exception, until: float = math.inf) -> None:
        self.started, self.seconds, self.late = time.monotonic(), seconds, late
        self.deadline = min(self.started + seconds, until)
        self._error: Exception | None = None
        self._done = threading.Event()
        background.start(lambda: self._run(work))

    def _run(self, work: Callable[[], T]) -> None:
        _this_thread.flight = self
        try:
            self._value = work()
        except Exception as error:  # noqa: BLE001  # `result` raises it.
            self._error = error
        finally:
            _this_thread.flight = None
            self._done.set()

    @property
    def is_over(self) -> bool:
        return self._done.is_set() or time.monotonic() >= self.deadline

    def wait(self, until: float = math.inf) -> bool:
        """Whether it ends by its deadline and by `until`, a time of `time.monotonic`."""
        while not self._done.is_set() and (left := min(until, self.deadline) - time.monotonic()) > 0:
            self._done.wait(left)
        return self._done.is_set()

    def result(self, until: float = math.inf) -> T:
        """What the work returned or raised. Each caller gets its own copy of an error, with its own traceback."""
        if not self.wait(until):
            raise copy.copy(self.late)
        if self._error is not None:
            raise copy.copy(self._error) from self._error
        return self._value


class Flights(Generic[T]):
    """One flight for each key, so that concurrent callers share its result, its failure and its deadline."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running: dict[Hashable, Flight[T]] = {}

    def join(
        self, key: Hashable, work: Callable[[], T], late: Exception, since: float = -math.inf, until: float = math.inf
    ) -> Flight[T]:
        """The key's flight. A new one starts unless one that began at `since` or later is under way."""
        key = os.getpid(), key  # A forked child has none of its parent's threads.

        def work_and_leave() -> T:
            try:
                return work()
            finally:
                with _lock:
                    if self._running.get(key) is _current():
                        del self._running[key]

        with _lock:
            flight = self._running.get(key)
            if flight is None or flight.is_over or flight.started < since:
                flight = self._running[key] = Flight(work_and_leave, self.seconds, late, until)
            return flight


def _current() -> Flight[Any] | None:
    return getattr(_this_thread, "flight", None)


def within(seconds: float, work: Callable[[], T], late: Exception) -> T:
    """Do work under a deadline. Work that is part of a flight already has that one's."""
    return work() if _current() else Flight(work, seconds, late).result()


def seconds_left() -> float:
    """How long the work on this thread may go on."""
    flight = _current()
    return flight.deadline - time.monotonic() if flight else math.inf


def stop_if_late(**_: object) -> None:
    """End work on this thread that nobody waits for any more."""
    if (flight := _current()) and flight.is_over:
        raise flight.late


def note_progress() -> None:
    """Give the work on this thread its whole time again, so that a long download is not taken for a stalled one."""
    stop_if_late()
    if flight := _current():
        flight.deadline = time.monotonic() + flight.seconds
