"""Applies and restores one call's `lora_scale`, which diffusers writes into the text encoders' LoRA layers."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from diffusers.utils import is_peft_available, scale_lora_layers, unscale_lora_layers

from ti_loader.pipeline.slots import Slot
from ti_loader.threads.locks import after_fork

_scale_lock = threading.RLock()


@after_fork
def _renew_lock() -> None:
    global _scale_lock
    _scale_lock = threading.RLock()


@contextmanager
def lora_scales_kept(slots: Sequence[Slot], scale: float | None) -> Iterator[None]:
    """Restore the LoRA scales if the block raises. A stock method restores them only when it returns normally.

    Calls with a scale run one at a time. Otherwise their scales would multiply, and one call would restore another's.
    """
    if scale in (None, 1):
        yield
        return
    with _scale_lock:
        every = (vars(module).get("scaling") for slot in slots for module in slot.encoder.modules())
        before = [(scales, scales.copy()) for scales in every if isinstance(scales, dict)]
        try:
            yield
        except BaseException:
            for scales, values in before:
                scales.update(values)
            raise


@contextmanager
def lora_scaled(slots: Sequence[Slot], scale: float | None) -> Iterator[None]:
    """Scale the encoders' LoRA layers for the block, as the stock methods do. SD3's method does not scale T5.

    Use it inside `lora_scales_kept`, which restores the scales after an error.
    """
    scaled = [slot.encoder for slot in slots if (slot.recipe.name, slot.role.kind) != ("sd3", "t5")]
    scaled = scaled if scale is not None and is_peft_available() else []
    for encoder in scaled:
        scale_lora_layers(encoder, scale)
    yield
    for encoder in scaled:
        unscale_lora_layers(encoder, scale)
