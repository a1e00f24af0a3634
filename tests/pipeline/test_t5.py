"""Embeddings with a part for T5. The oracle is diffusers' own loader, on a stock pipeline."""

import copy
import pickle
import random

import diffusers
import pytest
import torch
import transformers

from tests.pipeline.test_requests import holds
from tests.support.environment import skip_unless_required
from tests.support.files import write
from tests.support.models import pipeline, vectors
from tests.support.oracle import assert_same, encode, refused, stock
from ti_loader import Embedding, Registry, attach, read_embeddings

PARTS = {"clip_l": vectors(2), "clip_g": vectors(3, 48), "t5": vectors(5, 96) * 50}
SUFFIXES = {"flux": {"clip_l": "", "t5": "_2"}, "sd3": {"clip_l": "", "clip_g": "_2", "t5": "_3"}}
MIXES = [
    ("flux", "t5"),
    ("flux", "clip_l t5"),
    ("sd3", "t5"),
    ("sd3", "clip_g t5"),
    ("sd3", "clip_l"),
    ("sd3", "clip_l clip_g t5"),
]


def some(names):
    return {name: PARTS[name] for name in names.split()}


def by_diffusers(family, parts, prompt, **options):
    """Diffusers' recipe: an added token for each row, and the prompt with those tokens spelt out."""
    pipe, prompts = pipeline(family), []
    for name, suffix in SUFFIXES[family].items():
        tokenizer, encoder = getattr(pipe, f"tokenizer{suffix}"), getattr(pipe, f"text_encoder{suffix}")
        getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id
        tokens = [f"<row{row}>" for row in range(len(parts.get(name, ())))]
        if tokens:
            stock("flux").load_textual_inversion(parts[name], tokens, tokenizer, encoder)
        prompts.append(prompt.replace("<x>", " ".join(tokens)) if tokens else prompt)
    return encode(pipe, prompts[0], **{f"prompt_{n}": text for n, text in enumerate(prompts[1:], 2)}, **options)


@pytest.mark.parametrize(("family", "names"), MIXES)
def test_any_mix_of_parts_fires_and_the_other_encoders_read_text(family, names, tmp_path):
    pipe, keys = attach(pipeline(family)), {"t5": "t5xxl" if names == "t5" else "t5"}
    path = write(tmp_path / "x.safetensors", {keys.get(name, name): rows for name, rows in some(names).items()})
    pipe.load_textual_inversion_embeddings({"<x>": path})
    assert pipe.textual_inversions["<x>"].encoders == tuple(names.split())
    for prompt in ("a <x> cat", "a<x>,<x>"):
        assert_same(
            encode(pipe, prompt, max_sequence_length=32),
            by_diffusers(family, some(names), prompt, max_sequence_length=32),
        )
    pipe.unload_textual_inversion_embeddings("<x>")
    assert_same(encode(pipe, "a <x>"), by_diffusers(family, {}, "a <x>"))
    assert not holds(
        pickle.dumps([pipe.tokenizer, pipe.components[f"text_encoder{SUFFIXES[family]['t5']}"].state_dict()]),
        PARTS["t5"],
    )


@pytest.mark.parametrize("value", [PARTS["t5"], {"t5": PARTS["t5"]}, Embedding("<y>", {"t5": PARTS["t5"]})])
def test_a_bare_t5_tensor_loads_where_it_fits(value):
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("<x>", value)
    assert pipe.textual_inversions["<x>"].encoders == ("t5",)
    assert_same(encode(pipe, "a <X>")[0], by_diffusers("flux", some("t5"), "a <x>")[0])


def test_parts_are_named_by_their_usual_widths_and_t5_comes_last():
    widths = {(768,): "clip_l", (1280,): "clip_g", (4096,): "t5", (768, 4096): "clip_l t5", (1280, 4096): "clip_g t5"}
    for sizes, names in widths.items():
        assert Embedding("<x>", [torch.zeros(size) for size in sizes]).encoders == tuple(names.split())
    assert Embedding("<x>", some("t5 clip_l")).shapes == ((2, 32), (5, 96))
    with pytest.raises(ValueError, match="at most one each"):
        Embedding("<x>", {"llama": PARTS["t5"]})


