"""Maps triggers to their vectors for one text encoder, and finds their uses in a text."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ti_loader.errors import BadValueError
from ti_loader.prompts import triggers

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding

MAX_ROWS = 2048
FIRST_PRIVATE_ID = 1 << 61


def new_private_id() -> int:
    """Return the first of `MAX_ROWS` new private ids: random token ids that lie far past any token table.

    A private id stands for one vector, so that the vector needs no row in the table. Bit 30 is set because CLIP casts
    ids to 32 bits when it looks for the end token.
    """
    return FIRST_PRIVATE_ID | 1 << 30 | secrets.randbits(50) * MAX_ROWS


@dataclass(eq=False)
class Entry:
    """What one trigger stands for in one text encoder. An entry's vectors never change.

    A placeholder is an entry with rows in the token table but no vectors: the caller fills those rows. An entry with
    neither vectors nor rows is read as text, because its embedding has no part for this encoder.

    Attributes:
        trigger: The trigger as it was given.
        key: The trigger as CLIP reads it, from `triggers.key_of`.
        vectors: A `[N, D]` tensor or NumPy array, or None.
        embedding: The embedding that the vectors are a part of.
        magnitude: The largest absolute value of the vectors.
        table_ids: Its rows of the token table. The entries of a tenant, a scope or a registry reference have none.
        private_id: Row `n` of the vectors has the id `private_id + n`, whether or not it is in a table.
        aliases: Further names for all the rows.
        row_triggers: A name for each single row, such as `<s0>` and `<s1>`.
        spelling: The text that an encoder with no part reads in place of what was typed. A registry reference has
            `<name>` here, so that its version or alias does not reach that encoder.
        saved: Whether the vectors are in the rows of a saved token table, and have not been read from there yet.
    """

    trigger: str
    key: str
    vectors: Any = None
    embedding: "Embedding | None" = None
    magnitude: float = 0.0
    table_ids: tuple[int, ...] = ()
    private_id: int = field(default_factory=new_private_id)
    aliases: tuple[str, ...] = ()
    row_triggers: tuple[str, ...] = ()
    spelling: str | None = None
    saved: bool = False

    @property
    def rows(self) -> range:
        """The indexes of its vectors."""
        return range(len(self.table_ids) if self.vectors is None else self.vectors.shape[0])

    def other_names(self) -> dict[str, Sequence[int]]:
        """Map the keys of its aliases and row triggers to their rows. They fire only while no trigger has that key."""
        names = {name: self.rows[row : row + 1] for row, name in enumerate(self.row_triggers)}
        names |= dict.fromkeys(self.aliases, self.rows)
        return {triggers.key_of(name): rows for name, rows in names.items()}


class Use(NamedTuple):
    """One use of a trigger: the characters `start` to `end` of a text stand for these rows of an entry."""

    start: int
    end: int
    key: str
    entry: Entry
    rows: Sequence[int]

    @property
    def ids(self) -> list[int]:
        """The token ids of these rows.

        They are private ids, which mean the same vectors whatever is loaded later. A placeholder has no vectors, so it
        gives its rows of the token table.
        """
        entry = self.entry
        if entry.vectors is None:
            return [entry.table_ids[row] for row in self.rows]
        return [entry.private_id + row for row in self.rows]


class Lexicon:
    """A set of entries that can be searched for in text.

    Attributes:
        entries: The entries, by the key of their trigger.
        others: For the key of each alias and row trigger, the entries that have it, each with the rows that it means.
        index: All those keys, arranged for searching.
        identity: An object by which a scope recognises the lexicon that it was opened over.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.others: dict[str, dict[Entry, Sequence[int]]] = {}
        self.index = triggers.TriggerIndex()
        self.identity = object()

    def add(self, entry: Entry) -> None:
        """Add an entry, in place of any with the same key."""
        self.remove(entry.key)
        self.entries[entry.key] = entry
        self.index.count(entry.key, 1)
        for key, rows in entry.other_names().items():
            self.others.setdefault(key, {})[entry] = rows
            self.index.count(key, 1)

    def remove(self, key: str) -> Entry | None:
        entry = self.entries.pop(key, None)
        if entry is not None:
            self.index.count(key, -1)
            for other in entry.other_names():
                self.index.count(other, -1)
                del self.others[other][entry]
                if not self.others[other]:
                    del self.others[other]
        return entry


def look_up(key: str, lexicons: Sequence[Lexicon]) -> tuple[Entry, Sequence[int]] | None:
    """Return the entry and the rows that a key stands for, or None.

    An earlier lexicon hides a later one, and a trigger hides aliases and row triggers. An alias that two entries share
    stands for neither, and a row trigger that two share is an error.
    """
    for lexicon in lexicons:
        if entry := lexicon.entries.get(key):
            return entry, entry.rows
    for depth, lexicon in enumerate(lexicons):
        claims = [
            (entry, rows)
            for entry, rows in lexicon.others.get(key, {}).items()
            if not any(entry.key in inner.entries for inner in lexicons[:depth])
        ]
        if len(claims) > 1 and claims[0][0].row_triggers:
            owners = " and ".join(repr(entry.trigger) for entry, _ in claims[:2])
            raise BadValueError(f"{key} names a row of both {owners}. Use one of those triggers instead.")
        if claims:
            return claims[0] if len(claims) == 1 else None
    return None


def find(text: str, lexicons: Sequence[Lexicon]) -> list[Use]:
    """Return every use of a trigger in `text`, in order. Of uses that overlap, the longest is kept."""
    indexes = [lexicon.index for lexicon in lexicons if lexicon.entries]
    if not indexes:
        return []
    uses = [
        Use(start, end, key, *found)
        for start, end, key in triggers.candidates(text, indexes)
        if (found := look_up(key, lexicons))
    ]
    return triggers.longest(uses, len(text)) if len(uses) > 1 else uses


def split(text: str, uses: Sequence[Use]) -> list[str | Use]:
    """Split a text into plain text and uses, alternately. A use that has no rows becomes part of the plain text."""
    pieces: list[str | Use] = []
    plain, position = "", 0
    for use in uses:
        plain += text[position : use.start]
        position = use.end
        if use.rows:
            pieces += [plain, use]
            plain = ""
        else:
            plain += use.entry.spelling or text[use.start : use.end]
    return [*pieces, plain + text[position:]]
