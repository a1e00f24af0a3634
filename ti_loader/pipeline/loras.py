"""LoRAs that carry embeddings. One call loads both or neither, and unloading the LoRA unloads its embeddings."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

import torch
from torch import nn

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.formats import layouts
from ti_loader.formats.refusals import summary_of
from ti_loader.pipeline import loading, patches
from ti_loader.pipeline.slots import Slot, find_slots, require_slots
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.prompts.triggers import key_of
from ti_loader.sources import read_sources

Method = Callable[..., Any]
_ALONE = "Its embeddings alone load with `load_textual_inversion_embeddings`."
# A pattern for one key, and the kind of adapter that has such keys. Diffusers reads few or none of these.
_KINDS = {r".*\.hada_w.*": "a LyCORIS LoHa", r".*\.lokr_w.*": "a LyCORIS LoKr", r".*\.oft_.*": "an OFT adapter"}


def wrap_loading(stock: Method) -> Method:
    """`load_lora_weights`. It also takes `allow_replacement`, for the triggers of the LoRA's embeddings."""

    @wraps(stock)
    def method(
        pipe: Any,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        *,
        allow_replacement: bool = False,
        **options: Any,
    ) -> None:
        weights, embeddings, source = _opened(pretrained_model_name_or_path_or_dict, options)
        if not embeddings:
            given = pretrained_model_name_or_path_or_dict
            stock(pipe, given if isinstance(given, dict) else weights, adapter_name, hotswap, **options)
            if hotswap and adapter_name:
                _release(find_slots(pipe), [adapter_name])
            return
        slots, name = require_slots(pipe), _checked_name(pipe, adapter_name, hotswap)
        _checked_new(slots, embeddings, name, allow_replacement)
        with _undone_on_failure(pipe, name):
            with _named_refusal(source, weights):
                stock(pipe, weights, name, hotswap, **options)
                if name not in _adapters(pipe):
                    raise ValueError(f"none of its keys, such as {next(iter(weights))!r}, is for this pipeline")
            _load(slots, embeddings, name, allow_replacement)

    return method


def wrap_unloading(stock: Method) -> Method:
    """`unload_lora_weights` or `delete_adapters`. A fused LoRA stays in the weights, so its embeddings stay too."""

    @wraps(stock)
    def method(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        slots = find_slots(pipe)
        owners = {name for slot in slots for name in slot.table.bundled}
        if not owners:
            return stock(pipe, *args, **kwargs)
        owners &= _adapters(pipe)
        fused = {name for layer in _layers(pipe) for name in layer.merged_adapters}
        result = stock(pipe, *args, **kwargs)
        gone = owners - _adapters(pipe)
        _keep_for_good(slots, gone & fused)
        _release(slots, gone - fused)
        return result

    return method


# The file.


def _opened(source: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], list[Embedding], str]:
    """The LoRA's own weights, its embeddings, and what messages call it."""
    state, metadata = patches.lora_file(source, options)
    label = "the state dict" if isinstance(source, dict) else os.path.join(source, options.get("weight_name") or "")
    label = label.rstrip("/\\")
    if any(re.fullmatch(layouts.CLONEOFSIMO_KEY, key) for key in state):
        raise BadValueError(
            f"Cannot load {label}: it is a cloneofsimo/lora file, whose numbered layers diffusers cannot read. {_ALONE}"
        )
    bundled = {key: value for key, value in state.items() if layouts.is_bundled(key, metadata)}
    weights = patches.lora_weights({key: value for key, value in state.items() if key not in bundled}, metadata)
    if bundled and not weights:
        raise BadValueError(f"Cannot load {label}: it has no LoRA weights. {_ALONE}")
    return weights, formats.from_contents(bundled, metadata, source=label) if bundled else [], label


