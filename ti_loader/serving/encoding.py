"""The way of one request to `/encode`: reading it, fetching what it names, and waiting for room and for its batch."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import safetensors.numpy

from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.conditioner import Conditioner
from ti_loader.registry.references import Loaded
from ti_loader.serving import protocol
from ti_loader.serving.batching import Batcher
from ti_loader.serving.fetching import Fetching
from ti_loader.serving.limits import Budget, Places
from ti_loader.serving.metrics import Metrics
from ti_loader.serving.reading import Reading, Request
from ti_loader.serving.settings import Settings
from ti_loader.threads.background import in_thread

LONG_BODY = 1024  # Reading a longer one can take so long that the event loop must not do it.
LARGE_REPLY = 2 << 20
REPLY_BYTES = 128 << 20


class Caller(NamedTuple):
    """The namespace of a request's key, and a function that tells whether its connection has closed."""

    namespace: str | None
    is_gone: Callable[[], bool]


class Encoding:
    """A caller that stops reading leaves its reply in memory, so replies borrow from a budget until they are sent.

    Large ones have their own, and cannot hold up the usual ones.
    """

    def __init__(self, settings: Settings, export: ExportFolder, conditioner: Conditioner, metrics: Metrics) -> None:
        self._conditioner, self._metrics = conditioner, metrics
        self._reading = Reading(export, conditioner, settings.syntax)
        self._fetching = Fetching(settings, list(conditioner.encoders.values()), metrics)
        self._places, self._reading_thread = Places(settings, metrics), Budget(1)
        self._small_replies, self._large_replies = Budget(REPLY_BYTES), Budget(REPLY_BYTES)
        self.batcher = Batcher(conditioner, settings.max_batch, metrics)

    @property
    def is_memory_short(self) -> bool:
        return self._small_replies.is_short or self._large_replies.is_short

    @asynccontextmanager
    async def reply(self, body: bytes, caller: Caller) -> AsyncIterator[tuple[bytes, int]]:
        """Yield the reply's bytes and the size of its batch. Its memory counts as taken until the block ends."""
        job, loaded, missing = await self._read(body, caller, {})
        self._metrics.looked_up(len(loaded), len(missing))
        while job is None:
            loaded |= await self._fetching.fetch(caller.namespace, missing)
            job, loaded, missing = await self._read(body, caller, loaded)
        versions = json.dumps({name: version.version for name, (version, _) in loaded.items()})
        size, taken = self._conditioner.result_bytes(job), 0
        memory = self._large_replies if size > LARGE_REPLY else self._small_replies
        try:
            with self._places.one_for(caller.namespace):
                await memory.take(caller.namespace, size)
                taken = size
                outputs, batch_size = await self.batcher.encode(job, *caller)
            data = safetensors.numpy.save(self._conditioner.finish(job, outputs), {protocol.VERSIONS_KEY: versions})
            del job, loaded, outputs  # A slow reader would keep them in memory too.
            self._metrics.batch_size.observe(batch_size)
            yield data, batch_size
        finally:
            memory.give_back(taken)

    async def _read(self, body: bytes, caller: Caller, known: Mapping[str, Loaded]) -> Request:
        namespace = caller.namespace
        read = partial(self._reading.read, body, namespace, self._fetching.references(namespace), known)
        if len(body) <= LONG_BODY:
            return read()
        with self._places.one_for(namespace):
            await self._reading_thread.take(namespace, 1)
            try:
                if caller.is_gone():
                    raise protocol.gone()
                return await in_thread(read)
            finally:
                self._reading_thread.give_back(1)
