"""Parses the prompt syntax of AUTOMATIC1111's web UI."""

import re
from dataclasses import dataclass

import numpy as np

from ti_loader.errors import BadValueError
from ti_loader.prompts.markup import EMPHASIS, WEIGHT, Spans, WeightedSpans, check_depth

_MARKUP = re.compile(rf"{WEIGHT.pattern}|[()\[\]|\\]|\bBREAK\b|\bAND\b|<(?:lora|lyco|hypernet):[^<>]*>")
_STEP = re.compile(r":\s*+[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?\s*+\Z")


@dataclass
class _Bracket:
    """An open bracket: its place in the text, and the index of the first piece inside it."""

    place: int
    first: int
    has_bar: bool = False


def parse(masked: str, text: str) -> list[WeightedSpans]:
    """Split a prompt into weighted pieces. `masked` is `text` with its triggers and escapes hidden.

    Round brackets multiply the weight of what they hold, and square ones divide it. Each kind pairs up without regard
    to the other. A bracket that is never closed lasts to the end, and one that closes nothing is text.
    """
    pieces: list[Spans] = []
    rounds: list[_Bracket] = []
    squares: list[_Bracket] = []
    closed: list[tuple[int, int, float]] = []  # The pieces from one index to another, and their factor.
    position = 0
    for match in _MARKUP.finditer(masked):
        mark = match[0]
        _refuse_other_features(mark, text[match.start() : match.end()])
        if mark == "|" and squares and (not rounds or rounds[-1].place < squares[-1].place):
            squares[-1].has_bar = True
        if mark == "|" or (mark[-1] == ")" and not rounds) or (mark == "]" and not squares):
            continue
        if position < match.start():
            pieces.append([(position, match.start())])
        if mark in ("(", "["):
            (rounds if mark == "(" else squares).append(_Bracket(match.start(), len(pieces)))
            check_depth(len(rounds) + len(squares))
        elif mark == "]":
            _refuse_schedule(squares[-1], masked[position : match.start()], text, match.end())
            closed.append((squares.pop().first, len(pieces), 1 / EMPHASIS))
        elif mark[-1] == ")":
            closed.append((rounds.pop().first, len(pieces), _number(match[1]) if match[1] else EMPHASIS))
        else:  # BREAK is a piece with no spans. A backslash that escapes nothing is dropped.
            pieces.append([] if mark == "BREAK" else [(match.start(), match.start())])
        position = match.end()
    pieces.append([(position, len(masked))])
    for brackets, factor in ((rounds, EMPHASIS), (squares, 1 / EMPHASIS)):
        closed += [(bracket.first, len(pieces), factor) for bracket in brackets]
    weights = np.ones(len(pieces))
    with np.errstate(all="ignore"):  # A weight that overflows is refused later, in an error that quotes its words.
        for first, last, factor in closed:
            weights[first:last] *= factor
    return _merged(list(map(WeightedSpans, pieces, weights.tolist(), strict=True)))


def _merged(pieces: list[WeightedSpans]) -> list[WeightedSpans]:
    """Join neighbouring pieces of equal weight, because A1111 tokenises them as one text."""
    merged: list[WeightedSpans] = []
    for piece in pieces:
        if merged and piece.spans and merged[-1].spans and merged[-1].weight == piece.weight:
            merged[-1].spans.extend(piece.spans)
        else:
            merged.append(piece)
    return merged


def _number(digits: str) -> float:
    try:
        return float(digits)
    except ValueError:
        raise BadValueError(f"The weight {digits!r:.40} is not a number. Write it like (words:1.2).") from None


def _refuse_other_features(mark: str, typed: str) -> None:
    """Refuse `AND` and tags such as `<lora:x:1>`, which one conditioning cannot express."""
    if mark == "AND":
        raise BadValueError(
            "AND asks for several prompts that are each denoised, and one conditioning cannot express that. "
            "Write 'and', or use BREAK."
        )
    if mark[0] == "<":
        raise BadValueError(
            f"{typed!r:.80} asks for a network to be loaded, and a conditioning cannot express that. Remove it from "
            "the prompt, and load the LoRA with load_lora_weights."
        )


def _refuse_schedule(bracket: _Bracket, tail: str, text: str, end: int) -> None:
    """Refuse `[a|b]` and `[a:b:0.5]`. `tail` is the text between the last markup and the closing square bracket."""
    if bracket.has_bar or _STEP.search(tail):
        feature = "alternates between prompts" if bracket.has_bar else "changes the prompt at a step"
        raise BadValueError(
            f"{text[bracket.place : end]!r:.80} {feature} while the picture is drawn, and one conditioning cannot "
            "express that. Choose one of its parts. A weight is written in round brackets, like (words:0.8)."
        )
