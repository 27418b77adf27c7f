"""The values that describe calls as of one instant, and the marks that say how much of them is durable.

Invariant: what a call holds only grows, and none of these values ever changes. So they describe the call as
of their instant for as long as its row is pinned, and any thread may copy up to them without a lock.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture.metadata import Metadata
from rl_checkpoint.capture.pages import ColumnPool, TokenPool, Vector, enlarged
from rl_checkpoint.format.columns import Numbers, Objects
from rl_checkpoint.format.records import NO_HEAD, Heads

# A *point* is a row of numbers that says how far a call has come.
LENGTH = 0
REVISION = 1
"""It counts the changes other than generated tokens of the same policy version."""
SPANS = 2
"""The length of the call's flat list of spans."""
CONTEXT = 3
"""How many response tokens were not generated."""
VERSION = 4
"""The policy version of the last token."""
MAX_LENGTH = 5
"""How long generating can make the response: 0 once it is finished."""
SEQUENCE = 6
"""In a mark, the sequence number of its last record's batch."""
SUPERSEDED = 7
"""In a mark, the bytes of metadata in its records that later ones have replaced."""
FIELDS = 8


class Column(NamedTuple):
    """Where the rows of one call's column lie. One without rows has no tape, and its type is not fixed."""

    dtype: str
    shape: tuple[int, ...]
    pool: ColumnPool | None = None
    tape: int = 0

    def read(self, start: int, end: int) -> memoryview:
        return self.pool.read(self.tape, start, end) if self.pool else memoryview(b"")


class Extras(NamedTuple):
    """What can change in a call, and is not a number."""

    finish_reason: str | None = None
    metadata: Metadata | None = None
    columns: Mapping[str, Column] = {}


NO_EXTRAS = Extras()


class State(NamedTuple):
    """What a call's records hold beside ids and log-probs, up to and including one of them."""

    revision: int = -1
    spans: int = 0
    context: int = 0
    extras: Extras = NO_EXTRAS
    column_rows: Mapping[str, int] = {}
    metadata_bytes: int = 0
    """The size of the changes to the metadata in all these records."""
    earlier: "State | None" = None
    """The state before the last record that changed it."""


NOTHING = State()


class Marks(NamedTuple):
    """What is durable of some calls. Only the `Ledger` makes one.

    A rewind replaces a call by a shorter one. Until that has a record of its own, it has the mark of the call
    that it replaced, with a negative revision: receipts give such a mark, but no record builds on it.
    """

    points: Numbers
    chains: Objects
    keys: Objects
    """The key of the batch with each call's last record."""
    states: Objects

    @classmethod
    def unsaved(cls, count: int) -> "Marks":
        return cls(np.zeros((0, FIELDS), np.int64), *[np.empty(0, object)] * 3).enlarged(count)

    def enlarged(self, count: int) -> "Marks":
        points = enlarged(self.points, count, 0)
        points[len(self.points) :, [REVISION, SEQUENCE]] = -1
        return Marks(points, *map(enlarged, self[1:], [count] * 3, _BLANK[1:]))

    def take(self, rows: Any) -> "Marks":
        return Marks(self.points[rows], self.chains[rows], self.keys[rows], self.states[rows])

    def put(self, rows: Any, marks: "Marks") -> None:
        self.points[rows], self.chains[rows], self.keys[rows], self.states[rows] = marks

    def clear(self, rows: Any) -> None:
        self.points[rows], self.chains[rows], self.keys[rows], self.states[rows] = _BLANK

    @property
    def saved_lengths(self) -> Numbers:
        return np.where(self.points[:, REVISION] < 0, 0, self.points[:, LENGTH])

    def are_at(self, points: Numbers) -> NDArray[np.bool_]:
        """Whether exactly this much of each call is durable."""
        ours = self.points
        same: NDArray[np.bool_] = (ours[:, LENGTH] == points[:, LENGTH]) & (
            ours[:, REVISION] == points[:, REVISION]
        )
        return same


_BLANK: Any = (np.where(np.isin(np.arange(FIELDS), [REVISION, SEQUENCE]), -1, 0), b"", None, None)


class Contents:
    """What a table holds for each row, and never changes or only adds to."""

    def __init__(self) -> None:
        self.tokens = TokenPool()
        self.serials = Vector()
        """Unlike its row or its id, a call's serial number is never that of another call."""
        self.heads = Heads.of(NO_HEAD, 0)
        self.spans: list[Sequence[int]] = []
        """The start, policy version and loss mask of each run of tokens that share these, one after another.

        Calls share a tuple until they add a span.
        """

    def reserve(self, size: int) -> None:
        self.heads = Heads._make(enlarged(column, size, 0) for column in self.heads)
        self.spans += [()] * (size - len(self.spans))

    def add_span(self, row: int, at: int, span: tuple[int, int, int]) -> None:
        """It replaces what an interrupted change has left from `at` on."""
        spans = self.spans[row]
        if type(spans) is list:
            spans[at:] = span
        else:
            self.spans[row] = [*spans, *span]


class Snapshot(NamedTuple):
    """Some calls of a table as of one instant. It holds their numbers, and reads their tokens when asked.

    Its rows are pinned until its taker calls `CallTable.unpin`. A call's index here is its *place*.
    """

    contents: Contents
    call_ids: Objects
    rows: Numbers
    points: Numbers
    extras: Objects
    column_lengths: Mapping[ColumnPool, Numbers]
    releases: int
    """`CallTable.releases` at that instant."""
    generated: int
    """How many generated tokens the capture had been given, those of other and released calls included."""

    def column_rows(self, extras: Extras) -> Mapping[str, int]:
        return {
            name: int(self.column_lengths[pool][tape]) if pool else 0
            for name, (_, _, pool, tape) in extras.columns.items()
        }
