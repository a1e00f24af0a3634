"""Local files."""

import hashlib
import os
import re
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ti_loader.errors import AccessError, BadValueError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.storage.base import Blob, Copy, Stored, is_hidden

# One slash is enough after the known schemes, because `Path("s3://bucket")` turns the two into one.
_ADDRESS = re.compile(r"\w\w+://|(s3|hf|https?):[/\\]", re.IGNORECASE)
MAX_NAME, MAX_PATH = 255, 4095  # The longest name of one file or folder, and the longest whole path.


def local_path(path: object) -> Path:
    """A place to write to. An address is refused, since it would become a folder called `s3:`."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else None
    if text is None or "\0" in text or _ADDRESS.match(text):
        raise BadValueError(f"{path!r:.260} is not a path on this machine. Give a local one.")
    return Path(checked_path(text))


def checked_path(text: str) -> str:
    """Return a local path with `~` expanded, or refuse one that the operating system cannot take."""
    path = os.path.expanduser(text)
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError:
        raise BadValueError(f"The path {text!r:.260} is not valid Unicode. Check how it was read.") from None
    # Linux limits the bytes of a name, while macOS and Windows limit its characters.
    measured, unit = (encoded.decode("latin-1"), "bytes") if sys.platform == "linux" else (path, "characters")
    if len(measured) > MAX_PATH or any(len(name) > MAX_NAME for name in Path(measured).parts):
        raise BadValueError(
            f"The path {text!r:.260} is too long. The name of a file or folder can have {MAX_NAME} {unit}, and a "
            f"whole path {MAX_PATH:,}. Give a shorter one."
        )
    return path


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


@contextmanager
def refusals(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except TILoaderError:
        raise
    except OSError as error:
        raise _refusal(error, action, path) from error


def _flush_folder(path: Path) -> None:
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_file(
    path: Path,
    data: bytes,
    *,
    durable: bool = True,
    partial: Path | None = None,
    check: Callable[[], object] = lambda: None,
) -> None:
    """Put the whole of `data` at `path`, or leave what was there. `durable` makes it survive a power cut.

    The data goes to `partial` first, and a kill leaves it there. By default that is a hidden file beside `path`.
    `check` is called at the last moment at which an error can still keep what is there.
    """
    partial = partial or path.with_name(f".{uuid.uuid4().hex}.part")
    with refusals("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            check()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            _flush_folder(path.parent)


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Hold a lock that processes share. It is given up when its process dies."""
    from filelock import FileLock, Timeout

    with refusals("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(path).acquire(timeout=seconds, poll_interval=0.002)
        except Timeout as error:
            raise UnavailableError(f"Another writer has held {path} for {seconds:g} s. Try again.") from error
    with held:
        yield


class FolderStore:
    """A `Store` in a folder. Writers take a file lock; readers need none, since a rename is atomic.

    Each lock has one partial file beside it, so whoever holds the lock knows that nobody is writing that file.
    """

    identity: str | None = None
    caller = ""
    attempts = 1

    def __init__(self, location: str | Path, seconds: float) -> None:
        self.root, self.seconds = local_path(location).absolute(), seconds
        self.location = str(self.root)

    def child(self, folder: str) -> "FolderStore":
        return FolderStore(self.root / folder, self.seconds)

    def get(self, key: str, known: Stored | None = None) -> Stored:
        with refusals("read", path := self.root / key):
            data = path.read_bytes()
        return known if known and known.data == data else Stored(data)

    def swap(self, key: str, data: bytes, old: Stored | None) -> Stored | None:
        # Every release must choose the same lock for a key. With one for all, writers would queue for the disk.
        path, lock = self.root / key, self.root / ".locks" / hashlib.sha256(key.encode()).hexdigest()[:2]
        with locked(lock, self.seconds), refusals("write", path):
            if (self.get(key, old) if path.exists() else None) is not old:
                return None
            write_file(path, data, partial=lock.with_suffix(".part"))
        return Stored(data)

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

    def copies(self, key: str) -> list[Copy]:
        if not key.endswith("/"):
            with refusals("read", path := self.root / key):
                return [Copy(key)] if path.exists() else []
        found = []
        for entry in self._entries(key):
            found += self.copies(f"{key}{entry.name}/") if entry.is_dir() else [Copy(key + entry.name)]
        return found

    def erase(self, copy: Copy) -> None:
        with refusals("remove", path := self.root / copy.key):
            path.unlink(missing_ok=True)
            _flush_folder(path.parent)

    def tidy(self) -> None:
        for entry in self._entries(".locks"):
            if entry.name.endswith(".part"):
                with locked(Path(entry).with_suffix(""), self.seconds):
                    self.erase(Copy(f".locks/{entry.name}"))
