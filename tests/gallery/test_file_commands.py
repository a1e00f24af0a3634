"""`inspect --fits`, `inspect --duplicates`, and what `convert` keeps."""

import json
from pathlib import Path

import pytest
import safetensors

from tests.formats.samples import REFUSED, A, B
from tests.support.files import a1111, a1111_image, torch_bytes, write
from tests.support.models import vectors
from tests.support.oracle import stock
from ti_loader import TILoaderError, attach, read_embeddings, toy


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["SD 1.x", "sd1.5", "sd15", "SD1"], ["one"]),
        (["sd2", "SD-2.1"], ["two"]),
        (["SDXL", "sd_xl"], ["xl"]),
        (["flux", "FLUX.1"], ["one", "t5"]),
        (["sd3", "sd3.5"], ["one", "t5", "xl"]),
    ],
)
def test_fits_takes_a_family_as_people_spell_it(spellings, expected, run, tmp_path):
    parts = {"one": {"clip_l": 768}, "two": {"emb_params": 1024}, "t5": {"t5": 4096}}
    for name, widths in (parts | {"xl": {"clip_l": 768, "clip_g": 1280}}).items():
        write(tmp_path / f"{name}.pt", {key: vectors(1, width) for key, width in widths.items()})
    for spelling in spellings:
        printed = run("inspect", ".", "--fits", spelling, "--json")
        assert [row["trigger"] for row in json.loads(printed.out)] == expected
        assert f"{len(expected)} of 4" in printed.err
    assert "The families are SD 1.x" in run("inspect", ".", "--fits", "sdxll", code=1).err


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux"])
def test_fits_shows_just_what_that_model_loads(family, run, tmp_path):
    stock(family).save_pretrained("model")
    clip_l, clip_g, t5 = {"clip_l": vectors(1)}, {"clip_g": vectors(1, 48)}, {"t5": vectors(1, 96)}
    choices = [clip_l, clip_g, t5, clip_l | clip_g, clip_l | t5, clip_l | clip_g | t5, {"t5": vectors(1, 80)}]
    pipe, loaded = attach(type(stock(family)).from_pretrained("model")), []
    for number, parts in enumerate(choices):
        try:
            loaded += pipe.load_textual_inversion_embeddings(write(tmp_path / "in" / f"e{number}.pt", parts)).loaded
        except TILoaderError as error:
            assert "another model" in str(error)
    assert [row["trigger"] for row in json.loads(run("inspect", "in", "--fits", "model", "--json").out)] == loaded != []


def test_fits_takes_the_toy_model(run, tmp_path):
    write(tmp_path / "big.pt", {"clip_l": vectors(1, 768)})
    assert "2 of 3" in run("inspect", toy.EMBEDDINGS, "big.pt", "--fits", "toy").err


def test_duplicates_lists_each_group(run, tmp_path):
    for name, values in {"a": A, "b": B, "copy/a": A, "half": A.half(), "later": A + A.flip(1) / 20}.items():
        write(tmp_path / "in" / f"{name}.pt", a1111(values))
    rows = json.loads(run("inspect", "in", "--duplicates", "--json").out)
    assert [(row["group"], row["duplicate"], row["source"]) for row in rows] == [
        *[(1, "exact", f"in/{name}.pt") for name in ("a", "copy/a")],
        *[(2, "precision", f"in/{name}.pt") for name in ("a", "half")],
        *[(3, "near", f"in/{name}.pt") for name in ("a", "later")],
    ]
    assert "2\tprecision\tin/half.pt\thalf\t3x32\tfloat16" in run("inspect", "in", "--duplicates").out


def test_a_file_that_is_reached_twice_is_no_duplicate_of_itself(run, tmp_path):
    (tmp_path / "link.pt").symlink_to(write(tmp_path / "in" / "a.pt", a1111(A)))
    printed = run("inspect", "in", tmp_path / "in/a.pt", "link.pt", "--duplicates")
    assert printed.out == "" and "no duplicates among 1" in printed.err


@pytest.mark.parametrize("source", ["in", "in/style.pt"])
def test_convert_keeps_what_a1111_recorded_of_the_training(source, run, tmp_path):
    facts = {"step": 1500, "sd_checkpoint": "81761151", "sd_checkpoint_name": "v1-5 préféré"}
    write(tmp_path / "in" / "style.pt", a1111(A, "style-1500") | facts)
    run("convert", source, "out")
    run("convert", "out", "again", "--trigger", "<new>", "--for", "invokeai")
    for path in ("out/style.safetensors", "again/new.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            assert {key: file.metadata()[key] for key in facts} == {key: str(value) for key, value in facts.items()}


def test_convert_keeps_the_name_and_the_step_of_a_picture(run, tmp_path):
    run("convert", write(tmp_path / "style.png", a1111_image(A, "style")), "style.safetensors")
    assert json.loads(run("inspect", "style.safetensors", "--json").out)[0]["metadata"] == {
        "name": "style",
        "step": "1",
    }


def test_convert_keeps_subfolders_and_exits_1_after_skipping(run, tmp_path):
    for name, values in {"top": A, "people/anna": A, "styles/ink/anna": B}.items():
        write(tmp_path / "in" / f"{name}.pt", a1111(values))
    run("convert", "in/", "out")
    assert files_in("out") == ["people/anna.safetensors", "styles/ink/anna.safetensors", "top.safetensors"]
    assert read_embeddings("out/styles")[0].vectors[0].equal(B)
    write(tmp_path / "in" / "people" / "bad.pt", REFUSED["lfs"][0])
    assert "in/people/bad.pt is a Git LFS pointer" in run("convert", "in", "second", code=1).err
    assert files_in("second") == files_in("out")


def test_convert_does_not_convert_its_own_output(run, tmp_path):
    write(tmp_path / "people" / "anna.pt", a1111(A))
    for _ in range(2):
        run("convert", ".", "out")
    assert files_in("out") == ["people/anna.safetensors"]


def test_convert_keeps_a_buckets_prefixes_inside_the_output(run, s3):
    for key in ("all/people/anna.pt", "all//top.pt", "all/C:\\x/odd.pt"):
        s3.put(key, torch_bytes(a1111(A)))
    run("convert", f"{s3.uri}/all", "out")
    assert files_in("out") == ["C__x/odd.safetensors", "people/anna.safetensors", "top.safetensors"]
