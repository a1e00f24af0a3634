"""A Stable Diffusion pipeline of under 3 MB that draws coloured shapes, for demos and tests.

`python -m ti_loader.toy.pretrain` made the `model` and `embeddings` folders beside this file.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionPipeline
from PIL import Image, ImageDraw

MODEL = Path(__file__).parent / "model"
EMBEDDINGS = Path(__file__).parent / "embeddings"
_CELL, _GAP, _MARGIN = 160, 8, 110


def pipeline() -> Any:
    """The stock pipeline. Its prompts are like "a red circle on blue"; it has never seen orange."""
    return StableDiffusionPipeline.from_pretrained(MODEL, dtype=torch.float32)


def draw(pipe: Any, prompts: Sequence[str], *, seed: int = 0) -> list[Image.Image]:
    """A picture for each prompt, with the settings that suit the toy model."""
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed % 2**64)
    return list(pipe(list(prompts), num_inference_steps=20, guidance_scale=2, generator=generator).images)


def sheet(rows: Mapping[str, Sequence[Image.Image]], columns: Sequence[str]) -> Image.Image:
    """Pictures in a labelled grid."""
    pitch = _CELL + _GAP
    result = Image.new("RGB", (_MARGIN + len(columns) * pitch, 30 + len(rows) * pitch), "gainsboro")
    pen, style = ImageDraw.Draw(result), dict[str, Any](fill="black", font_size=13)
    for x, label in enumerate(columns):
        pen.text((_MARGIN + x * pitch + _CELL / 2, 15), label, anchor="mm", **style)
    for y, (label, pictures) in enumerate(rows.items()):
        pen.text((_GAP, 30 + y * pitch + _CELL / 2), label, anchor="lm", **style)
        for x, picture in enumerate(pictures):
            result.paste(picture.resize((_CELL, _CELL)), (_MARGIN + x * pitch, 30 + y * pitch))
    return result
