"""A tensor that is computed when its values are first used.

Pipelines ask CLIP for every hidden state and read one. Only the reading shows how many layers must run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_METADATA = {torch.Tensor.dim, torch.Tensor.size} | {
    getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


class Deferred(torch.Tensor):
    compute: Callable[[], torch.Tensor]

    @staticmethod
    def of(compute: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        """`compute` must return the same tensor every time."""
        tensor: Any = torch.Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=device)
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
