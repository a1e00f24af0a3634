"""Writes the whole graph of CLIP's text model or of its vision model, from a float32 model on the CPU."""

from typing import cast

import torch
from onnx import TensorProto
from torch import nn
from transformers import CLIPTextModelWithProjection, CLIPVisionModel, CLIPVisionModelWithProjection

from ti_loader.onnx.names import LEARNED, MODEL_FILE, PRECISE, hidden_state
from ti_loader.onnx.writing.graph import GraphBuilder
from ti_loader.onnx.writing.layers import Calibration, norm, stack
from ti_loader.onnx.writing.products import affine
from ti_loader.pipeline.text_encoders import Encoder, token_table, trunk

VisionModel = CLIPVisionModel | CLIPVisionModelWithProjection


def _tokens(graph: GraphBuilder, ids: str, table: torch.Tensor, base: int, longest: float | None) -> str:
    """Write the lookup of token ids. Ids from `base` on index the input `learned_vectors`.

    The default of that input is what was loaded at export.
    """
    graph.input(LEARNED, ["rows", table.shape[1]])
    learned = graph.weight(table[base:] if len(table) > base else torch.zeros_like(table[:1]), LEARNED)
    ours = graph.add("Gather", learned, graph.add("Max", graph.add("Sub", ids, base), 0))
    is_word, word_ids = graph.add("Less", ids, base), graph.add("Min", ids, base - 1)
    if longest:
        word_ids = graph.add("Add", word_ids, _zeros_or_error(graph, ours, is_word, longest))
    words = graph.add("Gather", table[:base], word_ids)
    return graph.add("Where", graph.add("Unsqueeze", is_word, [2]), words, ours)


def _zeros_or_error(graph: GraphBuilder, vectors: str, is_word: str, longest: float) -> str:
    """Add nodes that give a zero for each position, or fail if a learned vector is longer than `longest`.

    ONNX has no operator that raises. So a vector that is too long indexes past the end of a list of one zero, and ONNX
    Runtime's error quotes the name of that node. ti_loader itself sends such a window to the float32 graph, and the
    small margin keeps the two from disagreeing about a vector at the limit.
    """
    is_long = graph.add("Greater", graph.add("ReduceL2", vectors, axes=[2], keepdims=0), longest * 1.001)
    index = graph.add("Cast", graph.add("And", is_long, graph.add("Not", is_word)), to=TensorProto.INT64)
    advice = f"An embedding is too long for int8. Run {PRECISE}/{MODEL_FILE}, beside this graph, for this prompt"
    return graph.add("Gather", [0], index, outputs=["zeros"], name=advice)


def text(
    graph: GraphBuilder, encoder: Encoder, base: int, calibration: Calibration, longest: float | None = None
) -> None:
    """Write a text encoder. With `longest`, the graph refuses a learned vector that is longer than that."""
    inner = trunk(encoder)
    width, layers = inner.config.hidden_size, inner.encoder.layers
    ids = graph.input("input_ids", ["batch", "sequence"], TensorProto.INT64)
    tokens = _tokens(graph, ids, token_table(encoder).weight, base, longest)
    every_position = inner.embeddings.position_embedding(inner.embeddings.position_ids)
    positions = graph.add("Slice", every_position, [0], graph.add("Shape", ids, start=1), [1])
    terms = stack(graph, inner.encoder, (tokens, positions), calibration, causal=True)
    last = norm(graph, inner.final_layer_norm, terms, total=hidden_state(len(layers)), output="last_hidden_state")
    graph.output(last, ["batch", "sequence", width])

    # CUDA has ArgMax for floats only, and a node on the CPU would rule out a CUDA graph.
    is_end = graph.add("Cast", graph.add("Equal", ids, inner.eos_token_id), to=TensorProto.FLOAT)
    end = graph.add("Expand", graph.add("Unsqueeze", graph.add("ArgMax", is_end, axis=1), [2]), [1, 1, width])
    pooled = graph.add("Squeeze", graph.add("GatherElements", last, end, axis=1), [1], outputs=["pooler_output"])
    graph.output(pooled, ["batch", width])
    if isinstance(encoder, CLIPTextModelWithProjection):
        _project(graph, pooled, encoder.text_projection, "text_embeds")
    for depth in range(len(layers) + 1):
        graph.output(hidden_state(depth), ["batch", "sequence", width])


def _without_projection(model: VisionModel) -> CLIPVisionModel:
    return model.vision_model if isinstance(model, CLIPVisionModelWithProjection) else model


def image_shape(model: VisionModel) -> list[int]:
    """The channels, the height and the width of the images that the model takes."""
    embeddings = _without_projection(model).embeddings
    side = cast(int, embeddings.image_size)  # The config's type allows a pair, which the model cannot take.
    return [embeddings.patch_embedding.in_channels, side, side]


def vision(graph: GraphBuilder, model: VisionModel, calibration: Calibration) -> None:
    """Write an image encoder."""
    inner = _without_projection(model)
    config, embeddings = inner.config, inner.embeddings
    pixels = graph.input("pixel_values", ["batch", *image_shape(model)])
    patches = graph.add("Conv", pixels, embeddings.patch_embedding.weight, strides=[config.patch_size] * 2)
    patches = graph.add("Transpose", graph.add("Reshape", patches, [0, 0, -1]), perm=[0, 2, 1])
    positions = embeddings.position_embedding(embeddings.position_ids).clone()
    positions[0, 0] += embeddings.class_embedding  # The class token is a position whose patch is zero.
    terms = graph.add("Pad", patches, [0, 1, 0, 0, 0, 0]), positions
    first = norm(graph, inner.pre_layrnorm, terms, output=hidden_state(0))
    value, residual, bias = stack(graph, inner.encoder, [first], calibration, causal=False)
    last = graph.add("Add", graph.add("Add", value, bias), residual, outputs=["last_hidden_state"])
    graph.output(last, ["batch", embeddings.num_positions, config.hidden_size])
    pooled = norm(graph, inner.post_layernorm, [graph.add("Gather", last, 0, axis=1)], output="pooler_output")
    graph.output(pooled, ["batch", config.hidden_size])
    if isinstance(model, CLIPVisionModelWithProjection):
        _project(graph, pooled, model.visual_projection, "image_embeds")


def _project(graph: GraphBuilder, pooled: str, module: nn.Linear, name: str) -> None:
    graph.output(graph.add("MatMul", pooled, affine(module)[0], outputs=[name]), ["batch", module.out_features])
