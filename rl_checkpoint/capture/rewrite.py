"""Which records to write again, so that disk and restore time follow the live data.

A rewrite replaces the last records of a call's chain, or all of them, by one. Each record has a *gain*: what
keeping it costs, in dead bytes or in the time to read it, less its own size. The records that are replaced
are the last ones with the highest total gain. So a rewrite costs no more than a constant times the waste that
it ends, and a long call's early records are left alone.
"""

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.call import SUPERSEDED, Snapshot
from rl_checkpoint.capture.ledger import Ledger, Links
from rl_checkpoint.format.columns import Numbers
from rl_checkpoint.format.records import RECORD_OVERHEAD

_FREE_LINKS = 16
_BYTES_PER_LINK = 2_048  # Reading a link takes about as long as reading this many bytes.
_LINKS_PER_BATCH = 32  # Opening a batch takes about as long as reading this many links.
_WASTE_RATIO = 2.0  # Dead bytes for each live one. A lower ratio trades more writing for less disk.
_IGNORED_WASTE = 16_384
_MIN_BUDGET = 8 * 2**20


def budget(records: int, nbytes: int) -> int:
    """How many bytes may be rewritten: twice what was just written, so that rewriting outpaces the waste."""
    return max(_MIN_BUDGET, 2 * (nbytes + _BYTES_PER_LINK * records))


def records(ledger: Ledger, snapshot: Snapshot, limit: int, *, just_resumed: bool) -> batching.Changes | None:
    """The rewrites that are worth making among the snapshot's calls, until they pass `limit` bytes."""
    rows, marks = ledger.live()
    links = ledger.links(marks.chains)
    kept = _records_to_keep(ledger, links, marks.points[:, SUPERSEDED], just_resumed=just_resumed)
    if not len(chosen := np.flatnonzero(kept < links.depths)):
        return None
    totals, ends = np.concatenate([[0], np.cumsum(links.sizes, dtype=np.float64)]), np.cumsum(links.depths)
    sizes = totals[ends] - totals[ends - links.depths + kept]
    _, places, at = np.intersect1d(snapshot.rows, rows[chosen], assume_unique=True, return_indices=True)
    places, chosen = np.sort(places), chosen[at][np.argsort(places)]
    # To rewrite a call that is behind would put an older record after a newer one.
    is_saved = marks.take(chosen).are_at(snapshot.points[places])
    places, chosen = places[is_saved], chosen[is_saved]
    count = int(np.cumsum(sizes[chosen]).searchsorted(limit)) + 1
    places, chosen = places[:count], chosen[:count]
    return batching.changes(snapshot, places, ledger.shortened(marks.take(chosen), kept[chosen]))


def _records_to_keep(ledger: Ledger, links: Links, superseded: Numbers, *, just_resumed: bool) -> Numbers:
    """For each call, how many of its first records should stay.

    An inherited batch may look dead only because its other calls went to other captures. Just after
    a restart only this capture's share of it counts, so that a restart does not begin by copying everything.
    """
    depths, batches, sizes, _ = links
    count, kept = len(ledger.batches), depths
    payloads = sizes.astype(np.float64) - RECORD_OVERHEAD
    if depths.max(initial=0) > _FREE_LINKS:
        reads = 1 + _LINKS_PER_BATCH / np.bincount(batches, minlength=count)[batches]
        start = _best_start(links, _BYTES_PER_LINK * reads - payloads)
        kept = np.where(depths - start > _FREE_LINKS, start, depths)

    shares = ledger.shares if just_resumed else {}
    stored = np.array([shares.get(batch.key, batch.nbytes) for batch in ledger.batches.values()], np.float64)
    live = np.bincount(batches, sizes, count)
    if (stored - live)[live > 0].clip(0).sum() >= _IGNORED_WASTE:
        # Each record's share of the bytes that its batch takes, dead records included.
        occupied = sizes * stored[batches] / live[batches] - RECORD_OVERHEAD
        kept = np.minimum(kept, _best_start(links, occupied / (1 + _WASTE_RATIO) - payloads))

    if superseded.sum() >= _IGNORED_WASTE:
        totals = np.bincount(np.repeat(np.arange(len(depths)), depths), sizes, len(depths))
        kept = np.where(superseded > _WASTE_RATIO * (totals - superseded), 0, kept)
    return kept


def _best_start(links: Links, gains: NDArray[np.float64]) -> Numbers:
    """For each call, where the last records with the highest total gain begin. Without a gain, its depth."""
    starts, is_saved = links.depths.copy(), links.depths > 0
    depths = links.depths[is_saved]
    ends, totals = np.cumsum(depths), np.cumsum(gains)
    firsts = ends - depths
    tails = np.repeat(totals[ends - 1], depths) - totals + gains
    # A record can build only on one whose state is known, which an inherited one's is not.
    is_possible = links.revisions >= 0
    is_possible[firsts] = True
    tails[~is_possible] = 0
    best = np.maximum.reduceat(tails, firsts)
    places = np.where(tails == np.repeat(best, depths), np.arange(len(tails)), len(tails))
    starts[is_saved] = np.where(best > 0, np.minimum.reduceat(places, firsts) - firsts, depths)
    return starts
