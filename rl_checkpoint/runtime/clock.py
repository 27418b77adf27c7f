"""Time and deadlines. Code is handed its clock, so that a test can drive it."""

import math
import time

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
