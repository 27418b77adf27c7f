"""Walking calls' chains of records.

Invariant: a record counts only if it names the batch before it as its parent, and starts where that
batch's record of the call ended. A call's walk stops at the first record that fails.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.batch import Contents, contents_of, frame_of
from rl_checkpoint.format.receipt import Numbers, numbers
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


class Records(NamedTuple):
    """The records of some calls, call after call, and oldest first."""

    owners: Numbers
    """The place of each record's call."""
    links: Numbers
    rows: Numbers
    offsets: Numbers
    counts: Numbers
    details: NDArray[np.object_]

    def take(self, chosen: Any) -> "Records":
        return Records._make(column[chosen] for column in self)


def walk(
    call_ids: Sequence[str],
    depths: Numbers,
    links: Numbers,
    batches: Mapping[int, Loaded | Damage],
    known_ends: Sequence[tuple[int, str | None]] = (),
) -> tuple[Records, dict[int, Damage]]:
    """Follow each call through its `depths` entries of `links`, which name `batches`.

    With `known_ends`, each goes on from a chain that has so many tokens and ends in that batch.
    Returns the records that count, and by a call's place what ended its walk early, if anything did.
    """
    owners = np.repeat(np.arange(len(depths)), depths)
    rows, starts, offsets, counts, keys, parents, details = _look_up(call_ids, owners, links, batches)
    firsts, totals = (np.cumsum(depths) - depths)[owners], np.cumsum(counts) - counts
    previous = np.roll(keys, 1)
    previous[firsts] = None
    if known_ends:
        lengths, last_keys = zip(*known_ends, strict=True)
        starts, previous[firsts] = starts - numbers(lengths)[owners], np.array(last_keys, object)[owners]
    is_broken = (rows < 0) | (starts != totals - totals[firsts]) | (parents != previous)
    records = Records(owners, links, rows, offsets, counts, details)
    if not is_broken.any():
        return records, {}
    faults = np.cumsum(is_broken)
    faults -= (faults - is_broken)[firsts]
    breaks = {}
    for at in np.flatnonzero(is_broken & (faults == 1)).tolist():
        batch = batches[int(links[at])]
        breaks[int(owners[at])] = (
            batch if isinstance(batch, Damage) else Damage("batch", keys[at], "it does not continue the call")
        )
    return records.take(faults == 0), breaks


def _look_up(
    call_ids: Sequence[str], owners: Numbers, links: Numbers, batches: Mapping[int, Loaded | Damage]
) -> list[NDArray[Any]]:
    """What each link's batch says of its call, a batch at a time. The row is -1 if it has no such record."""
    order = np.argsort(links, kind="stable")
    wanted, end = list(map(call_ids.__getitem__, owners[order].tolist())), 0
    found: list[list[Any]] = [[] for _ in range(7)]
    rows, starts, offsets, counts, keys, parents, details = found
    for link, uses in zip(*(part.tolist() for part in np.unique(links, return_counts=True)), strict=True):
        batch, end = batches[link], end + uses
        if isinstance(batch, Damage) or not batch.contents.rows:
            key = None if isinstance(batch, Damage) else batch.contents.key
            for values, blank in zip(found, (-1, 0, 0, 0, key, None, None), strict=True):
                values += [blank] * uses
            continue
        contents = batch.contents
        its_rows = list(map(contents.rows.get, wanted[end - uses : end], repeat(-1)))
        rows += its_rows
        starts += map(contents.starts.__getitem__, its_rows)
        offsets += map(contents.offsets.__getitem__, its_rows)
        counts += map(contents.counts.__getitem__, its_rows)
        keys += [contents.key] * uses
        parents += map(contents.parents.__getitem__, its_rows)
        details += map(contents.details.get, its_rows)
    back, kinds = np.argsort(order), (*[np.int64] * 4, *[object] * 3)
    return [np.fromiter(values, kind, len(links))[back] for values, kind in zip(found, kinds, strict=True)]
