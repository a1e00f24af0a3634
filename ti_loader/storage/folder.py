"""Checks local paths, and reads, writes and locks local files, with ti_loader's errors in place of the system's."""

import os
import re
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ti_loader.errors import AccessError, BadValueError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.storage.base import Blob, is_hidden

# One slash is enough after the known schemes, because `Path("s3://bucket")` turns the two into one.
_ADDRESS = re.compile(r"\w\w+://|(s3|hf|https?):[/\\]", re.IGNORECASE)
MAX_NAME, MAX_PATH = 255, 4095  # The longest name of one file or folder, and the longest whole path.


def local_path(path: object) -> Path:
    """Check a path that will be written to. An address is refused, since it would become a folder called `s3:`."""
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
    has_long_name = len(measured) > MAX_NAME and any(len(name) > MAX_NAME for name in Path(measured).parts)
    if has_long_name or len(measured) > MAX_PATH:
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
    """A file or folder on this machine."""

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
    """Turn an `OSError` in the block into a `TILoaderError` that says "Cannot ACTION PATH" and why."""
    try:
        yield
    except TILoaderError:
        raise
    except OSError as error:
        raise _refusal(error, action, path) from error


def status_of(path: Path, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """A file's status, or None if nothing is there. Where the disk cannot tell, this raises."""
    with refusals("read", path), suppress(FileNotFoundError, NotADirectoryError):
        return path.stat(follow_symlinks=follow_symlinks)
    return None


def exists(path: Path) -> bool:
    """Whether something is there. `Path.exists` also answers False when the disk fails, and this raises instead."""
    return status_of(path) is not None


def is_file(path: Path) -> bool:
    """Whether a plain file is there. Like `exists`, it raises when the disk fails."""
    return (status := status_of(path)) is not None and stat.S_ISREG(status.st_mode)


def refuse_other_contents(path: Path, data: bytes) -> None:
    """Refuse to go on if writing `data` would replace a file that holds something else."""
    with refusals("write", path):
        if (status := status_of(path)) and (status.st_size != len(data) or path.read_bytes() != data):
            raise BadValueError(f"{path} exists, with other contents. Choose another name, or pass force=True.")


def flush_folder(path: Path) -> None:
    """Make a rename or a removal in this folder survive a power cut."""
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
    """Write a file atomically: afterwards `path` holds either all of `data` or what it held before.

    Args:
        path: The file to write. Its folder is made if need be.
        data: Its new contents.
        durable: Whether to flush it to the disk, so that it survives a power cut.
        partial: The temporary file that is written first and then renamed. A killed process leaves it behind. By
            default it is a hidden file beside `path`.
        check: Called just before the rename. If it raises, the old file stays.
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
            flush_folder(path.parent)


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Hold a file lock that processes share, waiting at most `seconds` for it. It is released if its process dies."""
    from filelock import FileLock, Timeout

    with refusals("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(path).acquire(timeout=seconds, poll_interval=0.002)
        except Timeout as error:
            raise UnavailableError(f"Another writer has held {path} for {seconds:g} s. Try again.") from error
    with held:
        yield
