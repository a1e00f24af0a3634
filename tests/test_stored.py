"""What earlier releases stored must open in this one. Never rewrite `stored/`: add a folder for a new format."""

import shutil
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch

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
