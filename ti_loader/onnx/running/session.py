"""Wraps ONNX Runtime's `InferenceSession` with ti_loader's options and errors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike

from ti_loader.arrays import Array
from ti_loader.errors import TILoaderError
from ti_loader.onnx.names import DATA_FILE, SUMS_FIT
from ti_loader.onnx.running.devices import CUDA, CUDA_NEEDS, Device

Arrays = dict[str, Array]
_DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]  # The graph has these fused wherever that is faster.
_WITH_VNNI = {"AVX512_CLX", "AVX512_ICL", "AVX512_SPR"}  # NumPy's names for the CPUs that sum int8 in 32 bits.
# Flash, memory-efficient and plain attention. On SM 9.0 the default is cuDNN's, which plans anew for each shape.
_ATTENTION_KERNELS = 19


class GraphSession:
    """Runs one graph on NumPy arrays. It has its own copy of the weights, so no change to the files can affect it.

    Args:
        model: The graph.
        weights: The bytes of its data file.
        device: Where it runs.
        capture: Whether runs are captured as CUDA graphs. Then no node may run on the CPU.

    Attributes:
        inputs: The names of the graph's inputs.
        shapes: The shape of each output, by its name.
        dtype: The graph's floating-point type.
    """

    def __init__(self, model: onnx.ModelProto, weights: bytes, device: Device, *, capture: bool = False) -> None:
        self.device, (provider, settings) = device, _provider(device, capture)
        options = _options(model, device)
        options.add_external_initializers_from_files_in_memory([DATA_FILE], [weights], [len(weights)])
        with self.reporting("open the export"):
            self._session = ort.InferenceSession(
                model.SerializeToString(),
                options,
                [(provider, settings)],
                enable_fallback=False,
                disabled_optimizers=_DISABLED_OPTIMIZERS,
            )
            if self._session.get_providers()[0] != provider:
                raise RuntimeError("its provider did not start")
        self.inputs = [value.name for value in model.graph.input]
        self.shapes = {output.name: output.shape for output in self._session.get_outputs()}
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.output[0].type.tensor_type.elem_type)

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Turn ONNX Runtime's exceptions, which have no base class of their own, into ours."""
        try:
            yield
        except Exception as error:
            advice = CUDA_NEEDS if self.device.kind == "cuda" else "If the export is damaged, export again."
            raise TILoaderError(f"ONNX Runtime cannot {action} on {self.device}: {error}. {advice}") from error

    def typed(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """The inputs as arrays, with their floating-point values in the graph's dtype."""
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        return {name: a.astype(self.dtype, copy=False) if a.dtype.kind == "f" else a for name, a in arrays.items()}

    def run(self, inputs: Mapping[str, ArrayLike], names: Sequence[str]) -> Arrays:
        """Run the graph, and return the named outputs as new arrays."""
        with self.reporting("run the text encoder"):
            return dict(zip(names, self._execute(self.typed(inputs), names), strict=True))

    def _execute(self, inputs: Arrays, names: Sequence[str]) -> list[Array]:
        outputs: list[Array] = self._session.run(names, inputs)
        return outputs


def _options(model: onnx.ModelProto, device: Device) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 3  # ONNX Runtime warns of every initializer that is also an input.
    options.intra_op_num_threads = device.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The UNet or the server needs the cores next.
    sums_fit = any(entry.key == SUMS_FIT for entry in model.metadata_props)  # Graphs of format 1 lack it.
    if not sums_fit and _WITH_VNNI.isdisjoint(np.show_config("dicts")["SIMD Extensions"].get("found", ())):
        options.add_session_config_entry("session.x64quantprecision", "1")  # Slower, but no int8 sum saturates.
    if device.kind == "cuda":  # The arena would round the weights' memory up, by half at bigG's size.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    return options


def _provider(device: Device, capture: bool) -> tuple[str, dict[str, object]]:
    if device.kind == "cpu":
        return "CPUExecutionProvider", {}
    settings: dict[str, object] = {"device_id": device.number, "enable_cuda_graph": int(capture)}
    return CUDA, settings | {
        "use_tf32": 0,
        "sdpa_kernel": _ATTENTION_KERNELS,
        "arena_extend_strategy": "kSameAsRequested",
    }
