"""What tells one run from another, and what a run's files say of it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ti_loader.embedding import Embedding
from ti_loader.pipeline.models import token_table
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.training.settings import PRECISIONS
from ti_loader.training.stepper import Stepper

_SAMPLED = 4  # Values from each tensor of a model.
Recipe = dict[str, Any]


def recipe_of(stepper: Stepper, start: str | Embedding) -> Recipe:
    """What must stay the same for a run to go on.

    The learning rate and the precision may change, as the way out of a loss that is not finite. So a model is known
    by a sample of its weights, which can be compared across precisions as a hash cannot.
    """
    settings, dataset, model = stepper.settings, stepper.batches.dataset, stepper.model
    return {name: getattr(settings, name) for name in ("seed", "shuffle", "progressive")} | {
        "vectors": len(model.vectors[0]),
        "trigger": dataset.trigger,
        "init": start if isinstance(start, str) else f"sha256:{start.digest}",
        "model": model.pipe.unet.conv_in.weight.flatten()[:32].tolist(),
        "UNet": _sample(dict(model.pipe.unet.named_parameters())),
        "VAE": _sample(dict(model.pipe.vae.encoder.named_parameters())),
        "text encoder": [value for slot in require_slots(model.pipe) for value in _sample(_own_weights(slot))],
        "noise schedule": _sample({"betas": model.scheduler.betas}),
        "prediction type": model.scheduler.config.prediction_type,
        "data": dataset.digest,
        "size": dataset.size,
        "total batch size": stepper.total_batch,
    }


def _own_weights(slot: Slot) -> dict[str, torch.Tensor]:
    """An encoder's weights without the rows of loaded embeddings."""
    table, words = token_table(slot.encoder).weight, slot.tokenizer.vocab_size
    return {name: weight[:words] if weight is table else weight for name, weight in slot.encoder.named_parameters()}


def _sample(weights: Mapping[str, torch.Tensor]) -> list[float]:
    parts = (weights[name].detach().flatten() for name in sorted(weights))
    return [float(f"{value:.5g}") for part in parts for value in part[:: len(part) // _SAMPLED + 1].tolist()]


def differences(stored: Recipe, current: Recipe) -> list[str]:
    """The names of what has changed. An older format's recipe has fewer entries."""
    return [name for name, value in stored.items() if not _same(current.get(name), value)]


def _same(found: Any, expected: Any) -> bool:
    """A list is a sample of weights, which another precision rounds in another way."""
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return torch.allclose(torch.tensor(found), torch.tensor(expected), rtol=0.01, atol=1e-6)
    return bool(found == expected)


def facts_of(stepper: Stepper, start: str | Embedding) -> dict[str, str]:
    """The base model and the settings, for a file's metadata. People share files, so no local folder is named."""
    settings, dataset = stepper.settings, stepper.batches.dataset
    names = "learning_rate", "kind", "shuffle", "progressive", "seed"
    facts = {name: getattr(settings, name) for name in names} | {
        "base_model": _public(str(stepper.model.pipe.name_or_path or type(stepper.model.pipe).__name__)),
        "init": start if isinstance(start, str) else _public(start.source or start.trigger),
        "pictures": len(dataset),
        "size": dataset.size,
        "batch_size": stepper.total_batch,
        "precision": next(name for name, dtype in PRECISIONS.items() if dtype == settings.dtype()),
    }
    return {name: str(value).encode(errors="replace").decode() for name, value in facts.items()}


def _public(location: str) -> str:
    return Path(os.path.abspath(location)).name if os.path.exists(location) else location
