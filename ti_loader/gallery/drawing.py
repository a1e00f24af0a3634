"""Pictures with and without each embedding, from the same prompts and seeds."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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

PLACE = "{}"
PROMPTS = ("a photo of {}", "a portrait of a person, {}")
NEGATIVE_PROMPTS = PROMPTS[1:]  # Without the trigger, the first has no subject.
# Each embedding is drawn under this trigger. Its own may be a word of the prompt, or hold brackets that are markup.
_STAND_IN = "<ti-loader-exhibit>"
TRUE_CFG_SCALE = 4.0
_MAX_GUIDANCE, _MAX_STEPS = 1000, 10_000
_CANNOT_DRAW = "The model cannot draw with these settings"
_MARKUP = re.compile(r"embedding:\{\}|\(\{\}(:[-\d. ]+)?\)|\[\{\}\]")


@dataclass(frozen=True)
class Brief:
    """What is drawn for each embedding. `options` go to the pipeline, and no `prompts` means the usual ones."""

    prompts: Sequence[str] = ()
    seeds: Sequence[int] = (0,)
    syntax: str | None = None
    options: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Diffusers takes any guidance, and draws a black picture when the numbers overflow.
        if not abs(self.options.get("guidance_scale", 0)) <= _MAX_GUIDANCE:
            raise BadValueError(f"{_CANNOT_DRAW}: the guidance must be from -{_MAX_GUIDANCE} to {_MAX_GUIDANCE}.")
        if self.options.get("num_inference_steps", 1) > _MAX_STEPS:
            raise BadValueError(f"{_CANNOT_DRAW}: the number of steps must be {_MAX_STEPS:,} or less.")


@dataclass(frozen=True)
class Job:
    """One picture to draw. `call` holds the pipeline's arguments, and `embedding` is loaded as `trigger`."""

    picture: Picture
    call: Mapping[str, Any]
    seed: int
    trigger: str
    embedding: Embedding | None


