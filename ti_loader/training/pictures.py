"""A picture's file to the square of pixels that a VAE takes."""

import io

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ti_loader.errors import BadValueError

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
# HEIC and JPEG XL cannot be decoded. They are listed so that they are reported, not passed over.
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".jxl")
MAX_BYTES = 256 << 20


def decode(data: bytes, name: str) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=FORMATS))
        if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except Exception as error:  # Each of Pillow's decoders has its own ways to reject damage.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise BadValueError(f"{name} cannot be read as a picture ({cause}). Save it again as PNG or JPEG.") from error


def squared(picture: Image.Image, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The middle square as `[3, size, size]` from -1 to 1, and the six sizes and offsets that SDXL is told."""
    square = ImageOps.fit(picture, (size, size))
    top, left = ((side * size // min(picture.size) - size) // 2 for side in (picture.height, picture.width))
    pixels = torch.tensor(np.asarray(square)).permute(2, 0, 1) / 127.5 - 1
    return pixels, torch.tensor([picture.height, picture.width, top, left, size, size])
