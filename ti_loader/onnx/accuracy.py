"""How far a graph's results may be from PyTorch's in float32."""

from collections.abc import Mapping

import torch

from ti_loader.errors import BadValueError

BOUNDS = {"float32": 1e-4, "float16": 1e-2, "int8": 1e-1}


def check_dtype(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in BOUNDS:
        raise BadValueError(f"dtype is {dtype!r}. Pass one of {', '.join(map(repr, BOUNDS))}.")
    return name


def relative_error(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> float:
    """The largest, over the outputs in `found`, of the root mean square of each position's relative error.

    Positions count equally, so that the huge values at the first cannot hide what happened to the others.
    """
    errors = [
        ((found[name].cpu().float() - expected[name]).norm(dim=-1) / expected[name].norm(dim=-1).clamp(min=1e-12))
        for name in found
    ]
    return torch.stack([error.square().mean().sqrt() for error in errors]).nan_to_num(torch.inf).max().item()
