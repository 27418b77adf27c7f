"""Snapshots of a capture's calls, and the marks that say how much of each call is saved.

The save loop compares a call's *progress* in a snapshot with its *mark*, which is its progress as of its last
durable record. The difference is the next record to write.

Invariant: what a call holds only grows, and a snapshot never changes. So a snapshot needs only lengths and no
tokens: while its rows are pinned, any thread may copy up to those lengths without a lock.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.metadata import MetadataUpdates
from rl_checkpoint.capture.pages import ColumnPool, TokenPool, Vector, enlarged
from rl_checkpoint.format.arrays import Numbers, Objects
from rl_checkpoint.format.records import NO_HEAD, CallHeads

# A call's *progress* is a row of integers that says how far the call has come. These are its fields.
LENGTH = 0
"""The number of response tokens."""
REVISION = 1
"""Counts every change other than generated tokens of the same policy version."""
SPANS = 2
"""The length of the call's flat list of spans, which has three numbers for each span."""
CONTEXT = 3
"""How many response tokens were not generated."""
VERSION = 4
"""The policy version of the last token."""
MAX_LENGTH = 5
"""The length up to which the call may generate. It is 0 once the call is finished."""
SEQUENCE = 6
"""Only in a mark: the sequence number of the batch with the call's last record."""
SUPERSEDED = 7
"""Only in a mark: the bytes of stored metadata that later records have overwritten."""
FIELDS = 8
"""The number of fields."""


class CallColumn(NamedTuple):
    """Where the rows of one call's column lie. A column without rows has no pool, and no fixed type yet."""

    dtype: str
    shape: tuple[int, ...]
    pool: ColumnPool | None = None
    buffer: int = 0

    def read(self, start: int, end: int) -> memoryview:
        """Returns a copy of the bytes of these rows."""
        return self.pool.read(self.buffer, start, end) if self.pool else memoryview(b"")


class CallExtras(NamedTuple):
    """The parts of a call that can change and are not numbers. A change replaces the whole tuple."""

    finish_reason: str | None = None
    metadata: MetadataUpdates | None = None
    """The updates to the metadata since `begin`, or None if there were none."""
    columns: Mapping[str, CallColumn] = {}


NO_EXTRAS = CallExtras()


class CallState(NamedTuple):
    """What a call's records hold beside token ids and log-probs, up to and including one record."""

    revision: int = -1
    spans: int = 0
    context: int = 0
    extras: CallExtras = NO_EXTRAS
    column_rows: Mapping[str, int] = {}
    """The number of rows in each column."""
    metadata_bytes: int = 0
    """The bytes of the metadata updates in all those records."""
    earlier: "CallState | None" = None
    """The state before the last record that changed it. Rewriting a chain's tail goes back through these."""


NOTHING = CallState()


class Marks(NamedTuple):
    """How much of each of several calls is durable. Only the `BatchLedger` advances a mark.

    A rewind replaces a call by a shorter one. Until the shorter call has a record of its own, it has the mark
    of the call that it replaced, with a negative revision. A receipt reports such a mark, so the old tokens
    are not lost meanwhile, but no new record builds on it.
    """

    progress: Numbers
    """Each call's progress as of its last durable record."""
    chains: Objects
    """The list of each call's durable records, in the packed form that `ledger.py` defines."""
    keys: Objects
    """The key of the batch with each call's last record."""
    states: Objects

    @classmethod
    def unsaved(cls, count: int) -> "Marks":
        """Returns the marks of calls of which nothing is durable."""
        return cls(np.zeros((0, FIELDS), np.int64), *[np.empty(0, object)] * 3).enlarged(count)

    def enlarged(self, count: int) -> "Marks":
        """Returns these marks, with blank ones added to make `count`."""
        progress = enlarged(self.progress, count, 0)
        progress[len(self.progress) :, [REVISION, SEQUENCE]] = -1
        return Marks(
            progress,
            enlarged(self.chains, count, b""),
            enlarged(self.keys, count, None),
            enlarged(self.states, count, None),
        )

    def take(self, rows: Any) -> "Marks":
        """Returns the marks that a NumPy index selects."""
        return Marks(self.progress[rows], self.chains[rows], self.keys[rows], self.states[rows])

    def put(self, rows: Any, marks: "Marks") -> None:
        """Stores marks at these rows."""
        self.progress[rows], self.chains[rows], self.keys[rows], self.states[rows] = marks

    def clear(self, rows: Any) -> None:
        """Marks these rows as having nothing durable."""
        self.progress[rows], self.chains[rows], self.keys[rows], self.states[rows] = _BLANK

    @property
    def saved_lengths(self) -> Numbers:
        """How many response tokens of each call need not be written again."""
        return np.where(self.progress[:, REVISION] < 0, 0, self.progress[:, LENGTH])

    def are_at(self, progress: Numbers) -> NDArray[np.bool_]:
        """Returns for each call whether it is durable exactly up to the given progress."""
        is_saved: NDArray[np.bool_] = self.progress[:, LENGTH] == progress[:, LENGTH]
        is_saved &= self.progress[:, REVISION] == progress[:, REVISION]
        return is_saved


_BLANK: Any = (np.where(np.isin(np.arange(FIELDS), [REVISION, SEQUENCE]), -1, 0), b"", None, None)
"""The fields of the mark of a call of which nothing is durable."""


class CallTableContents:
    """The parts of a call table that never change or only grow, so that a snapshot can share them."""

    def __init__(self) -> None:
        self.tokens = TokenPool()
        self.serials = Vector()
        """A number for each call that, unlike its row or its id, is never reused."""
        self.heads = CallHeads.of(NO_HEAD, 0)
        self.spans: list[Sequence[int]] = []
        """For each row, a flat list of (start, policy version, loss mask) for each run of tokens that share a
        version and mask. Rows may share a tuple until they add a span."""

    def reserve(self, size: int) -> None:
        """Makes room for this many rows."""
        self.heads = CallHeads._make(enlarged(column, size, 0) for column in self.heads)
        self.spans += [()] * (size - len(self.spans))

    def add_span(self, row: int, at: int, span: tuple[int, int, int]) -> None:
        """Writes a span at index `at` of a row's list, over anything left by an interrupted change."""
        spans = self.spans[row]
        if type(spans) is list:
            spans[at:] = span
        else:
            self.spans[row] = [*spans, *span]


class Snapshot(NamedTuple):
    """Some calls of a table at one instant. It holds their lengths, and reads their tokens on demand.

    Its rows stay pinned until whoever took it calls `CallTable.unpin`.
    """

    contents: CallTableContents
    call_ids: Objects
    rows: Numbers
    progress: Numbers
    extras: Objects
    column_lengths: Mapping[ColumnPool, Numbers]
    """For each pool of column rows, the length of each of its buffers."""
    releases: int
    """The value of `CallTable.releases` at that instant."""
    generated: int
    """How many generated tokens the capture had been given, those of other and released calls included."""

    def column_rows(self, extras: CallExtras) -> Mapping[str, int]:
        """Returns how many rows each column of a call had at the snapshot."""
        return {
            name: int(self.column_lengths[pool][buffer]) if pool else 0
            for name, (_, _, pool, buffer) in extras.columns.items()
        }
