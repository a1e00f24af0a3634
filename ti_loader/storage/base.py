"""Defines the two interfaces of storage: `Blob` for reading files, and `Store` for a registry's objects."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from ti_loader.errors import AccessError, UnavailableError

HEAD = 4 << 20  # The first request asks for this much, which is all of any ordinary embedding file.


class Blob(ABC):
    """A file that is read in ranges, so that a large one need not be fetched whole.

    Whether a location is a file or a folder is only known once it is read. For a folder, reading raises
    `NotFoundError`, and `files` lists what is in it.

    Attributes:
        location: The path or address, as messages show it.
        remote: Whether reading waits for the network, so that it pays to read many blobs on threads.
    """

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
        """Return the bytes from `start` up to `end`, or up to the end of the file if that comes first."""
        if self._head is None:
            self._head, self._size = self.fetch(0, HEAD)
        end = min(end, self.size)
        if end <= len(self._head) or end <= start:
            return self._head[start:end]
        return self._head[start:] + self.fetch(max(start, len(self._head)), end)[0]

    def close(self) -> None:
        """Free the bytes that are kept from the start of the file."""
        self._head = None

    @abstractmethod
    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        """Return a range of bytes and the size of the whole file. Raises `NotFoundError` for a folder."""

    @abstractmethod
    def files(self) -> list[Blob]:
        """Treat this location as a folder, and list every file below it that is not hidden."""

    @abstractmethod
    def sibling(self, name: str) -> Blob:
        """Return the file of that name in the same folder."""


class MissingOrForbiddenError(AccessError):
    """S3 denied a read. Without the permission to list, it does that for a missing key too, so either may be true."""


def no_answer(location: str, seconds: float) -> UnavailableError:
    """Make the error for a request that has run past its deadline."""
    return UnavailableError(
        f"Cannot reach {location}: no whole answer came within {seconds:g} s. Check the network and the store."
    )


class StoredObject(NamedTuple):
    """An object's contents as they were read or written. The ETag is empty in a folder, which compares contents."""

    data: bytes
    etag: str = ""


class StoredCopy(NamedTuple):
    """One copy of an object that a store holds. A versioned bucket also holds the copies that were overwritten."""

    key: str
    version_id: str | None = None
    is_current: bool = True


class Store(Protocol):
    """A place that keeps small objects under keys and can write one conditionally: a folder or an S3 prefix.

    Attributes:
        location: The path or address, as messages show it.
        identity: A text that tells a remote store from all others, or None for a local folder.
        caller: A text that tells the credentials in use from other credentials. It holds no secret.
    """

    location: str
    identity: str | None  # What tells a remote store from all others. None for a local one.
    caller: str  # What tells the credentials that it is read with from others. It holds no secret.

    @property
    def attempts(self) -> int:
        """How many times a failing request may be tried."""

    def child(self, folder: str) -> Store:
        """Return the store in one of this store's folders. Opening it costs no request."""

    def get(self, key: str, known: StoredObject | None = None) -> StoredObject:
        """Return an object, or `known` itself if that is still current. Raises `NotFoundError` for a missing key."""

    def swap(self, key: str, data: bytes, old: StoredObject | None) -> StoredObject | None:
        """Write an object only if it is still `old`, or, when `old` is None, only if it does not exist yet.

        Returns what was written, or None if the condition failed. None does not prove that nothing was written: the
        reply to a successful write may have been lost, and the repeated request then fails the condition.
        """

    def tags(self, folder: str) -> dict[str, str]:
        """Map the name of each object in a folder to its tag, a text that changes whenever the object does."""

    def has_any(self, folder: str) -> bool:
        """Tell whether anything is below a folder. It takes one request, however much there is."""

    def copies(self, key: str) -> list[StoredCopy]:
        """List every copy that is held under a key, or below it if the key ends with a slash."""

    def erase(self, copy: StoredCopy) -> None:
        """Remove a copy for good. One that is gone already is no error."""

    def tidy(self) -> None:
        """Remove the half-written files that killed writers have left."""


def is_hidden(name: str) -> bool:
    """Whether a tool made this file or folder for itself, like `.git` or macOS's `._name.pt`."""
    return name.startswith(".") or name == "__MACOSX"
