"""Converts a tokenizer's triggers to and from the form in which they are saved.

In a running tokenizer, each row of a trigger has a reserved token that no text matches. In a saved one, the rows have
the names that stock diffusers uses (`trigger`, `trigger_1` and so on), so that it works without ti_loader. A *note* in
the tokenizer's config lists those triggers, so that ti_loader can take them over again.
"""

import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer

from ti_loader.errors import check_format
from ti_loader.prompts.lexicon import Entry
from ti_loader.prompts.triggers import key_of
from ti_loader.prompts.words import RESERVED, reserved_token

STATE_KEY = "ti_loader"
FORMAT = 1


def _stock_tokens(key: str, count: int) -> list[str]:
    return [key, *(f"{key}_{row}" for row in range(1, count))]


def _stock_names(backend: Tokenizer, entries: Iterable[Entry]) -> dict[int, str]:
    """Map token ids to diffusers' names for them, and warn of the entries whose names are already taken."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    unnamed = []
    for entry in sorted(entries, key=lambda entry: len(entry.key)):
        # Diffusers reads on until a suffix is missing, so the one past the last row must stay unused.
        tokens = _stock_tokens(entry.key, len(entry.table_ids) + 1)
        if taken.isdisjoint(tokens) and all(backend.token_to_id(token) is None for token in tokens):
            taken.update(tokens)
            names.update(zip(entry.table_ids, tokens, strict=False))
        else:
            unnamed.append(entry.trigger)
    if unnamed:
        warnings.warn(
            f"Stock diffusers cannot express the triggers {unnamed}: their token names are taken. "
            "They are saved, and fire once ti_loader is attached.",
            stacklevel=2,
        )
    return names


def _rename(token: dict[str, object], content: str) -> None:
    token.update(content=content, normalized=not content.startswith(RESERVED))


def write(
    backend: Tokenizer, entries: Iterable[Entry], *, compact: bool
) -> tuple[Tokenizer, dict[str, object], list[int]]:
    """Return a copy of the tokenizer with diffusers' token names, the note, and the old id of each of its ids.

    With `compact`, unused reserved ids are dropped and the others move up. Without it, every id stays.
    """
    entries = list(entries)
    names = _stock_names(backend, entries)
    used = {token for entry in entries for token in entry.table_ids}
    data = json.loads(backend.to_str())
    base = len(data["model"]["vocab"])
    added = [token for token in data["added_tokens"] if token["id"] >= base]
    needed = [token for token in added if token["id"] in used or not token["content"].startswith(RESERVED)]
    kept = needed if compact or not needed else added[: added.index(needed[-1]) + 1]
    live_ids = [*range(base), *(token["id"] for token in kept)]
    for new_id, token in enumerate(kept, base):
        if token["content"].startswith(RESERVED):
            _rename(token, names.setdefault(token["id"], reserved_token(new_id)))
        token["id"] = new_id
    data["added_tokens"] = data["added_tokens"][: -len(added) or None] + kept
    records = [
        {
            "trigger": entry.trigger,
            "tokens": [names[token] for token in entry.table_ids],
            "alias": next(iter(entry.aliases), None),
            "more_aliases": list(entry.aliases[1:]),
            "row_triggers": list(entry.row_triggers),
            "learned": entry.saved or entry.vectors is not None,
        }
        for entry in entries
    ]
    return Tokenizer.from_str(json.dumps(data)), {"format": FORMAT, "triggers": records}, live_ids


def entries_in(backend: Tokenizer, note: Mapping[str, Any]) -> list[Entry]:
    """Return an entry for each trigger in the note, except those whose tokens stock diffusers has changed since."""
    check_format("The saved tokenizer", note.get("format"), FORMAT)
    entries = []
    for record in note["triggers"]:
        key, tokens = key_of(record["trigger"]), record["tokens"]
        ids = tuple(found for found in map(backend.token_to_id, tokens) if found is not None)
        grown = tokens[0] == key and backend.token_to_id(f"{key}_{len(tokens)}") is not None
        if len(ids) == len(tokens) and not grown:
            aliases = filter(None, (record["alias"], *record.get("more_aliases", ())))
            entry = Entry(record["trigger"], key, table_ids=ids, saved=record["learned"])
            entry.aliases, entry.row_triggers = tuple(aliases), tuple(record["row_triggers"])
            entries.append(entry)
    return entries


def read(backend: Tokenizer, note: Mapping[str, Any]) -> tuple[Tokenizer, list[Entry]]:
    """Undo `write`: return a copy of the tokenizer with reserved tokens for the saved triggers, and their entries."""
    entries = entries_in(backend, note)
    ours = {token for entry in entries for token in entry.table_ids}
    data = json.loads(backend.to_str())
    for token in data["added_tokens"]:
        if token["id"] in ours or token["content"].startswith(RESERVED):
            _rename(token, reserved_token(token["id"]))
    return Tokenizer.from_str(json.dumps(data)), entries
