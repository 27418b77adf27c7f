"""The live calls of one capture: a row of NumPy arrays for each call, with its tokens in a shared pool.

`Capture` adds to the table, and the save loop takes snapshots of it. With arrays, a decode step for thousands
of calls and a snapshot are each a few array operations. A *span* is a run of tokens that share a policy
version and a loss mask.

Invariants:

1. Every change happens under `lock`, after all its checks have passed. No I/O happens under it. So a snapshot
   sees either all that one method call added, or none of it.
2. A change first writes beyond the call's current lengths, where no reader looks. It then publishes the new
   lengths with assignments that are completed even if Ctrl-C interrupts them.
3. A row that a snapshot or a put has *pinned* keeps its contents, even after its call has been released.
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
from rl_checkpoint.capture.metadata import MetadataUpdates, selected, updated
from rl_checkpoint.capture.pages import ColumnPool, Vector, enlarged
from rl_checkpoint.capture.snapshot import (
    FIELDS,
    NO_EXTRAS,
    REVISION,
    SEQUENCE,
    CallColumn,
    CallExtras,
    CallState,
    CallTableContents,
    Marks,
    Snapshot,
)
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.arrays import Numbers, Objects, distinct, numbers, objects, repeated
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.prefix import Prefix, context_tokens, merge_maps, verified_prefix
from rl_checkpoint.format.receipt import NO_LIMIT
from rl_checkpoint.format.records import NO_HEAD, CallHead
from rl_checkpoint.runtime import checks

BAD_ARGUMENTS = (InvalidValueError, InvalidTypeError)
_UNKNOWN = "unknown call: it was never begun, or has been released"

Assignment = tuple[Any, Any, Any]
"""A container, an index into it, and the value to put there."""


def with_call_id(call_id: object, error: Exception) -> Exception:
    """Returns an error of the same type, whose message starts with the call's id."""
    return type(error)(f"call {checks.shown(call_id)}: {error}")


Cursor = tuple[int, int, int, int]
"""What `Capture.append` needs to add one token without a lookup: the call's row, its policy version, its
page's offset, and the length up to which those stay valid."""


