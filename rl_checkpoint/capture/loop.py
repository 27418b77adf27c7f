"""The save loop: the threads, the clock and the I/O around `SaveProtocol`, which makes all the decisions.

Every cut and background save is a *round* that runs through `SaveLoop.run`. Each put (one write of a batch)
has its own thread, which reports to the protocol when it ends, and starts whatever puts the protocol returns.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.protocol import Put, Round, RoundKind, SaveProtocol
from rl_checkpoint.config import RESUME_CHECK_TIMEOUT, SaveConfig
from rl_checkpoint.errors import StorageError
from rl_checkpoint.format.batch import SavePass, frame_of
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.prefix import StoredBatch
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.sinks.base import Sink, describe, is_out_of_space, list_keys

_MAX_ERROR_CHARACTERS = 2_000


class SaveWatchers:
    """Callbacks that wait until a call has nothing unsaved, for `Capture.until_saved`.

    Waiting never starts a save. A callback must not block, since it runs under the call table's lock.
    """

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self._waiting: dict[Callable[[], None], str] = {}

    def add(self, call_id: str, callback: Callable[[], None]) -> None:
        """Runs the callback once the call is saved, which may be now. Raises if the call is not live."""
        with self._calls.lock:
            self._calls.check_open()
            self._calls.find(call_id)
            if self._is_saved_or_released(call_id):
                callback()
            else:
                self._waiting[callback] = call_id

    def remove(self, callback: Callable[[], None]) -> None:
        """Forgets a callback, if it is still waiting."""
        with self._calls.lock:
            self._waiting.pop(callback, None)

    def check(self) -> None:
        """Runs the callback of each call that is saved or released, or all once the capture is closed."""
        if not self._waiting:
            return
        with self._calls.lock:
            for callback, call_id in list(self._waiting.items()):
                if self._calls.closed or self._is_saved_or_released(call_id):
                    del self._waiting[callback]
                    callback()

    def _is_saved_or_released(self, call_id: str) -> bool:
        return call_id not in self._calls.live or self._calls.is_saved(self._calls.find(call_id))


class SaveLoop:
    """Runs the cuts and background saves of one capture."""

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
        self._recoveries_before = recoveries_before
        self.watchers = SaveWatchers(calls)
        self._calls = calls
        self._sink = sink
        self._clock = clock
        self._protocol = SaveProtocol(calls, config, name, source)
        self.lock = threading.RLock()
        """Guards the protocol. Take it before the call table's lock, and never hold it during I/O."""
        self._changed = threading.Condition(self.lock)
        # Encoding needs the GIL, so batches are encoded one at a time. The first is then sent sooner, and the
        # engine waits less.
        self._encoding = threading.Lock()
        self._unchecked: set[str] = set()
        """The batches of resumed calls that a `sweep` may have deleted since they were read."""
        self._base_exceptions: WeakKeyDictionary[Round, BaseException] = WeakKeyDictionary()
        """A `KeyboardInterrupt` or `SystemExit` that the sink raised during a round, for `run` to raise."""

    def run(
        self,
        kind: RoundKind,
        deadline: Deadline,
        call_ids: Sequence[str] | None = None,
        lost: Collection[str] = (),
    ) -> Round:
        """Runs one round to its end. Never call this from the main thread, where Ctrl-C could interrupt it.

        `call_ids` limits the round to those calls. `lost` names batches that the sink no longer has.
        """
        protocol = self._protocol
        clock = self._clock
        swept, unconfirmed = self._check_resumed_batches(deadline)
        round_ = Round(kind, clock.now() + deadline.remaining, call_ids, [*lost, *swept], unconfirmed)
        with self._changed:
            self._start(protocol.request(round_, clock.now()))
            while not round_.over:
                if deadline.expired:
                    self._start(protocol.cancel(round_, clock.now()))
                elif not self._changed.wait(min(clock.poll, deadline.remaining)):
                    self._start(protocol.tick(clock.now()))
            if round_.has_started:  # A round that timed out in the queue has not acted on these.
                self._unchecked.difference_update(round_.lost, unconfirmed)
        self.watchers.check()
        if round_ in self._base_exceptions:
            raise self._base_exceptions.pop(round_)
        return round_

    def admit(self, calls: VerifiedCalls, *, may_be_swept: bool) -> None:
        """Makes all these resumed calls live, or none of them. The records in their `chains` count as saved.

        With `may_be_swept`, the next round first checks that the sink still has those records.
        """
        with self.lock, self._calls.lock:
            rows = self._calls.admit(calls)
            self._calls.carried.array[rows] = calls.chains.bounds[1:] == calls.chains.bounds[:-1]
            if calls.chains.batches:
                if may_be_swept:
                    self._unchecked.update(stored.key for stored in calls.chains.batches.values())
                self._protocol.resumed(rows, calls)
            self._protocol.counters["tokens_recovered"] += len(calls.ids)

    def count(self, amounts: dict[str, float]) -> None:
        """Adds to the named counters."""
        with self.lock:
            for name, amount in amounts.items():
                self._protocol.counters[name] += amount

    def progress(self) -> tuple[dict[str, float], list[SavePass]]:
        """Returns the loop's metrics, and the passes that saved every call. The caller must hold `lock`."""
        protocol = self._protocol
        return protocol.counters | {"puts_running": len(protocol.running)}, list(protocol.complete_passes)

    def close(self) -> None:
        """Abandons the puts that have outlived their rounds, and wakes the watchers."""
        with self.lock:
            self._protocol.abandon_late_puts()
        self.watchers.check()

    def _check_resumed_batches(self, deadline: Deadline) -> tuple[set[str], set[str]]:
        """Looks for the batches of newly resumed calls in the sink's listing.

        Returns:
            The batches that are gone, and those that are unconfirmed because the listing failed or was slow.
        """
        with self.lock:
            unchecked = set(self._unchecked)
        if not unchecked or deadline.expired:
            return set(), set()
        limit = Deadline(self._clock, min(RESUME_CHECK_TIMEOUT, deadline.remaining / 2), deadline)
        try:
            swept = unchecked.difference(spawn(list_keys, self._sink).result(limit))
        except StorageError:
            return set(), unchecked
        with self.lock:
            self._unchecked -= unchecked - swept
        return swept, set()

    def _start(self, puts: list[Put]) -> None:
        """Starts the puts that the protocol has returned. The caller must hold `lock`."""
        while puts:
            put = puts.pop(0)
            # A put that is running cannot end while the lock is held, so a task that is done never started.
            if spawn(self._put, put).done:
                puts += self._protocol.failed(put, "no thread could be started", self._clock.now())
        self._changed.notify_all()

    def _put(self, put: Put) -> None:
        """Runs in a put's thread: sends the batch, and reports the outcome to the protocol."""
        protocol = self._protocol
        stored = None
        error = None
        is_full = False
        try:
            stored = self._send(put)
        except Exception as raised:
            # Only the text is kept, because the traceback holds the whole batch.
            error = describe(raised)[:_MAX_ERROR_CHARACTERS]
            is_full = is_out_of_space(raised)
        except BaseException as raised:  # The cut re-raises a sink's KeyboardInterrupt or SystemExit.
            with self.lock:
                self._base_exceptions[put.round] = raised.with_traceback(None)
                self._start(protocol.cancel(put.round, self._clock.now()))
            error = repr(raised)
        with self.lock:
            if stored:
                self._start(protocol.landed(put, stored, self._clock.now()))
            elif error is not None:
                self._start(protocol.failed(put, error, self._clock.now(), out_of_space=is_full))
            else:
                self._start(protocol.skipped(put, self._clock.now()))

    def _send(self, put: Put) -> StoredBatch | None:
        """Encodes and writes a batch. Returns None if the put was abandoned before it reached the sink."""
        if put.pause:
            self._clock.sleep(put.pause)
        now = max(0, int(1000 * self._clock.unix_time()))
        save_pass = put.round.save_pass._replace(recoveries_before=self._recoveries_before, time=now)
        with self._encoding:
            batch = batching.batch_of(put.key, put.records, save_pass)
        with self.lock:
            if not self._protocol.counts(put):
                return None
        self._sink.put(batch)
        return StoredBatch(put.key, frame_of(batch).digest, batch.nbytes)
