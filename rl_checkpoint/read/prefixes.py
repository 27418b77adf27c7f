"""From a receipt back to prefixes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.config import DEFAULT_TIMEOUT, GRACE
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format.batch import TOKEN_BYTES
from rl_checkpoint.format.prefix import (
    Arena,
    Calls,
    Lineage,
    Origin,
    Parts,
    Prefix,
    Stored,
    merged,
    verified_prefix,
)
from rl_checkpoint.format.receipt import UNKNOWN_CALL, Receipt, Table, table_of
from rl_checkpoint.read.calls import read_calls
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, checked_sink, place_of

_IDS = np.dtype(np.uint32)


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
    fetcher: Fetcher, table: Table, freshness: Freshness, uses: Mapping[str, int] | None = None
) -> Restored:
    prefixes, problems = {}, {}
    for call_id, prefix, problem in read(fetcher, table, freshness, uses or uses_of(table)):
        if prefix:
            prefixes[call_id] = prefix
        if problem:
            problems[call_id] = problem
    return Restored(prefixes, problems)


def read(
    fetcher: Fetcher, table: Table, freshness: Freshness, uses: Mapping[str, int], *, narrow: bool = False
) -> Iterator[tuple[str, Prefix | None, str | None]]:
    """Each call with its prefix and its problem. The arguments are those of `read_calls`."""
    place, arena = place_of(fetcher.sink), Arena(TOKEN_BYTES * sum(table.tokens.tolist()))
    for call_ids, calls, problems in read_calls(fetcher, table, freshness, uses, narrow=narrow):
        prefixes = {prefix.call_id: prefix for prefix in _prefixes(calls, arena, place)}
        for call_id in call_ids:
            yield call_id, prefixes.get(call_id), problems.get(call_id)


def _prefixes(calls: Calls, arena: Arena, place: object) -> Iterator[Prefix]:
    pieces, chains = calls.pieces, calls.chains
    assert pieces
    assert chains
    buffers = map(pieces.buffers.__getitem__, pieces.sources.tolist())
    stretches = map(slice, pieces.offsets.tolist(), (pieces.offsets + 4 * pieces.counts).tolist())
    tokens = [(ids[one], logprobs[one]) for (ids, logprobs), one in zip(buffers, stretches, strict=True)]
    ids, logprobs = [piece for piece, _ in tokens], [piece for _, piece in tokens]
    batches, sizes = list(map(chains.batches.__getitem__, chains.links.tolist())), chains.sizes.tolist()
    bounds = [0, *np.cumsum(chains.depths).tolist()]
    for parts, its in zip(calls.parts, map(slice, bounds, bounds[1:]), strict=True):
        arrays = arena.join(ids[its], logprobs[its], parts.length)
        yield _prefix(parts, *arrays, place, batches[its], sizes[its])


def _prefix(
    parts: Parts,
    token_ids: NDArray[np.uint32],
    logprobs: NDArray[np.float32],
    place: object,
    batches: list[Stored],
    sizes: list[int],
) -> Prefix:
    call_id, head, spans, finish_reason, changes, stretches, _ = parts
    prompt, max_new_tokens, sampling, first_metadata, first_rows = head
    metadata = [first_metadata, *changes]
    columns = {
        name: np.frombuffer(b"".join(pieces), dtype).reshape(count, *shape)
        for name, (dtype, shape, count, pieces) in stretches.items()
    }
    fields = {
        "call_id": call_id,
        "prompt_ids": np.frombuffer(prompt, _IDS),
        "token_ids": token_ids,
        "logprobs": logprobs,
        "columns": columns,
        "finish_reason": finish_reason,
        "max_new_tokens": max_new_tokens,
        "sampling": merged((sampling,)),
        "metadata": merged(metadata),
    }
    origin = Origin(place, batches, sizes, sampling, metadata, columns.copy()) if batches else None
    return verified_prefix(fields, Lineage(spans, first_metadata, first_rows, origin))
