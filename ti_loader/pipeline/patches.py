"""Every patch to diffusers, transformers and compel, and every private attribute of theirs that ti_loader uses.

Each docstring says why its patch is needed. tests/pipeline/test_upstream.py fails when a reason stops being true.
"""

import copy
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from diffusers.loaders import TextualInversionLoaderMixin as StockLoader
from diffusers.loaders.lora_base import _fetch_state_dict
from diffusers.modular_pipelines.modular_pipeline import ModularPipelineBlocks
from diffusers.utils.state_dict_utils import _TorchStateDict
from tokenizers import Tokenizer
from torch import nn

if TYPE_CHECKING:
    from transformers import CLIPTextModel

    from ti_loader.pipeline.text_encoders import Encoder, Pipeline, TextTokenizer

type LoraSource = str | os.PathLike[str] | dict[str, torch.Tensor]

# The names under which pipelines encode prompts. Older ones have only the second.
ENCODE_METHODS = ("encode_prompt", "_encode_prompt")
# AnimateDiff's FreeNoise encodes the two sides in separate calls, and then needs them to be of one length.
FREE_NOISE_METHOD = "_encode_prompt_free_noise"
# A stock `encode_prompt` calls these methods, and encoding from a plan would skip them. So a pipeline that overrides
# one of them keeps using its stock `encode_prompt`.
ENCODE_STEPS = ("maybe_convert_prompt", "_get_clip_prompt_embeds", "_get_t5_prompt_embeds")
_LEGACY_END_TOKEN = 2


# Classes and copies.


def change_class(instance: object, cls: type) -> None:
    """Change an object's class in place, so that everything that already holds the object sees the new methods."""
    instance.__class__ = cls


class _NameWithAlias(str):
    """A class's own name, which also equals the name of the diffusers class that it extends."""

    stock: str
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.stock)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def answer_to_stock_name(cls: type, stock: type) -> None:
    """Make a subclass's name compare equal to the name of the diffusers class that it extends.

    `AutoPipeline.from_pipe` and `from_single_file` recognise a pipeline only by comparing its class's name.
    """
    name = _NameWithAlias(cls.__name__)
    name.stock = stock.__name__
    cls.__name__ = name


def watch_components[T](cls: type[T], names: Collection[str], callback: Callable[[T, object], None]) -> None:
    """Call `callback(pipe, component)` whenever any pipeline of this class is given a component of these names.

    `from_pipe` tells the source pipeline nothing about the new one, so this is the only way to learn of it.
    """
    stock = cls.__setattr__

    @wraps(stock)
    def set_attribute(pipe: T, name: str, value: object) -> None:
        stock(pipe, name, value)
        if name in names:
            callback(pipe, value)

    cls.__setattr__ = set_attribute  # type: ignore[method-assign,assignment]


def shallow_twin[T](instance: T, cls: type | None = None) -> T:
    """A shallow copy, optionally of another class. No constructor runs, so no config or component is touched."""
    twin: T = object.__new__(cls or type(instance))
    vars(twin).update(vars(instance))
    return twin


def shallow_modules[M: nn.Module](module: M) -> M:
    """A copy of a module and its submodules that shares every weight. Its weights and hooks can be replaced."""
    twin = copy.copy(module)
    vars(twin).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict)})
    twin._modules.update({name: shallow_modules(child) for name, child in module._modules.items() if child is not None})
    return twin


def float_twin[M: nn.Module](model: M) -> M:
    """A copy of the model for inference, in float32 on the CPU. It shares the weights that need no conversion."""
    twin = shallow_modules(model)
    for module in twin.modules():
        for name in ("forward", "_old_forward", "_hf_hook"):  # Under offload these refer to the original module.
            vars(module).pop(name, None)
        module.training = False
        for name, weight in list(module.named_parameters(recurse=False)):
            module._parameters[name] = nn.Parameter(weight.detach().to("cpu", torch.float32), requires_grad=False)
        module._buffers.update({name: buffer.cpu() for name, buffer in module.named_buffers(recurse=False)})
    return twin


# Tokenizers.


