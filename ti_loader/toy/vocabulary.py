"""Small vocabularies of CLIP's kind."""

from collections.abc import Iterable, Sequence

from tokenizers import pre_tokenizers


def merges_for(words: Iterable[str]) -> list[tuple[str, str]]:
    """Merges that make each word one token, by joining it from its end."""
    spelt = [[*word[:-1], word[-1] + "</w>"] for word in words]
    return list(dict.fromkeys((s[i - 1], "".join(s[i:])) for s in spelt for i in range(len(s) - 1, 0, -1)))


def vocabulary(merges: Sequence[tuple[str, str]]) -> dict[str, int]:
    """Each byte, each byte at the end of a word, the merges, and the start and end tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(c + "</w>" for c in alphabet), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return {token: i for i, token in enumerate(tokens)}
