"""`Batch`, the unit that a sink stores, with its encoder and decoder.

A batch holds one *record* for each of several calls: what was new in that call since its previous record. The
header has one integer vector per field, with an entry for each record. Values that records may share, such as
a prompt, are stored once in a list, and the vector gives an index into that list, counted from 1 so that 0
means none. The body holds the token ids, log-probs, prompts and column rows, in that order.

Invariant: a `Batch` object is always intact. Either it was encoded here, or its checksum and every length in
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
from rl_checkpoint.format.arrays import (
    Numbers,
    bounds_of,
    distinct,
    numbers,
    objects,
    pack_vector,
    repeated,
    unpack_vector,
)
from rl_checkpoint.format.codec import Bytes, natural, naturals, require, strings, typed
from rl_checkpoint.format.records import CallHeads, ColumnRows, Records

BATCH = codec.FrameType("batch", b"RLCB", version=2)
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)")
MAX_ROW_DIMENSIONS = 16

_VECTORS = (
    *("parent", "start", "count", "context", "spans", "finish_reason", "metadata"),
    *("prompt", "limit", "sampling", "first_metadata"),
)
"""The header's fields that have a number for each record."""


def is_column_dtype(dtype: str) -> bool:
    """Returns whether a column can be stored with this NumPy dtype string, such as `<f4`."""
    return _DTYPE.fullmatch(dtype) is not None


class SavePass(NamedTuple):
    """Describes the cut or background save that wrote a batch. Each such round of the save loop is a *pass*.

    A restart uses this to find the last batches that hold only tokens of the restored weights.
    """

    number: int = 0
    """How many passes the capture had started before this one."""
    version: int = 0
    """The newest policy version in any call of the pass, whichever of its batches holds that call."""
    generated: int = 0
    """How many generated tokens the capture had been given since it was opened."""
    recoveries_before: int = 0
    """How many recoveries the run is known to have made before the capture was opened."""
    time: int = 0
    """Unix milliseconds on the capture's host. This is only for display."""

    @classmethod
    def parse(cls, fields: Any) -> "SavePass":
        """Decodes a header's `pass` field, and ignores any entries that a later release has added."""
        return cls(*naturals(fields)[: len(cls._fields)])


class BatchContents(NamedTuple):
    """A decoded batch."""

    key: str
    rows: dict[str, int]
    """Each call's index in `records`, by call id."""
    records: Records
    offsets: Numbers
    """Record `i` has the bytes from `offsets[i]` to `offsets[i + 1]` of both `ids` and `logprobs`."""
    ids: memoryview
    logprobs: memoryview
    save_pass: SavePass

    def only(self, call_ids: Collection[str], *, tokens: bool = True) -> "BatchContents":
        """Returns a copy of these calls' records, which does not keep the whole batch in memory.

        With `tokens=False` the copy has no ids, log-probs or columns, and serves only to follow chains.
        """
        rows = {call_id: row for call_id, row in self.rows.items() if call_id in call_ids}
        indices = numbers(list(rows.values()))
        records = self.records.take(indices)
        for at in np.flatnonzero(records.columns).tolist():
            copies = (piece._replace(data=bytes(piece.data)) for piece in records.columns[at])
            records.columns[at] = tuple(copies) if tokens else ()
        starts = self.offsets[indices]
        ends = self.offsets[indices + 1] if tokens else starts
        pieces = list(map(slice, starts.tolist(), ends.tolist())) if tokens else []
        return BatchContents(
            self.key,
            dict(zip(rows, range(len(rows)), strict=True)),
            records,
            bounds_of(ends - starts),
            memoryview(b"".join([self.ids[piece] for piece in pieces])),
            memoryview(b"".join([self.logprobs[piece] for piece in pieces])),
            self.save_pass,
        )


@dataclass(frozen=True, eq=False)
class BatchRecord:
    """The part of one call that a batch holds. Its `len` counts tokens, including the prompt's.

    Attributes:
        call_id: The id of the call.
        start: How many response tokens of the call came before this record.
        prompt_ids: The prompt. It is empty except in a call's first record.
        token_ids: The response tokens that this record adds.
        logprobs: The log-prob of each of those tokens.
    """

    call_id: str
    start: int
    prompt_ids: NDArray[np.uint32]
    token_ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)


