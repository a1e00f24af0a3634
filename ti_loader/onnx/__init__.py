"""Exports CLIP encoders as ONNX graphs with fused attention, and runs them with embeddings that can change.

An *export* is the folder that `export` writes. A *window* is one row of an encoder's input, usually 77 token ids; a
long prompt takes several. *Learned vectors* are the vectors of embeddings, as opposed to the vocabulary's own rows.

Names are imported on first use, so that a server can run an export where PyTorch is not installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ti_loader.errors import needs_extra

with needs_extra("onnx"):
    import_module("onnxruntime")

from ti_loader.onnx.manifest import Manifest, ModelRecord

if TYPE_CHECKING:
    from ti_loader.onnx.prompt_encoder import OnnxPromptEncoder
    from ti_loader.onnx.writing.exports import export, export_vision

__all__ = ["Manifest", "ModelRecord", "OnnxPromptEncoder", "export", "export_vision"]

_MODULES = {"OnnxPromptEncoder": "prompt_encoder", "export": "writing.exports", "export_vision": "writing.exports"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("onnx"):
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
