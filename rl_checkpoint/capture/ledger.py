"""Tracks which durable batches hold which of a capture's calls. Receipts are built from this.

A call's *chain* is the list of its durable records, oldest first, and is part of the call's mark (see
`Marks`). It is kept as a byte string with one fixed-size *link* for each record, so the chains of all calls
become one array with a single join. A batch is *inherited* if another capture wrote it, and this one has
resumed calls from it.

Invariant: a batch is in the ledger before any mark names it, and stays until no mark in use does.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.batching import PlannedRecords
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.snapshot import (
    CONTEXT,
    LENGTH,
    NO_EXTRAS,
    REVISION,
    SEQUENCE,
    SPANS,
    CallExtras,
    CallState,
    Marks,
)
from rl_checkpoint.format.arrays import Numbers, Objects, distinct, numbers, objects
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.prefix import StoredBatch

_LINK = np.dtype([("batch", "<u4"), ("size", "<f4"), ("start", "<i8"), ("revision", "<i8")])
"""One record: its batch's number and its size, and the call's length and revision before it.

The revision is negative for a first record, and for an inherited one, whose revision is not known.
"""
_CHAINS_AT_ONCE = 8_192


class ChainLinks(NamedTuple):
    """The records of several calls, call after call."""

    depths: Numbers
    """How many records each call has. The other fields have an entry for each record."""
    batches: Numbers
    """The index of the record's batch in the order of `BatchLedger.batches`."""
    sizes: NDArray[np.float32]
    revisions: Numbers


def _link_array(chains: Objects) -> NDArray[np.void]:
    return np.frombuffer(b"".join(chains.tolist()), _LINK)


def _depths(chains: Objects) -> Numbers:
    depths = np.fromiter(map(len, chains), np.int64, len(chains))
    depths //= _LINK.itemsize
    return depths


def _in_chunks(chains: Objects) -> Iterator[Objects]:
    """Splits the chains up, because joining short byte strings briefly takes several times their memory."""
    return (chains[first : first + _CHAINS_AT_ONCE] for first in range(0, len(chains), _CHAINS_AT_ONCE))


