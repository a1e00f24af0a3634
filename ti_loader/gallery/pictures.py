"""A gallery's folder of pictures. Each is named by a hash of what it was made from, so none is made twice."""

import hashlib
import io
import re
from collections.abc import Container
from pathlib import Path

from PIL import Image, ImageOps

from ti_loader.errors import BadValueError
from ti_loader.formats import limits
from ti_loader.formats.refusals import Refusal, decoding
from ti_loader.storage import Blob
from ti_loader.storage.folder import write_file

_FOLDER = "pictures"
_OURS = re.compile(r"ti-[0-9a-f]{32}\.jpg")
_PREVIEW_SIDE = 768
_PREVIEW_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF")


def file_for(inputs: bytes) -> str:
    """A picture's path from the gallery's folder."""
    return f"{_FOLDER}/ti-{hashlib.sha256(inputs).hexdigest()[:32]}.jpg"


def save(picture: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=92, subsampling=0, comment=b"")
    write_file(path, buffer.getvalue())  # It is durable, because a file that exists is never made again.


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
    for path in (folder / _FOLDER).glob("*"):
        if _OURS.fullmatch(path.name) and f"{_FOLDER}/{path.name}" not in used:
            path.unlink()
