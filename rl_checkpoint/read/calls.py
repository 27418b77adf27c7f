"""From a receipt's table to whole calls, some hundreds at a time.

Invariant: a batch is used only if it has the digest that the table gives. A call whose chain breaks keeps
the records before the break, and is named.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import TOKEN_BYTES, Detail, Rows, detail_size, record_overhead
from rl_checkpoint.format.prefix import Calls, Chains, ColumnParts, Parts, Pieces, Stored
from rl_checkpoint.format.receipt import Table, absences, numbers
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import Loaded, Records
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness

# A group ends at so many calls, or once so many bytes of batches have been read for it.
_GROUP_CALLS, _GROUP_BYTES = 512, 4 * 2**20
_NO_COLUMNS: Mapping[str, ColumnParts] = {}


class Group(NamedTuple):
    """Some neighbouring rows of a table."""

    call_ids: list[str]
    calls: Calls
    """Those that could be read."""
    problems: dict[str, str]


def read_calls(
    fetcher: Fetcher, table: Table, freshness: Freshness, uses: Mapping[str, int], *, narrow: bool = False
) -> Iterator[Group]:
    """A batch is read once, and dropped after its last call.

    `uses` counts over the whole checkpoint, of which `table` may be a part. With `narrow`, only the
    table's own records of each batch stay in memory, at the price of a copy.
    """
    stored: dict[int, Stored] = {}

    def load(at: int) -> Loaded | Damage:
        key = table.keys[at]
        batch = chains.load(fetcher, key, table.digests[at])
        if isinstance(batch, Damage):
            return batch
        alive = uses[key] / max(len(batch.contents.rows), uses[key], 1)
        stored[at] = Stored(key, batch.digest, batch.nbytes, alive)
        return batch._replace(contents=batch.contents.only(table.rows)) if narrow else batch

    owners = np.repeat(np.arange(len(table.depths)), table.depths)
    last_users = np.zeros(len(table.keys), np.int64)
    np.maximum.at(last_users, table.links, owners)
    first_uses = np.sort(np.unique(table.links, return_index=True)[1])
    order, first_users = table.links[first_uses].tolist(), owners[first_uses].tolist()
    arriving, absent = fetcher.map(load, order), absences(table)
    held: dict[int, Loaded | Damage] = {}
    start = arrived = 0
    while start < len(table.call_ids):
        stop, nbytes = min(start + _GROUP_CALLS, len(table.call_ids)), 0
        while arrived < len(order) and first_users[arrived] < stop:
            if nbytes >= _GROUP_BYTES and first_users[arrived] > first_users[arrived - 1]:
                stop = first_users[arrived]
                break
            batch = held[order[arrived]] = next(arriving)
            arrived, nbytes = arrived + 1, nbytes + (0 if isinstance(batch, Damage) else batch.nbytes)
        call_ids, links = table.call_ids[start:stop], table.links[table.bounds[start] : table.bounds[stop]]
        records, breaks = chains.walk(call_ids, table.depths[start:stop], links, held)
        group = _group(call_ids, records, breaks, table.tokens[start:stop].tolist(), freshness, held, stored)
        group.problems.update((one, absent[one]) for one in call_ids if absent and one in absent)
        for at in np.unique(links[last_users[links] < stop]).tolist():
            del held[at]
        start = stop
        yield group


def _group(
    call_ids: list[str],
    records: Records,
    breaks: Mapping[int, Damage],
    acked: list[int],
    freshness: Freshness,
    held: Mapping[int, Loaded | Damage],
    stored: Mapping[int, Stored],
) -> Group:
    count, detailed = len(call_ids), np.flatnonzero(records.details)
    details = records.details[detailed].tolist()
    sizes = TOKEN_BYTES * records.counts + numbers(list(map(record_overhead, call_ids)))[records.owners]
    sizes[detailed] += numbers(list(map(_size, details)))
    lengths = np.bincount(records.owners, records.counts, count).astype(np.int64).tolist()
    bounds = np.searchsorted(records.owners[detailed], np.arange(count + 1)).tolist()
    found: list[Parts] = []
    problems: dict[str, str] = {}
    is_read, is_kept = [True] * count, [True] * count
    for place, (first, end) in enumerate(pairwise(bounds)):
        call_id, length, damage = call_ids[place], lengths[place], breaks.get(place)
        if first == end:  # A first record always has a detail, so no record counts.
            is_read[place] = False
            if damage:
                problems[call_id] = str(damage)
            continue
        try:
            if length != acked[place] and not damage:
                raise ValueError(f"{length} tokens where {acked[place]} were acknowledged")
            parts = _joined(call_id, details[first:end], length)
            if objection := freshness.objection(parts.spans):
                parts = _joined(call_id, [_as_begun(details[first])], 0)
                problems[call_id], is_kept[place] = objection, False
            elif damage:
                problems[call_id] = f"{damage}; {length} of its {acked[place]} tokens remain"
            found.append(parts)
        except codec.MALFORMED as error:
            problems[call_id] = f"its records are damaged ({str(error)[:200]})"
            is_read[place] = is_kept[place] = False
    counting = np.array(is_kept)[records.owners]
    owners, links, _, offsets, counts, _ = records.take(counting)
    used = {at: batch for at in np.unique(links).tolist() if isinstance(batch := held[at], Loaded)}
    buffers = {at: (batch.contents.ids, batch.contents.logprobs) for at, batch in used.items()}
    depths = np.bincount(owners, minlength=count)[is_read]
    its_chains = Chains({at: stored[at] for at in used}, depths, links, sizes[counting])
    return Group(call_ids, Calls(found, Pieces(buffers, links, offsets, counts), its_chains), problems)


def _size(detail: Detail) -> int:
    head, spans, reason, metadata, columns = detail
    column_sizes = [(rows.name, len(rows.data)) for rows in columns] if columns else ()
    return detail_size(head, len(spans), reason, metadata, column_sizes)


def _as_begun(first: Detail) -> Detail:
    """The part of a call's first record that `begin` gave."""
    counts = dict(first.head.first_rows if first.head else ())
    columns = []
    for rows in first.columns:
        if rows.name in counts:
            count = min(counts[rows.name], rows.length)
            size = len(rows.data) // max(rows.length, 1) * count
            columns.append(rows._replace(length=count, data=rows.data[:size]))
    return Detail(first.head, [], None, None, columns)


