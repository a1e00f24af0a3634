"""A PyTorch dataset of pictures with captions. All of them are checked before training begins."""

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
from ti_loader.training import captions, discovery, pictures
from ti_loader.training.ranges import MAX_SIZE, check_whole_number

if TYPE_CHECKING:
    from boto3 import Session
    from transformers import PreTrainedTokenizerBase

Batch = dict[str, torch.Tensor]
_DEFAULT_LENGTH = 77  # For a tokenizer that sets no limit, which transformers shows as a huge `model_max_length`.
_SMALL_BYTES, _SMALL_PIXELS = 2 << 20, 1 << 20  # Pictures up to both sizes are checked many at a time.


class ImageTextDataset(Dataset[Batch]):
    """Pictures with tokenised captions, from a folder, an S3 prefix or WebDataset shards.

    Each item has `pixel_values` (`[3, size, size]`, from -1 to 1), `input_ids` and `attention_mask`. Every picture and
    caption is checked when the dataset is made, and one error names all that are bad.

    Args:
        data: A folder or S3 prefix of pictures or shards, or shards such as `s3://bucket/cats-{00..07}.tar`.
        tokenizer: Any Hugging Face tokenizer.
        trigger: The text that every caption must hold.
        size: The side in pixels to which the middle square of each picture is scaled.
        kind: `"object"` or `"style"`. It chooses the caption templates for pictures with no caption.
        tokenizer_2: SDXL's second tokenizer. With it, items also have `input_ids_2` and `time_ids`.
        boto3_session: The session for S3. By default, boto3's usual settings apply.

    Attributes:
        pictures: The pictures that were found, each with its location and its captions.
        digest: The SHA-256 of the pictures and captions.

    Raises:
        TILoaderError: The data is missing or holds no pictures, a picture or a caption cannot be used, or `size` or
            `kind` is not valid.

    Example:
        >>> ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>")[0]["pixel_values"].shape
        torch.Size([3, 512, 512])
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        tokenizer: "PreTrainedTokenizerBase",
        trigger: str,
        *,
        size: int = 512,
        kind: str = "object",
        tokenizer_2: "PreTrainedTokenizerBase | None" = None,
        boto3_session: "Session | None" = None,
    ) -> None:
        if kind not in captions.TEMPLATES:
            raise BadValueError(f"kind is {kind!r}. Pass 'object' or 'style'.")
        check_whole_number("size", size, 1, MAX_SIZE)
        self.trigger, self.size, self._tokenizers = checked_trigger(trigger), size, (tokenizer, tokenizer_2)
        problems: list[str] = []
        self.pictures = discovery.find(os.fspath(data), boto3_session, problems)
        templates = [template.format(self.trigger) for template in captions.TEMPLATES[kind]]
        for picture in self.pictures:
            picture.captions = picture.captions or templates
        hashes = _checked_digests(self.pictures, problems)
        faults = cache(self._faults)  # Templates give every picture the same captions.
        problems += [
            f"The caption {caption!r:.200} of {picture.name} {fault}"
            for picture in self.pictures
            for caption in picture.captions
            for fault in faults(caption)
        ]
        if problems:
            raise BadValueError("\n  ".join([f"{len(problems)} problem(s) in the training data:", *sorted(problems)]))
        if not self.pictures:
            raise BadValueError(f"{data} holds no pictures. Give a folder of pictures, or WebDataset shards.")
        self.digest = hashlib.sha256(repr(hashes).encode()).hexdigest()

    def _faults(self, caption: str) -> list[str]:
        """What is wrong with a caption. Threads must not call this, because `tokens` sets Python's random state."""
        faults, index = [], triggers.TriggerIndex()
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
        return len(self.pictures)

    def __getitem__(self, index: int) -> Batch:
        """A picture, with one of its captions drawn by Python's `random`."""
        return self.pixels(index) | self.tokens(random.choice(self.pictures[index].captions))

    def pixels(self, index: int) -> Batch:
        """Read one picture, without its caption.

        Args:
            index: The picture's place in the dataset.

        Returns:
            `pixel_values`, and `time_ids` if the dataset has a second tokenizer.

        Raises:
            TILoaderError: The picture's file can no longer be read.

        Example:
            >>> list(ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>").pixels(0))
            ['pixel_values']
        """
        picture = self.pictures[index]
        pixels, sizes = pictures.squared(pictures.decode(picture.read(), picture.name), self.size)
        return {"pixel_values": pixels} | ({} if self._tokenizers[1] is None else {"time_ids": sizes})

    def tokens(self, caption: str, **options: Any) -> Batch:
        """Tokenise one caption, padded or cut to the tokenizer's full length.

        Args:
            caption: The text.
            **options: Passed to the tokenizers. With `vector_shuffle=True`, both put the vectors in the same order.

        Returns:
            `input_ids` and `attention_mask`, and `input_ids_2` if the dataset has a second tokenizer.

        Raises:
            BadValueError: Cutting the caption would lose a loaded trigger's vectors.

        Example:
            >>> ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>").tokens("a <cat-toy>")["input_ids"].shape
            torch.Size([77])
        """
        state, encodings = random.getstate(), []
        for tokenizer in (tokenizer for tokenizer in self._tokenizers if tokenizer is not None):
            random.setstate(state)
            length = tokenizer.model_max_length if tokenizer.model_max_length < 1e6 else _DEFAULT_LENGTH
            padding = "max_length" if tokenizer.pad_token else False
            found = tokenizer(caption, padding=padding, truncation=True, max_length=length, **options)
            rest = [0] * (length - len(found.input_ids))  # GPT-2's tokenizer, for one, cannot pad.
            encodings.append((torch.tensor(found.input_ids + rest), torch.tensor(found.attention_mask + rest)))
        (ids, mask), *second = encodings
        return {"input_ids": ids, "attention_mask": mask} | ({"input_ids_2": second[0][0]} if second else {})


def _checked_digests(found: list[discovery.CaptionedPicture], problems: list[str]) -> list[tuple[str, list[str]]]:
    """Decode every picture, and return each one's SHA-256 with its captions. Failures are added to `problems`.

    Small pictures are read on many threads, which hides the wait for S3. Large ones are read afterwards, one at a time,
    so that memory stays low.
    """

    def check(picture: discovery.CaptionedPicture, *, only_small: bool) -> str | None:
        with discovery.errors_added_to(problems):
            data = picture.read_if_small(_SMALL_BYTES) if only_small else picture.read()
            if data is None or (only_small and pictures.area(data, picture.name) > _SMALL_PIXELS):
                return None
            pictures.decode(data, picture.name, rough=True)
            return hashlib.sha256(data).hexdigest()
        return "unreadable"

    small = each(partial(check, only_small=True), found, label="Checking")  # None stands for a large picture.
    return each(
        lambda pair: (pair[1] or check(pair[0], only_small=False) or "", pair[0].captions),
        list(zip(found, small, strict=True)),
        label="Checking large pictures",
        threads=False,
    )
