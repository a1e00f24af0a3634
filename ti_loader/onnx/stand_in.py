"""Answering a PyTorch text encoder's calls from its export."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx import weights
from ti_loader.onnx.deferred import Deferred
from ti_loader.onnx.manifest import Model
from ti_loader.onnx.names import hidden_state
from ti_loader.onnx.running.runtime import Runtime, Wanted, Window
from ti_loader.onnx.tensors import windows_of
from ti_loader.pipeline import patches, rows
from ti_loader.pipeline.models import Encoder, token_table


class OnnxStandIn(patches.StandIn):
    """Answers in place of the encoder for as long as PyTorch would give the same, and raises once it would not."""

    def __init__(self, encoder: Encoder, runtime: Runtime, model: Model) -> None:
        self.encoder, self.runtime, self._hashes = encoder, runtime, model.weights
        self._watch = weights.Watch(encoder, runtime.base)
        self._classes = list(map(type, encoder.modules()))
        self.layers = encoder.config.num_hidden_layers
        self.pooled = "text_embeds" if "text_embeds" in runtime.outputs else "pooler_output"

    def _check_weights(self, ids: torch.Tensor) -> None:
        if not self._watch.sees_change(ids):
            return
        dtype, base = weights.hash_dtype(self.encoder), self.runtime.base
        is_rebuilt = list(map(type, self.encoder.modules())) != self._classes
        if is_rebuilt or weights.digest(self.encoder, base, dtype) != self._hashes.get(str(dtype)):
            raise TILoaderError(
                "The text encoder has changed since ONNX was enabled (a LoRA, its scale, a module or weights), so the "
                "export is stale. Call enable_onnx_text_encoder() again, or disable_onnx_text_encoder(). Set a LoRA's "
                "scale with set_adapters beforehand, not on each call."
            )
        self._watch = weights.Watch(self.encoder, base)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        if unknown := [name for name, value in others.items() if value is not None and value is not False]:
            raise BadValueError(f"The ONNX text encoder takes no {unknown[0]}. Call disable_onnx_text_encoder() first.")
        self._check_weights(input_ids)
        if name := self._watch.skipped_hook():
            raise TILoaderError(
                f"{name} has a forward hook or a patched forward method, which the ONNX export would skip. "
                "Remove it, or call disable_onnx_text_encoder()."
            )
        config: Any = self.encoder.config
        ids = input_ids.reshape(-1, input_ids.shape[-1])
        windows = windows_of(self.runtime, ids, attention_mask, partial(rows.read, self.encoder))
        results = _Results(self, windows, ids.device)
        fields: dict[str, Any]
        if config.output_hidden_states if output_hidden_states is None else output_hidden_states:
            shape = *ids.shape, config.hidden_size
            pooled_width = config.projection_dim if self.pooled == "text_embeds" else config.hidden_size
            fields = {
                "last_hidden_state": results.deferred("last_hidden_state", shape),
                self.pooled: results.deferred(self.pooled, (len(ids), pooled_width)),
                "hidden_states": tuple(results.deferred(hidden_state(d), shape) for d in range(self.layers + 1)),
            }
        else:
            fields = results.compute(["last_hidden_state", self.pooled])
        output = (CLIPTextModelOutput if self.pooled == "text_embeds" else BaseModelOutputWithPooling)(**fields)
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class _Results:
    """The outputs of one call, computed in at most two runs."""

    def __init__(self, stand_in: OnnxStandIn, windows: Sequence[Window], device: torch.device) -> None:
        self.stand_in, self.windows, self.device = stand_in, windows, device
        self.dtype = token_table(stand_in.encoder).weight.dtype
        self.known: dict[str, torch.Tensor] = {}

    def compute(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        rows, _ = self.stand_in.runtime.run([Wanted(window, tuple(names)) for window in self.windows])
        for name, values in zip(names, zip(*rows, strict=True), strict=True):
            self.known.setdefault(name, torch.from_numpy(np.array(values)).to(self.device, self.dtype))
        return self.known

    def deferred(self, name: str, shape: Sequence[int]) -> Any:
        return Deferred.of(partial(self._get, name), shape, self.dtype, self.device)

    def _get(self, name: str) -> torch.Tensor:
        if name in self.known:
            return self.known[name]
        stand_in = self.stand_in
        if self.known:
            return self.compute(stand_in.runtime.outputs)[name]
        if stand_in.pooled == "pooler_output" and name.startswith("hidden_states"):
            return self.compute([name])[name]
        # Whoever reads a projection's hidden state reads its pooled vector too, which takes every layer.
        usual = [stand_in.pooled, "last_hidden_state", hidden_state(stand_in.layers - 1), name]
        return self.compute(list(dict.fromkeys(usual)))[name]
