"""What the gateway knows of a call without its tokens: an `Entry` for one, and an `EntryTable` for all.

Invariant: the table's rows are in the order in which the calls began. `put` and `tidy` move rows, so a row's
place must not be kept across an `await`. A call's id can be.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import Prefix

CONTINUED, WHOLE = "continued", "whole"
"""The forms of a call: it goes on from its tokens, or it is recorded whole."""
FORMS = (None, CONTINUED, WHOLE)
_CALL_BYTES = 2_048
"""About the memory that a call takes in a capture, beside its tokens."""
_CALL_ID = re.compile(r"([0-9a-f]{16})-([0-9]{1,10})-([0-9]{1,10})")

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]
Records = NDArray[np.void]


class Extent(NamedTuple):
    """A call's size, and the versions of its first and last tokens."""

    nbytes: int
    oldest: int
    newest: int
    ended: float | None
    """The time at which it first ended, if it has."""
    tokens: int

    @classmethod
    def of(cls, prefix: Prefix) -> Self | None:
        """None for a call that is not worth keeping."""
        if not len(versions := prefix.policy_versions) or prefix.metadata.get("expired"):
            return None
        nbytes = 8 * len(versions) + sum(rows.nbytes for rows in prefix.columns.values())
        ended = prefix.metadata.get("ended") if prefix.finish_reason else None
        return cls(nbytes + _CALL_BYTES, int(versions[0]), int(versions[-1]), ended, len(versions))


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One call. The fields up to `form` are stored as its metadata."""

    key: str
    number: list[int]
    """The gateway's start and a count within it. They give the order in which calls began."""
    began: float
    seed: int | None
    """The seed that draws its tokens."""
    asked_seed: int | None = None
    """The seed of the last request that had it."""
    ticket: list[Any] | None = None
    """That request's `IdempotencyKey`, and the call's place among its samples."""
    delivered: bool = False
    given_up: bool = False
    """These two are that request's `Ending`."""
    left_at: int | None = None
    """How many updates had passed when it was last known to have a client."""
    left: float | None = None
    """The time at which its last request ended. It is None if the gateway's death ended that."""
    sent: list[Any] | None = None
    """The gateway's start and the time at which a whole call last started over, if it has."""
    form: str | None = None
    """It is None in the calls of layouts 1 and 2, which are continued."""
    extent: Extent | None = None
    holder: str = ""
    """The replica that has it in memory, if any."""
    pack: int = 0
    """The pack that has it at `slot`, or 0. A holder's copy is at least as new."""
    slot: int = 0

    @property
    def call_id(self) -> str:
        return f"{self.key[:16]}-{self.number[0]}-{self.number[1]}"

    def metadata(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _METADATA}

    @classmethod
    def of(cls, prefix: Prefix, holder: str) -> Self:
        stored = {name: prefix.metadata[name] for name in _METADATA if name in prefix.metadata}
        stored |= {name: narrowed(stored.get(name)) for name in ("seed", "asked_seed")}
        return cls(**stored, extent=Extent.of(prefix), holder=holder)


_METADATA = (
    *("key", "number", "began", "seed", "asked_seed", "ticket"),
    *("delivered", "given_up", "left_at", "left", "sent", "form"),
)

RECORD = np.dtype(
    [
        *((name, "<u8") for name in ("number", "key", "key_rest", "pair", "ticket", "body")),
        *((name, "<i8") for name in ("seed", "asked_seed")),
        *((name, "<f8") for name in ("began", "sent", "left", "ended")),
        *((name, "<u4") for name in ("place", "sent_start", "left_at", "tokens", "oldest", "newest")),
        *((name, "?") for name in ("has_asked_seed", "delivered", "given_up")),
        ("form", "u1"),
    ]
)
"""An entry as the table and a pack's index hold it. docs/format.md explains the fields."""

_IN_MEMORY = {
    "nbytes": np.int64,
    "holder": np.int32,  # A place in `holders`.
    "pack": np.int32,
    "slot": np.int32,
    "packing": np.int32,  # The pack that it is going into, unless it has changed since.
    "is_as_packed": np.bool_,  # It has only been replayed since, so its pack still says all that matters.
    "turn": np.int32,  # Its place in the order of replies, counted from 1.
    "is_kept": np.bool_,  # A row that is removed stays until `tidy`.
    "is_busy": np.bool_,
    "is_leaving": np.bool_,  # Its client has gone, so it will be free in a moment.
    "is_open": np.bool_,  # A request may find it by its key.
    "is_replayable": np.bool_,
    "is_orphan": np.bool_,  # The death of its gateway or replica has cut it, so its client will ask again.
}


