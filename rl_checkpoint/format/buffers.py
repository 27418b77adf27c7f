"""Large buffers. Page faults cost more than copying, so they come from NumPy, which asks for huge pages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.codec import Bytes

_BLOCK_BYTES = 16 * 2**20


def blank(nbytes: int) -> memoryview:
    return np.empty(nbytes, np.uint8).data


class Arena:
    """Joins pieces into read-only arrays that lie side by side. An array keeps its whole block alive."""

    def __init__(self, expected_bytes: int) -> None:
        self._expected = expected_bytes
        self._open(0)

    def _open(self, nbytes: int) -> None:
        self._block, self._used = blank(nbytes), 0
        self._ids = np.frombuffer(self._block.toreadonly(), np.uint32)
        self._logprobs = self._ids.view(np.float32)

    def join(
        self, ids: Sequence[Bytes], logprobs: Sequence[Bytes], count: int
    ) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
        """Each list of pieces holds `count` values of four bytes."""
        if self._used + 8 * count > len(self._block):
            self._open(max(8 * count, min(self._expected, _BLOCK_BYTES)))
        block, at = self._block, self._used
        first = at // 4
        for piece in (*ids, *logprobs):
            start, at = at, at + len(piece)
            block[start:at] = piece
        self._used, self._expected = at, self._expected - 8 * count
        return self._ids[first : first + count], self._logprobs[first + count : at // 4]
