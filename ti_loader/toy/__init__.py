"""A Stable Diffusion pipeline of under 3 MB that draws coloured shapes, for demos and tests.

`MODEL` is its folder, and `EMBEDDINGS` is a folder with two embeddings for it: `<hoop>`, an orange ring, and `<amber>`,
the colour orange. `python -m ti_loader.toy.pretrain` makes both folders.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import StableDiffusionPipeline
from PIL import Image, ImageDraw

__all__ = ["EMBEDDINGS", "MODEL", "draw", "pipeline", "sheet"]

MODEL = Path(__file__).parent / "model"
EMBEDDINGS = Path(__file__).parent / "embeddings"
_CELL, _GAP, _MARGIN = 160, 8, 110  # In pixels: a picture's side, the gap after it, and the room for the row labels.


def pipeline() -> StableDiffusionPipeline:
    """Load the toy model. It understands prompts like "a red circle on blue", and has never seen orange.

    Returns:
        A new diffusers pipeline in float32, which is not attached.

    Example:
        >>> toy.pipeline()("a red circle on blue").images[0].size
        (32, 32)
    """
    pipe: StableDiffusionPipeline = StableDiffusionPipeline.from_pretrained(MODEL, dtype=torch.float32)
    return pipe


def draw(pipe: StableDiffusionPipeline, prompts: Sequence[str], *, seed: int = 0) -> list[Image.Image]:
    """Draw with the steps and the guidance that suit the toy model. This turns the pipeline's progress bar off.

    Args:
        pipe: The toy model's pipeline.
        prompts: What to draw.
        seed: The seed of the starting noise.

    Returns:
        One picture for each prompt.

    Example:
        >>> len(toy.draw(pipe, ["a red circle on blue", "a white cross on black"]))
        2
    """
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed % 2**64)
    return list(pipe(list(prompts), num_inference_steps=20, guidance_scale=2, generator=generator).images)


def sheet(rows: Mapping[str, Sequence[Image.Image]], columns: Sequence[str]) -> Image.Image:
    """Arrange pictures in a labelled grid.

    Args:
        rows: Each row's label, with its pictures from left to right.
        columns: The label above each column.

    Returns:
        The grid as one picture, in which each of the given ones is 160 pixels a side.

    Example:
        >>> prompts = ["a red circle on blue"]
        >>> toy.sheet({"seed 0": toy.draw(pipe, prompts)}, prompts).save("sheet.png")
    """
    pitch = _CELL + _GAP
    result = Image.new("RGB", (_MARGIN + len(columns) * pitch, 30 + len(rows) * pitch), "gainsboro")
    write = partial(ImageDraw.Draw(result).text, fill="black", font_size=13)
    for x, label in enumerate(columns):
        write((_MARGIN + x * pitch + _CELL / 2, 15), label, anchor="mm")
    for y, (label, pictures) in enumerate(rows.items()):
        write((_GAP, 30 + y * pitch + _CELL / 2), label, anchor="lm")
        for x, picture in enumerate(pictures):
            result.paste(picture.resize((_CELL, _CELL)), (_MARGIN + x * pitch, 30 + y * pitch))
    return result
