"""What an int8 export promises beside its bound."""

import pickle
import shutil

import onnx
import pytest
import torch

from tests.onnx.test_export import ids_of, with_outliers
from tests.support.graphs import error, operators, plain
from tests.support.models import vectors
from tests.support.oracle import assert_same, encode
from ti_loader import attach
from ti_loader.onnx import OnnxPromptEncoder, export

LOUD = {
    "a million times a word": vectors(9, 128) * 1e6,
    "one channel each": torch.eye(128)[:70] * 1e4,
    "the channels of the first position": torch.eye(128)[[5, 70, 5]] * 1e4,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    export(with_outliers(), folder := tmp_path_factory.mktemp("int8"), "int8")
    return folder


@pytest.mark.parametrize("kind", LOUD)
def test_an_embedding_far_larger_than_any_word_stays_within_the_bound(kind, folder):
    pipe, encoder = attach(with_outliers()), OnnxPromptEncoder(folder, cache_size=0)
    for own in (pipe, encoder):
        own.add_textual_inversion_embedding("<loud>", LOUD[kind])
    assert error(encoder("a <loud> cat")["prompt_embeds"], encode(pipe, "a <loud> cat")[0]) < 0.05
    alone = encoder("two blue whales")["prompt_embeds"]
    assert_same(encoder(["<loud>", "two blue whales", ""])["prompt_embeds"][1:2], alone, 1e-6)


def test_no_sum_of_two_products_passes_16_bits_so_plain_onnx_runtime_is_right_on_any_cpu(folder):
    graph = onnx.load(path := folder / "text_encoder" / "model.onnx").graph
    matrices = [onnx.numpy_helper.to_array(w) for w in graph.initializer if w.data_type == onnx.TensorProto.INT8]
    assert len(matrices) == 12
    for matrix in matrices:
        pairs = matrix.astype(int).reshape(-1, 2, matrix.shape[1])
        assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15
    found = plain(path, input_ids=ids_of(folder / "tokenizer", ["two blue whales"]))["last_hidden_state"]
    assert error(found, encode(with_outliers(), "two blue whales")[0]) < 0.05


def test_a_window_with_a_far_larger_embedding_runs_in_float32_even_once_the_folder_is_gone(folder, tmp_path):
    pipe, fast = attach(with_outliers()), attach(with_outliers())
    encoder = OnnxPromptEncoder(shutil.copytree(folder, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    fast.enable_onnx_text_encoder(folder)
    width = pipe.text_encoder.config.hidden_size
    size = pipe.text_encoder.get_input_embeddings().weight.norm(dim=1).median().item()
    for own in (pipe, fast, encoder):
        own.load_textual_inversion_embeddings({f"<{n}>": torch.eye(2, width) * size * n for n in (9, 11, 1000)})
    prompts = ["a <9> cat", "a <11> cat", "a <1000> cat"]
    for found in (encoder(prompts, clip_skip=1)["prompt_embeds"], encode(fast, prompts, clip_skip=1)[0]):
        errors = list(map(error, found, encode(pipe, prompts, clip_skip=1)[0], strict=True))
        assert errors[0] > 1e-4 > max(errors[1:])
    twin = pickle.loads(pickle.dumps(OnnxPromptEncoder(folder)))
    assert_same(twin("a cat"), encoder("a cat"))


def test_plain_onnx_runtime_and_triton_never_run_a_far_larger_embedding_in_int8(pipe, tmp_path):
    size = pipe.text_encoder.get_input_embeddings().weight.norm(dim=1).median().item()
    pipe.add_textual_inversion_embedding("<usual>", torch.eye(1, 32) * size * 9)
    export(pipe, tmp_path, "int8", triton=True)
    graph, served = tmp_path / "text_encoder" / "model.onnx", tmp_path / "triton" / "text_encoder" / "1" / "model.onnx"
    usual = ids_of(tmp_path / "tokenizer", ["a <usual> cat"])
    assert operators(served)["MatMulIntegerToFloat"] == 12
    with pytest.raises(Exception, match=r"too long for int8.*float32/model\.onnx"):
        plain(graph, input_ids=usual, learned_vectors=torch.eye(1, 32) * size * 11)

    pipe.unload_textual_inversion_embeddings()
    pipe.add_textual_inversion_embedding("<loud>", torch.eye(1, 32) * size * 11)
    export(pipe, tmp_path, "int8", triton=True)
    loud, words = (ids_of(tmp_path / "tokenizer", [prompt]) for prompt in ("a <loud> cat", "a cat"))
    with pytest.raises(Exception, match="too long for int8"):
        plain(graph, input_ids=loud)
    assert error(plain(graph, input_ids=words)["last_hidden_state"], encode(pipe, "a cat")[0]) < 0.05
    for path in (served, graph.parent / "float32" / "model.onnx"):
        assert_same(plain(path, input_ids=loud)["last_hidden_state"], encode(pipe, "a <loud> cat")[0], 2e-5)


def test_pytorch_runs_once_to_calibrate_and_once_as_the_reference_for_both_graphs(pipe, tmp_path, monkeypatch):
    runs, layers = [], type(pipe.text_encoder.encoder)
    forward = layers.forward
    monkeypatch.setattr(layers, "forward", lambda *args, **kwargs: runs.append(None) or forward(*args, **kwargs))
    export(pipe, tmp_path, "int8")
    assert len(runs) == 2
