"""The ONNX encoder beside its peers, with the result cache off: `python -m benchmarks.encoder [cuda] [CLIP-L|bigG]`."""

import copy
import sys
import time
from functools import partial

import onnx
import onnxruntime as ort
import torch
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks import SCRATCH, vino
from benchmarks.inputs import PROMPT, files
from benchmarks.timing import apart, header, heats, median, once, row, show, versus
from tests.support import models
from ti_loader import attach
from ti_loader.onnx import export

DEVICE = "cuda" if "cuda" in sys.argv else "cpu"
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
SIZES = {"CLIP-L": models.CLIP_L, "bigG": models.BIG_G}
# On any other CPU it is several times slower than float32, and so is no peer's best.
HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
BATCHES = (1, 2, 8, 64)


def finished(work, *arguments):
    """The function, made to wait for the device."""
    return lambda: (work(*arguments), getattr(torch, DEVICE).synchronize())


def matrix_rate():
    """Operations a second in one large product, by the faster of PyTorch and, on the CPU, ONNX Runtime."""
    side = 8192 if DEVICE == "cuda" else 1536
    square = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    runners = {"torch": finished(torch.mm, square, square)}
    if DEVICE == "cpu":
        text = '<ir_version: 8, opset_import: ["" : 17]> g (float[N, N] x) => (float[N, N] y) { y = MatMul(x, w) }'
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(square.numpy(), "w"))
        runners["onnx"] = partial(ort.InferenceSession(model.SerializeToString()).run, None, {"x": square.numpy()})
    return 2 * side**3 / min(median(work, repeat=21) for work in runners.values())


def usual_export(name, path):
    """The seconds that PyTorch's exporter takes."""
    encoder = models.pipeline(full=True, size=SIZES[name]).text_encoder
    return once(lambda: vino.traced(encoder, path))


def usual_optimizing(name, path):
    """ONNX Runtime's optimizer, on that export. Returns the seconds and the fused attention nodes."""
    size, start = SIZES[name], time.perf_counter()
    model = optimize_model(str(path), "clip", size["num_attention_heads"], size["hidden_size"], opt_level=0)
    if DEVICE == "cuda":
        model.convert_float_to_float16(keep_io_types=False)
    model.save_model_to_file(str(path.with_stem("optimized")), use_external_data_format=True)
    return time.perf_counter() - start, sum("Attention" in node.op_type for node in model.nodes())


def usual_session(path):
    session = ort.InferenceSession(path, providers=[f"{DEVICE.upper()}ExecutionProvider"])

    def run(ids):
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", ids.cpu().numpy())
        for output in session.get_outputs():
            binding.bind_output(output.name, DEVICE)
        session.run_with_iobinding(binding)

    return run


def twin(pipe):
    """Another pipeline on the same weights in memory."""
    return copy.deepcopy(pipe, {id(weight): weight for weight in pipe.text_encoder.parameters()})


def contenders(name):
    (folder := SCRATCH / name).mkdir()
    # Each step holds many times the model's size in memory. In one process, bigG's would not fit into 24 GB.
    exporting = apart(usual_export, name, folder / "usual" / "model.onnx")
    optimizing, nodes = apart(usual_optimizing, name, folder / "usual" / "model.onnx")
    stock, pipes, fused, seconds = models.pipeline(full=True, size=SIZES[name]), {}, {}, {}
    for dtype in ("float16",) if DEVICE == "cuda" else ("float32", "int8"):
        pipes[dtype] = attach(twin(stock))
        seconds[dtype] = once(lambda: fused.update({dtype: export(pipes[dtype], folder / dtype, dtype)}))
    header(f"Export {name}", "Time", "Fused attention nodes", "Error")
    row("PyTorch export and optimizer", show(exporting + optimizing), nodes, "")
    for dtype, pipe in pipes.items():
        model = fused[dtype].models["text_encoder"]
        row(
            f"ti_loader {dtype}, check included",
            show(seconds[dtype]),
            model.fused["MultiHeadAttention"],
            f"{model.error:.1e}",
        )
        pipe.to(DEVICE, DTYPE).enable_onnx_text_encoder(folder / dtype, cache_size=0)
    encoder = stock.to(DEVICE, DTYPE).text_encoder
    runners = {f"ti_loader {dtype}": pipe.text_encoder for dtype, pipe in pipes.items()}
    runners |= {"PyTorch": encoder, "PyTorch export and optimizer": usual_session(folder / "usual" / "optimized.onnx")}
    if DEVICE == "cuda":
        runners["torch.compile"] = torch.compile(encoder, mode="reduce-overhead", dynamic=False)
    elif HAS_BFLOAT16:
        runners["PyTorch bfloat16"] = copy.deepcopy(encoder).bfloat16()
    return stock, pipes, runners


def whole_requests(stock, pipes):
    (path,) = files(1)

    def encode(pipe):
        pipe.encode_prompt(PROMPT, DEVICE, 1, True, "blurry, low quality")

    def ours(pipe):
        with pipe.textual_inversion_scope(path):
            encode(pipe)

    def peer():
        stock.load_textual_inversion(path)
        encode(stock)
        stock.unload_textual_inversion()

    times = heats(
        {dtype: finished(ours, pipe) for dtype, pipe in pipes.items()} | {"peer": finished(peer)},
        rounds=3,
        repeat=3,
        warm=1,
    )
    header("A whole request", "ti_loader", "diffusers", "Times faster")
    for dtype in pipes:
        versus(dtype, times[dtype], times["peer"])


@torch.no_grad()
def compare(name):
    stock, pipes, runners = contenders(name)
    size, rate, columns = SIZES[name], matrix_rate(), {}
    operations = 2 * 77 * size["num_hidden_layers"] * 12 * size["hidden_size"] ** 2
    hints = vino.precisions() if DEVICE == "cpu" else {}
    for batch in BATCHES:
        ids = torch.randint(49406, (batch, 77), device=DEVICE)
        ids[:, -1] = 49407
        repeat = 30 if DEVICE == "cuda" else max(1, int(min(7, 4e11 / (operations * batch))))
        peers = vino.runners(SCRATCH / name / "usual" / "model.onnx", batch, hints)
        work = {label: finished(run, ids) for label, run in (runners | peers).items()}
        rounds = 1 if DEVICE == "cpu" and operations * batch > 2e12 else 5
        columns[batch] = heats(work, rounds=rounds, repeat=repeat, warm=3 if DEVICE == "cuda" else min(1, repeat - 1))
        del peers, work  # Each holds a copy of the weights.
        columns[batch][f"The products alone, at {rate / 1e9:,.0f} GFLOP/s"] = operations * batch / rate
    header(f"{name} on {DEVICE}", *(f"Batch {batch}" for batch in BATCHES))
    for label in columns[1]:
        row(label, *(show(columns[batch][label]) for batch in BATCHES))
    if name == "CLIP-L":
        whole_requests(stock, pipes)


if __name__ == "__main__":
    for name in [name for name in SIZES if name in sys.argv] or SIZES:
        apart(compare, name)
