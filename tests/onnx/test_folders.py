"""What becomes of an export folder: second exports, kills, damage, other users, and the automatic cache."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from tests.support.models import pipeline, vectors
from tests.support.oracle import assert_reads, assert_same, expected
from ti_loader import TILoaderError, attach
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.writing.staging import staged

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1" / "export"
SETTINGS = "triton/text_encoder/config.pbtxt"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("earlier", ["format 1", "sdxl"])
@pytest.mark.parametrize("triton", [False, True])
def test_exporting_again_keeps_the_users_files_and_none_of_its_own(earlier, triton, pipe, xl, tmp_path):
    used, fresh = tmp_path / "used", tmp_path / "fresh"
    shutil.copytree(FORMAT_1, used) if earlier == "format 1" else export(xl, used, triton=True)
    names = "triton/other/config.pbtxt", "triton/text_encoder/2/model.plan", "text_encoder/model.trt", "tokenizer_2/x"
    put(used, mine := dict.fromkeys(names, b"mine"))
    for folder in (used, fresh):
        export(pipe, folder, triton=triton)
    assert contents(used) == contents(fresh) | mine
    assert not (used / "text_encoder_2").exists()


def test_edited_triton_settings_are_never_lost(pipe, tmp_path):
    export(pipe, tmp_path, triton=True)
    put(tmp_path, {SETTINGS: (edited := (tmp_path / SETTINGS).read_bytes().replace(b"size: 64", b"size: 8"))})
    pipe.add_textual_inversion_embedding("<a>", vectors(1))
    assert export(pipe, tmp_path, triton=True).triggers == ["<a>"]
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"config\.pbtxt.*has been edited"):
        export(pipe, tmp_path, "float16", triton=True)
    assert contents(tmp_path) == before
    export(pipe, tmp_path)
    assert contents(tmp_path / "triton") == {"text_encoder/config.pbtxt": edited}


@pytest.mark.parametrize("edit", ["", 'parameters { key: "mine" }\n'])
def test_the_triton_model_of_format_1_is_replaced_unless_it_was_edited(edit, pipe, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    text = (
        'name: "text_encoder"\nbackend: "onnxruntime"\nmax_batch_size: 64\ndynamic_batching {}\n'
        'input { name: "input_ids" data_type: TYPE_INT64 dims: [77] }\ninstance_group { kind: KIND_CPU }\n'
    )
    put(tmp_path, {SETTINGS: (text + edit).encode(), "triton/text_encoder/1/model.onnx": b"old"})
    export(pipe, tmp_path)
    assert (tmp_path / "triton").exists() == bool(edit)


def write_again(folder, files):
    with staged(folder, []) as stage:
        put(stage, files)


def is_killed_at(step, work):
    """Run `work` in a child process that gets SIGKILL just before that change to the file system."""
    if not (child := os.fork()):
        steps, changes = count(), {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}
        sys.addaudithook(lambda event, _: event in changes and next(steps) == step and signal.raise_signal(9))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -9)
    return bool(code)


@pytest.mark.parametrize("earlier", ["format 1", "sdxl"])
def test_a_kill_at_any_step_leaves_the_old_export_or_the_new_and_the_next_cleans_up(earlier, pipe, xl, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "old") if earlier == "format 1" else export(xl, tmp_path / "old")
    export(pipe, tmp_path / "new", "float16")
    old, new, seen = contents(tmp_path / "old"), contents(tmp_path / "new"), []
    for step in count():
        put(folder := tmp_path / str(step), old | {"text_encoder/model.trt": b"mine"})
        if not is_killed_at(step, lambda folder=folder: write_again(folder, new)):
            break
        opened, left = ExportFolder(folder), contents(folder)
        seen.append(opened.manifest.dtype)
        wanted = new if seen[-1] == "float16" else old
        assert all(opened.read(name) == data for name, data in wanted.items() if name != "manifest.json")
        if graph := left.get("text_encoder/model.onnx"):  # As plain ONNX Runtime would find it.
            same = new if graph == new["text_encoder/model.onnx"] else old
            assert left["text_encoder/model.onnx_data"] == same["text_encoder/model.onnx_data"]
        write_again(folder, new)
        assert contents(folder) == new | {"text_encoder/model.trt": b"mine"}
        assert sorted(os.listdir(folder)) == ["manifest.json", "text_encoder", "tokenizer"]
    assert seen == sorted(seen, reverse=True) and seen.count("float16") > 10 and "float32" in seen


def test_an_export_that_a_kill_left_half_moved_encodes(pipe, tmp_path):
    export(pipe, tmp_path / "used")
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    export(pipe, incoming := tmp_path / "new")
    (incoming / "tokenizer" / "tokenizer.json").replace(tmp_path / "used" / "tokenizer" / "tokenizer.json")
    incoming.rename(tmp_path / "used" / ".ti_loader-incoming")
    assert_same([OnnxPromptEncoder(tmp_path / "used")("<a>")["prompt_embeds"]], expected(vectors(2)), 2e-5)


def test_writers_of_one_folder_take_turns(pipe, tmp_path):
    for dtype in (dtypes := ("float32", "float16")):
        export(pipe, tmp_path / dtype, dtype)
    both = [contents(tmp_path / dtype) for dtype in dtypes]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda files: write_again(tmp_path / "shared", files), both * 10))
    assert contents(tmp_path / "shared") in both


def test_each_missing_empty_or_damaged_file_is_refused_by_name(pipe, tmp_path):
    for name in export(pipe, tmp_path).files:
        whole = (path := tmp_path / name).read_bytes()
        for found, data in {"missing": None, "empty": b"", "damaged": whole[:99] + b"\xfe" + whole[100:]}.items():
            path.unlink() if data is None else path.write_bytes(data)
            with pytest.raises(TILoaderError, match=f"{name} is {found}"):
                OnnxPromptEncoder(tmp_path)
        path.write_bytes(whole)


def test_a_reader_gets_no_file_of_a_later_export(pipe, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    for dtype in ("float32", "float16"):
        opened = ExportFolder(tmp_path)
        export(pipe, tmp_path, dtype)
        with pytest.raises(TILoaderError, match="was replaced while it was being opened"):
            opened.read("text_encoder/model.onnx")


def test_a_manifest_cannot_claim_a_file_outside_its_folder(pipe, tmp_path):
    export(pipe, folder := tmp_path / "export")
    fields = json.loads((folder / "manifest.json").read_text())
    fields["files"]["../mine"] = "0" * 64
    put(tmp_path, {"mine": b"mine", "export/manifest.json": json.dumps(fields).encode()})
    with pytest.raises(TILoaderError, match="outside the folder"):
        export(pipe, folder)
    assert (tmp_path / "mine").exists()


def test_every_file_has_the_mode_that_any_new_file_would(pipe, tmp_path):
    put(tmp_path, {"usual/file": b""})
    export(pipe, tmp_path / "export", triton=True)
    for path in (tmp_path / "export").rglob("*"):
        assert path.stat().st_mode == (tmp_path / ("usual" if path.is_dir() else "usual/file")).stat().st_mode


@pytest.fixture
def cache():
    return Path(os.environ["XDG_CACHE_HOME"], "ti_loader", "onnx")


def test_the_automatic_cache_holds_no_embedding_and_no_trigger(cache):
    shutil.copytree(FORMAT_1, cache / ("0" * 32))
    pipe = pipeline()
    pipe.load_textual_inversion({"<zebra>": vectors(2, seed=1)})
    attach(pipe).add_textual_inversion_embedding("<quagga>", vectors(2))
    pipe.enable_onnx_text_encoder()
    assert_reads(pipe, "<zebra> <quagga>", vectors(2, seed=1), vectors(2), tolerance=2e-5)
    stored = b"".join(contents(cache).values())
    assert b"MultiHeadAttention" in stored and not any(word in stored for word in (b"zebra", b"quagga", b"Toy"))
    assert not any(row.numpy().tobytes() in stored for seed in (0, 1) for row in vectors(2, seed=seed))


def test_a_damaged_automatic_cache_is_made_anew(pipe, cache):
    pipe.enable_onnx_text_encoder()
    for name, data in (whole := contents(cache)).items():
        (cache / name).write_bytes(bytes(len(data)))
        pipe.enable_onnx_text_encoder()
        assert contents(cache) == whole
    assert_reads(pipe, "a cat", "a cat", tolerance=2e-5)


def test_the_automatic_cache_reads_its_weights_once_for_each_enable(pipe, monkeypatch):
    pipe.enable_onnx_text_encoder()
    opened, stock_open = [], Path.open

    def counted_open(path, *args, **kwargs):
        file = stock_open(path, *args, **kwargs)
        opened.append(path.name)
        return file

    monkeypatch.setattr(Path, "open", counted_open)
    pipe.enable_onnx_text_encoder()
    assert opened.count("model.onnx_data") == 1
