"""Writes a model repository for NVIDIA's Triton Inference Server."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import TensorProto

from ti_loader.onnx.names import DATA_FILE, MODEL_FILE, hidden_state

MAX_BATCH = 64
OLDEST_RELEASE = "26.06"  # The ONNX Runtime in earlier ones sums in float16, which CLIP's largest activations overflow.
_TYPES = {TensorProto.FLOAT: "TYPE_FP32", TensorProto.FLOAT16: "TYPE_FP16", TensorProto.INT64: "TYPE_INT64"}
_FORMAT_1_SETTINGS = re.compile(
    rb'name: "\w+"\s+backend: "onnxruntime"\s+max_batch_size: 64\s+dynamic_batching {}\s+'
    rb"((in|out)put {.*}\s+)+(instance_group { kind: KIND_CPU }\s+)?"
)


def settings_of(model: str) -> str:
    """The path of a model's Triton settings in the export."""
    return f"triton/{model}/config.pbtxt"


def files_of(models: Collection[str]) -> list[str]:
    """The files of a repository of these models, with the settings last."""
    graphs = [f"triton/{model}/1/{name}" for model in models for name in (MODEL_FILE, DATA_FILE)]
    return graphs + list(map(settings_of, models))


def has_own_settings(folder: Path, model: str) -> bool:
    """Whether a format 1 export, which lists no files, wrote the Triton settings that this model has."""
    path = folder / settings_of(model)
    return path.is_file() and bool(_FORMAT_1_SETTINGS.fullmatch(path.read_bytes()))


def write_model(folder: Path, name: str, source: Path, length: int, left_out: int) -> None:
    """Copy the graph in `source` into the repository, with `input_ids` of a fixed length as its only input.

    Triton batches neither optional nor ragged inputs in a form that the graph could take. It returns every output that
    the settings name, so of the hidden states they name only the one that the pipeline reads, `left_out` from the end.
    """
    model = onnx.load(source / MODEL_FILE, load_external_data=False)
    del model.graph.input[1:]
    graph_file, data_file, settings_file = (folder / path for path in files_of([name]))
    graph_file.parent.mkdir(parents=True)
    onnx.save(model, graph_file)
    shutil.copyfile(source / DATA_FILE, data_file)
    states = list(map(hidden_state, range(sum(node.op_type == "MultiHeadAttention" for node in model.graph.node) + 1)))
    read = states[-1 - left_out] if left_out else None
    outputs = [output for output in model.graph.output if output.name not in states or output.name == read]
    lines = [f"# This needs Triton {OLDEST_RELEASE} or later.", f'name: "{name}"', 'backend: "onnxruntime"']
    lines += [f"max_batch_size: {MAX_BATCH}", "dynamic_batching {}"]
    for field, values in (("input", model.graph.input), ("output", outputs)):
        for value in values:
            tensor = value.type.tensor_type
            dims = [dim.dim_value or length for dim in tensor.shape.dim[1:]]
            lines.append(f'{field} {{ name: "{value.name}" data_type: {_TYPES[tensor.elem_type]} dims: {dims} }}')
    if outputs[0].type.tensor_type.elem_type != TensorProto.FLOAT16:
        lines.append("instance_group { kind: KIND_CPU }")
    settings_file.write_text("\n".join(lines) + "\n")
