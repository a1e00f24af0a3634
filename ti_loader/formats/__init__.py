"""Turns a file's bytes into embeddings, and back. It knows neither where files are kept nor any model."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from ti_loader.arrays import is_array_or_tensor
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.formats import containers, layouts, limits, naming, tensor_file
from ti_loader.formats.refusals import Refusal, RefusalKind, UnusableFileError, summary_of
from ti_loader.prompts.triggers import key_of

__all__ = ["from_contents", "is_candidate", "read", "write"]

_TENSOR_FILES = (".safetensors", ".sft", ".pti")
_EMBEDDING_FILES = (*_TENSOR_FILES, ".pt", ".pth", ".bin", ".ckpt")
_PICTURES = (".png", ".webp", ".avif")


class File(Protocol):
    """A file whose bytes can be read by range, wherever it is kept."""

    @property
    def location(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    def read(self, start: int, end: int) -> bytes: ...


def _split(name: str) -> tuple[str, str]:
    """A file's stem and its extension in lower case. An unknown extension is part of the stem."""
    stem, suffix = os.path.splitext(name)
    return (stem, suffix.lower()) if suffix.lower() in (*_EMBEDDING_FILES, *_PICTURES) else (name, "")


def is_candidate(name: str) -> bool:
    """Whether a file in a folder is worth opening. The others are previews and side files."""
    stem, suffix = os.path.splitext(name.lower())
    return suffix in (*_EMBEDDING_FILES, "") or (suffix in _PICTURES and not stem.endswith(".preview"))


def read(file: File, *, named: bool = True, trigger: str | None = None) -> list[Embedding]:
    """The embeddings in a file.

    Args:
        file: The file.
        named: Whether the caller named it directly. If not, a preview or a side file gives an empty list.
        trigger: The caller's name for an embedding to which the file gives none.
    """
    stem, suffix = _split(file.name)
    try:
        if stem == "optimizer" and suffix not in _TENSOR_FILES and file.size > limits.MAX_FILE:
            raise Refusal(layouts.OPTIMIZER)  # A trainer's has two copies of the whole token table.
        if not named and suffix not in _TENSOR_FILES:  # A listing gives the size with no download.
            limits.check("its size is", file.size, limits.MAX_FILE, side_file=suffix in _PICTURES)
        contents, is_picture = containers.load(file.read, file.size)
        metadata = contents.metadata if isinstance(contents, tensor_file.TensorFile) else {}
        drafts = layouts.read(contents, metadata)
        if is_picture:
            drafts = [replace(draft, layout="a1111-image") for draft in drafts]
        return _embeddings(drafts, layouts.metadata_of(contents, metadata), file.location, stem, trigger, named)
    except TILoaderError:
        raise
    except Exception as error:
        if not named and isinstance(error, Refusal) and error.side_file and suffix not in _EMBEDDING_FILES:
            return []
        raise _unusable(file.location, error) from error


def from_contents(
    contents: object, metadata: Mapping[str, str], *, source: str, name: str = "", trigger: str | None = None
) -> list[Embedding]:
    """The embeddings in a file that diffusers has opened. `name` is the file's name, if that is known."""
    try:
        drafts = layouts.read(contents, metadata)
        return _embeddings(drafts, layouts.metadata_of(contents, metadata), source, _split(name)[0], trigger, True)
    except Refusal as refusal:
        raise _unusable(source, refusal) from refusal


def _embeddings(
    drafts: list[layouts.Draft], facts: dict[str, str], source: str, stem: str, trigger: str | None, named: bool
) -> list[Embedding]:
    limits.check("its embeddings number", len(drafts), limits.MAX_EMBEDDINGS)
    values = sum(math.prod(part.shape) for draft in drafts for part in draft.vectors if is_array_or_tensor(part))
    limits.check("its values number", values, limits.MAX_VALUES)
    if len(drafts) > 1 or drafts[0].layout.startswith("lora"):  # Then the file's name is no one embedding's.
        stem = ""
    return [
        naming.named(draft, source=source, stem=stem, trigger=trigger, directly=named, facts=facts) for draft in drafts
    ]


def _unusable(source: str, error: Exception) -> UnusableFileError:
    if isinstance(error, Refusal):
        return UnusableFileError(f"{source} {error}", error.kind)
    return UnusableFileError(
        f"ti_loader failed on {source} ({type(error).__name__}: {summary_of(error)}). The file may well be sound: "
        "this is a fault in ti_loader, so please report it.",
        RefusalKind.UNEXPECTED,
    )


def write(embedding: Embedding, *, invokeai: bool = False) -> bytes:
    """Safetensors that A1111, ComfyUI and diffusers read: one key for one CLIP encoder, or else a key for each part.

    Diffusers takes that one key as the trigger. InvokeAI finds the width only under the key `emb_params`.
    """
    key = key_of(embedding.trigger)  # Diffusers finds the later vectors only under a lower-case token.
    keys = ["t5xxl" if name == "t5" else name for name in embedding.encoders]
    if invokeai and keys not in (["clip_l"], ["clip_l", "clip_g"]):
        raise BadValueError(
            f"{embedding.label} has vectors for {' and '.join(embedding.encoders)}, and InvokeAI takes embeddings for "
            "SD 1.x, SD 2.x and SDXL only. Use it in ComfyUI or diffusers."
        )
    if keys in (["clip_l"], ["clip_g"]):
        keys = ["emb_params" if invokeai or layouts.is_reserved(key) else key]
    metadata = {**embedding.metadata, layouts.TRIGGER_KEY: embedding.trigger}
    for name, triggers in ((layouts.ROWS_KEY, embedding.row_triggers), (layouts.ALIASES_KEY, embedding.aliases)):
        if triggers:
            metadata[name] = json.dumps(triggers)
    return tensor_file.to_bytes(dict(zip(keys, embedding.arrays, strict=True)), metadata)
