"""The save protocol: which save runs next, and which batches it writes, retries or gives up on.

It is a pure state machine. Each event comes with the current time, and returns the puts to start. `SaveLoop`
does the I/O and reports back. There is no thread or clock here, so a race can be tested as a list of events.

A *round* is one cut, background save or status request. In the stored format, the first two are called
*passes*. A *put* is one write of a batch to the sink, and has *landed* once it has succeeded. A call's *mark*
says how much of it is durable. When a round has saved all that is new, it may go on to *rewrite* old records
more compactly (see `rewrite.py`).

Invariants:

1. One round is active at a time, and only that round starts puts, from a snapshot taken when it became
   active. So of two records of a call, the one with the higher sequence number is never the older.
2. A mark moves only to a record that is durable, and never to one with a lower sequence number. A failed put
   needs no rollback, since it has moved no mark, and a receipt is read off the marks.
3. A put that outlives its round is *late*. It still counts if it lands, until all its records are out of
   date. Then it is *abandoned*: it can move no mark, and its key is never used again.
4. A receipt lists the batches that a late put builds on, and does not count that put as settled (see
   `ReceiptTable.mark`). So the garbage collector never deletes what a late put needs.
5. A round pins the rows of its snapshot, and a put pins its own rows until it reports.
"""

import enum
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rl_checkpoint.capture import batching, rewrite
from rl_checkpoint.capture.batching import PlannedRecords
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.ledger import BatchLedger
from rl_checkpoint.capture.snapshot import CONTEXT, LENGTH, MAX_LENGTH, REVISION, SEQUENCE, VERSION, Snapshot
from rl_checkpoint.capture.waves import PutFailures, Waves
from rl_checkpoint.config import PUT_BACKOFF, SaveConfig
from rl_checkpoint.format import keys
from rl_checkpoint.format.arrays import Numbers, compact
from rl_checkpoint.format.batch import SavePass
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.manifest import CapturePosition
from rl_checkpoint.format.prefix import StoredBatch
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, SAVED, SINK_ERROR, UNKNOWN_CALL, ReceiptTable
from rl_checkpoint.runtime.checks import MAX_INTEGER

COUNTERS = {
    "cuts": "Cuts answered.",
    "cut_seconds": "Time spent in cuts.",
    "streams": "Background saves.",
    "stream_failures": "Background saves that the sink failed or outlasted.",
    "batches_saved": "Batches made durable, rewrites included.",
    "bytes_saved": "Bytes made durable, rewrites included.",
    "tokens_saved": "New response tokens made durable.",
    "calls_rewritten": "Calls written whole again, to shorten a chain or free a batch.",
    "put_errors": "Puts that raised, those tried again included.",
    "failures/deadline": "Acks that were not saved because of the deadline.",
    "failures/sink_error": "Acks that were not saved because of the sink.",
    "failures/unknown_call": "Acks for ids that the capture did not hold.",
    "tokens_recovered": "Response tokens in the prefixes that were resumed.",
}
"""The name and description of each of a capture's metrics that only rises."""
GAUGES = {
    "calls": "Live calls.",
    "unsaved_tokens": "Response tokens of live calls that are not durable.",
    "puts_running": "Puts under way, abandoned ones included.",
    "last_cut_seconds": "The time that the last cut took.",
}
"""The name and description of each of a capture's other metrics."""

_ROUNDS_AFTER_RESUME = 8
"""For this many rounds after calls are resumed, only this capture's share of their batches counts as
waste (see `rewrite.py`)."""
_VERSIONS_REMEMBERED = 64


class RoundKind(enum.Enum):
    """What a round is for."""

    CUT = enum.auto()
    STREAM = enum.auto()
    """A background save. It has no receipt, and ends early when a round of another kind is waiting."""
    STATUS = enum.auto()
    """A request for a receipt. It writes nothing and abandons every late put, so its receipt is final."""


