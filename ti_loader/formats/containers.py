"""What kind of file some bytes are, by content alone."""

from collections.abc import Callable
from typing import Any

from ti_loader.formats import images, limits, pickles
from ti_loader.formats.limits import NoEmbedding, Refusal
from ti_loader.formats.tensor_file import TensorFile

_REPLACEMENT = "\ufffd".encode()
_MANGLED = "was mangled by a conversion to text, and its vectors are gone. Download it again, as binary."


def _look_alike(head: bytes) -> Refusal:
    text = head.removeprefix("\ufeff".encode()).lstrip().lower()
    if not head:
        return NoEmbedding("is empty. Download it again.")
    if text.startswith(b"version https://git-lfs"):
        return Refusal("is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file.")
    if text.startswith(b"<"):
        return NoEmbedding("is an HTML or XML page, as a failed download saves. Download the file itself.")
    if _REPLACEMENT in head[:16]:
        return Refusal(_MANGLED)
    if head.startswith(b"\x80"):
        return Refusal("is a plain pickle, which cannot be read safely. Save its tensors as safetensors.")
    return NoEmbedding("is not a safetensors file, a torch file or a picture. Check that it is the right file.")


def load(read: Callable[[int, int], bytes], size: int, *, strips: bool) -> tuple[Any, bool]:
    """A file's contents, and whether it is a picture."""
    head = read(0, 2048)
    is_torch, is_picture = head.startswith((pickles.ZIP_MAGIC, pickles.LEGACY_MAGIC)), images.is_picture(head)
    if not is_torch and not is_picture and head[4:9] != b"\0\0\0\0{":
        raise _look_alike(head)
    try:
        if not is_torch and not is_picture:
            return TensorFile(read, size), False
        limits.check("its size is", size, limits.MAX_FILE)
        data = read(0, size)
        return (pickles.load(data) if is_torch else images.load(data, strips=strips)), is_picture
    except Exception as error:
        if head.count(_REPLACEMENT) > 8:
            raise Refusal(_MANGLED) from error
        raise
