"""Prepares a pipeline for `save_pretrained`, in a form that stock diffusers can open with its embeddings."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from ti_loader.pipeline import patches, rows, save_checksums
from ti_loader.pipeline.id_table import IdTable
from ti_loader.pipeline.slots import Slot, find_slots
from ti_loader.pipeline.text_encoders import Encoder, set_token_table, token_table
from ti_loader.pipeline.tokenizer import as_stock
from ti_loader.pipeline.vocabulary import LOCK


def saved_rows(slot: Slot, ids: Sequence[int]) -> torch.Tensor:
    """The token table to save, whose row `n` is the live table's row `ids[n]`.

    Spare rows, and rows whose embedding is not this tokenizer's, are zero.
    """
    size, table = slot.weight.shape[0], slot.table
    loaded = {
        token
        for entry in slot.vocabulary.root.lexicon.entries.values()
        if table.holds(entry)
        for token in entry.table_ids
    }
    empty = [row for row, token in enumerate(ids) if token not in loaded and (token in table.rows or token >= size)]
    index = torch.tensor(empty, dtype=torch.int64)
    readable = torch.tensor(ids).index_fill_(0, index, 0).tolist()
    return rows.read_rows(slot.encoder, readable).index_fill_(0, index, 0)


def _with_table(encoder: Encoder, weight: torch.Tensor) -> Encoder:
    """A copy of the encoder that shares every weight but the token table."""
    twin, config = patches.shallow_modules(encoder), copy.deepcopy(encoder.config)
    for module in twin.modules():
        if "config" in vars(module):
            vars(module)["config"] = config
    IdTable.forget(twin)
    if type(token_table(encoder)) is nn.Embedding:  # Of an encoder with an adapter, only the adapter is saved.
        plain = nn.Embedding.from_pretrained(weight)
        twin.set_input_embeddings(plain)
        set_token_table(twin, plain.weight)
    return twin


def stock_twin[T](pipe: T) -> T:
    """A shallow copy of the pipeline, with stock tokenizers and tables that hold just what is loaded."""
    slots = find_slots(pipe)
    twin = patches.shallow_twin(pipe)
    changed = {}
    with LOCK:
        for slot in slots:
            tokenizer, ids = as_stock(slot.tokenizer, compact=True)
            setattr(twin, slot.tokenizer_name, tokenizer)
            if len(ids) != len(slot.tokenizer) or slot.table.rows:
                table = saved_rows(slot, ids)
                setattr(twin, slot.role.name, _with_table(slot.encoder, table))
                changed[slot.role.suffix] = tokenizer, table
    save_checksums.add(changed)
    return twin
