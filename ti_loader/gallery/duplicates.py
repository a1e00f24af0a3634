"""Groups of embeddings that are copies of each other."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch.nn.functional import normalize

from ti_loader.embedding import Embedding

NEAR = 0.95  # The least cosine of a near duplicate, over all its values.
# At a cosine of NEAR, that of two sketches is off by about 0.006. The length is a prime, so that the few large values
# that trained vectors have at the same places fall into different buckets.
_SKETCH, _SKETCH_MARGIN = 251, 0.07
_BLOCK = 256
_HEAD = 32  # So many values rule out nearly every guess about a rounding.
_COARSEST_FIRST = (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Duplicates:
    """Two or more embeddings, given by their places in the list that was searched.

    Attributes:
        kind: `"exact"` for the same numbers, `"precision"` for the same but for rounding, or `"near"`.
        members: In a `"precision"` group the most precise comes first. In the others they keep their order.
    """

    kind: Literal["exact", "precision", "near"]
    members: tuple[int, ...]


def find_duplicates(embeddings: Sequence[Embedding]) -> list[Duplicates]:
    """The groups of duplicates, the closest kind first. Names play no part, and shapes must agree.

    A group's first member stands for it in the looser kinds, so that no pair is reported twice.

    Example:
        >>> find_duplicates([toy, other, toy_in_float16])
        [Duplicates(kind='precision', members=(0, 2))]
    """
    found: list[Duplicates] = []
    for same_shape in _several(range(len(embeddings)), [embedding.shapes for embedding in embeddings]):
        sketches = _sketches([embeddings[index] for index in same_shape])
        # Sketches rule out nearly all pairs, and the whole vectors decide on the rest.
        for likely in _several(same_shape, _chains(sketches, NEAR - _SKETCH_MARGIN)):
            found += _among({index: embeddings[index] for index in likely})
    groups = [group for group in found if len(group.members) > 1]
    return sorted(groups, key=lambda group: (("exact", "precision", "near").index(group.kind), min(group.members)))


def _among(embeddings: dict[int, Embedding]) -> Iterator[Duplicates]:
    copies = _grouped(embeddings, [embedding.digest for embedding in embeddings.values()])
    yield from (Duplicates("exact", tuple(group)) for group in copies)
    if len(firsts := [group[0] for group in copies]) == 1:
        return
    rows = torch.stack([_values(embeddings[index]) for index in firsts])
    rows /= torch.tensor([_scale(embeddings[index]) for index in firsts])[:, None]
    for near in _several(firsts, _chains(normalize(rows, out=rows), NEAR)):
        roundings = _roundings({index: _values(embeddings[index]) for index in near})
        yield from (Duplicates("precision", tuple(group)) for group in roundings)
        yield Duplicates("near", tuple(sorted(group[0] for group in roundings)))


def _grouped(items: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return list(groups.values())


def _several(items: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    return [group for group in _grouped(items, keys) if len(group) > 1]


def _values(embedding: Embedding) -> torch.Tensor:
    parts = [part.float().flatten() for part in embedding.vectors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _scale(embedding: Embedding) -> float:
    """What the values are divided by, so that no square of one overflows or vanishes."""
    return max(embedding.magnitudes) or 1.0


def _sketches(embeddings: Sequence[Embedding]) -> torch.Tensor:
    """Short rows of length 1 with nearly the same cosines: the values get random signs, and are summed in buckets."""
    length = len(_values(embeddings[0]))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), length)
    signed, sketches = np.zeros(length + -length % _SKETCH, np.float32), np.empty((len(embeddings), _SKETCH))
    with np.errstate(all="ignore"):  # Values may overflow float32.
        for embedding, sketch in zip(embeddings, sketches, strict=True):
            np.multiply(_values(embedding).numpy(), signs, out=signed[:length])
            sketch[:] = signed.reshape(-1, _SKETCH).sum(0)
    sketches[~(sketches.any(1) & np.isfinite(sketches).all(1))] = 1  # These have no direction, but may be exact copies.
    return torch.from_numpy(sketches / np.linalg.norm(sketches, axis=1, keepdims=True)).float()


def _chains(rows: torch.Tensor, cosine: float) -> list[int]:
    """A label for each row of length 1. Rows share it if a chain of pairs with at least that cosine joins them."""
    labels = np.arange(len(rows))
    for start in range(0, len(rows), _BLOCK):
        later = labels[start:]
        if (later == later[0]).all():
            break
        is_close = (rows[start : start + _BLOCK] @ rows[start:].T).numpy() >= cosine
        for row in np.flatnonzero(np.count_nonzero(is_close, axis=1) > 1):  # Each row is close to itself.
            for label in set(later[is_close[row] & (later != later[row])].tolist()):
                labels[labels == label] = later[row]
    return list(labels.tolist())


def _roundings(values: dict[int, torch.Tensor]) -> list[list[int]]:
    """Group each embedding with the first finer one that it could be rounded from. The finest comes first."""
    heads = torch.stack([row[:_HEAD] for row in values.values()])
    rows, levels = list(values.values()), _precisions(list(values.values()), heads)
    labels, order = list(range(len(rows))), sorted(range(len(rows)), key=lambda place: -levels[place])
    finest, by_level = max(levels), torch.tensor(levels)
    errors = torch.empty_like(heads)
    for level in set(levels):
        errors[by_level == level] = _rounding_error(heads[by_level == level], level)
    for one in (place for place in order if levels[place] < finest):
        is_likely = ((heads - heads[one]).abs() <= errors + errors[one]).all(1)
        for other in (is_likely & (by_level > levels[one])).nonzero()[:, 0].tolist():
            allowed = _rounding_error(rows[one], levels[one]) + _rounding_error(rows[other], levels[other])
            if ((rows[one] - rows[other]).abs() <= allowed).all():
                labels[one] = labels[other]
                break
    indices = list(values)
    return _grouped([indices[place] for place in order], [labels[place] for place in order])


def _precisions(rows: Sequence[torch.Tensor], heads: torch.Tensor) -> list[int]:
    """For each row, the place of the coarsest type that holds it. A file's own type may be wider than its numbers."""
    levels = [len(_COARSEST_FIRST) - 1] * len(rows)
    for level, dtype in reversed(list(enumerate(_COARSEST_FIRST[:-1]))):
        for place in (heads.to(dtype).float() == heads).all(1).nonzero()[:, 0].tolist():
            if rows[place].to(dtype).float().equal(rows[place]):
                levels[place] = level
    return levels


def _rounding_error(values: torch.Tensor, level: int) -> torch.Tensor:
    """The most by which rounding to that type can have moved each value."""
    limits = torch.finfo(_COARSEST_FIRST[level])
    return values.abs().clamp(min=limits.smallest_normal) * (limits.eps / 2)
