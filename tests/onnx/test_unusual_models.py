"""Exports of encoders with unusual adapters, dtypes and values, and under unusual settings of PyTorch."""

from contextlib import contextmanager, suppress

import peft
import pytest
import torch
import transformers

from tests.support.models import TINY, add_lora, pipeline, vectors
from tests.support.oracle import assert_same, encode
from ti_loader import TILoaderError, attach
from ti_loader.onnx import export, export_vision


def add_dora(encoder):
    encoder.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "fc2"], init_lora_weights=False, use_dora=True))


ENCODERS = {
    "a LoRA on the token table": lambda encoder: add_lora(encoder, ["token_embedding"]),
    "a DoRA": add_dora,
    "float64": lambda encoder: encoder.double(),
}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_unusual_encoder_encodes_as_on_pytorch(kind, cached, pipe, tmp_path):
    ENCODERS[kind](pipe.text_encoder)
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    wanted = encode(pipe, "a <a> cat")
    if not cached:
        export(pipe, tmp_path)
    pipe.enable_onnx_text_encoder(None if cached else tmp_path)
    assert_same(encode(pipe, "a <a> cat"), wanted, 2e-5)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "float16 by default": lambda: default_dtype(torch.float16),
    "float64 by default": lambda: default_dtype(torch.float64),
    "another default device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_pytorch_settings_do_not_change_an_export(setting, pipe, tmp_path):
    vision = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**TINY, image_size=16, patch_size=8))
    wanted = export(pipe, tmp_path / "text", "int8"), export_vision(vision, tmp_path / "vision", "int8")
    with SETTINGS[setting]():
        assert (export(pipe, tmp_path / "text", "int8"), export_vision(vision, tmp_path / "vision", "int8")) == wanted


def test_a_patched_forward_method_is_not_dropped_in_silence(pipe, tmp_path):
    pipe.text_encoder.encoder.layers[0].mlp.forward = lambda states: states
    with pytest.raises(ValueError, match=r"layers\.0\.mlp has a forward hook or a patched forward method"):
        export(pipe, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_hook_that_is_gone_does_not_live_on_in_the_automatic_cache(pipe):
    hook = pipe.text_encoder.embeddings.position_embedding.register_forward_hook(lambda *call: 2 * call[2])
    with hook, suppress(TILoaderError):
        pipe.enable_onnx_text_encoder()
    pipe.enable_onnx_text_encoder()
    assert_same(encode(pipe, "a cat"), encode(pipeline(), "a cat"), 2e-5)


def test_weights_that_give_nan_are_named_as_the_cause(pipe, tmp_path):
    pipe.text_encoder.encoder.layers[0].mlp.fc1.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="gives NaN or infinity in PyTorch"):
        export(pipe, tmp_path / "out", "int8")
    assert not list(tmp_path.iterdir())


def test_a_vector_that_overflows_a_float16_export_is_refused(tmp_path):
    """The pipeline itself holds it in float32, and it is not among the vectors on which the export measures itself."""
    pipe = attach(pipeline())
    pipe.enable_onnx_text_encoder(dtype="float16")
    pipe.load_textual_inversion_embeddings({"<a>": vectors(61), "<huge>": vectors(1) * 1e7, "<b>": vectors(9)})
    with pytest.raises(ValueError, match="overflows float16"):
        encode(pipe, "a <huge> cat")
    with pytest.raises(ValueError, match="overflows float16"):
        export(pipe, tmp_path / "out", "float16")
    assert not list(tmp_path.iterdir())
