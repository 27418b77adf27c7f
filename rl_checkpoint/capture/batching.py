"""From a snapshot to batches: what changed, how it is grouped, and its records.

Records are planned and copied a column at a time. Only one that changes a call's spans, metadata, columns or
finish reason costs Python's time.
"""

from collections.abc import Iterator
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.capture import metadata
from rl_checkpoint.capture.call import (
    CONTEXT,
    LENGTH,
    NO_EXTRAS,
    NOTHING,
    REVISION,
    SPANS,
    SUPERSEDED,
    VERSION,
    Contents,
    Marks,
    Snapshot,
    State,
)
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format.batch import Batch, Pass, encode
from rl_checkpoint.format.columns import Numbers, Objects, lengths_of, objects
from rl_checkpoint.format.records import UNCHANGED_CONTEXT, Records, Rows, record_overheads
from rl_checkpoint.runtime.pool import sharing_the_gil

_BATCH_OVERHEAD = 448


class Changes(NamedTuple):
    """The records that are to be written. Each takes a call from the mark `since` to a point and a state."""

    contents: Contents
    since: Marks
    records: Records
    """Their columns' bytes are left out until the batch is made."""
    call_ids: Objects
    rows: Numbers
    serials: Numbers
    points: Numbers
    states: Objects
    tokens: Numbers
    """The new tokens, with the prompts."""
    sizes: Numbers
    """In bytes, at most."""

    def take(self, places: Any) -> "Changes":
        columns = [column[places] for column in self[3:]]
        return Changes(self.contents, self.since.take(places), self.records.take(places), *columns)


def changes(snapshot: Snapshot, places: Numbers, since: Marks) -> Changes:
    """A record for each of these calls of the snapshot, given their marks. It takes `since` over."""
    contents, firsts = snapshot.contents, np.flatnonzero(since.points[:, REVISION] < 0)
    since.clear(firsts)
    points, before, rows = snapshot.points[places], since.points, snapshot.rows[places]
    points[:, SUPERSEDED] = before[:, SUPERSEDED]
    records = Records.plain(since.keys, before[:, LENGTH], points[:, LENGTH] - before[:, LENGTH])
    states = since.states.copy()
    if len(revised := np.flatnonzero(points[:, REVISION] != before[:, REVISION])):
        records.heads.put(firsts, contents.heads.take(rows[firsts]))
        contexts = points[:, CONTEXT]
        records.contexts[:] = np.where(contexts == before[:, CONTEXT], UNCHANGED_CONTEXT, contexts)
        stretches = map(slice, before[revised, SPANS].tolist(), points[revised, SPANS].tolist())
        spans = map(contents.spans.__getitem__, rows[revised].tolist())
        records.spans[revised] = objects(map(tuple, map(getitem, spans, stretches)))
        held, numbers = snapshot.extras[places[revised]], points[revised, REVISION:VERSION].T
        calls = zip(*(column.tolist() for column in (revised, held, states[revised], *numbers)), strict=True)
        for at, extras, earlier, revision, span_count, context in sharing_the_gil(calls):
            if extras is NO_EXTRAS:
                states[at] = State(revision, span_count, context, extras, NOTHING.column_rows, 0, earlier)
            else:
                state = State(revision, span_count, context, extras, snapshot.column_rows(extras), 0, earlier)
                states[at], points[at, SUPERSEDED] = _add_extras(records, at, state)
    tokens = records.counts + lengths_of(records.heads.prompts) // 4
    call_ids, serials = snapshot.call_ids[places], contents.serials.all[rows]
    sizes = records.sizes() + record_overheads(call_ids.tolist())
    return Changes(contents, since, records, call_ids, rows, serials, points, states, tokens, sizes)


def _add_extras(records: Records, at: int, state: State) -> tuple[State, int]:
    """Gives a record what is new in its state's extras. Returns the whole state, and the superseded bytes."""
    extras, before = state.extras, state.earlier or NOTHING
    written, superseded = before.metadata_bytes, 0
    if extras.finish_reason and not before.extras.finish_reason:
        records.finish_reasons[at] = extras.finish_reason
    if extras.metadata:
        if extras.metadata is not before.extras.metadata:
            records.metadata[at] = entries = metadata.joined(extras.metadata.changes(before.extras.metadata))
            written += len(entries)
        superseded = max(0, written - (extras.metadata.size or written))
    columns = []
    for name, (dtype, shape, _, _) in extras.columns.items():
        if state.column_rows[name] != before.column_rows.get(name):
            start = before.column_rows.get(name, 0)
            columns.append(Rows(name, dtype, shape, start, state.column_rows[name] - start, b""))
    records.columns[at] = tuple(columns)
    return state._replace(metadata_bytes=written) if written else state, superseded


def batches(records: Changes, config: SaveConfig) -> Iterator[Changes]:
    """Close a batch before a record that would take it past a limit, and on reaching one."""
    limits = [
        (np.concatenate([[0], np.cumsum(amounts)]), limit)
        for amounts, limit in (
            (records.tokens, config.batch_max_tokens),
            (records.sizes, config.batch_max_bytes - _BATCH_OVERHEAD),
        )
    ]
    start = 0
    while start < len(records.rows):
        stop = min(start + config.batch_size, len(records.rows))
        for totals, limit in limits:
            full = totals[start] + limit
            if totals[stop] >= full:
                reached = int(totals.searchsorted(full))
                stop = max(start + 1, reached - bool(totals[reached] > full))
        yield records.take(slice(start, stop))
        start = stop


def batch_of(key: str, planned: Changes, its_pass: Pass) -> Batch:
    """Copies the tokens and columns out of their pages."""
    records = planned.records._replace(columns=planned.records.columns.copy())
    for at in np.flatnonzero(records.columns).tolist():
        held = planned.states[at].extras.columns
        records.columns[at] = tuple(
            rows._replace(data=held[rows.name].read(rows.start, rows.start + rows.length))
            for rows in records.columns[at]
        )
    tokens = planned.contents.tokens.gather(planned.rows, records.starts, records.starts + records.counts)
    return encode(key, planned.call_ids.tolist(), records, tokens, its_pass)