class CallTable:
    """The live calls of one capture. Its methods raise `InvalidValueError` for a change that is not allowed.

    With `notes_releases`, the table remembers which calls were released, for `watch` to report.
    """

    def __init__(self, *, notes_releases: bool = False) -> None:
        # An RLock knows which thread holds it, so a signal handler that has interrupted the holder can be
        # detected.
        self.lock = threading.RLock()
        self.live: dict[str, int] = {}
        """Each call's row, in the order the calls began. The row is also the call's buffer in `tokens`."""
        self._contents = CallTableContents()
        self.tokens = self._contents.tokens
        self.cursors: dict[str, Cursor] = {}
        """By call id, where the next token goes. Any change that makes a cursor wrong must drop it."""
        self.marks = Marks.unsaved(0)
        """How much of each row is durable."""
        self.releases = 0
        """How many calls have been released or rewound. Each may have left records that nobody needs."""
        self.closed = False

        self._revisions = Vector()
        self._span_counts = Vector(np.int32)
        self._contexts = Vector()
        """How many of each call's response tokens are context, and were not generated."""
        self._versions = Vector()
        """The policy version of each call's last token."""
        self._max_lengths = Vector()
        """The length up to which each call may generate, or 0 once it is finished."""
        self._same_span_until = Vector()
        """Below this length, a generated token of the call's version only extends its last span. It is 0 if
        the next generated token must begin a new span."""
        self.carried = Vector(np.int8)
        """Whether an earlier checkpoint may hold the call, in records that this capture does not know of."""
        self.gone = Vector(np.int8)
        """Whether the row's call has been released or rewound."""
        self._pins = Vector(np.int32)
        self._serials = self._contents.serials
        self._first_serials = Vector()
        """For a row that a rewind has made, the serial number of the call's original row, and otherwise 0."""
        # These vectors are in the order of the progress fields, which `snapshot.py` describes.
        self._progress_fields = (
            self.tokens.lengths,
            self._revisions,
            self._span_counts,
            self._contexts,
            self._versions,
            self._max_lengths,
        )
        self._vectors = (
            *self._progress_fields[1:],
            self._same_span_until,
            self.carried,
            self.gone,
            self._pins,
            self._serials,
            self._first_serials,
        )
        self._extras: Objects = np.empty(0, object)
        self._pools: dict[tuple[str, str, tuple[int, ...]], ColumnPool] = {}
        self._capacity = 0
        self._admitted = 0
        """How many rows have ever been filled, which is also the latest serial number."""

        self._listing: tuple[Objects, Numbers] | None = None
        """A cache of the ids and rows of `live`, cleared whenever that changes."""
        self._last_step: tuple[list[str], Numbers] | None = None
        """A cache of the ids and rows of the last decode step, cleared when a call is released or rewound."""
        self._generated_offset = 0
        """Added to the live calls' generated tokens, this gives all that the capture was ever given. It
        counts the tokens of released calls, minus those that resumed calls arrived with."""
        self._released: set[str] = set()
        self._watched: set[str] | None = None if notes_releases else set()
        """The ids whose release is recorded in `_released`. None stands for all."""

    def check_open(self) -> None:
        """Raises `InvalidValueError` if the capture is closed."""
        if self.closed:
            raise InvalidValueError("the capture is closed")

    def close(self) -> None:
        """Refuses all further additions. The calls can still be read and released."""
        with self.lock:
            self.cursors.clear()
            self.closed = True

    def find(self, call_id: str) -> int:
        """Returns a live call's row, or raises `InvalidValueError`. The caller must hold `lock`."""
        row = self.live.get(call_id) if isinstance(call_id, str) else None
        if row is None:
            raise InvalidValueError(_UNKNOWN)
        return row

    # Adding and removing calls.

    def begin(self, call_id: str, head: CallHead, columns: inputs.Columns) -> None:
        """Adds a call with an empty response, and with the given first rows of its columns."""
        with self.lock:
            self._check_new([call_id])
            row = self.tokens.open()
            self._grow()
            row_columns = {}
            for name, rows in columns.items():
                row_columns[name] = self._new_column(row, name, rows)
                _, _, pool, buffer = row_columns[name]
                if pool:
                    pool.write(buffer, len(rows), [rows.reshape(-1).view(np.uint8).data])
                    pool.lengths.view[buffer] = len(rows)
            self._contents.heads.put(row, head)
            self._extras[row] = CallExtras(columns=row_columns) if row_columns else NO_EXTRAS
            self._max_lengths.view[row] = _max_length(head.limit, 0, None)
            self._admitted += 1
            self._serials.view[row] = self._admitted
            self._listing = None
            self.live[call_id] = row

    def admit(self, calls: VerifiedCalls) -> Numbers:
        """Makes all these restored calls live, or none, with nothing saved, and returns their rows."""
        with self.lock:
            self._check_new(calls.call_ids)
            rows = self._new_rows(calls)
            generated = int((self.tokens.lengths.array[rows] - self._contexts.array[rows]).sum())
            added = dict(zip(calls.call_ids, rows.tolist(), strict=True))
            # No function is called among the next statements, so Ctrl-C cannot come between them.
            self._listing = None
            self._generated_offset -= generated
            self.live |= added
            return rows

    def _check_new(self, call_ids: list[str]) -> None:
        self.check_open()
        if not self.live.keys().isdisjoint(call_ids):
            raise InvalidValueError("it is already live: release it first, or use another id")

    def reserve(self, calls: int) -> None:
        """Makes room for this many more calls in one step."""
        with self.lock:
            self.tokens.reserve(calls)
            self._grow()

    def _new_rows(self, calls: VerifiedCalls) -> Numbers:
        """Fills a row for each call, without making it live. Fresh and freed rows both start as zeros."""
        rows = self.tokens.open_many(len(calls.call_ids))
        self._grow()
        self.tokens.set_bases(rows, (calls.ids, calls.logprobs), calls.bounds)
        self._contents.heads.put(rows, calls.heads)
        self._extras[rows] = self._extras_of(calls, rows)
        spans = calls.spans.tolist()
        for row, call_spans in zip(rows.tolist(), spans, strict=True):
            self._contents.spans[row] = call_spans

        distinct_spans, indices = distinct(spans)
        summaries = numbers(list(map(_summarize_spans, distinct_spans))).reshape(-1, 5)[indices]
        span_counts, earlier_context, last_start, versions, is_generating = summaries.T
        contexts = earlier_context + (np.diff(calls.bounds) - last_start) * (1 - is_generating)
        limits = calls.heads.limits
        is_endless = (limits == NO_LIMIT) | (limits > checks.MAX_INTEGER - contexts)
        max_lengths = np.where(is_endless, checks.MAX_INTEGER, limits + contexts)
        max_lengths[list(calls.finish_reasons)] = 0
        serials = self._admitted + 1 + np.arange(len(rows))
        self._admitted += len(rows)
        for vector, values in (
            (self._span_counts, span_counts),
            (self._contexts, contexts),
            (self._versions, versions),
            (self._max_lengths, max_lengths),
            (self._same_span_until, max_lengths * is_generating),
            (self._serials, serials),
        ):
            if values.any():  # Zeros take no memory until they are written.
                vector.array[rows] = values
        return rows

    def _extras_of(self, calls: VerifiedCalls, rows: Numbers) -> Objects:
        extras = repeated(NO_EXTRAS, len(rows))
        finished = {reason: CallExtras(reason) for reason in set(calls.finish_reasons.values())}
        extras[list(calls.finish_reasons)] = objects(map(finished.get, calls.finish_reasons.values()))
        for index in calls.metadata.keys() | calls.columns.keys():
            row_columns = {}
            for name, values in calls.columns.get(index, {}).items():
                row_columns[name] = self._new_column(rows.item(index), name, values)
                _, _, pool, buffer = row_columns[name]
                if pool:
                    pool.set_bases(numbers([buffer]), [values], numbers([0, len(values)]))
            metadata = MetadataUpdates.of(list(calls.metadata[index]), 0) if index in calls.metadata else None
            extras[index] = CallExtras(
                calls.finish_reasons.get(index), metadata, row_columns or NO_EXTRAS.columns
            )
        return extras

    def _grow(self) -> None:
        if (size := self.tokens.capacity) > self._capacity:
            for vector in self._vectors:
                vector.reserve(size)
            marks = self.marks.enlarged(size)
            self._extras = enlarged(self._extras, size, None)
            self.marks = marks
            self._contents.reserve(size)
            self._capacity = size

    def _new_column(self, row: int, name: str, rows: NDArray[Any]) -> CallColumn:
        """Allocates a column that is about to get `rows` as its first rows. It does not write them."""
        dtype = rows.dtype.str
        shape = rows.shape[1:]
        if not len(rows):
            return CallColumn(dtype, shape)
        pool = self._pool(name, dtype, shape)
        buffer = pool.buffer_of(row)
        # An interrupted change may have left rows in the buffer.
        pool.lengths.view[buffer] = pool.page_ends.view[buffer] = 0
        return CallColumn(dtype, shape, pool, buffer)

    def _pool(self, name: str, dtype: str, shape: tuple[int, ...]) -> ColumnPool:
        if (pool := self._pools.get((name, dtype, shape))) is None:
            pool = self._pools[name, dtype, shape] = ColumnPool(math.prod(shape) * np.dtype(dtype).itemsize)
        return pool

    def _free(self, row: int) -> None:
        """Clears the row of a released call that is no longer pinned, so that another call can use it."""
        for name, (dtype, shape, pool, _) in self._extras[row].columns.items():
            if pool:
                pool.close_buffer_of(row)
                if pool.is_empty:
                    del self._pools[name, dtype, shape]
                elif pool.is_sparse:
                    pool.compact()
        self._contents.heads.put(row, NO_HEAD)
        self._contents.spans[row] = ()
        self._extras[row] = NO_EXTRAS
        for vector in self._vectors:
            vector.view[row] = 0
        self.marks.clear(row)
        self.tokens.close(row)
        if self.tokens.is_sparse:
            self.cursors.clear()
            self.tokens.compact()

    def pin(self, rows: Numbers) -> None:
        """Keeps these rows' contents readable until a matching `unpin`."""
        with self.lock:
            self._pins.array[rows] += 1

    def unpin(self, rows: Numbers) -> None:
        """Undoes one `pin`, and frees the rows of released calls that nothing pins any more."""
        with self.lock:
            self._pins.array[rows] -= 1
            # `gone` is 0 or 1, so this selects the rows that are gone and have no pins.
            for row in rows[self.gone.array[rows] > self._pins.array[rows]].tolist():
                self._free(row)

    def release(self, call_id: str) -> None:
        """Removes a live call."""
        with self.lock:
            self._replace(call_id, self.find(call_id), None)

    def _replace(self, call_id: str, row: int, new_row: int | None) -> None:
        """Takes a call off its row. With `new_row` the call goes on there, and with None it is released."""
        self.cursors.pop(call_id, None)
        # No function is called among the next statements, so Ctrl-C cannot come between them.
        lengths = self.tokens.lengths.view
        contexts = self._contexts.view
        self._generated_offset += lengths[row] - contexts[row]
        self.releases += 1
        self.gone.view[row] = True
        self._listing = None
        self._last_step = None
        if new_row is None:
            del self.live[call_id]
            if self._watched is None or call_id in self._watched:
                self._released.add(call_id)
        else:
            self._generated_offset -= lengths[new_row] - contexts[new_row]
            self.live[call_id] = new_row
        if not self._pins.view[row]:
            self._free(row)

    def rewind(self, call_id: str, tokens: int, rows: Mapping[str, int], metadata: bytes) -> None:
        """Replaces a call by a shorter copy in a new row, since what a row holds may only grow."""
        with self.lock:
            self.check_open()
            row = self.find(call_id)
            state = self.state(row)
            length = self.tokens.lengths.view[row]
            if (reason := state.extras.finish_reason) is not None:
                raise InvalidValueError(f"it is finished ({reason}), and cannot be rewound")
            if tokens > length:
                raise InvalidValueError(f"it has {length} tokens, so it cannot keep {tokens}")
            if unknown := [name for name in rows if name not in state.column_rows]:
                known = checks.first_few(state.column_rows) or "none"
                raise InvalidValueError(
                    f"it has no column {checks.first_few(unknown)}; its columns are: {known}"
                )
            spans = 3 * sum(start < tokens for start in self._contents.spans[row][0 : state.spans : 3])
            counts = {name: min(count, rows.get(name, count)) for name, count in state.column_rows.items()}
            kept = self._prefix(call_id, row, tokens, state._replace(spans=spans, column_rows=counts))
            call = inputs.calls_from_prefix(replace(kept, metadata=kept.metadata | merge_maps([metadata])))
            first_rows = call.heads.first_rows
            first_rows[0] = tuple((name, min(n, counts.get(name, 0))) for name, n in first_rows[0])
            (new_row,) = self._new_rows(call).tolist()
            self.carried.view[new_row] = self.carried.view[row]
            self._first_serials.view[new_row] = self._first_serial(row)
            self._pass_on_mark(row, new_row)
            self._replace(call_id, row, new_row)

    def _first_serial(self, row: int) -> int:
        return self._first_serials.view[row] or self._serials.view[row]

    def _pass_on_mark(self, row: int, new_row: int) -> None:
        """Gives a rewound call its old row's mark, with a negative revision so no record builds on it."""
        mark = self.marks.take([row])
        mark.progress[:, REVISION] = -1
        self.marks.put([new_row], mark)

    def move_marks(self, call_ids: Objects, rows: Numbers, marks: Marks) -> None:
        """Records that these rows are durable up to `marks`. The caller must hold `lock`.

        If a call was rewound while its put was running, its new row falls back to the record of that put.
        """
        self.marks.put(rows, marks)
        progress = self.marks.progress
        for at in np.flatnonzero(self.gone.array[rows]).tolist():
            row = int(rows[at])
            new_row = self.live.get(call_ids[at])
            # The id may also have been released, and begun again as another call.
            if new_row is None or self._first_serial(new_row) != self._first_serial(row):
                continue
            if progress[new_row, REVISION] < 0 and progress[new_row, SEQUENCE] < progress[row, SEQUENCE]:
                self._pass_on_mark(row, new_row)

    def watch(self, call_ids: Collection[str] | None) -> list[str]:
        """Records only these calls' releases from now on, and returns those that have been released so far.

        With None, it forgets the releases so far, and records every release from now on.
        """
        with self.lock:
            self._watched = None if call_ids is None else set(call_ids)
            self._released &= self._watched or set()
            return list(self._released)

    # Adding to one call.

    def add_listed(self, call_id: str, ids: list[int], logprobs: list[float], version: int | None) -> bool:
        """A fast path for `add`, for lists of generated tokens that fit into the call's current page.

        The caller must hold `lock`. If this returns False or raises, nothing has changed, and the caller must
        use `add`. If it returns True, it has added the tokens and set the call's cursor.
        """
        row = self.live[call_id]
        tokens = self.tokens
        count = len(ids)
        length = tokens.lengths.view[row]
        before = self._versions.view[row]
        max_length = self._max_lengths.view[row]
        version = before if version is None else version
        if self.closed or type(version) is not int or not before <= version <= checks.MAX_INTEGER:
            return False
        if not (0 < count == len(logprobs) and length + count <= max_length):
            return False
        page_end = tokens.page_ends.view[row]
        page_end = page_end if length < page_end else tokens.advance_page(row)
        if length + count > page_end:
            return False
        offset = tokens.offsets.view[row]
        at = offset + length
        if count == 1:
            tokens.ids[at] = ids[0]
            tokens.logprobs[at] = logprobs[0]
        else:
            tokens.ids[at : at + count] = array("I", ids)
            tokens.logprobs[at : at + count] = array("f", logprobs)
        if version != before or not self._same_span_until.view[row]:
            end = self._span_counts.view[row]
            self._contents.add_span(row, end, (length, version, 1))
            # No function is called from here on, so Ctrl-C cannot come between these statements.
            self._span_counts.view[row] = end + 3
            self._versions.view[row] = version
            self._same_span_until.view[row] = max_length
            self._revisions.view[row] += 1
        tokens.lengths.view[row] = length + count
        self.cursors[call_id] = row, version, offset, page_end if page_end < max_length else max_length
        return True

    def add(self, call_id: str, addition: inputs.Addition) -> None:
        """Adds tokens, column rows, metadata and a finish reason to one call: all of them, or none."""
        with self.lock:
            self.check_open()
            row = self.find(call_id)
            ids, logprobs, generated, version, columns, metadata, finish_reason = addition
            count = len(ids) // 4
            length = self.tokens.lengths.view[row]
            self._check_addition(row, count, generated, version, columns, finish_reason)
            extras = before = self._extras[row]
            if metadata is not None:
                changed = updated(extras.metadata, self._contents.heads.metadata[row], metadata)
                if changed is not extras.metadata:
                    extras = CallExtras(extras.finish_reason, changed, extras.columns)
            if finish_reason and not extras.finish_reason:
                extras = CallExtras(finish_reason, *extras[1:])
            changes: list[Assignment] = []
            for name, rows in columns.items() if columns else ():
                extras = self._with_column(row, extras, name, rows)
                _, _, pool, buffer = extras.columns[name]
                if pool and len(rows):
                    pool.write(buffer, len(rows), [rows.reshape(-1).view(np.uint8).data])
                    changes.append((pool.lengths.view, buffer, pool.lengths.view[buffer] + len(rows)))
            spans = self._contents.spans[row]
            end = self._span_counts.view[row]
            version = self._versions.view[row] if version is None else version
            # A new span begins unless the last one has the same policy version and loss mask.
            if count and (not end or spans[end - 2] != version or spans[end - 1] != generated):
                self._contents.add_span(row, end, (length, version, int(generated)))
                spans = self._contents.spans[row]
                end += 3
                changes += (self._span_counts.view, row, end), (self._versions.view, row, version)
            # Anything beyond extending the last span with generated tokens is a new revision.
            if changes or extras is not before or (count and not generated):
                self.cursors.pop(call_id, None)
                context = self._contexts.view[row] + (0 if generated else count)
                limit = _max_length(self._contents.heads.limits.item(row), context, extras.finish_reason)
                changes += (
                    (self._extras, row, extras),
                    (self._contexts.view, row, context),
                    (self._max_lengths.view, row, limit),
                    (self._same_span_until.view, row, limit if end and spans[end - 1] else 0),
                    (self._revisions.view, row, self._revisions.view[row] + 1),
                )
            self.tokens.write(row, count, [ids], [logprobs])
            _assign_atomically([*changes, (self.tokens.lengths.view, row, length + count)])

    def _check_addition(
        self,
        row: int,
        count: int,
        generated: bool,
        version: int | None,
        columns: inputs.Columns | None,
        finish_reason: str | None = None,
    ) -> None:
        """Raises `InvalidValueError` unless the call can take `count` more tokens and the other values."""
        finished, _, held = self._extras[row]
        length = self.tokens.lengths.view[row]
        if finished is not None:
            if count:
                raise InvalidValueError(f"it is finished ({finished}), and takes no more tokens")
            if finish_reason not in (None, finished):
                raise InvalidValueError(f"it is already finished, with reason {finished!r}")
        if count and generated and length + count > self._max_lengths.view[row]:
            raise InvalidValueError(
                f"{length - self._contexts.view[row]} + {count} tokens exceed "
                f"max_new_tokens={self._contents.heads.limits[row]}"
            )
        if version is not None and version < self._versions.view[row]:
            raise InvalidValueError(
                f"policy version {version} is lower than its last, {self._versions.view[row]}"
            )
        for name, rows in columns.items() if columns else ():
            column = held.get(name)
            if column and column.pool and len(rows) and column[:2] != (rows.dtype.str, rows.shape[1:]):
                raise InvalidValueError(
                    f"column {name!r} has dtype {np.dtype(column.dtype)} and row shape {column.shape}, "
                    f"not dtype {rows.dtype} and row shape {rows.shape[1:]}"
                )

    def _with_column(self, row: int, extras: CallExtras, name: str, rows: NDArray[Any]) -> CallExtras:
        """Returns extras with a column that can take these rows. A column's first row fixes its type."""
        column = extras.columns.get(name)
        if column and (column.pool or not len(rows)):
            return extras
        column = self._new_column(row, name, rows)
        return CallExtras(extras.finish_reason, extras.metadata, {**extras.columns, name: column})

    # Adding to many calls.

    def add_step(
        self,
        call_ids: list[str],
        ids: NDArray[np.uint32],
        logprobs: NDArray[np.float32],
        version: int | None,
        columns: inputs.Columns | None,
    ) -> None:
        """Adds one generated token, and one row of each column, to each call: to all of them, or to none."""
        with self.lock:
            self.check_open()
            rows = self._rows_of_step(call_ids)
            lengths = self.tokens.lengths.array[rows]
            # Only calls that begin a new span or have hit their limit need more than the scatter below.
            needs_span = lengths >= self._same_span_until.array[rows]
            if version is not None:
                needs_span |= self._versions.array[rows] != version
            changes: list[Assignment] = [(self.tokens.lengths.array, rows, lengths + 1)]
            if len(changing := np.flatnonzero(needs_span)):
                self.cursors.clear()
                changes += self._begin_spans(call_ids, changing, rows[changing], version)
            if columns and call_ids:
                changes += self._step_columns(call_ids, rows, columns)
            if len(changes) > 1:
                revised = rows if columns else rows[changing]
                changes.append((self._revisions.array, revised, self._revisions.array[revised] + 1))
            self.tokens.scatter(rows, lengths, ids, logprobs)
            _assign_atomically(changes)

    def _rows_of_step(self, call_ids: list[str]) -> Numbers:
        """Returns the calls' rows. An engine often steps the same calls again, so the result is cached."""
        try:
            if self._last_step and self._last_step[0] == call_ids:
                return self._last_step[1]
            rows = list(map(self.live.__getitem__, call_ids))
        except (TypeError, ValueError):
            raise InvalidTypeError(f"call ids must be strings, not {checks.first_few(call_ids)}") from None
        except KeyError as error:
            raise with_call_id(error.args[0], InvalidValueError(_UNKNOWN)) from None
        if len(set(rows)) < len(rows):
            last = {call_id: at for at, call_id in enumerate(call_ids)}
            duplicate = next(call_id for at, call_id in enumerate(call_ids) if last[call_id] != at)
            raise with_call_id(duplicate, InvalidValueError("it stands twice in one step"))
        self._last_step = call_ids, np.fromiter(rows, np.int64, len(rows))
        return self._last_step[1]

    def _check_in_step(self, call_id: str, version: int | None, columns: inputs.Columns | None) -> None:
        try:
            self._check_addition(self.live[call_id], 1, True, version, columns)
        except BAD_ARGUMENTS as error:
            raise with_call_id(call_id, error) from None

    def _begin_spans(
        self, call_ids: list[str], indices: Numbers, rows: Numbers, version: int | None
    ) -> list[Assignment]:
        """Writes a new span for the calls at these indices, and returns the assignments that publish them."""
        lengths = self.tokens.lengths.array[rows]
        limits = self._max_lengths.array[rows]
        ends = self._span_counts.array[rows]
        before = self._versions.array[rows]
        versions = before if version is None else np.full_like(before, version)
        # If any call has hit its limit or has a newer version, this raises the error for the first one.
        for at in indices[(lengths >= limits) | (versions < before)][:1].tolist():
            self._check_in_step(call_ids[at], version, None)
        new = zip(lengths.tolist(), versions.tolist() if version is None else repeat(version), repeat(1))
        for row, end, span in zip(rows.tolist(), ends.tolist(), new, strict=True):
            self._contents.add_span(row, end, span)
        return [
            (self._span_counts.array, rows, ends + 3),
            (self._versions.array, rows, versions),
            (self._same_span_until.array, rows, limits),
        ]

    def _step_columns(self, call_ids: list[str], rows: Numbers, columns: inputs.Columns) -> list[Assignment]:
        """Writes one row of each column for each call, and returns the assignments that publish them."""
        changes: list[Assignment] = []
        extras: dict[int, CallExtras] = {}
        found = []
        # All columns are checked before any is written.
        for name, values in columns.items():
            pool = self._pools.get((name, values.dtype.str, values.shape[1:]))
            buffers = pool.buffers_of(rows) if pool else np.full(len(rows), -1)
            is_new = buffers < 0
            if pool and pool.capacity:
                is_new |= pool.lengths.array[buffers] == 0
            new = np.flatnonzero(is_new).tolist()
            for at in new:
                if name in self._extras[rows[at]].columns:
                    self._check_in_step(call_ids[at], None, {name: values})
            found.append((name, values, pool, buffers, new))
        for name, values, pool, buffers, new in found:
            for at in new:
                row = int(rows[at])
                extras[row] = self._with_column(row, extras.get(row) or self._extras[row], name, values)
                _, _, pool, buffers[at] = extras[row].columns[name]
            assert pool is not None
            lengths = pool.lengths.array[buffers]
            pool.scatter(buffers, lengths, values)
            changes.append((pool.lengths.array, buffers, lengths + 1))
        return changes + [(self._extras, row, new) for row, new in extras.items()]

    # Reading.

    def state(self, row: int) -> CallState:
        """Returns a row's current state. The caller must hold `lock`."""
        extras = self._extras[row]
        counts = {
            name: pool.lengths.view[buffer] if pool else 0
            for name, (_, _, pool, buffer) in extras.columns.items()
        }
        return CallState(
            self._revisions.view[row], self._span_counts.view[row], self._contexts.view[row], extras, counts
        )

    def prefix(self, call_id: str, keys: Collection[Any] | None = None) -> Prefix:
        """Returns a copy of a live call. With `keys`, the copy has only those entries of its metadata."""
        with self.lock:
            row = self.find(call_id)
            return self._prefix(call_id, row, self.tokens.lengths.view[row], self.state(row), keys)

    def _prefix(
        self, call_id: str, row: int, length: int, state: CallState, keys: Collection[Any] | None = None
    ) -> Prefix:
        head = self._contents.heads.at(row)
        (finish_reason, metadata, columns) = state.extras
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
        """Returns whether all that a row holds is durable. The caller must hold `lock`."""
        return bool(self.marks.take([row]).are_at(self.progress(numbers([row])))[0])

    def ids(self) -> list[str]:
        """Returns the ids of the live calls, in the order they began."""
        with self.lock:
            return list(self.live)

    def listing(self) -> tuple[Objects, Numbers]:
        """Returns the ids and rows of the live calls. The caller must hold `lock`."""
        if self._listing is None:
            count = len(self.live)
            self._listing = (
                np.fromiter(self.live, object, count),
                np.fromiter(self.live.values(), np.int64, count),
            )
        return self._listing

    def serials(self) -> list[int]:
        """Returns the serial numbers of the live calls."""
        with self.lock:
            return cast(list[int], self._serials.array[self.listing()[1]].tolist())

    def totals(self) -> tuple[int, int, int]:
        """Returns the number of live calls, their unsaved tokens, and all generated tokens given so far."""
        with self.lock:
            rows = self.listing()[1]
            tokens = int(self.tokens.lengths.array[rows].sum())
            return len(rows), tokens - int(self.marks.take(rows).saved_lengths.sum()), self._generated()

    def _generated(self) -> int:
        rows = self.listing()[1]
        generated = self.tokens.lengths.array[rows] - self._contexts.array[rows]
        return self._generated_offset + int(generated.sum())

    def progress(self, rows: Numbers) -> Numbers:
        """Returns the current progress of these rows. The caller must hold `lock`."""
        progress = np.zeros((len(rows), FIELDS), np.int64, order="F")
        for field, vector in enumerate(self._progress_fields):
            if np.count_nonzero(values := vector.array[rows]):  # Zeros take no memory until they are written.
                progress[:, field] = values
        return progress

    def snapshot(self, call_ids: Collection[str] | None) -> Snapshot:
        """Snapshots and pins those of these calls that are live, or all for None, in the order they began."""
        with self.lock:
            self.tokens.keep_spare_pages()
            ids, rows = self.listing()
            if call_ids is not None:
                # An id that is not live maps to -1, the extra last entry, which is no call's row.
                is_wanted = np.zeros(self._capacity + 1, np.bool_)
                is_wanted[np.fromiter(map(self.live.get, call_ids, repeat(-1)), np.int64)] = True
                ids = ids[is_wanted[rows]]
                rows = rows[is_wanted[rows]]
            self.pin(rows)
            return Snapshot(
                self._contents,
                ids,
                rows,
                self.progress(rows),
                self._extras[rows],
                {pool: pool.lengths.array.copy() for pool in self._pools.values()},
                self.releases,
                self._generated(),
            )


def _summarize_spans(spans: Sequence[int]) -> tuple[int, ...]:
    """Returns the list's length, the context tokens before the last span, and that span's three numbers."""
    return (len(spans), context_tokens(spans, spans[-3]), *spans[-3:]) if spans else (0, 0, 0, 0, 0)


def _max_length(limit: int, context: int, finish_reason: str | None) -> int:
    if finish_reason:
        return 0
    return checks.MAX_INTEGER if limit == NO_LIMIT else min(limit + context, checks.MAX_INTEGER)


def _assign_atomically(changes: Sequence[Assignment]) -> None:
    """Makes all the assignments even if Ctrl-C interrupts them. Repeating an assignment is harmless."""
    try:
        for container, index, value in changes:
            container[index] = value
    except BaseException:
        for container, index, value in changes:
            container[index] = value
        raise
