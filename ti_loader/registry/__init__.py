"""Named, versioned embeddings in S3 or a folder. Only the methods that touch tensors import torch."""

from ti_loader.registry.record import Version
from ti_loader.registry.registry import PublishReport, Registry

__all__ = ["PublishReport", "Registry", "Version"]
