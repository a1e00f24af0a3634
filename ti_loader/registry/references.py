"""Registry references in prompts: `<name>`, `<name@3>` and `<name@prod>`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ti_loader.errors import BadValueError
from ti_loader.prompts import triggers
from ti_loader.prompts.entries import entries_for
from ti_loader.prompts.lexicon import Entry, Use
from ti_loader.prompts.recipes import Socket
from ti_loader.registry import Registry, Version, memory
from ti_loader.registry.names import find_references, parse, trigger_for
from ti_loader.registry.reader import Reader, with_version
from ti_loader.registry.registry import with_one_deadline
from ti_loader.threads.parallel import each
from ti_loader.threads.recent import Recent

MAX_LOADED = 256
Loaded = tuple[Version, list[Entry]]  # With an entry for each socket.


def unclaimed(text: str, uses: Sequence[Use]) -> Iterator[tuple[int, int, str]]:
    """The references in a text, but for those that a loaded trigger covers."""
    covered = bytearray(len(text))
    for use in uses:
        covered[use.start : use.end] = b"\1" * (use.end - use.start)
    for start, end, reference in find_references(text):
        if covered.find(0, start + 1, end - 1) >= 0:
            yield start, end, reference


class References:
    """Turns references into entries for a pipeline's encoders, and keeps the most recently used in memory.

    The entries go into no token table, and a copy or a pickle of this object holds none of them. A purge
    takes them out.
    """

    def __init__(self, registry: Registry, sockets: Sequence[Socket], max_loaded: int = MAX_LOADED) -> None:
        if not isinstance(registry, Registry):
            raise BadValueError(f"Expected a Registry, not a {type(registry).__name__}. Pass Registry(location).")
        if type(max_loaded) is not int or max_loaded < 1:
            raise BadValueError(f"max_loaded is {max_loaded!r}. Pass 1 or more.")
        self.registry, self.sockets = registry, sockets
        self._loaded: Recent[list[Entry]] = Recent(max_loaded)

    @property
    def _reader(self) -> Reader | None:
        """None in a server's worker, whose registry has no store and holds only what came with the request."""
        return getattr(self.registry, "_reader", None)

    def added_to(self, text: str, uses: list[Use], socket: int, versions: dict[str, Version]) -> list[Use]:
        """The uses of loaded triggers in `text`, and those of its references, for the encoder of one socket.

        `versions` notes what each reference stood for. Texts and encoders that share it get the same versions.
        """
        if not (places := list(unclaimed(text, uses))):
            return uses
        found, loaded = [], self._together([reference for _, _, reference in places], versions)
        for start, end, reference in places:
            versions[reference], entries = loaded[reference]
            entry = entries[socket]
            found.append(Use(start, end, text[start:end], entry, entry.rows))
        return triggers.longest(uses + found, len(text)) if uses else found

    def _together(self, references: list[str], versions: Mapping[str, Version]) -> dict[str, Loaded]:
        """What is not in memory is fetched at the same time, under one deadline."""
        loaded, missing = {}, []
        for reference in dict.fromkeys(references):
            version = versions.get(reference) or self._at_hand(reference)
            if version and (entries := self._loaded.get(memory.key_of(version))):
                loaded[reference] = version, entries
            else:
                missing.append(reference)
        if missing:
            load = partial(self._load, with_one_deadline(self.registry), versions)
            loaded.update(zip(missing, each(load, missing) if self._reader else map(load, missing), strict=True))
        return loaded

    def _at_hand(self, reference: str) -> Version | None:
        reader = self._reader
        return reader.at_hand(self.registry._namespace, parse(reference)) if reader else None  # noqa: SLF001

    def _load(self, registry: Registry, versions: Mapping[str, Version], reference: str) -> Loaded:
        if version := versions.get(reference):
            return version, self._entries(registry, version)
        return with_version(partial(registry.resolve, reference), partial(self._entries, registry))

    def _entries(self, registry: Registry, version: Version) -> list[Entry]:
        key = memory.key_of(version)
        if loaded := self._loaded.get(key):
            return loaded
        # No lock is held here: the registry shares one download, and its failure, between concurrent callers.
        embedding = replace(registry.fetch(version), trigger=f"<{version.reference}>", alias=None, more_aliases=())
        entries = entries_for(embedding, self.sockets)
        for entry in entries:
            entry.spelling = trigger_for(version.name)
        if self._reader:
            self._reader.records.memory.watch(self._loaded)
        return self._loaded.update(key, lambda first: first or entries)
