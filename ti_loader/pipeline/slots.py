"""Finds a pipeline's text encoders, and pairs each with its tokenizer to make a slot."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
from transformers import CLIPTokenizer, T5Tokenizer

from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.pipeline import patches, rows, save_checksums
from ti_loader.pipeline.id_table import IdTable, check_fit
from ti_loader.pipeline.text_encoders import Encoder, TextTokenizer, kind_of, token_table, trunk, unwrapped
from ti_loader.pipeline.tokenizer import MultiTokenMixin, adopt
from ti_loader.pipeline.vocabulary import LOCK, Vocabulary, added_tokens, is_paired, reserve, words_of
from ti_loader.prompts.lexicon import Entry, new_private_id
from ti_loader.prompts.recipes import Recipe, Role, Socket, recipe_for
from ti_loader.prompts.words import Words

SUFFIXES = ("", "_2", "_3")  # As in `tokenizer`, `tokenizer_2` and `text_encoder_3`.


@dataclass(frozen=True)
class Slot:
    """One text encoder of a pipeline, with its tokenizer and its role in the pipeline's recipe."""

    recipe: Recipe
    role: Role
    tokenizer: MultiTokenMixin
    encoder: Encoder
    table: IdTable

    @property
    def tokenizer_name(self) -> str:
        return f"tokenizer{self.role.suffix}"

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer)

    @property
    def words(self) -> Words:
        return words_of(self.tokenizer)

    @property
    def weight(self) -> torch.Tensor:
        """The weight of the token table."""
        return token_table(self.encoder).weight

    @property
    def socket(self) -> Socket:
        """What an embedding's part must be like to fit this encoder."""
        return Socket(self.role.part, self.weight.shape[1], any(role.kind == "t5" for role in self.recipe.roles))


def find_slots(pipe: object) -> list[Slot]:
    """The pipeline's slots, in order. A tokenizer or an encoder that ti_loader has not seen yet is set up first."""
    found = {}
    for suffix in SUFFIXES:
        tokenizer = getattr(pipe, f"tokenizer{suffix}", None)
        if isinstance(tokenizer, TextTokenizer):
            encoder = unwrapped(getattr(pipe, f"text_encoder{suffix}", None))
            if encoder is not None and is_pair(tokenizer, encoder):
                found[suffix] = tokenizer, encoder
    others = any(getattr(pipe, f"text_encoder{suffix}", None) is not None for suffix in SUFFIXES if suffix not in found)
    recipe = recipe_for({suffix: kind_of(encoder) for suffix, (_, encoder) in found.items()}, has_others=others)
    is_new = not any(is_paired(own) for own, _ in found.values())
    if is_new:
        save_checksums.check(found)
    slots = [pair(recipe, role, *found[role.suffix]) for role in recipe.roles if role.suffix in found]
    for slot in slots:
        if slot.tokenizer is not found[slot.role.suffix][0]:
            setattr(pipe, slot.tokenizer_name, slot.tokenizer)
    if is_new:
        _join_saved_parts(slots)
    return slots


def _join_saved_parts(slots: Sequence[Slot]) -> None:
    """Rebuild each embedding of a reopened pipeline from the parts that were read from its separate encoders."""
    by_key: dict[str, dict[str, Entry]] = {}
    for slot in slots:
        for entry in (entry for entry in slot.vocabulary.lexicon.entries.values() if entry.embedding):
            by_key.setdefault(entry.key, {})[slot.role.part] = entry
    for entries in (entries for entries in by_key.values() if len(entries) > 1):
        first = next(entry.embedding for entry in entries.values() if entry.embedding)
        whole = replace(first, vectors=tuple(entry.vectors for entry in entries.values()), encoders=tuple(entries))
        for part, entry in entries.items():
            entry.embedding, entry.vectors = whole, whole.vectors[whole.encoders.index(part)]


def require_slots(pipe: object, *, clip_only: bool = False) -> list[Slot]:
    """The pipeline's slots, or only those of CLIP encoders. It raises if there is none."""
    if slots := [slot for slot in find_slots(pipe) if not (clip_only and slot.role.kind == "t5")]:
        return slots
    others = "" if clip_only else ", and no such pair for T5"
    raise BadValueError(
        f"{type(pipe).__name__} has no CLIP tokenizer with a CLIP text encoder{others}. "
        "Build the pipeline with its `tokenizer` and `text_encoder`."
    )


def is_pair(tokenizer: object, encoder: Encoder) -> TypeGuard[TextTokenizer]:
    """Whether the tokenizer is of the kind, CLIP or T5, that this encoder needs."""
    return isinstance(tokenizer, T5Tokenizer if kind_of(encoder) == "t5" else CLIPTokenizer)


