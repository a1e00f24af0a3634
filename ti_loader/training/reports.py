"""What a run shows of its progress: sample pictures and a plot of the loss."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ti_loader.storage.folder import write_file
from ti_loader.training.checkpoint import Checkpoint

SAMPLE_STEPS = 20


def write_sample(pipe: Any, prompt: str, size: int, path: Path) -> None:
    """Every sample starts from the same noise, so only the embedding differs."""
    options = {"num_inference_steps": SAMPLE_STEPS, "generator": torch.Generator().manual_seed(0)}
    buffer = io.BytesIO()
    pipe(prompt, height=size, width=size, **options).images[0].save(buffer, "PNG")
    write_file(path, buffer.getvalue(), durable=False)


def write_plot(state: Checkpoint, path: Path) -> None:
    figure, buffer = Figure(figsize=(6, 3.5), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    span = max(1, len(state.losses) // 50)
    smooth = np.convolve(state.losses, np.ones(span) / span, "valid")
    axes.plot(np.arange(len(smooth)) + span, smooth, label=f"training, mean of {span}")
    axes.plot(*zip(*state.validation, strict=True), "o-", label="validation, fixed noise")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(buffer, format="png")
    write_file(path, buffer.getvalue(), durable=False)
