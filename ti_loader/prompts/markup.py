"""Holds what the parsers of prompt syntaxes have in common: the type of their result, and their limits.

A parser is given the prompt with each character of its triggers and escapes replaced by `MASK`, so that none of them
can be taken for markup. It returns indexes into that text, which are also indexes into the prompt.
"""

import re
from typing import NamedTuple

from ti_loader.errors import BadValueError

MASK = "\0"
MAX_DEPTH = 100
MAX_WEIGHT = 100.0
EMPHASIS = 1.1  # The factor of a pair of brackets that holds no number.
# The end of `(words:1.2)`. The possessive repeats keep a long run of digits or spaces from being tried twice.
WEIGHT = re.compile(r":\s*+([+-]?[.\d]++)\s*+\)")


Spans = list[tuple[int, int]]


class WeightedSpans(NamedTuple):
    """A piece of a prompt: the `(start, end)` spans that are tokenised as one text, and their weight.

    A piece with no spans stands for `BREAK`, which ends the window.
    """

    spans: Spans
    weight: float


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise BadValueError(f"The prompt's brackets are nested more than {MAX_DEPTH} deep. Write (words:1.5) instead.")


def check_weight(weight: float, words: str) -> None:
    if not abs(weight) <= MAX_WEIGHT:  # This is also true of NaN.
        raise BadValueError(
            f"The weight of {words!r:.60} is {weight:g}. Give one from {-MAX_WEIGHT:g} to {MAX_WEIGHT:g}; "
            "0.5 to 1.5 is usual."
        )
