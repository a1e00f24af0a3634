"""A pipeline as stock diffusers would hold it, for `save_pretrained`."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from ti_loader.lexicon import LOCK
from ti_loader.slots import Slot, find_slots
from ti_loader.table import Encoder, token_table, trunk

M = TypeVar("M", bound=nn.Module)


def live_rows(slot: Slot, ids: list[int]) -> torch.Tensor:
    """The rows for a saved tokenizer's ids. Those of scoped and unloaded embeddings are zero."""
    tokenizer = slot.tokenizer
    size = slot.table.next_row(slot.encoder)
    shown = {*tokenizer.added_tokens_decoder, *(i for e in tokenizer.lexicon.entries.values() for i in e.ids)}
    base = tokenizer.vocab_size
    hidden = [row for row, token in enumerate(ids[base:], base) if token not in shown or token >= size]
    rows = slot.table.read(slot.encoder, torch.tensor(ids).clamp(max=size - 1))
    rows[hidden] = 0
    return rows


def shallow_copy(module: M) -> M:
    """A copy that shares every weight, and in which a child, a weight or a hook can be replaced."""
    twin = copy.copy(module)
    vars(twin).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict)})
    return twin


def _with_table(encoder: Encoder, rows: torch.Tensor) -> Encoder:
    twin = shallow_copy(encoder)
    twin.config = copy.deepcopy(encoder.config)
    twin.config.vocab_size = len(rows)
    if trunk(encoder) is not encoder:
        twin.text_model = shallow_copy(trunk(encoder))
    embeddings = trunk(twin).embeddings = shallow_copy(trunk(encoder).embeddings)
    if type(token_table(encoder)) is nn.Embedding:  # Of an encoder with an adapter, only the adapter is saved.
        embeddings.token_embedding = nn.Embedding.from_pretrained(rows)
    return twin


def stock_twin(pipe: Any) -> Any:
    """A shallow copy of the pipeline, with stock tokenizers and tables that hold just what is loaded."""
    slots = find_slots(pipe)
    twin = object.__new__(type(pipe))
    vars(twin).update(vars(pipe))
    with LOCK:
        for slot in slots:
            tokenizer, ids = slot.tokenizer.as_stock(compact=True)
            setattr(twin, f"tokenizer{slot.suffix}", tokenizer)
            if len(ids) != len(slot.tokenizer) or slot.table.blocks:
                setattr(twin, slot.name, _with_table(slot.encoder, live_rows(slot, ids)))
    return twin
