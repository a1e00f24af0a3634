"""Diffusers' own textual-inversion methods, carried out by ti_loader.

The stock ones renumber tokens and rebuild the table, which would move rows that are in use.
"""

import os
from dataclasses import replace
from typing import Any

import torch
from diffusers.loaders import TextualInversionLoaderMixin as StockLoader
from diffusers.loaders.textual_inversion import load_textual_inversion_state_dicts

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.formats.limits import MAX_FILE
from ti_loader.pipeline import loading, patches
from ti_loader.pipeline.models import kind_of, unwrapped
from ti_loader.pipeline.slots import Slot, is_pair, pair, require_slots
from ti_loader.pipeline.tokenizer import MultiTokenMixin
from ti_loader.prompts.recipes import recipe_for
from ti_loader.sources import naming, read_sources
from ti_loader.storage.memory import DataBlob, is_data


class StockMethods:
    """These keep diffusers' arguments and its naming of triggers."""

    def load_textual_inversion(
        self,
        pretrained_model_name_or_path: Any,
        token: str | list[str] | None = None,
        tokenizer: Any = None,
        text_encoder: Any = None,
        **kwargs: Any,
    ) -> None:
        """Diffusers' method. What it loads joins `textual_inversions`.

        It also takes bytes, and layouts that diffusers cannot name. A file with parts for several encoders goes
        into all of them, or only into the `text_encoder` that is given.
        """
        given, slot = pretrained_model_name_or_path, _chosen_slot(self, tokenizer, text_encoder)
        if slot is None:
            StockLoader.load_textual_inversion(self, given, token, tokenizer, text_encoder, **kwargs)  # type: ignore[arg-type]
            return
        sources = given if isinstance(given, list) else [given]
        tokens = token if isinstance(token, list) else [token] * (len(sources) if token is None else 1)
        if len(sources) != len(tokens) and not len(sources) == 1 < len(tokens):
            raise BadValueError(f"There are {len(sources)} embeddings but {len(tokens)} tokens. Give one for each.")
        names = [tokens] if len(sources) == 1 else [[name] for name in tokens]
        embeddings = [found for pair in zip(sources, names, strict=True) for found in _read(*pair, slot, kwargs)]
        slots = [slot]
        if tokenizer is not None or text_encoder is not None:
            embeddings = [_part_for(slot, embedding) for embedding in embeddings]
        elif not all(_parts_that_fit(slot, embedding) == list(embedding.encoders) for embedding in embeddings):
            slots = require_slots(self)
        loading.load(slots, read_sources(embeddings), replace=False, shadow=False, advice=loading.BY_TOKEN)

    def unload_textual_inversion(
        self, tokens: str | list[str] | None = None, tokenizer: Any = None, text_encoder: Any = None
    ) -> None:
        """Diffusers' method. It unloads embeddings, and leaves a checkpoint's own tokens alone."""
        if tokenizer is None and text_encoder is None:
            loading.unload(require_slots(self), tokens)
        elif slot := _chosen_slot(self, tokenizer, text_encoder):
            loading.unload([slot], tokens)
        else:
            StockLoader.unload_textual_inversion(self, tokens, tokenizer, text_encoder)  # type: ignore[arg-type]

    def maybe_convert_prompt(self, prompt: Any, tokenizer: Any) -> Any:
        """Diffusers' method. It expands only the added tokens of a checkpoint: the tokenizer expands triggers."""
        if isinstance(tokenizer, MultiTokenMixin) and all(
            token.special for token in tokenizer.added_tokens_decoder.values()
        ):
            return prompt
        return StockLoader().maybe_convert_prompt(prompt, tokenizer)


def _read(source: Any, tokens: list[Any], slot: Slot, options: dict[str, Any]) -> list[Embedding]:
    """The embeddings of one source. Several tokens name its rows, or its embeddings."""
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the data given"
    if is_data(source):
        embeddings = formats.read(DataBlob(source, MAX_FILE), trigger=tokens[0])
    else:
        (state,) = load_textual_inversion_state_dicts([source], **options)
        if _is_stock_layout(state):
            ((name, vectors),) = patches.stock_names(tokens[:1], [state], slot.tokenizer)
            is_for_slot = torch.is_tensor(vectors) and vectors.shape[-1:] == (slot.socket.width,)
            embeddings = [Embedding(name, {slot.role.part: vectors} if is_for_slot else vectors)]
        else:
            name = os.path.basename(label if os.path.isfile(label) else options.get("weight_name") or "")
            header = patches.header_of(state)
            embeddings = formats.from_contents(state, header, source=label, name=name, trigger=tokens[0])
    return embeddings if tokens == [None] else naming.under_names(embeddings, tokens, label)


def _is_stock_layout(state: Any) -> bool:
    """Whether diffusers can name this file's contents. It would take a lone key for T5's part as the token."""
    if not isinstance(state, dict):
        return torch.is_tensor(state)
    if len(state) == 1:
        return state.keys().isdisjoint(("t5", "t5xxl")) and all(map(torch.is_tensor, state.values()))
    params = state.get("string_to_param")
    return bool(state.get("name")) and isinstance(params, dict) and torch.is_tensor(params.get("*"))


def _parts_that_fit(slot: Slot, embedding: Embedding) -> list[str]:
    socket, parts = slot.socket, zip(embedding.encoders, embedding.shapes, strict=True)
    return [name for name, (_, width) in parts if width == socket.width and (name == "t5") == (socket.part == "t5")]


def _part_for(slot: Slot, embedding: Embedding) -> Embedding:
    """The embedding with only the part that this encoder takes. If there is none, loading it says so."""
    names = _parts_that_fit(slot, embedding)[:1]
    if not names or len(embedding.encoders) == 1:
        return embedding
    return replace(embedding, vectors=(embedding.vectors[embedding.encoders.index(names[0])],), encoders=tuple(names))


def _chosen_slot(pipe: Any, tokenizer: Any, text_encoder: Any) -> Slot | None:
    """The slot that the caller means, or None for an encoder that is neither CLIP nor T5."""
    first = require_slots(pipe)[0]
    tokenizer = first.tokenizer if tokenizer is None else tokenizer
    encoder = first.encoder if text_encoder is None else unwrapped(text_encoder)
    if encoder is None or not is_pair(tokenizer, encoder):
        return None
    recipe = recipe_for({"": kind_of(encoder)})
    slot = pair(recipe, recipe.roles[0], tokenizer, encoder)
    if slot.tokenizer is not tokenizer:
        raise BadValueError("That tokenizer belongs to another text encoder. Pass both of one pair.")
    return slot
