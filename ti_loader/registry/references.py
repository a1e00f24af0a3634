"""Finds registry references in prompts, such as `<name>`, `<name@3>` and `<name@prod>`, and loads their vectors."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from ti_loader.errors import BadValueError
from ti_loader.prompts import triggers
from ti_loader.prompts.entries import entries_for
from ti_loader.prompts.lexicon import Entry, Use
from ti_loader.prompts.recipes import Socket
from ti_loader.prompts.words import Words
from ti_loader.registry import Registry, Version
from ti_loader.registry.decoding import embedding_of
from ti_loader.registry.memory_caches import version_key
from ti_loader.registry.names import find_references, parse, trigger_for
from ti_loader.registry.reader import with_version
from ti_loader.registry.registry import reader_of
from ti_loader.threads.parallel import each
from ti_loader.threads.recent import Recent

MAX_LOADED = 256
LoadedVersion = tuple[Version, list[Entry]]  # A version, with an entry for each encoder.
Place = tuple[int, int, str]  # Where a reference starts and ends in a text, and what is inside its brackets.


def unclaimed(text: str, uses: Sequence[Use], words: Words) -> Iterator[Place]:
    """Yield the references in a text, except those that a loaded trigger covers or the tokenizer has as a token."""
    if "<" not in text:
        return
    covered = bytearray(len(text))
    for use in uses:
        covered[use.start : use.end] = b"\1" * (use.end - use.start)
    for start, end, reference in find_references(text):
        if covered.find(0, start + 1, end - 1) >= 0 and not words.is_added(text[start:end]):
            yield start, end, reference


def with_references(text: str, uses: list[Use], places: Sequence[Place], entries: Mapping[str, Entry]) -> list[Use]:
    """Merge the references at these places into a text's uses of loaded triggers. In an overlap, the longer wins."""
    found = [Use(start, end, text[start:end], entries[name], entries[name].rows) for start, end, name in places]
    return triggers.longest(uses + found, len(text)) if uses else found


def tensor_entries(sockets: Sequence[Socket], version: Version, data: bytes) -> list[Entry]:
    """Decode a version's file into an entry for each of a pipeline's encoders."""
    embedding = replace(embedding_of(version, data), trigger=f"<{version.reference}>", alias=None, more_aliases=())
    entries = entries_for(embedding, sockets)
    for entry in entries:
        entry.spelling = trigger_for(version.name)
    return entries


class ReferenceLoader:
    """Loads the versions that references stand for, and keeps the most recently used in memory as entries.

    The entries go into no token table, and a copy or a pickle of this object holds none of them. A purge removes them.

    Args:
        registry: The root or namespace in which references are resolved.
        entries_of: Makes an entry for each encoder from a version and its file.
        max_loaded: How many versions stay in memory.
    """

    def __init__(
        self, registry: Registry, entries_of: Callable[[Version, bytes], list[Entry]], max_loaded: int = MAX_LOADED
    ) -> None:
        if not isinstance(registry, Registry):
            raise BadValueError(f"Expected a Registry, not a {type(registry).__name__}. Pass Registry(location).")
        if type(max_loaded) is not int or max_loaded < 1:
            raise BadValueError(f"max_loaded is {max_loaded!r}. Pass 1 or more.")
        self.registry, self._entries_of = registry, entries_of
        self._loaded: Recent[list[Entry]] = Recent(max_loaded)

    def namespace(self, name: str) -> ReferenceLoader:
        """Return the same kind of object for one namespace. It shares this one's loaded versions and their limit."""
        own = copy.copy(self)
        own.registry = self.registry.namespace(name)
        return own

    def added_to(
        self, text: str, uses: list[Use], words: Words, socket: int, versions: dict[str, Version]
    ) -> list[Use]:
        """Return `uses` together with the uses of the references in `text`, for the encoder at index `socket`.

        `versions` records what each reference stood for, so that all texts and encoders that share this dict get the
        same versions. Those that are not in memory are fetched at the same time, under one deadline.
        """
        if not (places := list(unclaimed(text, uses, words))):
            return uses
        every = dict.fromkeys(reference for _, _, reference in places)
        loaded = {name: found for name in every if (found := self.at_hand(name, versions.get(name)))}
        if missing := [name for name in every if name not in loaded]:
            until = self.deadline()
            loaded.update(zip(missing, each(lambda n: self.load(n, until, versions.get(n)), missing), strict=True))
        versions.update({name: version for name, (version, _) in loaded.items()})
        return with_references(text, uses, places, {name: entries[socket] for name, (_, entries) in loaded.items()})

    def deadline(self) -> float:
        """Return the time of `time.monotonic` at which reads that begin now must end."""
        return reader_of(self.registry)[0].records.deadline()

    def at_hand(self, reference: str, version: Version | None = None, *, any_age: bool = False) -> LoadedVersion | None:
        """Return what `load` would, or None if that needs a request or the disk.

        With `any_age`, an old record counts too. It is the one that `load` would use during an outage.
        """
        reader, namespace = reader_of(self.registry)
        version = version or reader.at_hand(namespace, parse(reference), any_age=any_age)
        entries = version and self._loaded.get(version_key(version))
        return (version, entries) if version and entries else None

    def load(
        self, reference: str, until: float, version: Version | None = None, *, suggest: bool = True
    ) -> LoadedVersion:
        """Resolve a reference, unless `version` is given, and return the version with its entries."""
        if version:
            return version, self._entries(version, until)
        reader, namespace = reader_of(self.registry)
        return with_version(
            lambda: reader.resolve(namespace, parse(reference), until, suggest=suggest),
            lambda found: self._entries(found, until),
        )

    def _entries(self, version: Version, until: float) -> list[Entry]:
        key, (reader, _) = version_key(version), reader_of(self.registry)
        if loaded := self._loaded.get(key):
            return loaded
        # No lock is held here: the registry shares one download, and its failure, between concurrent callers.
        entries = self._entries_of(version, reader.download(version, until))
        reader.records.memory.watch(self._loaded)
        return self._loaded.update(key, lambda first: first or entries)
