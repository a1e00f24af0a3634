"""Prepares a call with a trigger for a pipeline that has no recipe.

Such a pipeline runs its own `encode_prompt`, and its tokenizers expand the triggers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ti_loader.errors import BadValueError
from ti_loader.pipeline import expansion, per_request
from ti_loader.pipeline.slots import Slot
from ti_loader.pipeline.vocabulary import Vocabulary
from ti_loader.prompts import calls
from ti_loader.prompts.calls import PromptReader
from ti_loader.prompts.lexicon import Use, new_private_id, split


def prepare_call[T](
    pipe: T, slots: Sequence[Slot], readers: Sequence[PromptReader], arguments: dict[str, Any]
) -> tuple[T, dict[str, Any]]:
    """Return the pipeline and the arguments to give to the stock method. Refuse a text that the method would cut."""
    if readers[0].syntax.tool:
        raise syntax_refusal(pipe, readers[0].syntax.name)
    for reader in readers:
        if reader.role.kind != "t5" or "max_sequence_length" in arguments:
            for text in reader.uses:
                calls.refuse_loss([reader], [reader.plan(text, many_windows=False)])
    if [slot.role.kind for slot in slots] != ["t5"]:
        return pipe, arguments
    # Pipelines such as PixArt clean a prompt of anything like an HTML tag, a number or an address. So for this call
    # each use of a trigger is spelt as a word of plain letters, which survives that.
    tenant = per_request.tenant_of(pipe, slots)
    vocabulary = Vocabulary.of(getattr(tenant, slots[0].tokenizer_name))

    def spelt(text: str) -> str:
        pieces = split(expansion.typed(text), readers[0].uses.get(text, ()))
        return "".join(piece if isinstance(piece, str) else f" {_word_for(piece, vocabulary)} " for piece in pieces)

    return tenant, {name: expansion.each_text(value, spelt) for name, value in arguments.items()}


def _word_for(use: Use, vocabulary: Vocabulary) -> str:
    """Add a random word of letters to the vocabulary as a trigger for this use's vectors, and return the word."""
    entry, number = use.entry, new_private_id()
    if entry.vectors is None:
        return entry.trigger
    word = "".join(chr(ord("a") + int(digit)) for digit in str(number))
    vectors = entry.vectors[list(use.rows)]
    vocabulary.lexicon.add(
        replace(entry, key=word, vectors=vectors, aliases=(), row_triggers=(), table_ids=(), private_id=number)
    )
    return word


def syntax_refusal(pipe: object, syntax: str | None) -> BadValueError:
    """The error for choosing a syntax with weights on a pipeline that cannot apply them."""
    return BadValueError(
        f"The syntax {syntax!r} needs an SD 1.x, SD 2.x, SDXL, SD3 or Flux pipeline that encodes prompts as "
        f"diffusers does, and this {type(pipe).__name__} is not one. Choose 'plain' or no syntax for it."
    )
