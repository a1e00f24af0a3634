"""A PyTorch module that computes a frozen pipeline's denoising loss, and whose only parameters are new vectors."""

import copy
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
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
from ti_loader.training.metrics import MeanLoss
from ti_loader.training.starts import read_start, starting_vectors

if TYPE_CHECKING:
    from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline

logger = logging.getLogger("ti_loader.training")


class Outputs(NamedTuple):
    """The result of a forward pass. Both tensors have the shape of the latents.

    Attributes:
        prediction: What the UNet predicted.
        target: What it should have predicted: the noise, the velocity or the clean latents, as the scheduler says.
    """

    prediction: torch.Tensor
    target: torch.Tensor


class TextualInversionModel(nn.Module):
    """The denoising loss of a pipeline, as a function of one embedding. It is a plain PyTorch module.

    The pipeline is attached and frozen, and the trigger is loaded into it, replacing any embedding with that trigger.
    The only parameters are the `[N, D]` float32 vectors for each encoder; `sync` copies them into the pipeline.

    Args:
        pipe: An SD 1.x, SD 2.x or SDXL text-to-image pipeline, on the device to train on.
        trigger: The new embedding's trigger.
        vectors: How many vectors it has. By default 1, or as many as the embedding in `init`.
        init: What it starts from: words, which may hold a loaded trigger, or the source of one embedding.
            Their vectors are repeated or averaged to fill it.
        gradient_checkpointing: Compute the UNet's activations again in the backward pass, to save memory.

    Raises:
        TILoaderError: The pipeline is of another kind, the trigger is a word of CLIP's vocabulary, `vectors` is more
            than one prompt window holds (75 for CLIP), or `init` cannot be read or is for another model.

    Example:
        >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2, init="toy")
        >>> [len(vectors) for vectors in model.parameters()]
        [2]
    """

    def __init__(
        self,
        pipe: "DiffusionPipeline",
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
        # For each encoder, every list of ids that the trigger has had. On a pipeline from `with_textual_inversions`
        # it gets new ids at each `sync`, while a DataLoader's workers may still give the old ones.
        self._ids: list[list[list[int]]] = [[] for _ in self._slots]
        self.sync()
        self.scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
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
        """Whether the UNet computes its activations again in the backward pass. It can be set."""
        return bool(self.pipe.unet.is_gradient_checkpointing)

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, on: bool) -> None:
        (self.pipe.unet.enable_gradient_checkpointing if on else self.pipe.unet.disable_gradient_checkpointing)()

    def embedding(self) -> Embedding:
        """Copy the vectors as they are now.

        Returns:
            An embedding with this model's trigger, which further training does not change.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> model.embedding().save("cat-toy.safetensors")
            PosixPath('cat-toy.safetensors')
        """
        return Embedding(self.trigger, list(self.vectors))

    def sync(self) -> None:
        """Load the vectors as they are now into the pipeline, so that its own prompts use them.

        Raises:
            BadValueError: Training has diverged, and the vectors are not finite.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> model.sync()
            >>> pipe.textual_inversions["<cat-toy>"] == model.embedding()
            True
        """
        self.pipe.add_textual_inversion_embedding(self.trigger, list(self.vectors))
        for slot, known in zip(self._slots, self._ids, strict=True):
            entry = slot.vocabulary.lexicon.entries[key_of(self.trigger)]
            if (ids := slot.vocabulary.ids_of(entry, entry.rows)) not in known:
                known.append(ids)

    def get_model_inputs(self) -> set[str]:
        """Name the keys that a batch needs. `latents` may stand in for `pixel_values`.

        Returns:
            `pixel_values` and `input_ids`, and for SDXL also `input_ids_2` and `time_ids`.

        Example:
            >>> sorted(TextualInversionModel(pipe, "<cat-toy>").get_model_inputs())
            ['input_ids', 'pixel_values']
        """
        return {"pixel_values", "input_ids"} | ({"input_ids_2", "time_ids"} if len(self._slots) > 1 else set())

    def metrics(self, train: bool = False) -> MeanLoss:
        """Get the running mean of the training loss or of the validation loss.

        Args:
            train: Choose the mean that `loss` adds to in training mode, instead of the one that `validate` adds to.

        Returns:
            The metric itself. Its `compute()` gives the mean since its last `reset()`.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> data = ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>", size=32)
            >>> batch = torch.utils.data.default_collate([data[0]])
            >>> loss = model.loss(model(batch), batch)
            >>> model.metrics(train=True).compute() == loss.item()
            True
        """
        return self.train_loss if train else self.val_loss

    @cached_property
    def _vae(self) -> "AutoencoderKL":
        """The VAE to encode with. One that overflows in float16, as SDXL's does, is copied to float32."""
        vae: AutoencoderKL = self.pipe.vae
        return copy.deepcopy(vae).float() if vae.dtype == torch.float16 and vae.config["force_upcast"] else vae

    @torch.no_grad()
    def posterior(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Encode pictures with the VAE, with no gradients.

        Args:
            pixels: `[B, 3, H, W]` values from -1 to 1.

        Returns:
            The mean and the standard deviation of their latents, in float32 and scaled for the UNet.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> mean, deviation = model.posterior(torch.zeros(1, 3, 32, 32))
            >>> latents = torch.normal(mean, deviation)
        """
        vae = self._vae
        with torch.autocast(vae.device.type, enabled=False):
            found = vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist
        scale = vae.config["scaling_factor"]
        return found.mean.float() * scale, found.std.float() * scale

    def forward(self, batch: Mapping[str, torch.Tensor]) -> Outputs:
        """Add noise to a batch's latents, and have the UNet predict its target from the captions.

        Args:
            batch: The tensors that `get_model_inputs` names. `noise` and `timesteps` are drawn unless it has them.

        Returns:
            The prediction and its target.

        Raises:
            BadValueError: The batch is not a dict, lacks a key, or has no caption with the trigger.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> data = ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>", size=32)
            >>> batch = torch.utils.data.default_collate([data[0]])
            >>> prediction, target = model(batch)
            >>> prediction.shape == target.shape
            True
        """
        if not isinstance(batch, Mapping):
            raise BadValueError(f"The batch is a {type(batch).__name__}. Pass a dict, as ImageTextDataset gives.")
        if missing := self.get_model_inputs() - {*batch, *(["pixel_values"] if "latents" in batch else [])}:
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
    def _conditions(self, batch: Mapping[str, torch.Tensor]) -> dict[str, object]:
        """Encode the captions into the UNet's text arguments, with gradients for the vectors.

        The trigger's ids are replaced by private ids: ids past the end of the token table, for which the encoder's
        hook supplies this module's parameters.
        """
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
            # With ONNX enabled, calling the encoder gives no gradients. Its `forward` still runs PyTorch.
            inputs = ids, batch.get("attention_mask"), slot.role.layers_left_out(None)
            parts.append((slot.role, reading.read(slot, slot.encoder.forward, *inputs)))
        states, pooled = joined(parts, torch)
        added = None if pooled is None else {"text_embeds": pooled.to(dtype), "time_ids": batch["time_ids"]}
        return {"encoder_hidden_states": states.to(dtype), "added_cond_kwargs": added}

    def loss(self, outputs: Outputs, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Compute the loss of a forward pass. In training mode it is also added to `metrics(train=True)`.

        Args:
            outputs: What the model returned.
            batch: Not used. It is taken because Composer's models have this signature.

        Returns:
            The mean squared error of the prediction, as a float32 scalar.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> data = ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>", size=32)
            >>> batch = torch.utils.data.default_collate([data[0]])
            >>> model.loss(model(batch), batch).backward()
            >>> model.vectors[0].grad.shape == model.vectors[0].shape
            True
        """
        loss = nn.functional.mse_loss(outputs.prediction.float(), outputs.target.float())
        if self.training:
            self.train_loss.update(loss, len(outputs.target))
        return loss

    @torch.no_grad()
    def validate(self, batch: Mapping[str, torch.Tensor]) -> Outputs:
        """Make a forward pass with no gradients, and add its loss to `metrics(train=False)`.

        Args:
            batch: As for `forward`.

        Returns:
            The prediction and its target.

        Raises:
            TILoaderError: The model is in training mode, or `forward` refuses the batch.

        Example:
            >>> model = TextualInversionModel(pipe, "<cat-toy>", vectors=2)
            >>> data = ImageTextDataset("pictures", pipe.tokenizer, "<cat-toy>", size=32)
            >>> batch = torch.utils.data.default_collate([data[0]])
            >>> outputs = model.eval().validate(batch)
            >>> model.metrics().compute() > 0
            True
        """
        if self.training:
            raise TILoaderError("validate works in eval mode only. Call model.eval() first.")
        outputs = self.forward(batch)
        self.val_loss.update(self.loss(outputs, batch), len(outputs.target))
        return outputs


def _check_pipeline(pipe: "DiffusionPipeline", slots: list[Slot]) -> None:
    """Refuse all but SD and SDXL text-to-image pipelines. An inpainting UNet has more input channels."""
    unet = getattr(pipe, "unet", None)
    if unet is None or slots[0].recipe not in (SD, SDXL) or unet.config.in_channels != pipe.vae.config.latent_channels:
        raise BadValueError(
            f"This {type(pipe).__name__} cannot be trained on. Use an SD 1.x, SD 2.x or SDXL text-to-image model."
        )
