"""Applies a prompt's weights to an encoder's states. The arrays are PyTorch's or NumPy's, as in `conditioning`."""

import math
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ti_loader.prompts.calls import Batch

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

# A mean below this share of the values' size is rounding noise, and restoring it would scale by a random number.
# For a coarse dtype, such as bfloat16, the threshold is raised to match its rounding.
_NOISE = 1e-4
_MAX_RESTORING = 100  # The largest factor by which a mean is restored.


def weighted[Array: (torch.Tensor, NDArray[np.floating])](
    batch: Batch, states: Array, empty: Array | None, xp: ModuleType
) -> Array:
    """Return a copy of the `[W, S, D]` states of a batch's windows, with their weights applied.

    `empty` is the states of the empty prompt if the syntax measures its weights from those, and otherwise None. A
    window with no weights keeps its states bit for bit.
    """
    reader, rows = batch.reader, batch.weighted_rows
    weights = np.ones((len(rows), reader.length, 1), np.float32)
    for number, row in enumerate(rows):
        own = batch.windows[row].weights[: reader.room]
        weights[number, len(reader.words.start) :][: len(own), 0] = own
    factors, plain = xp.asarray(weights, device=states.device), _as(states[rows], xp.float32)
    result = plain * factors if empty is None else xp.where(factors == 1, plain, (plain - empty) * factors + empty)
    if reader.syntax.weighting == "keep mean":
        before, after, size = (xp.mean(values, axis=(1, 2), keepdims=True) for values in (plain, result, abs(plain)))
        noise = max(_NOISE, 4 * float(xp.finfo(states.dtype).eps) / math.sqrt(math.prod(states.shape[1:])))
        is_sound = (abs(before) > noise * size) & (abs(after) * _MAX_RESTORING > abs(before))
        if reader.role.kind == "t5":
            # T5's mean is always near zero, so it can change by any factor. It is restored only if the factor is
            # within the range of the weights.
            reach = np.maximum(weights, 1 / np.maximum(weights, 0.5)).max(axis=1, keepdims=True)
            limit, ratio = xp.asarray(reach, device=states.device), after / xp.where(is_sound, before, 1)
            is_sound = is_sound & (ratio <= limit) & (ratio * limit >= 1)
        result = result * xp.where(is_sound, before / xp.where(is_sound, after, 1), 1)
    whole = states[list(range(len(states)))]  # A copy, since the states may be a cache's.
    whole[rows] = _as(result, states.dtype)
    return whole


def _as[Array: (torch.Tensor, NDArray[np.floating])](values: Array, dtype: Any) -> Array:
    return values.astype(dtype) if isinstance(values, np.ndarray) else values.to(dtype)
