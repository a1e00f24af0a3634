"""The edges of the pipeline's rules: what a failure leaves behind, who sees a vector, and how rows are reused."""

import copy
import gc
import warnings
import weakref
from contextvars import copy_context

import diffusers
import pytest
import torch

from tests.support.files import a1111, write
from tests.support.models import add_lora, lora_scales, pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, encode, expected, picture, refused, spliced, stock
from ti_loader import attach

A, B = vectors(2), vectors(3, seed=1)
SPARE_ROWS = 1024  # The first load adds this many rows to the token table.


def rows_of(pipe, trigger):
    return set(pipe.tokenizer.encode(trigger, add_special_tokens=False))


def test_a_warning_that_is_made_to_raise_leaves_nothing_of_a_folder_loaded(pipe, tmp_path):
    write(tmp_path / "good.pt", {"<good>": A})
    write(tmp_path / "bad.pt", b"PK\x03\x04 and no more")
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="Skipped 1"):
        warnings.simplefilter("error")
        pipe.load_textual_inversion_embeddings(tmp_path)
    assert not pipe.textual_inversions
    assert_reads(pipe, "<good>", "<good>")


@pytest.mark.parametrize("prompt", ["a <a>", "a cat"])
def test_ctrl_c_during_an_encode_leaves_the_lora_scales_as_they_were(pipe, prompt):
    def interrupt(*_):
        raise KeyboardInterrupt

    add_lora(pipe.text_encoder)
    pipe.add_textual_inversion_embedding("<a>", A)
    with pipe.text_encoder.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        encode(pipe, prompt, lora_scale=0.5)
    assert lora_scales(pipe) == {1.0}


def test_new_rows_are_used_before_those_of_an_unloaded_embedding(pipe):
    pipe.add_textual_inversion_embedding("<a>", A)
    stale = pipe.tokenizer("<a>", return_tensors="pt").input_ids
    pipe.unload_textual_inversion_embeddings()
    pipe.load_textual_inversion_embeddings({"<large>": vectors(SPARE_ROWS), "<b>": B})  # The table must grow.
    with refused(pipe, "was unloaded"):
        pipe.text_encoder(stale)


def test_rows_are_not_reused_while_a_tokenizers_result_holds_them(pipe):
    pipe.add_textual_inversion_embedding("<a>", A)
    held, rows = pipe.tokenizer("<a>", padding="max_length", return_tensors="pt"), rows_of(pipe, "<a>")
    pipe.unload_textual_inversion_embeddings()
    for seed in range(3):  # These go through all the rows of the table, which does not need to grow.
        pipe.add_textual_inversion_embedding("<b>", vectors(SPARE_ROWS // 2, seed=seed))
        assert_same([pipe.text_encoder(held.input_ids)[0]], expected(A))
        assert rows.isdisjoint(rows_of(pipe, "<b>"))
        pipe.unload_textual_inversion_embeddings()


def test_a_tenants_picture_leaves_the_lists_of_its_parents_scheduler_alone(pipe):
    """UniPC writes each step into `timestep_list`, and does not begin a new list for a new picture."""
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    before, tenant = pipe.scheduler.timestep_list.copy(), pipe.with_textual_inversions({"<a>": A})
    picture(tenant, "<a>")
    assert pipe.scheduler.timestep_list == before != tenant.scheduler.timestep_list


def test_a_context_that_outlives_its_scope_does_not_keep_the_vectors(pipe):
    with pipe.textual_inversion_scope({"<a>": A}):
        context = copy_context()  # Each asyncio task that is started in the block has such a copy.
        alive = weakref.ref(pipe.textual_inversions["<a>"])
    gc.collect()
    assert alive() is None
    with refused(pipe, "has ended"):
        context.run(encode, pipe, "<a>")


def test_a_tenant_that_hides_a_trigger_hides_its_stored_name_too(pipe, tmp_path):
    pipe.load_textual_inversion_embeddings(write(tmp_path / "negx.pt", a1111(A, "inner-120")))
    assert_reads(pipe.with_textual_inversions({"negx": B}), "negx inner-120", B, "inner-120")
    assert_reads(pipe, "negx inner-120", A, A)


def test_no_id_of_a_tenant_can_be_taken_for_the_end_token(pipe, monkeypatch):
    """CLIP compares ids with the end token's in 32 bits. The ids are random, so the least lucky draw is forced."""
    monkeypatch.setattr("secrets.randbits", lambda _: 0)
    end = pipe.tokenizer.eos_token_id
    tenant = pipe.with_textual_inversions({"<a>": vectors(end + 1)})
    ids = torch.tensor(tenant.tokenizer.encode("<a>"))
    assert (ids.int() == end).nonzero().tolist() == [[len(ids) - 1]]


@pytest.mark.parametrize("value", [70_000.0, -70_000.0])
@pytest.mark.parametrize("part", [0, 1])
def test_one_value_that_overflows_float16_is_refused_in_either_encoder(xl, part, value):
    parts = pair(2)
    parts[part][1, 5] = value
    xl.to(torch.float16)
    with refused(xl, "70000, which overflows"):
        xl.add_textual_inversion_embedding("<big>", parts)


def test_overflow_is_refused_in_a_saved_pipeline_that_is_opened_and_then_cast(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<big>", torch.full((32,), 70_000.0))
    pipe.save_pretrained(tmp_path)
    opened = attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    opened.text_encoder.half()
    with refused(opened, "overflows"):
        encode(opened, "<big>")


def test_clip_skip_leaves_the_negative_prompt_alone_as_diffusers_does(xl):
    xl.add_textual_inversion_embedding("<a>", both := pair(2))
    with spliced(stock("sdxl"), both) as text:
        assert_same(encode(xl, "a cat", "<a>", clip_skip=1), encode(stock("sdxl"), "a cat", text, clip_skip=1))


def test_a_trigger_fires_in_sdxls_second_negative_prompt_when_there_is_no_first(xl):
    xl.add_textual_inversion_embedding("<a>", both := pair(2))
    found = encode(xl, "a cat", do_classifier_free_guidance=True, negative_prompt_2="<a>")
    with spliced(stock("sdxl"), both) as text:
        assert_same(found, encode(stock("sdxl"), "a cat", "", negative_prompt_2=text))


@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_the_copies_of_a_prompt_for_several_pictures_lie_together(family):
    pipe = attach(pipeline(family))
    pipe.add_textual_inversion_embedding("<a>", vectors_for(family, 2))
    found = encode(pipe, ["a <a>", "a dog"], num_images_per_prompt=2)
    assert_same(found, encode(pipe, ["a <a>", "a <a>", "a dog", "a dog"]), 1e-5)


def test_a_copy_of_the_encoder_takes_the_ids_of_an_embedding_that_reuses_rows(pipe):
    for _ in range(14):
        pipe.add_textual_inversion_embedding("<old>", vectors(150))
        pipe.tokenizer("<old>")
        pipe.unload_textual_inversion_embeddings("<old>")
    pipe.add_textual_inversion_embedding("<new>", vectors(2))
    ids = pipe.tokenizer("a <new>", return_tensors="pt").input_ids
    assert ids.max() >= len(pipe.text_encoder.get_input_embeddings().weight)
    assert copy.deepcopy(pipe.text_encoder)(ids)[0].equal(pipe.text_encoder(ids)[0])
