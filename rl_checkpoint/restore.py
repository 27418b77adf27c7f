"""From a receipt back to prefixes.

Invariant: a record is used only if its batch has the digest in the receipt and it starts where the
call's previous record ended. At the first that fails, the call keeps what came before and is named.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import checks, codec
from rl_checkpoint.batch import Contents, Detail, Rows, contents_of
from rl_checkpoint.clock import Clock
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.fetch import ahead, fetch
from rl_checkpoint.prefix import Origin, Prefix, Stored, merged
from rl_checkpoint.receipt import REASONS, UNKNOWN_CALL, Receipt, Table
from rl_checkpoint.sinks.base import Sink, checked_sink, place_of

_RECORD_BYTES = 32


@dataclass(frozen=True)
class Restored:
    prefixes: Mapping[str, Prefix]
    problems: Mapping[str, str]
    """Call id to why it is absent from `prefixes`, or shorter than its ack."""


class Freshness(NamedTuple):
    """Which policy versions the trainer accepts."""

    policy_version: int | None = None
    max_staleness: int | None = None

    @classmethod
    def checked(cls, policy_version: int | None, max_staleness: int | None) -> "Freshness":
        if policy_version is None:
            if max_staleness is not None:
                raise InvalidValueError("max_staleness needs the trainer's policy_version to count from")
            return cls()
        return cls(
            checks.whole_number("policy_version", policy_version),
            None if max_staleness is None else checks.whole_number("max_staleness", max_staleness),
        )

    def objection(self, spans: list[int]) -> str | None:
        if self.policy_version is None or not spans:
            return None
        if spans[-2] > self.policy_version:
            return (
                f"it holds tokens of policy version {spans[-2]}, "
                f"newer than the trainer's {self.policy_version}"
            )
        oldest = next((spans[at + 1] for at in range(0, len(spans), 3) if spans[at + 2]), self.policy_version)
        if self.max_staleness is not None and self.policy_version - oldest > self.max_staleness:
            return (
                f"it holds stale tokens of policy version {oldest}, over {self.max_staleness} "
                f"behind the trainer's {self.policy_version}"
            )
        return None


def restore(
    sink: Sink,
    receipt: Receipt,
    *,
    policy_version: int | None = None,
    max_staleness: int | None = None,
    calls: Iterable[str] | None = None,
    clock: Clock | None = None,
) -> Restored:
    """Read back and verify the calls of a receipt, or only those in `calls`.

    Given the trainer's `policy_version`, a call with tokens of a newer version, or of one more than
    `max_staleness` older, goes back to how it began. A sink that is down raises `StorageError`.
    """
    if not isinstance(receipt, Receipt):
        raise InvalidTypeError(
            f"restore takes a Receipt (see Receipt.from_bytes), not {type(receipt).__name__}"
        )
    freshness = Freshness.checked(policy_version, max_staleness)
    table, uses = receipt._table, uses_of(receipt._table)
    if calls is not None:
        wanted = checks.inventory(calls)
        unknown = Table.absent([call_id for call_id in wanted if call_id not in table.rows], UNKNOWN_CALL)
        table = Table.join([table.only(set(wanted)), unknown])
    return read_all(checked_sink(sink), table, freshness, clock or Clock(), uses)


def uses_of(table: Table) -> dict[str, int]:
    """How many calls name each batch."""
    return dict(zip(table.keys, np.bincount(table.links, minlength=len(table.keys)).tolist(), strict=True))


def read_all(
    sink: Sink, table: Table, freshness: Freshness, clock: Clock, uses: Mapping[str, int] | None = None
) -> Restored:
    prefixes, problems = {}, {}
    for call_id, prefix, problem in read(sink, table, freshness, clock, uses or uses_of(table)):
        if prefix:
            prefixes[call_id] = prefix
        if problem:
            problems[call_id] = problem
    return Restored(prefixes, problems)


def absences(table: Table) -> dict[str, str]:
    """The problems of the calls of which nothing is durable."""
    rows = np.flatnonzero(table.depths == 0).tolist()
    return {table.call_ids[row]: _absence(table, row) for row in rows}


def _absence(table: Table, row: int) -> str:
    reason = REASONS[table.reasons[row]]
    detail = f": {table.error}" if reason == "sink_error" and table.error else ""
    return f"nothing of it was saved ({reason}{detail})"


# A batch's contents and identity, or what is wrong with it.
_Read = tuple[Contents, Stored] | str


def read(
    sink: Sink, table: Table, freshness: Freshness, clock: Clock, uses: Mapping[str, int]
) -> Iterator[tuple[str, Prefix | None, str | None]]:
    """Each call with its prefix and its problem. A batch is read once, and dropped after its last call.

    `uses` counts over the whole checkpoint, of which `table` may be a part.
    """
    links, bounds, acked = table.links.tolist(), table.bounds.tolist(), table.tokens.tolist()
    last_users = np.zeros(len(table.keys), np.int64)
    np.maximum.at(last_users, table.links, np.repeat(np.arange(len(acked)), table.depths))
    order = list(dict.fromkeys(links))
    done_after: dict[int, list[int]] = {}
    for at, row in zip(order, last_users[order].tolist(), strict=True):
        done_after.setdefault(row, []).append(at)
    started, place = clock.now(), place_of(sink)

    def load(at: int) -> _Read:
        batch = fetch(sink, table.keys[at], table.digests[at], clock, started)
        if isinstance(batch, str):
            return batch
        contents = contents_of(batch)
        alive = uses[batch.key] / max(len(contents.rows), uses[batch.key], 1)
        return contents, Stored(batch.key, table.digests[at], batch.nbytes, alive)

    arriving = ahead(load, order)
    held: dict[int, _Read] = {}
    for row, call_id in enumerate(table.call_ids):
        chain = []
        for at in links[bounds[row] : bounds[row + 1]]:
            if at not in held:
                held[at] = next(arriving)
            chain.append(held[at])
        for at in done_after.get(row, ()):
            del held[at]
        if chain:
            yield call_id, *_assemble(call_id, chain, acked[row], freshness, place)
        else:
            yield call_id, None, _absence(table, row)


def _assemble(
    call_id: str, chain: list[_Read], acked: int, freshness: Freshness, place: object
) -> tuple[Prefix | None, str | None]:
    ids, logprobs, details, batches, sizes = [], [], [], [], []
    length, parent, problem = 0, None, None
    for batch in chain:
        if isinstance(batch, str):
            problem = batch
            break
        (key, rows, parents, starts, counts, offsets, all_ids, all_logprobs, all_details), stored = batch
        row = rows.get(call_id)
        if row is None or starts[row] != length or parents[row] != parent:
            problem = f"batch {key} does not continue it"
            break
        start, end = offsets[row], offsets[row + 1]
        ids.append(all_ids[start:end])
        logprobs.append(all_logprobs[start:end])
        size = _RECORD_BYTES + 2 * (end - start)
        if row in all_details:
            details.append(all_details[row])
            size += _size_of(details[-1])
        batches.append(stored)
        sizes.append(size)
        length, parent = length + counts[row], key
    if not batches:
        return None, problem
    try:
        codec.require(problem or length == acked, f"{length} tokens where {acked} were acknowledged")
        origin = Origin(place, batches, sizes, b"", [], {})
        prefix = _prefix(call_id, b"".join(ids), b"".join(logprobs), details, origin)
        objection = freshness.objection(prefix._spans)
        if objection:
            begun = Detail(details[0].head, [], None, None, ())
            return _prefix(call_id, b"", b"", [begun], None), f"sent back to its prompt: {objection}"
    except codec.MALFORMED as error:
        return None, f"its records are damaged ({str(error)[:200]})"
    return prefix, problem and f"{problem}; {length} of its {acked} tokens remain"


def _size_of(detail: Detail) -> int:
    head = detail.head
    size = len(head.prompt) + len(head.sampling) + len(head.metadata) if head else 0
    return size + len(detail.metadata or b"") + sum([len(rows.data) for rows in detail.columns])


def _prefix(
    call_id: str, ids: bytes, logprobs: bytes, details: list[Detail], origin: Origin | None
) -> Prefix:
    head = details[0].head
    assert head is not None  # The first record has no parent, and such a record has a head.
    spans: list[int] = []
    metadata, finish_reason = [head.metadata], None
    stretches: dict[str, list[Rows]] = {}
    for detail in details:
        spans += detail.spans
        finish_reason = finish_reason or detail.finish_reason
        if detail.metadata:
            metadata.append(detail.metadata)
        for rows in detail.columns:
            stretches.setdefault(rows.name, []).append(rows)
    codec.require(not ids or spans[0] == 0, "tokens without a policy version")
    columns = {name: _column(parts) for name, parts in stretches.items()}
    prefix = Prefix(
        call_id,
        np.frombuffer(head.prompt, np.uint32),
        np.frombuffer(ids, np.uint32),
        np.frombuffer(logprobs, np.float32),
        columns,
        finish_reason,
        head.max_new_tokens,
        merged([head.sampling]),
        merged(metadata),
        spans,
        head.metadata,
    )
    if origin:
        object.__setattr__(prefix, "_origin", Origin(*origin[:3], head.sampling, metadata, dict(columns)))
    return prefix


def _column(parts: list[Rows]) -> NDArray[Any]:
    first, length = parts[0], 0
    for rows in parts:
        codec.require(
            (rows.dtype, rows.shape, rows.start) == (first.dtype, first.shape, length), "a gap in a column"
        )
        length += rows.length
    return np.frombuffer(b"".join([rows.data for rows in parts]), first.dtype).reshape(length, *first.shape)
