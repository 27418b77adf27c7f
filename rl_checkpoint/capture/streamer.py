"""Background saving (*streaming*), which a capture does if `SaveConfig.stream_every` is set.

A thread runs the save loop at each interval, so a kill loses only the newest tokens. Nobody waits for these
saves, so the thread logs one warning when they fall behind, and a note when they have caught up.
"""

import logging
import threading

from rl_checkpoint.capture.loop import SaveLoop
from rl_checkpoint.capture.protocol import RoundKind
from rl_checkpoint.config import STREAM_LAG, STREAM_TIMEOUT
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn_or_raise

log = logging.getLogger("rl_checkpoint")


class Streamer:
    """A thread that starts a background save every `every` seconds."""

    def __init__(self, loop: SaveLoop, clock: Clock, every: float, name: str) -> None:
        self._loop = loop
        self._clock = clock
        self._every = every
        self._label = f"capture {name!r}" if name else "the capture"
        self._lifetime = Deadline(clock)
        self._wake = threading.Event()
        self._is_behind = False
        self._task = spawn_or_raise(self._run, Deadline(clock, every))

    def stop(self) -> None:
        """Ends the running save, and starts no more. This does not wait for the thread."""
        self._lifetime.cancel()
        self._wake.set()

    def join(self) -> None:
        """Waits for the thread to end. Call `stop` first."""
        self._task.wait()

    def _run(self, interval: Deadline) -> None:
        while not self._wake.wait(min(self._clock.poll, interval.remaining)):
            if interval.expired:
                interval = Deadline(self._clock, self._every)
                failed = self._stream()
                self._loop.count({"streams": 1, "stream_failures": failed})

    def _stream(self) -> bool:
        """Saves once, and returns whether the sink failed or was too slow."""
        started = self._clock.now()
        tolerated = max(2 * self._every, STREAM_LAG)
        deadline = Deadline(self._clock, STREAM_TIMEOUT, self._lifetime)
        try:
            round_ = self._loop.run(RoundKind.STREAM, deadline)
        except BaseException as error:  # The thread must outlive whatever a sink raises.
            self._report(repr(error))
            return True
        if round_.complete:
            took = self._clock.now() - started
            slow = f"saving took {took:.1f} s, with stream_every={self._every:g}"
            self._report(slow if took > tolerated else None)
            return False
        # A round that ended early for a cut says nothing about the sink, unless the cuts are also leaving
        # calls unsaved.
        lag = self._clock.now() - (started if round_.behind_since is None else round_.behind_since)
        if deadline.cancelled or not (round_.error or deadline.expired or lag > tolerated):
            return False
        self._report(round_.error or f"its puts have not all landed in {lag:.1f} s")
        return True

    def _report(self, trouble: str | None) -> None:
        """Logs when streaming falls behind or catches up. `trouble` is None if the last save went well."""
        if trouble and not self._is_behind:
            log.warning("streaming of %s is behind, and goes on trying: %s", self._label, trouble)
        elif self._is_behind and not trouble:
            log.info("streaming of %s has caught up", self._label)
        self._is_behind = trouble is not None
