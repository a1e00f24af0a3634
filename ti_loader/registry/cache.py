"""A bounded folder of fetched objects, shared by processes. Trouble with it never fails a read."""

import os
from contextlib import suppress
from pathlib import Path

from ti_loader.errors import TILoaderError
from ti_loader.storage.folder import write_file


class DiskCache:
    """Files by key, least recently used first out. The caller checks what it reads."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.files, self.max_bytes = folder / "objects", max_bytes
        self._total = folder / "size"

    def get(self, key: str) -> bytes | None:
        data = None
        with suppress(OSError):
            data = (self.files / key).read_bytes()
            os.utime(self.files / key)
        return data

    def put(self, key: str, data: bytes) -> None:
        from filelock import FileLock

        if len(data) > self.max_bytes:
            return
        with suppress(OSError, TILoaderError):
            self.files.mkdir(parents=True, exist_ok=True)
            with FileLock(self._total.with_name("lock")).acquire(timeout=5, poll_interval=0.001):
                # The running total is raised first, so a crash can only make it too high.
                known = self._total.read_text() if self._total.exists() else ""
                total = int(known) if known.isdecimal() else self.max_bytes
                if total + len(data) > self.max_bytes:
                    total = self._evict((self.max_bytes - len(data)) * 4 // 5)
                with open(os.open(self._total, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                    file.write(f"{total + len(data):020d}")
                write_file(self.files / key, data, durable=False)

    def _evict(self, target: int) -> int:
        files = sorted(((entry.stat(), entry.path) for entry in os.scandir(self.files)), key=lambda f: f[0].st_mtime_ns)
        total = sum(status.st_size for status, _ in files)
        for status, path in files:
            if total <= target:
                break
            os.unlink(path)
            total -= status.st_size
        return total
