"""CLIP encoders as ONNX graphs with fused attention, and a runtime that takes new embeddings as it runs.

Names are imported on first use, so that a server can run an export where PyTorch is not installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ti_loader.errors import needs_extra

with needs_extra("onnx"):
    import_module("onnxruntime")

from ti_loader.onnx.manifest import Manifest, Model

if TYPE_CHECKING:
    from ti_loader.onnx.prompt_encoder import OnnxPromptEncoder
    from ti_loader.onnx.writing.exports import export, export_vision

__all__ = ["Manifest", "Model", "OnnxPromptEncoder", "export", "export_vision"]

_MODULES = {"OnnxPromptEncoder": "prompt_encoder", "export": "writing.exports", "export_vision": "writing.exports"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("onnx"):
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
