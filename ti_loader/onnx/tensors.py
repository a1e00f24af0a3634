"""Converts PyTorch's tensors and devices to the arrays and devices that `ti_loader.onnx.running` takes."""

import hashlib
from collections.abc import Callable

import torch

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx.running import devices
from ti_loader.onnx.running.window_runner import WindowInput, WindowRunner


def usable_device(name: str | torch.device, dtype: str) -> devices.Device:
    """Check that a graph of this dtype can run on the device, and take PyTorch's threads or current GPU for it."""
    device = devices.usable_device(str(name), dtype, torch.get_num_threads())
    if device.kind == "cpu":
        return device
    if device.number >= torch.cuda.device_count():
        raise TILoaderError(f"PyTorch finds no device {name}. Check the driver and its build, or pass device='cpu'.")
    return device if ":" in str(name) else device._replace(number=torch.cuda.current_device())


def windows_of(
    runner: WindowRunner,
    ids: torch.Tensor,
    mask: torch.Tensor | None,
    vectors_of: Callable[[torch.Tensor], torch.Tensor],
) -> list[WindowInput]:
    """Turn `[B, S]` ids into windows. `vectors_of` gives the `[K, D]` vectors of `[K]` ids past the vocabulary."""
    rows = ids.to("cpu", torch.int64).numpy()
    if not rows.size or rows.shape[1] > runner.length or rows.min() < 0:
        raise BadValueError(f"input_ids has shape {list(ids.shape)}. Pass 1 to {runner.length} token ids a prompt.")
    learned = rows >= runner.base
    every = vectors_of(torch.from_numpy(rows[learned])).float().numpy() if learned.any() else None
    masks = None if mask is None else mask.to("cpu", torch.int32).reshape(ids.shape).numpy().copy()
    windows, start = [], 0
    for number, (row, count) in enumerate(zip(rows.clip(max=runner.base), learned.sum(1).tolist(), strict=True)):
        vectors, start = every[start : start + count] if every is not None and count else None, start + count
        own = None if masks is None or masks[number].all() else masks[number]
        # An id may mean other vectors after a load, so the key has the vectors' digest.
        digest = None if vectors is None else hashlib.sha256(vectors.data).digest()
        windows.append(WindowInput((row.tobytes(), digest, None if own is None else own.tobytes()), row, vectors, own))
    return windows