def pair(recipe: Recipe, role: Role, tokenizer: TextTokenizer, encoder: Encoder) -> Slot:
    """Pair a tokenizer with an encoder. If it is paired with another one, a copy of it and its embeddings is used."""
    with LOCK:
        slot = Slot(recipe, role, adopt(tokenizer), encoder, IdTable.of(encoder))
        if slot.vocabulary.table is not slot.table:
            if slot.vocabulary.table is not None:
                # The copy keeps the lexicons' identities, so the scopes that are open on the original apply to it.
                identities = {id(own.lexicon.identity): own.lexicon.identity for own in slot.vocabulary.chain}
                slot = replace(slot, tokenizer=copy.deepcopy(slot.tokenizer, identities))
            _bind(slot)
        return slot


def make_room(slots: Sequence[Slot], needed: Sequence[int]) -> None:
    """Grow the token tables, so that each slot has at least its `needed` number of free rows.

    The CLIP tables all grow from the same id, because compel passes one tokenizer's ids through the other.
    """
    short = [(slot, count) for slot, count in zip(slots, needed, strict=True) if slot.table.count_free() < count]
    start = max((_next_row(slot) for slot, _ in short if slot.role.kind != "t5"), default=0)
    for slot, count in short:
        rows.grow(slot.encoder, count, _next_row(slot) if slot.role.kind == "t5" else start)
    for slot in slots:
        reserve(slot.tokenizer, slot.table.end)


def _next_row(slot: Slot) -> int:
    """The first id past all those that the token table and the tokenizer use."""
    taken = [slot.tokenizer.vocab_size - 1, *added_tokens(slot.tokenizer), *slot.vocabulary.placeholders]
    return max(max(taken) + 1, slot.table.end, slot.weight.shape[0])


def _bind(slot: Slot) -> None:
    """Give a tokenizer's embeddings rows in an encoder that is new to it."""
    root, table = slot.vocabulary.root, slot.table
    loaded = list(root.lexicon.entries.values())
    carried = [entry for entry in loaded if entry.vectors is not None]
    for entry in carried:
        check_fit(entry, slot.weight)
    entries = [replace(entry, table_ids=(), private_id=new_private_id()) for entry in carried]
    entries += _read_saved(slot, [entry for entry in loaded if entry.saved])
    if not table.in_use:  # The encoder is a copy, and no tokenizer refers to the rows that came with it.
        rows.release(slot.encoder, list({entry for entry in table.rows.values() if entry}))
    for entry in entries:
        for token in entry.table_ids:
            del root.placeholders[token]
        if not table.rows.keys().isdisjoint(entry.table_ids):  # Another tokenizer from the same folder has them.
            entry.table_ids = ()
    rows.own(slot.encoder, [token for entry in entries for token in entry.table_ids])
    make_room([slot], [sum(len(entry.rows) for entry in entries if not entry.table_ids)])
    rows.place(slot.encoder, entries)
    for entry in entries:
        root.lexicon.add(entry)
    for own in slot.vocabulary.chain:
        own.table, table.in_use = table, True
    if slot.role.kind != "t5":
        patches.pool_at_end_token(slot.encoder, trunk(slot.encoder), slot.tokenizer.eos_token_id)


def _read_saved(slot: Slot, saved: Sequence[Entry]) -> list[Entry]:
    """The entries of a saved tokenizer, with the vectors from the rows that they name."""
    ids = [token for entry in saved for token in entry.table_ids]
    if not ids:
        return []
    if max(ids) >= slot.weight.shape[0] or any(slot.table.rows.get(token, True) is None for token in ids):
        raise BadValueError(
            f"The tokenizer was saved with the embedding {saved[-1].trigger!r}, but this text encoder does "
            "not hold its vectors. Use the text encoder that was saved with it, or a fresh tokenizer."
        )
    parts, entries = rows.read_rows(slot.encoder, ids).split([len(entry.rows) for entry in saved]), []
    for entry, part in zip(saved, parts, strict=True):
        if (owner := slot.table.rows.get(entry.table_ids[0])) and owner.key != entry.key:
            raise BadValueError(
                f"The tokenizer was saved with the embedding {entry.trigger!r}, but this text encoder has "
                f"{owner.trigger!r} in its place. Use the text encoder that was saved with it, or a fresh tokenizer."
            )
        embedding = Embedding(
            entry.trigger,
            {slot.role.part: part},
            alias=next(iter(entry.aliases), None),
            more_aliases=entry.aliases[1:],
            row_triggers=entry.row_triggers,
        )
        vectors, magnitude = embedding.vectors[0], embedding.magnitudes[0]
        entries.append(replace(entry, embedding=embedding, vectors=vectors, magnitude=magnitude, saved=False))
    return entries
