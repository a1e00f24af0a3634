"""Plans all the prompts of one pipeline call for every encoder, and checks them before any encoder runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ti_loader.errors import BadValueError
from ti_loader.prompts.lexicon import Use
from ti_loader.prompts.plan import MAX_WINDOWS, Plan, Window, plan_prompt
from ti_loader.prompts.recipes import Recipe, Role
from ti_loader.prompts.syntax import Syntax
from ti_loader.prompts.words import Words

POSITIVE, NEGATIVE = "", "negative_"  # The two sides of a call, as prefixes of diffusers' argument names.
EMPTY = "empty"  # A third side that holds only the empty prompt, from which ComfyUI's weights are measured.


class PromptReader(NamedTuple):
    """How one text encoder reads the prompts of a call: its tokenizer, its syntax and the triggers that it finds.

    Attributes:
        role: What the encoder does in the pipeline.
        words: Its tokenizer for plain text.
        length: How many positions its windows have, including the start and end tokens.
        syntax: The rules by which markup is read.
        uses: The triggers that it finds in each text of the call.
        typed: Each text as it was typed. That differs from the text if the tokenizer has replaced its triggers since.
        max_windows: The most windows that one prompt may take.
    """

    role: Role
    words: Words
    length: int
    syntax: Syntax
    uses: Mapping[str, Sequence[Use]]
    typed: Mapping[str, str]
    max_windows: int = MAX_WINDOWS

    @property
    def is_needed(self) -> bool:
        """Whether the call needs a plan. One with no trigger and no syntax is left to the stock pipeline."""
        return self.syntax.name is not None or any(self.uses.values())

    @property
    def room(self) -> int:
        """How many tokens and vectors fit into one window."""
        return self.words.room(self.length)

    def plan(self, text: str, *, many_windows: bool) -> Plan:
        """Plan one text. Without `many_windows`, it is not cut to the size of a window, and the caller checks it."""
        return plan_prompt(
            self.typed.get(text, text),
            self.uses[text] if text else (),
            self.syntax,
            self.words,
            self.room if many_windows else None,
            self.max_windows,
        )


@dataclass(frozen=True)
class Batch:
    """The windows that one encoder must run for one side of a call.

    Attributes:
        side: `POSITIVE`, `NEGATIVE` or `EMPTY`.
        reader: The encoder's reader.
        plans: The plan of each prompt.
        windows: Each distinct window once.
        order: For each prompt, its indexes into `windows`, repeated until all prompts of the call are equally long.
        left_out: How many of the encoder's last layers are skipped when its states are read.
    """

    side: str
    reader: PromptReader
    plans: Sequence[Plan]
    windows: Sequence[Window]
    order: Sequence[Sequence[int]]
    left_out: int

    @property
    def weighted_rows(self) -> list[int]:
        """The indexes of the windows whose states a weight changes."""
        is_read = self.reader.role.states is not None and self.reader.syntax.tool is not None
        return [row for row, window in enumerate(self.windows) if set(window.weights) - {1.0}] if is_read else []

    def framed(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the windows as rows of ids, with start, end and padding tokens, and their attention mask."""
        return self.reader.words.framed([window.ids for window in self.windows], self.reader.length)


@dataclass(frozen=True)
class Call:
    """A planned call: the batches to run, and the number of windows that every prompt has once it is repeated."""

    batches: Sequence[Batch]
    windows: int


def texts_of(value: object, name: str, count: int | None = None) -> list[str]:
    """Return the argument called `name` as a list of texts.

    With `count`, a list must have that many texts, and a single text is repeated that often.
    """
    texts = [value] * (count or 1) if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise BadValueError(f"{name} must be text, or a list of texts that is not empty.")
    if count is not None and len(texts) != count:
        raise BadValueError(f"Give one {name.replace('_', ' ')} for all, or one for each of the {count} prompts.")
    return list(texts)


def check_clip_skip(clip_skip: object, layers: Mapping[Role, int]) -> None:
    """Refuse a `clip_skip` that goes back past the first layer. `layers` tells how many each CLIP encoder has."""
    if clip_skip is None:
        return
    depths = [count - role.layers_left_out(0) for role, count in layers.items() if role.states]
    if depths and (type(clip_skip) is not int or not 0 <= clip_skip <= min(depths)):
        raise BadValueError(f"clip_skip is {clip_skip!r:.60}. Give 0 to {min(depths)}, or leave it out.")


