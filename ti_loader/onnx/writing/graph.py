"""Builds an ONNX graph node by node. Weights go straight to a data file, so a model may pass 2 GB."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from ti_loader.errors import BadValueError
from ti_loader.onnx.names import DATA_FILE, SUMS_FIT

FUSED = ("MultiHeadAttention", "SkipLayerNormalization", "QuickGelu", "BiasGelu", "FastGelu")
_CONTRIB = (*FUSED, "MatMulIntegerToFloat")
_GELUS = {"gelu": "BiasGelu", "gelu_new": "FastGelu", "gelu_pytorch_tanh": "FastGelu", "quick_gelu": "QuickGelu"}
_ALIGNMENT = 4096  # ONNX Runtime maps weights into memory.

Operand = str | torch.Tensor | float | Sequence[int]  # The name of a value in the graph, or a constant.


def _tensor(constant: torch.Tensor | float | Sequence[int]) -> torch.Tensor:
    """A Python float becomes float32, whatever default dtype the caller has set."""
    return torch.as_tensor(constant, dtype=torch.float32 if isinstance(constant, float) else None)


class GraphBuilder:
    """A graph that is being written. Its values are known by their names, which `add` takes and returns.

    Args:
        data: The open data file, which receives the weights.
        dtype: The export's dtype. An int8 graph has float32 for its floating-point values.
    """

    def __init__(self, data: BinaryIO, dtype: str) -> None:
        self.data = data
        self.float = torch.float16 if dtype == "float16" else torch.float32
        self.float_type = TensorProto.FLOAT16 if dtype == "float16" else TensorProto.FLOAT
        self.proto = helper.make_graph([], "clip", [], [])

    def weight(self, value: torch.Tensor, name: str | None = None) -> str:
        """Add a constant and return its name. Floating-point values are cast to the graph's type."""
        name = name or f"weight.{len(self.proto.initializer)}"
        array = value.detach().to(self.float if value.is_floating_point() else value.dtype).contiguous().numpy()
        if array.nbytes < 1024:  # Shape inference reads small constants from the graph itself.
            self.proto.initializer.append(numpy_helper.from_array(array, name))
            return name
        self.data.write(bytes(-self.data.tell() % _ALIGNMENT))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = self.proto.initializer.add(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, text in {"location": DATA_FILE, "offset": self.data.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(text))
        self.data.write(array.view(np.uint8).data)
        return name

    def add(
        self, operator: str, *inputs: Operand, outputs: Sequence[str] = (), name: str = "", **attributes: Any
    ) -> str:
        """Add a node and return its first output. Tensors, numbers and lists among the inputs become constants."""
        name = name or f"{operator}.{len(self.proto.node)}"
        values = [value if isinstance(value, str) else self.weight(_tensor(value)) for value in inputs]
        domain = "com.microsoft" if operator in _CONTRIB else ""
        self.proto.node.append(helper.make_node(operator, values, outputs or [name], name, domain=domain, **attributes))
        return outputs[0] if outputs else name

    def activation(self, name: str, value: str, bias: torch.Tensor) -> str:
        """Add the activation, named as in transformers, of `value + bias`."""
        if name not in _GELUS:
            raise BadValueError(f"The activation {name!r} has no fused form. The export takes {', '.join(_GELUS)}.")
        if name == "quick_gelu":
            return self.add("QuickGelu", self.add("Add", value, bias) if bias.any() else value, alpha=1.702)
        return self.add(_GELUS[name], value, bias)

    def input(self, name: str, shape: Sequence[int | str], kind: int | None = None) -> str:
        """Declare an input and return its name. `kind` is its ONNX type, by default the graph's float type."""
        self.proto.input.append(helper.make_tensor_value_info(name, kind or self.float_type, shape))
        return name

    def output(self, name: str, shape: Sequence[int | str]) -> None:
        self.proto.output.append(helper.make_tensor_value_info(name, self.float_type, shape))

    def model(self) -> onnx.ModelProto:
        """Return the finished graph as a model."""
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self.proto, opset_imports=opsets, ir_version=8, producer_name="ti_loader")
        helper.set_model_props(model, {SUMS_FIT: "true"})
        return model
