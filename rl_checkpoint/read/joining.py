"""Joining chains of records into whole calls, and checking what only a whole chain shows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Contents
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.columns import Numbers, bounds_of, compact, objects, used
from rl_checkpoint.format.prefix import Chains, Stored
from rl_checkpoint.format.records import Heads, Rows, record_overheads
from rl_checkpoint.read.chains import Walk


def join(
    call_ids: list[str], walked: Walk, batches: Mapping[int, Contents], stored: Mapping[int, Stored]
) -> tuple[Calls, dict[int, str]]:
    """The calls that have records, and by its place among them what is wrong with any.

    Nobody may be given calls of which one has a fault.
    """
    records = walked.records
    is_first = np.diff(walked.owners, prepend=-1) > 0
    firsts, owners = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    call_ids = objects(call_ids)[walked.owners[firsts]].tolist()
    record_bounds = np.append(firsts, len(owners))
    bounds = bounds_of(records.counts)[record_bounds]
    heads = Heads._make(map(compact, records.heads.take(firsts)))
    spans = compact(np.add.reduceat(records.spans, firsts))

    finish_reasons: dict[int, str] = {}
    metadata: dict[int, list[bytes]] = {}
    stretches: dict[int, dict[str, list[Rows]]] = {}
    for place, reason in _present(owners, records.finish_reasons):
        finish_reasons.setdefault(place, reason)
    for place, entries in _present(owners, records.metadata):
        metadata.setdefault(place, []).append(entries)
    for place, its_columns in _present(owners, records.columns):
        for rows in its_columns:
            stretches.setdefault(place, {}).setdefault(rows.name, []).append(rows)

    faults = {}
    # A batch's decoder has checked the spans of a first record that has tokens.
    for place in np.flatnonzero((records.counts[firsts] == 0) & (np.diff(bounds) > 0)).tolist():
        if not spans[place] or spans[place][0]:
            faults[place] = "tokens without a policy version"
    maps = {*heads.sampling.tolist(), *heads.metadata.tolist()}.union(*metadata.values())
    if unreadable := codec.unreadable_maps(maps):
        for place in range(len(call_ids)):
            for packed in (heads.sampling[place], heads.metadata[place], *metadata.get(place, ())):
                if packed in unreadable:
                    faults.setdefault(place, unreadable[packed])
    columns = {}
    for place, named in stretches.items():
        try:
            columns[place] = {name: _column(parts) for name, parts in named.items()}
        except codec.MALFORMED as error:
            faults.setdefault(place, str(error))

    sizes = records.sizes() + record_overheads(call_ids)[owners]
    chains = Chains(
        {at: stored[at] for at in used(walked.links)}, record_bounds, compact(walked.links), sizes
    )
    ids, logprobs = _tokens(walked, batches)
    return Calls(
        call_ids, heads, spans, finish_reasons, metadata, columns, ids, logprobs, bounds, chains
    ), faults


def _present(owners: Numbers, values: NDArray[Any]) -> "zip[tuple[int, Any]]":
    """The values that are not empty, each with the place of its call."""
    places = np.flatnonzero(values)
    return zip(owners[places].tolist(), values[places].tolist(), strict=True)


def _column(parts: list[Rows]) -> NDArray[Any]:
    parts = [rows for rows in parts if rows.length] or parts[-1:]  # Only real rows fix a column's type.
    first, length = parts[0], 0
    for rows in parts:
        codec.require(
            (rows.dtype, rows.shape, rows.start) == (first.dtype, first.shape, length), "a gap in a column"
        )
        length += rows.length
    return np.frombuffer(b"".join([rows.data for rows in parts]), first.dtype).reshape(length, *first.shape)


def _tokens(walked: Walk, batches: Mapping[int, Contents]) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    """The ids of all the records, end to end in a read-only block, and their log-probs likewise."""
    links, offsets, nbytes = walked.links, walked.offsets, 4 * walked.records.counts
    targets = bounds_of(nbytes)
    # Records that are neighbours in their batch too are copied as one stretch.
    is_apart = np.ones(len(links), np.bool_)
    is_apart[1:] = (links[1:] != links[:-1]) | (offsets[1:] != (offsets + nbytes)[:-1])
    firsts = np.flatnonzero(is_apart)
    starts, ends = targets[firsts], targets[np.append(firsts, len(links))[1:]]
    stretches = (links[firsts], offsets[firsts], offsets[firsts] + ends - starts, starts, ends)
    # Page faults cost more than copying, so the block comes from NumPy, which asks for huge pages.
    total = int(targets[-1])
    block = np.empty(2 * total, np.uint8).data
    ids, logprobs = block[:total], block[total:]
    for link, first, last, start, end in zip(*(column.tolist() for column in stretches), strict=True):
        batch = batches[link]
        ids[start:end] = batch.ids[first:last]
        logprobs[start:end] = batch.logprobs[first:last]
    return np.frombuffer(ids.toreadonly(), np.uint32), np.frombuffer(logprobs.toreadonly(), np.float32)
