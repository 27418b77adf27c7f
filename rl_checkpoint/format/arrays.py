"""NumPy helpers for data that is kept as one array per field, instead of one object per item.

Calls and records are kept that way throughout the core, so that a million of them cost no Python loop.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.codec import typed

Numbers = NDArray[np.int64]
Objects = NDArray[np.object_]
H = TypeVar("H", bound=Hashable)

_WIDTHS = {1: "<i1", 2: "<i2", 4: "<i4", 8: "<i8"}


def numbers(values: Any = ()) -> Numbers:
    """Returns the values as an int64 array."""
    return np.asarray(values, np.int64)


def objects(values: Iterable[Any]) -> Objects:
    """Returns a one-dimensional array of these objects. `np.array` would unpack those that are sequences."""
    return np.fromiter(values, object)


def repeated(value: object, times: int) -> Objects:
    """Returns an object array in which every entry is this same value."""
    values = np.empty(times, object)
    values.fill(value)
    return values


def compact(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the values for read-only use. If they are all equal, the result takes the memory of one."""
    is_uniform = len(values) > 1 and (values == values[:1]).all()
    return np.broadcast_to(values[:1].copy(), len(values)) if is_uniform else values


def lengths_of(values: Objects) -> Numbers:
    """Returns the `len` of each value."""
    listed = values.tolist()
    if not any(listed):
        return np.zeros(len(listed), np.int64)
    return np.fromiter(map(len, listed), np.int64, len(listed))


def used(indices: Numbers) -> list[int]:
    """Returns the distinct values among these non-negative indices, in rising order."""
    found: list[int] = np.flatnonzero(np.bincount(indices)).tolist()
    return found


def bounds_of(counts: Numbers) -> Numbers:
    """Returns the boundaries of slices of these lengths: slice `i` is `bounds[i]` to `bounds[i + 1]`."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=bounds[1:])
    return bounds


def distinct(values: Sequence[H], first: Sequence[H] = ()) -> tuple[list[H], Numbers]:
    """Deduplicates values.

    Returns:
        The distinct values, starting with those of `first`, and each given value's index in that list.
    """
    is_uniform = len(values) > 0 and values[0] is values[-1] and values.count(values[0]) == len(values)
    index_of = dict(zip(dict.fromkeys([*first, *(values[:1] if is_uniform else values)]), count()))
    if is_uniform:
        return list(index_of), np.full(len(values), index_of[values[0]])
    return list(index_of), np.fromiter(map(index_of.__getitem__, values), np.int64, len(values))


def pack_vector(values: Numbers) -> tuple[int, bytes]:
    """Encodes integers of -1 or more at the smallest width that fits. Returns the width and the bytes."""
    largest = int(values.max(initial=0))
    width = next(width for width in _WIDTHS if largest < 2 ** (8 * width - 1))
    return width, values.astype(_WIDTHS[width]).tobytes()


def unpack_vector(width: int, data: bytes) -> Numbers:
    """Decodes the result of `pack_vector`."""
    return np.frombuffer(typed(data, bytes), _WIDTHS[width]).astype(np.int64)
