"""OpenVINO as a peer on the CPU. Install it with `pip install --no-deps openvino`, which leaves out its telemetry."""

import warnings

import torch

try:
    import openvino
except ModuleNotFoundError:
    openvino = None


class Outputs(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids):
        return self.encoder(input_ids)[:2]


def traced(encoder, path):
    """Write the encoder with PyTorch's own exporter."""
    path.parent.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["input_ids"], "dynamic_axes": {"input_ids": {0: "batch"}}}
        ids = torch.ones(2, 77, dtype=torch.int64)
        torch.onnx.export(Outputs(encoder).eval(), (ids,), str(path), dynamo=False, **names)


def precisions():
    """Those that OpenVINO has here. It says why one is missing."""
    if openvino is None:
        print(f"\nOpenVINO is left out. {__doc__.partition('. ')[2]}")
        return {}
    if "BF16" not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        print("\nThis CPU has no bfloat16, so OpenVINO runs in float32 alone.")
        return {"float32": "f32"}
    return {"float32": "f32", "bfloat16": "bf16"}


def runners(path, batch, hints):
    """For each precision, a function from ids to the last states. Each is compiled for this one shape."""

    def compiled(hint):
        model = (core := openvino.Core()).read_model(path)
        model.reshape([batch, 77])
        settings = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY"}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda ids: [torch.from_numpy(request.infer([ids.numpy()])[0])]

    return {f"OpenVINO {name}": compiled(hint) for name, hint in hints.items()}
