"""Chooses among the upstreams that could take a request: the one that has its prefix, or else the idlest."""

import itertools
from collections import Counter

import numpy as np

_SLOTS = 2**18
_TEMPLATE_TAIL, _SHORT = 4, 64
"""A chat template may write the last few tokens of a turn otherwise once it is history."""
_SPARE_LOAD = 8
"""A request leaves its prefix cache once that upstream has twice the least load, and this many more."""


class Affinity:
    """Finds the upstream that served an earlier turn of a prompt, and so has that turn in its prefix cache.

    It is a table of fixed size from a sequence's hash to an upstream. A wrong or lost entry costs a prefill.
    """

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


class Balancer:
    """Keep `load` up to date: it has the requests that are under way on each upstream."""

    def __init__(self) -> None:
        self.load: Counter[str] = Counter()
        self._affinity = Affinity()
        self._numbers: dict[str, int] = {}
        self._turns = itertools.count()

    def note(self, ids: np.ndarray, root: str) -> None:
        """The next turn of these ids should go to `root`."""
        self._affinity.note(ids, self._numbers.setdefault(root, len(self._numbers)))

    def choose(self, roots: list[str], ids: np.ndarray | None) -> str:
        """A request that names no prompt takes no turn, so that it does not upset those of the others."""
        least = min(self.load[root] for root in roots)
        idlest = [root for root in roots if self.load[root] == least]
        if ids is None:
            return idlest[0]
        home = self._affinity.find(ids)
        root = next((root for root in roots if self._numbers.get(root, -1) == home), None)
        if root is None or self.load[root] >= 2 * least + _SPARE_LOAD:
            root = idlest[next(self._turns) % len(idlest)]
        self.note(ids, root)
        return root
