"""Triggers match as CLIP reads text."""

import unicodedata

import pytest

from tests.support.models import pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, encode, expected, refused, stock
from ti_loader import attach

# The embeddings by name and size, a prompt, and its pieces. `@name` stands for an embedding's vectors.
CASES = {
    "1-mixed-case": ({"EasyNegative": 8}, "EasyNegative", ["@EasyNegative"]),
    "2-other-case": ({"easynegative": 8}, "EasyNegative", ["@easynegative"]),
    "4-inside-words": ({"sks": 2}, "two masks on desks", ["two masks on desks"]),
    "5-inside-a-word": ({"Art": 1}, "a party", ["a party"]),
    "6-vocabulary-words": ({"art": 1, "style": 2, "*": 3}, "art, style *", ["@art", ",", "@style", "@*"]),
    "7-prefix": ({"badhand": 2, "badhandv4": 3}, "badhand, badhandv4", ["@badhand", ",", "@badhandv4"]),
    "8-longer-alone": ({"badhand": 2, "badhandv4": 3}, "badhandv4", ["@badhandv4"]),
    "9-numbers": ({"w-200": 2, "w-2000": 2}, "w-200 w-2000", ["@w-200", "@w-2000"]),
    "10-suffix": ({"mystyle": 1, "mystyle_1": 1}, "mystyle", ["@mystyle"]),
    "11-suffix-first": ({"mystyle_1": 1, "mystyle": 1}, "mystyle mystyle_1", ["@mystyle", "@mystyle_1"]),
    "12-suffix-of-a-row": ({"foox_2": 1, "foox": 3}, "foox_2", ["@foox_2"]),
    "14-twice": ({"<c>": 3}, "<c>, <c><c>", ["@<c>", ",", "@<c>", "@<c>"]),
    "15-commas": ({"negx": 2}, "negx,cat,negx, negx dog", ["@negx", ",cat,", "@negx", ",", "@negx", "dog"]),
    "16-digits": ({"1a1": 15}, "1a1", ["@1a1"]),
    "17-space": ({"my style": 3}, "in my style", ["in", "@my style"]),
    "17-brackets": ({"v1.5 (x)": 3}, "v1.5 (x)", ["@v1.5 (x)"]),
    "17-unspaced-script": ({"猫耳": 3}, "白い猫耳の少女", ["白い", "@猫耳", "の少女"]),
    "18-white-space": ({"my style": 3}, "my \t\n style", ["@my style"]),
    "18-combining-accent": ({"café": 3}, unicodedata.normalize("NFD", "CAFÉ!"), ["@café", "!"]),
    "20-trailing-space": ({"<c> ": 2}, "a <c>", ["a", "@<c> "]),
    "longest-over-a-hyphen": ({"winter": 3, "winter-neg": 5}, "winter-neg winter-x", ["@winter-neg", "@winter", "-x"]),
    "underscore-and-accent": ({"negx": 2}, "negx_a énegx negxé", ["negx_a énegx negxé"]),
    "bracket-touches-a-word": ({"<c>": 2}, "a<c>cat", ["a", "@<c>", "cat"]),
    "final-sigma": ({"ΟΔΟΣ": 2}, "ΟΔΟΣ", ["@ΟΔΟΣ"]),
}


@pytest.mark.parametrize(("sizes", "prompt", "pieces"), CASES.values(), ids=CASES)
def test_a_trigger_fires_where_clip_would_read_it(pipe, sizes, prompt, pieces):
    loaded = {name: vectors(rows, seed=seed) for seed, (name, rows) in enumerate(sizes.items())}
    for name, value in loaded.items():
        pipe.load_textual_inversion_embeddings({name: value}, allow_replacement=True)
    assert_reads(pipe, prompt, *(loaded[piece[1:]] if piece[0] == "@" else piece for piece in pieces))


def test_triggers_that_read_the_same_clash(pipe):
    pipe.load_textual_inversion_embeddings({"<Foo>": vectors(1)})
    with refused(pipe, "'<foo>' clashes with '<Foo>'.*allow_replacement"):
        pipe.load_textual_inversion_embeddings({"<foo>": vectors(1, seed=1)})
    with refused(pipe, "clashes"):
        pipe.load_textual_inversion_embeddings({"<Bar>": vectors(1), "<bar>": vectors(1, seed=1)})


@pytest.mark.parametrize("word", ["art", "Style", "*"])
def test_a_word_is_shadowed_only_on_request_and_comes_back(pipe, word):
    with refused(pipe, "already in CLIP's vocabulary. Load it as"):
        pipe.load_textual_inversion_embeddings({word: vectors(2)})
    pipe.load_textual_inversion_embeddings({word: vectors(2)}, allow_replacement=True)
    pipe.unload_textual_inversion_embeddings(word)
    assert_reads(pipe, f"a {word}", f"a {word}")


def test_an_expansion_is_not_expanded_again(pipe):
    pipe.add_textual_inversion_embedding("<c>", vectors(3))
    assert_reads(pipe, pipe.tokenizer.replace_placeholder_tokens_in_text("a <c>"), "a", vectors(3))
    assert_reads(pipe, pipe.maybe_convert_prompt("a <c>", pipe.tokenizer), "a", vectors(3))


@pytest.mark.parametrize("name", ["", " ", "\n"])
def test_an_empty_trigger_is_refused(pipe, name):
    with refused(pipe, "is empty"):
        pipe.load_textual_inversion_embeddings({name: vectors(1)})


def test_a_typed_internal_name_stays_text(pipe):
    pipe.add_textual_inversion_embedding("<c>", vectors(3))
    typed = " ".join(pipe.tokenizer.token_map["<c>"])
    assert_reads(pipe, f"{typed} <c>", typed, vectors(3))
    assert_reads(pipe, typed.lower(), typed)


@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl", "refiner", "sd3", "flux"])
def test_a_call_with_no_trigger_is_bit_for_bit_stock(family):
    pipe = attach(pipeline(family))
    pipe.add_textual_inversion_embedding("<c>", vectors_for(family, 3))
    prompts = ["a red car! <d>", "a cat " * 60, "", "<|endoftext|> a"]
    assert_same(encode(pipe, prompts, prompts[::-1]), encode(stock(family), prompts, prompts[::-1]))


def test_the_oracle_tells_vectors_apart():
    assert not expected("a", vectors(2))[0].equal(expected("a", vectors(2, seed=1))[0])
