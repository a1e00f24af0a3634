"""Tells from a file's first bytes whether it is safetensors, a torch file or a picture, and opens it."""

from collections.abc import Callable

from ti_loader.formats import images, legacy, limits, pickles
from ti_loader.formats.refusals import Refusal, RefusalKind
from ti_loader.formats.tensor_file import TensorFile

_REPLACEMENT = "\ufffd".encode()
_MANGLED = "was mangled by a conversion to text, and its vectors are gone. Download it again, as binary."


def _refusal_for(head: bytes) -> Refusal:
    """Say what a file is that is none of the three, such as the page that a failed download left."""
    text = head.removeprefix("\ufeff".encode()).lstrip().lower()
    if not head:
        return Refusal("is empty. Download it again.", RefusalKind.DAMAGED, side_file=True)
    if text.startswith(b"version https://git-lfs"):
        return Refusal(
            "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file.", RefusalKind.DAMAGED
        )
    if text.startswith(b"<"):
        reason = "is an HTML or XML page, as a failed download saves. Download the file itself."
        return Refusal(reason, RefusalKind.DAMAGED, side_file=True)
    if _REPLACEMENT in head[:16]:
        return Refusal(_MANGLED, RefusalKind.DAMAGED)
    if head.startswith(b"\x80"):
        return Refusal(
            "is a plain pickle, which cannot be read safely. Save its tensors as safetensors.", RefusalKind.UNSUPPORTED
        )
    return Refusal(
        "is not a safetensors file, a torch file or a picture. Check that it is the right file.", side_file=True
    )


def load(read: Callable[[int, int], bytes], size: int) -> tuple[object, bool]:
    """A file's contents, and whether it is a picture."""
    head = read(0, 2048)
    is_torch, is_picture = head.startswith((pickles.ZIP_MAGIC, legacy.MAGIC)), images.is_picture(head)
    if not is_torch and not is_picture and head[4:9] != b"\0\0\0\0{":
        raise _refusal_for(head)
    try:
        if not is_torch and not is_picture:
            return TensorFile(read, size), False
        limits.check("its size is", size, limits.MAX_FILE)
        data = read(0, size)
        return (pickles.load(data) if is_torch else images.load(data)), is_picture
    except Refusal as refusal:
        if not refusal.side_file and head.count(_REPLACEMENT) > 8:
            raise Refusal(_MANGLED, RefusalKind.DAMAGED) from refusal
        raise
