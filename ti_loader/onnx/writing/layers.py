"""Writes CLIP's transformer layers as fused operators, for the text and the vision model alike.

A hidden state is passed on as *terms*: a value, a residual and perhaps a bias, which have not been added up yet. The
next `SkipLayerNormalization` adds them, so that the sum needs no node of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import nn
from transformers.models.clip.modeling_clip import CLIPAttention, CLIPEncoder, CLIPEncoderLayer

from ti_loader.onnx.names import hidden_state
from ti_loader.onnx.writing.graph import GraphBuilder, Operand
from ti_loader.onnx.writing.int8 import ChannelStatistics, Int8Product
from ti_loader.onnx.writing.products import Product, ProductAfterNorm, affine

Calibration = Mapping[nn.Module, ChannelStatistics]  # By linear layer. It is empty unless the graph is int8.


class _Products(NamedTuple):
    """The four matrix products of one layer. Those for the query, the key and the value are joined in one."""

    qkv: Product
    out: Product
    fc1: Product
    fc2: Product


def norm(
    graph: GraphBuilder,
    module: nn.LayerNorm,
    terms: Sequence[Operand],
    *,
    output: str,
    total: str = "",
    reader: Product | None = None,
) -> str:
    """Write a layer norm of one value, or of the sum of several terms, and return its name, `output`.

    The sum is named `total`. `reader` is the product that takes the result, and it may adapt the norm's weight and
    bias.
    """
    gain, shift = reader.adapted(module.weight, module.bias) if reader else (module.weight, module.bias)
    if len(terms) == 1:
        return graph.add("LayerNormalization", *terms, gain, shift, epsilon=module.eps, outputs=[output])
    inputs = *terms[:2], gain, shift, *terms[2:]
    return graph.add("SkipLayerNormalization", *inputs, epsilon=module.eps, outputs=[output, "", "", total])


def _products(layer: CLIPEncoderLayer, calibration: Calibration) -> _Products:
    """The products of one layer, in int8 if there is a calibration."""
    attention, mlp = layer.self_attn, layer.mlp
    groups = [attention.q_proj, attention.k_proj, attention.v_proj], [attention.out_proj], [mlp.fc1], [mlp.fc2]
    qkv, out, fc1, fc2 = (Product(*affine(*modules)) for modules in groups)
    if not calibration:
        # The other activations' operators add a bias themselves, so it need not be worked into the matrix.
        fc1 = ProductAfterNorm(fc1, layer.layer_norm2) if mlp.config.hidden_act == "quick_gelu" else fc1
        return _Products(ProductAfterNorm(qkv, layer.layer_norm1), out, fc1, fc2)
    out = Int8Product.of(out, calibration[attention.out_proj], centred=True)
    # Attention gives averages of its values, so to shift and scale those is to shift and scale its result.
    values = slice(-len(out.matrix), None)
    qkv.matrix[:, values], qkv.bias[values] = out.adapted(qkv.matrix[:, values], qkv.bias[values])
    return _Products(
        Int8Product.of(qkv, calibration[attention.q_proj], centred=False),
        out,
        Int8Product.of(fc1, calibration[mlp.fc1], centred=True),
        Int8Product.after_activation(fc2, calibration[mlp.fc2]),
    )


def _attention(graph: GraphBuilder, module: CLIPAttention, packed: str, bias: torch.Tensor, causal: bool) -> str:
    parts = [f"{packed}.{part}" for part in "qkv"]
    graph.add("Split", packed, axis=2, outputs=parts)
    inputs: list[Operand] = [*parts, bias if bias.any() else ""]
    heads = module.num_heads
    return graph.add(
        "MultiHeadAttention", *inputs, num_heads=heads, unidirectional=int(causal), mask_filter_value=-1e30
    )


def stack(
    graph: GraphBuilder, encoder: CLIPEncoder, terms: Sequence[Operand], calibration: Calibration, *, causal: bool
) -> Sequence[Operand]:
    """Write the layers. They start from the terms whose sum is `hidden_state(0)`, or from that alone.

    Returns the three terms whose sum is the last hidden state, so that the caller can fuse the sum.
    """
    for depth, layer in enumerate(cast("Iterable[CLIPEncoderLayer]", encoder.layers)):
        qkv, out, fc1, fc2 = _products(layer, calibration)
        residual, middle = hidden_state(depth), f"layers.{depth}.middle"
        normed = norm(graph, layer.layer_norm1, terms, output=f"layers.{depth}.norm1", total=residual, reader=qkv)
        attended = _attention(graph, layer.self_attn, qkv.write(graph, normed), qkv.bias, causal)
        terms = out.write(graph, attended), residual, out.bias
        normed = norm(graph, layer.layer_norm2, terms, output=f"layers.{depth}.norm2", total=middle, reader=fc1)
        terms = fc2.write_after(graph, encoder.config.hidden_act, fc1.write(graph, normed), fc1.bias), middle, fc2.bias
    return terms
