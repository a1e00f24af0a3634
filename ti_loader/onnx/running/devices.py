"""Parses a device's name, and checks that ONNX Runtime can run a graph there."""

from typing import NamedTuple

import onnxruntime as ort

from ti_loader.errors import BadValueError, TILoaderError

CUDA = "CUDAExecutionProvider"
CUDA_NEEDS = "onnxruntime-gpu needs CUDA 13, cuDNN 9 and a driver for them."


class Device(NamedTuple):
    """The CPU with this many threads, or the CUDA device with this number."""

    kind: str
    number: int = 0
    threads: int = 1

    def __str__(self) -> str:
        return f"cuda:{self.number}" if self.kind == "cuda" else self.kind


def usable_device(name: str, dtype: str, threads: int = 1) -> Device:
    """The device called `"cpu"`, `"cuda"` or `"cuda:N"`, if ONNX Runtime can run a graph of this dtype there."""
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise BadValueError(f"device is {name!r}. ONNX Runtime runs here on 'cpu', 'cuda' or 'cuda:N'.")
    if kind == "cpu":
        return Device(kind, threads=threads)
    if dtype == "int8":
        raise BadValueError("An int8 export runs on the CPU only. For CUDA, export as float16.")
    if CUDA not in ort.get_available_providers():
        raise TILoaderError(
            "CUDA was asked for, but this ONNX Runtime has no CUDA provider. Uninstall onnxruntime and install "
            f"ti-loader[onnx-gpu], or use the CPU. {CUDA_NEEDS}"
        )
    return Device(kind, int(number or 0))
