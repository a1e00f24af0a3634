"""Caches the records that this process has read from one registry, and decides when to ask the store again."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.registry.disk_cache import DiskCache
from ti_loader.registry.layout import Address
from ti_loader.registry.memory_caches import MemoryCaches
from ti_loader.registry.outage import OutageMonitor
from ti_loader.registry.record import Record
from ti_loader.storage.base import MissingOrForbiddenError, Store, StoredObject, no_answer
from ti_loader.threads.deadlines import SharedTasks, within
from ti_loader.threads.locks import fork_safe_lock
from ti_loader.threads.periodic import PeriodicCall
from ti_loader.threads.recent import Recent

MAX_RECORDS = 65536
NAMES_PER_ROUND = 128  # One round of `_tidy` checks this many names from memory, and as many from the disk.
MIN_ROUND_SECONDS = 3
_all: WeakSet[RecordCache] = WeakSet()
_lock = fork_safe_lock()


@dataclass
class Answer:
    """What the store answered when it was asked for a name's record.

    Attributes:
        stored: The record's bytes and ETag, or None if there is no such name.
        record: The parsed record, or None if there is no such name.
        asked: When the request began, so the answer is at least that new.
        refusal: The store's message if it denied the read, which leaves open whether the name exists.
        is_saved: Whether a reference was resolved with this answer, which also saves it to the disk cache.
        is_outdated: Whether this process has changed the name since, or has tried to.
        damage: The error for each version whose file is corrupted or missing. Such a file is not fetched again until a
            newer answer replaces this one.
    """

    stored: StoredObject | None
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


class RecordCache:
    """The answers for the names of one registry and all its namespaces, in memory and in the disk cache.

    When an answer shows that versions are gone, it also removes their vectors from the other caches. Times such as
    `since` and `until` are those of `time.monotonic`. `Registry` explains the three durations.
    """

    def __init__(
        self,
        root: Store,
        cache: DiskCache | None,
        refresh_seconds: float,
        timeout_seconds: float,
        patience_seconds: float,
    ) -> None:
        self.root, self.cache, self.memory = root, cache, MemoryCaches()
        self.refresh_seconds, self.timeout_seconds = refresh_seconds, timeout_seconds
        self.patience_seconds = patience_seconds
        self.outage = OutageMonitor(root, refresh_seconds, timeout_seconds)
        self._answers: Recent[Answer] = Recent(MAX_RECORDS)
        self._requests: SharedTasks[Answer] = SharedTasks(timeout_seconds)
        self._failed: dict[Address, float] = {}  # When `_tidy` last asked in vain for each name in memory.
        self._tidying = PeriodicCall(max(refresh_seconds, MIN_ROUND_SECONDS))
        with _lock:
            _all.add(self)

    def store(self, namespace: str | None) -> Store:
        return layout.store_of(self.root, namespace)

    def deadline(self) -> float:
        """Return the time at which a read that begins now must end."""
        return time.monotonic() + self.timeout_seconds

    def late(self, namespace: str | None) -> UnavailableError:
        """Make the error for a read in this namespace that has run past its deadline."""
        return no_answer(self.store(namespace).location, self.timeout_seconds)

    def current(self, address: Address) -> Answer:
        """Ask the store now, whatever is cached."""
        answer = within(self.timeout_seconds, partial(self._fetch, address), self.late(address.namespace))
        if answer.refusal:
            raise MissingOrForbiddenError(answer.refusal)
        return answer

    def recent(self, address: Address, since: float, until: float, *, ride_out: bool) -> Answer:
        """Return an answer from after `since`, asking the store if none is cached.

        With `ride_out`, an older answer is returned during an outage, or if no new one comes in `patience_seconds`.
        """
        self._tidying.start(self._tidy)  # Also on a cache hit, since a forked child may never need to fetch.
        if fresh := self.fresh(address, since):
            return fresh
        old = self._answers.get(address) or self._saved(address, touch=True)
        fallback = old if ride_out and old and (old.record or old.is_saved) else None
        if fallback and self.outage.is_on:
            return fallback
        task = self._requests.join(
            address,
            lambda: self.fresh(address, since) or self._fetch(address),  # Another request may have just ended.
            self.late(address.namespace),
            max(since, self.outage.ended, old.asked if old else -math.inf),
        )
        try:
            return task.result(min(until, task.started + self.patience_seconds) if fallback else until)
        except UnavailableError:
            if not fallback:
                raise
            self.outage.suspect(task.started)
            return fallback

    def fresh(self, address: Address, since: float) -> Answer | None:
        """Return an answer from after `since` if one is in memory."""
        answer = self._answers.get(address)
        return answer if answer and answer.asked > since and not answer.is_outdated else None

    def last(self, address: Address) -> Answer | None:
        """Return the newest answer in memory, however old it is."""
        return self._answers.get(address)

    def _saved(self, address: Address, *, touch: bool) -> Answer | None:
        """Load a name's answer from the disk cache into memory. It counts as infinitely old."""
        if self.cache and (stored := self.cache.record(address, touch=touch)):
            with suppress(TILoaderError):  # A later release that shares the folder may have saved it.
                answer = self._parsed(address, stored if stored.data else None, -math.inf)
                answer.is_saved = True
                return self._answers.update(address, lambda other: other or answer)
        return None

    def _parsed(self, address: Address, stored: StoredObject | None, asked: float) -> Answer:
        location = self.store(address.namespace).location
        return Answer(stored, Record.from_bytes(stored.data, address, location) if stored else None, asked)

    def _fetch(self, address: Address) -> Answer:
        """Ask the store for a record, remember the answer, and remove from the caches what it no longer lists."""
        old = self._answers.get(address) or self._saved(address, touch=False)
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
            answer = Answer(stored, old.record, asked, refusal, old.is_saved and not refusal)
        else:
            answer = self._parsed(address, stored, asked)
            answer.refusal = refusal
        self._remember(address, answer)
        if old and old.record and old.record is not answer.record and _lost_something(old.record, answer.record):
            self.scrub([address])
            if answer.record and answer.record.purges != old.record.purges:
                self._erase_for_others({address: answer})
        elif old and stored is not known:
            self._correct_disk(address, answer)
        return answer

    def _remember(self, address: Address, answer: Answer) -> None:
        self._answers.update(address, lambda other: other if other and other.asked > answer.asked else answer)
        self._tidying.start(self._tidy)

    def save(self, address: Address, answer: Answer) -> None:
        """Keep an answer on disk, for a process that starts during an outage."""
        answer.is_saved = True
        self._put(address, answer)

    def _put(self, address: Address, answer: Answer) -> None:
        def is_newest() -> bool:
            return (self._answers.get(address) or answer).data == answer.data

        if self.cache:
            self.cache.put_record(address, answer.stored or StoredObject(b""), is_newest)

    def _correct_disk(self, address: Address, answer: Answer) -> None:
        """Replace an earlier answer on disk, so that an outage cannot bring it back."""
        if self.cache and self._differs(address, answer):
            self.cache.drop_record(address)  # The write below may fail, as on a full disk.
            if answer.digests():
                self._put(address, answer)

    def may_keep(self, address: Address, digest: str) -> bool:
        """Tell whether a file may be cached, which it may not once this process has seen that it was purged."""
        answer = self._answers.get(address)
        return answer is None or digest in answer.digests()

    def wrote(self, stored: StoredObject, record: Record) -> None:
        """Remember a record that this process has written, so that the next change need not download it again."""
        self._remember(record.address, answer := Answer(stored, record, time.monotonic(), is_outdated=True))
        self._correct_disk(record.address, answer)

    def expire(self, address: Address) -> None:
        """Make the next use of a name ask the store, and not trust a request that is already under way."""
        if old := self._answers.get(address):
            self._remember(address, Answer(old.stored, old.record, time.monotonic(), is_outdated=True))

    def purged(self, addresses: Collection[Address]) -> None:
        """Remove what was purged from the caches of every registry of this process that is on the same store."""
        with _lock:
            same = [own for own in _all if (own.root.identity, own.root.location) == self._place]
        found = {address: answer for address in addresses if (answer := self._answers.get(address))}
        for own in same:
            own._adopt(found)  # noqa: SLF001
        self._erase_for_others(found)

    def _erase_for_others(self, found: Mapping[Address, Answer]) -> None:
        if self.cache:
            self.cache.erase_for_others({at: (own.data, own.digests()) for at, own in found.items() if own.record})

    @property
    def _place(self) -> tuple[str | None, str]:
        return self.root.identity, self.root.location

    def _adopt(self, found: Mapping[Address, Answer]) -> None:
        """Take over the records that another `Registry` of this process has left after a purge.

        That one may have other credentials, so a record is only taken if this one has read the name before.
        """
        for address, answer in found.items():
            old = self._answers.get(address) or self._saved(address, touch=False)
            stored, record = (answer.stored, answer.record) if old and old.record else (None, None)
            self._remember(address, Answer(stored, record, time.monotonic(), is_outdated=True))
        self.scrub(found)

    def scrub(self, addresses: Iterable[Address]) -> None:
        """Remove from memory and disk whatever the newest records of these names no longer list."""
        found = {address: answer for address in addresses if (answer := self._answers.get(address))}
        digests = {address: answer.digests() for address, answer in found.items()}
        self.memory.keep_only(digests)
        if not self.cache:
            return
        for address, answer in found.items():
            self._correct_disk(address, answer)
        self.cache.keep_only(digests)

    def _differs(self, address: Address, answer: Answer) -> bool:
        """Whether the disk has another answer for this name."""
        saved = self.cache.record(address, touch=False) if self.cache else None
        return saved is not None and saved.data != answer.data

    def _tidy(self) -> None:
        """Check some cached names that nobody is using against the store, so that a purge reaches an idle worker too.

        It runs at intervals in the background. Each round takes the names that were asked for longest ago.
        """
        since = time.monotonic() - self._tidying.seconds
        held, known = self.memory.held(), {key: own for key, own in self._answers.items() if isinstance(key, Address)}
        for address, own in known.items():
            if own.record and own.asked < since and address not in held:
                self._answers.discard(address)
        self._failed = {address: when for address, when in self._failed.items() if address in held}
        asked = {address: known[address].asked if address in known else -math.inf for address in held}
        in_memory = sorted(held, key=lambda address: max(asked[address], self._failed.get(address, -math.inf)))
        on_disk = self.cache.next_addresses(NAMES_PER_ROUND) if self.cache else []
        checked, refused = [], []
        for address in dict.fromkeys(in_memory[:NAMES_PER_ROUND] + on_disk):
            try:
                if address not in known or known[address].asked <= since or self._differs(address, known[address]):
                    self.current(address)
                checked.append(address)
            except UnavailableError:
                self._failed[address] = time.monotonic()
                if not self.outage.probe():  # If the store answers, only this name fails, so go on.
                    break
            except AccessError:  # Forget the name, since a purge of it could never be seen.
                self._remember(address, Answer(None, None, time.monotonic(), is_outdated=True))
                checked.append(address)
            except TILoaderError:  # The cause may pass, as an expired token does, so the disk keeps it.
                refused.append(address)
        self.scrub(checked)
        self.memory.keep_only(dict.fromkeys(refused, ()))


def _lost_something(old: Record, new: Record | None) -> bool:
    """Tell whether a version that the old record has may be gone from the new one."""
    if new is None or new.purges != old.purges:
        return True
    return new.versions[: len(old.versions)] != old.versions  # It was restored from a backup.
