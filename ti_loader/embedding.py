"""`Embedding`: a trigger with its vectors. Every file or tensor becomes one before a model is touched."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ti_loader import arrays, display
from ti_loader.arrays import Array, ArrayOrTensor
from ti_loader.errors import BadValueError

if TYPE_CHECKING:
    import torch

MAX_VECTORS = 1024
MAX_WIDTH = 8192
MAX_TRIGGER_LENGTH = 256
PARTS = ("clip_l", "clip_g", "t5")
_USUAL_WIDTHS = {1280: "clip_g", 4096: "t5"}
type Vectors = ArrayOrTensor | Sequence[ArrayOrTensor] | Mapping[str, ArrayOrTensor]


@dataclass(frozen=True, init=False, eq=False)
class Embedding:
    """A trigger with its vectors. It is checked when made, and holds its own copy on the CPU.

    Args:
        trigger: The text that fires it in a prompt. Outer white space is trimmed.
        vectors: A `[D]` or `[N, D]` tensor or NumPy array; a list with one for each text encoder, in the pipeline's
            order; or a dict of them by part: `"clip_l"`, `"clip_g"` and `"t5"`.
        encoders: The part that each tensor is. By default its place and width tell.
        alias: A second name, which fires only while nothing else claims it.
        more_aliases: Further such names.
        row_triggers: A name for each single row, such as `<s0>` and `<s1>`.
        metadata: What its file says of it, such as the base model and the steps.
        layout: The file layout that it was read from.
        source: Where it was read from, for messages.

    Attributes:
        vectors: An `[N, D]` tensor for each part. The other arguments are attributes too.
        arrays: The same memory as NumPy arrays. Reading these does not import PyTorch.

    Raises:
        BadValueError: The trigger is empty or too long, or the vectors are not finite floating-point numbers of a
            usable shape.

    Example:
        >>> Embedding("<cat-toy>", torch.zeros(768)).vectors[0].shape
        torch.Size([1, 768])
    """

    trigger: str
    vectors: "tuple[torch.Tensor, ...]" = field(repr=False)
    encoders: tuple[str, ...]
    alias: str | None
    more_aliases: tuple[str, ...]
    row_triggers: tuple[str, ...]
    metadata: Mapping[str, str] = field(repr=False)
    layout: str | None
    source: str | None

    def __init__(
        self,
        trigger: str,
        vectors: Vectors,
        *,
        encoders: Sequence[str] = (),
        alias: str | None = None,
        more_aliases: Sequence[str] = (),
        row_triggers: Sequence[str] = (),
        metadata: Mapping[str, str] | None = None,
        layout: str | None = None,
        source: str | None = None,
    ) -> None:
        vars(self).update(alias=alias, more_aliases=tuple(more_aliases), row_triggers=tuple(row_triggers))
        vars(self).update(metadata=dict(metadata or {}), layout=layout, source=source)
        vars(self)["trigger"] = checked_trigger(trigger, source)
        if isinstance(vectors, Mapping) and vectors:
            encoders, vectors = list(vectors), list(vectors.values())
        given = vectors if isinstance(vectors, list | tuple) and vectors else [vectors]
        label = self.label
        parts = _by_name([_checked_vectors(part, label) for part in given], encoders, label)
        vars(self).update(encoders=tuple(parts), _arrays=tuple(parts.values()))
        vars(self)["_magnitudes"] = tuple(map(arrays.magnitude, self.arrays))
        if not all(map(math.isfinite, self.magnitudes)):
            raise BadValueError(
                f"{self.label} holds NaN or infinite values, which would spoil every image. "
                "Its training diverged or the file is damaged: use another copy or an earlier checkpoint."
            )
        if row_triggers and any(rows != len(row_triggers) for rows, _ in self.shapes):
            raise BadValueError(
                f"{self.label} has {self.shapes[0][0]} vectors but {len(row_triggers)} row triggers. "
                "Give one trigger for each row, or one for the whole."
            )

    if not TYPE_CHECKING:  # A type checker would take this method to mean that every attribute exists.

        def __getattr__(self, name: str) -> object:
            """Make `vectors` when it is first read, because that imports PyTorch."""
            if name != "vectors":
                raise AttributeError(f"'Embedding' object has no attribute {name!r}", name=name, obj=self)
            return vars(self).setdefault(name, tuple(map(arrays.as_tensor, self.arrays)))

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the vectors as tensors, because `torch.load` refuses NumPy's arrays."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"} | {"vectors": self.vectors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self)["_arrays"] = tuple(arrays.as_array(part).copy() for part in vars(self).pop("vectors"))

    @property
    def arrays(self) -> tuple[Array, ...]:
        return cast("tuple[Array, ...]", vars(self)["_arrays"])

    @property
    def label(self) -> str:
        """The trigger and the source, as messages name them."""
        return f"Embedding {self.trigger!r}" + (f" from {self.source}" if self.source else "")

    @property
    def aliases(self) -> tuple[str, ...]:
        """Every name that fires only while nothing else claims it."""
        return (self.alias, *self.more_aliases) if self.alias else self.more_aliases

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """`(N, D)` for each encoder."""
        return tuple((part.shape[0], part.shape[1]) for part in self.arrays)

    @property
    def magnitudes(self) -> tuple[float, ...]:
        """The largest absolute value for each encoder."""
        return cast("tuple[float, ...]", vars(self)["_magnitudes"])

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the vectors' float32 bytes, encoder after encoder. The trigger plays no part."""
        return hashlib.sha256(b"".join(arrays.as_float32(part).tobytes() for part in self.arrays)).hexdigest()

    def has_vectors_of(self, other: "Embedding") -> bool:
        """Compare only the vectors. `==` also compares the triggers.

        Args:
            other: Another embedding.

        Returns:
            Whether both hold the same numbers in the same shapes, whatever their dtypes.

        Example:
            >>> Embedding("<a>", torch.ones(768)).has_vectors_of(Embedding("<b>", torch.ones(768).half()))
            True
        """
        return self.shapes == other.shapes and self.digest == other.digest

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write safetensors that A1111, ComfyUI and diffusers read, with the triggers and the metadata.

        Args:
            path: A local `.safetensors` file. Its folder is made if need be.
            force: Replace a file with other contents.

        Returns:
            The file's path.

        Raises:
            TILoaderError: The path has another extension, holds another file, or cannot be written.

        Example:
            >>> registry.get("cat-toy@prod").save("cat-toy.safetensors")
            PosixPath('cat-toy.safetensors')
        """
        from ti_loader.sources.saving import save

        return save(self, path, force=force)

    def _repr_html_(self) -> str:
        parts = zip(self.encoders, self.shapes, strict=True)
        facts = {name: f"{rows} vector(s) of width {width}" for name, (rows, width) in parts} | {
            "Also fires as": ", ".join((*self.aliases, *self.row_triggers)),
            "Source": self.source,
            "Layout": self.layout,
            "Digest": self.digest[:12],
        }
        return display.box(self.trigger, display.table(facts), display.folded("Metadata", display.table(self.metadata)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Embedding) and self.trigger == other.trigger and self.has_vectors_of(other)

    def __hash__(self) -> int:
        return hash((self.trigger, self.shapes))


def changed(embedding: Embedding, **fields: Any) -> Embedding:
    """A copy with other fields. `dataclasses.replace` alone would read `vectors`, and so import PyTorch."""
    return replace(embedding, **{"vectors": embedding.arrays, **fields})


def checked_trigger(trigger: object, source: str | None = None) -> str:
    """Return the trigger without outer white space, or refuse one that no prompt could hold."""
    subject = f"The trigger for {source}" if source else "The trigger"
    if not isinstance(trigger, str):
        raise BadValueError(f"{subject} must be text, not {type(trigger).__name__}. Pass one like '<my-style>'.")
    trigger = trigger.strip()
    if not trigger:
        raise BadValueError(f"{subject} is empty. Give one like '<my-style>'.")
    if len(trigger) > MAX_TRIGGER_LENGTH:
        raise BadValueError(
            f"{subject} has {len(trigger)} characters; the limit is {MAX_TRIGGER_LENGTH}. Give a shorter one."
        )
    if trigger.encode(errors="replace").decode() != trigger:
        raise BadValueError(f"{subject}, {trigger!r}, is not valid Unicode. Give another one.")
    return trigger


def _by_name(parts: Sequence[Array], names: Sequence[str], label: str) -> dict[str, Array]:
    """The parts in the order of `PARTS`. Those that come with no names get the usual ones for their widths."""
    if not names and len(parts) == 1:
        return {_USUAL_WIDTHS.get(parts[0].shape[1], PARTS[0]): parts[0]}
    if not names:
        names = [_USUAL_WIDTHS.get(part.shape[1], name) for part, name in zip(parts, PARTS, strict=False)]
        names = names if names == [name for name in PARTS if name in names] else PARTS[: len(parts)]
    if len(names) != len(parts) or len(set(names).intersection(PARTS)) != len(parts):
        raise BadValueError(
            f"{label} has {len(parts)} part(s), named {list(names)!r:.100}. "
            f"Give at most one each of {', '.join(PARTS)}."
        )
    return {name: parts[names.index(name)] for name in PARTS if name in names}


def _checked_vectors(part: object, label: str) -> Array:
    """An `[N, D]` copy of one part, or a refusal."""
    if not arrays.is_array_or_tensor(part):
        raise BadValueError(
            f"{label} holds a {type(part).__name__} where vectors belong. "
            "Pass a [D] or [N, D] tensor, or one for each encoder."
        )
    if not arrays.holds_floats(part):
        raise BadValueError(
            f"{label} holds a {part.dtype} tensor that is not plain floating-point data. Integers are "
            "usually token ids: pass the learned vectors, as float32, float16, bfloat16 or float8."
        )
    shape = list(part.shape)
    if len(shape) not in (1, 2) or 0 in shape:
        found = "no vectors" if 0 in shape else f"{len(shape)} dimensions"
        raise BadValueError(f"{label} has shape {shape}: {found}. Pass [D] or [N, D], with at least one row.")
    if shape[-1] > MAX_WIDTH or math.prod(shape[:-1]) > MAX_VECTORS:
        raise BadValueError(
            f"{label} has shape {shape}; the limit is {MAX_VECTORS} vectors of width {MAX_WIDTH}. "
            "Check that it is an embedding and not a model's weights."
        )
    values = arrays.as_array(part)
    is_float8 = values.itemsize == 1  # PyTorch can store float8, but hardly compute in it.
    return np.array(values, np.float32 if is_float8 else None, order="C", ndmin=2)
