"""AUTOMATIC1111's pictures, which carry an embedding as JSON: in a text chunk, and again in two pixel strips.

A folder holds many previews beside them. Decoding one takes tens of milliseconds, so most are told apart without it.
"""

import base64
import io
import json
import struct
import zlib

import numpy as np

from ti_loader.formats import limits
from ti_loader.formats.refusals import Refusal, damaged, decoding

PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_KEYWORD = b"sd-ti-embedding\0"
_ZLIB_HEADERS = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


def _no_embedding() -> Refusal:
    return Refusal(
        "is a picture with no embedding in it. If it had one, resizing or lossy compression destroyed it: "
        "get the original PNG or the .pt file.",
        side_file=True,
    )


def is_picture(head: bytes) -> bool:
    return head[8:12] == b"WEBP" or head[4:12] == b"ftypavif" or head.startswith((PNG_MAGIC, b"\xff\xd8\xff"))


def _inflate(data: bytes) -> bytes:
    """Inflate one zlib stream, and ignore whatever follows it."""
    inflated = zlib.decompressobj().decompress(data, limits.MAX_JSON + 1)
    limits.check("its unpacked size is over", len(inflated), limits.MAX_JSON)
    return inflated


def _from_chunk(png: bytes) -> bytes | None:
    """The JSON in a PNG's text chunk, if it has one. Pillow would refuse a compressed chunk of 47 vectors or more."""
    position = len(PNG_MAGIC)
    while position + 12 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, position)
        start, position = position + 8, position + length + 12
        if kind not in (b"tEXt", b"zTXt", b"iTXt") or not png.startswith(_KEYWORD, start):
            continue
        if zlib.crc32(png[start - 4 : position - 4]).to_bytes(4) != png[position - 4 : position]:
            raise damaged("its text chunk has a wrong checksum")
        text = png[start + len(_KEYWORD) : position - 4]
        with decoding:
            if kind == b"zTXt":
                text = _inflate(text[1:])
            elif kind == b"iTXt":
                body = text[2:].split(b"\0", 2)[2]
                text = _inflate(body) if text[0] else body
            limits.check("its text's size is", len(text), limits.MAX_JSON)
            return base64.b64decode(text)
    return None


def _key(length: int) -> np.ndarray:
    """The values with which A1111 scrambles a strip: a linear congruential sequence, modulo 2**32, in closed form."""
    powers = np.full(length, 1664525, np.uint32)
    powers[0] = 1
    states = powers.cumprod(dtype=np.uint32).cumsum(dtype=np.uint32) * np.uint32(1013904223)
    return np.asarray(states % 255 % 16, np.uint8)


# How a strip can begin: for each zlib header, the low four bits of its first pixel's red and green, as one byte.
_FIRST_PIXELS = [int(red << 4 | green) for red, green in np.array(list(map(list, _ZLIB_HEADERS))) & 15 ^ _key(2)]


def _pixels(data: bytes) -> np.ndarray:
    from PIL import Image  # The server reads the registry's files with this package, and has no Pillow.

    with decoding:
        picture = Image.open(io.BytesIO(data), formats=["PNG", "WEBP", "AVIF"])
        limits.check("its pixels number", picture.width * picture.height, limits.MAX_PIXELS, side_file=True)
        return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _png_may_have_strips(png: bytes) -> bool:
    """Decode the top row alone, by giving the picture a height of 1, and look for the start of a zlib stream."""
    header = png[12:29]
    pixels = int.from_bytes(header[4:8]) * int.from_bytes(header[8:12])
    limits.check("its pixels number", pixels, limits.MAX_PIXELS, side_file=True)
    if not header.endswith(b"\0"):  # An interlaced picture does not begin with its top row.
        return True
    header = header[:8] + (1).to_bytes(4) + header[12:]
    (row,) = _pixels(b"".join([png[:12], header, zlib.crc32(header).to_bytes(4), memoryview(png)[33:]]))
    lit = np.flatnonzero(row.all(axis=1))
    if not lit.size:  # The strips may begin below a black border.
        return True
    first = row[: lit[0] + 1] & 15
    return bool(np.isin(first[:, 0] << 4 | first[:, 1], _FIRST_PIXELS).any())


def _is_lossless_webp(webp: bytes) -> bool:
    position = 12
    while position < len(webp) and (kind := webp[position : position + 4]) != b"VP8 ":
        if kind == b"VP8L":
            return True
        length = int.from_bytes(webp[position + 4 : position + 8], "little")
        position += 8 + length + length % 2
    return False


def _has_full_colour(avif: bytes) -> bool:
    """Whether the AV1 profile is one that keeps a colour for every pixel. The usual profile, 0, cannot."""
    boxes = avif.partition(b"mdat")[0].split(b"av1C")[1:]
    return any(box[1:2] >= b"\x20" for box in boxes)


def _may_have_strips(data: bytes) -> bool:
    if data.startswith(PNG_MAGIC):
        return _png_may_have_strips(data)
    if data[8:12] == b"WEBP":
        return _is_lossless_webp(data)
    return data[4:8] == b"ftyp" and _has_full_colour(data)


def _from_strips(data: bytes) -> bytes:
    """The JSON in the strips left and right of the preview. They hold the low and high four bits of each byte."""
    if not _may_have_strips(data):
        raise _no_embedding()
    pixels = _pixels(data)
    lit = (pixels[..., 0] > 0) & (pixels[..., 1] > 0) & (pixels[..., 2] > 0)  # Ten times as fast as `all(axis=2)`.
    rows, columns = np.flatnonzero(lit.any(axis=1)), np.flatnonzero(lit.any(axis=0))
    if not rows.size:
        raise _no_embedding()
    nibbles = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] & 15
    black = np.flatnonzero(~nibbles.max(axis=0).any(axis=1))
    if black.size < 2 or not 0 < black[0] == nibbles.shape[1] - black[-1] - 1:
        raise _no_embedding()
    low, high = nibbles[:, : black[0]].ravel(), nibbles[:, black[-1] + 1 :].ravel()
    key = _key(low.size)
    try:
        return _inflate(((high ^ key) << 4 | low ^ key).tobytes())
    except zlib.error as error:
        raise _no_embedding() from error


def _decoded(item: dict[str, object]) -> object:
    """A1111 writes a tensor into JSON as `{"TORCHTENSOR": nested lists}`."""
    if "TORCHTENSOR" not in item:
        return item
    with np.errstate(over="ignore"):  # The value becomes infinite, and `Embedding` refuses it.
        return np.asarray(item["TORCHTENSOR"]).astype(np.float32, casting="same_kind")


def load(data: bytes) -> object:
    """The A1111 dict in a picture."""
    payload = (_from_chunk(data) if data.startswith(PNG_MAGIC) else None) or _from_strips(data)
    if not payload:
        raise _no_embedding()
    with decoding:
        return json.loads(payload, object_hook=_decoded)
