"""The step log: it takes one token for each of many calls in a few array operations.

Each call that is stepped has a *lane*, a row of a shared array, where its newest tokens wait until
they are *drained* into the call's own buffers.

Invariant: whoever wants such a call's buffers first calls `drain` or `leave`. Tokens enter a lane by one
assignment to `_lengths`, and leave it by one to `_drained`, so an interrupt neither loses nor doubles any.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.call import Call

_DEPTH = 64
Lanes = NDArray[np.intp]


class StepLog:
    """The lanes of one capture. Use it under the call table's lock."""

    def __init__(self) -> None:
        # Lane 0 stands for "no lane". It has no room, so nothing is ever ready for it.
        self._lanes: dict[str, int] = {}
        self._calls: dict[int, Call] = {}
        self._free: list[int] = []
        self._ids = np.zeros((1, _DEPTH), np.uint32)
        self._logprobs = np.zeros((1, _DEPTH), np.float32)
        self._drained = np.zeros(1, np.int64)
        self._lengths = np.zeros(1, np.int64)
        self._limits = np.zeros(1, np.int64)
        self._versions = np.zeros(1, np.int64)

    def lanes(self, call_ids: Sequence[str]) -> Lanes:
        return np.fromiter(map(self._lanes.get, call_ids, repeat(0)), np.intp, len(call_ids))

    def ready(self, lanes: Lanes, version: int | None) -> NDArray[np.bool_]:
        """Which of these lanes can take a token of this version."""
        ready: NDArray[np.bool_] = self._lengths[lanes] < self._limits[lanes]
        if version is not None:
            ready &= self._versions[lanes] == version
        return ready

    def add(self, lanes: Lanes, ids: NDArray[np.uint32], logprobs: NDArray[np.float32]) -> None:
        """One token for each of these lanes, which are ready and distinct."""
        lengths = self._lengths[lanes]
        places = lengths - self._drained[lanes]
        if places.max(initial=0) == _DEPTH:
            self.drain()
            places[:] = 0
        places += lanes * _DEPTH
        self._ids.reshape(-1)[places] = ids
        self._logprobs.reshape(-1)[places] = logprobs
        self._lengths[lanes] = lengths + 1

    def lengths(self, lanes: Lanes) -> NDArray[np.int64]:
        return self._lengths[lanes]

    def undo(self, lanes: Lanes, lengths: NDArray[np.int64]) -> None:
        """Take back the last `add`, given the lengths from before it."""
        self._lengths[lanes] = lengths

    def join(self, call: Call) -> None:
        """Give a lane to a call that has none."""
        if not self._free:
            self._grow()
        lane = self._free.pop()
        self._drained[lane] = self._lengths[lane] = len(call.ids)
        self._limits[lane], self._versions[lane] = call.plain_until, call.version
        call.plain_until = -1
        self._calls[lane] = call
        self._lanes[call.call_id] = lane

    def leave(self, call: Call) -> None:
        lane = self._lanes.get(call.call_id)
        if lane:
            self._drain(np.array([lane]))
            del self._lanes[call.call_id], self._calls[lane]
            self._free.append(lane)
            call.refresh()

    def drain(self) -> None:
        """Move every waiting token into its call's buffers."""
        self._drain(np.flatnonzero(self._lengths != self._drained))

    def _drain(self, lanes: Lanes) -> None:
        ids, logprobs = self._ids.data.cast("B"), self._logprobs.data.cast("B")
        drained, lengths = self._drained[lanes], self._lengths[lanes]
        starts = lanes * (4 * _DEPTH)
        ends = starts + 4 * (lengths - drained)
        for lane, had, start, end in zip(
            lanes.tolist(), drained.tolist(), starts.tolist(), ends.tolist(), strict=True
        ):
            call = self._calls[lane]
            if len(call.ids) != had:  # An interrupted drain came this far.
                del call.logprobs[had:], call.ids[had:]
            call.ids.frombytes(ids[start:end])
            call.logprobs.frombytes(logprobs[start:end])
        self._drained[lanes] = lengths

    def _grow(self) -> None:
        size = len(self._versions)
        names = ("_ids", "_logprobs", "_drained", "_lengths", "_limits", "_versions")
        vars(self).update({name: _doubled(getattr(self, name)) for name in names})
        self._free += reversed(range(size, 2 * size))


def _doubled(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values, np.zeros_like(values)])