def first_half(digest: str) -> int:
    """The first 64 bits of a hash. Only a key needs more, since no other check stands behind it."""
    return int(digest[:16], 16)


def narrowed(seed: int | None) -> int | None:
    """The samples of a request have the seeds that follow its own, and those may pass 63 bits."""
    return seed and (seed + 2**63) % 2**64 - 2**63


def pair_of(key: str, seed: int | None) -> int:
    """A hash of a key and a seed, which together name one sample. It is 0 without a seed."""
    return 0 if seed is None else (first_half(key) + seed * 0x9E3779B97F4A7C15) % 2**64 or 1


def request_fields(seed: int | None, ticket: list[Any] | None) -> dict[str, Any]:
    """The columns that say which request last had a call."""
    name, body, place = ticket or ("0", "0", 0)
    hashes = {"ticket": first_half(name), "body": first_half(body)}
    return {"asked_seed": seed or 0, "has_asked_seed": seed is not None, "place": place, **hashes}


def extent_fields(extent: Extent | None) -> dict[str, Any]:
    fields = (extent or Extent(0, 0, 0, None, 0))._asdict()
    return fields | {"ended": math.nan} if fields["ended"] is None else fields


def _fields(entry: Entry) -> dict[str, Any]:
    sent_start, sent = entry.sent or (entry.number[0], entry.began)
    return {
        "number": entry.number[0] << 32 | entry.number[1],
        "key": first_half(entry.key),
        "key_rest": int(entry.key[16:], 16),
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
        **request_fields(entry.asked_seed, entry.ticket),
        **extent_fields(entry.extent),
    }


def _entry_of(fields: dict[str, Any]) -> Entry:
    """`fields` has all the values of a row."""

    def time(name: str) -> float | None:
        return None if math.isnan(fields[name]) else float(fields[name])

    number, sent = list(divmod(fields["number"], 2**32)), [fields["sent_start"], fields["sent"]]
    extent = Extent(fields["nbytes"], fields["oldest"], fields["newest"], time("ended"), fields["tokens"])
    return Entry(
        f"{fields['key']:016x}{fields['key_rest']:016x}",
        number,
        fields["began"],
        fields["seed"] if fields["pair"] else None,
        fields["asked_seed"] if fields["has_asked_seed"] else None,
        [f"{fields['ticket']:016x}", f"{fields['body']:016x}", fields["place"]] if fields["ticket"] else None,
        fields["delivered"],
        fields["given_up"],
        fields["left_at"],
        time("left"),
        None if sent == [number[0], fields["began"]] else sent,
        FORMS[fields["form"]],
        extent if extent.tokens else None,
        pack=fields["pack"],
        slot=fields["slot"],
    )


def parsed(call_id: str) -> tuple[int, int]:
    """The key's first half and the number, which is 0 if no call can have this id."""
    found = _CALL_ID.fullmatch(call_id)
    if not found or max(start := int(found[2]), count := int(found[3])) >= 2**32:
        return 0, 0
    return int(found[1], 16), start << 32 | count


def mapped(values: NDArray[Any], function: Callable[[int], Any]) -> NDArray[Any]:
    """The function of each value. It is called once for each distinct one."""
    distinct = np.unique(values)
    results = [function(value) for value in distinct.tolist()]
    return np.array(results or [False])[np.searchsorted(distinct, values)]


