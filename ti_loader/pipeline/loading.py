"""Loads embeddings into a pipeline and unloads them. Everything is checked before anything changes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ti_loader import display
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.formats.refusals import RefusalKind, UnusableFileError
from ti_loader.pipeline import rows
from ti_loader.pipeline.id_table import check_fit, check_plain, is_plain, is_quantised
from ti_loader.pipeline.slots import Slot, make_room
from ti_loader.pipeline.vocabulary import LOCK
from ti_loader.prompts.entries import entries_for
from ti_loader.prompts.lexicon import Entry, Lexicon, look_up
from ti_loader.prompts.triggers import key_of
from ti_loader.sources import Skipped, SourceContents, warn_of_skipped
from ti_loader.sources.selection import NameTaken


@dataclass(frozen=True)
class LoadReport:
    """The result of a load: which embeddings were loaded, and which files were skipped or renamed.

    Attributes:
        loaded: The triggers that were loaded.
        skipped: A dict with the reason for each file of a folder or prefix that did not load. `skipped.counts` gives
            the number of files for each kind of reason.
        renamed: For each file of a folder whose own trigger was taken, the trigger that it got instead, with the
            file as the value.

    Example:
        >>> report = pipe.load_textual_inversion_embeddings(["cat-toy.pt", "EasyNegative.safetensors"])
        >>> report.loaded, len(report.skipped), report.renamed
        (['cat-toy', 'EasyNegative'], 0, {})
    """

    loaded: list[str]
    skipped: Skipped
    renamed: dict[str, str] = field(default_factory=dict)

    def _repr_html_(self) -> str:
        parts = [
            display.words(self.loaded),
            display.folded(f"{len(self.renamed)} renamed", display.table(self.renamed)),
        ]
        for kind, count in self.skipped.counts.items():
            reasons = {file: reason for file, reason in self.skipped.items() if self.skipped.kind_of(file) == kind}
            parts.append(display.folded(f"Skipped: {count} {kind}", display.table(reasons)))
        return display.box(f"Loaded {len(self.loaded)} embedding(s)", *parts)


class ClashAdvice(NamedTuple):
    """What an error suggests when a trigger is taken. It depends on which method the user called.

    Attributes:
        loaded: The advice if an embedding with that trigger is already loaded.
        word: The advice if the trigger is a vocabulary word. `WORD` stands for the trigger.
    """

    loaded: str = "Pass allow_replacement=True to replace it, or load it as {'<other-name>': source}."
    word: str = "Load it as {'<WORD>': source}, or shadow the word with allow_replacement=True."


BY_SOURCE = ClashAdvice()
BY_TOKEN = ClashAdvice("Unload that one first, or pass another token.", "Pass the token '<WORD>' instead.")
IN_LORA = ClashAdvice(
    "Pass allow_replacement=True to replace it, or unload that one first.",
    "Pass allow_replacement=True to shadow the word.",
)


class _EmbeddingChecker:
    """Checks that embeddings fit a pipeline's encoders and that their triggers are free.

    It keeps the entries that it makes on the way in `entries`, under the `id` of each embedding.
    """

    def __init__(self, slots: Sequence[Slot], *, replace: bool, shadow: bool, advice: ClashAdvice) -> None:
        self.slots, self.replace, self.shadow, self.advice = slots, replace, shadow, advice
        self.sockets = [slot.socket for slot in slots]
        self.weights = [slot.weight if is_plain(slot.weight) else None for slot in slots]
        self.lexicons = [slot.vocabulary.lexicon for slot in slots]
        # If the pipeline has CLIP, only CLIP's words can clash with a trigger. T5 has many more, and unlike a trigger
        # each of them matches only one spelling in upper and lower case.
        self.words = [slot.words for slot in slots if (slot.role.kind == "t5") == (slots[0].role.kind == "t5")]
        self.entries: dict[int, list[Entry]] = {}

    def is_word(self, key: str) -> bool:
        return any(words.is_word(key) for words in self.words)

    def __call__(self, embedding: Embedding, named: bool) -> None:
        """Raise if the embedding cannot be loaded. `named` is false for a file that was found in a folder."""
        try:
            entries = self.entries[id(embedding)] = entries_for(embedding, self.sockets)
        except BadValueError as error:
            raise UnusableFileError(str(error), RefusalKind.OTHER_MODEL) from None
        aliases = tuple(alias for alias in embedding.aliases if not self.is_word(key_of(alias)))
        for entry, weight in zip(entries, self.weights, strict=True):
            entry.aliases = aliases
            if entry.vectors is not None and weight is not None:
                check_fit(entry, weight)
        loaded = [lexicon.entries.get(entries[0].key) for lexicon in self.lexicons]
        if clash := next((old for old in loaded if old and old.rows), None):
            # When a folder is loaded again, its unchanged files do not clash with themselves.
            is_same = not named and all(old and old.embedding and old.embedding == embedding for old in loaded)
            if not self.replace and not is_same:
                raise NameTaken(
                    f"{embedding.label} clashes with {clash.trigger!r}, which is already loaded. {self.advice.loaded}"
                )
        elif not self.shadow and self.is_word(entries[0].key):
            raise NameTaken(
                f"{embedding.label} clashes with a word that is already in {_vocabulary_name(self.slots)}'s "
                f"vocabulary. {self.advice.word.replace('WORD', embedding.trigger)}",
                is_word=True,
            )


def checked_entries(
    slots: Sequence[Slot], reading: SourceContents, *, replace: bool, shadow: bool, advice: ClashAdvice = BY_SOURCE
) -> tuple[list[list[Entry]], LoadReport]:
    """Check the embeddings that were read, and make each slot's entries for them, without changing the pipeline.

    `replace` allows a trigger that is already loaded, and `shadow` allows one that is a vocabulary word.
    """
    checker = _EmbeddingChecker(slots, replace=replace, shadow=shadow, advice=advice)
    embeddings, skipped = reading.select(checker, aliases_in_use=checker.lexicons[0].others)
    entries = [[checker.entries[id(embedding)][index] for embedding in embeddings] for index in range(len(slots))]
    # A quantised table is not the fault of any file, so it fails the whole load instead of skipping files.
    for slot, own in zip(slots, entries, strict=True):
        if any(entry.vectors is not None for entry in own):
            check_plain(slot.weight)
    warn_of_skipped(skipped)  # This comes before any change, because a filter can turn a warning into an error.
    return entries, LoadReport([embedding.trigger for embedding in embeddings], skipped, _renamed(reading, embeddings))


def _renamed(reading: SourceContents, chosen: Sequence[Embedding]) -> dict[str, str]:
    """The file of each embedding that was found in a folder and got a trigger other than its own."""
    own = {item.source: {found.trigger for found in item.embeddings} for item in reading.items if not item.named}
    return {e.trigger: e.source for e in chosen if e.source and e.source in own and e.trigger not in own[e.source]}


def _vocabulary_name(slots: Sequence[Slot]) -> str:
    return "T5" if slots[0].role.kind == "t5" else "CLIP"


def load(
    slots: Sequence[Slot], reading: SourceContents, *, replace: bool, shadow: bool, advice: ClashAdvice = BY_SOURCE
) -> LoadReport:
    """Load embeddings for every pipeline that shares these tokenizers. A tenant's get no rows of the token table."""
    with LOCK:
        entries, report = checked_entries(slots, reading, replace=replace, shadow=shadow, advice=advice)
        if not any(slot.vocabulary.parent for slot in slots):
            _give_rows(slots, entries)
        for slot, own in zip(slots, entries, strict=True):
            for entry in own:
                slot.vocabulary.lexicon.add(entry)
    return report


