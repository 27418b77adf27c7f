"""Turns a receipt back into prefixes.

`restore` and `read_all` read all calls at once. `calls_in` serves the commands that inspect a checkpoint,
which may be larger than memory.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_checkpoint.config import DEFAULT_TIMEOUT, GRACE
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import REASONS, UNKNOWN_CALL, Receipt, ReceiptTable, table_of
from rl_checkpoint.format.records import RECORD_OVERHEAD, TOKEN_BYTES
from rl_checkpoint.read.calls import read_calls
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, checked_sink, place_of

_WINDOW_BYTES = 128 << 20
"""About how much memory `calls_in` uses at a time."""
_OBJECT_OVERHEAD_FACTOR = 4
"""In memory, Python's objects for a record take about this many times its stored overhead."""
_PREFIXES_AT_ONCE = 32
"""Each prefix has its own copy of metadata that is stored once, so only a few are made at a time."""
_FIRST_RATIO = 64.0


@dataclass(frozen=True)
class Restored:
    """The calls that a restore has read back.

    Attributes:
        prefixes: Each call that could be read, by call id.
        problems: By call id, why a call is absent from `prefixes`, or is shorter than its ack said.
    """

    prefixes: Mapping[str, Prefix]
    problems: Mapping[str, str]


def restore(
    sink: Sink,
    receipt: Receipt,
    *,
    policy_version: int | None = None,
    max_staleness: int | None = None,
    calls: Iterable[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    clock: Clock | None = None,
) -> Restored:
    """Reads the calls of a receipt back from a sink, and verifies them.

    A missing or damaged batch does not raise. Each call that needed it keeps the tokens before that batch,
    and is listed in `problems`.

    Args:
        sink: The sink that the capture wrote to.
        receipt: The result of a cut.
        policy_version: The version of the trainer's weights. A call with tokens of a newer version is reset
            to how it began, and listed in `problems`. None accepts every version.
        max_staleness: A call with generated tokens more than this many versions older than `policy_version`
            is reset too. None sets no limit.
        calls: The ids to read, or None for all. An id that the receipt lacks is listed in `problems`.
        timeout: How many seconds the sink may go without progress, or None for no limit. It is raised to 1 if
            it is less.
        clock: The clock to wait by, for tests.

    Returns:
        The prefixes, and the problems of the calls that did not come back whole.

    Raises:
        StorageError: The sink is down, or made no progress for `timeout` seconds.
        FormatVersionError: A newer release wrote one of the batches.
        TypeError: An argument has the wrong type.
        ValueError: A number is negative, or `max_staleness` was given without `policy_version`.
    """
    if not isinstance(receipt, Receipt):
        raise InvalidTypeError(
            f"restore takes a Receipt (see Receipt.from_bytes), not {type(receipt).__name__}"
        )
    freshness = Freshness.checked(policy_version, max_staleness)
    deadline = reading_deadline(clock or Clock(), timeout)
    table = table_of(receipt)
    uses = batch_use_counts(table)
    if calls is not None:
        wanted = checks.call_ids(calls)
        unknown = ReceiptTable.absent(
            [call_id for call_id in wanted if call_id not in table.rows], UNKNOWN_CALL
        )
        table = ReceiptTable.join([table.only(set(wanted)), unknown])
    return read_all(Fetcher(checked_sink(sink), deadline), table, freshness, uses)


def reading_deadline(clock: Clock, timeout: float | None) -> Deadline:
    """Returns the deadline for a user's `timeout`. A partial read is of no use, so it is at least `GRACE`."""
    return Deadline(clock, max(checks.seconds("timeout", timeout), GRACE))


def batch_use_counts(table: ReceiptTable) -> dict[str, int]:
    """Returns how many of the table's calls have a record in each batch, by key."""
    return dict(zip(table.keys, np.bincount(table.links, minlength=len(table.keys)).tolist(), strict=True))


def read_all(
    fetcher: Fetcher,
    table: ReceiptTable,
    freshness: Freshness,
    uses: Mapping[str, int] | None = None,
) -> Restored:
    """Reads every call of the table into memory. The arguments are those of `read_calls`."""
    prefixes: dict[str, Prefix] = {}
    problems: dict[str, str] = {}
    for group in read_calls(fetcher, table, freshness, uses or batch_use_counts(table)):
        prefixes |= group.calls.prefixes(place_of(fetcher.sink))
        problems |= group.problems
    return Restored(prefixes, problems)


class StoredCall(NamedTuple):
    """One call of a checkpoint, with what was acknowledged and what could be read."""

    call_id: str
    status: str
    """The status of the call's ack, or "damaged" if less could be read than was acknowledged."""
    reason: str | None
    acked: int
    """How many response tokens were acknowledged."""
    prefix: Prefix | None
    problem: str | None


def calls_in(fetcher: Fetcher, table: ReceiptTable) -> Iterator[StoredCall]:
    """Yields every call in the table's order, verified as a restore verifies it, in bounded memory.

    Streaming spreads each call over many batches, so a reader that holds whole batches may end up holding
    them all. This function takes a window of calls at a time, and holds only their records.
    """
    # The table says nothing of prompts, metadata and columns. So each window measures the ratio of its true
    # size to this estimate, and the next window is sized by that ratio. The first assumes a high ratio.
    overheads = _OBJECT_OVERHEAD_FACTOR * RECORD_OVERHEAD * (table.depths + 1.0)
    estimates = np.concatenate([[0], np.cumsum(TOKEN_BYTES * table.tokens.astype(float) + overheads)])
    start = 0
    ratio = _FIRST_RATIO
    while start < len(table.call_ids):
        full = estimates[start] + _WINDOW_BYTES / ratio
        stop = max(start + 1, int(np.searchsorted(estimates, full, "right")) - 1)
        window = table.take(np.arange(start, stop))
        size = overheads[start:stop].sum()
        for rows, calls, problems in read_calls(
            fetcher, window, Freshness(), batch_use_counts(window), narrow=True
        ):
            positions = {call_id: position for position, call_id in enumerate(calls.call_ids)}
            prefixes: dict[str, Prefix] = {}
            size += calls.chains.sizes.sum()
            for row in rows:
                call_id = window.call_ids[row]
                reason = REASONS[window.reasons[row]]
                problem = problems.get(call_id)
                if not window.depths[row]:
                    status = "failed"
                elif problem:
                    status = "damaged"
                else:
                    status = "behind" if reason else "saved"
                tokens = int(window.tokens[row])
                if call_id in positions and call_id not in prefixes:
                    first = positions[call_id]
                    prefixes = calls.prefixes(place_of(fetcher.sink), slice(first, first + _PREFIXES_AT_ONCE))
                yield StoredCall(call_id, status, reason, tokens, prefixes.get(call_id), problem)
        ratio = max(1.0, ratio / 8, size / (estimates[stop] - estimates[start]))
        start = stop
