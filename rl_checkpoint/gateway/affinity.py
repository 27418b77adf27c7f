"""Finds the upstream that served an earlier turn of a prompt, and so has that turn in its prefix cache."""

import numpy as np

_SLOTS = 2**18
_TEMPLATE_TAIL, _SHORT = 4, 64
"""A chat template may write the last few tokens of a turn otherwise once it is history."""


class Affinity:
    """A table of fixed size from a sequence's hash to an upstream. A wrong or lost entry costs a prefill."""

    def __init__(self) -> None:
        self._hashes = np.zeros(_SLOTS, np.uint64)
        self._homes = np.zeros(_SLOTS, np.int32)
        self._factors = np.zeros(0, np.uint64)

    def _prefix_hashes(self, ids: np.ndarray) -> np.ndarray:
        """The hash of every prefix at once: a running sum of the ids, each times a factor of its position."""
        if len(ids) > len(self._factors):
            self._factors = np.random.PCG64(0).random_raw(2 * len(ids))
        return np.cumsum((ids.astype(np.uint64) + np.uint64(1)) * self._factors[: len(ids)])

    def find(self, ids: np.ndarray) -> int | None:
        """The upstream of the longest known sequence that `ids` begin with."""
        hashes = self._prefix_hashes(ids)
        slots = hashes % np.uint64(_SLOTS)
        known = slots[self._hashes[slots] == hashes]
        return int(self._homes[known[-1]]) if len(known) else None

    def note(self, ids: np.ndarray, upstream: int) -> None:
        hashes = self._prefix_hashes(ids)[[-1, -1 - _TEMPLATE_TAIL * (len(ids) > _SHORT)]]
        slots = hashes % np.uint64(_SLOTS)
        self._hashes[slots], self._homes[slots] = hashes, upstream
