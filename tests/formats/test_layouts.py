import hashlib
import io
import json

import pytest
import torch
from PIL import Image, ImageOps

from tests.formats.samples import READABLE, REFUSED, WIDE, A, B
from tests.support.environment import SHARED, needs_shared
from tests.support.files import a1111_image, write
from tests.support.oracle import assert_reads, assert_same, refused
from ti_loader import TILoaderError, read_embeddings

EXPECTED = SHARED / "embeddings" / "expected.json"
PUBLIC = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else []
REASONS = {"11": "snapshots", "lfs-pointer": "Git LFS", "text-mangled": "text", "bare": "bare", "no-tensors": "no tens"}


def by_trigger(source):
    return {embedding.trigger: list(embedding.vectors) for embedding in read_embeddings(source)}


@pytest.mark.parametrize("name", READABLE)
def test_each_layout_gives_its_vectors(name, tmp_path):
    data, wanted = READABLE[name]
    assert_same(by_trigger(write(tmp_path / name, data)), wanted)


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_loaded_is_named_for_what_it_is(kind, pipe, tmp_path):
    data, reason = REFUSED[kind]
    with refused(pipe, rf"download\.pt .*{reason}"):
        pipe.load_textual_inversion_embeddings(write(tmp_path / "download.pt", data))


@needs_shared
@pytest.mark.parametrize("entry", PUBLIC, ids=lambda entry: entry["file"])
def test_public_files(entry):
    path = EXPECTED.parent / entry["file"]
    if entry.get("refused"):
        with pytest.raises(TILoaderError, match=REASONS[entry["refused"].split()[0]]):
            read_embeddings(path)
        return

    def facts(part):
        return {"shape": list(part.shape), "sha256": hashlib.sha256(part.float().numpy().tobytes()).hexdigest()}

    found = {trigger: list(map(facts, parts)) for trigger, parts in by_trigger(path).items()}
    wanted = {t: [{k: p[k] for k in ("shape", "sha256")} for p in parts] for t, parts in entry["embeddings"].items()}
    assert found == wanted
    assert read_embeddings(path)[0].layout == entry["layout"]


def test_strips_survive_alpha_and_a_black_border(tmp_path):
    picture = Image.open(io.BytesIO(a1111_image(A, "rick", chunk=False)))
    ImageOps.expand(picture, 7, "black").convert("RGBA").save(tmp_path / "framed.png")
    assert_same(by_trigger(tmp_path / "framed.png"), {"rick": [A]})


def test_a_compressed_chunk_of_75_vectors(tmp_path):
    large = torch.randn(75, 768, generator=torch.Generator().manual_seed(0))
    path = write(tmp_path / "large.png", a1111_image(large, None, strips=False, zipped=True))
    assert_same(by_trigger(path), {"large": [large]})


def test_each_concept_of_a_file_fires(pipe, tmp_path):
    files = [write(tmp_path / name, READABLE[name][0]) for name in ("nested.bin", "embeds.safetensors")]
    pipe.load_textual_inversion_embeddings(files)
    assert_reads(pipe, "<v2> <s1> <v1>", B, A[:1], A)


def test_a_name_for_each_row(pipe, tmp_path):
    pipe.load_textual_inversion_embeddings({"<s0><s1>": write(tmp_path / "rows.safetensors", {"clip_l": B})})
    assert_reads(pipe, "<s1> cat <s0>", B[1:], "cat", B[:1])


def test_a_cog_file_fires_whole_and_by_row(xl, tmp_path):
    xl.load_textual_inversion_embeddings(write(tmp_path / "cog.pti", READABLE["cog.pti"][0]))
    assert_reads(xl, "cog a <s0><s1>", (A, WIDE), "a", (A[:2], WIDE[:2]), family="sdxl")


def test_the_two_file_form_loads_from_the_first_file_or_the_folder(xl, pipe, tmp_path):
    first = write(tmp_path / "learned_embeds.safetensors", {"<x>": A})
    second = write(tmp_path / "learned_embeds_2.safetensors", {"<x>": WIDE})
    for source in (first, tmp_path, [second, first], {"<x>": [first, second]}):
        assert xl.load_textual_inversion_embeddings(source).loaded == ["<x>"]
        assert_reads(xl, "<x>", (A, WIDE), family="sdxl")
        xl.unload_textual_inversion_embeddings()


@pytest.mark.parametrize("name", ["ink_emb", "ink_emb_checkpoint_500", "ink_emb (1)"])
def test_the_rows_of_an_advanced_trainers_file_fire(name, xl, pipe, tmp_path):
    xl.load_textual_inversion_embeddings(write(tmp_path / f"{name}.safetensors", {"clip_l": A, "clip_g": WIDE}))
    assert_reads(xl, f"<s0><s1> a {name}", (A[:2], WIDE[:2]), "a", (A, WIDE), family="sdxl")
    write(tmp_path / "sd" / f"{name}.safetensors", {"clip_l": B})
    pipe.load_textual_inversion_embeddings(tmp_path / "sd")
    assert_reads(pipe, "<s1> <s0>", B[1:], B[:1])


@pytest.mark.parametrize("name", ["ink", "ink_embers"])
def test_a_kohya_file_has_no_row_triggers(name, tmp_path):
    assert not read_embeddings(write(tmp_path / f"{name}.safetensors", {"clip_l": A, "clip_g": WIDE}))[0].row_triggers


def test_a_float8_file_fires(pipe):
    pipe.load_textual_inversion_embeddings(READABLE["torch.float8_e4m3fn.safetensors"][0])
    assert_reads(pipe, "<t>", A.to(torch.float8_e4m3fn).float())


def test_a_bare_tensor_loads_under_the_callers_name(tmp_path):
    assert_same(by_trigger({"<a>": write(tmp_path / "bare.pt", A)}), {"<a>": [A]})