@dataclass(eq=False)
class Round:
    """One run of the save loop. The first five fields are the request, and the rest are its outcome."""

    kind: RoundKind
    deadline: float
    call_ids: Sequence[str] | None = None
    """The calls to save, or None for all."""
    lost: Collection[str] = ()
    """Batches that the sink no longer has. Their calls are written whole again."""
    unconfirmed: Collection[str] = ()
    """Batches that the sink may no longer have. Their calls are written whole again, and until then a receipt
    reports them as behind."""
    has_started: bool = False
    """Whether the round became active, and did not time out while it was queued."""
    over: bool = False
    """Whether the round has ended, so that its outcome can be read."""
    complete: bool = False
    """Whether its whole snapshot is durable."""
    error: str | None = None
    """The sink's error, if a put failed after all its retries."""
    out_of_space: bool = False
    """Whether that error was a full disk."""
    behind_since: float | None = None
    """The time since which rounds have been leaving calls unsaved, or None if the last one saved them all."""
    receipt: ReceiptTable = field(default_factory=ReceiptTable)
    carried: list[str] = field(default_factory=list)
    """The calls that have nothing durable here, though an earlier checkpoint may hold them."""
    save_pass: SavePass = field(default_factory=SavePass)
    """The description of the round that goes into each of its batches. It is set with the snapshot."""
    position: CapturePosition = field(default_factory=CapturePosition)
    """How far the capture had written, as of the receipt."""


@dataclass(eq=False)
class Put:
    """An order to the loop: wait `pause` seconds, write these records under `key`, and report back."""

    key: str
    sequence: int
    records: PlannedRecords
    round: Round
    retry: int = 0

    @cached_property
    def calls(self) -> list[int]:
        """The serial numbers of the calls in the batch."""
        serials: list[int] = self.records.serials.tolist()
        return serials

    @property
    def pause(self) -> float:
        return PUT_BACKOFF.pause(self.retry)


@dataclass(eq=False)
class _ActiveRound:
    """The working state of the round that is running."""

    round: Round
    began: float
    snapshot: Snapshot
    waves: Waves
    ends_at: float
    """When the round must end: its deadline, or an earlier time once it is rewriting."""
    queue: deque[PlannedRecords] = field(default_factory=deque)
    """The batches that are planned, and wait for a free slot."""
    puts: set[Put] = field(default_factory=set)
    """The puts that the round is waiting for."""
    # These three count what has landed in this round.
    batches: int = 0
    records: int = 0
    nbytes: int = 0
    rewriting: bool = False

    @property
    def in_background(self) -> bool:
        return self.rewriting or self.round.kind is RoundKind.STREAM


