"""The caches in memory that hold one registry's vectors, so that a purge can reach them all."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

from ti_loader.registry.layout import Address
from ti_loader.registry.values import Version
from ti_loader.threads.locks import fork_safe_lock
from ti_loader.threads.recent import Recent

_lock = fork_safe_lock()


class Key(NamedTuple):
    """What a cache keeps a version's vectors under. After a backup is restored, a number alone may mean others."""

    location: str
    address: Address
    version: int
    digest: str


def key_of(version: Version) -> Key:
    return Key(version.location, Address(version.namespace, version.name), version.version, version.digest)


class Memory:
    """Each `Registry` has its own, since another one on the same store may have other credentials."""

    def __init__(self) -> None:
        self._caches: WeakSet[Recent[Any]] = WeakSet()

    def watch(self, cache: Recent[Any]) -> None:
        """Take in a cache whose keys come from `key_of`."""
        with _lock:
            self._caches.add(cache)

    def _all(self) -> list[Recent[Any]]:
        with _lock:
            return list(self._caches)

    def held(self) -> set[Address]:
        """The names that have vectors in memory."""
        return {key.address for cache in self._all() for key, _ in cache.items()}

    def keep_only(self, digests: Mapping[Address, Collection[str]]) -> None:
        """Drop the other vectors of these names."""
        for cache in self._all() if digests else ():
            for key, _ in cache.items():
                if key.address in digests and key.digest not in digests[key.address]:
                    cache.discard(key)
