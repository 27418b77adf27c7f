"""Time, deadlines and the pauses between retries. Code is handed its clock, so that a test can drive it."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from rl_checkpoint.errors import TimedOutError


class Clock:
    """The system's clocks."""

    poll = 0.05
    """The longest real wait before a waiting thread checks its deadline again."""

    def now(self) -> float:
        """Monotonic seconds, which mean something only in this process."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def unix_time(self) -> float:
        """The date, for people to read. Hosts disagree about it, so no decision may rest on it."""
        return time.time()


class Deadline:
    """When an operation must stop waiting. Every wait within the operation shares it.

    Any thread may cancel it, which also ends the deadlines that were derived from it.
    """

    def __init__(self, clock: Clock, seconds: float = math.inf, parent: "Deadline | None" = None) -> None:
        self.clock, self.seconds = clock, seconds
        self._end = clock.now() + seconds
        self._parent = parent
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.cancelled)

    @property
    def remaining(self) -> float:
        return 0.0 if self.cancelled else max(0.0, self._end - self.clock.now())

    @property
    def expired(self) -> bool:
        return not self.remaining

    def cancel(self) -> None:
        self._cancelled = True

    def check_not_cancelled(self) -> None:
        if self.cancelled:
            raise TimedOutError("the operation was cancelled")

    def renew(self) -> None:
        """Note progress. Work that keeps doing so times out only after `seconds` without any."""
        self._end = max(self._end, self.clock.now() + self.seconds)

    def at_least(self, seconds: float) -> "Deadline":
        """A deadline for one step: this one, or `seconds` from now if that is later."""
        step = Deadline(self.clock, seconds, self)
        step._end = max(step._end, self._end)
        return step


class Backoff(NamedTuple):
    """Pauses that start at `first` seconds, and grow by `factor` up to `longest`."""

    first: float
    longest: float
    factor: float = 2.0
    retries: int = 0
    """How many retries `tries` makes."""

    def pause(self, retry: int) -> float:
        """The seconds to wait before a retry, counted from 1. The first try, number 0, has no pause."""
        return min(self.first * self.factor ** min(retry - 1, 32), self.longest) if retry else 0.0

    def tries(self, clock: Clock) -> Iterator[None]:
        """Yield once for each try, pausing in between."""
        yield
        for retry in range(1, self.retries + 1):
            clock.sleep(self.pause(retry))
            yield
