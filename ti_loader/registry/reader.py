"""From a reference to a version and its file, with as few requests as possible, and through an outage."""

import copy
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout, memory
from ti_loader.registry.hints import Hints
from ti_loader.registry.layout import Address
from ti_loader.registry.names import Reference
from ti_loader.registry.record import Record
from ti_loader.registry.records import MAX_RECORDS, Records, Seen
from ti_loader.registry.values import Version
from ti_loader.storage.base import MissingOrForbiddenError, Store
from ti_loader.threads.deadlines import Flights
from ti_loader.threads.recent import Recent

MAX_BLOBS = 256
MOMENT = 1  # Seconds for which the download of a version that was just resolved does not ask for its record again.
WARNING_SECONDS = 60  # The least time between two warnings about numbered versions.
T = TypeVar("T")


class Reader:
    """One for a registry and all its namespaces. `until` is a deadline, as a time of `time.monotonic`."""

    def __init__(self, records: Records) -> None:
        self.records, self.hints = records, Hints()
        self._blobs: Recent[bytes] = Recent(MAX_BLOBS)
        self._downloads: Flights[bytes] = Flights(records.timeout_seconds)
        self._misses: Recent[float] = Recent(MAX_RECORDS)  # When each reference was first found to lead nowhere.
        self._warned = -math.inf
        self.stale_answers = 0  # How many references were resolved from a record past its age.
        records.memory.watch(self._blobs)

    def resolve(self, namespace: str | None, reference: Reference, until: float, *, suggest: bool = True) -> Version:
        """Without `suggest`, the error for an unknown name has no message, and costs no search for similar ones."""
        now = time.monotonic()
        since = now - self.records.refresh_seconds
        with suppress(NotFoundError):
            return self._resolve(namespace, reference, since, until, ride_out=True)
        answers = (self.records.last(Address(own, reference.name)) for own in _reach(namespace))
        if any(seen and seen.record for seen in answers):
            # The version or alias may be newer than the cached record. So a miss needs a record from after its first.
            since = self._misses.update((namespace, reference), lambda first: first if first and first > since else now)
        try:
            return self._resolve(namespace, reference, since, until, ride_out=False)
        except _Unknown:
            if not suggest:
                raise
            raise self.unknown(Address(namespace, reference.name), _reach(namespace)) from None

    def at_hand(self, namespace: str | None, reference: Reference, *, any_age: bool = False) -> Version | None:
        """What `resolve` would give, if it needs no request and no disk for that."""
        since = time.monotonic() - self.records.refresh_seconds
        for own in _reach(namespace):
            address = Address(own, reference.name)
            seen = self.records.last(address) if any_age else self.records.fresh(address, since)
            if not seen or not seen.is_saved:
                break
            if seen.record and (own is None or _answers_for(seen.record, reference.selector)):
                with suppress(NotFoundError):
                    return seen.record.select(reference.selector)
                break
        return None

    def _resolve(
        self, namespace: str | None, reference: Reference, since: float, until: float, *, ride_out: bool
    ) -> Version:
        path: dict[Address, Seen] = {}
        for own in _reach(namespace):
            address = Address(own, reference.name)
            seen = path[address] = self.records.recent(address, since, until, ride_out=ride_out)
            if seen.refusal:  # To go on to the root could give other vectors than the namespace's own.
                raise MissingOrForbiddenError(seen.refusal)
            if seen.record and (own is None or _answers_for(seen.record, reference.selector)):
                version = seen.record.select(reference.selector)
                if self._served(version, path, reference.selector, since):
                    self.stale_answers += 1
                return version
        for seen in path.values():
            if seen.record:
                seen.record.select(reference.selector)  # It says that the name was purged.
        raise _Unknown

    def _served(self, version: Version, path: dict[Address, Seen], selector: int | str, since: float) -> bool:
        """Keep on disk the records that led to a version. If one is past its age, warn and return True."""
        is_old = False
        for address, seen in path.items():
            is_old = is_old or seen.asked < since or seen.is_outdated
            if not seen.is_saved:
                self.records.save(address, seen)
                self.hints.add(version.namespace, version.name)
        if is_old:
            self._warn(version, selector)
        return is_old

    def _warn(self, version: Version, selector: int | str) -> None:
        """A server may serve any number of versions in an outage, so those share one warning."""
        if isinstance(selector, int):
            if time.monotonic() > self._warned + WARNING_SECONDS:
                self._warned = time.monotonic()
                warnings.warn(
                    f"{self.records.root.location} cannot be reached, so versions come from the cache. They may have "
                    "been deleted or purged since.",
                    stacklevel=5,
                )
        else:
            self._warned = time.monotonic()
            warnings.warn(
                f"{version.location} cannot be reached, so {version.name}@{selector} keeps its last known value, "
                f"version {version.version}.",
                stacklevel=5,
            )

    def unknown(self, address: Address, reach: Sequence[str | None], *, may_list: bool = False) -> NotFoundError:
        """The error for a name that does not exist. A prompt's must be cheap, so it lists no remote store."""
        store = self.records.store(address.namespace)
        if may_list or (store.identity is None and self.hints.age(address.namespace) > self.records.refresh_seconds):
            with suppress(AccessError, UnavailableError):
                self.hints.replace(address.namespace, layout.listed(store, layout.RECORDS))
        advice = self.hints.advice(reach, address.name)
        return NotFoundError(f"{address.name!r} is not in the registry at {store.location}. {advice}")

    def record(self, address: Address) -> Record:
        """The record as it is now, from this namespace alone."""
        if record := self.records.current(address).record:
            return record
        raise self.unknown(address, [address.namespace], may_list=True)

    def download(self, version: Version, until: float) -> bytes:
        """A version's file, unless it has been purged."""
        key, now = memory.key_of(version), time.monotonic()
        try:
            seen, record = self._holder(version, now - max(self.records.refresh_seconds, MOMENT), until, ride_out=True)
        except NotFoundError:
            seen, record = self._holder(version, now, until, ride_out=False)
        if data := self._blobs.get(key) or self._from_disk(key):  # The disk serves even if the deadline has passed.
            return data
        if error := seen.damage.get(version.version):
            raise copy.copy(error)
        late = self.records.late(version.namespace)
        try:  # A download that hangs ends with its first caller's deadline, so that the next call makes a new one.
            return self._downloads.join(key, partial(self._from_store, record, key), late, until=until).result(until)
        except (NotFoundError, MissingOrForbiddenError, CorruptedError) as error:
            if not isinstance(error, CorruptedError):
                seen, _ = self._holder(version, time.monotonic(), until, ride_out=False)  # It raises after a purge.
            seen.damage[version.version] = copy.copy(error)  # The traceback would keep the file's bytes.
            raise

    def _holder(self, version: Version, since: float, until: float, *, ride_out: bool) -> tuple[Seen, Record]:
        address = Address(version.namespace, version.name)
        seen = self.records.recent(address, since, until, ride_out=ride_out)
        if not seen.record or seen.record.version(version.version).digest != version.digest:
            raise NotFoundError(
                f"{version.reference} is no longer in the registry with these vectors. Resolve it again."
            )
        self._served(version, {address: seen}, version.version, since)
        return seen, seen.record

    def _from_disk(self, key: memory.Key) -> bytes | None:
        data = self.records.cache.blob(key.address, key.digest) if self.records.cache else None
        return data and self._remembered(key, data)

    def _from_store(self, record: Record, key: memory.Key) -> bytes:
        if data := self._blobs.get(key):  # Another download has just ended.
            return data
        with self.records.outage.asking():
            data = stored_blob(self.records.store(key.address.namespace), record, key.version)
        if cache := self.records.cache:
            cache.put_blob(key.address, key.digest, data, partial(self.records.may_keep, key.address, key.digest))
        return self._remembered(key, data)

    def _remembered(self, key: memory.Key, data: bytes) -> bytes:
        self._blobs.put(key, data)
        if not self.records.may_keep(key.address, key.digest):  # A purge came while it was being read.
            self._blobs.discard(key)
        return data


