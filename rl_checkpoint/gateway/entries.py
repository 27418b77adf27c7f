"""What the gateway knows of each call without its tokens: an `IndexEntry` for one, an `EntryTable` for all.

The control may keep millions of calls, so it holds them as rows of NumPy columns, and builds an `IndexEntry`
only for a call that a request claims. `CallIndex` has the rules that read and change the rows.

A call's tokens lie in the memory of a replica, its *holder*, or in a compressed file of the store, a *pack*,
or in both. Its *key* is a hash of all that the request asked for except the seed, so the samples of one
prompt share a key. Its *number* gives the order in which calls began.

Invariant: the table's rows are sorted by number, so that a call is found by binary search. `put` and
`compact` move rows to keep that order, so never keep a row's position across an `await`. Keep the call's id.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import Prefix

CONTINUED = "continued"
"""The form of a call that goes on from its saved tokens after a break."""
WHOLE = "whole"
"""The form of a call that cannot be continued: its reply is stored whole, and after a break it is resent."""
FORMS = (None, CONTINUED, WHOLE)
"""The column "form" holds a position in this tuple. Packs store that, so the order is fixed."""

HASH_MULTIPLIER = 0x9E3779B97F4A7C15
"""An odd constant that spreads consecutive integers over 64 bits. Stored hashes depend on its value."""

_CALL_OVERHEAD_BYTES = 2_048
"""About the memory that a call takes in a capture, beside its tokens."""
_CALL_ID = re.compile(r"([0-9a-f]{16})-([0-9]{1,10})-([0-9]{1,10})")

Rows = NDArray[np.intp]
"""Positions of rows in an `EntryTable`."""
Mask = NDArray[np.bool_]
Records = NDArray[np.void]
"""An array of the type `RECORD`."""


# Ids, numbers and hashes


def joined_number(start: int, count: int) -> int:
    """A call's number as one integer. It began as number `count` after the gateway's start number `start`."""
    return start << 32 | count


def split_number(number: int) -> list[int]:
    """The start and the count that `joined_number` was given."""
    return list(divmod(number, 2**32))


def parse_call_id(call_id: str) -> tuple[int, int]:
    """The first half of the call's key, and its joined number. Both are 0 if no call can have this id."""
    found = _CALL_ID.fullmatch(call_id)
    if not found:
        return 0, 0
    start = int(found[2])
    count = int(found[3])
    if max(start, count) >= 2**32:
        return 0, 0
    return int(found[1], 16), joined_number(start, count)


def first_half(digest: str) -> int:
    """The first 64 bits of a hex digest, which is what the table looks things up by."""
    return int(digest[:16], 16)


def second_half(key: str) -> int:
    """The other 64 bits. Only keys need them: a false match there would hand out another prompt's answer."""
    return int(key[16:], 16)


def wrap_seed(seed: int | None) -> int | None:
    """Wraps a seed into a signed 64-bit integer. A request's samples count up, and may overflow."""
    return seed and (seed + 2**63) % 2**64 - 2**63


def pair_of(key: str, seed: int | None) -> int:
    """A hash of a key and a seed, which together name one sample. It is 0 only if there is no seed."""
    if seed is None:
        return 0
    return (first_half(key) + seed * HASH_MULTIPLIER) % 2**64 or 1


# One call


class AnswerExtent(NamedTuple):
    """How far a call's answer has got. Each field is also a column of the table."""

    nbytes: int
    oldest: int
    """The version of the first token."""
    newest: int
    """The version of the last token."""
    ended: float | None
    """The time at which the answer first finished, or None if it has not."""
    tokens: int

    @classmethod
    def of(cls, prefix: Prefix) -> Self | None:
        """Measures a call. Returns None if it is not to be kept: it has no token, or expired while it ran."""
        versions = prefix.policy_versions
        if not len(versions) or prefix.metadata.get("expired"):
            return None
        # Each token has a 4-byte id and a 4-byte log-prob.
        nbytes = 8 * len(versions) + sum(rows.nbytes for rows in prefix.columns.values())
        # A call of layout 1 has no time of its end, and nor has one that a kill met just as it finished.
        ended = prefix.metadata.get("ended", prefix.metadata.get("began")) if prefix.finish_reason else None
        return cls(nbytes + _CALL_OVERHEAD_BYTES, int(versions[0]), int(versions[-1]), ended, len(versions))


