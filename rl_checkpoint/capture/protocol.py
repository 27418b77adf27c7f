"""The save protocol: whose turn it is, deadlines, retries, late puts and rewriting.

It is a pure state machine. Each event comes with the time, and returns the puts to start. `SaveLoop` does
the I/O and reports back. There is no thread and no clock here, so a race is a list of events.

Invariants:

1. Rounds take turns. Only the round that has the turn takes a snapshot and starts puts. So of two records
   of a call, the one with the higher sequence number is never the older.
2. A mark moves only to a record that is durable, and never to one with a lower sequence number. Rolling
   back is not moving a mark, and a receipt is read off the marks.
3. A put that outlives its round is *late*. It still counts if it lands, until all its records are out of
   date. Then it is *abandoned*: it can move no mark, and its key is never used again.
4. A receipt lists the batches that a late put builds on, and does not count that put's sequence number
   among the settled ones (see `Table.mark`). So no sweep deletes what a late put needs.
5. A round pins the rows of its snapshot, and a put its own until it reports.
"""

import enum
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rl_checkpoint.capture import batching, rewrite
from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.call import CONTEXT, LENGTH, MAX_LENGTH, REVISION, SEQUENCE, VERSION, Snapshot
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.counters import COUNTERS
from rl_checkpoint.capture.ledger import Ledger
from rl_checkpoint.capture.waves import Refusals, Waves
from rl_checkpoint.config import PUT_BACKOFF, SaveConfig
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import Pass
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.columns import Numbers, compact
from rl_checkpoint.format.manifest import Position
from rl_checkpoint.format.prefix import Stored
from rl_checkpoint.format.receipt import DEADLINE, NO_LIMIT, SAVED, SINK_ERROR, UNKNOWN_CALL, Table
from rl_checkpoint.runtime.checks import MAX_INTEGER

_ROUNDS_AFTER_RESUME = 8
_VERSIONS_REMEMBERED = 64


class Kind(enum.Enum):
    """What a round is for."""

    CUT = enum.auto()
    STREAM = enum.auto()
    """It saves in the background, has no receipt, and gives way to the other kinds."""
    STATUS = enum.auto()
    """It puts nothing, and abandons every late put, so that its receipt is the capture's last word."""


@dataclass(eq=False)
class Round:
    """One run of the save loop: the request, and once it is `over`, the outcome."""

    kind: Kind
    deadline: float
    call_ids: Sequence[str] | None = None
    lost: Collection[str] = ()
    """Batches that the sink no longer has. Their calls are written whole again."""
    over: bool = False
    complete: bool = False
    """Whether its whole snapshot is durable."""
    error: str | None = None
    """The sink's error, if a put failed for good."""
    out_of_space: bool = False
    """Whether that error was a full disk."""
    behind_since: float | None = None
    """Since when rounds have been leaving calls unsaved. None once a round has saved them all."""
    receipt: Table = field(default_factory=Table)
    carried: list[str] = field(default_factory=list)
    """The calls that have nothing durable here, though an earlier checkpoint may hold them."""
    its_pass: Pass = field(default_factory=Pass)
    """What its batches say of it. It is set when the round takes its snapshot."""
    position: Position = field(default_factory=Position)
    """Where the capture stands as of the receipt."""


@dataclass(eq=False)
class Put:
    """Work for the loop: wait `pause` seconds, put these records under `key`, and report."""

    key: str
    sequence: int
    records: Changes
    round: Round
    retry: int = 0

    @cached_property
    def calls(self) -> list[int]:
        """Their serial numbers."""
        serials: list[int] = self.records.serials.tolist()
        return serials

    @property
    def pause(self) -> float:
        return PUT_BACKOFF.pause(self.retry)


@dataclass(eq=False)
class _Turn:
    """The progress of the round that has the turn."""

    round: Round
    began: float
    snapshot: Snapshot
    waves: Waves
    ends: float
    """The round's deadline, or an earlier one for rewriting."""
    queue: deque[Changes] = field(default_factory=deque)
    puts: set[Put] = field(default_factory=set)
    batches: int = 0
    records: int = 0
    nbytes: int = 0
    """These three count what has landed."""
    rewriting: bool = False

    @property
    def in_background(self) -> bool:
        return self.rewriting or self.round.kind is Kind.STREAM


