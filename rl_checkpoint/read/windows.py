"""Reading a checkpoint that may be larger than memory.

Streaming spreads each call over many batches, so a reader that holds whole batches may come to hold
them all. This one takes a window of calls at a time, and holds only their records.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import REASONS, Table
from rl_checkpoint.format.records import RECORD_OVERHEAD, TOKEN_BYTES
from rl_checkpoint.read.calls import read_calls
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.prefixes import uses_of
from rl_checkpoint.sinks.base import place_of

_WINDOW_BYTES = 128 << 20
_OBJECTS = 4  # In memory, Python's objects for a record take about this many times its stored overhead.
_FIRST_RATIO = 64.0


class StoredCall(NamedTuple):
    """One call of a checkpoint, with what was acknowledged and what could be read."""

    call_id: str
    status: str
    """The ack's, or "damaged"."""
    reason: str | None
    acked: int
    prefix: Prefix | None
    problem: str | None


def calls_in(fetcher: Fetcher, table: Table) -> Iterator[StoredCall]:
    """Every call, in the table's order, verified as a restore verifies it."""
    # The table tells nothing of prompts, metadata and columns. So each window measures the ratio of its
    # true size to this estimate, and the next one is sized by that. The first assumes a high ratio.
    overheads = _OBJECTS * RECORD_OVERHEAD * (table.depths + 1.0)
    estimates = np.concatenate([[0], np.cumsum(TOKEN_BYTES * table.tokens.astype(float) + overheads)])
    start, ratio = 0, _FIRST_RATIO
    while start < len(table.call_ids):
        full = estimates[start] + _WINDOW_BYTES / ratio
        stop = max(start + 1, int(np.searchsorted(estimates, full, "right")) - 1)
        window, size = table.take(np.arange(start, stop)), overheads[start:stop].sum()
        for rows, calls, problems in read_calls(fetcher, window, Freshness(), uses_of(window), narrow=True):
            prefixes = calls.prefixes(place_of(fetcher.sink))
            size += calls.chains.sizes.sum()
            for row in rows:
                call_id, reason = window.call_ids[row], REASONS[window.reasons[row]]
                acked, problem = "behind" if reason else "saved", problems.get(call_id)
                status = "failed" if not window.depths[row] else "damaged" if problem else acked
                tokens = int(window.tokens[row])
                yield StoredCall(call_id, status, reason, tokens, prefixes.get(call_id), problem)
        start, ratio = stop, max(1.0, ratio / 8, size / (estimates[stop] - estimates[start]))
