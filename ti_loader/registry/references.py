"""Registry references in prompts: `<name>`, `<name@3>` and `<name@prod>`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ti_loader.errors import BadValueError
from ti_loader.prompts import triggers
from ti_loader.prompts.entries import entries_for
from ti_loader.prompts.lexicon import Entry, Use
from ti_loader.prompts.recipes import Socket
from ti_loader.registry import Registry, Version, memory
from ti_loader.registry.names import find_references, trigger_for
from ti_loader.registry.reader import Reader, with_version
from ti_loader.threads.recent import Recent

MAX_LOADED = 256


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
        found = []
        for start, end, reference in unclaimed(text, uses):
            if reference in versions:
                entries = self._entries(versions[reference])
            else:
                versions[reference], entries = with_version(partial(self.registry.resolve, reference), self._entries)
            entry = entries[socket]
            found.append(Use(start, end, text[start:end], entry, entry.rows))
        return triggers.longest(uses + found, len(text)) if uses and found else uses or found

    def _entries(self, version: Version) -> list[Entry]:
        key = memory.key_of(version)
        if loaded := self._loaded.get(key):
            return loaded
        # No lock is held here: the registry shares one download, and its failure, between concurrent callers.
        embedding = replace(self.registry.fetch(version), trigger=f"<{version.reference}>", alias=None, more_aliases=())
        entries = entries_for(embedding, self.sockets)
        for entry in entries:
            entry.spelling = trigger_for(version.name)
        if self._reader:
            self._reader.records.memory.watch(self._loaded)
        return self._loaded.update(key, lambda first: first or entries)
