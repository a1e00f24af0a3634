"""Attaches the siblings of an attached pipeline, which are the pipelines that share a tokenizer with it.

`from_pipe` makes a sibling: it reuses the components, but builds a stock class around them. The shared tokenizer
fires triggers for the sibling as well. With diffusers' own methods, the sibling would then cut long prompts, keep a
`lora_scale` applied after an error, and renumber the shared tokens when it unloads. So it gets the mixin too.
"""

import gc
import sys
from collections.abc import Callable
from functools import cache
from typing import get_args

from ti_loader.pipeline import patches
from ti_loader.pipeline.diffusers_methods import DiffusersMethods
from ti_loader.pipeline.slots import SUFFIXES
from ti_loader.pipeline.text_encoders import Pipeline
from ti_loader.pipeline.vocabulary import is_paired

TOKENIZER_NAMES = tuple(f"tokenizer{suffix}" for suffix in SUFFIXES)


def existing_siblings(pipe: object) -> list[Pipeline]:
    """Find the other pipelines that hold one of this pipeline's tokenizers."""
    own = vars(pipe)
    # Only the garbage collector can list an object's holders, and it takes tens of milliseconds. It is not asked about
    # a tokenizer with just two references, which are this pipeline's and the argument of `getrefcount`.
    shared = [own[name] for name in TOKENIZER_NAMES if own.get(name) is not None and sys.getrefcount(own[name]) > 2]
    holders = gc.get_referrers(*shared) if shared else []
    # What refers to a component is usually the dict of a pipeline's attributes, and not the pipeline itself.
    dicts = [held for held in holders if type(held) is dict and held is not own and held.keys() & TOKENIZER_NAMES]
    holders += gc.get_referrers(*dicts) if dicts else []
    return [holder for holder in holders if issubclass(type(holder), Pipeline) and holder is not pipe]


@cache
def attach_future_siblings(add_mixin: Callable[[object], None]) -> None:
    """From now on, call `add_mixin` on each pipeline that comes to share a tokenizer with an attached one."""

    def on_tokenizer(pipe: Pipeline, tokenizer: object) -> None:
        if is_paired(tokenizer):
            add_mixin(pipe)
        elif isinstance(pipe, DiffusersMethods):  # The tokenizer may have come from a stock pipeline.
            for sibling in existing_siblings(pipe):
                add_mixin(sibling)

    for cls in get_args(Pipeline):
        patches.watch_components(cls, TOKENIZER_NAMES, on_tokenizer)
