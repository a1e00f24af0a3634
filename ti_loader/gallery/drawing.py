"""Draws the gallery's pairs of pictures: one with an embedding and one without, from the same prompt and seed."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.formats.refusals import summary_of
from ti_loader.gallery import pictures
from ti_loader.gallery.exhibits import Exhibit
from ti_loader.gallery.page import Picture
from ti_loader.pipeline.slots import require_slots

if TYPE_CHECKING:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline
    from PIL import Image

PLACE = "{}"  # Where the trigger goes in a prompt.
PROMPTS = ("a photo of {}", "a portrait of a person, {}")
NEGATIVE_PROMPTS = PROMPTS[1:]  # A negative embedding leaves the prompt, and the first then has no subject.
# Each embedding is drawn under this trigger. Its own may be a word of the prompt, or hold brackets that are markup.
_STAND_IN = "<ti-loader-exhibit>"
TRUE_CFG_SCALE = 4.0  # The guidance with which Flux heeds a negative prompt.
_MAX_GUIDANCE, _MAX_STEPS = 1000, 10_000
_CANNOT_DRAW = "The model cannot draw with these settings"
# Prompt markup around the trigger's place, which must go too when the trigger is left out.
_MARKUP = re.compile(r"embedding:\{\}|\(\{\}(:[-\d. ]+)?\)|\[\{\}\]")


def check_options(options: Mapping[str, float]) -> None:
    """Refuse a guidance or a number of steps with which no model can draw."""
    # Diffusers takes any guidance, and draws a black picture when the numbers overflow.
    if not abs(options.get("guidance_scale", 0)) <= _MAX_GUIDANCE:
        raise BadValueError(f"{_CANNOT_DRAW}: the guidance must be from -{_MAX_GUIDANCE} to {_MAX_GUIDANCE}.")
    if options.get("num_inference_steps", 1) > _MAX_STEPS:
        raise BadValueError(f"{_CANNOT_DRAW}: the number of steps must be {_MAX_STEPS:,} or less.")


@dataclass(frozen=True)
class DrawingSettings:
    """The settings with which every embedding is drawn.

    Attributes:
        prompts: The prompts, in which `{}` stands for the trigger. With none, `PROMPTS` are used.
        seeds: Each prompt is drawn from each of these.
        syntax: The prompt syntax, as `use_prompt_syntax` takes it.
        options: Further arguments for the pipeline, such as `num_inference_steps`.
    """

    prompts: Sequence[str] = ()
    seeds: Sequence[int] = (0,)
    syntax: str | None = None
    options: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_options(self.options)


@dataclass(frozen=True)
class PlannedPicture:
    """Everything that is needed to draw one picture.

    Attributes:
        picture: Its file, label and caption on the page.
        call: The pipeline's arguments, but for the generator.
        seed: The generator's seed.
        trigger: The trigger under which the embedding is loaded for this call.
        embedding: The embedding, or None for the picture without one.
    """

    picture: Picture
    call: Mapping[str, object]
    seed: int
    trigger: str
    embedding: Embedding | None


class Painter:
    """Plans and draws the pictures of one model."""

    def __init__(self, pipe: "DiffusionPipeline", brief: DrawingSettings) -> None:
        self.pipe, self.brief = pipe.with_textual_inversions(), brief
        self.pipe.set_progress_bar_config(disable=True)
        self.slots = require_slots(self.pipe)
        self._check_prompts()
        # With no syntax, a long prompt would be read whole with the trigger, and cut without it.
        self.pipe.use_prompt_syntax(brief.syntax or ("plain" if self.slots[0].recipe.many_windows else None))
        self._model = _fingerprint(pipe)
        self._parameters = inspect.signature(self.pipe.__call__).parameters

    def _check_prompts(self) -> None:
        """Refuse a faulty prompt now, so that its error is not reported as a problem of every embedding."""
        blank = Embedding(_STAND_IN, {slot.role.part: torch.zeros(slot.socket.width) for slot in self.slots})
        trial = self.pipe.with_textual_inversions(blank)
        trial.use_prompt_syntax(self.brief.syntax)
        for prompt in self.brief.prompts:
            try:
                trial.explain_prompt(_filled(prompt, _STAND_IN))
            except BadValueError as error:
                raise BadValueError(str(error).replace(_STAND_IN, PLACE)) from error

    def plan_for(self, exhibit: Exhibit, *, negative: bool) -> list[PlannedPicture]:
        """Plan two pictures for each prompt and seed: one with the exhibit's embedding, and one without."""
        plans = []
        for prompt in self.brief.prompts or (NEGATIVE_PROMPTS if negative else PROMPTS):
            for seed in self.brief.seeds:
                plans += [self._plan(prompt, seed, shown, negative) for shown in (exhibit, None)]
        return plans

    def _plan(self, prompt: str, seed: int, exhibit: Exhibit | None, negative: bool) -> PlannedPicture:
        """Plan one picture. Its file is named by a hash of all that decides its pixels."""
        embedding, trigger, shown, shelf = None, "", "", None
        if exhibit:
            embedding, shown, shelf = exhibit.embedding, exhibit.trigger, exhibit.shelf
            # An encoder that gets no vectors reads the trigger as text, so then the real spelling must be used.
            trigger = _apart(embedding.trigger, prompt) if len(embedding.vectors) < len(self.slots) else _STAND_IN
        call: dict[str, object] = {**self.brief.options, "prompt": _filled(prompt, "" if negative else trigger)}
        caption = _filled(prompt, "" if negative else shown)
        if negative:
            call |= self._negative_side(trigger)
            caption += f" · negative: {shown}" * bool(shown)
        vectors = embedding and (embedding.digest, embedding.shapes, embedding.encoders)
        inputs = json.dumps([self._model, self.brief.syntax, call, seed, vectors], sort_keys=True)
        label = "without" if not exhibit else "as negative" if negative else "with"
        picture = Picture(pictures.file_for(inputs.encode(), shelf), label, f"{caption} · seed {seed}")
        return PlannedPicture(picture, call, seed, trigger, embedding)

    def _negative_side(self, trigger: str) -> dict[str, object]:
        """The pipeline's arguments that put the trigger, which may be empty, into the negative prompt."""
        if "true_cfg_scale" in self._parameters:  # Without this, Flux ignores its negative prompt.
            return {"negative_prompt": trigger, "true_cfg_scale": TRUE_CFG_SCALE}
        if self.brief.options.get("guidance_scale", 2) <= 1:
            raise BadValueError("A guidance of 1 or less ignores the negative prompt. Give a higher --guidance.")
        return {"negative_prompt": trigger} if trigger else {}

    def draw(
        self, plans: Sequence[PlannedPicture], folder: Path
    ) -> Iterator[tuple[PlannedPicture, BadValueError | None]]:
        """Draw the pictures that the folder lacks. Each is yielded with None, or with its embedding's error."""
        wanted = {plan.picture.file: plan for plan in plans}
        missing = [plan for file, plan in wanted.items() if not (folder / file).exists()]
        done = len(wanted) - len(missing)
        for plan in tqdm(missing, "Drawing", len(wanted), initial=done, unit="picture", disable=not missing):
            try:
                pictures.save(self._picture(plan), folder / plan.picture.file)
            except BadValueError as error:
                if plan.embedding is None:
                    raise
                yield plan, error
            except ValueError as error:  # This is how diffusers refuses a size or a number of steps.
                raise BadValueError(f"{_CANNOT_DRAW}: {summary_of(error)}") from error
            else:
                yield plan, None

    def _picture(self, plan: PlannedPicture) -> "Image.Image":
        pipe = self.pipe
        if plan.embedding:  # It is made anew without its other names, which could be words of the prompt.
            alone = Embedding(plan.trigger, plan.embedding.vectors, encoders=plan.embedding.encoders)
            pipe = pipe.with_textual_inversions(alone, allow_replacement=True)
        picture: Image.Image = pipe(**plan.call, generator=torch.Generator().manual_seed(plan.seed)).images[0]
        return picture


