"""A tokenizer's triggers as saved: diffusers' own added tokens, and a note that makes them ours again."""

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
    """Name the rows of each entry that diffusers' naming can express."""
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


def _rename(token: dict[str, Any], content: str) -> None:
    token.update(content=content, normalized=not content.startswith(RESERVED))


def write(
    backend: Tokenizer, entries: Iterable[Entry], *, compact: bool
) -> tuple[Tokenizer, dict[str, Any], list[int]]:
    """Return a backend with stock token names, its note, and the live id behind each of its ids.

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
    """The saved triggers. One whose tokens stock diffusers has changed since is left to diffusers."""
    check_format("The saved tokenizer", note.get("format"), FORMAT)
    entries = []
    for record in note["triggers"]:
        key, tokens = key_of(record["trigger"]), record["tokens"]
        ids = tuple(found for found in map(backend.token_to_id, tokens) if found is not None)
        grown = tokens[0] == key and backend.token_to_id(f"{key}_{len(tokens)}") is not None
        if len(ids) == len(tokens) and not grown:
            aliases = filter(None, (record["alias"], *record.get("more_aliases", ())))
            names: Any = {"aliases": tuple(aliases), "row_triggers": tuple(record["row_triggers"])}
            entries.append(Entry(record["trigger"], key, table_ids=ids, saved=record["learned"], **names))
    return entries


def read(backend: Tokenizer, note: Mapping[str, Any]) -> tuple[Tokenizer, list[Entry]]:
    """Undo `write`."""
    entries = entries_in(backend, note)
    ours = {token for entry in entries for token in entry.table_ids}
    data = json.loads(backend.to_str())
    for token in data["added_tokens"]:
        if token["id"] in ours or token["content"].startswith(RESERVED):
            _rename(token, reserved_token(token["id"]))
    return Tokenizer.from_str(json.dumps(data)), entries
