"""Checks on a real SD 1.x, SD 2.x or SDXL checkpoint: `make test-pretrained MODEL=ID_OR_FOLDER`."""

import os

import diffusers
import pytest
import torch

from tests.support.graphs import error
from tests.support.models import vectors
from tests.support.oracle import assert_same, clip_pairs, encode
from ti_loader import attach
from ti_loader.onnx import OnnxPromptEncoder, export

MODEL = os.environ.get("TI_LOADER_TEST_MODEL")
PROMPT = "a watercolour of a <toy> beside a mountain lake, early morning, mist"
pytestmark = pytest.mark.skipif(not MODEL, reason="needs a checkpoint; see `make test-pretrained`")


@pytest.fixture(scope="module")
def loaded():
    """ti_loader's pipeline, and the prompt as diffusers' own loader encodes it."""
    stock, pipe = (diffusers.DiffusionPipeline.from_pretrained(MODEL, unet=None, dtype=torch.float32) for _ in "ab")
    rows = [vectors(1, encoder.config.hidden_size) for _, encoder in clip_pairs(stock)]
    for part, (tokenizer, encoder) in zip(rows, clip_pairs(stock), strict=True):
        stock.load_textual_inversion(part[0], "<toy>", tokenizer, encoder)
    attach(pipe).add_textual_inversion_embedding("<toy>", rows)
    return pipe, encode(stock, PROMPT)[0]


def test_a_single_vector_encodes_as_in_diffusers(loaded):
    pipe, wanted = loaded
    assert_same(encode(pipe, PROMPT)[0], wanted)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("float16", 1e-2), ("int8", 1e-1)])
def test_the_error_of_each_export(dtype, bound, loaded, tmp_path):
    pipe, wanted = loaded
    export(pipe, tmp_path, dtype)
    found = error(OnnxPromptEncoder(tmp_path)(PROMPT)["prompt_embeds"], wanted)
    print(f"{dtype}: relative error {found:.2g}")
    assert found < bound
