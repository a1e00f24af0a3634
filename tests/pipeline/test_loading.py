import copy
import cProfile
import gc
import subprocess
import sys
import tracemalloc

import diffusers
import pytest
import torch
from diffusers import DDPMPipeline, StableDiffusionPipeline

from tests.support import models
from tests.support.files import a1111, write
from tests.support.models import pipeline, vectors
from tests.support.oracle import assert_reads, assert_same, encode, expected, picture, refused, spliced, stock
from ti_loader import Embedding, TextualInversionLoaderMixin, TILoaderError, attach


class First(TextualInversionLoaderMixin, StableDiffusionPipeline): ...


class Last(StableDiffusionPipeline, TextualInversionLoaderMixin): ...


def table(pipe):
    return pipe.text_encoder.get_input_embeddings().weight


@pytest.mark.parametrize("cls", [First, Last])
def test_the_mixin_works_on_either_side_and_with_from_pretrained(cls, tmp_path):
    stock().save_pretrained(tmp_path / "model")
    pipe = cls.from_pretrained(tmp_path / "model")
    report = pipe.load_textual_inversion_embeddings([write(tmp_path / "toy.pt", a1111(vectors(3)))])
    assert (report.loaded, report.skipped) == (["toy"], {})
    with spliced(stock(), "a", vectors(3)) as text:
        assert_same(picture(pipe, "a toy"), picture(stock(), text))


def test_every_form_of_source(pipe, tmp_path):
    path = write(tmp_path / "one.safetensors", {"<one>": vectors(1)[0]})
    pipe.load_textual_inversion_embeddings(path)
    pipe.load_textual_inversion_embeddings({"<two>": str(path), "<three>": vectors(3, seed=3)})
    pipe.load_textual_inversion_embeddings([Embedding("<four>", vectors(4, seed=4))])
    assert list(pipe.textual_inversions) == ["<one>", "<two>", "<three>", "<four>"]
    pieces = vectors(1), vectors(1), vectors(3, seed=3), vectors(4, seed=4)
    assert_reads(pipe, "<one> <two> <three> <four>", *pieces)
    assert pipe.textual_inversions["<THREE>"].vectors[0].equal(vectors(3, seed=3))
    with pytest.raises(TypeError):
        pipe.textual_inversions["<five>"] = None


def test_the_callers_tensor_is_copied(pipe):
    mine = vectors(2)
    pipe.add_textual_inversion_embedding("<a>", mine)
    mine.zero_()
    assert_reads(pipe, "<a>", vectors(2))


@pytest.mark.parametrize("tokens", ["<a>", ["<A>"], None])
def test_unload_and_load_again(pipe, tokens):
    pipe.load_textual_inversion_embeddings({"<a>": vectors(3)})
    pipe.unload_textual_inversion_embeddings(tokens)
    assert not pipe.textual_inversions
    assert_reads(pipe, "<a> <a>_1", "<a> <a>_1")
    pipe.load_textual_inversion_embeddings({"<a>": vectors(2, seed=1)})
    assert_reads(pipe, "<a>", vectors(2, seed=1))


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_replaced_trigger_gives_its_new_vectors(pipe, rows):
    pipe.load_textual_inversion_embeddings({"<a>": vectors(3)})
    pipe.load_textual_inversion_embeddings({"<a>": vectors(rows, seed=1)}, allow_replacement=True)
    assert_reads(pipe, "<a>", vectors(rows, seed=1))
    pipe.add_textual_inversion_embedding("<a>", vectors(2, seed=2))
    assert_reads(pipe, "<a>", vectors(2, seed=2))


def test_decoding_survives_an_unload(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    pipe.unload_textual_inversion_embeddings()
    assert pipe.tokenizer.decode(pipe.tokenizer("a red car").input_ids, skip_special_tokens=True) == "a red car"


def test_an_empty_list_unloads_nothing(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(1))
    pipe.unload_textual_inversion_embeddings([])
    with refused(pipe, "'<b>' is not loaded"):
        pipe.unload_textual_inversion_embeddings(["<a>", "<b>"])
    assert_reads(pipe, "<a>", vectors(1))


def test_a_checkpoints_own_tokens_stay():
    pipe = pipeline()
    pipe.load_textual_inversion({"<own>": vectors(2)})
    attach(pipe).add_textual_inversion_embedding("<a>", vectors(3, seed=1))
    assert_reads(pipe, "<own> <a>", vectors(2), vectors(3, seed=1))
    pipe.unload_textual_inversion_embeddings()
    assert_reads(pipe, "<own>", vectors(2))
    with refused(pipe, "already in CLIP's vocabulary"):
        pipe.add_textual_inversion_embedding("<own>", vectors(1))


def test_old_ids_are_still_refused_after_their_rows_are_reused(pipe, tmp_path):
    def ids_of(prompt):
        return pipe.tokenizer(prompt, padding="max_length", return_tensors="pt").input_ids

    pipe.add_textual_inversion_embedding("<old>", vectors(2))
    old, new = ids_of("<old>"), vectors(2, seed=1)
    size = len(pipe.tokenizer)
    pipe.unload_textual_inversion_embeddings()
    pipe.load_textual_inversion_embeddings({"<filler>": vectors(1022, seed=2), "<new>": new})
    assert_same(pipe.text_encoder.get_input_embeddings().weight[old[0, 1:3]], new)
    for owner in (pipe, copy.deepcopy(pipe)):
        with refused(owner, "was unloaded"):
            owner.text_encoder(old)
    assert len(pipe.tokenizer) == size
    assert_same(pipe.text_encoder(ids_of("<new>"))[0], expected(new)[0])
    pipe.save_pretrained(tmp_path / "all")
    assert_reads(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "all"), "<new>", new)
    pipe.tokenizer.save_pretrained(tmp_path / "tokenizer")
    pipe.tokenizer = type(pipe.tokenizer).from_pretrained(tmp_path / "tokenizer")
    assert_reads(pipe, "<new>", new)


