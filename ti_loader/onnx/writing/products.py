"""A linear layer as a matrix product in the graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ti_loader.onnx.writing.graph import Graph


def affine(*modules: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The `[in, out]` matrix and the bias of linear layers that share an input, side by side."""
    matrices, biases = [], []
    for module in modules:
        bias = module(torch.zeros(module.in_features))
        # Whatever adapter wraps a layer, its answer to each unit vector is a row of the merged matrix.
        matrices.append(module.weight.T if type(module) is nn.Linear else module(torch.eye(module.in_features)) - bias)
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

    def write(self, graph: Graph, value: str) -> str:
        return graph.add("MatMul", value, self.matrix)

    def write_after(self, graph: Graph, activation: str, value: str, bias: torch.Tensor) -> str:
        """The product with the activation of `value + bias`."""
        return self.write(graph, graph.activation(activation, value, bias))
