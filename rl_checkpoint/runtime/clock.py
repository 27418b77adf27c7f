"""Clocks, deadlines and the pauses between retries.

Code that waits is given a `Clock` instead of importing `time`, so that a test can control the time.
"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from rl_checkpoint.errors import TimedOutError


class Clock:
    """The system's clocks. Tests use a subclass whose time moves only when they say so."""

    poll = 0.05
    """The most real seconds that a waiting thread sleeps before it checks its deadline again."""

    def now(self) -> float:
        """Returns monotonic seconds, which can be compared only within this process."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Blocks the calling thread for this many seconds."""
        time.sleep(seconds)

    def unix_time(self) -> float:
        """Returns the date, for people to read. Hosts disagree about it, so no decision may depend on it."""
        return time.time()


class Deadline:
    """The time at which an operation must stop waiting. All waits within the operation share one deadline.

    Any thread may cancel a deadline, which also cancels those that have it as their `parent`. Only
    cancellation is inherited: a child can expire later than its parent.
    """

    def __init__(self, clock: Clock, seconds: float = math.inf, parent: "Deadline | None" = None) -> None:
        self.clock = clock
        self.seconds = seconds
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
        """Makes this deadline, and those derived from it, expire now."""
        self._cancelled = True

    def check_not_cancelled(self) -> None:
        """Raises `TimedOutError` if the deadline was cancelled. Merely running out of time does not raise."""
        if self.cancelled:
            raise TimedOutError("the operation was cancelled")

    def renew(self) -> None:
        """Restarts the countdown. Work that calls this on each advance times out only when it is stuck."""
        self._end = max(self._end, self.clock.now() + self.seconds)

    def at_least(self, seconds: float) -> "Deadline":
        """Returns a deadline for one step: the same as this one, or `seconds` from now if that is later."""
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
        """Returns the seconds to wait before a retry, counted from 1. Try number 0 has no pause."""
        return min(self.first * self.factor ** min(retry - 1, 32), self.longest) if retry else 0.0

    def tries(self, clock: Clock) -> Iterator[None]:
        """Yields once for each try, and sleeps between the tries."""
        yield
        for retry in range(1, self.retries + 1):
            clock.sleep(self.pause(retry))
            yield
