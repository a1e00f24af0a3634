"""Safetensors files, read one tensor at a time. The library wants a path or the whole file, and a LoRA is large."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ti_loader.formats import limits
from ti_loader.formats.limits import Refusal

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


class TensorFile(Mapping[str, torch.Tensor]):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        length = int.from_bytes(read(0, 8), "little")
        limits.check("its header's size is", length, limits.MAX_JSON)
        self._read, self._start, self._bytes_read = read, 8 + length, 0
        self._header: dict[str, Any] = json.loads(read(8, self._start))
        self.metadata: dict[str, Any] = self._header.pop("__metadata__", None) or {}
        end = self._start + max((entry["data_offsets"][1] for entry in self._header.values()), default=0)
        if end != size:
            raise ValueError(f"it has {size:,} bytes where its header promises {end:,}")

    def __getitem__(self, key: str) -> torch.Tensor:
        entry = self._header[key]
        shape, (start, end), dtype = entry["shape"], entry["data_offsets"], _DTYPES.get(entry["dtype"])
        if dtype is None:
            raise Refusal(
                f"holds {str(entry['dtype'])[:20]} values under {key[:80]!r}, not floating-point vectors. Integers "
                "are usually token ids: use a file with float32, float16 or bfloat16 vectors."
            )
        if start < 0 or end - start != math.prod(map(int, shape)) * dtype.itemsize:
            raise ValueError(f"the shape and the length of {key!r} disagree")
        self._bytes_read += end - start
        limits.check("the size of its vectors is", self._bytes_read, limits.MAX_FILE)
        if start == end:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(bytearray(self._read(self._start + start, self._start + end)), dtype=dtype).view(shape)

    def __contains__(self, key: object) -> bool:
        return key in self._header

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)
