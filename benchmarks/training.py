"""Training at SD 1.5's size, beside the usual recipe: `python -m benchmarks.training [no|bf16|fp16]`.

Each runs in a process of its own, for its peak memory. The usual recipe puts the whole token table under AdamW,
restores the other rows after each step, and runs the VAE at every step. Both get the same kernels.
"""

import resource
import sys

import diffusers
import torch
from accelerate import Accelerator
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import SCRATCH
from benchmarks.timing import apart, header, median, row, show
from tests.support.models import CLIP_L, pipeline
from ti_loader.training import ImageTextDataset, Settings, TextualInversionModel
from ti_loader.training.batches import BatchSource
from ti_loader.training.kernels import arithmetic
from ti_loader.training.stepper import Stepper

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def denoiser_and_vae(dtype):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    torch.set_default_dtype(dtype)
    vae = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    torch.set_default_dtype(torch.float32)
    return unet, vae


def sd15(dtype):
    unet, vae = denoiser_and_vae(dtype)
    return pipeline(full=True, size=CLIP_L, unet=unet, vae=vae).to(DEVICE)


def ours(pipe, settings):
    model = TextualInversionModel(pipe.to(dtype=settings.dtype()), "<x>", vectors=4)
    stepper = Stepper(BatchSource(ImageTextDataset(SCRATCH, pipe.tokenizer, "<x>"), model, settings), Accelerator())
    return lambda: stepper.step(0)


def usual(pipe, settings):
    pipe.load_textual_inversion({"<x>": torch.randn(4, 768) * 0.02})
    for module in (pipe.unet, pipe.vae, pipe.text_encoder):
        module.requires_grad_(False)
    table = pipe.text_encoder.get_input_embeddings().weight.requires_grad_()
    original, optimizer, dtype = table.detach().clone(), torch.optim.AdamW([table], 5e-4), settings.dtype()
    data, others = ImageTextDataset(SCRATCH, pipe.tokenizer, "<x>"), torch.arange(len(table)) < len(table) - 4
    ids = data.tokens("a photo of <x> <x>_1 <x>_2 <x>_3")["input_ids"][None].to(DEVICE)

    def step():
        with arithmetic(DEVICE, dtype):
            latents = pipe.vae.encode(data[0]["pixel_values"][None].to(DEVICE, dtype)).latent_dist.sample() * 0.18215
            noise, times = torch.randn_like(latents), torch.randint(1000, [1], device=DEVICE)
            states = pipe.text_encoder(ids)[0].to(dtype)
            found = pipe.unet(pipe.scheduler.add_noise(latents, noise, times), times, states).sample
        (loss := torch.nn.functional.mse_loss(found.float(), noise.float())).backward()
        optimizer.step()
        optimizer.zero_grad()
        table.data[others] = original[others]
        return loss.item()

    return step


def measure(recipe, precision):
    Image.effect_noise((512, 512), 64).save(SCRATCH / "picture.png")
    settings = Settings(precision=precision)
    seconds = median(recipe(sd15(settings.dtype()), settings), repeat=30 if DEVICE == "cuda" else 3)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident


def operations():
    """GFLOP of what both recipes need of the UNet, and of the VAE, which only the usual one runs at every step."""
    with torch.device("meta"):
        unet, vae = (model.requires_grad_(False) for model in denoiser_and_vae(torch.float32))
        with FlopCounterMode(display=False) as needed:
            with arithmetic("cpu", torch.float32):
                found = unet(torch.empty(1, 4, 64, 64), 0, torch.empty(1, 77, 768, requires_grad=True)).sample
            found.sum().backward()
        with FlopCounterMode(display=False) as spared:
            vae.encode(torch.empty(1, 3, 512, 512))
    return needed.get_total_flops() / 1e9, spared.get_total_flops() / 1e9


if __name__ == "__main__":
    needed, spared = operations()
    print(f"The UNet: {needed:,.0f} GFLOP. The VAE: {spared:,.0f}. By that count, {1 + spared / needed:.2f} times.")
    # With no instructions for bf16, a CPU takes minutes for one step in it.
    has_bf16 = DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001
    header(f"512 pixels, batch 1, on {DEVICE}", "A step", "Times faster", "Peak memory")
    for precision in sys.argv[1:] or ["no", "bf16"][: 1 + has_bf16]:
        results = [apart(measure, recipe, precision) for recipe in (usual, ours)]
        for name, (seconds, peak) in zip(("The usual recipe", "ti_loader"), results, strict=True):
            label = f"{name}, {'float32' if precision == 'no' else precision}"
            row(label, show(seconds), f"{results[0][0] / seconds:.2f}", f"{peak / 1e9:.1f} GB")
