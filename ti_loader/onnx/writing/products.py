"""Turns a linear layer into a matrix and a bias, and writes its product into a graph."""

from dataclasses import dataclass

import torch
from torch import nn

from ti_loader.onnx.writing.graph import GraphBuilder


def affine(*modules: nn.Linear) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `[in, out]` matrix and the bias of linear layers that share an input, side by side.

    A layer may be wrapped in an adapter such as a LoRA, which is then merged in.
    """
    matrices, biases = [], []
    for module in modules:
        bias = module(torch.zeros(1, module.in_features, dtype=torch.float32))[0]
        # Whatever adapter wraps a layer, its answer to each unit vector is a row of the merged matrix.
        if type(module) is nn.Linear:
            matrices.append(module.weight.T)
        else:
            matrices.append(module(torch.eye(module.in_features, dtype=torch.float32)) - bias)
        biases.append(bias)
    return torch.cat(matrices, dim=1) if len(modules) > 1 else matrices[0], torch.cat(biases)


@dataclass
class Product:
    """`value @ matrix + bias`, for `[batch, sequence, in]` values. The operator that follows adds the bias."""

    matrix: torch.Tensor
    bias: torch.Tensor

    def adapted(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and the bias that the norm or the product before this one must use in place of its own."""
        return weight, bias

    def write(self, graph: GraphBuilder, value: str) -> str:
        """Write the product of `value` and the matrix, without the bias, and return its name."""
        return graph.add("MatMul", value, self.matrix)

    def write_after(self, graph: GraphBuilder, activation: str, value: str, bias: torch.Tensor) -> str:
        """Write the activation of `value + bias`, and then the product of that and the matrix."""
        return self.write(graph, graph.activation(activation, value, bias))


class ProductAfterNorm(Product):
    """A product whose matrix includes its own bias and the weight and bias of the norm before it.

    So no kernel has to add them. A normalised vector sums to zero, so any one channel follows from the others. The norm
    puts a 1 there instead, and that row of the matrix is the bias. The row with the smallest weights is the one given
    up, because that adds the least rounding error to the rest.
    """

    def __init__(self, product: Product, norm: nn.LayerNorm) -> None:
        matrix = product.matrix * norm.weight[:, None]
        self.spare = matrix.norm(dim=1).argmin()
        matrix -= matrix[self.spare].clone()
        matrix[self.spare] = product.bias + norm.bias @ product.matrix
        super().__init__(matrix, torch.zeros_like(product.bias))

    def adapted(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        one = torch.zeros_like(bias).index_fill_(0, self.spare, 1)
        return 1 - one, one
