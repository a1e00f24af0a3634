"""Reading files that `torch.save` wrote. Each pickle is checked without being run, then read with `weights_only`."""

import io
import pickletools
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from ti_loader.arrays import BY_TORCH_NAME
from ti_loader.formats import legacy, limits
from ti_loader.formats.refusals import Refusal, RefusalKind, decoding
from ti_loader.threads.locks import fork_safe_lock

ZIP_MAGIC = b"PK\x03\x04"
_UNTYPED = "torch.storage.UntypedStorage"  # A float8 tensor names this class. A call of it could ask for any memory.


class ParameterDict:
    """Stands in for torch's class, whose older pickles load into an object that cannot be iterated."""

    _parameters: dict[str, object]


def _empty_array(*_: object) -> np.ndarray:
    """Stands in for NumPy's constructor, which would allocate any shape. The pickle's state fills it."""
    return np.empty(0)


# Files saved on Apple's MPS in 2022 hold a NumPy array.
_STAND_INS: dict[str, object] = {
    "torch.nn.modules.container.ParameterDict": ParameterDict,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.ndarray": _empty_array,
    "numpy.dtype": np.dtype,
}
_ALLOWED = {
    *_STAND_INS,
    "collections.OrderedDict",
    "builtins.set",
    "__builtin__.set",
    "_codecs.encode",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    _UNTYPED,
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_device_tensor_from_numpy",
    *BY_TORCH_NAME,
    "torch.int32",
    "torch.int64",
    *(f"torch.{name}Storage" for name in ("Half", "BFloat16", "Float", "Double")),
    *(f"torch.{name}Storage" for name in ("Long", "Int", "Short", "Char", "Byte", "Bool")),
}
# Torch must know these to let a pickle set their state. The screen keeps a pickle from naming them.
_BUILT: list[type] = [np.ndarray, *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8"))]
_SAFE_GLOBALS: list[Any] = [
    *((value, name) for name, value in _STAND_INS.items()),
    *((kind, f"ti_loader.{kind.__name__}") for kind in _BUILT),
]
_lock = fork_safe_lock()  # Torch's list of safe globals belongs to the process.


@dataclass(slots=True)
class _Node:
    """The depth and size of one pickled object. A shared part counts each time it occurs, as it does in hashing."""

    depth: int = 1
    items: int = 1
    nested: bool = False
    is_storage_class: bool = False

    def hold(self, children: list[_Node]) -> None:
        if self.nested or any(child is self for child in children):
            raise Refusal("holds an object that contains itself, as no embedding does.")
        for child in children:
            child.nested = True
            self.depth = max(self.depth, child.depth + 1)
            self.items += child.items
        limits.check("its nesting is", self.depth, limits.MAX_NESTING)
        limits.check("its objects number", self.items, limits.MAX_PICKLE_ITEMS)


def _screen(stream: io.BytesIO) -> None:
    """Walk one pickle without running it. Refuse other globals, and structures that would explode."""
    stacks: list[list[_Node]] = [[]]
    memo: dict[object, _Node] = {}
    for count, (op, argument, _) in enumerate(pickletools.genops(stream)):
        name, stack = op.name, stacks[-1]
        if count > limits.MAX_PICKLE_ITEMS:
            limits.check("its objects number", count, limits.MAX_PICKLE_ITEMS)
        if name == "BINPUT" or name == "LONG_BINPUT":
            memo[argument] = stack[-1]
        elif name == "BINGET" or name == "LONG_BINGET":
            stack.append(memo[argument])
        elif name == "MARK":
            stacks.append([])
        elif name == "PROTO" and argument not in (2, 3):
            raise Refusal(
                f"uses pickle protocol {argument}, which torch cannot read safely. Save it as safetensors.",
                RefusalKind.UNSUPPORTED,
            )
        elif name == "GLOBAL" and (called := str(argument).replace(" ", ".")) not in _ALLOWED:
            raise Refusal(
                f"is a pickle that calls {called[:80]!r}, which no embedding needs. It is a checkpoint or it is "
                "unsafe; nothing in it was run. Get the embedding as safetensors."
            )
        elif name == "GLOBAL":
            stack.append(_Node(is_storage_class=called == _UNTYPED))
        elif name in ("REDUCE", "NEWOBJ") and stack[-2].is_storage_class:
            raise Refusal("is a pickle that makes its own storage, as no saved tensor does. Get it as safetensors.")
        elif not op.stack_before:
            stack += [_Node() for _ in op.stack_after]
        else:
            in_place = name.startswith(("APPEND", "SETITEM", "BUILD"))
            marked = pickletools.markobject in op.stack_before
            children = stacks.pop() if marked else [stack.pop() for _ in op.stack_before[in_place:]]
            if not in_place:
                stacks[-1].append(_Node())
            stacks[-1][-1].hold(children)


def _screen_zip(data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        limits.check("its unpacked size is", sum(member.file_size for member in members), limits.MAX_INFLATED)
        pickles = [member for member in members if member.filename.lower().endswith("/data.pkl")]
        if len(pickles) != 1 or any(member.filename.endswith("/constants.pkl") for member in members):
            raise Refusal("is a zip archive, not a torch file of tensors. Unpack it and load the files inside.")
        for member in members:
            if "/data/" in member.filename:
                _unpacked(archive, member)  # This compares the checksum, which torch does not.
        _screen(io.BytesIO(_unpacked(archive, pickles[0])))


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """A member's bytes. `ZipFile.read` would unpack up to 2 GB of one that understates its size."""
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _repacked(data: bytes) -> bytes:
    """A file in the old container as a zip file. Its pickles are screened first, which also bounds the work."""
    stream, pickles = io.BytesIO(data), []
    for _ in range(legacy.PICKLES):
        start = stream.tell()
        _screen(stream)
        pickles.append(data[start : stream.tell()])
    return legacy.as_zip(pickles, stream.read())


def load(data: bytes) -> object:
    """The object in a zip or legacy torch file, with its tensors on the CPU."""
    import torch  # No other kind of file needs it, and it takes seconds.

    with decoding:
        data = data if data.startswith(ZIP_MAGIC) else _repacked(data)
        _screen_zip(data)
        with _lock, torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
