"""What each step trains on. The seed and an example's number decide all, so a run can be split or resumed."""

import random
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch.utils.data import default_collate

from ti_loader.training.dataset import Batch, ImageTextDataset
from ti_loader.training.model import TextualInversionModel
from ti_loader.training.settings import Settings

CACHED_PICTURES = 4096  # 0.5 GB of latents at 512 pixels.
VALIDATION_EXAMPLES = 8


class Batches:
    def __init__(self, dataset: ImageTextDataset, model: TextualInversionModel, settings: Settings) -> None:
        self.dataset, self.model, self.settings = dataset, model, settings
        self._encoded = lru_cache(CACHED_PICTURES)(self._encode)
        self._order = lru_cache(2)(self._shuffled)

    def _encode(self, index: int) -> Batch:
        """The latents' distribution is kept, not one draw from it, so caching changes nothing."""
        picture = self.dataset.pixels(index)
        mean, spread = self.model.posterior(picture.pop("pixel_values")[None])
        return picture | {"mean": mean[0].cpu(), "spread": spread[0].cpu()}

    def _shuffled(self, epoch: int) -> list[int]:
        return random.Random(f"{self.settings.seed} epoch {epoch}").sample(range(len(self.dataset)), len(self.dataset))

    def _example(self, index: int, label: str, **options: object) -> Batch:
        state = random.getstate()  # The tokenizer shuffles with the global generator.
        try:
            random.seed(f"{self.settings.seed} {label}")
            generator = torch.Generator().manual_seed(random.getrandbits(63))
            time = random.randrange(self.model.scheduler.config.num_train_timesteps)
            tokens = self.dataset.tokens(random.choice(self.dataset.samples[index].captions), **options)
        finally:
            random.setstate(state)
        picture = dict(self._encoded(index))
        latents = torch.normal(picture.pop("mean"), picture.pop("spread"), generator=generator)
        noise = torch.randn(latents.shape, generator=generator)
        return picture | tokens | {"latents": latents, "noise": noise, "timesteps": torch.tensor(time)}

    def training(self, numbers: Iterable[int], step: int) -> Batch:
        """The examples with these numbers, counted from the start of the run over all processes."""
        share = min(1.0, 2 * step / self.settings.steps) if self.settings.progressive else 1.0
        examples = []
        for number in numbers:
            epoch, place = divmod(number, len(self.dataset))
            options = {"vector_shuffle": self.settings.shuffle, "prop_tokens_to_load": share}
            examples.append(self._example(self._order(epoch)[place], str(number), **options))
        batch: Batch = default_collate(examples)
        return batch

    def validation(self) -> list[Batch]:
        """The same noise every time, on pictures and timesteps that are spread evenly."""
        count, last = VALIDATION_EXAMPLES, self.model.scheduler.config.num_train_timesteps
        examples = [
            self._example(i * len(self.dataset) // count, f"validation {i}")
            | {"timesteps": torch.tensor((2 * i + 1) * last // (2 * count))}
            for i in range(count)
        ]
        size = self.settings.batch_size
        return [default_collate(examples[i : i + size]) for i in range(0, count, size)]
