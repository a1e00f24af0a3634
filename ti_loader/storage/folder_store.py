"""A `Store` in a local folder, for a registry that is not in S3."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ti_loader.storage.base import StoredCopy, StoredObject, is_hidden
from ti_loader.storage.folder import exists, flush_folder, local_path, locked, refusals, write_file


class FolderStore:
    """A `Store` in a folder. Writers take a file lock; readers need none, since a rename is atomic.

    A write goes first to a temporary file that is named after its lock. So whoever holds a lock knows that nobody else
    is writing that file, and `tidy` can safely remove one that a killed writer left.
    """

    identity: str | None = None
    caller = ""
    attempts = 1

    def __init__(self, location: str | Path, seconds: float) -> None:
        self.root, self.seconds = local_path(location).absolute(), seconds
        self.location = str(self.root)

    def child(self, folder: str) -> FolderStore:
        return FolderStore(self.root / folder, self.seconds)

    def get(self, key: str, known: StoredObject | None = None) -> StoredObject:
        with refusals("read", path := self.root / key):
            data = path.read_bytes()
        return known if known and known.data == data else StoredObject(data)

    def swap(self, key: str, data: bytes, old: StoredObject | None) -> StoredObject | None:
        # Every release must choose the same lock for a key. A single lock for all keys would be too slow.
        path, lock = self.root / key, self.root / ".locks" / hashlib.sha256(key.encode()).hexdigest()[:2]
        with locked(lock, self.seconds), refusals("write", path):
            if (self.get(key, old) if exists(path) else None) is not old:
                return None
            write_file(path, data, partial=lock.with_suffix(".part"))
        return StoredObject(data)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with refusals("read", self.root / folder), suppress(FileNotFoundError, NotADirectoryError):
            return list(os.scandir(self.root / folder))
        return []

    def tags(self, folder: str) -> dict[str, str]:
        with refusals("read", self.root / folder):
            found = {entry.name: entry.stat() for entry in self._entries(folder) if not is_hidden(entry.name)}
        return {name: f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}" for name, status in found.items()}

    def has_any(self, folder: str) -> bool:
        return bool(self._entries(folder))

    def copies(self, key: str) -> list[StoredCopy]:
        if not key.endswith("/"):
            return [StoredCopy(key)] if exists(self.root / key) else []
        found = []
        for entry in self._entries(key):
            found += self.copies(f"{key}{entry.name}/") if entry.is_dir() else [StoredCopy(key + entry.name)]
        return found

    def erase(self, copy: StoredCopy) -> None:
        with refusals("remove", path := self.root / copy.key):
            path.unlink(missing_ok=True)
            flush_folder(path.parent)

    def tidy(self) -> None:
        for entry in self._entries(".locks"):
            if entry.name.endswith(".part"):
                with locked(Path(entry).with_suffix(""), self.seconds):
                    self.erase(StoredCopy(f".locks/{entry.name}"))
