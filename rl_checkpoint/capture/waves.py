"""The order in which one round puts its records, so that a slow or choosy sink still makes progress.

A round normally puts everything in one *wave*. Two kinds of call wait for later waves, which start at
one record and double:

- A call whose earlier put is still under way. That put may be hung, or only slow, and then sending all
  of it again would take the bandwidth that it needs to land.
- A call that the sink keeps refusing. Small waves find the record at fault, and let the others through.

Nothing here has a thread or a clock.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.call import Call
from rl_checkpoint.capture.call_table import Snapshot

_FAILURES_BEFORE_ISOLATING = 3
# A *probe* is a wave of one record. If so many fail in a row, the sink is taken to be down.
_FAILED_PROBES = 3
_GOLDEN_RATIO = 0.618_033_988_75


class Refusals:
    """The calls whose puts have failed for good since they last landed. It outlives the rounds."""

    def __init__(self) -> None:
        self.counts = Counter[Call]()

    @property
    def suspects(self) -> set[Call]:
        """The calls that have failed so often that a bad record may be the cause."""
        return {call for call, count in self.counts.items() if count >= _FAILURES_BEFORE_ISOLATING}

    def failed(self, calls: Collection[Call]) -> None:
        self.counts.update(calls)

    def landed(self, calls: Collection[Call]) -> None:
        for call in calls if self.counts else ():
            del self.counts[call]

    def prune(self, live: Mapping[str, Call]) -> None:
        self.landed([call for call in self.counts if live.get(call.call_id) is not call])


class Waves:
    """One round's waves. The next is planned when the last has ended, from the marks as they are then."""

    def __init__(self, snapshot: Snapshot, refusals: Refusals, *, oldest_first: bool) -> None:
        self._snapshot, self._refusals, self._oldest_first = snapshot, refusals, oldest_first
        self.more = True
        """Whether there may be another wave."""
        self.isolating = False
        """Whether the round has met a failure, and sends small waves to find the bad record."""
        self._size = 1
        self._failed_probes = 0
        self._given_up: set[Call] = set()

    def next(self, in_flight: Counter[Call], sequence: int) -> Changes:
        """`in_flight` counts each call's puts of earlier rounds, and `sequence` is the next put's number."""
        calls, lengths, states, _ = self._snapshot
        unsaved = batching.changes(calls, [call.saved for call in calls], lengths, states)
        doubtful = in_flight.keys() | self._refusals.suspects
        if not (doubtful or self.isolating or self._oldest_first):
            self.more = False
            return unsaved
        rows = [row for row, call in enumerate(unsaved.calls) if call not in self._given_up]
        if self._oldest_first:
            rows.sort(key=lambda row: unsaved.marks[row][4])
        wave = [] if self.isolating else [row for row in rows if unsaved.calls[row] not in doubtful]
        if not wave:
            if self.isolating:  # Start somewhere else each time, so that no bad record always goes first.
                start = int(sequence * _GOLDEN_RATIO % 1 * len(rows))
                rows = rows[start:] + rows[:start]
            trouble = in_flight + self._refusals.counts
            rows.sort(key=lambda row: trouble[unsaved.calls[row]])
            wave, self._size = rows[: self._size], 2 * self._size
        self.more = len(wave) < len(rows)
        return unsaved.take(wave)

    def landed(self) -> None:
        self._failed_probes = 0

    def failed(self, calls: Collection[Call]) -> None:
        """A put has failed, and is not retried. Either the round ends, or it goes on with one record."""
        self._failed_probes += self.isolating and self._size == 2  # The wave had one record.
        self.isolating = self.isolating or bool(self._refusals.suspects)
        self.more, self._size = self.isolating and self._failed_probes < _FAILED_PROBES, 1
        if len(calls) == 1:
            self._given_up.update(calls)
