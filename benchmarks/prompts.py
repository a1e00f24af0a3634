"""Weighted prompts beside compel and sd_embed, and swapping T5 vectors.

sd_embed is not on PyPI. It takes part if it has been installed from its repository.
"""

import copy
import importlib.util
import itertools
import random
from functools import partial
from types import SimpleNamespace

import torch
import transformers
from compel import CompelForSD

from benchmarks.encoder import HAS_BFLOAT16, twin
from benchmarks.timing import header, heats, median, once, row, show, versus
from tests.support import models
from ti_loader import attach

WORDS = [
    "harbour",
    "night",
    "storm",
    "cliff",
    "lamp",
    "mist",
    "forest",
    "river",
    "stone",
    "tower",
    "cloud",
    "glass",
    "copper",
    "winter",
    "garden",
]


def prompts(tokens, seed):
    """The same words for ti_loader with and without weights, and in compel's syntax. A phrase is five tokens."""
    draw = random.Random(seed)
    phrases = [(" ".join(draw.sample(WORDS, 4)), draw.choice([1, 1, 1.2, 1.4])) for _ in range(tokens // 5)]
    forms = {"weighted": "({}:{})", "unweighted": "{}", "compel": "({}){}"}
    return {
        name: ", ".join(words if weight == 1 else form.format(words, weight) for words, weight in phrases)
        for name, form in forms.items()
    }


def runners(stock, pipes, tokens):
    """Each call gets a new prompt and a new negative prompt of 30 tokens, so no cache of results helps."""
    seeds = itertools.count()

    def texts(form):
        return [prompts(size, next(seeds))[form] for size in (tokens, 30)]

    def ours(pipe, syntax, form):
        prompt, negative = texts(form)
        pipe.use_prompt_syntax(syntax)
        pipe.encode_prompt(prompt, "cpu", 1, True, negative)

    work = {
        (name, f"{syntax}, {form}"): partial(ours, pipe, syntax, form)
        for name, pipe in pipes.items()
        for syntax in ("a1111", "comfy")
        for form in ("weighted", "unweighted")
    }
    peers = {"float32": twin(stock)} | ({"bfloat16": copy.deepcopy(stock).to(torch.bfloat16)} if HAS_BFLOAT16 else {})
    for name, peer in peers.items():
        work[f"compel, {name}", ""] = partial(lambda compel: compel(*texts("compel")), CompelForSD(peer))
        if importlib.util.find_spec("sd_embed"):
            from sd_embed.embedding_funcs import get_weighted_text_embeddings_sd15 as sd_embed

            # sd_embed reads the layers through `text_model`, which transformers 5 removed.
            vars(peer.text_encoder)["text_model"] = SimpleNamespace(encoder=peer.text_encoder.encoder)
            work[f"sd_embed, {name}", ""] = partial(lambda pipe: sd_embed(pipe, *texts("weighted")), peer)
    return work


@torch.no_grad()
def weighted():
    stock = models.pipeline(full=True, size=models.CLIP_L)
    pipes = {f"ti_loader, {name}": attach(twin(stock)) for name in ("PyTorch", "ONNX float32", "ONNX int8")}
    for dtype in ("float32", "int8"):
        pipes[f"ti_loader, ONNX {dtype}"].enable_onnx_text_encoder(dtype=dtype)
    columns = [heats(runners(stock, pipes, 150), rounds=5, repeat=3, warm=1)]
    columns.append(heats(runners(stock, pipes, 1500), rounds=3, repeat=1, warm=0))
    header("CLIP-L, a prompt and a negative", "Prompt", "150 tokens", "1,500 tokens")
    for name in columns[0]:
        row(*name, *(show(column[name]) for column in columns))


def t5_swap():
    """T5-XXL's token table, with one narrow layer."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁")] + [(f"▁w{i}", -1.0) for i in range(32096)]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512)
    config = transformers.T5Config(vocab_size=32128, d_model=4096, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    parts = {"tokenizer_2": tokenizer, "text_encoder_2": transformers.T5EncoderModel(config).bfloat16()}
    pipe = attach(models.pipeline("flux", **parts))

    def swap(rows):
        pipe.add_textual_inversion_embedding("<x>", rows)
        pipe.unload_textual_inversion_embeddings("<x>")

    header("T5-XXL's table in bfloat16", "ti_loader", "diffusers", "Times faster")
    versus("The first swap, which grows the table", once(partial(swap, models.vectors(8, 4096))))
    for count in (8, 78, 230):
        rows, stock = models.vectors(count, 4096), models.pipeline("flux")
        encoder, own = transformers.T5EncoderModel(config).bfloat16(), transformers.T5Tokenizer(vocab=pieces)
        peer = once(lambda: stock.load_textual_inversion(rows, "<x>", own, encoder))
        versus(f"Load and unload {count} vectors; diffusers only loads", median(partial(swap, rows), repeat=200), peer)


if __name__ == "__main__":
    weighted()
    t5_swap()
