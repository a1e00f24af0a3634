"""Names and writes the files of a training run, and never replaces one that the run did not write."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, NotFoundError
from ti_loader.gallery.page import page_in
from ti_loader.sources import read_embeddings
from ti_loader.storage.base import is_hidden
from ti_loader.storage.folder import exists, local_path, write_file
from ti_loader.training.checkpoint import FILE, Checkpoint


class RunFolder:
    """A run's output file and the folder beside it. For the output `toy.safetensors`, that folder is `toy-run`.

    Attributes:
        output: The embedding file that the run ends with.
        path: The folder, which holds the state, each checkpoint's embedding, the sample pictures and the page.
    """

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.output = local_path(output)
        if self.output.suffix != ".safetensors":
            raise BadValueError(f"The output is a safetensors file. Name it {self.output.stem}.safetensors.")
        self.path = self.output.with_name(f"{self.output.stem}-run")
        self._state = self.path / FILE

    def open(self) -> Checkpoint | None:
        """The last checkpoint, or None for a new run. Refuses a run that would replace what it did not write."""
        state = Checkpoint.read(self._state) if exists(self._state) else None
        self._check_output(state)
        if state is None and exists(self.path) and not all(is_hidden(path.name) for path in self.path.iterdir()):
            raise BadValueError(
                f"{self.path} holds files, but no {self._state.name} to go on from. Choose another output, or move "
                "that folder away."
            )
        page_in(self.path)  # This refuses an `index.html` that ti_loader did not write.
        return state

    def _check_output(self, state: Checkpoint | None) -> None:
        if exists(self.output) and not (state and self._output_is_from(state)):
            raise BadValueError(
                f"{self.output} exists already, and this run did not write it. Choose another output, or move that "
                "file away."
            )

    def _output_is_from(self, state: Checkpoint) -> bool:
        """Whether the output file holds the embedding of this checkpoint, or of an earlier one of the same run."""
        last = state.embedding()
        with suppress(BadValueError, NotFoundError):
            found = [(embedding.trigger, embedding.digest) for embedding in read_embeddings(self.output)]
            return any(found == [(last.trigger, digest)] for digest in (last.digest, *state.digests))
        return False

    def save(self, state: Checkpoint) -> None:
        """Write `checkpoint.state`, from which the run resumes."""
        self._set_aside_earlier_files(state)
        state.write(self._state)

    def _set_aside_earlier_files(self, state: Checkpoint) -> None:
        """Rename the files that this step has from before, as it does when the run resumed from an older backup."""
        kept = self._embedding_path(state.step)
        if exists(kept) and kept.read_bytes() == formats.write(state.embedding()):
            return
        for path in filter(exists, (self.sample_path(state.step), kept)):
            path.replace(path.with_stem(f"{path.stem}-earlier-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"))

    def keep_embedding(self, state: Checkpoint) -> None:
        """Write a checkpoint's vectors as an embedding file, unless that file exists."""
        if not exists(path := self._embedding_path(state.step)):
            _write(path, state.embedding())

    def _embedding_path(self, step: int) -> Path:
        """The file's name includes the run's, because A1111 and ComfyUI take a file's name as its trigger."""
        return self.path / "checkpoints" / f"{self.output.stem}-{step:06d}.safetensors"

    def embedding_files(self, state: Checkpoint) -> dict[int, Path]:
        """The checkpoints' embedding files, by step. Format 1 kept none, and the user may have deleted some."""
        return {step: path for step, _ in state.validation if (path := self._embedding_path(step)).exists()}

    def best_step(self, state: Checkpoint) -> int:
        """The step with the lowest validation loss, among those whose embedding file exists."""
        return min(self.embedding_files(state), key=dict(state.validation).__getitem__)

    def sample_path(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step:06d}.png"

    def write_output(self, state: Checkpoint) -> None:
        self._check_output(state)  # A run takes hours, and the name may have been taken meanwhile.
        _write(self.output, state.embedding())


def _write(path: Path, embedding: Embedding) -> None:
    write_file(path, formats.write(embedding))
