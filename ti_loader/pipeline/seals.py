"""Proof that saved tokenizers and text encoders are of one save.

They are separate files, so a `save_pretrained` that is killed can leave some old and some new. A trigger would then
fire whatever is in its rows. So a tokenizer's note carries a seal: the checksums of the rows that it was saved with.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from ti_loader.errors import BadValueError
from ti_loader.pipeline import rows
from ti_loader.pipeline.models import Encoder, token_table
from ti_loader.pipeline.vocabulary import ATTRIBUTE
from ti_loader.prompts.saved_tokens import STATE_KEY, entries_in

_KEY = "seal"
_WAY_OUT = (
    "A save may have been interrupted, so save the pipeline again. If the change was meant, remove the "
    f"{STATE_KEY!r} entry from each tokenizer_config.json, and the tokens are then the model's own."
)


def _checksum(vectors: torch.Tensor) -> str:
    """Of the values after rounding to both half types, so that opening a save in one of those keeps it."""
    return hashlib.sha256(vectors.float().bfloat16().half().numpy().tobytes()).hexdigest()[:16]


def add(saved: Mapping[str, tuple[Any, torch.Tensor]]) -> None:
    """Seal stock tokenizers that are about to be saved. They come by suffix, each with its token table."""
    sealed: dict[str, dict[str, Any]] = {}
    for suffix, (tokenizer, table) in saved.items():
        if note := tokenizer.init_kwargs.get(STATE_KEY):
            sealed[suffix] = {}
            for record in (record for record in note["triggers"] if record["learned"]):
                ids = list(map(tokenizer.backend_tokenizer.token_to_id, record["tokens"]))
                # Rounding to float16 first can change the later roundings.
                checksums = sorted({_checksum(table[ids]), _checksum(table[ids].half())})
                sealed[suffix][record["trigger"]] = {"ids": ids, "checksums": checksums}
    save = hashlib.sha256(repr(sealed).encode()).hexdigest()[:16]
    for suffix, triggers in sealed.items():
        seal = {"save": save, "suffixes": list(sealed), "triggers": triggers}
        saved[suffix][0].init_kwargs[STATE_KEY][_KEY] = seal


def check(pairs: Mapping[str, tuple[Any, Encoder]]) -> None:
    """Refuse tokenizers, given by suffix with their encoders, that were saved with others. Paired ones pass."""
    notes = {suffix: note for suffix, (own, _) in pairs.items() if (note := _unchecked_note(own)) is not None}
    for suffix, note in notes.items():
        if seal := note.get(_KEY):
            _check_rows(*pairs[suffix], note)
            for other in notes.keys() & seal["suffixes"] if suffix in seal["suffixes"] else ():
                if notes[other].get(_KEY, {}).get("save") != seal["save"]:
                    raise BadValueError(
                        f"tokenizer{suffix} was saved with other embeddings than tokenizer{other}. {_WAY_OUT}"
                    )


def _unchecked_note(tokenizer: Any) -> Any:
    if own := vars(tokenizer).get(ATTRIBUTE):
        return None if own.table else own.saved_note
    return tokenizer.init_kwargs.get(STATE_KEY, {})


def _check_rows(tokenizer: Any, encoder: Encoder, note: Mapping[str, Any]) -> None:
    size, triggers = token_table(encoder).weight.shape[0], note[_KEY]["triggers"]
    own = vars(tokenizer).get(ATTRIBUTE)
    entries = own.lexicon.entries.values() if own else entries_in(tokenizer.backend_tokenizer, note)
    named = {entry.trigger: list(entry.table_ids) for entry in entries if entry.saved}
    first_tokens = {record["trigger"]: record["tokens"][0] for record in note["triggers"]}
    for trigger, sealed in triggers.items():
        ids = named.get(trigger, sealed["ids"])
        if max(ids) >= size:
            continue  # Pairing refuses a trigger that has no rows.
        matches = _checksum(rows.read_rows(encoder, ids)) in sealed["checksums"]
        if trigger in named and not matches:
            raise BadValueError(
                f"The tokenizer was saved with the embedding {trigger!r}, but this text encoder has other vectors "
                f"in its place. {_WAY_OUT}"
            )
        # The note and the tokens are in two files as well. Tokens that diffusers has unloaded took their rows along.
        token = tokenizer.backend_tokenizer.id_to_token(ids[0])
        if trigger not in named and matches and token not in (None, first_tokens[trigger]):
            raise BadValueError(f"The tokenizer gives the vectors of {trigger!r} the name {token!r}. {_WAY_OUT}")
