"""From a receipt back to prefixes.

Invariant: a record is used only if its batch has the digest in the receipt and it starts where the
call's previous record ended. At the first that fails, the call keeps what came before and is named.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Contents, Detail, Rows, contents_of
from rl_checkpoint.format.buffers import Arena
from rl_checkpoint.format.prefix import Origin, Prefix, Stored, merged
from rl_checkpoint.format.receipt import REASONS, UNKNOWN_CALL, Receipt, Table
from rl_checkpoint.read.fetch import ahead, fetch
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Sink, checked_sink, place_of

_RECORD_BYTES = 32
_IDS = np.dtype(np.uint32)
_NO_TOKENS = np.frombuffer(b"", _IDS), np.frombuffer(b"", np.float32)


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

    arriving, arena = ahead(load, order), Arena(8 * sum(acked))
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
            yield call_id, *_assemble(call_id, chain, acked[row], freshness, place, arena)
        else:
            yield call_id, None, _absence(table, row)


def _assemble(
    call_id: str, chain: list[_Read], acked: int, freshness: Freshness, place: object, arena: Arena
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
        if detail := all_details.get(row):
            details.append(detail)
            size += _size_of(detail)
        batches.append(stored)
        sizes.append(size)
        length, parent = length + counts[row], key
    if not batches:
        return None, problem
    try:
        if length != acked and not problem:
            raise ValueError(f"{length} tokens where {acked} were acknowledged")
        prefix = _prefix(call_id, *arena.join(ids, logprobs, length), details, (place, batches, sizes))
        if objection := freshness.objection(prefix._spans):
            begun = Detail(details[0].head, [], None, None, ())
            return _prefix(call_id, *_NO_TOKENS, [begun], None), f"sent back to its prompt: {objection}"
    except codec.MALFORMED as error:
        return None, f"its records are damaged ({str(error)[:200]})"
    return prefix, problem and f"{problem}; {length} of its {acked} tokens remain"


def _size_of(detail: Detail) -> int:
    head, _, _, metadata, columns = detail
    size = len(head.prompt) + len(head.sampling) + len(head.metadata) if head else 0
    for rows in columns:
        size += len(rows.data)
    return size + len(metadata) if metadata else size


def _prefix(
    call_id: str,
    ids: NDArray[np.uint32],
    logprobs: NDArray[np.float32],
    details: list[Detail],
    records: tuple[object, list[Stored], list[int]] | None,
) -> Prefix:
    head = details[0].head
    assert head is not None  # The first record has no parent, and such a record has a head.
    prompt, max_new_tokens, sampling, first_metadata = head
    spans: list[int] = []
    metadata, finish_reason = [first_metadata], None
    stretches: dict[str, list[Rows]] = {}
    for _, more_spans, reason, entries, more_rows in details:
        spans += more_spans
        finish_reason = finish_reason or reason
        if entries:
            metadata.append(entries)
        for rows in more_rows:
            stretches.setdefault(rows.name, []).append(rows)
    if len(ids) and spans[0]:
        raise ValueError("tokens without a policy version")
    columns = {name: _column(parts) for name, parts in stretches.items()} if stretches else {}
    prefix = Prefix.__new__(Prefix)  # A frozen dataclass's own constructor is slow.
    vars(prefix).update(
        call_id=call_id,
        prompt_ids=np.frombuffer(prompt, _IDS),
        token_ids=ids,
        logprobs=logprobs,
        columns=columns,
        finish_reason=finish_reason,
        max_new_tokens=max_new_tokens,
        sampling=merged((sampling,)),
        metadata=merged(metadata),
        _spans=spans,
        _first_metadata=first_metadata,
        _origin=records and Origin(*records, sampling, metadata, columns.copy()),
    )
    return prefix


def _column(parts: list[Rows]) -> NDArray[Any]:
    first, length = parts[0], 0
    for rows in parts:
        codec.require(
            (rows.dtype, rows.shape, rows.start) == (first.dtype, first.shape, length), "a gap in a column"
        )
        length += rows.length
    return np.frombuffer(b"".join([rows.data for rows in parts]), first.dtype).reshape(length, *first.shape)