def _joined(call_id: str, details: list[Detail], length: int) -> Parts:
    """What a call's details come to, checked."""
    head = details[0].head
    assert head is not None  # The first record has no parent, and such a record has a head.
    spans: list[int] = []
    metadata, finish_reason = [], None
    stretches: dict[str, list[Rows]] = {}
    for _, more_spans, reason, entries, more_rows in details:
        spans += more_spans
        finish_reason = finish_reason or reason
        if entries:
            metadata.append(entries)
        for rows in more_rows:
            stretches.setdefault(rows.name, []).append(rows)
    if length and spans[0]:
        raise ValueError("tokens without a policy version")
    for packed in (head.sampling, head.metadata, *metadata):
        if packed != codec.EMPTY_MAP:
            codec.typed(codec.unpack(packed), dict)
    columns = {name: _column(parts) for name, parts in stretches.items()} if stretches else _NO_COLUMNS
    return Parts(call_id, head, spans, finish_reason, metadata or (), columns, length)


def _column(parts: list[Rows]) -> ColumnParts:
    parts = [rows for rows in parts if rows.length] or parts[-1:]  # Only real rows fix a column's type.
    first, length = parts[0], 0
    for rows in parts:
        codec.require(
            (rows.dtype, rows.shape, rows.start) == (first.dtype, first.shape, length), "a gap in a column"
        )
        length += rows.length
    if not first.data:  # Its size has not bounded its shape, which NumPy may refuse.
        np.empty((length, *first.shape), first.dtype)
    return ColumnParts(first.dtype, first.shape, length, [rows.data for rows in parts])
