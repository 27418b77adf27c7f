"""Sharing calls out among captures."""

import heapq
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.columns import Numbers
from rl_checkpoint.format.receipt import NO_LIMIT

_SMALL = 1 / 16


def assign(remaining: Numbers, held: Sequence[Numbers]) -> list[NDArray[np.intp]]:
    """For each capture, the rows that it gets, given what remains of the calls that it holds already.

    Loads end up within one call of each other, unless they began further apart. Neighbours stay
    together, because they share batches, and a capture reads the whole of each batch that it needs.
    """
    if len(held) == 1:
        return [np.arange(len(remaining))]
    typical = _typical(remaining, held)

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


def assign_groups(
    remaining: Numbers, groups: Sequence[Hashable], held: Sequence[Numbers]
) -> list[NDArray[np.intp]]:
    """As `assign`, but the rows of one group all go to one capture."""
    places: dict[Hashable, int] = {}
    group_of = np.array([places.setdefault(group, len(places)) for group in groups], np.intp)
    typical = int(_typical(remaining, held))
    totals = np.bincount(group_of, np.where(remaining == NO_LIMIT, typical, remaining)).astype(np.int64)
    held = [np.where(values == NO_LIMIT, typical, values) for values in held]
    return [np.flatnonzero(np.isin(group_of, its)) for its in assign(totals, held)]


def _typical(remaining: Numbers, held: Sequence[Numbers]) -> float:
    """The work that a call without a limit is taken to need."""
    everything = np.concatenate([remaining, *held])
    return float(everything[everything > 0].mean()) if (everything > 0).any() else 1.0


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
