"""Torch files in the container from before PyTorch 1.6, which PyTorch 2.16 no longer reads safely."""

import pytest
import torch

from tests.formats.samples import A
from tests.support.files import torch_bytes
from ti_loader import BadValueError, read_embeddings


def legacy(contents):
    return torch_bytes(contents, _use_new_zipfile_serialization=False)


def test_tensors_of_every_type_and_views_of_one_storage_keep_their_values():
    whole = torch.cat([A, A * 2])
    tensors = {f"<view{start}>": whole[start:] for start in range(3)} | {"<turned>": whole.T}
    tensors |= {f"<{dtype}>": A.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)}
    tensors |= {f"<many{number}>": A + number for number in range(100)}  # The pickle's memo passes 256 entries.
    found = {embedding.trigger: embedding.vectors[0] for embedding in read_embeddings(legacy(tensors))}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_file_that_is_cut_short_anywhere_is_refused():
    data = legacy({"<a>": A[0, :4].clone()})
    for length in range(len(data)):
        with pytest.raises(BadValueError, match=r"damaged or cut short|is empty|plain pickle"):
            read_embeddings(data[:length])


def test_a_whole_module_is_not_called_damaged():
    with pytest.raises(BadValueError, match="module in the format from before"):
        read_embeddings(legacy({"string_to_param": torch.nn.ParameterDict({"*": A})}))
