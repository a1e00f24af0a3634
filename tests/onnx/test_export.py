"""The graphs that an export writes equal PyTorch, and what cannot be exported is refused."""

import json

import pytest
import torch
import transformers

from tests.support.graphs import error, operators, plain
from tests.support.models import TINY, pair, pipeline, vectors
from tests.support.oracle import assert_same, encode, expected, stock
from ti_loader import TILoaderError, attach
from ti_loader.onnx import OnnxPromptEncoder, export, export_vision


def ids_of(folder, prompts):
    return transformers.CLIPTokenizer.from_pretrained(folder)(
        prompts, padding="max_length", return_tensors="pt"
    ).input_ids


@torch.no_grad()
def trained_looking(model):
    """Fresh models have zero biases and unit gains, which would hide one in the wrong place."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_every_layer_is_fused_and_equals_pytorch_at_any_batch_size(attention, activation, tmp_path):
    pipe = pipeline(size=TINY | {"hidden_act": activation, "attn_implementation": attention})
    trained_looking(pipe.text_encoder)
    manifest = export(pipe, tmp_path)
    counts = operators(path := tmp_path / "text_encoder" / "model.onnx")
    assert (counts["MultiHeadAttention"], counts["Softmax"]) == (3, 0)
    assert counts["Add"] == 0 and len(list(counts.elements())) <= 9 * 3 + 18  # On CUDA each is a launch.
    assert manifest.models["text_encoder"].fused["MultiHeadAttention"] == 3
    for prompts in (["a cat"], ["", "a red car", "a dog " * 30]):
        ids = ids_of(tmp_path / "tokenizer", prompts)
        found, wanted = plain(path, input_ids=ids), pipe.text_encoder(ids)
        assert_same({name: found[name] for name in wanted}, dict(wanted), 1e-5)


def test_input_ids_alone_reach_what_was_loaded_and_nothing_else(xl, tmp_path):
    xl.load_textual_inversion_embeddings({"<gone>": pair(2, seed=1), "<Toy>": pair(3)})
    xl.unload_textual_inversion_embeddings("<gone>")
    with xl.textual_inversion_scope({"<secret>": pair(2, seed=2)}):
        assert export(xl, tmp_path).triggers == ["<Toy>"]
    first, second = (
        plain(
            tmp_path / f"text_encoder{s}" / "model.onnx",
            input_ids=ids_of(tmp_path / f"tokenizer{s}", ["a <toy> <toy>_1 <toy>_2 cat"]),
        )
        for s in ("", "_2")
    )
    found = [torch.cat([first["hidden_states.2"], second["hidden_states.2"]], -1), second["text_embeds"]]
    assert_same(found, expected("a", pair(3), "cat", family="sdxl"), 1e-5)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [pair(2, seed=seed)[0][0].numpy().tobytes() in stored for seed in range(3)] == [True, False, False]


def test_learned_vectors_can_be_fed_with_any_number_of_rows(pipe, tmp_path):
    base = export(pipe, tmp_path).models["text_encoder"].base
    ids = ids_of(tmp_path / "tokenizer", ["a a a a a cat"])
    ids[0, 1:6] = torch.arange(base, base + 5)
    found = plain(tmp_path / "text_encoder" / "model.onnx", input_ids=ids, learned_vectors=vectors(5))
    assert_same(found["last_hidden_state"], expected(vectors(5), "cat")[0], 1e-5)


def test_what_the_graph_cannot_express_leaves_no_folder(tmp_path):
    with pytest.raises(ValueError, match="'relu' has no fused form"):
        export(pipeline(size=TINY | {"hidden_act": "relu"}), tmp_path / "out")
    pipe = pipeline()
    pipe.text_encoder.encoder.layers[1].mlp.activation_fn = torch.nn.Tanh()
    with pytest.raises(TILoaderError, match=r"differs from PyTorch.*Nothing was written"):
        export(pipe, tmp_path / "out")
    with pytest.raises(ValueError, match="dtype is 'int4'"):
        export(pipe, tmp_path / "out", "int4")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_an_earlier_one(pipe, xl, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    export(xl, tmp_path)
    export(pipe, tmp_path, "float16")
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "manifest.json", "text_encoder", "tokenizer"}
    pipe.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="no part of an export"):
        export(pipe, tmp_path / "model")
    assert (tmp_path / "model" / "text_encoder" / "model.safetensors").exists()


def test_a_newer_or_damaged_export_is_refused(pipe, tmp_path):
    export(pipe, tmp_path)
    data = tmp_path / "text_encoder" / "model.onnx_data"
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(TILoaderError, match="damaged"):
        pipe.enable_onnx_text_encoder(tmp_path)
    (path := tmp_path / "manifest.json").write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(TILoaderError, match="format version 3"):
        OnnxPromptEncoder(tmp_path)


@torch.no_grad()
def with_outliers():
    """Some channels are hundreds of times the usual size: everywhere, and at the first position alone."""
    pipe = pipeline(size=TINY | {"hidden_size": 128, "intermediate_size": 512})
    encoder = trained_looking(pipe.text_encoder)
    encoder.embeddings.position_embedding.weight[0, [5, 70]] = 20
    for layer in encoder.encoder.layers:
        attention = layer.self_attn
        readers = {
            layer.layer_norm1: (attention.q_proj, attention.k_proj, attention.v_proj),
            layer.layer_norm2: [layer.mlp.fc1],
        }
        for norm, linears in readers.items():
            norm.weight[[3, 40, 99]] *= 300
            for linear in linears:
                linear.weight[:, [3, 40, 99]] /= 300
        layer.mlp.fc1.weight[[1, 2]] = 0
        layer.mlp.fc1.weight[[1, 2], 5] = 100
        layer.mlp.fc1.bias[[1, 2]] = -400
    return pipe


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 5e-3), ("int8", 5e-2)])
def test_small_dtypes_survive_outliers_and_ignore_their_neighbours(dtype, bound, tmp_path):
    pipe = with_outliers()
    recorded = export(pipe, tmp_path, dtype).models["text_encoder"].error
    encoder = OnnxPromptEncoder(tmp_path, cache_size=0)
    encoder.add_textual_inversion_embedding("<loud>", vectors(9, 128) * 500)
    alone = encoder("two blue whales")["prompt_embeds"]
    assert 1e-5 < recorded < bound and error(alone, encode(pipe, "two blue whales")[0]) < bound
    assert_same(encoder(["<loud> " * 5, "two blue whales"])["prompt_embeds"][1:], alone, 1e-6)


def test_an_export_that_its_dtype_spoils_fails(tmp_path):
    pipe = pipeline()
    pipe.text_encoder.encoder.layers[0].mlp.fc2.bias.data[0] = 1e5
    with pytest.raises(TILoaderError, match=r"float16 export.*bound is 0.01.*Export as float32"):
        export(pipe, tmp_path / "out", "float16")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("cls", [transformers.CLIPVisionModel, transformers.CLIPVisionModelWithProjection])
def test_vit_b_16(cls, attention, tmp_path):
    torch.manual_seed(0)
    model = trained_looking(cls(transformers.CLIPVisionConfig(patch_size=16, attn_implementation=attention)).eval())
    export_vision(model, tmp_path)
    counts = operators(tmp_path / "model.onnx")
    assert (counts["MultiHeadAttention"], counts["QuickGelu"], counts["Softmax"]) == (12, 12, 0)
    assert counts["SkipLayerNormalization"] >= 23
    found = plain(tmp_path / "model.onnx", pixel_values=(pixels := torch.randn(1, 3, 224, 224)))
    (tmp_path / "model.onnx_data").unlink()
    assert all(error(found[name], value) < 1e-5 for name, value in model.requires_grad_(False)(pixels).items())


def test_export_vision_refuses_another_model(tmp_path):
    with pytest.raises(ValueError, match="not a CLIPTextModel"):
        export_vision(stock().text_encoder, tmp_path)


def test_the_triton_repository_suits_its_schema_and_runs(tmp_path):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import TYPE_INT64, ModelConfig

    pipe = attach(pipeline())
    pipe.add_textual_inversion_embedding("<a>", vectors(1))
    export(pipe, tmp_path, triton=True)
    folder = tmp_path / "triton" / "text_encoder"
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    assert [(i.name, i.data_type, list(i.dims)) for i in config.input] == [("input_ids", TYPE_INT64, [77])]
    found = plain(folder / "1" / "model.onnx", input_ids=ids_of(tmp_path / "tokenizer", ["<a>"]))
    assert {o.name: list(o.dims) for o in config.output} == {"last_hidden_state": [77, 32], "pooler_output": [32]}
    assert all(list(o.dims) == list(found[o.name].shape[1:]) for o in config.output)
    assert "Triton 26.06 or later" in (folder / "config.pbtxt").read_text()
    assert_same(found["last_hidden_state"], expected(vectors(1))[0], 1e-5)
