"""One call's buffers.

Invariant: buffers only grow, and a `State` never changes. So a length and a state describe the call
as of one instant for ever, and any thread may copy up to them without a lock. Nobody holds a view of
a buffer, since Python refuses to resize one that has a view.
"""

from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture import inputs
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Detail, Head, Rows, detail_size, record_overhead
from rl_checkpoint.format.prefix import Prefix, context_tokens, lineage_of, merged
from rl_checkpoint.runtime import checks


class Column(NamedTuple):
    """A column as of one instant. Later instants share `data`, and have more of it."""

    dtype: str
    shape: tuple[int, ...]
    rows: int
    nbytes: int
    data: bytearray


class State(NamedTuple):
    """All about a call that can change, but for its number of tokens."""

    spans: int
    """The length of `Call.spans`."""
    context: int
    """How many response tokens were not generated."""
    max_length: int
    """How long generating can make the response: 0 once it is finished."""
    finish_reason: str | None
    metadata: bytes
    columns: Mapping[str, Column]
    version: int
    """The policy version of the last token."""


# A *mark* says what is durable of a call: its length and state, its chain (see `Ledger`), and the key and
# sequence number of its last record's batch. It is a plain tuple, because a cut makes one for each call.
Mark = tuple[int, State | None, bytes, str | None, int]
UNSAVED: Mark = (0, None, b"", None, -1)
_NO_COLUMNS: Mapping[str, Column] = {}


