"""Checks that a pipeline's saved tokenizers and text encoders come from the same `save_pretrained`.

They are separate files, so a save that is killed can leave some old and some new. A trigger would then fire whatever is
in its rows. To detect that, ti_loader's entry in `tokenizer_config.json`, the *note*, carries a *seal*: checksums of
the rows that the tokenizer was saved with.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from ti_loader.errors import BadValueError
from ti_loader.pipeline import rows
from ti_loader.pipeline.text_encoders import Encoder, TextTokenizer, token_table
from ti_loader.pipeline.vocabulary import ATTRIBUTE, Vocabulary, is_paired
from ti_loader.prompts.saved_tokens import STATE_KEY, entries_in

_KEY = "seal"
_WAY_OUT = (
    "A save may have been interrupted, so save the pipeline again. If the change was meant, remove the "
    f"{STATE_KEY!r} entry from each tokenizer_config.json, and the tokens are then the model's own."
)


def _checksum(vectors: torch.Tensor) -> str:
    """A checksum of the values after rounding to bfloat16 and float16, so it holds for a save opened in either."""
    return hashlib.sha256(vectors.float().bfloat16().half().numpy().tobytes()).hexdigest()[:16]


def add(saved: Mapping[str, tuple[TextTokenizer, torch.Tensor]]) -> None:
    """Add a seal to each tokenizer that is about to be saved. `saved` maps a suffix to a tokenizer and its table."""
    sealed: dict[str, dict[str, object]] = {}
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


def check(pairs: Mapping[str, tuple[TextTokenizer, Encoder]]) -> None:
    """Refuse tokenizers that were not saved together with these encoders, or with each other.

    `pairs` maps a component's suffix, such as `"_2"`, to a tokenizer and its encoder. A tokenizer that is already
    paired with an encoder is not checked again.
    """
    notes = {suffix: note for suffix, (own, _) in pairs.items() if (note := _unchecked_note(own)) is not None}
    for suffix, note in notes.items():
        if seal := note.get(_KEY):
            _check_rows(*pairs[suffix], note)
            for other in notes.keys() & seal["suffixes"] if suffix in seal["suffixes"] else ():
                if notes[other].get(_KEY, {}).get("save") != seal["save"]:
                    raise BadValueError(
                        f"tokenizer{suffix} was saved with other embeddings than tokenizer{other}. {_WAY_OUT}"
                    )


def _unchecked_note(tokenizer: TextTokenizer) -> Mapping[str, Any] | None:
    """A tokenizer's note, which is empty if it was saved without one. It is None once the tokenizer is paired."""
    if is_paired(tokenizer):
        return None
    has_vocabulary = ATTRIBUTE in vars(tokenizer)
    return Vocabulary.of(tokenizer).saved_note if has_vocabulary else tokenizer.init_kwargs.get(STATE_KEY, {})


def _check_rows(tokenizer: TextTokenizer, encoder: Encoder, note: Mapping[str, Any]) -> None:
    """Compare the encoder's rows with the checksums in the note's seal."""
    size, triggers = token_table(encoder).weight.shape[0], note[_KEY]["triggers"]
    own = vars(tokenizer).get(ATTRIBUTE)
    entries = own.lexicon.entries.values() if own else entries_in(tokenizer.backend_tokenizer, note)
    named = {entry.trigger: list(entry.table_ids) for entry in entries if entry.saved}
    first_tokens = {record["trigger"]: record["tokens"][0] for record in note["triggers"]}
    for trigger, sealed in triggers.items():
        ids = named.get(trigger, sealed["ids"])
        if max(ids) >= size:
            continue  # A trigger whose rows are missing is refused later, when the tokenizer is paired.
        matches = _checksum(rows.read_rows(encoder, ids)) in sealed["checksums"]
        if trigger in named and not matches:
            raise BadValueError(
                f"The tokenizer was saved with the embedding {trigger!r}, but this text encoder has other vectors "
                f"in its place. {_WAY_OUT}"
            )
        # The note and the tokens are in separate files too, so another save's token can name these rows. That is not
        # so after diffusers has unloaded a token, because it removes the rows as well and the checksum then differs.
        token = tokenizer.backend_tokenizer.id_to_token(ids[0])
        if trigger not in named and matches and token not in (None, first_tokens[trigger]):
            raise BadValueError(f"The tokenizer gives the vectors of {trigger!r} the name {token!r}. {_WAY_OUT}")
