"""The order in which one round puts its records, so that a slow or choosy sink still makes progress.

A round normally puts everything in one *wave*. Of two kinds of call, a wave takes only one at first, in
a batch of its own, and then twice as many each time:

- A call whose earlier put is still under way. That put may be hung, or only slow, and then sending all
  of it again would take the bandwidth that it needs to land.
- A call that the sink keeps refusing. Small batches find the record at fault, and let the others through.

Nothing here has a thread or a clock.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.call import SEQUENCE, Marks, Snapshot

Call = int
"""A call is known here by its serial number."""

_FAILURES_BEFORE_ISOLATING = 3
# A *probe* is a wave of one record. If so many fail in a row, the sink is taken to be down.
_FAILED_PROBES = 3
_GOLDEN_RATIO = 0.618_033_988_75


class Refusals:
    """The calls whose puts have failed for good since they last landed. It outlives the rounds."""

    def __init__(self) -> None:
        self.counts = Counter[Call]()
        self.window = 1
        """How many suspects to try at once. It is kept here, since a round may end before its puts do."""

    @property
    def suspects(self) -> set[Call]:
        """The calls that have failed so often that a bad record may be the cause."""
        return {call for call, count in self.counts.items() if count >= _FAILURES_BEFORE_ISOLATING}

    def failed(self, calls: Collection[Call]) -> None:
        self.counts.update(calls)
        self.window = 1

    def landed(self, calls: Collection[Call]) -> None:
        self.window += sum(self.counts.pop(call, 0) > 0 for call in calls) if self.counts else 0

    def prune(self, live: Collection[Call]) -> None:
        self.counts = Counter({call: self.counts[call] for call in self.counts.keys() & live})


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

    def next(self, marks: Marks, in_flight: Counter[Call], sequence: int) -> list[Changes]:
        """The wave, in groups that must not share a batch.

        `in_flight` counts each call's puts of earlier rounds, and `sequence` is the next put's number.
        """
        places = np.flatnonzero(~marks.are_at(self._snapshot.points))
        unsaved = batching.changes(self._snapshot, places, marks.take(places))
        suspects = self._refusals.suspects
        if not (in_flight or suspects or self.isolating or self._oldest_first):
            self.more = False
            return [unsaved]
        calls = unsaved.serials.tolist()
        rows = [row for row, call in enumerate(calls) if call not in self._given_up]
        if self.isolating:  # Start somewhere else each time, so that no bad record always goes first.
            start = int(sequence * _GOLDEN_RATIO % 1 * len(rows))
            rows = rows[start:] + rows[:start]
        elif self._oldest_first:
            rows.sort(key=unsaved.since.points[:, SEQUENCE].tolist().__getitem__)
        trouble = in_flight + Counter({call: self._refusals.counts[call] for call in suspects})
        rows.sort(key=lambda row: trouble[calls[row]])
        if self.isolating:
            groups = [rows[: self._size]]
        else:
            repeats = [row for row in rows if calls[row] in in_flight]
            suspects.difference_update(in_flight)
            doubted = [row for row in rows if calls[row] in suspects]
            clear = [row for row in rows if calls[row] not in trouble]
            groups = [clear, doubted[: self._refusals.window], repeats[: self._size]]
            if self._oldest_first and sequence % 2:  # With few slots, neither kind may always be last.
                groups.reverse()
        self.more, self._size = sum(map(len, groups)) < len(rows), 2 * self._size
        return [unsaved.take(group) for group in groups]

    def landed(self) -> None:
        self._failed_probes = 0

    def failed(self, calls: Collection[Call]) -> None:
        """A put has failed, and is not retried. Either the round ends, or it goes on with one record."""
        self._failed_probes += self.isolating and self._size == 2  # The wave had one record.
        self.isolating = self.isolating or bool(self._refusals.suspects)
        self.more, self._size = self.isolating and self._failed_probes < _FAILED_PROBES, 1
        if len(calls) == 1:
            self._given_up.update(calls)