def test_the_ids_of_an_unloaded_embedding_are_refused(pipe):
    pipe.load_textual_inversion_embeddings({"<a>": vectors(3), "<b>": vectors(3, seed=1)})
    ids = pipe.tokenizer("<a>", padding="max_length", return_tensors="pt").input_ids
    pipe.unload_textual_inversion_embeddings("<a>")
    for seed in range(3):
        pipe.add_textual_inversion_embedding("<c>", vectors(500, seed=seed))
    with refused(pipe, "was unloaded"):
        pipe.text_encoder(ids)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_table_keeps_its_dtype_and_freezing(pipe, trainable):
    pipe.text_encoder.requires_grad_(trainable).to(torch.bfloat16)
    base = table(pipe).clone()
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    pipe.unload_textual_inversion_embeddings()
    assert (table(pipe).requires_grad, table(pipe).dtype) == (trainable, torch.bfloat16)
    assert table(pipe)[: len(base)].equal(base)


def test_files_with_one_key_are_named_by_their_stems(pipe, tmp_path):
    paths = [write(tmp_path / f"emb{i}.safetensors", {"emb_params": vectors(2, seed=i)}) for i in range(4)]
    pipe.load_textual_inversion_embeddings(paths[0])
    pipe.load_textual_inversion_embeddings(paths[1])
    assert pipe.load_textual_inversion_embeddings(paths[2:]).loaded == ["emb2", "emb3"]
    assert_reads(pipe, "emb0 emb1 emb2 emb3", *(vectors(2, seed=i) for i in range(4)))


def test_the_stem_is_the_trigger_and_the_stored_name_fires_while_unclaimed(pipe, tmp_path):
    path = write(tmp_path / "Published.pt", a1111(vectors(2), "inner-120"))
    assert pipe.load_textual_inversion_embeddings(path, allow_replacement=True).loaded == ["Published"]
    assert_reads(pipe, "published inner-120", vectors(2), vectors(2))
    pipe.load_textual_inversion_embeddings({"inner-120": vectors(1, seed=1)})
    assert_reads(pipe, "published inner-120", vectors(2), vectors(1, seed=1))


def test_a_stored_name_that_is_a_word_or_is_shared_does_not_fire(pipe, tmp_path):
    names = {"one1": "wer", "two2": "_temp", "three3": "_temp"}
    pipe.load_textual_inversion_embeddings(
        [write(tmp_path / f"{k}.pt", a1111(vectors(1), v)) for k, v in names.items()]
    )
    assert_reads(pipe, "wer _temp", "wer _temp")


def test_an_a1111_file_with_no_name_takes_the_callers(pipe, tmp_path):
    path = write(tmp_path / "x.pt", {"string_to_param": {"*": vectors(2)}})
    pipe.load_textual_inversion_embeddings({"<mine>": path})
    assert_reads(pipe, "<mine> x", vectors(2), "x")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"<b>": vectors(2, 48)}, r"bad\.pt has width 48, but this pipeline needs 32.*another model"),
        ({"<b>": vectors(6).view(2, 3, 32)}, r"bad\.pt has shape \[2, 3, 32\]: 3 dimensions"),
        ({"<b>": vectors(2).index_fill(1, torch.tensor(3), torch.nan)}, r"bad\.pt holds NaN"),
        ({"<b>": torch.ones(2, 32, dtype=torch.int64)}, r"bad\.pt holds a torch.int64 tensor"),
        ({"<b>": vectors(0)}, r"bad\.pt has shape \[0, 32\]: no vectors"),
        (b"PK\x03\x04 and no more", r"bad\.pt is damaged"),
    ],
    ids=["55-width", "56-dimensions", "57-nan", "59-integers", "59-no-rows", "damaged"],
)
def test_one_bad_source_changes_nothing(pipe, tmp_path, contents, message):
    good = write(tmp_path / "good.pt", {"<a>": vectors(2)})
    with refused(pipe, message):
        pipe.load_textual_inversion_embeddings([good, write(tmp_path / "bad.pt", contents)])
    with refused(pipe, r"none\.pt does not exist", FileNotFoundError):
        pipe.load_textual_inversion_embeddings([good, tmp_path / "none.pt"])


