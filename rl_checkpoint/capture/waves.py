"""The order in which a round writes its records, so that a slow or partly failing sink still makes progress.

A round (one cut or background save) normally writes everything at once, in a single *wave*. Two kinds of call
are instead sent in small waves, which start with one call in a batch of its own and then double:

- A call whose put from an earlier round is still running. That put may be hung or only slow, and sending all
  of it again would take the bandwidth that it needs to finish.
- A call whose puts keep failing. Small batches find the record that the sink refuses, and let the others
  through.

Nothing here has a thread or a clock.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.batching import PlannedRecords
from rl_checkpoint.capture.snapshot import SEQUENCE, Marks, Snapshot

Serial = int
"""A call's serial number, which unlike its id is never reused."""

_FAILURES_BEFORE_ISOLATING = 3
"""A call that has been in this many failed puts is a *suspect*, and is sent apart from the others."""
_FAILED_PROBES = 3
"""A *probe* is a wave of one record. If this many fail in a row, the sink is assumed to be down."""
_GOLDEN_RATIO = 0.618_033_988_75
"""Multiples of this number spread evenly between 0 and 1, with no random state."""


class PutFailures:
    """Counts each call's failed puts since its last success. The counts are kept from round to round."""

    def __init__(self) -> None:
        self.counts = Counter[Serial]()
        self.window = 1
        """How many suspects to try at once. It is kept here, since a round may end before its puts do."""

    @property
    def suspects(self) -> set[Serial]:
        """The calls that have failed so often that one of their records may be the cause."""
        return {call for call, count in self.counts.items() if count >= _FAILURES_BEFORE_ISOLATING}

    def failed(self, calls: Collection[Serial]) -> None:
        """Records a put of these calls that failed after all its retries."""
        self.counts.update(calls)
        self.window = 1

    def landed(self, calls: Collection[Serial]) -> None:
        """Clears these calls' counts, and widens the window by one for each call that had failed before."""
        if self.counts:
            self.window += sum(self.counts.pop(call, 0) > 0 for call in calls)

    def prune(self, live: Collection[Serial]) -> None:
        """Forgets the calls that are no longer live."""
        self.counts = Counter({call: self.counts[call] for call in self.counts.keys() & live})


class Waves:
    """Plans one round's waves. Each is planned when the last has ended, from what is unsaved by then.

    With `oldest_first`, the calls that have gone longest without a save are sent first.
    """

    def __init__(self, snapshot: Snapshot, failures: PutFailures, *, oldest_first: bool) -> None:
        self._snapshot = snapshot
        self._failures = failures
        self._oldest_first = oldest_first
        self.more = True
        """Whether there may be another wave."""
        self.isolating = False
        """Whether a put of this round has failed, and small waves are being sent to find the bad record."""
        self._size = 1
        self._failed_probes = 0
        self._given_up: set[Serial] = set()

    def next(self, marks: Marks, in_flight: Counter[Serial], sequence: int) -> list[PlannedRecords]:
        """Returns the next wave, in groups that must not share a batch.

        Args:
            marks: How much of each call of the snapshot is durable.
            in_flight: For each call, how many puts of earlier rounds are still running.
            sequence: The next put's sequence number, which is used to vary the order.
        """
        indices = np.flatnonzero(~marks.are_at(self._snapshot.progress))
        unsaved = batching.plan_records(self._snapshot, indices, marks.take(indices))
        suspects = self._failures.suspects
        if not (in_flight or suspects or self.isolating or self._oldest_first):
            self.more = False
            return [unsaved]
        calls = unsaved.serials.tolist()
        rows = [row for row, call in enumerate(calls) if call not in self._given_up]
        # Start at another call each time, so that the same bad record does not always go first.
        if self.isolating:
            start = int(sequence * _GOLDEN_RATIO % 1 * len(rows))
            rows = rows[start:] + rows[:start]
        elif self._oldest_first:
            rows.sort(key=unsaved.since.progress[:, SEQUENCE].tolist().__getitem__)
        setbacks = in_flight + Counter({call: self._failures.counts[call] for call in suspects})
        rows.sort(key=lambda row: setbacks[calls[row]])
        if self.isolating:
            groups = [rows[: self._size]]
        else:
            repeats = [row for row in rows if calls[row] in in_flight]
            suspects.difference_update(in_flight)
            suspected = [row for row in rows if calls[row] in suspects]
            healthy = [row for row in rows if calls[row] not in setbacks]
            groups = [healthy, suspected[: self._failures.window], repeats[: self._size]]
            # With few slots for puts, alternating keeps any one group from always being last.
            if self._oldest_first and sequence % 2:
                groups.reverse()
        self.more = sum(map(len, groups)) < len(rows)
        self._size *= 2
        return [unsaved.take(group) for group in groups]

    def landed(self) -> None:
        """Records that a put of this round has succeeded."""
        self._failed_probes = 0

    def failed(self, calls: Collection[Serial]) -> None:
        """Records a put that failed after its retries. The round then ends, or goes on with one record."""
        if self.isolating and self._size == 2:  # The size has doubled since, so the wave had one record.
            self._failed_probes += 1
        self.isolating = self.isolating or bool(self._failures.suspects)
        self.more = self.isolating and self._failed_probes < _FAILED_PROBES
        self._size = 1
        if len(calls) == 1:
            self._given_up.update(calls)
