"""Helpers for values that are kept as one array a field, and not as one object each."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.receipt import Numbers

Objects = NDArray[np.object_]
H = TypeVar("H", bound=Hashable)


def objects(values: Iterable[Any]) -> Objects:
    """An array of these very values. `np.array` would look inside those that are sequences."""
    return np.fromiter(values, object)


def repeated(value: object, times: int) -> Objects:
    values = np.empty(times, object)
    values.fill(value)
    return values


def lengths_of(values: Objects) -> Numbers:
    listed = values.tolist()
    if not any(listed):
        return np.zeros(len(listed), np.int64)
    return np.fromiter(map(len, listed), np.int64, len(listed))


def bounds_of(counts: Numbers) -> Numbers:
    """With stretches of these lengths laid end to end, stretch `i` goes from entry `i` to entry `i + 1`."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=bounds[1:])
    return bounds


def distinct(values: Sequence[H], first: Sequence[H] = ()) -> tuple[list[H], Numbers]:
    """`first` and then each other value once, and the place in that list of each of the values."""
    places = dict(zip(dict.fromkeys([*first, *values]), count()))
    if len(places) == 1:
        return list(places), np.zeros(len(values), np.int64)
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))
