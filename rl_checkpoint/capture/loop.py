"""The save loop: the threads, the clock and the I/O around `SaveProtocol`. It makes no decision of its own.

Cuts, streaming and rewriting all run through `SaveLoop.run`. Each put has a thread, which reports to the
protocol when it ends, and starts the puts that follow from that.
"""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.protocol import Kind, Put, Round, SaveProtocol
from rl_checkpoint.capture.watchers import Watchers
from rl_checkpoint.config import RESUME_CHECK_TIMEOUT, SaveConfig
from rl_checkpoint.errors import StorageError
from rl_checkpoint.format.batch import Pass, frame_of
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.prefix import Stored
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn
from rl_checkpoint.sinks.base import Sink, describe, is_out_of_space, list_keys

_MAX_ERROR_CHARACTERS = 2_000


class SaveLoop:
    """Runs the rounds of one capture."""

    def __init__(
        self,
        calls: CallTable,
        sink: Sink,
        config: SaveConfig,
        clock: Clock,
        name: str,
        source: str,
        recoveries_before: int,
    ) -> None:
        self._recoveries_before, self.watchers = recoveries_before, Watchers(calls)
        self._calls, self._sink, self._clock = calls, sink, clock
        self._protocol = SaveProtocol(calls, config, name, source)
        self.lock = threading.RLock()
        """Guards the protocol. Take it before the call table's lock, and never for I/O."""
        self._changed = threading.Condition(self.lock)
        # Encoding needs the GIL. One at a time, the first batch is out sooner, and the engine waits less.
        self._encoding = threading.Lock()
        self._unchecked: set[str] = set()
        self._interrupts: WeakKeyDictionary[Round, BaseException] = WeakKeyDictionary()

    def run(
        self,
        kind: Kind,
        deadline: Deadline,
        call_ids: Sequence[str] | None = None,
        lost: Collection[str] = (),
    ) -> Round:
        """Run one round to its end. Never call it from the main thread, where Ctrl-C could strike it."""
        protocol, clock = self._protocol, self._clock
        lost = [*lost, *self._swept(deadline)]
        round_ = Round(kind, clock.now() + deadline.remaining, call_ids, lost)
        with self._changed:
            self._start(protocol.request(round_, clock.now()))
            while not round_.over:
                if deadline.expired:
                    self._start(protocol.cancel(round_, clock.now()))
                elif not self._changed.wait(min(clock.poll, deadline.remaining)):
                    self._start(protocol.tick(clock.now()))
            self._unchecked.difference_update(lost)
        self.watchers.check()
        if round_ in self._interrupts:
            raise self._interrupts.pop(round_)
        return round_

    def admit(self, calls: Calls, *, may_be_swept: bool) -> None:
        """Make all these resumed calls live or none. Their `chains` count as saved."""
        with self.lock, self._calls.lock:
            rows = self._calls.admit(calls)
            self._calls.carried.all[rows] = calls.chains.bounds[1:] == calls.chains.bounds[:-1]
            if calls.chains.batches:
                if may_be_swept:
                    self._unchecked.update(stored.key for stored in calls.chains.batches.values())
                self._protocol.resumed(rows, calls)
            self._protocol.counters["tokens_recovered"] += len(calls.ids)

    def count(self, amounts: dict[str, float]) -> None:
        with self.lock:
            for name, amount in amounts.items():
                self._protocol.counters[name] += amount

    def progress(self) -> tuple[dict[str, float], list[Pass]]:
        """The loop's metrics, and the passes that saved every call. Hold the lock."""
        protocol = self._protocol
        return protocol.counters | {"puts_running": len(protocol.running)}, list(protocol.complete_passes)

    def close(self) -> None:
        with self.lock:
            self._protocol.abandon_late_puts()
        self.watchers.check()

    def _swept(self, deadline: Deadline) -> set[str]:
        """The inherited batches that the sink no longer lists. If it cannot say, it is taken to have them."""
        with self.lock:
            unchecked = set(self._unchecked)
        if not unchecked or deadline.expired:
            return set()
        swept: set[str] = set()
        with suppress(StorageError):
            limit = Deadline(self._clock, min(RESUME_CHECK_TIMEOUT, deadline.remaining / 2), deadline)
            swept = unchecked.difference(spawn(list_keys, self._sink).result(limit))
        with self.lock:
            self._unchecked -= unchecked - swept
        return swept

    def _start(self, puts: list[Put]) -> None:
        """Act on what an event returned. Hold the lock."""
        while puts:
            put = puts.pop(0)
            if spawn(self._put, put).done:  # A put that has started cannot end while we hold the lock.
                puts += self._protocol.failed(put, "no thread could be started", self._clock.now())
        self._changed.notify_all()

    def _put(self, put: Put) -> None:
        protocol, stored, error, is_full = self._protocol, None, None, False
        try:
            stored = self._send(put)
        except Exception as raised:
            # Only the text is kept, because the traceback holds the whole batch.
            error, is_full = describe(raised)[:_MAX_ERROR_CHARACTERS], is_out_of_space(raised)
        except BaseException as raised:  # A sink raised KeyboardInterrupt or SystemExit: so does the cut.
            with self.lock:
                self._interrupts[put.round] = raised.with_traceback(None)
                self._start(protocol.cancel(put.round, self._clock.now()))
            error = repr(raised)
        with self.lock:
            if stored:
                self._start(protocol.landed(put, stored, self._clock.now()))
            elif error is not None:
                self._start(protocol.failed(put, error, self._clock.now(), out_of_space=is_full))
            else:
                self._start(protocol.skipped(put, self._clock.now()))

    def _send(self, put: Put) -> Stored | None:
        """None if the put was abandoned before it reached the sink."""
        if put.pause:
            self._clock.sleep(put.pause)
        now = max(0, int(1000 * self._clock.unix_time()))
        its_pass = put.round.its_pass._replace(recoveries_before=self._recoveries_before, time=now)
        with self._encoding:
            batch = batching.batch_of(put.key, put.records, its_pass)
        with self.lock:
            if not self._protocol.counts(put):
                return None
        self._sink.put(batch)
        return Stored(put.key, frame_of(batch).digest, batch.nbytes)
