"""Pipelines and `OnnxPromptEncoder` give on ONNX what they give on PyTorch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import diffusers
import onnx
import onnxruntime as ort
import pytest
import torch

from tests.support.models import TINY, add_lora, pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_reads, assert_same, clip_pairs, encode, expected, picture, stock, windows
from ti_loader import Registry, TILoaderError, attach
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.onnx.running.capture import CapturedSession
from ti_loader.onnx.running.devices import Device

CLOSE = 2e-5


@pytest.fixture
def sessions(monkeypatch):
    """Each `InferenceSession` that is opened, with its `layers` and its `runs`."""
    opened = []

    class Counted(ort.InferenceSession):
        def __init__(self, model, *args, **kwargs):
            super().__init__(model, *args, **kwargs)
            self.layers = sum(node.op_type == "MultiHeadAttention" for node in onnx.load_from_string(model).graph.node)
            self.runs = 0
            opened.append(self)

        def run(self, *args):
            self.runs += 1
            return super().run(*args)

    monkeypatch.setattr(ort, "InferenceSession", Counted)
    return opened


def on_onnx(pipe, *args, **options):
    """Enable ONNX, and make any use of the PyTorch layers fail."""
    pipe.enable_onnx_text_encoder(*args, **options)
    for _, encoder in clip_pairs(pipe):
        getattr(encoder, "text_model", encoder).encoder.__dict__["layers"] = None  # This hides the list of layers.
    return pipe


@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl", "refiner", "sd3", "flux"])
def test_every_family_encodes_as_on_pytorch(family):
    plain, fast = attach(pipeline(family)), on_onnx(attach(pipeline(family)))
    for pipe in (plain, fast):
        pipe.load_textual_inversion_embeddings(
            {"<a>": vectors_for(family, 3), "<big>": vectors_for(family, 75, seed=1)}
        )
    calls = [(["a <a> cat", "dog"], ["<a>", ""], {})]
    calls += [("<a> cat", None, {"clip_skip": 1})] * (family != "flux")
    calls += [("a cat", "<big> red <a>", {})] * (family not in ("sd3", "flux"))
    for prompt, negative, options in calls:
        found = encode(fast, prompt, negative, **options)
        assert {type(value) for value in found} == {torch.Tensor}
        assert_same(found, encode(plain, prompt, negative, **options), CLOSE)


def test_embeddings_come_and_go_with_no_new_session(pipe, sessions, tmp_path):
    (registry := Registry(tmp_path / "registry")).publish(vectors(4, seed=3), "stored")
    pipe.add_textual_inversion_embedding("<a>", vectors(2, seed=9))
    on_onnx(pipe).use_textual_inversion_registry(registry)
    count = len(sessions)
    for seed, rows in enumerate((2, 2, 5)):
        pipe.add_textual_inversion_embedding("<a>", vectors(rows, seed=seed))
        assert_reads(pipe, "<a> <stored>", vectors(rows, seed=seed), vectors(4, seed=3), tolerance=CLOSE)
    pipe.load_textual_inversion_embeddings({f"<e{i}>": vectors(75, seed=i) for i in range(20)})
    with pipe.textual_inversion_scope({"<a>": vectors(1, seed=7)}):
        assert_reads(pipe, "<a>", vectors(1, seed=7), tolerance=CLOSE)
    pipe.unload_textual_inversion_embeddings()
    pipe.use_textual_inversion_registry(None)
    assert_reads(pipe, "<a>", "<a>", tolerance=CLOSE)
    assert len(sessions) == count


def test_pictures_and_the_way_back(pipe):
    wanted = picture(pipe, "a cat")
    pipe.enable_onnx_text_encoder()
    assert_same(picture(pipe, "a cat"), wanted, 1e-4)
    assert_same(picture(copy.deepcopy(pipe), "a cat"), wanted)
    pipe.disable_onnx_text_encoder()
    assert_same(picture(pipe, "a cat"), wanted)


def test_attention_masks_and_every_output():
    pipe = on_onnx(attach(pipeline(size=TINY | {"use_attention_mask": True})))
    inputs = pipe.tokenizer(["a cat", "a red car at night"], padding=True, return_tensors="pt")
    inputs.attention_mask[1, 2] = 0
    with torch.no_grad():
        wanted = stock().text_encoder(**inputs, output_hidden_states=True)
    found = pipe.text_encoder(**inputs, output_hidden_states=True)
    assert_same([v + 0 for v in (*found.hidden_states, found[0], found[1])], [*wanted[2], *wanted[:2]], CLOSE)
    masked = pipeline(size=TINY | {"use_attention_mask": True})
    assert_same(encode(pipe, "a cat"), encode(masked, "a cat"), CLOSE)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_compel(family):
    import compel

    results = []
    for pipe in (attach(pipeline(family)), on_onnx(attach(pipeline(family)))):
        pipe.add_textual_inversion_embedding("<a>", vectors_for(family, 3))
        weighted = (compel.CompelForSD if family == "sd" else compel.CompelForSDXL)(pipe)("a (<a>)1.3 (red)0.5 cat")
        results.append([weighted.embeds, weighted.pooled_embeds])
    assert_same(*results, 1e-4)


def test_no_layer_runs_past_the_one_that_is_read(xl, sessions):
    on_onnx(xl, cache_size=0)
    before = {session: session.runs for session in sessions}
    encode(xl, "a cat")
    assert [(s.layers, s.runs - before[s]) for s in sessions if s.runs > before[s]] == [(2, 1), (3, 1)]


def test_repeated_prompts_are_cached_and_results_belong_to_the_caller(pipe, sessions):
    on_onnx(pipe, cache_size=2)
    runs = sessions[-1].runs
    for _ in range(3):
        (found,) = encode(pipe, "a cat")
        assert_same([found], expected("a cat"), CLOSE)
        found.zero_()
    assert sessions[-1].runs == runs + 1
    for prompt in ("dog", "car", "a cat"):
        encode(pipe, prompt)
    assert sessions[-1].runs == runs + 4


def merge(encoder):
    for module in encoder.modules():
        if hasattr(module, "merged_adapters"):
            module.merge()


CHANGES = {
    "new lora": lambda encoder: add_lora(encoder, ["fc1"], "other"),
    "disabled": lambda encoder: encoder.disable_adapters(),
    "merged": merge,
    "in place": lambda encoder: encoder.encoder.layers[1].mlp.fc1.weight.data.mul_(2),
    "one value": lambda encoder: encoder.final_layer_norm.weight.detach()[0].mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_encoder_is_never_stale(change, pipe):
    plain = pipeline()
    for owner in (plain, pipe):
        add_lora(owner.text_encoder)
    pipe.enable_onnx_text_encoder()
    assert_same(encode(pipe, "a cat"), encode(plain, "a cat"), CLOSE)
    for owner in (plain, pipe):
        CHANGES[change](owner.text_encoder)
    with pytest.raises(TILoaderError, match="has changed since ONNX was enabled"):
        encode(pipe, "a cat")
    assert_same(encode(on_onnx(pipe), "a cat"), encode(plain, "a cat"), CLOSE)


@pytest.mark.parametrize("change", [lambda row: row + 1, torch.neg, lambda row: row.flip(0), lambda row: row * 4])
def test_a_write_to_one_word_of_the_vocabulary_is_never_stale(pipe, change):
    pipe.enable_onnx_text_encoder()
    encode(pipe, "a cat")
    row = pipe.text_encoder.get_input_embeddings().weight.data[pipe.tokenizer.encode("cat")[1]]
    row.copy_(change(row))
    with pytest.raises(TILoaderError, match="has changed since ONNX was enabled"):
        encode(pipe, "a cat")


def test_another_activation_is_never_stale(pipe):
    pipe.enable_onnx_text_encoder()
    pipe.text_encoder.encoder.layers[0].mlp.activation_fn = torch.nn.ReLU()
    with pytest.raises(TILoaderError, match="has changed since ONNX was enabled"):
        encode(pipe, "a cat")


HOOKS = {
    "on every module": lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    "after a layer": lambda encoder: encoder.encoder.layers[1].register_forward_hook(lambda *call: 2 * call[2]),
    "before a norm": lambda encoder: encoder.final_layer_norm.register_forward_pre_hook(lambda *_: None),
    "on the encoder": lambda encoder: encoder.register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_onnx_would_skip_is_an_error(pipe, hook):
    encode(pipe, "a cat", clip_skip=1)  # Transformers now has hooks of its own on the layers.
    pipe.enable_onnx_text_encoder()
    with HOOKS[hook](pipe.text_encoder), pytest.raises(TILoaderError, match=r"hook.*disable_onnx_text_encoder"):
        encode(pipe, "a cat")
    assert_reads(pipe, "a cat", "a cat", tolerance=CLOSE)


@pytest.mark.parametrize("in_place", [False, True])
def test_onnx_stays_on_when_the_encoder_is_compiled(pipe, in_place):
    on_onnx(pipe).add_textual_inversion_embedding("<a>", vectors(2))
    if in_place:
        pipe.text_encoder.compile(backend="eager")
    else:
        pipe.text_encoder = torch.compile(pipe.text_encoder, backend="eager")
    assert_reads(pipe, "<a>", vectors(2), tolerance=CLOSE)


def test_an_export_of_other_weights_or_a_missing_device_is_an_error(pipe, tmp_path):
    export(pipeline(seed=1), tmp_path)
    with pytest.raises(ValueError, match="made from other weights"):
        pipe.enable_onnx_text_encoder(tmp_path)
    with pytest.raises(TILoaderError, match=r"no CUDA provider|finds no device"):
        pipe.enable_onnx_text_encoder(device="cuda:99")
    assert_reads(pipe, "a cat", "a cat")


def test_a_float32_export_serves_the_same_weights_in_half_precision(pipe, tmp_path):
    export(pipe, tmp_path)
    pipe.text_encoder.half()
    assert_same(encode(on_onnx(pipe, tmp_path), "a cat")[0].float(), expected("a cat")[0], 1e-2)


def test_threads_with_their_own_scopes(pipe):
    def work(seed):
        with pipe.textual_inversion_scope({"<a>": vectors(3, seed=seed)}):
            return encode(pipe, "<a>")

    on_onnx(pipe)
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(work, range(64))), [expected(vectors(3, seed=s)) for s in range(64)], CLOSE)


@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl", "refiner"])
def test_the_prompt_encoder_needs_only_the_export(family, tmp_path):
    pipe = attach(pipeline(family))
    pipe.add_textual_inversion_embedding("<Baked>", vectors_for(family, 2, seed=2))
    export(pipe, tmp_path)
    encoder = OnnxPromptEncoder(tmp_path)
    for owner in (pipe, encoder):
        owner.load_textual_inversion_embeddings({"<big>": vectors_for(family, 75)})
    names = ["prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"]
    for prompt, negative, skip in [
        ("a <baked> cat", None, None),
        (["dog <big>", "a " * 90], ["<baked>", "red"], 1),
        ("", "<big><big> <baked>", None),
    ]:
        found = encoder(prompt, negative, clip_skip=skip)
        wanted = encode(pipe, prompt, negative, clip_skip=skip, do_classifier_free_guidance=True)
        assert_same(found, dict(zip(names, wanted, strict=False)), CLOSE)
    if family != "refiner":
        assert_same(picture(pipe, **encoder("<baked>")), picture(pipe, "<baked>"), 1e-4)


def test_the_prompt_encoder_cuts_no_text_and_has_tenants(tmp_path):
    export(pipeline(), tmp_path)
    encoder = OnnxPromptEncoder(tmp_path)
    found, wanted = encoder("a " * 75 + "cat"), [windows(["a " * 75], ["cat"]), windows([""]).repeat(1, 2, 1)]
    assert_same(list(found.values()), wanted, CLOSE)
    assert (encoder.explain_prompt("a " * 80).windows, encoder.explain_prompt("a " * 80).dropped) == (2, 0)
    tenant = encoder.with_textual_inversions({"<x>": vectors(2)})
    assert_same([tenant("<x>")["prompt_embeds"]], expected(vectors(2)), CLOSE)
    assert_same([encoder("<x>")["prompt_embeds"]], expected("<x>"), CLOSE)


def test_the_prompt_encoder_refuses_what_needs_t5(tmp_path):
    export(pipeline("flux"), tmp_path)
    with pytest.raises(ValueError, match="need T5"):
        OnnxPromptEncoder(tmp_path)


def test_a_sibling_runs_on_onnx_too(xl):
    on_onnx(xl).add_textual_inversion_embedding("<a>", pair(2))
    sibling = diffusers.AutoPipelineForImage2Image.from_pipe(xl)
    assert_reads(sibling, "<a>", pair(2), family="sdxl", tolerance=CLOSE)


def test_the_fixed_buffers_of_cuda_graphs_on_the_cpu_provider(pipe, tmp_path):
    """The CPU provider captures nothing, but it goes through the same padding, copying and binding."""
    base = export(pipe, tmp_path).models["text_encoder"].base
    folder = tmp_path / "text_encoder"
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    ids = pipe.tokenizer("a cat", padding="max_length", return_tensors="pt").input_ids
    ids[0, 1] = base
    weights = (folder / "model.onnx_data").read_bytes()
    session = CapturedSession(model, weights, Device("cpu"), {"input_ids": ids.numpy(), "learned_vectors": vectors(1)})
    inputs = [{"input_ids": ids.repeat(n, 1), "learned_vectors": vectors(1, seed=n)} for n in (1, 3, 4, 9)]
    results = [torch.from_numpy(session.run(each, ["last_hidden_state"])["last_hidden_state"]) for each in inputs]
    assert_same(results, [expected(vectors(1, seed=n), "cat")[0].repeat(n, 1, 1) for n in (1, 3, 4, 9)], CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2, 3, 8, 64])
def test_cuda_graphs_take_new_embeddings(batch, pipe, sessions):
    on_onnx(pipe.to("cuda", torch.float16), cache_size=0)
    count, results = len(sessions), []
    for seed in range(3):
        pipe.add_textual_inversion_embedding("<a>", vectors(seed + 1, seed=seed))
        results.append(encode(pipe, ["<a>"] * batch, device="cuda")[0])
    wanted = [expected(vectors(seed + 1, seed=seed))[0].repeat(batch, 1, 1) for seed in range(3)]
    assert_same([result.float().cpu() for result in results], wanted, 3e-2)
    assert len(sessions) == count