class Call:
    """A live call: its tokens, its state, and how much of it is durable."""

    __slots__ = (
        "call_id",
        "carried",
        "fallback",
        "head",
        "ids",
        "logprobs",
        "overhead",
        "plain_until",
        "saved",
        "spans",
        "state",
        "successor",
        "version",
    )

    def __init__(self, call_id: str, head: Head) -> None:
        self.call_id = call_id
        self.head = head
        self.ids = array("I")
        self.logprobs = array("f")
        self.spans = array("q")
        self.state = self._state(0, 0, None, head.metadata, _NO_COLUMNS)
        self.version = 0
        # Up to this length, tokens of `version` may go straight into the buffers: they change no state.
        self.plain_until = -1
        self.saved = UNSAVED
        # A rewind replaces a call by a shorter one, its `successor`. Until that has a record of its own,
        # receipts give the mark of the call that it replaced, its `fallback`.
        self.fallback = UNSAVED
        self.successor: Call | None = None
        # True if an earlier checkpoint may hold the call, in records that this capture does not have.
        self.carried = False
        self.overhead = record_overhead(call_id)

    @classmethod
    def resumed(cls, prefix: Prefix) -> "Call":
        prompt = inputs.token_ids(prefix.prompt_ids, "prompt ids").tobytes()
        sampling = inputs.packed_map("sampling", prefix.sampling)
        spans, first_metadata, first_rows, _ = lineage_of(prefix)
        call = cls(prefix.call_id, Head(prompt, prefix.max_new_tokens, sampling, first_metadata, first_rows))
        ids, logprobs = inputs.tokens(prefix.token_ids, prefix.logprobs)
        if (len(ids) <= spans[-3]) if spans else len(ids):
            raise InvalidValueError("the prefix's tokens do not match its loss mask and versions")
        call.ids.frombytes(ids.tobytes())
        call.logprobs.frombytes(logprobs.tobytes())
        call.spans.extend(spans)
        call.state = call._state(
            len(spans),
            context_tokens(spans, len(ids)),
            prefix.finish_reason,
            inputs.packed_map("metadata", prefix.metadata),
            call._grown(inputs.columns(prefix.columns) or {}),
        )
        call.refresh()
        return call

    def _state(
        self,
        spans: int,
        context: int,
        finish_reason: str | None,
        metadata: bytes,
        columns: Mapping[str, Column],
    ) -> State:
        limit = self.head.max_new_tokens
        max_length = 0 if finish_reason else checks.MAX_INTEGER if limit is None else limit + context
        version = self.spans[spans - 2] if spans else 0
        return State(spans, context, max_length, finish_reason, metadata, columns, version)

    @property
    def _empty_state(self) -> tuple[int, int, int, None, bytes, Mapping[str, Column], int]:
        """The fields of the state that `begin` gives. A plain tuple is quicker to make."""
        return 0, 0, 0, None, self.head.metadata, _NO_COLUMNS, 0

    @property
    def generated(self) -> int:
        return len(self.ids) - self.state.context

    def refresh(self) -> None:
        """Recompute `version` and `plain_until`."""
        self.version = self.spans[-2] if self.spans else 0
        plain = self.spans and self.spans[-1] and self.state.finish_reason is None
        self.plain_until = self.state.max_length if plain else -1

    def check(self, addition: inputs.Addition) -> None:
        """Raise unless `add` can take this."""
        state, count = self.state, len(addition.ids) // 4
        if state.finish_reason is not None:
            if count:
                raise InvalidValueError(f"it is finished ({state.finish_reason}), and takes no more tokens")
            if addition.finish_reason not in (None, state.finish_reason):
                raise InvalidValueError(f"it is already finished, with reason {state.finish_reason!r}")
        if count and addition.generated and len(self.ids) + count > state.max_length:
            raise InvalidValueError(
                f"{len(self.ids) - state.context} + {count} tokens exceed "
                f"max_new_tokens={self.head.max_new_tokens}"
            )
        if addition.version is not None and addition.version < self.version:
            raise InvalidValueError(
                f"policy version {addition.version} is lower than its last, {self.version}"
            )
        for name, rows in (addition.columns or {}).items():
            column = state.columns.get(name)
            if (
                column
                and column.rows
                and len(rows)
                and (column.dtype, column.shape) != (rows.dtype.str, rows.shape[1:])
            ):
                raise InvalidValueError(
                    f"column {name!r} has dtype {np.dtype(column.dtype)} and row shape {column.shape}, "
                    f"not dtype {rows.dtype} and row shape {rows.shape[1:]}"
                )

    def add(self, addition: inputs.Addition) -> None:
        """Take a checked addition: all of it, or none even if an interrupt comes."""
        before, length, count = self.state, len(self.ids), len(addition.ids) // 4
        metadata = before.metadata
        if addition.metadata is not None:
            metadata = inputs.packed_map("metadata", merged([metadata, addition.metadata]))
        version = self.version if addition.version is None else addition.version
        spans = self.spans
        try:
            if count and (not spans or spans[-2] != version or spans[-1] != addition.generated):
                spans.extend((length, version, addition.generated))
            self.ids.frombytes(addition.ids)
            self.logprobs.frombytes(addition.logprobs)
            state = self._state(
                len(spans),
                before.context + (0 if addition.generated else count),
                addition.finish_reason or before.finish_reason,
                metadata,
                self._grown(addition.columns) if addition.columns else before.columns,
            )
            if state != before:
                self.state = state
            self.refresh()
        except BaseException:
            self.undo(length, before)
            raise

    def undo(self, length: int, state: State) -> None:
        """Take back what was added since this length and state, under the same hold of the lock."""
        del self.ids[length:], self.logprobs[length:], self.spans[state.spans :]
        for column in state.columns.values():
            del column.data[column.nbytes :]
        self.state = state
        self.refresh()

    def _grown(self, additions: inputs.Columns) -> Mapping[str, Column]:
        """The columns with these rows added. A column's first real row fixes its type."""
        columns = dict(self.state.columns)
        for name, rows in additions.items():
            old = columns.get(name)
            if old and not len(rows):
                continue
            count, data = (old.rows, old.data) if old else (0, bytearray())
            data += rows.reshape(-1).view(np.uint8).data
            columns[name] = Column(rows.dtype.str, rows.shape[1:], count + len(rows), len(data), data)
        return columns

    def prefix(self, length: int, state: State) -> Prefix:
        return Prefix(
            self.call_id,
            np.frombuffer(self.head.prompt, np.uint32),
            np.frombuffer(self.ids[:length].tobytes(), np.uint32),
            np.frombuffer(self.logprobs[:length].tobytes(), np.float32),
            {name: _array_of(column) for name, column in state.columns.items()},
            state.finish_reason,
            self.head.max_new_tokens,
            codec.unpack(self.head.sampling),
            codec.unpack(state.metadata),
            self.spans[: state.spans].tolist(),
            self.head.metadata,
            self.head.first_rows,
        )

    def detail(self, since: State | None, state: State) -> Detail:
        """What changed between two states. If `since` is None, that is everything."""
        spans, _, _, finish_reason, metadata, columns, _ = since or self._empty_state
        return Detail(
            None if since else self.head,
            self.spans[spans : state.spans].tolist(),
            None if finish_reason else state.finish_reason,
            None if state.metadata == metadata else _changed_entries(metadata, state.metadata),
            [
                _new_rows(name, columns.get(name), column)
                for name, column in state.columns.items()
                if column is not columns.get(name)
            ],
        )

    def detail_size(self, since: State | None, state: State) -> int:
        """The size of `detail`, without making it."""
        spans, _, _, _, metadata, columns, _ = since or self._empty_state
        return detail_size(
            None if since else self.head,
            state.spans - spans,
            state.finish_reason,
            None if state.metadata == metadata else state.metadata,
            [
                (name, column.nbytes - (columns[name].nbytes if name in columns else 0))
                for name, column in state.columns.items()
            ]
            if state.columns
            else (),
        )


def standing(calls: Iterable[Call]) -> list[Mark]:
    """The marks that a receipt gives for these calls."""
    return [call.saved if call.saved[1] else call.fallback for call in calls]


def _array_of(column: Column) -> NDArray[Any]:
    return np.frombuffer(bytes(column.data[: column.nbytes]), column.dtype).reshape(
        column.rows, *column.shape
    )


def _new_rows(name: str, old: Column | None, new: Column) -> Rows:
    start = old.rows if old else 0
    return Rows(name, new.dtype, new.shape, start, new.rows - start, new.data)


def _changed_entries(old: bytes, new: bytes) -> bytes:
    before = {key: codec.pack(value) for key, value in codec.unpack(old).items()}
    return codec.pack(
        {key: value for key, value in codec.unpack(new).items() if codec.pack(value) != before.get(key)}
    )
