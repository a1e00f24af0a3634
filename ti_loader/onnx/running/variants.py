"""Makes variants of an exported graph: with fewer layers, with an attention mask, or with plain normalisation.

They share the graph's data file, so they cost no second export.
"""

from collections.abc import Sequence
from copy import deepcopy

import onnx
from onnx import TensorProto, helper

from ti_loader.onnx.names import hidden_state

MASK = "attention_mask"


def depth_for(names: Sequence[str], outputs: Sequence[str]) -> int | None:
    """How many layers the named outputs need, or None for all."""
    depths = {hidden_state(depth): depth for depth in range(len(outputs)) if hidden_state(depth + 1) in outputs}
    return max(map(depths.__getitem__, names)) if all(name in depths for name in names) else None


def edited(model: onnx.ModelProto, *, depth: int | None, masked: bool) -> onnx.ModelProto:
    """The graph cut after `depth` layers, and if `masked` with an int32 `attention_mask` input."""
    model = deepcopy(model)
    graph = model.graph
    if depth is not None:
        last = next(index for index, node in enumerate(graph.node) if hidden_state(depth) in node.output)
        del graph.node[last + 1 :]
        used = {name for node in graph.node for name in (*node.input, *node.output)}
        for items in (graph.initializer, graph.output):
            for item in [item for item in items if item.name not in used]:
                items.remove(item)
    if masked:
        graph.input.append(helper.make_tensor_value_info(MASK, TensorProto.INT32, ["batch", "sequence"]))
        for node in graph.node:
            if node.op_type == "MultiHeadAttention":
                node.input.append(MASK)
    return model


def with_plain_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph with each `SkipLayerNormalization` as sums and a `LayerNormalization`, which the CPU runs faster."""
    result = deepcopy(model)
    del result.graph.node[:]
    for node in model.graph.node:
        if node.op_type != "SkipLayerNormalization":
            result.graph.node.append(node)
            continue
        (value, residual, gain, shift, *bias), total = node.input, node.output[3] or f"{node.name}.total"
        if bias:
            result.graph.node.append(helper.make_node("Add", [value, *bias], [value := f"{node.name}.biased"]))
        result.graph.node.append(helper.make_node("Add", [value, residual], [total]))
        norm = helper.make_node("LayerNormalization", [total, gain, shift], node.output[:1])
        norm.attribute.extend(node.attribute)
        result.graph.node.append(norm)
    return result
