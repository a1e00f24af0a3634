"""The settings of a training run, with their defaults and their allowed ranges."""

import sys
from dataclasses import dataclass

import torch
from accelerate import Accelerator

from ti_loader.embedding import MAX_VECTORS
from ti_loader.errors import BadValueError
from ti_loader.sources import Source
from ti_loader.training.ranges import MAX_SIZE, check_number, check_whole_number

PRECISIONS = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The lowest and the highest value of each setting that is a whole number.
_WHOLE_NUMBERS = {
    "vectors": (1, MAX_VECTORS),  # The model's tokenizer sets a lower limit, which is checked once the model is known.
    "steps": (1, sys.maxsize),
    "checkpoint_every": (1, sys.maxsize),
    "batch_size": (1, 65_536),
    "accumulate": (1, 65_536),
    "size": (1, MAX_SIZE),
    "seed": (-(10**100), 10**100),
}
# A step at a lower rate is lost in float32's rounding. At a higher one, AdamW's weight decay flips the vectors' signs.
_LEARNING_RATES = 1e-10, 100


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How `train` trains. Every field is a keyword argument, and is checked when the settings are made.

    Attributes:
        vectors: How many vectors the embedding has. By default 1, or as many as the embedding in `init`.
        steps: How many optimizer steps the whole run has, counting those made before it was resumed.
        init: What the embedding starts from: words, or the source of one embedding. By default, the word in `kind`.
        kind: `"object"` or `"style"`. It chooses the caption templates for pictures with no caption.
        size: The pictures' side in pixels, a multiple of 8. By default, the model's own.
        batch_size: How many pictures one process takes in one forward pass.
        accumulate: How many forward passes make one step.
        learning_rate: AdamW's learning rate, which is constant.
        precision: `"no"` for float32, `"fp16"` or `"bf16"`. By default, what `accelerate launch` was given.
        gradient_checkpointing: Compute the UNet's activations again in the backward pass, to save memory.
        shuffle: Put the vectors in a new order for each picture.
        progressive: Begin with one vector, and add the others over the first half of the run.
        seed: Decides the order of the pictures, and each one's caption, noise and timestep.
        checkpoint_every: Steps between checkpoints. Each also validates, keeps its vectors and draws a sample picture.
        sample_prompt: The samples' prompt, in which `{}` may stand for the trigger. By default, the first caption.

    Raises:
        BadValueError: A number is out of its range, or the precision is unknown.

    Example:
        >>> Settings(vectors=2, init="toy", steps=2000).learning_rate
        0.005
    """

    vectors: int | None = None
    steps: int = 1000
    init: Source | None = None
    kind: str = "object"
    size: int | None = None
    batch_size: int = 1
    accumulate: int = 1
    learning_rate: float = 5e-3
    precision: str | None = None
    gradient_checkpointing: bool = False
    shuffle: bool = False
    progressive: bool = False
    seed: int = 0
    checkpoint_every: int = 250
    sample_prompt: str | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _WHOLE_NUMBERS.items():
            value = getattr(self, name)
            if not (value is None and name in ("vectors", "size")):
                check_whole_number(name, value, least, most)
        check_number("learning_rate", self.learning_rate, *_LEARNING_RATES, usual=Settings.learning_rate)
        if self.precision not in (None, *PRECISIONS):
            raise BadValueError(f"precision is {self.precision!r}. Pass one of {', '.join(map(repr, PRECISIONS))}.")

    @property
    def start(self) -> Source:
        """What the embedding starts from: `init`, or the word in `kind` if there is no `init`."""
        return self.kind if self.init is None or self.init == "" else self.init

    def dtype(self) -> torch.dtype:
        """Get the dtype in which the frozen model computes. Loading the model in that dtype saves memory and time.

        Returns:
            The dtype for `precision`, or for Accelerate's precision if that is not set.

        Example:
            >>> Settings(precision="bf16").dtype()
            torch.bfloat16
        """
        return PRECISIONS[self.precision or Accelerator().mixed_precision]
