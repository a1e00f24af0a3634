"""Writes what a run shows of its progress: samples, a plot of the loss, and a page with both.

A *sample* is a picture that is drawn with the embedding as it is at a checkpoint.
"""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from ti_loader.gallery import Card, Picture, write_page
from ti_loader.storage.folder import write_file
from ti_loader.training.checkpoint import Checkpoint
from ti_loader.training.folder import RunFolder

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline
    from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import StableDiffusionPipeline
    from diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl import StableDiffusionXLPipeline

SAMPLE_STEPS = 20
_PLOT = "loss.png"


def sample_prompt(pipe: "DiffusionPipeline", text: str, trigger: str) -> str:
    """The samples' prompt. A text that lacks the trigger gets it at `{}`, or else at its end.

    A text that the pipeline would refuse raises its error here, before the first step.
    """
    if any(use.trigger == trigger for use in _literal(pipe).explain_prompt(text).fired):
        return text
    return text.replace("{}", trigger) if "{}" in text else f"{text}, {trigger}"


def _literal(pipe: "DiffusionPipeline") -> "StableDiffusionPipeline | StableDiffusionXLPipeline":
    """A pipeline that reads a prompt as training reads a caption, with no markup."""
    literal: StableDiffusionPipeline | StableDiffusionXLPipeline = pipe.with_textual_inversions()
    literal.use_prompt_syntax("plain")
    return literal


def write_sample(pipe: "DiffusionPipeline", prompt: str, size: int, path: Path) -> None:
    """Draw a sample, and write it as a PNG that records its prompt.

    Every sample starts from the same noise, so that only the embedding differs between them.
    """
    generator = torch.Generator().manual_seed(0)
    drawn = _literal(pipe)(prompt, height=size, width=size, num_inference_steps=SAMPLE_STEPS, generator=generator)
    buffer, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("Description", prompt.encode(errors="replace").decode())
    drawn.images[0].save(buffer, "PNG", pnginfo=text)
    write_file(path, buffer.getvalue())


def write_gallery(state: Checkpoint, run: RunFolder) -> None:
    """Write the run's `index.html`, with the loss plot and a card for each checkpoint."""
    kept, best, trigger = run.embedding_files(state), run.best_step(state), state.trigger
    _write_plot(state, best, run.path / _PLOT)
    cards = [
        Card(
            f"Step {step}",
            _pictures(run, step),
            trigger=trigger,
            facts={"Validation loss": f"{loss:.4g}"}
            | ({"File": _relative_path(run, kept[step])} if step in kept else {}),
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


def _relative_path(run: RunFolder, path: Path) -> str:
    return path.relative_to(run.path).as_posix()


def _pictures(run: RunFolder, step: int) -> list[Picture]:
    """The pictures for a checkpoint's card: its sample, or none if that cannot be read."""
    try:
        with Image.open(run.sample_path(step)) as picture:
            return [Picture(_relative_path(run, run.sample_path(step)), caption=picture.info.get("Description", ""))]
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
