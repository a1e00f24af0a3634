"""Keeps the exports that `enable_onnx_text_encoder()` makes when it is given no folder.

They are in the user's cache folder, and hold no embedding and no trigger.
"""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from ti_loader.errors import TILoaderError
from ti_loader.onnx.manifest import FORMAT, read_manifest
from ti_loader.onnx.names import DATA_FILE
from ti_loader.onnx.writing.exports import export_weights_alone
from ti_loader.onnx.writing.staging import WAIT_SECONDS, checksum
from ti_loader.pipeline.slots import Slot
from ti_loader.storage.folder import locked

CACHED_EXPORTS = 8


def cached_export(slots: Sequence[Slot], dtype: str, hashes: Sequence[str], *, check_weights: bool) -> Path:
    """The folder of an export of the weights with these hashes. A missing or damaged one is made anew.

    Opening an export checks each encoder's data file, which is large. So it is checked here only with `check_weights`.
    """
    unchecked = [] if check_weights else [f"{slot.role.name}/{DATA_FILE}" for slot in slots]
    cache = platformdirs.user_cache_path("ti_loader") / "onnx"
    folder = cache / f"{FORMAT}-{hashlib.sha256(repr((dtype, hashes)).encode()).hexdigest()[:32]}"
    with locked(cache.with_suffix(".lock"), WAIT_SECONDS):
        if not _is_whole(folder, unchecked):
            shutil.rmtree(folder, ignore_errors=True)
            export_weights_alone(slots, folder, dtype)
        folder.touch()
        for age, other in enumerate(sorted(cache.iterdir(), key=os.path.getmtime, reverse=True)):
            # A name with no format in it is of format 1, whose exports held the embeddings that were loaded.
            if other != folder and (age >= CACHED_EXPORTS or "-" not in other.name):
                shutil.rmtree(other, ignore_errors=True)
    return folder


def _is_whole(folder: Path, unchecked: Sequence[str]) -> bool:
    """Whether the folder has a manifest, and each file but the `unchecked` ones has the checksum that it lists."""
    try:
        files = read_manifest(folder).files
        return all(name in unchecked or checksum(folder / name) == listed for name, listed in files.items())
    except TILoaderError, OSError:
        return False
