"""A receipt: a cut's answer for each call, and where the call's records lie. It holds no tokens.

Invariant: a receipt names each batch by key *and* digest, so that no other bytes can pass for it.
It is kept in columns: a driver handles a million calls without an object for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np

from rl_checkpoint.format import codec
from rl_checkpoint.format.codec import natural, require, strings, typed
from rl_checkpoint.format.columns import Numbers, bounds_of, compact

RECEIPT = codec.Kind("receipt", b"RLCR")

Status = Literal["saved", "behind", "failed"]
Reason = Literal["deadline", "sink_error", "unknown_call"]

REASONS: tuple[Reason | None, ...] = (None, "deadline", "sink_error", "unknown_call")
SAVED, DEADLINE, SINK_ERROR, UNKNOWN_CALL = range(4)
NO_LIMIT = -1

_PER_CALL = ("reasons", "tokens", "remaining", "depths", "context", "versions")
_ZERO_IF_ABSENT = ("context", "versions")
_WIDTHS = {1: "<i1", 2: "<i2", 4: "<i4", 8: "<i8"}


@dataclass(frozen=True, slots=True)
class Ack:
    """What a cut made of one call."""

    status: Status
    tokens: int
    """Response tokens that are durable."""
    reason: Reason | None


def numbers(values: Any = ()) -> Numbers:
    return np.asarray(values, np.int64)


@dataclass(frozen=True, eq=False)
class Table:
    """A receipt's columns. They may be read-only, unless `take` has made them."""

    call_ids: list[str] = field(default_factory=list)
    reasons: Numbers = field(default_factory=numbers)
    """For each call, its place in `REASONS`."""
    tokens: Numbers = field(default_factory=numbers)
    remaining: Numbers = field(default_factory=numbers)
    """Tokens still to generate: 0 once finished, else `NO_LIMIT` if there is none."""
    depths: Numbers = field(default_factory=numbers)
    """How many records make up each call. Zero means that nothing of it is durable."""
    context: Numbers = field(default_factory=numbers)
    """How many of `tokens` were not generated."""
    versions: Numbers = field(default_factory=numbers)
    """The policy version of each call's last durable token."""
    links: Numbers = field(default_factory=numbers)
    """For each record, call after call, its batch's place in `keys`."""
    keys: list[str] = field(default_factory=list)
    """The batches that the links name, and any others that the capture still needs."""
    digests: list[int] = field(default_factory=list)
    error: str | None = None
    name: str = ""
    source: str = ""
    mark: int = 0
    """The puts of `source` below this sequence number are *settled*: none can still enter a call's chain."""

    @classmethod
    def absent(cls, call_ids: list[str], reason: int) -> "Table":
        zeros = np.zeros(len(call_ids), np.int64)
        return cls(call_ids, zeros + reason, zeros, zeros, zeros, zeros, zeros)

    @cached_property
    def bounds(self) -> Numbers:
        """Call `i` has the links from `bounds[i]` to `bounds[i + 1]`."""
        return bounds_of(self.depths)

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.call_ids, range(len(self.call_ids)), strict=True))

    @property
    def generated(self) -> Numbers:
        return self.tokens - self.context

    def first_key(self, row: int) -> str | None:
        return self.keys[self.links[self.bounds[row]]] if self.depths[row] else None

    def last_key(self, row: int) -> str | None:
        """The batch with a call's newest record, if it has any."""
        return self.keys[self.links[self.bounds[row + 1] - 1]] if self.depths[row] else None

    def take(self, rows: Any) -> "Table":
        """These rows, with only the batches that they name."""
        rows = numbers(rows)
        depths = self.depths[rows]
        shifts = self.bounds[rows] - (np.cumsum(depths) - depths)
        links = self.links[np.arange(depths.sum()) + np.repeat(shifts, depths)]
        used = np.bincount(links, minlength=len(self.keys)) > 0
        places = np.flatnonzero(used).tolist()
        return replace(
            self,
            call_ids=list(map(self.call_ids.__getitem__, rows.tolist())),
            links=(np.cumsum(used) - 1)[links],
            keys=[self.keys[at] for at in places],
            digests=[self.digests[at] for at in places],
            **{column: getattr(self, column)[rows] for column in _PER_CALL},
        )

    def part(self, rows: Numbers) -> "Table":
        """As `take` for rising rows, but it may return this very table."""
        return self.trimmed() if len(rows) == len(self.call_ids) else self.take(rows)

    def trimmed(self) -> "Table":
        """Without the batches that no link names."""
        is_named = np.bincount(self.links, minlength=len(self.keys)) > 0
        return self if is_named.all() else self.take(np.arange(len(self.call_ids)))

    def only(self, call_ids: Any) -> "Table":
        """The rows whose id is in the given set."""
        return self.take([row for row, call_id in enumerate(self.call_ids) if call_id in call_ids])

    def without(self, call_ids: Any) -> "Table":
        """The rows whose id is not among the given ones."""
        return self.only(self.rows.keys() - call_ids)

    def behind(self) -> "Table":
        """The calls of which something is durable, each marked as lacking its newest changes."""
        durable = self.take(np.flatnonzero(self.depths))
        durable.reasons[:] = DEADLINE
        return durable

    def overlaid(self, other: "Table") -> "Table":
        """With the other table's rows added, in place of any that have the same ids. No batch is dropped."""
        if not other.call_ids:
            return self
        both = Table.join([self, other])
        rows = both.take(list(both.rows.values()))
        places = {key: at for at, key in enumerate(both.keys)}
        links = numbers([places[key] for key in rows.keys])[rows.links]
        identity: dict[str, Any] = {"name": self.name, "source": self.source, "mark": self.mark}
        return replace(rows, links=links, keys=both.keys, digests=both.digests, **identity)

    @classmethod
    def join(cls, tables: Sequence["Table"]) -> "Table":
        """The rows of all the tables, one after another."""
        places: dict[tuple[str, int], int] = {}
        links = [numbers()]
        for table in tables:
            batches = zip(table.keys, table.digests, strict=True)
            links.append(numbers([places.setdefault(batch, len(places)) for batch in batches])[table.links])
        columns: dict[str, Any] = {
            column: np.concatenate([numbers(), *(getattr(table, column) for table in tables)])
            for column in _PER_CALL
        }
        return cls(
            call_ids=list(chain.from_iterable(table.call_ids for table in tables)),
            links=np.concatenate(links),
            keys=[key for key, _ in places],
            digests=[digest for _, digest in places],
            error=next((table.error for table in tables if table.error), None),
            **columns,
        )

    def _distinct(self) -> "Table":
        """With each batch listed once. A reader holds a copy of a batch for each time that it is listed."""
        if len(set(self.keys)) == len(self.keys):
            return self
        joined = Table.join([self])
        return replace(self, links=joined.links, keys=joined.keys, digests=joined.digests)

    def to_bytes(self) -> bytes:
        table = self._distinct()
        header: dict[str, object] = {
            "calls": self.call_ids,
            "keys": table.keys,
            "digests": np.array(table.digests, "<u8").tobytes(),
            "error": self.error,
            "name": self.name,
            "source": self.source,
            "mark": self.mark,
        }
        for column in (*_PER_CALL, "links"):
            if column not in _ZERO_IF_ABSENT or getattr(table, column).any():
                header[column] = narrowed(getattr(table, column))
        return codec.seal(RECEIPT, header).to_bytes()

    @classmethod
    def from_bytes(cls, data: codec.Bytes) -> "Table":
        frame = codec.unseal(RECEIPT, data)
        with codec.decoding(RECEIPT):
            header = typed(codec.unpack(frame.header), dict)
            header = dict.fromkeys(_ZERO_IF_ABSENT, (1, bytes(len(header["calls"])))) | header
            columns: dict[str, Any] = {
                name: compact(widened(*header[name])) for name in (*_PER_CALL, "links")
            }
            table = cls(
                call_ids=strings(header["calls"]),
                keys=strings(header["keys"]),
                digests=np.frombuffer(typed(header["digests"], bytes), "<u8").tolist(),
                error=None if header["error"] is None else typed(header["error"], str),
                name=typed(header["name"], str),
                source=typed(header["source"], str),
                mark=natural(header["mark"]),
                **columns,
            )
            table._check()
            return table._distinct()

    def _check(self) -> None:
        count = len(self.call_ids)
        require(len(set(self.call_ids)) == count, "a call answered twice")
        require(all(len(getattr(self, column)) == count for column in _PER_CALL), "uneven fields")
        require(len(self.keys) == len(self.digests), "uneven batches")
        for values, low, high in (
            (self.reasons, 0, len(REASONS) - 1),
            (self.tokens, 0, 2**62),
            (self.generated, 0, 2**62),
            (self.context, 0, 2**62),
            (self.versions, 0, 2**62),
            (self.remaining, NO_LIMIT, 2**62),
            (self.depths, 0, len(self.links)),
            (self.links, 0, len(self.keys) - 1),
        ):
            require(
                not len(values) or (low <= values.min() and values.max() <= high), "a number out of range"
            )
        require(self.depths.sum() == len(self.links), "uneven chains")
        require(self.reasons[self.depths == 0].all(), "a saved call without records")


