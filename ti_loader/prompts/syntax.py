"""Defines the prompt syntaxes, and uses one to locate a prompt's triggers and to give each piece its weight."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ti_loader.errors import BadValueError
from ti_loader.prompts import a1111, comfy
from ti_loader.prompts.lexicon import Use, split
from ti_loader.prompts.markup import MASK, WEIGHT, WeightedSpans, check_weight


@dataclass(frozen=True)
class Syntax:
    """How one tool reads prompts.

    Attributes:
        name: The name that the user chooses it by, or None if no syntax is chosen.
        tool: The tool whose parser and whose rule for a full window are used. None takes the text literally.
        escapes: Matches a backslash that makes the next character text.
        weighting: How weights change the states: by multiplying them, by that and then restoring their mean, or by
            moving them away from those of the empty prompt.
    """

    name: str | None
    tool: Literal["a1111", "comfy"] | None = None
    escapes: re.Pattern[str] | None = None
    weighting: Literal["multiply", "keep mean", "from empty"] = "multiply"

    def unescaped(self, text: str) -> str:
        """Remove the escapes. Triggers are looked for in the result, so that their brackets may be escaped or not."""
        return self.escapes.sub(r"\1", text) if self.escapes and "\\" in text else text


_A1111_ESCAPES = re.compile(r"\\([()\[\]\\])")
NO_SYNTAX = Syntax(None)
SYNTAXES = {
    "a1111": Syntax("a1111", "a1111", _A1111_ESCAPES, "keep mean"),
    "a1111-no-norm": Syntax("a1111-no-norm", "a1111", _A1111_ESCAPES),
    "comfy": Syntax("comfy", "comfy", re.compile(r"\\([()])"), "from empty"),
    "plain": Syntax("plain"),
}
_ROUND = re.compile(rf"{WEIGHT.pattern}|[()]")


class WeightedContent(NamedTuple):
    """Plain text or one use of a trigger, with its weight. `content` is None for `BREAK`, which ends the window."""

    content: str | Use | None
    weight: float


def syntax_named(name: object) -> Syntax:
    """Return the syntax of that name, or `NO_SYNTAX` for None."""
    if name is not None and (not isinstance(name, str) or name not in SYNTAXES):
        raise BadValueError(f"The syntax is {name!r:.60}. Choose one of {', '.join(map(repr, SYNTAXES))}.")
    return NO_SYNTAX if name is None else SYNTAXES[name]


def located(text: str, syntax: Syntax, uses: list[Use], find: Callable[[str], list[Use]]) -> list[Use]:
    """Return the uses of triggers in `text` as the syntax reads it, given those in `syntax.unescaped(text)`.

    `find` looks up the triggers in another text, which ComfyUI's `embedding:name` needs.
    """
    if syntax.name is None and uses and ":" in text:
        _refuse_markup(text, uses)
    if syntax.escapes is None:
        return uses
    plain = syntax.unescaped(text)
    if syntax.tool == "comfy":
        uses = comfy.with_prefixes(plain, uses, find)
    if uses and len(plain) < len(text):
        escaped = [match.start() - number for number, match in enumerate(syntax.escapes.finditer(text))]
        uses = [
            Use(start + bisect_left(escaped, start), end + bisect_left(escaped, end), key, entry, rows)
            for start, end, key, entry, rows in uses
        ]
    # A trigger such as `15` is no trigger inside `(words:1.15)`.
    digits = {place for match in WEIGHT.finditer(text) for place in range(*match.span(1))} if uses else set()
    return [use for use in uses if not (use.start in digits and use.end - 1 in digits)]


def _refuse_markup(text: str, uses: Sequence[Use]) -> None:
    """Refuse `(trigger:1.2)` and `embedding:trigger` while no syntax is chosen, since they were not meant as text."""
    starts, opened = [use.start for use in uses], []
    marked = [
        (match.start(), use.end)
        for match in comfy.PREFIX.finditer(text)
        if (use := _at(uses, starts, comfy.name_start(text, match)))
    ]
    for match in _ROUND.finditer(masked := _masked(text, uses, None)):
        if match[0] == "(":
            opened.append(match.start())
        elif opened:
            first = opened.pop()
            is_weight = match[1] and not masked[match.start() - 1].isdigit()  # Not a time or a ratio, like 16:9.
            if is_weight and bisect_left(starts, first) < bisect_left(starts, match.start()):
                marked.append((first, match.end()))
    if marked:
        raise BadValueError(
            f"{text[slice(*marked[0])]!r:.80} has markup around a trigger, but no prompt syntax is chosen, so the "
            "markup would be read as text. Choose 'a1111' or 'comfy', or 'plain' to take it literally: with "
            "use_prompt_syntax on a pipeline, the syntax field of a request, or --syntax on the command line."
        )


def _at(uses: Sequence[Use], starts: Sequence[int], place: int) -> Use | None:
    index = bisect_left(starts, place)
    return uses[index] if index < len(uses) and starts[index] == place else None


def _masked(text: str, uses: Sequence[Use], escapes: re.Pattern[str] | None) -> str:
    """Replace each character of the triggers and the escapes by `MASK`, so that a parser cannot take it for markup."""
    pieces, position = [], 0
    for use in uses:
        pieces += [text[position : use.start], MASK * (use.end - use.start)]
        position = use.end
    masked = "".join(pieces) + text[position:]
    return escapes.sub(MASK * 2, masked) if escapes else masked


def parts_of(text: str, uses: Sequence[Use], syntax: Syntax) -> list[WeightedContent]:
    """Split a prompt into weighted texts and uses, without its markup. Each text is then tokenised on its own."""
    if syntax.tool is None:
        return [WeightedContent(content, 1.0) for content in split(text, uses)]
    parse = a1111.parse if syntax.tool == "a1111" else comfy.parse
    parts, waiting = [], deque(uses)
    for piece in parse(_masked(text, uses, syntax.escapes), text):
        plain, own = _text_of(piece, text, waiting, syntax)
        check_weight(piece.weight, plain)
        parts += (
            [WeightedContent(content, piece.weight) for content in split(plain, own)]
            if piece.spans
            else [WeightedContent(None, 1.0)]
        )
    return parts


def _text_of(piece: WeightedSpans, text: str, waiting: deque[Use], syntax: Syntax) -> tuple[str, list[Use]]:
    """Return a piece's text with no escapes, and the uses in it, which are taken from the front of `waiting`."""
    plain, uses = "", []
    for start, end in piece.spans:
        while waiting and waiting[0].start < end:
            use = waiting.popleft()
            plain += syntax.unescaped(text[start : use.start])
            typed = syntax.unescaped(text[use.start : use.end])
            name = use.entry.trigger if syntax.tool == "comfy" and comfy.PREFIX.match(typed) else typed
            uses.append(Use(len(plain), len(plain) + len(name), use.key, use.entry, use.rows))
            plain, start = plain + name, use.end
        plain += syntax.unescaped(text[start:end])
    return plain, uses


def has_markup(text: str, uses: Sequence[Use], syntax: Syntax) -> bool:
    """Tell whether this syntax finds any markup in the text, so that it would not be read literally."""
    if syntax.tool is None:
        return False
    literal = [piece if isinstance(piece, str) else None for piece in split(text, uses)]
    read = [(part.content if isinstance(part.content, str) else None) for part in parts_of(text, uses, syntax)]
    return read != literal or (syntax.tool == "comfy" and bool(comfy.PREFIX.search(text)))
