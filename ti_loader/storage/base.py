"""What every kind of storage offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from ti_loader.errors import AccessError, UnavailableError

HEAD = 4 << 20  # The first request asks for this much, which is all of any ordinary embedding file.


class Blob(ABC):
    """A file that is read in ranges, so that a large one need not be fetched whole. It may be a folder."""

    remote = True

    def __init__(self, location: str, size: int | None = None) -> None:
        self.location = location
        self._size = size
        self._head: bytes | None = None

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def size(self) -> int:
        if self._size is None:
            self.read(0, 0)
        return self._size or 0

    def read(self, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, or up to the end of the file."""
        if self._head is None:
            self._head, self._size = self.fetch(0, HEAD)
        end = min(end, self.size)
        if end <= len(self._head) or end <= start:
            return self._head[start:end]
        return self._head[start:] + self.fetch(max(start, len(self._head)), end)[0]

    def close(self) -> None:
        self._head = None

    @abstractmethod
    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        """A range of bytes and the size of the whole. Raises `NotFoundError` for a folder."""

    @abstractmethod
    def files(self) -> list["Blob"]:
        """Every file below this location, taken as a folder."""

    @abstractmethod
    def sibling(self, name: str) -> "Blob":
        """The file of that name in the same folder."""


class MissingOrForbiddenError(AccessError):
    """S3's answer for a key that may not be read, and for a missing key if the caller may not list it."""


def no_answer(location: str, seconds: float) -> UnavailableError:
    return UnavailableError(
        f"Cannot reach {location}: no whole answer came within {seconds:g} s. Check the network and the store."
    )


class Stored(NamedTuple):
    """An object as it was read or written. A folder compares contents, and has no ETag."""

    data: bytes
    etag: str = ""


class Copy(NamedTuple):
    """Bytes that a store holds under a key. A versioned bucket also holds those that were overwritten."""

    key: str
    version_id: str | None = None
    is_current: bool = True


class Store(Protocol):
    """Small objects under keys, with a conditional write."""

    location: str
    identity: str | None  # What tells a remote store from all others. None for a local one.
    caller: str  # What tells the credentials that it is read with from others. It holds no secret.

    @property
    def attempts(self) -> int:
        """How often a request that fails may be made."""

    def child(self, folder: str) -> "Store":
        """The store in one of this one's folders. Opening it costs no request."""

    def get(self, key: str, known: Stored | None = None) -> Stored:
        """The object, or `known` itself if that is still current. Raises `NotFoundError`."""

    def swap(self, key: str, data: bytes, old: Stored | None) -> Stored | None:
        """Write if the object is still `old`, or with None if there is no object. Returns what was written.

        None does not prove that the write failed: its reply may have been lost, and the request sent again.
        """

    def tags(self, folder: str) -> dict[str, str]:
        """For the name of each object in a folder, a text that changes whenever the object does."""

    def has_any(self, folder: str) -> bool:
        """Whether anything is below a folder. It takes one request, however much there is."""

    def copies(self, key: str) -> list[Copy]:
        """All that is held under a key, or below it if it ends with a slash."""

    def erase(self, copy: Copy) -> None:
        """Remove a copy for good. One that is gone already is no error."""

    def tidy(self) -> None:
        """Remove what killed writers left half written."""


def is_hidden(name: str) -> bool:
    """Whether a tool made this file or folder for itself, like `.git` or macOS's `._name.pt`."""
    return name.startswith(".") or name == "__MACOSX"
