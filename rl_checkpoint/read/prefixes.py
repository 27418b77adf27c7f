"""From a receipt back to prefixes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from rl_checkpoint.config import DEFAULT_TIMEOUT, GRACE
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import UNKNOWN_CALL, Receipt, Table, table_of
from rl_checkpoint.read.calls import read_calls
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, checked_sink, place_of


@dataclass(frozen=True)
class Restored:
    """The calls that were read back."""

    prefixes: Mapping[str, Prefix]
    problems: Mapping[str, str]
    """Call id to why it is absent from `prefixes`, or shorter than its ack."""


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
    """Read back and verify the calls of a receipt, or only those in `calls`.

    Given the trainer's `policy_version`, a call with tokens of a newer version, or of one more than
    `max_staleness` older, goes back to how it began. A sink that is down, or that makes no progress
    for `timeout` seconds, raises `StorageError`.
    """
    if not isinstance(receipt, Receipt):
        raise InvalidTypeError(
            f"restore takes a Receipt (see Receipt.from_bytes), not {type(receipt).__name__}"
        )
    freshness = Freshness.checked(policy_version, max_staleness)
    deadline = reading_deadline(clock or Clock(), timeout)
    table = table_of(receipt)
    uses = uses_of(table)
    if calls is not None:
        wanted = checks.inventory(calls)
        unknown = Table.absent([call_id for call_id in wanted if call_id not in table.rows], UNKNOWN_CALL)
        table = Table.join([table.only(set(wanted)), unknown])
    return read_all(Fetcher(checked_sink(sink), deadline), table, freshness, uses)


def reading_deadline(clock: Clock, timeout: float | None) -> Deadline:
    """The deadline for a user's `timeout` on reading. A read cannot stop half way, so it gets a minimum."""
    return Deadline(clock, max(checks.seconds("timeout", timeout), GRACE))


def uses_of(table: Table) -> dict[str, int]:
    """How many calls name each batch."""
    return dict(zip(table.keys, np.bincount(table.links, minlength=len(table.keys)).tolist(), strict=True))


def read_all(
    fetcher: Fetcher,
    table: Table,
    freshness: Freshness,
    uses: Mapping[str, int] | None = None,
) -> Restored:
    prefixes: dict[str, Prefix] = {}
    problems: dict[str, str] = {}
    for group in read_calls(fetcher, table, freshness, uses or uses_of(table)):
        prefixes |= group.calls.prefixes(place_of(fetcher.sink))
        problems |= group.problems
    return Restored(prefixes, problems)
