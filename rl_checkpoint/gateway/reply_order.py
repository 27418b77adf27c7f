"""Makes replayed answers return in the order in which they first finished.

An asynchronous trainer builds each batch from the answers that finish first. In a catch-up, the stored
answers could all return at once. The trainer would then make other batches than before, and would not rebuild
its lost weights. So `ReportHandler` gives each finished call a place, and its reply waits here for its turn.
"""

import asyncio
import math

from rl_checkpoint import config


class ReplyOrder:
    """A queue whose places count from 1. It holds nobody back before `begin` or after `end`.

    The trainer may never ask for some call again. So once the queue has stood still for a while, the places
    for which nobody waits are skipped.
    """

    def __init__(self) -> None:
        self._next: float = math.inf
        """The first place that has not had its turn."""
        self._waiting: dict[float, asyncio.Event] = {}
        self._skip_timer: asyncio.TimerHandle | None = None
        self._skips = 0
        """How often in a row places were skipped while others waited. Each time halves the next wait."""

    def __contains__(self, place: int) -> bool:
        """Whether the turn of that place is still to come."""
        return place >= self._next

    def begin(self) -> None:
        """Starts a new order at place 1."""
        self.end()
        self._next = 1
        self._skips = 0

    def end(self) -> None:
        """Wakes all who wait, in order, and lets later callers pass at once."""
        for place in sorted(self._waiting):
            self._wake(place)
        self._next = math.inf

    async def turn(self, place: int) -> None:
        """Returns once all places before this one have had their turn, or have been skipped."""
        if place not in self:
            return
        if place not in self._waiting:
            self._waiting[place] = asyncio.Event()
            if place == self._next or len(self._waiting) == 1:
                self._skips = 0
        # The queue advances only once this caller is waiting too, so that it wakes in order with the others.
        asyncio.get_running_loop().call_soon(self._advance)
        await self._waiting[place].wait()

    def _wake(self, place: float) -> None:
        self._waiting.pop(place).set()
        if self._skip_timer:
            self._skip_timer.cancel()
            self._skip_timer = None

    def _advance(self) -> None:
        while self._next in self._waiting:
            self._wake(self._next)
            self._next += 1
        if self._waiting and not self._skip_timer:
            wait = config.REPLY_ORDER_WAIT * 0.5**self._skips
            self._skip_timer = asyncio.get_running_loop().call_later(wait, self._skip)

    def _skip(self) -> None:
        self._skips += 1
        self._next = min(self._waiting)
        self._advance()
