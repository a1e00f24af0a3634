"""A sibling is a pipeline that shares a tokenizer with an attached one. It behaves as if it had been attached too."""

import contextvars
import pickle
import threading

import diffusers
import pytest
from diffusers import StableDiffusionImg2ImgPipeline as Img2Img

from tests.support.models import add_lora, lora_scales, modular, pair, pipeline, vectors
from tests.support.oracle import assert_reads, assert_same, encode, expected, refused, stock, windows
from ti_loader import TextualInversionLoaderMixin, TILoaderError, attach

A = vectors(3)


class Mine(TextualInversionLoaderMixin, diffusers.StableDiffusionPipeline): ...


def made_after_attach(plain):
    return attach(plain), Img2Img.from_pipe(plain)


def made_by_auto_pipeline(plain):
    return attach(plain), diffusers.AutoPipelineForImage2Image.from_pipe(plain)


def made_from_components(plain):
    return attach(plain), Img2Img(**plain.components, requires_safety_checker=False)


def made_before_attach(plain):
    sibling = Img2Img.from_pipe(plain)
    return attach(plain), sibling


def source_of_a_mixin_pipeline(plain):
    return Mine.from_pipe(plain), plain


def given_the_parts_later(plain):
    pipe, sibling = attach(plain), pipeline(cls=Img2Img)
    sibling.tokenizer, sibling.text_encoder = pipe.tokenizer, pipe.text_encoder
    return pipe, sibling


WAYS = (
    made_after_attach,
    made_by_auto_pipeline,
    made_from_components,
    made_before_attach,
    source_of_a_mixin_pipeline,
    given_the_parts_later,
)
every_way = pytest.mark.parametrize("way", WAYS)


@every_way
def test_a_trigger_on_one_side_keeps_the_other_side_whole(way):
    pipe, sibling = way(pipeline())
    pipe.add_textual_inversion_embedding("<a>", A)
    assert_same(encode(sibling, "a " * 75 + "cat", "<a>"), [windows(["a " * 75], ["cat"]), windows([A], [A])])


@every_way
def test_a_refused_call_leaves_no_lora_scale(way):
    pipe, sibling = way(pipeline())
    add_lora(pipe.text_encoder)
    pipe.add_textual_inversion_embedding("<a>", A)
    with pipe.textual_inversion_scope({"<mine>": A}), pytest.raises(TILoaderError, match="textual_inversion_scope"):
        contextvars.Context().run(encode, sibling, "<mine>", lora_scale=0.5)
    assert lora_scales(pipe) == {1.0}


@every_way
def test_unloading_moves_no_token(way):
    plain, own = pipeline(), vectors(1, seed=1)
    plain.load_textual_inversion({"<own>": own})
    pipe, sibling = way(plain)
    pipe.load_textual_inversion_embeddings({"<a>": A, "<b>": vectors(2, seed=2)})
    ids = pipe.tokenizer("<own> <a>").input_ids
    sibling.unload_textual_inversion("<b>")
    assert list(pipe.textual_inversions) == ["<a>"] and pipe.tokenizer("<own> <a>").input_ids == ids
    with refused(pipe, "'<own>' is not loaded"):
        sibling.unload_textual_inversion("<own>")


def test_unloading_everything_leaves_later_loads_right():
    plain, own = pipeline(), vectors(1, seed=1)
    plain.load_textual_inversion({"<own>": own})
    pipe, sibling = made_after_attach(plain)
    pipe.add_textual_inversion_embedding("<old>", vectors(2, seed=2))
    sibling.unload_textual_inversion()
    pipe.add_textual_inversion_embedding("<a>", A)
    ids = pipe.tokenizer("<a>", padding="max_length", return_tensors="pt").input_ids
    assert_same(pipe.text_encoder(ids)[0], expected(A)[0])
    assert_reads(pipe, "<own> <old>", own, "<old>")


@every_way
def test_a_call_with_no_trigger_is_cut_as_in_diffusers(way):
    pipe, sibling = way(pipeline())
    pipe.add_textual_inversion_embedding("<a>", A)
    assert_same(encode(sibling, "a " * 75 + "cat", "dog"), encode(stock(), "a " * 75 + "cat", "dog"))


def test_a_sibling_keeps_its_kind_and_can_be_pickled(pipe):
    pipe.add_textual_inversion_embedding("<a>", A)
    sibling = pickle.loads(pickle.dumps(Img2Img.from_pipe(pipe)))
    assert isinstance(sibling, Img2Img) and type(sibling).__name__ == Img2Img.__name__
    assert_reads(sibling, "<a>", A)


def test_a_sibling_with_another_encoder_gets_the_embeddings(pipe):
    pipe.add_textual_inversion_embedding("<a>", A)
    sibling = Img2Img.from_pipe(pipe, text_encoder=pipeline(seed=1).text_encoder)
    assert_same(encode(sibling, "<a>"), expected(A, pipe=pipeline(seed=1)))
    assert_reads(pipe, "<a>", A)


def test_a_refiner_that_shares_only_the_second_tokenizer_is_a_sibling(xl):
    refiner = pipeline("refiner", text_encoder_2=xl.text_encoder_2, tokenizer_2=xl.tokenizer_2)
    xl.add_textual_inversion_embedding("<a>", pair(2))
    assert refiner.explain_prompt("<a> " + "a " * 75).windows == 2


def test_a_pipeline_that_shares_no_tokenizer_stays_stock():
    before, pipe = pipeline(), attach(pipeline())
    after = pipeline(unet=pipe.unet, text_encoder=pipe.text_encoder)
    assert type(before) is type(after) is diffusers.StableDiffusionPipeline


@pytest.mark.parametrize("attached_first", [True, False])
def test_a_modular_sibling_keeps_the_long_side_that_has_no_trigger(attached_first):
    pipe, sibling = pipeline("sdxl"), modular("sdxl")
    if attached_first:
        attach(pipe)
    shared = "tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2"
    sibling.update_components(**{name: getattr(pipe, name) for name in shared})
    attach(pipe).add_textual_inversion_embedding("<x>", pair(2))
    found = sibling(prompt="<x>", negative_prompt="cat " * 80, num_inference_steps=1, height=16, width=16)
    assert_same(found.get("negative_prompt_embeds"), windows(["cat " * 75], ["cat " * 5], family="sdxl"))


class WithOwnMethods(Img2Img):
    def maybe_convert_prompt(self, prompt, tokenizer):
        return super().maybe_convert_prompt(prompt + " at night", tokenizer)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


def test_a_sibling_keeps_the_methods_of_its_own_class():
    (pipe := attach(pipeline())).add_textual_inversion_embedding("<x>", A)
    sibling = WithOwnMethods.from_pipe(pipe)
    sibling.lock = threading.Lock()
    for each in (sibling, pickle.loads(pickle.dumps(sibling))):
        assert_reads(each, "<x>", A, "at night")
