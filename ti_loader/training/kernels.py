"""Speeds up a frozen float32 model on the CPU, by computing some layers in ways that give the same result.

A *picture* here is any `[B, C, H, W]` tensor, and a *tap* is one of the nine weights of a 3 by 3 convolution.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# oneDNN copies a layer's weights into a layout of its own at every pass, forward and backward. For a large layer
# with few positions to serve, as deep in a UNet, that takes about as long as the arithmetic.
_LARGE_LAYER, _FEW_POSITIONS = 1 << 22, 256
_SAME_SIZE = ((1, 1), (1, 1), (1, 1), 1)  # The stride, padding, dilation and groups of a plain 3 by 3 convolution.


def arithmetic(
    device: str, dtype: torch.dtype, *, gradient_checkpointing: bool = False
) -> AbstractContextManager[object]:
    """The context manager under which a forward pass uses the fastest kernels for this device and dtype."""
    if dtype != torch.float32:
        return torch.autocast(device, dtype)  # Accelerate's own autocast cannot change its dtype within a process.
    # A checkpointed block is computed again outside this context, and must run the same operators both times.
    return nullcontext() if device != "cpu" or gradient_checkpointing else _CpuKernels()


class _CpuKernels(TorchFunctionMode):
    """Intercepts a model's calls of `linear` and `conv2d` and runs faster equivalents. The model is not changed."""

    def __init__(self) -> None:
        super().__init__()
        # The input and the output of the last upsampling that doubled a picture's sides.
        self._small: torch.Tensor | None = None
        self._doubled: torch.Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is functional.linear and not kwargs and args[0].ndim == 3:
            return _linear(*args)
        if func is torch.conv2d and args[3:] == _SAME_SIZE and args[0].ndim == 4 and args[1].shape[2:] == (3, 3):
            picture, weight, bias = args[:3]
            if picture is self._doubled and self._small is not None:
                return _with_bias(_convolution_of_doubled(self._small, weight), bias)
            if _is_mostly_weights(picture.numel() // picture.shape[1], weight):
                return _with_bias(_convolution_as_product(picture, weight), bias)
        result = func(*args, **kwargs or {})
        is_nearest = func is functional.interpolate and kwargs["mode"] == "nearest"
        if is_nearest and result.shape[2:] == tuple(2 * side for side in args[0].shape[2:]):
            self._small, self._doubled = args[0], result
        return result


def _is_mostly_weights(positions: int, weight: torch.Tensor) -> bool:
    """Whether a layer is so large, and its input so small, that copying its weights would dominate the time."""
    return positions <= _FEW_POSITIONS and weight.numel() >= _LARGE_LAYER


def _with_bias(picture: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return picture if bias is None else picture + bias[:, None, None]


def _linear(tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A linear layer, computed as a 1 by 1 convolution unless the layer is mostly weights.

    PyTorch's convolutions use oneDNN, and its matrix products use MKL, which is slower on AMD's CPUs with AVX-512.
    """
    if _is_mostly_weights(tokens.shape[0] * tokens.shape[1], weight):
        return functional.linear(tokens, weight, bias)
    picture = tokens[:, None].permute(0, 3, 1, 2)
    return torch.conv2d(picture, weight[..., None, None], bias).permute(0, 2, 3, 1).squeeze(1)


def _convolution_as_product(picture: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A 3 by 3 convolution as one matrix product, which needs no copy of the weights."""
    count, _, height, width = picture.shape
    patches = functional.unfold(picture, 3, padding=1).transpose(0, 1).flatten(1)
    return (weight.flatten(1) @ patches).view(-1, count, height, width).transpose(0, 1).contiguous()


def _convolution_of_doubled(small: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A 3 by 3 convolution of `[B, C, H, W]` with each pixel repeated 2 by 2, in a quarter of the products.

    The four copies of a pixel give the same product with each of the nine taps, so it is computed once.
    """
    count, channels, height, width = small.shape
    products = small.flatten(2).transpose(1, 2).reshape(-1, channels) @ weight.permute(1, 2, 3, 0).flatten(1)
    taps = products.view(count, height, width, 3, 3, -1)
    rows = _spread(*taps.unbind(3), axis=1)
    return _spread(*rows.unbind(3), axis=2).permute(0, 3, 1, 2).contiguous()


def _spread(before: torch.Tensor, middle: torch.Tensor, after: torch.Tensor, *, axis: int) -> torch.Tensor:
    """Add up the products of three taps along an axis, which comes out twice as long.

    Of a pixel's two copies, the first has the previous pixel as a neighbour, and the second has the next. At the edges
    the neighbour is the zero padding.
    """
    length, edge = middle.shape[axis], torch.zeros_like(middle.narrow(axis, 0, 1))
    first = torch.cat([edge, before.narrow(axis, 0, length - 1)], axis) + middle + after
    second = before + middle + torch.cat([after.narrow(axis, 1, length - 1), edge], axis)
    return torch.stack([first, second], axis + 1).flatten(axis, axis + 1)
