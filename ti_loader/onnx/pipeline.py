"""Switches a pipeline's CLIP encoders to an export. This is the body of `enable_onnx_text_encoder`."""

import os
from collections.abc import Sequence
from functools import partial

import torch

from ti_loader.errors import BadValueError
from ti_loader.onnx import weights
from ti_loader.onnx.accuracy import check_dtype
from ti_loader.onnx.cache import cached_export
from ti_loader.onnx.folder import DamagedFileError, ExportFolder
from ti_loader.onnx.running.exported_encoder import output_names
from ti_loader.onnx.running.window_runner import WindowRunner
from ti_loader.onnx.stand_in import OnnxStandIn
from ti_loader.onnx.tensors import usable_device
from ti_loader.pipeline.slots import Slot, make_room, require_slots
from ti_loader.pipeline.text_encoders import execution_device
from ti_loader.pipeline.vocabulary import LOCK


def enable(
    pipe: object, folder: str | os.PathLike[str] | None, *, dtype: str | None, device: str | None, cache_size: int
) -> None:
    """Run the pipeline's CLIP encoders on the export in `folder`, or with no folder on one from the user's cache."""
    slots = require_slots(pipe, clip_only=True)
    hashes = [weights.digest(s.encoder, s.tokenizer.vocab_size, weights.hash_dtype(s.encoder)) for s in slots]
    place = device or execution_device(slots[0].encoder)
    switch_to = partial(_switch, slots, hashes, place, cache_size)
    if folder is not None:
        switch_to(folder, dtype)
        return
    dtype = check_dtype(dtype or ("float16" if str(place).startswith("cuda") else "float32"))
    usable_device(place, dtype)
    try:
        switch_to(cached_export(slots, dtype, hashes, check_weights=False), dtype)
    except DamagedFileError:
        switch_to(cached_export(slots, dtype, hashes, check_weights=True), dtype)


def _switch(
    slots: Sequence[Slot],
    hashes: Sequence[str],
    device: str | torch.device,
    cache_size: int,
    folder: str | os.PathLike[str],
    dtype: str | None,
) -> None:
    """Check the export against the encoders and open it. No encoder is switched until all of them can be."""
    opened = ExportFolder(folder)
    path, manifest = opened.path, opened.manifest
    if dtype and check_dtype(dtype) != manifest.dtype:
        raise BadValueError(f"The export in {path} is {manifest.dtype}, not {dtype}. Export again, or leave dtype out.")
    for slot, found in zip(slots, hashes, strict=True):
        record = manifest.models.get(slot.role.name)
        if record is None or record.weights.get(str(weights.hash_dtype(slot.encoder))) != found:
            raise BadValueError(
                f"The export in {path} was made from other weights than this pipeline's {slot.role.name}, or with "
                "other LoRAs. Export again, or call enable_onnx_text_encoder() with no folder."
            )
    with LOCK:
        make_room(slots, [1] * len(slots))  # Growing a table later would cost another hash of the weights.
    stand_ins, where = [], usable_device(device, manifest.dtype)
    for slot in slots:
        role = slot.role
        stand_in = OnnxStandIn(
            slot.encoder, WindowRunner(opened, role.name, where, cache_size), manifest.models[role.name]
        )
        stand_in.runner.session(output_names(role, stand_in.layers, role.layers_left_out(None)) or [stand_in.pooled])
        stand_ins.append(stand_in)
    for stand_in in stand_ins:
        stand_in.stand_in_for(stand_in.encoder)
