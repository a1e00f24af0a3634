"""Which models an embedding fits, and which of a model's words lie nearest to it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ti_loader.errors import BadValueError
from ti_loader.prompts.entries import widths_of
from ti_loader.prompts.recipes import Part, Socket, fit

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding
    from ti_loader.pipeline.slots import Slot

_WIDTHS: dict[str, dict[Part, int]] = {
    "SD 1.x": {"clip_l": 768},
    "SD 2.x": {"clip_l": 1024},
    "SDXL": {"clip_l": 768, "clip_g": 1280},
    "SDXL refiner": {"clip_g": 1280},
    "SD3": {"clip_l": 768, "clip_g": 1280, "t5": 4096},
    "Flux": {"clip_l": 768, "t5": 4096},
    "Chroma": {"t5": 4096},
    "PixArt": {"t5": 4096},
}
FAMILIES = {
    name: [Socket(part, width, "t5" in widths) for part, width in widths.items()] for name, widths in _WIDTHS.items()
}
_NEAREST = 3
_BLOCK = 512  # Vectors. Their scores against CLIP's words take 100 MB.


def misfit(embedding: "Embedding", sockets: Sequence[Socket]) -> str | None:
    """Why a model with these sockets would not load the embedding, by the rule that loading uses. None if it would."""
    try:
        fit("It", widths_of(embedding), sockets)
    except BadValueError as error:
        return str(error)
    return None


def families_of(embedding: "Embedding") -> list[str]:
    """The families of models that would load it."""
    return [name for name, sockets in FAMILIES.items() if not misfit(embedding, sockets)]


def precision_of(embedding: "Embedding") -> str:
    """The type of its numbers, such as "float16"."""
    return " + ".join(dict.fromkeys(part.dtype.name for part in embedding.arrays))


def nearest_words(embeddings: Sequence["Embedding"], slots: Sequence["Slot"]) -> list[list[list[str]] | None]:
    """For each vector of the first part that fits a CLIP encoder, the words with the highest cosine.

    An embedding with no such part gets None. T5 is left out, because opening it takes gigabytes.
    """
    import torch
    from torch.nn.functional import normalize

    clips = {slot.socket.width: slot for slot in reversed(slots) if slot.role.kind != "t5"}
    parts: dict[int, dict[int, torch.Tensor]] = {}
    for index, embedding in enumerate(embeddings):
        for name, part in zip(embedding.encoders, embedding.vectors, strict=True):
            if name != "t5" and part.shape[1] in clips:
                parts.setdefault(part.shape[1], {})[index] = part.float()
                break
    found: list[list[list[str]] | None] = [None] * len(embeddings)
    for width, own in parts.items():
        ids, spellings = _words_of(clips[width])
        table = normalize(clips[width].weight.detach()[ids].float().cpu())
        blocks = torch.cat(list(own.values())).split(_BLOCK)
        nearest = torch.cat([(block @ table.T).topk(_NEAREST).indices for block in blocks])
        for index, rows in zip(own, nearest.split([len(part) for part in own.values()]), strict=True):
            found[index] = [[spellings[place] for place in row] for row in rows.tolist()]
    return found


def _words_of(slot: "Slot") -> tuple[list[int], list[str]]:
    """The ids and spellings of the tokens that can be read. Some are special, and some are only part of a character."""
    every = [[token] for token in range(slot.tokenizer.vocab_size)]
    decoded = slot.tokenizer.backend_tokenizer.decode_batch(every, skip_special_tokens=True)
    texts = [text.removesuffix("</w>").strip() for text in decoded]
    ids = [token for token, text in enumerate(texts) if text and text.isprintable() and "\ufffd" not in text]
    return ids, [texts[token] for token in ids]
