"""From a receipt back to prefixes.

Invariant: a batch is used only if it has the digest that the receipt gives. A call whose chain breaks
keeps the records before the break, and is named.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from rl_checkpoint.config import DEFAULT_TIMEOUT, GRACE
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import TOKEN_BYTES, Detail, Head, Rows, detail_size, record_overhead
from rl_checkpoint.format.buffers import Arena
from rl_checkpoint.format.prefix import (
    ColumnParts,
    Lineage,
    Origin,
    Parts,
    Prefix,
    Stored,
    merged,
    verified_prefix,
)
from rl_checkpoint.format.receipt import UNKNOWN_CALL, Receipt, Table, absences, table_of
from rl_checkpoint.read import chains
from rl_checkpoint.read.chains import Loaded
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, checked_sink, place_of

_IDS = np.dtype(np.uint32)
_NO_COLUMNS: Mapping[str, ColumnParts] = {}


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
    """As `read_parts`, with each call joined into a prefix."""
    place, arena = place_of(fetcher.sink), Arena(TOKEN_BYTES * sum(table.tokens.tolist()))
    for call_id, parts, problem in read_parts(fetcher, table, freshness, uses, narrow=narrow):
        yield call_id, parts and _prefix(parts, arena, place), problem


def read_parts(
    fetcher: Fetcher, table: Table, freshness: Freshness, uses: Mapping[str, int], *, narrow: bool = False
) -> Iterator[tuple[str, Parts | None, str | None]]:
    """Each call with its parts and its problem. A batch is read once, and dropped after its last call.

    `uses` counts over the whole checkpoint, of which `table` may be a part. With `narrow`, only the
    table's own records of each batch stay in memory, at the price of a copy.
    """
    links, bounds, acked = table.links.tolist(), table.bounds.tolist(), table.tokens.tolist()
    last_users = np.zeros(len(table.keys), np.int64)
    np.maximum.at(last_users, table.links, np.repeat(np.arange(len(acked)), table.depths))
    order = list(dict.fromkeys(links))
    done_after: dict[int, list[int]] = {}
    for at, row in zip(order, last_users[order].tolist(), strict=True):
        done_after.setdefault(row, []).append(at)
    stored: dict[str, Stored] = {}

    def load(at: int) -> Loaded | Damage:
        key = table.keys[at]
        batch = chains.load(fetcher, key, table.digests[at])
        if isinstance(batch, Damage):
            return batch
        alive = uses[key] / max(len(batch.contents.rows), uses[key], 1)
        stored[key] = Stored(key, batch.digest, batch.nbytes, alive)
        return batch._replace(contents=batch.contents.only(table.rows)) if narrow else batch

    arriving, absent = fetcher.map(load, order), absences(table)
    held: dict[int, Loaded | Damage] = {}
    for row, call_id in enumerate(table.call_ids):
        chain = []
        for at in links[bounds[row] : bounds[row + 1]]:
            if at not in held:
                held[at] = next(arriving)
            chain.append(held[at])
        for at in done_after.get(row, ()):
            del held[at]
        if chain:
            yield call_id, *_assemble(call_id, chain, acked[row], stored, freshness)
        else:
            yield call_id, None, absent[call_id]


def _assemble(
    call_id: str, chain: list[Loaded | Damage], acked: int, stored: Mapping[str, Stored], freshness: Freshness
) -> tuple[Parts | None, str | None]:
    records, length, damage = chains.walk(call_id, chain)
    if not records:
        return None, str(damage)
    ids, logprobs, details, batches, sizes = [], [], [], [], []
    overhead = record_overhead(call_id)
    for (key, _, _, _, counts, offsets, all_ids, all_logprobs, all_details, _, _), row in records:
        start, end = offsets[row], offsets[row + 1]
        ids.append(all_ids[start:end])
        logprobs.append(all_logprobs[start:end])
        size = overhead + TOKEN_BYTES * counts[row]
        if detail := all_details.get(row):
            details.append(detail)
            head, spans, reason, metadata, columns = detail
            column_sizes = [(rows.name, len(rows.data)) for rows in columns] if columns else ()
            size += detail_size(head, len(spans), reason, metadata, column_sizes)
        batches.append(stored[key])
        sizes.append(size)
    try:
        if length != acked and not damage:
            raise ValueError(f"{length} tokens where {acked} were acknowledged")
        parts = Parts(call_id, *_joined(details), length, ids, logprobs, batches, sizes)
        if length and parts.spans[0]:
            raise ValueError("tokens without a policy version")
        if objection := freshness.objection(parts.spans):
            return Parts(call_id, *_joined([_as_begun(details[0])])), objection
    except codec.MALFORMED as error:
        return None, f"its records are damaged ({str(error)[:200]})"
    return parts, f"{damage}; {length} of its {acked} tokens remain" if damage else None


def _as_begun(first: Detail) -> Detail:
    """The part of a call's first record that `begin` gave."""
    counts = dict(first.head.first_rows if first.head else ())
    columns = []
    for rows in first.columns:
        if rows.name in counts:
            count = min(counts[rows.name], rows.length)
            size = len(rows.data) // max(rows.length, 1) * count
            columns.append(rows._replace(length=count, data=rows.data[:size]))
    return Detail(first.head, [], None, None, columns)


