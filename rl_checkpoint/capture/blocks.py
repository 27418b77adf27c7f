"""The items with which restored calls came. They stay where the restore put them, and never change."""

from collections.abc import Sequence

import numpy as np

from rl_checkpoint.format.columns import Numbers, bounds_of

_KEPT_BYTES = 2**16
"""A block of this size is not worth compacting."""


class Block:
    """Stretches of items, end to end in each of some parallel buffers. A stretch's index is its *place*.

    `read` needs no lock, since it takes the buffers and their bounds in one statement.
    """

    __slots__ = ("_contents", "_is_open", "_open_items", "_width")

    def __init__(self, planes: Sequence[memoryview], bounds: Numbers, width: int) -> None:
        self._contents, self._width = (planes, bounds), width
        self._is_open, self._open_items = np.ones(len(bounds) - 1, np.bool_), int(bounds[-1])

    def read(self, place: int, start: int, end: int, plane: int) -> memoryview:
        planes, bounds = self._contents
        first = bounds.item(place)
        return planes[plane][(first + start) * self._width : (first + end) * self._width]

    def close(self, place: int) -> None:
        """Once most are closed, the others move to a smaller block, so that a straggler holds little."""
        planes, bounds = self._contents
        self._is_open[place] = False
        self._open_items -= bounds.item(place + 1) - bounds.item(place)
        if len(planes[0]) > max(_KEPT_BYTES, 4 * self._open_items * self._width):
            starts, ends = bounds[:-1][self._is_open] * self._width, bounds[1:][self._is_open] * self._width
            stretches = list(map(slice, starts.tolist(), ends.tolist()))
            planes = [memoryview(b"".join([plane[stretch] for stretch in stretches])) for plane in planes]
            self._contents = planes, bounds_of(np.diff(bounds) * self._is_open)