class Painter:
    """Plans and draws the pictures of one model."""

    def __init__(self, pipe: Any, brief: Brief) -> None:
        self.pipe, self.brief = pipe.with_textual_inversions(), brief
        self.pipe.set_progress_bar_config(disable=True)
        self.slots = require_slots(self.pipe)
        self._check_prompts()
        # With no syntax, a long prompt would be read whole with the trigger, and cut without it.
        self.pipe.use_prompt_syntax(brief.syntax or ("plain" if self.slots[0].recipe.many_windows else None))
        self._model = _fingerprint(pipe)
        self._parameters = inspect.signature(pipe.__call__).parameters

    def _check_prompts(self) -> None:
        """A fault in a prompt is refused now, so that it is not blamed on every embedding."""
        blank = Embedding(_STAND_IN, {slot.role.part: torch.zeros(slot.socket.width) for slot in self.slots})
        trial = self.pipe.with_textual_inversions(blank)
        trial.use_prompt_syntax(self.brief.syntax)
        for prompt in self.brief.prompts:
            try:
                trial.explain_prompt(_filled(prompt, _STAND_IN))
            except BadValueError as error:
                raise BadValueError(str(error).replace(_STAND_IN, PLACE)) from error

    def jobs_for(self, exhibit: Exhibit, *, negative: bool) -> list[Job]:
        """A pair for each prompt and seed: with the embedding, and without it."""
        jobs = []
        for prompt in self.brief.prompts or (NEGATIVE_PROMPTS if negative else PROMPTS):
            for seed in self.brief.seeds:
                jobs += [self._job(prompt, seed, shown, negative) for shown in (exhibit, None)]
        return jobs

    def _job(self, prompt: str, seed: int, exhibit: Exhibit | None, negative: bool) -> Job:
        embedding, trigger, shown, shelf = None, "", "", None
        if exhibit:
            embedding, shown, shelf = exhibit.embedding, exhibit.trigger, exhibit.shelf
            # An encoder that gets no vectors reads the trigger as text, so then its spelling is part of the look.
            trigger = _apart(embedding.trigger, prompt) if len(embedding.vectors) < len(self.slots) else _STAND_IN
        call: dict[str, Any] = {**self.brief.options, "prompt": _filled(prompt, "" if negative else trigger)}
        caption = _filled(prompt, "" if negative else shown)
        if negative:
            call |= self._negative_side(trigger)
            caption += f" · negative: {shown}" * bool(shown)
        vectors = embedding and (embedding.digest, embedding.shapes, embedding.encoders)
        inputs = json.dumps([self._model, self.brief.syntax, call, seed, vectors], sort_keys=True)
        label = "without" if not exhibit else "as negative" if negative else "with"
        picture = Picture(pictures.file_for(inputs.encode(), shelf), label, f"{caption} · seed {seed}")
        return Job(picture, call, seed, trigger, embedding)

    def _negative_side(self, trigger: str) -> dict[str, Any]:
        if "true_cfg_scale" in self._parameters:  # Without this, Flux ignores its negative prompt.
            return {"negative_prompt": trigger, "true_cfg_scale": TRUE_CFG_SCALE}
        if self.brief.options.get("guidance_scale", 2) <= 1:
            raise BadValueError("A guidance of 1 or less ignores the negative prompt. Give a higher --guidance.")
        return {"negative_prompt": trigger} if trigger else {}

    def draw(self, jobs: Sequence[Job], folder: Path) -> Iterator[tuple[Job, BadValueError | None]]:
        """Draw the pictures that the folder lacks. Yields each such job, with the refusal of its embedding if any."""
        wanted = {job.picture.file: job for job in jobs}
        missing = [job for file, job in wanted.items() if not (folder / file).exists()]
        done = len(wanted) - len(missing)
        for job in tqdm(missing, "Drawing", len(wanted), initial=done, unit="picture", disable=not missing):
            try:
                pictures.save(self._picture(job), folder / job.picture.file)
            except BadValueError as error:
                if job.embedding is None:
                    raise
                yield job, error
            except ValueError as error:  # This is how diffusers refuses a size or a number of steps.
                raise BadValueError(f"{_CANNOT_DRAW}: {summary_of(error)}") from error
            else:
                yield job, None

    def _picture(self, job: Job) -> Any:
        pipe = self.pipe
        if job.embedding:  # It is made anew without its other names, which could be words of the prompt.
            alone = Embedding(job.trigger, job.embedding.vectors, encoders=job.embedding.encoders)
            pipe = pipe.with_textual_inversions(alone, allow_replacement=True)
        return pipe(**job.call, generator=torch.Generator().manual_seed(job.seed)).images[0]


def _apart(trigger: str, prompt: str) -> str:
    """The trigger, in brackets if it would also fire on a word of the prompt."""
    return f"<{trigger}>" if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", prompt, re.IGNORECASE) else trigger


def _filled(prompt: str, trigger: str) -> str:
    """The prompt with the trigger at `{}`, or else at its end. With no trigger, the gap and its comma are closed."""
    if PLACE not in prompt:
        return ", ".join(filter(None, [prompt, trigger]))
    if trigger:
        return prompt.replace(PLACE, trigger)
    while _MARKUP.search(prompt):
        prompt = _MARKUP.sub(PLACE, prompt)
    emptied = prompt.replace(PLACE, "")
    return " ".join(re.sub(r",\s*,", ",", emptied).split()).replace(" ,", ",").strip(", ")


def _fingerprint(pipe: Any) -> str:
    """A hash of the weights and the settings. So a model that only moved keeps its pictures."""
    digest = hashlib.sha256()
    for _, part in [("", pipe), *sorted(pipe.components.items())]:
        digest.update(json.dumps([type(part).__name__, _settings_of(part)], sort_keys=True, default=str).encode())
        for tensor in part.parameters() if isinstance(part, torch.nn.Module) else ():
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _settings_of(part: Any) -> object:
    """What shapes a part's results besides its weights. Its path and its library's version do not."""
    if isinstance(part, PreTrainedTokenizerBase):
        return part.get_vocab(), part.pad_token, part.model_max_length
    config = getattr(part, "config", {})
    settings = config if isinstance(config, Mapping) else config.to_dict()
    return {name: value for name, value in settings.items() if not name.startswith(("_", "transformers_version"))}