def test_a_part_that_has_no_encoder_is_refused(pipe):
    flux, without = attach(pipeline("flux")), attach(pipeline("sd3", text_encoder_3=None, tokenizer_3=None))
    for owner, parts in (
        (pipe, some("clip_l t5")),
        (flux, some("clip_g t5")),
        (without, some("clip_l t5")),
        (pipe, {"t5": vectors(1)}),
    ):
        with refused(owner, r"\(T5\), but this pipeline needs"):
            owner.add_textual_inversion_embedding("<x>", parts)


def test_a_replacement_or_a_tenant_hides_every_part():
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("<x>", some("clip_l t5"))
    assert_same(
        encode(pipe.with_textual_inversions({"<x>": some("clip_l")}), "<x>"),
        by_diffusers("flux", some("clip_l"), "<x>"),
    )
    assert_same(encode(copy.deepcopy(pipe), "<x>"), by_diffusers("flux", some("clip_l t5"), "<x>"))
    pipe.add_textual_inversion_embedding("<x>", some("t5"))
    assert_same(encode(pipe, "<x>"), by_diffusers("flux", some("t5"), "<x>"))


@pytest.mark.parametrize(("family", "names"), [("flux", "clip_l"), ("flux", "t5"), ("sd3", "clip_l clip_g")])
def test_an_encoder_with_no_part_reads_a_reference_without_its_selector(family, names, tmp_path):
    pipe, registry = attach(pipeline(family)), Registry(tmp_path)
    registry.set_alias("x", "prod", registry.publish(Embedding("<x>", some(names))))
    assert registry.get("x").encoders == tuple(names.split())
    pipe.use_textual_inversion_registry(registry)
    for reference in ("<x@prod>", "<X@1>", "<x>"):
        assert_same(encode(pipe, f"a {reference}"), by_diffusers(family, some(names), "a <x>"))


def test_triggers_match_in_t5_by_clips_rule():
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("negx", some("t5"))
    wanted = by_diffusers("flux", some("t5"), "<x> negxy", max_sequence_length=32)
    assert_same(encode(pipe, "NegX negxy", max_sequence_length=32)[0], wanted[0])


def test_t5s_ids_are_those_of_diffusers_recipe():
    ours, theirs = attach(pipeline("flux")), pipeline("flux")
    for pipe in (ours, theirs):
        pipe.load_textual_inversion(PARTS["t5"], "<x>", pipe.tokenizer_2, pipe.text_encoder_2)
    for prompt in ("a <x> cat", "a<x>cat, <x>", "<x>"):
        spelt = prompt.replace("<x>", " ".join(["<x>", *(f"<x>_{row}" for row in range(1, 5))]))
        assert ours.tokenizer_2(prompt).input_ids == theirs.tokenizer_2(spelt).input_ids


def test_a_vector_past_t5s_length_is_an_error():
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("<x>", some("t5"))
    with refused(pipe, "would drop 2 of the vectors of '<x>'"):
        encode(pipe, "a " * 6 + "<x>", max_sequence_length=16)


def test_t5_parts_are_saved_for_stock_diffusers_and_for_us(tmp_path):
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("<x>", some("clip_l t5"))
    pipe.save_pretrained(tmp_path)
    plain, wanted = (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path),
        by_diffusers("flux", some("clip_l t5"), "a <x>"),
    )
    assert_same(encode(plain, "a <x>"), wanted, 1e-6)
    assert dict(attach(plain).textual_inversions) == dict(pipe.textual_inversions)
    assert_same(encode(plain, "a <X>"), wanted, 1e-6)
    plain.text_encoder_2.load_state_dict(pipeline("flux").text_encoder_2.state_dict())
    assert_same(encode(plain, "a <x>"), wanted, 1e-6)


def test_onnx_leaves_t5_on_pytorch():
    pipe = attach(pipeline("sd3"))
    pipe.add_textual_inversion_embedding("<x>", PARTS)
    pipe.enable_onnx_text_encoder()
    assert_same(encode(pipe, "a <x>"), by_diffusers("sd3", PARTS, "a <x>"), 2e-5)


def test_a_file_keeps_its_parts_aliases_and_metadata(tmp_path):
    from ti_loader import formats

    names = {"alias": "one1", "more_aliases": ["two2"], "metadata": {"step": "500"}}
    (found,) = read_embeddings(
        write(tmp_path / "x.safetensors", formats.write(Embedding("<x>", some("clip_g t5"), **names)))
    )
    assert (found.encoders, found.aliases, found.metadata) == (("clip_g", "t5"), ("one1", "two2"), {"step": "500"})