class _Unknown(NotFoundError):
    """No record has the name. The message is only worked out once that is certain."""


def _reach(namespace: str | None) -> tuple[str | None, ...]:
    """Where a reference is looked for."""
    return (None,) if namespace is None else (namespace, None)


def _answers_for(record: Record, selector: int | str) -> bool:
    """A namespace's name hides the root's until it is purged. Even then its numbers never mean other vectors."""
    return bool(record.newest) or (isinstance(selector, int) and selector <= len(record.versions))


def with_version(resolve: Callable[[], Version], load: Callable[[Version], T]) -> tuple[Version, T]:
    """A version and what `load` makes of it. If it is purged in between, the reference may now stand for another."""
    version = resolve()
    while True:
        try:
            return version, load(version)
        except NotFoundError:
            tried, version = version, resolve()
            if memory.key_of(version) == memory.key_of(tried):
                raise


def stored_blob(store: Store, record: Record, number: int) -> bytes:
    """The store's own copy of a version's file, checked."""
    version, data = record.version(number), store.get(record.blob_key(number)).data
    if hashlib.sha256(data).hexdigest() != version.digest:
        raise CorruptedError(
            f"The stored file of {version.reference} is corrupted: it does not have its SHA-256 digest, "
            f"{version.digest}. Publish the same vectors again to repair it."
        )
    return data


class CorruptedError(TILoaderError):
    """A stored file is not the one that was published."""
