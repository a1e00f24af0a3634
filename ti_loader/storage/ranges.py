"""Keeps on disk the ranges that were read of a large Hub file, so that they can be read again offline.

The Hub's own cache takes only whole files, and the embeddings in a LoRA file are about a thousandth of its size.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ti_loader.errors import TILoaderError
from ti_loader.storage.folder import write_file

_VERSION_FILE = "about.json"


class FileVersion(NamedTuple):
    """One version of a file in a repository. The ETag changes when the file does."""

    path: str
    size: int
    etag: str


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _read_version(file: Path) -> FileVersion | None:
    try:
        return FileVersion(*json.loads(file.read_bytes()))
    except OSError, ValueError, TypeError:
        return None


class RangeCache:
    """The cached ranges of one repository's files. If the disk refuses a write, the range is simply not kept."""

    def __init__(self, repository: str) -> None:
        self._root = platformdirs.user_cache_path("ti_loader") / "hub" / _hashed(repository)

    def version_of(self, path: str) -> FileVersion | None:
        """Return the version of a file that was last read, or None if nothing of it is cached."""
        return _read_version(self._root / _hashed(path) / _VERSION_FILE)

    def paths(self) -> list[str]:
        """List the files that have ranges in the cache."""
        return [version.path for file in self._root.glob(f"*/{_VERSION_FILE}") if (version := _read_version(file))]

    def read(self, version: FileVersion, start: int, end: int, fetch: Callable[[], bytes]) -> bytes:
        """Return a range from the cache, or else call `fetch` and cache that. Ranges of other versions are removed."""
        folder, tag = self._root / _hashed(version.path), _hashed(version.etag)
        file = folder / f"{tag}-{start}-{end}"
        with suppress(OSError):
            kept = file.read_bytes()
            if hashlib.sha256(kept[32:]).digest() == kept[:32]:
                return kept[32:]
        data = fetch()
        with suppress(OSError, TILoaderError):
            write_file(file, hashlib.sha256(data).digest() + data, durable=False)
            if self.version_of(version.path) != version:
                write_file(folder / _VERSION_FILE, json.dumps(version).encode(), durable=False)
                for old in folder.glob("*-*-*"):
                    if not old.name.startswith(tag):
                        old.unlink()
        return data
