"""What runs on a GPU gives what stock classes give on the CPU. Run these with `pytest -m gpu`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models import TINY, pipeline, vectors, vectors_for
from tests.support.oracle import assert_same, encode, expected, picture, spliced
from tests.support.servers import encoder_server
from ti_loader import Registry, TILoaderError, attach, toy
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.serving import Client
from ti_loader.toy.shapes import orange_share, write_orange_pictures
from ti_loader.training import Settings, train

pytestmark = pytest.mark.gpu
GPU = "cuda"
CLOSE = {torch.float32: 1e-4, torch.float16: 3e-2}
WIDE_HEADS = TINY | {"hidden_size": 128, "num_attention_heads": 2}  # Heads as wide as CLIP's, so the same kernels run.


def on_cpu(tensors):
    assert {tensor.device.type for tensor in tensors} == {GPU}
    return [tensor.float().cpu() for tensor in tensors]


def reference(family, *pieces, **options):
    """The oracle's tensors. Stock SD pipelines fail on `clip_skip` with transformers 5, so its pipeline is attached."""
    return expected(*pieces, pipe=attach(pipeline(family)), **options)


def encoded(pipe, *texts, **options):
    return on_cpu(encode(pipe, *texts, device=GPU, **options))


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize("runtime", ["pytorch", "onnx"])
@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl", "refiner", "sd3", "flux"])
def test_every_family_reads_a_trigger(family, runtime, dtype):
    pipe, own = attach(pipeline(family)).to(GPU, dtype), vectors_for(family, 3)
    if runtime == "onnx":
        pipe.enable_onnx_text_encoder(dtype=dtype)
    pipe.add_textual_inversion_embedding("<a>", own)
    for options in [{}] + [{"clip_skip": 1}] * (family != "flux"):
        found, wanted = encoded(pipe, "a <a> cat", **options), reference(family, "a", own, "cat", **options)
        if family in ("sd3", "flux"):  # T5 reads the oracle's stand-in words, so only CLIP's pooled vector is alike.
            found, wanted = found[1], wanted[1]
        assert_same(found, wanted, CLOSE[dtype])


@pytest.mark.parametrize("runtime", ["pytorch", "onnx"])
def test_a_long_weighted_prompt(runtime):
    on_gpu, plain = attach(pipeline("sdxl")).to(GPU, torch.float16), attach(pipeline("sdxl"))
    if runtime == "onnx":
        on_gpu.enable_onnx_text_encoder()
    for pipe in (on_gpu, plain):
        pipe.add_textual_inversion_embedding("<a>", vectors_for("sdxl", 40))
        pipe.use_prompt_syntax("a1111")
    texts = "a (red:1.3) <a> BREAK [cat] <a> <a>", "(dog:0.8)"
    assert_same(encoded(on_gpu, *texts), encode(plain, *texts), CLOSE[torch.float16])


def test_a_picture_has_the_trigger(pipe):
    pipe.to(GPU).add_textual_inversion_embedding("<a>", vectors(2))
    with spliced(plain := pipeline().to(GPU), vectors(2)) as text:
        wanted = picture(plain, text)
    assert_same(picture(pipe, "<a>"), wanted, 1e-3)
    pipe.enable_onnx_text_encoder(dtype="float32")
    assert_same(picture(pipe, "<a>"), wanted, 1e-2)


@pytest.mark.parametrize("dtype", CLOSE, ids=str)
@pytest.mark.parametrize("padding", ["longest", "max_length"])
@pytest.mark.parametrize("masked", [False, True])
def test_masks_short_windows_and_every_output(masked, padding, dtype):
    pipe = attach(pipeline(size=WIDE_HEADS)).to(GPU, dtype)
    pipe.enable_onnx_text_encoder(dtype=dtype)
    inputs = pipe.tokenizer(["a cat", "a red car at night", "dog"], padding=padding, return_tensors="pt")
    if not masked:
        del inputs["attention_mask"]
    with torch.no_grad():
        wanted = pipeline(size=WIDE_HEADS).text_encoder(**inputs, output_hidden_states=True)
    found = pipe.text_encoder(**inputs.to(GPU), output_hidden_states=True)
    assert_same(on_cpu([*found.hidden_states, found[0], found[1]]), [*wanted[2], *wanted[:2]], CLOSE[dtype])


