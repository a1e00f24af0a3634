"""Wraps a pipeline's `encode_prompt`, so that prompts with triggers or weights are encoded by ti_loader.

A call with no trigger and no syntax goes to the stock method untouched. Any other call is planned and encoded here. The
stock method then receives the finished tensors, just as if the user had passed `prompt_embeds`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch

from ti_loader.errors import BadValueError
from ti_loader.pipeline import patches, reading, without_recipe
from ti_loader.pipeline.lora_scales import lora_scaled, lora_scales_kept
from ti_loader.pipeline.slots import Slot, find_slots
from ti_loader.pipeline.text_encoders import Pipeline, execution_device
from ti_loader.prompts import calls
from ti_loader.prompts.calls import NEGATIVE, POSITIVE, PromptReader
from ti_loader.prompts.conditioning import conditioning
from ti_loader.prompts.recipes import FLUX, Recipe

Arguments = dict[str, Any]  # The arguments of a stock method by name. Each pipeline class has its own set.

# A stock method follows a recipe if its arguments, apart from those in `_COMMON`, are exactly that recipe's.
_TEXTS = {
    "sd": ("prompt",),
    "sdxl": ("prompt", "prompt_2"),
    "sd3": ("prompt", "prompt_2", "prompt_3"),
    "flux": ("prompt", "prompt_2"),
}
_GUIDANCE = ("do_classifier_free_guidance", "prepare_unconditional_embeds")
_COPIES = ("num_images_per_prompt", "num_videos_per_prompt")
_COMMON = {"device", "lora_scale", "clip_skip", "max_sequence_length", *_GUIDANCE, *_COPIES}
_signature = cache(inspect.signature)


def follows(pipe: object, method: Callable[..., object], recipe: Recipe) -> bool:
    """Whether a stock method computes the conditioning that this recipe describes, and also accepts it as tensors."""
    steps = (getattr(type(pipe), name, None) for name in patches.ENCODE_STEPS)
    is_stock = all(step is None or step.__module__.startswith(("diffusers.", "ti_loader.")) for step in steps)
    return is_stock and _has_arguments_of(method, recipe)


@cache
def _has_arguments_of(method: Callable[..., object], recipe: Recipe) -> bool:
    names = list(_signature(method).parameters)[1:]
    own = {*_TEXTS.get(recipe.name, ()), "prompt_embeds"}
    own |= {"pooled_prompt_embeds"} if any(role.pooled for role in recipe.roles) else set()
    own |= {NEGATIVE + name for name in own} if set(names).intersection(_GUIDANCE) else set()
    return recipe.name in _TEXTS and names[:1] == ["prompt"] and set(names) - _COMMON == own


def t5_length_of(method: Callable[..., object]) -> int | None:
    """How many positions a stock method gives T5 by default."""
    parameter = _signature(method).parameters.get("max_sequence_length")
    return parameter.default if parameter and isinstance(parameter.default, int) else None


def wrap[R](stock: Callable[..., R]) -> Callable[..., R]:
    """Wrap a pipeline's `encode_prompt`, or that of a modular pipeline's block."""

    @wraps(stock)
    def encode_prompt(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
        return encode(stock, pipe, *args, **kwargs)

    return encode_prompt


def encode[R](stock: Callable[..., R], pipe: Pipeline, /, *args: Any, **kwargs: Any) -> R:
    """Call a stock `encode_prompt` with these arguments, and encode the prompts here if they need it."""
    return _encode(stock, pipe, _arguments(stock, pipe, args, kwargs))


def _arguments(method: Callable[..., object], pipe: Pipeline, args: Sequence[object], kwargs: Arguments) -> Arguments:
    """Every argument of a call but the pipeline, by name."""
    bound = _signature(method).bind(pipe, *args, **kwargs)
    bound.apply_defaults()
    named = list(bound.arguments.items())[1:]
    return {name: value for name, value in named if name != "kwargs"} | kwargs


def _encode[R](stock: Callable[..., R], pipe: Pipeline, arguments: Arguments, windows: int | None = None) -> R:
    """Carry out one call of `encode_prompt`.

    If `windows` is given, the call is planned even if it has no trigger, and its result has a multiple of that many
    windows.
    """
    slots = find_slots(pipe)
    readers = reading.readers_for(slots, _texts_in(arguments), {}, t5_length=arguments.get("max_sequence_length"))
    needs_plan = any(reader.is_needed for reader in readers)
    with lora_scales_kept(slots, arguments.get("lora_scale")):
        if slots and follows(pipe, stock, slots[0].recipe):
            given = [
                states.shape[1]
                for side in (POSITIVE, NEGATIVE)
                if (states := arguments.get(f"{side}prompt_embeds")) is not None
            ]
            given += [windows * readers[0].length] if windows else []
            is_long = slots[0].recipe.many_windows and max(given, default=0) > readers[0].length
            if needs_plan or windows or is_long:
                arguments = arguments | _encode_by_plan(pipe, slots, readers, arguments, given)
        elif needs_plan:
            pipe, arguments = without_recipe.prepare_call(pipe, slots, readers, arguments)
        if slots and slots[0].recipe.name == "sd" and arguments.get("clip_skip") is not None:
            pipe = patches.shallow_twin(pipe)
            vars(pipe)["text_encoder"] = patches.WithTextModel(pipe.text_encoder)
        return stock(pipe, **arguments)


def _texts_in(arguments: Arguments) -> list[str]:
    """Every string among a call's arguments. A method with no recipe may give its prompt arguments any names."""
    items: list[object] = []
    for name, value in arguments.items():
        if name != "device":
            items += (
                value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
            )
    return [item for item in items if isinstance(item, str)]


