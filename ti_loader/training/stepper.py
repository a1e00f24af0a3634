"""One optimizer step, shared between the processes of a run."""

import math
from typing import Any

import torch
from accelerate import Accelerator

from ti_loader.training.batches import Batches
from ti_loader.training.kernels import arithmetic


class Stepper:
    """Only the vectors' gradients cross between processes. Wrapping the model would send its frozen weights too."""

    def __init__(self, batches: Batches, accelerator: Accelerator) -> None:
        self.batches, self.model, self.settings = batches, batches.model, batches.settings
        self.accelerator = accelerator
        self._device = self.model.vectors[0].device.type
        self._dtype = self.settings.dtype()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.settings.learning_rate)
        self.scaler = torch.amp.GradScaler(self._device, enabled=self._dtype == torch.float16)
        self.total_batch = self.settings.batch_size * self.settings.accumulate * accelerator.num_processes

    def _arithmetic(self) -> Any:
        return arithmetic(self._device, self._dtype, gradient_checkpointing=self.model.gradient_checkpointing)

    def step(self, step: int) -> float:
        """Train on one step's examples, and return their mean loss over all processes."""
        size, passes = self.settings.batch_size, self.settings.accumulate
        first = step * self.total_batch + self.accelerator.process_index * size * passes
        self.model.train().metrics(train=True).reset()
        self.optimizer.zero_grad()
        for start in range(first, first + size * passes, size):
            batch = self.batches.training(range(start, start + size), step)
            with self._arithmetic():
                loss = self.model.loss(self.model(batch), batch)
            self.scaler.scale(loss / passes).backward()
        for vectors in self.model.vectors:
            vectors.grad = self.accelerator.reduce(vectors.grad, "mean")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        own = loss.new_tensor(self.model.metrics(train=True).compute())
        mean = float(self.accelerator.reduce(own, "mean"))
        return mean if all(vectors.isfinite().all() for vectors in self.model.vectors) else math.nan

    def validate(self) -> float:
        self.model.eval().metrics().reset()
        for batch in self.batches.validation():
            with self._arithmetic():
                self.model.validate(batch)
        return self.model.metrics().compute()
