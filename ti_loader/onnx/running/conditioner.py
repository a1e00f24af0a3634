"""Turns prompts into the arrays that a pipeline takes, on an export of SD 1.x, SD 2.x or SDXL.

After `plan`, a call has three steps: `prepare`, `run` and `finish`. They are apart so that a server can do the middle
one for many calls at once. A call has two *sides*: its prompts and its negative prompts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ti_loader.arrays import Array
from ti_loader.errors import BadValueError
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.manifest import Manifest
from ti_loader.onnx.running.devices import Device
from ti_loader.onnx.running.exported_encoder import ExportedEncoder
from ti_loader.onnx.running.session import Arrays
from ti_loader.onnx.running.window_runner import WindowInput, WindowRequest, WindowRunner
from ti_loader.prompts.calls import (
    EMPTY,
    NEGATIVE,
    POSITIVE,
    Batch,
    Call,
    PromptReader,
    check_clip_skip,
    plan_call,
    texts_of,
)
from ti_loader.prompts.conditioning import conditioning
from ti_loader.prompts.recipes import REFINER, SD, SDXL, Recipe

CallOutputs = list[list[list[Array]]]  # For each batch of a call, for each of its windows, the outputs that are read.


class PreparedCall(NamedTuple):
    """A planned call, with the windows of each of its batches. What is loaded or unloaded later does not change it."""

    call: Call
    windows: list[list[WindowRequest]]

    @property
    def size(self) -> int:
        """How many windows it asks the encoders for."""
        return sum(map(len, self.windows))


class RunResult(NamedTuple):
    """The outputs of each call that was run, and how many of their windows were not in the cache."""

    outputs: list[CallOutputs]
    computed: int


def recipe_of(export: ExportFolder) -> Recipe:
    """Return the recipe that joins the export's encoders. Raises if they alone cannot encode a prompt."""
    for recipe in (SD, SDXL, REFINER):
        if (recipe.name, {role.name for role in recipe.roles}) == (export.manifest.recipe, set(export.manifest.models)):
            return recipe
    raise BadValueError(
        f"The export in {export.path} is not of an SD 1.x, SD 2.x or SDXL pipeline, so it cannot make all that its "
        "pipeline takes. SD3 and Flux need T5 too: use pipe.enable_onnx_text_encoder(folder)."
    )


class Conditioner:
    """Encodes prompts with all the encoders of an export, and joins the results. Threads can share one."""

    def __init__(self, export: ExportFolder, device: Device, cache_size: int) -> None:
        self.manifest: Manifest = export.manifest
        self.recipe = recipe_of(export)
        self.encoders = {
            role: ExportedEncoder(WindowRunner(export, role.name, device, cache_size), role)
            for role in self.recipe.roles
        }
        self._layers = {role: encoder.layers for role, encoder in self.encoders.items()}
        self._position_bytes = sum(encoder.learned[0].nbytes for encoder in self.encoders.values())
        self._empty: dict[tuple[str, int], list[list[Array]]] = {}  # The empty prompt's outputs, by encoder and depth.

    def sides(self, prompt: object, negative_prompt: object) -> dict[str, list[str]]:
        """The texts that must be encoded for each side of a call."""
        texts = {POSITIVE: texts_of(prompt, "prompt")}
        if negative_prompt is not None or not self.manifest.zero_negative:
            negative = "" if negative_prompt is None else negative_prompt
            texts[NEGATIVE] = texts_of(negative, "negative_prompt", len(texts[POSITIVE]))
        return texts

    def plan(
        self,
        readers: Sequence[PromptReader],
        sides: Mapping[str, Sequence[str]],
        clip_skip: int | None,
        max_windows: float = math.inf,
    ) -> Call:
        """Split a call's texts into windows, once `readers` have found their triggers. Raises past `max_windows`."""
        check_clip_skip(clip_skip, self._layers)
        for_each = {side: [texts] * len(readers) for side, texts in sides.items()}
        call = plan_call(self.recipe, readers, for_each, clip_skip=clip_skip)
        if (total := 2 * call.windows * len(sides[POSITIVE])) > max_windows:
            raise BadValueError(
                f"These prompts and their negatives take {total} windows, and the limit is {max_windows}. "
                "Send fewer or shorter ones."
            )
        return call

    def prepare(self, call: Call, windows_of: Callable[[ExportedEncoder, Batch], list[WindowInput]]) -> PreparedCall:
        """List what each encoder must run for a call. `windows_of` gives a batch's windows with their vectors."""
        wanted = []
        for batch in call.batches:
            encoder = self.encoders[batch.reader.role]
            is_known = batch.side == EMPTY and (encoder.role.name, batch.left_out) in self._empty
            names = encoder.names(batch.left_out)
            wanted.append([] if is_known else [WindowRequest(window, names) for window in windows_of(encoder, batch)])
        return PreparedCall(call, wanted)

    def result_bytes(self, prepared: PreparedCall) -> int:
        """The size in bytes of the hidden states that `finish` will give for this call."""
        batch = prepared.call.batches[0]
        return 2 * len(batch.plans) * prepared.call.windows * batch.reader.length * self._position_bytes

    def run(self, calls: Sequence[PreparedCall]) -> RunResult:
        """Run the windows of all these calls together, in one pass of each encoder."""
        outputs: list[CallOutputs] = [[[] for _ in prepared.windows] for prepared in calls]
        total = 0
        for role, encoder in self.encoders.items():
            own = [
                (wanted, found)
                for prepared, for_call in zip(calls, outputs, strict=True)
                for batch, windows, found in zip(prepared.call.batches, prepared.windows, for_call, strict=True)
                if batch.reader.role.name == role.name
                for wanted in windows
            ]
            rows, computed = encoder.runner.run([wanted for wanted, _ in own])
            total += computed
            for (_, found), row in zip(own, rows, strict=True):
                found.append(row)
        return RunResult(outputs, total)

    def finish(self, prepared: PreparedCall, outputs: CallOutputs) -> Arrays:
        """Weight and join a call's outputs into the keyword arguments for `pipe(...)`, as new arrays."""
        encoded = []
        for batch, found in zip(prepared.call.batches, outputs, strict=True):
            if batch.side == EMPTY:
                own = [[value.copy() for value in row] for row in found]
                found = self._empty.setdefault((batch.reader.role.name, batch.left_out), own)
            encoded.append(self.encoders[batch.reader.role].encoded(found, batch.left_out))
        result = conditioning(prepared.call, encoded, np)
        if f"{NEGATIVE}prompt_embeds" not in result:
            result |= {NEGATIVE + name: np.zeros_like(value) for name, value in result.items()}
        return result

    def check(self) -> None:
        """Raise unless each encoder still gives what PyTorch gave."""
        for encoder in self.encoders.values():
            encoder.runner.check(encoder.runner.session(()))
