"""Makes a pipeline class that has the mixin run ti_loader's wrappers in place of diffusers' methods."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from ti_loader.pipeline import encoding, loras, patches, saving
from ti_loader.pipeline.diffusers_methods import DiffusersMethods
from ti_loader.pipeline.slots import find_slots
from ti_loader.pipeline.text_encoders import Pipeline

_DIFFUSERS_METHODS = {name: value for name, value in vars(DiffusersMethods).items() if inspect.isfunction(value)}
# A `__call__` with these arguments, such as Flux's, encodes the two sides in separate calls of `encode_prompt`.
_TWO_CALLS = {"true_cfg_scale", "prompt", "prompt_2", "negative_prompt", "negative_prompt_2", "max_sequence_length"}


def install(cls: type) -> None:
    """Insert a class of wrappers just before the diffusers class in the method resolution order of `cls`.

    The wrappers then apply whether the mixin is listed first or last, and a subclass's own methods reach them through
    `super()`.
    """
    stock = _stock_class(cls)
    if stock is None:
        return
    wrappers = _wrappers_for(stock)
    if not issubclass(cls, wrappers):
        bases = [wrappers if base is stock else base for base in cls.__bases__]
        cls.__bases__ = tuple(bases if wrappers in bases else [*bases, wrappers])
    name = _encode_method(cls)
    if name and getattr(cls, name) is not vars(wrappers).get(name):
        setattr(cls, name, encoding.wrap_custom(getattr(cls, name)))
    if _stands_for_stock(cls, stock):
        patches.answer_to_stock_name(cls, stock)


def overrides_in(cls: type) -> dict[str, object]:
    """Those of diffusers' textual-inversion methods that a class from outside diffusers has replaced with its own."""
    found = {name: getattr(cls, name, None) for name in _DIFFUSERS_METHODS}
    return {name: own for name, own in found.items() if own and not own.__module__.startswith("diffusers.")}


def _stock_class(cls: type) -> type | None:
    """The nearest diffusers pipeline class that `cls` extends, if any."""
    packages = "diffusers.pipelines.", "diffusers.modular_pipelines."
    return next(
        (base for base in cls.__mro__ if base.__module__.startswith(packages) and hasattr(base, "components")), None
    )


def _stands_for_stock(cls: type[object], stock: type[Pipeline]) -> bool:
    """Whether `cls` has the constructor of a complete stock pipeline, which can therefore open what `cls` saves."""
    return "__call__" in vars(stock) and cls.__init__ is stock.__init__


def _encode_method(cls: type) -> str | None:
    return next((name for name in patches.ENCODE_METHODS if hasattr(cls, name)), None)


@cache
def _wrappers_for(stock: type[Any]) -> type:
    """A subclass of a diffusers pipeline class, with a wrapper for each method that ti_loader must take part in."""
    methods: dict[str, object] = dict(_DIFFUSERS_METHODS)
    methods["save_pretrained"] = _saving_as_stock(stock.save_pretrained)
    methods["to_json_string"] = _naming_as_stock(stock)
    if name := _encode_method(stock):
        methods[name] = encoding.wrap(getattr(stock, name))
    if hasattr(stock, patches.FREE_NOISE_METHOD):
        free_noise = getattr(stock, patches.FREE_NOISE_METHOD)
        methods[patches.FREE_NOISE_METHOD] = encoding.wrap_free_noise(free_noise, stock.encode_prompt)
    if "__call__" in vars(stock) and set(inspect.signature(stock.__call__).parameters) >= _TWO_CALLS:
        methods["__call__"] = encoding.wrap_two_calls(stock.__call__)
    if hasattr(stock, "load_lora_weights"):
        methods["load_lora_weights"] = loras.wrap_loading(stock.load_lora_weights)
        methods["unload_lora_weights"] = loras.wrap_unloading(stock.unload_lora_weights)
        methods["delete_adapters"] = loras.wrap_unloading(stock.delete_adapters)
    if hasattr(stock, "register_modules"):
        methods["register_modules"] = _preparing_components(stock.register_modules)
    else:
        methods["__call__"] = _wrapping_blocks(stock.__call__)
    return type(stock.__name__, (stock,), methods | {"__module__": __name__})


def _preparing_components(register_modules: Callable[..., None]) -> Callable[..., None]:
    """Wrap `register_modules`, so that tokenizers are paired with encoders as soon as a pipeline is built."""

    @wraps(register_modules)
    def method(pipe: Pipeline, **modules: object) -> None:
        register_modules(pipe, **modules)
        find_slots(pipe)

    return method


def _saving_as_stock[R](save_pretrained: Callable[..., R]) -> Callable[..., R]:
    """Wrap `save_pretrained`, so that it saves a copy of the pipeline with stock tokenizers and token tables."""

    @wraps(save_pretrained)
    def method(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
        return save_pretrained(saving.stock_twin(pipe), *args, **kwargs)

    return method


def _naming_as_stock(stock: type[Pipeline]) -> Callable[[Pipeline], str]:
    """Wrap `to_json_string`, so that model_index.json names the stock class, which diffusers can open."""

    def to_json_string(pipe: Pipeline) -> str:
        return stock.to_json_string(patches.shallow_twin(pipe, stock) if _stands_for_stock(type(pipe), stock) else pipe)

    return to_json_string


def _wrapping_blocks[R](call: Callable[..., R]) -> Callable[..., R]:
    """Wrap a modular pipeline's `__call__`, so that it first wraps the `encode_prompt` of each of its blocks.

    A modular pipeline has no `encode_prompt` itself. The blocks' methods take the pipeline as their first argument.
    """

    @wraps(call)
    def method(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
        for block in patches.encoder_blocks(pipe):
            if stock := _block_method(block):
                vars(block)["encode_prompt"] = partial(_encode_in_block, stock)
        return call(pipe, *args, **kwargs)

    return method


def _block_method(block: object) -> Callable[..., object] | None:
    """A block's `encode_prompt`, if it is one of diffusers' own that takes the pipeline."""
    method = getattr(type(block), "encode_prompt", None)
    if not inspect.isfunction(method) or not method.__module__.startswith("diffusers."):
        return None
    return method if method.__code__.co_varnames[:1] == ("components",) else None


def _encode_in_block[R](stock: Callable[..., R], components: Pipeline, *args: Any, **kwargs: Any) -> R:
    if not isinstance(components, DiffusersMethods):  # The block is also in a pipeline that is not attached.
        return stock(components, *args, **kwargs)
    return encoding.encode(stock, components, *args, **kwargs)


def stock_methods(pipe: object) -> list[Callable[..., object]]:
    """The methods of diffusers with which a pipeline encodes prompts."""
    stock = _stock_class(type(pipe))
    methods = [method for block in patches.encoder_blocks(pipe) if (method := _block_method(block))]
    return [*methods, getattr(stock, name)] if stock and (name := _encode_method(stock)) else methods
