"""Describes how a prompt will be read, as text and as HTML, for `explain_prompt`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING

from ti_loader.errors import BadValueError
from ti_loader.prompts.calls import PromptReader, plan_together, refuse_loss
from ti_loader.prompts.plan import Plan
from ti_loader.prompts.recipes import Recipe

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding


@dataclass(frozen=True)
class Firing:
    """One place in a prompt at which a trigger fires. `Explanation.fired` holds these.

    Attributes:
        trigger: The embedding's trigger, whichever of its names was typed. For a registry reference it is
            `<name@version>`.
        start: The index in the prompt of the first character that was matched.
        end: The index just past the last one.
        vectors: How many vectors take the place of that text.
        window: The window that holds the first of them, counted from 1.
        position: Its position in that window, counted from 1 and leaving out the start token.
        weight: The weight that the prompt's markup gives it, or 1.
        embedding: The embedding that the vectors come from, or None for a placeholder, which has no vectors yet.
    """

    trigger: str
    start: int
    end: int
    vectors: int
    window: int
    position: int
    weight: float
    embedding: "Embedding | None" = field(repr=False, compare=False)


@dataclass(frozen=True)
class Stretch:
    """Neighbouring tokens of one window that have the same weight. `Explanation.stretches` holds these.

    Attributes:
        text: The words as the encoder reads them, or a trigger.
        weight: The weight of each of the tokens.
        is_trigger: Whether the tokens are an embedding's vectors, and not words.
    """

    text: str
    weight: float
    is_trigger: bool


@dataclass(frozen=True)
class Explanation:
    """How a prompt would be read, as `explain_prompt` returns it. It prints as text, and a notebook shows it in colour.

    A window is the tokens of one pass through the text encoder, which for CLIP is up to 75. If the encoders read the
    prompt differently, the counts and the stretches are those of the one in which the most triggers fire.

    Attributes:
        prompt: The prompt as it was typed.
        fired: A `Firing` for each use of a trigger, in any encoder, in the order of the text.
        tokens: How many tokens and vectors the prompt has, without start, end and padding tokens.
        windows: How many windows they fill.
        dropped: How many tokens do not fit, and reach no other encoder either.
        refused: Whether encoding the prompt would raise an error, because it does not fit the model's only window.
        stretches: For each window, its contents as a `Stretch` for each trigger and each run of equal weight.
        pinned: The prompt with each registry reference as `<name@version>`, so that it means the same later.

    Example:
        >>> report = pipe.load_textual_inversion_embeddings("EasyNegative.safetensors")
        >>> pipe.use_prompt_syntax("a1111")
        >>> explanation = pipe.explain_prompt("(EasyNegative:0.8) BREAK red")
        >>> explanation.windows, [(use.trigger, use.vectors, use.weight) for use in explanation.fired]
        (2, [('EasyNegative', 8, 0.8)])
    """

    prompt: str
    fired: tuple[Firing, ...]
    tokens: int
    windows: int
    dropped: int
    refused: bool
    stretches: tuple[tuple[Stretch, ...], ...]
    pinned: str

    def _summary(self) -> str:
        summary = f"{self.tokens} tokens in {self.windows} window{'s' * (self.windows > 1)}"
        if self.refused:
            return f"{summary}. Encoding it is an error: it does not fit the model's only window."
        summary += f"; the last {self.dropped} are cut off" if self.dropped else ""
        return summary + ("." if self.fired else "; no trigger fires.")

    def _lines(self) -> list[str]:
        return [
            f"{use.trigger}: {use.vectors} vector{'s' * (use.vectors > 1)} from position {use.position} of "
            f"window {use.window}{f' at weight {use.weight:.3g}' * (use.weight != 1)} "
            f"(characters {use.start} to {use.end})"
            for use in self.fired
        ]

    def _has_structure(self) -> bool:
        return self.windows > 1 or any(part.weight != 1 for part in self.stretches[0])

    def __repr__(self) -> str:
        windows = [
            f"window {number}: "
            + " ".join(part.text if part.weight == 1 else f"({part.text}:{part.weight:.3g})" for part in own)
            for number, own in enumerate(self.stretches if self._has_structure() else (), 1)
        ]
        return "\n  ".join(map(_printable, [f"{self.prompt!r}", self._summary(), *windows, *self._lines()]))

    def _repr_html_(self) -> str:
        text, position = "", 0
        for use in self.fired:
            before, trigger = self.prompt[position : use.start], self.prompt[use.start : use.end]
            text += f"{escape(before)}<mark>{escape(trigger)}</mark>"
            position = use.end
        text += escape(self.prompt[position:])
        border = "border: 1px solid #888; padding: 0.3em; margin: 0.3em 0"
        windows = "".join(f'<li style="{border}">{" ".join(map(_html, own))}</li>' for own in self.stretches)
        items = "".join(f"<li>{escape(line)}</li>" for line in self._lines())
        structure = f"<ol>{windows}</ol>" if self._has_structure() else ""
        return f"<p><code>{text}</code></p><p>{escape(self._summary())}</p>{structure}<ul>{items}</ul>"


def _printable(line: str) -> str:
    """Escape control characters. Triggers come from files, and a terminal would obey such characters in one."""
    return re.sub(r"[^ -~]", lambda match: match[0] if match[0].isprintable() else ascii(match[0])[1:-1], line)


def _html(part: Stretch) -> str:
    """Show a stretch in orange for a weight above 1 and in blue for one below, deeper with its distance from 1."""
    text = f"<b>{escape(part.text)}</b>" if part.is_trigger else escape(part.text)
    if part.weight == 1:
        return text
    colour, depth = "230, 130, 0" if part.weight > 1 else "0, 120, 230", min(0.6, 0.15 + abs(part.weight - 1))
    return f'<span style="background: rgba({colour}, {depth:.2f})">{text}<sub>{part.weight:.3g}</sub></span>'


def explain(recipe: Recipe, readers: Sequence[PromptReader], prompt: str, *, cuts_plain_text: bool) -> Explanation:
    """Plan a prompt and describe the result.

    `cuts_plain_text` says that a prompt with no trigger and no syntax goes to diffusers, which cuts it to one window.
    """
    is_cut = cuts_plain_text and not any(reader.is_needed for reader in readers)
    recipe = replace(recipe, many_windows=False) if is_cut else recipe
    plans = plan_together(recipe, readers, [prompt] * len(readers))
    refused = False
    if not recipe.many_windows and not is_cut:
        try:
            refuse_loss(readers, plans)
        except BadValueError:
            refused = True
    # Encoders can differ in what they fire. Of those that fire the most, the first whose states are read is shown.
    reader, plan = max(
        zip(readers, plans, strict=True),
        key=lambda pair: (sum(bool(use.rows) for use in pair[1].uses), bool(pair[0].role.states) and not is_cut),
    )
    dropped = len(plan.past(reader.room)) if is_cut or refused else 0
    fired = {use.start: use for own in (*(other for other in plans if other is not plan), plan) for use in _fired(own)}
    stretches = _stretches(plan, reader)
    return Explanation(
        plan.text,
        tuple(fired[start] for start in sorted(fired)),
        plan.tokens,
        len(plan.windows),
        dropped,
        refused,
        stretches,
        _pinned(plan),
    )


def _fired(plan: Plan) -> tuple[Firing, ...]:
    vectors = {token for use in plan.uses for token in use.ids}
    places = [
        (number, position, window.weights[position - 1])
        for number, window in enumerate(plan.windows, 1)
        for position, token in enumerate(window.ids, 1)
        if token in vectors
    ]
    fired, used = [], 0
    for use in (use for use in plan.uses if use.rows):
        fired.append(Firing(use.entry.trigger, use.start, use.end, len(use.rows), *places[used], use.entry.embedding))
        used += len(use.rows)
    return tuple(fired)


def _stretches(plan: Plan, reader: PromptReader) -> tuple[tuple[Stretch, ...], ...]:
    triggers = {token: use.entry.trigger for use in plan.uses for token in use.ids}
    return tuple(
        tuple(
            Stretch(trigger or reader.words.text([token for token, _ in tokens]), weight, trigger is not None)
            for (trigger, weight), tokens in groupby(
                zip(*window, strict=True), lambda pair: (triggers.get(pair[0]), pair[1])
            )
        )
        for window in plan.windows
    )


def _pinned(plan: Plan) -> str:
    """Write each registry reference in the prompt as `<name@version>`.

    Only a reference's entry has a `spelling`, and that entry's trigger is already in this form.
    """
    text = plan.text
    for use in reversed(plan.uses):
        if use.entry.spelling:
            text = text[: use.start] + use.entry.trigger + text[use.end :]
    return text
