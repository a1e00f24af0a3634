"""The rows of a token table that loaded embeddings are copied into, for compel, saving and other tools."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ti_loader.pipeline import patches
from ti_loader.pipeline.models import Encoder, execution_device, path_to_table, set_token_table, token_table
from ti_loader.pipeline.table import Table, is_plain
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.prompts.lexicon import Entry

SPARE_ROWS = 1024
_WRITTEN_TOGETHER = 64  # Embeddings. Joining them all would double a large load's memory.


@torch.inference_mode(False)
def grow(encoder: Encoder, needed: int, start: int) -> None:
    """Add rows from `start` on, so that `needed` are free and some are spare.

    Where offload hooks or an adapter own the token table, the ids are handed out all the same, with no copy.
    """
    table, module = Table.of(encoder), token_table(encoder)
    owned = len(table.rows)
    peak = owned - table.count_free() + needed
    total = SPARE_ROWS if peak <= SPARE_ROWS else max(peak + SPARE_ROWS, owned * 3 // 2)
    table.start = min(table.start, module.weight.shape[0])
    block = range(start, start + total - owned)
    if patches.is_resizable(path_to_table(encoder)):
        old = module.weight.detach()
        new = _empty_like(old, block.stop)
        new[: len(old)], new[len(old) :] = old, 0
        set_token_table(encoder, nn.Parameter(new, module.weight.requires_grad))
        _copy(encoder, list({entry for row in range(len(old), table.end) if (entry := table.rows.get(row))}))
    own(encoder, block)
    table.free.extendleft(reversed(block))  # Unused rows go first, so that stale ids are refused for longer.


def _empty_like(table: torch.Tensor, rows: int) -> torch.Tensor:
    """Room for a table of this many rows. NumPy asks for huge pages, which fill four times as fast as PyTorch's."""
    if table.device.type != "cpu":
        return table.new_empty(rows, table.shape[1])
    return torch.from_numpy(np.empty((rows, table.shape[1] * table.itemsize), np.uint8)).view(table.dtype)


def own(encoder: Encoder, ids: Sequence[int]) -> None:
    """Take charge of rows of the token table, also whenever the encoder's state dict is made or loaded."""
    table = Table.of(encoder)
    if ids and not table.rows:
        encoder.register_state_dict_pre_hook(_refresh)  # type: ignore[no-untyped-call]
        encoder.register_load_state_dict_pre_hook(_keep_rows)  # type: ignore[no-untyped-call]
    table.own(ids)


def place(encoder: Encoder, entries: Sequence[Entry]) -> None:
    """Give free rows to the entries that have none, and copy every entry's vectors into its rows."""
    table = Table.of(encoder)
    for entry in entries:
        entry.table_ids = entry.table_ids or table.take(len(entry.rows))
        table.rows.update(dict.fromkeys(entry.table_ids, entry))
        if not table.reused.isdisjoint(entry.table_ids):  # A forked DataLoader worker will give its private ids.
            table.lend(entry)
    _copy(encoder, entries)


def release(encoder: Encoder, entries: Sequence[Entry]) -> None:
    """Free the rows that these entries still have, and erase the vectors from them."""
    table = Table.of(encoder)
    held = [entry for entry in entries if table.holds(entry)]
    if ids := [row for entry in held for row in entry.table_ids]:
        table.retired.update({entry.private_id: entry for entry in held})
        table.rows.update(dict.fromkeys(ids))
        table.free.extend(ids)
        _erase(encoder, ids)


@torch.inference_mode()
def _erase(encoder: Encoder, ids: Sequence[int]) -> None:
    weight = patches.stored_weight(token_table(encoder))
    size = weight.shape[0]
    if stored := [row for row in ids if row < size]:
        bits = weight.view(torch.uint8) if weight.itemsize == 1 else weight  # PyTorch cannot fill float8.
        bits.index_fill_(0, torch.tensor(stored, device=weight.device), 0)


@torch.inference_mode()
def _copy(encoder: Encoder, entries: Sequence[Entry]) -> None:
    weight = patches.stored_weight(token_table(encoder))
    size = weight.shape[0]
    entries = [entry for entry in entries if entry.table_ids and max(entry.table_ids) < size]
    for first in range(0, len(entries), _WRITTEN_TOGETHER):
        some = entries[first : first + _WRITTEN_TOGETHER]
        index = torch.tensor([row for entry in some for row in entry.table_ids], device=weight.device)
        weight.index_copy_(0, index, torch.cat([entry.vectors for entry in some]).to(weight))


@torch.no_grad()
def read(encoder: Encoder, ids: torch.Tensor) -> torch.Tensor:
    """The `[N, D]` vectors that the encoder would use for `[N]` ids, on the CPU."""
    weight = token_table(encoder).weight
    places, vectors = Table.of(encoder).look_up(ids, weight)
    if places and len(places) == len(ids):
        return torch.stack(vectors)
    index = torch.tensor(places, dtype=torch.int64)
    rows = _read_table(encoder, ids.index_fill(0, index, 0))
    return rows.index_copy(0, index, torch.stack(vectors).to(rows)) if places else rows


def read_rows(encoder: Encoder, rows: Sequence[int]) -> torch.Tensor:
    """The `[N, D]` vectors that belong in these rows of the token table now, even where a row's id is refused."""
    table, ids = Table.of(encoder), list(rows)
    for place, row in enumerate(rows):
        if row in table.reused and (entry := table.rows[row]):
            table.lend(entry)
            ids[place] = entry.private_id + entry.table_ids.index(row)
    return read(encoder, torch.tensor(ids))


def _read_table(encoder: Encoder, ids: torch.Tensor) -> torch.Tensor:
    module = token_table(encoder)
    if not patches.is_group_offloaded(encoder):
        rows: torch.Tensor = module(ids if module.weight.is_meta else ids.to(module.weight.device))
        return rows.cpu()
    # Only a forward pass makes group offload bring the weights in. Other threads' passes have longer rows.
    seen: dict[int, torch.Tensor] = {}
    with module.register_forward_hook(lambda _, inputs, rows: seen.update({inputs[0].shape[1]: rows})):
        encoder.forward(ids[:, None].to(execution_device(encoder)))
    return seen[1][:, 0].cpu()


def _refresh(encoder: Encoder, *_: object) -> None:
    """Before `state_dict`: write the copy again. A cast on another thread can lose a write, or round it."""
    table = Table.of(encoder)
    if table.rows and is_plain(token_table(encoder).weight):
        with LOCK:
            _erase(encoder, list(table.free))
            _copy(encoder, list({entry for entry in table.rows.values() if entry}))


def _keep_rows(encoder: Encoder, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Before `load_state_dict`: leave ti_loader's rows as they are, and take a table that lacks them."""
    table, weight = Table.of(encoder), token_table(encoder).weight
    names = [prefix + name for name, own in encoder.named_parameters(remove_duplicate=False) if own is weight]
    for name in names if table.rows and not weight.is_meta else ():
        given = state.get(name)
        if given is not None and given.shape[1:] == weight.shape[1:] and table.start <= len(given) <= len(weight):
            ours = [row for row in table.rows if row < len(given)]
            state[name] = torch.cat([given.detach(), weight.detach()[len(given) :].to(given)])
            state[name][ours] = weight.detach()[ours].to(given)
