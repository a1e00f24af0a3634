"""Defines a record, which holds all that is known of one name, and its JSON form. Nothing here touches a store."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypedDict

from ti_loader.errors import BadValueError, NotFoundError, TILoaderError, check_format
from ti_loader.registry import layout
from ti_loader.registry.names import LATEST, spelling_of
from ti_loader.registry.values import Event, Version

MAX_NOTE = 2000
_DIGEST = re.compile("[0-9a-f]{64}")
_dumps = json.JSONEncoder(separators=(",", ":")).encode


def checked_note(text: object, kind: str = "note") -> str | None:
    """Return a note or a description unchanged, or refuse one that is not text or is too long."""
    if text is not None and (not isinstance(text, str) or len(text) > MAX_NOTE):
        raise BadValueError(f"A {kind} is text of at most {MAX_NOTE} characters. Shorten it.")
    return text


class ChangeStamp(NamedTuple):
    """The random id and the note that one change leaves in the log.

    A writer whose reply was lost looks for the id, and so can tell that its change was made.
    """

    id: str
    note: str | None

    @classmethod
    def new(cls, note: object) -> ChangeStamp:
        return cls(secrets.token_hex(8), checked_note(note))

    def event(self, action: str, **fields: object) -> RecordLine:
        return RecordLine.of(**{"time": _now(), "action": action, **fields}, note=self.note, id=self.id)


class VersionFacts(TypedDict):
    """What a publish puts into the record for a new version. `Version` explains the fields that both have."""

    digest: str
    vectors_digest: str
    size: int
    shapes: list[list[int]]
    origin: str | None
    description: str | None
    triggers: list[str]
    metadata: dict[str, str]
    spelling: str | None  # The name with its capitals, if it was published with any.


class RecordLine(dict[str, Any]):
    """One version or one event as the record stores it, including any fields that a later release added.

    It must not be changed once it is made, because it caches its JSON.
    """

    text = ""  # Its JSON, once made. Caching that makes a change cost little more than copying the record.

    @classmethod
    def of(cls, **fields: object) -> RecordLine:
        """Make a line from the fields that are not None or an empty list or dict."""
        return cls({name: value for name, value in fields.items() if value not in (None, [], {})})

    def to_json(self) -> str:
        self.text = _dumps(self)
        return self.text


@dataclass(frozen=True)
class Record:
    """A name's versions, aliases and log. Each change returns a new record, or this one if nothing would change.

    Attributes:
        location: The location of its namespace or root.
        versions: A line for each number that was ever given. Of a purged version little more than the number is left.
        purges: How often the name was purged. A new file's key must hold the present count.
        unknown: Fields that a later release wrote. They are written back as they are.
    """

    address: layout.Address
    location: str
    versions: tuple[RecordLine, ...] = ()
    aliases: Mapping[str, int] = field(default_factory=dict)
    deleted: bool = False
    purges: int = 0
    log: tuple[RecordLine, ...] = ()
    unknown: Mapping[str, object] = field(default_factory=dict)
    _version_cache: dict[int, Version] = field(default_factory=dict, init=False, compare=False)

    @property
    def name(self) -> str:
        return self.address.name

    @property
    def newest(self) -> int:
        """The number of the newest version that is not purged, or 0."""
        return next((line["version"] for line in reversed(self.versions) if "purged" not in line), 0)

    @property
    def is_hidden(self) -> bool:
        """Whether listings leave the name out, because it is deleted or has no version left."""
        return self.deleted or not self.newest

    def numbers(self) -> list[int]:
        """Return the numbers of the versions that are not purged."""
        return [line["version"] for line in self.versions if "purged" not in line]

    def digests(self) -> set[str]:
        return {line["digest"] for line in self.versions if "purged" not in line}

    def blob_key(self, number: int) -> str:
        line = self.versions[number - 1]
        return layout.blob_key(self.name, line["digest"], line.get("purges"))

    def purged_keys_of_format_1(self) -> set[str]:
        """Return the keys of purged versions' files that are not in the name's own folder."""
        return {self.blob_key(line["version"]) for line in self.versions if "purged" in line and "digest" in line}

    def spelling(self) -> str:
        """Return the name with the capitals that it was last published with."""
        return spelling_of(self.name, (line.get("spelling", "") for line in reversed(self.versions))) or self.name

    def version(self, number: int) -> Version:
        """Return a version by its number, even if the name is deleted."""
        if number in self._version_cache:
            return self._version_cache[number]
        if not 1 <= number <= len(self.versions):
            raise self._lacks(f"version {number}")
        if "purged" in (line := self.versions[number - 1]):
            raise NotFoundError(f"{self.name}@{number} was purged, and cannot be brought back. Use another version.")
        with _as_damage(self.name):
            made = self._version_cache[number] = Version(
                name=self.name,
                **{name: line[name] for name in ("version", "digest", "vectors_digest", "size", "time")},
                shapes=tuple(map(tuple, line["shapes"])),
                origin=line.get("origin"),
                description=line.get("description"),
                aliases=tuple(alias for alias, target in self.aliases.items() if target == number),
                triggers=tuple(line.get("triggers", ())),
                metadata=dict(line.get("metadata", {})),
                namespace=self.address.namespace,
                location=self.location,
            )
        return made

    def select(self, selector: int | str) -> Version:
        """Return the version that a number, an alias or `latest` stands for. A deleted name has none."""
        if self.deleted:
            raise NotFoundError(f"{self.name!r} was deleted. `ti-loader delete --undo {self.name}` restores it.")
        if isinstance(selector, int):
            return self.version(selector)
        self._refuse_if_purged()
        if selector != LATEST and selector not in self.aliases:
            raise self._lacks(f"alias {selector!r}")
        return self.version(self.newest if selector == LATEST else self.aliases[selector])

    def _lacks(self, what: str) -> NotFoundError:
        purged = len(self.versions) - len(self.numbers())
        return NotFoundError(
            f"{self.name!r} has no {what}. It has versions 1 to {len(self.versions)}"
            f"{f' ({purged} purged)' if purged else ''}, and aliases: {', '.join(self.aliases) or 'none'}."
        )

    def _refuse_if_purged(self) -> None:
        if not self.newest:
            raise NotFoundError(f"{self.name!r} was purged, and cannot be brought back. Publish it anew.")

    def events(self) -> list[Event]:
        def note(line: RecordLine) -> str | None:
            is_plain_publish = line["action"] == "publish" and "note" not in line
            return self.versions[line["version"] - 1].get("description") if is_plain_publish else line.get("note")

        return [Event(e.get("time"), e["action"], e.get("version"), e.get("alias"), note(e)) for e in self.log]

    def has(self, stamp: ChangeStamp) -> bool:
        """Tell whether the change with this stamp is in the log already."""
        return any(line.get("id") == stamp.id for line in reversed(self.log))

    def _changed(self, event: RecordLine, **changes: Any) -> Record:
        return replace(self, **changes, log=(*self.log, event))

    def with_version(self, facts: VersionFacts, stamp: ChangeStamp) -> Record:
        line = RecordLine.of(version=len(self.versions) + 1, purges=self.purges, time=_now(), **facts)
        event = stamp.event("publish", time=line["time"], version=line["version"])
        return self._changed(event, versions=(*self.versions, line))

    def with_alias(self, alias: str, number: int, stamp: ChangeStamp) -> Record:
        if self.select(number).version == self.aliases.get(alias):
            return self
        return self._changed(stamp.event("alias", version=number, alias=alias), aliases={**self.aliases, alias: number})

    def with_deleted(self, deleted: bool, stamp: ChangeStamp) -> Record:
        self._refuse_if_purged()
        if deleted == self.deleted:
            return self
        return self._changed(stamp.event("delete" if deleted else "restore"), deleted=deleted)

    def without(self, number: int | None, stamp: ChangeStamp, stored_purges: int) -> Record:
        """Return the record after a purge of version `number`, or of all versions for None.

        The aliases and notes of those versions go with them. The new count of purges is higher than both the old one
        and `stored_purges`, which is the highest count in the key of any of the name's files.
        """
        if number is not None and not 1 <= number <= len(self.versions):
            raise self._lacks(f"version {number}")
        gone = {found for found in self.numbers() if number in (None, found)}
        purges = max(self.purges, stored_purges) + 1
        if not gone:  # The count still rises, so that the files of killed publishes can be removed.
            return replace(self, purges=purges)
        is_all = len(gone) == len(self.numbers())

        def scrubbed(event: RecordLine) -> RecordLine:
            goes = "note" in event and event["action"] != "purge" and (is_all or event.get("version") in gone)
            return RecordLine.of(**event | {"note": None}) if goes else event

        return replace(
            self,
            versions=tuple(_without_contents(line) if line["version"] in gone else line for line in self.versions),
            aliases={alias: target for alias, target in self.aliases.items() if target not in gone},
            deleted=self.deleted and not is_all,
            purges=purges,
            log=(*map(scrubbed, self.log), stamp.event("purge", version=number)),
        )

    def to_bytes(self) -> bytes:
        """Return the record as JSON, with a line for each version and each event."""

        def joined(own: Iterable[RecordLine]) -> str:
            return ",\n".join([line.text or line.to_json() for line in own])

        fields = {"format": layout.FORMAT, "name": self.name, "aliases": self.aliases, "deleted": self.deleted}
        head = _dumps({**fields, "purges": self.purges, **self.unknown}).removesuffix("}")
        return f'{head},"versions":[\n{joined(self.versions)}\n],"log":[\n{joined(self.log)}\n]}}\n'.encode()

    @classmethod
    def from_bytes(cls, data: bytes, address: layout.Address, location: str) -> Record:
        """Parse a stored record of any known format, and refuse one that is damaged."""
        with _as_damage(address.name) as subject:
            fields = json.loads(data)
            check_format(subject, stored_format := fields.pop("format"), layout.FORMAT)
            if stored_format == 1:
                _upgrade(fields)
            if fields.pop("name") != address.name:
                raise ValueError("it is another name's")
            versions, log = (tuple(map(RecordLine, fields.pop(name))) for name in ("versions", "log"))
            aliases, deleted, purges = (fields.pop(name) for name in ("aliases", "deleted", "purges"))
            record = cls(address, location, versions, aliases, deleted, purges, log, fields)
            _check(record)
        return record


@contextmanager
def _as_damage(name: str) -> Iterator[str]:
    """Report a parsing error in the block as damage to the name's record. Yields the record's name for messages."""
    subject = f"The registry's record of {name!r}"
    try:
        yield subject
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TILoaderError(f"{subject} is damaged ({error}). Restore it from a backup.") from error


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _without_contents(line: RecordLine) -> RecordLine:
    """Return what a purge leaves of a version.

    A file of format 1 is not in its name's folder, so its digest stays, and a repeated purge can still find it.
    """
    return RecordLine.of(version=line["version"], purged=True, digest=None if "purges" in line else line["digest"])


def _upgrade(fields: dict[str, Any]) -> None:
    """Turn the fields of a format 1 record, which has no log, into format 2. The log is rebuilt as far as possible."""
    log = [RecordLine.of(time=line["time"], action="publish", version=line["version"]) for line in fields["versions"]]
    log += [RecordLine.of(action="alias", version=number, alias=alias) for alias, number in fields["aliases"].items()]
    fields.update(log=log + [RecordLine.of(action="delete")] * bool(fields["deleted"]), purges=0)
    fields.pop("operations", None)


def _check(record: Record) -> None:
    """Raise `ValueError` unless the versions, the aliases and the log agree with each other."""
    for number, line in enumerate(record.versions, 1):
        is_whole = "purged" in line or "digest" in line
        has_key = type(line.get("purges", 0)) is int and ("digest" not in line or _DIGEST.fullmatch(line["digest"]))
        if line["version"] != number or not is_whole or not has_key:
            raise ValueError(f"its version {number} is wrong")
    count = len(record.versions)
    if type(record.purges) is not int or not set(record.aliases.values()) <= set(record.numbers()):
        raise ValueError("its aliases or its count of purges are wrong")
    if not all(event["action"] != "publish" or 1 <= event["version"] <= count for event in record.log):
        raise ValueError("its log is wrong")
