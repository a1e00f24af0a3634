"""Splits an embedding into an entry for each of a pipeline's text encoders."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ti_loader.prompts.lexicon import Entry, new_private_id
from ti_loader.prompts.recipes import Socket, fit
from ti_loader.prompts.triggers import key_of

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding


def widths_of(embedding: "Embedding") -> dict[str, int]:
    """Map each part of an embedding, such as `clip_l`, to the width of its vectors."""
    return {name: width for name, (_, width) in zip(embedding.encoders, embedding.shapes, strict=True)}


def entries_for(embedding: "Embedding", sockets: Sequence[Socket]) -> list[Entry]:
    """Make one entry for each socket, or refuse an embedding that does not fit them.

    The entries share their private ids, because compel passes the ids from one tokenizer to another encoder.
    """
    trigger, private_id, entries = embedding.trigger, new_private_id(), []
    key = key_of(trigger)
    for part in fit(embedding.label, widths_of(embedding), sockets):
        entry = Entry(trigger, key, embedding=embedding, private_id=private_id)
        entry.aliases, entry.row_triggers = embedding.aliases, embedding.row_triggers
        if part is not None:
            entry.vectors, entry.magnitude = embedding.vectors[part], embedding.magnitudes[part]
        entries.append(entry)
    return entries
