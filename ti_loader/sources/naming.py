"""The caller's name for what a source holds, and SDXL embeddings that come as two files."""

import re
from collections.abc import Sequence

from ti_loader.embedding import Embedding, changed, checked_trigger
from ti_loader.errors import BadValueError
from ti_loader.prompts.triggers import key_of

_BRACKETED = r"<[^<>]+>"
_FIRST_FILE = re.compile(r"learned_embeds(?!_2)")


def second_file(name: str) -> str | None:
    """The name under which diffusers' SDXL trainer saves the second encoder's half of a file."""
    second, found = _FIRST_FILE.subn("learned_embeds_2", name, count=1)
    return second if found else None


def joined(first: Sequence[Embedding], second: Sequence[Embedding]) -> list[Embedding] | None:
    """The embedding of which two files are the halves, if they are."""
    if len(first) != 1 or len(second) != 1 or first[0].trigger != second[0].trigger:
        return None
    shapes = first[0].shapes + second[0].shapes
    if len(shapes) != 2 or shapes[0][0] != shapes[1][0] or shapes[0][1] == shapes[1][1]:
        return None
    return [changed(first[0], vectors=first[0].arrays + second[0].arrays, encoders=(), layout="token-dict, two files")]


def renamed(embeddings: Sequence[Embedding], trigger: str, source: str) -> list[Embedding]:
    """Give a source the caller's name. A name like `<s0><s1>` gives each row, or each embedding, its own."""
    names = re.findall(_BRACKETED, trigger) if re.fullmatch(rf"(?:{_BRACKETED}\s*){{2,}}", trigger) else [trigger]
    return under_names(embeddings, names, source)


def under_names(embeddings: Sequence[Embedding], names: Sequence[str], source: str) -> list[Embedding]:
    """The embeddings of a source with these triggers: one for each embedding, or for each row of the only one."""
    names = [checked_trigger(name, source) for name in names]
    by_key = {key_of(embedding.trigger): embedding for embedding in embeddings}
    if len(embeddings) > 1 and all(key_of(name) in by_key for name in names):
        embeddings = [by_key[key_of(name)] for name in names]
    elif len(embeddings) == 1 < len(names) and all(rows == len(names) for rows, _ in embeddings[0].shapes):
        (whole,) = embeddings
        rows = zip(names, *whole.arrays, strict=True)
        return [
            Embedding(
                name, parts, encoders=whole.encoders, metadata=whole.metadata, layout=whole.layout, source=whole.source
            )
            for name, *parts in rows
        ]
    if len(embeddings) != len(names):
        held = ", ".join(f"{embedding.trigger!r} ({embedding.shapes[0][0]} vectors)" for embedding in embeddings[:5])
        raise BadValueError(
            f"{''.join(names)!r} gives {len(names)} name(s), but {source} holds {held}"
            f"{', ...' * (len(embeddings) > 5)}. "
            "Give one name for each, pick one by its own trigger, or load it without a name."
        )
    return [
        embedding
        if (embedding.trigger, embedding.aliases) == (name, ())
        else changed(embedding, trigger=name, alias=None, more_aliases=())
        for embedding, name in zip(embeddings, names, strict=True)
    ]
