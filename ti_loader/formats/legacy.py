"""Repacks a torch file from before PyTorch 1.6 as today's zip archive.

PyTorch 2.16 refuses to read the old container with `weights_only`, the only safe way. The two containers hold the
same things. The old one is five pickles in a row, of which the fourth is the saved object and the fifth lists the keys
of its storages; then come those storages, each after its number of values.
"""

import io
import pickletools
import zipfile
from collections.abc import Sequence

from ti_loader.formats.refusals import Refusal, RefusalKind, damaged

MAGIC = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")
PICKLES = 5
_WITH_MODULE = (
    "holds a module in the format from before PyTorch 1.6, which cannot be read safely. Get it as safetensors."
)
_KINDS_BY_SIZE = {1: "Untyped Bool Byte Char", 2: "Half BFloat16 Short", 4: "Float Int", 8: "Double Long"}
_VALUE_SIZES = {f"{kind}Storage": size for size, kinds in _KINDS_BY_SIZE.items() for kind in kinds.split()}


def as_zip(pickles: Sequence[bytes], storages: bytes) -> bytes:
    """The zip file for an old file's five pickles and the bytes that follow them. No pickle is run."""
    saved_object, value_sizes = _with_short_references(pickles[3])
    keys = [key for _, key, _ in pickletools.genops(pickles[4]) if isinstance(key, str)]
    stream, buffer = io.BytesIO(storages), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", saved_object)
        archive.writestr("archive/version", "3\n")
        for key in keys:
            size = int.from_bytes(stream.read(8), "little") * value_sizes.pop(key)
            if len(values := stream.read(size)) != size:
                raise damaged("its last tensor is incomplete")
            archive.writestr(f"archive/data/{key}", values)
    return buffer.getvalue()


def _with_short_references(pickle: bytes) -> tuple[bytes, dict[object, int]]:
    """Rewrite a pickle's references to storages, and find the bytes per value of each storage, by its key.

    An old reference is the tuple `("storage", class, key, device, length, None)`. A new one lacks the `None`.
    """
    memo: dict[object, object] = {}
    arguments: list[object] = []  # Of each operation so far, with what the pickle's memo holds filled in.
    positions: list[int] = []
    value_sizes, parts, start = {}, [], 0
    for operation, argument, position in pickletools.genops(pickle):
        if operation.name.endswith("PUT"):
            memo[argument] = arguments[-1]
            continue
        if operation.name == "BINPERSID":
            if arguments[-7:-6] != ["storage"]:
                raise Refusal(_WITH_MODULE, RefusalKind.UNSUPPORTED)
            kind, key, none_at = arguments[-6], arguments[-5], positions[-2]  # The last operation made the tuple.
            value_sizes[key] = _VALUE_SIZES[str(kind).partition(" ")[2]]
            parts.append(pickle[start:none_at])
            start = none_at + 1
        arguments.append(memo[argument] if operation.name.endswith("GET") else argument)
        positions.append(position or 0)
    return b"".join([*parts, pickle[start:]]), value_sizes
