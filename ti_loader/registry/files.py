"""A version's file as an embedding. Only the call imports torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ti_loader.registry.values import Version

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding


@dataclass(frozen=True)
class _File:
    location: str
    data: bytes
    name: str = ""

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, end: int) -> bytes:
        return self.data[start:end]


def embedding_of(version: Version, data: bytes) -> "Embedding":
    from ti_loader import formats

    return formats.read(_File(f"{version.location} ({version.reference})", data))[0]
