"""Presents bytes or an open binary file, such as an upload, as a `Blob`."""

import inspect
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TypeGuard

from ti_loader.errors import BadValueError, NotFoundError, TILoaderError
from ti_loader.storage.base import Blob

type Data = bytes | bytearray | memoryview | IO[bytes]


def is_data(source: object) -> TypeGuard[Data]:
    """Whether a source is a file's contents, and not the place of a file."""
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


class DataBlob(Blob):
    """Bytes, or a binary file. A file that can seek is read from its start, and is left open and where it was.

    Args:
        source: The bytes or the file.
        limit: How many bytes may be taken from a stream that cannot seek, since it must be held whole.
    """

    remote = False

    def __init__(self, source: Data, limit: int) -> None:
        # Web frameworks give an upload a `filename`, and use its `name` for the form's field.
        path = source.filename if hasattr(source, "filename") else getattr(source, "name", None)
        self._path = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        super().__init__(self._path or "<data>")
        self._file: IO[bytes] = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
        if inspect.iscoroutinefunction(self._file.read):
            raise BadValueError(f"{self.location} is an asynchronous file. Pass `await file.read()` instead.")
        with self._refusals():
            if not isinstance(self._file.read(0), bytes):
                raise BadValueError(f"{self.location} is open as text. Open it in binary mode, with 'rb'.")
            if not (hasattr(self._file, "seekable") and self._file.seekable()):
                self._file = self._whole_stream(limit)
        # Read now, in the caller's thread. One file may be given under two triggers, and threads would race on it.
        self.read(0, 0)

    @property
    def name(self) -> str:
        return "" if self._path == "<stdin>" else os.path.basename(self._path)

    def as_file(self) -> IO[bytes]:
        """Return a file with the same contents and name that can be read again, even if the source was a stream."""
        return self._file

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except TILoaderError:
            raise
        except (OSError, ValueError) as error:
            raise BadValueError(
                f"Cannot read {self.location} ({error}). Pass a file that is open, or bytes."
            ) from error

    def _whole_stream(self, limit: int) -> io.BytesIO:
        whole = io.BytesIO()
        whole.name = self._path
        while part := self._file.read(limit + 1 - whole.tell()):
            whole.write(part)
            if whole.tell() > limit:
                raise BadValueError(
                    f"{self.location} is a stream of over {limit:,} bytes, which is too large for an embedding. "
                    "If it is a LoRA with embeddings in it, pass its bytes or a file that can seek."
                )
        return whole

    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        with self._refusals():
            position = self._file.tell()
            try:
                self._file.seek(0, os.SEEK_END)
                size = self._file.tell()
                self._file.seek(start)
                return self._file.read(max(0, min(end, size) - start)), size
            finally:
                self._file.seek(position)

    def files(self) -> list[Blob]:
        raise NotFoundError(f"{self.location} is not a folder.")

    def sibling(self, name: str) -> Blob:
        raise NotFoundError(f"{self.location} has no {name} beside it.")