class BatchLedger:
    """The durable batches that a capture needs. Only this class advances marks, under the table's lock."""

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self.batches: dict[int, StoredBatch] = {}
        """The batches, by a number that rises with each one added."""
        self.inherited: dict[str, int] = {}
        """The number of each inherited batch, by its key."""
        self.shares: dict[str, float] = {}
        """For each inherited batch, the bytes of this capture's records, plus a share of the dead ones."""
        self._next_number = 0

    def _add_batch(self, stored: StoredBatch) -> int:
        number = self._next_number
        self._next_number += 1
        self.batches[number] = stored
        return number

    def marks(self, rows: Numbers) -> Marks:
        """Returns a copy of the marks of these rows, which must be pinned."""
        with self._calls.lock:
            return self._calls.marks.take(rows)

    def chains(self, rows: Numbers | None = None) -> Objects:
        """Returns the chains of these rows, which must be pinned, or for None those of all live calls."""
        with self._calls.lock:
            return self._calls.marks.chains[self._calls.listing()[1] if rows is None else rows]

    def live(self) -> tuple[Numbers, Marks]:
        """Returns the rows and marks of all live calls."""
        with self._calls.lock:
            rows = self._calls.listing()[1]
            return rows, self._calls.marks.take(rows)

    def landed(self, stored: StoredBatch, sequence: int, records: PlannedRecords) -> int:
        """Advances the marks for a batch that is now durable, and returns how many tokens that has saved.

        Puts can finish out of order, so a record is ignored if a later put has already advanced its call's
        mark.
        """
        before = self.marks(records.rows)
        if not (is_newer := sequence > before.progress[:, SEQUENCE]).all():
            records = records.take(is_newer)
            before = before.take(is_newer)
        progress = records.progress.copy()
        links = np.empty(len(records.rows), _LINK)
        progress[:, SEQUENCE] = sequence
        links["batch"] = self._add_batch(stored)
        links["size"] = records.sizes
        links["start"] = records.since.progress[:, LENGTH]
        links["revision"] = records.since.progress[:, REVISION]
        # Each link becomes a `bytes` object, which is appended to its call's chain.
        chains = records.since.chains + links.view(f"V{_LINK.itemsize}").astype(object)
        keys = np.empty(len(links), object)
        keys[:] = stored.key
        with self._calls.lock:
            self._calls.move_marks(
                records.call_ids, records.rows, Marks(progress, chains, keys, records.states)
            )
        return int((progress[:, LENGTH] - before.saved_lengths).sum())

    def inherit(self, rows: Numbers, calls: VerifiedCalls) -> None:
        """Marks calls that have just been resumed as durable in the records that they were read from."""
        records = calls.chains
        used, indices = np.unique(records.links, return_inverse=True)
        batches = [records.batches[link] for link in used.tolist()]
        for stored, size in zip(batches, np.bincount(indices, records.sizes).tolist(), strict=True):
            if stored.key not in self.inherited:
                self.inherited[stored.key] = self._add_batch(stored)
            self.shares[stored.key] = self.shares.get(stored.key, 0) + size / stored.alive
        links = np.zeros(len(indices), _LINK)
        links["batch"] = numbers([self.inherited[stored.key] for stored in batches])[indices]
        links["size"] = records.sizes
        links["revision"] = -1

        progress = self._calls.progress(rows)
        states = self._inherited_states(rows, progress, calls)
        kept = np.flatnonzero(np.diff(records.bounds))
        rows = rows[kept]
        progress = progress[kept]
        ends = records.bounds[kept + 1]
        data = links.tobytes()
        bounds = [0, *(ends * _LINK.itemsize).tolist()]
        # Short calls of one batch often have equal chains, and then share one.
        unique, which = distinct([data[start:end] for start, end in pairwise(bounds)])
        chains = objects(unique)[which]
        keys = objects(stored.key for stored in batches)[indices[ends - 1]]
        marks = self._calls.marks
        marks.chains[rows] = chains
        marks.keys[rows] = keys
        marks.states[rows] = states[kept]
        # Fields that are zero for every call are skipped. They are zero in a blank mark already, and
        # untouched zeros take no memory.
        for field in np.flatnonzero(progress.any(axis=0)).tolist():
            marks.progress[rows, field] = progress[:, field]
        marks.progress[rows, REVISION] = 0

    def _inherited_states(self, rows: Numbers, progress: Numbers, calls: VerifiedCalls) -> Objects:
        """Returns each call's state. Most calls have one of a few states, and share the object."""
        reasons = map(calls.finish_reasons.get, range(len(rows)))
        unique, indices = distinct(list(zip(*progress[:, [SPANS, CONTEXT]].T.tolist(), reasons, strict=True)))
        states = objects(
            CallState(0, spans, context, CallExtras(reason) if reason else NO_EXTRAS)
            for spans, context, reason in unique
        )[indices]
        for index in calls.metadata.keys() | calls.columns.keys():
            written = sum(map(len, calls.metadata.get(index, ())))
            states[index] = self._calls.state(rows.item(index))._replace(metadata_bytes=written)
        return states

    def forget(self, lost_keys: Iterable[str]) -> None:
        """Clears the mark of every call that needs one of these batches, so it is written whole again."""
        with self._calls.lock:
            rows = self._rows_needing(set(lost_keys))
            self._calls.marks.clear(rows)
            self._calls.carried.array[rows] = True

    def mark_unconfirmed(self, batch_keys: Iterable[str]) -> None:
        """Has every call that needs one of these batches written whole again, as after a rewind.

        The batches may well be intact, so receipts go on naming them until the new record is durable.
        """
        with self._calls.lock:
            self._calls.marks.progress[self._rows_needing(set(batch_keys)), REVISION] = -1

    def _rows_needing(self, batch_keys: set[str]) -> Numbers:
        """Returns the rows of the live calls that have a record in one of these batches, with repeats."""
        is_named = np.array([stored.key in batch_keys for stored in self.batches.values()], np.bool_)
        rows, marks = self.live()
        links = self.links(marks.chains)
        return np.repeat(rows, links.depths)[is_named[links.batches]]

    def shortened(self, marks: Marks, depths: Numbers) -> Marks:
        """Returns what these marks were when their chains had only `depths` records, fewer than now."""
        short = Marks.unsaved(len(depths))
        for at in np.flatnonzero(depths).tolist():
            chain = marks.chains[at]
            state = marks.states[at]
            last, following = np.frombuffer(chain, _LINK)[depths[at] - 1 : depths[at] + 1]
            while state.revision > following["revision"]:
                state = state.earlier
            short.progress[at, [LENGTH, REVISION]] = following["start"], following["revision"]
            short.progress[at, [SPANS, CONTEXT]] = state.spans, state.context
            short.chains[at] = chain[: depths[at] * _LINK.itemsize]
            short.states[at] = state
            short.keys[at] = self.batches[int(last["batch"])].key
        return short

    def links(self, chains: Objects) -> ChainLinks:
        """Unpacks chains into arrays."""
        links = _link_array(chains)
        return ChainLinks(_depths(chains), self._batch_indices(links), links["size"], links["revision"])

    def depths_and_batches(self, chains: Objects) -> tuple[Numbers, Numbers]:
        """Returns the first two fields of `links`, using less memory."""
        indices = [self._batch_indices(_link_array(chunk)) for chunk in _in_chunks(chains)]
        return _depths(chains), np.concatenate([numbers(), *indices])

    def _batch_indices(self, links: NDArray[np.void]) -> Numbers:
        return np.searchsorted(numbers(list(self.batches)), links["batch"])

    def prune(self, chains: Iterable[Objects]) -> None:
        """Forgets the batches that none of these chains names. Later receipts then let them be deleted."""
        used = np.zeros(len(self.batches), np.bool_)
        for group in chains:
            for chunk in _in_chunks(group):
                used[self._batch_indices(_link_array(chunk))] = True
        if not used.all():
            kept = {
                number: stored
                for (number, stored), is_used in zip(self.batches.items(), used, strict=True)
                if is_used
            }
            self.inherited = {key: number for key, number in self.inherited.items() if number in kept}
            self.shares = {key: self.shares[key] for key in self.inherited}
            self.batches = kept
