"""The calls that a trainer reports, in a form that stays small when a step has a million of them.

The log of steps has a list of names for each report. The gateway puts all of a report's calls into one such
name, as compressed numbers. Layouts 2 and 3 have `ID@VERSION` for each call.
"""

import base64
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from rl_checkpoint.gateway import packs
from rl_checkpoint.gateway.entries import EntryTable, Mask, Rows, parsed

Numbers = NDArray[np.uint64]


class Trained(NamedTuple):
    """A call that was cut and went on has other tokens and the same number. Its version tells it apart."""

    numbers: Numbers
    versions: Numbers
    """One more than that of each call's last token, or 0 if the gateway does not have it."""

    @classmethod
    def of_rows(cls, table: EntryTable, rows: Rows) -> Self:
        versions = np.where(table["tokens"][rows] > 0, table["newest"][rows] + 1, 0)
        return cls(table["number"][rows], versions.astype(np.uint64))

    @classmethod
    def of_ids(cls, table: EntryTable, call_ids: list[str], last_number: int) -> Self:
        """An id that this store has never given out gets a number that no call will have."""
        numbers = np.array(list(map(_number_of, call_ids)), np.uint64)
        rows, versions = table.find(call_ids), np.zeros(len(call_ids), np.uint64)
        versions[rows >= 0] = cls.of_rows(table, rows[rows >= 0]).versions
        is_foreign = (rows != table.places(numbers)) | (numbers > np.uint64(last_number))
        for at in np.flatnonzero(is_foreign).tolist():
            numbers[at] = _hash_of(call_ids[at])
        return cls(numbers, versions)

    @classmethod
    def of_names(cls, names: Iterable[str]) -> Self:
        parts, old = [], []
        for name in names:
            if "@" in name:
                call_id, _, version = name.rpartition("@")
                old.append((_number_of(call_id), int(version) + 1 if version.isdecimal() else 0))
            else:
                steps = packs.decompressed(base64.b64decode(name), np.dtype("<u8"))
                parts.append(np.cumsum(steps.reshape(2, -1), axis=1, dtype=np.uint64))
        numbers, versions = np.hstack([np.array(old, np.uint64).reshape(-1, 2).T, *parts])
        return cls(numbers, versions)

    def to_names(self) -> list[str]:
        order = np.argsort(self.numbers)
        steps = np.diff([self.numbers[order], self.versions[order]], prepend=np.uint64(0))
        return [base64.b64encode(packs.compressed(steps.ravel())).decode()] if len(order) else []

    def only(self, chosen: Mask) -> Self:
        return self._replace(numbers=self.numbers[chosen], versions=self.versions[chosen])


def _hash_of(call_id: str) -> int:
    return xxhash.xxh3_64_intdigest(call_id.encode("utf-8", "surrogatepass")) | 2**63


def _number_of(call_id: str) -> int:
    return parsed(call_id)[1] or _hash_of(call_id)


def compare(before: list[str], now: list[str]) -> tuple[int, int, int]:
    """How many calls each list of names has, and how many both have."""
    first, second = (
        np.unique(calls.numbers * np.uint64(0x9E3779B97F4A7C15) + calls.versions)
        for calls in map(Trained.of_names, (before, now))
    )
    return len(first), len(second), len(np.intersect1d(first, second, assume_unique=True))
