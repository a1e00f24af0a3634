"""The files of a run: its output, and the folder beside that."""

import os
from contextlib import suppress
from pathlib import Path

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError, NotFoundError
from ti_loader.gallery.page import page_in
from ti_loader.sources import read_embeddings
from ti_loader.storage.base import is_hidden
from ti_loader.storage.folder import local_path, write_file
from ti_loader.training.checkpoint import Checkpoint


class RunFolder:
    """For the output `toy.safetensors`, the folder `toy-run`."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.output = local_path(output)
        if self.output.suffix != ".safetensors":
            raise BadValueError(f"The output is a safetensors file. Name it {self.output.stem}.safetensors.")
        self.path = self.output.with_name(f"{self.output.stem}-run")
        self._state = self.path / "checkpoint.state"  # With this suffix, it is not taken for an embedding.

    def open(self) -> Checkpoint | None:
        """The last checkpoint, or None for a new run. Refuses a run that would replace what it did not write."""
        state = Checkpoint.read(self._state) if self._state.exists() else None
        self._check_output(state)
        if state is None and self.path.exists() and not all(is_hidden(path.name) for path in self.path.iterdir()):
            raise BadValueError(
                f"{self.path} holds files, but no {self._state.name} to go on from. Choose another output, or move "
                "that folder away."
            )
        page_in(self.path)
        return state

    def _check_output(self, state: Checkpoint | None) -> None:
        if self.output.exists() and not (state and self._output_is_from(state)):
            raise BadValueError(
                f"{self.output} exists already, and this run did not write it. Choose another output, or move that "
                "file away."
            )

    def _output_is_from(self, state: Checkpoint) -> bool:
        last = state.embedding()
        with suppress(BadValueError, NotFoundError):
            found = [(embedding.trigger, embedding.digest) for embedding in read_embeddings(self.output)]
            return any(found == [(last.trigger, digest)] for digest in (last.digest, *state.digests))
        return False

    def save(self, state: Checkpoint) -> None:
        state.write(self._state)

    def keep(self, state: Checkpoint) -> None:
        """Write a checkpoint's vectors as an embedding file, unless that is there."""
        if not (path := self._kept(state.step)).exists():
            _write(path, state.embedding())

    def _kept(self, step: int) -> Path:
        """A1111 and ComfyUI take a file's name as its trigger, so this has the run's name in it."""
        return self.path / "checkpoints" / f"{self.output.stem}-{step:06d}.safetensors"

    def kept(self, state: Checkpoint) -> dict[int, Path]:
        """The checkpoints' embedding files, by step. Format 1 kept none, and the user may have deleted some."""
        return {step: path for step, _ in state.validation if (path := self._kept(step)).exists()}

    def best_step(self, state: Checkpoint) -> int:
        return min(self.kept(state), key=dict(state.validation).__getitem__)

    def sample(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step:06d}.png"

    def write_output(self, state: Checkpoint) -> None:
        self._check_output(state)  # A run takes hours, and the name may have been taken meanwhile.
        _write(self.output, state.embedding())


def _write(path: Path, embedding: Embedding) -> None:
    write_file(path, formats.write(embedding))
