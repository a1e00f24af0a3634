"""A trigger gives its own vectors or an error, whatever happens to the token table, the pipeline or the process."""

import copy
import io
import multiprocessing
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import boto3
import diffusers
import pytest
import torch
from transformers import CLIPTokenizer

from tests.pipeline.test_neighbours import group, sequential
from tests.pipeline.test_requests import holds
from tests.support.files import a1111, a1111_image, write
from tests.support.models import add_lora, lora_scales, pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, encode, expected, refused, stock
from ti_loader import Registry, TextualInversionLoaderMixin, TILoaderError, attach, read_embeddings

A, B = vectors(2), vectors(3, seed=1)
CLONES = [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))]


@contextmanager
def meanwhile(work):
    """Repeat `work` on another thread until the block ends."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        running.result()


@pytest.mark.parametrize("scoped", [False, True])
def test_a_load_in_the_middle_of_a_cast_gives_its_own_vectors(pipe, scoped):
    """`.to()` copies a weight and then stores the copy, so a write between the two steps is lost."""
    pipe.add_textual_inversion_embedding("<x>", vectors(3))
    weight = pipe.text_encoder.get_input_embeddings().weight
    cast = weight.data.clone()
    if not scoped:
        pipe.add_textual_inversion_embedding("<x>", B)
    with pipe.textual_inversion_scope({"<x>": B} if scoped else {}):
        weight.data = cast
        assert_reads(pipe, "<x>", B)
        ids = pipe.tokenizer("<x>", padding="max_length", return_tensors="pt").input_ids
        assert_same(pipe.text_encoder(ids)[0], expected(B)[0])


def test_a_cast_and_back_does_not_round_the_vectors(pipe):
    pipe.add_textual_inversion_embedding("<x>", A)
    plain = pipeline()
    for owner in (pipe, plain):
        owner.text_encoder.bfloat16().float()
    assert_same(encode(pipe, "<x>"), expected(A, pipe=plain))


@pytest.mark.parametrize("assign", [False, True])
def test_restoring_an_earlier_state_dict_keeps_later_embeddings(pipe, assign):
    pipe.add_textual_inversion_embedding("<old>", B)
    kept = copy.deepcopy(pipe.text_encoder.state_dict())
    pipe.unload_textual_inversion_embeddings()
    pipe.add_textual_inversion_embedding("<new>", A)
    pipe.text_encoder.load_state_dict(kept, assign=assign)
    assert_reads(pipe, "<new>", A)
    assert_same(pipe.text_encoder.get_input_embeddings().weight[pipe.tokenizer.encode("<new>")[1:-1]], A)
    assert not holds(pickle.dumps(pipe), B)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_stock_state_dict_loads_with_embeddings_and_after_them(family, reopened, tmp_path):
    pipe, rows = attach(pipeline(family, seed=1)), vectors_for(family, 2)
    pipe.add_textual_inversion_embedding("<x>", rows)
    if reopened:
        pipe.save_pretrained(tmp_path)
        pipe = attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    for pieces in (rows, "<x>"):
        for name in {"text_encoder", "text_encoder_2"} & set(pipe.components):
            getattr(pipe, name).load_state_dict(getattr(stock(family), name).state_dict())
        assert_reads(pipe, "<x>", pieces, family=family, tolerance=1e-6)
        pipe.unload_textual_inversion_embeddings()


def test_a_state_dict_of_a_smaller_vocabulary_is_still_refused(pipe):
    pipe.add_textual_inversion_embedding("<x>", A)
    state = {
        name: value[:-1] if "token_emb" in name else value for name, value in stock().text_encoder.state_dict().items()
    }
    with pytest.raises(RuntimeError, match="size mismatch"):
        pipe.text_encoder.load_state_dict(state)


def grouped(pipe, _):
    group(pipe)


def swap_encoder(pipe, _):
    pipe.text_encoder = copy.deepcopy(pipe.text_encoder)


@pytest.mark.parametrize("event", [lambda *_: None, swap_encoder, sequential, grouped])
def test_nothing_remains_after_an_unload_or_a_replacement(pipe, event):
    pipe.load_textual_inversion_embeddings({"<secret>": A, "<b>": B})
    event(pipe, None)
    pipe.unload_textual_inversion_embeddings("<secret>")
    pipe.add_textual_inversion_embedding("<b>", vectors(1, seed=5))
    buffer = io.BytesIO()
    table = pipe.text_encoder.get_input_embeddings()
    stored = table._hf_hook.weights_map["weight"] if table.weight.is_meta else table.weight
    torch.save([pipe.tokenizer, stored], buffer)  # Offload hooks cannot be pickled.
    if event not in (sequential, grouped):
        torch.save(pipe, buffer)
    assert not holds(buffer.getvalue(), [*A, *B]) and b"<secret>" not in buffer.getvalue()


def test_nothing_remains_of_a_saved_embedding_that_is_unloaded(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<a>", A)
    pipe.save_pretrained(tmp_path)
    again = attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    again.unload_textual_inversion_embeddings()
    assert not holds(pickle.dumps(again), A)
    assert_reads(attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path)), "<a>", A, tolerance=1e-6)


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("session", [None, boto3.Session])
def test_a_copy_keeps_its_registry(pipe, s3, clone, session):
    (registry := Registry(s3.uri, boto3_session=session and session())).publish(A, "toy")
    pipe.use_textual_inversion_registry(registry)
    assert_reads(clone(pipe), "<toy@1>", A)


def test_secret_keys_are_not_pickled(pipe, s3):
    session = boto3.Session(aws_access_key_id="testing", aws_secret_access_key="testingtesting")
    (registry := Registry(s3.uri, boto3_session=session)).publish(A, "toy")
    pipe.use_textual_inversion_registry(registry)
    assert_reads(copy.deepcopy(pipe), "<toy@1>", A)
    with pytest.raises(TILoaderError, match="secret key"):
        pickle.dumps(pipe)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_thread_works_does_not_hang(pipe, tmp_path):
    path, wanted = write(tmp_path / "a1.pt", a1111(A)), expected(A, B)
    (registry := Registry(tmp_path / "registry", refresh_seconds=0)).publish(B, "toy")
    pipe.use_textual_inversion_registry(registry)

    def work():
        pipe.load_textual_inversion_embeddings(path, allow_replacement=True)
        assert_same(encode(pipe, "a1 <toy>"), wanted)

    work()
    with meanwhile(work):
        for _ in range(40):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join(20)
            child.kill()
            assert child.exitcode == 0


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux"])
def test_a_refusal_leaves_the_lora_scales_as_they_were(family, tmp_path):
    pipe = attach(pipeline(family))
    add_lora(pipe.text_encoder)
    if family == "flux":
        add_lora(pipe.text_encoder_2, ["q"])
    pipe.use_textual_inversion_registry(Registry(tmp_path))
    pipe.add_textual_inversion_embedding("<x>", vectors_for(family, 8))
    for prompt in ("<unknown>", "a " * 20_000 + "<x>"):
        with pytest.raises(TILoaderError):
            encode(pipe, prompt, lora_scale=0.5)
        assert lora_scales(pipe) == {1.0}
    for prompt in ("a <x>", "a cat"):
        with pipe.text_encoder.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            encode(pipe, prompt, lora_scale=0.5)
        assert lora_scales(pipe) == {1.0}


@pytest.mark.parametrize("scale", [0.5, 0])
def test_lora_scale_applies_to_a_call_with_a_trigger(pipe, scale):
    plain = pipeline()
    for owner in (pipe, plain):
        add_lora(owner.text_encoder)
    pipe.add_textual_inversion_embedding("<x>", A)
    assert_same(encode(pipe, "<x>", lora_scale=scale), expected(A, pipe=plain, lora_scale=scale))
    assert lora_scales(pipe) == {1.0}


def test_triggers_need_no_private_method_of_the_tokenizer(pipe, monkeypatch):
    pipe.add_textual_inversion_embedding("<x>", A)
    monkeypatch.setattr(type(pipe.tokenizer), "_encode_plus", CLIPTokenizer._encode_plus)
    assert_reads(pipe, "<x>", A)
    assert_same(diffusers.StableDiffusionPipeline.encode_prompt(pipe, "<x>", "cpu", 1, False)[0], expected(A)[0])


def test_a_tokenizer_that_loses_a_triggers_tokens_raises(pipe):
    with refused(pipe, "did not come out"):
        pipe.with_textual_inversions({"<x>": A}).tokenizer("<x>", split_special_tokens=True)


def test_diffusers_names_for_later_rows_have_ids(pipe):
    pipe.load_textual_inversion(B, token="<t>")
    ids = pipe.tokenizer.convert_tokens_to_ids(["<t>", "<t>_1", "<t>_2", "<t>_3", "<t>_0"])
    assert_same(pipe.text_encoder.get_input_embeddings().weight[ids[:3]], B)
    assert ids[3:] == [pipe.tokenizer.unk_token_id] * 2


def test_reading_files_never_touches_the_warning_filters(tmp_path):
    paths = [write(tmp_path / "a.png", a1111_image(A, "a1", chunk=False)), write(tmp_path / "b.pt", a1111(B))]
    read_embeddings(paths)
    filters, before = warnings.filters, list(warnings.filters)
    with meanwhile(lambda: read_embeddings(paths)):
        for _ in range(200):
            read_embeddings(paths[::-1])
            assert warnings.filters is filters and filters == before


class Mine(TextualInversionLoaderMixin, diffusers.StableDiffusionPipeline): ...


def test_a_subclass_keeps_its_name_and_still_suits_stock_diffusers(tmp_path):
    pipe = pipeline(cls=Mine)
    pipe.add_textual_inversion_embedding("<x>", A)
    pipe.save_pretrained(tmp_path)
    assert f"{Mine.__name__} {Mine.__qualname__}" == "Mine Mine"
    assert type(diffusers.DiffusionPipeline.from_pretrained(tmp_path)) is diffusers.StableDiffusionPipeline
    assert_reads(diffusers.AutoPipelineForImage2Image.from_pipe(pipe), "<x>", A)
    assert_reads(CLONES[1](pipe), "<x>", A)
