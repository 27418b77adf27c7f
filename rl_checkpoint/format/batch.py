"""A batch: records written together, immutable, and its bytes. docs/format.md has the layout.

Invariant: a `Batch` that exists is whole. It was built here, or its checksum and every length in
it were checked.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.batch_version_1 import upgraded
from rl_checkpoint.format.codec import Bytes, natural, naturals, require, strings, typed
from rl_checkpoint.format.columns import Numbers, bounds_of, distinct, objects, repeated
from rl_checkpoint.format.receipt import narrowed, numbers, widened
from rl_checkpoint.format.records import Heads, Records, Rows

BATCH = codec.Kind("batch", b"RLCB", version=2)
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)")
MAX_ROW_DIMENSIONS = 16

_VECTORS = (
    *("parent", "start", "count", "context", "spans", "finish_reason", "metadata"),
    *("prompt", "limit", "sampling", "first_metadata"),
)
"""The header's fields that have a number for each record."""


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


class Contents(NamedTuple):
    """A decoded batch. `ids` and `logprobs` are cut at `offsets`, which count bytes."""

    key: str
    rows: dict[str, int]
    records: Records
    offsets: Numbers
    ids: memoryview
    logprobs: memoryview
    its_pass: Pass

    def only(self, call_ids: Collection[str], *, tokens: bool = True) -> "Contents":
        """A copy of these calls' records, which does not keep the whole batch in memory.

        Without `tokens`, it has no ids, log-probs or columns, and serves only to follow chains.
        """
        rows = {call_id: row for call_id, row in self.rows.items() if call_id in call_ids}
        places = numbers(list(rows.values()))
        records = self.records.take(places)
        for at in np.flatnonzero(records.columns).tolist():
            copies = (part._replace(data=bytes(part.data)) for part in records.columns[at])
            records.columns[at] = tuple(copies) if tokens else ()
        starts, ends = self.offsets[places], self.offsets[places + tokens]
        stretches = list(map(slice, starts.tolist(), ends.tolist())) if tokens else []
        return Contents(
            self.key,
            dict(zip(rows, range(len(rows)), strict=True)),
            records,
            bounds_of(ends - starts),
            memoryview(b"".join([self.ids[stretch] for stretch in stretches])),
            memoryview(b"".join([self.logprobs[stretch] for stretch in stretches])),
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


def encode(
    key: str, call_ids: list[str], records: Records, tokens: Bytes = b"", its_pass: Pass | None = None
) -> Batch:
    """`tokens` has the ids of all the records, and then their log-probs."""
    heads, count = records.heads, len(call_ids)
    parent_keys, parents = distinct(records.parents.tolist(), [None])
    span_lists, spans = distinct(records.spans.tolist(), [()])
    finish_reasons, finishes = distinct(records.finish_reasons.tolist(), [""])
    firsts, changed = np.flatnonzero(parents == 0), np.flatnonzero(records.metadata)
    prompts, prompt_places = distinct(heads.prompts[firsts].tolist())
    packed = [*heads.sampling[firsts], *heads.metadata[firsts], *records.metadata[changed]]
    maps, map_places = distinct(packed, [b""])

    prompt, sampling, first_metadata, metadata = np.zeros((4, count), np.int64)
    prompt[firsts] = prompt_places + 1
    sampling[firsts], first_metadata[firsts] = map_places[: 2 * len(firsts)].reshape(2, -1)
    metadata[changed] = map_places[2 * len(firsts) :]
    vectors = (
        *(parents, records.starts, records.counts, records.contexts + 1, spans, finishes, metadata),
        *(prompt, heads.limits + 1, sampling, first_metadata),
    )
    columns = [(row, records.columns[row]) for row in np.flatnonzero(records.columns).tolist()]
    optional = {
        "parent_keys": parent_keys[1:],
        "prompts": [len(ids) // 4 for ids in prompts],
        "maps": maps[1:],
        "span_lists": span_lists[1:],
        "finish_reasons": finish_reasons[1:],
        "columns": [(row, [rows[:-1] for rows in stretches]) for row, stretches in columns],
        "first_rows": [(row, heads.first_rows[row]) for row in np.flatnonzero(heads.first_rows).tolist()],
        "pass": its_pass,
    }
    header = {"key": key, "calls": call_ids} | {name: value for name, value in optional.items() if value}
    for name, vector in zip(_VECTORS, vectors, strict=True):
        if np.count_nonzero(vector):
            header[name] = narrowed(vector)
    rest = b"".join([*prompts, *(rows.data for _, stretches in columns for rows in stretches)])
    return Batch(key, codec.seal(BATCH, header, tokens, rest))


def list_of_keys(key: str, batch_keys: Sequence[str] = ()) -> Batch:
    """A batch of empty records, one named after each of these keys."""
    return encode(key, list(batch_keys), Records.empty(batch_keys))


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
        header = upgraded(header) if frame.version == 1 else header
        call_ids = strings(header["calls"])
        rows = dict(zip(call_ids, range(len(call_ids)), strict=True))
        require(len(rows) == len(call_ids), "a call that has two records")
        vectors = _vectors(header, len(rows))
        parent, starts, counts, context, spans, finish_reason, metadata = vectors[:7]
        prompt, limit, sampling, first_metadata = vectors[7:]

        # With these bounds, no sum below can overflow.
        require(counts.sum(dtype=np.float64) <= len(frame.body), "the body is too short")
        require(starts.max(initial=0) <= 2**62, "a number out of range")
        offsets, ends, body = bounds_of(4 * counts), starts + counts, _Body(frame.body)
        ids, logprobs = body.take(int(offsets[-1])), body.take(int(offsets[-1]))
        prompts = [bytes(body.take(4 * length)) for length in naturals(header.get("prompts", []))]
        columns, first_rows = repeated((), len(rows)), repeated((), len(rows))
        for row, stretches in typed(header.get("columns", []), list):
            columns[natural(row)] = tuple(_rows(fields, body) for fields in typed(stretches, list))
        require(not body.rest, "the body is too long")
        for row, counted in typed(header.get("first_rows", []), list):
            require(prompt[natural(row)], "first rows without a prompt")
            first_rows[row] = tuple((typed(name, str), natural(count)) for name, count in counted)

        is_first = parent == 0
        require((is_first == (prompt > 0)).all(), "a misplaced prompt")
        require((context <= ends + 1).all(), "too much context")
        span_lists = _span_lists(typed(header.get("span_lists", []), list))
        lowest, highest = numbers(list(map(_span_starts, span_lists)))[spans].T
        require(((starts <= lowest) & (highest < ends)).all(), "an impossible span")
        require(not (is_first & ((starts > 0) | (counts > 0) & (lowest > 0))).any(), "a late first record")
        packed = typed(header.get("maps", []), list)
        require(set(map(type, packed)) <= {bytes}, "a map that is not packed")

        maps = objects([b"", *packed])
        records = Records(
            Heads(
                objects([b"", *prompts])[prompt], limit - 1, maps[sampling], maps[first_metadata], first_rows
            ),
            objects([None, *strings(header.get("parent_keys", []))])[parent],
            starts.copy(),
            counts.copy(),
            context - 1,
            objects(span_lists)[spans],
            objects(["", *strings(header.get("finish_reasons", []))])[finish_reason],
            maps[metadata],
            columns,
        )
        key, its_pass = typed(header["key"], str), Pass.parse(header.get("pass", []))
        return Contents(key, rows, records, offsets, ids, logprobs, its_pass)


def _vectors(header: dict[str, Any], count: int) -> Numbers:
    vectors = np.zeros((len(_VECTORS), count), np.int64)
    for at, name in enumerate(_VECTORS):
        if name in header:
            values = widened(*header[name])
            require(len(values) == count, "uneven fields")
            vectors[at] = values
    require(vectors.min(initial=0) >= 0, "a negative number")
    return vectors


def _span_lists(stored: list[Any]) -> list[tuple[int, ...]]:
    values = list(chain.from_iterable(stored))
    require(set(map(type, stored)) <= {list} and set(map(type, values)) <= {int}, "an impossible span")
    naturals(values)
    return [(), *map(tuple, stored)]


def _span_starts(spans: tuple[int, ...]) -> tuple[int, int]:
    """Checks a list of spans, and gives the first start and the last. An empty list fits any record."""
    if not spans:
        return 2**62, -1
    starts = spans[0::3]
    is_rising = len(starts) == 1 or all(map(int.__lt__, starts, starts[1:]))
    require(is_rising and not len(spans) % 3 and max(spans[2::3]) <= 1, "an impossible span")
    return starts[0], starts[-1]


def _rows(fields: list[Any], body: _Body) -> Rows:
    name, dtype, shape, start, length = fields
    require(is_column_dtype(dtype) and len(naturals(shape)) <= MAX_ROW_DIMENSIONS, "an impossible column")
    described = typed(name, str), dtype, tuple(shape), natural(start), natural(length)
    return Rows(*described, body.take(Rows(*described, b"").nbytes))


def _record(contents: Contents, call_id: str, row: int) -> Record:
    tokens = slice(*contents.offsets[row : row + 2].tolist())
    return Record(
        call_id,
        int(contents.records.starts[row]),
        np.frombuffer(contents.records.heads.prompts[row], np.uint32),
        np.frombuffer(contents.ids[tokens], np.uint32),
        np.frombuffer(contents.logprobs[tokens], np.float32),
    )
