"""Opening the model that `--model` names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders import single_file_utils
from safetensors import SafetensorError

from ti_loader import toy
from ti_loader.errors import TILoaderError
from ti_loader.pipeline.mixin import attach

_SINGLE_FILES = (".safetensors", ".ckpt")
# How diffusers and transformers turn down a model that is missing, cut short, of other shapes or of an unknown class.
_REFUSALS = (
    OSError,
    ValueError,
    LookupError,
    AttributeError,
    RuntimeError,
    SafetensorError,
    single_file_utils.SingleFileComponentError,
)


def open_model(model: str, *, dtype: torch.dtype = torch.float32, clip_only: bool = False) -> Any:
    """The attached pipeline. With `clip_only`, nothing but its CLIP tokenizers and text encoders is loaded."""
    is_toy = model == "toy" and not os.path.isdir(model)
    location = os.fspath(toy.MODEL) if is_toy else os.path.expanduser(model)
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    if clip_only:
        diffusers.utils.logging.set_verbosity_error()  # It would warn that the safety checker is left out.
    try:
        is_file = os.path.isfile(location) or (location.lower().endswith(_SINGLE_FILES) and not os.path.isdir(location))
        pipe = (_from_file if is_file else _from_folder)(location, dtype, clip_only)
    except _REFUSALS as error:
        cause = str(error).partition("\n")[0]
        raise TILoaderError(
            f"Cannot open the model {model!r}. Give a diffusers folder, a Hub id or a checkpoint file. ({cause})"
        ) from error
    pipe.register_to_config(_name_or_path=model if is_toy else location)  # Training records it as the base model.
    return attach(pipe)


def _from_folder(location: str, dtype: torch.dtype, clip_only: bool) -> Any:
    left_out = _all_but_clip(diffusers.DiffusionPipeline.load_config(location)) if clip_only else {}
    options = {"dtype": dtype, "low_cpu_mem_usage": diffusers.utils.is_accelerate_available()}  # Or it warns.
    return diffusers.DiffusionPipeline.from_pretrained(location, **options, **left_out)


def _all_but_clip(index: Mapping[str, object]) -> dict[str, None]:
    parts = {name: str(part[1]) for name, part in index.items() if isinstance(part, list)}
    return {name: None for name, kind in parts.items() if not kind.startswith(("CLIPText", "CLIPTok"))}


def _from_file(path: str, dtype: torch.dtype, clip_only: bool) -> Any:
    """A checkpoint holds only weights. The settings and tokenizers lie beside it, or are its base model's."""
    if not os.path.isfile(path):
        raise FileNotFoundError("There is no such file.")
    weights: Any = {}
    with suppress(AttributeError):  # Diffusers fails so on a file that holds no dict.
        weights = single_file_utils.load_single_file_checkpoint(path)
    if not any(key.startswith("model.diffusion_model.") for key in weights):  # Diffusers would take it for SD 1.5.
        raise ValueError("It is no whole model. It may be a LoRA, an embedding or one part of a model.")
    config = os.path.dirname(os.path.abspath(path))
    if not os.path.isfile(os.path.join(config, "model_index.json")):
        config = single_file_utils.fetch_diffusers_config(weights)["pretrained_model_name_or_path"]
    # Trainers mark these two settings with empty tensors, which diffusers overlooks.
    marks: dict[str, object] = {"prediction_type": "v_prediction"} if "v_pred" in weights else {}
    marks |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"} if "ztsnr" in weights else {}
    del weights
    try:
        index: Any = diffusers.DiffusionPipeline.load_config(config)
    except OSError as error:
        raise OSError(f"Its settings and tokenizer are those of {config}, which cannot be fetched.") from error
    kind = getattr(diffusers, index["_class_name"])
    pipe = kind.from_single_file(path, config=config, dtype=dtype, **(_all_but_clip(index) if clip_only else {}))
    if marks and not clip_only:
        pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config, **marks)
    return pipe
