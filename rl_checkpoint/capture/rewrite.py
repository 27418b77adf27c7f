"""Chooses which stored records to write again, so that disk use and restore time follow the live data.

This is the compaction of a log-structured store. Each save adds a record (a *link*) to a call's *chain*, and
a batch stays on disk while any of its records is needed. So long calls become slow to read, and keep mostly
dead batches alive.

A rewrite replaces the last records of a chain, or all of them, by one. Each record has a *gain*: what keeping
it costs, in dead bytes or in the time to read it, minus its own size. The tail of the chain with the highest
total gain is replaced. So a rewrite costs at most a constant times the waste that it removes, and a long
call's early records are left alone.
"""

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.ledger import BatchLedger, ChainLinks
from rl_checkpoint.capture.snapshot import SUPERSEDED, Snapshot
from rl_checkpoint.format.arrays import Numbers
from rl_checkpoint.format.records import RECORD_OVERHEAD

_FREE_LINKS = 16
"""A tail of up to this many records is never rewritten merely to shorten the chain."""
_BYTES_PER_LINK = 2_048  # Reading a link takes about as long as reading this many bytes.
_LINKS_PER_BATCH = 32  # Opening a batch takes about as long as reading this many links.
_WASTE_RATIO = 2.0  # Dead bytes for each live one. A lower ratio trades more writing for less disk.
_IGNORED_WASTE = 16_384
"""Fewer dead bytes than this, over all calls, are not worth a rewrite."""
_MIN_BUDGET = 8 * 2**20


def budget(records: int, nbytes: int) -> int:
    """Returns how many bytes may be rewritten: twice what was just written, so rewriting outpaces waste."""
    return max(_MIN_BUDGET, 2 * (nbytes + _BYTES_PER_LINK * records))


def plan(
    ledger: BatchLedger, snapshot: Snapshot, limit: int, *, just_resumed: bool
) -> batching.PlannedRecords | None:
    """Plans the rewrites that are worth making among the snapshot's calls, until they pass `limit` bytes."""
    rows, marks = ledger.live()
    links = ledger.links(marks.chains)
    kept = _records_to_keep(ledger, links, marks.progress[:, SUPERSEDED], just_resumed=just_resumed)
    if not len(chosen := np.flatnonzero(kept < links.depths)):
        return None
    totals = np.concatenate([[0], np.cumsum(links.sizes, dtype=np.float64)])
    ends = np.cumsum(links.depths)
    sizes = totals[ends] - totals[ends - links.depths + kept]
    # Keep the chosen calls that are in the snapshot, in the snapshot's order.
    _, indices, at = np.intersect1d(snapshot.rows, rows[chosen], assume_unique=True, return_indices=True)
    order = np.argsort(indices)
    indices = indices[order]
    chosen = chosen[at][order]
    # A call is rewritten only if its mark is at the snapshot. Otherwise an older record could follow a newer
    # one.
    is_saved = marks.take(chosen).are_at(snapshot.progress[indices])
    indices = indices[is_saved]
    chosen = chosen[is_saved]
    count = int(np.cumsum(sizes[chosen]).searchsorted(limit)) + 1
    indices = indices[:count]
    chosen = chosen[:count]
    return batching.plan_records(snapshot, indices, ledger.shortened(marks.take(chosen), kept[chosen]))


def _records_to_keep(
    ledger: BatchLedger, links: ChainLinks, superseded: Numbers, *, just_resumed: bool
) -> Numbers:
    """Returns, for each call, how many of its first records should stay.

    A batch from before a restart may look dead only because its other calls went to other captures. So with
    `just_resumed`, only this capture's share of such a batch counts, and a restart does not begin by copying
    everything.
    """
    depths, batches, sizes, _ = links
    count = len(ledger.batches)
    kept = depths
    payloads = sizes.astype(np.float64) - RECORD_OVERHEAD
    # The first kind of waste is a chain that is slow to read.
    if depths.max(initial=0) > _FREE_LINKS:
        reads = 1 + _LINKS_PER_BATCH / np.bincount(batches, minlength=count)[batches]
        start = _best_start(links, _BYTES_PER_LINK * reads - payloads)
        kept = np.where(depths - start > _FREE_LINKS, start, depths)

    # The second kind is dead records in the batches that a chain keeps alive.
    shares = ledger.shares if just_resumed else {}
    stored = np.array([shares.get(batch.key, batch.nbytes) for batch in ledger.batches.values()], np.float64)
    live = np.bincount(batches, sizes, count)
    if (stored - live)[live > 0].clip(0).sum() >= _IGNORED_WASTE:
        # Each record's share of the bytes that its batch takes, dead records included.
        occupied = sizes * stored[batches] / live[batches] - RECORD_OVERHEAD
        kept = np.minimum(kept, _best_start(links, occupied / (1 + _WASTE_RATIO) - payloads))

    # The third kind is metadata that later records have overwritten. Only a whole rewrite removes it.
    if superseded.sum() >= _IGNORED_WASTE:
        totals = np.bincount(np.repeat(np.arange(len(depths)), depths), sizes, len(depths))
        kept = np.where(superseded > _WASTE_RATIO * (totals - superseded), 0, kept)
    return kept


def _best_start(links: ChainLinks, gains: NDArray[np.float64]) -> Numbers:
    """Returns where each chain's tail with the highest total gain begins, or its depth if none gains."""
    starts = links.depths.copy()
    is_saved = links.depths > 0
    depths = links.depths[is_saved]
    ends = np.cumsum(depths)
    totals = np.cumsum(gains)
    firsts = ends - depths
    tails = np.repeat(totals[ends - 1], depths) - totals + gains
    # A new record can continue a chain only from a known state, and the states within an inherited chain are
    # not known. Starting over from the prompt is always possible.
    is_possible = links.revisions >= 0
    is_possible[firsts] = True
    tails[~is_possible] = 0
    best = np.maximum.reduceat(tails, firsts)
    indices = np.where(tails == np.repeat(best, depths), np.arange(len(tails)), len(tails))
    starts[is_saved] = np.where(best > 0, np.minimum.reduceat(indices, firsts) - firsts, depths)
    return starts
