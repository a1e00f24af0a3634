"""Finds the triggers in a call's texts, and runs the planned windows through the pipeline's text encoders."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from ti_loader.errors import BadValueError
from ti_loader.pipeline import changes, expansion, patches
from ti_loader.pipeline.slots import Slot
from ti_loader.pipeline.text_encoders import execution_device, trunk
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.prompts import calls
from ti_loader.prompts.calls import EMPTY, Batch, PromptReader
from ti_loader.prompts.conditioning import EncodedWindows
from ti_loader.prompts.lexicon import Use
from ti_loader.prompts.plan import check_text
from ti_loader.prompts.recipes import SD
from ti_loader.prompts.syntax import NO_SYNTAX, Syntax, located
from ti_loader.registry import Version

MAX_BATCH = 64  # The most windows in one pass of an encoder.


class EncoderOutput(Protocol):
    """The part of a text encoder's output that holds its states. The pooled vector's name depends on the encoder."""

    last_hidden_state: torch.Tensor
    hidden_states: tuple[torch.Tensor, ...]


def readers_for(
    slots: Sequence[Slot],
    texts: Iterable[str],
    versions: dict[str, Version],
    *,
    syntax: Syntax | None = None,
    t5_length: int | None = None,
) -> list[PromptReader]:
    """Find the triggers in these texts, and return a `PromptReader` with the findings for each slot.

    All slots see what was loaded at one moment, and the same version of each registry reference. Those versions are
    recorded in `versions`. The syntax is by default the one that was chosen for the pipeline.
    """
    given = {text: expansion.typed(text) for text in texts}
    syntax = syntax or (slots[0].vocabulary.syntax if slots else NO_SYNTAX)
    for text in given if syntax.name else ():
        check_text(text)
    with LOCK:
        found = [
            {text: slot.vocabulary.find(syntax.unescaped(typed)) for text, typed in given.items()} for slot in slots
        ]
    readers = []
    for slot, loaded in zip(slots, found, strict=True):
        own = slot.vocabulary
        uses = {
            text: expansion.carried_uses(text, own) or _resolved_uses(given[text], syntax, uses, slot, versions)
            for text, uses in loaded.items()
        }
        length = t5_length if t5_length and slot.role.kind == "t5" else slot.tokenizer.model_max_length
        readers.append(PromptReader(slot.role, slot.words, length, syntax, uses, given))
    _refuse_partly_loaded([reader for reader in readers if reader.role.kind != "t5"])
    return readers


def _resolved_uses(text: str, syntax: Syntax, loaded: list[Use], slot: Slot, versions: dict[str, Version]) -> list[Use]:
    """Add a text's registry references to the loaded triggers, and place them all in the text as it was typed."""
    own, words = slot.vocabulary, slot.words
    uses = own.resolve(syntax.unescaped(text), loaded, words, versions)
    return located(text, syntax, uses, lambda other: own.resolve(other, own.find(other), words, versions))


def _refuse_partly_loaded(readers: Sequence[PromptReader]) -> None:
    """Refuse an embedding for two CLIP encoders if only one of them has it.

    This happens when a refiner loads or unloads one, because it shares only the base pipeline's second tokenizer.
    """
    for reader in readers if len(readers) > 1 else ():
        for text, uses in reader.uses.items():
            wholes = {use.start: whole for use in uses if (whole := use.entry.embedding) and len(whole.vectors) > 1}
            for other in readers if wholes else ():
                theirs = {use.start: use.entry.embedding for use in other.uses[text]}
                for start, whole in wholes.items():
                    if theirs.get(start) is not whole and theirs.get(start) != whole:
                        raise BadValueError(
                            f"{whole.label} is in only one of this pipeline's text encoders, because another "
                            "pipeline shares that one. Load it again through this pipeline, in place of that one."
                        )


def check_clip_skip(slots: Sequence[Slot], clip_skip: object) -> None:
    """Refuse a `clip_skip` that is out of range for these slots' CLIP encoders."""
    clips = [slot for slot in slots if slot.role.kind != "t5"]
    calls.check_clip_skip(clip_skip, {slot.role: slot.encoder.config.num_hidden_layers for slot in clips})


def inputs_of(slot: Slot, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch's ids and attention mask. The encoder accepts its private ids for as long as the batch is alive."""
    for entry in {use.entry for plan in batch.plans for use in plan.uses if use.entry.vectors is not None}:
        slot.table.lend(entry)
    ids, mask = batch.framed()
    return torch.from_numpy(ids), torch.from_numpy(mask)


def run(slot: Slot, encoder: Callable[..., EncoderOutput], batch: Batch) -> EncodedWindows:
    """Encode each of a batch's windows. `encoder` is the pipeline's own component, which may be compiled."""
    if batch.side != EMPTY or _needs_gradients(slot) or not (weights := changes.fingerprint(slot.encoder)):
        return _run(slot, encoder, batch)
    # The empty prompt gives the same states for as long as the encoder stays as it is.
    rows = slot.weight[[*slot.words.start, slot.words.end, slot.words.pad]].tolist()
    device = execution_device(slot.encoder)
    state = (
        weights,
        patches.call_id(slot.encoder),
        rows,
        device,
        torch.is_autocast_enabled(device.type),
        torch.is_inference_mode_enabled(),
    )
    cache, key = slot.vocabulary.empty_prompt, (batch.left_out, batch.reader.length)
    result: EncodedWindows = cache.fetched(
        key, lambda _: (state, _run(slot, encoder, batch)), lambda old: old[0] == state
    )[1]
    return result


def _needs_gradients(slot: Slot) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in slot.encoder.parameters())


def _run(slot: Slot, encoder: Callable[..., EncoderOutput], batch: Batch) -> EncodedWindows:
    ids, mask = (tensor.to(execution_device(slot.encoder)).split(MAX_BATCH) for tensor in inputs_of(slot, batch))
    parts = [read(slot, encoder, *inputs, batch.left_out) for inputs in zip(ids, mask, strict=True)]
    if len(parts) == 1:
        return parts[0]
    return EncodedWindows(*(None if own[0] is None else torch.cat(own) for own in zip(*parts, strict=True)))


def is_masked(slot: Slot) -> bool:
    """Whether the encoder gets an attention mask."""
    return slot.role.is_masked(vars(slot.encoder.config))


def read(
    slot: Slot, encoder: Callable[..., EncoderOutput], ids: torch.Tensor, mask: torch.Tensor | None, left_out: int
) -> EncodedWindows:
    """Run `[B, S]` ids through an encoder, and return the states and the pooled vector that its role needs.

    The states are taken before the last `left_out` layers.
    """
    role = slot.role
    # These are the arguments that the stock methods pass, since a wrapper around the encoder may take no others.
    options: dict[str, object] = {"attention_mask": mask if is_masked(slot) else None} if slot.recipe is SD else {}
    output = encoder(ids, **options | ({"output_hidden_states": True} if left_out else {}))
    states = None
    if role.states:
        states = output.hidden_states[-1 - left_out] if left_out else output.last_hidden_state
    if role.states == "last" and left_out:
        states = trunk(slot.encoder).final_layer_norm(states)
    return EncodedWindows(states, getattr(output, role.pooled) if role.pooled else None)