def test_overflow_is_refused_at_the_load_and_after_a_cast(pipe):
    pipe.add_textual_inversion_embedding("<big>", torch.full((32,), 70_000.0))
    pipe.text_encoder.half()
    with refused(pipe, "70000, which overflows the encoder's torch.float16"):
        pipe.add_textual_inversion_embedding("<a>", torch.full((32,), 70_000.0))
    with refused(pipe, "overflows"):
        encode(pipe, "<big>")


@pytest.mark.parametrize(
    "source", [3, None, [3], {"<a>": 3}, {3: "x.pt"}, vectors(1), b"x.pt", "", "http://127.0.0.1:9/x"]
)
def test_a_wrong_argument_is_a_value_error(pipe, source):
    with refused(pipe, r"\. \w"):
        pipe.load_textual_inversion_embeddings(source)


def test_a_pipeline_with_no_tokenizer_is_refused():
    with pytest.raises(ValueError, match="has none"):
        attach(DDPMPipeline(stock().unet, stock().scheduler))
    with pytest.raises(TILoaderError, match="no CLIP tokenizer"):
        pipeline(cls=First, tokenizer=None).load_textual_inversion_embeddings({"<a>": vectors(1)})


def test_random_state_is_untouched(pipe):
    state = torch.get_rng_state()
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    assert torch.get_rng_state().equal(state)


def test_a_padded_table_keeps_its_rows():
    tokenizer = models.tokenizer()
    pipe = attach(pipeline(text_encoder=models.text_encoder(tokenizer, vocab_size=len(tokenizer) + 64)))
    before = table(pipe).clone()
    pipe.add_textual_inversion_embedding("<a>", vectors(1))
    assert table(pipe)[: len(before)].equal(before)
    assert table(pipe)[pipe.tokenizer("<a>").input_ids[1]].equal(vectors(1)[0])


def test_swaps_reuse_rows_and_leave_memory_flat(pipe):
    def rounds(count, value=vectors(8)):  # noqa: B008
        for number in range(count):
            pipe.add_textual_inversion_embedding(f"<a{count}-{number}>", value)
            pipe.unload_textual_inversion_embeddings()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], table(pipe).data_ptr(), len(pipe.tokenizer)

    tracemalloc.start()
    before, after = rounds(300), rounds(10_000)
    tracemalloc.stop()
    assert after[1:] == before[1:]
    assert after[0] - before[0] < 100_000


def test_spare_rows_are_bounded_and_one_call_grows_once(pipe):
    base, sizes = len(table(pipe)), []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with hook(lambda _, __, weight: sizes.append(len(weight) - base)):
        for used, count in ((8, 1), (4008, 500), (12008, 1000)):
            pipe.load_textual_inversion_embeddings({f"<{count}-{i}>": vectors(8) for i in range(count)})
            assert used <= sizes[-1] <= used + max(1024, used)
    assert len(sizes) == 3


def test_loading_under_inference_mode_leaves_a_usable_table(pipe):
    with torch.inference_mode():
        pipe.add_textual_inversion_embedding("<a>", vectors(2))
    pipe.add_textual_inversion_embedding("<b>", vectors(2, seed=1))
    assert_reads(pipe, "<a> <b>", vectors(2), vectors(2, seed=1))


def test_diffusers_own_methods_share_the_state(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    pipe.load_textual_inversion({"<B>": vectors(2, seed=1)})
    pipe.load_textual_inversion(vectors(1, seed=2), token="<c>")
    assert_reads(pipe, "<a> <b> <c>", vectors(3), vectors(2, seed=1), vectors(1, seed=2))
    pipe.unload_textual_inversion("<B>")
    assert_reads(pipe, "<a> <b> <c>", vectors(3), "<b>", vectors(1, seed=2))
    pipe.unload_textual_inversion()
    assert_reads(pipe, "<a> <c>", "<a> <c>")


def test_importing_needs_neither_boto3_nor_onnx_and_a_missing_extra_is_named():
    code = """
import sys
sys.modules.update(onnx=None, onnxruntime=None, boto3=None)
from ti_loader import *
try:
    import ti_loader.onnx
except TILoaderError as error:
    print(error)
"""
    assert "ti-loader[onnx]" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_tokenising_does_the_same_work_however_much_is_loaded(pipe):
    def calls():
        profile = cProfile.Profile()
        for _ in range(2):  # The first call fills caches.
            profile.clear()
            profile.runcall(pipe.tokenizer, "a <e0> cat")
        return sum(entry.callcount for entry in profile.getstats())

    pipe.load_textual_inversion_embeddings({"<e0>": vectors(8)})
    few = calls()
    pipe.load_textual_inversion_embeddings({f"<e{i}>": vectors(8) for i in range(1, 1000)})
    assert calls() == few
