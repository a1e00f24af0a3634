"""No text and no vector of a call with a trigger is dropped, and no prompt depends on its neighbours."""

import diffusers
import pytest
import torch

from tests.support.models import modular, pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_same, encode, expected, picture, refused, spliced, stock, windows
from ti_loader import TextualInversionLoaderMixin, TILoaderError, attach, toy

FULL, WORDS = vectors(75), "a " * 75


@pytest.fixture
def pipe(pipe):
    pipe.add_textual_inversion_embedding("negx", FULL)
    return pipe


def test_a_long_negative_is_whole_and_the_prompt_is_repeated(pipe):
    pipe.add_textual_inversion_embedding("negy", negy := vectors(16, seed=1))
    wanted = [windows(["a cat"]).repeat(1, 2, 1), windows([FULL], [", blurry,", negy])]
    assert_same(encode(pipe, "a cat", "negx, blurry, negy"), wanted)
    drawn = picture(stock(), prompt_embeds=wanted[0], negative_prompt_embeds=wanted[1])
    assert_same(picture(pipe, "a cat", negative_prompt="negx, blurry, negy"), drawn)


def test_an_embedding_that_fits_a_window_is_not_cut(pipe):
    assert_same(encode(pipe, "a photo, negx, blurry")[0], windows(["a photo,"], [FULL], [", blurry"]))


def test_an_embedding_past_one_window_spans_two(pipe):
    pipe.add_textual_inversion_embedding("<big>", big := vectors(100))
    assert_same(encode(pipe, "a <big>")[0], windows(["a", big[:74]], [big[74:]]))
    assert pipe.explain_prompt("a <big>").windows == 2


def test_the_prompts_of_a_batch_are_repeated_to_their_least_common_multiple(pipe):
    found = encode(pipe, ["a negx", "cat", "a negx dog"], num_images_per_prompt=2)[0]
    two, one, three = windows(["a"], [FULL]), windows(["cat"]), windows(["a"], [FULL], ["dog"])
    wanted = torch.cat([two.repeat(1, 3, 1), one.repeat(1, 6, 1), three.repeat(1, 2, 1)])
    assert_same(found, wanted.repeat_interleave(2, dim=0), 1e-5)


def test_a_short_prompt_draws_the_same_picture_beside_a_long_one():
    pipe = attach(toy.pipeline())
    pipe.load_textual_inversion_embeddings(toy.EMBEDDINGS)
    noise = torch.randn(1, 4, *[pipe.unet.config.sample_size] * 2, generator=torch.Generator().manual_seed(0))
    alone = picture(pipe, "a <hoop> on blue", latents=noise)
    beside = picture(pipe, ["a <hoop> on blue", "a red circle " * 60], latents=noise.repeat(2, 1, 1, 1))
    assert_same(beside[:1], alone, 1e-4)


def test_a_long_prompt_with_no_trigger_is_whole_beside_a_negative_with_one(pipe):
    assert_same(encode(pipe, WORDS + "cat", "negx"), [windows([WORDS], ["cat"]), windows([FULL]).repeat(1, 2, 1)])


def test_a_long_prompt_takes_one_pass_of_each_window_up_to_the_limit(pipe):
    batches = []
    pipe.text_encoder.register_forward_hook(lambda _, __, output: batches.append(len(output[0])))
    prompt = "".join(
        f"{'a ' * (n % 74)}cat {'a ' * (73 - n % 74)}{['red', 'dog', 'car'][n // 74]} " for n in range(199)
    )
    assert encode(pipe, prompt + "negx", "a")[0].shape[1] == 200 * 77
    assert sum(batches) == 201
    with refused(pipe, "257 windows, and the limit is 256"):
        encode(pipe, "negx " * 257)
    with refused(pipe, "17 and 19 windows.*323.*limit is 256"):
        encode(pipe, "negx " * 17, "negx " * 19)
    with refused(pipe, "characters"):
        encode(pipe, "negx" + " a" * 200_000)


def test_sdxl_pools_the_first_window_and_keeps_its_zero_negative(xl):
    xl.add_textual_inversion_embedding("<x>", pair(75))
    embeds, negative, pooled, negative_pooled = encode(xl, "a cat <x>", do_classifier_free_guidance=True)
    assert_same(embeds, windows(["a cat"], [pair(75)], family="sdxl"))
    with spliced(stock("sdxl"), pair(75)) as text:
        assert_same(pooled, encode(stock("sdxl"), ["a cat", text])[1][:1])
    assert negative.shape == embeds.shape and not negative.any() and not negative_pooled.any()


