"""Tracks the caches in memory that hold one registry's vectors, so that a purge can reach them all."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakSet

from ti_loader.registry.layout import Address
from ti_loader.registry.values import Version
from ti_loader.threads.locks import fork_safe_lock

_lock = fork_safe_lock()


class VersionKey(NamedTuple):
    """The key under which a cache keeps a version's vectors.

    It includes the digest, because a version number can mean other vectors after a backup has been restored.
    """

    location: str
    address: Address
    version: int
    digest: str


def version_key(version: Version) -> VersionKey:
    return VersionKey(version.location, Address(version.namespace, version.name), version.version, version.digest)


class _Cache(Protocol):
    """What a purge needs of a `Recent` cache, whatever its values are."""

    def items(self) -> Sequence[tuple[Hashable, object]]: ...
    def discard(self, key: Hashable) -> None: ...


class MemoryCaches:
    """The caches of one `Registry`. Two registries never share them, since their credentials may differ."""

    def __init__(self) -> None:
        self._caches: WeakSet[_Cache] = WeakSet()

    def watch(self, cache: _Cache) -> None:
        """Let purges reach a cache whose keys come from `version_key`."""
        with _lock:
            self._caches.add(cache)

    def _keys(self) -> list[tuple[_Cache, VersionKey]]:
        with _lock:
            caches = list(self._caches)
        return [(cache, key) for cache in caches for key, _ in cache.items() if isinstance(key, VersionKey)]

    def held(self) -> set[Address]:
        """Return the names that have vectors in memory."""
        return {key.address for _, key in self._keys()}

    def keep_only(self, digests: Mapping[Address, Collection[str]]) -> None:
        """Drop every version of these names from memory, except those with the given digests."""
        for cache, key in self._keys() if digests else ():
            if key.address in digests and key.digest not in digests[key.address]:
                cache.discard(key)
