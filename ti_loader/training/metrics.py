"""The running mean of the loss, which `TextualInversionModel.metrics` returns."""

from dataclasses import dataclass

import torch


@dataclass
class MeanLoss:
    """A running mean of the loss, with the `update`, `compute` and `reset` methods of a torchmetrics metric.

    Attributes:
        total: The sum of the losses, each multiplied by its number of examples.
        count: The number of examples.
    """

    total: torch.Tensor | float = 0.0
    count: int = 0

    def update(self, loss: torch.Tensor, count: int = 1) -> None:
        """Add the mean loss of a batch of `count` examples."""
        self.total, self.count = self.total + loss.detach() * count, self.count + count

    def compute(self) -> float:
        """The mean over all examples since the last `reset`, or NaN if there were none."""
        return float(self.total / self.count) if self.count else float("nan")

    def reset(self) -> None:
        """Forget every loss so far."""
        self.total, self.count = 0.0, 0
