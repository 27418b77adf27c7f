"""The calls that a trainer reports as trained, in a form that stays small when a step has a million of them.

The step log, which the gateway shares with the `Checkpointer`, holds a list of strings for each report.
We call those strings *names*. The gateway puts all of a report's calls into one name, as compressed numbers
in base64. Stores of layouts 2 and 3 have a name `ID@VERSION` for each call, and those are still read.
"""

import base64
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from rl_checkpoint.gateway import packs
from rl_checkpoint.gateway.entries import HASH_MULTIPLIER, EntryTable, Mask, Rows, parse_call_id

CallNumbers = NDArray[np.uint64]
"""The joined numbers of some calls."""


class TrainedCalls(NamedTuple):
    """The calls of one or more reports, as two arrays with an item for each call.

    A call that was truncated and continued keeps its number but has other tokens. Its version tells it apart.
    """

    numbers: CallNumbers
    versions: NDArray[np.uint64]
    """The version of each call's last token plus 1, or 0 if the gateway does not have the call's tokens."""

    @classmethod
    def of_rows(cls, table: EntryTable, rows: Rows) -> Self:
        """The calls in these rows."""
        versions = np.where(table["tokens"][rows] > 0, table["newest"][rows] + 1, 0)
        return cls(table["number"][rows], versions.astype(np.uint64))

    @classmethod
    def of_ids(cls, table: EntryTable, call_ids: list[str], last_number: int) -> Self:
        """The calls that the trainer has listed. `last_number` is that of the newest call so far.

        An id from another store gets a number that no call will have, so that it marks none as trained.
        """
        numbers = np.array(list(map(_number_of, call_ids)), np.uint64)
        rows = table.find(call_ids)
        versions = np.zeros(len(call_ids), np.uint64)
        versions[rows >= 0] = cls.of_rows(table, rows[rows >= 0]).versions
        has_number_of_another_call = rows != table.find_numbers(numbers)
        is_foreign = has_number_of_another_call | (numbers > np.uint64(last_number))
        for position in np.flatnonzero(is_foreign).tolist():
            numbers[position] = _foreign_number(call_ids[position])
        return cls(numbers, versions)

    @classmethod
    def of_names(cls, names: Iterable[str]) -> Self:
        """Reads any number of names, as `to_names` gives them or in the older form."""
        arrays = []
        older_form = []
        for name in names:
            if "@" in name:
                call_id, _, version = name.rpartition("@")
                older_form.append((_number_of(call_id), int(version) + 1 if version.isdecimal() else 0))
            else:
                differences = packs.decompressed(base64.b64decode(name), np.dtype("<u8"))
                arrays.append(np.cumsum(differences.reshape(2, -1), axis=1, dtype=np.uint64))
        numbers, versions = np.hstack([np.array(older_form, np.uint64).reshape(-1, 2).T, *arrays])
        return cls(numbers, versions)

    def to_names(self) -> list[str]:
        """A list with one name for all the calls, or an empty list if there are none."""
        if not len(self.numbers):
            return []
        order = np.argsort(self.numbers)
        # A step's calls have nearly consecutive numbers, so their differences compress to almost nothing.
        differences = np.diff([self.numbers[order], self.versions[order]], prepend=np.uint64(0))
        return [base64.b64encode(packs.compressed(differences.ravel())).decode()]

    def without(self, numbers: CallNumbers) -> Self:
        """The calls that have none of these numbers."""
        is_left: Mask = ~np.isin(self.numbers, numbers)
        return self._replace(numbers=self.numbers[is_left], versions=self.versions[is_left])


def _foreign_number(call_id: str) -> int:
    """A hash of the id with the highest bit set, which the number of a real call never has."""
    return xxhash.xxh3_64_intdigest(call_id.encode("utf-8", "surrogatepass")) | 2**63


def _number_of(call_id: str) -> int:
    _, number = parse_call_id(call_id)
    return number or _foreign_number(call_id)


def count_overlap(before: list[str], now: list[str]) -> tuple[int, int, int]:
    """How many calls the names in `before` hold, how many those in `now` hold, and how many are in both."""

    def hashes_of(names: list[str]) -> NDArray[np.uint64]:
        calls = TrainedCalls.of_names(names)
        return np.unique(calls.numbers * np.uint64(HASH_MULTIPLIER) + calls.versions)

    first = hashes_of(before)
    second = hashes_of(now)
    return len(first), len(second), len(np.intersect1d(first, second, assume_unique=True))
