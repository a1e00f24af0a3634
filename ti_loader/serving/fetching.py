"""Fetches from the registry the embeddings that requests name. All waiting for the registry happens here.

A request holds its vectors before it joins a batch, so no batch ever waits for S3.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import lru_cache, partial

from ti_loader.errors import NotFoundError, TILoaderError
from ti_loader.onnx.running.exported_encoder import ExportedEncoder
from ti_loader.registry.references import LoadedVersion, ReferenceLoader
from ti_loader.serving import protocol
from ti_loader.serving.limits import QueueLimit
from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import HttpRefusal
from ti_loader.serving.settings import ServerSettings
from ti_loader.serving.vocabulary import array_entries
from ti_loader.threads.background import in_thread
from ti_loader.threads.recent import Recent

MAX_LOADED = 1024  # Versions in memory, of all namespaces together.
MAX_NAMESPACES = 4096
AT_ONCE = 4  # How many references of one request are fetched at the same time.
# The registry's own messages name its location and other names, so they go to the log alone.
_MESSAGES = {
    404: "is not in the registry. Check its name, and its version or alias.",
    502: "cannot be read, because the registry is damaged or misconfigured. The server's log has the cause.",
    503: "is not cached, and the registry cannot be reached. Try again shortly.",
}


class EmbeddingFetcher:
    """Keeps registry versions in memory for all namespaces, and fetches those that are missing.

    Requests that wait for the registry have their own queue limit, so a store that hangs cannot fill the encoder's
    queue. Those that have an old answer to fall back on wait for a second at most, and have a separate limit again.
    """

    def __init__(self, settings: ServerSettings, encoders: Sequence[ExportedEncoder], metrics: Metrics) -> None:
        self._root = ReferenceLoader(settings.registry, partial(array_entries, encoders), MAX_LOADED)
        self._namespaces: Recent[ReferenceLoader] = Recent(MAX_NAMESPACES)
        self._metrics = metrics
        self._for_cached, self._for_new = QueueLimit(settings, metrics), QueueLimit(settings, metrics)

    def references(self, namespace: str | None) -> ReferenceLoader:
        """The registry's references as this namespace sees them. None is the root."""
        if namespace is None:
            return self._root
        return self._namespaces.fetched(namespace, lambda _: self._root.namespace(namespace))

    async def fetch(self, namespace: str | None, names: Sequence[str]) -> dict[str, LoadedVersion]:
        """Load these references under one deadline. The first that fails raises a `HttpRefusal` and ends the rest."""
        references, left = self.references(namespace), list(reversed(names))
        until, loaded = references.deadline(), {}

        async def fetch_in_turn() -> None:
            while left:
                name = left.pop()
                loaded[name] = await in_thread(partial(_load, references, name, until))

        is_cached = all(references.at_hand(name, any_age=True) for name in names)
        limit = self._for_cached if is_cached else self._for_new
        with limit.place_for(namespace), self._metrics.registry_seconds.time():
            try:
                await asyncio.gather(*(fetch_in_turn() for _ in names[:AT_ONCE]))
            finally:
                left.clear()
        return loaded


def _load(references: ReferenceLoader, name: str, until: float) -> LoadedVersion:
    try:
        return references.load(name, until, suggest=False)
    except TILoaderError as error:
        if (status := protocol.status_of(error)) not in _MESSAGES:
            raise
        if not isinstance(error, NotFoundError):  # A denial can look like a missing name.
            _log_once(str(error), minute=time.monotonic() // 60)
        raise HttpRefusal(status, f"<{name}> {_MESSAGES[status]}") from error


@lru_cache(maxsize=256)
def _log_once(message: str, *, minute: float) -> None:
    """Log a message. The cache keeps the same message from being logged twice in one minute."""
    logging.getLogger(__name__).warning("%s", message)