class SaveProtocol:
    """The state machine of one capture. The caller must send it one event at a time."""

    def __init__(self, calls: CallTable, config: SaveConfig, name: str, source: str) -> None:
        self._calls = calls
        self._config = config
        self._name = name
        self._source = source
        self.counters: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self.running: set[Put] = set()
        """Every put that has not reported yet, abandoned ones included."""
        self._late: set[Put] = set()
        self._waiting: list[Round] = []
        self._active: _ActiveRound | None = None
        self._ledger = BatchLedger(calls)
        self._failures = PutFailures()
        self._sequence = 0
        """The sequence number of the next put."""
        self._passes = 0
        """How many rounds have taken a snapshot."""
        self.complete_passes: deque[SavePass] = deque(maxlen=_VERSIONS_REMEMBERED)
        """The rounds that saved every call. Of several in a row with one version, only the last is kept."""
        self._releases_seen = 0
        self._rounds_since_resume = _ROUNDS_AFTER_RESUME
        self._behind_since: float | None = None
        self._ran_out_of_time = False

    # Events.

    def request(self, round_: Round, now: float) -> list[Put]:
        """Queues a round."""
        self._waiting.append(round_)
        return self.tick(now)

    def cancel(self, round_: Round, now: float) -> list[Put]:
        """Ends a round as if its deadline had come."""
        round_.deadline = now
        if self._active and self._active.round is round_:
            self._active.ends_at = now
        return self.tick(now)

    def landed(self, put: Put, stored: StoredBatch, now: float) -> list[Put]:
        """Records that a put has succeeded."""
        active = self._settle(put, now)
        if active or put in self._late:
            tokens = self._ledger.landed(stored, put.sequence, put.records)
            self._failures.landed(put.calls)
            self._count(batches_saved=1, bytes_saved=stored.nbytes, tokens_saved=tokens)
        if active:
            active.waves.landed()
            active.batches += 1
            active.nbytes += stored.nbytes
            active.records += len(put.calls)
            self._count(calls_rewritten=active.rewriting * len(put.calls))
        elif put in self._late:
            self._late.remove(put)
            # The active round may be writing the same records again, and need not wait for those puts.
            if self._active and not self._active.rewriting:
                self._active.puts = {other for other in self._active.puts if self._has_unsaved_records(other)}
        self._abandon_outdated()
        self._calls.unpin(put.records.rows)
        return self.tick(now)

    def failed(self, put: Put, error: str, now: float, *, out_of_space: bool = False) -> list[Put]:
        """Records that a put has raised, and retries it under a new key if it has retries left."""
        active = self._settle(put, now)
        # A retry can still read the rows, since its round pins them too.
        self._calls.unpin(put.records.rows)
        self._count(put_errors=1)
        if put in self._late:
            self._late.remove(put)
            self._failures.failed(put.calls)
        if active is None:
            return self.tick(now)
        if put.retry < self._config.retries and not active.round.error:
            return [self._new_put(active, put.records, put.retry + 1), *self.tick(now)]
        active.queue.clear()
        # A failed rewrite is no error, since the old records are still there.
        if not active.rewriting:
            active.round.error = active.round.error or error
            active.round.out_of_space |= out_of_space
            self._failures.failed(put.calls)
            active.waves.failed(put.calls)
        return self.tick(now)

    def skipped(self, put: Put, now: float) -> list[Put]:
        """Records that the loop did not send a put, because `counts` had become false for it."""
        self._settle(put, now)
        self._calls.unpin(put.records.rows)
        return self.tick(now)

    def tick(self, now: float) -> list[Put]:
        """Does all that is due: ends rounds, starts the next, and returns the puts that have a free slot."""
        puts: list[Put] = []
        while active := self._active or self._start_next_round(now):
            must_give_way = active.in_background and any(
                waiting.kind is not RoundKind.STREAM for waiting in self._waiting
            )
            if now < active.ends_at and not must_give_way:
                puts += self._start_puts(active, now)
                if active.puts or active.queue:
                    break
            self._end_round(active)
        # A round that times out while it is still queued reports what is durable, and writes nothing.
        for round_ in [waiting for waiting in self._waiting if now >= waiting.deadline]:
            self._waiting.remove(round_)
            self._finish(round_, self._calls.snapshot(round_.call_ids))
        return puts

    def resumed(self, rows: Numbers, calls: VerifiedCalls) -> None:
        """Records that newly resumed calls are durable in the records that they were read from."""
        self._ledger.inherit(rows, calls)
        self._rounds_since_resume = 0

    def abandon_late_puts(self) -> None:
        """Makes every late put count for nothing, even if it lands."""
        self._late.clear()

    def counts(self, put: Put) -> bool:
        """Returns whether the put could move a mark if it landed now."""
        return put in self._late or (self._active is not None and put in self._active.puts)

    # Rounds.

    def _start_next_round(self, now: float) -> _ActiveRound | None:
        if not self._waiting:
            return None
        # The oldest request goes first, but background saves go after all others.
        round_ = min(self._waiting, key=lambda waiting: waiting.kind is RoundKind.STREAM)
        self._waiting.remove(round_)
        round_.has_started = True
        if round_.lost or round_.unconfirmed or round_.kind is RoundKind.STATUS:
            self.abandon_late_puts()
        if round_.lost:
            self._ledger.forget(round_.lost)
        if round_.unconfirmed:
            self._ledger.mark_unconfirmed(round_.unconfirmed)
        self._abandon_outdated()
        snapshot = self._calls.snapshot(round_.call_ids)
        version = int(snapshot.progress[:, VERSION].max(initial=0))
        round_.save_pass = SavePass(self._passes, version, snapshot.generated)
        self._passes += 1
        # If the sink cannot keep up, the calls that began first must not be the only ones that get saved.
        waves = Waves(snapshot, self._failures, oldest_first=self._ran_out_of_time)
        ends_at = now if round_.kind is RoundKind.STATUS else round_.deadline
        self._active = _ActiveRound(round_, now, snapshot, waves, ends_at)
        return self._active

    def _end_round(self, active: _ActiveRound) -> None:
        round_ = active.round
        self._active = None
        unfinished = not active.rewriting and bool(active.puts or active.queue or active.waves.more)
        round_.complete = not unfinished and round_.error is None
        # The puts of an unfinished rewrite are abandoned, since the old records are still there.
        if not active.rewriting:
            self._late |= active.puts
        if round_.complete and round_.call_ids is None:
            self._behind_since = None
            self._ran_out_of_time = False
            if self.complete_passes and self.complete_passes[-1].version == round_.save_pass.version:
                self.complete_passes.pop()
            self.complete_passes.append(round_.save_pass)
        elif active.puts or active.queue or round_.error or round_.kind is RoundKind.STREAM:
            self._behind_since = active.began if self._behind_since is None else self._behind_since
            self._ran_out_of_time |= unfinished and bool(active.queue)
        self._abandon_outdated()
        if self._failures.counts:
            self._failures.prune(self._calls.serials())
        # Keep the batches of the live calls, those that late puts build on, and those of calls that were
        # released during the round, which its receipt still includes.
        with self._calls.lock:
            chains = [self._ledger.chains(), *(put.records.since.chains for put in self._late)]
            if self._calls.releases != active.snapshot.releases:
                chains.append(self._ledger.chains(active.snapshot.rows))
        self._ledger.prune(chains)
        self._finish(round_, active.snapshot)

    # Puts.

    def _start_puts(self, active: _ActiveRound, now: float) -> list[Put]:
        """Plans more batches if none are queued or running, and returns the puts that have a free slot."""
        if not (active.puts or active.queue or active.rewriting):
            if active.waves.more:
                in_flight = Counter(call for put in self._late for call in put.calls)
                marks = self._ledger.marks(active.snapshot.rows)
                for group in active.waves.next(marks, in_flight, self._sequence):
                    active.queue += batching.batches(group, self._config)
            if not active.queue:
                self._begin_rewriting(active, now)
        puts = []
        while active.queue and self._has_room(active):
            puts.append(self._new_put(active, active.queue.popleft()))
        return puts

    def _has_room(self, active: _ActiveRound) -> bool:
        """Returns whether the round may start another put.

        Late puts use up slots. They may hang for ever, so a round always gets one slot, plus one for each of
        its puts that has landed.
        """
        limit = self._config.max_in_flight
        in_flight = len(active.puts)
        slots = min(limit, max(limit - len(self._late), 1 + active.batches))
        # Background work may use only half of `max_abandoned`, which leaves the rest to cuts.
        allowance = self._config.max_abandoned / (2 if active.in_background else 1)
        return in_flight < slots and len(self.running) - in_flight < allowance

    def _new_put(self, active: _ActiveRound, records: PlannedRecords, retry: int = 0) -> Put:
        put = Put(keys.key_of(self._source, self._sequence), self._sequence, records, active.round, retry)
        self._sequence += 1
        self._calls.pin(records.rows)
        active.puts.add(put)
        self.running.add(put)
        return put

    def _settle(self, put: Put, now: float) -> _ActiveRound | None:
        """Removes a put that has ended. Returns the active round if that was still waiting for the put."""
        if self._active and now >= self._active.ends_at:
            self._end_round(self._active)  # A receipt holds only what was durable at its deadline.
        self.running.remove(put)
        if self._active is None or put not in self._active.puts:
            return None
        self._active.puts.remove(put)
        return self._active

    def _abandon_outdated(self) -> None:
        self._late = {put for put in self._late if self._has_unsaved_records(put, only_live=True)}

    def _has_unsaved_records(self, put: Put, *, only_live: bool = False) -> bool:
        """Returns whether the put holds anything that is not durable yet, or only of live calls."""
        marks = self._ledger.marks(put.records.rows)
        is_new = (put.sequence > marks.progress[:, SEQUENCE]) & ~marks.are_at(put.records.progress)
        if only_live:
            is_new &= self._calls.gone.array[put.records.rows] == 0
        return bool(is_new.any())

    def _begin_rewriting(self, active: _ActiveRound, now: float) -> None:
        """Queues the rewrites that are worth making. New tokens are saved by now, so these may fail."""
        released = active.snapshot.releases != self._releases_seen
        self._releases_seen = active.snapshot.releases
        only_some_fail = active.waves.isolating and active.records
        if not (active.records or released) or (active.round.error and not only_some_fail):
            return
        self._rounds_since_resume += 1
        just_resumed = self._rounds_since_resume <= _ROUNDS_AFTER_RESUME
        budget = rewrite.budget(active.records, active.nbytes)
        if records := rewrite.plan(self._ledger, active.snapshot, budget, just_resumed=just_resumed):
            active.queue += batching.batches(records, self._config)
            active.rewriting = True
            active.ends_at = (now + active.ends_at) / 2  # Rewriting gets half of the time that is left.

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.counters[name] += amount

    # Receipts.

    def _finish(self, round_: Round, snapshot: Snapshot) -> None:
        """Fills in a round's outcome, and unpins its snapshot."""
        if round_.kind is not RoundKind.STREAM:
            round_.receipt = table = self._receipt(snapshot, round_.error)
            is_carried = (table.depths == 0) & (self._calls.carried.array[snapshot.rows] > 0)
            round_.carried = snapshot.call_ids[is_carried].tolist()
            behind = np.flatnonzero(table.reasons)
            # The position counts only generated tokens that the receipt holds.
            generated = snapshot.progress[behind, LENGTH] - snapshot.progress[behind, CONTEXT]
            unsaved = int((generated - table.tokens[behind] + table.context[behind]).clip(0).sum())
            round_.position = CapturePosition(table.mark, self._passes, max(0, snapshot.generated - unsaved))
            if round_.call_ids is not None and len(round_.call_ids) > len(table.call_ids):
                unknown = [call_id for call_id in round_.call_ids if call_id not in table.rows]
                round_.receipt = table.overlaid(ReceiptTable.absent(unknown, UNKNOWN_CALL))
        self._calls.unpin(snapshot.rows)
        round_.behind_since = self._behind_since
        round_.over = True

    def _receipt(self, snapshot: Snapshot, error: str | None) -> ReceiptTable:
        """Builds a receipt from the marks. A call is saved if its mark has reached the snapshot."""
        rows = snapshot.rows
        batches = self._ledger.batches.values()
        depths, links = map(compact, self._ledger.depths_and_batches(self._ledger.chains(rows)))
        with self._calls.lock:
            marks = self._calls.marks.progress
            wanted = snapshot.progress
            is_saved = marks[rows, REVISION] == wanted[:, REVISION]
            context, versions, tokens = (compact(marks[rows, field]) for field in (CONTEXT, VERSION, LENGTH))
            remaining = marks[rows, MAX_LENGTH]
        is_saved &= tokens == wanted[:, LENGTH]
        is_endless = remaining >= MAX_INTEGER
        remaining -= np.minimum(tokens, remaining)
        remaining[is_endless] = NO_LIMIT
        pending = [*self._late, *(self._active.puts if self._active else ())]
        return ReceiptTable(
            call_ids=snapshot.call_ids.tolist(),
            reasons=compact(np.where(is_saved, SAVED, SINK_ERROR if error else DEADLINE)),
            tokens=tokens,
            remaining=remaining,
            depths=depths,
            context=context,
            versions=versions,
            links=links,
            keys=[stored.key for stored in batches],
            digests=[stored.digest for stored in batches],
            error=error,
            name=self._name,
            source=self._source,
            mark=min((put.sequence for put in pending), default=self._sequence),
        )
