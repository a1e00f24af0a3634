"""Gives the server the token ids and the learned vectors of a text encoder, without transformers or PyTorch.

The vectors are those of embeddings that were loaded at export, and of those that come from the registry.
"""

import json
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from ti_loader.arrays import Array
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.manifest import tokenizer_of
from ti_loader.onnx.names import TOKENIZER_FILES
from ti_loader.onnx.running.exported_encoder import ExportedEncoder
from ti_loader.onnx.running.window_runner import WindowInput
from ti_loader.prompts import saved_tokens
from ti_loader.prompts.calls import Batch
from ti_loader.prompts.entries import widths_of
from ti_loader.prompts.lexicon import FIRST_PRIVATE_ID, MAX_ROWS, Entry, Lexicon
from ti_loader.prompts.recipes import fit
from ti_loader.prompts.words import Words, unreserved_tokens
from ti_loader.registry import Version
from ti_loader.registry.decoding import embedding_of


class ExportedVocabulary:
    """An exported tokenizer, read without transformers.

    Attributes:
        words: Turns plain text into ids.
        lexicon: The triggers that were loaded at export. Their ids are rows of the encoder's `learned`.
        length: How many positions a window has.
    """

    def __init__(self, export: ExportFolder, encoder: ExportedEncoder) -> None:
        folder = tokenizer_of(encoder.role.name)
        tokenizer, settings = (export.read(f"{folder}/{name}") for name in TOKENIZER_FILES)
        try:
            backend, config = Tokenizer.from_buffer(tokenizer), json.loads(settings)
            every = unreserved_tokens(backend)
            special = {token.content: number for number, token in every.items()}
            start, end, pad = (special[config[f"{name}_token"]] for name in ("bos", "eos", "pad"))
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise TILoaderError(f"{export.path / folder} is damaged ({error}). Export again.") from error
        note = config.get(saved_tokens.STATE_KEY)
        self.lexicon, ours = Lexicon(), set[int]()
        for entry in saved_tokens.entries_in(backend, note) if note else ():
            self.lexicon.add(entry)
            ours.update(entry.table_ids)
        added = {number: token for number, token in every.items() if number not in ours}
        split_special = bool(config.get("split_special_tokens"))
        self.words = Words(backend, added, start=start, end=end, pad=pad, split_special=split_special)
        self.length = min(config.get("model_max_length", encoder.runner.length), encoder.runner.length)


def array_entries(encoders: Sequence[ExportedEncoder], version: Version, data: bytes) -> list[Entry]:
    """Decode a registry version's file into an entry for each encoder, with NumPy's arrays for vectors."""
    embedding, trigger = embedding_of(version, data), f"<{version.reference}>"
    sockets, entries = [own.socket for own in encoders], []
    for encoder, index in zip(encoders, fit(trigger, widths_of(embedding), sockets), strict=True):
        with np.errstate(over="ignore"):
            vectors = embedding.arrays[index or 0].astype(encoder.learned.dtype)
        if not np.isfinite(vectors).all():
            raise BadValueError(f"{trigger} holds values that overflow {vectors.dtype}. Use another version of it.")
        entries.append(Entry(trigger, trigger, vectors))
    return entries


def windows_of(namespace: str | None, encoder: ExportedEncoder, batch: Batch) -> list[WindowInput]:
    """Return a batch's windows with their vectors.

    In the server an id always stands for the same vector, so a window's ids are its key in the cache of results. The
    key has the namespace too, because a hit would tell one tenant what another has asked. Only the empty window is
    shared.
    """
    ids, mask = batch.framed()
    base, windows = encoder.runner.base, []
    vectors = {use.entry.private_id: use.entry.vectors for plan in batch.plans for use in plan.uses}

    def vector(token: int) -> Array:
        row = token % MAX_ROWS
        found: Array = vectors[token - row][row] if token >= FIRST_PRIVATE_ID else encoder.learned[token - base]
        return found

    for number, window in enumerate(batch.windows):
        own = [vector(token) for token in window.ids if token >= base]
        key, own_mask = window.ids and (namespace, window.ids), mask[number] if encoder.masked else None
        windows.append(WindowInput(key, ids[number], np.array(own) if own else None, own_mask))
    return windows