@dataclasses.dataclass(eq=False, slots=True)
class IndexEntry:
    """One call. The fields up to `form` are stored by name as its metadata, so they cannot be renamed."""

    key: str
    number: list[int]
    """The gateway's start in which the call began, and a count within that start."""
    began: float
    """The Unix time at which the call began."""
    seed: int | None
    """The seed that draws the call's tokens."""
    asked_seed: int | None = None
    """The seed of the last request that had the call. After a replay, it may differ from `seed`."""
    ticket: list[Any] | None = None
    """That request's `IdempotencyKey`, if it had one, and then the call's position among its samples."""
    delivered: bool = False
    """Whether that request's client got the whole reply."""
    given_up: bool = False
    """Whether that request's client hung up."""
    left_at: int | None = None
    """How many weight updates had passed when the call was last known to have a client."""
    left: float | None = None
    """The time at which the call's last request ended. It is None if the gateway's death ended it."""
    sent: list[Any] | None = None
    """For a whole call that had to be sent again: the gateway's start then, and the time."""
    form: str | None = None
    """`CONTINUED` or `WHOLE`. It is None in stores of layouts 1 and 2, whose calls are all continued."""
    extent: AnswerExtent | None = None
    """None while the call has no token."""
    holder: str = ""
    """The replica that has the call in memory, or "" if none has."""
    pack: int = 0
    """The pack that has the call, or 0. If there is a holder too, its copy is at least as new."""
    slot: int = 0
    """The call's position in that pack."""

    @property
    def call_id(self) -> str:
        return f"{self.key[:16]}-{self.number[0]}-{self.number[1]}"

    def metadata(self) -> dict[str, Any]:
        """The fields that are stored with the call's tokens, from which a restart rebuilds the entry."""
        return {name: getattr(self, name) for name in _METADATA}

    @classmethod
    def of(cls, prefix: Prefix, holder: str) -> Self:
        """The entry of a call that the replica `holder` has in its capture."""
        stored = {name: prefix.metadata[name] for name in _METADATA if name in prefix.metadata}
        stored |= {name: wrap_seed(stored.get(name)) for name in ("seed", "asked_seed")}
        return cls(**stored, extent=AnswerExtent.of(prefix), holder=holder)


_METADATA = (
    *("key", "number", "began", "seed", "asked_seed", "ticket"),
    *("delivered", "given_up", "left_at", "left", "sent", "form"),
)


# One call as a row

RECORD = np.dtype(
    [
        ("number", "<u8"),  # See `joined_number`.
        ("key", "<u8"),  # The key's first half.
        ("key_rest", "<u8"),
        ("pair", "<u8"),  # See `pair_of`.
        ("ticket", "<u8"),  # The first half of `IdempotencyKey.name`, or 0.
        ("body", "<u8"),  # The first half of `IdempotencyKey.body`, or 0.
        ("seed", "<i8"),
        ("asked_seed", "<i8"),
        ("began", "<f8"),
        ("sent", "<f8"),  # When the call was last sent from its beginning.
        ("left", "<f8"),  # NaN stands for None, here and in "ended".
        ("ended", "<f8"),
        ("place", "<u4"),  # The call's position among the samples of the request with that ticket.
        ("sent_start", "<u4"),  # The gateway's start at the time in "sent".
        ("left_at", "<u4"),
        ("tokens", "<u4"),
        ("oldest", "<u4"),
        ("newest", "<u4"),
        ("has_asked_seed", "?"),
        ("delivered", "?"),
        ("given_up", "?"),
        ("form", "u1"),
    ]
)
"""The columns that a pack's index stores, in this order. `IndexEntry` and `AnswerExtent` explain the rest."""

_UNSTORED_COLUMNS = {
    "nbytes": np.int64,  # The call's size in memory, or its share of a pack if it is only there.
    "holder": np.int32,  # A position in `EntryTable.holders`. 0 means that no replica holds the call.
    "pack": np.int32,
    "slot": np.int32,
    "packing": np.int32,  # The pack that the call is going into. Any change to the call resets it to 0.
    "matches_pack": np.bool_,  # The call was read from its pack only to be replayed, so that copy will do.
    "reply_place": np.int32,  # The call's place in the `ReplyOrder`, or 0.
    "is_kept": np.bool_,  # False once the call is removed. Its row stays until `compact`.
    "is_busy": np.bool_,  # A request has claimed the call.
    "is_leaving": np.bool_,  # That request has ended, so the call will be free in a moment.
    "is_findable": np.bool_,  # A request may find the call by its key.
    "is_replayable": np.bool_,  # Any request with its key may get the call, and not only a retry.
    "is_interrupted": np.bool_,  # Its gateway or replica died under the call, so its client will ask again.
}


def request_columns(seed: int | None, ticket: list[Any] | None) -> dict[str, Any]:
    """The values of the columns that say which request last had a call."""
    name, body, place = ticket or ("0", "0", 0)
    return {
        "asked_seed": seed or 0,
        "has_asked_seed": seed is not None,
        "ticket": first_half(name),
        "body": first_half(body),
        "place": place,
    }


