"""Textual-inversion embeddings for Diffusers pipelines.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ti_loader.errors import (
    AccessError,
    BadValueError,
    MissingExtraError,
    NotFoundError,
    TILoaderError,
    UnavailableError,
)

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding
    from ti_loader.merging import merge
    from ti_loader.pipeline.loading import LoadReport
    from ti_loader.pipeline.mixin import TextualInversionLoaderMixin, attach
    from ti_loader.pipeline.tokenizer import MultiTokenCLIPTokenizer
    from ti_loader.prompts.explanation import Explanation
    from ti_loader.registry import Event, PublishReport, Registry, SyncReport, Version
    from ti_loader.sources import read_embeddings

__all__ = [
    "AccessError",
    "BadValueError",
    "Embedding",
    "Event",
    "Explanation",
    "LoadReport",
    "MissingExtraError",
    "MultiTokenCLIPTokenizer",
    "NotFoundError",
    "PublishReport",
    "Registry",
    "SyncReport",
    "TILoaderError",
    "TextualInversionLoaderMixin",
    "UnavailableError",
    "Version",
    "attach",
    "merge",
    "read_embeddings",
]

_MODULES = {
    "Embedding": "embedding",
    "Event": "registry",
    "Explanation": "prompts.explanation",
    "LoadReport": "pipeline.loading",
    "MultiTokenCLIPTokenizer": "pipeline.tokenizer",
    "PublishReport": "registry",
    "Registry": "registry",
    "SyncReport": "registry",
    "TextualInversionLoaderMixin": "pipeline.mixin",
    "Version": "registry",
    "attach": "pipeline.mixin",
    "merge": "merging",
    "read_embeddings": "sources",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("ti-loader")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name].startswith("pipeline."):
        import_module(f"{__name__}.tokenizer")  # Diffusers opens a folder that names it only if it is imported.
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
