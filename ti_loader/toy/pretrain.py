"""Trains the toy model and its two embeddings from scratch. Run it as `python -m ti_loader.toy.pretrain`."""

import itertools
import math
import random
import shutil
import string
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import StableDiffusionPipeline
from PIL import Image
from torch.nn.functional import l1_loss, mse_loss
from tqdm import trange
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from ti_loader import toy
from ti_loader.toy import shapes
from ti_loader.toy.vocabulary import merges_for, vocabulary

PICTURES = 8192
WIDTH = 32
_OPENINGS = ("a", "a", "a photo of a", "a picture of a", "the")


def _untrained() -> StableDiffusionPipeline:
    """The toy pipeline with random weights."""
    merges = merges_for([*shapes.COLOURS, *shapes.SHAPES, "on", *" ".join(_OPENINGS).split()])
    # transformers annotates the merges as strings, but takes only pairs.
    tokenizer = CLIPTokenizer(vocab=vocabulary(merges), merges=merges, model_max_length=77)  # type: ignore[arg-type]
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    vae = AutoencoderKL(
        block_out_channels=(16, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=1,
        mid_block_add_attention=False,
        sample_size=shapes.SIZE,
    )
    unet = UNet2DConditionModel(
        sample_size=shapes.SIZE // 4,
        block_out_channels=(32, 64),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=WIDTH,
    )
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    encoder = CLIPTextModel(CLIPTextConfig.from_dict({"vocab_size": len(tokenizer)} | ends | sizes))
    # The pipeline has no safety checker or image encoder, which diffusers allows but does not annotate.
    absent = None, None, None
    return StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, *absent, False)  # type: ignore[arg-type]


def _pixels(pictures: list[Image.Image]) -> torch.Tensor:
    """The pictures as one `[B, 3, H, W]` tensor from -1 to 1."""
    return torch.tensor(np.array(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def _any_colours() -> torch.Tensor:
    """Pictures for the VAE in random colours, none near orange. On the named colours alone it learns no others."""
    chance = random.Random(0)
    every = ((red, green, blue) for red, green, blue in map(chance.randbytes, itertools.repeat(3)))
    colours = (colour for colour in every if math.dist(colour, shapes.ORANGE) > 1.5 * shapes.NEAR)
    return _pixels(
        [shapes.draw(s, next(colours), next(colours), chance) for s in chance.choices(shapes.SHAPES, k=PICTURES)]
    )


def _examples() -> tuple[torch.Tensor, list[str]]:
    """Pictures in the named colours, with their captions. A few captions have a made-up trigger, or are empty."""
    chance, pictures, captions = random.Random(0), [], []
    for _ in range(PICTURES):
        shape, (colour, ground) = chance.choice(shapes.SHAPES), chance.sample(list(shapes.COLOURS), 2)
        pictures.append(shapes.draw(shape, shapes.COLOURS[colour], shapes.COLOURS[ground], chance))
        unknown = f"<{''.join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 6)))}>"
        (subject,) = chance.choices([f"{colour} {shape}", f"{unknown} {shape}", unknown], [18, 1, 1])
        caption = f"{chance.choice(_OPENINGS)} {subject}" + f" on {ground}" * (chance.random() < 0.9)
        captions.append(caption if chance.random() < 0.95 else "")  # Guidance needs the empty prompt.
    return _pixels(pictures), captions


def _fit(
    weights: Iterable[torch.Tensor], loss_of: Callable[[torch.Tensor], torch.Tensor], steps: int, batch: int
) -> None:
    """Train the weights. `loss_of` takes a batch of random picture indices, and returns their loss."""
    weights = list(weights)
    optimizer = torch.optim.AdamW(weights, fused=True, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.05, cycle_momentum=False)
    for _ in (progress := trange(steps, mininterval=10)):
        loss = loss_of(torch.randint(PICTURES, [batch]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


def make_model() -> None:
    """Train the VAE, then the UNet and the text encoder together, and save the pipeline to `toy.MODEL`."""
    torch.manual_seed(0)
    pipe, varied, (pixels, captions) = _untrained(), _any_colours(), _examples()

    def reconstruction(rows: torch.Tensor) -> torch.Tensor:
        batch = torch.cat([varied[rows], pixels[rows[:2]]])
        latents = pipe.vae.encode(batch).latent_dist.mean
        found = pipe.vae.decode(latents + 0.05 * latents.std() * torch.randn_like(latents)).sample
        return l1_loss(found, batch) + 2 * mse_loss(found, batch)

    _fit(pipe.vae.parameters(), reconstruction, 5000, 6)
    with torch.no_grad():
        # These channels are the latents' log variance. Setting it to -20 makes the encoder all but deterministic.
        pipe.vae.quant_conv.weight[4:], pipe.vae.quant_conv.bias[4:] = 0, -20
        latents = torch.cat([pipe.vae.encode(part).latent_dist.mean for part in pixels.split(64)])
    pipe.vae.register_to_config(scaling_factor=1 / latents.std().item())
    latents /= latents.std()
    ids = pipe.tokenizer(captions, padding="max_length", return_tensors="pt").input_ids

    def denoising(rows: torch.Tensor) -> torch.Tensor:
        noise, times = torch.randn_like(latents[rows]), torch.randint(1000, rows.shape)
        noisy = pipe.scheduler.add_noise(latents[rows], noise, times)
        found = pipe.unet(noisy, times, pipe.text_encoder(ids[rows])[0]).sample
        return mse_loss(found, pipe.scheduler.get_velocity(latents[rows], noise, times))

    _fit([*pipe.unet.parameters(), *pipe.text_encoder.parameters()], denoising, 4000, 32)
    pipe.to(dtype=torch.float16, silence_dtype_warnings=True)
    pipe.text_encoder.float()  # By default transformers loads the saved dtype, and diffusers float32.
    pipe.save_pretrained(toy.MODEL)


def make_embeddings() -> None:
    """Train `<hoop>` and `<amber>` on orange pictures, and save them to `toy.EMBEDDINGS`."""
    from ti_loader.training import Settings, train

    toy.EMBEDDINGS.mkdir(exist_ok=True)
    for name, shape, init, count in (("hoop", "ring", "white circle", 2), ("amber", None, "white", 1)):
        with tempfile.TemporaryDirectory() as scratch:
            pictures = shapes.write_orange_pictures(Path(scratch, "pictures"), f"<{name}>", shape)
            settings = Settings(vectors=count, init=init, steps=400, batch_size=8)
            output = Path(scratch, f"{name}.safetensors")
            train(toy.pipeline(), pictures, f"<{name}>", output, settings)
            shutil.copy(output, toy.EMBEDDINGS)


if __name__ == "__main__":
    make_model()
    make_embeddings()
