"""Tokenises the plain text between triggers, for one text encoder."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import count, takewhile
from typing import cast

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

# Each row of the token table that ti_loader owns has an added token with this prefix, so that no other token takes its
# id. These tokens match only in upper case. If a prompt holds one, putting it in lower case turns it into ordinary text
# and changes nothing else, since CLIP reads all text in lower case.
RESERVED = "<TI#"
_REMEMBERED = 16384  # How many words' ids are cached.
_LONGEST_REMEMBERED = 32  # A word of more characters is not cached.


def reserved_token(token_id: int) -> str:
    """Return the added token that keeps this id from being given to anyone else."""
    return f"{RESERVED}{token_id}>"


def unreserved_tokens(backend: Tokenizer) -> dict[int, AddedToken]:
    """Return a tokenizer's added tokens by id, without those that ti_loader reserves."""
    every = backend.get_added_tokens_decoder()
    return {i: token for i, token in every.items() if not token.content.startswith(RESERVED)}


class Words:
    """A tokenizer that knows no trigger, pads nothing and cuts nothing, so that threads can share it with no lock.

    Args:
        backend: The tokenizer to follow. Its vocabulary is shared, not copied.
        added: The added tokens by id, without those that ti_loader reserves.
        start: The id that begins a window, or None for T5.
        end: The id that ends a window's tokens.
        pad: The id that fills the rest.
        split_special: Whether a special token that is typed in a prompt is read as plain text.
    """

    def __init__(
        self,
        backend: Tokenizer,
        added: Mapping[int, AddedToken],
        *,
        start: int | None,
        end: int,
        pad: int,
        split_special: bool,
    ) -> None:
        added = {i: token for i, token in added.items() if not (token.special and split_special)}
        self.start, self.end, self.pad = () if start is None else (start,), end, pad
        self._added_keys = {token.content.lower() for token in added.values()}
        self._added_names = {i: f"{token.content}</w>" for i, token in added.items()}
        self._stock = _TokenizerCopy(backend, added)
        self._tokenizer = self._stock.tokenizer
        # CLIP tokenises each word alone, unless an added token spans several. So ids can be cached by word, which
        # pays because most words of a prompt have been seen before.
        self._reads_word_by_word = start is not None and all(len(key.split()) == 1 for key in self._added_keys)
        # SD 2.x and SDXL pad with `!`, so transformers reads a typed one as padding. A1111 and ComfyUI read a word.
        unpadded = {i: token for i, token in added.items() if i != pad or token.content != "!"}
        self._other_tools = self._stock if len(unpadded) == len(added) else _TokenizerCopy(backend, unpadded)

    def ids(self, text: str, *, as_other_tools: bool = False) -> list[int]:
        """Return the ids of a text, with no start or end token. `as_other_tools` reads `!` as A1111 and ComfyUI do."""
        if not text or text.isspace():
            return []
        copy = self._other_tools if as_other_tools else self._stock
        if not self._reads_word_by_word:
            return copy.ids(text)
        return [
            token
            for word in text.split(" ")
            for token in (copy.remembered(word) if len(word) <= _LONGEST_REMEMBERED else copy.ids(word))
        ]

    def text(self, ids: Sequence[int]) -> str:
        """Decode ids into the text that the encoder reads."""
        tokens = [self._added_names.get(token) or self._tokenizer.id_to_token(token) or "" for token in ids]
        return str(self._tokenizer.decoder.decode(tokens)).replace("</w>", " ").strip()

    def is_added(self, text: str) -> bool:
        """Whether this is a token that was added to the vocabulary, as diffusers' own loader does."""
        return text.lower() in self._added_keys

    def is_word(self, key: str) -> bool:
        """Whether the vocabulary has this text as one token."""
        if self.start and key.isascii() and key.isprintable() and self._tokenizer.token_to_id(f"{key}</w>") is None:
            return key in self._added_keys  # CLIP's vocabulary spells these characters as they are.
        pieces = self._tokenizer.pre_tokenizer.pre_tokenize_str(key)
        return key in self._added_keys or (len(pieces) == 1 and len(self._tokenizer.model.tokenize(pieces[0][0])) == 1)

    def room(self, length: int) -> int:
        """Return how many of `length` positions are left beside the start and end tokens."""
        return length - len(self.start) - 1

    def framed(self, rows: Sequence[Sequence[int]], length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return `[B, length]` ids and their attention mask.

        Each row has the start token, as many of its ids as fit, the end token and padding.
        """
        ids, mask = np.full((len(rows), length), self.pad, np.int64), np.zeros((len(rows), length), np.int64)
        for number, row in enumerate(rows):
            tokens = [*self.start, *row[: self.room(length)], self.end]
            ids[number, : len(tokens)], mask[number, : len(tokens)] = tokens, 1
        return ids, mask


class _TokenizerCopy:
    """A separate tokenizer with the backend's vocabulary and only the given added tokens.

    The copy may number its added tokens differently, so `ids` translates them back to the backend's ids. It also
    follows a token with `token_1`, `token_2` and so on, which is how diffusers names an embedding's later vectors.
    """

    def __init__(self, backend: Tokenizer, added: Mapping[int, AddedToken]) -> None:
        self.tokenizer = tokenizer = Tokenizer(backend.model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokenizer.decoder = backend.decoder
        tokenizer.add_tokens(list(added.values()))
        ids = {token.content: token_id for token_id, token in added.items()}
        real: dict[int, list[int]] = {}
        for name, token_id in ids.items():
            later = takewhile(ids.__contains__, (f"{name}_{row}" for row in count(1)))
            own, wanted = cast(int, tokenizer.token_to_id(name)), [token_id, *map(ids.__getitem__, later)]
            if wanted != [own]:
                real[own] = wanted
        self.ids = partial(_ids, tokenizer, real)
        self.remembered = lru_cache(_REMEMBERED)(self.ids)


def _ids(tokenizer: Tokenizer, real: Mapping[int, list[int]], text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return [token for own in ids for token in real.get(own, (own,))] if real else ids
