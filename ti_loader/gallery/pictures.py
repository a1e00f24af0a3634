"""Names, writes and removes the picture files in a gallery's folder.

A picture is named by a hash of what it was made from, so none is made twice. The pictures of a registry's version lie
in a subfolder of their own, called a *shelf*, so that they can be removed when that version is deleted or purged.
"""

import hashlib
import io
import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageOps

from ti_loader.errors import BadValueError
from ti_loader.formats import limits
from ti_loader.formats.refusals import Refusal, decoding
from ti_loader.storage import Blob
from ti_loader.storage.folder import write_file

_FOLDER = "pictures"
# The files that a gallery may remove: its pictures, and the partial files that a killed run leaves.
_OURS = re.compile(r"ti-[0-9a-f]{32}\.jpg|\.[0-9a-f]{32}\.part")
_PREVIEW_SIDE = 768
_PREVIEW_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF")


def file_for(inputs: bytes, shelf: str | None = None) -> str:
    """The path, from the gallery's folder, of the picture that is made from `inputs`. It lies on `shelf` if given."""
    return f"{shelf or _FOLDER}/ti-{hashlib.sha256(inputs).hexdigest()[:32]}.jpg"


def shelves_of(registry: str) -> str:
    """The path, from the gallery's folder, of the folder that holds the shelves of the registry at this location."""
    return f"{_FOLDER}/registry-{hashlib.sha256(os.fsencode(registry.rstrip('/'))).hexdigest()[:12]}"


def save(picture: Image.Image, path: Path) -> None:
    """Write a picture as a JPEG with no metadata."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=92, subsampling=0, comment=b"")
    write_file(path, buffer.getvalue())  # The write is synced to disk, because an existing file is never made again.


def copy_preview(blob: Blob, folder: Path) -> str:
    """Put a small, upright copy of a preview into the gallery, without its metadata. Returns its path from there."""
    try:
        if blob.size > limits.MAX_FILE:
            raise BadValueError(f"{blob.location} has {blob.size:,} bytes, and a preview may have {limits.MAX_FILE:,}.")
        data = blob.read(0, blob.size)
    finally:
        blob.close()
    if not (folder / (file := file_for(data))).exists():
        save(_small(data, blob.location), folder / file)
    return file


def _small(data: bytes, location: str) -> Image.Image:
    """Decode a preview: upright, on white where it is transparent, and no larger than `_PREVIEW_SIDE`."""
    try:
        with decoding, Image.open(io.BytesIO(data), formats=_PREVIEW_FORMATS) as opened:
            opened.draft(None, (_PREVIEW_SIDE, _PREVIEW_SIDE))  # A large JPEG can be decoded at a fraction of its size.
            if opened.width * opened.height > 4 * limits.MAX_PIXELS:
                raise BadValueError(f"{location} has more than {4 * limits.MAX_PIXELS:,} pixels. Make it smaller.")
            picture = ImageOps.exif_transpose(opened)
            picture = (picture.point(lambda value: value / 257) if picture.mode == "I;16" else picture).convert("RGBA")
    except Refusal as refusal:
        raise BadValueError(f"{location} is damaged, or is not a picture. Download it again.") from refusal
    picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def prune(folder: Path, used: Container[str]) -> None:
    """Remove the pictures that a gallery made and no longer shows."""
    for shelf in (folder / _FOLDER, *folder.glob(f"{_FOLDER}/registry-*/*/")):
        _clear(folder, shelf, used)


def keep_shelves(folder: Path, registry: str, kept: Container[str | None]) -> None:
    """Remove this registry's shelves, except those in `kept`.

    The registry's folder is made even if it stays empty, as the record that this gallery has shown that registry.
    """
    (shelves := folder / shelves_of(registry)).mkdir(parents=True, exist_ok=True)
    for shelf in shelves.glob("*/"):
        if shelf.relative_to(folder).as_posix() not in kept:
            _clear(folder, shelf, ())
            with suppress(OSError):  # It stays if somebody has put a file there.
                shelf.rmdir()


def _clear(folder: Path, shelf: Path, used: Container[str]) -> None:
    """Remove the gallery's own files from one shelf, except those in `used`."""
    for path in shelf.glob("*"):
        if _OURS.fullmatch(path.name) and path.relative_to(folder).as_posix() not in used:
            path.unlink()
