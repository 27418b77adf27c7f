"""Load balancing: chooses one of the upstream servers that could take a request.

A request goes to the server that has the start of its prompt in its prefix cache, unless that server is much
busier than the others. Otherwise it goes to a server with the fewest requests. Each replica's `Upstreams` has
one `LoadBalancer`. A server is named by its `root`, which is its base URL.
"""

import itertools
from collections import Counter

import numpy as np

_TABLE_SLOTS = 2**18
_TEMPLATE_TAIL_TOKENS = 4
"""A chat template may render the last few tokens of a turn differently once a later turn follows. So a
sequence is also remembered without this many of its last tokens."""
_SHORT_SEQUENCE_TOKENS = 64
"""A sequence up to this length is remembered only in full."""
_TOLERATED_EXTRA_LOAD = 8
"""A request gives up its prefix cache once that server has twice the least load and this much more."""


class PrefixAffinity:
    """Remembers which server served an earlier turn of a prompt, and so has that turn in its prefix cache.

    It is a hash table of fixed size, from a token sequence to a server's number. A new entry overwrites any
    old one in its slot. A wrong or lost entry only costs a prefill.
    """

    def __init__(self) -> None:
        self._hashes = np.zeros(_TABLE_SLOTS, np.uint64)
        self._servers = np.zeros(_TABLE_SLOTS, np.int32)
        self._position_factors = np.zeros(0, np.uint64)

    def find(self, ids: np.ndarray) -> int | None:
        """Returns the server of the longest remembered sequence that `ids` begin with, or None."""
        hashes = self._prefix_hashes(ids)
        slots = hashes % np.uint64(_TABLE_SLOTS)
        known = slots[self._hashes[slots] == hashes]
        return int(self._servers[known[-1]]) if len(known) else None

    def remember(self, ids: np.ndarray, server: int) -> None:
        """Records that the server with this number has `ids` in its cache."""
        tail = _TEMPLATE_TAIL_TOKENS if len(ids) > _SHORT_SEQUENCE_TOKENS else 0
        hashes = self._prefix_hashes(ids)[[-1, -1 - tail]]
        slots = hashes % np.uint64(_TABLE_SLOTS)
        self._hashes[slots] = hashes
        self._servers[slots] = server

    def _prefix_hashes(self, ids: np.ndarray) -> np.ndarray:
        """Hashes every prefix at once, as a running sum of each id times a random factor for its position."""
        if len(ids) > len(self._position_factors):
            self._position_factors = np.random.PCG64(0).random_raw(2 * len(ids))
        return np.cumsum((ids.astype(np.uint64) + np.uint64(1)) * self._position_factors[: len(ids)])


class LoadBalancer:
    """Chooses a server for each request of one replica.

    Attributes:
        load: The number of running requests on each server. The owner keeps it up to date.
    """

    def __init__(self) -> None:
        self.load: Counter[str] = Counter()
        self._affinity = PrefixAffinity()
        self._server_numbers: dict[str, int] = {}
        self._round_robin = itertools.count()

    def remember_prefix(self, ids: np.ndarray, root: str) -> None:
        """Sends later prompts that begin with `ids` to the server `root`."""
        number = self._server_numbers.setdefault(root, len(self._server_numbers))
        self._affinity.remember(ids, number)

    def choose(self, roots: list[str], prompt_ids: np.ndarray | None) -> str:
        """Returns the one of `roots` that should get a request with this prompt."""
        least_load = min(self.load[root] for root in roots)
        least_loaded = [root for root in roots if self.load[root] == least_load]
        if prompt_ids is None:
            # Such a request does not advance the round robin, or the generations would be spread unevenly.
            return least_loaded[0]
        cached_on = self._affinity.find(prompt_ids)
        root = next((root for root in roots if self._server_numbers.get(root, -1) == cached_on), None)
        if root is None or self.load[root] >= 2 * least_load + _TOLERATED_EXTRA_LOAD:
            root = least_loaded[next(self._round_robin) % len(least_loaded)]
        self.remember_prefix(prompt_ids, root)
        return root
