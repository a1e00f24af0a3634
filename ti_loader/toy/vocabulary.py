"""Builds a small byte-pair vocabulary in CLIP's format, for the toy model's tokenizer and for tests."""

from collections.abc import Iterable, Sequence

from tokenizers import pre_tokenizers


def merges_for(words: Iterable[str]) -> list[tuple[str, str]]:
    """The byte-pair merges that make each word one token, by joining its letters from the last to the first."""
    spelt = [[*word[:-1], word[-1] + "</w>"] for word in words]
    return list(dict.fromkeys((s[i - 1], "".join(s[i:])) for s in spelt for i in range(len(s) - 1, 0, -1)))


def vocabulary(merges: Sequence[tuple[str, str]]) -> dict[str, int]:
    """The id of each token: every byte, every byte at a word's end, the merges, and the start and end tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(c + "</w>" for c in alphabet), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return {token: i for i, token in enumerate(tokens)}
