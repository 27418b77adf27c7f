"""Helpers for values that are kept as one array a field, and not as one object each."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Objects = NDArray[np.object_]
H = TypeVar("H", bound=Hashable)


def objects(values: Iterable[Any]) -> Objects:
    """An array of these very values. `np.array` would look inside those that are sequences."""
    return np.fromiter(values, object)


def repeated(value: object, times: int) -> Objects:
    values = np.empty(times, object)
    values.fill(value)
    return values


def compact(values: NDArray[Any]) -> NDArray[Any]:
    """The same values, to be kept and only read. If they are all equal, they take the memory of one."""
    is_uniform = len(values) > 1 and (values == values[:1]).all()
    return np.broadcast_to(values[:1].copy(), len(values)) if is_uniform else values


def lengths_of(values: Objects) -> Numbers:
    listed = values.tolist()
    if not any(listed):
        return np.zeros(len(listed), np.int64)
    return np.fromiter(map(len, listed), np.int64, len(listed))


def used(places: Numbers) -> list[int]:
    """Each of these places in a list once, in rising order."""
    found: list[int] = np.flatnonzero(np.bincount(places)).tolist()
    return found


def bounds_of(counts: Numbers) -> Numbers:
    """With stretches of these lengths laid end to end, stretch `i` goes from entry `i` to entry `i + 1`."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=bounds[1:])
    return bounds


def distinct(values: Sequence[H], first: Sequence[H] = ()) -> tuple[list[H], Numbers]:
    """`first` and then each other value once, and the place in that list of each of the values."""
    is_uniform = len(values) > 0 and values[0] is values[-1] and values.count(values[0]) == len(values)
    places = dict(zip(dict.fromkeys([*first, *(values[:1] if is_uniform else values)]), count()))
    if is_uniform:
        return list(places), np.full(len(values), places[values[0]])
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))
