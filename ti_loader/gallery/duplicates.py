"""Groups of embeddings that are copies of each other."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn.functional import normalize, pad

from ti_loader.embedding import Embedding

NEAR = 0.95  # The least cosine of a near duplicate, over all its values.
_SKETCH = 512  # At a cosine of NEAR, that of two sketches of this length is off by about 0.005.
_SKETCH_MARGIN = 0.05
_BLOCK = 256
_HEAD = 32
_COARSEST_FIRST = (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32)
Pair = tuple[int, Sequence[int]]  # An embedding, and others that belong with it.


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
    copies = _grouped(range(len(embeddings)), [(e.shapes, e.digest) for e in embeddings])
    found = [Duplicates("exact", tuple(group)) for group in copies]
    firsts = [group[0] for group in copies]
    for same_shape in _grouped(firsts, [embeddings[index].shapes for index in firsts]):
        for near in _joined(same_shape, _near_pairs([embeddings[index] for index in same_shape])):
            if len(near) > 1:
                found += _split_by_rounding({index: _values(embeddings[index]) for index in near})
    groups = [group for group in found if len(group.members) > 1]
    return sorted(groups, key=lambda group: (("exact", "precision", "near").index(group.kind), min(group.members)))


def _grouped(items: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return list(groups.values())


def _joined(items: Sequence[int], pairs: Iterable[Pair]) -> list[list[int]]:
    """The groups that chains of pairs make. A pair gives places in `items`."""
    labels = torch.arange(len(items)).numpy()
    for one, others in pairs:
        for label in set(labels[others].tolist()) - {labels[one]}:
            labels[labels == label] = labels[one]
    return _grouped(items, labels.tolist())


def _values(embedding: Embedding) -> torch.Tensor:
    parts = [part.float().flatten() for part in embedding.vectors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _directions(embeddings: Sequence[Embedding]) -> torch.Tensor:
    """A row of length 1 for each embedding. It is scaled first, so that no square overflows."""
    values = torch.stack([_values(embedding) for embedding in embeddings])
    values /= torch.tensor([max(embedding.magnitudes) or 1.0 for embedding in embeddings])[:, None]
    return normalize(values, out=values)


def _sketches(embeddings: Sequence[Embedding]) -> torch.Tensor:
    """Short rows with nearly the same cosines: the values get random signs, and are summed in random buckets."""
    length, chance = len(_values(embeddings[0])), torch.Generator().manual_seed(0)
    order, signs = torch.randperm(length, generator=chance), torch.randint(2, [length], generator=chance) * 2.0 - 1
    blocks = []
    for start in range(0, len(embeddings), _BLOCK):
        mixed = _directions(embeddings[start : start + _BLOCK]).index_select(1, order).mul_(signs)
        blocks.append(pad(mixed, (0, -length % _SKETCH)).view(len(mixed), -1, _SKETCH).sum(1))
    return normalize(torch.cat(blocks))


def _near_pairs(embeddings: Sequence[Embedding]) -> Iterator[Pair]:
    """Sketches rule out nearly all pairs, and the whole vectors decide on the rest."""
    sketches = _sketches(embeddings)
    for start in range(0, len(embeddings), _BLOCK):
        likely = (sketches[start : start + _BLOCK] @ sketches[start:].T > NEAR - _SKETCH_MARGIN).triu_(1)
        rows, columns = (likely.any(axis).nonzero()[:, 0] + start for axis in (1, 0))
        if len(rows):
            ones = _directions([embeddings[row] for row in rows.tolist()])
            blocks = (_directions([embeddings[index] for index in part.tolist()]) for part in columns.split(_BLOCK))
            is_near = torch.cat([ones @ others.T >= NEAR for others in blocks], 1)
            yield from ((row, columns[found].tolist()) for row, found in zip(rows.tolist(), is_near, strict=True))


def _split_by_rounding(values: dict[int, torch.Tensor]) -> list[Duplicates]:
    """Find the rounded copies in a near group. What is left of the group has the most precise of each."""
    precisions = {index: _precision(row) for index, row in values.items()}
    finest_first = sorted(values, key=lambda index: -precisions[index])
    rows, levels = [values[index] for index in finest_first], [precisions[index] for index in finest_first]
    groups = _joined(finest_first, _rounded_pairs(rows, levels))
    near = Duplicates("near", tuple(sorted(group[0] for group in groups)))
    return [near, *(Duplicates("precision", tuple(group)) for group in groups)]


def _precision(values: torch.Tensor) -> int:
    """The place of the coarsest type that holds the values. A file's own type may be wider than its numbers."""
    return next(
        level
        for level, dtype in enumerate(_COARSEST_FIRST)
        if all(part.to(dtype).float().equal(part) for part in (values[:_HEAD], values))
    )


def _rounded_pairs(rows: Sequence[torch.Tensor], levels: Sequence[int]) -> Iterator[Pair]:
    """Each row with the first finer one that it could be rounded from. The finest rows come first."""
    heads = torch.stack([row[:_HEAD] for row in rows])
    head_errors = torch.stack([_rounding_error(head, level) for head, level in zip(heads, levels, strict=True)])
    for one, level in enumerate(levels):
        finer = levels.index(level)
        likely = ((heads[:finer] - heads[one]).abs() <= head_errors[:finer] + head_errors[one]).all(1)
        for other in likely.nonzero()[:, 0].tolist():
            allowed = _rounding_error(rows[one], level) + _rounding_error(rows[other], levels[other])
            if ((rows[one] - rows[other]).abs() <= allowed).all():
                yield one, [other]
                break


def _rounding_error(values: torch.Tensor, level: int) -> torch.Tensor:
    """The most by which rounding to that type can have moved each value."""
    limits = torch.finfo(_COARSEST_FIRST[level])
    return values.abs().clamp(min=limits.smallest_normal) * (limits.eps / 2)
