"""Carries out `use_prompt_syntax` and `explain_prompt`."""

from dataclasses import replace

from ti_loader.errors import BadValueError
from ti_loader.pipeline import encoding, reading, without_recipe, wrappers
from ti_loader.pipeline.slots import require_slots
from ti_loader.prompts import explanation
from ti_loader.prompts.recipes import Recipe
from ti_loader.prompts.syntax import syntax_named


def _follows(pipe: object, recipe: Recipe) -> bool:
    return any(encoding.follows(pipe, method, recipe) for method in wrappers.stock_methods(pipe))


def use_syntax(pipe: object, name: str | None, *, standalone: bool = False) -> None:
    """Set the syntax of a pipeline's prompts. A `standalone` encoder, unlike a pipeline, can take any syntax."""
    syntax, slots = syntax_named(name), require_slots(pipe)
    if syntax.tool and not standalone and not _follows(pipe, slots[0].recipe):
        raise without_recipe.syntax_refusal(pipe, name)
    for slot in slots:
        slot.vocabulary.syntax = syntax


def explain(pipe: object, prompt: str, *, standalone: bool = False) -> explanation.Explanation:
    """Plan a prompt and describe the plan, without encoding it.

    A `standalone` encoder, such as `OnnxPromptEncoder`, has no stock method to fall back on. So it plans every prompt
    by its recipe, even one with no trigger.
    """
    if not isinstance(prompt, str):
        raise BadValueError(f"explain_prompt takes one prompt as text, not a {type(prompt).__name__}.")
    slots = require_slots(pipe)
    recipe = slots[0].recipe
    if not standalone and not _follows(pipe, recipe):
        recipe = replace(recipe, many_windows=False)
    lengths = filter(None, map(encoding.t5_length_of, wrappers.stock_methods(pipe)))
    readers = reading.readers_for(slots, [prompt], {}, t5_length=next(lengths, None))
    return explanation.explain(recipe, readers, prompt, cuts_plain_text=not standalone)