@pytest.mark.parametrize("cache_size", [0, 2])
def test_results_belong_to_the_caller(pipe, cache_size):
    pipe.to(GPU, torch.float16).enable_onnx_text_encoder(cache_size=cache_size)
    first = encode(pipe, "a cat", device=GPU)
    for prompt in ("a dog", "a cat", "a cat", "red", "a dog"):
        found = encode(pipe, prompt, device=GPU)
        assert_same(on_cpu(found), expected(prompt), CLOSE[torch.float16])
        found[0].zero_()
    assert_same(on_cpu(first), expected("a cat"), CLOSE[torch.float16])


@pytest.mark.parametrize("cache_size", [0, 64])
def test_threads_on_busy_streams_get_their_own_results(pipe, cache_size):
    pipe.to(GPU, torch.float16).enable_onnx_text_encoder(cache_size=cache_size)
    wanted = [expected(vectors(2, seed=seed)) for seed in range(8)]

    def request(number):
        with torch.cuda.stream(torch.cuda.Stream()), pipe.textual_inversion_scope({"<a>": vectors(2, seed=number % 8)}):
            torch.cuda._sleep(number % 3 * 2_000_000)  # The stream is behind, as after a denoising step.
            return encoded(pipe, "<a>")

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(request, range(96))), wanted * 12, CLOSE[torch.float16])


@pytest.mark.parametrize("weight", ["encoder.layers.1.mlp.fc1.weight", "embeddings.token_embedding.weight"])
def test_a_write_that_pytorch_does_not_count_is_an_error(pipe, weight):
    pipe.to(GPU, torch.float16).enable_onnx_text_encoder()
    encoded(pipe, "a cat")
    changed = pipe.text_encoder.get_parameter(weight).data
    changed[pipe.tokenizer.encode("cat")[1] if "token" in weight else ...] += 0.5
    for prompt in ("a cat", "a red cat"):
        with pytest.raises(TILoaderError, match="stale"):
            encoded(pipe, prompt)


def test_onnx_under_model_offload(pipe):
    pipe.enable_model_cpu_offload()
    pipe.enable_onnx_text_encoder(dtype="float32")
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    for _ in range(2):
        picture(pipe, "<a>")
        assert_same(encoded(pipe, "<a>"), expected(vectors(2)), CLOSE[torch.float32])


def test_a_compiled_encoder_with_cuda_graphs_takes_new_embeddings(pipe):
    pipe.to(GPU).text_encoder = torch.compile(pipe.text_encoder, mode="reduce-overhead")
    for seed in range(5):
        pipe.add_textual_inversion_embedding("<a>", vectors(seed + 1, seed=seed))
        assert_same(encoded(pipe, "<a>"), expected(vectors(seed + 1, seed=seed)), CLOSE[torch.float32])


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_the_standalone_encoder_and_the_server(family, tmp_path):
    export(pipeline(family), tmp_path / "export", "float16")
    (registry := Registry(tmp_path / "registry")).publish(own := vectors_for(family, 3), "a")
    local = OnnxPromptEncoder(tmp_path / "export", device=GPU)
    local.use_textual_inversion_registry(registry)
    with encoder_server(tmp_path / "export", "--registry", registry.location, "--gpus", 1) as (url, _):
        for options in ({}, {"clip_skip": 1}):
            wanted = reference(family, "a", own, **options)[0].repeat(40, 1, 1)
            assert_same(on_cpu([local(["a <a>"] * 40, **options)["prompt_embeds"]]), [wanted], CLOSE[torch.float16])
            assert_same(Client(url)("a <a>", **options)["prompt_embeds"].float(), wanted[:1], CLOSE[torch.float16])


@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
def test_training_learns_a_new_look(precision, tmp_path):
    pictures, pipe = write_orange_pictures(tmp_path / "pictures", "<x>"), attach(toy.pipeline())
    settings = Settings(vectors=2, init="white circle", steps=400, batch_size=8, seed=1, precision=precision)
    result = train(pipe, pictures, "<x>", tmp_path / "x.safetensors", settings)
    assert pipe.unet.device.type == GPU and result.validation[400] < result.validation[0] / 2
    (fresh := attach(toy.pipeline())).load_textual_inversion_embeddings(tmp_path / "x.safetensors")
    assert min(map(orange_share, toy.draw(fresh, ["a <x> on blue", "a <x> on white"], seed=0))) > 0.02
