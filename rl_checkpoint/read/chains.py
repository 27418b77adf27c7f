"""Follows each call's *chain*: its stored records, oldest first, which may lie in many batches.

Invariant: a record counts only if it names the previous record's batch as its parent, and starts at the token
where that record ended. A call's chain ends before the first record that fails this check.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.format.arrays import Numbers, Objects, numbers, objects
from rl_checkpoint.format.batch import BatchContents, contents_of, frame_of
from rl_checkpoint.format.records import Records
from rl_checkpoint.read.fetch import Damage, Fetcher


class LoadedBatch(NamedTuple):
    """A batch that has been verified and decoded."""

    contents: BatchContents
    digest: int
    nbytes: int


def load(fetcher: Fetcher, key: str, digest: int | None = None) -> LoadedBatch | Damage:
    """Reads and decodes one batch, or returns what is wrong with it."""
    batch = fetcher.batch(key, digest)
    if isinstance(batch, Damage):
        return batch
    return LoadedBatch(contents_of(batch), frame_of(batch).digest, batch.nbytes)


class ChainRecords(NamedTuple):
    """The records of several calls, call after call and oldest first. Each field has an entry per record."""

    owners: Numbers
    """The index of the record's call."""
    links: Numbers
    """The number of the record's batch."""
    offsets: Numbers
    """Where the record's tokens begin in its batch, in bytes."""
    records: Records

    def take(self, chosen: Any) -> "ChainRecords":
        """Returns the records that a NumPy index selects."""
        return ChainRecords(
            self.owners[chosen], self.links[chosen], self.offsets[chosen], self.records.take(chosen)
        )


def walk(
    call_ids: Sequence[str],
    depths: Numbers,
    links: Numbers,
    batches: Mapping[int, LoadedBatch | Damage],
    known_ends: Sequence[tuple[int, str | None]] = (),
) -> tuple[ChainRecords, dict[int, Damage]]:
    """Looks up the records of several calls, and checks that each continues the one before it.

    Args:
        call_ids: The calls.
        depths: How many records each call has.
        links: For each record, call after call, the number of its batch in `batches`.
        batches: The batches, or what is wrong with those that could not be read.
        known_ends: If the records continue chains that are already known, each such chain's number of tokens
            and the key of its last batch.

    Returns:
        The records that count, and what cut each broken chain short, by the index of its call.
    """
    owners = np.repeat(np.arange(len(depths)), depths)
    records, offsets, keys = _look_up(call_ids, owners, links, batches)
    starts = records.starts
    counts = records.counts
    # `firsts` is the index of the first record of each record's call, and `totals` counts the tokens of all
    # earlier records. So `totals - totals[firsts]` is where each record should start.
    firsts = (np.cumsum(depths) - depths)[owners]
    totals = np.cumsum(counts) - counts
    previous = np.roll(keys, 1)
    previous[firsts] = None
    if known_ends:
        lengths, last_keys = zip(*known_ends, strict=True)
        starts = starts - numbers(lengths)[owners]
        previous[firsts] = objects(last_keys)[owners]
    is_broken = (offsets < 0) | (starts != totals - totals[firsts]) | (records.parents != previous)
    walked = ChainRecords(owners, links, offsets, records)
    if not is_broken.any():
        return walked, {}
    # Count the broken records so far within each call. Only the records before the first one are kept.
    faults = np.cumsum(is_broken)
    faults -= (faults - is_broken)[firsts]
    breaks = {}
    for at in np.flatnonzero(is_broken & (faults == 1)).tolist():
        batch = batches[int(links[at])]
        breaks[int(owners[at])] = (
            batch if isinstance(batch, Damage) else Damage("batch", keys[at], "it does not continue the call")
        )
    return walked.take(faults == 0), breaks


def _look_up(
    call_ids: Sequence[str], owners: Numbers, links: Numbers, batches: Mapping[int, LoadedBatch | Damage]
) -> tuple[Records, Numbers, Objects]:
    """Returns each link's record, its offset and its batch's key. The offset is -1 for a missing record."""
    # Sorting by batch lets each batch be looked up in one step.
    order = np.argsort(links, kind="stable")
    wanted_ids = objects(call_ids)[owners[order]].tolist()
    end = 0
    used, counts = np.unique(links, return_counts=True)
    records = []
    offsets = [numbers()]
    keys = []
    for link, count in zip(used.tolist(), counts.tolist(), strict=True):
        batch = batches[link]
        end = end + count
        keys.append(None if isinstance(batch, Damage) else batch.contents.key)
        if isinstance(batch, Damage) or not batch.contents.rows:
            records.append(Records.empty([None] * count))
            offsets.append(np.full(count, -1))
            continue
        contents = batch.contents
        rows = np.fromiter(map(contents.rows.get, wanted_ids[end - count : end], repeat(-1)), np.int64, count)
        records.append(contents.records.take(rows))
        offsets.append(np.where(rows < 0, -1, contents.offsets[rows]))
    original_order = np.argsort(order)
    return (
        Records.join(records).take(original_order),
        np.concatenate(offsets)[original_order],
        objects(keys).repeat(counts)[original_order],
    )
