"""Turns texts with triggers into token ids through transformers' tokenizer, and those ids back into text.

This serves whatever calls the tokenizer itself: compel, datasets, and pipelines that have no recipe. A pipeline with a
recipe is encoded from a plan instead. A *reserved token* is an added token that only holds the id of one of ti_loader's
rows, and a *use* is one occurrence of a trigger in a text.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from tokenizers import Encoding
from transformers import BatchEncoding

from ti_loader.errors import BadValueError
from ti_loader.pipeline import patches
from ti_loader.pipeline.text_encoders import TextTokenizer
from ti_loader.pipeline.vocabulary import LOCK, Vocabulary, words_of
from ti_loader.prompts.calls import vectors_lost
from ti_loader.prompts.lexicon import FIRST_PRIVATE_ID, Entry, Use, split
from ti_loader.prompts.syntax import has_markup
from ti_loader.prompts.words import RESERVED, reserved_token

# What a tokenizer takes: one text, or lists and pairs of texts.
type Texts = str | Sequence[Texts]


class ExpandedText(str):
    """A text in which each trigger has been replaced by its reserved tokens.

    The characters are only for display. The tokenizer reads the attributes, so a plain `str` with the same characters
    reaches no vector.

    Attributes:
        original: The text as it was typed.
        uses: The triggers that were found in it.
        vocabulary: The vocabulary that found them.
    """

    original: str
    uses: list[Use]
    vocabulary: Vocabulary

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.original,)


def typed(text: str) -> str:
    """The text as the user typed it, before any expansion."""
    return text.original if isinstance(text, ExpandedText) else text


def carried_uses(text: str, vocabulary: Vocabulary) -> list[Use] | None:
    """The uses that a text carries, if it was expanded with this vocabulary."""
    return text.uses if isinstance(text, ExpandedText) and text.vocabulary is vocabulary else None


def uses_in(text: str, tokenizer: TextTokenizer, shuffle: bool, proportion: float) -> list[Use]:
    """Find the triggers in a text. Each keeps its first `1 + floor(N * proportion)` rows, shuffled if asked."""
    vocabulary = Vocabulary.of(tokenizer)
    uses = carried_uses(text, vocabulary)
    if uses is None:
        uses = vocabulary.resolve(typed(text), vocabulary.find(typed(text)), words_of(tokenizer), {})
    if not shuffle and proportion == 1:
        return uses
    if not isinstance(proportion, int | float) or not 0 <= proportion <= 1:
        raise BadValueError(f"prop_tokens_to_load is {proportion!r}. Pass a number from 0 to 1.")
    sampled = []
    for use in uses:
        rows = list(use.rows[: 1 + math.floor(len(use.rows) * proportion)])
        if shuffle:
            random.shuffle(rows)
        sampled.append(Use(use.start, use.end, use.key, use.entry, rows))
    return sampled


def expand(text: str, uses: list[Use], vocabulary: Vocabulary) -> ExpandedText:
    """Replace each of these uses of a trigger by its reserved tokens."""
    pieces = [
        _without_reserved_tokens(piece)
        if isinstance(piece, str)
        else " ".join(map(reserved_token, vocabulary.ids_of(*piece[3:])))
        for piece in split(typed(text), uses)
    ]
    expanded = ExpandedText("".join(pieces))
    expanded.original, expanded.uses, expanded.vocabulary = typed(text), uses, vocabulary
    return expanded


def _without_reserved_tokens(text: str) -> str:
    """Lower the case of any reserved token that was typed, so that the tokenizer reads it as ordinary text."""
    return text.replace(RESERVED, RESERVED.lower())


def each_text[T](value: T, change: Callable[[str], str]) -> T:
    """Apply `change` to a string, or to every string in nested lists and tuples. Other values stay as they are."""
    if isinstance(value, list | tuple):
        return cast(T, type(value)(each_text(item, change) for item in value))
    return cast(T, change(value)) if isinstance(value, str) else value


class TokenizerCall:
    """The state of one call of a tokenizer, which gives each trigger one id for each of its vectors.

    Before the stock tokenizer runs, each vector is written as the reserved token of its row. A vector that goes by a
    private id has no such token. It is written as a special token, the *stand-in*, whose id is replaced afterwards.
    """

    def __init__(self, tokenizer: TextTokenizer, shuffle: bool, proportion: float) -> None:
        self.tokenizer, self.sampling = tokenizer, (shuffle, proportion)
        self.vocabulary = Vocabulary.of(tokenizer)
        self.stand_in: str = tokenizer.special_tokens_map.get("bos_token") or tokenizer.eos_token
        self.uses: list[Use] = []

    def run(
        self, stock: Callable[..., BatchEncoding], text: Texts | None, pair: Texts | None, options: dict[str, Any]
    ) -> BatchEncoding:
        """Call the stock `__call__`, and check that every vector came out of it."""
        wanted: list[list[int]] = [[], []]
        texts = [each_text(value, partial(self._spelt, ids)) for value, ids in zip((text, pair), wanted, strict=True)]
        if options.get("return_tensors") and options.get("truncation"):
            each_text(text, self._refuse_markup)
        if not self.uses:
            with LOCK:
                return stock(*texts, **options)
        with LOCK:
            result = stock(*texts, **options)
        encodings, ids = result.encodings or [], result["input_ids"]
        rows = [ids] if isinstance(ids, list) and not (ids and isinstance(ids[0], list)) else ids
        lost = self._put_ids(rows, encodings, wanted if pair else wanted[:1])
        limit = options.get("max_length") or self.tokenizer.model_max_length
        if options.get("return_overflowing_tokens"):  # Nothing is cut, but `stride` repeats tokens.
            lost *= any(token >= FIRST_PRIVATE_ID for own in wanted for token in own)
        elif any(_length(encoding) >= limit for encoding in encodings):
            self._refuse_cut(stock, texts, options, lost, limit)
            lost = 0
        if lost:
            raise BadValueError(
                f"The tokens of {self.uses[0].entry.trigger!r} did not come out of the tokenizer as they went in. "
                "Call it without split_special_tokens and stride, or else report this with your transformers version."
            )
        vars(result)["uses"] = self.uses  # The ids keep their meaning for as long as their entries are alive.
        return result

    def _refuse_markup(self, text: str) -> str:
        """Refuse a text with markup of the chosen syntax, because token ids alone cannot carry its weights."""
        if (syntax := self.vocabulary.syntax).tool and has_markup(text, self.vocabulary.find(text), syntax):
            raise BadValueError(
                f"The prompt {text!r:.60} has markup of the syntax {syntax.name!r}, which a tokenizer alone would read "
                "as text. If this is a pipeline's call, pass that pipeline to ti_loader.attach first."
            )
        return text

    def _spelt(self, wanted: list[int], text: str) -> str:
        """Write each of a text's vectors as a token, and append the ids that those tokens must get to `wanted`.

        A stand-in that the user typed is recorded as -1, so that it keeps its own id.
        """
        pieces = []
        for piece in split(typed(text), uses_in(text, self.tokenizer, *self.sampling)):
            if isinstance(piece, str):
                wanted += [-1] * piece.count(self.stand_in)
                pieces.append(_without_reserved_tokens(piece))
            else:
                self.uses.append(piece)
                wanted += (ids := self.vocabulary.ids_of(piece.entry, piece.rows))
                pieces += [self.stand_in if token >= FIRST_PRIVATE_ID else reserved_token(token) for token in ids]
        return "".join(pieces)

    def _put_ids(
        self, rows: Sequence[list[int]] | torch.Tensor, encodings: Sequence[Encoding], wanted: list[list[int]]
    ) -> int:
        """Replace the stand-ins in `rows` by private ids, and return how many vectors are missing or surplus."""
        stand_in = self.tokenizer.backend_tokenizer.token_to_id(self.stand_in)
        marks = {stand_in, *(token for ids in wanted for token in ids)}
        places: list[list[tuple[list[int] | torch.Tensor, int]]] = [[] for _ in wanted]
        for row, encoding in zip(rows, encodings, strict=True):
            for place, (token, sequence) in enumerate(zip(encoding.ids, encoding.sequence_ids, strict=True)):
                if token in marks and sequence is not None:
                    places[min(sequence, len(wanted) - 1)].append((row, place))
        for own, ids in zip(places, wanted, strict=True):
            for (row, place), token in zip(own, ids, strict=False):
                if token >= FIRST_PRIVATE_ID:
                    row[place] = token
        return sum(abs(len(ids) - len(own)) for own, ids in zip(places, wanted, strict=True))

    def _refuse_cut(
        self,
        stock: Callable[..., BatchEncoding],
        texts: list[Texts | None],
        options: dict[str, Any],
        lost: int,
        limit: int,
    ) -> None:
        """Refuse truncation that drops a vector, or that drops any text when tensors for an encoder are asked for."""
        if lost and not patches.is_compel_pooling():
            raise vectors_lost(lost, self.uses, limit)
        if (
            options.get("return_tensors")
            and options.get("truncation")
            and any(use.entry.embedding for use in self.uses)
        ):
            with LOCK:
                whole = stock(
                    *texts,
                    **options | {"return_tensors": None, "truncation": False, "max_length": None, "padding": False},
                )
            if (longest := max(map(_length, whole.encodings or []))) > limit:
                raise BadValueError(
                    f"A prompt has {longest} tokens, and cutting it at {limit} would drop text from a call that holds "
                    f"{self.uses[0].entry.trigger!r}. SD 1.x, 2.x and SDXL pipelines take long prompts whole after "
                    "ti_loader.attach(pipe). For any other, shorten the prompt."
                )


def _length(encoding: Encoding) -> int:
    return sum(encoding.attention_mask)


def collapse(ids: Sequence[int], vocabulary: Vocabulary) -> Iterator[str | list[int]]:
    """Yield each use of a trigger as its text, and the runs of other ids between them."""
    runs: list[tuple[Entry | None, list[int]]] = []
    for token in ids:
        entry, row = vocabulary.owner(token) or (None, token)
        if not runs or entry is not runs[-1][0] or (entry and row in runs[-1][1]):
            runs.append((entry, []))
        runs[-1][1].append(row)
    for entry, run in runs:
        if entry is None:
            yield [token for token in run if token < FIRST_PRIVATE_ID]
        elif entry.row_triggers and run != list(entry.rows):
            yield "".join(entry.row_triggers[row] for row in run)
        else:
            yield entry.trigger
