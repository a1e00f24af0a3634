import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models import pipeline
from tests.training.test_model import batch_for
from ti_loader.training import TextualInversionModel
from ti_loader.training.kernels import arithmetic


def both_ways(work, leaves):
    """The result and the gradients, and the count of operations: as PyTorch has them, and on the trainer's kernels."""
    found, counts = [], []
    for kernels in (torch.enable_grad(), arithmetic("cpu", torch.float32)):
        torch.manual_seed(0)
        with FlopCounterMode(display=False) as counter, kernels:
            result = work()
        found.append([result, *torch.autograd.grad(result, leaves, torch.randn(result.shape, dtype=result.dtype))])
        counts.append(counter.get_flop_counts()["Global"])
    return found, counts


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 5), (1, 8, 8)])
def test_upsampling_gives_the_same_sums_with_a_quarter_of_the_products(shape):
    layer = diffusers.models.upsampling.Upsample2D(6, use_conv=True, out_channels=4).double().requires_grad_(False)
    picture = torch.randn(shape[0], 6, *shape[1:], dtype=torch.float64, requires_grad=True)
    (plain, ours), counts = both_ways(lambda: layer(picture), [picture])
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-12)
    assert sum(counts[0].values()) == 4 * sum(counts[1].values())
    odd = (2 * shape[1] + 1, 2 * shape[2])
    torch.testing.assert_close(*both_ways(lambda: layer(picture, odd), [picture])[0])


def test_large_layers_on_few_positions_give_the_same_sums_as_plain_products():
    convolution, linear = torch.nn.Conv2d(640, 768, 3, padding=1).double(), torch.nn.Linear(768, 5500).double()
    picture = torch.randn(2, 640, 3, 4, dtype=torch.float64, requires_grad=True)
    (plain, ours), counts = both_ways(lambda: linear(convolution(picture).flatten(2).mT), [picture])
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-12)
    assert [torch.ops.aten.convolution in count for count in counts] == [True, False]


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_the_prediction_and_the_vectors_gradients_equal_the_plain_ones(family, pictures):
    model = TextualInversionModel(pipe := pipeline(family), "<x>", vectors=2)
    batch = batch_for(pipe, pictures)
    found, counts = both_ways(lambda: model(batch).prediction, list(model.parameters()))
    for plain, ours in zip(*found, strict=True):
        assert (ours - plain).norm() < 1e-4 * plain.norm()
    assert sum(counts[1].values()) < sum(counts[0].values())
