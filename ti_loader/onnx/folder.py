"""Reading an export's files, each checked against its manifest."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ti_loader.errors import AccessError, TILoaderError
from ti_loader.onnx.manifest import Manifest, tokenizer_of
from ti_loader.onnx.names import INCOMING, TOKENIZER_FILES


class DamagedFileError(TILoaderError):
    """One of an export's files is missing, or is not what the manifest lists."""


class ExportFolder:
    """The export that a folder held when this was made. It gives that export's bytes or an error, never another's.

    Attributes:
        path: The folder, as an absolute path.
        manifest: What the export says of itself.

    Example:
        >>> graph = ExportFolder("encoder").read("text_encoder/model.onnx")
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = Manifest.read(self.path)

    def read(self, name: str) -> bytes:
        """The bytes of the file at this path in the folder. Raises `TILoaderError` if it is missing or damaged."""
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
        if Manifest.read(self.path) != self.manifest:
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
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except PermissionError as error:
        raise AccessError(f"{path} may not be read by this user. Give read access to the whole export.") from error
