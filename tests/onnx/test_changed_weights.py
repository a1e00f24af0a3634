"""Each ordinary way to change a text encoder's weights is noticed while ONNX is enabled."""

import peft
import pytest
import torch

from tests.support.models import add_lora, pipeline
from tests.support.oracle import assert_same, encode
from ti_loader import TILoaderError, attach

LAYER = "encoder.layers.1.self_attn.q_proj"


def lora_on_one_row():
    """A LoRA that changes a single row of a single matrix, which a sample of the weights would miss."""
    down, up = torch.ones(1, 32), torch.zeros(32, 1)
    up[0] = 1
    return {f"text_encoder.{LAYER}.lora_A.weight": down, f"text_encoder.{LAYER}.lora_B.weight": up}


def fuse_and_unload(pipe):
    pipe.load_lora_weights(lora_on_one_row())
    pipe.fuse_lora(components=["text_encoder"])
    pipe.unload_lora_weights()


def merge_and_unload(pipe):
    model = peft.get_peft_model(pipe.text_encoder, peft.LoraConfig(r=1, target_modules=[LAYER]))
    layer = pipe.text_encoder.get_submodule(LAYER)
    layer.lora_A.default.weight.data[:], layer.lora_B.default.weight.data[0] = 1, 1
    model.merge_and_unload()


def load_one_other_value(pipe):
    state = {name: value.clone() for name, value in pipe.text_encoder.state_dict().items()}
    state[f"{LAYER}.weight"][0, 0] += 1
    pipe.text_encoder.load_state_dict(state)


def step(pipe, **options):
    weight = pipe.text_encoder.get_submodule(LAYER).weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[0] = 1
    torch.optim.Adam([weight], **options).step()


def assert_noticed(change, prepare=lambda pipe: None):
    plain, fast = pipeline(), attach(pipeline())
    for pipe in (plain, fast):
        prepare(pipe)
    fast.enable_onnx_text_encoder()
    encode(fast, "a cat")
    for pipe in (plain, fast):
        change(pipe)
    with pytest.raises(TILoaderError, match="has changed since ONNX was enabled"):
        encode(fast, "a cat")
    fast.enable_onnx_text_encoder()
    assert_same(encode(fast, "a cat"), encode(plain, "a cat"), 2e-5)


CHANGES = {
    "fuse_lora, then unload": fuse_and_unload,
    "merge_and_unload": merge_and_unload,
    "load_state_dict": load_one_other_value,
    "an optimizer's step": step,
    "a fused optimizer's step": lambda pipe: step(pipe, fused=True),
    "to half precision and back": lambda pipe: pipe.text_encoder.to(torch.float16).to(torch.float32),
}
CHANGES_TO_A_LORA = {
    "fuse_lora": lambda pipe: pipe.fuse_lora(components=["text_encoder"], lora_scale=0.5),
    "set_adapters": lambda pipe: pipe.set_adapters("one", 0.5),
    "unload_lora_weights": lambda pipe: pipe.unload_lora_weights(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_weights_is_noticed(change):
    assert_noticed(CHANGES[change])


@pytest.mark.parametrize("change", CHANGES_TO_A_LORA)
def test_a_change_to_a_loaded_lora_is_noticed(change):
    assert_noticed(CHANGES_TO_A_LORA[change], lambda pipe: pipe.load_lora_weights(lora_on_one_row(), "one"))


def test_a_lora_that_came_and_went_unmerged_is_no_change(pipe):
    pipe.enable_onnx_text_encoder()
    add_lora(pipe.text_encoder)
    pipe.unload_lora_weights()
    assert_same(encode(pipe, "a cat"), encode(pipeline(), "a cat"), 2e-5)
