"""The edges of the rules for reading a prompt: where a trigger matches, and where a window ends."""

import pytest
import torch

from tests.support.models import vectors
from tests.support.oracle import assert_reads, assert_same, encode, windows

A, B = vectors(2), vectors(3, seed=1)


@pytest.mark.parametrize("word", ["negx2", "2negx", "negx_a", "a_negx"])
def test_digits_and_underscores_make_words_in_a_prompt_that_is_not_ascii(pipe, word):
    pipe.add_textual_inversion_embedding("negx", A)
    assert_reads(pipe, f"café {word} negx", f"café {word}", A)


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_overlapping_triggers_of_one_length_the_earlier_in_the_prompt_fires(pipe, order):
    pipe.load_textual_inversion_embeddings(dict([("red cat", A), ("cat art", B)][::order]))
    assert_reads(pipe, "red cat art", A, "art")


def test_a1111_goes_back_to_a_comma_that_is_the_twentieth_token_from_the_end(pipe):
    pipe.use_prompt_syntax("a1111")
    start, rest = "a " * 55 + ",", "cat " * 20
    assert_same(encode(pipe, f"{start} {rest}")[0], windows([start], [rest]))


def test_the_sdxl_encoder_that_needs_fewer_windows_gets_an_empty_one_and_is_not_repeated(xl):
    first, second, words = vectors(2), vectors(3, 48), "a " * 72
    xl.add_textual_inversion_embedding("<x>", (first, second))
    # The oracle gives both encoders the same number of vectors, so each half of the states is worked out alone.
    left = windows([words, (first, torch.zeros(2, 48)), "cat"], [""], family="sdxl")[..., :32]
    right = windows([words, (torch.zeros(3, 32), second)], ["cat"], family="sdxl")[..., 32:]
    assert_same(encode(xl, f"{words}<x> cat")[0], torch.cat([left, right], dim=-1), 1e-5)
