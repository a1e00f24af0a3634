"""A frozen pipeline with a few trainable vectors."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from diffusers import DDPMScheduler
from torch import nn

from ti_loader.embedding import Embedding, checked_trigger
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.pipeline import reading
from ti_loader.pipeline.mixin import attach
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.prompts.conditioning import joined
from ti_loader.prompts.lexicon import Entry
from ti_loader.prompts.recipes import SD, SDXL
from ti_loader.prompts.triggers import key_of
from ti_loader.sources import Source
from ti_loader.training.starts import read_start, starting_vectors

logger = logging.getLogger("ti_loader.training")


class Outputs(NamedTuple):
    prediction: torch.Tensor
    target: torch.Tensor


@dataclass
class MeanLoss:
    """A metric with the `update`, `compute` and `reset` of torchmetrics."""

    total: Any = 0.0
    count: int = 0

    def update(self, loss: torch.Tensor, count: int = 1) -> None:
        self.total, self.count = self.total + loss.detach() * count, self.count + count

    def compute(self) -> float:
        return float(self.total / self.count) if self.count else float("nan")

    def reset(self) -> None:
        self.total, self.count = 0.0, 0


class TextualInversionModel(nn.Module):
    """The denoising loss of a pipeline, as a function of one embedding. It is a plain PyTorch module.

    The pipeline is attached and frozen, and the trigger is loaded into it, in place of any. The module's only
    parameters are the `[N, D]` float32 vectors for each encoder; `sync` copies them into the pipeline.

    Args:
        pipe: An SD 1.x, SD 2.x or SDXL text-to-image pipeline, on the device to train on.
        trigger: The new embedding's trigger.
        vectors: How many vectors it has. By default 1, or as many as the embedding in `init`.
        init: What it starts from: words, which may hold a loaded trigger, or the source of one embedding.
            Their vectors are repeated or averaged to fill it.
        gradient_checkpointing: Compute the UNet's activations again in the backward pass, to save memory.
    """

    def __init__(
        self,
        pipe: Any,
        trigger: str,
        *,
        vectors: int | None = None,
        init: Source = "object",
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.pipe, self.trigger = attach(pipe), checked_trigger(trigger)
        self._slots = require_slots(pipe)
        _check_pipeline(pipe, self._slots)
        if self._slots[0].words.is_word(key_of(self.trigger)):
            raise BadValueError(f"The trigger {trigger!r} is a word of CLIP's vocabulary. Use '<{self.trigger}>'.")
        starts = starting_vectors(self._slots, read_start(init), vectors)
        self.vectors = nn.ParameterList(start.to(pipe.unet.device, torch.float32) for start in starts)
        self._ids: list[list[list[int]]] = [[] for _ in self._slots]  # A tenant's trigger gets new ids at each sync.
        self.sync()
        self.scheduler: Any = DDPMScheduler.from_config(pipe.scheduler.config)
        self.train_loss, self.val_loss = MeanLoss(), MeanLoss()
        frozen = [pipe.unet, pipe.vae, *(slot.encoder for slot in self._slots)]
        for module in frozen:
            module.requires_grad_(False).eval()
        self.gradient_checkpointing = gradient_checkpointing
        trainable = sum(weight.numel() for weight in self.vectors)
        total = trainable + sum(module.num_parameters() for module in frozen)
        logger.info("Parameters: %s in total, %s trainable.", f"{total:,}", f"{trainable:,}")

    @property
    def gradient_checkpointing(self) -> bool:
        return bool(self.pipe.unet.is_gradient_checkpointing)

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, on: bool) -> None:
        (self.pipe.unet.enable_gradient_checkpointing if on else self.pipe.unet.disable_gradient_checkpointing)()

    def embedding(self) -> Embedding:
        """A copy of the vectors as they are now."""
        return Embedding(self.trigger, list(self.vectors))

    def sync(self) -> None:
        """Make the pipeline's own prompts use the vectors as they are now."""
        self.pipe.add_textual_inversion_embedding(self.trigger, list(self.vectors))
        for slot, known in zip(self._slots, self._ids, strict=True):
            entry = slot.vocabulary.lexicon.entries[key_of(self.trigger)]
            if (ids := slot.vocabulary.ids_of(entry, entry.rows)) not in known:
                known.append(ids)

    def get_model_inputs(self) -> set[str]:
        """The keys that a batch needs. `latents` may stand in for `pixel_values`."""
        return {"pixel_values", "input_ids"} | ({"input_ids_2", "time_ids"} if len(self._slots) > 1 else set())

    def metrics(self, train: bool = False) -> MeanLoss:
        """The mean loss since its last `reset`: of `loss` in training mode, or of `validate`."""
        return self.train_loss if train else self.val_loss

    @cached_property
    def _vae(self) -> Any:
        """SDXL's overflows in float16."""
        vae = self.pipe.vae
        return copy.deepcopy(vae).float() if vae.dtype == torch.float16 and vae.config.force_upcast else vae

    @torch.no_grad()
    def posterior(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the standard deviation of the latents of `[B, 3, H, W]` pixels, scaled for the UNet."""
        vae = self._vae
        with torch.autocast(vae.device.type, enabled=False):
            found = vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist
        return found.mean.float() * vae.config.scaling_factor, found.std.float() * vae.config.scaling_factor

    def forward(self, batch: Mapping[str, torch.Tensor]) -> Outputs:
        """Add noise and predict it, or the velocity. `noise` and `timesteps` are drawn unless the batch has them."""
        if not isinstance(batch, Mapping):
            raise BadValueError(f"The batch is a {type(batch).__name__}. Pass a dict, as ImageTextDataset gives.")
        if missing := self.get_model_inputs() - {*batch, "pixel_values" * ("latents" in batch)}:
            raise BadValueError(f"The batch lacks {', '.join(sorted(missing))}. ImageTextDataset gives every key.")
        unet, config = self.pipe.unet, self.scheduler.config
        given = {name: value.to(unet.device) for name, value in batch.items() if torch.is_tensor(value)}
        latents = given["latents"] if "latents" in given else torch.normal(*self.posterior(given["pixel_values"]))
        noise = given["noise"] if "noise" in given else torch.randn_like(latents)
        times = given.get("timesteps")
        if times is None:
            times = torch.randint(config.num_train_timesteps, latents.shape[:1], device=unet.device)
        noisy = self.scheduler.add_noise(latents, noise, times).to(unet.dtype)
        prediction = unet(noisy, times, **self._conditions(given)).sample
        if config.prediction_type == "v_prediction":
            return Outputs(prediction, self.scheduler.get_velocity(latents, noise, times))
        return Outputs(prediction, latents if config.prediction_type == "sample" else noise)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _conditions(self, batch: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The UNet's text inputs. The trigger's ids are swapped for private ones that stand for the parameters."""
        parts, dtype = [], self.pipe.unet.dtype
        for slot, vectors, trigger_ids in zip(self._slots, self.vectors, self._ids, strict=True):
            ids = batch[f"input_ids{slot.role.suffix}"]
            places = (ids[..., None, None] == ids.new_tensor(trigger_ids)).any(-2)
            if not places.any():
                raise BadValueError(
                    f"No caption of this batch holds {self.trigger!r}, so it would teach nothing. Put the trigger in "
                    "the captions, and tokenise them with the pipeline's tokenizers after this model is made."
                )
            slot.table.lend(entry := Entry(self.trigger, key_of(self.trigger), vectors))
            ids = torch.where(places.any(-1), entry.private_id + places.int().argmax(-1), ids)
            # `forward` is PyTorch's even while ONNX answers the encoder's calls.
            inputs = ids, batch.get("attention_mask"), slot.role.layers_left_out(None)
            parts.append((slot.role, reading.read(slot, slot.encoder.forward, *inputs)))
        states, pooled = joined(parts, torch)
        added = None if pooled is None else {"text_embeds": pooled.to(dtype), "time_ids": batch["time_ids"]}
        return {"encoder_hidden_states": states.to(dtype), "added_cond_kwargs": added}

    def loss(self, outputs: Outputs, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The mean squared error of the prediction."""
        loss = nn.functional.mse_loss(outputs.prediction.float(), outputs.target.float())
        if self.training:
            self.train_loss.update(loss, len(outputs.target))
        return loss

    @torch.no_grad()
    def validate(self, batch: Mapping[str, torch.Tensor]) -> Outputs:
        """The prediction and its target. The loss goes into `metrics(train=False)`."""
        if self.training:
            raise TILoaderError("validate works in eval mode only. Call model.eval() first.")
        outputs = self.forward(batch)
        self.val_loss.update(self.loss(outputs, batch), len(outputs.target))
        return outputs


def _check_pipeline(pipe: Any, slots: list[Slot]) -> None:
    unet = getattr(pipe, "unet", None)
    if unet is None or slots[0].recipe not in (SD, SDXL) or unet.config.in_channels != pipe.vae.config.latent_channels:
        raise BadValueError(
            f"This {type(pipe).__name__} cannot be trained on. Use an SD 1.x, SD 2.x or SDXL text-to-image model."
        )