def t5_only(name):
    """A pipeline whose only encoder is T5. Nothing is drawn, so it has no other model."""
    flux, cls = pipeline("flux"), getattr(diffusers, name)
    return cls(
        tokenizer=flux.tokenizer_2,
        text_encoder=flux.text_encoder_2,
        vae=None,
        transformer=flux.transformer,
        scheduler=flux.scheduler,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("ChromaPipeline", {}), ("PixArtAlphaPipeline", {}), ("PixArtSigmaPipeline", {"clean_caption": True})],
)
@pytest.mark.parametrize("trigger", ["<x>", "Style_2024.v3"])
def test_a_pipeline_whose_only_encoder_is_t5(name, options, trigger):
    """With `clean_caption`, PixArt would strip both of these triggers from the prompt."""
    pipe, plain, options = attach(t5_only(name)), t5_only(name), options | {"max_sequence_length": 32}
    pipe.load_textual_inversion_embeddings({trigger: PARTS["t5"]})
    words = [f"row{letter}" for letter in "abcde"]
    stock("flux").load_textual_inversion(PARTS["t5"], words, plain.tokenizer, plain.text_encoder)
    wanted = encode(plain, f"A {' '.join(words)} Cat", " ".join(words), **options)
    assert_same(encode(pipe, f"A {trigger} Cat", trigger, **options), wanted)
    assert_same(encode(pipe, "A Cat", "dog", **options), encode(plain, "A Cat", "dog", **options))
    with refused(pipe, "No encoder has room"):
        encode(pipe, trigger, "a " * 20, **options)
    with refused(pipe, "needs an SD 1.x"):
        pipe.use_prompt_syntax("a1111")


@pytest.fixture
def t5_small():
    try:
        tokenizer = transformers.T5Tokenizer.from_pretrained("google-t5/t5-small")
        encoder = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    except OSError:
        skip_unless_required("T5", "The checkpoint google-t5/t5-small could not be downloaded.")
    return {"tokenizer_2": tokenizer, "text_encoder_2": encoder}


def test_on_trained_weights_the_rows_of_some_words_give_exactly_their_states(t5_small):
    pipe, words = pipeline("flux", **t5_small), "lighthouse in a thunderstorm"
    rows = pipe.text_encoder_2.shared.weight[pipe.tokenizer_2.encode(words, add_special_tokens=False)].detach()
    wanted = encode(pipe, f"A painting of a {words} at Night, 1920", max_sequence_length=64)[0]
    tenant = attach(pipe).with_textual_inversions({"<scene>": rows})
    pipe.add_textual_inversion_embedding("Scene7", rows)
    for owner, trigger in ((tenant, "<scene>"), (pipe, "scene7")):
        assert_same(encode(owner, f"A painting of a {trigger} at Night, 1920", max_sequence_length=64)[0], wanted)
    assert not encode(pipe, "A painting of a <scene> at Night, 1920", max_sequence_length=64)[0].equal(wanted)


def test_diffusers_loader_adds_a_t5_part_to_a_loaded_trigger():
    pipe = attach(pipeline("flux"))
    pipe.add_textual_inversion_embedding("<x>", PARTS["clip_l"])
    pipe.load_textual_inversion(PARTS["t5"], "<x>", pipe.tokenizer_2, pipe.text_encoder_2)
    assert_same(encode(pipe, "a <x>"), by_diffusers("flux", some("clip_l t5"), "a <x>"))


def test_explain_prompt_lists_what_fires_in_any_encoder():
    pipe = attach(pipeline("flux"))
    pipe.load_textual_inversion_embeddings({"<x>": some("clip_l"), "<y>": some("t5")})
    assert [(use.trigger, use.vectors) for use in pipe.explain_prompt("<x> <y>").fired] == [("<x>", 2), ("<y>", 5)]


def test_on_trained_weights_a1111s_rescaling_stays_within_the_weights(t5_small):
    """T5's mean is so near zero that restoring it can ask for any factor, such as -14."""
    pipe, draw = attach(pipeline("flux", **t5_small)), random.Random(0)
    for _ in range(40):
        words = draw.sample(["photo,", "a", "fox", "the", "cinematic", "oil", "painting,", "snow", "light"], 7)
        prompt, sums = " ".join([*words[:5], "(red:1.2)", *words[5:]]), []
        for syntax in ("a1111", "a1111-no-norm"):
            pipe.use_prompt_syntax(syntax)
            sums.append(encode(pipe, prompt, max_sequence_length=32)[0].relu().sum())
        assert 1 / 1.21 < sums[0] / sums[1] < 1.21
