"""Holds ti_loader's state for one tokenizer: its triggers, its registry, its syntax and its encoder's ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken

from ti_loader.errors import NotFoundError
from ti_loader.pipeline import scopes
from ti_loader.pipeline.id_table import IdTable
from ti_loader.pipeline.text_encoders import TextTokenizer
from ti_loader.prompts import lexicon
from ti_loader.prompts.conditioning import EncodedWindows
from ti_loader.prompts.lexicon import Entry, Lexicon, Use
from ti_loader.prompts.syntax import NO_SYNTAX, Syntax
from ti_loader.prompts.words import Words, reserved_token, unreserved_tokens
from ti_loader.registry import Version
from ti_loader.registry.references import ReferenceLoader
from ti_loader.threads.locks import fork_safe_lock
from ti_loader.threads.recent import Recent

# This lock makes a load or an unload in several encoders one step. It also guards the padding and truncation settings
# of transformers' tokenizers, which each call changes. It is never held during I/O or the encoding of a prompt.
LOCK = fork_safe_lock()

ATTRIBUTE = "ti_loader_vocabulary"


class _TokenCache(NamedTuple):
    """What was worked out from a tokenizer's tokens. It is valid while the tokenizer has the same `settings`."""

    settings: tuple[object, ...]
    added: dict[int, AddedToken]
    words: Words


class Vocabulary:
    """The triggers and settings of one tokenizer.

    It is stored on the tokenizer and not on the pipeline, so that all pipelines that share the tokenizer share it.

    Attributes:
        lexicon: The entries that were loaded through this tokenizer.
        parent: For a tenant's tokenizer, the vocabulary that it adds to. A tenant's entries get no rows of the table.
        table: The `IdTable` of the encoder that the tokenizer is paired with.
        references: The entries loaded from the registry, and the index of this tokenizer's slot among them.
        has_parents_registry: Whether references are looked up through the parent instead.
        syntax: How its pipelines read weights and other markup in prompts.
        empty_prompt: The encoder's cached states for the empty prompt, each with a fingerprint of the encoder.
        placeholders: The entries that have rows but no vectors, by each of their ids. They come from
            `add_placeholder_tokens`, or from a saved tokenizer that is not paired yet.
        saved_note: What the tokenizer's files said about its triggers, if it was opened with any.
        cache: The tokenizer's added tokens and `Words`, which are slow to work out.
    """

    def __init__(self, parent: Vocabulary | None = None) -> None:
        self.lexicon, self.parent = Lexicon(), parent
        self.table: IdTable | None = parent.table if parent else None
        self.references: tuple[ReferenceLoader, int] | None = None
        self.has_parents_registry = parent is not None
        self.syntax: Syntax = parent.syntax if parent else NO_SYNTAX
        self.empty_prompt: Recent[tuple[object, EncodedWindows]] = parent.empty_prompt if parent else Recent(4)
        self.placeholders: dict[int, Entry] = {}
        self.saved_note: dict[str, Any] = {}
        self.cache: _TokenCache | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"cache": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.table:
            self.table.in_use = True

    @staticmethod
    def of(tokenizer: object) -> Vocabulary:
        vocabulary: Vocabulary = vars(tokenizer)[ATTRIBUTE]
        return vocabulary

    @property
    def chain(self) -> list[Vocabulary]:
        """This vocabulary, its parent, and so on."""
        return [self, *self.parent.chain] if self.parent else [self]

    @property
    def root(self) -> Vocabulary:
        return self.chain[-1]

    def lexicons(self) -> list[Lexicon]:
        """The lexicons that this thread or task sees. A trigger in an earlier one hides that in a later one."""
        return scopes.visible([own.lexicon for own in self.chain])

    def entries(self) -> dict[str, Entry]:
        """Every entry that this thread or task sees, by its key."""
        with LOCK:
            return {key: entry for layer in reversed(self.lexicons()) for key, entry in layer.entries.items()}

    def add_placeholder(self, entry: Entry) -> None:
        self.lexicon.add(entry)
        self.placeholders.update(dict.fromkeys(entry.table_ids, entry))

    def owner(self, token: int) -> tuple[Entry, int] | None:
        """The entry that an id stands for and the index of its vector, or None if the id stands for none."""
        for own in self.chain:
            if entry := own.placeholders.get(token):
                return entry, entry.table_ids.index(token)
        return self.table.owner(token) if self.table else None

    def ids_of(self, entry: Entry, rows: Sequence[int]) -> list[int]:
        """The ids to give a caller for these vectors: rows of the token table if possible, or else private ids."""
        if entry.vectors is None or self.table is None or self.table.hand_out(entry):
            return [entry.table_ids[row] for row in rows]
        self.table.lend(entry)
        return [entry.private_id + row for row in rows]

    def find(self, text: str) -> list[Use]:
        """The uses of loaded, scoped and tenant's triggers in a text."""
        with LOCK:
            return lexicon.find(text, self.lexicons())

    def resolve(self, text: str, uses: list[Use], words: Words, versions: dict[str, Version]) -> list[Use]:
        """Add the text's registry references to what `find` gave. This may wait for the registry."""
        chain = self.chain
        loaded = [own.lexicon for own in chain]
        if found := next(own.references for own in chain if not own.has_parents_registry):
            try:
                uses = found[0].added_to(text, uses, words, found[1], versions)
            except NotFoundError:
                scopes.refuse_out_of_reach(text, uses, loaded)
                raise
        scopes.refuse_out_of_reach(text, uses, loaded)
        return uses


def is_paired(tokenizer: object) -> bool:
    """Whether ti_loader has paired this tokenizer with a text encoder."""
    vocabulary = getattr(tokenizer, "__dict__", {}).get(ATTRIBUTE)
    return vocabulary is not None and vocabulary.table is not None


def added_tokens(tokenizer: TextTokenizer) -> dict[int, AddedToken]:
    """A tokenizer's added tokens, without the reserved ones."""
    return _cached(tokenizer).added


def words_of(tokenizer: TextTokenizer) -> Words:
    """The object that splits plain text into this tokenizer's ids, without transformers' overhead."""
    return _cached(tokenizer).words


def _cached(tokenizer: TextTokenizer) -> _TokenCache:
    """The tokenizer's `_TokenCache`. Listing added tokens is slow with many reserved ones, so it is done rarely."""
    root, backend = Vocabulary.of(tokenizer).root, tokenizer.backend_tokenizer
    cache = root.cache
    settings = backend, tokenizer.pad_token, tokenizer.split_special_tokens
    if cache is None or cache.settings != settings:
        with LOCK:
            added = unreserved_tokens(backend)
            frame = {"start": tokenizer.bos_token_id, "end": tokenizer.eos_token_id, "pad": tokenizer.pad_token_id}
            words = Words(backend, added, **frame, split_special=tokenizer.split_special_tokens)
            cache = root.cache = _TokenCache(settings, added, words)
    return cache


def reserve(tokenizer: TextTokenizer, size: int) -> None:
    """Add reserved tokens until the tokenizer has `size` ids."""
    backend = tokenizer.backend_tokenizer
    if size and backend.id_to_token(size - 1) is None:  # `len` takes milliseconds, as it copies the vocabulary.
        backend.add_tokens([AddedToken(reserved_token(i), normalized=False) for i in range(len(tokenizer), size)])
