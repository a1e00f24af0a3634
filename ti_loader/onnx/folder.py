"""Reads the files of an export, and checks each against the checksum in its manifest."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ti_loader.errors import AccessError, TILoaderError
from ti_loader.onnx.manifest import read_manifest, tokenizer_of
from ti_loader.onnx.names import INCOMING, TOKENIZER_FILES


class DamagedFileError(TILoaderError):
    """One of an export's files is missing, or is not what the manifest lists."""


class ExportFolder:
    """A reader for the export that a folder held when this object was made.

    If the folder is exported to again, a read raises an error instead of returning a file of the newer export.

    Attributes:
        path: The folder, as an absolute path.
        manifest: The contents of its `manifest.json`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = read_manifest(self.path)

    def read(self, name: str) -> bytes:
        """Return the bytes of the file at this path in the folder, or raise if it is missing or damaged."""
        name = PurePosixPath(name).as_posix()
        data = None
        if self.manifest.files:
            # Files move out of the incoming folder and never into it, so this order cannot miss one.
            for path in (self.path / INCOMING / name, self.path / name):
                data = _contents(path)
                if data is not None and hashlib.sha256(data).hexdigest() == self.manifest.files.get(name):
                    return data
        else:
            data = _contents(self.path / name)
        if read_manifest(self.path) != self.manifest:
            raise TILoaderError(f"The export in {self.path} was replaced while it was being opened. Open it again.")
        if data and not self.manifest.files:
            return data
        found = "missing" if data is None else "damaged: its checksum is not the manifest's" if data else "empty"
        raise DamagedFileError(f"{self.path / name} is {found}. Export again, or copy the whole export again.")

    @contextmanager
    def tokenizer_copy(self, model: str) -> Iterator[Path]:
        """Yield a temporary folder with the checked files of a model's tokenizer, for `from_pretrained`."""
        with tempfile.TemporaryDirectory() as copy:
            for name in TOKENIZER_FILES:
                Path(copy, name).write_bytes(self.read(f"{tokenizer_of(model)}/{name}"))
            yield Path(copy)


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return None
    except PermissionError as error:
        raise AccessError(f"{path} may not be read by this user. Give read access to the whole export.") from error
