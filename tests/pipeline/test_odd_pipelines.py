"""Subclasses, unusual components and unusual arguments: a trigger changes nothing else about them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
import transformers

from tests.support.models import add_lora, lora_scales, pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, encode, expected, picture, refused
from ti_loader import Registry, attach

A = vectors(3)


def test_a_folder_that_names_ti_loaders_tokenizer_opens_in_a_new_process(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<a>", A)
    pipe.register_modules(tokenizer=pipe.tokenizer)  # This puts the tokenizer's present class into the config.
    diffusers.DiffusionPipeline.save_pretrained(pipe, tmp_path)
    assert "ti_loader.tokenizer" in (tmp_path / "model_index.json").read_text()
    code = (
        "import sys, diffusers; from ti_loader import attach; "
        "print(list(attach(diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])).textual_inversions))"
    )
    assert "['<a>']" in subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)


@pytest.mark.parametrize("prompt", ["a cat", "a <x>"])
def test_threads_with_a_lora_scale_get_that_scale_and_leave_none_behind(pipe, prompt):
    add_lora(pipe.text_encoder)
    pipe.add_textual_inversion_embedding("<x>", A)
    wanted = encode(pipe, prompt, lora_scale=0.5)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: encode(pipe.with_textual_inversions(), prompt, lora_scale=0.5), range(200)))
    assert_same(found, [wanted] * 200)
    assert lora_scales(pipe) == {1.0}


def test_sd3s_lora_scale_leaves_t5_alone_as_diffusers_does():
    pipe, plain = attach(pipeline("sd3")), pipeline("sd3")
    for owner in (pipe, plain):
        add_lora(owner.text_encoder_3, ["v"])
    pipe.add_textual_inversion_embedding("<x>", pair(2))
    assert_same(encode(pipe, "<x>", lora_scale=0.5), expected(pair(2), pipe=plain, lora_scale=0.5, prompt_3="<x>"))


class Converting(diffusers.StableDiffusionPipeline):
    def maybe_convert_prompt(self, prompt, tokenizer):
        return prompt + " at night"


class Halving(diffusers.FluxPipeline):
    def _get_t5_prompt_embeds(self, *args, **kwargs):
        return super()._get_t5_prompt_embeds(*args, **kwargs) / 2


def test_a_subclass_that_overrides_a_step_of_encoding_keeps_that_step():
    flux = attach(pipeline("flux", cls=Halving))
    flux.add_textual_inversion_embedding("<x>", A)
    assert_same(encode(flux, "<x>")[0], expected(A, family="flux", prompt_2="<x>")[0] / 2)
    pipe = pipeline(cls=type("Mine", (Converting, type(attach(pipeline()))), {}))
    pipe.add_textual_inversion_embedding("<x>", A)
    assert_reads(pipe, "<x>", A, "at night")


def test_an_encoder_in_a_wrapper_that_takes_only_what_diffusers_passes(pipe):
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.config, self.dtype = inner, inner.config, inner.dtype

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask)

    pipe.text_encoder = Wrapper(pipe.text_encoder)
    pipe.add_textual_inversion_embedding("<x>", A)
    assert_reads(pipe, "<x>", A)


def test_two_expansions_of_one_text_keep_their_own_vectors(pipe):
    pipe.add_textual_inversion_embedding("<x>", A)
    first = pipe.tokenizer.replace_placeholder_tokens_in_text("a <x>", prop_tokens_to_load=0)
    assert_same(encode(pipe, [first, "a <x>"])[0], torch.cat([*expected("a", A[:1]), *expected("a", A)]), 1e-5)


def test_a_trigger_in_a_prompt_that_no_encoder_reads_is_refused():
    pipe = attach(pipeline("refiner"))
    pipe.add_textual_inversion_embedding("<x>", rows := vectors_for("refiner", 2))
    assert_same(encode(pipe, "<x>", prompt_2="<x>"), expected(rows, family="refiner"))
    with refused(pipe, "no text encoder that reads prompt_2"):
        encode(pipe, "a cat", prompt_2="<x>")


def test_the_plan_follows_later_changes_to_the_tokenizer(pipe):
    plain = pipeline()
    pipe.add_textual_inversion_embedding("<x>", A)
    encode(pipe, "<x>")
    for owner in (pipe, plain):
        owner.tokenizer.pad_token, owner.tokenizer.split_special_tokens = "!", True
    assert_same(encode(pipe, "<x> <|endoftext|>"), expected(A, "<|endoftext|>", pipe=plain))


def test_a_tenant_can_do_without_its_parents_registry(pipe, tmp_path):
    pipe.use_textual_inversion_registry(Registry(tmp_path))
    tenant = pipe.with_textual_inversions()
    tenant.use_textual_inversion_registry(None)
    assert_reads(tenant, "<toy>", "<toy>")


def test_explain_prompt_knows_t5s_default_length():
    pipe = attach(pipeline("sd3"))
    pipe.add_textual_inversion_embedding("<x>", pair(2))
    assert [pipe.explain_prompt("<x>" + " a" * count).refused for count in (120, 130)] == [False, True]


def test_sd3_with_another_class_of_t5_keeps_its_states():
    def make():
        pipe = pipeline("sd3")
        pipe.tokenizer_3 = transformers.PreTrainedTokenizerFast(
            tokenizer_object=pipe.tokenizer_3.backend_tokenizer, pad_token="<pad>"
        )
        return pipe

    pipe = attach(make())
    pipe.add_textual_inversion_embedding("<x>", pair(2))
    assert_same(encode(pipe, "<x>"), expected(pair(2), pipe=make(), prompt_3="<x>"))


@pytest.mark.parametrize("sides", [("<x>", "a " * 90), ("a " * 90, "<x>")])
def test_flux_with_true_guidance_cuts_neither_side(sides):
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("<x>", A)
    options = {"negative_prompt": sides[1], "true_cfg_scale": 2, "height": 16, "width": 16}
    assert picture(pipe, sides[0], max_sequence_length=200, **options).isfinite().all()
    with refused(pipe, "No encoder has room"):
        picture(pipe, sides[0], max_sequence_length=100, **options)


def test_a_stock_encode_in_flight_keeps_its_vectors(pipe):
    pipe.add_textual_inversion_embedding("<a>", A)

    def swap(*_):
        pipe.unload_textual_inversion_embeddings()
        pipe.add_textual_inversion_embedding("<b>", vectors(1024, seed=1))

    with pipe.text_encoder.register_forward_pre_hook(swap):
        found, _ = diffusers.StableDiffusionPipeline.encode_prompt(pipe, "<a>", "cpu", 1, False)
    assert_same(found, expected(A)[0])


def test_an_encoder_that_was_compiled_and_run_before_attach():
    torch.compiler.reset()
    pipe = pipeline()
    pipe.text_encoder.eos_token_id = pipe.tokenizer.eos_token_id
    pipe.text_encoder = torch.compile(pipe.text_encoder, backend="eager", fullgraph=True)
    encode(pipe, "a cat")
    assert_reads(attach(pipe).with_textual_inversions({"<x>": A}), "<x>", A, tolerance=1e-5)


def test_half_of_a_saved_embedding_is_refused(xl, tmp_path):
    xl.add_textual_inversion_embedding("<x>", pair(2))
    xl.save_pretrained(tmp_path)
    base = attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    refiner = attach(pipeline("refiner", text_encoder_2=base.text_encoder_2, tokenizer_2=base.tokenizer_2))
    refiner.unload_textual_inversion_embeddings()
    with refused(base, "only one of this pipeline's text encoders"):
        encode(base, "<x>")


def test_a_scope_follows_to_a_new_encoder(pipe):
    with pipe.textual_inversion_scope({"<x>": A}):
        pipe.text_encoder = pipeline(seed=1).text_encoder
        assert_same(encode(pipe, "<x>"), expected(A, pipe=pipeline(seed=1)))


def test_a_state_dict_is_right_after_writes_that_a_cast_lost(pipe):
    pipe.load_textual_inversion_embeddings({"<old>": vectors(2, seed=1)})
    weight = pipe.text_encoder.get_input_embeddings().weight
    cast = weight.data.clone()
    pipe.unload_textual_inversion_embeddings()
    pipe.add_textual_inversion_embedding("<x>", A)
    weight.data = cast
    rows = pipe.text_encoder.state_dict()["embeddings.token_embedding.weight"][pipe.tokenizer.vocab_size :]
    assert_same(rows[rows.any(1)], A)


def test_a_placeholder_past_the_table_is_not_read_as_another_row(pipe):
    pipe.add_textual_inversion_embedding("<x>", A)
    pipe.tokenizer.add_placeholder_tokens("<new>")
    with pytest.raises(IndexError):
        encode(pipe, "<x> <new>")
