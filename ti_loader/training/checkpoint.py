"""A run's state in one safetensors file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ti_loader.errors import BadValueError, TILoaderError, check_format
from ti_loader.storage.folder import write_file

FORMAT = 1
FILE = "checkpoint.state"  # With this suffix, loading the folder does not take it for an embedding.


@dataclass
class Checkpoint:
    """A run after `len(losses)` steps.

    Attributes:
        recipe: What must stay the same for the run to go on.
        validation: Pairs of a step and the validation loss after it.
        scaler: The state of float16's loss scaling.
        tensors: For each encoder's index `i`, `i.vectors` and the optimizer's state.
    """

    recipe: dict[str, Any]
    losses: list[float] = field(default_factory=list)
    validation: list[tuple[int, float]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    def take(self, optimizer: torch.optim.Optimizer) -> None:
        for index, vectors in enumerate(optimizer.param_groups[0]["params"]):
            for name, value in {"vectors": vectors, **optimizer.state.get(vectors, {})}.items():
                self.tensors[f"{index}.{name}"] = value.detach().to("cpu", copy=True)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        states: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in self.tensors.items():
            number, name = key.split(".")
            states.setdefault(int(number), {})[name] = value.clone()
        for index, state in states.items():
            optimizer.param_groups[0]["params"][index].data.copy_(state.pop("vectors"))
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})

    def write(self, folder: Path) -> None:
        fields = {"format": FORMAT} | {name: value for name, value in vars(self).items() if name != "tensors"}
        write_file(folder / FILE, safetensors.torch.save(self.tensors, {"ti_loader.checkpoint": json.dumps(fields)}))

    @classmethod
    def resumed(cls, folder: Path, recipe: dict[str, Any]) -> "Checkpoint":
        """The checkpoint in a folder, or a new run's."""
        path = folder / FILE
        if not path.exists():
            return cls(recipe)
        try:
            with safetensors.safe_open(path, "pt") as file:
                fields = json.loads(file.metadata()["ti_loader.checkpoint"])
            check_format(f"The checkpoint {path}", fields.pop("format"), FORMAT)
            found = cls(**fields, tensors=safetensors.torch.load(path.read_bytes()))
        except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
            raise TILoaderError(f"The checkpoint {path} is damaged ({error}). Delete it to start again.") from error
        if changed := [name for name, value in found.recipe.items() if not _same(recipe.get(name), value)]:
            raise BadValueError(
                f"{path} belongs to a run that differs in {', '.join(changed)}. Repeat that run's options to go on "
                "with it, or choose another output."
            )
        return found


def _same(found: Any, expected: Any) -> bool:
    """A list is a sample of weights, which another precision rounds in another way."""
    if isinstance(expected, list):
        return torch.allclose(torch.tensor(found), torch.tensor(expected), rtol=0.01, atol=1e-6)
    return bool(found == expected)
