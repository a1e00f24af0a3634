"""Each dtype's error on trained weights with huge activations. It downloads GPT-2.

GPT-2 has CLIP-L's shape, a causal transformer of 12 layers and width 768, so its weights fit CLIP's classes.
"""

import torch
from transformers import GPT2Model

from benchmarks import SCRATCH
from benchmarks.timing import header, row
from tests.support.models import CLIP_L, pipeline
from ti_loader import TILoaderError
from ti_loader.onnx import export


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


@torch.no_grad()
def main():
    pipe = trained_pipeline()
    clip = pipe.text_encoder
    states = (
        clip(**pipe.tokenizer("a photo of a cat", return_tensors="pt"), output_hidden_states=True)
        .hidden_states[6]
        .abs()
    )
    header(f"Largest activation {states.max() / states.median():,.0f} times the median", "Error")
    for dtype in ("float32", "float16", "int8"):
        try:
            row(dtype, f"{export(pipe, SCRATCH / 'export', dtype).models['text_encoder'].error:.1e}")
        except TILoaderError as error:
            row(dtype, error)


if __name__ == "__main__":
    main()
