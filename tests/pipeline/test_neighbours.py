"""Living with offload, compilation, LoRA, sibling pipelines and compel."""

import copy
import pickle
import re

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading

from tests.support import models
from tests.support.models import add_lora, pair, pipeline, vectors
from tests.support.oracle import assert_reads, assert_same, encode, expected, picture, refused, spliced, stock
from ti_loader import attach


def sequential(pipe, _):
    """What `enable_sequential_cpu_offload` does. That method names the CPU `cpu:0`, which accelerate rejects."""
    from accelerate import cpu_offload

    for model in (pipe.text_encoder, pipe.unet, pipe.vae):
        cpu_offload(model, torch.device("cpu"))


def group(pipe, folder=None, kind="block_level"):
    options = {"offload_type": kind, "num_blocks_per_group": 1, "offload_to_disk_path": folder and str(folder)}
    apply_group_offloading(pipe.text_encoder, torch.device("cpu"), **options)


OFFLOADS = {
    "64-model": lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
    "64-group": lambda pipe, _: group(pipe),
    "64-leaf": lambda pipe, _: group(pipe, kind="leaf_level"),
    "66-67-sequential": sequential,
    "68-disk": group,
}


@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
@pytest.mark.parametrize("load_first", [False, True])
def test_offload(pipe, offload, load_first, tmp_path):
    if load_first:
        pipe.add_textual_inversion_embedding("<a>", vectors(2))
    offload(pipe, tmp_path)
    device = pipe._execution_device
    if not load_first:
        pipe.add_textual_inversion_embedding("<a>", vectors(2))
    for seed in (1, 2):
        pipe.add_textual_inversion_embedding("<b>", vectors(3, seed=seed))
        with spliced(stock(), vectors(2), vectors(3, seed=seed)) as text:
            assert_same(picture(pipe, "<a> <b>"), picture(stock(), text))
    pipe.unload_textual_inversion_embeddings()
    assert_reads(pipe, "<a> <b>", "<a> <b>")
    assert pipe._execution_device == device


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_a_trigger_fires_under_offload_to_a_gpu(pipe, method):
    getattr(pipe, method)()
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    assert pipe._execution_device.type == "cuda"
    assert_same(encode(pipe, "<a>", device="cuda")[0].cpu(), expected(vectors(2))[0], 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_before_and_after_a_load(pipe, dtype):
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    pipe.to(dtype).add_textual_inversion_embedding("<b>", vectors(3))
    assert_same(encode(pipe, "<a> <b>"), expected(vectors(2), vectors(3), pipe=pipeline().to(dtype)))


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("token_embedding",)], ids=["69-attention", "70-table"])
@pytest.mark.parametrize("load_first", [False, True])
def test_lora(pipe, targets, load_first):
    if load_first:
        pipe.add_textual_inversion_embedding("<a>", vectors(2))
    add_lora(pipe.text_encoder, targets)
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    plain = pipeline()
    add_lora(plain.text_encoder, targets)
    for ours, theirs in zip(pipe.text_encoder.parameters(), plain.text_encoder.parameters(), strict=True):
        theirs.data.copy_(ours[: theirs.shape[0]] if ours.ndim == 1 else ours[: len(theirs), : theirs.shape[1]])
    assert_same(encode(pipe, "a <a>"), expected("a", vectors(2), pipe=plain))
    pipe.unload_textual_inversion_embeddings()
    assert_same(encode(pipe, "a <a>"), encode(plain, "a <a>"))


