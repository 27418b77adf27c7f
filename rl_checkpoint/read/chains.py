"""Walking calls' chains of records.

Invariant: a record counts only if it names the batch before it as its parent, and starts where that
batch's record of the call ended. A call's walk stops at the first record that fails.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.format.batch import Contents, contents_of, frame_of
from rl_checkpoint.format.columns import Numbers, Objects, objects
from rl_checkpoint.format.receipt import numbers
from rl_checkpoint.format.records import Records
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher


class Loaded(NamedTuple):
    """A batch that has been verified and decoded."""

    contents: Contents
    digest: int
    nbytes: int


def load(fetcher: Fetcher, key: str, digest: int | None = None) -> Loaded | Damage:
    batch = fetcher.batch(key, digest)
    if isinstance(batch, Damage):
        return batch
    return Loaded(contents_of(batch), frame_of(batch).digest, batch.nbytes)


class Walk(NamedTuple):
    """The records of some calls, call after call, and oldest first."""

    owners: Numbers
    """The place of each record's call."""
    links: Numbers
    offsets: Numbers
    """Where its tokens begin in its batch, in bytes."""
    records: Records

    def take(self, chosen: Any) -> "Walk":
        return Walk(self.owners[chosen], self.links[chosen], self.offsets[chosen], self.records.take(chosen))


def walk(
    call_ids: Sequence[str],
    depths: Numbers,
    links: Numbers,
    batches: Mapping[int, Loaded | Damage],
    known_ends: Sequence[tuple[int, str | None]] = (),
) -> tuple[Walk, dict[int, Damage]]:
    """Follow each call through its `depths` entries of `links`, which name `batches`.

    With `known_ends`, each goes on from a chain that has so many tokens and ends in that batch.
    Returns the records that count, and by a call's place what ended its walk early, if anything did.
    """
    owners = np.repeat(np.arange(len(depths)), depths)
    records, offsets, keys = _look_up(call_ids, owners, links, batches)
    starts, counts = records.starts, records.counts
    firsts, totals = (np.cumsum(depths) - depths)[owners], np.cumsum(counts) - counts
    previous = np.roll(keys, 1)
    previous[firsts] = None
    if known_ends:
        lengths, last_keys = zip(*known_ends, strict=True)
        starts, previous[firsts] = starts - numbers(lengths)[owners], objects(last_keys)[owners]
    is_broken = (offsets < 0) | (starts != totals - totals[firsts]) | (records.parents != previous)
    walked = Walk(owners, links, offsets, records)
    if not is_broken.any():
        return walked, {}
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
    call_ids: Sequence[str], owners: Numbers, links: Numbers, batches: Mapping[int, Loaded | Damage]
) -> tuple[Records, Numbers, Objects]:
    """Each link's record, its offset, and its batch's key. The offset is -1 if there is no such record."""
    order = np.argsort(links, kind="stable")
    wanted, end = objects(call_ids)[owners[order]].tolist(), 0
    used, counts = np.unique(links, return_counts=True)
    records, offsets, keys = [], [numbers()], []
    for link, count in zip(used.tolist(), counts.tolist(), strict=True):
        batch, end = batches[link], end + count
        keys.append(None if isinstance(batch, Damage) else batch.contents.key)
        if isinstance(batch, Damage) or not batch.contents.rows:
            records.append(Records.empty([None] * count))
            offsets.append(np.full(count, -1))
            continue
        contents = batch.contents
        rows = np.fromiter(map(contents.rows.get, wanted[end - count : end], repeat(-1)), np.int64, count)
        records.append(contents.records.take(rows))
        offsets.append(np.where(rows < 0, -1, contents.offsets[rows]))
    back = np.argsort(order)
    return Records.join(records).take(back), np.concatenate(offsets)[back], objects(keys).repeat(counts)[back]
