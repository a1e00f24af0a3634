"""Gives one request its own embeddings, through a tenant, a scope or references to a registry.

Each of the three adds a layer of entries over what is loaded. None of those entries gets rows of the token table.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from diffusers.guiders import BaseGuidance
from diffusers.schedulers.scheduling_utils import SchedulerMixin

from ti_loader.pipeline import patches, scopes
from ti_loader.pipeline.loading import LoadReport, checked_entries
from ti_loader.pipeline.slots import Slot
from ti_loader.pipeline.vocabulary import ATTRIBUTE, LOCK, Vocabulary
from ti_loader.prompts.lexicon import Lexicon
from ti_loader.registry import Registry
from ti_loader.registry.references import ReferenceLoader, tensor_entries
from ti_loader.sources import SourceContents


def tenant_of[T](pipe: T, slots: Sequence[Slot]) -> T:
    """A copy of the pipeline on the same models, with its own tokenizers, scheduler and guider."""
    tenant = patches.shallow_twin(pipe)
    for name, part in vars(tenant).items():
        if isinstance(part, SchedulerMixin | BaseGuidance):
            own = vars(tenant)[name] = patches.shallow_twin(part)
            vars(own).update({key: value.copy() for key, value in vars(own).items() if type(value) in (list, dict)})
    for slot in slots:
        tokenizer = vars(tenant)[slot.tokenizer_name] = patches.shallow_twin(slot.tokenizer)
        setattr(tokenizer, ATTRIBUTE, Vocabulary(slot.vocabulary))
    return tenant


@contextmanager
def scope(slots: Sequence[Slot], reading: SourceContents, *, shadow: bool) -> Iterator[LoadReport]:
    """Load embeddings for the length of the block, for this thread or task only. They hide loaded ones."""
    entries, report = checked_entries(slots, reading, replace=True, shadow=shadow)
    layers = {slot.vocabulary.lexicon.identity: Lexicon() for slot in slots}
    for layer, own in zip(layers.values(), entries, strict=True):
        for entry in own:
            layer.add(entry)
    with scopes.opened(layers):
        yield report


def use_registry(slots: Sequence[Slot], registry: Registry | None, max_loaded: int) -> None:
    """Make these slots look up references such as `<name@3>` in a registry, or stop doing so if it is None."""
    entries_of = partial(tensor_entries, [slot.socket for slot in slots])
    references = None if registry is None else ReferenceLoader(registry, entries_of, max_loaded)
    with LOCK:
        for index, slot in enumerate(slots):
            slot.vocabulary.references = (references, index) if references else None
            slot.vocabulary.has_parents_registry = False
