"""An export appears whole or not at all, and replaces nothing but an earlier export."""

import hashlib
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ti_loader.errors import BadValueError
from ti_loader.onnx.manifest import Manifest, tokenizer_of
from ti_loader.onnx.names import DATA_FILE, MANIFEST_FILE, MODEL_FILE
from ti_loader.onnx.writing.triton import TRITON_FOLDER


def entries(models: Collection[str]) -> set[str]:
    """The names that an export of these models may write. A vision model's subfolder is the folder itself."""
    own = {MODEL_FILE, DATA_FILE} if "." in models else {*models, TRITON_FOLDER}
    return {MANIFEST_FILE, *own, *map(tokenizer_of, own)}


@contextmanager
def staged(folder: Path, models: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder, whose contents move to `folder` if the block ends well."""
    earlier = entries(Manifest.read(folder).models) if (folder / MANIFEST_FILE).exists() else set()
    if taken := [path for path in (folder / name for name in entries(models) - earlier) if path.exists()]:
        raise BadValueError(f"{taken[0]} exists and is no part of an export. Choose another folder.")
    if folder.is_file():
        raise BadValueError(f"{folder} is a file. Give a folder for the export.")
    existed = folder.exists()
    stage = (folder if existed else folder.parent) / f".{uuid.uuid4().hex}.part"
    stage.mkdir(parents=True)
    try:
        yield stage
        if not existed:
            stage.rename(folder)
            return
        new = sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST_FILE)
        for name in sorted(earlier, key=lambda name: name != MANIFEST_FILE):
            if (folder / name).exists():
                (folder / name).rename(stage / f"old-{name}")
        for path in new:
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def checksums(stage: Path) -> dict[str, str]:
    """The SHA-256 of each file in a folder, as a manifest lists them."""
    return {path.relative_to(stage).as_posix(): _checksum(path) for path in sorted(stage.rglob("*")) if path.is_file()}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
