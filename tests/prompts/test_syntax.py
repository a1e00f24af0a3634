"""Prompts mean what they mean in AUTOMATIC1111 and ComfyUI. The oracle applies each tool's formula to stock CLIP."""

import json
from functools import cache

import diffusers
import pytest
import torch
import transformers

from tests.support import models
from tests.support.environment import SHARED, needs_shared
from tests.support.files import write
from tests.support.models import add_lora, pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, clip_pairs, encode, refused
from ti_loader import Registry, TILoaderError, attach
from ti_loader.onnx import OnnxPromptEncoder, export

CLOSE = 5e-5
FORMULAS = {
    "a1111": lambda z, w, e: z * w * z.mean() / (z * w).mean(),
    "a1111-no-norm": lambda z, w, e: z * w,
    "comfy": lambda z, w, e: (z - e) * w + e,
}


@torch.no_grad()
def trained(family="sd", **options):
    """Random states have a mean of zero, which would hide A1111's rescaling. Trained ones do not."""
    pipe = pipeline(family, **options)
    for _, encoder in clip_pairs(pipe):
        trunk = getattr(encoder, "text_model", encoder)
        trunk.final_layer_norm.bias += 0.3
        trunk.embeddings.position_embedding.weight += 0.1
    for part in pipe.components.values():
        if isinstance(part, transformers.T5EncoderModel):
            part.shared.weight += 1
    return pipe


stock = cache(trained)


@torch.no_grad()
def window_states(plain, index, tokens, skip):
    """One encoder's states and pooled vector for a window of ids and `(vectors for each encoder, row)` pairs."""
    tokenizer, encoder = clip_pairs(plain)[index]
    ids = [
        tokenizer.bos_token_id,
        *(0 if isinstance(token, tuple) else token for token in tokens),
        tokenizer.eos_token_id,
    ]

    def splice(_, __, output):
        for place, token in enumerate(tokens, 1):
            if isinstance(token, tuple):
                output[0, place] = token[0][index][token[1]]

    with encoder.get_input_embeddings().register_forward_hook(splice):
        output = encoder(torch.tensor([ids + [tokenizer.pad_token_id] * (77 - len(ids))]), output_hidden_states=True)
    if len(clip_pairs(plain)) == 2:
        return output.hidden_states[-2 - skip], output[0]
    return encoder.final_layer_norm(output.hidden_states[-1 - skip]), output.pooler_output


def oracle(plain, syntax, windows, skip=0):
    """The states of windows given as `(tokens, weights)`, and each encoder's pooled vector."""
    parts, pooled = [], []
    for index in range(len(clip_pairs(plain))):
        found = [window_states(plain, index, tokens, skip) for tokens, _ in windows]
        empty = window_states(plain, index, [], skip)[0]
        weights = [torch.tensor([1, *own, *[1] * (76 - len(own))])[:, None] for _, own in windows]
        parts.append(torch.cat([FORMULAS[syntax](z, w, empty) for (z, _), w in zip(found, weights, strict=True)], 1))
        pooled.append(found[0][1])
    return torch.cat(parts, -1), pooled


def window(*runs):
    """A window from `(text or vectors for each encoder, weight)` pairs."""
    tokens, weights = [], []
    for content, weight in runs:
        is_text = isinstance(content, str)
        own = models.tokenizer().encode(content)[1:-1] if is_text else [(content, n) for n in range(len(content[0]))]
        tokens, weights = tokens + own, weights + [weight] * len(own)
    return tokens, weights


@needs_shared
@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl"])
def test_every_recorded_prompt_on_pytorch_and_on_onnx(family, skip, tmp_path):
    recorded = json.loads((SHARED / "prompts.json").read_text())
    loaded = {name: vectors_for(family, rows, seed=rows) for name, rows in recorded["embeddings"].items()}
    plain, pipe, fast = stock(family, full=True), *(attach(trained(family, full=True)) for _ in "ab")
    export(fast, tmp_path)
    fast.enable_onnx_text_encoder(tmp_path)
    pipe.load_textual_inversion_embeddings(loaded)
    fast, encoder = (owner.with_textual_inversions(loaded) for owner in (fast, OnnxPromptEncoder(tmp_path)))

    def token_of(item):
        return (loaded[item.partition("#")[0]], int(item.partition("#")[2])) if isinstance(item, str) else item

    for case in recorded["cases"]:
        windows = [(list(map(token_of, own["tokens"])), own["weights"]) for own in case["windows"]]
        for syntax in ["a1111", "a1111-no-norm"] if case["syntax"] == "a1111" else ["comfy"]:
            states, pooled = oracle(plain, syntax, windows, skip)
            wanted = [states, *pooled[1:]]
            for owner in (pipe, fast):
                owner.use_prompt_syntax(syntax)
                assert_same(encode(owner, case["prompt"], clip_skip=skip or None), wanted, CLOSE)
            found = encoder(case["prompt"], clip_skip=skip, syntax=syntax)
            assert_same([value for name, value in found.items() if "negative" not in name], wanted, CLOSE)


