"""Loads LoRA files that carry embeddings. One call loads both or neither, and both are unloaded together."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.formats import layouts
from ti_loader.formats.refusals import summary_of
from ti_loader.pipeline import loading, patches
from ti_loader.pipeline.changes import is_adapted
from ti_loader.pipeline.slots import Slot, find_slots, require_slots
from ti_loader.pipeline.text_encoders import Pipeline
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.prompts.triggers import key_of
from ti_loader.sources import read_sources

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer

_LOAD_ALONE = "Its embeddings alone load with `load_textual_inversion_embeddings`."
# Kinds of adapter that diffusers reads badly or not at all, by a pattern of their keys. An error names the kind.
_KINDS = {r".*\.hada_w.*": "a LyCORIS LoHa", r".*\.lokr_w.*": "a LyCORIS LoKr", r".*\.oft_.*": "an OFT adapter"}


def wrap_loading(stock: Callable[..., None]) -> Callable[..., None]:
    """Wrap `load_lora_weights` to load a LoRA's embeddings too. It gains `allow_replacement` for their triggers."""

    @wraps(stock)
    def method(
        pipe: Pipeline,
        pretrained_model_name_or_path_or_dict: patches.LoraSource,
        adapter_name: str | None = None,
        hotswap: bool = False,
        *,
        allow_replacement: bool = False,
        **options: Any,
    ) -> None:
        weights, embeddings, source = _read_lora(pretrained_model_name_or_path_or_dict, options)
        if not embeddings:
            given = pretrained_model_name_or_path_or_dict
            stock(pipe, given if isinstance(given, dict) else weights, adapter_name, hotswap, **options)
            if hotswap and adapter_name:
                _release(find_slots(pipe), [adapter_name])
            return
        slots, name = require_slots(pipe), _checked_name(pipe, adapter_name, hotswap)
        _checked_new(slots, embeddings, name, allow_replacement)
        with _undone_on_failure(pipe, name):
            with _explained_failure(source, weights):
                stock(pipe, weights, name, hotswap, **options)
                if name not in _adapters(pipe):
                    raise ValueError(f"none of its keys, such as {next(iter(weights))!r}, is for this pipeline")
            _load(slots, embeddings, name, allow_replacement)

    return method


def wrap_unloading[R](stock: Callable[..., R]) -> Callable[..., R]:
    """Wrap `unload_lora_weights` or `delete_adapters`, so that a LoRA's embeddings are unloaded with it.

    A fused LoRA stays in the model's weights, so its embeddings stay too.
    """

    @wraps(stock)
    def method(pipe: Pipeline, *args: Any, **kwargs: Any) -> R:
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


# Reading the LoRA file.


def _read_lora(
    source: patches.LoraSource, options: Mapping[str, Any]
) -> tuple[dict[str, torch.Tensor], list[Embedding], str]:
    """Read a LoRA file, and return its LoRA weights, its embeddings, and a name for it in error messages."""
    state, metadata = patches.lora_file(source, options)
    label = "the state dict" if isinstance(source, dict) else os.path.join(source, options.get("weight_name") or "")
    label = label.rstrip("/\\")
    if any(re.fullmatch(layouts.CLONEOFSIMO_KEY, key) for key in state):
        raise BadValueError(
            f"Cannot load {label}: it is a cloneofsimo/lora file, whose numbered layers diffusers cannot read. "
            f"{_LOAD_ALONE}"
        )
    bundled = {key: value for key, value in state.items() if layouts.is_bundled(key, metadata)}
    weights = patches.lora_weights({key: value for key, value in state.items() if key not in bundled}, metadata)
    if bundled and not weights:
        raise BadValueError(f"Cannot load {label}: it has no LoRA weights. {_LOAD_ALONE}")
    return weights, formats.from_contents(bundled, metadata, source=label) if bundled else [], label


