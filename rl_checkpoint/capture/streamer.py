"""Running the save loop in the background."""

import logging
import threading

from rl_checkpoint.capture.loop import SaveLoop
from rl_checkpoint.capture.puts import Attempt
from rl_checkpoint.runtime.clock import Clock

log = logging.getLogger("rl_checkpoint")

_TIMEOUT = 30.0  # After this long a round gives up on its puts, and the next one tries afresh.


class Streamer:
    def __init__(self, loop: SaveLoop, clock: Clock, every: float, name: str) -> None:
        self._loop, self._clock, self._every = loop, clock, every
        self._label = f"capture {name!r}" if name else "the capture"
        self._stopped = threading.Event()
        self._attempt = Attempt(0.0)
        self._failing = False
        self._thread = threading.Thread(
            target=self._run, args=(clock.now(),), name="rl-checkpoint-stream", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._attempt.stop.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self, started: float) -> None:
        while not self._stopped.wait(
            min(self._clock.poll, max(0, started + self._every - self._clock.now()))
        ):
            if self._clock.now() >= started + self._every:
                started = self._clock.now()
                self._attempt = Attempt(started + _TIMEOUT, background=True)
                if not self._stopped.is_set():
                    self._report(self._round(started))

    def _round(self, started: float) -> str | None:
        """Stream once, and say what is wrong with the sink, if anything."""
        try:
            saved = self._loop.stream(self._attempt)
            trouble = None if saved else self._attempt.error or f"a put took over {_TIMEOUT:g} s"
        except BaseException as error:  # The thread must outlive whatever a sink raises.
            trouble = repr(error)
        self._loop.counters.add(streams=1, stream_failures=trouble is not None)
        took = self._clock.now() - started
        if trouble is None and took > max(2 * self._every, 1.0):
            return f"saving took {took:.1f} s, with stream_every={self._every:g}"
        return trouble

    def _report(self, trouble: str | None) -> None:
        if trouble and not self._failing:
            log.warning("streaming of %s is behind, and goes on trying: %s", self._label, trouble)
        elif self._failing and not trouble:
            log.info("streaming of %s has caught up", self._label)
        self._failing = trouble is not None