class Batch:
    """What a sink stores: the new tokens of several calls, written together or not at all.

    Batches are made by a capture, and are immutable. A custom sink stores `to_bytes()` under `key`, and
    returns `Batch.from_bytes(data)` from its `get`.
    """

    def __init__(self, key: str, frame: codec.Frame, contents: BatchContents | None = None) -> None:
        self._key = key
        self._frame = frame
        self._contents = contents

    @property
    def key(self) -> str:
        """The name to store the batch under. No two batches ever have the same key."""
        return self._key

    @property
    def nbytes(self) -> int:
        """The length of `to_bytes()`."""
        return sum(map(len, self._frame.parts))

    @property
    def records(self) -> list[BatchRecord]:
        """One record for each call in the batch. They are decoded anew on each access."""
        contents = contents_of(self)
        return [_record(contents, call_id, row) for call_id, row in contents.rows.items()]

    def to_bytes(self) -> bytes:
        """Encodes the batch.

        Returns:
            The bytes to store, which include the key and a checksum.
        """
        return self._frame.to_bytes()

    @classmethod
    def from_bytes(cls, data: Bytes) -> "Batch":
        """Verifies and decodes a batch.

        Args:
            data: The result of `to_bytes`.

        Returns:
            A batch equal to the one that was encoded.

        Raises:
            DamagedError: The bytes were changed or cut short, or are not a batch.
            FormatVersionError: A newer release wrote the batch.
            TypeError: `data` is not bytes.
        """
        opened = codec.decode_frame(BATCH, data)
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
    """Returns a batch's stored bytes and digest, which are not part of the public API."""
    return batch._frame  # noqa: SLF001


def contents_of(batch: Batch) -> BatchContents:
    """Returns a batch's decoded records, which are not part of the public API."""
    return batch._contents or _decode(codec.decode_frame(BATCH, batch.to_bytes()))  # noqa: SLF001


def encode(
    key: str, call_ids: list[str], records: Records, tokens: Bytes = b"", save_pass: SavePass | None = None
) -> Batch:
    """Encodes one record for each call. `tokens` has the ids of all the records, and then their log-probs."""
    heads = records.heads
    count = len(call_ids)
    parent_keys, parents = distinct(records.parents.tolist(), [None])
    span_lists, spans = distinct(records.spans.tolist(), [()])
    finish_reasons, finishes = distinct(records.finish_reasons.tolist(), [""])
    firsts = np.flatnonzero(parents == 0)
    changed = np.flatnonzero(records.metadata)
    prompts, prompt_indices = distinct(heads.prompts[firsts].tolist())
    packed = [*heads.sampling[firsts], *heads.metadata[firsts], *records.metadata[changed]]
    maps, map_indices = distinct(packed, [b""])

    prompt, sampling, first_metadata, metadata = np.zeros((4, count), np.int64)
    prompt[firsts] = prompt_indices + 1
    sampling[firsts], first_metadata[firsts] = map_indices[: 2 * len(firsts)].reshape(2, -1)
    metadata[changed] = map_indices[2 * len(firsts) :]
    # The arrays are in the order of their names in `_VECTORS`.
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
        "columns": [(row, [rows[:-1] for rows in pieces]) for row, pieces in columns],
        "first_rows": [(row, heads.first_rows[row]) for row in np.flatnonzero(heads.first_rows).tolist()],
        "pass": save_pass,
    }
    header = {"key": key, "calls": call_ids} | {name: value for name, value in optional.items() if value}
    for name, vector in zip(_VECTORS, vectors, strict=True):
        if np.count_nonzero(vector):
            header[name] = pack_vector(vector)
    rest = b"".join([*prompts, *(rows.data for _, pieces in columns for rows in pieces)])
    return Batch(key, codec.encode_frame(BATCH, header, tokens, rest))


def key_list_batch(key: str, batch_keys: Sequence[str] = ()) -> Batch:
    """Returns a batch that only lists other batches' keys, as the call ids of empty records."""
    return encode(key, list(batch_keys), Records.empty(batch_keys))


class _BodyReader:
    """Reads a batch's body from start to end, and refuses to read past the end."""

    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        require(size <= len(self.rest), "the body is too short")
        taken = self.rest[:size]
        self.rest = self.rest[size:]
        return taken