class SaveProtocol:
    """The state machine of one capture. Its caller sends it one event at a time."""

    def __init__(self, calls: CallTable, config: SaveConfig, name: str, source: str) -> None:
        self._calls, self._config, self._name, self._source = calls, config, name, source
        self.counters: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self.running: set[Put] = set()
        """Every put that has not reported yet, abandoned ones included."""
        self._late: set[Put] = set()
        self._waiting: list[Round] = []
        self._turn: _Turn | None = None
        self._ledger, self._refusals = Ledger(calls), Refusals()
        self._sequence = self._passes = 0
        self.complete_passes: deque[Pass] = deque(maxlen=_VERSIONS_REMEMBERED)
        """The passes that saved every call. Of several in a row with one version, it keeps the last."""
        self._releases_seen = 0
        self._rounds_since_resume = _ROUNDS_AFTER_RESUME
        self._behind_since: float | None = None
        self._ran_out_of_time = False

    # Events.

    def request(self, round_: Round, now: float) -> list[Put]:
        self._waiting.append(round_)
        return self.tick(now)

    def cancel(self, round_: Round, now: float) -> list[Put]:
        """End a round as if its deadline had come."""
        round_.deadline = now
        if self._turn and self._turn.round is round_:
            self._turn.ends = now
        return self.tick(now)

    def landed(self, put: Put, stored: Stored, now: float) -> list[Put]:
        turn = self._settle(put, now)
        if turn or put in self._late:
            tokens = self._ledger.landed(stored, put.sequence, put.records)
            self._refusals.landed(put.calls)
            self._count(batches_saved=1, bytes_saved=stored.nbytes, tokens_saved=tokens)
        if turn:
            turn.waves.landed()
            turn.batches, turn.nbytes = turn.batches + 1, turn.nbytes + stored.nbytes
            turn.records += len(put.calls)
            self._count(calls_rewritten=turn.rewriting * len(put.calls))
        elif put in self._late:
            self._late.remove(put)
            if self._turn and not self._turn.rewriting:  # The round need not wait for its own copy.
                self._turn.puts = {own for own in self._turn.puts if self._is_news(own)}
        self._abandon_outdated()
        self._calls.unpin(put.records.rows)
        return self.tick(now)

    def failed(self, put: Put, error: str, now: float, *, out_of_space: bool = False) -> list[Put]:
        turn = self._settle(put, now)
        self._calls.unpin(put.records.rows)  # A retry is safe, since its round still pins them.
        self._count(put_errors=1)
        if put in self._late:
            self._late.remove(put)
            self._refusals.failed(put.calls)
        if turn is None:
            return self.tick(now)
        if put.retry < self._config.retries and not turn.round.error:
            return [self._new_put(turn, put.records, put.retry + 1), *self.tick(now)]
        turn.queue.clear()
        if not turn.rewriting:  # A rewrite that fails leaves the old chain, which is no error.
            turn.round.error = turn.round.error or error
            turn.round.out_of_space |= out_of_space
            self._refusals.failed(put.calls)
            turn.waves.failed(put.calls)
        return self.tick(now)

    def skipped(self, put: Put, now: float) -> list[Put]:
        """The loop did not send a put, because it no longer `counts`."""
        self._settle(put, now)
        self._calls.unpin(put.records.rows)
        return self.tick(now)

    def tick(self, now: float) -> list[Put]:
        """Do all that is due: end rounds, pass the turn on, and start the puts that have room."""
        puts: list[Put] = []
        while turn := self._turn or self._next_turn(now):
            must_give_way = turn.in_background and any(one.kind is not Kind.STREAM for one in self._waiting)
            if now < turn.ends and not must_give_way:
                puts += self._start_puts(turn, now)
                if turn.puts or turn.queue:
                    break
            self._end_turn(turn)
        for round_ in [one for one in self._waiting if now >= one.deadline]:
            self._waiting.remove(round_)
            self._answer(round_, self._calls.snapshot(round_.call_ids))
        return puts

    def resumed(self, rows: Numbers, calls: Calls) -> None:
        """Calls that have just become live are durable in the records that they were read from."""
        self._ledger.inherit(rows, calls)
        self._rounds_since_resume = 0

    def abandon_late_puts(self) -> None:
        self._late.clear()

    def counts(self, put: Put) -> bool:
        """Whether the put would move a mark if it landed now."""
        return put in self._late or (self._turn is not None and put in self._turn.puts)

    # Turns.

    def _next_turn(self, now: float) -> _Turn | None:
        if not self._waiting:
            return None
        round_ = min(self._waiting, key=lambda one: one.kind is Kind.STREAM)
        self._waiting.remove(round_)
        if round_.lost or round_.kind is Kind.STATUS:
            self.abandon_late_puts()
        if round_.lost:
            self._ledger.forget(round_.lost)
        self._abandon_outdated()
        snapshot = self._calls.snapshot(round_.call_ids)
        version = int(snapshot.points[:, VERSION].max(initial=0))
        round_.its_pass = Pass(self._passes, version, snapshot.generated)
        self._passes += 1
        # A sink that cannot keep up must not always be spent on the calls that began first.
        waves = Waves(snapshot, self._refusals, oldest_first=self._ran_out_of_time)
        self._turn = _Turn(
            round_, now, snapshot, waves, now if round_.kind is Kind.STATUS else round_.deadline
        )
        return self._turn

    def _end_turn(self, turn: _Turn) -> None:
        round_, self._turn = turn.round, None
        unfinished = not turn.rewriting and bool(turn.puts or turn.queue or turn.waves.more)
        round_.complete = not unfinished and round_.error is None
        if not turn.rewriting:  # An unfinished rewrite is abandoned, since the old chain serves.
            self._late |= turn.puts
        if round_.complete and round_.call_ids is None:
            self._behind_since, self._ran_out_of_time = None, False
            if self.complete_passes and self.complete_passes[-1].version == round_.its_pass.version:
                self.complete_passes.pop()
            self.complete_passes.append(round_.its_pass)
        elif turn.puts or turn.queue or round_.error or round_.kind is Kind.STREAM:
            self._behind_since = turn.began if self._behind_since is None else self._behind_since
            self._ran_out_of_time |= unfinished and bool(turn.queue)
        self._abandon_outdated()
        if self._refusals.counts:
            self._refusals.prune(self._calls.serials())
        with self._calls.lock:
            chains = [self._ledger.chains(), *(put.records.since.chains for put in self._late)]
            if self._calls.releases != turn.snapshot.releases:
                chains.append(self._ledger.chains(turn.snapshot.rows))
        self._ledger.prune(chains)
        self._answer(round_, turn.snapshot)

    # Puts.

    def _start_puts(self, turn: _Turn, now: float) -> list[Put]:
        if not (turn.puts or turn.queue or turn.rewriting):
            if turn.waves.more:
                in_flight = Counter(call for put in self._late for call in put.calls)
                for group in turn.waves.next(
                    self._ledger.marks(turn.snapshot.rows), in_flight, self._sequence
                ):
                    turn.queue += batching.batches(group, self._config)
            if not turn.queue:
                self._begin_rewriting(turn, now)
        puts = []
        while turn.queue and self._has_room(turn):
            puts.append(self._new_put(turn, turn.queue.popleft()))
        return puts

    def _has_room(self, turn: _Turn) -> bool:
        """Late puts use up slots. They may hang, so a round always gets one, plus one for each landing."""
        limit, flying = self._config.max_in_flight, len(turn.puts)
        slots = min(limit, max(limit - len(self._late), 1 + turn.batches))
        # Background work leaves half of the allowance for hanging puts to cuts.
        allowance = self._config.max_abandoned / (2 if turn.in_background else 1)
        return flying < slots and len(self.running) - flying < allowance

    def _new_put(self, turn: _Turn, records: Changes, retry: int = 0) -> Put:
        put = Put(keys.key_of(self._source, self._sequence), self._sequence, records, turn.round, retry)
        self._sequence += 1
        self._calls.pin(records.rows)
        turn.puts.add(put)
        self.running.add(put)
        return put

    def _settle(self, put: Put, now: float) -> _Turn | None:
        """A put has ended. Returns its round's turn, if that still waits for it."""
        if self._turn and now >= self._turn.ends:
            self._end_turn(self._turn)  # A receipt holds only what was durable at its deadline.
        self.running.remove(put)
        if self._turn is None or put not in self._turn.puts:
            return None
        self._turn.puts.remove(put)
        return self._turn

    def _abandon_outdated(self) -> None:
        self._late = {put for put in self._late if self._is_news(put, only_live=True)}

    def _is_news(self, put: Put, *, only_live: bool = False) -> bool:
        """Whether the put has anything that is not durable yet."""
        marks = self._ledger.marks(put.records.rows)
        is_new = (put.sequence > marks.points[:, SEQUENCE]) & ~marks.are_at(put.records.points)
        return bool((is_new & (self._calls.gone.all[put.records.rows] == 0) if only_live else is_new).any())

    def _begin_rewriting(self, turn: _Turn, now: float) -> None:
        """What is new is durable by now, so this may fail or give way without harm."""
        released, self._releases_seen = turn.snapshot.releases != self._releases_seen, turn.snapshot.releases
        only_some_are_refused = turn.waves.isolating and turn.records
        if not (turn.records or released) or (turn.round.error and not only_some_are_refused):
            return
        self._rounds_since_resume += 1
        just_resumed = self._rounds_since_resume <= _ROUNDS_AFTER_RESUME
        budget = rewrite.budget(turn.records, turn.nbytes)
        if records := rewrite.records(self._ledger, turn.snapshot, budget, just_resumed=just_resumed):
            turn.queue += batching.batches(records, self._config)
            turn.rewriting, turn.ends = True, (now + turn.ends) / 2

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.counters[name] += amount

    # Receipts.

    def _answer(self, round_: Round, snapshot: Snapshot) -> None:
        if round_.kind is not Kind.STREAM:
            round_.receipt = table = self._receipt(snapshot, round_.error)
            is_carried = (table.depths == 0) & (self._calls.carried.all[snapshot.rows] > 0)
            round_.carried = snapshot.call_ids[is_carried].tolist()
            behind = np.flatnonzero(table.reasons)
            generated = snapshot.points[behind, LENGTH] - snapshot.points[behind, CONTEXT]
            lacking = int((generated - table.tokens[behind] + table.context[behind]).clip(0).sum())
            round_.position = Position(table.mark, self._passes, max(0, snapshot.generated - lacking))
            if round_.call_ids is not None and len(round_.call_ids) > len(table.call_ids):
                unknown = [call_id for call_id in round_.call_ids if call_id not in table.rows]
                round_.receipt = table.overlaid(Table.absent(unknown, UNKNOWN_CALL))
        self._calls.unpin(snapshot.rows)
        round_.behind_since, round_.over = self._behind_since, True

    def _receipt(self, snapshot: Snapshot, error: str | None) -> Table:
        rows, batches = snapshot.rows, self._ledger.batches.values()
        depths, links = map(compact, self._ledger.places(self._ledger.chains(rows)))
        with self._calls.lock:
            marks, wanted = self._calls.marks.points, snapshot.points
            is_saved = marks[rows, REVISION] == wanted[:, REVISION]
            context, versions, tokens = (compact(marks[rows, field]) for field in (CONTEXT, VERSION, LENGTH))
            remaining = marks[rows, MAX_LENGTH]
        is_saved &= tokens == wanted[:, LENGTH]
        is_endless = remaining >= MAX_INTEGER
        remaining -= np.minimum(tokens, remaining)
        remaining[is_endless] = NO_LIMIT
        counting = [*self._late, *(self._turn.puts if self._turn else ())]
        return Table(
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
            mark=min((put.sequence for put in counting), default=self._sequence),
        )
