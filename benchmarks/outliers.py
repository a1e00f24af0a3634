"""Each dtype's error and speed on trained weights with huge activations. It downloads GPT-2.

GPT-2 has CLIP-L's shape, a causal transformer of 12 layers and width 768, so its weights fit CLIP's classes.
"""

from functools import partial

import torch
from transformers import GPT2Model

from benchmarks import SCRATCH, vino
from benchmarks.encoder import twin
from benchmarks.timing import header, heats, row, show
from tests.support.graphs import error
from tests.support.models import CLIP_L, pipeline
from ti_loader import attach
from ti_loader.onnx import export

PROMPTS = [  # None is among those on which an export measures itself.
    "a bowl of ramen on a steel counter, steam rising, overhead view",
    "isometric drawing of a tiny library inside a hollow tree, warm lamps, ladders, a sleeping owl, pastel palette",
    "lowres, bad anatomy, watermark, jpeg artifacts",
    "astronaut",
    "aerial photograph of terraced rice fields at dawn, mist in the valleys, farmers in straw hats walking along the "
    "ridges, water reflecting a pink sky, long shadows, medium format film, fine grain, published in 1987",
    "cyberpunk samurai, rain, 4k wallpaper",
]


@torch.no_grad()
def trained_pipeline():
    gpt, pipe = (
        GPT2Model.from_pretrained("openai-community/gpt2"),
        pipeline(full=True, size=CLIP_L | {"hidden_act": "gelu_new"}),
    )
    clip = pipe.text_encoder
    clip.embeddings.token_embedding.weight.copy_(gpt.wte.weight[:49408])
    clip.embeddings.position_embedding.weight.copy_(gpt.wpe.weight[:77])
    clip.final_layer_norm = gpt.ln_f
    for ours, theirs in zip(clip.encoder.layers, gpt.h, strict=True):
        ours.layer_norm1, ours.layer_norm2, attention = theirs.ln_1, theirs.ln_2, ours.self_attn
        for source, linears in {
            theirs.attn.c_attn: (attention.q_proj, attention.k_proj, attention.v_proj),
            theirs.attn.c_proj: [attention.out_proj],
            theirs.mlp.c_fc: [ours.mlp.fc1],
            theirs.mlp.c_proj: [ours.mlp.fc2],
        }.items():
            for linear, weight, bias in zip(
                linears, source.weight.T.chunk(len(linears)), source.bias.chunk(len(linears)), strict=True
            ):
                linear.load_state_dict({"weight": weight, "bias": bias})
    return pipe


def worst_error(found, wanted):
    return max(error(value.clone(), reference) for value, reference in zip(found, wanted, strict=True))


def with_large_embeddings(pipes, plain):
    """The last states' errors for random embeddings that are many times as long as the model's own rows."""
    size, generator = plain.text_encoder.get_input_embeddings().weight[:49408].std(), torch.Generator().manual_seed(1)

    def states(pipe, vectors):
        with pipe.textual_inversion_scope({"<large>": vectors}):
            return pipe.encode_prompt("a photo of <large> on a beach", "cpu", 1, False)[0]

    header("Times a row's length", *(f"{dtype}: median, worst of 24" for dtype in pipes))
    for times in (1, 10, 100, 1000):
        drawn = [torch.randn(count, 768, generator=generator) * size * times for count in (1, 2, 4, 8) * 6]
        wanted = [states(plain, vectors) for vectors in drawn]
        errors = [
            torch.stack(list(map(error, map(partial(states, pipe), drawn), wanted, strict=True)))
            for pipe in pipes.values()
        ]
        row(f"{times:,}", *(f"{found.median():.1e}, {found.max():.1e}" for found in errors))


@torch.no_grad()
def main():
    plain = attach(trained_pipeline())
    ids = plain.tokenizer(PROMPTS, padding="max_length", return_tensors="pt").input_ids
    wanted = plain.text_encoder(ids, output_hidden_states=True)
    pipes, runners, worst = {}, {}, {}
    for dtype in ("float32", "float16", "int8"):
        export(pipe := attach(twin(plain)), SCRATCH / dtype, dtype)
        pipe.enable_onnx_text_encoder(SCRATCH / dtype, cache_size=0)
        states = pipe.text_encoder(ids, output_hidden_states=True).hidden_states
        runners[label := f"ti_loader {dtype}"] = pipe.text_encoder
        pipes[dtype], worst[label] = pipe, f"{worst_error(states, wanted.hidden_states):.1e}"
    if hints := vino.precisions():
        vino.traced(trained_pipeline().text_encoder, path := SCRATCH / "usual" / "model.onnx")
        runners |= vino.runners(path, 1, hints)
    timed = {label: partial(run, ids[:1]) for label, run in runners.items() if label != "ti_loader float16"}
    times, middle = heats(timed, rounds=9, repeat=7, warm=2), wanted.hidden_states[6].abs()
    title = f"Largest activation {middle.max() / middle.median():,.0f} times the median"
    header(title, "Batch 1", "Error", "In the worst layer")
    for label, run in runners.items():
        last = torch.cat([run(one)[0] for one in ids.split(1)])
        time = show(times[label]) if label in times else ""
        row(label, time, f"{error(last, wanted[0]):.1e}", worst.get(label, ""))
    del pipes["float32"]
    with_large_embeddings(pipes, plain)


if __name__ == "__main__":
    main()
