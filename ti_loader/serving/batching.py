"""Encoding jobs in batches. A batch is whatever is waiting when the last one ends, so nothing waits for company."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ti_loader.onnx.running.conditioner import Conditioner, Job, Outputs
from ti_loader.serving.limits import Line
from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import MAX_WINDOWS, QUEUE_SECONDS, Refusal, gone
from ti_loader.threads.background import in_thread

STUCK_SECONDS = 300  # Several times what the largest batch takes on two cores.
_log = logging.getLogger(__name__)


class Done(NamedTuple):
    """A job's outputs, and how many jobs its batch had."""

    outputs: Outputs
    batch_size: int


class _Waiting(NamedTuple):
    job: Job
    since: float
    is_gone: Callable[[], bool]
    done: asyncio.Future[Done]


class Batcher:
    """Tenants take turns, so one with many requests delays another by one batch at most.

    Attributes:
        failure: Why the encoders can no longer be used, once that is so.
    """

    def __init__(self, conditioner: Conditioner, max_batch: int, metrics: Metrics) -> None:
        self._conditioner, self._max_batch, self._metrics = conditioner, max_batch, metrics
        self._line: Line[_Waiting] = Line()
        self._task: asyncio.Task[None] | None = None
        self._running: list[_Waiting] = []
        self._started = 0.0
        self.failure: str | None = None

    def encode(self, job: Job, tenant: str | None, is_gone: Callable[[], bool]) -> asyncio.Future[Done]:
        """The future result, which may be a `Refusal`. A job is dropped once its caller is gone."""
        if self.failure:
            raise _failed()
        loop = asyncio.get_running_loop()
        waiting = _Waiting(job, time.monotonic(), is_gone, loop.create_future())
        self._line.add(tenant, waiting)
        self._task = self._task or loop.create_task(self._work())
        return waiting.done

    def watch(self) -> None:
        """Refuse what has waited too long, and notice a batch that does not end. Call it every so often."""
        now = time.monotonic()
        for waiting in self._line:
            if waiting.is_gone():
                _settle(waiting, gone())
            elif now > waiting.since + QUEUE_SECONDS:
                _settle(waiting, Refusal(504, f"No encoder took the request within {QUEUE_SECONDS} seconds."))
        if self._running and now > self._started + STUCK_SECONDS:
            self._fail(f"A batch has not ended after {STUCK_SECONDS} seconds.")

    async def _work(self) -> None:
        while batch := self._next_batch():
            self._running, self._started = batch, time.monotonic()
            await self._run(batch)
            self._running = []
        self._task = None

    def _next_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        windows = 0
        while self._line and len(batch) < self._max_batch and windows < MAX_WINDOWS:
            if (waiting := self._line.pop()).is_gone():
                _settle(waiting, gone())
            if not waiting.done.done():
                batch.append(waiting)
                windows += waiting.job.size
        return batch

    async def _run(self, batch: Sequence[_Waiting]) -> None:
        try:
            done = await in_thread(partial(self._encode, [waiting.job for waiting in batch]))
        except Exception:  # noqa: BLE001
            _log.exception("A batch could not be encoded.")
        else:
            for waiting, outputs in zip(batch, done, strict=True):
                _settle(waiting, Done(outputs, len(batch)))
            return
        try:
            await in_thread(self._conditioner.check)
        except Exception as error:  # noqa: BLE001
            self._fail(str(error))
            return
        if len(batch) == 1:
            _settle(batch[0], Refusal(500, "This request could not be encoded. The server's log has the cause."))
            return
        for waiting in batch:  # The encoders work, so one job is to blame, and fails alone.
            if not self.failure:
                await self._run([waiting])

    def _encode(self, jobs: Sequence[Job]) -> list[Outputs]:
        start = time.perf_counter()
        outputs, computed = self._conditioner.run(jobs)
        self._metrics.encoder_seconds.observe(time.perf_counter() - start)
        self._metrics.looked_up(sum(job.size for job in jobs) - computed, computed, "results")
        return outputs

    def _fail(self, reason: str) -> None:
        self.failure = reason
        for waiting in (*self._running, *self._line):
            _settle(waiting, _failed())


def _failed() -> Refusal:
    return Refusal(503, "This server's encoder has failed, and the server is stopping. Try again.")


def _settle(waiting: _Waiting, outcome: Done | Refusal) -> None:
    if waiting.done.done():
        return
    if isinstance(outcome, Refusal):
        waiting.done.set_exception(outcome)
    else:
        waiting.done.set_result(outcome)
