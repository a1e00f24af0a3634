"""Resolves references and downloads versions' files, with as few requests as possible, and also during an outage."""

import copy
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.registry.layout import Address
from ti_loader.registry.memory_caches import VersionKey, version_key
from ti_loader.registry.names import ParsedReference
from ti_loader.registry.record import Record
from ti_loader.registry.record_cache import MAX_RECORDS, Answer, RecordCache
from ti_loader.registry.suggestions import NameSuggestions
from ti_loader.registry.values import Version
from ti_loader.storage.base import MissingOrForbiddenError, Store
from ti_loader.threads.deadlines import SharedTasks
from ti_loader.threads.recent import Recent

MAX_BLOBS = 256
JUST_RESOLVED_SECONDS = 1  # For this long after a resolve, a download does not ask for the record again.
WARNING_SECONDS = 60  # The least time between two warnings about numbered versions.


class VersionReader:
    """Finds versions and their files for a registry and all its namespaces.

    In its methods, `until` is the deadline and `since` is the time after which a cached record must have been fetched,
    both as times of `time.monotonic`. `ride_out` allows an older record if the store does not answer in time.
    """

    def __init__(self, records: RecordCache) -> None:
        self.records, self.suggestions = records, NameSuggestions()
        self._blobs: Recent[bytes] = Recent(MAX_BLOBS)
        self._downloads: SharedTasks[bytes] = SharedTasks(records.timeout_seconds)
        self._misses: Recent[float] = Recent(MAX_RECORDS)  # When each reference was first found to lead nowhere.
        self._warned = -math.inf
        self.stale_answers = 0  # How many references were resolved from a record older than `refresh_seconds`.
        records.memory.watch(self._blobs)

    def resolve(
        self, namespace: str | None, reference: ParsedReference, until: float, *, suggest: bool = True
    ) -> Version:
        """Return the version that a reference stands for, looking in the namespace first and then in the root.

        Without `suggest`, the error for an unknown name has no message, which saves the search for similar names.
        """
        now = time.monotonic()
        since = now - self.records.refresh_seconds
        with suppress(NotFoundError):
            return self._resolve(namespace, reference, since, until, ride_out=True)
        answers = (self.records.last(Address(own, reference.name)) for own in _search_order(namespace))
        if any(answer and answer.record for answer in answers):
            # The version or alias may be newer than the cached record. So it only counts as missing in a record that
            # was fetched after this reference first failed.
            since = self._misses.update((namespace, reference), lambda first: first if first and first > since else now)
        try:
            return self._resolve(namespace, reference, since, until, ride_out=False)
        except _UnknownNameError:
            if not suggest:
                raise
            raise self.unknown(Address(namespace, reference.name), _search_order(namespace)) from None

    def at_hand(self, namespace: str | None, reference: ParsedReference, *, any_age: bool = False) -> Version | None:
        """Return what `resolve` would, or None if that needs a request or the disk. `any_age` accepts old records."""
        since = time.monotonic() - self.records.refresh_seconds
        for own in _search_order(namespace):
            address = Address(own, reference.name)
            answer = self.records.last(address) if any_age else self.records.fresh(address, since)
            if not answer or not answer.is_saved:
                break
            if answer.record and (own is None or _answers_for(answer.record, reference.selector)):
                with suppress(NotFoundError):
                    return answer.record.select(reference.selector)
                break
        return None

    def _resolve(
        self, namespace: str | None, reference: ParsedReference, since: float, until: float, *, ride_out: bool
    ) -> Version:
        path: dict[Address, Answer] = {}
        for own in _search_order(namespace):
            address = Address(own, reference.name)
            answer = path[address] = self.records.recent(address, since, until, ride_out=ride_out)
            if answer.refusal:  # Going on to the root could give other vectors than the namespace's own.
                raise MissingOrForbiddenError(answer.refusal)
            if answer.record and (own is None or _answers_for(answer.record, reference.selector)):
                version = answer.record.select(reference.selector)
                if self._served(version, path, reference.selector, since):
                    self.stale_answers += 1
                return version
        for answer in path.values():
            if answer.record:
                answer.record.select(reference.selector)  # This raises the error that says the name was purged.
        raise _UnknownNameError

    def _served(self, version: Version, path: dict[Address, Answer], selector: int | str, since: float) -> bool:
        """Save to disk the records that led to a version. If one of them is too old, warn and return True."""
        is_old = False
        for address, answer in path.items():
            is_old = is_old or answer.asked < since or answer.is_outdated
            if not answer.is_saved:
                self.records.save(address, answer)
                self.suggestions.add(version.namespace, version.name)
        if is_old:
            self._warn(version, selector)
        return is_old

    def _warn(self, version: Version, selector: int | str) -> None:
        """Warn that a version comes from an old record.

        Numbered versions share one warning a minute, because a server may serve any number of them in an outage.
        """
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
        """Make the error for a name that does not exist, with similar names from the namespaces in `reach`.

        A remote store is listed for those only with `may_list`, because an unknown name in a prompt must be cheap.
        """
        store = self.records.store(address.namespace)
        is_stale = self.suggestions.age(address.namespace) > self.records.refresh_seconds
        if may_list or (store.identity is None and is_stale):
            with suppress(AccessError, UnavailableError):
                self.suggestions.replace(address.namespace, layout.listed(store, layout.RECORDS))
        advice = self.suggestions.advice(reach, address.name)
        return NotFoundError(f"{address.name!r} is not in the registry at {store.location}. {advice}")

    def record(self, address: Address) -> Record:
        """Fetch a name's current record from its own namespace, with no fall-back to the root."""
        if record := self.records.current(address).record:
            return record
        raise self.unknown(address, [address.namespace], may_list=True)

    def download(self, version: Version, until: float) -> bytes:
        """Return a version's file from memory, the disk or the store. Raises `NotFoundError` once it is purged."""
        key, now = version_key(version), time.monotonic()
        since = now - max(self.records.refresh_seconds, JUST_RESOLVED_SECONDS)
        try:
            answer, record = self._record_of(version, since, until, ride_out=True)
        except NotFoundError:
            answer, record = self._record_of(version, now, until, ride_out=False)
        if data := self._blobs.get(key) or self._from_disk(key):  # The disk serves even if the deadline has passed.
            return data
        if error := answer.damage.get(version.version):
            raise copy.copy(error)
        late = self.records.late(version.namespace)
        try:  # A download that hangs ends with its first caller's deadline, so that the next call makes a new one.
            return self._downloads.join(key, partial(self._from_store, record, key), late, until=until).result(until)
        except (NotFoundError, MissingOrForbiddenError, CorruptedError) as error:
            if not isinstance(error, CorruptedError):
                # A purge may be why the file is missing. If so, this raises the error that says that.
                answer, _ = self._record_of(version, time.monotonic(), until, ride_out=False)
            answer.damage[version.version] = copy.copy(error)  # The traceback would keep the file's bytes.
            raise

    def _record_of(self, version: Version, since: float, until: float, *, ride_out: bool) -> tuple[Answer, Record]:
        """Return the answer and the record that list a version, or raise `NotFoundError` if it is gone."""
        address = Address(version.namespace, version.name)
        answer = self.records.recent(address, since, until, ride_out=ride_out)
        if not answer.record or answer.record.version(version.version).digest != version.digest:
            raise NotFoundError(
                f"{version.reference} is no longer in the registry with these vectors. Resolve it again."
            )
        self._served(version, {address: answer}, version.version, since)
        return answer, answer.record

    def _from_disk(self, key: VersionKey) -> bytes | None:
        data = self.records.cache.blob(key.address, key.digest) if self.records.cache else None
        return data and self._remembered(key, data)

    def _from_store(self, record: Record, key: VersionKey) -> bytes:
        if data := self._blobs.get(key):  # Another download has just ended.
            return data
        with self.records.outage.asking():
            data = stored_blob(self.records.store(key.address.namespace), record, key.version)
        if cache := self.records.cache:
            cache.put_blob(key.address, key.digest, data, partial(self.records.may_keep, key.address, key.digest))
        return self._remembered(key, data)

    def _remembered(self, key: VersionKey, data: bytes) -> bytes:
        self._blobs.put(key, data)
        if not self.records.may_keep(key.address, key.digest):  # A purge came while it was being read.
            self._blobs.discard(key)
        return data


