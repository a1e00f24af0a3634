"""How much one worker takes on: places in its queue, and memory for replies."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import QUEUE_SECONDS, Refusal

REPLY_BYTES = 128 << 20  # For the small replies together, and as much again for the large ones.
LARGE_REPLY = 2 << 20


class Places:
    """The places of the queue. With `shared`, a tenant gets another only while it holds fewer than are free.

    So one tenant can take half of them, two a third each, and some are always left for the next.
    """

    def __init__(self, count: int, metrics: Metrics, *, shared: bool) -> None:
        self._count, self._shared, self._gauge = count, shared, metrics.queue_length
        self._taken = 0
        self._held: Counter[str | None] = Counter()

    @contextmanager
    def one_for(self, tenant: str | None) -> Iterator[None]:
        free = self._count - self._taken
        if not free:
            raise Refusal(503, f"{self._taken} requests are waiting already. Try again shortly.")
        if self._shared and self._held[tenant] >= free:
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
        self._gauge.set(self._taken)


class ReplyMemory:
    """Bounds the replies that are being made or sent, since a caller that stops reading leaves its own in memory.

    Large replies are counted apart, so they cannot hold up the usual ones. Of those who wait, the tenant that holds
    the least goes first.
    """

    def __init__(self) -> None:
        self._used = {False: 0, True: 0}  # By whether the replies are large.
        self._held: Counter[str | None] = Counter()
        self._waiting: dict[asyncio.Future[None], tuple[str | None, int]] = {}

    @property
    def is_short(self) -> bool:
        return bool(self._waiting)

    async def take(self, tenant: str | None, size: int) -> None:
        """Wait until a reply of this many bytes has room. Call `give_back` once it is sent."""
        if not self._waiting and self._fits(size):
            self._count(tenant, size, 1)
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = tenant, size
        self._admit()
        await asyncio.wait([turn], timeout=QUEUE_SECONDS)
        if self._waiting.pop(turn, None):
            raise Refusal(504, f"There was no room for the reply within {QUEUE_SECONDS} seconds. Try again.")

    def give_back(self, tenant: str | None, size: int) -> None:
        self._count(tenant, size, -1)
        self._admit()

    def _admit(self) -> None:
        while fitting := [turn for turn, (_, size) in self._waiting.items() if self._fits(size)]:
            turn = min(fitting, key=lambda turn: self._held[self._waiting[turn][0]])
            self._count(*self._waiting.pop(turn), 1)
            turn.set_result(None)

    def _fits(self, size: int) -> bool:
        """Any size fits while there is room left at all, so that the largest does not wait for ever."""
        return self._used[size > LARGE_REPLY] < REPLY_BYTES

    def _count(self, tenant: str | None, size: int, sign: int) -> None:
        self._used[size > LARGE_REPLY] += sign * size
        self._held[tenant] += sign * size
        if not self._held[tenant]:
            del self._held[tenant]
