"""Makes a whole training run: it starts or resumes, takes the steps, and writes checkpoints and the output."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm

from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.pipeline.mixin import attach
from ti_loader.storage.folder import exists
from ti_loader.training import identity, provenance, reports
from ti_loader.training.batches import BatchSource
from ti_loader.training.checkpoint import Checkpoint
from ti_loader.training.dataset import ImageTextDataset
from ti_loader.training.folder import RunFolder
from ti_loader.training.model import TextualInversionModel, logger
from ti_loader.training.settings import Settings
from ti_loader.training.starts import read_start
from ti_loader.training.stepper import Stepper

if TYPE_CHECKING:
    from boto3 import Session
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline


@dataclass(frozen=True)
class Result:
    """What `train` returns: the embedding, the losses and the files of a finished run.

    Attributes:
        embedding: The embedding after the last step, with the base model and the settings in its `metadata`.
        losses: The training loss of each step.
        validation: The loss on fixed noise, by step, from step 0.
        folder: Where `index.html`, `checkpoints/`, `samples/` and `loss.png` are.
        is_main: Whether this process wrote the files. Of several processes, only the main one does.
        checkpoints: The embedding file of each checkpoint, by step.
        best_step: The step of the checkpoint with the lowest validation loss.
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
    pipe: "DiffusionPipeline",
    data: str | os.PathLike[str],
    trigger: str,
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    boto3_session: "Session | None" = None,
) -> Result:
    """Learn an embedding, write it to `output`, and leave it loaded in the pipeline.

    The run keeps its checkpoints in a folder beside `output`. The same call again resumes from the last one.

    Args:
        pipe: An SD 1.x, SD 2.x or SDXL pipeline. It is frozen and moved to Accelerate's device.
        data: A folder or S3 prefix of pictures, or WebDataset shards, as for `ImageTextDataset`.
        trigger: The new embedding's trigger.
        output: A `.safetensors` file that does not exist yet, unless this run wrote it.
        settings: How to train. By default, `Settings()`.
        boto3_session: The session for `data` and `init` on S3. By default, boto3's usual settings apply.

    Returns:
        The embedding, the losses and the checkpoints' files.

    Raises:
        TILoaderError: The data or a setting cannot be used, the output or its folder is another run's, the
            checkpoint is damaged, or the loss is not finite. The pipeline keeps the embeddings that it had.

    Example:
        >>> settings = Settings(vectors=2, init="toy", steps=2)  # A real run takes a thousand steps or more.
        >>> train(pipe, "pictures", "<cat-toy>", "cat-toy.safetensors", settings).best
        PosixPath('cat-toy-run/checkpoints/cat-toy-000002.safetensors')
    """
    settings, run, accelerator = settings or Settings(), RunFolder(output), Accelerator()
    stored, start = run.open(), read_start(settings.start, boto3_session)
    earlier = attach(pipe).to(accelerator.device).textual_inversions.get(trigger)
    model = TextualInversionModel(
        pipe, trigger, vectors=settings.vectors, init=start, gradient_checkpointing=settings.gradient_checkpointing
    )
    try:
        stepper = Stepper(BatchSource(_dataset(model, data, settings, boto3_session), model, settings), accelerator)
        state = _resumed(stepper, _from_main(stored), identity.identity_of(stepper, start), run)
        _make_steps(stepper, state, run, provenance.facts_of(stepper, start))
        model.sync()
        files: dict[int, Path] = {}
        best = 0
        if accelerator.is_main_process:
            run.write_output(state)
            files, best = run.embedding_files(state), run.best_step(state)
        state, files, best = _from_main((state, files, best))
    except BaseException:
        pipe.unload_textual_inversion_embeddings(model.trigger)
        pipe.load_textual_inversion_embeddings([earlier] if earlier else [], allow_replacement=True)
        raise
    validation = dict(state.validation)
    return Result(state.embedding(), state.losses, validation, run.path, accelerator.is_main_process, files, best)


def _from_main[T](value: T) -> T:
    """Give every process the main process's value, so that other hosts need no access to its disk."""
    values = [value]
    broadcast_object_list(values)
    return values[0]


def _dataset(
    model: TextualInversionModel, data: str | os.PathLike[str], settings: Settings, session: "Session | None"
) -> ImageTextDataset:
    pipe = model.pipe
    size = settings.size or pipe.unet.config.sample_size * pipe.vae_scale_factor
    if size % 8:
        raise BadValueError(f"size is {size}. Pass a multiple of 8.")
    second = getattr(pipe, "tokenizer_2", None)
    return ImageTextDataset(
        data, pipe.tokenizer, model.trigger, size=size, kind=settings.kind, tokenizer_2=second, boto3_session=session
    )


def _resumed(stepper: Stepper, state: Checkpoint | None, current: identity.Identity, run: RunFolder) -> Checkpoint:
    """The state to continue from, which is also put into the stepper. Another run's checkpoint is refused."""
    if state is None:
        return Checkpoint(current)
    if changed := identity.differences(state.recipe, current):
        raise BadValueError(
            f"{run.path} belongs to a run that differs in {', '.join(changed)}. Repeat that run's options to go on "
            "with it, or choose another output."
        )
    state.restore(stepper.optimizer)
    if state.scaler:
        stepper.scaler.load_state_dict(state.scaler)
    if "text encoder" not in state.recipe:  # The checkpoint is of format 1.
        identity.check_format_1_model(stepper, state, run.path)
    if state.step > stepper.settings.steps:
        raise BadValueError(f"The run in {run.path} has made {state.step} steps already. Ask for as many, or more.")
    state.recipe = current
    return state


def _make_steps(stepper: Stepper, state: Checkpoint, run: RunFolder, facts: dict[str, str]) -> None:
    """Train from the state's step to the last. Only the main process validates and writes files."""
    settings, is_main = stepper.settings, stepper.accelerator.is_main_process
    text = settings.sample_prompt or stepper.batches.dataset.pictures[0].captions[0]
    prompt = reports.sample_prompt(stepper.model.pipe, text, stepper.model.trigger)
    if is_main and state.step:
        _write_reports(stepper, state, run, prompt)  # The run may have been killed before it wrote these.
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
            _update_checkpoint(stepper, state, facts)
            run.save(state)
            _write_reports(stepper, state, run, prompt)


def _update_checkpoint(stepper: Stepper, state: Checkpoint, facts: dict[str, str]) -> None:
    """Validate, and copy the stepper's vectors and optimizer state into the checkpoint."""
    if not math.isfinite(loss := stepper.validate()):
        raise TILoaderError(
            f"The validation loss is not finite at step {state.step}. Go on with a lower learning rate."
        )
    state.validation.append((state.step, loss))
    state.scaler, state.facts = stepper.scaler.state_dict(), facts
    state.copy_from(stepper.optimizer)


def _write_reports(stepper: Stepper, state: Checkpoint, run: RunFolder, prompt: str) -> None:
    """Write the last checkpoint's embedding and sample picture if they are missing, and update the run's page."""
    run.keep_embedding(state)
    if not exists(path := run.sample_path(state.step)):
        stepper.model.sync()
        reports.write_sample(stepper.model.pipe, prompt, stepper.batches.dataset.size, path)
    reports.write_gallery(state, run)
