"""Lets replayed answers return in the order in which they first ended.

If all returned at once, a trainer that takes the first to end would make other batches than before.
"""

import asyncio
import math

from rl_checkpoint import config


class ReplyOrder:
    """A queue with places from 1. One that nobody asks for is passed over, once the queue has stood still."""

    def __init__(self) -> None:
        self._next: float = math.inf
        """The first place that has not had its turn."""
        self._waiting: dict[float, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._skips = 0
        """How often in a row places were passed over while others waited. Each time halves the wait."""

    def __contains__(self, place: int) -> bool:
        return place >= self._next

    def end(self) -> None:
        """Lets all go that wait, and has none wait any more."""
        for place in sorted(self._waiting):
            self._let_go(place)
        self._next = math.inf

    def begin(self) -> None:
        self.end()
        self._next = 1
        self._skips = 0

    async def turn(self, place: int) -> None:
        """Returns once all places before this one have had their turn, or have been passed over."""
        if place not in self:
            return
        if (event := self._waiting.get(place)) is None:
            event = self._waiting[place] = asyncio.Event()
            if place == self._next or len(self._waiting) == 1:
                self._skips = 0
        # It runs later, so that this caller too wakes in its place among those that it lets go.
        asyncio.get_running_loop().call_soon(self._advance, False)
        await event.wait()

    def _let_go(self, place: float) -> None:
        self._waiting.pop(place).set()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _advance(self, skips: bool) -> None:
        if skips:
            self._skips += 1
            self._next = min(self._waiting)
        while self._next in self._waiting:
            self._let_go(self._next)
            self._next += 1
        if self._waiting and not self._timer:
            wait = config.REPLY_ORDER_WAIT * 0.5**self._skips
            self._timer = asyncio.get_running_loop().call_later(wait, self._advance, True)
