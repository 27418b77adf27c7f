"""Putting batches against a deadline.

Invariant: a batch counts only if its put returned before the deadline and the attempt took it. Any
other put is abandoned: it runs on in a daemon thread, moves no mark, and its key is never used again.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.counters import Counters
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import digest_of, encode
from rl_checkpoint.format.prefix import Stored
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Sink, describe

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0


@dataclass(eq=False)
class Attempt:
    """One run of the save loop."""

    deadline: float
    background: bool = False
    """It gives way to any cut that comes."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Setting it acts as the deadline."""
    error: str | None = None
    """Why the sink stopped it."""
    first_sequence: int = 0


@dataclass(eq=False)
class _Put:
    key: str
    records: Changes
    retry: int
    stored: Stored | None = None
    error: BaseException | None = None


class Putter:
    """Runs the puts of one attempt at a time, each in a thread of its own."""

    def __init__(self, sink: Sink, config: SaveConfig, clock: Clock, source: str, counters: Counters) -> None:
        self._sink, self._config, self._clock = sink, config, clock
        self._source = source
        self._counters = counters
        self.sequence = 0
        self.changed = threading.Condition()
        self._running: set[_Put] = set()
        # Encoding needs the GIL. One at a time, the first batch is out sooner, and the engine waits less.
        self._encoding = threading.Lock()

    @property
    def running(self) -> int:
        return len(self._running)

    def is_over(self, attempt: Attempt) -> bool:
        return attempt.stop.is_set() or self._clock.now() >= attempt.deadline

    def wait(self, attempt: Attempt) -> None:
        """Until something may have changed. Hold `changed`."""
        self.changed.wait(min(self._clock.poll, attempt.deadline - self._clock.now()))

    def put_all(
        self,
        attempt: Attempt,
        batches: Iterator[Changes],
        landed: Callable[[Stored, Changes], None],
    ) -> None:
        """Put batches until all have landed, one has failed for good, or the attempt is over."""
        ended: deque[_Put] = deque()
        flying = 0
        upcoming = next(batches, None)
        try:
            while not self.is_over(attempt):
                if ended:
                    flying += self._take(attempt, ended, landed) - 1
                elif upcoming and not attempt.error and self._has_room(attempt, flying):
                    flying += 1
                    self._start(attempt, upcoming, 0, ended)
                    upcoming = next(batches, None)
                elif flying or (upcoming and not attempt.error):
                    with self.changed:
                        if not ended:
                            self.wait(attempt)
                else:
                    break
        finally:
            # Also after an interrupt: what became durable in time stands, and no put starts any more.
            if flying:
                attempt.stop.set()
            with self.changed:
                in_time = list(ended)
            for put in in_time:
                if put.stored:
                    landed(put.stored, put.records)

    def _has_room(self, attempt: Attempt, flying: int) -> bool:
        # Background work leaves half of the allowance to cuts.
        allowance = self._config.max_abandoned / (2 if attempt.background else 1)
        return flying < self._config.max_in_flight and len(self._running) - flying < allowance

    def _take(self, attempt: Attempt, ended: deque[_Put], landed: Callable[[Stored, Changes], None]) -> bool:
        """Deal with the put that ended first. True if another try takes its place."""
        put = ended.popleft()
        if put.stored:
            landed(put.stored, put.records)
        elif put.error is not None:
            if not isinstance(put.error, Exception):
                raise put.error
            self._counters.add(put_errors=1)
            if put.retry < self._config.retries and not attempt.error:
                self._start(attempt, put.records, put.retry + 1, ended)
                return True
            attempt.error = attempt.error or describe(put.error)[:2_000]
        return False

    def _start(self, attempt: Attempt, records: Changes, retry: int, ended: deque[_Put]) -> None:
        sequence, self.sequence = self.sequence, self.sequence + 1
        put = _Put(keys.key_of(self._source, sequence), records, retry)
        threading.Thread(
            target=self._run, args=(attempt, put, ended), name="rl-checkpoint-put", daemon=True
        ).start()

    def _run(self, attempt: Attempt, put: _Put, ended: deque[_Put]) -> None:
        self._running.add(put)
        try:
            if put.retry:
                self._clock.sleep(min(_FIRST_PAUSE * 2 ** min(put.retry - 1, 10), _LONGEST_PAUSE))
            with self._encoding:
                batch = encode(put.key, batching.draft(put.records))
            if not self.is_over(attempt):
                self._sink.put(batch)
                put.stored = Stored(put.key, digest_of(batch), batch.nbytes)
        except BaseException as error:
            put.error = error
        with self.changed:
            self._running.discard(put)
            if not self.is_over(attempt):
                ended.append(put)
            self.changed.notify_all()
