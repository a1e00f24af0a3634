"""Decodes a training picture's file, and turns it into the square of pixels that a VAE takes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ti_loader.errors import BadValueError

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
# HEIC and JPEG XL cannot be decoded. They are listed so that they are reported, not passed over.
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".jxl")
MAX_BYTES = 256 << 20


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    """Open a picture. Any failure, here or while the block decodes it, becomes an error that names the file."""
    try:
        yield Image.open(io.BytesIO(data), formats=FORMATS)
    except Exception as error:  # Each of Pillow's decoders has its own ways to reject damage.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise BadValueError(f"{name} cannot be read as a picture ({cause}). Save it again as PNG or JPEG.") from error


def area(data: bytes, name: str) -> int:
    """How many pixels a picture has. Only its header is read."""
    with _opened(data, name) as picture:
        return picture.width * picture.height


def decode(data: bytes, name: str, *, rough: bool = False) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent.

    With `rough`, a JPEG is decoded at an eighth of its size, which finds the same damage in less time.
    A decoded photo can take 100 MB, so the picture is copied only where it has to change.
    """
    with _opened(data, name) as picture:
        if rough:
            picture.draft(None, (1, 1))
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8)).convert("RGB")
        if picture.has_transparency_data:
            front, white = _in_mode(picture, "RGBA"), Image.new("RGB", picture.size, "white")
            white.paste(front, mask=front)
            return white
        return _in_mode(picture, "RGB")


def _in_mode(picture: Image.Image, mode: str) -> Image.Image:
    """The picture in this Pillow mode, copied only if it has another."""
    picture.load()
    return picture if picture.mode == mode else picture.convert(mode)


def squared(picture: Image.Image, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The picture's middle square as `[3, size, size]` values from -1 to 1, and SDXL's `time_ids` for it.

    Those are the original height and width, the crop's top and left, and the final height and width.
    """
    square = ImageOps.fit(picture, (size, size))
    top, left = ((side * size // min(picture.size) - size) // 2 for side in (picture.height, picture.width))
    pixels = torch.tensor(np.asarray(square)).permute(2, 0, 1) / 127.5 - 1
    return pixels, torch.tensor([picture.height, picture.width, top, left, size, size])
