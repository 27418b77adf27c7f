"""Sharing calls out among captures."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.receipt import NO_LIMIT, Numbers

_SMALL = 1 / 16


def assign(remaining: Numbers, held: Sequence[Numbers]) -> list[NDArray[np.intp]]:
    """For each capture, the rows that it gets, given what remains of the calls that it holds already.

    Loads end up within one call of each other, unless they began further apart. Neighbours stay
    together, because they share batches, and a capture reads the whole of each batch that it needs.
    """
    everything = np.concatenate([remaining, *held])
    typical = everything[everything > 0].mean() if (everything > 0).any() else 1.0

    def work_of(values: Numbers) -> NDArray[np.float64]:
        return np.where(values == NO_LIMIT, typical, values) + 1e-3  # A finished call still takes room.

    work = work_of(remaining)
    loads = [float(work_of(values).sum()) for values in held]
    owners = np.zeros(len(work), np.intp)
    level = _level(loads, float(work.sum()))
    small = work <= _SMALL * level
    _greedily(np.flatnonzero(~small), work, loads, owners)

    rows = np.flatnonzero(small)
    ends = np.concatenate([[0], np.cumsum(work[rows])])
    level, start = _level(loads, float(ends[-1])), 0
    for capture, load in enumerate(loads):
        stop = max(start, int(np.searchsorted(ends, ends[start] + level - load, "right")) - 1)
        owners[rows[start:stop]] = capture
        loads[capture] += ends[stop] - ends[start]
        start = stop
    _greedily(rows[start:], work, loads, owners)
    return np.split(
        np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=len(held)))[:-1]
    )


def _level(loads: list[float], work: float) -> float:
    """The load that the least busy captures would end with if the work could be divided freely."""
    return float(((np.cumsum(sorted(loads)) + work) / np.arange(1, len(loads) + 1)).min())


def _greedily(
    rows: NDArray[np.intp], work: NDArray[np.float64], loads: list[float], owners: NDArray[np.intp]
) -> None:
    heap = sorted((load, capture) for capture, load in enumerate(loads))
    for row in rows[np.argsort(-work[rows], kind="stable")].tolist():
        capture = heap[0][1]
        owners[row] = capture
        loads[capture] += work[row]
        heapq.heapreplace(heap, (loads[capture], capture))
