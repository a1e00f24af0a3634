"""Turns one prompt into a plan: its windows of token ids and weights, for one text encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ftfy

from ti_loader.errors import BadValueError
from ti_loader.prompts import packing
from ti_loader.prompts.lexicon import Use
from ti_loader.prompts.packing import TokenRun
from ti_loader.prompts.syntax import Syntax, WeightedContent, parts_of
from ti_loader.prompts.words import Words

MAX_WINDOWS = 256
MAX_CHARACTERS = 1 << 18
MAX_VECTORS = 1 << 16


class Window(NamedTuple):
    """One pass of an encoder, without its start, end and padding tokens.

    Attributes:
        ids: A token id for each word piece, and a private id for each vector.
        weights: A weight for each id.
    """

    ids: tuple[int, ...] = ()
    weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class Plan:
    """One prompt as one encoder will read it: its text, the uses of triggers in it, and its windows.

    The uses hold their entries, so nothing that is loaded or unloaded later changes what the plan means.
    """

    text: str
    uses: Sequence[Use]
    windows: Sequence[Window]

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)

    def past(self, room: int) -> list[int]:
        """Return the ids that a model with a single window of `room` tokens would not read."""
        return [*self.windows[0].ids[room:], *(token for window in self.windows[1:] for token in window.ids)]


def check_text(text: str) -> None:
    """Refuse a prompt that is too long or is not valid Unicode."""
    if len(text) > MAX_CHARACTERS:
        raise BadValueError(f"A prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        raise BadValueError(f"The prompt {text!r:.60} is not valid Unicode. Check how it was read.")


def plan_prompt(
    text: str, uses: Sequence[Use], syntax: Syntax, words: Words, room: int | None, max_windows: int
) -> Plan:
    """Plan a text in which `uses` were found. A window holds `room` tokens, or any number if that is None."""
    check_text(text)
    if (vectors := sum(len(use.rows) for use in uses)) > MAX_VECTORS:
        raise BadValueError(f"A prompt has {vectors:,} vectors, and the limit is {MAX_VECTORS:,}. Shorten it.")
    runs, tokens = [], 0
    for part in parts_of(text, uses, syntax):
        # T5, which has no start token, has no windows for BREAK to end.
        if part.content or (part.content is None and words.start):
            runs.append(run := _run(part, syntax, words))
            tokens += len(run.tokens or ())
            if room and tokens > room * max_windows:
                break  # It is refused below, whatever the rest holds.
    if room is None:
        rows = packing.unlimited(runs)
    elif syntax.tool == "a1111":
        rows = packing.a1111(runs, room, words.ids(",")[0])
    else:
        rows = packing.comfy(runs, room) if syntax.tool == "comfy" else packing.plain(runs, room)
    if len(rows) > max_windows:
        raise BadValueError(f"A prompt takes at least {len(rows)} windows, and the limit is {max_windows}. Shorten it.")
    return Plan(text, uses, [Window(*zip(*row, strict=True)) for row in rows])


def _run(part: WeightedContent, syntax: Syntax, words: Words) -> TokenRun:
    content, weight = part
    if content is None:
        return TokenRun(None)
    if (
        isinstance(content, str)
        and syntax.tool == "a1111"
        and words.start
        and (not content.isascii() or "&" in content)
    ):
        content = ftfy.fix_text(content)  # A1111's CLIP tokenizers do this: it mends curly quotes and wide commas.
    ids = words.ids(content, as_other_tools=syntax.tool is not None) if isinstance(content, str) else content.ids
    return TokenRun([(token, weight) for token in ids], is_trigger=not isinstance(content, str))