def _decode(frame: codec.DecodedFrame) -> BatchContents:
    with codec.decoding(BATCH):
        header = typed(codec.unpack(frame.header), dict)
        if frame.version == 1:
            header = _upgrade_version_1_header(header)
        call_ids = strings(header["calls"])
        rows = dict(zip(call_ids, range(len(call_ids)), strict=True))
        require(len(rows) == len(call_ids), "a call that has two records")
        vectors = _read_vectors(header, len(rows))
        parent, starts, counts, context, spans, finish_reason, metadata = vectors[:7]
        prompt, limit, sampling, first_metadata = vectors[7:]

        # With these bounds, no sum below can overflow.
        require(counts.sum(dtype=np.float64) <= len(frame.body), "the body is too short")
        require(starts.max(initial=0) <= 2**62, "a number out of range")
        offsets = bounds_of(4 * counts)
        ends = starts + counts
        body = _BodyReader(frame.body)
        ids = body.take(int(offsets[-1]))
        logprobs = body.take(int(offsets[-1]))
        prompts = [bytes(body.take(4 * length)) for length in naturals(header.get("prompts", []))]
        columns = repeated((), len(rows))
        first_rows = repeated((), len(rows))
        for row, pieces in typed(header.get("columns", []), list):
            columns[natural(row)] = tuple(_read_column_rows(fields, body) for fields in typed(pieces, list))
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
            CallHeads(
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
        key = typed(header["key"], str)
        save_pass = SavePass.parse(header.get("pass", []))
        return BatchContents(key, rows, records, offsets, ids, logprobs, save_pass)


def _upgrade_version_1_header(header: dict[str, Any]) -> dict[str, Any]:
    """Converts a header of format version 1, which has a list of details for each record, to version 2.

    The body is the same in both versions. `_decode` checks whatever is not checked here.
    """
    vectors = {name: [0] * len(header["calls"]) for name in _VECTORS}
    lists: dict[str, list[Any]] = {"maps": [], "span_lists": [], "finish_reasons": [], "columns": []}

    def add_to_list(vector: str, row: int, list_name: str, value: object) -> None:
        lists[list_name].append(value)
        vectors[vector][natural(row)] = len(lists[list_name])

    for row, head, spans, finish_reason, metadata, columns in typed(header["details"], list):
        add_to_list("spans", row, "span_lists", spans)
        if head is not None:
            prompt, limit, sampling, first_metadata = head
            vectors["prompt"][row] = natural(prompt) + 1
            vectors["limit"][row] = 0 if limit is None else natural(limit) + 1
            add_to_list("sampling", row, "maps", sampling)
            add_to_list("first_metadata", row, "maps", first_metadata)
        if finish_reason is not None:
            add_to_list("finish_reason", row, "finish_reasons", finish_reason)
        if metadata is not None:
            add_to_list("metadata", row, "maps", metadata)
        if typed(columns, list):
            lists["columns"].append([row, columns])
    for row, tokens in typed(header.get("contexts", []), list):
        vectors["context"][natural(row)] = natural(tokens) + 1
    vectors |= {name: naturals(header[f"{name}s"]) for name in ("parent", "start", "count")}
    return header | lists | {name: pack_vector(numbers(values)) for name, values in vectors.items()}


def _read_vectors(header: dict[str, Any], count: int) -> Numbers:
    """Returns a row for each field in `_VECTORS`. A field that the header leaves out is all zeros."""
    vectors = np.zeros((len(_VECTORS), count), np.int64)
    for at, name in enumerate(_VECTORS):
        if name in header:
            values = unpack_vector(*header[name])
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
    """Checks a list of spans, and returns the first start and the last. An empty list fits any record."""
    if not spans:
        return 2**62, -1
    starts = spans[0::3]
    is_rising = len(starts) == 1 or all(map(int.__lt__, starts, starts[1:]))
    require(is_rising and not len(spans) % 3 and max(spans[2::3]) <= 1, "an impossible span")
    return starts[0], starts[-1]


def _read_column_rows(fields: list[Any], body: _BodyReader) -> ColumnRows:
    name, dtype, shape, start, length = fields
    require(is_column_dtype(dtype) and len(naturals(shape)) <= MAX_ROW_DIMENSIONS, "an impossible column")
    described = typed(name, str), dtype, tuple(shape), natural(start), natural(length)
    return ColumnRows(*described, body.take(ColumnRows(*described, b"").nbytes))


def _record(contents: BatchContents, call_id: str, row: int) -> BatchRecord:
    tokens = slice(*contents.offsets[row : row + 2].tolist())
    return BatchRecord(
        call_id,
        int(contents.records.starts[row]),
        np.frombuffer(contents.records.heads.prompts[row], np.uint32),
        np.frombuffer(contents.ids[tokens], np.uint32),
        np.frombuffer(contents.logprobs[tokens], np.float32),
    )
