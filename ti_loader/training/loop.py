"""A whole training run."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm

from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.pipeline.mixin import attach
from ti_loader.training import recipe, reports
from ti_loader.training.batches import Batches
from ti_loader.training.checkpoint import Checkpoint
from ti_loader.training.dataset import ImageTextDataset
from ti_loader.training.folder import RunFolder
from ti_loader.training.model import TextualInversionModel, logger
from ti_loader.training.settings import Settings
from ti_loader.training.starts import read_start
from ti_loader.training.stepper import Stepper

if TYPE_CHECKING:
    from boto3 import Session

# How far a loss may move, as a share of itself, between CPUs that round float32 differently. They differ by about 1e-7.
_FLOAT32_ROUNDING = 2e-6


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        embedding: That of the last step, with the base model and the settings in its `metadata`.
        losses: The training loss of each step.
        validation: The loss on fixed noise, by step, from step 0.
        folder: Where `index.html`, `checkpoints/`, `samples/` and `loss.png` are.
        is_main: Whether this process wrote the files.
        checkpoints: The embedding file of each checkpoint, by step.
        best_step: The one of those with the lowest validation loss.
    """

    embedding: Embedding
    losses: list[float]
    validation: dict[int, float]
    folder: Path
    is_main: bool
    checkpoints: dict[int, Path]
    best_step: int

    @property
    def best(self) -> Path:
        """The embedding file of the checkpoint with the lowest validation loss."""
        return self.checkpoints[self.best_step]


def train(
    pipe: Any,
    data: str | os.PathLike[str],
    trigger: str,
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    boto3_session: "Session | None" = None,
) -> Result:
    """Learn an embedding, write it to `output`, and leave it loaded in the pipeline.

    The run keeps its checkpoints in a folder beside `output`. The same call again goes on from the last.

    Args:
        pipe: An SD 1.x, SD 2.x or SDXL pipeline. It is frozen and moved to Accelerate's device.
        data: What `ImageTextDataset` takes.
        trigger: The new embedding's trigger.
        output: A `.safetensors` file that does not exist yet, unless this run wrote it.
        settings: How to train.
        boto3_session: The session for `data` and `init` on S3. By default, boto3's usual settings apply.

    Returns:
        The embedding, the losses and the checkpoints' files.

    Raises:
        TILoaderError: The data or a setting cannot be used, the output or its folder is another run's, the
            checkpoint is damaged, or the loss is not finite. The pipeline keeps the embeddings that it had.

    Example:
        >>> train(pipe, "pictures", "<cat-toy>", "cat-toy.safetensors", Settings(vectors=2, init="toy")).best
        PosixPath('cat-toy-run/checkpoints/cat-toy-000750.safetensors')
    """
    settings, run, accelerator = settings or Settings(), RunFolder(output), Accelerator()
    stored, start = run.open(), read_start(settings.start, boto3_session)
    earlier = attach(pipe).to(accelerator.device).textual_inversions.get(trigger)
    model = TextualInversionModel(
        pipe, trigger, vectors=settings.vectors, init=start, gradient_checkpointing=settings.gradient_checkpointing
    )
    try:
        stepper = Stepper(Batches(_dataset(model, data, settings, boto3_session), model, settings), accelerator)
        state = _resumed(stepper, _from_main(stored), recipe.recipe_of(stepper, start), run)
        _run(stepper, state, run, recipe.facts_of(stepper, start))
        model.sync()
        files = None
        if accelerator.is_main_process:
            run.write_output(state)
            files = state, run.kept(state), run.best_step(state)
        state, kept, best = _from_main(files)
    except BaseException:
        pipe.unload_textual_inversion_embeddings(model.trigger)
        pipe.load_textual_inversion_embeddings([earlier] if earlier else [], allow_replacement=True)
        raise
    validation = dict(state.validation)
    return Result(state.embedding(), state.losses, validation, run.path, accelerator.is_main_process, kept, best)


def _from_main(value: object) -> Any:
    """The main process's value. Other hosts need not see its disk."""
    return broadcast_object_list([value])[0]