@contextmanager
def _explained_failure(source: str, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Turn diffusers' errors about a LoRA that does not fit into one that names the file and the kind of adapter."""
    try:
        yield
    except TILoaderError, torch.OutOfMemoryError:
        raise
    except (ValueError, LookupError, RuntimeError, AssertionError) as error:
        kinds = (kind for pattern, kind in _KINDS.items() if any(re.fullmatch(pattern, key) for key in weights))
        raise BadValueError(
            f"Cannot load {source}: it is {next(kinds, 'a LoRA')} that diffusers cannot put into this pipeline "
            f"({summary_of(error)}). Check that it was made for this model. {_LOAD_ALONE}"
        ) from error


# Naming adapters, and undoing a load that failed.


def _models(pipe: Pipeline) -> list[nn.Module]:
    return [part for part in pipe.components.values() if isinstance(part, nn.Module)]


def _adapters(pipe: Pipeline) -> set[str]:
    return {name for model in _models(pipe) for name in getattr(model, "peft_config", ())}


def _layers(pipe: Pipeline) -> "list[BaseTunerLayer]":
    models = [model for model in _models(pipe) if getattr(model, "peft_config", None)]
    return [layer for model in models for layer in model.modules() if is_adapted(layer)]


def _checked_name(pipe: Pipeline, name: str | None, hotswap: bool) -> str:
    """The name for a new adapter, or for the one to swap.

    A default name is chosen here because diffusers numbers adapters in each model separately, and could give one LoRA
    two names.
    """
    taken = _adapters(pipe)
    if hotswap and name not in taken:
        raise BadValueError(f"There is no adapter {name!r} to swap. Pass the adapter_name of one that is loaded.")
    if name in taken and not hotswap:
        raise BadValueError(f"The adapter name {name!r} is in use. Choose another, or call delete_adapters first.")
    return name or next(free for number in itertools.count(len(taken)) if (free := f"default_{number}") not in taken)


@contextmanager
def _undone_on_failure(pipe: Pipeline, name: str) -> Iterator[None]:
    """Restore the pipeline's adapters and offload if loading the adapter `name` raises.

    Diffusers loads one model after another, and leaves the earlier ones changed if a later one fails.
    """
    before, offload_again = _adapters(pipe), patches.offload_restorer(pipe)
    layers = [(layer, list(layer.active_adapters), dict(getattr(layer, "scaling", {}))) for layer in _layers(pipe)]
    frozen = [(weight, weight.requires_grad) for model in _models(pipe) for weight in model.parameters()]
    fused = {layer: list(layer.merged_adapters) for layer, _, _ in layers}
    named = (pair for model in _models(pipe) for pair in model.named_parameters()) if name in before else ()
    swapped = [(weight, weight.data.clone()) for key, weight in named if f".{name}." in key]
    try:
        yield
    except BaseException:
        for weight, values in swapped:  # Write in place, as a hotswap does, to keep compiled graphs valid.
            weight.data = weight.data.copy_(values) if weight.shape == values.shape else values
        if not before:
            pipe.unload_lora_weights()
        elif name not in before:
            pipe.delete_adapters(name)
            _unwrap_all_but(pipe, {layer for layer, _, _ in layers})
        for layer, active, scales in layers:
            layer.set_adapter(active)
            getattr(layer, "scaling", {}).update(scales)
            if fused[layer] and not layer.merged_adapters:  # PEFT unfuses a LoRA when another is loaded.
                layer.merge(adapter_names=fused[layer])
        for weight, trainable in frozen:
            weight.requires_grad = trainable
        offload_again()
        raise


def _unwrap_all_but(pipe: Pipeline, kept: "Collection[BaseTunerLayer]") -> None:
    """Replace each adapter layer that is not in `kept` by the plain layer that it wraps.

    Deleting an adapter leaves its empty layers behind, and diffusers would ask those which adapters are active.
    """
    for parent in [module for model in _models(pipe) for module in model.modules()]:
        for name, child in list(parent.named_children()):
            if is_adapted(child) and child not in kept:
                setattr(parent, name, child.get_base_layer())


# Loading and unloading the embeddings. `IdTable.bundled` says which adapters each loaded entry came with.


def _owners(slots: Sequence[Slot], private_id: int) -> set[str]:
    """The names of the adapters that the entry with this private id came with."""
    return {name for slot in slots for name, ids in slot.table.bundled.items() if private_id in ids.values()}


def _checked_new(slots: Sequence[Slot], embeddings: Sequence[Embedding], name: str, replace: bool) -> list[Embedding]:
    """Check a LoRA's embeddings, and return those that are not loaded yet.

    Even without `replace`, one may replace an embedding that came only with the adapter `name`, as in a hotswap.
    """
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
    """Load a LoRA's embeddings, and record that they came with the adapter `name`."""
    with LOCK:
        new = _checked_new(slots, embeddings, name, replace)  # Another thread may have loaded since the first check.
        loading.load(slots, read_sources(new), replace=True, shadow=True)
        loaded, is_new = slots[0].vocabulary.lexicon.entries, {key_of(embedding.trigger) for embedding in new}
        entries = [loaded[key_of(embedding.trigger)] for embedding in embeddings]
        # An embedding that the user had already loaded does not belong to the LoRA, and stays when that is unloaded.
        owned = {e.key: e.private_id for e in entries if e.key in is_new or _owners(slots, e.private_id)}
        _release(slots, [name], keep=set(owned.values()))
        for slot in slots:
            slot.table.bundled[name] = dict(owned)
            if slot.vocabulary.parent:
                slot.table.tenants.add(slot.vocabulary.lexicon)


def _release(slots: Sequence[Slot], names: Collection[str], keep: Collection[int] = ()) -> None:
    """Unload the embeddings that came with these adapters, unless another adapter has them or they were replaced."""
    with LOCK:
        removals = []
        for slot in slots:
            brought = [pair for name in names for pair in slot.table.bundled.pop(name, {}).items()]
            kept = {*keep, *(found for ids in slot.table.bundled.values() for found in ids.values())}
            for lexicon in (slot.vocabulary.root.lexicon, *slot.table.tenants):
                entries = [(lexicon.entries.get(key), found) for key, found in brought if found not in kept]
                removals.append((slot, lexicon, [e.key for e, found in entries if e and e.private_id == found]))
        loading.remove(removals)


def _keep_for_good(slots: Sequence[Slot], names: Collection[str]) -> None:
    """Make these adapters' embeddings ordinary ones, which no LoRA unloads."""
    with LOCK:
        for slot in slots:
            freed = {found for name in names for found in slot.table.bundled.pop(name, {}).values()}
            for name, ids in slot.table.bundled.items():
                slot.table.bundled[name] = {key: found for key, found in ids.items() if found not in freed}
