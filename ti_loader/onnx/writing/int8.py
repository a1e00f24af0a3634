"""Writes matrix products in 8 bits that stay accurate despite the few huge activations of a trained model.

Each position is scaled by its own peak as the graph runs. So nothing is ever clipped, and neither the first position,
where the huge values gather, nor another prompt of the batch coarsens the rest. All else that helps precision is worked
into the weights at export, where it costs no pass over the values.

A *channel* is one component of a layer's input. An *outlier* is a channel that is so much larger than the rest that it
is multiplied in float32, apart from them.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from ti_loader.onnx.writing.graph import GraphBuilder
from ti_loader.onnx.writing.products import Product
from ti_loader.pipeline.text_encoders import Encoder, token_table

MAX_SHARE = 16  # About one channel in this many may be an outlier.
OUTLIER = 1.5  # A channel is one if its root mean square is this many times that of the largest of the rest.
# Past this many times the length of a word's row, an embedding can make the model so sensitive that 8 bits miss the
# bound. A window that has one runs in float32.
LONGEST = 10
_TINY = 1e-20
_SHRUNK = 2.0**-24  # An outlier is made this much smaller, so that it sets no peak.
_SILENCED = -1e4  # With this bias, every GELU gives zero.
_GELU_DIP, _GELU_STEPS = 0.171, 16  # No GELU goes further below zero than this, so few of the 256 steps lie there.


@dataclass(frozen=True)
class ChannelStatistics:
    """The mean and the mean square of each input channel of a linear layer, over some usual inputs."""

    mean: torch.Tensor
    square: torch.Tensor


@torch.no_grad()
def measure(model: nn.Module, inputs: torch.Tensor) -> dict[nn.Module, ChannelStatistics]:
    """Run a model, and return the statistics of what goes into its linear layers."""
    found: dict[nn.Module, ChannelStatistics] = {}

    def note(module: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        values = given[0].flatten(0, -2)
        found[module] = ChannelStatistics(values.mean(0), values.square().mean(0))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("q_proj", "out_proj", "fc1", "fc2")):
                hooks.enter_context(module.register_forward_pre_hook(note))
        model(inputs)
    return found


def seeded_noise(shape: Sequence[int]) -> torch.Tensor:
    """Normally distributed float32 values that are the same in every export."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def measure_text(encoder: Encoder, ids: torch.Tensor) -> dict[nn.Module, ChannelStatistics]:
    """As `measure`, with one more prompt that has huge random vectors. An embedding can be unlike any word."""

    def disturb(_: nn.Module, __: object, rows: torch.Tensor) -> None:
        some = rows[-1, 2::3]
        some.copy_(seeded_noise(some.shape) * rows.std() * 1000)

    with token_table(encoder).register_forward_hook(disturb):
        return measure(encoder, torch.cat([ids, ids[1:2]]))


