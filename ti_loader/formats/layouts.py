"""Finds the vectors in an opened file. A layout is one tool's way of arranging the keys; docs/formats.md lists them.

There is one reader for each layout. They are tried in order, and each returns nothing if the layout is not its own.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ti_loader.arrays import ArrayOrTensor, is_array_or_tensor, is_tensor
from ti_loader.formats import limits
from ti_loader.formats.pickles import ParameterDict
from ti_loader.formats.refusals import Refusal, RefusalKind, decoding
from ti_loader.formats.tensor_file import TensorFile

TRIGGER_KEY = "ti_loader.trigger"
ROWS_KEY = "ti_loader.row_triggers"
ALIASES_KEY = "ti_loader.aliases"
Contents = Mapping[str, Any]


@dataclass(slots=True)
class Draft:
    """An embedding before it is named and checked.

    Attributes:
        vectors: Whatever the file holds where each part belongs. `Embedding` checks that they are tensors.
        trigger: The trigger that the layout gives. With None, the file's stem names the embedding.
        stored_name: The `name` entry of an A1111 file, which is often out of date.
        is_ours: Whether ti_loader wrote the file.
    """

    layout: str
    vectors: tuple[Any, ...]
    trigger: str | None = None
    stored_name: str | None = None
    row_triggers: Sequence[str] = ()
    encoders: Sequence[str] = ()
    aliases: Sequence[str] = ()
    is_ours: bool = False


class _Bundle(dict[str, object]):
    """The entries of one embedding inside a LoRA. If that is a safetensors file, its tensors are NumPy arrays."""


# Keys that name an encoder and not a trigger, in the order of the pipeline's encoders.
_ENCODER_KEYS = {
    "emb_params": ("emb_params",),
    "emp_params": ("emp_params",),
    "clip_l+clip_g": ("clip_l", "clip_g", "t5", "t5xxl"),
    "text_encoders_N": ("text_encoders_0", "text_encoders_1"),
    "emb+emb2": ("emb", "emb2"),
}
_OTHER_ENCODERS = "llama|gemma|text_encoders_2"
_ANY_ENCODER_KEY = "|".join(key for keys in _ENCODER_KEYS.values() for key in keys)
_RESERVED = re.compile(f"{_ANY_ENCODER_KEY}|__metadata__|string_to_param.*")
_ALL_ENCODER_KEYS = frozenset(_ANY_ENCODER_KEY.split("|"))
_BUNDLED = re.compile(r"bundle_emb\.(.+?)\.(string_to_(?:param|token)\..+|[^.]+)")
OPTIMIZER = "is an optimizer's state, not an embedding. Load the file with the learned vectors, which lies near it."
CLONEOFSIMO_KEY = r"(?:unet|text_encoder):\d+:(?:up|down)"
# A pattern for one key, what a file with such a key is, and the kind of that refusal.
_NOT_FOR_THE_TABLE = [
    (r"optimizer_state_dict|param_groups", OPTIMIZER, RefusalKind.NO_EMBEDDING),
    (
        rf"(?:{_ANY_ENCODER_KEY}|{_OTHER_ENCODERS})_out",
        "holds output vectors (`_out`), which replace the encoder's output and have no place in its token "
        "table. Use it in OneTrainer, or train it without output embeddings.",
        RefusalKind.UNSUPPORTED,
    ),
    (
        _OTHER_ENCODERS,
        "holds vectors for a language model other than CLIP and T5, and the other parts alone would give other "
        "images. Use an embedding that was trained for CLIP, T5 or both.",
        RefusalKind.OTHER_MODEL,
    ),
    (
        r"IN01|OUT03",
        "is an XTI embedding, with other vectors for each UNet block, which one token table cannot express. "
        "Use kohya's scripts for it.",
        RefusalKind.UNSUPPORTED,
    ),
    (
        rf"lora_.*\..*|.*[._]lora[._].*|.*\.(?:hada|lokr)_w.*|{CLONEOFSIMO_KEY}",
        "is a LoRA with no embeddings in it. Load it with `pipe.load_lora_weights`.",
        RefusalKind.NO_EMBEDDING,
    ),
    (
        r"state_dict|.*\.(?:weight|bias)|(?:model|first_stage_model|cond_stage_model)\..*",
        "is a full checkpoint or a model's weights, not an embedding. Load it with `from_single_file`.",
        RefusalKind.NO_EMBEDDING,
    ),
]
_ANY_REFUSED = re.compile("|".join(pattern for pattern, _, _ in _NOT_FOR_THE_TABLE))
_A1111_FACTS = ("name", "step", "sd_checkpoint", "sd_checkpoint_name")


def is_reserved(key: str) -> bool:
    """Whether a file with this one key would be taken for something other than a token dict."""
    return bool(_RESERVED.fullmatch(key) or _ANY_REFUSED.fullmatch(key) or _BUNDLED.fullmatch(key))


def is_bundled(key: str, metadata: Contents) -> bool:
    """Whether this key of a LoRA belongs to an embedding."""
    return key.startswith("bundle_emb.") or metadata.get(key) == "<embed>"


def row_count(part: ArrayOrTensor) -> int:
    """How many vectors a `[D]` or `[N, D]` part has."""
    return len(part) if part.ndim > 1 else 1


def numbered_rows(count: int) -> list[str]:
    """The triggers that pivotal tuning gives to single rows."""
    return [f"<s{row}>" for row in range(min(count, limits.MAX_EMBEDDINGS))]


def _ours(contents: Contents, metadata: Contents) -> list[Draft]:
    """A file that ti_loader wrote. It has one of the other layouts, and its names are in the metadata."""
    if not isinstance(metadata.get(TRIGGER_KEY), str):
        return []
    drafts = _read_with(_PLAIN_READERS, contents, metadata)
    with decoding:
        rows = [str(name) for name in json.loads(metadata.get(ROWS_KEY, "[]"))]
        aliases = [str(name) for name in json.loads(metadata.get(ALIASES_KEY, "[]"))]
    limits.check("its aliases number", len(aliases), limits.MAX_EMBEDDINGS)
    named = replace(drafts[0], trigger=metadata[TRIGGER_KEY], stored_name=None, aliases=aliases, is_ours=True)
    return [replace(named, row_triggers=rows) if rows else named] if len(drafts) == 1 else drafts


def _inside_lora(contents: Contents, metadata: Contents) -> list[Draft]:
    drafts: list[Draft] = []
    bundles: dict[str, _Bundle] = {}
    for key in contents:
        if metadata.get(key) == "<embed>":
            drafts.append(Draft("lora-with-embeds", (contents[key],), key))
        elif (match := _BUNDLED.fullmatch(key)) and not match[2].startswith("string_to_token."):
            bundles.setdefault(match[1], _Bundle())[match[2]] = contents[key]
    return drafts + [
        replace(draft, layout="lora-bundle", trigger=name)
        for name, parts in bundles.items()
        for draft in _read_with(_PLAIN_READERS, parts, {})
    ]


def _a1111(contents: Contents, metadata: Contents) -> list[Draft]:
    flat = {key.partition(".")[2]: contents[key] for key in contents if key.startswith("string_to_param.")}
    if not flat and "string_to_param" not in contents:
        return []
    params, layout = contents.get("string_to_param", flat), "a1111-dict"
    if isinstance(params, ParameterDict):
        params, layout = vars(params).get("_parameters"), "parameterdict"
    if not isinstance(params, Mapping):
        params = {"*": params}
    if len(params) != 1:
        parts = _by_encoder(params, {})
        return parts or [Draft(layout, (vectors,), str(key)) for key, vectors in params.items()]
    (vectors,) = params.values()
    (draft,) = (_by_encoder(vectors, {}) if isinstance(vectors, Mapping) else []) or [Draft(layout, (vectors,))]
    name = metadata.get("name") or (None if isinstance(contents, TensorFile) else contents.get("name"))
    return [replace(draft, layout=layout, row_triggers=(), stored_name=name.strip() if isinstance(name, str) else None)]


def _refuse_look_alikes(contents: Contents, metadata: Contents) -> list[Draft]:
    if keys := [key for key in contents if isinstance(key, str) and _ANY_REFUSED.fullmatch(key)]:
        for pattern, reason, kind in _NOT_FOR_THE_TABLE:
            if any(re.fullmatch(pattern, key) for key in keys):
                raise Refusal(reason, kind)
    return []


def _by_encoder(contents: Contents, metadata: Contents) -> list[Draft]:
    """One embedding whose keys name its text encoders, such as `clip_l` and `clip_g`."""
    if _ALL_ENCODER_KEYS.isdisjoint(contents):
        return []
    layout, keys = next(
        (layout, keys) for layout, keys in _ENCODER_KEYS.items() if any(key in contents for key in keys)
    )
    present = [key for key in keys if key in contents]
    if unknown := [key for key in _tensor_keys(contents) if key not in keys]:
        raise Refusal(
            f"holds {unknown[0][:80]!r} beside {present[0]!r}, and no known layout does.", RefusalKind.UNSUPPORTED
        )
    vectors = tuple(contents[key] for key in present)
    has_rows = layout == "text_encoders_N" and is_array_or_tensor(vectors[0])
    rows = numbered_rows(row_count(vectors[0])) if has_rows else []
    encoders = [key.removesuffix("xxl") for key in present] if layout == "clip_l+clip_g" else []
    name = "+".join(encoders) if "t5" in encoders else layout
    return [Draft(name, vectors, row_triggers=rows, encoders=encoders)]


def _by_trigger(contents: Contents, metadata: Contents) -> list[Draft]:
    """Embeddings whose keys are their triggers, as diffusers saves them, at the top or one level down."""
    drafts = [Draft("token-dict", (contents[key],), key) for key in _tensor_keys(contents)]
    for inner in () if isinstance(contents, TensorFile) else contents.values():
        if isinstance(inner, Mapping):
            _refuse_look_alikes(inner, {})
            drafts += [Draft("nested-token-dict", (inner[key],), key) for key in _tensor_keys(inner)]
    return drafts


def _tensor_keys(contents: Contents) -> list[str]:
    if isinstance(contents, TensorFile):
        keys = list(contents)
    else:  # A NumPy array in a torch file is something that was saved beside the vectors, such as a list of losses.
        counts = is_array_or_tensor if isinstance(contents, _Bundle) else is_tensor
        keys = [key for key, value in contents.items() if isinstance(key, str) and counts(value)]
    limits.check("its tensors number", len(keys), limits.MAX_EMBEDDINGS)
    return keys


LayoutReader = Callable[[Contents, Contents], list[Draft]]
_PLAIN_READERS: tuple[LayoutReader, ...] = (_a1111, _refuse_look_alikes, _by_encoder, _by_trigger)
_READERS: tuple[LayoutReader, ...] = (_inside_lora, _ours, *_PLAIN_READERS)


def _read_with(readers: Sequence[LayoutReader], contents: Contents, metadata: Contents) -> list[Draft]:
    for reader in readers:
        if drafts := reader(contents, metadata):
            return drafts
    raise Refusal("holds no tensors that could be vectors. Check that it is the right file.")


def read(contents: object, metadata: Contents) -> list[Draft]:
    """The embeddings in a file's contents: at least one, or a `Refusal`."""
    if is_array_or_tensor(contents):
        return [Draft("bare-tensor", (contents,))]
    if isinstance(contents, list | tuple):
        if len(contents) == 1:
            return read(contents[0], metadata)
        raise Refusal(
            f"is a list of {len(contents)} training snapshots, and which one is meant is ambiguous. "
            "Save the one you want as a file of its own.",
            RefusalKind.UNSUPPORTED,
        )
    if not isinstance(contents, Mapping) or not all(isinstance(key, str) for key in contents):
        raise Refusal(f"holds a {type(contents).__name__} with no named tensors. Check how it was saved.")
    return _read_with(_READERS, contents, metadata)


def metadata_of(contents: object, metadata: Contents) -> dict[str, str]:
    """What a file says of its training. Long entries, such as kohya's counts of every tag, are left out."""
    items = metadata
    if not metadata and isinstance(contents, dict):
        items = {key: contents.get(key) for key in _A1111_FACTS}
    if not items:
        return {}
    facts = {key: str(value) for key, value in items.items() if isinstance(value, str | int | float)}
    kept = [
        key
        for key, value in facts.items()
        if len(key + value) <= limits.MAX_FACT
        and (key + value).isprintable()
        and value != "<embed>"
        and not key.startswith("ti_loader.")
    ]
    return {key: facts[key] for key in sorted(kept)[: limits.MAX_FACTS]}
