"""From a receipt's table to whole calls, some megabytes at a time.

Invariant: a batch is used only if it has the digest that the table gives. A call whose chain breaks keeps
the records before the break, and is named.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.columns import Numbers, bounds_of, used
from rl_checkpoint.format.prefix import Chains, Stored
from rl_checkpoint.format.receipt import Table, absences
from rl_checkpoint.format.records import TOKEN_BYTES
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import Loaded, Walk
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.joining import join

# A group ends at so many calls, or at so many bytes: of its tokens, or of the batches that are read for it.
_GROUP_CALLS, _GROUP_BYTES = 4_096, 16 * 2**20


class Group(NamedTuple):
    """Some neighbouring rows of a table."""

    rows: range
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

    order, first_users, last_users = _users(table)
    arriving, absent = fetcher.map(load, order), absences(table)
    held: dict[int, Loaded | Damage] = {}
    start = arrived = 0
    while start < len(table.call_ids):
        totals = np.cumsum(table.tokens[start : start + _GROUP_CALLS], dtype=np.float64)
        stop, nbytes = start + max(1, int(totals.searchsorted(_GROUP_BYTES / TOKEN_BYTES, "right"))), 0
        while arrived < len(order) and first_users[arrived] < stop:
            if nbytes >= _GROUP_BYTES and first_users[arrived] > first_users[arrived - 1]:
                stop = first_users[arrived]
                break
            batch = held[order[arrived]] = next(arriving)
            arrived, nbytes = arrived + 1, nbytes + (0 if isinstance(batch, Damage) else batch.nbytes)
        group = _group(table, range(start, stop), freshness, held, stored)
        if absent:
            group.problems.update((one, absent[one]) for one in table.call_ids[start:stop] if one in absent)
        held = {at: batch for at, batch in held.items() if last_users[at] >= stop}
        start = stop
        yield group


def _users(table: Table) -> tuple[list[int], list[int], list[int]]:
    """The batches in the order of their first use, the row of each such use, and by batch its last row."""
    owners = np.repeat(np.arange(len(table.depths)), table.depths)
    first_uses, last_users = np.full(len(table.keys), len(owners)), np.zeros(len(table.keys), np.int64)
    np.minimum.at(first_uses, table.links, np.arange(len(owners)))
    np.maximum.at(last_users, table.links, owners)
    first_uses = np.sort(first_uses[first_uses < len(owners)])
    return table.links[first_uses].tolist(), owners[first_uses].tolist(), last_users.tolist()


def _group(
    table: Table,
    rows: range,
    freshness: Freshness,
    held: Mapping[int, Loaded | Damage],
    stored: Mapping[int, Stored],
) -> Group:
    its = slice(rows.start, rows.stop)
    call_ids, links = table.call_ids[its], table.links[table.bounds[rows.start] : table.bounds[rows.stop]]
    walked, breaks = chains.walk(call_ids, table.depths[its], links, held)
    batches = {at: batch.contents for at, batch in held.items() if isinstance(batch, Loaded)}
    calls, faults = join(call_ids, walked, batches, stored)

    # A call's *owner* is its index among the rows, and its place is that among the calls that have records.
    owners, lengths = walked.owners[calls.chains.bounds[:-1]], np.diff(calls.bounds)
    acked = table.tokens[its][owners]
    problems = {owner: str(damage) for owner, damage in breaks.items()}
    for place in np.flatnonzero(np.isin(owners, list(breaks)) | (lengths != acked)).tolist():
        if (owner := int(owners[place])) in breaks:
            problems[owner] += f"; {lengths[place]} of its {acked[place]} tokens remain"
        else:
            faults[place] = f"{lengths[place]} tokens where {acked[place]} were acknowledged"
    objections = {
        place: why for place, why in freshness.objections(calls.spans).items() if place not in faults
    }
    problems |= {int(owners[place]): why for place, why in objections.items()}
    sent_back = owners[list(objections)]
    if objections:
        walked = _as_begun(walked, sent_back)
    while faults or objections:  # How a call began may have a fault that its whole chain has not.
        problems |= {int(owners[at]): f"its records are damaged ({why[:200]})" for at, why in faults.items()}
        walked, objections = walked.take(~np.isin(walked.owners, owners[list(faults)])), {}
        calls, faults = join(call_ids, walked, batches, stored)
        owners = walked.owners[calls.chains.bounds[:-1]]
    if len(sent_back):
        calls = calls._replace(chains=_only(calls.chains, ~np.isin(walked.owners, sent_back)))
    return Group(rows, calls, {call_ids[owner]: problems[owner] for owner in sorted(problems)})


def _as_begun(walked: Walk, owners: Numbers) -> Walk:
    """With the records of these calls cut down to what `begin` gave."""
    walked = walked.take(~np.isin(walked.owners, owners) | (np.diff(walked.owners, prepend=-1) > 0))
    records = walked.records
    for at in np.flatnonzero(np.isin(walked.owners, owners)).tolist():
        counts = dict(records.heads.first_rows[at])
        given = [rows for rows in records.columns[at] if rows.name in counts]
        given = [rows._replace(length=min(counts[rows.name], rows.length)) for rows in given]
        records.columns[at] = tuple(rows._replace(data=rows.data[: rows.nbytes]) for rows in given)
        records.counts[at], records.spans[at] = 0, ()
        records.finish_reasons[at], records.metadata[at] = "", b""
    return walked


def _only(chains: Chains, is_kept: NDArray[np.bool_]) -> Chains:
    links = chains.links[is_kept]
    batches = {at: chains.batches[at] for at in used(links)}
    return Chains(batches, bounds_of(is_kept.astype(np.int64))[chains.bounds], links, chains.sizes[is_kept])
