"""Writes the subfolder of one text encoder: its graph or graphs, its config and its probe.

The probe is one prompt with a sample of what PyTorch gave for it. It is run again wherever the export is opened.
"""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import safetensors.numpy
import torch
from torch import nn

from ti_loader.onnx import weights
from ti_loader.onnx.accuracy import check_range
from ti_loader.onnx.manifest import ModelRecord
from ti_loader.onnx.names import LEARNED, PRECISE, PROBE_FILE
from ti_loader.onnx.running.window_runner import sampled
from ti_loader.onnx.writing import clip_graphs, int8
from ti_loader.onnx.writing.checking import ExpectedOutputs, run_reference, write_checked
from ti_loader.pipeline import patches
from ti_loader.pipeline.id_table import IdTable
from ti_loader.pipeline.slots import Slot
from ti_loader.pipeline.text_encoders import trunk

_PROMPTS = [
    "a photo of a red car on a wet street at night, neon signs, shallow depth of field, 35 mm",
    "oil painting of two foxes asleep under an old oak in autumn, soft light, thick brush strokes, muted colours, "
    "highly detailed; a lighthouse far away, gulls over the cliffs, a small boat with 3 sails and a child waving",
]


def write_encoder(slot: Slot, rows: torch.Tensor, folder: Path, dtype: str) -> ModelRecord:
    """Write the slot's encoder into a new folder, with the float32 `rows` as its token table."""
    base, twin = min(slot.tokenizer.vocab_size, len(rows)), patches.float_twin(slot.encoder)
    if len(rows) > base:
        check_range(rows[base:].abs().max().item(), dtype)
    hashes = {str(held): weights.digest(twin, base, held) for held in weights.HELD_AS}
    IdTable.forget(twin)
    trunk(twin).embeddings.token_embedding = nn.Embedding.from_pretrained(rows)
    longest = int8.LONGEST * rows[:base].norm(dim=1).median().item() if dtype == "int8" else None
    ids = _probe_ids(slot, rows, base, longest)
    reference = run_reference(twin, {"input_ids": ids})
    calibration = int8.measure_text(twin, ids) if dtype == "int8" else {}
    build = partial(clip_graphs.text, encoder=twin, base=base)
    folder.mkdir()
    record = write_checked(folder, dtype, partial(build, calibration=calibration, longest=longest), reference)
    if dtype == "int8":
        (folder / PRECISE).mkdir()
        write_checked(folder / PRECISE, "float32", partial(build, calibration={}), reference)
    _write_probe(folder / PROBE_FILE, reference, rows, base)
    config = copy.deepcopy(twin.config)
    config.update({"vocab_size": len(rows), "architectures": [type(twin).__name__]})
    config.save_pretrained(folder)
    return replace(record, weights=hashes, base=base, longest=longest)


def are_too_long(vectors: torch.Tensor, longest: float | None) -> torch.Tensor:
    """For each of `[N, D]` vectors, whether the int8 graph with this limit must not run it."""
    return torch.gt(vectors.norm(dim=1), longest or torch.inf)


def _probe_ids(slot: Slot, rows: torch.Tensor, base: int, longest: float | None) -> torch.Tensor:
    """The ids of two prompts and of the empty one. The first has up to 24 of the learned vectors."""
    ids = [slot.words.ids(text) for text in (*_PROMPTS, "")]
    is_usable = rows[base:].any(1) & ~are_too_long(rows[base:], longest)
    learned = (is_usable.nonzero()[:, 0] + base).tolist()
    ids[0][3:3] = learned[:: len(learned) // 24 + 1]
    framed = slot.words.framed(ids, slot.encoder.config.max_position_embeddings)[0]
    return torch.from_numpy(framed).clamp(max=len(rows) - 1)  # A token that was added may have no row here.


def _write_probe(path: Path, reference: ExpectedOutputs, rows: torch.Tensor, base: int) -> None:
    """Save the reference's first prompt. It carries its own learned vectors, and its ids name each of them in turn."""
    ids = reference.inputs["input_ids"][:1].clone()
    is_learned = ids >= base
    vectors = torch.cat([rows[ids[is_learned]], rows[:1]])  # The last is for runs that have no learned vector.
    ids[is_learned] = base + torch.arange(len(vectors) - 1)
    probe = {"input_ids": ids.numpy(), LEARNED: vectors.numpy()}
    probe |= sampled({name: value.numpy() for name, value in reference.outputs.items()})
    path.write_bytes(safetensors.numpy.save(probe))  # With `save_file`, only its owner could read it.
