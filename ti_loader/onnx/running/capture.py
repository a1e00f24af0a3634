"""Runs a graph on CUDA. Its runs are captured as CUDA graphs when the session opens, and afterwards only replayed."""

import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

from ti_loader.arrays import Array
from ti_loader.errors import TILoaderError
from ti_loader.onnx.accuracy import BOUNDS, relative_error
from ti_loader.onnx.names import LEARNED
from ti_loader.onnx.running.devices import Device
from ti_loader.onnx.running.session import Arrays, GraphSession

BATCHES = (1, 2, 4, 8, 16, 32)
_UNCAPTURED = -1


class _CapturedRun(NamedTuple):
    """The CUDA graph for one batch size. It keeps addresses, so its buffers are made once and then overwritten."""

    inputs: dict[str, ort.OrtValue]
    binding: ort.IOBinding
    options: ort.RunOptions


class CapturedSession(GraphSession):
    """A session that pads each batch to the next size in `BATCHES`, and replays the CUDA graph for that size.

    No batch may be larger than the last size. Windows that are shorter than the probe's run without a CUDA graph.

    All its CUDA calls are made on one thread of its own. ONNX Runtime keeps its captures by thread, and it changes the
    current device of whichever thread calls it.

    Args:
        probe: The inputs of one window, with which each capture is checked. They give the length of a window.
    """

    def __init__(self, model: onnx.ModelProto, weights: bytes, device: Device, probe: Arrays) -> None:
        self._thread, self._length = ThreadPoolExecutor(1, "ti_loader CUDA"), probe["input_ids"].shape[1]
        self._captures: dict[int, _CapturedRun] = {}
        self._thread.submit(self._open, model, weights, device, probe).result()
        held = [self._session, self._captures, self._outputs]
        weakref.finalize(self, self._thread.submit, held.clear).atexit = False  # Freeing them is a CUDA call too.

    def _open(self, model: onnx.ModelProto, weights: bytes, device: Device, probe: Arrays) -> None:
        super().__init__(model, weights, device, capture=True)
        probe = self.typed(probe)
        with self.reporting("capture a CUDA graph"):
            # Every size writes into the front of the same output buffers.
            self._outputs = {name: self._empty(self._shape(name, BATCHES[-1]), self.dtype) for name in self.shapes}
            for size in reversed(BATCHES):  # The smaller ones then fit into the memory that the largest took.
                self._captures[size] = self._capture(size, probe)
            errors = {size: self._error(size, probe) for size in BATCHES}  # A later capture could spoil an earlier.
        if wrong := [size for size, error in errors.items() if error > BOUNDS["float16"]]:
            raise TILoaderError(
                f"The CUDA graph for batches of {wrong[0]} differs from an uncaptured run. Try another ONNX Runtime."
            )

    def _shape(self, name: str, size: int) -> list[int]:
        return [{"batch": size, "sequence": self._length}.get(axis, axis) for axis in self.shapes[name]]

    def _empty(self, shape: Sequence[int], dtype: np.dtype[np.generic]) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self.device.kind, self.device.number)

    def _capture(self, size: int, probe: Arrays) -> _CapturedRun:
        binding, inputs = self._session.io_binding(), {}
        for name, value in self._padded(probe, size).items():
            inputs[name] = self._empty(value.shape, value.dtype)
            inputs[name].update_inplace(value)
            binding.bind_ortvalue_input(name, inputs[name])
        for name, buffer in self._outputs.items():
            place = self.device.kind, self.device.number
            binding.bind_output(name, *place, self.dtype, self._shape(name, size), buffer.data_ptr())
        capture = _CapturedRun(inputs, binding, _run_options(size))
        self._session.run_with_iobinding(binding, capture.options)
        return capture

    def _error(self, size: int, probe: Arrays) -> float:
        """Measure how far a replay is from an uncaptured run, on a batch whose windows all differ."""
        inputs = {name: np.repeat(value, size, axis=0) for name, value in probe.items() if name != LEARNED}
        inputs["input_ids"] = np.concatenate([np.roll(probe["input_ids"], row, axis=1) for row in range(size)])
        inputs[LEARNED] = probe[LEARNED]
        names = [name for name in self.shapes if not name.startswith("hidden_states")] or list(self.shapes)[-1:]
        found, capture = self._replay(inputs, names), self._captures[size]
        self._session.run_with_iobinding(capture.binding, _run_options(_UNCAPTURED))
        expected = self._read(capture, names, size)
        return relative_error(dict(zip(names, found, strict=True)), dict(zip(names, expected, strict=True)))

    def _padded(self, inputs: Arrays, size: int) -> Arrays:
        padded = {}
        for name, value in inputs.items():
            padded[name] = np.zeros((size * self._length if name == LEARNED else size, *value.shape[1:]), value.dtype)
            padded[name][: len(value)] = value
        return padded

    def _execute(self, inputs: Arrays, names: Sequence[str]) -> list[Array]:
        return self._thread.submit(self._replay, inputs, names).result()

    def _replay(self, inputs: Arrays, names: Sequence[str]) -> list[Array]:
        count, length = inputs["input_ids"].shape
        if length != self._length:
            outputs: list[Array] = self._session.run(names, inputs, _run_options(_UNCAPTURED))
            return outputs
        size = next(size for size in BATCHES if size >= count)
        capture = self._captures[size]
        for name, value in self._padded(inputs, size).items():
            capture.inputs[name].update_inplace(value)
        self._session.run_with_iobinding(capture.binding, capture.options)
        return self._read(capture, names, count)

    def _read(self, capture: _CapturedRun, names: Sequence[str], count: int) -> list[Array]:
        found = dict(zip(self.shapes, capture.binding.get_outputs(), strict=True))
        return [found[name].numpy()[:count].copy() for name in names]


def _run_options(graph: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options
