"""From a snapshot to batches: what changed, how it is grouped, and its records.

A cut has a few microseconds for each call, so the records are kept in columns.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from operator import is_not
from typing import NamedTuple

import numpy as np

from rl_checkpoint.capture.call import Call, Mark, State
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format.batch import TOKEN_BYTES, Draft
from rl_checkpoint.format.receipt import Numbers, numbers

_BATCH_OVERHEAD = 320


class Changes(NamedTuple):
    """The records that are to be written. Each takes a call from its mark to a length and a state."""

    calls: Sequence[Call]
    marks: Sequence[Mark]
    lengths: Sequence[int]
    states: Sequence[State]
    new_tokens: Numbers
    tokens: Numbers
    """The same, with the prompts."""
    sizes: Numbers
    """In bytes, at most."""

    def rows(self, start: int, stop: int) -> "Changes":
        return Changes._make(column[start:stop] for column in self)

    def take(self, rows: list[int]) -> "Changes":
        return Changes._make(
            column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
            for column in self
        )


def changes(
    calls: Sequence[Call], marks: Sequence[Mark], lengths: Sequence[int], states: Sequence[State]
) -> Changes:
    """A record for each call that has changed since its mark."""
    new_tokens = numbers(lengths) - numbers([mark[0] for mark in marks])
    tokens, sizes = new_tokens.copy(), TOKEN_BYTES * new_tokens + numbers([call.overhead for call in calls])
    sinces = [mark[1] for mark in marks]
    rows = list(compress(range(len(calls)), map(is_not, sinces, states)))
    sizes[rows] += numbers([calls[row].detail_size(sinces[row], states[row]) for row in rows])
    tokens[rows] += numbers([0 if sinces[row] else len(calls[row].head.prompt) // 4 for row in rows])
    changed = new_tokens > 0
    changed[rows] = True
    keep = changed.tolist()
    return Changes(
        list(compress(calls, keep)),
        list(compress(marks, keep)),
        list(compress(lengths, keep)),
        list(compress(states, keep)),
        new_tokens[changed],
        tokens[changed],
        sizes[changed],
    )


def batches(records: Changes, config: SaveConfig) -> Iterator[Changes]:
    """Close a batch before a record that would take it past a limit, and on reaching one."""
    limits = [
        (np.concatenate([[0], np.cumsum(amounts)]), limit)
        for amounts, limit in (
            (records.tokens, config.batch_max_tokens),
            (records.sizes, config.batch_max_bytes - _BATCH_OVERHEAD),
        )
    ]
    start = 0
    while start < len(records.calls):
        stop = min(start + config.batch_size, len(records.calls))
        for totals, limit in limits:
            full = totals[start] + limit
            if totals[stop] >= full:
                reached = int(totals.searchsorted(full))
                stop = max(start + 1, reached - bool(totals[reached] > full))
        yield records.rows(start, stop)
        start = stop


def draft(records: Changes) -> Draft:
    calls, marks, _, states = records[:4]
    starts, sinces, _, parents, _ = zip(*marks, strict=True)
    changed = list(compress(range(len(calls)), map(is_not, sinces, states)))
    return Draft(
        [call.call_id for call in calls],
        list(parents),
        list(starts),
        records.new_tokens.tolist(),
        [call.ids for call in calls],
        [call.logprobs for call in calls],
        {row: calls[row].detail(sinces[row], states[row]) for row in changed},
        {
            row: states[row].context
            for row in changed
            if states[row].context != (sinces[row].context if sinces[row] else 0)
        },
    )