def extent_columns(extent: AnswerExtent | None) -> dict[str, Any]:
    """The values of the columns that hold an extent. None gives those of a call without tokens."""
    columns = (extent or AnswerExtent(0, 0, 0, None, 0))._asdict()
    if columns["ended"] is None:
        columns["ended"] = math.nan
    return columns


def _columns_of(entry: IndexEntry) -> dict[str, Any]:
    sent_start, sent = entry.sent or (entry.number[0], entry.began)
    return {
        "number": joined_number(*entry.number),
        "key": first_half(entry.key),
        "key_rest": second_half(entry.key),
        "pair": pair_of(entry.key, entry.seed),
        "seed": entry.seed or 0,
        "began": entry.began,
        "sent_start": sent_start,
        "sent": sent,
        "left": math.nan if entry.left is None else entry.left,
        "left_at": entry.left_at or 0,
        "delivered": entry.delivered,
        "given_up": entry.given_up,
        "form": FORMS.index(entry.form),
        **request_columns(entry.asked_seed, entry.ticket),
        **extent_columns(entry.extent),
    }


def _entry_of(row: dict[str, Any], holder: str) -> IndexEntry:
    """The inverse of `_columns_of`. `row` has the value of every column."""

    def time_in(column: str) -> float | None:
        return None if math.isnan(row[column]) else float(row[column])

    number = split_number(row["number"])
    sent = [row["sent_start"], row["sent"]]
    extent = AnswerExtent(row["nbytes"], row["oldest"], row["newest"], time_in("ended"), row["tokens"])
    return IndexEntry(
        key=f"{row['key']:016x}{row['key_rest']:016x}",
        number=number,
        began=row["began"],
        seed=row["seed"] if row["pair"] else None,
        asked_seed=row["asked_seed"] if row["has_asked_seed"] else None,
        ticket=[f"{row['ticket']:016x}", f"{row['body']:016x}", row["place"]] if row["ticket"] else None,
        delivered=row["delivered"],
        given_up=row["given_up"],
        left_at=row["left_at"],
        left=time_in("left"),
        sent=None if sent == [number[0], row["began"]] else sent,
        form=FORMS[row["form"]],
        extent=extent if extent.tokens else None,
        holder=holder,
        pack=row["pack"],
        slot=row["slot"],
    )


# All calls


def map_distinct(values: NDArray[Any], function: Callable[[int], Any]) -> NDArray[Any]:
    """Applies `function` to each value of a column. It is called only once for each distinct value."""
    distinct = np.unique(values)
    results = [function(value) for value in distinct.tolist()]
    # An empty result is given the type bool, so that it can serve as a mask.
    return np.array(results or [False])[np.searchsorted(distinct, values)]


