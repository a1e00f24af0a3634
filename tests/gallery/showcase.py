"""Makes the README's picture: `python -m tests.gallery.showcase FOLDER`. It trains what FOLDER does not have yet."""

import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.gallery.browser import launch
from tests.support.environment import isolate
from ti_loader import formats, read_embeddings, toy
from ti_loader.cli import main
from ti_loader.cli._model_option import open_model
from ti_loader.toy import shapes
from ti_loader.training import Settings, train

# The trigger, its folder, the words that it starts from, and the shape and colour of its pictures.
LOOKS = [
    ("ruby", "objects", "white triangle", "triangle", (225, 20, 90)),
    ("mint", "objects", "white square", "square", (120, 240, 180)),
    ("coin", "objects", "white square", "circle", (245, 200, 30)),
    ("lilac", "colours", "white", None, (195, 150, 245)),
    ("sky", "colours", "white", None, (110, 190, 250)),
]
GROUNDS = ("blue", "white", "black", "green", "purple", "black", "grey", "brown")


def learn(folder, name, kind, init, shape, colour):
    pictures, chance = folder / "training" / name, random.Random(0)
    pictures.mkdir(parents=True, exist_ok=True)
    for number, ground in enumerate(GROUNDS):
        drawn = shape or shapes.SHAPES[number % len(shapes.SHAPES)]
        shapes.draw(drawn, colour, shapes.COLOURS[ground], chance).save(pictures / f"{number}.png")
        (pictures / f"{number}.txt").write_text(f"a <{name}>{'' if shape else f' {drawn}'} on {ground}")
    output = folder / "training" / f"{name}.safetensors"
    settings = Settings(vectors=len(init.split()), init=init, steps=300, batch_size=8)
    train(open_model("toy"), pictures, f"<{name}>", output, settings)
    shutil.copy(output, folder / "embeddings" / kind)


def collection(folder):
    """The toy's two embeddings and those above, with a copy in float16 and a download that failed."""
    for kind, name in (("objects", "hoop"), ("colours", "amber")):
        (folder / "embeddings" / kind).mkdir(parents=True, exist_ok=True)
        shutil.copy(toy.EMBEDDINGS / f"{name}.safetensors", folder / "embeddings" / kind)
    for name, kind, *look in LOOKS:
        if not (folder / "embeddings" / kind / f"{name}.safetensors").exists():
            learn(folder, name, kind, *look)
    (hoop,) = read_embeddings(toy.EMBEDDINGS / "hoop.safetensors")
    half = replace(hoop, trigger="<hoop-fp16>", vectors=hoop.vectors[0].half())
    (folder / "embeddings/objects/hoop-fp16.safetensors").write_bytes(formats.write(half))
    (folder / "embeddings/objects/star.pt").write_text("<!doctype html><title>Sign in</title>")
    return folder / "embeddings"


if __name__ == "__main__":
    isolate()
    folder = Path(sys.argv[1]).resolve()
    options = ["--model", "toy", "--guidance", "2", "--prompt", "a {} on black", "--prompt", "a {} square on blue"]
    assert main(["gallery", str(collection(folder)), "--output", str(folder / "gallery"), *options]) == 0
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1280, "height": 800})
        page.goto((folder / "gallery/index.html").as_uri())
        page.screenshot(path=Path(__file__).parents[2] / "docs/gallery.png", full_page=True)
