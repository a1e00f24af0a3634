"""Every CLIP pipeline, found by its components."""

import diffusers
import pytest
import torch

from tests.support import models
from tests.support.files import write
from tests.support.models import pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, encode, expected, picture, refused, spliced, stock
from ti_loader import attach

IMAGE = torch.full((1, 3, 16, 16), 0.5)


def t5_reads(family, text):
    """The oracle's stand-in words are for CLIP. T5 reads the prompt as typed."""
    return {"sd3": {"prompt_3": text}, "flux": {"prompt_2": text}}.get(family, {})


@pytest.mark.parametrize("family", models.FAMILIES)
def test_one_call_loads_every_encoder_and_pools_at_the_end(family):
    pipe, value = attach(pipeline(family)), vectors_for(family, 2)
    pipe.load_textual_inversion_embeddings({"<c>": value})
    for rest in ("a red car", "a blue whale at night"):
        wanted = expected(value, rest, family=family, **t5_reads(family, f"<c> {rest}"))
        assert_same(encode(pipe, f"<c> {rest}"), wanted)


@pytest.mark.parametrize("afterwards", [False, True], ids=["22-from-the-start", "23-config-only"])
def test_pooling_with_a_corrected_end_token(afterwards):
    pipe = pipeline("sdxl")
    pipe.text_encoder_2.config.eos_token_id = pipe.tokenizer_2.eos_token_id
    if not afterwards:
        pipe.text_encoder_2.text_model.eos_token_id = pipe.tokenizer_2.eos_token_id
    attach(pipe).add_textual_inversion_embedding("<c>", pair(2))
    assert_reads(pipe, "<c> a red car", pair(2), "a red car", family="sdxl")


def test_an_sdxl_file_fits_sdxl_and_its_refiner(xl, tmp_path):
    first, second = pair(2)
    path = write(tmp_path / "both.safetensors", {"clip_g": second, "clip_l": first})
    refiner = attach(pipeline("refiner"))
    for pipe in (xl, refiner):
        pipe.load_textual_inversion_embeddings(path)
    assert_reads(xl, "both", pair(2), family="sdxl")
    assert_reads(refiner, "both", second, family="refiner")


def test_a_file_for_another_model_changes_no_encoder(pipe, xl):
    with refused(xl, r"width 32 \+ 40, but this pipeline needs 32 \+ 48"):
        xl.add_textual_inversion_embedding("<c>", (vectors(2), vectors(2, 40)))
    with refused(xl, r"width 32, but this pipeline needs 32 \+ 48"):
        xl.add_textual_inversion_embedding("<c>", vectors(2))
    with refused(pipe, r"width 32 \+ 48, but this pipeline needs 32\."):
        pipe.add_textual_inversion_embedding("<c>", pair(2))


def test_a_trigger_with_the_padding_token_comes_and_goes_in_both(xl):
    xl.add_textual_inversion_embedding("wow!x", pair(2))
    assert_reads(xl, "wow!x", pair(2), family="sdxl")
    xl.unload_textual_inversion_embeddings()
    assert_reads(xl, "wow!x", "wow!x", family="sdxl")


def test_a_tokenizer_that_pads_with_an_exclamation_mark():
    pipe = attach(pipeline("sd2"))
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    assert_reads(pipe, "<a> hi!", vectors(2), "hi!", family="sd2")


def test_sdxls_second_prompt(xl):
    xl.add_textual_inversion_embedding("<c>", pair(2))
    with spliced(stock("sdxl"), pair(2)) as text:
        assert_same(encode(xl, "a cat", prompt_2="<c>"), encode(stock("sdxl"), "a cat", prompt_2=text))


def test_diffusers_own_loader_takes_sdxl_one_encoder_at_a_time(xl):
    for value, suffix in zip(pair(2), ("", "_2"), strict=True):
        parts = {name: getattr(xl, name + suffix) for name in ("tokenizer", "text_encoder")}
        xl.load_textual_inversion(value, token="<c>", **parts)
    assert_reads(xl, "a <c>", "a", pair(2), family="sdxl")
    assert xl.textual_inversions["<c>"].shapes == ((2, 32), (2, 48))


def controlnet(family):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if family == "flux":
            sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
            return diffusers.FluxControlNetModel.from_transformer(stock(family).transformer, **sizes)
        if family == "sd3":
            return diffusers.SD3ControlNetModel.from_config(dict(stock(family).transformer.config))
        return diffusers.ControlNetModel.from_unet(stock(family).unet, conditioning_embedding_out_channels=(4, 4))


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux"])
@pytest.mark.parametrize("form", ["", "Img2Img", "Inpaint", "ControlNet"])
def test_each_form_draws_what_the_oracle_draws(family, form):
    cls = getattr(diffusers, models.FAMILIES[family][0].replace("Pipeline", f"{form}Pipeline"))
    extra = {"controlnet": controlnet(family)} if form == "ControlNet" else {}
    options = {"height": 16, "width": 16} | t5_reads(family, "a <c> cat")
    options |= {
        "": {},
        "Img2Img": {"image": IMAGE, "strength": 1},
        "Inpaint": {"image": IMAGE, "mask_image": IMAGE[:, :1] * 2, "strength": 1},
        "ControlNet": {"control_image" if family in ("sd3", "flux") else "image": IMAGE},
    }[form]
    plain, pipe = pipeline(family, cls=cls, **extra), attach(pipeline(family, cls=cls, **extra))
    pipe.add_textual_inversion_embedding("<c>", vectors_for(family, 3))
    with spliced(plain, "a", vectors_for(family, 3), "cat") as text:
        assert_same(picture(pipe, "a <c> cat", **options), picture(plain, text, **options))