def _joined(
    details: list[Detail],
) -> tuple[Head, list[int], str | None, list[bytes], Mapping[str, ColumnParts]]:
    """What a call's details come to, checked."""
    head = details[0].head
    assert head is not None  # The first record has no parent, and such a record has a head.
    spans: list[int] = []
    metadata, finish_reason = [], None
    stretches: dict[str, list[Rows]] = {}
    for _, more_spans, reason, entries, more_rows in details:
        spans += more_spans
        finish_reason = finish_reason or reason
        if entries:
            metadata.append(entries)
        for rows in more_rows:
            stretches.setdefault(rows.name, []).append(rows)
    for packed in (head.sampling, head.metadata, *metadata):
        if packed != codec.EMPTY_MAP:
            codec.typed(codec.unpack(packed), dict)
    columns = {name: _column(parts) for name, parts in stretches.items()} if stretches else _NO_COLUMNS
    return head, spans, finish_reason, metadata, columns


def _column(parts: list[Rows]) -> ColumnParts:
    parts = [rows for rows in parts if rows.length] or parts[-1:]  # Only real rows fix a column's type.
    first, length = parts[0], 0
    for rows in parts:
        codec.require(
            (rows.dtype, rows.shape, rows.start) == (first.dtype, first.shape, length), "a gap in a column"
        )
        length += rows.length
    if not first.data:  # Its size has not bounded its shape, which NumPy may refuse.
        np.empty((length, *first.shape), first.dtype)
    return ColumnParts(first.dtype, first.shape, length, [rows.data for rows in parts])


def _prefix(parts: Parts, arena: Arena, place: object) -> Prefix:
    call_id, head, spans, finish_reason, changes, stretches, length, ids, logprobs, batches, sizes = parts
    prompt, max_new_tokens, sampling, first_metadata, first_rows = head
    metadata = [first_metadata, *changes]
    columns = {
        name: np.frombuffer(b"".join(pieces), dtype).reshape(count, *shape)
        for name, (dtype, shape, count, pieces) in stretches.items()
    }
    token_ids, values = arena.join(ids, logprobs, length)
    fields = {
        "call_id": call_id,
        "prompt_ids": np.frombuffer(prompt, _IDS),
        "token_ids": token_ids,
        "logprobs": values,
        "columns": columns,
        "finish_reason": finish_reason,
        "max_new_tokens": max_new_tokens,
        "sampling": merged((sampling,)),
        "metadata": merged(metadata),
    }
    origin = Origin(place, batches, sizes, sampling, metadata, columns.copy()) if batches else None
    return verified_prefix(fields, Lineage(spans, first_metadata, first_rows, origin))
