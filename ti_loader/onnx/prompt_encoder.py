"""Prompts to the tensors that a pipeline takes, from an export folder alone."""

import os
from collections.abc import Sequence
from functools import partial

import torch
import transformers

from ti_loader.onnx import tensors
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.manifest import tokenizer_of
from ti_loader.onnx.running.conditioner import Conditioner
from ti_loader.onnx.running.runtime import Window
from ti_loader.onnx.running.text_encoder import TextEncoder
from ti_loader.pipeline import explaining, reading, rows
from ti_loader.pipeline.mixin import TextualInversionLoaderMixin
from ti_loader.pipeline.models import Encoder, trunk
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.pipeline.tokenizer import MultiTokenCLIPTokenizer
from ti_loader.prompts.calls import Batch
from ti_loader.prompts.explanation import Explanation
from ti_loader.prompts.syntax import syntax_named


class OnnxPromptEncoder(TextualInversionLoaderMixin):
    """The text side of an SD 1.x, 2.x or SDXL pipeline. It has the mixin's methods, and threads can share it.

    Args:
        folder: An export.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        cache_size: How many windows' results are kept, such as a negative prompt's.

    Example:
        >>> encoder = OnnxPromptEncoder("encoder")
        >>> report = encoder.load_textual_inversion_embeddings("cat-toy.pt")
        >>> image = pipe(**encoder("a cat-toy on a beach", "blurry")).images[0]
    """

    def __init__(self, folder: str | os.PathLike[str], *, device: str = "cpu", cache_size: int = 64) -> None:
        export = ExportFolder(folder)
        self.manifest, self._device = export.manifest, tensors.usable_device(device, export.manifest.dtype)
        self._conditioner = Conditioner(export, self._device, cache_size)
        for role, encoder in self._conditioner.encoders.items():
            with export.tokenizer_copy(role.name) as files:
                setattr(self, tokenizer_of(role.name), MultiTokenCLIPTokenizer.from_pretrained(files))
            setattr(self, role.name, _weightless_encoder(encoder))
        require_slots(self)  # This pairs each tokenizer with its encoder.

    def use_prompt_syntax(self, syntax: str | None) -> None:
        explaining.use_syntax(self, syntax, standalone=True)

    def explain_prompt(self, prompt: str) -> Explanation:
        return explaining.explain(self, prompt, standalone=True)

    def __call__(
        self,
        prompt: str | Sequence[str],
        negative_prompt: str | Sequence[str] | None = None,
        *,
        clip_skip: int | None = None,
        syntax: str | None = None,
    ) -> dict[str, torch.Tensor]:
        """Encode prompts as the exported pipeline's `encode_prompt` would, but cut none.

        Args:
            prompt: A text, or a list of them.
            negative_prompt: One for all the prompts, or one for each.
            clip_skip: As in diffusers.
            syntax: How to read weights in this call. By default, as `use_prompt_syntax` chose.

        Returns:
            Keyword arguments for `pipe(...)`, on this encoder's device.

        Raises:
            BadValueError: The syntax refuses a prompt, or an argument is past a limit.
            NotFoundError: A reference is not in the registry.

        Example:
            >>> sorted(OnnxPromptEncoder("encoder")("a (red:1.3) circle", syntax="a1111"))
            ['negative_prompt_embeds', 'prompt_embeds']
        """
        slots, conditioner = require_slots(self), self._conditioner
        sides, chosen = conditioner.sides(prompt, negative_prompt), None if syntax is None else syntax_named(syntax)
        readers = reading.readers_for(slots, [text for side in sides.values() for text in side], {}, syntax=chosen)
        job = conditioner.prepare(conditioner.plan(readers, sides, clip_skip), partial(_windows, slots))
        arrays = conditioner.finish(job, conditioner.run([job]).outputs[0])
        return {name: torch.from_numpy(value).to(str(self._device)) for name, value in arrays.items()}


def _windows(slots: Sequence[Slot], encoder: TextEncoder, batch: Batch) -> list[Window]:
    slot = next(slot for slot in slots if slot.role == encoder.role)
    ids, mask = reading.inputs_of(slot, batch)
    return tensors.windows_of(encoder.runtime, ids, mask if encoder.masked else None, partial(rows.read, slot.encoder))


class _ExportedRows(torch.nn.Module):
    """A token table of which only the rows past the vocabulary are at hand. The graph has the others."""

    def __init__(self, weight: torch.Tensor, base: int, learned: torch.Tensor) -> None:
        super().__init__()
        self.weight, self.base, self.learned = weight, base, learned

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.learned[(ids - self.base).clamp(min=0)]


def _weightless_encoder(exported: TextEncoder) -> Encoder:
    """A CLIP encoder on the meta device, for the mixin's methods to load into. It holds just the learned rows."""
    config, learned = transformers.CLIPTextConfig.from_dict(dict(exported.config)), torch.tensor(exported.learned)
    has_projection = "text_embeds" in exported.runtime.outputs
    with torch.device("meta"):
        encoder = (transformers.CLIPTextModelWithProjection if has_projection else transformers.CLIPTextModel)(config)
    encoder.to(learned.dtype)
    embeddings = trunk(encoder).embeddings
    embeddings.token_embedding = _ExportedRows(embeddings.token_embedding.weight, exported.runtime.base, learned)
    return encoder.requires_grad_(False)