def _give_rows(slots: Sequence[Slot], entries: Sequence[Sequence[Entry]]) -> None:
    """Put new entries into the token tables, and free the rows of the entries that they replace.

    A replacement of the same size keeps the old rows, so the ids that a DataLoader's workers know stay right.
    """
    replaced: list[list[Entry]] = []
    for slot, own in zip(slots, entries, strict=True):
        loaded = slot.vocabulary.lexicon.entries
        replaced.append([loaded[entry.key] for entry in own if entry.key in loaded])
        for entry in own:
            if (old := loaded.get(entry.key)) and len(old.rows) == len(entry.rows) and slot.table.holds(old):
                entry.table_ids = old.table_ids
    make_room(slots, [sum(len(entry.rows) for entry in own if not entry.table_ids) for own in entries])
    for slot, own, olds in zip(slots, entries, replaced, strict=True):
        rows.place(slot.encoder, own)
        rows.release(slot.encoder, olds)


def unload(slots: Sequence[Slot], triggers: str | Iterable[str] | None) -> None:
    """Unload these triggers, or all of them for None. If one is not loaded, this raises and unloads nothing."""
    lexicons = [slot.vocabulary.lexicon for slot in slots]
    several = isinstance(triggers, Iterable) and not isinstance(triggers, str)
    names = list(triggers) if several and triggers is not None else [triggers]
    with LOCK:
        if triggers is None:
            keys = [key for own in lexicons for key, entry in own.entries.items() if entry.embedding]
        else:
            keys = [_loaded_key(name, lexicons) for name in names]
        remove([(slot, lexicon, keys) for slot, lexicon in zip(slots, lexicons, strict=True)])