def set_backend(tokenizer: "TextTokenizer", backend: Tokenizer) -> None:
    """Replace the Rust tokenizer inside a tokenizer, for which transformers has no setter.

    Saving and reopening need a new one, because added tokens cannot be renamed or removed.
    """
    tokenizer._tokenizer = backend


def stock_names(
    tokens: Sequence[str | None], states: Sequence[object], tokenizer: "TextTokenizer"
) -> Iterator[tuple[str, torch.Tensor]]:
    """The triggers and vectors that diffusers' own loader takes from these files' contents."""
    return zip(*StockLoader._retrieve_tokens_and_embeddings(tokens, states, tokenizer), strict=True)


def is_compel_pooling() -> bool:
    """Whether compel is tokenising for SDXL's pooled vector, after it has encoded the whole prompt.

    That call rightly cuts the prompt at the first window. But compel passes the same arguments when it is set to drop
    the rest of a long prompt, so only the call stack tells the two cases apart.
    """
    frame, callers = inspect.currentframe(), set()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "compel.embeddings_provider":
            callers.add(frame.f_code.co_name)
    return callers == {"get_token_ids", "get_pooled_embeddings"}


# Text encoders.


def pool_at_end_token(encoder: "Encoder", trunk: "CLIPTextModel", end: int) -> None:
    """Make CLIP take its pooled vector at the end token.

    Published configs say `eos_token_id = 2`. CLIP then pools at the largest id instead, which would be a trigger's.
    """
    if trunk.eos_token_id == _LEGACY_END_TOKEN:
        trunk.eos_token_id = trunk.config.eos_token_id = encoder.config.eos_token_id = end


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Whether `torch.export` is tracing. PyTorch 2.11 says yes under `torch.compile` too, unless asked from here."""
    return torch.compiler.is_exporting()


def outdate_compiled_graphs(table: nn.Embedding) -> None:
    """Make `torch.compile` trace an encoder again, by changing its token table's `norm_type`.

    A compiled graph does not notice a new hook, but it does check that number. The change is harmless, because a table
    uses `norm_type` only if it has a `max_norm`, and no text encoder's table has one.
    """
    if getattr(table, "max_norm", 0) is None:
        table.norm_type += 1


class WithTextModel:
    """A `CLIPTextModel` with the `text_model` that diffusers' `clip_skip` reads, and that transformers 5 removed.

    The encoder itself must not gain one, because diffusers' LoRA loader chooses its key names by that attribute.
    """

    def __init__(self, encoder: nn.Module) -> None:
        self.text_model = encoder

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return self.text_model(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.text_model, name)


def has_offload_hook(module: nn.Module) -> bool:
    """Whether accelerate or group offload moves this module's weights or inputs."""
    return "_hf_hook" in vars(module) or "_diffusers_hook" in vars(module)


def is_group_offloaded(model: nn.Module) -> bool:
    """Whether a model is under group offload, whose hook may be on a module above the one that holds a weight."""
    return any("_diffusers_hook" in vars(module) for module in model.modules())


def is_resizable(path: list[nn.Module]) -> bool:
    """Whether the token table at the end of this path of modules can be replaced by a longer one.

    It cannot if an offload hook keeps its own copy of the table, or if an adapter was made for its present shape.
    """
    table = path[-1]
    return (
        type(table) is nn.Embedding
        and not table.weight.is_meta
        and not getattr(vars(table).get("_hf_hook"), "offload", False)
        and not any("_diffusers_hook" in vars(module) for module in path)
    )


def stored_weight(table: nn.Embedding) -> torch.Tensor:
    """The tensor with a token table's values. Sequential offload keeps it in a hook, and leaves a meta tensor."""
    hook = vars(table).get("_hf_hook")
    weight: torch.Tensor = hook.weights_map["weight"] if hook and getattr(hook, "offload", False) else table.weight.data
    return weight


def hook_lists(module: nn.Module) -> list[Mapping[int, object]]:
    """The live dicts of a module's forward hooks. PyTorch has no public way to list them."""
    return [module._forward_pre_hooks, module._forward_hooks]


