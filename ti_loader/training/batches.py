"""Makes the batches that a run trains and validates on.

An *example* is a picture with one of its captions, a timestep and noise. Examples are numbered from the start of the
run, and the seed and the number alone decide each one. So a run can be resumed, or split between processes, and still
see the same examples.
"""

import random
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch.utils.data import default_collate

from ti_loader.training.dataset import Batch, ImageTextDataset
from ti_loader.training.model import TextualInversionModel
from ti_loader.training.settings import Settings

CACHED_PICTURES = 4096  # Their latents take 0.5 GB when the pictures have 512 pixels a side.
VALIDATION_EXAMPLES = 8


class BatchSource:
    """The source of a run's batches. It caches the VAE's result for each picture."""

    def __init__(self, dataset: ImageTextDataset, model: TextualInversionModel, settings: Settings) -> None:
        self.dataset, self.model, self.settings = dataset, model, settings
        self._encoded = lru_cache(CACHED_PICTURES)(self._encode)
        self._order = lru_cache(2)(self._shuffled)

    def _encode(self, index: int) -> Batch:
        """Run the VAE on a picture. The result is the latents' distribution, so each use still gets a new draw."""
        picture = self.dataset.pixels(index)
        mean, spread = self.model.posterior(picture.pop("pixel_values")[None])
        return picture | {"mean": mean[0].cpu(), "spread": spread[0].cpu()}

    def _shuffled(self, epoch: int) -> list[int]:
        """The order of the pictures in this pass over the dataset."""
        return random.Random(f"{self.settings.seed} epoch {epoch}").sample(range(len(self.dataset)), len(self.dataset))

    def _example(self, index: int, label: str, *, shuffle: bool = False, share: float = 1.0) -> Batch:
        """One example of the picture at `index`, with its random choices seeded by `label`.

        `shuffle` puts the trigger's vectors in a random order, and `share` is the part of them that the caption uses.
        """
        state = random.getstate()  # The tokenizer shuffles with Python's global generator, so it is put back after.
        try:
            random.seed(f"{self.settings.seed} {label}")
            generator = torch.Generator().manual_seed(random.getrandbits(63))
            time = random.randrange(self.model.scheduler.config.num_train_timesteps)
            caption = random.choice(self.dataset.pictures[index].captions)
            tokens = self.dataset.tokens(caption, vector_shuffle=shuffle, prop_tokens_to_load=share)
        finally:
            random.setstate(state)
        picture = dict(self._encoded(index))
        latents = torch.normal(picture.pop("mean"), picture.pop("spread"), generator=generator)
        noise = torch.randn(latents.shape, generator=generator)
        return picture | tokens | {"latents": latents, "noise": noise, "timesteps": torch.tensor(time)}

    def training(self, numbers: Iterable[int], step: int) -> Batch:
        """A batch of the examples with these numbers. In a progressive run, `step` decides how many vectors it uses."""
        share = min(1.0, 2 * step / self.settings.steps) if self.settings.progressive else 1.0
        examples = []
        for number in numbers:
            epoch, place = divmod(number, len(self.dataset))
            index = self._order(epoch)[place]
            examples.append(self._example(index, str(number), shuffle=self.settings.shuffle, share=share))
        batch: Batch = default_collate(examples)
        return batch

    def validation(self) -> list[Batch]:
        """The validation batches. They are the same every time, and spread evenly over pictures and timesteps."""
        count, last = VALIDATION_EXAMPLES, self.model.scheduler.config.num_train_timesteps
        examples = [
            self._example(i * len(self.dataset) // count, f"validation {i}")
            | {"timesteps": torch.tensor((2 * i + 1) * last // (2 * count))}
            for i in range(count)
        ]
        size = self.settings.batch_size
        return [default_collate(examples[i : i + size]) for i in range(0, count, size)]