def _outliers(sizes: torch.Tensor) -> torch.Tensor:
    """The indices of the outliers, given the root mean square of each channel."""
    largest = sizes.topk(max(len(sizes) // MAX_SHARE, min(8, len(sizes) // 2)) + 1)
    return largest.indices[largest.values > OUTLIER * largest.values[-1]].sort().values


def _balance(sizes: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Return a factor for each channel that shares the unevenness between the input and the matrix.

    The channel is divided by its factor and its row of the matrix is multiplied by it, so the product stays the same.
    """
    squares = matrix.square()
    rows = (squares @ (1 / (squares.sum(0) + _TINY))).sqrt()
    # A channel that happened to be quiet when it was measured must not be made much louder.
    return ((sizes.clamp(min=sizes.median() / 4) + 1e-12) / (rows + 1e-6)).sqrt()


def _rounded(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrix as whole numbers, and the size of a step in each column.

    An x86 CPU without VNNI sums the products of two neighbouring rows in 16 bits. That cannot overflow if each such
    pair of weights sums to 128 at most, so the graph is right on every CPU with its fastest instructions.
    """
    pairs = matrix[1::2] + matrix[: len(matrix) // 2 * 2 : 2]
    step = torch.maximum(matrix.abs().amax(0), pairs.abs_().amax(0)).clamp(min=_TINY) / 127
    return (matrix / step).round_(), step


class Int8Product(Product):
    """A product in 8 bits. Where the model's layer takes `x`, it takes `(x - shift) / scale`.

    The channels in `outliers` bypass the integers, and are multiplied in float32.
    """

    def __init__(
        self,
        product: Product,
        channels: ChannelStatistics,
        shift: torch.Tensor,
        scale: torch.Tensor,
        outliers: torch.Tensor,
    ) -> None:
        self.shift, self.scale, self.outliers = shift, scale, outliers
        matrix, mean = product.matrix * scale[:, None], (channels.mean - shift) / scale
        self.exact = matrix[outliers]
        whole, self.steps = _rounded(matrix.index_fill_(0, outliers, 0))
        lost = mean @ matrix - mean @ whole * self.steps  # What rounding the weights loses on average.
        super().__init__(whole.to(torch.int8), product.bias + shift @ product.matrix + lost)

    @classmethod
    def of(cls, product: Product, channels: ChannelStatistics, *, centred: bool) -> Int8Product:
        """Quantise a product whose input comes from a norm or another product, which can apply the shift and scale.

        The input is either centred on its mean, or has its outliers kept in float32. Centring costs precision at the
        first position, and all other positions attend to its keys and values. So the input of the query, key and value
        product is not centred. It is also balanced only half way, which suits embeddings that are unlike anything that
        was measured.
        """
        shift = channels.mean if centred else torch.zeros_like(channels.mean)
        sizes = (channels.square - shift.square()).clamp(min=0).sqrt()
        if centred:
            return cls(product, channels, shift, _balance(sizes, product.matrix), torch.empty(0, dtype=torch.int64))
        scale = _balance(sizes.clamp(min=sizes.median()), product.matrix).sqrt()
        outliers = _outliers(sizes / scale)
        scale[outliers] /= _SHRUNK
        return cls(product, channels, shift, scale, outliers)

    @classmethod
    def after_activation(cls, product: Product, channels: ChannelStatistics) -> Int8Product:
        """Quantise a product whose input comes from a GELU, through which no shift or scale can be passed."""
        zeros, outliers = torch.zeros_like(channels.mean), _outliers(channels.square.sqrt())
        return cls(product, channels, zeros, zeros + 1, outliers)

    def adapted(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return weight / self.scale, (bias - self.shift) / self.scale

    def write(self, graph: GraphBuilder, value: str) -> str:
        peak = graph.add("Add", graph.add("ReduceMax", graph.add("Abs", value), axes=[2]), _TINY)
        result = self._write_integers(graph, value, peak, zero=128)
        if not len(self.outliers):
            return result
        return self._add_outliers(graph, result, graph.add("Gather", value, self.outliers, axis=2))

    def write_after(self, graph: GraphBuilder, activation: str, value: str, bias: torch.Tensor) -> str:
        usual = graph.activation(activation, value, bias.index_fill(0, self.outliers, _SILENCED))
        peak = graph.add("Max", graph.add("ReduceMax", usual, axes=[2]), _GELU_DIP * (255 / _GELU_STEPS - 1))
        result = self._write_integers(graph, usual, peak, zero=_GELU_STEPS)
        if not len(self.outliers):
            return result
        gathered = graph.add("Gather", value, self.outliers, axis=2)
        return self._add_outliers(graph, result, graph.activation(activation, gathered, bias[self.outliers]))

    def _write_integers(self, graph: GraphBuilder, value: str, peak: str, *, zero: int) -> str:
        """The product with values rounded to bytes, in which `zero` stands for 0 and 255 for the position's peak."""
        step, origin = 1 / (255 - zero), graph.weight(torch.tensor(zero, dtype=torch.uint8))
        integers = graph.add("QuantizeLinear", graph.add("Div", value, peak), step, origin)
        result = graph.add("MatMulIntegerToFloat", integers, self.matrix, step, self.steps, origin)
        return graph.add("Mul", result, peak)

    def _add_outliers(self, graph: GraphBuilder, result: str, values: str) -> str:
        return graph.add("Add", result, graph.add("MatMul", values, self.exact))