@contextmanager
def _named_refusal(source: str, weights: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (TILoaderError, torch.OutOfMemoryError):
        raise
    except (ValueError, LookupError, RuntimeError, AssertionError) as error:
        kinds = (kind for pattern, kind in _KINDS.items() if any(re.fullmatch(pattern, key) for key in weights))
        raise BadValueError(
            f"Cannot load {source}: it is {next(kinds, 'a LoRA')} that diffusers cannot put into this pipeline "
            f"({summary_of(error)}). Check that it was made for this model. {_ALONE}"
        ) from error


# The adapters.


def _models(pipe: Any) -> list[nn.Module]:
    return [part for part in pipe.components.values() if isinstance(part, nn.Module)]


def _adapters(pipe: Any) -> set[str]:
    return {name for model in _models(pipe) for name in getattr(model, "peft_config", ())}


def _is_adapted(layer: nn.Module) -> bool:
    """Whether this is one of PEFT's layers. PEFT itself need not be installed."""
    return "merged_adapters" in vars(layer)


def _layers(pipe: Any) -> list[Any]:
    models = [model for model in _models(pipe) if getattr(model, "peft_config", None)]
    return [layer for model in models for layer in model.modules() if _is_adapted(layer)]


def _checked_name(pipe: Any, name: str | None, hotswap: bool) -> str:
    """Left to itself, diffusers numbers an adapter in each model apart, so one LoRA could get two names."""
    taken = _adapters(pipe)
    if hotswap and name not in taken:
        raise BadValueError(f"There is no adapter {name!r} to swap. Pass the adapter_name of one that is loaded.")
    if name in taken and not hotswap:
        raise BadValueError(f"The adapter name {name!r} is in use. Choose another, or call delete_adapters first.")
    return name or next(free for number in itertools.count(len(taken)) if (free := f"default_{number}") not in taken)


@contextmanager
def _undone_on_failure(pipe: Any, name: str) -> Iterator[None]:
    """Diffusers loads one model after another, and leaves the earlier ones changed if a later one fails."""
    before, offload_again = _adapters(pipe), patches.offload_restorer(pipe)
    layers = [(layer, list(layer.active_adapters), dict(getattr(layer, "scaling", {}))) for layer in _layers(pipe)]
    frozen = [(weight, weight.requires_grad) for model in _models(pipe) for weight in model.parameters()]
    fused = {layer: list(layer.merged_adapters) for layer, _, _ in layers}
    named = (pair for model in _models(pipe) for pair in model.named_parameters()) if name in before else ()
    swapped = [(weight, weight.data.clone()) for key, weight in named if f".{name}." in key]
    try:
        yield
    except BaseException:
        for weight, values in swapped:  # A hotswap writes in place, and so does this, for compiled graphs.
            weight.data = weight.data.copy_(values) if weight.shape == values.shape else values
        if not before:
            pipe.unload_lora_weights()
        elif name not in before:
            pipe.delete_adapters(name)
            _unwrap_all_but(pipe, {layer for layer, _, _ in layers})
        for layer, active, scales in layers:
            layer.set_adapter(active)
            getattr(layer, "scaling", {}).update(scales)
            if fused[layer] and not layer.merged_adapters:  # PEFT takes a fused LoRA out when another one comes.
                layer.merge(adapter_names=fused[layer])
        for weight, trainable in frozen:
            weight.requires_grad = trainable
        offload_again()
        raise


def _unwrap_all_but(pipe: Any, kept: Collection[nn.Module]) -> None:
    """Deleting an adapter leaves the layers that it wrapped, and diffusers would ask those which ones are active."""
    for parent in [module for model in _models(pipe) for module in model.modules()]:
        for name, child in list(parent.named_children()):
            if _is_adapted(child) and child not in kept:
                setattr(parent, name, cast(Any, child).get_base_layer())


# The embeddings. `Table.bundled` says which adapters each loaded entry came with.


def _owners(slots: Sequence[Slot], private_id: int) -> set[str]:
    return {name for slot in slots for name, ids in slot.table.bundled.items() if private_id in ids.values()}


def _checked_new(slots: Sequence[Slot], embeddings: Sequence[Embedding], name: str, replace: bool) -> list[Embedding]:
    """The embeddings that are not loaded yet. One may take the place of what only this adapter brought before."""
    new: list[Embedding] = []
    swapped: list[Embedding] = []
    for embedding in embeddings:
        old = slots[0].vocabulary.lexicon.entries.get(key_of(embedding.trigger))
        if not old or not old.embedding or not old.embedding.has_vectors_of(embedding):
            (swapped if old and _owners(slots, old.private_id) == {name} else new).append(embedding)
    loading.checked_entries(slots, read_sources(new), replace=replace, shadow=replace, advice=loading.IN_LORA)
    loading.checked_entries(slots, read_sources(swapped), replace=True, shadow=True)
    return new + swapped


def _load(slots: Sequence[Slot], embeddings: Sequence[Embedding], name: str, replace: bool) -> None:
    with LOCK:
        new = _checked_new(slots, embeddings, name, replace)  # Another thread may have loaded since the first check.
        loading.load(slots, read_sources(new), replace=True, shadow=True)
        loaded, is_new = slots[0].vocabulary.lexicon.entries, {key_of(embedding.trigger) for embedding in new}
        entries = [loaded[key_of(embedding.trigger)] for embedding in embeddings]
        # What the caller had loaded already is the caller's, and stays when the LoRA goes.
        owned = {e.key: e.private_id for e in entries if e.key in is_new or _owners(slots, e.private_id)}
        _release(slots, [name], keep=set(owned.values()))
        for slot in slots:
            slot.table.bundled[name] = dict(owned)
            if slot.vocabulary.parent:
                slot.table.tenants.add(slot.vocabulary.lexicon)


def _release(slots: Sequence[Slot], names: Collection[str], keep: Collection[int] = ()) -> None:
    """Unload what these adapters brought, unless another adapter brought it too or it was replaced since."""
    with LOCK:
        doomed = []
        for slot in slots:
            brought = [pair for name in names for pair in slot.table.bundled.pop(name, {}).items()]
            kept = {*keep, *(found for ids in slot.table.bundled.values() for found in ids.values())}
            for lexicon in (slot.vocabulary.root.lexicon, *slot.table.tenants):
                entries = [(lexicon.entries.get(key), found) for key, found in brought if found not in kept]
                doomed.append((slot, lexicon, [e.key for e, found in entries if e and e.private_id == found]))
        loading.remove(doomed)


def _keep_for_good(slots: Sequence[Slot], names: Collection[str]) -> None:
    """Make these adapters' embeddings ordinary ones, which no LoRA unloads."""
    with LOCK:
        for slot in slots:
            freed = {found for name in names for found in slot.table.bundled.pop(name, {}).values()}
            for name, ids in slot.table.bundled.items():
                slot.table.bundled[name] = {key: found for key, found in ids.items() if found not in freed}
