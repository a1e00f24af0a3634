"""A network disk may fail one `stat`. `Path.exists` reports that as False, and ti_loader must not take it so."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.formats.samples import A, B
from tests.support.models import pipeline
from tests.support.oracle import assert_same, expected
from tests.training.test_loop import trained
from ti_loader import Embedding, Registry, TILoaderError, read_embeddings
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.onnx.names import INCOMING
from ti_loader.onnx.writing.staging import STAGE
from ti_loader.storage.folder_store import FolderStore
from ti_loader.toy.shapes import write_orange_pictures

FAILURE = "Input/output error"


@contextmanager
def unseen(*paths):
    """Make every `stat` of these paths fail."""

    def failing(stat):
        def run(path, **options):
            if isinstance(path, str | Path) and Path(path) in paths:
                raise OSError(errno.EIO, FAILURE)
            return stat(path, **options)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "lstat"):
            patch.setattr(os, name, failing(getattr(os, name)))
        yield


def test_a_record_and_a_saved_file_are_not_replaced(tmp_path):
    (registry := Registry(tmp_path)).publish(A, "a")
    (record,) = tmp_path.rglob("a.json")
    store, key = FolderStore(tmp_path, 1), record.relative_to(tmp_path).as_posix()
    saved = Embedding("<a>", A).save(tmp_path / "a.safetensors")
    writes = [lambda: store.swap(key, b"{}", None), lambda: Embedding("<b>", B).save(saved)]
    for work in (*writes, lambda: store.copies(key)):
        with unseen(record, saved), pytest.raises(TILoaderError, match=FAILURE):
            work()
    assert_same([registry.get("a").vectors[0], read_embeddings(saved)[0].vectors[0]], [A, A])


def test_a_sync_does_not_forget_a_purged_file(tmp_path):
    (registry := Registry(tmp_path / "registry")).publish(A, "a")
    registry.sync(folder := tmp_path / "mirror")
    registry.purge("a")
    with unseen(folder / "a.safetensors"), pytest.warns(UserWarning, match=FAILURE):
        registry.sync(folder)
    assert registry.sync(folder).removed == ["a"] and not list(folder.glob("*.safetensors"))


def test_a_sync_does_not_replace_a_users_file(tmp_path):
    (registry := Registry(tmp_path / "registry")).publish(A, "a")
    own = Embedding("<mine>", B).save(tmp_path / "mirror" / "a.safetensors")
    with unseen(own), pytest.warns(UserWarning, match=FAILURE):
        registry.sync(own.parent)
    assert_same(read_embeddings(own)[0].vectors[0], B)


@pytest.mark.parametrize(
    "name",
    [f"{INCOMING}/manifest.json", f"{INCOMING}/text_encoder/model.onnx_data", f"{STAGE}/text_encoder/model.onnx"],
)
def test_an_export_is_not_moved_in_by_halves(name, tmp_path):
    export(pipeline(seed=1), tmp_path)
    with unseen(tmp_path / name), pytest.raises(TILoaderError, match=FAILURE):
        export(pipeline(), tmp_path)
    export(pipeline(), tmp_path)
    assert_same(OnnxPromptEncoder(tmp_path)("a cat")["prompt_embeds"], expected("a cat")[0], 2e-5)


@pytest.mark.parametrize("suffix", [".safetensors", ".png"])
def test_a_run_does_not_replace_the_files_of_a_step(suffix, tmp_path):
    pictures = write_orange_pictures(tmp_path / "pictures", "<x>")
    (kept,) = trained(pictures, "x").folder.rglob(f"*-000004{suffix}")
    kept.write_bytes(b"edited")
    with unseen(kept), pytest.raises(TILoaderError, match=FAILURE):
        trained(pictures, "x", steps=6)
    assert kept.read_bytes() == b"edited"
