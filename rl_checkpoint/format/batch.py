"""A batch: records written together, immutable, and its bytes. docs/format.md has the layout.

Invariant: a `Batch` that exists is whole. It was built here, or its checksum and every length in
it were checked.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.codec import Bytes, natural, naturals, require, strings, typed

BATCH = codec.Kind("batch", b"RLCB")
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)")
MAX_ROW_DIMENSIONS = 16

# Upper bounds on the bytes that the header spends on a record, a span and a column.
RECORD_OVERHEAD = 100
_SPAN_OVERHEAD = 20
_COLUMN_OVERHEAD = 64
TOKEN_BYTES = 8
"""An id and a log-prob."""


def is_column_dtype(dtype: str) -> bool:
    return _DTYPE.fullmatch(dtype) is not None


class Pass(NamedTuple):
    """One run of a capture's save loop: a cut, or a background save. Each of its batches carries this."""

    number: int = 0
    version: int = 0
    """The newest policy version in the calls that it saves, whichever of its batches holds them."""
    generated: int = 0
    """How many generated tokens the capture had been given since it was opened."""
    recoveries_before: int = 0
    """How many recoveries the run is known to have made before the capture was opened."""
    time: int = 0
    """Unix milliseconds on the capture's host. It is only ever shown to the user."""

    @classmethod
    def parse(cls, fields: Any) -> "Pass":
        return cls(*naturals(fields)[: len(cls._fields)])


class Head(NamedTuple):
    """What `begin` fixed. A call's first record carries it."""

    prompt: bytes
    max_new_tokens: int | None
    sampling: bytes
    metadata: bytes
    first_rows: tuple[tuple[str, int], ...] = ()
    """How many rows of each column `begin` was given."""


class Rows(NamedTuple):
    """A stretch of one column."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    length: int
    data: Bytes


class Detail(NamedTuple):
    """What a record holds besides ids and log-probs. Most records have none."""

    head: Head | None
    spans: list[int]
    """Start, policy version and loss mask of each span that begins in this record, one after another."""
    finish_reason: str | None
    metadata: bytes | None
    """The entries that changed, as a msgpack map."""
    columns: Sequence[Rows]


def record_overhead(call_id: str) -> int:
    """The size of a record that has no tokens and no detail. Every size is an upper bound, in bytes."""
    return RECORD_OVERHEAD + len(call_id.encode("utf-8", "surrogatepass"))


def detail_size(
    head: Head | None,
    spans: int,
    finish_reason: str | None,
    metadata: bytes | None,
    columns: Iterable[tuple[str, int]],
) -> int:
    """What a detail adds to its record, given the length of its `spans` and each column's new bytes."""
    size = _SPAN_OVERHEAD * spans // 3 + 4 * len(finish_reason or "") + len(metadata or b"")
    if head:
        size += len(head.prompt) + len(head.sampling) + len(head.metadata)
        columns = (*columns, *((name, 0) for name, _ in head.first_rows)) if head.first_rows else columns
    for name, nbytes in columns:
        size += _COLUMN_OVERHEAD + 4 * len(name) + nbytes
    return size


@dataclass
class Draft:
    """The records of a batch to be, one list a field."""

    call_ids: list[str] = field(default_factory=list)
    parents: list[str | None] = field(default_factory=list)
    """The key of the batch with the call's previous record."""
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: Bytes = b""
    """The ids of all the records, and then their log-probs."""
    details: dict[int, Detail] = field(default_factory=dict)
    contexts: dict[int, int] = field(default_factory=dict)
    """For a record that adds context or begins a chain that has some: how much the call has by its end."""


