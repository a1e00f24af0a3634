"""The exports that `enable_onnx_text_encoder()` makes for itself. They hold no embedding and no trigger."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from ti_loader.errors import TILoaderError
from ti_loader.onnx.manifest import FORMAT, Manifest
from ti_loader.onnx.writing.exports import export_weights_alone
from ti_loader.onnx.writing.staging import WAIT_SECONDS, checksum
from ti_loader.storage.folder import locked

CACHED_EXPORTS = 8


def cached_export(pipe: Any, dtype: str, hashes: Sequence[str]) -> Path:
    """The folder of an export of the weights with these hashes. A missing or damaged one is made anew."""
    cache = platformdirs.user_cache_path("ti_loader") / "onnx"
    folder = cache / f"{FORMAT}-{hashlib.sha256(repr((dtype, hashes)).encode()).hexdigest()[:32]}"
    with locked(cache.with_suffix(".lock"), WAIT_SECONDS):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            export_weights_alone(pipe, folder, dtype)
        folder.touch()
        for age, other in enumerate(sorted(cache.iterdir(), key=os.path.getmtime, reverse=True)):
            # A name with no format in it is of format 1, whose exports held the embeddings that were loaded.
            if other != folder and (age >= CACHED_EXPORTS or "-" not in other.name):
                shutil.rmtree(other, ignore_errors=True)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        return all(checksum(folder / name) == listed for name, listed in Manifest.read(folder).files.items())
    except (TILoaderError, OSError):
        return False
