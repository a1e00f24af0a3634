"""Switching a pipeline's CLIP encoders to an export."""

import os
from typing import Any

from ti_loader.errors import BadValueError
from ti_loader.onnx import weights
from ti_loader.onnx.accuracy import check_dtype
from ti_loader.onnx.cache import cached_export
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.runtime import Runtime
from ti_loader.onnx.running.text_encoder import output_names
from ti_loader.onnx.stand_in import OnnxStandIn
from ti_loader.onnx.tensors import usable_device
from ti_loader.pipeline.models import execution_device
from ti_loader.pipeline.slots import make_room, require_slots
from ti_loader.pipeline.vocabulary import LOCK


def enable(
    pipe: Any, folder: str | os.PathLike[str] | None, *, dtype: str | None, device: str | None, cache_size: int
) -> None:
    slots = require_slots(pipe, clip_only=True)
    held = [slot.weight.dtype for slot in slots]
    hashes = [weights.digest(s.encoder, s.tokenizer.vocab_size, kind) for s, kind in zip(slots, held, strict=True)]
    place = device or execution_device(slots[0].encoder)
    if folder is None:
        dtype = check_dtype(dtype or ("float16" if str(place).startswith("cuda") else "float32"))
        usable_device(place, dtype)
        folder = cached_export(pipe, dtype, hashes)
    opened = ExportFolder(folder)
    path, manifest = opened.path, opened.manifest
    if dtype and check_dtype(dtype) != manifest.dtype:
        raise BadValueError(f"The export in {path} is {manifest.dtype}, not {dtype}. Export again, or leave dtype out.")
    for slot, kind, found in zip(slots, held, hashes, strict=True):
        if slot.role.name not in manifest.models or manifest.models[slot.role.name].weights.get(str(kind)) != found:
            raise BadValueError(
                f"The export in {path} was made from other weights than this pipeline's {slot.role.name}, or with "
                "other LoRAs. Export again, or call enable_onnx_text_encoder() with no folder."
            )
    with LOCK:
        make_room(slots, [1] * len(slots))  # Growing a table later would cost another hash of the weights.
    stand_ins, where = [], usable_device(place, manifest.dtype)
    for slot in slots:
        role = slot.role
        stand_in = OnnxStandIn(slot.encoder, Runtime(opened, role.name, where, cache_size), manifest.models[role.name])
        stand_in.runtime.session(output_names(role, stand_in.layers, role.layers_left_out(None)) or [stand_in.pooled])
        stand_ins.append(stand_in)
    for stand_in in stand_ins:
        stand_in.stand_in_for(stand_in.encoder)