class Contents(NamedTuple):
    """A decoded batch. `ids` and `logprobs` are cut at `offsets`, which count bytes."""

    key: str
    rows: dict[str, int]
    parents: list[str | None]
    starts: list[int]
    counts: list[int]
    offsets: list[int]
    ids: memoryview
    logprobs: memoryview
    details: dict[int, Detail]
    contexts: dict[int, int]
    its_pass: Pass

    def only(self, call_ids: Collection[str], *, tokens: bool = True) -> "Contents":
        """A copy of these calls' records, which does not keep the whole batch in memory.

        Without `tokens`, it has no ids, log-probs or columns, and serves only to follow chains.
        """
        rows = {call_id: row for call_id, row in self.rows.items() if call_id in call_ids}
        stretches = [slice(self.offsets[row], self.offsets[row + tokens]) for row in rows.values()]
        details = {}
        for at, row in enumerate(rows.values()):
            if detail := self.details.get(row):
                columns = [part._replace(data=bytes(part.data)) for part in detail.columns if tokens]
                details[at] = detail._replace(columns=columns) if detail.columns else detail
        return Contents(
            self.key,
            dict(zip(rows, range(len(rows)), strict=True)),
            [self.parents[row] for row in rows.values()],
            [self.starts[row] for row in rows.values()],
            [self.counts[row] for row in rows.values()],
            [0, *accumulate(stretch.stop - stretch.start for stretch in stretches)],
            memoryview(b"".join([self.ids[stretch] for stretch in stretches])),
            memoryview(b"".join([self.logprobs[stretch] for stretch in stretches])),
            details,
            {at: self.contexts[row] for at, row in enumerate(rows.values()) if row in self.contexts},
            self.its_pass,
        )


@dataclass(frozen=True, eq=False)
class Record:
    """The part of one call that a batch holds. Its length counts tokens, the prompt's included."""

    call_id: str
    start: int
    """How many response tokens came before this record."""
    prompt_ids: NDArray[np.uint32]
    token_ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)


class Batch:
    """What a sink stores: records written together, all or nothing, under a key of their own."""

    def __init__(self, key: str, frame: codec.Frame, contents: Contents | None = None) -> None:
        self._key = key
        self._frame = frame
        self._contents = contents

    @property
    def key(self) -> str:
        return self._key

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._frame.parts))

    @property
    def records(self) -> list[Record]:
        contents = contents_of(self)
        return [_record(contents, call_id, row) for call_id, row in contents.rows.items()]

    def to_bytes(self) -> bytes:
        return self._frame.to_bytes()

    @classmethod
    def from_bytes(cls, data: Bytes) -> "Batch":
        """Verify and decode. Raises `DamagedError` or `FormatVersionError`."""
        opened = codec.unseal(BATCH, data)
        contents = _decode(opened)
        return cls(contents.key, opened.frame, contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch.from_bytes, (self.to_bytes(),)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Batch):
            return False
        return self.key == other.key and self._frame.digest == frame_of(other).digest

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<Batch {self.key}: {self.nbytes} bytes>"


def frame_of(batch: Batch) -> codec.Frame:
    """The stored bytes and their digest, which are not part of the public API."""
    return batch._frame  # noqa: SLF001


def contents_of(batch: Batch) -> Contents:
    return batch._contents or _decode(codec.unseal(BATCH, batch.to_bytes()))  # noqa: SLF001


