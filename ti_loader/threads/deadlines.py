"""Puts a deadline on work that may never end, such as a request to a store that hangs.

A socket's timeout limits only one silence, while retries, a slow download and a search for credentials all add up.
So such work runs on a thread of its own, as a `TimedTask`, and the caller stops waiting when the time is up.
"""

import copy
import math
import os
import threading
import time
from collections.abc import Callable, Hashable

from ti_loader.threads import background
from ti_loader.threads.locks import fork_safe_lock

# The task that each thread runs. It cannot be passed along, since botocore's callbacks have no argument for it.
_this_thread = threading.local()
_lock = fork_safe_lock()


class TimedTask[T]:
    """Work that starts at once on its own thread, and that any number of threads can wait for until its deadline.

    Args:
        work: The function to run.
        seconds: How long it may take, counted from its start or from its last call of `note_progress`.
        late: The error that a waiting caller gets when the time is up.
        until: An earlier deadline, as a time of `time.monotonic`. The first call of `note_progress` lifts it.
    """

    def __init__(self, work: Callable[[], T], seconds: float, late: Exception, until: float = math.inf) -> None:
        self.started, self.seconds, self.late = time.monotonic(), seconds, late
        self.deadline = min(self.started + seconds, until)
        self._error: Exception | None = None
        self._done = threading.Event()
        background.start(lambda: self._run(work))

    def _run(self, work: Callable[[], T]) -> None:
        _this_thread.task = self
        try:
            self._value = work()
        except Exception as error:  # noqa: BLE001  # `result` raises it.
            self._error = error
        finally:
            _this_thread.task = None
            self._done.set()

    @property
    def is_over(self) -> bool:
        """Whether the work has ended or its deadline has passed."""
        return self._done.is_set() or time.monotonic() >= self.deadline

    def wait(self, until: float = math.inf) -> bool:
        """Wait for the work, but not past its deadline or `until`, and return whether it has ended."""
        while not self._done.is_set() and (left := min(until, self.deadline) - time.monotonic()) > 0:
            self._done.wait(left)
        return self._done.is_set()

    def result(self, until: float = math.inf) -> T:
        """Wait as `wait` does, then return the work's result or raise its error, or raise `late` if it has not ended.

        Each caller gets its own copy of an error, so that their tracebacks do not mix.
        """
        if not self.wait(until):
            raise copy.copy(self.late)
        if self._error is not None:
            raise copy.copy(self._error) from self._error
        return self._value


class SharedTasks[T]:
    """Runs one `TimedTask` for each key, so that concurrent callers share its result, its failure and its deadline."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running: dict[Hashable, TimedTask[T]] = {}

    def join(
        self, key: Hashable, work: Callable[[], T], late: Exception, since: float = -math.inf, until: float = math.inf
    ) -> TimedTask[T]:
        """Return the key's running task if it began at `since` or later, and otherwise start `work` as a new one."""
        key = os.getpid(), key  # A forked child has none of its parent's threads.

        def work_and_leave() -> T:
            try:
                return work()
            finally:
                with _lock:
                    if self._running.get(key) is _current_task():
                        del self._running[key]

        with _lock:
            task = self._running.get(key)
            if task is None or task.is_over or task.started < since:
                task = self._running[key] = TimedTask(work_and_leave, self.seconds, late, until)
            return task


def _current_task() -> TimedTask[object] | None:
    """Return the task that this thread is running, if any."""
    return getattr(_this_thread, "task", None)


def within[T](seconds: float, work: Callable[[], T], late: Exception) -> T:
    """Run work under a deadline and return its result. Inside a running task, that task's deadline applies instead."""
    return work() if _current_task() else TimedTask(work, seconds, late).result()


def seconds_left() -> float:
    """Return the time until the deadline of this thread's task, or infinity outside a task."""
    task = _current_task()
    return task.deadline - time.monotonic() if task else math.inf


def stop_if_late(**_: object) -> None:
    """Raise the timeout error if this thread's task is past its deadline, since nobody waits for it any more.

    It ignores keyword arguments, so that it can be a handler of botocore's events.
    """
    if (task := _current_task()) and task.is_over:
        raise task.late


def note_progress() -> None:
    """Restart the clock of this thread's task, so that a long download is not taken for a stalled one."""
    stop_if_late()
    if task := _current_task():
        task.deadline = time.monotonic() + task.seconds