class _UnknownNameError(NotFoundError):
    """No record has the name. It has no message, because suggestions are only worth finding after the last attempt."""


def _search_order(namespace: str | None) -> tuple[str | None, ...]:
    """Return the namespaces in which a reference is looked for, where None is the root."""
    return (None,) if namespace is None else (namespace, None)


def _answers_for(record: Record, selector: int | str) -> bool:
    """Tell whether a namespace's record decides a reference, so that the root is not asked.

    It does until all its versions are purged. Even then it decides for the numbers that it once had, so that those
    never come to mean the root's vectors.
    """
    return bool(record.newest) or (isinstance(selector, int) and selector <= len(record.versions))


def with_version[T](resolve: Callable[[], Version], load: Callable[[Version], T]) -> tuple[Version, T]:
    """Resolve a version and load it, and return both.

    If it is purged between the two steps, the reference may now stand for another version, so that one is tried.
    """
    version = resolve()
    while True:
        try:
            return version, load(version)
        except NotFoundError:
            tried, version = version, resolve()
            if version_key(version) == version_key(tried):
                raise


def stored_blob(store: Store, record: Record, number: int) -> bytes:
    """Read a version's file from the store itself, past all caches, and check it against its digest."""
    version, data = record.version(number), store.get(record.blob_key(number)).data
    if hashlib.sha256(data).hexdigest() != version.digest:
        raise CorruptedError(
            f"The stored file of {version.reference} is corrupted: it does not have its SHA-256 digest, "
            f"{version.digest}. Publish the same vectors again to repair it."
        )
    return data


class CorruptedError(TILoaderError):
    """A stored file is not the one that was published."""
