"""Writes one graph to a folder, and measures it against the PyTorch model that it was written from."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from torch import nn

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx import weights
from ti_loader.onnx.accuracy import BOUNDS, relative_error
from ti_loader.onnx.manifest import ModelRecord
from ti_loader.onnx.names import DATA_FILE, MODEL_FILE, hidden_state
from ti_loader.onnx.running.devices import Device
from ti_loader.onnx.running.session import GraphSession
from ti_loader.onnx.writing.graph import FUSED, GraphBuilder
from ti_loader.pipeline import changes


class ExpectedOutputs(NamedTuple):
    """Some inputs, and what the PyTorch model of the named class gave for them, under the graph's names."""

    class_name: str
    inputs: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]


def require_exportable(model: nn.Module) -> None:
    """Refuse a model whose weights are offloaded, or whose results depend on code that no hash of them covers."""
    weights.require_weights(model)
    if name := changes.hooked_module(model):
        raise BadValueError(
            f"{name.replace('text_encoder', type(model).__name__, 1)} has a forward hook or a patched forward method, "
            "which an ONNX export cannot hold. Remove it before exporting or enabling ONNX."
        )


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Compute on the CPU, with no gradients and no autocast, whatever the caller has set."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def run_reference(model: nn.Module, inputs: dict[str, torch.Tensor]) -> ExpectedOutputs:
    """Run the model. A projection model does not return its pooled vector, so a hook takes that from the inner one."""
    inner = getattr(model, "text_model", None) or getattr(model, "vision_model", None)
    found: dict[str, torch.Tensor] = {}
    with (inner if isinstance(inner, nn.Module) else model).register_forward_hook(lambda _, __, out: found.update(out)):
        found.update(model(**inputs, output_hidden_states=True, return_dict=True))
    found |= {hidden_state(depth): value for depth, value in enumerate(found.pop("hidden_states"))}
    if not all(value.isfinite().all() for value in found.values()):
        raise BadValueError(
            f"This {type(model).__name__} gives NaN or infinity in PyTorch, so nothing was written. Check its weights, "
            "its LoRAs and the loaded embeddings."
        )
    return ExpectedOutputs(type(model).__name__, inputs, found)


def write_checked(
    folder: Path, dtype: str, build: Callable[[GraphBuilder], None], reference: ExpectedOutputs
) -> ModelRecord:
    """Write the graph that `build` makes. Raises if it is further from the reference than its dtype's bound."""
    with (folder / DATA_FILE).open("wb") as data:
        graph = GraphBuilder(data, dtype)
        build(graph)
    proto = graph.model()
    onnx.save(proto, folder / MODEL_FILE)
    session = GraphSession(proto, (folder / DATA_FILE).read_bytes(), Device("cpu", threads=torch.get_num_threads()))
    error = relative_error(session.run(reference.inputs, list(session.shapes)), reference.outputs)
    if error > BOUNDS[dtype]:
        way_out = "Undo any changes to the model's modules." if dtype == "float32" else "Export as float32."
        raise TILoaderError(
            f"The {dtype} export of this {reference.class_name} differs from PyTorch by {error:.2g}, and the bound is "
            f"{BOUNDS[dtype]:g}. Nothing was written. {way_out}"
        )
    counts = Counter(node.op_type for node in proto.graph.node)
    return ModelRecord({name: counts[name] for name in FUSED if counts[name]}, error)
