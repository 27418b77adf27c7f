"""Going through a checkpoint that may be larger than memory.

Streaming spreads each call over many batches, so a reader that holds whole batches may come to hold
them all. This one takes a window of calls at a time, and holds only their records.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Batch, Contents, Detail, contents_of, digest_of
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import REASONS, Table
from rl_checkpoint.read.prefixes import Freshness, read, uses_of
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Blobs, FolderSink

_WINDOW_BYTES = 128 << 20
_RECORD_BYTES = 400  # Python's objects for one record.
_FIRST_SWELL = 64.0  # Bytes held for each that the manifest tells of, until a window has measured it.


class Call(NamedTuple):
    call_id: str
    status: str
    """The ack's, or "damaged"."""
    reason: str | None
    acked: int
    prefix: Prefix | None
    problem: str | None


def calls_in(folder: Blobs, table: Table, clock: Clock) -> Iterator[Call]:
    """Every call, in the table's order, verified as a restore verifies it."""
    # The manifest does not tell the size of prompts, metadata and columns.
    known = np.concatenate([[0], np.cumsum(8.0 * table.tokens + _RECORD_BYTES * (table.depths + 1))])
    start, swell = 0, _FIRST_SWELL
    while start < len(table.call_ids):
        stop = max(start + 1, int(np.searchsorted(known, known[start] + _WINDOW_BYTES / swell, "right")) - 1)
        window = table.take(np.arange(start, stop))
        sink = _Narrowed(folder, window)
        found = read(sink, window, Freshness(), clock, uses_of(window))
        for row, (call_id, prefix, problem) in enumerate(found):
            reason = REASONS[window.reasons[row]]
            acked = "behind" if reason else "saved"
            status = "failed" if not window.depths[row] else "damaged" if problem else acked
            yield Call(call_id, status, reason, int(window.tokens[row]), prefix, problem)
        start, swell = stop, max(1.0, swell / 8, sum(sink.sizes) / (known[stop] - known[start]))


class _Narrowed(FolderSink):
    """Gives each batch, once its checksum has matched, with copies of a window's records and no more."""

    def __init__(self, folder: Blobs, window: Table) -> None:
        super().__init__(folder)
        self._wanted = window.rows
        self.sizes: list[int] = []

    def get(self, key: str) -> Batch:
        batch = super().get(key)
        whole = contents_of(batch)
        rows = {call_id: row for call_id, row in whole.rows.items() if call_id in self._wanted}
        stretches = [slice(whole.offsets[row], whole.offsets[row + 1]) for row in rows.values()]
        part = Contents(
            whole.key,
            dict(zip(rows, range(len(rows)), strict=True)),
            [whole.parents[row] for row in rows.values()],
            [whole.starts[row] for row in rows.values()],
            [whole.counts[row] for row in rows.values()],
            [0, *accumulate(stretch.stop - stretch.start for stretch in stretches)],
            memoryview(b"".join([whole.ids[stretch] for stretch in stretches])),
            memoryview(b"".join([whole.logprobs[stretch] for stretch in stretches])),
            {at: _copied(whole.details[row]) for at, row in enumerate(rows.values()) if row in whole.details},
        )
        details = sum(map(_bytes_in, part.details.values()))
        self.sizes.append(2 * len(part.ids) + _RECORD_BYTES * len(rows) + details)
        return Batch(batch.key, codec.Frame((), b"", memoryview(b""), digest_of(batch)), part)


def _copied(detail: Detail) -> Detail:
    if not detail.columns:
        return detail
    return detail._replace(columns=[rows._replace(data=bytes(rows.data)) for rows in detail.columns])


def _bytes_in(detail: Detail) -> int:
    head = (detail.head.prompt, detail.head.sampling, detail.head.metadata) if detail.head else ()
    return sum(map(len, (*head, detail.metadata or b"", *(rows.data for rows in detail.columns))))
