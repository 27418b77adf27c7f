"""Lets replayed answers return in the order in which they first ended.

If all returned at once, a trainer that takes the first to end would make other batches than before.
"""

import asyncio
from collections import deque
from collections.abc import Iterable

from rl_checkpoint import config


class ReplyOrder:
    """A queue of calls. One that nobody asks for is passed over, once the queue has stood still for it."""

    def __init__(self) -> None:
        self._queue: deque[str] = deque()
        self._turns: dict[str, asyncio.Event | None] = {}
        """Each call in the queue. It has an event once a request waits for it."""
        self._waiting = 0
        self._timer: asyncio.TimerHandle | None = None
        self._skips = 0
        """How often in a row calls were passed over while others waited. Each time halves the wait."""

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._turns

    def reset(self, call_ids: Iterable[str] = ()) -> None:
        """Lets all go that wait, and queues these calls."""
        while self._waiting:
            self._advance(skips=True)
        self._queue = deque(call_ids)
        self._turns = dict.fromkeys(self._queue)
        self._skips = 0

    async def turn(self, call_id: str) -> None:
        """Returns once all calls before this one have had their turn, or have been passed over."""
        if call_id not in self._turns:
            return
        if (event := self._turns[call_id]) is None:
            event = self._turns[call_id] = asyncio.Event()
            self._waiting += 1
            if call_id == self._queue[0] or self._waiting == 1:
                self._skips = 0
        # It runs later, so that this caller too wakes in its place among those that it lets go.
        asyncio.get_running_loop().call_soon(self._advance, False)
        await event.wait()

    def _advance(self, skips: bool) -> None:
        self._skips += skips
        while self._waiting and (skips or self._turns[self._queue[0]]):
            if event := self._turns.pop(self._queue.popleft()):
                event.set()
                self._waiting -= 1
                skips = False
            if self._timer:
                self._timer.cancel()
                self._timer = None
        if self._waiting and not self._timer:
            wait = config.REPLY_ORDER_WAIT * 0.5**self._skips
            self._timer = asyncio.get_running_loop().call_later(wait, self._advance, True)
