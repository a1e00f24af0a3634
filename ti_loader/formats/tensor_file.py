"""Reading and writing safetensors files.

The safetensors library reads only from a path or from a whole file in memory. This reader fetches just the header and
the tensors that are needed, which matters for an embedding inside a large LoRA on S3.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from ti_loader.arrays import FLOATS, Array
from ti_loader.formats import limits
from ti_loader.formats.refusals import Refusal, RefusalKind, damaged, decoding


class TensorFile(Mapping[str, Array]):
    """A file's tensors by key, each read when it is asked for. `read(start, end)` gives that range of its bytes."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        length = int.from_bytes(read(0, 8), "little")
        limits.check("its header's size is", length, limits.MAX_JSON)
        self._read, self._start, self._bytes_read = read, 8 + length, 0
        text = read(8, self._start)
        with decoding:
            self._header: dict[str, Any] = json.loads(text.decode())
            self.metadata: dict[str, Any] = dict(self._header.pop("__metadata__", None) or {})
            end = self._start + max((int(entry["data_offsets"][1]) for entry in self._header.values()), default=0)
        if end != size:
            raise damaged(f"it has {size:,} bytes where its header promises {end:,}")

    def __getitem__(self, key: str) -> Array:
        entry = self._header[key]
        with decoding:
            shape, (start, end) = list(map(int, entry["shape"])), map(int, entry["data_offsets"])
            dtype = FLOATS.get(entry["dtype"])
        if dtype is None:
            raise Refusal(
                f"holds {str(entry['dtype'])[:20]} values under {key[:80]!r}, not floating-point vectors. Integers "
                "are usually token ids: use a file with float32, float16, bfloat16 or float8 vectors.",
                RefusalKind.OTHER,
            )
        if not 0 <= start <= end or end - start != math.prod(shape) * dtype.itemsize:
            raise damaged(f"the shape and the length of {key[:80]!r} disagree")
        self._bytes_read += end - start
        limits.check("the size of its vectors is", self._bytes_read, limits.MAX_FILE)
        data = bytearray(self._read(self._start + start, self._start + end))
        with decoding:
            return np.frombuffer(data, dtype).reshape(shape)

    def __contains__(self, key: object) -> bool:
        return key in self._header

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)


def to_bytes(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """The bytes of a file, equal for equal input. The metadata is sorted, since the library's order is random."""
    data = safetensors.numpy.save(tensors, metadata)
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start]) | {"__metadata__": dict(sorted(metadata.items()))}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data[start:]
