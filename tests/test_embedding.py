"""An `Embedding` keeps NumPy arrays and shows them as tensors. PyTorch is the oracle for both."""

import copy
import dataclasses
import hashlib
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.formats.samples import FLOAT8
from tests.support.models import pipeline, vectors
from tests.support.oracle import assert_reads
from ti_loader import BadValueError, Embedding, attach, read_embeddings

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", FLOATS + FLOAT8)
def test_every_float_type_keeps_its_values_digest_and_magnitude(dtype, tmp_path):
    given = (vectors(3) * 40).to(dtype).T  # Not contiguous.
    safetensors.torch.save_file({"<a>": given.contiguous()}, tmp_path / "a.safetensors")
    kept = given.float() if dtype in FLOAT8 else given
    for embedding in (Embedding("<a>", given), *read_embeddings(tmp_path / "a.safetensors")):
        assert embedding.vectors[0].dtype == kept.dtype and embedding.vectors[0].equal(kept)
        assert embedding.magnitudes == (kept.abs().max().item(),)
        assert embedding.digest == hashlib.sha256(kept.float().numpy().tobytes()).hexdigest()
        saved = embedding.save(tmp_path / "b.safetensors", force=True)
        assert safetensors.torch.load_file(saved)["<a>"].equal(kept)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [float("nan"), -float("nan"), float("inf"), -float("inf")])
def test_one_value_that_is_not_finite_is_refused(dtype, value):
    (given := vectors(2).to(dtype))[1, 5] = value
    with pytest.raises(BadValueError, match="NaN or infinite"):
        Embedding("<a>", given)


def test_a_numpy_array_is_copied_and_loads_like_a_tensor():
    array, pipe = vectors(2).numpy(), attach(pipeline())
    pipe.load_textual_inversion_embeddings({"<a>": array})
    array[:] = 0
    assert_reads(pipe, "<a>", vectors(2))


@pytest.mark.parametrize("array", [np.arange(8), np.array(["1.0"]), np.array([None]), np.ones(8, np.complex64)])
def test_an_array_of_anything_but_floats_is_refused(array):
    with pytest.raises(BadValueError, match="not plain floating-point data"):
        Embedding("<a>", array)


@pytest.mark.parametrize("copied", [copy.deepcopy, dataclasses.replace, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_has_memory_of_its_own_that_its_tensors_and_arrays_share(copied):
    first = Embedding("<a>", vectors(2).bfloat16())
    address = first.vectors[0].data_ptr()
    second = copied(first)
    assert second == first and second.vectors[0].equal(first.vectors[0])
    assert second.vectors[0].data_ptr() == second.arrays[0].ctypes.data != address


def test_vectors_that_were_first_read_in_inference_mode_can_be_trained_against():
    embedding, weight = Embedding("<a>", vectors(2)), torch.zeros(2, 32, requires_grad=True)
    with torch.inference_mode():
        assert embedding.vectors[0].equal(vectors(2))
    (weight * embedding.vectors[0]).sum().backward()
    assert weight.grad.equal(vectors(2))


def test_torch_loads_a_saved_embedding_with_weights_only(tmp_path):
    torch.save(embedding := Embedding("<a>", vectors(2).bfloat16()), tmp_path / "a.pt")
    with torch.serialization.safe_globals([Embedding]):
        assert torch.load(tmp_path / "a.pt", weights_only=True) == embedding


@pytest.mark.parametrize("key", ["<a>", "clip_l"])
@pytest.mark.parametrize("side", [np.arange(5.0), np.arange(2), {"loss": np.arange(5.0)}], ids=repr)
def test_a_numpy_array_beside_the_vectors_of_a_torch_file_is_no_embedding(key, side, tmp_path):
    torch.save({key: vectors(2), "log": side}, tmp_path / "a.pt")
    (embedding,) = read_embeddings(tmp_path / "a.pt")
    assert embedding.vectors[0].equal(vectors(2))
