"""Which durable batches hold which calls.

Invariant: a batch is entered before any mark names it, and stays until no mark that is in use does.

A call's chain is a byte string with one link for each record. So the chains of all calls become one array
with a single join.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.call import (
    CONTEXT,
    LENGTH,
    NO_EXTRAS,
    REVISION,
    SEQUENCE,
    SPANS,
    Extras,
    Marks,
    State,
)
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.columns import Numbers, Objects, distinct, objects
from rl_checkpoint.format.prefix import Stored
from rl_checkpoint.format.receipt import numbers

_LINK = np.dtype([("batch", "<u4"), ("size", "<f4"), ("start", "<i8"), ("revision", "<i8")])
"""A record's batch and size, and the call's length and revision before it.

The revision is negative for a first record, and for an inherited one, of which it is not known.
"""
_CHAINS_AT_ONCE = 8_192


class Links(NamedTuple):
    """The chains of some calls, one after another."""

    depths: Numbers
    batches: Numbers
    """Places in the ledger, in its order."""
    sizes: NDArray[np.float32]
    revisions: Numbers


def _joined(chains: Objects) -> NDArray[np.void]:
    return np.frombuffer(b"".join(chains.tolist()), _LINK)


def _depths(chains: Objects) -> Numbers:
    depths = np.fromiter(map(len, chains), np.int64, len(chains))
    depths //= _LINK.itemsize
    return depths


def _parts(chains: Objects) -> Iterator[Objects]:
    """To join short chains takes several times their memory, so many are joined a part at a time."""
    return (chains[first : first + _CHAINS_AT_ONCE] for first in range(0, len(chains), _CHAINS_AT_ONCE))


class Ledger:
    """The durable batches that a capture needs. It alone moves the marks, under the table's lock."""

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self.batches: dict[int, Stored] = {}
        self.inherited: dict[str, int] = {}
        self.shares: dict[str, float] = {}
        """For each inherited batch, the bytes of our records, plus our share of those that nobody needs."""
        self._next = 0

    def _enter(self, stored: Stored) -> int:
        number = self._next
        self._next += 1
        self.batches[number] = stored
        return number

    def marks(self, rows: Numbers) -> Marks:
        """A copy of the marks of these rows, which are pinned."""
        with self._calls.lock:
            return self._calls.marks.take(rows)

    def chains(self, rows: Numbers | None = None) -> Objects:
        """Those of these rows, which are pinned, or of all live calls."""
        with self._calls.lock:
            return self._calls.marks.chains[self._calls.listing()[1] if rows is None else rows]

    def live(self) -> tuple[Numbers, Marks]:
        """The rows and marks of all live calls."""
        with self._calls.lock:
            rows = self._calls.listing()[1]
            return rows, self._calls.marks.take(rows)

    def landed(self, stored: Stored, sequence: int, records: Changes) -> int:
        """Move the marks of a batch that is now durable, and return how many tokens that has added.

        Puts can land out of order. A record is passed over if a later put has already moved its call's mark.
        """
        before = self.marks(records.rows)
        if not (is_newer := sequence > before.points[:, SEQUENCE]).all():
            records, before = records.take(is_newer), before.take(is_newer)
        points, links = records.points.copy(), np.empty(len(records.rows), _LINK)
        points[:, SEQUENCE] = sequence
        links["batch"], links["size"] = self._enter(stored), records.sizes
        links["start"], links["revision"] = records.since.points[:, LENGTH], records.since.points[:, REVISION]
        chains = records.since.chains + links.view(f"V{_LINK.itemsize}").astype(object)
        keys = np.empty(len(links), object)
        keys[:] = stored.key
        with self._calls.lock:
            self._calls.move_marks(
                records.call_ids, records.rows, Marks(points, chains, keys, records.states)
            )
        return int((points[:, LENGTH] - before.saved_lengths).sum())

    def inherit(self, rows: Numbers, calls: Calls) -> None:
        """Mark calls that have just been admitted as durable in the records that they were read from."""
        records = calls.chains
        used, places = np.unique(records.links, return_inverse=True)
        batches = [records.batches[link] for link in used.tolist()]
        for stored, size in zip(batches, np.bincount(places, records.sizes).tolist(), strict=True):
            if stored.key not in self.inherited:
                self.inherited[stored.key] = self._enter(stored)
            self.shares[stored.key] = self.shares.get(stored.key, 0) + size / stored.alive
        links = np.zeros(len(places), _LINK)
        links["batch"] = numbers([self.inherited[stored.key] for stored in batches])[places]
        links["size"], links["revision"] = records.sizes, -1

        points = self._calls.points(rows)
        states = self._inherited_states(rows, points, calls)
        kept = np.flatnonzero(np.diff(records.bounds))
        rows, points, ends = rows[kept], points[kept], records.bounds[kept + 1]
        data, bounds = links.tobytes(), [0, *(ends * _LINK.itemsize).tolist()]
        # Short calls of one batch often have equal chains, and then share one.
        kinds, kind_of = distinct([data[start:end] for start, end in pairwise(bounds)])
        chains = objects(kinds)[kind_of]
        keys = objects(stored.key for stored in batches)[places[ends - 1]]
        marks = self._calls.marks
        marks.chains[rows], marks.keys[rows], marks.states[rows] = chains, keys, states[kept]
        for field in np.flatnonzero(points.any(axis=0)).tolist():  # The others are as in a blank mark.
            marks.points[rows, field] = points[:, field]
        marks.points[rows, REVISION] = 0

    def _inherited_states(self, rows: Numbers, points: Numbers, calls: Calls) -> Objects:
        """Most calls have one of a few states, and share it."""
        reasons = map(calls.finish_reasons.get, range(len(rows)))
        kinds, places = distinct(list(zip(*points[:, [SPANS, CONTEXT]].T.tolist(), reasons, strict=True)))
        states = objects(
            State(0, spans, context, Extras(reason) if reason else NO_EXTRAS)
            for spans, context, reason in kinds
        )[places]
        for place in calls.metadata.keys() | calls.columns.keys():
            written = sum(map(len, calls.metadata.get(place, ())))
            states[place] = self._calls.state(rows.item(place))._replace(metadata_bytes=written)
        return states

    def forget(self, lost_keys: Iterable[str]) -> None:
        """Have every call that needs one of these batches written whole again."""
        lost = set(lost_keys)
        is_lost = np.array([stored.key in lost for stored in self.batches.values()], np.bool_)
        with self._calls.lock:
            rows, marks = self.live()
            links = self.links(marks.chains)
            rows = np.repeat(rows, links.depths)[is_lost[links.batches]]
            self._calls.marks.clear(rows)
            self._calls.carried.all[rows] = True

    def shortened(self, marks: Marks, depths: Numbers) -> Marks:
        """What these marks were when their chains had only so many records, which is fewer than now."""
        short = Marks.unsaved(len(depths))
        for at in np.flatnonzero(depths).tolist():
            chain, state = marks.chains[at], marks.states[at]
            last, following = np.frombuffer(chain, _LINK)[depths[at] - 1 : depths[at] + 1]
            while state.revision > following["revision"]:
                state = state.earlier
            short.points[at, [LENGTH, REVISION]] = following["start"], following["revision"]
            short.points[at, [SPANS, CONTEXT]] = state.spans, state.context
            short.chains[at], short.states[at] = chain[: depths[at] * _LINK.itemsize], state
            short.keys[at] = self.batches[int(last["batch"])].key
        return short

    def links(self, chains: Objects) -> Links:
        links = _joined(chains)
        return Links(_depths(chains), self._places(links), links["size"], links["revision"])

    def places(self, chains: Objects) -> tuple[Numbers, Numbers]:
        """The first two fields of `links`."""
        places = [self._places(_joined(part)) for part in _parts(chains)]
        return _depths(chains), np.concatenate([numbers(), *places])

    def _places(self, links: NDArray[np.void]) -> Numbers:
        return np.searchsorted(numbers(list(self.batches)), links["batch"])

    def prune(self, chains: Iterable[Objects]) -> None:
        """Drop the batches that none of these chains names."""
        used = np.zeros(len(self.batches), np.bool_)
        for some in chains:
            for part in _parts(some):
                used[self._places(_joined(part))] = True
        if not used.all():
            kept = {
                number: stored
                for (number, stored), uses in zip(self.batches.items(), used, strict=True)
                if uses
            }
            self.inherited = {key: number for key, number in self.inherited.items() if number in kept}
            self.shares = {key: self.shares[key] for key in self.inherited}
            self.batches = kept