X, FULL = (vectors(3),), (vectors(70, seed=1),)
A60, A70 = "a " * 60, "a " * 70
CASES = {
    "a1111": [
        ("a ((red)) [cat] (negx:0.5)", [[("a", 1), ("red", 1.21), ("cat", 1 / 1.1), (X, 0.5)]]),
        ("(a (red:2) cat:0.5) (dog", [[("a", 0.5), ("red", 1), ("cat", 0.5), ("dog", 1.1)]]),
        (r"\(a\) \[b\] \\ c) d] 16:9)", [[(r"(a) [b] \ c) d] 16:9)", 1)]]),
        ("(a BREAK cat) BREAK", [[("a", 1.1)], [("cat", 1.1)]]),
        ("a BREAK BREAK dog break", [[("a", 1)], [], [("dog break", 1)]]),
        (r"(v1 \(x\):1.3) v1 (x) v1 \(x)", [[(X, 1.3), (X, 1), (X, 1)]]),
        ("(cat:1.15) 15", [[("cat", 1.15), (X, 1)]]),
        ("[(a:2)] (a|b) a|b [a:b]", [[("a", 2 / 1.1), ("a|b", 1.1), ("a|b", 1), ("a:b", 1 / 1.1)]]),
        (f"{A60}, negx {'cat ' * 12}", [[(A60 + ",", 1)], [(X, 1), ("cat " * 12, 1)]]),
        (f"{'a ' * 54}, {'cat ' * 21}", [[(f"{'a ' * 54}, {'cat ' * 20}", 1)], [("cat", 1)]]),
        (f"{A70}a a a negx", [[(A70 + "a a a", 1)], [(X, 1)]]),
        ("cat\uff0cdog\u2019s &amp;", [[("cat,dog's &", 1)]]),
        ("(<toy@1>:1.2)", [[(X, 1.2)]]),
    ],
    "comfy": [
        ("a ((red)) [cat] (negx:0.5)", [[("a", 1), ("red", 1.21), ("[cat]", 1), (X, 0.5)]]),
        ("(a (red:2) cat:0.5) (dog", [[("a", 0.5), ("red", 2), ("cat", 0.5), ("(dog", 1)]]),
        (r"\(a\) \[b BREAK AND <lora:x:1>", [[(r"(a) \[b BREAK AND <lora:x:1>", 1)]]),
        ("a) (cat:2)", [[("a) (cat:2)", 1)]]),
        ("(embedding:NegX.safetensors:1.2),embedding:sd/negx.", [[(X, 1.2), (",", 1), (X, 1), (".", 1)]]),
        (r"(embedding:v1 \(x\).pt) (embedding:hoop:2)", [[(X, 1.1), (X, 2)]]),
        ("[embedding:negx]|embedding:hoop|a", [[("[", 1), (X, 1), ("]|", 1), (X, 1), ("|a", 1)]]),
        ("embedding:toy, embedding:toy@1 <toy>", [[(X, 1), (",", 1), (X, 1), (X, 1)]]),
        (f"{A70}(a a a a a a a)", [[(A70, 1)], [("a " * 7, 1.1)]]),
        (f"{A70}(a a a a a a a a)", [[(A70, 1), ("a " * 5, 1.1)], [("a " * 3, 1.1)]]),
        (f"{A60}embedding:full1", [[(A60, 1), ((FULL[0][:15],), 1)], [((FULL[0][15:],), 1)]]),
    ],
}


@pytest.fixture
def pipe(tmp_path):
    pipe, registry = attach(trained()), Registry(tmp_path / "registry")
    pipe.load_textual_inversion_embeddings({"negx": X, "v1 (x)": X, "15": X, "<hoop>": X, "full1": FULL})
    registry.publish(X[0], "toy")
    pipe.use_textual_inversion_registry(registry)
    return pipe


@pytest.mark.parametrize(("syntax", "prompt", "windows"), [(name, *case) for name in CASES for case in CASES[name]])
def test_weights_and_windows(pipe, syntax, prompt, windows):
    pipe.use_prompt_syntax(syntax)
    wanted = oracle(stock(), syntax, [window(*runs) for runs in windows])[0]
    assert_same(encode(pipe, prompt, prompt), [wanted, wanted], CLOSE)


