"""Writing an export folder, and checking it against PyTorch before it appears."""

import copy
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import safetensors.numpy
import torch
from torch import nn
from transformers import CLIPVisionModel, CLIPVisionModelWithProjection

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx import weights
from ti_loader.onnx.accuracy import BOUNDS, check_dtype, relative_error
from ti_loader.onnx.manifest import Manifest, Model
from ti_loader.onnx.names import DATA_FILE, LEARNED, MODEL_FILE, PRECISE, PROBE_FILE, hidden_state
from ti_loader.onnx.running.devices import Device
from ti_loader.onnx.running.runtime import sampled
from ti_loader.onnx.running.session import Session
from ti_loader.onnx.writing import int8, models
from ti_loader.onnx.writing.graph import FUSED, Graph
from ti_loader.onnx.writing.staging import checksums, files_of, staged
from ti_loader.onnx.writing.triton import write_model
from ti_loader.pipeline import patches
from ti_loader.pipeline.models import token_table, trunk
from ti_loader.pipeline.saving import saved_rows
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.pipeline.table import Table
from ti_loader.pipeline.tokenizer import as_stock
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.storage.folder import local_path

Tensors = dict[str, torch.Tensor]
_PROMPTS = [
    "a photo of a red car on a wet street at night, neon signs, shallow depth of field, 35 mm",
    "oil painting of two foxes asleep under an old oak in autumn, soft light, thick brush strokes, muted colours, "
    "highly detailed; a lighthouse far away, gulls over the cliffs, a small boat with 3 sails and a child waving",
]


def export(pipe: Any, folder: str | os.PathLike[str], dtype: str = "float32", *, triton: bool = False) -> Manifest:
    """Write the pipeline's CLIP encoders with fused attention, their tokenizers and the loaded embeddings.

    Args:
        pipe: A pipeline with CLIP text encoders. Active LoRAs are merged into the export.
        folder: It gains `text_encoder/model.onnx`, `tokenizer/` and so on. An earlier export is replaced,
            and other files stay.
        dtype: `"float32"`, `"float16"` for CUDA, or `"int8"` for the CPU.
        triton: Also write a Triton model repository to `folder/triton`.

    Returns:
        The manifest, with each graph's fused operators and measured error.

    Example:
        >>> export(pipe, "encoder").models["text_encoder"].fused["MultiHeadAttention"]
        12
    """
    dtype, slots = check_dtype(dtype), require_slots(pipe, clip_only=True)
    for slot in slots:
        weights.require_weights(slot.encoder)
    with LOCK:
        triggers = [entry.trigger for entry in slots[0].vocabulary.root.lexicon.entries.values()]
        tokenizers = [as_stock(slot.tokenizer, compact=False) for slot in slots]
        tables = [saved_rows(slot, ids) for slot, (_, ids) in zip(slots, tokenizers, strict=True)]
    with staged(local_path(folder), files_of([slot.role.name for slot in slots])) as stage:
        written = {}
        for slot, (tokenizer, _), rows in zip(slots, tokenizers, tables, strict=True):
            tokenizer.save_pretrained(stage / slot.tokenizer_name)
            written[slot.role.name] = _write_text(slot, rows.float(), stage / slot.role.name, dtype)
            if triton:
                length = slot.encoder.config.max_position_embeddings
                write_model(stage, slot.role.name, length, slot.role.layers_left_out(None))
        zero_negative = bool(getattr(pipe, "config", {}).get("force_zeros_for_empty_prompt"))
        recipe = slots[0].recipe.name if slots[0].recipe.many_windows and hasattr(pipe, "unet") else None
        manifest = Manifest(dtype, written, triggers, recipe, zero_negative, checksums(stage))
        manifest.write(stage)
    return manifest


def export_weights_alone(pipe: Any, folder: Path, dtype: str) -> None:
    """Write what a pipeline needs to run on ONNX: no tokenizer, and no row of a token table past the vocabulary."""
    slots = require_slots(pipe, clip_only=True)
    with staged(folder, []) as stage:
        written = {}
        for slot in slots:
            words = slot.weight.detach()[: slot.tokenizer.vocab_size].to("cpu", torch.float32)
            written[slot.role.name] = _write_text(slot, words, stage / slot.role.name, dtype)
        Manifest(dtype, written, files=checksums(stage)).write(stage)


