"""Provides a tensor that is computed when its values are first used.

Pipelines ask CLIP for every hidden state and then read only one. How many layers must run is known only at that point.
"""

from collections.abc import Callable, Sequence

import torch
from torch.utils._pytree import tree_map_only

_METADATA = {torch.Tensor.dim, torch.Tensor.size} | {
    getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


class DeferredTensor(torch.Tensor):
    """A tensor that knows its shape, dtype and device. Any other use of it calls `compute` for the real tensor."""

    compute: Callable[[], torch.Tensor]

    @staticmethod
    def of(
        compute: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Make a deferred tensor. `compute` must return the same tensor every time."""
        tensor = torch.Tensor._make_wrapper_subclass(DeferredTensor, shape, dtype=dtype, device=device)
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
