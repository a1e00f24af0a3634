"""What earlier releases stored must open in this one. Never rewrite `stored/`: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch

from tests.registry.helpers import bytes_in, raw
from tests.support.oracle import assert_same, encode, expected
from ti_loader import Registry, attach, read_embeddings
from ti_loader.onnx import OnnxPromptEncoder
from ti_loader.training import Settings, train

ROWS = torch.arange(96.0).view(3, 32) % 7 / 128


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "stored")


def opened(stored):
    return diffusers.DiffusionPipeline.from_pretrained(stored / "pipeline")


def test_registry(stored):
    registry = Registry(stored / "registry")
    assert (registry.names(), registry.names(deleted=True), registry.verify()) == (["toy", "猫"], ["gone"], {})
    assert [(v.aliases, v.description) for v in registry.history("toy")] == [(("prod",), "first"), ((), None)]
    found = [registry.get(reference).vectors for reference in ("toy@prod", "toy", "猫@1")]
    assert_same(found, [(ROWS,), (-ROWS.half(),), (ROWS, ROWS[:, :16])])
    assert registry.publish(2 * ROWS, "toy") == 3


def test_a_format_1_registry_is_read_with_no_right_to_write(stored, s3):
    for path in (folder := stored / "registry").rglob("*"):
        if path.is_file():
            s3.put(path.relative_to(folder).as_posix(), path.read_bytes())
    registry = Registry(s3.uri)
    assert (registry.names(), registry.verify()) == (["toy", "猫"], {})
    assert_same(registry.namespace("acme").get("toy@prod").vectors, (ROWS,))
    assert registry.sync(stored / "mirror").written == ["toy", "猫"]
    assert [(e.time, e.action, e.version, e.note) for e in registry.log("toy") + registry.log("gone")[1:]] == [
        ("2027-01-04T11:40:44+00:00", "publish", 1, "first"),
        ("2027-01-04T11:40:44+00:00", "publish", 2, None),
        (None, "alias", 1, None),
        (None, "delete", None, None),
    ]
    assert {method for method, _ in s3.proxy.requests} == {"GET"}


def test_a_format_1_registry_is_upgraded_as_it_is_written_to(stored):
    def formats():
        paths = folder / "registry.json", folder / "names" / "toy.json", folder / "names" / "gone.json"
        return [json.loads(path.read_text())["format"] for path in paths]

    registry = Registry(folder := stored / "registry")
    (folder / "blobs" / "sha256" / f".{'0' * 32}.part").write_bytes(raw(ROWS))  # As a killed publish left it.
    assert registry.publish(-ROWS.half(), "toy") == 2 and formats() == [2, 1, 1]
    assert registry.purge("toy@1") == [1] and formats() == [2, 2, 1]
    registry.restore("gone")
    assert_same([registry.get(name).vectors for name in ("gone", "toy")], [(ROWS,), (-ROWS.half(),)])
    assert [registry.purge(name) for name in ("gone", "猫")] == [[1], [1]] and registry.verify() == {}
    assert raw(ROWS) not in bytes_in(folder) and b"first" not in bytes_in(folder)


def test_a_format_2_registry(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored" / "format-2", tmp_path / "stored")
    registry = Registry(stored / "registry")
    acme = registry.namespace("acme")
    assert (registry.names(), registry.names(deleted=True), acme.names()) == (["toy", "猫"], ["gone"], ["portrait"])
    assert registry.verify() == acme.verify() == {}
    found = [acme.get(reference).vectors for reference in ("toy@prod", "toy", "猫@1", "portrait")]
    assert_same(found, [(-ROWS.half(),), (2 * ROWS,), (ROWS, ROWS[:, :16]), (3 * ROWS,)])
    embedding = acme.get("portrait@2")
    assert (embedding.aliases, embedding.metadata) == (("Portrait",), {"steps": "900"})
    assert embedding.row_triggers == ("<s0>", "<s1>", "<s2>")
    assert [(event.action, event.version, event.note) for event in registry.log("toy")[2:]] == [
        ("alias", 1, None),
        ("purge", 1, "asked for"),
        ("publish", 3, "third"),
        ("alias", 2, "rollback"),
    ]
    assert registry.publish(ROWS, "toy") == 4


def test_a_mirror_follows_its_registry_to_another_place(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored" / "format-2", tmp_path / "stored")
    acme = Registry(stored / "registry").namespace("acme")
    assert acme.sync(stored / "mirror").unchanged == ["portrait"]
    acme.purge_all()
    assert acme.sync(stored / "mirror").removed == ["portrait"]


def test_pipeline_and_export(stored):
    wanted, pipe = expected("a", ROWS, pipe=opened(stored)), attach(opened(stored))
    assert list(pipe.textual_inversions) == ["<Toy>"]
    assert_same(encode(pipe, "a <TOY>"), wanted, 1e-6)
    assert_same([OnnxPromptEncoder(stored / "export")("a <toy>")["prompt_embeds"]], wanted, 2e-5)
    pipe.enable_onnx_text_encoder(stored / "export")
    assert_same(encode(pipe, "a <toy>"), wanted, 2e-5)


def test_checkpoint_and_its_output(stored):
    (before,) = read_embeddings(output := stored / "x.safetensors")
    state = safetensors.torch.load((stored / "x-run" / "checkpoint.state").read_bytes())
    assert_same(before.vectors[0], state["0.vectors"])
    resumed, whole = (
        train(opened(stored), stored / "pictures", "<x>", path, Settings(vectors=2, steps=4))
        for path in (output, stored / "whole.safetensors")
    )
    assert list(resumed.validation) == [0, 2, 4]
    assert_same(resumed.embedding.vectors, whole.embedding.vectors, 1e-3)


def test_a_format_2_export_and_a_sealed_pipeline(stored):
    newer = Path(__file__).parent / "stored" / "format-2"
    shutil.copytree(newer / "sealed-tokenizer", stored / "pipeline" / "tokenizer", dirs_exist_ok=True)
    wanted, pipe = expected("a", ROWS, pipe=opened(stored)), attach(opened(stored))
    assert_same(encode(pipe, "a <TOY>"), wanted, 1e-6)
    assert_same([OnnxPromptEncoder(newer / "export")("a <toy>")["prompt_embeds"]], wanted, 2e-5)
    pipe.enable_onnx_text_encoder(newer / "export")
    assert_same(encode(pipe, "a <toy>"), wanted, 2e-5)