@pytest.mark.parametrize("syntax", ["a1111", "comfy"])
def test_an_exclamation_mark_is_a_word_where_the_tokenizer_pads_with_it(syntax):
    pipe = attach(trained("sd2"))
    pipe.use_prompt_syntax(syntax)
    assert_same(encode(pipe, "hi!")[0], oracle(stock("sd2"), syntax, [window(("hi!", 1))])[0], CLOSE)


@pytest.mark.parametrize(
    ("syntax", "prompt", "message"),
    [
        ("a1111", "a [cat:dog:0.5] b", r"'\[cat:dog:0.5\]' changes the prompt at a step"),
        ("a1111", "[(cat:1.2):10]", "changes the prompt at a step"),
        ("a1111", "[cat::.5 ]", "changes the prompt at a step"),
        ("a1111", "[(cat)|negx]", r"'\[\(cat\)\|negx\]' alternates"),
        ("a1111", "a cat AND a dog", "AND asks"),
        ("a1111-no-norm", "a <lora:style:0.8>", "'<lora:style:0.8>'.*load_lora_weights"),
        ("a1111", "(cat:1.2.3)", "'1.2.3' is not a number"),
        ("a1111", "(cat:" + "9" * 400 + ")", "weight of 'cat' is inf"),
        ("a1111", "((cat:20):20)", "weight of 'cat' is 400"),
        ("a1111", "([" * 50_000, "nested more than 100"),
        ("comfy", "(" * 50_000 + ")" * 50_000, "nested more than 100"),
        ("comfy", "(cat:nan)", "weight of 'cat' is nan"),
        ("comfy", "(cat:-1e9)", "weight of 'cat' is -1e"),
        ("comfy", "embedding:negx-2, a", "'embedding:negx-2' names no embedding"),
        ("comfy", "a embedding: negx", "'embedding:' names no embedding"),
        ("plain", "a" * 300_000, "characters"),
        (None, "a (negx:1.2)", r"'\(negx:1.2\)'.*use_prompt_syntax"),
        (None, "(blurry, (negx), bad: .8 )", "use_prompt_syntax"),
        (None, "embedding:bad/negx.pt", "'embedding:bad/negx'.*use_prompt_syntax"),
        ("plain", "a \ud800", "not valid Unicode"),
        (None, "a embedding:negx.pt", "'embedding:negx'.*use_prompt_syntax"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_what_cannot_be_expressed_is_an_error_that_names_it(pipe, syntax, prompt, message):
    pipe.use_textual_inversion_registry(None)
    pipe.use_prompt_syntax(syntax)
    with refused(pipe, message):
        encode(pipe, prompt)


def test_other_text_stays_text_and_plain_takes_all_of_it_literally():
    pipe = attach(pipeline())
    pipe.add_textual_inversion_embedding("negx", X[0])
    assert_reads(pipe, "(cat:1.2) (negx) embedding:dog BREAK", "(cat:1.2) (", X, ") embedding:dog BREAK")
    assert_reads(pipe, "(negx at 10:30)", "(", X, "at 10:30)")
    pipe.use_prompt_syntax("plain")
    assert_reads(pipe, r"(negx:1.2) embedding:negx \(", "(", X, ":1.2) embedding:", X, r"\(")
    assert encode(pipe, "a " * 80)[0].shape[1] == 154
    pipe.use_prompt_syntax(None)
    assert encode(pipe, "a " * 80)[0].shape[1] == 77
    with refused(pipe, "Choose one of 'a1111'"):
        pipe.use_prompt_syntax("automatic")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_states_with_a_mean_of_zero_are_not_rescaled(dtype):
    pipe, results = attach(pipeline().to(dtype)), []
    for syntax in ("a1111", "a1111-no-norm"):
        pipe.use_prompt_syntax(syntax)
        results.append(encode(pipe, "a (red:1.5) cat")[0])
    assert results[0].dtype == dtype
    assert_same(*results)


def test_a_tenant_has_its_own_syntax_and_a_sibling_has_its_parents(pipe):
    pipe.use_prompt_syntax("a1111")
    inheriting, tenant = pipe.with_textual_inversions(), pipe.with_textual_inversions()
    tenant.use_prompt_syntax("comfy")
    sibling = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    with pytest.raises(TILoaderError, match="attach"):
        pipe.tokenizer("(cat)", truncation=True, return_tensors="pt")
    assert_same(encode(sibling, "negx, cat"), encode(pipe, "negx, cat"))
    for owner, syntax in ((pipe, "a1111"), (inheriting, "a1111"), (tenant, "comfy"), (sibling, "a1111")):
        assert_same(encode(owner, "(cat)")[0], oracle(stock(), syntax, [window(("cat", 1.1))])[0], CLOSE)


CHANGES = {
    "a LoRA": add_lora,
    "a LoRA on queries alone": lambda encoder: add_lora(encoder, ["q_proj"]),
    "a write through data": lambda encoder: encoder.encoder.layers[1].mlp.fc1.weight.data.mul_(2),
    "the end token's row": lambda encoder: (
        encoder.get_input_embeddings().weight.data[len(models.tokenizer()) - 1].mul_(3)
    ),
    "a hook": lambda encoder: encoder.encoder.layers[0].register_forward_hook(lambda *call: call[2] ** 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_comfys_empty_prompt_is_encoded_once_until_the_encoder_changes(pipe, change, monkeypatch):
    plain, passes, forward = trained(), [], type(pipe.text_encoder.embeddings).forward
    monkeypatch.setattr(
        type(pipe.text_encoder.embeddings), "forward", lambda *a, **k: passes.append(1) or forward(*a, **k)
    )
    pipe.use_prompt_syntax("comfy")
    for _ in range(3):
        encode(pipe, "(cat:1.5)")
    assert len(passes) == 4
    for owner in (pipe, plain):
        CHANGES[change](owner.text_encoder)
    assert_same(encode(pipe, "(cat:1.5)")[0], oracle(plain, "comfy", [window(("cat", 1.5))])[0], CLOSE)


@pytest.mark.parametrize("syntax", FORMULAS)
@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_sd3_and_flux_weight_the_states_that_the_model_reads(family, syntax):
    pipe, plain = attach(trained(family)), stock(family)
    pipe.use_prompt_syntax(syntax)
    t5, empty = (encode(plain, text)[0][:, -16:] for text in ("a red cat", ""))
    t5 = FORMULAS[syntax](t5, torch.tensor([1.0] * 2 + [1.5] * 4 + [1.0] * 10)[:, None], empty)
    clip, pooled = oracle(plain, syntax, [window(("a", 1), ("red", 1.5), ("cat", 1))])
    wanted = torch.cat([torch.nn.functional.pad(clip, (0, 16)), t5], 1) if family == "sd3" else t5
    assert_same(encode(pipe, "a (red:1.5) cat")[:2], [wanted, torch.cat(pooled, -1)], CLOSE)


def test_with_one_window_clip_stops_at_break_and_t5_reads_on():
    pipe = attach(trained("flux"))
    pipe.add_textual_inversion_embedding("negx", X[0])
    pipe.use_prompt_syntax("a1111")
    assert_same(encode(pipe, "a cat BREAK dog"), encode(stock("flux"), "a cat", prompt_2="a cat dog"))
    with refused(pipe, "stops at BREAK.*'negx'"):
        encode(pipe, "a BREAK negx")


def test_explain_prompt_shows_weights_and_windows_and_pins_references(pipe):
    pipe.use_prompt_syntax("a1111")
    explanation = pipe.explain_prompt("a (red & <toy>:1.3) BREAK [negx]")
    assert explanation.pinned == "a (red & <toy@1>:1.3) BREAK [negx]"
    assert [(use.trigger, use.window, round(use.weight, 2)) for use in explanation.fired] == [
        ("<toy@1>", 1, 1.3),
        ("negx", 2, 0.91),
    ]
    assert "window 1: a (red &:1.3) (<toy@1>:1.3)\n  window 2: (negx:0.909)" in str(explanation)
    html = explanation._repr_html_()
    assert 'rgba(230, 130, 0, 0.45)">red &amp;<sub>1.3</sub>' in html and "<b>&lt;toy@1&gt;</b>" in html
    pipe.use_prompt_syntax("comfy")
    assert pipe.explain_prompt(r"\(a\) (embedding:toy.pt:2)").pinned == r"\(a\) (<toy@1>:2)"


def test_a_folder_in_comfys_name_must_be_that_of_the_loaded_file(pipe, tmp_path):
    pipe.load_textual_inversion_embeddings(write(tmp_path / "SD" / "anime" / "hands1.pt", {"emb_params": X[0]}))
    pipe.use_prompt_syntax("comfy")
    assert len(pipe.explain_prompt("embedding:sd\\Anime\\hands1.pt embedding:anime/hands1 embedding:hands1").fired) == 3
    with refused(pipe, "'embedding:photo/hands1'.*was loaded from.*anime"):
        encode(pipe, "embedding:photo/hands1")
