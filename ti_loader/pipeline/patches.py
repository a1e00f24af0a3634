"""Every patch to diffusers, transformers and compel, and every private attribute of theirs that ti_loader uses.

Each says why it is needed. tests/pipeline/test_upstream.py fails when one of these reasons stops being true.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from diffusers import DiffusionPipeline
from diffusers.loaders import TextualInversionLoaderMixin as StockLoader
from diffusers.loaders.lora_base import _fetch_state_dict
from diffusers.utils.state_dict_utils import _TorchStateDict
from tokenizers import Tokenizer
from torch import nn

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

# The names under which pipelines encode prompts. Older ones have only the second.
ENCODE_METHODS = ("encode_prompt", "_encode_prompt")
# AnimateDiff's FreeNoise encodes the two sides in separate calls, and then needs them to be of one length.
FREE_NOISE_METHOD = "_encode_prompt_free_noise"
# The stock methods call these, and a plan does not. So a pipeline that overrides one is left to its stock method.
ENCODE_STEPS = ("maybe_convert_prompt", "_get_clip_prompt_embeds", "_get_t5_prompt_embeds")
_LEGACY_END_TOKEN = 2


# Classes and copies.


def change_class(instance: object, cls: type) -> None:
    """Give an object more methods in place. Every `from_pipe` sibling that shares a tokenizer then has them too."""
    instance.__class__ = cls


class _NameOfBoth(str):
    """A class's own name, which also equals the name of the diffusers class that it extends."""

    stock: str
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.stock)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def answer_to_stock_name(cls: type, stock: type) -> None:
    """`AutoPipeline.from_pipe` and `from_single_file` know a pipeline only by comparing its class's name."""
    name = _NameOfBoth(cls.__name__)
    name.stock = stock.__name__
    cls.__name__ = name


def watch_components(names: Collection[str], callback: Callable[[DiffusionPipeline, object], None]) -> None:
    """Call `callback(pipe, component)` whenever any pipeline in this process is given a component of these names.

    `from_pipe` tells the source pipeline nothing about the new one, so this is the only way to learn of it.
    """
    stock = DiffusionPipeline.__setattr__

    @wraps(stock)
    def set_attribute(pipe: DiffusionPipeline, name: str, value: object) -> None:
        stock(pipe, name, value)
        if name in names:
            callback(pipe, value)

    DiffusionPipeline.__setattr__ = set_attribute  # type: ignore[method-assign,assignment]


def shallow_twin(instance: T, cls: type | None = None) -> T:
    """Another object with the same attributes. No constructor runs, so no config or component is touched."""
    twin: T = object.__new__(cls or type(instance))
    vars(twin).update(vars(instance))
    return twin


def shallow_modules(module: M) -> M:
    """A copy of a module and all below it that shares every weight. Its weights and hooks can be replaced."""
    twin = copy.copy(module)
    vars(twin).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict)})
    twin._modules.update({name: shallow_modules(child) for name, child in module._modules.items() if child is not None})
    return twin


def float_twin(model: M) -> M:
    """The model in float32 on the CPU, for inference. It shares the weights that are so already."""
    twin = shallow_modules(model)
    for module in twin.modules():
        for name in ("forward", "_old_forward", "_hf_hook"):  # Accelerate's offload leads these back to the original.
            vars(module).pop(name, None)
        module.training = False
        for name, weight in list(module.named_parameters(recurse=False)):
            module._parameters[name] = nn.Parameter(weight.detach().to("cpu", torch.float32), requires_grad=False)
        module._buffers.update({name: buffer.cpu() for name, buffer in module.named_buffers(recurse=False)})
    return twin


# Tokenizers.


def set_backend(tokenizer: Any, backend: Tokenizer) -> None:
    """Added tokens cannot be renamed or removed, so saving and opening need a new Rust tokenizer. It has no setter."""
    tokenizer._tokenizer = backend


def stock_names(tokens: list[Any], states: list[Any], tokenizer: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The triggers and vectors that diffusers' own loader takes from these files' contents."""
    return zip(*StockLoader._retrieve_tokens_and_embeddings(tokens, states, tokenizer), strict=True)


def is_compel_pooling() -> bool:
    """Whether compel is tokenising for SDXL's pooled vector, after it has encoded the whole prompt.

    That call cuts at the first window, as the pooled vector should. Its arguments are those of a compel that is set
    to drop the rest of a long prompt, so only the stack tells the two apart.
    """
    frame, callers = inspect.currentframe(), set()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "compel.embeddings_provider":
            callers.add(frame.f_code.co_name)
    return callers == {"get_token_ids", "get_pooled_embeddings"}


# Text encoders.


def pool_at_end_token(encoder: Any, trunk: Any, end: int) -> None:
    """Published configs say `eos_token_id = 2`, and CLIP then pools at the largest id, which would be a trigger's."""
    if trunk.eos_token_id == _LEGACY_END_TOKEN:
        trunk.eos_token_id = trunk.config.eos_token_id = encoder.config.eos_token_id = end


def outdate_compiled_graphs(table: Any) -> None:
    """Make `torch.compile` trace an encoder again. It does not notice a new hook, but it does check this number.

    A token table uses `norm_type` only if it has a `max_norm`, and no text encoder's has.
    """
    if getattr(table, "max_norm", 0) is None:
        table.norm_type += 1


class WithTextModel:
    """A `CLIPTextModel` with the `text_model` that diffusers' `clip_skip` reads, and that transformers 5 removed.

    The encoder itself must not gain one, because diffusers' LoRA loader chooses its key names by that attribute.
    """

    def __init__(self, encoder: nn.Module) -> None:
        self.text_model = encoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.text_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.text_model, name)


