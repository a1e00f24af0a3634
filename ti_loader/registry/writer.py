"""Changing a registry with conditional writes alone."""

import hashlib
import json
import random
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ti_loader.errors import NotFoundError, TILoaderError, UnavailableError, check_format
from ti_loader.registry import names
from ti_loader.registry.record import FORMAT, Record, blob_key
from ti_loader.storage.base import Store, Stored

PATIENCE = 120  # Seconds of lost races before a writer gives up.
OUTAGES = 3  # Each is a request that the S3 client has already tried several times.
_MARK = "registry.json"
_JITTER = random.SystemRandom()  # Forked writers must not share a seed, nor draw from the caller's.
T = TypeVar("T")


def _until_done(attempt: Callable[[], T | None], subject: str) -> T:
    """Repeat an attempt that returns None after a lost race. It must be safe to repeat after any fault."""
    deadline, outages, pause = time.monotonic() + PATIENCE, 0, 0.01
    while time.monotonic() < deadline:
        try:
            if (result := attempt()) is not None:
                return result
        except UnavailableError:
            outages += 1
            if outages == OUTAGES:
                raise
        time.sleep(_JITTER.uniform(0, pause))
        pause = min(2 * pause, 0.5)
    raise UnavailableError(f"Other writers kept changing {subject} for {PATIENCE} s. Try again.")


class Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._probed = False

    def _get(self, key: str) -> Stored | None:
        with suppress(NotFoundError):
            return self.store.get(key)
        return None

    def probe(self) -> None:
        """Refuse a store on which two publishers could overwrite each other."""

        def attempt() -> bool | None:
            mark = self._get(_MARK)
            if mark is None:
                self.store.swap(_MARK, json.dumps({"format": FORMAT}).encode(), None)
                return None
            with suppress(ValueError, AttributeError):
                check_format(f"The registry at {self.store.location}", json.loads(mark.data).get("format"), FORMAT)
            return any(self.store.swap(_MARK, mark.data, etag) for etag in (None, f'"{"0" * 32}"'))

        if not self._probed and _until_done(attempt, _MARK):
            raise TILoaderError(
                f"{self.store.location} ignores conditional writes (If-None-Match or If-Match), so publishers could "
                "overwrite each other's versions. Nothing was published. Use Amazon S3, MinIO, R2 or a folder."
            )
        self._probed = True

    def put(self, key: str, data: bytes) -> None:
        """Make sure that a key holds these bytes, repairing it if it holds others."""

        def attempt() -> bool | None:
            if self.store.swap(key, data, None):
                return True
            found = self._get(key)
            return True if found and (found.data == data or self.store.swap(key, data, found.etag)) else None

        self.probe()
        _until_done(attempt, key)

    def put_blob(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        self.put(blob_key(digest), data)
        return digest

    def update(self, name: str, change: Callable[[Record], int]) -> int:
        """Apply `change` to a name's record exactly once, and return its result. A new name's record is empty."""
        key, operation = f"names/{names.file_of(name)}", uuid.uuid4().hex

        def attempt() -> int | None:
            stored = self._get(key)
            record = Record.from_bytes(stored.data, name) if stored else Record(name)
            if operation in record.operations:
                return record.operations[operation]
            before = len(record.versions), dict(record.aliases), record.deleted
            result = record.operations[operation] = change(record)
            if before == (len(record.versions), record.aliases, record.deleted):
                return result
            return result if self.store.swap(key, record.to_bytes(), stored.etag if stored else None) else None

        self.probe()
        return _until_done(attempt, repr(name))
