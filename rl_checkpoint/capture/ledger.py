"""Which durable batches hold which calls.

Invariant: a batch is entered before any mark names it, and stays until no mark that is in use does.

A call's chain is a byte string with one link for each record: the batch's number here, and the
record's size. So the chains of all calls become one array with a single join.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.batching import Changes
from rl_checkpoint.capture.call import UNSAVED, Call, Mark, standing
from rl_checkpoint.format.prefix import Stored
from rl_checkpoint.format.receipt import Numbers, numbers

_LINK = struct.Struct("<If")
_LINKS = np.dtype([("batch", "<u4"), ("size", "<f4")])


class Links(NamedTuple):
    """The chains of some calls, one after another."""

    depths: Numbers
    batches: Numbers
    """Places in the ledger, in its order."""
    sizes: NDArray[np.float32]


class Ledger:
    """The durable batches that a capture needs. It alone moves the calls' marks."""

    def __init__(self) -> None:
        self.batches: dict[int, Stored] = {}
        self.inherited: dict[str, int] = {}
        self.shares: dict[str, float] = {}
        """For each inherited batch, the bytes of our records, plus our share of those that nobody needs."""
        self._next = 0

    def _enter(self, stored: Stored) -> int:
        number = self._next
        self._next += 1
        self.batches[number] = stored
        return number

    def landed(self, stored: Stored, sequence: int, records: Changes) -> int:
        """Move the marks of a batch that is now durable, and return how many tokens that has added.

        Puts can land out of order. A record is passed over if a later put has already moved its call's mark.
        """
        number, key, link, added = self._enter(stored), stored.key, _LINK.pack, 0
        for call, mark, length, state, size in zip(*records[:4], records.sizes.tolist(), strict=True):
            if sequence > call.saved[4]:
                added += length - call.saved[0]
                call.saved = (length, state, mark[2] + link(number, size), key, sequence)
                call.fallback, heir = UNSAVED, call.successor
                while heir and heir.saved is UNSAVED:  # It was rewound while this put was under way.
                    heir.fallback, heir = call.saved, heir.successor
        return added

    def inherit(self, call: Call, batches: Sequence[Stored], sizes: Sequence[int]) -> None:
        """Mark a resumed call as durable in the records that it was read from."""
        for stored, size in zip(batches, sizes, strict=True):
            if stored.key not in self.inherited:
                self.inherited[stored.key] = self._enter(stored)
            self.shares[stored.key] = self.shares.get(stored.key, 0) + size / stored.alive
        chain = b"".join(map(_LINK.pack, [self.inherited[stored.key] for stored in batches], sizes))
        call.saved = (len(call.ids), call.state, chain, batches[-1].key, -1)

    def forget(self, calls: Sequence[Call], lost_keys: Iterable[str]) -> None:
        """Have every call that needs one of these batches written whole again."""
        lost = set(lost_keys)
        is_lost = np.array([stored.key in lost for stored in self.batches.values()], np.bool_)
        links = self.links(standing(calls))
        for at in np.repeat(np.arange(len(calls)), links.depths)[is_lost[links.batches]].tolist():
            calls[at].saved = calls[at].fallback = UNSAVED
            calls[at].carried = True

    def links(self, marks: Sequence[Mark]) -> Links:
        chains = [mark[2] for mark in marks]
        links = np.frombuffer(b"".join(chains), _LINKS)
        depths = np.fromiter(map(len, chains), np.int64, len(chains)) // _LINK.size
        return Links(depths, np.searchsorted(numbers(list(self.batches)), links["batch"]), links["size"])

    def prune(self, marks: Sequence[Mark]) -> None:
        """Drop the batches that none of these marks names."""
        used = np.bincount(self.links(marks).batches, minlength=len(self.batches))
        if not used.all():
            kept = {
                number: stored
                for (number, stored), uses in zip(self.batches.items(), used, strict=True)
                if uses
            }
            self.inherited = {key: number for key, number in self.inherited.items() if number in kept}
            self.shares = {key: self.shares[key] for key in self.inherited}
            self.batches = kept
