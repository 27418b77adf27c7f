"""Load balancing: decides which capture gets each restored or recovered call. `handover.py` uses it.

A call's work is the number of tokens that it may still generate, and a capture's load is the sum over its
calls. Calls are given as rows of an array.
"""

import heapq
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.arrays import Numbers
from rl_checkpoint.format.receipt import NO_LIMIT

_SMALL_SHARE = 1 / 16
"""A call counts as small if its work is at most this share of a balanced load."""


def assign(remaining: Numbers, held: Sequence[Numbers]) -> list[NDArray[np.intp]]:
    """Returns the rows of `remaining` that each capture gets.

    `remaining` has the work of each new call, and `held` has, for each capture, that of its present calls.
    Loads end up within one call of each other, unless they began further apart. Neighbouring rows stay
    together, because they share batches, and a capture reads the whole of each batch that it needs.
    """
    if len(held) == 1:
        return [np.arange(len(remaining))]
    typical = _typical_work(remaining, held)

    def work_of(values: Numbers) -> NDArray[np.float64]:
        # The small constant spreads finished calls too, since they still take memory.
        return np.where(values == NO_LIMIT, typical, values) + 1e-3

    work = work_of(remaining)
    loads = [float(work_of(values).sum()) for values in held]
    owners = np.zeros(len(work), np.intp)
    level = _balanced_load(loads, float(work.sum()))
    small = work <= _SMALL_SHARE * level
    _assign_largest_first(np.flatnonzero(~small), work, loads, owners)

    # The small calls are handed out in runs of neighbours, which fill each capture up to the balanced load.
    rows = np.flatnonzero(small)
    ends = np.concatenate([[0], np.cumsum(work[rows])])
    level = _balanced_load(loads, float(ends[-1]))
    start = 0
    for capture, load in enumerate(loads):
        stop = max(start, int(np.searchsorted(ends, ends[start] + level - load, "right")) - 1)
        owners[rows[start:stop]] = capture
        loads[capture] += ends[stop] - ends[start]
        start = stop
    _assign_largest_first(rows[start:], work, loads, owners)
    counts = np.bincount(owners, minlength=len(held))
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(counts)[:-1])


def assign_groups(
    remaining: Numbers, groups: Sequence[Hashable], held: Sequence[Numbers]
) -> list[NDArray[np.intp]]:
    """Works like `assign`, but gives all rows with the same value in `groups` to one capture."""
    group_numbers: dict[Hashable, int] = {}
    group_of = np.array([group_numbers.setdefault(group, len(group_numbers)) for group in groups], np.intp)
    typical = int(_typical_work(remaining, held))
    totals = np.bincount(group_of, np.where(remaining == NO_LIMIT, typical, remaining)).astype(np.int64)
    held = [np.where(values == NO_LIMIT, typical, values) for values in held]
    return [np.flatnonzero(np.isin(group_of, assigned)) for assigned in assign(totals, held)]


def _typical_work(remaining: Numbers, held: Sequence[Numbers]) -> float:
    """Estimates the work of a call that has no token limit, as the mean over the calls that have one."""
    everything = np.concatenate([remaining, *held])
    return float(everything[everything > 0].mean()) if (everything > 0).any() else 1.0


def _balanced_load(loads: list[float], work: float) -> float:
    """Returns the load that the least busy captures would end with if the work could be divided freely."""
    return float(((np.cumsum(sorted(loads)) + work) / np.arange(1, len(loads) + 1)).min())


def _assign_largest_first(
    rows: NDArray[np.intp], work: NDArray[np.float64], loads: list[float], owners: NDArray[np.intp]
) -> None:
    """Gives each row to the least busy capture, largest first. It updates `loads` and `owners` in place."""
    heap = sorted((load, capture) for capture, load in enumerate(loads))
    for row in rows[np.argsort(-work[rows], kind="stable")].tolist():
        capture = heap[0][1]
        owners[row] = capture
        loads[capture] += work[row]
        heapq.heapreplace(heap, (loads[capture], capture))