def plan_call(
    recipe: Recipe,
    readers: Sequence[PromptReader],
    sides: Mapping[str, Sequence[Sequence[str]]],
    *,
    clip_skip: int | None = None,
    given: Sequence[int] = (),
) -> Call:
    """Plan a call, or refuse it if it would lose text or a vector.

    Args:
        recipe: The family of the model.
        readers: A reader for each of its encoders.
        sides: For each side that needs encoding, the texts of each reader.
        clip_skip: As in diffusers, which applies it to the positive side only.
        given: The lengths of any states that the caller passed in, such as `prompt_embeds`. The planned prompts are
            repeated to match them.
    """
    planned = {}
    for side, texts in sides.items():
        prompts = list(zip(*texts, strict=True))
        known = {prompt: plan_together(recipe, readers, prompt) for prompt in dict.fromkeys(prompts)}
        planned[side] = [known[prompt] for prompt in prompts]
    every = [plans for prompts in planned.values() for plans in prompts]
    if not recipe.many_windows:
        for plans in every:
            refuse_loss(readers, plans)
    counts = {len(plan.windows) for plans in every for plan in plans}
    count = common_count(counts, given, readers[0].length) if recipe.many_windows else 1
    batches = [
        _batch(side, reader, [plans[index] for plans in prompts], count, None if side == NEGATIVE else clip_skip)
        for side, prompts in planned.items()
        for index, reader in enumerate(readers)
    ]
    empty = {
        (batch.reader.role, batch.left_out): Batch(EMPTY, batch.reader, (), [Window()], (), batch.left_out)
        for batch in batches
        if batch.reader.syntax.weighting == "from empty" and batch.weighted_rows
    }
    return Call([*batches, *empty.values()], count)


def plan_together(recipe: Recipe, readers: Sequence[PromptReader], texts: Sequence[str]) -> list[Plan]:
    """Plan one prompt for each reader, given the text that each of them reads.

    SDXL's two tokenizers can cut one text into different numbers of windows. The plan with fewer gets empty windows at
    its end, so that the windows whose states are joined hold the same words.
    """
    plans = [reader.plan(text, many_windows=recipe.many_windows) for reader, text in zip(readers, texts, strict=True)]
    padded = []
    for plan in plans:
        missing = max(len(other.windows) for other in plans if other.text == plan.text) - len(plan.windows)
        missing *= recipe.many_windows
        padded.append(Plan(plan.text, plan.uses, [*plan.windows, *[Window()] * missing]) if missing else plan)
    return padded


def refuse_loss(readers: Sequence[PromptReader], plans: Sequence[Plan]) -> None:
    """For a model with one window, refuse a prompt if a vector does not fit or no encoder reads all of a text."""
    pairs = list(zip(readers, plans, strict=True))
    for reader, plan in pairs:
        cut = set(plan.past(reader.room))
        if losing := [use for use in plan.uses if cut and not cut.isdisjoint(use.ids)]:
            if len(plan.windows) > 1 and len(plan.windows[0].ids) <= reader.room:
                raise BadValueError(
                    f"CLIP has one window here, and stops at BREAK, so it would not read {losing[0].entry.trigger!r}. "
                    "Put the trigger before BREAK, or leave BREAK out."
                )
            vectors = {token for use in losing for token in use.ids}
            lost = sum(token in vectors for token in plan.past(reader.room))
            raise vectors_lost(lost, losing, reader.length)
    whole = {plan.text for reader, plan in pairs if not plan.past(reader.room)}
    for text in (plan.text for plan in plans if plan.text not in whole):
        sizes = [
            f"{plan.tokens} tokens for {r.role.name}, which takes {r.room}" for r, plan in pairs if plan.text == text
        ]
        way_out = ", or give it to T5 with a max_sequence_length that holds it" * any(
            r.role.kind == "t5" for r in readers
        )
        raise BadValueError(
            f"No encoder has room for all of the prompt {text!r:.60}: it has {', and '.join(sizes)}. This kind of "
            f"pipeline has one window, and a call with a trigger or a syntax drops no text. "
            f"Shorten the prompt{way_out}."
        )


def vectors_lost(count: int, uses: Sequence[Use], length: int) -> BadValueError:
    """Make the error for a prompt that would lose `count` vectors if it were cut at `length` tokens."""
    names = ", ".join(dict.fromkeys(repr(use.entry.trigger) for use in uses))
    return BadValueError(
        f"Cutting the prompt at {length} tokens would drop {count} of the vectors of {names}. Shorten it or "
        "move the trigger forward. SD 1.x, 2.x and SDXL pipelines take long prompts whole after "
        "ti_loader.attach(pipe); SD3 and Flux have one CLIP window, so give the long text to T5 alone."
    )


def common_count(counts: set[int], given: Sequence[int], length: int) -> int:
    """Return the smallest number of windows that every prompt fills by being repeated a whole number of times.

    Prompts are repeated and not padded, because cross-attention gives the same result for repeated states, while empty
    windows would draw some of the attention and change the picture.
    """
    count = math.lcm(*(windows * length for windows in counts), *given) // length
    if count > MAX_WINDOWS:
        sizes = " and ".join(map(str, sorted(counts))) + " windows"
        sizes += "".join(f", beside given states of {positions} positions" for positions in given)
        raise BadValueError(
            f"The prompts of this call take {sizes}. Repeating them to one length takes {count} windows, and the "
            f"limit is {MAX_WINDOWS}. Shorten the longest, or draw the prompts in separate calls."
        )
    return count


def _batch(side: str, reader: PromptReader, plans: Sequence[Plan], count: int, clip_skip: int | None) -> Batch:
    indexes: dict[Window, int] = {}
    order = [
        [indexes.setdefault(window, len(indexes)) for window in plan.windows[:count]]
        * max(1, count // len(plan.windows))
        for plan in plans
    ]
    return Batch(side, reader, plans, list(indexes), order, reader.role.layers_left_out(clip_skip))