def remove(removals: Sequence[tuple[Slot, Lexicon, Sequence[str]]]) -> None:
    """Take these keys out of each lexicon, and erase their rows from its slot's token table."""
    with LOCK:
        for slot, lexicon, keys in removals:
            if is_quantised(slot.weight) and any(
                lexicon.entries[key].table_ids for key in keys if key in lexicon.entries
            ):
                check_plain(slot.weight)
        for slot, lexicon, keys in removals:
            rows.release(slot.encoder, [entry for key in keys if (entry := lexicon.remove(key))])


def _loaded_key(trigger: object, lexicons: Sequence[Lexicon]) -> str:
    for lexicon in lexicons:
        found = look_up(key_of(trigger), [lexicon]) if isinstance(trigger, str) else None
        if found and found[1] and found[1] == found[0].rows:
            return found[0].key
    raise BadValueError(
        f"{trigger!r} is not loaded, so nothing was unloaded. `pipe.textual_inversions` lists the triggers. "
        "A scoped one ends with its `with` block, and a tenant's pipeline unloads only its own."
    )


class LoadedEmbeddings(Mapping[str, Embedding]):
    """A live, read-only view of the embeddings that this thread or task sees. Keys match as triggers do."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._parts = [slot.role.part for slot in slots]
        self._vocabularies = [slot.vocabulary for slot in slots]

    def __getitem__(self, trigger: str) -> Embedding:
        key = key_of(trigger) if isinstance(trigger, str) else ""
        with LOCK:
            found = [look_up(key, vocabulary.lexicons()) for vocabulary in self._vocabularies]
        entries = {
            part: own[0]
            for part, own in zip(self._parts, found, strict=True)
            if own and own[0].key == key and own[0].vectors is not None
        }
        first = next((entry.embedding for entry in entries.values()), None)
        if first is None:
            raise KeyError(trigger)
        if first.encoders == tuple(entries) and all(entry.embedding is first for entry in entries.values()):
            return first
        return replace(first, vectors=tuple(entry.vectors for entry in entries.values()), encoders=tuple(entries))

    def _triggers(self) -> list[str]:
        entries = (item for vocabulary in self._vocabularies for item in vocabulary.entries().items())
        return list({key: entry.trigger for key, entry in entries if entry.vectors is not None}.values())

    def __iter__(self) -> Iterator[str]:
        return iter(self._triggers())

    def __len__(self) -> int:
        return len(self._triggers())

    def __repr__(self) -> str:
        return repr({trigger: embedding.shapes for trigger, embedding in self.items()})