class EntryTable:
    """A row for each call. `table[name]` is a writable column, from `RECORD` or `_UNSTORED_COLUMNS`."""

    def __init__(self) -> None:
        dtypes = {name: RECORD[name] for name in RECORD.names or ()} | _UNSTORED_COLUMNS
        self._columns: dict[str, NDArray[Any]] = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}
        self._length = 0
        self.holders = [""]
        """The names of the replicas, by the numbers in the column "holder"."""

    def __len__(self) -> int:
        """How many rows there are, those of removed calls included."""
        return self._length

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name][: self._length]

    def set(self, rows: int | Rows, **columns: Any) -> None:
        """Sets each named column in these rows, to one value or to one for each row."""
        for name, value in columns.items():
            self._columns[name][rows] = value

    def holder_number(self, name: str) -> int:
        """The number that stands for this replica in the column "holder". A new name is given one."""
        if name not in self.holders:
            self.holders.append(name)
        return self.holders.index(name)

    def holder_names(self, rows: Rows) -> list[str]:
        """The name of each row's holder, or "" if it has none."""
        return [self.holders[number] for number in self["holder"][rows].tolist()]

    def rows(self, chosen: Mask | bool = True) -> Rows:
        """The rows of the kept calls for which `chosen` is true, oldest first."""
        return np.flatnonzero(self["is_kept"] & chosen)

    def find_numbers(self, numbers: NDArray[np.uint64]) -> Rows:
        """For each joined number, the row of its call, or -1 if that is not kept."""
        if not self._length:
            return np.full(len(numbers), -1)
        rows = np.minimum(np.searchsorted(self["number"], numbers), self._length - 1)
        return np.where((self["number"][rows] == numbers) & self["is_kept"][rows], rows, -1)

    def find(self, call_ids: Iterable[str]) -> Rows:
        """For each id, the row of its call, or -1 if that is not kept."""
        keys, numbers = np.fromiter(map(parse_call_id, call_ids), np.dtype((np.uint64, 2))).T
        rows = self.find_numbers(numbers)
        # An id from another store may have the number of one of our calls, but not its key.
        return np.where(self["key"][rows] == keys, rows, -1) if self._length else rows

    def rows_of(self, call_ids: Iterable[str]) -> Rows:
        """As `find`, but it leaves out the calls that are not kept."""
        rows = self.find(call_ids)
        return rows[rows >= 0]

    def rows_of_numbers(self, numbers: NDArray[np.uint64]) -> Rows:
        """As `find_numbers`, but it leaves out the calls that are not kept."""
        rows = self.find_numbers(numbers)
        return rows[rows >= 0]

    def call_ids(self, rows: Rows) -> list[str]:
        """The id of each row's call."""
        starts, counts = np.divmod(self["number"][rows], np.uint64(2**32))
        parts = zip(self["key"][rows].tolist(), starts.tolist(), counts.tolist(), strict=True)
        return [f"{key:016x}-{start}-{count}" for key, start, count in parts]

    def entry(self, row: int) -> IndexEntry:
        """A copy of the row. Changing it does not change the table."""
        values = {name: column.item(row) for name, column in self._columns.items()}
        return _entry_of(values, self.holders[values["holder"]])

    def records(self, rows: Rows) -> Records:
        """A copy of these rows in the form that a pack's index stores."""
        records = np.empty(len(rows), RECORD)
        for name in RECORD.names or ():
            records[name] = self[name][rows]
        return records

    def _add_rows(self, count: int) -> Rows:
        first = self._length
        self._length += count
        if self._length > len(self._columns["number"]):
            for name, old in self._columns.items():  # One at a time, so that memory never holds two tables.
                self._columns[name] = np.zeros(2 * self._length, old.dtype)
                self._columns[name][:first] = old[:first]
        rows = np.arange(first, self._length)
        self.set(rows, is_kept=True)
        return rows

    def append(self, entry: IndexEntry) -> int:
        """Adds a call that began after all the others, and returns its row."""
        row = int(self._add_rows(1)[0])
        self.set(row, **_columns_of(entry))
        return row

    def extend(self, records: Records, pack: int, slots: Rows, nbytes: NDArray[Any]) -> None:
        """Adds the calls in these slots of a pack. Call `compact` after the last pack, to sort the rows."""
        columns = {name: records[name] for name in RECORD.names or ()}
        self.set(self._add_rows(len(slots)), pack=pack, slot=slots, nbytes=nbytes, **columns)

    def put(self, entries: list[IndexEntry]) -> Rows:
        """Replaces or adds the rows of calls that replicas hold, and returns them. Each keeps its pack."""
        rows = self.find(entry.call_id for entry in entries)
        is_new = rows < 0
        rows[is_new] = self._add_rows(int(is_new.sum()))
        for row, entry in zip(rows.tolist(), entries, strict=True):
            self.set(row, holder=self.holder_number(entry.holder), **_columns_of(entry))
        self.set(rows, packing=0, matches_pack=False)
        numbers = self["number"][rows]
        if is_new.any():
            self.compact()
        return self.find_numbers(numbers)

    def compact(self) -> None:
        """Frees the rows of removed calls, and sorts the rest. Of two rows for one call, the later stays."""
        if self["is_kept"].all() and (self["number"][:-1] < self["number"][1:]).all():
            return
        rows = self.rows()
        rows = rows[np.argsort(self["number"][rows], kind="stable")]
        numbers = self["number"][rows]
        is_last_of_its_call = np.ones(len(rows), bool)
        is_last_of_its_call[:-1] = numbers[:-1] != numbers[1:]
        rows = rows[is_last_of_its_call]
        for name, column in self._columns.items():
            self._columns[name] = column[rows]
        self._length = len(rows)


class RowFinder:
    """Finds rows by their hash in one column: a sorted array for the first `rows`, and a dict for later ones.

    It does not notice that a row has changed or was removed, so check what it returns. Build a new one after
    the table's rows have moved.
    """

    def __init__(self, column: NDArray[np.uint64], rows: Rows) -> None:
        self._rows = rows[np.argsort(column[rows], kind="stable")]
        self._values = column[self._rows]
        self._added: dict[int, list[int]] = {}
        self.additions = 0
        """How many rows are in the dict, where each takes far more memory than in the array."""

    def add(self, value: int, row: int) -> None:
        """Notes that the row now has this hash."""
        self._added.setdefault(value, []).append(row)
        self.additions += 1

    def find(self, value: int) -> Rows:
        """The rows that had this hash when they were added. A row that was added twice comes twice."""
        wanted = np.uint64(value)
        rows = self._rows[self._values.searchsorted(wanted) : self._values.searchsorted(wanted, "right")]
        return np.concatenate([rows, self._added[value]]) if value in self._added else rows


def is_among(values: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> Mask:
    """As `np.isin` for a sorted second array, in a time that hardly grows with that array's size."""
    return np.less(np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right"))
