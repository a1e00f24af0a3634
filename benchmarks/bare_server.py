"""The least that a server on an SD 1.x export can do, as the measure for ours. Its arguments: EXPORT VECTORS PORT.

Starlette, one thread for the session and a list for its queue. It has no limits, keys, metrics, registry, weights or
long prompts. Like ours, it encodes the empty negative prompt only once.
"""

import asyncio
import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.numpy
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from tokenizers import Tokenizer

export, vectors, port = Path(sys.argv[1]), safetensors.numpy.load_file(sys.argv[2]), int(sys.argv[3])
base = json.loads((export / "manifest.json").read_text())["models"]["text_encoder"]["base"]
tokenizer = Tokenizer.from_file(str(export / "tokenizer" / "tokenizer.json"))
start, end = tokenizer.encode("").ids
options = onnxruntime.SessionOptions()
options.log_severity_level, options.intra_op_num_threads = 3, 1  # More threads are slower on a tiny encoder.
session = onnxruntime.InferenceSession(export / "text_encoder" / "model.onnx", options)
(negative,) = session.run(["last_hidden_state"], {"input_ids": np.array([[start] + [end] * 76])})
waiting, has_work = [], threading.Event()


def encode_batches():
    while has_work.wait():
        has_work.clear()
        while batch := waiting[:64]:
            del waiting[: len(batch)]
            ids, learned = np.array([job[0] for job in batch]), np.concatenate([job[1] for job in batch])
            ids[ids == base] = np.arange(base, base + len(learned))
            (states,) = session.run(["last_hidden_state"], {"input_ids": ids, "learned_vectors": learned})
            batch[0][2].get_loop().call_soon_threadsafe(hand_over, batch, states)


def hand_over(batch, states):
    for (_, _, done), own in zip(batch, states, strict=True):
        done.set_result(own[None])


async def encode(request):
    before, name, after = re.split("<(.*)>", (await request.json())["prompt"])
    first, last = (found.ids for found in tokenizer.encode_batch_fast([before, after], add_special_tokens=False))
    ids = [start, *first, *[base] * len(vectors[name]), *last]
    waiting.append((ids + [end] * (77 - len(ids)), vectors[name], done := asyncio.get_running_loop().create_future()))
    has_work.set()
    return Response(safetensors.numpy.save({"prompt_embeds": await done, "negative_prompt_embeds": negative}))


threading.Thread(target=encode_batches, daemon=True).start()
app = Starlette(routes=[Route("/encode", encode, methods=["POST"]), Route("/health", lambda _: Response("ok"))])
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
