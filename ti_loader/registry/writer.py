"""Changes a registry's records safely among concurrent writers, with conditional writes and no lock server.

A writer has *lost a race* when its conditional write fails because another writer came first. It then starts again.
"""

import json
import random
import time
from collections.abc import Callable
from contextlib import suppress

from ti_loader.errors import NotFoundError, TILoaderError, UnavailableError, check_format
from ti_loader.registry import layout
from ti_loader.registry.record import ChangeStamp, Record
from ti_loader.registry.record_cache import RecordCache
from ti_loader.storage.base import Store, StoredObject
from ti_loader.threads.recent import Recent

GIVE_UP_SECONDS = 120  # How long a writer goes on losing races.
MAX_OUTAGES = 3  # Failed attempts in a row. The S3 client has already retried each of them several times.
MAX_PREPARED = 16384
_JITTER = random.SystemRandom()  # Forked writers must not share a seed, nor disturb the program's random state.


def _get(store: Store, key: str) -> StoredObject | None:
    with suppress(NotFoundError):
        return store.get(key)
    return None


def put(store: Store, key: str, data: bytes) -> bool:
    """Make a key hold these bytes, repairing it if it holds others. Returns False after a lost race."""
    if store.swap(key, data, None):
        return True
    found = _get(store, key)
    return bool(found and (found.data == data or store.swap(key, data, found)))


class RecordWriter:
    """Applies changes to the records of a registry and all its namespaces."""

    def __init__(self, records: RecordCache) -> None:
        self.records = records
        self._prepared: Recent[bool] = Recent(MAX_PREPARED)
        self._is_probed = False

    def until_done[T](self, attempt: Callable[[], T | None], subject: str) -> T:
        """Repeat an attempt until it returns something other than None, which stands for a lost race.

        The attempt must be safe to repeat after any fault. `subject` names what is being changed, for the error.
        """
        answered = start = time.monotonic()
        outages, pause = 0, 0.01
        while time.monotonic() < start + GIVE_UP_SECONDS:
            try:
                if (result := attempt()) is not None:
                    return result
                answered, outages = time.monotonic(), 0
            except UnavailableError:
                outages += 1
                is_late = time.monotonic() - answered >= self.records.timeout_seconds
                if is_late or outages >= min(MAX_OUTAGES, self.records.root.attempts):
                    raise
            time.sleep(_JITTER.uniform(0, pause))
            pause = min(2 * pause, 0.5)
        raise UnavailableError(f"Other writers kept changing {subject} for {GIVE_UP_SECONDS} s. Try again.")

    def prepare(self, namespace: str | None) -> None:
        """Prepare a namespace for its first write from this process.

        This writes the format to `registry.json`, checks that the store honours conditional writes, and removes
        half-written files.
        """
        if self._prepared.get(namespace):
            return
        store = self.records.store(namespace)
        mark = self.until_done(lambda: _marked(store), layout.MARK)
        if not self._is_probed and self.until_done(lambda: _ignores_conditions(store, mark), layout.MARK):
            raise TILoaderError(
                f"{store.location} ignores conditional writes (If-None-Match or If-Match), so publishers could "
                "overwrite each other's versions. Nothing was published. Use Amazon S3, MinIO, R2 or a folder."
            )
        store.tidy()
        self._is_probed = True
        self._prepared.put(namespace, True)

    def update(self, address: layout.Address, stamp: ChangeStamp, change: Callable[[Record], Record | None]) -> Record:
        """Apply `change` to a name's record exactly once, and return the record. A new name's record is empty.

        `change` runs again on the newer record after each lost race. It returns None if it has lost one itself.
        """
        store, key = self.records.store(address.namespace), layout.record_key(address.name)

        def attempt() -> Record | None:
            answer = self.records.current(address)
            old = answer.record or Record(address, store.location)
            if old.has(stamp) or (new := change(old)) is old:
                return old
            if new is None:
                return None
            if new.is_hidden and not put(store, layout.marker_key(address.name), b"{}"):
                return None
            if not (written := store.swap(key, new.to_bytes(), answer.stored)):
                return None
            self.records.wrote(written, new)
            return new

        self.prepare(address.namespace)
        try:
            return self.until_done(attempt, repr(address.name))
        finally:
            self.records.expire(address)


def _marked(store: Store) -> StoredObject | None:
    """Make `registry.json` state the present format, and return it. Earlier releases stop writing when they see it."""
    mark, fields = _get(store, layout.MARK), {}
    if mark:
        with suppress(ValueError, TypeError):
            fields = dict(json.loads(mark.data))
            check_format(f"The registry at {store.location}", fields.get("format"), layout.FORMAT)
    if fields.get("format") == layout.FORMAT:
        return mark
    if mark and store.identity is None:  # Format 1 kept a folder's partial files beside the whole ones.
        for copy in store.copies(f"{layout.RECORDS}/") + store.copies(layout.BLOBS):
            if copy.key.endswith(".part"):
                store.erase(copy)
    return store.swap(layout.MARK, json.dumps(fields | {"format": layout.FORMAT}).encode(), mark)


def _ignores_conditions(store: Store, mark: StoredObject) -> bool:
    """Tell whether the store accepts a write whose condition is false. The test rewrites `registry.json` unchanged."""
    return any(store.swap(layout.MARK, mark.data, wrong) for wrong in (None, StoredObject(b"", f'"{"0" * 32}"')))
