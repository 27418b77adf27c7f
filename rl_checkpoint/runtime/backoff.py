"""Exponential back-off between retries."""

from collections.abc import Iterator
from typing import NamedTuple

from rl_checkpoint.runtime.clock import Clock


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
