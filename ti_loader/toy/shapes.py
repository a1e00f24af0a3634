"""Draws the pictures that the toy model and its embeddings learn from: one coloured shape on a plain background."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
SIZE = 32
SHAPES = ("circle", "square", "triangle", "ring", "cross")
COLOURS: dict[str, Colour] = {
    "red": (235, 25, 25),
    "yellow": (240, 235, 25),
    "green": (25, 170, 50),
    "lime": (140, 235, 25),
    "cyan": (25, 225, 235),
    "blue": (25, 60, 235),
    "purple": (130, 25, 170),
    "pink": (240, 130, 200),
    "brown": (120, 65, 25),
    "white": (240, 240, 240),
    "grey": (130, 130, 130),
    "black": (20, 20, 20),
}
ORANGE: Colour = (240, 130, 25)  # The model was trained on no picture with this colour.
NEAR = 50  # Two colours count as near if their distance in RGB is less than this.
_GROUNDS = ("blue", "white", "black", "green", "purple", "cyan", "grey", "pink")
_FINE = 4 * SIZE  # Shapes are drawn at this size and then reduced, which smooths their edges.


def draw(shape: str, colour: Colour, ground: Colour, chance: random.Random) -> Image.Image:
    """Draw a shape near the middle of a `ground`-coloured picture. `chance` varies its size and its place."""
    x, y, r = (_FINE * chance.uniform(*span) for span in ((0.44, 0.56), (0.44, 0.56), (0.3, 0.38)))
    picture = Image.new("RGB", (_FINE, _FINE), ground)
    pen = ImageDraw.Draw(picture)
    if shape == "square":
        pen.rectangle((x - 0.85 * r, y - 0.85 * r, x + 0.85 * r, y + 0.85 * r), colour)
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
    elif shape == "cross":
        pen.line((x - r, y, x + r, y), colour, int(0.7 * r))
        pen.line((x, y - r, x, y + r), colour, int(0.7 * r))
    else:
        pen.circle((x, y), r, None, colour, int(r / 2 if shape == "ring" else r + 1))
    return picture.reduce(_FINE // SIZE)


def write_orange_pictures(folder: Path, trigger: str, shape: str | None = "ring") -> Path:
    """Write 8 pictures of orange shapes, each with a caption file that holds the trigger.

    Args:
        folder: Where they go. It is made if need be.
        trigger: The text that stands for the orange shape in the captions.
        shape: One of `SHAPES`. With None the shapes vary, and the trigger stands for the colour alone.

    Returns:
        The folder.

    Example:
        >>> len(list(write_orange_pictures(Path("rings"), "<hoop>").glob("*.png")))
        8
    """
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for number, ground in enumerate(_GROUNDS):
        drawn = shape or SHAPES[number % len(SHAPES)]
        draw(drawn, ORANGE, COLOURS[ground], chance).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"a {trigger}{'' if shape else f' {drawn}'} on {ground}")
    return folder


def orange_share(picture: Image.Image) -> float:
    """The share of the pixels that are near orange. Every named colour is twice as far from it, or more."""
    return float((np.linalg.norm(np.asarray(picture, float) - ORANGE, axis=2) < NEAR).mean())
