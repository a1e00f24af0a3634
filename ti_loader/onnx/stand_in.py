"""Answers the calls of a pipeline's PyTorch text encoder by running its export instead."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx import weights
from ti_loader.onnx.deferred import DeferredTensor
from ti_loader.onnx.manifest import ModelRecord
from ti_loader.onnx.names import hidden_state
from ti_loader.onnx.running.window_runner import WindowInput, WindowRequest, WindowRunner
from ti_loader.onnx.tensors import windows_of
from ti_loader.pipeline import patches, rows
from ti_loader.pipeline.text_encoders import Encoder, token_table


class OnnxStandIn(patches.StandIn):
    """Takes a text encoder's calls. It raises once the encoder has changed, so that the export would differ from it.

    Attributes:
        layers: How many layers the encoder has.
        pooled: The name of the pooled output that the encoder's class returns.
    """

    def __init__(self, encoder: Encoder, runner: WindowRunner, record: ModelRecord) -> None:
        self.encoder, self.runner, self._hashes = encoder, runner, record.weights
        self._watcher = weights.WeightWatcher(encoder, runner.base)
        self._classes = list(map(type, encoder.modules()))
        self.layers = encoder.config.num_hidden_layers
        self.pooled = "text_embeds" if "text_embeds" in runner.outputs else "pooler_output"
        pooled = runner.model.graph.output[runner.outputs.index(self.pooled)]
        self._pooled_width: int = pooled.type.tensor_type.shape.dim[-1].dim_value

    def _check_weights(self, ids: torch.Tensor) -> None:
        """Raise if the export is stale. The weights are hashed again only after a quick check has seen a change."""
        if not self._watcher.sees_change(ids):
            return
        dtype, base = weights.hash_dtype(self.encoder), self.runner.base
        is_rebuilt = list(map(type, self.encoder.modules())) != self._classes
        if is_rebuilt or weights.digest(self.encoder, base, dtype) != self._hashes.get(str(dtype)):
            raise TILoaderError(
                "The text encoder has changed since ONNX was enabled (a LoRA, its scale, a module or weights), so the "
                "export is stale. Call enable_onnx_text_encoder() again, or disable_onnx_text_encoder(). Set a LoRA's "
                "scale with set_adapters beforehand, not on each call."
            )
        self._watcher = weights.WeightWatcher(self.encoder, base)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **others: object,
    ) -> CLIPTextModelOutput | BaseModelOutputWithPooling | tuple[object, ...]:
        if unknown := [name for name, value in others.items() if value is not None and value is not False]:
            raise BadValueError(f"The ONNX text encoder takes no {unknown[0]}. Call disable_onnx_text_encoder() first.")
        self._check_weights(input_ids)
        if name := self._watcher.skipped_hook():
            raise TILoaderError(
                f"{name} has a forward hook or a patched forward method, which the ONNX export would skip. "
                "Remove it, or call disable_onnx_text_encoder()."
            )
        config = self.encoder.config
        ids = input_ids.reshape(-1, input_ids.shape[-1])
        windows = windows_of(self.runner, ids, attention_mask, partial(rows.read, self.encoder))
        results = _LazyOutputs(self, windows, ids.device)
        fields: dict[str, Any]
        if config.output_hidden_states if output_hidden_states is None else output_hidden_states:
            shape = *ids.shape, config.hidden_size
            fields = {
                "last_hidden_state": results.deferred("last_hidden_state", shape),
                self.pooled: results.deferred(self.pooled, (len(ids), self._pooled_width)),
                "hidden_states": tuple(results.deferred(hidden_state(d), shape) for d in range(self.layers + 1)),
            }
        else:
            fields = results.compute(["last_hidden_state", self.pooled])
        output = (CLIPTextModelOutput if self.pooled == "text_embeds" else BaseModelOutputWithPooling)(**fields)
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class _LazyOutputs:
    """The outputs of one call, computed when they are read, in at most two runs of the graph."""

    def __init__(self, stand_in: OnnxStandIn, windows: Sequence[WindowInput], device: torch.device) -> None:
        self.stand_in, self.windows, self.device = stand_in, windows, device
        self.dtype = token_table(stand_in.encoder).weight.dtype
        self.known: dict[str, torch.Tensor] = {}

    def compute(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        rows, _ = self.stand_in.runner.run([WindowRequest(window, tuple(names)) for window in self.windows])
        for name, values in zip(names, zip(*rows, strict=True), strict=True):
            self.known.setdefault(name, torch.from_numpy(np.array(values)).to(self.device, self.dtype))
        return self.known

    def deferred(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        return DeferredTensor.of(partial(self._get, name), shape, self.dtype, self.device)

    def _get(self, name: str) -> torch.Tensor:
        """Return one output. The first read runs only what is likely to be needed, and a second computes the rest."""
        if name in self.known:
            return self.known[name]
        stand_in = self.stand_in
        if self.known:
            return self.compute(stand_in.runner.outputs)[name]
        if stand_in.pooled == "pooler_output" and name.startswith("hidden_states"):
            return self.compute([name])[name]
        # Whoever reads a projection's hidden state reads its pooled vector too, which takes every layer.
        usual = [stand_in.pooled, "last_hidden_state", hidden_state(stand_in.layers - 1), name]
        return self.compute(list(dict.fromkeys(usual)))[name]
