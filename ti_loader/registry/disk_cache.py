"""Caches a remote registry's records and files in a local folder of bounded size, which processes share.

A problem with that folder, such as a full disk, never makes a read fail.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ti_loader.errors import TILoaderError, UnavailableError
from ti_loader.registry.layout import Address
from ti_loader.storage.base import StoredObject
from ti_loader.storage.folder import locked, write_file
from ti_loader.threads import background

_RECORD = "record"
_PARTIAL = ".part"
_LOCK_SECONDS = 0.05  # How long a caller waits for the folder's lock before a background thread takes over.
_BACKGROUND_LOCK_SECONDS = 5
_UNUSED_SECONDS = 24 * 3600  # After this, the files of a caller who has not come back are removed.
_OWNERLESS = re.compile(r"(record-)?[0-9a-f]{64}|\.[0-9a-f]+\.part")  # Release 0.1 cached these, in no share.


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _name_part(address: Address) -> str:
    return _hash(json.dumps(address))[:32]


class DiskCache:
    """The part of the cache folder that belongs to one registry and one caller, which is called a share.

    A caller is one set of credentials. When the folder is full, the least recently used files of any share are removed.

    A file is called `REGISTRY-CALLER-NAME.record` or `REGISTRY-CALLER-NAME.DIGEST`, with a hash for each part. So all
    that belongs to a name can be found and removed, and no two names, namespaces or sets of credentials share a file.
    The modification time of the empty file `callers/REGISTRY-CALLER-` tells when a share was last in use.
    """

    def __init__(self, folder: Path, max_bytes: int, identity: str, caller: str) -> None:
        self.folder, self.files, self.max_bytes = folder, folder / "objects", max_bytes
        self._registry = _hash(identity)[:16] + "-"
        self._prefix = self._registry + _hash(caller)[:16] + "-"
        self._last_visited = self._prefix + os.urandom(16).hex()

    def _stem(self, address: Address) -> str:
        return self._prefix + _name_part(address)

    def _read(self, file: str, *, touch: bool = True) -> bytes:
        """Return a file's bytes, which are empty if it cannot be read. With `touch`, mark it as just used."""
        data = b""
        with suppress(OSError):
            data = (self.files / file).read_bytes()
            if touch:
                os.utime(self.files / file)
                self._note_use()
        return data

    def _note_use(self) -> None:
        with suppress(OSError):
            (self.folder / "callers").mkdir(exist_ok=True)
            (self.folder / "callers" / self._prefix).touch()

    def _prefixes_in_use(self) -> tuple[str, ...]:
        """Return the prefixes of this registry's shares that were used within the last day.

        The others must be removed: once access keys have been replaced, no process would ever apply a purge to the
        share of the old keys.
        """
        found = []
        for path in (self.folder / "callers").glob(f"{self._registry}*"):
            with suppress(OSError):
                if path.stat().st_mtime > time.time() - _UNUSED_SECONDS:
                    found.append(path.name)
                else:
                    path.unlink()
        return tuple(found)

    def blob(self, address: Address, digest: str) -> bytes | None:
        """Return a version's file, or None if it is not cached or does not match its digest."""
        data = self._read(f"{self._stem(address)}.{digest}")
        return data if hashlib.sha256(data).hexdigest() == digest else None

    def put_blob(self, address: Address, digest: str, data: bytes, is_wanted: Callable[[], bool]) -> None:
        self._put(f"{self._stem(address)}.{digest}", data, is_wanted)

    def record(self, address: Address, *, touch: bool) -> StoredObject | None:
        """Return a name's record as it was last saved, or None. Empty data means that the name did not exist."""
        found = self._record(self._stem(address), touch=touch)
        return found[1] if found else None

    def _record(self, stem: str, *, touch: bool) -> tuple[Address, StoredObject] | None:
        cached = self._read(f"{stem}.{_RECORD}", touch=touch)
        if hashlib.sha256(cached[32:]).digest() != cached[:32]:
            return None
        head, _, data = cached[32:].partition(b"\n")
        namespace, name, etag = json.loads(head)
        return Address(namespace, name), StoredObject(data, etag)

    def put_record(self, address: Address, stored: StoredObject, is_wanted: Callable[[], bool]) -> None:
        body = json.dumps([*address, stored.etag]).encode() + b"\n" + stored.data
        self._put(f"{self._stem(address)}.{_RECORD}", hashlib.sha256(body).digest() + body, is_wanted)

    def _put(self, file: str, data: bytes, is_wanted: Callable[[], bool]) -> None:
        """Write a file under the folder's lock. If the lock is busy, leave the write to a background thread.

        `is_wanted` is asked both before and after the write, since a change or a purge may come at any moment.
        """

        def write(seconds: float) -> bool:
            """Try the write, and return False only if the lock stayed busy for all of `seconds`."""
            try:
                with locked(self.folder / "lock", seconds):
                    if is_wanted():
                        self._write(file, data)
                        self._remove([] if is_wanted() else [file])
            except (OSError, TILoaderError) as error:
                return not isinstance(error, UnavailableError)
            return True

        if len(data) <= self.max_bytes and not write(_LOCK_SECONDS):
            background.start(lambda: write(_BACKGROUND_LOCK_SECONDS))

    def _write(self, file: str, data: bytes) -> None:
        self.files.mkdir(exist_ok=True)
        self._note_use()
        with open(os.open(self.folder / "size", os.O_RDWR | os.O_CREAT, 0o666), "r+b") as size:
            known = size.read(21)
            total = int(known) if len(known) == 20 and known.isdigit() else self.max_bytes
            if total + len(data) > self.max_bytes:
                total = self._evict((self.max_bytes - len(data)) * 4 // 5)
            # The running total is raised first, so a crash can only make it too high.
            size.seek(0)
            size.write(b"%020d" % (total + len(data)))
            size.truncate()
        write_file(self.files / file, data, durable=False, partial=self.files / _PARTIAL)

    def _evict(self, target: int) -> int:
        """Remove the least recently used files until at most `target` bytes are left, and return what is left."""
        files = []
        for entry in os.scandir(self.files):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        total = sum(size for _, size, _ in files)
        for _, size, file in sorted(files):
            if total <= target:
                break
            (self.files / file).unlink(missing_ok=True)
            total -= size
        return total

    def _listed(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(self.files)
        return []

    def keep_only(self, digests: Mapping[Address, Collection[str]]) -> None:
        """Remove every version's file of these names except those with the given digests.

        This also removes the files whose name has no cached record, and the shares that nobody uses any more.
        """
        if not (files := self._listed()):
            return
        self._note_use()
        in_use = self._prefixes_in_use()
        wanted = {self._stem(address): own for address, own in digests.items()}
        with_record = {file.partition(".")[0] for file in files if file.endswith(_RECORD)}

        def goes(file: str) -> bool:
            stem, _, rest = file.partition(".")
            if not stem.startswith(self._prefix):
                return (
                    not file.startswith(in_use) if file.startswith(self._registry) else bool(_OWNERLESS.fullmatch(file))
                )
            return rest != _RECORD and (rest not in wanted[stem] if stem in wanted else stem not in with_record)

        self._remove(list(filter(goes, files)))
        if _PARTIAL in files:  # If nobody holds the lock, a killed writer has left this file.
            with suppress(TILoaderError), locked(self.folder / "lock", 0):
                self._remove([_PARTIAL])

    def erase_for_others(self, kept: Mapping[Address, tuple[bytes, Collection[str]]]) -> None:
        """After a purge, remove from other callers' shares all but the given record and digests of each name."""
        by_name = {_name_part(address): own for address, own in kept.items()}

        def goes(file: str) -> bool:
            stem, _, rest = file.partition(".")
            if stem.startswith(self._prefix) or (name := stem.rpartition("-")[2]) not in by_name:
                return False
            record, digests = by_name[name]
            if rest != _RECORD:
                return rest not in digests
            return not (found := self._record(stem, touch=False)) or found[1].data != record

        self._remove([file for file in self._listed() if file.startswith(self._registry) and goes(file)])

    def drop_record(self, address: Address) -> None:
        self._remove([f"{self._stem(address)}.{_RECORD}"])

    def _remove(self, files: list[str]) -> None:
        """Remove files without taking the lock, so that nothing can hold up an erasure.

        The running total in the file `size` is then too high, which only brings the next eviction forward.
        """
        for file in files:
            with suppress(OSError):
                os.unlink(self.files / file)

    def next_addresses(self, count: int) -> list[Address]:
        """Return up to `count` names that have a record in this share. Repeated calls go round all of them."""
        own = [file for file in self._listed() if file.startswith(self._prefix) and file.endswith(_RECORD)]
        stems = sorted((file.partition(".")[0] for file in own), key=lambda stem: (stem <= self._last_visited, stem))
        records = {stem: self._record(stem, touch=False) for stem in stems[:count]}
        self._last_visited = next(reversed(records), self._last_visited)
        self._remove([f"{stem}.{_RECORD}" for stem, found in records.items() if not found])
        return [found[0] for found in records.values() if found]
