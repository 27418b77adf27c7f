"""Turns a snapshot of calls into batches: finds what is new in each call, groups it, and encodes it.

A *record* is what is new in one call since its last saved state, which its *mark* describes. Planning records
copies no tokens. They are copied only when a batch is encoded, so the memory that a cut adds is bounded by
the puts in flight.

Records are planned with array operations. Only a record that changes a call's spans, metadata, columns or
finish reason costs a Python loop iteration.
"""

from collections.abc import Iterator
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.capture import metadata
from rl_checkpoint.capture.snapshot import (
    CONTEXT,
    LENGTH,
    NO_EXTRAS,
    NOTHING,
    REVISION,
    SPANS,
    SUPERSEDED,
    VERSION,
    CallState,
    CallTableContents,
    Marks,
    Snapshot,
)
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format.arrays import Numbers, Objects, lengths_of, objects
from rl_checkpoint.format.batch import Batch, SavePass, encode
from rl_checkpoint.format.records import UNCHANGED_CONTEXT, ColumnRows, Records, record_overheads
from rl_checkpoint.runtime.threads import sharing_the_gil

_BATCH_OVERHEAD = 448
"""An upper bound on the bytes of a batch that has no records."""


class PlannedRecords(NamedTuple):
    """Records that are still to be written. Every field but `contents` has an entry for each record."""

    contents: CallTableContents
    since: Marks
    """How much of the call was durable before the record."""
    records: Records
    """The records. The bytes of their column rows are left out until the batch is encoded."""
    call_ids: Objects
    rows: Numbers
    """The call's row in the call table."""
    serials: Numbers
    progress: Numbers
    """With `states`, how far the call has come by the end of the record."""
    states: Objects
    tokens: Numbers
    """How many tokens the record holds, counting the prompt."""
    sizes: Numbers
    """An upper bound on the record's bytes."""

    def take(self, indices: Any) -> "PlannedRecords":
        """Returns the records that a NumPy index selects."""
        fields = [field[indices] for field in self[3:]]
        return PlannedRecords(self.contents, self.since.take(indices), self.records.take(indices), *fields)


def plan_records(snapshot: Snapshot, indices: Numbers, since: Marks) -> PlannedRecords:
    """Plans a record for each call at these indices of the snapshot.

    `since` has the marks of those calls. It is modified and kept, so pass a copy.
    """
    contents = snapshot.contents
    # A negative revision means that there is no record to build on, so the call is written whole.
    firsts = np.flatnonzero(since.progress[:, REVISION] < 0)
    since.clear(firsts)
    progress = snapshot.progress[indices]
    before = since.progress
    rows = snapshot.rows[indices]
    progress[:, SUPERSEDED] = before[:, SUPERSEDED]
    records = Records.plain(since.keys, before[:, LENGTH], progress[:, LENGTH] - before[:, LENGTH])
    states = since.states.copy()
    # A call whose revision is unchanged has only gained plain tokens, and needs nothing more.
    if len(revised := np.flatnonzero(progress[:, REVISION] != before[:, REVISION])):
        records.heads.put(firsts, contents.heads.take(rows[firsts]))
        contexts = progress[:, CONTEXT]
        records.contexts[:] = np.where(contexts == before[:, CONTEXT], UNCHANGED_CONTEXT, contexts)
        span_slices = map(slice, before[revised, SPANS].tolist(), progress[revised, SPANS].tolist())
        spans = map(contents.spans.__getitem__, rows[revised].tolist())
        records.spans[revised] = objects(map(tuple, map(getitem, spans, span_slices)))
        extras_of_calls = snapshot.extras[indices[revised]]
        counts = progress[revised, REVISION:VERSION].T
        calls = zip(
            *(column.tolist() for column in (revised, extras_of_calls, states[revised], *counts)), strict=True
        )
        for index, extras, earlier, revision, span_count, context in sharing_the_gil(calls):
            if extras is NO_EXTRAS:
                states[index] = CallState(
                    revision, span_count, context, extras, NOTHING.column_rows, 0, earlier
                )
            else:
                state = CallState(
                    revision, span_count, context, extras, snapshot.column_rows(extras), 0, earlier
                )
                states[index], progress[index, SUPERSEDED] = _add_extras(records, index, state)
    tokens = records.counts + lengths_of(records.heads.prompts) // 4
    call_ids = snapshot.call_ids[indices]
    serials = contents.serials.array[rows]
    sizes = records.sizes() + record_overheads(call_ids.tolist())
    return PlannedRecords(contents, since, records, call_ids, rows, serials, progress, states, tokens, sizes)


def _add_extras(records: Records, index: int, state: CallState) -> tuple[CallState, int]:
    """Adds the new finish reason, metadata and column rows of `state` to the record at `index`.

    Returns:
        The state with its `metadata_bytes` filled in, and how many of those bytes have since been
        overwritten.
    """
    extras = state.extras
    before = state.earlier or NOTHING
    written = before.metadata_bytes
    superseded = 0
    if extras.finish_reason and not before.extras.finish_reason:
        records.finish_reasons[index] = extras.finish_reason
    if extras.metadata:
        if extras.metadata is not before.extras.metadata:
            records.metadata[index] = entries = metadata.joined(
                extras.metadata.changes(before.extras.metadata)
            )
            written += len(entries)
        superseded = max(0, written - (extras.metadata.size or written))
    columns = []
    for name, (dtype, shape, _, _) in extras.columns.items():
        if state.column_rows[name] != before.column_rows.get(name):
            start = before.column_rows.get(name, 0)
            columns.append(ColumnRows(name, dtype, shape, start, state.column_rows[name] - start, b""))
    records.columns[index] = tuple(columns)
    if written:
        state = state._replace(metadata_bytes=written)
    return state, superseded


def batches(planned: PlannedRecords, config: SaveConfig) -> Iterator[PlannedRecords]:
    """Splits records, in order, into batches within the limits. A record that exceeds a limit goes alone."""
    limits = [
        (np.concatenate([[0], np.cumsum(amounts)]), limit)
        for amounts, limit in (
            (planned.tokens, config.batch_max_tokens),
            (planned.sizes, config.batch_max_bytes - _BATCH_OVERHEAD),
        )
    ]
    start = 0
    while start < len(planned.rows):
        stop = min(start + config.batch_size, len(planned.rows))
        for totals, limit in limits:
            full = totals[start] + limit
            if totals[stop] >= full:
                reached = int(totals.searchsorted(full))
                # The record that reaches the limit is included only if it does not go past it.
                stop = max(start + 1, reached - bool(totals[reached] > full))
        yield planned.take(slice(start, stop))
        start = stop


def batch_of(key: str, planned: PlannedRecords, save_pass: SavePass) -> Batch:
    """Copies the planned records' tokens and column rows out of the call table, and encodes the batch."""
    records = planned.records._replace(columns=planned.records.columns.copy())
    for index in np.flatnonzero(records.columns).tolist():
        columns = planned.states[index].extras.columns
        records.columns[index] = tuple(
            rows._replace(data=columns[rows.name].read(rows.start, rows.start + rows.length))
            for rows in records.columns[index]
        )
    tokens = planned.contents.tokens.gather(planned.rows, records.starts, records.starts + records.counts)
    return encode(key, planned.call_ids.tolist(), records, tokens, save_pass)
