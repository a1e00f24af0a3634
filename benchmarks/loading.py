"""Loading, swapping and tokenising, beside diffusers' loader."""

import random
import re
import statistics
from pathlib import Path

import safetensors.torch

from benchmarks.inputs import PROMPT, files, shallow
from benchmarks.timing import header, median, once, race, row, show, versus
from ti_loader import attach
from ti_loader.pipeline.reading import readers_for
from ti_loader.pipeline.slots import require_slots
from ti_loader.prompts.calls import POSITIVE, plan_call

PADDED = {"padding": "max_length", "max_length": 77, "truncation": True, "return_tensors": "pt"}


def first_load(sources, family="sd"):
    """The median of five, each into a new pipeline, so that growing the table is counted."""
    times = []
    for _ in range(5):
        pipe = attach(shallow(family))
        times.append(once(lambda: pipe.load_textual_inversion_embeddings(sources)))
    return statistics.median(times), pipe


def swap(load, unload, source):
    return lambda: (load(source), unload("<e1000>"))


def tokenise(pipe):
    return lambda: pipe.tokenizer(pipe.maybe_convert_prompt(PROMPT, pipe.tokenizer), **PADDED)


def scope(pipe, sources):
    def work():
        with pipe.textual_inversion_scope(sources):
            pass

    return median(work, repeat=200)


def tenant(pipe, source):
    return median(lambda: pipe.with_textual_inversions(source), repeat=200)


def planning(pipe):
    """Each prompt's words are drawn anew, from 2,000 that recur as in real prompts, or from the whole vocabulary."""
    words = sorted(word[:-4] for word in pipe.tokenizer.get_vocab() if re.fullmatch("[a-z]+</w>", word))
    slots, draw = require_slots(pipe), random.Random(0)

    def plan(prompt):
        return plan_call(slots[0].recipe, readers_for(slots, [prompt], {}), {POSITIVE: [[prompt]]})

    header("A prompt of 40 words, 10,000 loaded", "Planning", "`explain_prompt`", "Plain CLIP's tokenising")
    plain = shallow().tokenizer
    for label, pool in (("Words that recur", draw.sample(words, 2000)), ("Any words", words)):
        prompts = [" ".join(draw.sample(pool, 39)) + " <e0>" for _ in range(3 * 700)]
        runners = {work: lambda work=work: work(prompts.pop()) for work in (plan, pipe.explain_prompt, plain.encode)}
        row(label, *map(show, race(runners, repeat=500, warm=200).values()))


def main():
    header("Work", "ti_loader", "diffusers", "Times faster")
    for layout, name in (("pt", "A1111 torch"), ("safetensors", "safetensors")):
        *paths, extra = files(1001, layout)
        (ours, pipe), stock = first_load(paths), shallow()
        versus(f"Load 1,000 {name} files in one call", ours, once(lambda: stock.load_textual_inversion(paths)))
        ours = swap(pipe.load_textual_inversion_embeddings, pipe.unload_textual_inversion_embeddings, extra)
        peer = swap(stock.load_textual_inversion, stock.unload_textual_inversion, extra)
        if layout == "safetensors":  # Before a stock unload, which changes its tokenizer.
            versus("Tokenise, 1,000 loaded", median(tokenise(pipe), repeat=200), median(tokenise(stock), repeat=3))
        versus(f"Load and unload one {name} file, 1,000 loaded", median(ours, repeat=200), once(peer))
    times = []
    for _ in range(5):
        pipe.unload_textual_inversion_embeddings()
        times.append(once(lambda: pipe.load_textual_inversion_embeddings(paths)))
    versus("Load 1,000 safetensors files, once the table has grown", statistics.median(times))
    stock = shallow()
    versus("Load the first file", first_load(extra)[0], once(lambda: stock.load_textual_inversion(extra)))
    versus("Enter and leave a scope with one file", scope(pipe, extra))

    paths, stock = files(100, "xl.safetensors"), shallow("sdxl")

    def stock_xl():
        parts, tokens = [safetensors.torch.load_file(path) for path in paths], [f"<e{i}>" for i in range(len(paths))]
        stock.load_textual_inversion([part["clip_l"] for part in parts], tokens)
        stock.load_textual_inversion([p["clip_g"] for p in parts], tokens, stock.tokenizer_2, stock.text_encoder_2)

    versus("Load 100 SDXL files", first_load(paths, "sdxl")[0], once(stock_xl))
    seconds, crowded = first_load(Path(files(10_000)[0]).parent)
    versus("Load a folder of 10,000", seconds)
    versus("Make and drop a tenant's pipeline with one file, 10,000 loaded", tenant(crowded, extra))
    planning(crowded)

    header("Tokenise one prompt", "Time", "Times plain CLIP's")
    plain = shallow().tokenizer
    runners = {"Plain CLIP": lambda: plain(PROMPT, **PADDED), "1,000 loaded": tokenise(pipe)}
    times = race(runners | {"10,000 loaded": tokenise(crowded)}, repeat=2000)
    for name, seconds in times.items():
        row(name, show(seconds), f"{seconds / times['Plain CLIP']:.2f}")


if __name__ == "__main__":
    main()
