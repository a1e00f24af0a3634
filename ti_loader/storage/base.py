"""What every kind of storage offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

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


class Stored(NamedTuple):
    data: bytes
    etag: str


class Store(Protocol):
    """Small objects under keys, with a conditional write."""

    location: str
    identity: str | None  # What tells a remote store from all others. None for a local one.

    def get(self, key: str, known: Stored | None = None) -> Stored:
        """The object, or `known` itself if that is still current. Raises `NotFoundError`."""

    def swap(self, key: str, data: bytes, etag: str | None) -> bool:
        """Write if the object has this ETag, or with None if there is no object.

        False does not prove that the write failed: its reply may have been lost, and the request sent again.
        """

    def keys(self, folder: str) -> list[str]:
        """The names of the objects in a folder."""


def is_hidden(name: str) -> bool:
    """Whether a tool made this file or folder for itself, like `.git` or macOS's `._name.pt`."""
    return name.startswith(".") or name == "__MACOSX"
