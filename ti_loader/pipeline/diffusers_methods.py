"""Replaces diffusers' three textual-inversion methods with ones that go through ti_loader.

The stock methods renumber tokens and rebuild the token table, which would move rows that are in use.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, BinaryIO, cast

import torch
from diffusers.loaders import TextualInversionLoaderMixin as StockLoader
from diffusers.loaders.textual_inversion import load_textual_inversion_state_dicts
from torch import nn
from transformers import PreTrainedTokenizerBase

from ti_loader import formats
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.formats.limits import MAX_FILE
from ti_loader.pipeline import loading, patches
from ti_loader.pipeline.slots import Slot, is_pair, pair, require_slots
from ti_loader.pipeline.text_encoders import kind_of, unwrapped
from ti_loader.pipeline.tokenizer import MultiTokenMixin
from ti_loader.prompts.recipes import recipe_for
from ti_loader.sources import naming, read_sources
from ti_loader.storage.memory import DataBlob, is_data

# A path or a Hub id, the contents of a file as diffusers takes them, or a file's bytes.
type _Source = str | os.PathLike[str] | torch.Tensor | dict[str, Any] | bytes | BinaryIO


class DiffusersMethods:
    """The methods of the mixin that have diffusers' names. They keep its arguments and its naming of triggers."""

    def load_textual_inversion(
        self,
        pretrained_model_name_or_path: _Source | list[_Source],
        token: str | list[str] | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        text_encoder: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        """Load embeddings as diffusers' method of this name does. They are listed in `textual_inversions`.

        It also reads layouts that diffusers cannot. A file with parts for several encoders goes into all of them,
        unless you give one `text_encoder`.

        Args:
            pretrained_model_name_or_path: A file, a folder or a Hub id, a state dict, a tensor, a file's bytes or a
                binary file. It can also be a list of these.
            token: The trigger, or a list with one for each source. Several for a single source name its rows, or
                its embeddings if it has several. By default, the trigger is the name in the file.
            tokenizer: The tokenizer to load into. By default, the pipeline's first.
            text_encoder: The text encoder to load into. By default, the pipeline's first.
            **kwargs: Diffusers' options for finding a file, such as `weight_name` and `revision`.

        Raises:
            BadValueError: An embedding does not fit the encoder, its trigger is taken, or the numbers of sources and
                tokens differ. A file that cannot be found raises diffusers' own error.

        Example:
            >>> pipe.load_textual_inversion("cat-toy.pt", token="<toy>")
            >>> list(pipe.textual_inversions)
            ['<toy>']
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
        self,
        tokens: str | list[str] | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        text_encoder: nn.Module | None = None,
    ) -> None:
        """Unload embeddings as diffusers' method of this name does, but keep the tokens added before `attach`.

        Args:
            tokens: One trigger or a list of them. By default, all.
            tokenizer: The tokenizer to unload from. If neither this nor `text_encoder` is given, the embeddings are
                unloaded from every encoder.
            text_encoder: The text encoder to unload from.

        Raises:
            BadValueError: One of the triggers is not loaded, or the tokenizer belongs to another text encoder.

        Example:
            >>> pipe.load_textual_inversion("cat-toy.pt", token="<toy>")
            >>> pipe.unload_textual_inversion("<toy>")
            >>> list(pipe.textual_inversions)
            []
        """
        if tokenizer is None and text_encoder is None:
            loading.unload(require_slots(self), tokens)
        elif slot := _chosen_slot(self, tokenizer, text_encoder):
            loading.unload([slot], tokens)
        else:
            StockLoader.unload_textual_inversion(self, tokens, tokenizer, text_encoder)  # type: ignore[arg-type]

    def maybe_convert_prompt[Prompts: (str, list[str])](
        self, prompt: Prompts, tokenizer: PreTrainedTokenizerBase
    ) -> Prompts:
        """Expand the multi-vector tokens that were added before `attach`, as diffusers' method of this name does.

        Triggers that ti_loader has loaded are left as they are, because the tokenizer expands those itself.

        Args:
            prompt: One prompt or a list of them.
            tokenizer: The tokenizer that will read the result.

        Returns:
            The prompt or prompts, with each such token followed by `token_1`, `token_2` and so on.

        Example:
            >>> pipe.load_textual_inversion("cat-toy.pt", token="<toy>")
            >>> pipe.maybe_convert_prompt("a <toy>", pipe.tokenizer)
            'a <toy>'
        """
        if isinstance(tokenizer, MultiTokenMixin) and all(
            token.special for token in tokenizer.added_tokens_decoder.values()
        ):
            return prompt
        return cast(Prompts, StockLoader().maybe_convert_prompt(prompt, tokenizer))  # type: ignore[arg-type]


def _read(source: _Source, tokens: Sequence[str | None], slot: Slot, options: dict[str, Any]) -> list[Embedding]:
    """Read the embeddings of one source. If there are several tokens, they name its rows or its embeddings."""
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
    return embeddings if tokens == [None] else naming.under_names(embeddings, cast(list[str], tokens), label)


def _is_stock_layout(state: object) -> bool:
    """Whether diffusers' loader would take the right trigger and vectors from this file's contents.

    It would not for a file with only a T5 part, because it would take the key `t5` for the trigger.
    """
    if not isinstance(state, dict):
        return torch.is_tensor(state)
    if len(state) == 1:
        return state.keys().isdisjoint(("t5", "t5xxl")) and all(map(torch.is_tensor, state.values()))
    params = state.get("string_to_param")
    return bool(state.get("name")) and isinstance(params, dict) and torch.is_tensor(params.get("*"))


def _parts_that_fit(slot: Slot, embedding: Embedding) -> list[str]:
    """The names of the embedding's parts that have this encoder's kind and width."""
    socket, parts = slot.socket, zip(embedding.encoders, embedding.shapes, strict=True)
    return [name for name, (_, width) in parts if width == socket.width and (name == "t5") == (socket.part == "t5")]


def _part_for(slot: Slot, embedding: Embedding) -> Embedding:
    """The embedding with only the part that this encoder takes. If none fits, it is left for the load to refuse."""
    names = _parts_that_fit(slot, embedding)[:1]
    if not names or len(embedding.encoders) == 1:
        return embedding
    return replace(embedding, vectors=(embedding.vectors[embedding.encoders.index(names[0])],), encoders=tuple(names))


def _chosen_slot(
    pipe: object, tokenizer: PreTrainedTokenizerBase | None, text_encoder: nn.Module | None
) -> Slot | None:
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
