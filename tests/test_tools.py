"""Saving, showing and merging embeddings."""

import json
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from bs4 import BeautifulSoup
from IPython.core.formatters import DisplayFormatter

from tests.support.files import a1111, write
from tests.support.models import pair, pipeline, vectors
from tests.support.oracle import assert_reads, assert_same
from ti_loader import Embedding, Registry, TILoaderError, merge, read_embeddings
from ti_loader.cli import main

A, B, LONG = vectors(2), vectors(2, seed=1), vectors(3, seed=2)
MARKUP = "<img src=x onerror=alert(1)>"


def test_a_saved_embedding_comes_back_whole_and_loads_in_stock_diffusers(tmp_path):
    embedding = Embedding("<Toy>", A, alias="plaything", row_triggers=["<s0>", "<s1>"], metadata={"steps": 9})
    path = embedding.save(tmp_path / "new" / "Toy.safetensors")
    (found,) = read_embeddings(path)
    assert found == embedding and found.metadata == {"steps": "9"}
    assert (found.aliases, found.row_triggers) == (("plaything",), ("<s0>", "<s1>"))
    (stock := pipeline()).load_textual_inversion(str(path))
    assert_reads(stock, "<toy>", A)


def test_saving_replaces_another_file_only_by_force(tmp_path):
    path = Embedding("<a>", A).save(tmp_path / "a.safetensors")
    Embedding("<a>", A).save(path)
    for target, message in [(path, "force=True"), (tmp_path / "a.pt", "a.safetensors"), ("s3://b/a", "local")]:
        with pytest.raises(ValueError, match=message):
            Embedding("<a>", B).save(target)
    assert read_embeddings(tmp_path) == [Embedding("<a>", A)]
    assert read_embeddings(Embedding("<a>", B).save(path, force=True)) == [Embedding("<a>", B)]


def shown(value):
    page = BeautifulSoup(DisplayFormatter().format(value)[0]["text/html"], "html.parser")
    assert not page.find("img")
    return page.get_text(" ")


def test_a_notebook_shows_an_embedding_as_text():
    text = shown(Embedding(MARKUP, pair(2), alias="<b>", metadata={MARKUP: MARKUP}, source=MARKUP))
    assert text.count(MARKUP) == 4 and "clip_g 2 vector(s) of width 48" in text and "<b>" in text


def test_a_notebook_shows_a_load_report_by_reason(pipe, tmp_path):
    write(tmp_path / "cat.pt", a1111(A))
    write(tmp_path / "wide.bin", {MARKUP: vectors(1, 48)})
    write(tmp_path / "many.bin", {f"<n{number}>": A for number in range(300)})
    with pytest.warns(match="Skipped 1"):
        text = shown(pipe.load_textual_inversion_embeddings(tmp_path))
    for part in ("Loaded 301", "<n0>", "and 101 more", "1 renamed <cat>", "Skipped: 1 for another model", MARKUP):
        assert part in text


def test_a_join_reads_as_its_triggers_in_turn(pipe):
    pipe.load_textual_inversion_embeddings(merge([A, LONG], "<both>"))
    assert_reads(pipe, "a <both>", "a", A, LONG)


@pytest.mark.parametrize(
    ("sources", "options", "wanted"),
    [
        ([A, B], {"blend": True}, (A + B) / 2),
        ([A, B], {"blend": True, "weights": [1, -0.25]}, A - B / 4),
        ([A, LONG], {"blend": True, "weights": (2, 3)}, torch.cat([2 * A + 3 * LONG[:2], 3 * LONG[2:]])),
        ([A.half(), B], {"weights": [2, 0.5]}, torch.cat([2 * A.half().float(), B / 2])),
        (A, {"weights": [1.5]}, 1.5 * A),
    ],
)
def test_weights_multiply_the_vectors(sources, options, wanted):
    assert_same(merge(sources, "<new>", **options).vectors[0], wanted, 1e-8)


def test_each_encoders_part_is_merged_and_one_trigger_may_come_twice():
    parts = [dict(zip(("clip_g", "t5"), pair(2, seed=seed), strict=True)) for seed in (0, 1)]
    sources = [Embedding("<x>", own, metadata={"base_model": "m", "steps": "9"}) for own in parts]
    merged = merge(sources, "<new>", blend=True)
    assert_same(merged.vectors, tuple((parts[0][name] + parts[1][name]) / 2 for name in merged.encoders), 1e-8)
    assert merged.encoders == ("clip_g", "t5")
    assert merged.metadata == {"merged_from": "0.5 * <x> + 0.5 * <x>", "base_model": "m"}


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([], None, "nothing to merge"),
        ([A, B], [1], "one weight for each"),
        ([A], [float("nan")], "Give numbers"),
        ([A], ["1"], "Give numbers"),
        ([A * 1e30], [1e30], "too large"),
        ([A], [10**400], "too large"),
        ([A, B], [1, -Fraction(10**5000)], "Weight 2 is too large"),
        ([A, B], [10**5000], "one weight for each"),
        ([A.double() * 1e200], None, "holds values that are too large"),
        ([A, vectors(2, 48)], None, "same kind of model"),
        ([A, Embedding("xl", pair(2))], None, "same kind of model"),
        ([vectors(600)] * 2, None, "the limit is 1024"),
        (["gone.pt"], None, "does not exist"),
    ],
)
def test_what_cannot_be_merged_is_refused(sources, weights, message):
    with pytest.raises(TILoaderError, match=message):
        merge(sources, "<new>", weights=weights)


def test_the_merge_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.pt", a1111(A))
    Registry().publish(B, "b")
    words = ["merge", "a.pt", "<b@1>", "--output", "mix.safetensors"]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [{"trigger": "<mix>", "shapes": [[4, 32]], "file": "mix.safetensors"}]
    words += ["--blend", "--weights", "1", "-0.5", "--trigger", "<less>"]
    assert main(words) == 1 and "pass --force" in capsys.readouterr().err
    assert main([*words, "--force"]) == 0
    assert_same(safetensors.torch.load_file("mix.safetensors"), {"<less>": A - B / 2}, 1e-8)


def test_sources_may_be_any_iterable_and_weights_an_array():
    for weights in (torch.tensor([2, 0.5]), torch.tensor([2, 0.5]).numpy()):
        assert_same(merge(iter([A, B]), "<new>", weights=weights).vectors[0], torch.cat([2 * A, B / 2]))


def test_a_dict_of_weights_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="weights="):
        merge({"a.pt": 0.7, "b.pt": 0.3}, "<new>")


def test_metadata_that_is_not_unicode_does_not_stop_a_save(tmp_path):
    path = Embedding("<a>", A, metadata={"folder": "caf\udce9"}).save(tmp_path / "a.safetensors")
    assert read_embeddings(path)[0].metadata == {"folder": "caf?"}
