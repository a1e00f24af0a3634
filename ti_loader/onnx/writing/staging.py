"""Puts an export in place so that it appears whole or not at all, and replaces only an earlier export's files.

The export is written to a hidden subfolder, the *stage*. One rename then makes that the *incoming* folder. From that
moment readers take it for the folder's export, whether each of its files is still there or has moved to its place. If
the writer is killed while moving them, the next writer finishes the move.
"""

import hashlib
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx.manifest import Manifest, read_manifest_file, tokenizer_of
from ti_loader.onnx.names import (
    CONFIG_FILE,
    DATA_FILE,
    INCOMING,
    MANIFEST_FILE,
    MODEL_FILE,
    PROBE_FILE,
    TOKENIZER_FILES,
)
from ti_loader.onnx.writing import triton
from ti_loader.storage.folder import exists, is_file, locked

STAGE = ".ti_loader-stage"
LOCK_FILE = ".ti_loader-lock"
WAIT_SECONDS = 600  # For another export to the same place.


def files_of(models: Collection[str]) -> list[str]:
    """The files of an export of these models, without Triton's. A vision model's subfolder is the folder itself."""
    if "." in models:
        return [MODEL_FILE, DATA_FILE]
    graphs = [f"{model}/{name}" for model in models for name in (MODEL_FILE, DATA_FILE, PROBE_FILE, CONFIG_FILE)]
    return graphs + [f"{tokenizer_of(model)}/{name}" for model in models for name in TOKENIZER_FILES]


def checksums(stage: Path) -> dict[str, str]:
    """The SHA-256 of each file in a folder, as a manifest lists them."""
    return {path.relative_to(stage).as_posix(): checksum(path) for path in sorted(stage.rglob("*")) if is_file(path)}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staged(folder: Path, planned: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, the export in it moves to `folder`.

    The `planned` files are checked for clashes before any work is done.
    """
    if folder.is_file():
        raise BadValueError(f"{folder} is a file. Give a folder for the export.")
    existed, stage = exists(folder), folder / STAGE
    try:
        with _only_writer(folder):
            _move_in(folder)
            shutil.rmtree(stage, ignore_errors=True)
            _refuse_clashes(folder, planned)
            stage.mkdir()
            try:
                yield stage
                _keep_edited_settings(folder, stage)
                _refuse_clashes(folder, _waiting(stage))
                stage.rename(folder / INCOMING)
            finally:
                shutil.rmtree(stage, ignore_errors=True)
            _move_in(folder)
    except TILoaderError:
        raise
    except OSError as error:
        raise TILoaderError(f"Cannot write the export to {folder}: {error}.") from error
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # This works only if nothing was written.


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    with locked(folder / LOCK_FILE, WAIT_SECONDS):
        try:
            yield
        finally:
            with suppress(OSError):  # A writer that waits on the removed file sees that, and makes a new one.
                (folder / LOCK_FILE).unlink()


def _earlier(folder: Path) -> Manifest | None:
    """The manifest of the export that is in place, if there is one."""
    return read_manifest_file(folder / MANIFEST_FILE) if exists(folder / MANIFEST_FILE) else None


def _own_files(folder: Path) -> list[str]:
    """The files of the export that is in place. Triton settings that were edited since are the user's."""
    if not (earlier := _earlier(folder)):
        return []
    if not earlier.files:  # Format 1 has no list.
        ours = [model for model in earlier.models if triton.has_own_settings(folder, model)]
        return files_of(earlier.models) + triton.files_of(ours)
    settings = [name for name in map(triton.settings_of, earlier.models) if is_file(folder / name)]
    edited = [name for name in settings if checksum(folder / name) != earlier.files.get(name)]
    return [name for name in earlier.files if name not in edited]


def _keep_edited_settings(folder: Path, stage: Path) -> None:
    """Leave the folder's Triton settings alone if the new ones equal those that the earlier export wrote.

    The user's edits to them then survive.
    """
    earlier, new = _earlier(folder), read_manifest_file(stage / MANIFEST_FILE)
    for name in map(triton.settings_of, new.models):
        if earlier and name in new.files and earlier.files.get(name) == new.files[name] and (folder / name).is_file():
            (stage / name).unlink()


def _refuse_clashes(folder: Path, names: Collection[str]) -> None:
    """Raise if writing these files would replace anything that is not part of the earlier export."""
    own = _own_files(folder)
    for name in names:
        path = folder / name
        taken = [parent for parent in path.parents if parent.exists() and not parent.is_dir()]
        if taken or path.is_dir() or (exists(path) and name not in own):
            raise BadValueError(
                f"{taken[0] if taken else path} exists and is no part of an export, or has been edited. "
                "Move it away, or choose another folder."
            )


def _waiting(stage: Path) -> list[str]:
    """The files of a staged or incoming export that have not been moved out yet."""
    return [name for name in read_manifest_file(stage / MANIFEST_FILE).files if exists(stage / name)]


def _move_in(folder: Path) -> None:
    """Put the incoming export, if there is one, in its place. Each step may be repeated after a kill."""
    incoming = folder / INCOMING
    if exists(incoming / MANIFEST_FILE):
        kept, waiting = read_manifest_file(incoming / MANIFEST_FILE).files, _waiting(incoming)
        outdated = [name for name in _own_files(folder) if name not in kept]
        # Graphs go first and come last, so that plain ONNX Runtime never finds one beside another's weights.
        for name in sorted(outdated + waiting, key=lambda name: not name.endswith(MODEL_FILE)):
            (folder / name).unlink(missing_ok=True)
        for name in outdated:
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()  # One that holds a user's file stays.
        for name in sorted(waiting, key=lambda name: name.endswith(MODEL_FILE)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(incoming / name, folder / name)
        (incoming / MANIFEST_FILE).replace(folder / MANIFEST_FILE)
    shutil.rmtree(incoming, ignore_errors=True)
