"""Writes an embedding to a local file, for `Embedding.save`."""

import os
from pathlib import Path

from ti_loader import formats
from ti_loader.embedding import Embedding, changed
from ti_loader.errors import BadValueError
from ti_loader.storage.folder import local_path, refuse_other_contents, write_file


def save(embedding: Embedding, location: str | os.PathLike[str], *, force: bool) -> Path:
    path = local_path(location)
    if path.suffix.lower() != ".safetensors":
        raise BadValueError(f"{path} does not name a safetensors file. Name it {path.stem}.safetensors.")
    data = formats.write(changed(embedding, metadata={_text(k): _text(v) for k, v in embedding.metadata.items()}))
    if not force:
        refuse_other_contents(path, data)
    write_file(path, data)
    return path


def _text(value: object) -> str:
    """A file's name may hold bytes that are not Unicode, which safetensors cannot store."""
    return str(value).encode(errors="replace").decode()