def test_a_swap_does_not_recompile(pipe):
    graphs = []
    pipe.add_textual_inversion_embedding("<a>", vectors(1))
    pipe.text_encoder = torch.compile(pipe.text_encoder, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for seed in range(10):
        pipe.add_textual_inversion_embedding(f"<{seed}>", vectors(seed + 1, seed=seed))
        assert_reads(pipe, f"<{seed}>", vectors(seed + 1, seed=seed), tolerance=1e-5)
    assert len(graphs) == 1


@pytest.mark.parametrize("maker", [diffusers.StableDiffusionImg2ImgPipeline, diffusers.AutoPipelineForImage2Image])
def test_a_sibling_shares_the_embeddings(pipe, maker):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    sibling = maker.from_pipe(pipe)
    assert_reads(sibling, "<a>", vectors(3))
    attach(sibling).add_textual_inversion_embedding("<b>", vectors(2))
    assert_reads(pipe, "<a> <b>", vectors(3), vectors(2))


def test_two_tokenizers_on_one_encoder_keep_their_own_triggers(pipe):
    other = attach(pipeline(text_encoder=pipe.text_encoder))
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    other.add_textual_inversion_embedding("<b>", vectors(2, seed=1))
    assert_reads(pipe, "<a> <b>", vectors(3), "<b>")
    assert_reads(other, "<a> <b>", "<a>", vectors(2, seed=1))


def test_embeddings_follow_to_a_new_encoder(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    pipe.text_encoder = pipeline(seed=1).text_encoder
    assert_same(encode(pipe, "<a>"), expected(vectors(3), pipe=pipeline(seed=1)))
    pipe.text_encoder = models.text_encoder(models.tokenizer(), models.TINY_2)
    with pytest.raises(ValueError, match="the new text encoder needs 48"):
        encode(pipe, "<a>")


def test_a_refiner_that_shares_the_second_encoder(xl):
    refiner = attach(pipeline("refiner", text_encoder_2=xl.text_encoder_2, tokenizer_2=xl.tokenizer_2))
    xl.add_textual_inversion_embedding("<a>", pair(2))
    assert_same(encode(refiner, "<a>")[1], expected(pair(2), family="sdxl")[1])
    refiner.add_textual_inversion_embedding("<b>", pair(2))
    with refused(xl, "only one of this pipeline's text encoders"):
        encode(xl, "<b>")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_of_a_pipeline_is_independent(pipe, clone):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    twin = clone(pipe)
    twin.add_textual_inversion_embedding("<b>", vectors(2, seed=1))
    pipe.unload_textual_inversion_embeddings()
    assert_reads(twin, "<a> <b>", vectors(3), vectors(2, seed=1))
    assert_reads(pipe, "<a> <b>", "<a> <b>")


@pytest.mark.parametrize("manager", [False, True])
def test_compel_reads_a_triggers_vectors(pipe, manager):
    from compel import Compel, DiffusersTextualInversionManager

    options = {"textual_inversion_manager": DiffusersTextualInversionManager(pipe)} if manager else {}
    ours, theirs = Compel(pipe.tokenizer, pipe.text_encoder, **options), Compel(stock().tokenizer, stock().text_encoder)
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    with spliced(stock(), vectors(3)) as text:
        assert_same(ours("a (<a>)1.3 cat"), theirs(f"a ({text})1.3 cat"))
    pipe.unload_textual_inversion_embeddings()
    assert_same(ours("a red car"), theirs("a red car"))


def test_compel_on_sdxl_with_different_ids():
    from compel import CompelForSDXL

    pipe = pipeline("sdxl")
    pipe.load_textual_inversion({"<own>": vectors(5)})
    attach(pipe).add_textual_inversion_embedding("<a>", pair(3))
    with spliced(stock("sdxl"), pair(3)) as text:
        found, wanted = CompelForSDXL(pipe)("a <a> cat++"), CompelForSDXL(stock("sdxl"))(f"a {text} cat++")
    assert_same([found.embeds, found.pooled_embeds], [wanted.embeds, wanted.pooled_embeds])


def test_compels_manager_on_sdxl_when_the_tables_began_with_different_sizes():
    """The manager turns the second tokenizer's ids into text, and back into ids, with the first tokenizer."""
    from compel import CompelForSDXL, DiffusersTextualInversionManager

    pipe = pipeline("sdxl")
    pipe.load_textual_inversion({"<own>": vectors(5)})
    attach(pipe).add_textual_inversion_embedding("<a>", pair(3))
    with spliced(stock("sdxl"), pair(3)) as text:
        found = CompelForSDXL(pipe, DiffusersTextualInversionManager(pipe))("a <a> cat")
        assert_same(found.embeds, CompelForSDXL(stock("sdxl"))(f"a {text} cat").embeds)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_encoder_takes_tenants_with_no_new_graph(pipe, in_place):
    graphs = []
    torch.compiler.reset()
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if in_place:
        pipe.text_encoder.compile(**options)
    else:
        pipe.text_encoder = torch.compile(pipe.text_encoder, **options)
    for seed in range(4):
        tenant = pipe.with_textual_inversions({"<x>": vectors(seed + 1, seed=seed)})
        assert_reads(tenant, "<x>", vectors(seed + 1, seed=seed), tolerance=1e-5)
    assert len(graphs) == 1


def test_another_tools_export_reads_the_copy_in_the_table(pipe):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    plain, ids = (pipe.tokenizer(text, padding="max_length", return_tensors="pt").input_ids for text in ("a", "<a>"))
    program = torch.export.export(pipe.text_encoder, (plain,))
    assert "ti_loader" not in program.graph_module.code
    assert_same(program.module()(ids)[0], expected(vectors(3))[0], 1e-5)


class ParsesItself(diffusers.DiffusionPipeline, diffusers.loaders.TextualInversionLoaderMixin):
    """It uses its components as sd_embed and the lpw pipelines do: each weighted piece is tokenised uncut."""

    def __init__(self, tokenizer, text_encoder):
        self.register_modules(tokenizer=tokenizer, text_encoder=text_encoder)

    def _encode_prompt(self, prompt):
        words = re.fullmatch(r"\((.*):1.2\)", self.maybe_convert_prompt(prompt, self.tokenizer))[1]
        start, *ids, end = self.tokenizer(words).input_ids
        return self.text_encoder(torch.tensor([[start, *ids[first : first + 75], end] for first in (0, 75)]))[0]


@pytest.mark.parametrize("as_tenant", [False, True])
def test_a_pipeline_that_parses_prompts_itself_keeps_its_markup_and_its_long_prompts(as_tenant):
    pipe, plain = (ParsesItself(own.tokenizer, own.text_encoder) for own in (pipeline(), stock()))
    pipe = attach(pipe).with_textual_inversions() if as_tenant else attach(pipe)
    pipe.add_textual_inversion_embedding("negx", vectors(80))
    with spliced(plain, vectors(80), "a " * 70) as text:
        assert_same(pipe._encode_prompt(f"(negx {'a ' * 70}:1.2)"), plain._encode_prompt(f"({text}:1.2)"))
    with refused(pipe, "ParsesItself is not one"):
        pipe.use_prompt_syntax("a1111")