def export_vision(clip_vision_model: Any, folder: str | os.PathLike[str], dtype: str = "float32") -> Manifest:
    """Write a `CLIPVisionModel`, or its projection form, to `folder/model.onnx`. Otherwise as `export`."""
    if not isinstance(clip_vision_model, CLIPVisionModel | CLIPVisionModelWithProjection):
        raise BadValueError(
            f"export_vision takes a CLIPVisionModel or a CLIPVisionModelWithProjection, not a "
            f"{type(clip_vision_model).__name__}. For a pipeline's text encoders, call export."
        )
    dtype = check_dtype(dtype)
    weights.require_weights(clip_vision_model)
    twin, config = patches.float_twin(clip_vision_model), clip_vision_model.config
    shape: Any = 2, config.num_channels, config.image_size, config.image_size
    inputs = {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    measured = int8.measure(twin, inputs["pixel_values"]) if dtype == "int8" else {}
    with staged(local_path(folder), files_of(["."])) as stage:
        model, _ = _write(twin, inputs, stage, dtype, lambda graph: models.vision(graph, twin, measured))
        manifest = Manifest(dtype, {".": model}, files=checksums(stage))
        manifest.write(stage)
    return manifest


def _write_text(slot: Slot, rows: torch.Tensor, folder: Path, dtype: str) -> Model:
    base, twin = min(slot.tokenizer.vocab_size, len(rows)), patches.float_twin(slot.encoder)
    hashes = {str(held): weights.digest(twin, base, held) for held in weights.HELD_AS}
    Table.forget(twin)
    trunk(twin).embeddings.token_embedding = nn.Embedding.from_pretrained(rows)
    ids = _probe_ids(slot, rows, base)
    measured = int8.measure_text(twin, ids) if dtype == "int8" else {}
    folder.mkdir()
    model, expected = _write(
        twin, {"input_ids": ids}, folder, dtype, lambda graph: models.text(graph, twin, base, measured)
    )
    if dtype == "int8":
        (folder / PRECISE).mkdir()
        _write(twin, {"input_ids": ids}, folder / PRECISE, "float32", lambda graph: models.text(graph, twin, base, {}))
        model = replace(model, longest=int8.LONGEST * rows[:base].norm(dim=1).median().item())
    # The probe is run again wherever the export is opened. It names each of its learned vectors in turn.
    first = ids[:1].clone()
    learned = first >= base
    vectors = torch.cat([rows[first[learned]], token_table(twin).weight[:1]])
    first[learned] = base + torch.arange(len(vectors) - 1)
    probe = {"input_ids": first.numpy(), LEARNED: vectors.numpy()}
    probe |= sampled({name: value.numpy() for name, value in expected.items()})
    (folder / PROBE_FILE).write_bytes(safetensors.numpy.save(probe))  # With `save_file`, only its owner could read it.
    config = copy.deepcopy(twin.config)
    config.update({"vocab_size": len(rows), "architectures": [type(twin).__name__]})
    config.save_pretrained(folder)
    return replace(model, weights=hashes, base=base)


def _probe_ids(slot: Slot, rows: torch.Tensor, base: int) -> torch.Tensor:
    """Two prompts, of which the first has a spread of the learned vectors, and the empty one."""
    ids = [slot.words.ids(text) for text in (*_PROMPTS, "")]
    learned = (rows[base:].any(1).nonzero()[:, 0] + base).tolist()
    ids[0][3:3] = learned[:: len(learned) // 24 + 1]
    framed = slot.words.framed(ids, slot.encoder.config.max_position_embeddings)[0]
    return torch.from_numpy(framed).clamp(max=len(rows) - 1)  # A token that was added may have no row here.


@torch.no_grad()
def _write(
    model: Any, inputs: Tensors, folder: Path, dtype: str, build: Callable[[Graph], None]
) -> tuple[Model, Tensors]:
    """Write one graph and measure it. Returns also what PyTorch gave for `inputs`."""
    expected = _outputs(model, inputs)
    with (folder / DATA_FILE).open("wb") as data:
        graph = Graph(data, dtype)
        build(graph)
    proto = graph.model()
    onnx.save(proto, folder / MODEL_FILE)
    session = Session(proto, (folder / DATA_FILE).read_bytes(), Device("cpu", threads=torch.get_num_threads()))
    error = relative_error(session.run(inputs, list(session.shapes)), expected)
    if error > BOUNDS[dtype]:
        way_out = "Remove any hooks or patches from the model." if dtype == "float32" else "Export as float32."
        raise TILoaderError(
            f"The {dtype} export of this {type(model).__name__} differs from PyTorch by {error:.2g}, and the bound is "
            f"{BOUNDS[dtype]:g}. Nothing was written. {way_out}"
        )
    counts = Counter(node.op_type for node in proto.graph.node)
    return Model({name: counts[name] for name in FUSED if counts[name]}, error), {
        n: expected[n] for n in session.shapes
    }


def _outputs(model: Any, inputs: Tensors) -> Tensors:
    """PyTorch's results under the graph's names. A projection model does not return its pooled vector."""
    inner = getattr(model, "text_model", None) or getattr(model, "vision_model", None)
    found: dict[str, Any] = {}
    with (inner if isinstance(inner, nn.Module) else model).register_forward_hook(lambda _, __, out: found.update(out)):
        found.update(model(**inputs, output_hidden_states=True, return_dict=True))
    return found | {hidden_state(depth): value for depth, value in enumerate(found["hidden_states"])}
