"""The server under `wrk`, on the same cores, beside a bare handler that runs the same graph.

`wrk` is a Debian package. The first tables have a tiny encoder, so that they show the server's own cost.
`python -m benchmarks.server cuda` serves CLIP-L from a GPU instead.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import safetensors.torch
import torch

from benchmarks import SCRATCH
from benchmarks.inputs import shallow
from benchmarks.timing import header, race, row, show
from tests.support.models import CLIP_L, pipeline, vectors
from tests.support.servers import encoder_server, free_port, memory_of, wait_for
from ti_loader import Registry
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.serving import Client

NAMES, ROUNDS, SECONDS = 100, 5, 2
SENTENCE = "a photo of <eNAME> on a red car at night, number COUNT"
# Each request gets the next number and the next name. A run starts from the clock, so no earlier run's cache helps.
SCRIPT = """
local count = os.time() % 1000 * 100000
request = function()
  count = count + 1
  local body = string.gsub(string.gsub([==[BODY]==], "COUNT", count), "NAME", count % NAMES)
  return wrk.format("POST", "/encode", nil, body)
end
done = function(summary, latency)
  local e = summary.errors
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e6,
        summary.bytes / summary.requests, e.status + e.connect + e.read + e.write + e.timeout)
end
"""


def load(url, fields, clients):
    """Requests a second, the median latency and the size of a reply."""
    (script := SCRATCH / "load.lua").write_text(SCRIPT.replace("NAMES", str(NAMES)).replace("BODY", json.dumps(fields)))
    command = ["wrk", "-t1", f"-c{clients}", f"-d{SECONDS}s", "--timeout=10s", "-s", script, url]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    *figures, errors = map(float, re.search("RESULT(.*)", printed)[1].split())
    assert not errors, printed
    return figures


def medians(urls, fields, clients):
    """The figures of `load` for each server. They take turns, so that noise falls on all alike."""
    runs = [[load(url, fields, clients) for url in urls] for _ in range(ROUNDS)]
    return [list(map(statistics.median, zip(*own, strict=True))) for own in zip(*runs, strict=True)]


@contextmanager
def bare_server(folder, rows):
    safetensors.torch.save_file(rows, SCRATCH / "vectors")
    port, script = free_port(), Path(__file__).with_name("bare_server.py")
    with subprocess.Popen([sys.executable, "-P", script, folder, SCRATCH / "vectors", str(port)]) as process:
        try:
            wait_for(f"http://127.0.0.1:{port}/health", process)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.kill()


def tiny():
    export(pipeline(full=True), folder := SCRATCH / "tiny")
    every = {f"e{i}": vectors(1 + i % 8, seed=i) for i in range(NAMES)}
    (registry := Registry(SCRATCH / "registry")).publish(every)
    with ExitStack() as stack:
        urls, processes, ready = [], [], []
        for server in (encoder_server(folder, "--registry", registry.location), bare_server(folder, every)):
            start = time.perf_counter()
            url, process = stack.enter_context(server)
            urls, processes, ready = [*urls, url], [*processes, process], [*ready, time.perf_counter() - start]
        header("A new prompt with a reference each time", "ti_loader", "A bare handler", "Ratio")
        ours, bare = (own[0] for own in medians(urls, {"prompt": SENTENCE}, 64))
        row("Requests a second, 64 clients", f"{ours:,.0f}", f"{bare:,.0f}", f"{ours / bare:.2f}")
        ours, bare = (own[1] for own in medians(urls, {"prompt": SENTENCE}, 1))
        row("Median latency, one client", show(ours), show(bare), f"{ours / bare:.2f}")
        row("Ready after", *map(show, ready), "")
        row("Memory", *(f"{memory_of(process) / 1e6:.0f} MB" for process in processes), "")
        header("Larger requests", "Requests a second, 64 clients", "Median latency, one client", "Reply")
        larger = {
            "Ten prompts": {"prompt": [f"{SENTENCE} {number}" for number in range(10)]},
            "One prompt of ten sentences": {"prompt": ", ".join([SENTENCE] * 10)},
            "Weights, and a negative prompt": {
                "prompt": f"({SENTENCE}:1.2), [blue]",
                "negative_prompt": "(<e0>:0.8), dog",
                "syntax": "a1111",
            },
        }
        for label, fields in larger.items():
            report(label, urls[0], fields)


def report(label, url, fields):
    ((rate, _, size),), ((_, latency, _),) = medians([url], fields, 64), medians([url], fields, 1)
    row(label, f"{rate:,.0f}", show(latency), f"{size / 1e3:,.0f} kB")


def real_sizes():
    """With every result cached, the number of layers plays no part."""
    for family, label in (("sd", "SD 1.5"), ("sdxl", "SDXL")):
        export(shallow(family), SCRATCH / family, "float16")
        with encoder_server(SCRATCH / family) as (url, _):
            report(f"{label} in float16, results cached", url, {"prompt": "a red car", "negative_prompt": "blurry"})


def overhead():
    export(pipeline(full=True, size=CLIP_L), SCRATCH / "large")
    (registry := Registry()).publish(vectors(8, 768), "toy")
    local = OnnxPromptEncoder(SCRATCH / "large", cache_size=0)
    local.use_textual_inversion_registry(registry)
    header("CLIP-L, prompt and negative prompt, cache off", "Through the server", "`OnnxPromptEncoder`")
    with encoder_server(SCRATCH / "large", "--cache-size", 0) as (url, _):
        client = Client(url)
        for count in (1, 10):
            prompts = [f"a <toy> number {number}" for number in range(count)]
            times = race({0: lambda: client(prompts, "blurry"), 1: lambda: local(prompts, "blurry")})
            row(f"{count} in a request", *map(show, times.values()))


def gpu_share():
    """The percentage of the last moment in which the GPU was running a kernel."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, check=True, capture_output=True).stdout)


def on_a_gpu():
    export(pipeline(full=True, size=CLIP_L), folder := SCRATCH / "large", "float16")
    Registry().publish({f"e{i}": vectors(1 + i % 8, 768, seed=i) for i in range(NAMES)})
    header("CLIP-L, a new prompt with a reference each time", "Requests a second", "Median latency", "GPU busy")
    for workers, clients in ((1, 1), (1, 64), (4, 256)):
        with encoder_server(folder, "--gpus", 1, "--workers", workers) as (url, _), ThreadPoolExecutor(1) as pool:
            loading, shares = pool.submit(medians, [url], {"prompt": SENTENCE}, clients), []
            while not wait([loading], timeout=0.5).done:
                shares.append(gpu_share())
            ((rate, latency, _),) = loading.result()
        row(
            f"{workers} workers, {clients} clients",
            f"{rate:,.0f}",
            show(latency),
            f"{statistics.median(shares):.0f}%",
        )


if __name__ == "__main__":
    with torch.no_grad():
        for benchmark in [on_a_gpu] if "cuda" in sys.argv else [tiny, real_sizes, overhead]:
            benchmark()