def global_hook_lists() -> list[Mapping[int, object]]:
    """The live dicts of the forward hooks that apply to every module."""
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def is_transformers_hook(hook: object) -> bool:
    """Whether this is one of the hooks with which transformers collects hidden states. They change no result."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def has_patched_forward(module: nn.Module) -> bool:
    """Whether this one module was given its own `forward`, other than by accelerate, which only moves tensors."""
    return "forward" in vars(module) and "_old_forward" not in vars(module)


def member_lists(module: nn.Module) -> list[Mapping[str, nn.Module | nn.Parameter | None]]:
    """The live dicts of a module's children and weights. Walking the public iterators on each call is too slow."""
    return [module._modules, module._parameters]


def write_count(weight: torch.Tensor) -> int:
    """A number that rises with each write in place, except a write through `.data`."""
    return weight._version


class StandIn:
    """The base class of a callable, such as an ONNX session's wrapper, that runs whenever a module is called.

    It is stored in the attribute where `Module.compile` keeps a compiled call. Offload hooks leave that attribute
    alone, and copies of the module drop it.

    Attributes:
        replaced: The compiled call that the module had before, if any. `stand_down` puts it back.
    """

    replaced: Callable[..., object] | None = None
    __call__: Callable[..., object]

    def stand_in_for(self, module: nn.Module) -> None:
        """Take over the module's calls, in place of any earlier stand-in."""
        stand_down(module)
        self.replaced, module._compiled_call_impl = module._compiled_call_impl, self
        vars(module)["compile"] = partial(_compile_behind_stand_in, module)


def call_id(module: nn.Module) -> int:
    """A number that changes when a module gains or loses a stand-in or a compiled call."""
    return id(module._compiled_call_impl)


def stand_down(module: nn.Module) -> None:
    """Remove a module's stand-in, if it has one, so that the module runs its own code again."""
    if isinstance(module._compiled_call_impl, StandIn):
        module._compiled_call_impl = module._compiled_call_impl.replaced
    vars(module).pop("compile", None)


def _compile_behind_stand_in(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Compile a module but keep its stand-in. The compiled call is used once the stand-in has been removed."""
    stand_in = module._compiled_call_impl
    type(module).compile(module, *args, **kwargs)
    if isinstance(stand_in, StandIn):
        stand_in.stand_in_for(module)


# Modular pipelines.


def encoder_blocks(pipe: object) -> Iterator[ModularPipelineBlocks]:
    """The blocks of a modular pipeline that encode prompts. The public `blocks` gives copies, which never run."""
    waiting = [blocks] if (blocks := vars(pipe).get("_blocks")) is not None else []
    while waiting:
        block = waiting.pop()
        waiting += block.sub_blocks.values()
        if hasattr(block, "encode_prompt"):
            yield block


# LoRA files.


class _WithMetadata(_TorchStateDict):
    """A state dict that keeps its file's header, with the LoRA's alpha, when `load_lora_weights` copies it."""

    def copy(self) -> "_WithMetadata":
        return _WithMetadata(self, self.metadata)


def lora_file(source: LoraSource, options: Mapping[str, object]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and the header of the file that `load_lora_weights` would read. No public function gives both."""
    state = _fetch_state_dict(source, options)
    return state, state.metadata


def lora_weights(tensors: dict[str, torch.Tensor], header: dict[str, str]) -> dict[str, torch.Tensor]:
    """A dict that diffusers loads as it would a file with these tensors and this header."""
    return _WithMetadata(tensors, header)


def header_of(state: object) -> dict[str, str]:
    """The metadata of the safetensors file that diffusers read this dict from, if it did."""
    return state.metadata if isinstance(state, _TorchStateDict) else {}


def offload_restorer(pipe: "Pipeline") -> Callable[[], None]:
    """A function that restores the pipeline's present CPU offload. A LoRA that fails to load leaves offload off."""
    hooked = [part for part in pipe.components.values() if "_hf_hook" in getattr(part, "__dict__", ())]
    is_by_model = bool(vars(pipe).get("_all_hooks"))

    def restore() -> None:
        if "_offload_device" in vars(pipe) and not all("_hf_hook" in vars(part) for part in hooked):
            enable = pipe.enable_model_cpu_offload if is_by_model else pipe.enable_sequential_cpu_offload
            enable(device=vars(pipe)["_offload_device"])

    return restore
