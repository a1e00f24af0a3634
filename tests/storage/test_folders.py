import pickle
import warnings

import pytest

from tests.formats.samples import REFUSED, WIDE, A, B
from tests.support.environment import SHARED, needs_shared
from tests.support.files import a1111, write
from tests.support.models import TINY, pipeline
from tests.support.oracle import assert_reads, refused
from ti_loader import attach

DOWNLOADS = {
    "style.v2.pt": a1111(A, "inner"),
    "copy/style.v2.safetensors": {"emb_params": A},
    "deep/er/Upper.PT": a1111(B),
    "style.v2.preview.png": REFUSED["preview"][0],
    "style.v2.png": REFUSED["preview"][0],
    "style.v2.pt.optim": REFUSED["optimizer"][0],
    "style.v2.json": b"{}",
    "._style.v2.pt": b"\0\5\x16\7",
    ".git/lfs/x.pt": b"",
    "LICENSE": b"MIT",
}


def test_a_folder_of_downloads_loads_with_no_warning(pipe, tmp_path):
    for name, contents in DOWNLOADS.items():
        write(tmp_path / name, contents)
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            report = pipe.load_textual_inversion_embeddings(tmp_path)
        assert (report.loaded, report.skipped) == (["style.v2", "Upper"], {})
    assert_reads(pipe, "upper style.v2 inner", B, A, "inner")


def test_bad_files_of_a_folder_are_skipped_with_one_warning(pipe, tmp_path):
    bad = {"sub/good.pt": a1111(B), "wide.pt": a1111(WIDE), "lfs.bin": REFUSED["lfs"][0], "nan.pt": a1111(A / 0)}
    for name, contents in (bad | {"good.pt": a1111(A)}).items():
        write(tmp_path / name, contents)
    with pytest.warns(UserWarning, match="Skipped 4 file") as caught:
        report = pipe.load_textual_inversion_embeddings(str(tmp_path))
    assert len(caught) == 1 and report.loaded == ["good"]
    reasons = {"sub/good.pt": "clashes with 'good'", "wide.pt": "another model", "lfs.bin": "LFS", "nan.pt": "NaN"}
    assert all(reason in report.skipped[str(tmp_path / name)] for name, reason in reasons.items())
    assert_reads(pipe, "good", A)


def test_skipped_files_are_counted_by_reason(pipe, tmp_path):
    files = {f"wide{i}.pt": a1111(WIDE) for i in range(20)} | {"z1.pt": REFUSED["lfs"][0], "z2.pt": b"PK\3\4"}
    for name, contents in (files | {"z3.safetensors": REFUSED["lora"][0], "good.pt": a1111(A)}).items():
        write(tmp_path / name, contents)
    summary = r"Skipped 23 file\(s\): 20 for another model, 2 damaged or incomplete, 1 with no embedding inside\."
    with pytest.warns(UserWarning, match=summary) as caught:
        skipped = pipe.load_textual_inversion_embeddings(tmp_path).skipped
    message = str(caught[0].message)
    assert all(name in message for name in ("z1.pt", "z2.pt", "z3.safetensors", "and 17 more"))
    assert len(skipped) == 23 and list(pickle.loads(pickle.dumps(skipped)).counts.values()) == [20, 2, 1]


@pytest.mark.parametrize("source", ["https://127.0.0.1/a.pt", "", "s3://", "hf://owner"])
def test_what_is_no_location_is_refused(pipe, source):
    with refused(pipe, "Give a path|names no"):
        pipe.load_textual_inversion_embeddings(source)


@needs_shared
def test_the_public_folder_loads_whatever_fits():
    pipe = attach(pipeline(full=True, size=TINY | {"hidden_size": 768, "num_hidden_layers": 1}))
    with pytest.warns(UserWarning, match="Skipped"):
        report = pipe.load_textual_inversion_embeddings(SHARED / "embeddings")
    assert (len(report.loaded), len(report.skipped)) == (54, 11)
    assert report.renamed == {"<rick>": str(SHARED / "embeddings" / "test_embedding.png")}  # CLIP knows "rick".
    assert report.skipped.counts["for another model"] == 6
    fired = pipe.explain_prompt("Style-Winter-neg, easynegativev2, <cat-toy>, ng_deepnegative_v1_75t").fired
    assert [use.vectors for use in fired] == [5, 16, 1, 75]