def has_offload_hook(module: nn.Module) -> bool:
    """Whether accelerate or group offload moves this module's weights or inputs."""
    return "_hf_hook" in vars(module) or "_diffusers_hook" in vars(module)


def is_group_offloaded(model: nn.Module) -> bool:
    """Group offload keeps its own list of the weights, and may hook a module above the one that holds them."""
    return any("_diffusers_hook" in vars(module) for module in model.modules())


def is_resizable(path: list[nn.Module]) -> bool:
    """Whether the token table at the end of this path of modules can be replaced by a longer one.

    Offload hooks keep a copy of it, and an adapter has its shape.
    """
    table = path[-1]
    return (
        type(table) is nn.Embedding
        and not table.weight.is_meta
        and not getattr(vars(table).get("_hf_hook"), "offload", False)
        and not any("_diffusers_hook" in vars(module) for module in path)
    )


def stored_weight(table: Any) -> torch.Tensor:
    """Where a token table's values are. Sequential offload leaves a meta tensor, and keeps them in its hook."""
    hook: Any = vars(table).get("_hf_hook")
    return hook.weights_map["weight"] if getattr(hook, "offload", False) else table.weight.data  # type: ignore[no-any-return]


def hook_lists(module: nn.Module) -> list[dict[int, Any]]:
    """The live dicts of a module's forward hooks. PyTorch has no public way to list them."""
    return [module._forward_pre_hooks, module._forward_hooks]


def global_hook_lists() -> list[dict[int, Any]]:
    """The same, for the hooks that apply to every module."""
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def is_transformers_hook(hook: Any) -> bool:
    """Transformers hooks every layer the first time that it is asked for hidden states. That changes no result."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def has_patched_forward(module: nn.Module) -> bool:
    """Whether this one module was given its own `forward`, other than by accelerate, which only moves tensors."""
    return "forward" in vars(module) and "_old_forward" not in vars(module)


def member_lists(module: nn.Module) -> list[dict[str, Any]]:
    """The live dicts of a module's children and weights. Walking the public iterators on each call is too slow."""
    return [module._modules, module._parameters]


def write_count(weight: torch.Tensor) -> int:
    """A number that rises with each write in place, except a write through `.data`."""
    return weight._version


class StandIn:
    """Answers a module's calls in its place.

    It stands where `Module.compile` puts a compiled call: offload hooks leave that alone, and copies drop it.
    """

    replaced: Callable[..., Any] | None = None

    def stand_in_for(self, module: Any) -> None:
        stand_down(module)
        self.replaced, module._compiled_call_impl = module._compiled_call_impl, self
        vars(module)["compile"] = partial(_compile_behind_stand_in, module)


def call_id(module: Any) -> int:
    """A number that changes when a stand-in or a compiled call comes or goes."""
    return id(module._compiled_call_impl)


def stand_down(module: Any) -> None:
    if isinstance(module._compiled_call_impl, StandIn):
        module._compiled_call_impl = module._compiled_call_impl.replaced
    vars(module).pop("compile", None)


def _compile_behind_stand_in(module: Any, *args: Any, **kwargs: Any) -> None:
    """`Module.compile` would push the stand-in out. What it compiles is used once the stand-in has gone."""
    stand_in = module._compiled_call_impl
    type(module).compile(module, *args, **kwargs)
    if isinstance(stand_in, StandIn):
        stand_in.stand_in_for(module)


# Modular pipelines.


def encoder_blocks(pipe: object) -> Iterator[Any]:
    """The blocks of a modular pipeline that encode prompts. The public `blocks` gives copies, which never run."""
    waiting = [blocks] if (blocks := vars(pipe).get("_blocks")) is not None else []
    while waiting:
        block = waiting.pop()
        waiting += block.sub_blocks.values()
        if hasattr(block, "encode_prompt"):
            yield block


# LoRA files.


class _WithMetadata(_TorchStateDict):
    """`load_lora_weights` copies a dict, and a plain copy would lose the header that holds a LoRA's alpha."""

    def copy(self) -> "_WithMetadata":
        return _WithMetadata(self, self.metadata)


def lora_file(source: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors and the header of the file that `load_lora_weights` would read. No public function gives both."""
    state = _fetch_state_dict(source, options)
    return state, state.metadata


def lora_weights(tensors: dict[str, Any], header: dict[str, str]) -> dict[str, Any]:
    """A dict that diffusers loads as it would a file with these tensors and this header."""
    return _WithMetadata(tensors, header)


def header_of(state: object) -> dict[str, str]:
    """The metadata of the safetensors file that diffusers read this dict from, if it did."""
    return state.metadata if isinstance(state, _TorchStateDict) else {}


def offload_restorer(pipe: Any) -> Callable[[], None]:
    """A function that turns today's CPU offload on again, since a LoRA that fails to load leaves it off."""
    hooked = [part for part in pipe.components.values() if "_hf_hook" in getattr(part, "__dict__", ())]
    is_by_model = bool(vars(pipe).get("_all_hooks"))

    def restore() -> None:
        if "_offload_device" in vars(pipe) and not all("_hf_hook" in vars(part) for part in hooked):
            enable = pipe.enable_model_cpu_offload if is_by_model else pipe.enable_sequential_cpu_offload
            enable(device=pipe._offload_device)

    return restore
