"""Finds triggers in text, ignoring case and extra white space as CLIP's tokenizer does. Nothing here needs a model.

Text is split into atoms: a whole word, a run of white space, or one other character. A trigger matches a
run of whole atoms, so it cannot fire inside a word, and the cost of a search depends on the prompt alone.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Protocol

import regex

_UNSPACED = "".join(
    rf"\p{{Script={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
)
_LETTER = rf"[[\p{{L}}\p{{N}}_]--[{_UNSPACED}\u30fc\uff70]]"  # The last two lengthen a kana vowel.
_ATOM = regex.compile(rf"(?sV1)\s+|(?:{_LETTER}\p{{M}}*)+|.\p{{M}}*")
_ASCII_ATOM = re.compile(r"(?as)\w+|\s+|.")


def _atoms(text: str) -> tuple[list[str], list[str]]:
    """Return the atoms twice: with the lengths that they have in the text, and normalised as CLIP reads them."""
    if text.isascii():
        written = read = _ASCII_ATOM.findall(text.lower())
    else:
        written = _ATOM.findall(text)
        # CLIP lowers letter by letter, while Python gives a final sigma its own form.
        read = [unicodedata.normalize("NFC", atom).replace("\u03a3", "\u03c3").lower() for atom in written]
    return written, [" " if atom.isspace() else atom for atom in read]


def key_of(text: str) -> str:
    """Normalise a text as CLIP does: NFC, lower case and single spaces. Triggers with the same key are one trigger."""
    return "".join(_atoms(text.strip())[1])


class TriggerIndex:
    """Records, for each atom that begins a trigger, the lengths in atoms of the triggers that begin with it."""

    def __init__(self) -> None:
        self.lengths: dict[str, Counter[int]] = {}

    def count(self, key: str, change: int) -> None:
        """Add a key if `change` is 1, or remove one if it is -1."""
        atoms = _atoms(key)[1]
        lengths = self.lengths.setdefault(atoms[0], Counter())
        lengths[len(atoms)] += change
        if not lengths[len(atoms)]:
            del lengths[len(atoms)]
        if not lengths:
            del self.lengths[atoms[0]]


def candidates(text: str, indexes: Sequence[TriggerIndex]) -> Iterator[tuple[int, int, str]]:
    """Yield `(start, end, key)` for each stretch of `text` that could be an indexed trigger."""
    written, read = _atoms(text)
    offsets: list[int] = []
    for index in indexes:
        heads = index.lengths
        for first in [i for i, atom in enumerate(read) if atom in heads]:
            offsets = offsets or list(accumulate(map(len, written), initial=0))
            for length in heads[read[first]]:
                if first + length <= len(read):
                    yield offsets[first], offsets[first + length], "".join(read[first : first + length])


class Span(Protocol):
    """A match of a key in a text, from the index `start` up to `end`."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def key(self) -> str: ...


def longest[S: Span](spans: Iterable[S], size: int) -> list[S]:
    """Return the spans in text order, with no overlaps. `size` is the length of the text.

    Of spans that overlap, the one with the longest key is kept, and of equally long ones the first.
    """
    taken = bytearray(size)
    kept = []
    for span in sorted(spans, key=lambda span: (-len(span.key), span.start)):
        if taken.find(1, span.start, span.end) < 0:
            taken[span.start : span.end] = b"\1" * (span.end - span.start)
            kept.append(span)
    return sorted(kept, key=lambda span: span.start)
