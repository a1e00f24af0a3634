"""Distributes a prompt's tokens over windows of `room` tokens each, by the rule of each syntax."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

Token = tuple[int, float]  # An id and its weight.
COMMA_REACH = 20  # A1111 looks for a comma among this many of a full window's last tokens.
SMALL_PIECE = 8  # ComfyUI does not split a piece of fewer tokens.


class TokenRun(NamedTuple):
    """The tokens of one piece of text, or the ids of one trigger's vectors. `tokens` is None for `BREAK`."""

    tokens: Sequence[Token] | None
    is_trigger: bool = False


def unlimited(runs: Iterable[TokenRun]) -> list[list[Token]]:
    """Pack with no limit on a window's length, so that only `BREAK` begins a new one."""
    windows: list[list[Token]] = [[]]
    for run in runs:
        if run.tokens is None:
            windows.append([])
        else:
            windows[-1] += run.tokens
    return windows


def plain(runs: Iterable[TokenRun], room: int) -> list[list[Token]]:
    """Fill each window, but move an embedding whole to the next one unless it is longer than a window."""
    windows: list[list[Token]] = [[]]
    for tokens, is_trigger in runs:
        _add(windows, tokens or (), room, together=is_trigger and len(tokens or ()) <= room)
    return windows


def comfy(runs: Iterable[TokenRun], room: int) -> list[list[Token]]:
    """Pack as ComfyUI does: a small piece moves whole and a larger one is split, whether it is text or an embedding."""
    windows: list[list[Token]] = [[]]
    for tokens, _ in runs:
        _add(windows, tokens or (), room, together=len(tokens or ()) < SMALL_PIECE)
    return windows


def a1111(runs: Iterable[TokenRun], room: int, comma: int) -> list[list[Token]]:
    """Pack as A1111 does: a full window ends at its last comma, if that is near its end. An embedding moves whole."""
    windows: list[list[Token]] = [[]]
    for tokens, is_trigger in runs:
        if tokens is None:
            windows.append([])
            continue
        for step in [tokens] if is_trigger else ([token] for token in tokens):
            if len(full := windows[-1]) == room and step[0][0] != comma:
                commas = [place for place in range(max(0, room - COMMA_REACH), room) if full[place][0] == comma]
                if commas:
                    windows[-1:] = full[: commas[-1] + 1], full[commas[-1] + 1 :]
            _add(windows, step, room, together=True)
    return windows[:-1] if len(windows) > 1 and not windows[-1] else windows  # A last BREAK begins no window.


def _add(windows: list[list[Token]], tokens: Sequence[Token], room: int, *, together: bool) -> None:
    """Fill the last window and add more. With `together`, tokens that do not all fit it begin a new one."""
    if together and windows[-1] and len(windows[-1]) + len(tokens) > room:
        windows.append([])
    first = room - len(windows[-1])
    windows[-1] += tokens[:first]
    windows += [list(tokens[start : start + room]) for start in range(first, len(tokens), room)]
