"""The live calls of one capture: a row of numbers for each, and their tokens in pooled pages.

Invariants:

1. Every change happens under `lock`, after all its checks have passed, and no I/O ever does. So a snapshot
   sees all that one method call brought, or none of it.
2. A change first writes beyond what counts, and then makes it count by assignments that are completed even if
   Ctrl-C strikes among them.
3. A row that is *pinned* keeps its contents, even after its call has been released.
"""

import math
import threading
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture import inputs
from rl_checkpoint.capture.call import (
    FIELDS,
    NO_EXTRAS,
    REVISION,
    SEQUENCE,
    Column,
    Contents,
    Extras,
    Marks,
    Snapshot,
    State,
)
from rl_checkpoint.capture.metadata import Metadata, selected, updated
from rl_checkpoint.capture.pages import ColumnPool, Vector, enlarged
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.columns import Numbers, Objects, distinct, objects, repeated
from rl_checkpoint.format.prefix import Prefix, context_tokens, merged, verified_prefix
from rl_checkpoint.format.receipt import NO_LIMIT, numbers
from rl_checkpoint.format.records import NO_HEAD, Head
from rl_checkpoint.runtime import checks

BAD_ARGUMENTS = (InvalidValueError, InvalidTypeError)
_UNKNOWN = "unknown call: it was never begun, or has been released"

Assignment = tuple[Any, Any, Any]
"""A container, an index into it, and the value to put there."""


def about(call_id: object, error: Exception) -> Exception:
    """The same refusal, naming its call."""
    return type(error)(f"call {checks.shown(call_id)}: {error}")


Cursor = tuple[int, int, int, int]
"""A call's row, its policy version, its page's offset, and the length up to which all three hold."""


