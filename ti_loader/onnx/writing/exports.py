"""`export` and `export_vision`, which write an export folder and check it against PyTorch before it appears."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import CLIPVisionModel, CLIPVisionModelWithProjection

from ti_loader.errors import BadValueError
from ti_loader.onnx.accuracy import check_dtype
from ti_loader.onnx.manifest import Manifest, ModelRecord, write_manifest
from ti_loader.onnx.names import PRECISE
from ti_loader.onnx.writing import clip_graphs, int8
from ti_loader.onnx.writing import triton as triton_repository
from ti_loader.onnx.writing.checking import plain_pytorch, require_exportable, run_reference, write_checked
from ti_loader.onnx.writing.encoder_folder import are_too_long, write_encoder
from ti_loader.onnx.writing.staging import checksums, files_of, staged
from ti_loader.pipeline import patches
from ti_loader.pipeline.rows import read as read_rows
from ti_loader.pipeline.saving import saved_rows
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.pipeline.tokenizer import as_stock
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.storage.folder import local_path


@plain_pytorch()
def export(pipe: object, folder: str | os.PathLike[str], dtype: str = "float32", *, triton: bool = False) -> Manifest:
    """Write the pipeline's CLIP encoders with fused attention, their tokenizers and the loaded embeddings.

    Args:
        pipe: A pipeline with CLIP text encoders. Active LoRAs are merged into the export.
        folder: It gains `text_encoder/model.onnx`, `tokenizer/` and so on. An earlier export is replaced,
            and other files stay.
        dtype: `"float32"`, `"float16"` for CUDA, or `"int8"` for the CPU.
        triton: Also write a Triton model repository to `folder/triton`.

    Returns:
        The manifest, with each graph's fused operators and measured error.

    Raises:
        BadValueError: The dtype is unknown, another file is in the way, an embedding overflows the dtype, or an
            encoder is offloaded, has a forward hook or has an activation that is no GELU.
        TILoaderError: A graph is further from PyTorch than its dtype's bound, or the folder cannot be written.

    Example:
        >>> export(pipe, "encoder").models["text_encoder"].fused["MultiHeadAttention"]
        12
    """
    dtype, slots = check_dtype(dtype), require_slots(pipe, clip_only=True)
    for slot in slots:
        require_exportable(slot.encoder)
    with LOCK:
        triggers = [entry.trigger for entry in slots[0].vocabulary.root.lexicon.entries.values()]
        tokenizers = [as_stock(slot.tokenizer, compact=False) for slot in slots]
        tables = [saved_rows(slot, ids).float() for slot, (_, ids) in zip(slots, tokenizers, strict=True)]
    with staged(local_path(folder), files_of([slot.role.name for slot in slots])) as stage:
        written = {}
        for slot, (tokenizer, _), rows in zip(slots, tokenizers, tables, strict=True):
            tokenizer.save_pretrained(stage / slot.tokenizer_name)
            written[slot.role.name] = record = write_encoder(slot, rows, stage / slot.role.name, dtype)
            if triton:
                _add_to_triton(stage, slot, rows, record)
        zero_negative = bool(getattr(pipe, "config", {}).get("force_zeros_for_empty_prompt"))
        recipe = slots[0].recipe.name if slots[0].recipe.many_windows and hasattr(pipe, "unet") else None
        manifest = Manifest(dtype, written, triggers, recipe, zero_negative, checksums(stage))
        write_manifest(manifest, stage)
    return manifest


def _add_to_triton(stage: Path, slot: Slot, rows: torch.Tensor, record: ModelRecord) -> None:
    """Triton has one graph for each encoder, so it gets the float32 one if int8 cannot run a loaded embedding."""
    source = stage / slot.role.name
    if are_too_long(rows[record.base :], record.longest).any():
        source /= PRECISE
    length = slot.encoder.config.max_position_embeddings
    triton_repository.write_model(stage, slot.role.name, source, length, slot.role.layers_left_out(None))


@plain_pytorch()
def export_weights_alone(slots: Sequence[Slot], folder: Path, dtype: str) -> None:
    """Write what a pipeline needs to run on ONNX: no tokenizer, and no row of a token table past the vocabulary."""
    for slot in slots:
        require_exportable(slot.encoder)
    with staged(folder, []) as stage:
        written = {}
        for slot in slots:
            # The rows are looked up and not copied from the weight, because a LoRA may wrap the token table.
            words = read_rows(slot.encoder, torch.arange(min(slot.tokenizer.vocab_size, len(slot.weight))))
            written[slot.role.name] = write_encoder(slot, words.float(), stage / slot.role.name, dtype)
        write_manifest(Manifest(dtype, written, files=checksums(stage)), stage)


@plain_pytorch()
def export_vision(
    clip_vision_model: CLIPVisionModel | CLIPVisionModelWithProjection,
    folder: str | os.PathLike[str],
    dtype: str = "float32",
) -> Manifest:
    """Write CLIP's image encoder with fused attention.

    The graph takes `pixel_values`. It gives `last_hidden_state`, `pooler_output` and, with a projection,
    `image_embeds`.

    Args:
        clip_vision_model: The model. Active LoRAs are merged into the export.
        folder: It gains `model.onnx`, `model.onnx_data` and `manifest.json`. An earlier export is replaced, and other
            files stay.
        dtype: `"float32"`, `"float16"` for CUDA, or `"int8"` for the CPU.

    Returns:
        The manifest. Its one model is called `"."`, because the graph is in the folder itself.

    Raises:
        BadValueError: The dtype is unknown, another file is in the way, or the model is of another class, is
            offloaded, has a forward hook or has an activation that is no GELU.
        TILoaderError: The graph is further from PyTorch than its dtype's bound, or the folder cannot be written.

    Example:
        >>> from transformers import CLIPVisionConfig, CLIPVisionModel
        >>> small = CLIPVisionConfig(hidden_size=48, intermediate_size=96, num_hidden_layers=2)
        >>> export_vision(CLIPVisionModel(small), "vision").models["."].fused["MultiHeadAttention"]
        2
    """
    if not isinstance(clip_vision_model, CLIPVisionModel | CLIPVisionModelWithProjection):
        raise BadValueError(
            f"export_vision takes a CLIPVisionModel or a CLIPVisionModelWithProjection, not a "
            f"{type(clip_vision_model).__name__}. For a pipeline's text encoders, call export."
        )
    dtype = check_dtype(dtype)
    require_exportable(clip_vision_model)
    twin = patches.float_twin(clip_vision_model)
    pixels = int8.seeded_noise([2, *clip_graphs.image_shape(twin)])
    reference = run_reference(twin, {"pixel_values": pixels})
    calibration = int8.measure(twin, pixels) if dtype == "int8" else {}
    with staged(local_path(folder), files_of(["."])) as stage:
        record = write_checked(
            stage, dtype, partial(clip_graphs.vision, model=twin, calibration=calibration), reference
        )
        manifest = Manifest(dtype, {".": record}, files=checksums(stage))
        write_manifest(manifest, stage)
    return manifest
