"""Suggests similar names when a name is not in the registry."""

import bisect
import difflib
import math
import time
from collections.abc import Iterable

from ti_loader.threads.recent import Recent

MAX_NAMESPACES = 256
NEIGHBOURS = 50  # Comparing takes 20 µs a name, so of many names only those nearby in the alphabet are tried.


class NameSuggestions:
    """Remembers the names that this process has come across in each namespace, so a suggestion costs no request."""

    def __init__(self) -> None:
        self._names: Recent[list[str]] = Recent(MAX_NAMESPACES)
        self._listed: Recent[float] = Recent(MAX_NAMESPACES)

    def age(self, namespace: str | None) -> float:
        """Return the seconds since `replace` last gave the namespace's whole list, or infinity if it never has."""
        return time.monotonic() - (self._listed.get(namespace) or -math.inf)

    def add(self, namespace: str | None, name: str) -> None:
        def added(names: list[str] | None) -> list[str]:
            names = names or []
            if names[(place := bisect.bisect_left(names, name)) : place + 1] != [name]:
                names.insert(place, name)
            return names

        self._names.update(namespace, added)

    def replace(self, namespace: str | None, names: Iterable[str]) -> None:
        self._names.put(namespace, sorted(names))
        self._listed.put(namespace, time.monotonic())

    def advice(self, namespaces: Iterable[str | None], name: str) -> str:
        """Return the last sentence of the error for an unknown name, with close matches from these namespaces."""
        nearby: set[str] = set()
        for namespace in namespaces:
            names = self._names.get(namespace) or []
            start = max(0, min(bisect.bisect(names, name) - NEIGHBOURS, len(names) - 2 * NEIGHBOURS))
            nearby.update(names[start : start + 2 * NEIGHBOURS])
        near = difflib.get_close_matches(name, nearby - {name})
        return f"Did you mean {' or '.join(map(repr, near))}?" if near else "Check its spelling, or publish it."
