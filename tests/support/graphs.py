"""Looking at an export with ONNX and ONNX Runtime alone."""

from collections import Counter

import onnx
import onnxruntime as ort
import torch


def plain(path, **inputs):
    """The outputs that ONNX Runtime alone gives."""
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    values = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return {output.name: torch.tensor(value) for output, value in zip(session.get_outputs(), values, strict=True)}


def operators(path):
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def error(found, wanted):
    return ((found.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).square().mean().sqrt()
