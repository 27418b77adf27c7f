"""Keeps a replay from giving the same answer twice, once from the store and once newly drawn.

Say that the store has an answer that was drawn with seed 7:

1. The job starts over, and asks for that prompt with seed 3. Replay gives it the stored answer.
2. The job then asks for the same prompt with seed 7. No stored call is left, so a new one begins.
3. On a server whose seeds are reproducible, seed 7 would draw the very answer that step 1 has given.

We say that seed 7 was *lent* in step 1. `CallIndex` looks here whenever it begins a call, and draws with a
derived seed in the place of a lent one.
"""

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.gateway.entries import Rows, is_among


class LentSeeds:
    """The set of lent seeds. Each is held together with its call's key, as the hash that `pair_of` gives.

    A seed is added as soon as its call becomes replayable, so that it is stored before replay can lend it. It
    is discarded if the call goes to a request with that same seed, or is dropped without being replayed.
    """

    def __init__(self, pairs: NDArray[np.uint64]) -> None:
        self._arrays: tuple[NDArray[np.uint64], NDArray[np.int32]]
        """The sorted pairs, and a stamp for each: higher if it was added later, and 0 if it was discarded.

        A save reads both arrays from another thread, so they are replaced together.
        """
        self._replace(np.zeros(0, np.uint64), np.zeros(0, np.int32), pairs)

    def _replace(self, old: NDArray[np.uint64], stamps: NDArray[np.int32], new: NDArray[np.uint64]) -> None:
        """Makes the set the `old` pairs with their `stamps`, and the `new` ones with a higher stamp."""
        pairs, first = np.unique(np.concatenate([new, old]), return_index=True)
        new_stamps = np.full(len(new), stamps.max(initial=0) + 1, np.int32)
        self._arrays = pairs, np.concatenate([new_stamps, stamps])[first]

    def _positions(self, wanted: NDArray[np.uint64]) -> Rows:
        """The positions in the arrays of those of the wanted pairs that are there."""
        pairs, _ = self._arrays
        return np.searchsorted(pairs, wanted[is_among(wanted, pairs)])

    def __contains__(self, pair: int) -> bool:
        _, stamps = self._arrays
        return bool(stamps[self._positions(np.array([pair], np.uint64))].any())

    def add(self, new: NDArray[np.uint64], limit: int) -> None:
        """Adds these pairs, and keeps the newest `limit` of the others. A 0, for no seed, is skipped."""
        pairs, stamps = self._arrays
        new = new[new > 0]
        if len(new) == 1 and len(positions := self._positions(new)):
            stamps[positions] = stamps.max() + 1  # One call that comes back must not cost a sort of them all.
        elif len(new):
            kept = np.argsort(stamps, kind="stable")[-limit:]
            kept = kept[stamps[kept] > 0]
            self._replace(pairs[kept], stamps[kept], new)

    def discard(self, pairs: NDArray[np.uint64]) -> None:
        """Removes those of these pairs that are in the set."""
        _, stamps = self._arrays
        stamps[self._positions(pairs)] = 0

    def to_stored(self) -> NDArray[np.uint64]:
        """The pairs in the set, as the constructor takes them. It may be called from any thread."""
        pairs, stamps = self._arrays
        return pairs[stamps > 0]
