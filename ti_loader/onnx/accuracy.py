"""Lists the dtypes of an export with the error that each may have, and measures that error against PyTorch."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ti_loader.errors import BadValueError

BOUNDS = {"float32": 1e-4, "float16": 1e-2, "int8": 1e-1}


def check_dtype(dtype: object) -> str:
    """Return the name of an export's dtype, given that name or PyTorch's dtype. Any other value is refused."""
    name = str(dtype).removeprefix("torch.")
    if name not in BOUNDS:
        raise BadValueError(f"dtype is {dtype!r}. Pass one of {', '.join(map(repr, BOUNDS))}.")
    return name


def check_range(largest: float, dtype: str) -> None:
    """Refuse embeddings with a value this large if a graph of this dtype would turn it into infinity."""
    if dtype == "float16" and largest > float(np.finfo(np.float16).max):
        raise BadValueError(
            f"An embedding holds the value {largest:g}, which overflows float16. Use a float32 export, or another "
            "copy of the embedding."
        )


def relative_error(found: Mapping[str, ArrayLike], expected: Mapping[str, ArrayLike]) -> float:
    """The largest, over the outputs in `found`, of the root mean square of each position's relative error.

    Positions count equally, so that the huge values at the first cannot hide what happened to the others.
    """
    worst = 0.0
    for name in found:
        ours, theirs = (np.asarray(outputs[name]).astype(np.float64) for outputs in (found, expected))
        errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1).clip(min=1e-12)
        worst = max(worst, float(np.nan_to_num(np.sqrt(np.square(errors).mean()), nan=np.inf, posinf=np.inf)))
    return worst
