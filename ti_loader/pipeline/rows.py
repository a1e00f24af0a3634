"""Manages the rows of a token table that hold copies of the loaded embeddings' vectors.

The encoder itself takes each vector from its entry (see `table.py`). The copies are for saving, and for other tools
that read the token table.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ti_loader.pipeline import patches
from ti_loader.pipeline.id_table import IdTable, is_plain
from ti_loader.pipeline.text_encoders import Encoder, execution_device, path_to_table, set_token_table, token_table
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.prompts.lexicon import Entry

SPARE_ROWS = 1024  # The table grows by at least this much, so that most loads keep a compiled encoder's shapes.
_WRITTEN_TOGETHER = 64  # Embeddings in one write. Joining them all would double a large load's memory.


@torch.inference_mode(False)
def grow(encoder: Encoder, needed: int, start: int) -> None:
    """Add rows from the id `start` on, so that `needed` rows are free and some more are spare.

    If offload hooks or an adapter prevent resizing the token table, the ids are given out anyway, with no rows behind
    them.
    """
    table, module = IdTable.of(encoder), token_table(encoder)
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
    table.free.extendleft(reversed(block))  # New rows are taken first, because nobody can have kept their ids.


def _empty_like(table: torch.Tensor, rows: int) -> torch.Tensor:
    """An uninitialised table with this many rows. NumPy's huge pages fill four times as fast as PyTorch's memory."""
    if table.device.type != "cpu":
        return table.new_empty(rows, table.shape[1])
    return torch.from_numpy(np.empty((rows, table.shape[1] * table.itemsize), np.uint8)).view(table.dtype)


def own(encoder: Encoder, ids: Sequence[int]) -> None:
    """Record that these rows are ti_loader's, and hook the encoder to keep them right in its state dict."""
    table = IdTable.of(encoder)
    if ids and not table.rows:
        encoder.register_state_dict_pre_hook(_rewrite_rows)  # type: ignore[no-untyped-call]
        encoder.register_load_state_dict_pre_hook(_keep_own_rows)  # type: ignore[no-untyped-call]
    table.own(ids)


def place(encoder: Encoder, entries: Sequence[Entry]) -> None:
    """Give free rows to the entries that have none, and copy every entry's vectors into its rows."""
    table = IdTable.of(encoder)
    for entry in entries:
        entry.table_ids = entry.table_ids or table.take(len(entry.rows))
        table.rows.update(dict.fromkeys(entry.table_ids, entry))
        if not table.reused.isdisjoint(entry.table_ids):  # A forked DataLoader worker will give its private ids.
            table.lend(entry)
    _copy(encoder, entries)


def release(encoder: Encoder, entries: Sequence[Entry]) -> None:
    """Free the rows that these entries still have, and erase the vectors from them."""
    table = IdTable.of(encoder)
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
    """Write these entries' vectors into their rows, where the token table has those rows."""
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
    places, vectors = IdTable.of(encoder).look_up(ids, weight)
    if places and len(places) == len(ids):
        return torch.stack(vectors)
    index = torch.tensor(places, dtype=torch.int64)
    rows = _read_table(encoder, ids.index_fill(0, index, 0))
    return rows.index_copy(0, index, torch.stack(vectors).to(rows)) if places else rows


def read_rows(encoder: Encoder, rows: Sequence[int]) -> torch.Tensor:
    """The `[N, D]` vectors that belong in these rows of the token table now, even where a row's id is refused."""
    table, ids = IdTable.of(encoder), list(rows)
    for place, row in enumerate(rows):
        if row in table.reused and (entry := table.rows[row]):
            table.lend(entry)
            ids[place] = entry.private_id + entry.table_ids.index(row)
    return read(encoder, torch.tensor(ids))


def _read_table(encoder: Encoder, ids: torch.Tensor) -> torch.Tensor:
    """Look ids up in the token table itself, whatever kind of offload the encoder is under."""
    module = token_table(encoder)
    if not patches.is_group_offloaded(encoder):
        rows: torch.Tensor = module(ids if module.weight.is_meta else ids.to(module.weight.device))
        return rows.cpu()
    # Only a forward pass makes group offload bring the weights in. The hook also sees other threads' passes, so the
    # results are kept by sequence length, and ours is the one of length 1.
    seen: dict[int, torch.Tensor] = {}
    with module.register_forward_hook(lambda _, inputs, rows: seen.update({inputs[0].shape[1]: rows})):
        encoder.forward(ids[:, None].to(execution_device(encoder)))
    return seen[1][:, 0].cpu()


def _rewrite_rows(encoder: Encoder, *_: object) -> None:
    """Write every row again before `state_dict` runs. A cast on another thread can lose a write, or round it."""
    table = IdTable.of(encoder)
    if table.rows and is_plain(token_table(encoder).weight):
        with LOCK:
            _erase(encoder, list(table.free))
            _copy(encoder, list({entry for entry in table.rows.values() if entry}))


def _keep_own_rows(encoder: Encoder, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Before `load_state_dict`, put ti_loader's present rows into the incoming table, even if that is shorter."""
    table, weight = IdTable.of(encoder), token_table(encoder).weight
    names = [prefix + name for name, own in encoder.named_parameters(remove_duplicate=False) if own is weight]
    for name in names if table.rows and not weight.is_meta else ():
        given = state.get(name)
        if given is not None and given.shape[1:] == weight.shape[1:] and table.start <= len(given) <= len(weight):
            ours = [row for row in table.rows if row < len(given)]
            state[name] = torch.cat([given.detach(), weight.detach()[len(given) :].to(given)])
            state[name][ours] = weight.detach()[ours].to(given)
