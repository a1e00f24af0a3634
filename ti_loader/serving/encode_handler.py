"""Takes a request to `/encode` through its steps: reading it, fetching its embeddings, and encoding it in a batch."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import safetensors.numpy

from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.conditioner import Conditioner
from ti_loader.registry.references import LoadedVersion
from ti_loader.serving import protocol
from ti_loader.serving.batching import Batcher
from ti_loader.serving.fetching import EmbeddingFetcher
from ti_loader.serving.limits import Budget, QueueLimit
from ti_loader.serving.metrics import Metrics
from ti_loader.serving.reading import ParsedRequest, RequestReader
from ti_loader.serving.settings import ServerSettings
from ti_loader.threads.background import in_thread

LONG_BODY = 1024  # A body with more bytes can take so long to read that the event loop must not do it.
LARGE_REPLY = 2 << 20  # A reply with more bytes counts as large.
REPLY_BYTES = 128 << 20  # The budget for large replies, and again for the others.


class Caller(NamedTuple):
    """The namespace of a request's key, and a function that tells whether its connection has closed."""

    namespace: str | None
    is_gone: Callable[[], bool]


class EncodeHandler:
    """Answers the requests to `/encode` of one worker, within its limits on waiting requests and on memory.

    A caller that stops reading leaves its reply in memory, so replies borrow from a budget of bytes until they are
    sent. Large replies have a budget of their own, and so cannot hold up the usual ones.
    """

    def __init__(
        self, settings: ServerSettings, export: ExportFolder, conditioner: Conditioner, metrics: Metrics
    ) -> None:
        self._conditioner, self._metrics = conditioner, metrics
        self._reader = RequestReader(export, conditioner, settings.syntax)
        self._fetcher = EmbeddingFetcher(settings, list(conditioner.encoders.values()), metrics)
        self._queue_limit, self._reading_thread = QueueLimit(settings, metrics), Budget(1)
        self._small_replies, self._large_replies = Budget(REPLY_BYTES), Budget(REPLY_BYTES)
        self.batcher = Batcher(conditioner, settings.max_batch, metrics)

    @property
    def is_memory_short(self) -> bool:
        """Whether a request is waiting for the memory that unsent replies take."""
        return self._small_replies.is_short or self._large_replies.is_short

    @asynccontextmanager
    async def reply(self, body: bytes, caller: Caller) -> AsyncIterator[tuple[bytes, int]]:
        """Yield the reply's bytes and the size of its batch. Its memory counts as taken until the block ends."""
        prepared, loaded, missing = await self._read(body, caller, {})
        self._metrics.looked_up(len(loaded), len(missing))
        while prepared is None:
            loaded |= await self._fetcher.fetch(caller.namespace, missing)
            prepared, loaded, missing = await self._read(body, caller, loaded)
        versions = json.dumps({name: version.version for name, (version, _) in loaded.items()})
        size, taken = self._conditioner.result_bytes(prepared), 0
        memory = self._large_replies if size > LARGE_REPLY else self._small_replies
        try:
            with self._queue_limit.place_for(caller.namespace):
                await memory.take(caller.namespace, size)
                taken = size
                outputs, batch_size = await self.batcher.encode(prepared, *caller)
            data = safetensors.numpy.save(
                self._conditioner.finish(prepared, outputs), {protocol.VERSIONS_KEY: versions}
            )
            del prepared, loaded, outputs  # A slow reader would keep them in memory too.
            self._metrics.batch_size.observe(batch_size)
            yield data, batch_size
        finally:
            memory.give_back(taken)

    async def _read(self, body: bytes, caller: Caller, known: Mapping[str, LoadedVersion]) -> ParsedRequest:
        """Read a short body at once. Long ones take turns on a thread, so that they do not block the event loop."""
        namespace = caller.namespace
        read = partial(self._reader.read, body, namespace, self._fetcher.references(namespace), known)
        if len(body) <= LONG_BODY:
            return read()
        with self._queue_limit.place_for(namespace):
            await self._reading_thread.take(namespace, 1)
            try:
                if caller.is_gone():
                    raise protocol.gone()
                return await in_thread(read)
            finally:
                self._reading_thread.give_back(1)
