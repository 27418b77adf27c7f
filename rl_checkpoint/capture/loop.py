"""The save loop. Cuts, streaming and rewriting all run through `SaveLoop._save`.

Invariant: only the attempt that has the turn moves marks, and only to what is durable. Rolling back
is not moving one. So a later snapshot is never behind a mark, and a receipt is read off the marks.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import is_

import numpy as np

from rl_checkpoint.capture import batching, rewrite
from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.call_table import Calls, Snapshot
from rl_checkpoint.capture.counters import Counters
from rl_checkpoint.capture.ledger import Ledger
from rl_checkpoint.capture.puts import Attempt, Putter
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import StorageError
from rl_checkpoint.format.prefix import Stored
from rl_checkpoint.format.receipt import (
    DEADLINE,
    NO_LIMIT,
    REASONS,
    SAVED,
    SINK_ERROR,
    UNKNOWN_CALL,
    Table,
    numbers,
)
from rl_checkpoint.runtime.checks import MAX_INTEGER
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import in_thread, result_of
from rl_checkpoint.sinks.base import Sink, list_keys

_ROUNDS_AFTER_RESUME = 8
_LISTING_PATIENCE = 2.0


class SaveLoop:
    def __init__(
        self, calls: Calls, sink: Sink, config: SaveConfig, clock: Clock, name: str, source: str
    ) -> None:
        self._calls, self._sink, self._config, self._clock = calls, sink, config, clock
        self._name, self.source = name, source
        self.ledger = Ledger()
        self.counters = Counters()
        self.putter = Putter(sink, config, clock, source, self.counters)
        self.last_cut_seconds = 0.0
        self._active: Attempt | None = None
        self._releases_seen = 0
        self._rounds = 0
        self._settled_at = 0
        self._doubtful: set[str] = set()

    def resumed(self, doubtful: Iterable[str]) -> None:
        """A call has inherited its records. A sweep may since have taken the `doubtful` batches."""
        self._settled_at = self._rounds + _ROUNDS_AFTER_RESUME
        self._doubtful.update(doubtful)

    def cut(
        self,
        started: float,
        timeout: float,
        call_ids: Sequence[str] | None,
        stop: threading.Event,
        lost: Collection[str] = (),
    ) -> Table:
        """Save these calls, or all, and answer for each. `lost` names batches that the sink has dropped."""
        attempt = Attempt(started + timeout, stop=stop)
        with self._turn(attempt) as has_turn:
            if has_turn:
                snapshot = self._save(attempt, call_ids, lost)
            with self._calls.lock:
                table = self._answer(snapshot if has_turn else self._calls.snapshot(call_ids), attempt.error)
        if call_ids is not None and len(call_ids) > len(table.call_ids):
            unknown = Table.absent(
                [call_id for call_id in call_ids if call_id not in table.rows], UNKNOWN_CALL
            )
            table = replace(
                Table.join([table, unknown]), name=table.name, source=table.source, mark=table.mark
            )
        self.last_cut_seconds = self._clock.now() - started
        counts = np.bincount(table.reasons, minlength=len(REASONS)).tolist()
        failures = {
            f"failures/{reason}": count for reason, count in zip(REASONS, counts, strict=True) if reason
        }
        self.counters.add(cuts=1, cut_seconds=self.last_cut_seconds, **failures)
        return table

    def status(self, timeout: float) -> Table:
        """What is durable now. It ends a background save, whose records must not seem newer than this."""
        with self._turn(Attempt(self._clock.now() + timeout)), self._calls.lock:
            return self._answer(self._calls.snapshot(None), None)

    def stream(self, attempt: Attempt) -> bool:
        """Save everything in the background. False if it was not saved, and no cut has taken over."""
        with self._turn(attempt) as has_turn:
            if has_turn:
                self._save(attempt, None)
            return not (has_turn and (attempt.error or self._clock.now() >= attempt.deadline))

    @contextmanager
    def _turn(self, attempt: Attempt) -> Iterator[bool]:
        changed = self.putter.changed
        try:
            with changed:
                while self._active is not None and not self.putter.is_over(attempt):
                    if self._active.background and not attempt.background:
                        self._active.stop.set()
                        changed.notify_all()
                    self.putter.wait(attempt)
                if self._active is None:
                    attempt.first_sequence = self.putter.sequence
                    self._active = attempt
            yield self._active is attempt
        finally:
            with changed:
                if self._active is attempt:
                    self._active = None
                    changed.notify_all()

    def _save(self, attempt: Attempt, call_ids: Sequence[str] | None, lost: Collection[str] = ()) -> Snapshot:
        swept = self._swept(attempt)
        with self._calls.lock:
            if lost := [*lost, *swept]:
                self.ledger.forget(list(self._calls.live.values()), lost)
            snapshot = self._calls.snapshot(call_ids)
            released, self._releases_seen = self._calls.releases != self._releases_seen, self._calls.releases
        calls, lengths, states = snapshot
        new = batching.changes(calls, [call.saved for call in calls], lengths, states)
        written = [0, 0]

        def landed(stored: Stored, records: Changes) -> None:
            self._landed(stored, records, tokens_saved=int(records.new_tokens.sum()))
            written[:] = written[0] + len(records.calls), written[1] + stored.nbytes

        self._put(attempt, new, landed)
        if (written[0] or released) and not attempt.error and not self.putter.is_over(attempt):
            self._rounds += 1
            self._rewrite(attempt, snapshot, rewrite.budget(*written))
        with self._calls.lock:
            live = self._calls.live
            gone = (
                [call for call in calls if live.get(call.call_id) is not call]
                if self._calls.releases != self._releases_seen
                else []
            )
            self.ledger.prune([*live.values(), *gone])
        attempt.first_sequence = self.putter.sequence
        return snapshot

    def _swept(self, attempt: Attempt) -> set[str]:
        """The inherited batches that the sink no longer lists. If it cannot say, it is taken to have them."""
        if self._doubtful and not self.putter.is_over(attempt):
            with self._calls.lock:
                doubtful, self._doubtful = self._doubtful, set()
            patience = min(_LISTING_PATIENCE, (attempt.deadline - self._clock.now()) / 2)
            with suppress(StorageError):
                return doubtful.difference(result_of(in_thread(list_keys, self._sink), patience))
        return set()

    def _rewrite(self, attempt: Attempt, snapshot: Snapshot, budget: int) -> None:
        """All that is new is durable by now, so this may fail or give way without harm."""
        with self._calls.lock:
            live = list(self._calls.live.values())
            chosen = rewrite.choose(self.ledger, live, just_resumed=self._rounds <= self._settled_at)
        if not chosen:
            return
        included = set(snapshot.calls)
        records = rewrite.records([call for call in chosen if call in included], budget)
        attempt.background = True
        halfway = Attempt((self._clock.now() + attempt.deadline) / 2, background=True, stop=attempt.stop)
        self._put(
            halfway, records, lambda stored, done: self._landed(stored, done, calls_rewritten=len(done.calls))
        )

    def _put(self, attempt: Attempt, records: Changes, landed: Callable[[Stored, Changes], None]) -> None:
        self.putter.put_all(attempt, batching.batches(records, self._config), landed)

    def _landed(self, stored: Stored, records: Changes, **amounts: int) -> None:
        with self._calls.lock:
            self.ledger.landed(stored, records)
        self.counters.add(batches_saved=1, bytes_saved=stored.nbytes, **amounts)

    def _answer(self, snapshot: Snapshot, error: str | None) -> Table:
        """Hold the calls' lock."""
        calls, lengths, states = snapshot
        marks = [call.saved for call in calls]
        tokens, durable = numbers([mark[0] for mark in marks]), [mark[1] for mark in marks]
        same_state = np.frombuffer(bytes(map(is_, durable, states)), np.bool_)
        ends = numbers([state.max_length if state else 0 for state in durable])
        remaining = np.where(ends >= MAX_INTEGER, NO_LIMIT, (ends - tokens).clip(0))
        links = self.ledger.links([mark[2] for mark in marks])
        # Read the sequence first: an attempt that starts in between has only higher ones.
        mark, active = self.putter.sequence, self._active
        return Table(
            call_ids=[call.call_id for call in calls],
            reasons=np.where(
                same_state & (tokens == numbers(lengths)), SAVED, SINK_ERROR if error else DEADLINE
            ),
            tokens=tokens,
            remaining=remaining,
            depths=links.depths,
            links=links.batches,
            keys=[stored.key for stored in self.ledger.batches.values()],
            digests=[stored.digest for stored in self.ledger.batches.values()],
            error=error,
            name=self._name,
            source=self.source,
            mark=min(mark, active.first_sequence) if active else mark,
        )