def _apart(trigger: str, prompt: str) -> str:
    """The trigger, in brackets if it would also fire on a word of the prompt."""
    return f"<{trigger}>" if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", prompt, re.IGNORECASE) else trigger


def _filled(prompt: str, trigger: str) -> str:
    """The prompt with the trigger at `{}`, or else at its end. An empty trigger leaves no gap or stray comma."""
    if PLACE not in prompt:
        return ", ".join(filter(None, [prompt, trigger]))
    if trigger:
        return prompt.replace(PLACE, trigger)
    while _MARKUP.search(prompt):
        prompt = _MARKUP.sub(PLACE, prompt)
    emptied = prompt.replace(PLACE, "")
    return " ".join(re.sub(r",\s*,", ",", emptied).split()).replace(" ,", ",").strip(", ")


def _fingerprint(pipe: "DiffusionPipeline") -> str:
    """A hash of the model's weights and settings. Its path is left out, so a model that moved keeps its pictures."""
    digest = hashlib.sha256()
    for _, part in [("", pipe), *sorted(pipe.components.items())]:
        digest.update(json.dumps([type(part).__name__, _settings_of(part)], sort_keys=True, default=str).encode())
        for tensor in part.parameters() if isinstance(part, torch.nn.Module) else ():
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _settings_of(part: object) -> object:
    """The settings that affect a pipeline component's results, without its path or its library's version."""
    if isinstance(part, PreTrainedTokenizerBase):
        return part.get_vocab(), part.pad_token, part.model_max_length
    config = getattr(part, "config", {})
    settings = config if isinstance(config, Mapping) else config.to_dict()
    return {name: value for name, value in settings.items() if not name.startswith(("_", "transformers_version"))}
