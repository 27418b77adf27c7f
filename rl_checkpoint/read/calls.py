"""Reads the calls that a receipt lists, in groups of some megabytes, so that memory stays bounded.

Both `restore` and a capture that adopts calls read through `read_calls`.

Invariant: a batch is used only if it has the digest that the receipt gives. If one of a call's records is
missing or damaged, the call keeps the records before it, and is reported as a problem.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.arrays import Numbers, bounds_of, used
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.prefix import StoredBatch, StoredChains
from rl_checkpoint.format.receipt import ReceiptTable, absences
from rl_checkpoint.format.records import TOKEN_BYTES
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import ChainRecords, LoadedBatch
from rl_checkpoint.read.fetch import Damage, Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.joining import join

# A group ends at this many calls, or when its tokens or the batches read for it reach this many bytes.
_GROUP_CALLS = 4_096
_GROUP_BYTES = 16 * 2**20


class CallGroup(NamedTuple):
    """The result of reading consecutive rows of a receipt."""

    rows: range
    calls: VerifiedCalls
    """The calls that could be read, in whole or in part."""
    problems: dict[str, str]
    """By call id, why a call is absent or shorter than the receipt says."""


def read_calls(
    fetcher: Fetcher,
    table: ReceiptTable,
    freshness: Freshness,
    uses: Mapping[str, int],
    *,
    narrow: bool = False,
) -> Iterator[CallGroup]:
    """Yields the table's calls in order. Each batch is read once, and dropped after its last call.

    Args:
        fetcher: Reads from the sink that holds the batches.
        table: The calls to read.
        freshness: A call with tokens of a policy version that this rejects is reset to its prompt.
        uses: How many calls use each batch, in the whole checkpoint of which `table` may be a part.
        narrow: Whether to keep only the table's own records of each batch in memory, which costs a copy.
    """
    stored: dict[int, StoredBatch] = {}

    def load(at: int) -> LoadedBatch | Damage:
        key = table.keys[at]
        batch = chains.load(fetcher, key, table.digests[at])
        if isinstance(batch, Damage):
            return batch
        alive = uses[key] / max(len(batch.contents.rows), uses[key], 1)
        stored[at] = StoredBatch(key, batch.digest, batch.nbytes, alive)
        return batch._replace(contents=batch.contents.only(table.rows)) if narrow else batch

    order, first_rows, last_rows = _batch_usage(table)
    arriving = fetcher.map(load, order)
    absent = absences(table)
    held: dict[int, LoadedBatch | Damage] = {}
    start = arrived = 0
    while start < len(table.call_ids):
        totals = np.cumsum(table.tokens[start : start + _GROUP_CALLS], dtype=np.float64)
        stop = start + max(1, int(totals.searchsorted(_GROUP_BYTES / TOKEN_BYTES, "right")))
        nbytes = 0
        # Take the batches that these calls need. If they are too large, end the group at an earlier call.
        while arrived < len(order) and first_rows[arrived] < stop:
            if nbytes >= _GROUP_BYTES and first_rows[arrived] > first_rows[arrived - 1]:
                stop = first_rows[arrived]
                break
            batch = held[order[arrived]] = next(arriving)
            arrived += 1
            if not isinstance(batch, Damage):
                nbytes += batch.nbytes
        group = _build_group(table, range(start, stop), freshness, held, stored)
        if absent:
            group.problems.update(
                (call_id, absent[call_id]) for call_id in table.call_ids[start:stop] if call_id in absent
            )
        held = {at: batch for at, batch in held.items() if last_rows[at] >= stop}
        start = stop
        yield group


def _batch_usage(table: ReceiptTable) -> tuple[list[int], list[int], list[int]]:
    """Works out when each batch is needed.

    Returns:
        The batches' indices in order of first use, the row that first uses each of those, and for each index
        in `table.keys` the last row that uses it.
    """
    owners = np.repeat(np.arange(len(table.depths)), table.depths)
    first_uses = np.full(len(table.keys), len(owners))
    last_rows = np.zeros(len(table.keys), np.int64)
    np.minimum.at(first_uses, table.links, np.arange(len(owners)))
    np.maximum.at(last_rows, table.links, owners)
    first_uses = np.sort(first_uses[first_uses < len(owners)])
    return table.links[first_uses].tolist(), owners[first_uses].tolist(), last_rows.tolist()


def _build_group(
    table: ReceiptTable,
    rows: range,
    freshness: Freshness,
    held: Mapping[int, LoadedBatch | Damage],
    stored: Mapping[int, StoredBatch],
) -> CallGroup:
    """Assembles these rows' calls from the `held` batches, and leaves out or shortens those with problems."""
    selected = slice(rows.start, rows.stop)
    call_ids = table.call_ids[selected]
    links = table.links[table.bounds[rows.start] : table.bounds[rows.stop]]
    walked, breaks = chains.walk(call_ids, table.depths[selected], links, held)
    batches = {at: batch.contents for at, batch in held.items() if isinstance(batch, LoadedBatch)}
    calls, faults = join(call_ids, walked, batches, stored)

    # `owners` maps each call that has records from its index in `calls` to its index in `call_ids`. `breaks`
    # and `problems` are keyed by the latter, and `faults` and `too_stale` by the former.
    owners = walked.owners[calls.chains.bounds[:-1]]
    lengths = np.diff(calls.bounds)
    acked = table.tokens[selected][owners]
    problems = {owner: str(damage) for owner, damage in breaks.items()}
    for index in np.flatnonzero(np.isin(owners, list(breaks)) | (lengths != acked)).tolist():
        if (owner := int(owners[index])) in breaks:
            problems[owner] += f"; {lengths[index]} of its {acked[index]} tokens remain"
        else:
            faults[index] = f"{lengths[index]} tokens where {acked[index]} were acknowledged"
    too_stale = {
        index: why for index, why in freshness.rejections(calls.spans).items() if index not in faults
    }
    problems |= {int(owners[index]): why for index, why in too_stale.items()}
    sent_back = owners[list(too_stale)]
    if too_stale:
        walked = _reset_to_begin(walked, sent_back)
    # Join again without the faulty calls. This is a loop because a call that was reset to its prompt can show
    # a fault that its whole chain did not.
    while faults or too_stale:
        problems |= {int(owners[at]): f"its records are damaged ({why[:200]})" for at, why in faults.items()}
        walked = walked.take(~np.isin(walked.owners, owners[list(faults)]))
        too_stale = {}
        calls, faults = join(call_ids, walked, batches, stored)
        owners = walked.owners[calls.chains.bounds[:-1]]
    # A reset call no longer matches its stored records, so a capture must write it anew.
    if len(sent_back):
        calls = calls._replace(chains=_select_records(calls.chains, ~np.isin(walked.owners, sent_back)))
    return CallGroup(rows, calls, {call_ids[owner]: problems[owner] for owner in sorted(problems)})


def _reset_to_begin(walked: ChainRecords, owners: Numbers) -> ChainRecords:
    """Truncates the records of these calls to what `begin` was given."""
    walked = walked.take(~np.isin(walked.owners, owners) | (np.diff(walked.owners, prepend=-1) > 0))
    records = walked.records
    for at in np.flatnonzero(np.isin(walked.owners, owners)).tolist():
        counts = dict(records.heads.first_rows[at])
        given = [rows for rows in records.columns[at] if rows.name in counts]
        given = [rows._replace(length=min(counts[rows.name], rows.length)) for rows in given]
        records.columns[at] = tuple(rows._replace(data=rows.data[: rows.nbytes]) for rows in given)
        records.counts[at] = 0
        records.spans[at] = ()
        records.finish_reasons[at] = ""
        records.metadata[at] = b""
    return walked


def _select_records(chains: StoredChains, is_kept: NDArray[np.bool_]) -> StoredChains:
    links = chains.links[is_kept]
    batches = {at: chains.batches[at] for at in used(links)}
    return StoredChains(
        batches, bounds_of(is_kept.astype(np.int64))[chains.bounds], links, chains.sizes[is_kept]
    )