def encode(key: str, draft: Draft, its_pass: Pass | None = None) -> Batch:
    prompts: dict[bytes, int] = {}
    stretches: list[Bytes] = []
    details, first_rows = [], []
    for row, (head, spans, finish_reason, metadata, columns) in draft.details.items():
        stored_head = head and (prompts.setdefault(head.prompt, len(prompts)), *head[1:4])
        if head and head.first_rows:
            first_rows.append((row, head.first_rows))
        details.append((row, stored_head, spans, finish_reason, metadata, [rows[:-1] for rows in columns]))
        if columns:
            stretches += [rows.data for rows in columns]
    parents = {parent: at for at, parent in enumerate(dict.fromkeys([None, *draft.parents]))}
    header: dict[str, object] = {
        "key": key,
        "calls": draft.call_ids,
        "parent_keys": list(parents)[1:],
        "parents": list(map(parents.__getitem__, draft.parents)),
        "starts": draft.starts,
        "counts": draft.counts,
        "prompts": [len(prompt) // 4 for prompt in prompts],
        "details": details,
    }
    optional = {"first_rows": first_rows, "contexts": list(draft.contexts.items()), "pass": its_pass}
    header |= {name: value for name, value in optional.items() if value}
    return Batch(key, codec.seal(BATCH, header, draft.tokens, b"".join([*prompts, *stretches])))


class _Body:
    """Hands out the body's bytes in order, and never more than there are."""

    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        require(size <= len(self.rest), "the body is too short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


def _decode(frame: codec.Opened) -> Contents:
    with codec.decoding(BATCH):
        header = typed(codec.unpack(frame.header), dict)
        call_ids = strings(header["calls"])
        starts, counts = naturals(header["starts"]), naturals(header["counts"])
        parent_keys = [None, *strings(header["parent_keys"])]
        parents = [parent_keys[at] for at in naturals(header["parents"])]
        rows = dict(zip(call_ids, range(len(call_ids)), strict=True))
        require(len(call_ids) == len(rows) == len(starts) == len(counts) == len(parents), "uneven fields")
        offsets = [0, *accumulate([4 * count for count in counts])]
        body = _Body(frame.body)
        ids, logprobs = body.take(offsets[-1]), body.take(offsets[-1])
        prompts = [bytes(body.take(4 * length)) for length in naturals(header["prompts"])]
        details = {}
        for row, *fields in typed(header["details"], list):
            start = starts[natural(row)]
            details[row] = _detail(fields, start, start + counts[row], prompts, body)
        require(not body.rest, "the body is too long")
        for row, counted in typed(header.get("first_rows", []), list):
            detail, pairs = details[natural(row)], [(typed(name, str), natural(n)) for name, n in counted]
            details[row] = detail._replace(head=typed(detail.head, Head)._replace(first_rows=tuple(pairs)))
        firsts = {row for row, parent in enumerate(parents) if parent is None}
        require(firsts == {row for row, detail in details.items() if detail.head}, "a misplaced prompt")
        contexts = {natural(row): natural(n) for row, n in typed(header.get("contexts", []), list)}
        require(all(n <= starts[row] + counts[row] for row, n in contexts.items()), "too much context")
        key, its_pass = typed(header["key"], str), Pass.parse(header.get("pass", []))
        return Contents(
            key, rows, parents, starts, counts, offsets, ids, logprobs, details, contexts, its_pass
        )


def _detail(fields: list[Any], start: int, end: int, prompts: list[bytes], body: _Body) -> Detail:
    """Check and decode one detail. It runs for every call of a restore, so the checks are inlined."""
    head, spans, finish_reason, metadata, columns = fields
    if not (
        type(spans) is type(columns) is list
        and not len(spans) % 3
        and (finish_reason is None or type(finish_reason) is str)
        and (metadata is None or type(metadata) is bytes)
    ):
        raise ValueError("a broken detail")
    if head is not None:
        prompt, limit, sampling, first_metadata = head
        if not (
            type(prompt) is int
            and prompt >= 0
            and (limit is None or (type(limit) is int and 0 <= limit < 2**63))
            and type(sampling) is type(first_metadata) is bytes
        ):
            raise ValueError("a broken head")
        if start or (end and spans[0]):
            raise ValueError("a first record that starts late")
        head = Head(prompts[prompt], limit, sampling, first_metadata)
    for at in range(0, len(spans), 3):
        begins, version, mask = spans[at : at + 3]
        if not (
            type(begins) is type(version) is type(mask) is int
            and start <= begins < end
            and 0 <= version < 2**63
            and 0 <= mask <= 1
        ):
            raise ValueError("an impossible span")
        start = begins + 1
    stretches = [_rows(column, body) for column in columns] if columns else ()
    return Detail(head, spans, finish_reason, metadata, stretches)


def _rows(fields: list[Any], body: _Body) -> Rows:
    name, dtype, shape, start, length = fields
    require(is_column_dtype(dtype) and len(naturals(shape)) <= MAX_ROW_DIMENSIONS, "an impossible column")
    data = body.take(natural(length) * math.prod(shape) * np.dtype(dtype).itemsize)
    return Rows(typed(name, str), dtype, tuple(shape), natural(start), length, data)


def _record(contents: Contents, call_id: str, row: int) -> Record:
    detail = contents.details.get(row)
    tokens = slice(contents.offsets[row], contents.offsets[row + 1])
    return Record(
        call_id,
        contents.starts[row],
        np.frombuffer(detail.head.prompt if detail and detail.head else b"", np.uint32),
        np.frombuffer(contents.ids[tokens], np.uint32),
        np.frombuffer(contents.logprobs[tokens], np.float32),
    )
