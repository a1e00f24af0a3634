"""Detects changes to a text encoder's weights, adapters or hooks, after which cached results would be wrong."""

from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from torch import nn

from ti_loader.pipeline import patches
from ti_loader.pipeline.id_table import is_own_hook

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer

_SAMPLE = 16  # How many values of each weight go into a fingerprint.


def is_adapted(layer: nn.Module) -> "TypeGuard[BaseTunerLayer]":
    """Whether this is one of PEFT's adapter layers. The check works without PEFT installed."""
    return "merged_adapters" in vars(layer)


def adapted_layers(model: nn.Module) -> list[nn.Module]:
    """The layers of a model that PEFT has wrapped with an adapter, such as a LoRA."""
    return [cast(nn.Module, module) for module in model.modules() if is_adapted(module)]


def adapter_settings(layers: list[nn.Module]) -> list[object]:
    """Everything apart from their weights that decides what these adapter layers compute.

    The scales are rounded, because scaling a LoRA and then scaling it back can change their last digit.
    """
    return [
        (
            list(layer.active_adapters),
            list(layer.merged_adapters),
            layer.disable_adapters,
            [round(scale, 9) for scale in getattr(layer, "scaling", {}).values()],
        )
        for layer in cast("list[BaseTunerLayer]", layers)
    ]


def hooked_module(encoder: nn.Module) -> str | None:
    """The name of a module with a forward hook or a patch that could change the result, if there is one."""
    if any(patches.global_hook_lists()):
        return "Every module"
    for name, module in encoder.named_modules(prefix="text_encoder"):
        hooks = [hook for hooks in patches.hook_lists(module) for hook in hooks.values()]
        is_harmless = all(is_own_hook(hook) or patches.is_transformers_hook(hook) for hook in hooks)
        if not is_harmless or patches.has_patched_forward(module):
            return str(name)
    return None


def fingerprint(encoder: nn.Module) -> tuple[object, ...] | None:
    """A value that changes when the encoder's weights or adapters do, or None if a change could go unnoticed.

    It holds PyTorch's count of the writes to each weight. Merging a LoRA does not raise that count, so it also holds a
    sample of each weight's values.
    """
    weights = list(encoder.parameters())
    is_plain = all(type(weight) is nn.Parameter and not (weight.is_meta or weight.is_inference()) for weight in weights)
    if not is_plain or encoder.training or hooked_module(encoder):
        return None
    device = weights[0].device
    sample = [
        weight.detach().reshape(-1)[:: weight.numel() // _SAMPLE + 1].to(device, torch.float32) for weight in weights
    ]
    counts = [(id(weight), weight.dtype, patches.write_count(weight)) for weight in weights]
    return counts, torch.cat(sample).cpu().numpy().tobytes(), adapter_settings(adapted_layers(encoder))
