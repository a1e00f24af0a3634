"""Pictures with captions, checked whole before training begins."""

import hashlib
import os
import random
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from ti_loader.embedding import checked_trigger
from ti_loader.errors import BadValueError
from ti_loader.pipeline.tokenizer import MultiTokenCLIPTokenizer
from ti_loader.prompts import triggers
from ti_loader.threads.parallel import each
from ti_loader.training import captions, pictures, samples
from ti_loader.training.ranges import MAX_SIZE, check_whole_number

if TYPE_CHECKING:
    from boto3 import Session

Batch = dict[str, torch.Tensor]
_LENGTH = 77
_SMALL_BYTES, _SMALL_PIXELS = 2 << 20, 1 << 20  # Pictures up to both sizes are checked many at a time.


class ImageTextDataset(Dataset[Batch]):
    """Each item has `pixel_values` (`[3, size, size]`, from -1 to 1), `input_ids` and `attention_mask`.

    Every picture and caption is checked when the dataset is made, and one error names all that are bad.

    Args:
        data: A folder or S3 prefix of pictures or shards, or shards such as `s3://bucket/cats-{00..07}.tar`.
        tokenizer: Any Hugging Face tokenizer.
        trigger: The text that every caption must hold.
        kind: `"object"` or `"style"`: the templates for pictures with no caption.
        tokenizer_2: SDXL's second tokenizer. With it, items also have `input_ids_2` and `time_ids`.

    Attributes:
        digest: The SHA-256 of the pictures and captions.

    Example:
        >>> ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>")[0]["pixel_values"].shape
        torch.Size([3, 512, 512])
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        tokenizer: Any,
        trigger: str,
        *,
        size: int = 512,
        kind: str = "object",
        tokenizer_2: Any = None,
        boto3_session: "Session | None" = None,
    ) -> None:
        if kind not in captions.TEMPLATES:
            raise BadValueError(f"kind is {kind!r}. Pass 'object' or 'style'.")
        check_whole_number("size", size, 1, MAX_SIZE)
        self.trigger, self.size, self._tokenizers = checked_trigger(trigger), size, (tokenizer, tokenizer_2)
        problems: list[str] = []
        self.samples = samples.find(os.fspath(data), boto3_session, problems)
        templates = [template.format(self.trigger) for template in captions.TEMPLATES[kind]]
        for sample in self.samples:
            sample.captions = sample.captions or templates
        hashes = _checked(self.samples, problems)
        faults = cache(self._faults)  # Templates give every picture the same captions.
        problems += [
            f"The caption {caption!r:.200} of {sample.name} {fault}"
            for sample in self.samples
            for caption in sample.captions
            for fault in faults(caption)
        ]
        if problems:
            raise BadValueError("\n  ".join([f"{len(problems)} problem(s) in the training data:", *sorted(problems)]))
        if not self.samples:
            raise BadValueError(f"{data} holds no pictures. Give a folder of pictures, or WebDataset shards.")
        self.digest = hashlib.sha256(repr(hashes).encode()).hexdigest()

    def _faults(self, caption: str) -> list[str]:
        """What is wrong with a caption. Not for threads: `tokens` sets the state of Python's `random`."""
        faults, index = [], triggers.Index()
        index.count(key := triggers.key_of(self.trigger), 1)
        if all(found != key for _, _, found in triggers.candidates(caption, [index])):
            faults.append(f"lacks the trigger. Add {self.trigger} to it.")
        try:
            if isinstance(self._tokenizers[0], MultiTokenCLIPTokenizer):
                self.tokens(caption)
        except BadValueError:
            faults.append("is too long to hold every vector. Move the trigger forward.")
        return faults

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Batch:
        """A picture, with one of its captions drawn by Python's `random`."""
        return self.pixels(index) | self.tokens(random.choice(self.samples[index].captions))

    def pixels(self, index: int) -> Batch:
        """The picture's half of an item."""
        sample = self.samples[index]
        pixels, sizes = pictures.squared(pictures.decode(sample.read(), sample.name), self.size)
        return {"pixel_values": pixels} | ({} if self._tokenizers[1] is None else {"time_ids": sizes})

    def tokens(self, caption: str, **options: Any) -> Batch:
        """The caption's half of an item. `options` go to the tokenizers, which shuffle alike."""
        state, encodings = random.getstate(), []
        for tokenizer in (tokenizer for tokenizer in self._tokenizers if tokenizer is not None):
            random.setstate(state)
            length = tokenizer.model_max_length if tokenizer.model_max_length < 1e6 else _LENGTH
            padding = "max_length" if tokenizer.pad_token else False
            found = tokenizer(caption, padding=padding, truncation=True, max_length=length, **options)
            rest = [0] * (length - len(found.input_ids))  # GPT-2's tokenizer, for one, cannot pad.
            encodings.append((torch.tensor(found.input_ids + rest), torch.tensor(found.attention_mask + rest)))
        (ids, mask), *second = encodings
        return {"input_ids": ids, "attention_mask": mask} | ({"input_ids_2": second[0][0]} if second else {})


def _checked(found: list[samples.Sample], problems: list[str]) -> list[tuple[str, list[str]]]:
    """Each sample's part of the dataset's digest. A picture that cannot be decoded is added to `problems`.

    Threads hide the wait for a store. Large pictures come afterwards, one at a time, so that memory stays low.
    """

    def check(sample: samples.Sample, *, only_small: bool) -> str | None:
        with samples.noted(problems):
            data = sample.read_if_small(_SMALL_BYTES) if only_small else sample.read()
            if data is None or (only_small and pictures.area(data, sample.name) > _SMALL_PIXELS):
                return None
            pictures.decode(data, sample.name, rough=True)
            return hashlib.sha256(data).hexdigest()
        return "unreadable"

    small = each(partial(check, only_small=True), found, label="Checking")
    return each(
        lambda pair: (pair[1] or check(pair[0], only_small=False) or "", pair[0].captions),
        list(zip(found, small, strict=True)),
        label="Checking large pictures",
        threads=False,
    )
