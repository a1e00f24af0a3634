"""Makes the vectors that training starts from, out of words or out of an existing embedding."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.pipeline import rows
from ti_loader.pipeline.slots import Slot
from ti_loader.prompts.entries import entries_for
from ti_loader.sources import Source
from ti_loader.sources.single import read_one
from ti_loader.training.ranges import check_whole_number

if TYPE_CHECKING:
    from boto3 import Session


def read_start(init: Source, session: "Session | None" = None) -> str | Embedding:
    """Read `init`. Words are returned as they are, and a source is read into its one embedding."""
    return init if isinstance(init, str) and not _is_location(init) else read_one(init, session)


def _is_location(text: str) -> bool:
    """Whether the text names a file or a folder, and is not words.

    Its form decides, not what exists. So a folder called `toy` does not change what the word means, and a mistyped
    file name is an error.
    """
    is_file = bool(os.path.splitext(text)[1]) and formats.is_candidate(text)
    is_path = text.startswith(("./", "../", "~/", "/")) or (os.sep in text and os.path.exists(text))
    return is_file or is_path or "://" in text


def starting_vectors(slots: Sequence[Slot], start: str | Embedding, count: int | None) -> list[torch.Tensor]:
    """`[count, D]` vectors for each text encoder. With no count, words give one, and an embedding keeps its number."""
    most = slots[0].tokenizer.model_max_length - 2
    if isinstance(start, str):
        parts, usual = [_of_words(slot, start, most) for slot in slots], 1
    else:
        entries = entries_for(start, [slot.socket for slot in slots])
        parts = [entry.vectors for entry in entries if entry.vectors is not None]
        usual = max(map(len, parts))
    count = usual if count is None else count
    check_whole_number("vectors", count, 1, most)
    return [_fitted(part.float(), count) for part in parts]


def _of_words(slot: Slot, words: str, most: int) -> torch.Tensor:
    """The token table's vectors for these words, which may have at most `most` tokens."""
    ids = slot.tokenizer(words, add_special_tokens=False, return_tensors="pt").input_ids[0]
    if not 1 <= len(ids) <= most:
        raise BadValueError(f"init is {words!r:.80}. Give a word or a few that are near the concept, such as 'toy'.")
    return rows.read(slot.encoder, ids)


def _fitted(vectors: torch.Tensor, count: int) -> torch.Tensor:
    """A copy of the vectors, repeated to make `count`. Where there are more, neighbours are averaged."""
    if len(vectors) <= count:
        return vectors[torch.arange(count) % len(vectors)]
    return torch.stack([part.mean(0) for part in vectors.tensor_split(count)])
