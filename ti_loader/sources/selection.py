"""Which of the embeddings that were read are used, under which triggers, and why the others are not."""

import warnings
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from ti_loader.embedding import Embedding, changed
from ti_loader.errors import AccessError, BadValueError, NotFoundError
from ti_loader.formats.refusals import RefusalKind, UnusableFileError
from ti_loader.prompts.triggers import key_of

_SHOWN = 3  # How many files of each kind the warning lists.
_TRIED = 4  # How many of its aliases a file may try in place of a trigger that is taken.
Check = Callable[[Embedding, bool], object]


@dataclass
class SourceItem:
    """What one file or value holds. One that the caller `named` must load; one from a folder may be skipped."""

    source: str
    embeddings: list[Embedding]
    named: bool = True
    error: Exception | None = None

    @property
    def problem(self) -> str | None:
        return str(self.error) if self.error else None


class Skipped(dict[str, str]):
    """For each file of a folder that was left out, the reason. The keys are the files' locations.

    `counts` sums them up by kind, such as `{"for another model": 115, "damaged or incomplete": 11}`.
    """

    def __init__(self, *reasons: Mapping[str, str]) -> None:
        super().__init__(*reasons)
        self._kinds: dict[str, RefusalKind] = {}

    def add(self, source: str, error: Exception) -> None:
        usual = RefusalKind.UNREADABLE if isinstance(error, NotFoundError | AccessError) else RefusalKind.OTHER
        self[source], self._kinds[source] = str(error), error.kind if isinstance(error, UnusableFileError) else usual

    def kind_of(self, source: str) -> str:
        return self._kinds.get(source, RefusalKind.OTHER).value

    @property
    def counts(self) -> dict[str, int]:
        """How many files were left out for each kind of reason, the commonest first."""
        return dict(Counter(map(self.kind_of, self)).most_common())


def warn_of_skipped(skipped: Skipped) -> None:
    if not skipped:
        return
    counts = skipped.counts
    lines = [f"Skipped {len(skipped)} file(s): {', '.join(f'{count} {kind}' for kind, count in counts.items())}."]
    for kind, count in counts.items():
        lines += [reason for source, reason in skipped.items() if skipped.kind_of(source) == kind][:_SHOWN]
        lines += [f"... and {count - _SHOWN} more {kind}."] * (count > _SHOWN)
    warnings.warn("\n  ".join(lines), stacklevel=2)


class NameTaken(UnusableFileError):
    """An embedding would load, but its trigger is another embedding's or, with `is_word`, a vocabulary word."""

    def __init__(self, message: str, *, is_word: bool = False) -> None:
        super().__init__(message, RefusalKind.NAME_TAKEN)
        self.is_word = is_word


@dataclass
class SourceContents:
    """All that was read from a call's sources, before clashes between triggers are settled."""

    items: list[SourceItem] = field(default_factory=list)

    def select(
        self,
        check: Check,
        key: Callable[[str], str] = key_of,
        *,
        rename: bool = True,
        aliases_in_use: Container[str] = (),
    ) -> tuple[list[Embedding], Skipped]:
        """The embeddings to use, each trigger once, and why files of folders were skipped.

        Args:
            check: It is given each embedding and whether it was named, and raises `BadValueError` to refuse it.
            key: What makes two triggers the same.
            rename: Whether a folder's file whose trigger is taken may have another: its stem, or a word in brackets.
            aliases_in_use: The keys of other embeddings' aliases, which such a new trigger must not hide.
        """
        chooser, skipped, taken = _Chooser(check, key), Skipped(), []
        for item in sorted(self.items, key=lambda item: not item.named):
            if item.error:
                skipped.add(item.source, item.error)
                continue
            try:
                chooser.take(item, chooser.admit)
            except BadValueError as error:
                if item.named:
                    raise
                skipped.add(item.source, error)
                if rename and isinstance(error, NameTaken):
                    taken.append(item)
        if taken:  # This comes last, so that a name that is made up never displaces a file's own.
            chooser.note_aliases(aliases_in_use)
        for item in taken:
            try:
                chooser.take(item, chooser.admit_under_any_name)
            except BadValueError as error:
                skipped.add(item.source, error)
            else:
                del skipped[item.source]
        return list(chooser.chosen.values()), skipped


class _Chooser:
    """Collects the chosen embeddings, by the key of each trigger. It takes all of a file's embeddings, or none."""

    def __init__(self, check: Check, key: Callable[[str], str]) -> None:
        self.check, self.key = check, key
        self.chosen: dict[str, Embedding] = {}
        self._of_item: dict[str, Embedding] = {}
        self._aliases: list[Container[str]] = []

    def take(self, item: SourceItem, admit: Check) -> None:
        self._of_item = {}
        for embedding in item.embeddings:
            admit(embedding, item.named)
        self.chosen.update(self._of_item)

    def admit(self, embedding: Embedding, named: bool) -> None:
        """Check an embedding and note it. A copy of one that is chosen only adds its names to that one."""
        self.check(embedding, named)
        name = self.key(embedding.trigger)
        if first := self._of_item.get(name) or self.chosen.get(name):
            if not first.has_vectors_of(embedding):
                raise NameTaken(
                    f"{embedding.label} clashes with {first.trigger!r} from {first.source or 'memory'}. "
                    "Give one of them another name."
                )
            new = [alias for alias in embedding.aliases if alias not in first.aliases]
            embedding = changed(first, more_aliases=(*first.more_aliases, *new)) if new else first
            self.check(embedding, named)
        self._of_item[name] = embedding

    def note_aliases(self, in_use: Container[str]) -> None:
        self._aliases = [in_use, {key_of(alias) for embedding in self.chosen.values() for alias in embedding.aliases}]

    def admit_under_any_name(self, embedding: Embedding, named: bool) -> None:
        """Try its own trigger, then each alias that is free. A word is tried again in angle brackets."""
        free = [name for name in embedding.aliases[-_TRIED:] if not any(key_of(name) in keys for keys in self._aliases)]
        # The list is taken from its end, and the file's stem is the last alias.
        waiting = [*(changed(embedding, trigger=name, alias=None, more_aliases=()) for name in free), embedding]
        refusals = []
        while waiting:
            candidate = waiting.pop()
            try:
                return self.admit(candidate, named)
            except NameTaken as refusal:
                refusals.append(refusal)
                if refusal.is_word and not candidate.trigger.startswith("<"):
                    waiting.append(changed(candidate, trigger=f"<{candidate.trigger}>"))
        raise refusals[0]
