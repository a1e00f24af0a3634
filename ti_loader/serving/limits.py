"""How much one worker takes on, and how its tenants share that."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import QUEUE_SECONDS, Refusal
from ti_loader.serving.settings import Settings

T = TypeVar("T")


class Places:
    """`--max-queue` places to wait in. With `--keys`, a tenant gets another only while it holds fewer than are free.

    So one tenant can take half of them, two a third each, and some are always left for the next.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._count, self._is_shared, self._gauge = settings.max_queue, bool(settings.keys), metrics.queue_length
        self._taken = 0
        self._held: Counter[str | None] = Counter()

    @contextmanager
    def one_for(self, tenant: str | None) -> Iterator[None]:
        free = self._count - self._taken
        if not free:
            raise Refusal(503, f"{self._taken} requests are waiting already. Try again shortly.")
        if self._is_shared and self._held[tenant] >= free:
            raise Refusal(503, f"{self._held[tenant]} of your requests are waiting already. Try again shortly.")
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


class Line(Generic[T]):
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
    """An amount that requests borrow from. Any size may be taken while some is left, so the largest gets a turn."""

    def __init__(self, total: int) -> None:
        self._left = total
        self._line: Line[tuple[asyncio.Future[None], int]] = Line()

    @property
    def is_short(self) -> bool:
        return bool(self._line)

    async def take(self, tenant: str | None, size: int) -> None:
        """Wait for this much, or raise a 504. Call `give_back` afterwards."""
        if self._left > 0:
            self._left -= size
            return
        turn = asyncio.get_running_loop().create_future()
        self._line.add(tenant, (turn, size))
        await asyncio.wait([turn], timeout=QUEUE_SECONDS)
        if turn.cancel():
            raise Refusal(504, f"The server had no room for the request within {QUEUE_SECONDS} seconds. Try again.")

    def give_back(self, size: int) -> None:
        self._left += size
        while self._left > 0 and self._line:
            turn, wanted = self._line.pop()
            if not turn.cancelled():
                self._left -= wanted
                turn.set_result(None)
