"""A clock that a test moves by hand."""

import threading

from rl_checkpoint.runtime.clock import Clock


class ManualClock(Clock):
    """Pass it as `clock=`. Deadlines and streaming follow `advance`, and pauses take no real time."""

    poll = 0.002

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        with self._lock:
            self._now += seconds

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)
