"""Turns prompts into the tensors that a pipeline takes, using only an export folder."""

import os
from collections.abc import Sequence
from functools import partial

import torch
import transformers

from ti_loader.onnx import tensors
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.manifest import tokenizer_of
from ti_loader.onnx.running.conditioner import Conditioner
from ti_loader.onnx.running.exported_encoder import ExportedEncoder
from ti_loader.onnx.running.window_runner import WindowInput
from ti_loader.pipeline import explaining, reading, rows
from ti_loader.pipeline.mixin import TextualInversionLoaderMixin
from ti_loader.pipeline.slots import Slot, require_slots
from ti_loader.pipeline.text_encoders import Encoder, trunk
from ti_loader.pipeline.tokenizer import MultiTokenCLIPTokenizer
from ti_loader.prompts.calls import Batch
from ti_loader.prompts.explanation import Explanation
from ti_loader.prompts.syntax import syntax_named


class OnnxPromptEncoder(TextualInversionLoaderMixin):
    """Encodes prompts for an SD 1.x, 2.x or SDXL pipeline from an export, with no UNet and no PyTorch weights.

    It loads and unloads embeddings with the methods of `TextualInversionLoaderMixin`. Threads can share one.

    Args:
        folder: A folder that `export` wrote. It is read once, so later changes to it have no effect.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        cache_size: How many windows' results are kept, so that a repeated negative prompt is not encoded again.

    Attributes:
        manifest: The description of the export.

    Raises:
        NotFoundError: The folder holds no export.
        BadValueError: The export is of another family of models, or an argument is not valid for it.
        TILoaderError: The export is damaged, or ONNX Runtime cannot run on the device.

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
        """Choose how weights and other markup are read in calls that name no syntax of their own.

        Args:
            syntax: `"a1111"`, `"a1111-no-norm"`, `"comfy"`, `"plain"` to take every character literally, or `None` for
                diffusers' own reading.

        Raises:
            BadValueError: There is no such syntax.

        Example:
            >>> encoder = OnnxPromptEncoder("encoder")
            >>> encoder.use_prompt_syntax("a1111")
            >>> image = pipe(**encoder("a (red:1.3) circle")).images[0]
        """
        explaining.use_syntax(self, syntax, standalone=True)

    def explain_prompt(self, prompt: str) -> Explanation:
        """Tell how a prompt would be read, without encoding it.

        Args:
            prompt: One prompt.

        Returns:
            The triggers that fire, the weights and the windows. No text is dropped, because this encoder cuts none.

        Raises:
            BadValueError: The chosen syntax refuses the prompt.
            NotFoundError: A reference is not in the registry.

        Example:
            >>> OnnxPromptEncoder("encoder").explain_prompt("red " * 80).dropped
            0
        """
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
        prepared = conditioner.prepare(conditioner.plan(readers, sides, clip_skip), partial(_windows, slots))
        arrays = conditioner.finish(prepared, conditioner.run([prepared]).outputs[0])
        return {name: torch.from_numpy(value).to(str(self._device)) for name, value in arrays.items()}


def _windows(slots: Sequence[Slot], encoder: ExportedEncoder, batch: Batch) -> list[WindowInput]:
    slot = next(slot for slot in slots if slot.role == encoder.role)
    ids, mask = reading.inputs_of(slot, batch)
    return tensors.windows_of(encoder.runner, ids, mask if encoder.masked else None, partial(rows.read, slot.encoder))


class _ExportedRows(torch.nn.Module):
    """A token table that holds only the rows past the vocabulary. The vocabulary's own rows are in the graph."""

    def __init__(self, weight: torch.Tensor, base: int, learned: torch.Tensor) -> None:
        super().__init__()
        self.weight, self.base, self.learned = weight, base, learned

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.learned[(ids - self.base).clamp(min=0)]


def _weightless_encoder(exported: ExportedEncoder) -> Encoder:
    """A CLIP encoder on the meta device, for the mixin's methods to load into. It holds just the learned rows."""
    config, learned = transformers.CLIPTextConfig.from_dict(dict(exported.config)), torch.tensor(exported.learned)
    has_projection = "text_embeds" in exported.runner.outputs
    with torch.device("meta"):
        encoder = (transformers.CLIPTextModelWithProjection if has_projection else transformers.CLIPTextModel)(config)
    encoder.to(learned.dtype)
    embeddings = trunk(encoder).embeddings
    embeddings.token_embedding = _ExportedRows(embeddings.token_embedding.weight, exported.runner.base, learned)
    return encoder.requires_grad_(False)
