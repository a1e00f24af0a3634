"""Conversions between PyTorch's tensors and NumPy's arrays, for code that must also run without PyTorch.

Importing PyTorch takes seconds, and the server does not have it. So vectors are kept as arrays, and only `as_tensor`
imports it. NumPy has no bfloat16 or float8 of its own; those come from `ml_dtypes`.
"""

import sys
from typing import TYPE_CHECKING, TypeGuard

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    import torch

type Array = np.ndarray
type ArrayOrTensor = Array | torch.Tensor
# The floating-point types that vectors may have, by their names in a safetensors file.
FLOATS: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F64": np.dtype(np.float64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
BY_TORCH_NAME = {f"torch.{dtype.name}": dtype for dtype in FLOATS.values()}
_KNOWN = frozenset(FLOATS.values())


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    """Whether this is a PyTorch tensor. If nothing has imported PyTorch, it cannot be one."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array_or_tensor(value: object) -> TypeGuard[ArrayOrTensor]:
    return isinstance(value, np.ndarray) or is_tensor(value)


def holds_floats(values: ArrayOrTensor) -> bool:
    """Whether these are floating-point numbers in ordinary memory: not sparse, nested or on the meta device."""
    if isinstance(values, np.ndarray):
        return values.dtype in _KNOWN
    is_dense = str(values.layout) == "torch.strided" and not values.is_meta and not values.is_nested
    return is_dense and str(values.dtype) in BY_TORCH_NAME


def as_array(values: ArrayOrTensor) -> Array:
    """Floating-point values as an array of the same type. It shares a tensor's memory where it can."""
    if isinstance(values, np.ndarray):
        return values
    import torch

    # PyTorch hands no bfloat16 or float8 to NumPy, so the numbers go over as integers of the same size.
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()]
    return values.detach().resolve_neg().cpu().view(integers).numpy().view(BY_TORCH_NAME[str(values.dtype)])


def as_tensor(array: Array) -> "torch.Tensor":
    """A tensor that shares the memory of an array of float64, float32, float16 or bfloat16."""
    import torch

    with torch.inference_mode(False):  # The tensor may be kept, and one made in that mode could not be trained against.
        if array.dtype == FLOATS["BF16"]:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


def as_float32(array: Array) -> Array:
    """The values as float32. One that is too large for it becomes infinite."""
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def magnitude(array: Array) -> float:
    """The largest absolute value in a contiguous array of float64, float32, float16 or bfloat16; NaN if it has one.

    Without its sign bit, a float sorts as its bits do, with NaN last. NumPy compares 16-bit integers many times faster
    than 16-bit floats.
    """
    bits = array.view(f"u{array.itemsize}")
    return float((bits & (1 << 8 * array.itemsize - 1) - 1).max().view(array.dtype))
