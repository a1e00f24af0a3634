"""A load test: two servers on one MinIO registry, 64 clients and 1,000 embeddings.

A third of the way through, an alias moves. At two thirds, MinIO stops. Every reply is compared with PyTorch's
result for the versions that it names. The encoder is tiny, so that the servers are what is measured.
"""

import os
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

from benchmarks import SCRATCH
from benchmarks.timing import header, row, show
from tests.support.models import pipeline, vectors
from tests.support.oracle import assert_same, expected
from tests.support.s3 import Bucket
from tests.support.servers import encoder_server, memory_of, minio_server
from ti_loader import Registry
from ti_loader.errors import UnavailableError
from ti_loader.onnx import export
from ti_loader.serving import Client

NAMES, CLIENTS, REQUESTS = 1000, 64, 8000


def phase(clients, wanted, seed):
    def ask(number):
        name, start = f"e{random.Random(f'{seed} {number}').randrange(NAMES)}", time.perf_counter()
        try:
            reply = clients[number % 2](f"a <{name}> cat", "<style@prod>")
        except UnavailableError:
            return None, "refused with 503"
        seconds, version = time.perf_counter() - start, reply.versions["style@prod"]
        assert reply.versions[name] == 1
        assert_same([reply["prompt_embeds"], reply["negative_prompt_embeds"]], [wanted[name], wanted[version]], 2e-5)
        return seconds, f"with version {version}"

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        results = list(pool.map(ask, range(REQUESTS)))
    cuts = statistics.quantiles([seconds for seconds, _ in results if seconds], n=100)
    outcomes = ", ".join(f"{count:,} {kind}" for kind, count in Counter(kind for _, kind in results).items())
    return f"{REQUESTS / (time.perf_counter() - start):.0f}", show(cuts[49]), show(cuts[98]), outcomes


def load_test():
    export(pipeline(), SCRATCH / "tiny")
    every = {f"e{i}": vectors(1 + i % 16, seed=i) for i in range(NAMES)}
    wanted = {name: expected("a", rows, "cat")[0] for name, rows in every.items()}
    with ExitStack() as s3, ExitStack() as servers:
        os.environ["AWS_ENDPOINT_URL"] = endpoint = s3.enter_context(minio_server())
        registry = Registry(Bucket(endpoint, None).uri)
        registry.publish(every)
        for rows in (vectors(5, seed=-1), vectors(9, seed=-2)):
            wanted[registry.publish(rows, "style")] = expected(rows)[0]
        registry.set_alias("style", "prod", 1)
        options = SCRATCH / "tiny", "--registry", registry.location, "--refresh-seconds", 5
        settings = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
        urls, processes = zip(*(servers.enter_context(encoder_server(*options, **settings)) for _ in "ab"), strict=True)
        events = {
            "Cold start": int,
            "Alias moved": lambda: registry.set_alias("style", "prod", 2),
            "S3 stopped": s3.close,
        }
        header("Phase", "Requests a second", "p50", "p99", "Replies", "Memory of both servers")
        for seed, (label, event) in enumerate(events.items()):
            event()
            row(label, *phase(list(map(Client, urls)), wanted, seed), f"{sum(map(memory_of, processes)) / 1e6:,.0f} MB")


if __name__ == "__main__":
    with torch.no_grad():
        load_test()
