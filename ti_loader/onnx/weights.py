"""Hashes a text encoder's weights, and checks cheaply on each call whether they may have changed since."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ti_loader.errors import BadValueError
from ti_loader.pipeline import changes, patches
from ti_loader.pipeline.text_encoders import Encoder, token_table, trunk

HELD_AS = (torch.float32, torch.float16, torch.bfloat16)  # An export has a hash for each of these dtypes.
_SAMPLE = 16  # How many values of each weight are compared on every call.


def require_weights(model: nn.Module) -> None:
    """Refuse a model whose weights cannot be read because they are offloaded."""
    if patches.is_group_offloaded(model) or any(weight.is_meta for weight in model.parameters()):
        raise BadValueError(
            f"The weights of this {type(model).__name__} are offloaded, so they cannot be exported or compared with "
            "an export. Leave the text encoders out of sequential and group offload; model offload is fine."
        )


def hash_dtype(encoder: Encoder) -> torch.dtype:
    """The dtype to which this encoder's weights are rounded when they are compared with an export's hashes."""
    dtype: torch.dtype = token_table(encoder).weight.dtype
    return dtype if dtype in HELD_AS else torch.float32


def _settings(encoder: Encoder, adapted: list[nn.Module]) -> list[object]:
    """The settings that decide the encoder's result beside its weights: its end token and the state of its adapters."""
    return [trunk(encoder).eos_token_id, changes.adapter_settings(adapted)]


def _fixed(encoder: Encoder, base: int) -> dict[str, torch.Tensor]:
    """The weights that an export freezes: all but the token table's rows from `base` on."""
    table = token_table(encoder).weight
    return {
        name: (weight[:base] if weight is table else weight).detach() for name, weight in encoder.named_parameters()
    }


def digest(encoder: Encoder, base: int, dtype: torch.dtype) -> str:
    """The SHA-256 of everything that an export freezes, with the weights rounded to `dtype`."""

    def hashed(weight: torch.Tensor) -> str:
        return hashlib.sha256(weight.to("cpu", dtype).flatten().view(torch.uint8).numpy().data).hexdigest()

    require_weights(encoder)
    config, weights = trunk(encoder).config, _fixed(encoder, base)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = list(pool.map(hashed, weights.values()))
    shape = config.hidden_act, config.num_attention_heads, config.layer_norm_eps
    return hashlib.sha256(
        repr((hashes, shape, _settings(encoder, changes.adapted_layers(encoder)))).encode()
    ).hexdigest()


class WeightWatcher:
    """Notices that an encoder may have changed, without reading all of its weights.

    It sees every module, adapter or tensor that is replaced, and every write in place that PyTorch counts. PyTorch does
    not count a write through `.data`. For those it compares a sample of each weight, and the whole of each vocabulary
    row that a call reads.

    Attributes:
        was_touched: Whether a module has been given a child, or an optimizer has stepped a weight, since it was made.
    """

    def __init__(self, encoder: Encoder, base: int) -> None:
        self._encoder, self._adapted = encoder, changes.adapted_layers(encoder)
        self._modules, self._weights = list(encoder.modules()), list(encoder.parameters())
        self._counted = [weight for weight in self._weights if not weight.is_inference()]
        self._holders = [held for module in self._modules for held in patches.member_lists(module) if held]
        self._hooks = [
            hooks for module in self._modules for hooks in patches.hook_lists(module)
        ] + patches.global_hook_lists()
        self._harmless: list[object] = []
        self._views = [
            weight.as_strided([min(_SAMPLE, weight.numel())], [1], weight.storage_offset() + _middle(weight))
            for weight in _fixed(encoder, base).values()
        ]
        self._table = token_table(encoder).weight.detach()[:base]
        self._row_sums = _row_sums(self._table)
        self._state, self._sample = self._snapshot(), torch.cat(self._views)
        self.was_touched = False
        _install_hooks()
        _WATCHERS.update(dict.fromkeys(map(id, [*self._modules, *self._weights]), self))

    def _snapshot(self) -> tuple[Sequence[object], ...]:
        return (
            [id(item) for held in self._holders for item in held.values()],
            [weight.data_ptr() for weight in self._weights],
            [patches.write_count(weight) for weight in self._counted],
            _settings(self._encoder, self._adapted),
        )

    def sees_change(self, ids: torch.Tensor) -> bool:
        """Whether anything has changed that a call with these ids would read."""
        if self.was_touched or self._snapshot() != self._state or not torch.equal(torch.cat(self._views), self._sample):
            return True
        words = ids[(ids >= 0) & (ids < len(self._table))].unique().to(self._table.device)
        return not torch.equal(_row_sums(self._table[words]), self._row_sums[words])

    def skipped_hook(self) -> str | None:
        """The name of a module that has a hook or a patch which only PyTorch would run, if there is one."""
        hooks = [hook for hooks in self._hooks for hook in hooks.values()]
        if hooks == self._harmless and not any(map(patches.has_patched_forward, self._modules)):
            return None
        if not (name := changes.hooked_module(self._encoder)):
            self._harmless = hooks
        return name


_WATCHERS: WeakValueDictionary[int, WeightWatcher] = WeakValueDictionary()  # By the id of each module and weight.


@cache
def _install_hooks() -> None:
    """These hooks are for the whole process, so they are installed once, and only when an encoder is first watched."""
    nn.modules.module.register_module_module_registration_hook(_note_new_child)
    register_optimizer_step_post_hook(_note_step)


def _note_new_child(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
    """A LoRA that is loaded, merged and unloaded between two calls leaves the same modules, and no counted write."""
    if watcher := _WATCHERS.get(id(parent)):
        watcher.was_touched = True


def _note_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """PyTorch does not count the writes of a fused optimizer. It does count those of a compiled step."""
    if torch.compiler.is_compiling() or not _WATCHERS:
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and (watcher := _WATCHERS.get(id(weight))):
                watcher.was_touched = True


def _row_sums(rows: torch.Tensor) -> torch.Tensor:
    """A checksum of each row: the sum of its values' bits, read as integers, each times a large random number.

    Integer sums are exact in any order, so the checksum is the same whichever rows are summed together.
    """
    bits = rows.view(torch.int16 if rows.element_size() == 2 else torch.int32)
    factors = _factors(bits.shape[1]).to(rows.device)
    return torch.cat([(some * factors).sum(1) for some in bits.split(128)])


@cache
def _factors(count: int) -> torch.Tensor:
    return torch.randint(1 << 62, (count,), generator=torch.Generator().manual_seed(0), device="cpu") | 1


def _middle(weight: torch.Tensor) -> int:
    """The offset at which a sample from the middle of the weight starts."""
    return max(0, weight.numel() - _SAMPLE) // 2
