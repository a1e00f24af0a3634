"""The names that an embedding gets from its file and from that file's own name."""

import re

from ti_loader.arrays import is_array_or_tensor
from ti_loader.embedding import MAX_TRIGGER_LENGTH, Embedding, checked_trigger
from ti_loader.formats.layouts import Draft, numbered_rows, row_count
from ti_loader.formats.refusals import Refusal, RefusalKind

_TRAINERS_STEM = re.compile(r"learned_embeds(_2)?(-steps-\d+)?")  # Diffusers' trainers give every file this name.
_PIVOTAL_STEM = re.compile(r"_emb(?![a-z0-9])")  # Their advanced trainers write NAME_emb and NAME_emb_checkpoint_N.
_T5_WIDTH = 4096


def named(
    draft: Draft, *, source: str, stem: str, trigger: str | None, directly: bool, facts: dict[str, str]
) -> Embedding:
    """Choose a draft's trigger and aliases, and make it an embedding.

    Args:
        draft: What the file holds.
        source: Where the file is.
        stem: The file's name without its extension, or nothing if that must not name this embedding.
        trigger: The caller's name for it.
        directly: Whether the caller named the file, and not its folder. Only then does a stored name fire too.
        facts: The file's metadata.
    """
    if draft.layout == "bare-tensor" and trigger is None and draft.vectors[0].shape[-1:] != (_T5_WIDTH,):
        raise Refusal(
            "holds a bare tensor with no trigger, which could also be an Aesthetic Gradients file. "
            "If it is an embedding, load it as {'<trigger>': source}.",
            RefusalKind.OTHER,
        )
    stored = draft.stored_name if _is_name(draft.stored_name) else None
    is_meant = stored and (draft.layout == "a1111-image" or (stored[0], stored[-1]) == ("<", ">"))
    own = draft.trigger if draft.trigger is not None else stored if is_meant else trigger or stem or stored
    if own is None:
        raise Refusal(
            "holds no trigger, and has no file name to give one. Load it as {'<trigger>': source}.", RefusalKind.OTHER
        )
    others = [checked_trigger(name, source) for name in draft.aliases]
    if directly and stored:
        others.append(stored)
    is_as_written = draft.is_ours and stem == own.strip("<>")  # Then it has just the names that it was saved with.
    if own != stem and not is_as_written and _is_name(stem) and not _TRAINERS_STEM.fullmatch(stem):
        others.append(stem.strip())
    aliases = _distinct(others, own)
    return Embedding(
        own,
        draft.vectors,
        encoders=draft.encoders,
        alias=aliases[0] if aliases else None,
        more_aliases=aliases[1:],
        row_triggers=draft.row_triggers or _pivotal_rows(draft, stem),
        metadata=facts,
        layout=draft.layout,
        source=source,
    )


def _is_name(text: str | None) -> bool:
    return text is not None and 0 < len(text.strip()) <= MAX_TRIGGER_LENGTH and text.isprintable()


def _distinct(names: list[str], trigger: str) -> list[str]:
    """The names that differ from the trigger and from each other by more than case."""
    by_key = {trigger.lower(): trigger}
    for name in names:
        by_key.setdefault(name.lower(), name)
    return list(by_key.values())[1:]


def _pivotal_rows(draft: Draft, stem: str) -> list[str]:
    """Diffusers' advanced trainers use kohya's keys, so only the file's name tells that its rows are `<s0><s1>`."""
    if draft.trigger is not None or not draft.encoders or not _PIVOTAL_STEM.search(stem):
        return []
    counts = {row_count(part) for part in draft.vectors if is_array_or_tensor(part)}
    return numbered_rows(counts.pop()) if len(counts) == 1 else []
