"""Limits how much work one worker takes on, and shares it fairly among tenants."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import QUEUE_SECONDS, HttpRefusal
from ti_loader.serving.settings import ServerSettings


class QueueLimit:
    """Counts waiting requests, and refuses those past `--max-queue`.

    Each waiting request holds a *place*. With `--keys`, a tenant gets another only while it holds fewer than are free.
    So one tenant can take half of the places, two can take a third each, and some are always left for the next.
    """

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._count, self._is_shared, self._gauge = settings.max_queue, bool(settings.keys), metrics.queue_length
        self._taken = 0
        self._held: Counter[str | None] = Counter()

    @contextmanager
    def place_for(self, tenant: str | None) -> Iterator[None]:
        """Hold a place until the block ends, or raise a 503 if the tenant may not have one."""
        free = self._count - self._taken
        if not free:
            raise HttpRefusal(503, f"{self._taken} requests are waiting already. Try again shortly.")
        if self._is_shared and self._held[tenant] >= free:
            raise HttpRefusal(503, f"{self._held[tenant]} of your requests are waiting already. Try again shortly.")
        self._change(tenant, 1)
        try:
            yield
        finally:
            self._change(tenant, -1)

    def _change(self, tenant: str | None, step: int) -> None:
        self._taken += step
        self._held[tenant] += step
        if not self._held[tenant]:
            del self._held[tenant]
        self._gauge.inc(step)


class FairQueue[T]:
    """A queue in which tenants take turns, so that one with many items delays another by one item at most."""

    def __init__(self) -> None:
        self._queues: dict[str | None, deque[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[T]:
        return (item for queue in self._queues.values() for item in queue)

    def add(self, tenant: str | None, item: T) -> None:
        self._queues.setdefault(tenant, deque()).append(item)

    def pop(self) -> T:
        queue = self._queues.pop(tenant := next(iter(self._queues)))
        item = queue.popleft()
        if queue:
            self._queues[tenant] = queue  # At the end of the line.
        return item


class Budget:
    """An amount, such as bytes of memory, that requests borrow from and wait for.

    While any is left, a request may take any size. So even one that is larger than the whole budget gets a turn.
    """

    def __init__(self, total: int) -> None:
        self._left = total
        self._queue: FairQueue[tuple[asyncio.Future[None], int]] = FairQueue()

    @property
    def is_short(self) -> bool:
        """Whether any request is waiting."""
        return bool(self._queue)

    async def take(self, tenant: str | None, size: int) -> None:
        """Wait for this much, or raise a 504. Call `give_back` afterwards."""
        if self._left > 0:
            self._left -= size
            return
        turn = asyncio.get_running_loop().create_future()
        self._queue.add(tenant, (turn, size))
        await asyncio.wait([turn], timeout=QUEUE_SECONDS)
        if turn.cancel():
            raise HttpRefusal(504, f"The server had no room for the request within {QUEUE_SECONDS} seconds. Try again.")

    def give_back(self, size: int) -> None:
        """Return what was taken, and wake the requests that can now go on."""
        self._left += size
        while self._left > 0 and self._queue:
            turn, wanted = self._queue.pop()
            if not turn.cancelled():
                self._left -= wanted
                turn.set_result(None)
