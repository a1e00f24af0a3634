"""Runs the calls of many requests through the encoders together.

A batch is whatever is waiting when the last one ends, so no request is held back to fill a batch.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ti_loader.onnx.running.conditioner import CallOutputs, Conditioner, PreparedCall
from ti_loader.serving.limits import FairQueue
from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import MAX_WINDOWS, QUEUE_SECONDS, HttpRefusal, gone
from ti_loader.threads import background

STUCK_SECONDS = 300  # Several times what the largest batch takes on two cores.
_log = logging.getLogger(__name__)


class BatchedOutputs(NamedTuple):
    """The outputs of one call, and how many calls its batch had."""

    outputs: CallOutputs
    batch_size: int


class _QueuedCall(NamedTuple):
    """A call that waits for the encoders: since when, whether its caller has hung up, and its future result."""

    prepared: PreparedCall
    since: float
    is_gone: Callable[[], bool]
    done: asyncio.Future[BatchedOutputs]


_Outcome = tuple[_QueuedCall, BatchedOutputs | HttpRefusal]


class Batcher:
    """Queues calls, and encodes them in batches on a thread.

    That thread takes the next batch itself, so the encoders do not idle while the event loop is busy.

    Attributes:
        failure: Why the encoders can no longer be used, or None while they work.
    """

    def __init__(self, conditioner: Conditioner, max_batch: int, metrics: Metrics) -> None:
        self._conditioner, self._max_batch, self._metrics = conditioner, max_batch, metrics
        self._lock = threading.Lock()  # It guards the next three attributes.
        self._queue: FairQueue[_QueuedCall] = FairQueue()
        self._running: list[_QueuedCall] = []
        self._is_working = False
        self._started = 0.0
        self.failure: str | None = None

    def encode(
        self, prepared: PreparedCall, tenant: str | None, is_gone: Callable[[], bool]
    ) -> asyncio.Future[BatchedOutputs]:
        """Queue a call and return its future, which may raise a `HttpRefusal`. It is dropped if `is_gone()`."""
        if self.failure:
            raise _failed()
        loop = asyncio.get_running_loop()
        waiting = _QueuedCall(prepared, time.monotonic(), is_gone, loop.create_future())
        with self._lock:
            self._queue.add(tenant, waiting)
            was_working, self._is_working = self._is_working, True
        if not was_working:
            background.start(partial(self._work, loop))
        return waiting.done

    def watch(self) -> None:
        """Refuse the calls that can no longer be encoded, and notice a batch that hangs. The worker polls this."""
        with self._lock:
            now, running, queued = time.monotonic(), self._running, list(self._queue)
        if running and now > self._started + STUCK_SECONDS:
            self.failure = f"A batch has not ended after {STUCK_SECONDS} seconds."
        if self.failure:
            _settle([(waiting, _failed()) for waiting in running + queued])
        late = f"No encoder took the request within {QUEUE_SECONDS} seconds."
        _settle([(waiting, gone()) for waiting in queued if waiting.is_gone()])
        _settle([(waiting, HttpRefusal(504, late)) for waiting in queued if now > waiting.since + QUEUE_SECONDS])

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # The loop has closed, because the server has stopped.
            while batch := self._next_batch():
                loop.call_soon_threadsafe(_settle, self._outcomes(batch))

    def _next_batch(self) -> list[_QueuedCall]:
        batch: list[_QueuedCall] = []
        windows = 0
        with self._lock:
            while self._queue and len(batch) < self._max_batch and windows < MAX_WINDOWS:
                if (waiting := self._queue.pop()).is_gone():
                    waiting.done.get_loop().call_soon_threadsafe(_settle, [(waiting, gone())])
                elif not waiting.done.done():
                    batch.append(waiting)
                    windows += waiting.prepared.size
            self._started, self._running, self._is_working = time.monotonic(), batch, bool(batch)
        return batch

    def _outcomes(self, batch: Sequence[_QueuedCall]) -> list[_Outcome]:
        """Encode a batch. If that fails while the encoders still work, encode each of its calls alone."""
        if not self.failure:
            try:
                outputs = self._encode([waiting.prepared for waiting in batch])
                return [(waiting, BatchedOutputs(own, len(batch))) for waiting, own in zip(batch, outputs, strict=True)]
            except Exception:  # noqa: BLE001
                _log.exception("A batch could not be encoded.")
                self._check_encoders()
        if self.failure:
            return [(waiting, _failed()) for waiting in batch]
        if len(batch) == 1:
            return [(batch[0], HttpRefusal(500, "This request could not be encoded. The server's log has the cause."))]
        # The encoders work, so one call is to blame, and it fails alone.
        return [outcome for waiting in batch for outcome in self._outcomes([waiting])]

    def _encode(self, calls: Sequence[PreparedCall]) -> list[CallOutputs]:
        start = time.perf_counter()
        outputs, computed = self._conditioner.run(calls)
        self._metrics.encoder_seconds.observe(time.perf_counter() - start)
        self._metrics.looked_up(sum(prepared.size for prepared in calls) - computed, computed, "results")
        return outputs

    def _check_encoders(self) -> None:
        try:
            self._conditioner.check()
        except Exception as error:  # noqa: BLE001
            self.failure = str(error) or type(error).__name__


def _failed() -> HttpRefusal:
    return HttpRefusal(503, "This server's encoder has failed, and the server is stopping. Try again.")


def _settle(outcomes: Sequence[_Outcome]) -> None:
    """Complete the futures of these calls, unless they are complete already. Only the event loop may call this."""
    for waiting, outcome in outcomes:
        if waiting.done.done():
            continue
        if isinstance(outcome, HttpRefusal):
            waiting.done.set_exception(outcome)
        else:
            waiting.done.set_result(outcome)
