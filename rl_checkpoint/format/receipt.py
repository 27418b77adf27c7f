"""`Receipt`: the result of a cut, which says how much of each call is saved and in which batches.

A receipt holds no tokens. Inside the library it is a `ReceiptTable`, with one array per field, so that a
driver can handle a million calls without an object for each.

Invariant: a receipt names each batch by its key *and* its digest, so no other bytes can pass for that batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np

from rl_checkpoint.format import codec
from rl_checkpoint.format.arrays import Numbers, bounds_of, compact, numbers, pack_vector, unpack_vector
from rl_checkpoint.format.codec import natural, require, strings, typed

RECEIPT = codec.FrameType("receipt", b"RLCR")

Status = Literal["saved", "behind", "failed"]
Reason = Literal["deadline", "sink_error", "unknown_call"]

REASONS: tuple[Reason | None, ...] = (None, "deadline", "sink_error", "unknown_call")
SAVED, DEADLINE, SINK_ERROR, UNKNOWN_CALL = range(4)
"""The indices into `REASONS`, which are what a table stores."""
NO_LIMIT = -1
"""Stands for `max_new_tokens=None` in an integer array."""

_PER_CALL = ("reasons", "tokens", "remaining", "depths", "context", "versions")
_ZERO_IF_ABSENT = ("context", "versions")


@dataclass(frozen=True, slots=True)
class Ack:
    """A cut's acknowledgement of one call.

    Attributes:
        status: `"saved"` if all that the call held at the cut is in the sink, `"behind"` if only an earlier
            state of it is, and `"failed"` if nothing of it is.
        tokens: How many response tokens of the call are in the sink.
        reason: None if the call is saved. Otherwise `"deadline"`, `"sink_error"`, or `"unknown_call"` for an
            id that the capture does not hold.
    """

    status: Status
    tokens: int
    reason: Reason | None


@dataclass(frozen=True, eq=False)
class ReceiptTable:
    """A receipt as arrays, with a row for each call. A manifest lists its calls in this form too.

    Treat the arrays as read-only, except in a table that `take` has just returned.
    """

    call_ids: list[str] = field(default_factory=list)
    reasons: Numbers = field(default_factory=numbers)
    """For each call, why it is not fully saved, as an index into `REASONS`."""
    tokens: Numbers = field(default_factory=numbers)
    """How many response tokens of each call are durable."""
    remaining: Numbers = field(default_factory=numbers)
    """How many tokens each call may still generate: 0 once it is finished, and `NO_LIMIT` without a limit."""
    depths: Numbers = field(default_factory=numbers)
    """How many records make up each call. Zero means that nothing of it is durable."""
    context: Numbers = field(default_factory=numbers)
    """How many of `tokens` were not generated."""
    versions: Numbers = field(default_factory=numbers)
    """The policy version of each call's last durable token."""
    links: Numbers = field(default_factory=numbers)
    """For each record, call after call and oldest first, the index of its batch in `keys`."""
    keys: list[str] = field(default_factory=list)
    """The batches that the links name, and any others that the capture still needs."""
    digests: list[int] = field(default_factory=list)
    error: str | None = None
    """The sink's error, if a put failed."""
    name: str = ""
    """The name of the capture that made the receipt."""
    source: str = ""
    """The part of a batch key that identifies this opening of that capture."""
    mark: int = 0
    """The puts of `source` below this sequence number are *settled*: if such a batch is not in `keys`, no
    call can come to need it, and it may be deleted. This is unrelated to a call's mark in `capture/`.
    """

    @classmethod
    def absent(cls, call_ids: list[str], reason: int) -> "ReceiptTable":
        """Returns a table of calls of which nothing is durable, all for the same reason."""
        zeros = np.zeros(len(call_ids), np.int64)
        return cls(call_ids, zeros + reason, zeros, zeros, zeros, zeros, zeros)

    @cached_property
    def bounds(self) -> Numbers:
        """Call `i` has the links from `bounds[i]` to `bounds[i + 1]`."""
        return bounds_of(self.depths)

    @cached_property
    def rows(self) -> dict[str, int]:
        """Each call's row, by its id."""
        return dict(zip(self.call_ids, range(len(self.call_ids)), strict=True))

    @property
    def generated(self) -> Numbers:
        return self.tokens - self.context

    def first_key(self, row: int) -> str | None:
        """Returns the key of the batch with a call's oldest record, or None if it has no records."""
        return self.keys[self.links[self.bounds[row]]] if self.depths[row] else None

    def last_key(self, row: int) -> str | None:
        """Returns the key of the batch with a call's newest record, or None if it has no records."""
        return self.keys[self.links[self.bounds[row + 1] - 1]] if self.depths[row] else None

    def take(self, rows: Any) -> "ReceiptTable":
        """Returns a new table of these rows, with only the batches that they name."""
        rows = numbers(rows)
        depths = self.depths[rows]
        shifts = self.bounds[rows] - (np.cumsum(depths) - depths)
        links = self.links[np.arange(depths.sum()) + np.repeat(shifts, depths)]
        used = np.bincount(links, minlength=len(self.keys)) > 0
        indices = np.flatnonzero(used).tolist()
        return replace(
            self,
            call_ids=list(map(self.call_ids.__getitem__, rows.tolist())),
            links=(np.cumsum(used) - 1)[links],
            keys=[self.keys[at] for at in indices],
            digests=[self.digests[at] for at in indices],
            **{column: getattr(self, column)[rows] for column in _PER_CALL},
        )

    def part(self, rows: Numbers) -> "ReceiptTable":
        """Like `take`, for distinct rows in rising order. If they are all the rows, it avoids the copy."""
        return self.trimmed() if len(rows) == len(self.call_ids) else self.take(rows)

    def trimmed(self) -> "ReceiptTable":
        """Returns the table without the batches that no link names."""
        is_named = np.bincount(self.links, minlength=len(self.keys)) > 0
        return self if is_named.all() else self.take(np.arange(len(self.call_ids)))

    def only(self, call_ids: Any) -> "ReceiptTable":
        """Returns the rows whose id is in the given set."""
        return self.take([row for row, call_id in enumerate(self.call_ids) if call_id in call_ids])

    def without(self, call_ids: Any) -> "ReceiptTable":
        """Returns the rows whose id is not among the given ones."""
        return self.only(self.rows.keys() - call_ids)

    def behind(self) -> "ReceiptTable":
        """Returns the calls of which something is durable, each marked as lacking its newest changes."""
        durable = self.take(np.flatnonzero(self.depths))
        durable.reasons[:] = DEADLINE
        return durable

    def overlaid(self, other: "ReceiptTable") -> "ReceiptTable":
        """Returns this table with the other's rows added, replacing any that have the same ids.

        Every batch of both tables stays listed, since a capture may still need one that no row names.
        """
        if not other.call_ids:
            return self
        both = ReceiptTable.join([self, other])
        merged = both.take(list(both.rows.values()))
        indices = {key: at for at, key in enumerate(both.keys)}
        links = numbers([indices[key] for key in merged.keys])[merged.links]
        writer: dict[str, Any] = {"name": self.name, "source": self.source, "mark": self.mark}
        return replace(merged, links=links, keys=both.keys, digests=both.digests, **writer)

    @classmethod
    def join(cls, tables: Sequence["ReceiptTable"]) -> "ReceiptTable":
        """Concatenates the rows of the tables. The result has no name, source or mark."""
        indices: dict[tuple[str, int], int] = {}
        links = [numbers()]
        for table in tables:
            batches = zip(table.keys, table.digests, strict=True)
            links.append(numbers([indices.setdefault(batch, len(indices)) for batch in batches])[table.links])
        columns: dict[str, Any] = {
            column: np.concatenate([numbers(), *(getattr(table, column) for table in tables)])
            for column in _PER_CALL
        }
        return cls(
            call_ids=list(chain.from_iterable(table.call_ids for table in tables)),
            links=np.concatenate(links),
            keys=[key for key, _ in indices],
            digests=[digest for _, digest in indices],
            error=next((table.error for table in tables if table.error), None),
            **columns,
        )

    def _distinct(self) -> "ReceiptTable":
        """Lists each batch only once, since a reader would hold a copy of it for each time it is listed."""
        if len(set(self.keys)) == len(self.keys):
            return self
        joined = ReceiptTable.join([self])
        return replace(self, links=joined.links, keys=joined.keys, digests=joined.digests)

    def to_bytes(self) -> bytes:
        """Encodes the table as a checksummed frame."""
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
                header[column] = pack_vector(getattr(table, column))
        return codec.encode_frame(RECEIPT, header).to_bytes()

    @classmethod
    def from_bytes(cls, data: codec.Bytes) -> "ReceiptTable":
        """Verifies and decodes a table. Raises `DamagedError` or `FormatVersionError`."""
        frame = codec.decode_frame(RECEIPT, data)
        with codec.decoding(RECEIPT):
            header = typed(codec.unpack(frame.header), dict)
            header = dict.fromkeys(_ZERO_IF_ABSENT, (1, bytes(len(header["calls"])))) | header
            columns: dict[str, Any] = {
                name: compact(unpack_vector(*header[name])) for name in (*_PER_CALL, "links")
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


class Receipt:
    """The result of `Capture.cut`: how much of each call is saved, and where in the sink it lies.

    A receipt holds no tokens, so it is small. Keep `to_bytes()` with your own checkpoint. The receipt and the
    sink are all that `restore` needs.
    """

    def __init__(self, table: ReceiptTable) -> None:
        self._table = table

    @cached_property
    def acks(self) -> Mapping[str, Ack]:
        """The `Ack` of each call, by call id."""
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
        """The text of the sink's error if a put failed after all its retries, and otherwise None."""
        return self._table.error

    def to_bytes(self) -> bytes:
        """Encodes the receipt.

        Returns:
            Checksummed bytes, which `from_bytes` reads in this release and all later ones.
        """
        return self._table.to_bytes()

    @classmethod
    def from_bytes(cls, data: codec.Bytes) -> "Receipt":
        """Verifies and decodes a receipt.

        Args:
            data: The result of `to_bytes`.

        Returns:
            A receipt equal to the one that was encoded.

        Raises:
            DamagedError: The bytes were changed or cut short, or are not a receipt.
            FormatVersionError: A newer release wrote the receipt.
            TypeError: `data` is not bytes.
        """
        return cls(ReceiptTable.from_bytes(data))

    def __reduce__(self) -> tuple[Any, ...]:
        return Receipt.from_bytes, (self.to_bytes(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Receipt) and self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        error = f"; {self.error}" if self.error else ""
        return f"<Receipt: {summary(self._table)}{error}>"


def table_of(receipt: Receipt) -> ReceiptTable:
    """Returns a receipt's arrays, which are not part of the public API."""
    return receipt._table  # noqa: SLF001


def absences(table: ReceiptTable) -> dict[str, str]:
    """Returns a message for each call of which nothing is durable, by call id."""
    found = {}
    for row in np.flatnonzero(table.depths == 0).tolist():
        reason = REASONS[table.reasons[row]]
        detail = f": {table.error}" if reason == "sink_error" and table.error else ""
        found[table.call_ids[row]] = f"nothing of it was saved ({reason}{detail})"
    return found


def statuses(table: ReceiptTable) -> dict[str, int]:
    """Counts the calls with each status."""
    unsaved = int(np.count_nonzero(table.reasons))
    failed = int((table.depths == 0).sum())
    return {"saved": len(table.call_ids) - unsaved, "behind": unsaved - failed, "failed": failed}


def summary(table: ReceiptTable) -> str:
    """Describes the table for a message, as in "3 saved, 1 behind, 0 failed (deadline: 1)"."""
    counts = np.bincount(table.reasons, minlength=len(REASONS)).tolist()
    why = [f"{reason}: {count}" for reason, count in zip(REASONS, counts, strict=True) if reason and count]
    text = ", ".join(f"{count} {status}" for status, count in statuses(table).items())
    return f"{text} ({', '.join(why)})" if why else text