class EntryTable:
    """`table[name]` is a column: a field of `RECORD`, or one that is only in memory."""

    def __init__(self) -> None:
        kinds = {name: RECORD[name] for name in RECORD.names or ()} | _IN_MEMORY
        self._columns: dict[str, NDArray[Any]] = {name: np.zeros(0, kind) for name, kind in kinds.items()}
        self._length = 0
        self.holders = [""]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name][: self._length]

    def set(self, rows: int | Rows, **fields: Any) -> None:
        for name, value in fields.items():
            self._columns[name][rows] = value

    def holder_number(self, name: str) -> int:
        if name not in self.holders:
            self.holders.append(name)
        return self.holders.index(name)

    def rows(self, chosen: Mask | bool = True) -> Rows:
        """Those of the chosen rows that have not been removed."""
        return np.flatnonzero(self["is_kept"] & chosen)

    def places(self, numbers: NDArray[np.uint64]) -> Rows:
        """The row of each call, or -1 if it is not kept."""
        if not self._length:
            return np.full(len(numbers), -1)
        rows = np.minimum(np.searchsorted(self["number"], numbers), self._length - 1)
        return np.where((self["number"][rows] == numbers) & self["is_kept"][rows], rows, -1)

    def find(self, call_ids: Iterable[str]) -> Rows:
        """The row of each call, or -1 if it is not kept."""
        keys, numbers = np.fromiter(map(parsed, call_ids), np.dtype((np.uint64, 2))).T
        rows = self.places(numbers)
        return np.where(self["key"][rows] == keys, rows, -1) if self._length else rows

    def rows_of(self, call_ids: Iterable[str]) -> Rows:
        """The rows of those of these calls that are kept."""
        rows = self.find(call_ids)
        return rows[rows >= 0]

    def rows_with(self, numbers: NDArray[np.uint64]) -> Rows:
        """The rows of those of these calls that are kept."""
        rows = self.places(numbers)
        return rows[rows >= 0]

    def call_ids(self, rows: Rows) -> list[str]:
        pairs = zip(self["key"][rows].tolist(), self["number"][rows].tolist(), strict=True)
        return [f"{key:016x}-{number >> 32}-{number & 2**32 - 1}" for key, number in pairs]

    def entry(self, row: int) -> Entry:
        """A copy of the row."""
        fields = {name: column.item(row) for name, column in self._columns.items()}
        entry = _entry_of(fields)
        entry.holder = self.holders[fields["holder"]]
        return entry

    def records(self, rows: Rows) -> Records:
        records = np.empty(len(rows), RECORD)
        for name in RECORD.names or ():
            records[name] = self[name][rows]
        return records

    def _extend(self, count: int) -> Rows:
        first, self._length = self._length, self._length + count
        if self._length > len(self._columns["number"]):
            for name, old in self._columns.items():  # One at a time, so that memory never holds two tables.
                self._columns[name] = np.zeros(2 * self._length, old.dtype)
                self._columns[name][:first] = old[:first]
        rows = np.arange(first, self._length)
        self.set(rows, is_kept=True)
        return rows

    def append(self, entry: Entry) -> int:
        """Adds a call that began after all others."""
        row = int(self._extend(1)[0])
        self.set(row, **_fields(entry))
        return row

    def extend(self, records: Records, pack: int, slots: Rows, nbytes: NDArray[Any]) -> None:
        """Adds calls that are in a pack. Call `tidy` after the last."""
        fields = {name: records[name] for name in RECORD.names or ()}
        self.set(self._extend(len(slots)), pack=pack, slot=slots, nbytes=nbytes, **fields)

    def put(self, entries: list[Entry]) -> Rows:
        """Replaces or adds the rows of calls that replicas hold. They keep their places in packs."""
        rows = self.find(entry.call_id for entry in entries)
        is_new = rows < 0
        rows[is_new] = self._extend(int(is_new.sum()))
        for row, entry in zip(rows.tolist(), entries, strict=True):
            self.set(row, holder=self.holder_number(entry.holder), **_fields(entry))
        self.set(rows, packing=0, is_as_packed=False)
        numbers = self["number"][rows]
        if is_new.any():
            self.tidy()
        return self.places(numbers)

    def tidy(self) -> None:
        """Frees the rows that were removed, and sorts the rest. Of two with one number, the later stays."""
        if self["is_kept"].all() and (self["number"][:-1] < self["number"][1:]).all():
            return
        rows = self.rows()
        rows = rows[np.argsort(self["number"][rows], kind="stable")]
        numbers = self["number"][rows]
        rows = rows[np.append(numbers[:-1] != numbers[1:], True)[: len(rows)]]
        for name, column in self._columns.items():
            self._columns[name] = column[rows]
        self._length = len(rows)


class RowFinder:
    """Finds rows by a hash in one column, among those that it was made with or was given since.

    It does not notice that a row has changed, so check what it gives. A row may come more than once.
    """

    def __init__(self, column: NDArray[np.uint64], rows: Rows) -> None:
        self._rows = rows[np.argsort(column[rows], kind="stable")]
        self._values = column[self._rows]
        self._added: dict[int, list[int]] = {}
        self.additions = 0

    def add(self, value: int, row: int) -> None:
        self._added.setdefault(value, []).append(row)
        self.additions += 1

    def find(self, value: int) -> Rows:
        wanted = np.uint64(value)
        rows = self._rows[self._values.searchsorted(wanted) : self._values.searchsorted(wanted, "right")]
        return np.concatenate([rows, self._added[value]]) if value in self._added else rows
