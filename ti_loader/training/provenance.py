"""Describes how an embedding was trained, for the metadata of the files that a run writes."""

import os
import re
from pathlib import Path

from ti_loader.embedding import Embedding
from ti_loader.training.settings import PRECISIONS
from ti_loader.training.stepper import Stepper


def facts_of(stepper: Stepper, start: str | Embedding) -> dict[str, str]:
    """The base model and the settings, for a file's metadata. People share files, so no local folder is named."""
    settings, dataset = stepper.settings, stepper.batches.dataset
    names = "learning_rate", "kind", "shuffle", "progressive", "seed"
    facts = {name: getattr(settings, name) for name in names} | {
        "base_model": _shareable_name(str(stepper.model.pipe.name_or_path or type(stepper.model.pipe).__name__)),
        "init": start if isinstance(start, str) else _shareable_name(start.source or start.trigger),
        "pictures": len(dataset),
        "size": dataset.size,
        "batch_size": stepper.total_batch,
        "precision": next(name for name, dtype in PRECISIONS.items() if dtype == settings.dtype()),
    }
    return {name: str(value).encode(errors="replace").decode() for name, value in facts.items()}


def _shareable_name(location: str) -> str:
    """Shorten a registry's version to its reference, and a local path to its last part. Others stay as they are."""
    if os.path.exists(location):
        return Path(os.path.abspath(location)).name
    if version := re.fullmatch(r".+ \((\S+@\d+)\)", location):
        return f"<{version[1]}>"
    return Path(location).name if os.path.isabs(location) else location