def narrowed(values: Numbers) -> tuple[int, bytes]:
    """Numbers of -1 or more as a stored vector: the fewest bytes that hold each, and all their bytes."""
    largest = int(values.max(initial=0))
    width = next(width for width in _WIDTHS if largest < 2 ** (8 * width - 1))
    return width, values.astype(_WIDTHS[width]).tobytes()


def widened(width: int, data: bytes) -> Numbers:
    return np.frombuffer(typed(data, bytes), _WIDTHS[width]).astype(np.int64)


class Receipt:
    """A cut's answer. With the sink, it is all that `restore` needs."""

    def __init__(self, table: Table) -> None:
        self._table = table

    @cached_property
    def acks(self) -> Mapping[str, Ack]:
        """Call id to its `Ack`."""
        table = self._table
        rows = zip(
            table.call_ids, table.reasons.tolist(), table.tokens.tolist(), table.depths.tolist(), strict=True
        )
        return {
            call_id: Ack(
                "saved" if reason == SAVED else "behind" if depth else "failed", tokens, REASONS[reason]
            )
            for call_id, reason, tokens, depth in rows
        }

    @property
    def complete(self) -> bool:
        """Whether every ack is `"saved"`."""
        return not self._table.reasons.any()

    @property
    def error(self) -> str | None:
        """The text of the sink's error, if one stopped the cut."""
        return self._table.error

    def to_bytes(self) -> bytes:
        return self._table.to_bytes()

    @classmethod
    def from_bytes(cls, data: codec.Bytes) -> "Receipt":
        """Verify and decode. Raises `DamagedError` or `FormatVersionError`."""
        return cls(Table.from_bytes(data))

    def __reduce__(self) -> tuple[Any, ...]:
        return Receipt.from_bytes, (self.to_bytes(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Receipt) and self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        error = f"; {self.error}" if self.error else ""
        return f"<Receipt: {summary(self._table)}{error}>"


def table_of(receipt: Receipt) -> Table:
    """A receipt's columns, which are not part of the public API."""
    return receipt._table  # noqa: SLF001


def absences(table: Table) -> dict[str, str]:
    """For each call of which nothing is durable, why."""
    found = {}
    for row in np.flatnonzero(table.depths == 0).tolist():
        reason = REASONS[table.reasons[row]]
        detail = f": {table.error}" if reason == "sink_error" and table.error else ""
        found[table.call_ids[row]] = f"nothing of it was saved ({reason}{detail})"
    return found


def statuses(table: Table) -> dict[str, int]:
    """How many calls have each status."""
    unsaved, failed = int(np.count_nonzero(table.reasons)), int((table.depths == 0).sum())
    return {"saved": len(table.call_ids) - unsaved, "behind": unsaved - failed, "failed": failed}


def summary(table: Table) -> str:
    counts = np.bincount(table.reasons, minlength=len(REASONS)).tolist()
    why = [f"{reason}: {count}" for reason, count in zip(REASONS, counts, strict=True) if reason and count]
    text = ", ".join(f"{count} {status}" for status, count in statuses(table).items())
    return f"{text} ({', '.join(why)})" if why else text
