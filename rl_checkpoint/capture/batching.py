"""From a snapshot to batches: what changed, how it is grouped, and its records.

A record that brings only tokens is planned and copied by array operations. Only the others cost Python's
time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.capture import metadata
from rl_checkpoint.capture.call import (
    LENGTH,
    NO_EXTRAS,
    NOTHING,
    REVISION,
    SUPERSEDED,
    VERSION,
    Contents,
    Marks,
    Objects,
    Snapshot,
    State,
)
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format.batch import TOKEN_BYTES, Detail, Draft, Rows, detail_size
from rl_checkpoint.format.receipt import Numbers
from rl_checkpoint.runtime.pool import sharing_the_gil

_BATCH_OVERHEAD = 320


class Changes(NamedTuple):
    """The records that are to be written. Each takes a call from the mark `since` to a point and a state."""

    contents: Contents
    since: Marks
    call_ids: Objects
    rows: Numbers
    serials: Numbers
    points: Numbers
    states: Objects
    details: Objects
    """None for a record that has only tokens. The columns' bytes are left out until the batch is made."""
    tokens: Numbers
    """The new tokens, with the prompts."""
    sizes: Numbers
    """In bytes, at most."""

    def take(self, places: Any) -> "Changes":
        return Changes(self.contents, self.since.take(places), *[column[places] for column in self[2:]])


def changes(snapshot: Snapshot, places: Numbers, since: Marks) -> Changes:
    """A record for each of these calls of the snapshot, given their marks. It takes `since` over."""
    since.clear(since.points[:, REVISION] < 0)
    points, rows = snapshot.points[places], snapshot.rows[places]
    points[:, SUPERSEDED] = since.points[:, SUPERSEDED]
    tokens = points[:, LENGTH] - since.points[:, LENGTH]
    sizes = TOKEN_BYTES * tokens + snapshot.overheads[places]
    states, details = since.states.copy(), np.empty(len(rows), object)
    if len(revised := np.flatnonzero(points[:, REVISION] != since.points[:, REVISION])):
        columns = (
            places[revised],
            rows[revised],
            since.states[revised],
            *points[revised, REVISION:VERSION].T,
        )
        calls = zip(*(column.tolist() for column in columns), strict=True)
        found = [_detailed(snapshot, *call) for call in sharing_the_gil(calls)]
        new_states, new_details, more_bytes, prompt_bytes, superseded = zip(*found, strict=True)
        states[revised], details[revised] = np.fromiter(new_states, object), np.fromiter(new_details, object)
        sizes[revised] += more_bytes
        tokens[revised] += np.array(prompt_bytes) // 4
        points[revised, SUPERSEDED] = superseded
    call_ids, serials = snapshot.call_ids[places], snapshot.serials[places]
    return Changes(snapshot.contents, since, call_ids, rows, serials, points, states, details, tokens, sizes)


def _detailed(
    snapshot: Snapshot, place: int, row: int, since: State | None, revision: int, spans: int, context: int
) -> tuple[State, Detail, int, int, int]:
    """A record's state and detail; the sizes of that detail and of its prompt; and the superseded bytes."""
    extras, before = snapshot.extras[place], since or NOTHING
    head = None if since else snapshot.contents.heads[row]
    counts, written = NOTHING.column_rows, before.metadata_bytes
    finish_reason = entries = None
    superseded = 0
    columns: list[Rows] = []
    column_bytes = []
    if extras is not NO_EXTRAS:
        finish_reason = None if before.extras.finish_reason else extras.finish_reason
        if extras.metadata:
            if extras.metadata is not before.extras.metadata:
                entries = metadata.joined(extras.metadata.changes(before.extras.metadata))
                written += len(entries)
            superseded = max(0, written - (extras.metadata.size or written))
        counts = snapshot.column_rows(extras) if extras.columns else counts
        for name, (dtype, shape, pool, _) in extras.columns.items():
            if counts[name] != before.column_rows.get(name):
                start = before.column_rows.get(name, 0)
                columns.append(Rows(name, dtype, shape, start, counts[name] - start, b""))
                column_bytes.append((name, (counts[name] - start) * pool.width if pool else 0))
    return (
        State(revision, spans, context, extras, counts, written, since),
        Detail(head, snapshot.contents.spans[row][before.spans : spans], finish_reason, entries, columns),
        detail_size(head, spans - before.spans, finish_reason, entries, column_bytes),
        len(head.prompt) if head else 0,
        superseded,
    )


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


def draft(records: Changes) -> Draft:
    starts, ends = records.since.points[:, LENGTH], records.points[:, LENGTH]
    details, contexts = {}, {}
    for at in np.flatnonzero(records.points[:, REVISION] != records.since.points[:, REVISION]).tolist():
        detail, state = records.details[at], records.states[at]
        if detail.columns:
            held = state.extras.columns
            columns = [
                rows._replace(data=held[rows.name].read(rows.start, rows.start + rows.length))
                for rows in detail.columns
            ]
            detail = detail._replace(columns=columns)
        details[at] = detail
        if state.context != (state.earlier or NOTHING).context:
            contexts[at] = state.context
    return Draft(
        records.call_ids.tolist(),
        records.since.keys.tolist(),
        starts.tolist(),
        (ends - starts).tolist(),
        records.contents.tokens.gather(records.rows, starts, ends),
        details,
        contexts,
    )
