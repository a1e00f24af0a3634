"""Reads from one exported text encoder what a pipeline needs of it: hidden states, and perhaps a pooled vector.

The encoder's *role* in the pipeline's recipe says which outputs those are.
"""

import json
from collections.abc import Sequence

import numpy as np
import onnx

from ti_loader.arrays import Array
from ti_loader.errors import TILoaderError
from ti_loader.onnx.names import CONFIG_FILE, DATA_FILE, LEARNED, hidden_state
from ti_loader.onnx.running.window_runner import WindowRunner
from ti_loader.prompts.conditioning import EncodedWindows
from ti_loader.prompts.recipes import Role, Socket


def output_names(role: Role, layers: int, left_out: int) -> tuple[str, ...]:
    """The outputs of the graph that a role reads: the states, and then the pooled vector."""
    states = hidden_state(layers - left_out) if left_out else "last_hidden_state"
    return tuple(name for name in (role.states and states, role.pooled) if name)


class ExportedEncoder:
    """An exported text encoder with its role, for use without a PyTorch model.

    It reads all that it needs from the export when it is made, and one session serves every `clip_skip`.

    Attributes:
        config: The settings of the PyTorch encoder that was exported.
        layers: How many layers it has.
        masked: Whether padding is hidden from attention.
        learned: The `[N, D]` rows that the token table had past the vocabulary, at export.
    """

    def __init__(self, runner: WindowRunner, role: Role) -> None:
        self.runner, self.role = runner, role
        config, weights = runner.read(CONFIG_FILE), runner.read(DATA_FILE)
        try:
            self.config = json.loads(config)
            self.layers: int = self.config["num_hidden_layers"]
            self.learned = _weight(runner.model, LEARNED, weights)
            norm = next(node for node in runner.model.graph.node if "last_hidden_state" in node.output)
            self._gain, self._bias = (_weight(runner.model, name, weights) for name in norm.input[2:4])
        except (ValueError, LookupError, StopIteration) as error:
            place = runner.export.path / runner.name
            raise TILoaderError(f"The export in {place} is damaged ({error}). Export again.") from error
        # Of the recipes only SD's heeds this setting, and only SD's reads the last layer.
        self.masked = role.is_masked(self.config)
        runner.open_only_session(self.names(role.layers_left_out(None)), weights, masked=self.masked)

    @property
    def socket(self) -> Socket:
        """The part of an embedding that this encoder takes, and its width."""
        return Socket(self.role.part, self.learned.shape[1], optional=False)

    def names(self, left_out: int) -> tuple[str, ...]:
        """The outputs to ask the graph for, if the states skip the last `left_out` layers."""
        return output_names(self.role, self.layers, left_out)

    def encoded(self, outputs: Sequence[Sequence[Array]], left_out: int) -> EncodedWindows:
        """Stack the outputs of several windows into new arrays."""
        states, *pooled = (np.array(own) for own in zip(*outputs, strict=True))
        if self.role.states == "last" and left_out:
            states = self._final_norm(states)
        return EncodedWindows(states, pooled[0] if pooled else None)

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