def test_a_short_second_prompt_of_sdxl_is_repeated(xl):
    xl.add_textual_inversion_embedding("<x>", pair(75))
    found = encode(xl, "a <x>", prompt_2="cat")[0]
    assert_same(found[..., :32], windows(["a"], [pair(75)], family="sdxl")[..., :32])
    assert_same(found[..., 32:], windows(["cat"], family="sdxl")[..., 32:].repeat(1, 2, 1))


@pytest.mark.parametrize("length", [77, 11, 231])
def test_tensors_given_beside_a_long_prompt_are_repeated(pipe, length):
    given, total = torch.randn(1, length, 32), 462 if length == 231 else 154
    wanted = [given.repeat(1, total // length, 1), windows(["a"], [FULL]).repeat(1, total // 154, 1)]
    assert_same(encode(pipe, None, "a negx", prompt_embeds=given), wanted)


def test_long_tensors_are_matched_by_a_negative_with_no_trigger(pipe):
    (given,) = encode(pipe, "a negx")
    assert_same(encode(pipe, None, "cat", prompt_embeds=given), [given, windows(["cat"]).repeat(1, 2, 1)])


def test_tensors_of_a_length_that_cannot_be_matched_are_refused(pipe):
    with refused(pipe, "257 positions.*limit is 256"):
        encode(pipe, None, "negx", prompt_embeds=torch.zeros(1, 257, 32))


@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_with_one_window_t5_takes_the_long_text_and_any_loss_is_an_error(family):
    pipe, rows, prompt = attach(pipeline(family)), vectors_for(family, 8), "<x>" + " a" * 90
    pipe.add_textual_inversion_embedding("<x>", rows)
    for_t5, options = "prompt_3" if family == "sd3" else "prompt_2", {"max_sequence_length": 200}
    wanted = expected(rows, " a" * 90, family=family, **options, **{for_t5: prompt}, num_images_per_prompt=2)
    assert_same(encode(pipe, prompt, **options, num_images_per_prompt=2), wanted)
    with refused(pipe, "would drop 3 of the vectors of '<x>'. Shorten it"):
        encode(pipe, "a " * 70 + "<x>", **options)
    assert pipe.explain_prompt("a " * 70 + "<x>").refused
    with refused(pipe, "No encoder has room.*max_sequence_length"):
        encode(pipe, prompt, max_sequence_length=100)
    with refused(pipe, "No encoder has room"):
        encode(pipe, prompt, **options, **{for_t5: "a cat"})


def test_sd3_without_t5():
    pipe, plain = (pipeline("sd3", text_encoder_3=None, tokenizer_3=None) for _ in range(2))
    attach(pipe).add_textual_inversion_embedding("<x>", pair(2))
    assert_same(encode(pipe, "<x> cat", "dog")[::2], expected(pair(2), "cat", pipe=plain, negative="dog")[::2])


def test_a_sibling_cuts_nothing(pipe):
    sibling = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe)
    assert_same(encode(sibling, "negx cat")[0], windows([FULL], ["cat"]))


def test_a_tokenizer_that_is_called_directly_cuts_nothing(pipe):
    for prompts in ("negx cat", ["negx", WORDS + "cat"]):
        with pytest.raises(TILoaderError, match="attach"):
            pipe.tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt")


def test_an_unknown_kind_of_pipeline_has_one_window():
    parts = pipeline().components
    names = "vae", "text_encoder", "tokenizer", "unet"
    pipe, plain = (
        diffusers.StableDiffusionLatentUpscalePipeline(*(own[name] for name in names), parts["scheduler"])
        for own in (parts, pipeline().components)
    )
    attach(pipe).add_textual_inversion_embedding("<x>", vectors(3))
    assert_same(encode(pipe, "a <x>"), expected("a", vectors(3), pipe=plain))
    for prompt, negative in (("<x> " + WORDS, None), ("<x>", WORDS + "cat")):
        with refused(pipe, "No encoder has room"):
            encode(pipe, prompt, negative)


class Styled(diffusers.StableDiffusionPipeline):
    def encode_prompt(self, prompt, device, num_images_per_prompt, do_classifier_free_guidance):
        return super().encode_prompt(prompt + " at night", device, num_images_per_prompt, do_classifier_free_guidance)


class StyledFirst(TextualInversionLoaderMixin, Styled): ...


class StyledLast(Styled, TextualInversionLoaderMixin): ...


@pytest.mark.parametrize("cls", [Styled, StyledFirst, StyledLast])
def test_a_subclass_that_overrides_encode_prompt_takes_long_prompts(cls):
    pipe = attach(pipeline(cls=cls))
    pipe.add_textual_inversion_embedding("negx", FULL)
    assert_same(encode(pipe, "negx")[0], windows([FULL], ["at night"]))


def test_modular_sdxl_takes_a_long_prompt():
    pipe, options = attach(modular("sdxl")), {"num_inference_steps": 2, "height": 16, "width": 16, "output_type": "pt"}
    tenant = pipe.with_textual_inversions({"<x>": pair(75)})
    assert tenant.guider is not pipe.guider
    found = tenant(prompt="a cat <x>", negative_prompt="dog", **options)
    assert_same(found.get("prompt_embeds"), windows(["a cat"], [pair(75)], family="sdxl"))
    assert_same(found.get("negative_prompt_embeds"), windows(["dog"], family="sdxl").repeat(1, 2, 1))
    assert found.get("images").isfinite().all() and tenant.explain_prompt("a cat <x>").windows == 2


def test_modular_flux_draws_what_the_oracle_draws():
    pipe, options = attach(modular("flux")), {"num_inference_steps": 2, "height": 16, "width": 16, "output_type": "pt"}
    pipe.add_textual_inversion_embedding("<x>", vectors(3))
    found = pipe(prompt="<x> " + WORDS, max_sequence_length=200, **options)
    wanted = expected(vectors(3), WORDS, family="flux", prompt_2="<x> " + WORDS, max_sequence_length=200)
    assert_same([found.get("prompt_embeds"), found.get("pooled_prompt_embeds")], wanted[:2])
    assert found.get("images").isfinite().all()


def test_animatediff_with_free_noise_takes_a_long_negative():
    parts = {name: pipeline().components[name] for name in ("vae", "text_encoder", "tokenizer", "unet", "scheduler")}
    sizes = {"block_out_channels": (8, 16), "motion_layers_per_block": 1, "motion_num_attention_heads": 2}
    adapter = diffusers.MotionAdapter(**sizes, motion_norm_num_groups=4)
    pipe, seen = attach(diffusers.AnimateDiffPipeline(**parts, motion_adapter=adapter)), []
    pipe.add_textual_inversion_embedding("negx", FULL)
    pipe.enable_free_noise(context_length=2, context_stride=1)
    pipe.unet.register_forward_pre_hook(lambda *call: seen.append(call[2]["encoder_hidden_states"]), with_kwargs=True)
    options = {"num_frames": 3, "num_inference_steps": 1, "height": 16, "width": 16, "output_type": "pt"}
    assert pipe({0: "a cat"}, negative_prompt="negx dog", **options).frames.isfinite().all()
    wanted = torch.cat([windows([FULL], ["dog"]), windows(["a cat"]).repeat(1, 2, 1)])
    assert_same(seen[0], wanted.repeat_interleave(3, dim=0), 1e-5)


def test_compel_on_sdxl_keeps_a_trigger_past_the_first_window(xl):
    from compel import Compel, CompelForSDXL

    xl.add_textual_inversion_embedding("<x>", pair(3))
    found = CompelForSDXL(xl)(WORDS + "cat <x>")
    with spliced(stock("sdxl"), pair(3)) as text:
        wanted = CompelForSDXL(stock("sdxl"))(f"{WORDS}cat {text}")
    assert_same([found.embeds, found.pooled_embeds], [wanted.embeds, wanted.pooled_embeds])
    with refused(xl, "would drop 3 of the vectors"):
        Compel(xl.tokenizer, xl.text_encoder, truncate_long_prompts=True)(WORDS + "cat <x>")


def test_clip_skip(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    plain = stock()
    with spliced(plain, "a", vectors(2)) as text, torch.no_grad():
        ids = plain.tokenizer(text, padding="max_length", return_tensors="pt").input_ids
        states = plain.text_encoder(ids, output_hidden_states=True).hidden_states
        assert_same(encode(pipe, "a <a>", clip_skip=1)[0], plain.text_encoder.final_layer_norm(states[-2]))
    states = plain.text_encoder(ids, output_hidden_states=True).hidden_states
    assert_same(encode(pipe, text, clip_skip=1)[0], plain.text_encoder.final_layer_norm(states[-2]))
    assert not hasattr(pipe.text_encoder, "text_model")


def test_explain_prompt(pipe):
    pipe.add_textual_inversion_embedding("<b>", vectors(2))
    explanation = pipe.explain_prompt("a <B> & negx")
    fired = [(use.trigger, use.start, use.end, use.vectors, use.window, use.position) for use in explanation.fired]
    assert fired == [("<b>", 2, 5, 2, 1, 2), ("negx", 8, 12, 75, 2, 1)]
    assert "79 tokens in 2 windows" in str(explanation)
    assert "<mark>&lt;B&gt;</mark> &amp; " in explanation._repr_html_()
    assert "the last 5 are cut off; no trigger fires" in str(pipe.explain_prompt("a " * 80))
