"""The one object that holds all that is known of a name. Nothing here touches a store."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ti_loader.errors import BadValueError, NotFoundError, TILoaderError, check_format
from ti_loader.registry import layout
from ti_loader.registry.names import LATEST, spelling_of
from ti_loader.registry.values import Event, Version

MAX_NOTE = 2000
_DIGEST = re.compile("[0-9a-f]{64}")
_dumps = json.JSONEncoder(separators=(",", ":")).encode


def checked_note(text: object, kind: str = "note") -> str | None:
    if text is not None and (not isinstance(text, str) or len(text) > MAX_NOTE):
        raise BadValueError(f"A {kind} is text of at most {MAX_NOTE} characters. Shorten it.")
    return text


class Stamp(NamedTuple):
    """What a change leaves in the log. By the id, a writer whose reply was lost can tell that it succeeded."""

    id: str
    note: str | None

    @classmethod
    def new(cls, note: object) -> "Stamp":
        return cls(secrets.token_hex(8), checked_note(note))

    def event(self, action: str, **fields: Any) -> "Item":
        return Item.of(**{"time": _now(), "action": action, **fields}, note=self.note, id=self.id)


class Item(dict[str, Any]):
    """A version or an event as it is stored, with any fields of later releases. It never changes once made."""

    text = ""  # Its JSON. Keeping that makes a change cost little more than copying the record.

    @classmethod
    def of(cls, **fields: Any) -> "Item":
        return cls({name: value for name, value in fields.items() if value not in (None, [], {})})

    def to_json(self) -> str:
        self.text = _dumps(self)
        return self.text


@dataclass(frozen=True)
class Record:
    """A name's versions, aliases and log. Each change returns a new record, or this one if nothing would change.

    Attributes:
        location: Where its namespace or root is.
        versions: One for each number that was ever given. Of a purged version little more than the number is left.
        purges: How often the name was purged. A file may only be added under the present count.
        unknown: Fields that a later release wrote.
    """

    address: layout.Address
    location: str
    versions: tuple[Item, ...] = ()
    aliases: Mapping[str, int] = field(default_factory=dict)
    deleted: bool = False
    purges: int = 0
    log: tuple[Item, ...] = ()
    unknown: Mapping[str, Any] = field(default_factory=dict)
    _made: dict[int, Version] = field(default_factory=dict, init=False, compare=False)

    @property
    def name(self) -> str:
        return self.address.name

    @property
    def newest(self) -> int:
        """The number of the newest version that is not purged, or 0."""
        return next((item["version"] for item in reversed(self.versions) if "purged" not in item), 0)

    @property
    def is_hidden(self) -> bool:
        return self.deleted or not self.newest

    def numbers(self) -> list[int]:
        """The versions that are not purged."""
        return [item["version"] for item in self.versions if "purged" not in item]

    def digests(self) -> set[str]:
        return {item["digest"] for item in self.versions if "purged" not in item}

    def blob_key(self, number: int) -> str:
        item = self.versions[number - 1]
        return layout.blob_key(self.name, item["digest"], item.get("purges"))

    def purged_keys_of_format_1(self) -> set[str]:
        return {self.blob_key(item["version"]) for item in self.versions if "purged" in item and "digest" in item}

    def spelling(self) -> str:
        """The name with the capitals that it was last published with."""
        return spelling_of(self.name, (item.get("spelling", "") for item in reversed(self.versions))) or self.name

    def version(self, number: int) -> Version:
        """A version by its number, even if the name is deleted."""
        if number in self._made:
            return self._made[number]
        if not 1 <= number <= len(self.versions):
            raise self._lacks(f"version {number}")
        if "purged" in (item := self.versions[number - 1]):
            raise NotFoundError(f"{self.name}@{number} was purged, and cannot be brought back. Use another version.")
        with _as_damage(self.name):
            made = self._made[number] = Version(
                name=self.name,
                **{name: item[name] for name in ("version", "digest", "vectors_digest", "size", "time")},
                shapes=tuple(map(tuple, item["shapes"])),
                origin=item.get("origin"),
                description=item.get("description"),
                aliases=tuple(alias for alias, target in self.aliases.items() if target == number),
                triggers=tuple(item.get("triggers", ())),
                metadata=dict(item.get("metadata", {})),
                namespace=self.address.namespace,
                location=self.location,
            )
        return made

    def select(self, selector: int | str) -> Version:
        """The version that a number, an alias or `latest` stands for."""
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
        def note(item: Item) -> str | None:
            is_plain_publish = item["action"] == "publish" and "note" not in item
            return self.versions[item["version"] - 1].get("description") if is_plain_publish else item.get("note")

        return [Event(i.get("time"), i["action"], i.get("version"), i.get("alias"), note(i)) for i in self.log]

    def has(self, stamp: Stamp) -> bool:
        return any(item.get("id") == stamp.id for item in reversed(self.log))

    def _changed(self, event: Item, **changes: Any) -> "Record":
        return replace(self, **changes, log=(*self.log, event))

    def with_version(self, facts: Mapping[str, Any], stamp: Stamp) -> "Record":
        item = Item.of(version=len(self.versions) + 1, purges=self.purges, time=_now(), **facts)
        event = stamp.event("publish", time=item["time"], version=item["version"])
        return self._changed(event, versions=(*self.versions, item))

    def with_alias(self, alias: str, number: int, stamp: Stamp) -> "Record":
        if self.select(number).version == self.aliases.get(alias):
            return self
        return self._changed(stamp.event("alias", version=number, alias=alias), aliases={**self.aliases, alias: number})

    def with_deleted(self, deleted: bool, stamp: Stamp) -> "Record":
        self._refuse_if_purged()
        if deleted == self.deleted:
            return self
        return self._changed(stamp.event("delete" if deleted else "restore"), deleted=deleted)

    def without(self, number: int | None, stamp: Stamp, stored_purges: int) -> "Record":
        """The record after a purge of one version, or with None of all. Their aliases and notes go with them.

        Its count rises above `stored_purges` too, the highest count that one of the name's files has.
        """
        if number is not None and not 1 <= number <= len(self.versions):
            raise self._lacks(f"version {number}")
        gone = {found for found in self.numbers() if number in (None, found)}
        purges = max(self.purges, stored_purges) + 1
        if not gone:  # The count still rises, so that the files of killed publishes can be removed.
            return replace(self, purges=purges)
        is_all = len(gone) == len(self.numbers())

        def scrubbed(event: Item) -> Item:
            goes = "note" in event and event["action"] != "purge" and (is_all or event.get("version") in gone)
            return Item.of(**event | {"note": None}) if goes else event

        return replace(
            self,
            versions=tuple(_stub(item) if item["version"] in gone else item for item in self.versions),
            aliases={alias: target for alias, target in self.aliases.items() if target not in gone},
            deleted=self.deleted and not is_all,
            purges=purges,
            log=(*map(scrubbed, self.log), stamp.event("purge", version=number)),
        )

    def to_bytes(self) -> bytes:
        """JSON, with a line for each version and each event."""

        def lines(items: Iterable[Item]) -> str:
            return ",\n".join([item.text or item.to_json() for item in items])

        fields = {"format": layout.FORMAT, "name": self.name, "aliases": self.aliases, "deleted": self.deleted}
        head = _dumps({**fields, "purges": self.purges, **self.unknown}).removesuffix("}")
        return f'{head},"versions":[\n{lines(self.versions)}\n],"log":[\n{lines(self.log)}\n]}}\n'.encode()

    @classmethod
    def from_bytes(cls, data: bytes, address: layout.Address, location: str) -> "Record":
        with _as_damage(address.name) as subject:
            fields = json.loads(data)
            check_format(subject, stored_format := fields.pop("format"), layout.FORMAT)
            if stored_format == 1:
                _upgrade(fields)
            if fields.pop("name") != address.name:
                raise ValueError("it is another name's")
            versions, log = (tuple(map(Item, fields.pop(name))) for name in ("versions", "log"))
            aliases, deleted, purges = (fields.pop(name) for name in ("aliases", "deleted", "purges"))
            record = cls(address, location, versions, aliases, deleted, purges, log, fields)
            _check(record)
        return record


@contextmanager
def _as_damage(name: str) -> Iterator[str]:
    subject = f"The registry's record of {name!r}"
    try:
        yield subject
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TILoaderError(f"{subject} is damaged ({error}). Restore it from a backup.") from error


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _stub(item: Item) -> Item:
    """A file of format 1 is not in its name's folder. Its digest stays, so that a second purge still finds it."""
    return Item.of(version=item["version"], purged=True, digest=None if "purges" in item else item["digest"])


def _upgrade(fields: dict[str, Any]) -> None:
    """Give a record of format 1 a log of what can still be told."""
    log = [Item.of(time=item["time"], action="publish", version=item["version"]) for item in fields["versions"]]
    log += [Item.of(action="alias", version=number, alias=alias) for alias, number in fields["aliases"].items()]
    fields.update(log=log + [Item.of(action="delete")] * bool(fields["deleted"]), purges=0)
    fields.pop("operations", None)


def _check(record: Record) -> None:
    for number, item in enumerate(record.versions, 1):
        is_whole = "purged" in item or "digest" in item
        has_key = type(item.get("purges", 0)) is int and ("digest" not in item or _DIGEST.fullmatch(item["digest"]))
        if item["version"] != number or not is_whole or not has_key:
            raise ValueError(f"its version {number} is wrong")
    count = len(record.versions)
    if type(record.purges) is not int or not set(record.aliases.values()) <= set(record.numbers()):
        raise ValueError("its aliases or its count of purges are wrong")
    if not all(event["action"] != "publish" or 1 <= event["version"] <= count for event in record.log):
        raise ValueError("its log is wrong")
