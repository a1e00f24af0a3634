"""The records that this process has seen, in all namespaces of one registry, and when they must be asked for again."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.registry.cache import DiskCache
from ti_loader.registry.layout import Address
from ti_loader.registry.memory import Memory
from ti_loader.registry.outage import Outage
from ti_loader.registry.record import Record
from ti_loader.storage.base import MissingOrForbiddenError, Store, Stored, no_answer
from ti_loader.threads.chores import Chore
from ti_loader.threads.deadlines import Flights, within
from ti_loader.threads.locks import fork_safe_lock
from ti_loader.threads.recent import Recent

MAX_RECORDS = 65536
ROUND = 128  # The idle names in memory, and those on disk, that one round of `_tidy` asks for.
MIN_ROUND_SECONDS = 3
_all: WeakSet["Records"] = WeakSet()
_lock = fork_safe_lock()


@dataclass
class Seen:
    """What the store said of a name.

    Attributes:
        record: None if there is no such name.
        asked: When the request began, so the answer is at least that new.
        refusal: Why it is not known whether there is such a name.
        is_saved: Whether it has served a reference, and so is on disk as well.
        is_outdated: Whether this process has changed the name since, or tried to.
        damage: The error of each version whose file is corrupted or missing. It is tried again with the next answer.
    """

    stored: Stored | None
    record: Record | None
    asked: float
    refusal: str | None = None
    is_saved: bool = False
    is_outdated: bool = False
    damage: dict[int, TILoaderError] = field(default_factory=dict)

    @property
    def data(self) -> bytes:
        return self.stored.data if self.stored else b""

    def digests(self) -> set[str]:
        return self.record.digests() if self.record else set()


class Records:
    def __init__(
        self,
        root: Store,
        cache: DiskCache | None,
        refresh_seconds: float,
        timeout_seconds: float,
        patience_seconds: float,
    ) -> None:
        self.root, self.cache, self.memory = root, cache, Memory()
        self.refresh_seconds, self.timeout_seconds = refresh_seconds, timeout_seconds
        self.patience_seconds = patience_seconds
        self.outage = Outage(root, refresh_seconds, timeout_seconds)
        self._seen: Recent[Seen] = Recent(MAX_RECORDS)
        self._flights: Flights[Seen] = Flights(timeout_seconds)
        self._failed: dict[Address, float] = {}  # When `_tidy` last asked in vain for each name in memory.
        self._tidying = Chore(max(refresh_seconds, MIN_ROUND_SECONDS))
        with _lock:
            _all.add(self)

    def store(self, namespace: str | None) -> Store:
        return layout.store_of(self.root, namespace)

    def deadline(self) -> float:
        """When a read that begins now must end, as a time of `time.monotonic`."""
        return time.monotonic() + self.timeout_seconds

    def late(self, namespace: str | None) -> UnavailableError:
        return no_answer(self.store(namespace).location, self.timeout_seconds)

    def current(self, address: Address) -> Seen:
        """What the store says now."""
        seen = within(self.timeout_seconds, partial(self._fetch, address), self.late(address.namespace))
        if seen.refusal:
            raise MissingOrForbiddenError(seen.refusal)
        return seen

    def recent(self, address: Address, since: float, until: float, *, ride_out: bool) -> Seen:
        """What the store said after `since`. With `ride_out`, an older answer serves if no new one comes in time."""
        self._tidying.start(self._tidy)  # A forked child may find all that it needs in memory.
        if fresh := self.fresh(address, since):
            return fresh
        old = self._seen.get(address) or self._saved(address, touch=True)
        spare = old if ride_out and old and (old.record or old.is_saved) else None
        if spare and self.outage.is_on:
            return spare
        flight = self._flights.join(
            address,
            lambda: self.fresh(address, since) or self._fetch(address),  # Another flight may have just ended.
            self.late(address.namespace),
            max(since, self.outage.ended, old.asked if old else -math.inf),
        )
        try:
            return flight.result(min(until, flight.started + self.patience_seconds) if spare else until)
        except UnavailableError:
            if not spare:
                raise
            self.outage.suspect(flight.started)
            return spare

    def fresh(self, address: Address, since: float) -> Seen | None:
        """What the store said after `since`, if that is in memory."""
        seen = self._seen.get(address)
        return seen if seen and seen.asked > since and not seen.is_outdated else None

    def last(self, address: Address) -> Seen | None:
        """The newest answer in memory, however old."""
        return self._seen.get(address)

    def _saved(self, address: Address, *, touch: bool) -> Seen | None:
        if self.cache and (stored := self.cache.record(address, touch=touch)):
            with suppress(TILoaderError):  # A later release that shares the folder may have saved it.
                seen = self._parsed(address, stored if stored.data else None, -math.inf)
                seen.is_saved = True
                return self._seen.update(address, lambda other: other or seen)
        return None

    def _parsed(self, address: Address, stored: Stored | None, asked: float) -> Seen:
        location = self.store(address.namespace).location
        return Seen(stored, Record.from_bytes(stored.data, address, location) if stored else None, asked)

    def _fetch(self, address: Address) -> Seen:
        old = self._seen.get(address) or self._saved(address, touch=False)
        known, asked, refusal = old.stored if old else None, time.monotonic(), None
        try:
            with self.outage.asking():
                stored = self.store(address.namespace).get(layout.record_key(address.name), known)
        except NotFoundError:
            stored = None
        except MissingOrForbiddenError as error:
            if known:
                raise
            stored, refusal = None, str(error)
        if old and stored is known:
            seen = Seen(stored, old.record, asked, refusal, old.is_saved and not refusal)
        else:
            seen = self._parsed(address, stored, asked)
            seen.refusal = refusal
        self._remember(address, seen)
        if old and old.record and old.record is not seen.record and _lost_something(old.record, seen.record):
            self.scrub([address])
            if seen.record and seen.record.purges != old.record.purges:
                self._erase_for_others({address: seen})
        elif old and stored is not known:
            self._correct_disk(address, seen)
        return seen

    def _remember(self, address: Address, seen: Seen) -> None:
        self._seen.update(address, lambda other: other if other and other.asked > seen.asked else seen)
        self._tidying.start(self._tidy)

    def save(self, address: Address, seen: Seen) -> None:
        """Keep an answer on disk, for a process that starts during an outage."""
        seen.is_saved = True
        self._put(address, seen)

    def _put(self, address: Address, seen: Seen) -> None:
        def is_newest() -> bool:
            return (self._seen.get(address) or seen).data == seen.data

        if self.cache:
            self.cache.put_record(address, seen.stored or Stored(b""), is_newest)

    def _correct_disk(self, address: Address, seen: Seen) -> None:
        """Replace an earlier answer on disk, so that an outage cannot bring it back."""
        if self.cache and self._differs(address, seen):
            self.cache.drop_record(address)  # The write below may fail, as on a full disk.
            if seen.digests():
                self._put(address, seen)

    def may_keep(self, address: Address, digest: str) -> bool:
        """False once a purge of that file has been seen."""
        seen = self._seen.get(address)
        return seen is None or digest in seen.digests()

    def wrote(self, stored: Stored, record: Record) -> None:
        """The next change can start from this record without reading it."""
        self._remember(record.address, seen := Seen(stored, record, time.monotonic(), is_outdated=True))
        self._correct_disk(record.address, seen)

    def expire(self, address: Address) -> None:
        """Make the next use of a name ask the store, and not trust a request that is already under way."""
        if old := self._seen.get(address):
            self._remember(address, Seen(old.stored, old.record, time.monotonic(), is_outdated=True))

    def purged(self, addresses: Collection[Address]) -> None:
        """Remove what was purged from the caches of every registry of this process that is on the same store."""
        with _lock:
            same = [own for own in _all if (own.root.identity, own.root.location) == self._place]
        found = {address: seen for address in addresses if (seen := self._seen.get(address))}
        for own in same:
            own._adopt(found)  # noqa: SLF001
        self._erase_for_others(found)

    def _erase_for_others(self, found: Mapping[Address, Seen]) -> None:
        if self.cache:
            self.cache.erase_for_others({at: (own.data, own.digests()) for at, own in found.items() if own.record})

    @property
    def _place(self) -> tuple[str | None, str]:
        return self.root.identity, self.root.location

    def _adopt(self, found: Mapping[Address, Seen]) -> None:
        """The purge may have had other credentials, so only the records of names that were read before are taken."""
        for address, seen in found.items():
            old = self._seen.get(address) or self._saved(address, touch=False)
            stored, record = (seen.stored, seen.record) if old and old.record else (None, None)
            self._remember(address, Seen(stored, record, time.monotonic(), is_outdated=True))
        self.scrub(found)

    def scrub(self, addresses: Iterable[Address]) -> None:
        """Make memory and disk hold nothing of these names but what their newest records have."""
        found = {address: seen for address in addresses if (seen := self._seen.get(address))}
        digests = {address: seen.digests() for address, seen in found.items()}
        self.memory.keep_only(digests)
        if not self.cache:
            return
        for address, seen in found.items():
            self._correct_disk(address, seen)
        self.cache.keep_only(digests)

    def _differs(self, address: Address, seen: Seen) -> bool:
        """Whether the disk has another answer for this name."""
        saved = self.cache.record(address, touch=False) if self.cache else None
        return saved is not None and saved.data != seen.data

    def _tidy(self) -> None:
        """Ask for names that nobody uses any more, so that a purge reaches an idle worker too."""
        since = time.monotonic() - self._tidying.seconds
        held, seen = self.memory.held(), dict(self._seen.items())
        for address, own in seen.items():
            if own.record and own.asked < since and address not in held:
                self._seen.discard(address)
        self._failed = {address: when for address, when in self._failed.items() if address in held}
        asked = {address: seen[address].asked if address in seen else -math.inf for address in held}
        due = sorted(held, key=lambda address: max(asked[address], self._failed.get(address, -math.inf)))[:ROUND]
        checked, refused = [], []
        for address in dict.fromkeys(due + (self.cache.next_addresses(ROUND) if self.cache else [])):
            try:
                if address not in seen or seen[address].asked <= since or self._differs(address, seen[address]):
                    self.current(address)
                checked.append(address)
            except UnavailableError:
                self._failed[address] = time.monotonic()
                if not self.outage.probe():  # Otherwise only this name fails, and must not shield the others.
                    break
            except AccessError:  # It cannot be served, and no purge of it would ever be seen.
                self._remember(address, Seen(None, None, time.monotonic(), is_outdated=True))
                checked.append(address)
            except TILoaderError:  # The cause may pass, as an expired token does, so the disk keeps it.
                refused.append(address)
        self.scrub(checked)
        self.memory.keep_only(dict.fromkeys(refused, ()))


def _lost_something(old: Record, new: Record | None) -> bool:
    if new is None or new.purges != old.purges:
        return True
    return new.versions[: len(old.versions)] != old.versions  # It was restored from a backup.