class CallTable:
    """`live` has each call's row, in the order they began. A call's row is also its tape in `tokens`."""

    def __init__(self, *, notes_releases: bool = False) -> None:
        # An RLock knows which thread holds it, so a signal handler that has interrupted the holder can be
        # detected.
        self.lock = threading.RLock()
        self.live: dict[str, int] = {}
        self._contents = Contents()
        self.tokens = self._contents.tokens
        self.cursors: dict[str, Cursor] = {}
        """Where `Capture.append` puts each call's next token. A change to a call drops its cursor."""
        self.marks = Marks.unsaved(0)
        self.releases = 0
        """How many calls were released or rewound, and so may have left dead records."""
        self.closed = False

        self._revisions, self._span_counts, self._contexts = Vector(), Vector(np.int32), Vector()
        self._versions, self._max_lengths = Vector(), Vector()
        self._plain_until = Vector()
        """Up to this length, a generated token of the call's version changes nothing but its length."""
        self.carried = Vector(np.int8)
        """Whether an earlier checkpoint may hold the call, in records that this capture does not have."""
        self.gone = Vector(np.int8)
        """Whether the row's call has been released or rewound."""
        self._pins, self._serials = Vector(np.int32), self._contents.serials
        self._first_serials = Vector()
        """For a row that a rewind has made, the serial number of the call's first row. Else 0."""
        self._point_fields = (
            *(self.tokens.lengths, self._revisions, self._span_counts),
            *(self._contexts, self._versions, self._max_lengths),
        )
        self._vectors = (
            *(*self._point_fields[1:], self._plain_until, self.carried, self.gone),
            *(self._pins, self._serials, self._first_serials),
        )
        self._extras: Objects = np.empty(0, object)
        self._pools: dict[tuple[str, str, tuple[int, ...]], ColumnPool] = {}
        self._capacity = self._admitted = 0

        self._listing: tuple[Objects, Numbers] | None = None
        """The ids and rows of `live`, until it changes."""
        self._stepped: tuple[list[str], Numbers] | None = None
        """The ids and rows of the last step, until a call is released."""
        self._generated_elsewhere = 0
        """The generated tokens that have left the live calls, less those that came in resumed ones."""
        self._released: set[str] = set()
        self._watched: set[str] | None = None if notes_releases else set()
        """The ids whose release is noted. None stands for all."""

    def check_open(self) -> None:
        if self.closed:
            raise InvalidValueError("the capture is closed")

    def close(self) -> None:
        with self.lock:
            self.cursors.clear()
            self.closed = True

    def find(self, call_id: str) -> int:
        """A live call's row. Hold `lock`."""
        row = self.live.get(call_id) if isinstance(call_id, str) else None
        if row is None:
            raise InvalidValueError(_UNKNOWN)
        return row

    # Rows.

    def begin(self, call_id: str, head: Head, columns: inputs.Columns) -> None:
        with self.lock:
            self._check_new([call_id])
            row = self.tokens.open()
            self._grow()
            placed = {}
            for name, rows in columns.items():
                placed[name] = _, _, pool, tape = self._column(row, name, rows)
                if pool:
                    pool.write(tape, len(rows), [rows.reshape(-1).view(np.uint8).data])
                    pool.lengths.one[tape] = len(rows)
            self._contents.heads.put(row, head)
            self._extras[row] = Extras(columns=placed) if placed else NO_EXTRAS
            self._max_lengths.one[row] = _max_length(head.limit, 0, None)
            self._serials.one[row] = self._admitted = self._admitted + 1
            self._listing = None
            self.live[call_id] = row

    def admit(self, calls: Calls) -> Numbers:
        """Makes all these calls live or none, with nothing of them saved, and returns their rows."""
        with self.lock:
            self._check_new(calls.call_ids)
            rows = self._new_rows(calls)
            generated = int((self.tokens.lengths.all[rows] - self._contexts.all[rows]).sum())
            added, self._listing = dict(zip(calls.call_ids, rows.tolist(), strict=True)), None
            self._generated_elsewhere -= generated
            self.live |= added
            return rows

    def _check_new(self, call_ids: list[str]) -> None:
        self.check_open()
        if not self.live.keys().isdisjoint(call_ids):
            raise InvalidValueError("it is already live: release it first, or use another id")

    def reserve(self, calls: int) -> None:
        """Makes room at once for so many more calls."""
        with self.lock:
            self.tokens.reserve(calls)
            self._grow()

    def _new_rows(self, calls: Calls) -> Numbers:
        """A new row has zeros, since `_free` leaves them."""
        rows = self.tokens.open_many(len(calls.call_ids))
        self._grow()
        self.tokens.set_bases(rows, (calls.ids, calls.logprobs), calls.bounds)
        self._contents.heads.put(rows, calls.heads)
        self._extras[rows] = self._extras_of(calls, rows)
        spans = calls.spans.tolist()
        for row, its_spans in zip(rows.tolist(), spans, strict=True):
            self._contents.spans[row] = its_spans

        kinds, places = distinct(spans)
        summaries = numbers([_summary(kind) for kind in kinds]).reshape(-1, 5)[places]
        span_counts, earlier_context, last_start, versions, is_generating = summaries.T
        contexts = earlier_context + (np.diff(calls.bounds) - last_start) * (1 - is_generating)
        limits = calls.heads.limits
        is_endless = (limits == NO_LIMIT) | (limits > checks.MAX_INTEGER - contexts)
        max_lengths = np.where(is_endless, checks.MAX_INTEGER, limits + contexts)
        max_lengths[list(calls.finish_reasons)] = 0
        serials, self._admitted = self._admitted + 1 + np.arange(len(rows)), self._admitted + len(rows)
        for vector, values in (
            (self._span_counts, span_counts),
            (self._contexts, contexts),
            (self._versions, versions),
            (self._max_lengths, max_lengths),
            (self._plain_until, max_lengths * is_generating),
            (self._serials, serials),
        ):
            if values.any():  # Zeros take no memory until they are written.
                vector.all[rows] = values
        return rows

    def _extras_of(self, calls: Calls, rows: Numbers) -> Objects:
        extras = repeated(NO_EXTRAS, len(rows))
        finished = {reason: Extras(reason) for reason in set(calls.finish_reasons.values())}
        extras[list(calls.finish_reasons)] = objects(map(finished.get, calls.finish_reasons.values()))
        for place in calls.metadata.keys() | calls.columns.keys():
            placed = {}
            for name, values in calls.columns.get(place, {}).items():
                placed[name] = _, _, pool, tape = self._column(rows.item(place), name, values)
                if pool:
                    pool.set_bases(numbers([tape]), [values], numbers([0, len(values)]))
            metadata = Metadata.of(list(calls.metadata[place]), 0) if place in calls.metadata else None
            extras[place] = Extras(calls.finish_reasons.get(place), metadata, placed or NO_EXTRAS.columns)
        return extras

    def _grow(self) -> None:
        if (size := self.tokens.capacity) > self._capacity:
            for vector in self._vectors:
                vector.reserve(size)
            self.marks, self._extras = self.marks.enlarged(size), enlarged(self._extras, size, None)
            self._contents.reserve(size)
            self._capacity = size

    def _column(self, row: int, name: str, rows: NDArray[Any]) -> Column:
        """The place for a column that is about to get these as its first rows."""
        dtype, shape = rows.dtype.str, rows.shape[1:]
        if not len(rows):
            return Column(dtype, shape)
        pool = self._pool(name, dtype, shape)
        tape = pool.tape_of(row)
        pool.lengths.one[tape] = pool.rooms.one[tape] = 0  # An interrupted change may have left rows there.
        return Column(dtype, shape, pool, tape)

    def _pool(self, name: str, dtype: str, shape: tuple[int, ...]) -> ColumnPool:
        if (pool := self._pools.get((name, dtype, shape))) is None:
            pool = self._pools[name, dtype, shape] = ColumnPool(math.prod(shape) * np.dtype(dtype).itemsize)
        return pool

    def _free(self, row: int) -> None:
        for name, (dtype, shape, pool, _) in self._extras[row].columns.items():
            if pool:
                pool.close_tape_of(row)
                if pool.is_empty:
                    del self._pools[name, dtype, shape]
                elif pool.is_sparse:
                    pool.compact()
        self._contents.heads.put(row, NO_HEAD)
        self._contents.spans[row], self._extras[row] = (), NO_EXTRAS
        for vector in self._vectors:
            vector.one[row] = 0
        self.marks.clear(row)
        self.tokens.close(row)
        if self.tokens.is_sparse:
            self.cursors.clear()
            self.tokens.compact()

    def pin(self, rows: Numbers) -> None:
        with self.lock:
            self._pins.all[rows] += 1

    def unpin(self, rows: Numbers) -> None:
        with self.lock:
            self._pins.all[rows] -= 1
            for row in rows[self.gone.all[rows] > self._pins.all[rows]].tolist():
                self._free(row)

    def release(self, call_id: str) -> None:
        with self.lock:
            self._replace(call_id, self.find(call_id), None)

    def _replace(self, call_id: str, row: int, heir: int | None) -> None:
        self.cursors.pop(call_id, None)
        # No function is called among the next statements, so Ctrl-C cannot come between them.
        lengths, contexts = self.tokens.lengths.one, self._contexts.one
        self._generated_elsewhere += lengths[row] - contexts[row]
        self.releases += 1
        self.gone.one[row], self._listing, self._stepped = True, None, None
        if heir is None:
            del self.live[call_id]
            if self._watched is None or call_id in self._watched:
                self._released.add(call_id)
        else:
            self._generated_elsewhere -= lengths[heir] - contexts[heir]
            self.live[call_id] = heir
        if not self._pins.one[row]:
            self._free(row)

    def rewind(self, call_id: str, tokens: int, rows: Mapping[str, int], metadata: bytes) -> None:
        """Replaces a call by a shorter copy, since what a row holds may only grow."""
        with self.lock:
            self.check_open()
            row = self.find(call_id)
            state, length = self.state(row), self.tokens.lengths.one[row]
            if (reason := state.extras.finish_reason) is not None:
                raise InvalidValueError(f"it is finished ({reason}), and cannot be rewound")
            if tokens > length:
                raise InvalidValueError(f"it has {length} tokens, so it cannot keep {tokens}")
            if unknown := [name for name in rows if name not in state.column_rows]:
                known = checks.some(state.column_rows) or "none"
                raise InvalidValueError(f"it has no column {checks.some(unknown)}; its columns are: {known}")
            spans = 3 * sum(start < tokens for start in self._contents.spans[row][0 : state.spans : 3])
            counts = {name: min(count, rows.get(name, count)) for name, count in state.column_rows.items()}
            kept = self._prefix(call_id, row, tokens, state._replace(spans=spans, column_rows=counts))
            call = inputs.call_of(replace(kept, metadata=kept.metadata | merged([metadata])))
            first_rows = call.heads.first_rows
            first_rows[0] = tuple((name, min(n, counts.get(name, 0))) for name, n in first_rows[0])
            (heir,) = self._new_rows(call).tolist()
            self.carried.one[heir] = self.carried.one[row]
            self._first_serials.one[heir] = self._first_serial(row)
            self._pass_on_mark(row, heir)
            self._replace(call_id, row, heir)

    def _first_serial(self, row: int) -> int:
        return self._first_serials.one[row] or self._serials.one[row]

    def _pass_on_mark(self, row: int, heir: int) -> None:
        mark = self.marks.take([row])
        mark.points[:, REVISION] = -1
        self.marks.put([heir], mark)

    def move_marks(self, call_ids: Objects, rows: Numbers, marks: Marks) -> None:
        """Hold `lock`. A call that was rewound while its put was under way falls back to that record."""
        self.marks.put(rows, marks)
        points, first = self.marks.points, self._first_serial
        for at in np.flatnonzero(self.gone.all[rows]).tolist():
            row, heir = int(rows[at]), self.live.get(call_ids[at])
            is_heir = heir is not None and first(heir) == first(row) and points[heir, REVISION] < 0
            if heir is not None and is_heir and points[heir, SEQUENCE] < points[row, SEQUENCE]:
                self._pass_on_mark(row, heir)

    def watch(self, call_ids: Collection[str] | None) -> list[str]:
        """Note only these calls' releases from now on, and return those of them that have been released.

        With None, forget the releases so far, and note every one.
        """
        with self.lock:
            self._watched = None if call_ids is None else set(call_ids)
            self._released &= self._watched or set()
            return list(self._released)

    # Adding to one call.

    def add_listed(self, call_id: str, ids: list[int], logprobs: list[float], version: int | None) -> bool:
        """A short way for `add`, for generated tokens that fit into their page. Hold `lock`.

        If it returns False or raises, nothing has changed. Otherwise it has also moved the call's cursor.
        """
        row, tokens, count = self.live[call_id], self.tokens, len(ids)
        length, before, most = tokens.lengths.one[row], self._versions.one[row], self._max_lengths.one[row]
        version = before if version is None else version
        if self.closed or type(version) is not int or not before <= version <= checks.MAX_INTEGER:
            return False
        if not (0 < count == len(logprobs) and length + count <= most):
            return False
        room = tokens.rooms.one[row]
        room = room if length < room else tokens.turn_page(row)
        if length + count > room:
            return False
        offset = tokens.offsets.one[row]
        at = offset + length
        if count == 1:
            tokens.ids[at], tokens.logprobs[at] = ids[0], logprobs[0]
        else:
            tokens.ids[at : at + count] = array("I", ids)
            tokens.logprobs[at : at + count] = array("f", logprobs)
        if version != before or not self._plain_until.one[row]:
            end = self._span_counts.one[row]
            self._contents.add_span(row, end, (length, version, 1))
            # No function is called from here on, so Ctrl-C cannot come between these statements.
            self._span_counts.one[row], self._versions.one[row] = end + 3, version
            self._plain_until.one[row] = most
            self._revisions.one[row] += 1
        tokens.lengths.one[row] = length + count
        self.cursors[call_id] = row, version, offset, room if room < most else most
        return True

    def add(self, call_id: str, addition: inputs.Addition) -> None:
        with self.lock:
            self.check_open()
            row = self.find(call_id)
            ids, logprobs, generated, version, columns, metadata, finish_reason = addition
            count, length = len(ids) // 4, self.tokens.lengths.one[row]
            self._check(row, count, generated, version, columns, finish_reason)
            extras = before = self._extras[row]
            if metadata is not None:
                changed = updated(extras.metadata, self._contents.heads.metadata[row], metadata)
                extras = extras if changed is extras.metadata else Extras(extras[0], changed, extras[2])
            if finish_reason and not extras.finish_reason:
                extras = Extras(finish_reason, *extras[1:])
            changes: list[Assignment] = []
            for name, rows in columns.items() if columns else ():
                extras = self._with_column(row, extras, name, rows)
                _, _, pool, tape = extras.columns[name]
                if pool and len(rows):
                    pool.write(tape, len(rows), [rows.reshape(-1).view(np.uint8).data])
                    changes.append((pool.lengths.one, tape, pool.lengths.one[tape] + len(rows)))
            spans, end = self._contents.spans[row], self._span_counts.one[row]
            version = self._versions.one[row] if version is None else version
            if count and (not end or spans[end - 2] != version or spans[end - 1] != generated):
                self._contents.add_span(row, end, (length, version, int(generated)))
                spans, end = self._contents.spans[row], end + 3
                changes += (self._span_counts.one, row, end), (self._versions.one, row, version)
            if changes or extras is not before or (count and not generated):
                self.cursors.pop(call_id, None)
                context = self._contexts.one[row] + (0 if generated else count)
                limit = _max_length(self._contents.heads.limits.item(row), context, extras.finish_reason)
                changes += (
                    (self._extras, row, extras),
                    (self._contexts.one, row, context),
                    (self._max_lengths.one, row, limit),
                    (self._plain_until.one, row, limit if end and spans[end - 1] else 0),
                    (self._revisions.one, row, self._revisions.one[row] + 1),
                )
            self.tokens.write(row, count, [ids], [logprobs])
            _assign([*changes, (self.tokens.lengths.one, row, length + count)])

    def _check(
        self,
        row: int,
        count: int,
        generated: bool,
        version: int | None,
        columns: inputs.Columns | None,
        finish_reason: str | None = None,
    ) -> None:
        (finished, _, held), length = self._extras[row], self.tokens.lengths.one[row]
        if finished is not None:
            if count:
                raise InvalidValueError(f"it is finished ({finished}), and takes no more tokens")
            if finish_reason not in (None, finished):
                raise InvalidValueError(f"it is already finished, with reason {finished!r}")
        if count and generated and length + count > self._max_lengths.one[row]:
            raise InvalidValueError(
                f"{length - self._contexts.one[row]} + {count} tokens exceed "
                f"max_new_tokens={self._contents.heads.limits[row]}"
            )
        if version is not None and version < self._versions.one[row]:
            raise InvalidValueError(
                f"policy version {version} is lower than its last, {self._versions.one[row]}"
            )
        for name, rows in columns.items() if columns else ():
            column = held.get(name)
            if column and column.pool and len(rows) and column[:2] != (rows.dtype.str, rows.shape[1:]):
                raise InvalidValueError(
                    f"column {name!r} has dtype {np.dtype(column.dtype)} and row shape {column.shape}, "
                    f"not dtype {rows.dtype} and row shape {rows.shape[1:]}"
                )

    def _with_column(self, row: int, extras: Extras, name: str, rows: NDArray[Any]) -> Extras:
        """Extras with a column that can take these rows. A column's first real row fixes its type."""
        column = extras.columns.get(name)
        if column and (column.pool or not len(rows)):
            return extras
        column = self._column(row, name, rows)
        return Extras(extras.finish_reason, extras.metadata, {**extras.columns, name: column})

    # Adding to many calls.

    def add_step(
        self,
        call_ids: list[str],
        ids: NDArray[np.uint32],
        logprobs: NDArray[np.float32],
        version: int | None,
        columns: inputs.Columns | None,
    ) -> None:
        """One token, and one row of each column, for each call."""
        with self.lock:
            self.check_open()
            rows = self._rows_of_step(call_ids)
            lengths = self.tokens.lengths.all[rows]
            is_turning = lengths >= self._plain_until.all[rows]
            if version is not None:
                is_turning |= self._versions.all[rows] != version
            changes: list[Assignment] = [(self.tokens.lengths.all, rows, lengths + 1)]
            if len(turning := np.flatnonzero(is_turning)):
                self.cursors.clear()
                changes += self._begin_spans(call_ids, turning, rows[turning], version)
            if columns and call_ids:
                changes += self._step_columns(call_ids, rows, columns)
            if len(changes) > 1:
                revised = rows if columns else rows[turning]
                changes.append((self._revisions.all, revised, self._revisions.all[revised] + 1))
            self.tokens.scatter(rows, lengths, ids, logprobs)
            _assign(changes)

    def _rows_of_step(self, call_ids: list[str]) -> Numbers:
        try:
            if self._stepped and self._stepped[0] == call_ids:
                return self._stepped[1]
            rows = list(map(self.live.__getitem__, call_ids))
        except (TypeError, ValueError):
            raise InvalidTypeError(f"call ids must be strings, not {checks.some(call_ids)}") from None
        except KeyError as error:
            raise about(error.args[0], InvalidValueError(_UNKNOWN)) from None
        if len(set(rows)) < len(rows):
            last = {call_id: at for at, call_id in enumerate(call_ids)}
            repeated = next(call_id for at, call_id in enumerate(call_ids) if last[call_id] != at)
            raise about(repeated, InvalidValueError("it stands twice in one step"))
        self._stepped = call_ids, np.fromiter(rows, np.int64, len(rows))
        return self._stepped[1]

    def _check_in_step(self, call_id: str, version: int | None, columns: inputs.Columns | None) -> None:
        try:
            self._check(self.live[call_id], 1, True, version, columns)
        except BAD_ARGUMENTS as error:
            raise about(call_id, error) from None

    def _begin_spans(
        self, call_ids: list[str], places: Numbers, rows: Numbers, version: int | None
    ) -> list[Assignment]:
        lengths = self.tokens.lengths.all[rows]
        limits = self._max_lengths.all[rows]
        ends = self._span_counts.all[rows]
        before = self._versions.all[rows]
        versions = before if version is None else np.full_like(before, version)
        for at in places[(lengths >= limits) | (versions < before)][:1].tolist():
            self._check_in_step(call_ids[at], version, None)
        new = zip(lengths.tolist(), versions.tolist() if version is None else repeat(version), repeat(1))
        for row, end, span in zip(rows.tolist(), ends.tolist(), new, strict=True):
            self._contents.add_span(row, end, span)
        return [
            (self._span_counts.all, rows, ends + 3),
            (self._versions.all, rows, versions),
            (self._plain_until.all, rows, limits),
        ]

    def _step_columns(self, call_ids: list[str], rows: Numbers, columns: inputs.Columns) -> list[Assignment]:
        changes: list[Assignment] = []
        extras: dict[int, Extras] = {}
        found = []
        for name, values in columns.items():
            pool = self._pools.get((name, values.dtype.str, values.shape[1:]))
            tapes = pool.tapes_of(rows) if pool else np.full(len(rows), -1)
            is_new = (tapes < 0) | (pool.lengths.all[tapes] == 0) if pool and pool.capacity else tapes < 0
            for at in (new := np.flatnonzero(is_new).tolist()):
                if name in self._extras[rows[at]].columns:
                    self._check_in_step(call_ids[at], None, {name: values})
            found.append((name, values, pool, tapes, new))
        for name, values, pool, tapes, new in found:
            for at in new:
                row = int(rows[at])
                extras[row] = self._with_column(row, extras.get(row) or self._extras[row], name, values)
                _, _, pool, tapes[at] = extras[row].columns[name]
            assert pool is not None
            lengths = pool.lengths.all[tapes]
            pool.scatter(tapes, lengths, values)
            changes.append((pool.lengths.all, tapes, lengths + 1))
        return changes + [(self._extras, row, new) for row, new in extras.items()]

    # Reading.

    def state(self, row: int) -> State:
        """Hold `lock`."""
        extras = self._extras[row]
        counts = {
            name: pool.lengths.one[tape] if pool else 0 for name, (_, _, pool, tape) in extras.columns.items()
        }
        return State(
            self._revisions.one[row], self._span_counts.one[row], self._contexts.one[row], extras, counts
        )

    def prefix(self, call_id: str, keys: Collection[Any] | None = None) -> Prefix:
        with self.lock:
            row = self.find(call_id)
            return self._prefix(call_id, row, self.tokens.lengths.one[row], self.state(row), keys)

    def _prefix(
        self, call_id: str, row: int, length: int, state: State, keys: Collection[Any] | None = None
    ) -> Prefix:
        head, (finish_reason, metadata, columns) = self._contents.heads.at(row), state.extras
        arrays = {}
        for name, column in columns.items():
            count = state.column_rows[name]
            arrays[name] = np.frombuffer(column.read(0, count), column.dtype).reshape(count, *column.shape)
        return verified_prefix(
            {
                "call_id": call_id,
                "prompt_ids": np.frombuffer(memoryview(head.prompt).tobytes(), np.uint32),
                "token_ids": np.frombuffer(self.tokens.read(row, 0, length, 0), np.uint32),
                "logprobs": np.frombuffer(self.tokens.read(row, 0, length, 1), np.float32),
                "columns": arrays,
                "finish_reason": finish_reason,
                "max_new_tokens": None if head.limit == NO_LIMIT else head.limit,
                "sampling": codec.unpack(head.sampling),
                "metadata": selected(metadata, head.metadata, keys),
                "_spans": list(self._contents.spans[row][: state.spans]),
                "_first_metadata": head.metadata,
                "_first_rows": head.first_rows,
                "_origin": None,
            }
        )

    def is_saved(self, row: int) -> bool:
        """Hold `lock`."""
        return bool(self.marks.take([row]).are_at(self.points(numbers([row])))[0])

    def ids(self) -> list[str]:
        with self.lock:
            return list(self.live)

    def listing(self) -> tuple[Objects, Numbers]:
        """The ids and rows of the live calls. Hold `lock`."""
        if self._listing is None:
            count = len(self.live)
            self._listing = (
                np.fromiter(self.live, object, count),
                np.fromiter(self.live.values(), np.int64, count),
            )
        return self._listing

    def serials(self) -> list[int]:
        with self.lock:
            return cast(list[int], self._serials.all[self.listing()[1]].tolist())

    def totals(self) -> tuple[int, int, int]:
        """The number of live calls, their unsaved tokens, and the generated tokens given so far."""
        with self.lock:
            rows = self.listing()[1]
            tokens = int(self.tokens.lengths.all[rows].sum())
            return len(rows), tokens - int(self.marks.take(rows).saved_lengths.sum()), self._generated()

    def _generated(self) -> int:
        rows = self.listing()[1]
        generated = self.tokens.lengths.all[rows] - self._contexts.all[rows]
        return self._generated_elsewhere + int(generated.sum())

    def points(self, rows: Numbers) -> Numbers:
        """Hold `lock`."""
        points = np.zeros((len(rows), FIELDS), np.int64, order="F")
        for field, vector in enumerate(self._point_fields):
            if np.count_nonzero(values := vector.all[rows]):  # Zeros take no memory until they are written.
                points[:, field] = values
        return points

    def snapshot(self, call_ids: Collection[str] | None) -> Snapshot:
        """Those of these calls that are live, or all, in the order they began."""
        with self.lock:
            self.tokens.keep_spare_pages()
            ids, rows = self.listing()
            if call_ids is not None:
                is_wanted = np.zeros(self._capacity + 1, np.bool_)
                is_wanted[np.fromiter(map(self.live.get, call_ids, repeat(-1)), np.int64)] = True
                ids, rows = ids[is_wanted[rows]], rows[is_wanted[rows]]
            self.pin(rows)
            return Snapshot(
                self._contents,
                ids,
                rows,
                self.points(rows),
                self._extras[rows],
                {pool: pool.lengths.all.copy() for pool in self._pools.values()},
                self.releases,
                self._generated(),
            )


def _summary(spans: Sequence[int]) -> tuple[int, ...]:
    """How many numbers the spans are, the context before the last span, and the last span."""
    return (len(spans), context_tokens(spans, spans[-3]), *spans[-3:]) if spans else (0, 0, 0, 0, 0)


def _max_length(limit: int, context: int, finish_reason: str | None) -> int:
    if finish_reason:
        return 0
    return checks.MAX_INTEGER if limit == NO_LIMIT else min(limit + context, checks.MAX_INTEGER)


def _assign(changes: Sequence[Assignment]) -> None:
    try:
        for container, index, value in changes:
            container[index] = value
    except BaseException:  # Ctrl-C must not leave a part of a change.
        for container, index, value in changes:
            container[index] = value
        raise
