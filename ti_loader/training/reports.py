"""What a run shows of its progress: sample pictures, a plot of the loss, and a page with both."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from ti_loader.gallery import Card, Picture, write_page
from ti_loader.storage.folder import write_file
from ti_loader.training.checkpoint import Checkpoint
from ti_loader.training.folder import RunFolder

SAMPLE_STEPS = 20
_PLOT = "loss.png"


def write_sample(pipe: Any, prompt: str, size: int, path: Path) -> None:
    """Every sample starts from the same noise, so only the embedding differs. The file keeps its prompt."""
    options = {"num_inference_steps": SAMPLE_STEPS, "generator": torch.Generator().manual_seed(0)}
    buffer, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("Description", prompt.encode(errors="replace").decode())
    pipe(prompt, height=size, width=size, **options).images[0].save(buffer, "PNG", pnginfo=text)
    write_file(path, buffer.getvalue())


def write_gallery(state: Checkpoint, run: RunFolder) -> None:
    """The run's `index.html`: the plot, and below it the checkpoints side by side."""
    kept, best, trigger = run.kept(state), run.best_step(state), state.recipe["trigger"]
    _write_plot(state, best, run.path / _PLOT)
    cards = [
        Card(
            f"Step {step}",
            _pictures(run, step),
            trigger=trigger,
            facts={"Validation loss": f"{loss:.4g}"} | ({"File": _inside(run, kept[step])} if step in kept else {}),
            badges=["last"] * (step == state.step),
            note="No sample was drawn.",
            best=step == best,
        )
        for step, loss in state.validation[1:]
    ]
    facts = ", ".join(f"{name}={value}" for name, value in state.facts.items())
    summary = f"{state.step} steps. The validation loss is lowest at step {best}."
    summary += f" Settings: {facts}." if facts else ""
    write_page(run.path, trigger, cards, summary=summary, headline=Picture(_PLOT, caption="The loss by step"))


def _inside(run: RunFolder, path: Path) -> str:
    return path.relative_to(run.path).as_posix()


def _pictures(run: RunFolder, step: int) -> list[Picture]:
    try:
        with Image.open(run.sample(step)) as picture:
            return [Picture(_inside(run, run.sample(step)), caption=picture.info.get("Description", ""))]
    except OSError:  # A sample that was deleted must not stop the run.
        return []


def _write_plot(state: Checkpoint, best: int, path: Path) -> None:
    figure, buffer = Figure(figsize=(6, 3.5), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    span = max(1, len(state.losses) // 50)
    smooth = np.convolve(state.losses, np.ones(span) / span, "valid")
    axes.plot(np.arange(len(smooth)) + span, smooth, label=f"training, mean of {span}")
    axes.plot(*zip(*state.validation, strict=True), "o-", label="validation, fixed noise")
    axes.plot(best, dict(state.validation)[best], "k*", markersize=12, label=f"best, step {best}")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(buffer, format="png")
    write_file(path, buffer.getvalue(), durable=False)
