"""Finds groups of embeddings that are copies of each other: exact, rounded to another precision, or nearly alike.

Comparing every pair in full would be slow. So each embedding is first reduced to a short "sketch" that keeps its
cosines with the others, and only the embeddings whose sketches are close are compared in full.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ti_loader.arrays import FLOATS, as_float32
from ti_loader.embedding import Embedding

NEAR = 0.95  # The least cosine of a near duplicate, over all its values.
# At a cosine of NEAR, that of two sketches is off by about 0.006. The length is a prime, so that the few large values
# that trained vectors have at the same places fall into different buckets.
_SKETCH, _SKETCH_MARGIN = 251, 0.07
_BLOCK = 256
_HEAD = 32  # Roundings are tried on this many values first, which rules out nearly all that do not match.
_COARSEST_FIRST = [FLOATS[name] for name in ("F8_E5M2", "F8_E4M3", "BF16", "F16", "F32")]
Floats = NDArray[np.float32]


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
    values = {index: _values(embeddings[index]) for index in firsts}
    for near in _several(firsts, _chains(_made_unit(np.stack(list(values.values()))), NEAR)):
        roundings = _roundings({index: values[index] for index in near})
        yield from (Duplicates("precision", tuple(group)) for group in roundings)
        yield Duplicates("near", tuple(sorted(group[0] for group in roundings)))


def _grouped(items: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return list(groups.values())


def _several(items: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    return [group for group in _grouped(items, keys) if len(group) > 1]


def _values(embedding: Embedding) -> Floats:
    parts = [as_float32(part).ravel() for part in embedding.arrays]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _made_unit(rows: Floats) -> Floats:
    """Scale each row to length 1, in place. One with no direction, such as a row of zeros, becomes NaN."""
    with np.errstate(all="ignore"):
        rows /= np.maximum(rows.max(1), -rows.min(1))[:, None]  # Now no square overflows or vanishes.
        rows /= np.sqrt(np.vecdot(rows, rows))[:, None]
    return rows


def _sketches(embeddings: Sequence[Embedding]) -> Floats:
    """Short rows of length 1 with nearly the same cosines: the values get random signs, and are summed in buckets."""
    length = len(_values(embeddings[0]))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), length)
    signed = np.zeros(length + -length % _SKETCH, np.float32)
    sketches = np.empty((len(embeddings), _SKETCH), np.float32)
    with np.errstate(all="ignore"):
        for embedding, sketch in zip(embeddings, sketches, strict=True):
            np.multiply(_values(embedding), signs, out=signed[:length])
            signed.reshape(-1, _SKETCH).sum(0, out=sketch)
    sketches[np.isnan(_made_unit(sketches)).any(1)] = _SKETCH**-0.5  # These may still be exact copies of each other.
    return sketches


def _chains(rows: Floats, cosine: float) -> list[int]:
    """A label for each row of length 1. Rows share it if a chain of pairs with at least that cosine joins them."""
    labels = np.arange(len(rows))
    for start in range(0, len(rows), _BLOCK):
        later = labels[start:]
        if (later == later[0]).all():
            break
        is_close = rows[start : start + _BLOCK] @ rows[start:].T >= cosine
        for row in np.flatnonzero(np.count_nonzero(is_close, axis=1) > 1):  # Each row is close to itself.
            for label in set(later[is_close[row] & (later != later[row])].tolist()):
                labels[labels == label] = later[row]
    return list(labels.tolist())


def _roundings(values: dict[int, Floats]) -> list[list[int]]:
    """Group each embedding with the first finer one that it could be rounded from. The finest comes first."""
    indices, rows = list(values), list(values.values())
    heads = np.stack([row[:_HEAD] for row in rows])
    levels = _precisions(rows, heads)
    errors = np.stack([_rounding_error(head, level) for head, level in zip(heads, levels, strict=True)])
    labels, order = list(indices), np.argsort(-levels, kind="stable")
    for one in order[levels[order] < levels.max()]:
        is_likely = (abs(heads - heads[one]) <= errors + errors[one]).all(1) & (levels > levels[one])
        for other in np.flatnonzero(is_likely):
            allowed = _rounding_error(rows[one], levels[one]) + _rounding_error(rows[other], levels[other])
            if (abs(rows[one] - rows[other]) <= allowed).all():
                labels[one] = labels[other]
                break
    return _grouped([indices[place] for place in order], [labels[place] for place in order])


def _precisions(rows: Sequence[Floats], heads: Floats) -> NDArray[np.int64]:
    """For each row, the place of the coarsest type that holds it. A file's own type may be wider than its numbers."""
    levels = np.full(len(rows), len(_COARSEST_FIRST) - 1)
    for level, dtype in reversed(list(enumerate(_COARSEST_FIRST[:-1]))):
        for place in np.flatnonzero((_rounded(heads, dtype) == heads).all(1)).tolist():
            if np.array_equal(_rounded(rows[place], dtype), rows[place]):
                levels[place] = level
    return levels


def _rounded(values: Floats, dtype: np.dtype) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype).astype(np.float32)


def _rounding_error(values: Floats, level: int) -> Floats:
    """The most by which rounding to that type can have moved each value."""
    limits = ml_dtypes.finfo(_COARSEST_FIRST[level])
    return np.asarray(np.maximum(abs(values), float(limits.smallest_normal)) * (float(limits.eps) / 2), np.float32)
