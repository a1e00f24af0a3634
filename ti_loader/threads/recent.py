"""A least-recently-used cache that threads can share and that survives a fork."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from ti_loader.threads.locks import after_fork


class Recent[T]:
    """A cache that keeps the `capacity` most recently used values."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self.renew_locks()
        _ALL.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle starts empty."""
        return Recent, (self.capacity,)

    def renew_locks(self) -> None:
        """Make new locks. A forked child needs them, because the threads that held the old ones do not exist in it."""
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        """Return a key's value and mark it as just used, or return None if it is not cached."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: T) -> None:
        self.update(key, lambda _: value)

    def update(self, key: Hashable, change: Callable[[T | None], T]) -> T:
        """Atomically replace a key's value by `change(old)`, and return the new value.

        All other keys wait meanwhile, so `change` must be quick.
        """
        with self._lock:
            value = self._values[key] = change(self._values.get(key))
            while len(self._values) > self.capacity:
                self._values.popitem(last=False)
            return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def items(self) -> list[tuple[Hashable, T]]:
        with self._lock:
            return list(self._values.items())

    def fetched(self, key: Hashable, fetch: Callable[[T | None], T], is_good: Callable[[T], bool] = bool) -> T:
        """Return a key's value. If it is missing or fails `is_good`, first replace it by `fetch(old)`.

        Each key has a lock of its own, so concurrent callers of one key share one fetch and other keys do not wait.
        """
        if (value := self.get(key)) is not None and is_good(value):
            return value
        with self._lock:
            turn = self._locks.setdefault(key, threading.Lock())
        with turn:
            if (value := self.get(key)) is None or not is_good(value):
                self.put(key, value := fetch(value))
            return value


_ALL: WeakSet[Recent[Any]] = WeakSet()


@after_fork
def _renew_all_locks() -> None:
    for recent in _ALL:
        recent.renew_locks()
