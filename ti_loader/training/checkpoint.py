"""Stores everything that a run needs to resume in one safetensors file, and detects damage to that file."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch

from ti_loader.embedding import Embedding, checked_trigger
from ti_loader.errors import TILoaderError, check_format
from ti_loader.storage.folder import write_file

FILE = "checkpoint.state"  # It is safetensors, but with that suffix a load of the folder would try to read it.
FORMAT = 2
_KEY = "ti_loader.checkpoint"


@dataclass
class Checkpoint:
    """The state of a run after `len(losses)` steps. The attributes' names are the keys in the stored file.

    Attributes:
        recipe: The run's identity: the values that must stay the same for it to resume. See `identity.py`.
        losses: The training loss of each step.
        validation: Pairs of a step and the validation loss after it.
        scaler: The state of the loss scaler that float16 training uses. It is empty in other precisions.
        facts: The base model and the settings of the last step, for the embedding's metadata. Format 1 has none.
        digests: The digests of the embeddings at earlier checkpoints. They let the run recognise a file that it wrote.
        tensors: For each text encoder's index `i`, the vectors as `i.vectors`, and the optimizer's state for them.
    """

    recipe: dict[str, object]
    losses: list[float] = field(default_factory=list)
    validation: list[tuple[int, float]] = field(default_factory=list)
    scaler: dict[str, float] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def trigger(self) -> str:
        return checked_trigger(self.recipe["trigger"])

    def embedding(self) -> Embedding:
        """The vectors as an embedding, with the step, the validation loss and `facts` as its metadata."""
        parts = [self.tensors[name] for name in sorted(self.tensors) if name.endswith(".vectors")]
        facts = self.facts | {"steps": str(self.step), "validation_loss": f"{self.validation[-1][1]:.6g}"}
        return Embedding(self.trigger, parts, metadata=facts)

    def copy_from(self, optimizer: torch.optim.Optimizer) -> None:
        """Copy the optimizer's vectors and state into this checkpoint."""
        if self.tensors:
            self.digests.append(self.embedding().digest)
        for index, vectors in enumerate(optimizer.param_groups[0]["params"]):
            for name, value in {"vectors": vectors, **optimizer.state.get(vectors, {})}.items():
                self.tensors[f"{index}.{name}"] = value.detach().to("cpu", copy=True)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        """Copy this checkpoint's vectors and state into the optimizer."""
        states = self._by_encoder()
        for index, state in states.items():
            optimizer.param_groups[0]["params"][index].data.copy_(state.pop("vectors"))
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})

    def _by_encoder(self) -> dict[int, dict[str, torch.Tensor]]:
        states: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in self.tensors.items():
            number, name = key.split(".")
            states.setdefault(int(number), {})[name] = value.clone()
        return states

    def write(self, path: Path) -> None:
        fields = {"format": FORMAT} | {name: value for name, value in vars(self).items() if name != "tensors"}
        text = json.dumps(fields)
        write_file(path, safetensors.torch.save(self.tensors, {_KEY: text, "sha256": _checksum(text, self.tensors)}))

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        """Read a checkpoint's file. One that is damaged, or of a newer format, is refused."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata()
            fields, tensors = json.loads(header[_KEY]), safetensors.torch.load(path.read_bytes())
            check_format(f"The checkpoint {path}", version := fields.pop("format"), FORMAT)
            found = cls(**fields, tensors=tensors)
            if version > 1 and header["sha256"] != _checksum(header[_KEY], tensors):
                raise ValueError("its checksum differs")
            if version == 1 and any(map(_has_holes, found._by_encoder().values())):
                raise ValueError("some of its values are zeroed")
            found.embedding()  # This raises if the vectors, the trigger or the validation losses are unusable.
        except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
            raise TILoaderError(
                f"The checkpoint {path} is damaged ({error}). Restore it from a backup, or start a run with another "
                "output. That run can start from any embedding that this one wrote."
            ) from error
        return found


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(text.encode() + safetensors.torch.save(tensors)).hexdigest()


def _has_holes(state: dict[str, torch.Tensor]) -> bool:
    """Whether part of one encoder's state was overwritten with zeros. This stands in for a checksum in format 1.

    AdamW leaves no exact zero in a row that it has trained, and even a progressive run always trains the first row.
    """
    if "step" not in state:  # Float16's loss scaling may skip the first steps.
        return False
    values = torch.stack([state["vectors"], state["exp_avg"], state["exp_avg_sq"]])
    trained = values[1:].any(0).any(-1)
    return not (state["step"] and trained[0] and values[:, trained].all())
