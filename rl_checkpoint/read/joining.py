"""Joins each call's records into one complete call, and makes the checks that need all its records.

This is the step of a restore after `chains.py` has found the records, and the only one that copies tokens.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.arrays import Numbers, bounds_of, compact, objects, used
from rl_checkpoint.format.batch import BatchContents
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.prefix import StoredBatch, StoredChains
from rl_checkpoint.format.records import CallHeads, ColumnRows, record_overheads
from rl_checkpoint.read.chains import ChainRecords


def join(
    call_ids: list[str],
    walked: ChainRecords,
    batches: Mapping[int, BatchContents],
    stored: Mapping[int, StoredBatch],
) -> tuple[VerifiedCalls, dict[int, str]]:
    """Joins the records in `walked`. Calls that have no records are left out.

    Returns:
        The calls, and what is wrong with each faulty one, by its index among them. If there is any fault, the
        calls must not be used: drop the faulty ones and join again.
    """
    records = walked.records
    is_first = np.diff(walked.owners, prepend=-1) > 0
    firsts = np.flatnonzero(is_first)
    owners = np.cumsum(is_first) - 1
    call_ids = objects(call_ids)[walked.owners[firsts]].tolist()
    record_bounds = np.append(firsts, len(owners))
    bounds = bounds_of(records.counts)[record_bounds]
    heads = CallHeads._make(map(compact, records.heads.take(firsts)))
    # Adding tuples concatenates them, so this gives each call's spans as one flat tuple.
    spans = compact(np.add.reduceat(records.spans, firsts))

    finish_reasons: dict[int, str] = {}
    metadata: dict[int, list[bytes]] = {}
    column_parts: dict[int, dict[str, list[ColumnRows]]] = {}
    for index, reason in _non_empty(owners, records.finish_reasons):
        finish_reasons.setdefault(index, reason)
    for index, entries in _non_empty(owners, records.metadata):
        metadata.setdefault(index, []).append(entries)
    for index, record_columns in _non_empty(owners, records.columns):
        for rows in record_columns:
            column_parts.setdefault(index, {}).setdefault(rows.name, []).append(rows)

    faults = {}
    # A call's spans must begin at token 0. The batch's decoder has checked that for a first record with
    # tokens, so only calls whose first record has none are left to check.
    for index in np.flatnonzero((records.counts[firsts] == 0) & (np.diff(bounds) > 0)).tolist():
        if not spans[index] or spans[index][0]:
            faults[index] = "tokens without a policy version"
    maps = {*heads.sampling.tolist(), *heads.metadata.tolist()}.union(*metadata.values())
    if unreadable := codec.unreadable_maps(maps):
        for index in range(len(call_ids)):
            for packed in (heads.sampling[index], heads.metadata[index], *metadata.get(index, ())):
                if packed in unreadable:
                    faults.setdefault(index, unreadable[packed])
    columns = {}
    for index, named in column_parts.items():
        try:
            columns[index] = {name: _join_column(parts) for name, parts in named.items()}
        except codec.MALFORMED as error:
            faults.setdefault(index, str(error))

    sizes = records.sizes() + record_overheads(call_ids)[owners]
    chains = StoredChains(
        {at: stored[at] for at in used(walked.links)}, record_bounds, compact(walked.links), sizes
    )
    ids, logprobs = _join_tokens(walked, batches)
    calls = VerifiedCalls(
        call_ids, heads, spans, finish_reasons, metadata, columns, ids, logprobs, bounds, chains
    )
    return calls, faults


def _non_empty(owners: Numbers, values: NDArray[Any]) -> "zip[tuple[int, Any]]":
    """Yields the index of the call and the value, for each record whose value is not empty."""
    indices = np.flatnonzero(values)
    return zip(owners[indices].tolist(), values[indices].tolist(), strict=True)


def _join_column(parts: list[ColumnRows]) -> NDArray[Any]:
    # An empty part does not fix a column's type, so it counts only if there is no other.
    parts = [rows for rows in parts if rows.length] or parts[-1:]
    first = parts[0]
    length = 0
    for rows in parts:
        codec.require(
            (rows.dtype, rows.shape, rows.start) == (first.dtype, first.shape, length), "a gap in a column"
        )
        length += rows.length
    return np.frombuffer(b"".join([rows.data for rows in parts]), first.dtype).reshape(length, *first.shape)


def _join_tokens(
    walked: ChainRecords, batches: Mapping[int, BatchContents]
) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    """Copies the ids of all the records into one read-only array, and their log-probs into another."""
    links = walked.links
    offsets = walked.offsets
    nbytes = 4 * walked.records.counts
    targets = bounds_of(nbytes)
    # Records that are also adjacent in their batch are copied together.
    is_apart = np.ones(len(links), np.bool_)
    is_apart[1:] = (links[1:] != links[:-1]) | (offsets[1:] != (offsets + nbytes)[:-1])
    firsts = np.flatnonzero(is_apart)
    starts = targets[firsts]
    ends = targets[np.append(firsts, len(links))[1:]]
    copies = (links[firsts], offsets[firsts], offsets[firsts] + ends - starts, starts, ends)
    # Page faults cost more than copying, so the block comes from NumPy, which asks for huge pages.
    total = int(targets[-1])
    block = np.empty(2 * total, np.uint8).data
    ids = block[:total]
    logprobs = block[total:]
    for link, first, last, start, end in zip(*(column.tolist() for column in copies), strict=True):
        batch = batches[link]
        ids[start:end] = batch.ids[first:last]
        logprobs[start:end] = batch.logprobs[first:last]
    return np.frombuffer(ids.toreadonly(), np.uint32), np.frombuffer(logprobs.toreadonly(), np.float32)
