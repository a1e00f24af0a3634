"""Local files."""

import hashlib
import os
import stat
import uuid
from pathlib import Path

from ti_loader.errors import AccessError, NotFoundError, TILoaderError
from ti_loader.storage.base import Blob, Stored, is_hidden


def _refusal(error: OSError, action: str, path: object) -> TILoaderError:
    if isinstance(error, FileNotFoundError | NotADirectoryError) and action == "read":
        return NotFoundError(f"{path} does not exist. Check the path; a Hub repository is hf://owner/repo.")
    kind = AccessError if isinstance(error, PermissionError) else TILoaderError
    return kind(f"Cannot {action} {path}: {error.strerror}.")


class LocalBlob(Blob):
    remote = False

    @property
    def name(self) -> str:
        return os.path.basename(self.location)

    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        try:
            status = os.stat(self.location)
            if stat.S_ISREG(status.st_mode):
                with open(self.location, "rb") as file:
                    file.seek(start)
                    return file.read(max(0, min(end, status.st_size) - start)), status.st_size
        except OSError as error:
            raise _refusal(error, "read", self.location) from error
        raise NotFoundError(f"{self.location} holds no embedding files. Check the path.")

    def files(self) -> list[Blob]:
        def refuse(error: OSError) -> None:
            raise _refusal(error, "read", error.filename) from error

        found: list[Blob] = []
        seen = set()
        for folder, folders, names in os.walk(self.location, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not is_hidden(name))
            found += [LocalBlob(os.path.join(folder, name)) for name in names if not is_hidden(name)]
        return found

    def sibling(self, name: str) -> Blob:
        return LocalBlob(os.path.join(os.path.dirname(self.location), name))


def write_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Put the whole of `data` at `path`, or leave what was there. `durable` makes it survive a power cut."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable and os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise _refusal(error, "write", path) from error


class FolderStore:
    """A `Store` in a folder. Writers take a file lock; readers need none, since a rename is atomic."""

    identity: str | None = None

    def __init__(self, location: str) -> None:
        self.root = Path(location).expanduser().absolute()
        self.location = str(self.root)

    def get(self, key: str, known: Stored | None = None) -> Stored:
        try:
            data = (self.root / key).read_bytes()
        except OSError as error:
            raise _refusal(error, "read", self.root / key) from error
        return known if known and known.data == data else Stored(data, hashlib.sha256(data).hexdigest())

    def swap(self, key: str, data: bytes, etag: str | None) -> bool:
        from filelock import FileLock

        # Every release must choose the same lock for a key. With one for all, writers would queue for the disk.
        path, lock = self.root / key, self.root / ".locks" / hashlib.sha256(key.encode()).hexdigest()[:2]
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock).acquire(poll_interval=0.002):
                if (self.get(key).etag if path.exists() else None) != etag:
                    return False
                write_file(path, data)
                return True
        except TILoaderError:
            raise
        except OSError as error:
            raise _refusal(error, "write", path) from error

    def keys(self, folder: str) -> list[str]:
        return [path.name for path in (self.root / folder).glob("*") if not is_hidden(path.name)]
