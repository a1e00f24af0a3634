"""Decodes a version's safetensors file into an `Embedding`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ti_loader.registry.values import Version

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding


@dataclass(frozen=True)
class _VersionFile:
    """Downloaded bytes, with the attributes that `formats.read` needs of a file."""

    location: str
    data: bytes
    name: str = ""

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, end: int) -> bytes:
        return self.data[start:end]


def embedding_of(version: Version, data: bytes) -> "Embedding":
    """Decode a version's file. The format readers are imported only now, so that the registry imports quickly."""
    from ti_loader import formats

    return formats.read(_VersionFile(f"{version.location} ({version.reference})", data))[0]
