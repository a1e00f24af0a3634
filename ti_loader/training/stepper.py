"""Makes the optimizer steps of a run, in one process or in several together."""

import math
from contextlib import AbstractContextManager

import torch
from accelerate import Accelerator

from ti_loader.training.batches import BatchSource
from ti_loader.training.kernels import arithmetic


class Stepper:
    """Holds the optimizer, and trains the model one step at a time.

    It averages the vectors' gradients between processes itself. Wrapping the model in `DistributedDataParallel` would
    send the frozen weights too.
    """

    def __init__(self, batches: BatchSource, accelerator: Accelerator) -> None:
        self.batches, self.model, self.settings = batches, batches.model, batches.settings
        self.accelerator = accelerator
        self._device = self.model.vectors[0].device.type
        self._dtype = self.settings.dtype()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.settings.learning_rate)
        self.scaler = torch.amp.GradScaler(self._device, enabled=self._dtype == torch.float16)
        self.total_batch = self.settings.batch_size * self.settings.accumulate * accelerator.num_processes

    def _arithmetic(self) -> AbstractContextManager[object]:
        return arithmetic(self._device, self._dtype, gradient_checkpointing=self.model.gradient_checkpointing)

    def step(self, step: int) -> float:
        """Train on one step's examples. Returns their mean loss over all processes, or NaN if the vectors diverged."""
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
        """The mean loss on the fixed validation examples, computed in this process alone."""
        self.model.eval().metrics().reset()
        for batch in self.batches.validation():
            with self._arithmetic():
                self.model.validate(batch)
        return self.model.metrics().compute()