def _dataset(model: TextualInversionModel, data: Any, settings: Settings, session: Any) -> ImageTextDataset:
    pipe = model.pipe
    size = settings.size or pipe.unet.config.sample_size * pipe.vae_scale_factor
    if size % 8:
        raise BadValueError(f"size is {size}. Pass a multiple of 8.")
    options = {"tokenizer_2": getattr(pipe, "tokenizer_2", None), "boto3_session": session}
    return ImageTextDataset(data, pipe.tokenizer, model.trigger, size=size, kind=settings.kind, **options)


def _resumed(stepper: Stepper, state: Checkpoint | None, current: recipe.Recipe, run: RunFolder) -> Checkpoint:
    """The state to go on from, with the stepper set to it. Refuses another run's."""
    if state is None:
        return Checkpoint(current)
    if changed := recipe.differences(state.recipe, current):
        raise BadValueError(
            f"{run.path} belongs to a run that differs in {', '.join(changed)}. Repeat that run's options to go on "
            "with it, or choose another output."
        )
    state.restore(stepper.optimizer)
    if state.scaler:
        stepper.scaler.load_state_dict(state.scaler)
    if "text encoder" not in state.recipe:
        _check_format_1_model(stepper, state, run)
    if state.step > stepper.settings.steps:
        raise BadValueError(f"The run in {run.path} has made {state.step} steps already. Ask for as many, or more.")
    state.recipe = current
    return state


def _check_format_1_model(stepper: Stepper, state: Checkpoint, run: RunFolder) -> None:
    """Refuse a model that does not give the checkpoint's last validation loss again.

    Format 1 stores a few weights of the UNet and none of the text encoder or the VAE, so that loss is the only trace
    of the rest. Another precision can move it as far as a fine-tuned text encoder does, so it is refused too.
    """
    stored, found = state.validation[-1][1], stepper.validate()
    if not math.isclose(found, stored, rel_tol=_FLOAT32_ROUNDING):
        raise BadValueError(
            f"{run.path} belongs to a run that differs in text encoder, VAE, UNet, noise schedule or precision: its "
            f"validation loss was {stored:.8g}, and is {found:.8g} now. Its checkpoint is of format 1, which cannot "
            "tell those apart. Make one more step with that run's model and precision, on the same kind of device; "
            "after that, the precision and the device may change. Or start a new run from this run's output."
        )


def _run(stepper: Stepper, state: Checkpoint, run: RunFolder, facts: dict[str, str]) -> None:
    settings, is_main = stepper.settings, stepper.accelerator.is_main_process
    text = settings.sample_prompt or stepper.batches.dataset.samples[0].captions[0]
    prompt = reports.sample_prompt(stepper.model.pipe, text, stepper.model.trigger)
    if is_main and state.step:
        _show(stepper, state, run, prompt)  # A kill may have come between the checkpoint and these files.
    elif is_main:
        state.validation.append((0, stepper.validate()))
    logger.info("Training on %d pictures, from step %d.", len(stepper.batches.dataset), state.step)
    steps = range(state.step, settings.steps)
    for step in (progress := tqdm(steps, "Training", settings.steps, initial=state.step, disable=not is_main)):
        if not math.isfinite(loss := stepper.step(step)):
            raise TILoaderError(
                f"The loss is not finite at step {step + 1}, so the run has stopped. Its last good checkpoint, if "
                f"any, is in {run.path}. Run it again with a lower learning rate, or in bf16 or full precision."
            )
        state.losses.append(loss)
        progress.set_postfix(loss=loss, refresh=False)
        if is_main and (state.step % settings.checkpoint_every == 0 or state.step == settings.steps):
            _record(stepper, state, facts)
            run.save(state)
            _show(stepper, state, run, prompt)


def _record(stepper: Stepper, state: Checkpoint, facts: dict[str, str]) -> None:
    if not math.isfinite(loss := stepper.validate()):
        raise TILoaderError(
            f"The validation loss is not finite at step {state.step}. Go on with a lower learning rate."
        )
    state.validation.append((state.step, loss))
    state.scaler, state.facts = stepper.scaler.state_dict(), facts
    state.take(stepper.optimizer)


def _show(stepper: Stepper, state: Checkpoint, run: RunFolder, prompt: str) -> None:
    """Write the last checkpoint's embedding and sample, unless they are there, and bring the page up to date."""
    run.keep(state)
    if not (path := run.sample(state.step)).exists():
        stepper.model.sync()
        reports.write_sample(stepper.model.pipe, prompt, stepper.batches.dataset.size, path)
    reports.write_gallery(state, run)
