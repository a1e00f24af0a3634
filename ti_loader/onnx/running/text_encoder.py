"""An exported encoder in its role: from a plan's windows to the states and the pooled vector that the role reads."""

import json
from collections.abc import Sequence

import numpy as np
import onnx

from ti_loader.errors import TILoaderError
from ti_loader.onnx.names import CONFIG_FILE, DATA_FILE, LEARNED, hidden_state
from ti_loader.onnx.running.runtime import Runtime
from ti_loader.onnx.running.session import Array
from ti_loader.prompts.conditioning import Encoded
from ti_loader.prompts.recipes import Role, Socket


def output_names(role: Role, layers: int, left_out: int) -> tuple[str, ...]:
    """The outputs of the graph that a role reads: the states, and then the pooled vector."""
    states = hidden_state(layers - left_out) if left_out else "last_hidden_state"
    return tuple(name for name in (role.states and states, role.pooled) if name)


class TextEncoder:
    """It reads all that it needs from the export when it is made, and has one session for every `clip_skip`.

    Attributes:
        config: The settings of the PyTorch encoder.
        masked: Whether padding is hidden from attention.
        learned: The `[N, D]` rows that the token table had past the vocabulary, at export.
    """

    def __init__(self, runtime: Runtime, role: Role) -> None:
        self.runtime, self.role = runtime, role
        config, weights = runtime.read(CONFIG_FILE), runtime.read(DATA_FILE)
        try:
            self.config = json.loads(config)
            self.layers: int = self.config["num_hidden_layers"]
            self.learned = _weight(runtime.model, LEARNED, weights)
            norm = next(node for node in runtime.model.graph.node if "last_hidden_state" in node.output)
            self._gain, self._bias = (_weight(runtime.model, name, weights) for name in norm.input[2:4])
        except (ValueError, LookupError, StopIteration) as error:
            place = runtime.export.path / runtime.name
            raise TILoaderError(f"The export in {place} is damaged ({error}). Export again.") from error
        # Of the recipes only SD's heeds this setting, and only SD's reads the last layer.
        self.masked = role.states == "last" and bool(self.config.get("use_attention_mask"))
        runtime.fix(self.names(role.layers_left_out(None)), weights, masked=self.masked)

    @property
    def socket(self) -> Socket:
        return Socket(self.role.part, self.learned.shape[1], optional=False)

    def names(self, left_out: int) -> tuple[str, ...]:
        return output_names(self.role, self.layers, left_out)

    def encoded(self, outputs: Sequence[Sequence[Array]], left_out: int) -> Encoded:
        """Each window's outputs, put together as new arrays."""
        states, *pooled = (np.array(own) for own in zip(*outputs, strict=True))
        if self.role.states == "last" and left_out:
            states = self._final_norm(states)
        return Encoded(states, pooled[0] if pooled else None)

    def _final_norm(self, states: Array) -> Array:
        """With `clip_skip`, SD passes an earlier layer's states through the last normalisation."""
        values = states.astype(np.float32)
        values -= values.mean(-1, keepdims=True)
        values /= np.sqrt(np.square(values).mean(-1, keepdims=True) + self.config.get("layer_norm_eps", 1e-5))
        normed: Array = (values * self._gain + self._bias).astype(states.dtype)
        return normed


def _weight(model: onnx.ModelProto, name: str, data: bytes) -> Array:
    """One of a graph's weights. `data` is its data file."""
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    if not tensor.external_data:
        return onnx.numpy_helper.to_array(tensor)
    start = onnx.external_data_helper.ExternalDataInfo(tensor).offset or 0
    return np.ndarray(tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), data, start).copy()