def _encode_by_plan(
    pipe: Pipeline, slots: Sequence[Slot], readers: Sequence[PromptReader], arguments: Arguments, given: Sequence[int]
) -> dict[str, torch.Tensor]:
    """Plan and encode a call's prompts, and return the tensors under the stock method's argument names.

    `given` holds the lengths of the states that the caller passed ready-made, which the new states must match.
    """
    recipe, sides = slots[0].recipe, _sides(pipe, readers, arguments)
    if not sides:
        return {}
    reading.check_clip_skip(slots, arguments.get("clip_skip"))
    call = calls.plan_call(recipe, readers, sides, clip_skip=arguments.get("clip_skip"), given=given)
    with lora_scaled(slots, arguments.get("lora_scale")):
        by_role = {slot.role: slot for slot in slots}
        results = [reading.run(by_role[b.reader.role], getattr(pipe, b.reader.role.name), b) for b in call.batches]
    device = arguments.get("device") or execution_device(slots[0].encoder)
    results = [type(result)(*(None if part is None else part.to(device) for part in result)) for result in results]
    tensors = {name: value for name, value in conditioning(call, results, torch).items() if arguments[name] is None}
    if not recipe.many_windows:
        return _finished_for_transformer(pipe, tensors, arguments, has_t5=slots[-1].role.kind == "t5")
    for name in (f"{side}prompt_embeds" for side in (POSITIVE, NEGATIVE)):
        if (states := arguments[name]) is not None:
            tensors[name] = states.repeat(1, call.windows * readers[0].length // states.shape[1], 1)
    return tensors


def _sides(pipe: Pipeline, readers: Sequence[PromptReader], arguments: Arguments) -> dict[str, list[list[str]]]:
    """For each side that needs encoding, the texts of each encoder. `prompt_2` falls back to `prompt`, and so on."""
    sides, given = {}, arguments["prompt_embeds"]
    count = len(calls.texts_of(arguments["prompt"], "prompt") if given is None else given)
    names = ["prompt", "prompt_2", "prompt_3"][: len(readers)]
    wanted = [POSITIVE] if given is None else []
    if any(map(arguments.get, _GUIDANCE)) and arguments[f"{NEGATIVE}prompt_embeds"] is None:
        is_blank = all(arguments[NEGATIVE + name] is None for name in names)
        wanted += [] if is_blank and pipe.config.get("force_zeros_for_empty_prompt") else [NEGATIVE]
    for side in wanted:
        first = arguments[f"{side}prompt"] or ""
        texts = [calls.texts_of(arguments[side + name] or first, side + name, count) for name in names]
        sides[side] = texts
        for name in (side + name for name in ["prompt_2", "prompt_3"][len(readers) - 1 :]):
            unread = set(_texts_in({name: arguments.get(name)})).difference(*texts)
            if any(reader.uses[text] for reader in readers for text in unread):
                raise BadValueError(
                    f"This pipeline has no text encoder that reads {name}, so its trigger would be lost. Leave it out."
                )
    return sides


def _finished_for_transformer(
    pipe: Pipeline, tensors: dict[str, torch.Tensor], arguments: Arguments, *, has_t5: bool
) -> dict[str, torch.Tensor]:
    """Pad the tensors and repeat them for each picture, because SD3 and Flux use given tensors as they are."""
    copies = next((arguments[name] for name in _COPIES if name in arguments), 1)
    for name, value in tensors.items():
        if not has_t5 and "pooled" not in name:  # SD3 without T5 reads zeros in its place.
            width = pipe.transformer.config.joint_attention_dim
            value = torch.nn.functional.pad(value, (0, width - value.shape[-1], 0, arguments["max_sequence_length"]))
        tensors[name] = value.repeat_interleave(copies, dim=0)
    return tensors


def wrap_free_noise[R](stock: Callable[..., R], stock_encode: Callable[..., object]) -> Callable[..., R]:
    """Wrap AnimateDiff's FreeNoise method, so that the states of all its prompts have the same length.

    That method encodes the frames' prompts and their negative prompts in two separate calls of `encode_prompt`.
    """

    @wraps(stock)
    def encode_frames(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
        arguments, slots = _arguments(stock, pipe, args, kwargs), find_slots(pipe)
        readers = reading.readers_for(slots, _texts_in(arguments), {})
        if any(reader.is_needed for reader in readers):
            counts = {len(own.plan(text, many_windows=True).windows) for own in readers for text in own.uses}
            windows = calls.common_count(counts, (), readers[0].length)
            encode_to_length = partial(_encode_to_length, stock_encode, pipe, windows)
            pipe = patches.shallow_twin(pipe)
            vars(pipe)["encode_prompt"] = encode_to_length
        return stock(pipe, **arguments)

    return encode_frames


def _encode_to_length[R](stock: Callable[..., R], pipe: Pipeline, windows: int, /, *args: Any, **kwargs: Any) -> R:
    return _encode(stock, pipe, _arguments(stock, pipe, args, kwargs), windows)


def wrap_two_calls[R](stock: Callable[..., R]) -> Callable[..., R]:
    """Wrap Flux's `__call__`, so that neither side is cut when the other one has a trigger.

    Flux encodes the prompt and the negative prompt in separate calls of `encode_prompt`, so neither call sees both.
    This wrapper plans both first, which raises if either would lose text.
    """

    @wraps(stock)
    def draw(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
        arguments, slots = _arguments(stock, pipe, args, kwargs), find_slots(pipe)
        if slots and slots[0].recipe is FLUX and arguments["true_cfg_scale"] > 1:
            readers = reading.readers_for(slots, _texts_in(arguments), {}, t5_length=arguments["max_sequence_length"])
            for side in (POSITIVE, NEGATIVE) if any(reader.is_needed for reader in readers) else ():
                if first := arguments[f"{side}prompt"]:
                    texts = calls.texts_of(first, f"{side}prompt")
                    second = calls.texts_of(arguments[f"{side}prompt_2"] or first, f"{side}prompt_2", len(texts))
                    calls.plan_call(FLUX, readers, {side: [texts, second]})
        return stock(pipe, *args, **kwargs)

    return draw


def wrap_custom[R](method: Callable[..., R]) -> Callable[..., R]:
    """Wrap a subclass's own `encode_prompt`. It runs unchanged, but its LoRA scales are restored if it raises."""

    @wraps(method)
    def encode_prompt(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
        with lora_scales_kept(find_slots(pipe), _arguments(method, pipe, args, kwargs).get("lora_scale")):
            return method(pipe, *args, **kwargs)

    return encode_prompt
