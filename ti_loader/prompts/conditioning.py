"""Weights and joins the text encoders' outputs into the conditioning that the denoiser takes.

The arrays are PyTorch's or NumPy's. The caller passes that module as `xp`, and only what both modules have is used.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ti_loader.prompts.calls import EMPTY, Batch, Call
from ti_loader.prompts.recipes import Role
from ti_loader.prompts.weighting import weighted


class EncodedWindows(NamedTuple):
    """An encoder's `[B, S, D]` states and `[B, D]` pooled vector. Each is None if the recipe does not read it."""

    states: Any
    pooled: Any


def joined(parts: Sequence[tuple[Role, EncodedWindows]], xp: ModuleType) -> EncodedWindows:
    """Join the results of a recipe's encoders."""
    clip = [part.states for role, part in parts if role.states and role.kind != "t5"]
    t5 = [part.states for role, part in parts if role.states and role.kind == "t5"]
    if clip and t5:  # SD3 widens CLIP's states with zeros.
        *shape, _ = clip[0].shape
        missing = t5[0].shape[-1] - sum(states.shape[-1] for states in clip)
        clip.append(xp.zeros((*shape, missing), dtype=clip[0].dtype, device=clip[0].device))
    sequences = [_concatenated(clip, -1, xp)] if clip else []
    pooled = [part.pooled for role, part in parts if role.pooled]
    return EncodedWindows(_concatenated(sequences + t5, 1, xp), _concatenated(pooled, -1, xp) if pooled else None)


def conditioning(call: Call, results: Sequence[EncodedWindows], xp: ModuleType) -> dict[str, Any]:
    """Build diffusers' arguments, such as `prompt_embeds`, from the encoder's output for each batch of a call."""
    sides: dict[str, list[tuple[Role, EncodedWindows]]] = {}
    pairs = list(zip(call.batches, results, strict=True))
    empty = {(batch.reader.role, batch.left_out): result.states for batch, result in pairs if batch.side == EMPTY}
    for batch, (states, pooled) in (pair for pair in pairs if pair[0].side != EMPTY):
        if batch.weighted_rows:
            states = weighted(batch, states, empty.get((batch.reader.role, batch.left_out)), xp)
        sides.setdefault(batch.side, []).append((batch.reader.role, _by_prompt(batch, EncodedWindows(states, pooled))))
    arguments = {}
    for side, parts in sides.items():
        arguments[f"{side}prompt_embeds"], pooled = joined(parts, xp)
        if pooled is not None:
            arguments[f"{side}pooled_prompt_embeds"] = pooled
    return arguments


def _by_prompt(batch: Batch, result: EncodedWindows) -> EncodedWindows:
    """Put each prompt's windows end to end. Its pooled vector is that of its first window."""
    states, pooled = result
    if states is not None:
        states = states[[index for row in batch.order for index in row]].reshape(len(batch.order), -1, states.shape[-1])
    return EncodedWindows(states, None if pooled is None else pooled[[row[0] for row in batch.order]])


def _concatenated[Array](arrays: Sequence[Array], axis: int, xp: ModuleType) -> Array:
    return arrays[0] if len(arrays) == 1 else xp.concatenate(arrays, axis=axis)
