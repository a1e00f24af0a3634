"""Tells whether a checkpoint belongs to the run that is being started.

A run's *identity* is the set of values that must stay the same for it to resume: its data, its model, its starting
vectors and the settings that decide its examples. A checkpoint stores that under the name `recipe`.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.pipeline.text_encoders import token_table
from ti_loader.training.checkpoint import Checkpoint
from ti_loader.training.stepper import Stepper

_SAMPLED = 4  # How many values are taken from each tensor of a model.
# How far rounding alone may move a loss, as a share of itself. In float32, CPUs differ by about 1e-7. Half precision,
# and the shorter products that a GPU may use for float32, move it far more.
_CPU_FLOAT32_ROUNDING, _OTHER_ROUNDING = 2e-6, 0.05
Identity = dict[str, object]


def identity_of(stepper: Stepper, start: str | Embedding) -> Identity:
    """The identity of the run that this stepper makes from this start. The keys are stored, and appear in messages.

    The learning rate and the precision are left out, because changing them is the way out of a loss that is not finite.
    So a model is known by a sample of its weights, which can be compared across precisions as a hash cannot.
    """
    settings, dataset, model = stepper.settings, stepper.batches.dataset, stepper.model
    return {name: getattr(settings, name) for name in ("seed", "shuffle", "progressive")} | {
        "vectors": len(model.vectors[0]),
        "trigger": dataset.trigger,
        "init": start if isinstance(start, str) else f"sha256:{start.digest}",
        "model": model.pipe.unet.conv_in.weight.flatten()[:32].tolist(),
        "UNet": _sampled_values(dict(model.pipe.unet.named_parameters())),
        "VAE": _sampled_values(dict(model.pipe.vae.encoder.named_parameters())),
        "text encoder": [value for slot in require_slots(model.pipe) for value in _sampled_values(_own_weights(slot))],
        "noise schedule": _sampled_values({"betas": model.scheduler.betas}),
        "prediction type": model.scheduler.config.prediction_type,
        "data": dataset.digest,
        "size": dataset.size,
        "total batch size": stepper.total_batch,
    }


def _own_weights(slot: Slot) -> dict[str, torch.Tensor]:
    """An encoder's weights without the rows of loaded embeddings."""
    table, words = token_table(slot.encoder).weight, slot.tokenizer.vocab_size
    return {name: weight[:words] if weight is table else weight for name, weight in slot.encoder.named_parameters()}


def _sampled_values(weights: Mapping[str, torch.Tensor]) -> list[float]:
    """A few evenly spaced values from each tensor, rounded to five digits."""
    parts = (weights[name].detach().flatten() for name in sorted(weights))
    return [float(f"{value:.5g}") for part in parts for value in part[:: len(part) // _SAMPLED + 1].tolist()]


def differences(stored: Identity, current: Identity) -> list[str]:
    """The names of the entries that have changed. Only stored entries count, because format 1 has fewer."""
    return [name for name, value in stored.items() if not _same(current.get(name), value)]


def _same(found: object, expected: object) -> bool:
    """Compare two entries. A list is a sample of weights, and may differ by what another precision rounds away."""
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return torch.allclose(torch.tensor(found), torch.tensor(expected), rtol=0.01, atol=1e-6)
    return bool(found == expected)


def check_format_1_model(stepper: Stepper, state: Checkpoint, folder: Path) -> None:
    """Refuse a model that does not give the checkpoint's last validation loss again.

    Format 1 stores a few weights of the UNet and none of the text encoder or the VAE, so that loss is the only trace
    of the rest. Only float32 on a CPU is exact enough for the loss to reveal a lightly tuned text encoder.
    """
    stored, found = state.validation[-1][1], stepper.validate()
    is_exact = stepper.settings.dtype() == torch.float32 and stepper.model.vectors[0].is_cpu
    if not math.isclose(found, stored, rel_tol=_CPU_FLOAT32_ROUNDING if is_exact else _OTHER_ROUNDING):
        raise BadValueError(
            f"{folder} belongs to a run that differs in text encoder, VAE, UNet, noise schedule or precision: its "
            f"validation loss was {stored:.8g}, and is {found:.8g} now. Its checkpoint is of format 1, which cannot "
            "tell those apart. Use that run's model. If it ran on a GPU or in half precision, make the next step in "
            "bf16 or on a GPU. Or start a new run from this run's output."
        )
