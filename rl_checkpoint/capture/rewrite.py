"""Which calls to write whole again, so that disk and restore time follow the live data.

A call is chosen when its chain has grown long for its size, or when it keeps alive more dead bytes
than it is worth. Either way the rewrite costs no more than a constant times the waste that it ends,
so the work for each new token does not grow with the prefix.
"""

from typing import cast

import numpy as np

from rl_checkpoint.capture import batching
from rl_checkpoint.capture.call import UNSAVED, Call, State, standing
from rl_checkpoint.capture.ledger import Ledger
from rl_checkpoint.format.batch import RECORD_OVERHEAD, TOKEN_BYTES

_FREE_LINKS = 16
_BYTES_PER_LINK = 2_048  # Reading a link takes about as long as reading this many bytes.
_LINKS_PER_BATCH = 32  # Opening a batch takes about as long as reading this many links.
_WASTE_RATIO = 0.6
_IGNORED_WASTE = 16_384
_MIN_BUDGET = 8 * 2**20


def budget(records: int, nbytes: int) -> int:
    """How many bytes may be rewritten: twice what was just written, so that rewriting outpaces the waste."""
    return max(_MIN_BUDGET, 2 * (nbytes + _BYTES_PER_LINK * records))


def choose(ledger: Ledger, calls: list[Call], *, just_resumed: bool) -> list[Call]:
    """The calls, out of all live ones, that are worth rewriting, in their order.

    An inherited batch may look dead only because its other calls went to other captures. Just after
    a restart only this capture's share of it counts, so that a restart does not begin by copying everything.
    """
    marks = standing(calls)
    depths, batches, sizes = ledger.links(marks)
    owners = np.repeat(np.arange(len(calls)), depths)
    count = len(ledger.batches)
    live = np.bincount(batches, sizes, count)
    shares = ledger.shares if just_resumed else {}
    stored = np.array([shares.get(batch.key, batch.nbytes) for batch in ledger.batches.values()], np.float64)
    # Each call's share of the bytes that its batches take, dead records included.
    occupied = np.bincount(owners, sizes * stored[batches] / live[batches], len(calls))
    # What reading each call costs, counted in links.
    reads = np.bincount(
        owners, 1 + _LINKS_PER_BATCH / np.bincount(batches, minlength=count)[batches], len(calls)
    )

    # A call's exact size takes a Python call, so it is worked out only where its tokens alone would qualify.
    least = TOKEN_BYTES * np.array([mark[0] for mark in marks], np.float64)
    chosen = []
    waste = occupied - RECORD_OVERHEAD * depths
    if (waste - least).clip(0).sum() < _IGNORED_WASTE:
        waste[:] = 0
    long = np.where(depths > _FREE_LINKS, (reads - _FREE_LINKS) * _BYTES_PER_LINK, 0)
    # What a rewrite would save, in bytes. It must be more than the call's size, which is at least `least`.
    worth = np.maximum(long, waste / (1 + _WASTE_RATIO))
    for at in np.flatnonzero(worth > least).tolist():
        state = calls[at].saved[1]
        if state and worth[at] > least[at] + calls[at].overhead + calls[at].detail_size(None, state):
            chosen.append(calls[at])
    return chosen


def records(calls: list[Call], limit: int) -> batching.Changes:
    """Whole records of what is durable of these calls, until they pass `limit` bytes."""
    lengths, states = [call.saved[0] for call in calls], [call.saved[1] for call in calls]
    whole = batching.changes(calls, [UNSAVED] * len(calls), lengths, cast(list[State], states))
    return whole.rows(0, int(np.cumsum(whole.sizes).searchsorted(limit)) + 1)
