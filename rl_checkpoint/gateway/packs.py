"""A pack: some hundreds of calls that no request has, compressed. docs/format.md has the layout.

A reply has each log-prob several times, among text, and in eight bytes of which half are zeros. No general
compressor does well on that. So the floats are taken out of the msgpack, and each is stored once.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zstandard
from numpy.typing import NDArray

from rl_checkpoint import Prefix
from rl_checkpoint.format import codec
from rl_checkpoint.format.prefix import lineage_of
from rl_checkpoint.gateway.entries import RECORD, Entry, Records
from rl_checkpoint.gateway.stored_reply import COLUMN, pieces_in

SPAN = np.dtype([("slot", "<u4"), ("version", "<u4"), ("tokens", "<u4")])
_BLOCK_CALLS = 64
"""Calls are compressed together in blocks, and reading one call takes decompressing its block."""
_LEVEL = 7
_MARK = b"\xcb"
_FLOAT = re.compile(re.escape(_MARK) + rb"(.{8})", re.DOTALL)
"""A float in msgpack. Other bytes may look like one, which does no harm, since all are put back."""


class Pack(NamedTuple):
    """The calls' tokens and replies. A call's place among them is its *slot*."""

    blocks: list[bytes]
    spans: NDArray[np.void]
    """How many tokens of each version the calls have that have more than one."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.blocks))


class PackIndex(NamedTuple):
    """All of a pack that a restart reads."""

    records: Records
    spans: NDArray[np.void]
    nbytes: int
    """The size of the pack's blocks."""

    def to_stored(self) -> dict[str, Any]:
        return {"records": compressed(self.records), "spans": compressed(self.spans), "nbytes": self.nbytes}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "PackIndex":
        records, spans = decompressed(stored["records"], RECORD), decompressed(stored["spans"], SPAN)
        return cls(records, spans, stored["nbytes"])


def compressed(values: NDArray[Any]) -> bytes:
    """The first byte of each value goes first, then the second of each, so that like bytes lie together."""
    return zstandard.compress(values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes(), _LEVEL)


def decompressed(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    planes = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(dtype.itemsize, -1)
    return np.frombuffer(planes.T.tobytes(), dtype)


def pack_of(prefixes: Sequence[Prefix]) -> Pack:
    starts = range(0, len(prefixes), _BLOCK_CALLS)
    spans = [
        (slot, version, tokens)
        for slot, prefix in enumerate(prefixes)
        if prefix.policy_versions[0] != prefix.policy_versions[-1]
        for version, tokens in zip(*np.unique(prefix.policy_versions, return_counts=True), strict=True)
    ]
    return Pack([_block_of(prefixes[at : at + _BLOCK_CALLS]) for at in starts], np.array(spans, SPAN))


def _block_of(prefixes: Sequence[Prefix]) -> bytes:
    texts, found = [], []
    for prefix in prefixes:
        head = prefix.finish_reason, prefix.max_new_tokens, lineage_of(prefix).spans, prefix.logprobs.tolist()
        # The zeros give a mark at the very end its eight bytes.
        parts = _FLOAT.split(msgpack.packb([*head, prefix.columns[COLUMN].tobytes()]) + bytes(8))
        texts.append(_MARK.join(parts[0::2]))
        found.append(b"".join(parts[1::2]))
    floats = np.frombuffer(b"".join(found), "<u8")
    _, firsts, which = np.unique(floats, return_index=True, return_inverse=True)
    # In the order of their first use, one float's place mostly follows from that of the one before.
    is_first = firsts[which] == np.arange(len(floats))
    steps = np.diff((np.cumsum(is_first) - 1)[firsts[which]], prepend=0).astype("<i4")
    packed_texts = zstandard.compress(msgpack.packb(texts), _LEVEL)
    return codec.pack([packed_texts, compressed(floats[is_first]), compressed(steps)])


@lru_cache(maxsize=16)
def _opened(block: bytes) -> tuple[list[bytes], list[NDArray[np.void]]]:
    """Each call's msgpack without its floats, and those. Calls that ended together are asked for together."""
    packed_texts, distinct, steps = codec.unpack(block)
    texts = msgpack.unpackb(zstandard.decompress(packed_texts))
    floats = decompressed(distinct, np.dtype("V8"))[np.cumsum(decompressed(steps, np.dtype("<i4")))]
    return texts, np.split(floats, np.cumsum([text.count(_MARK) for text in texts]))


def prefixes_in(blocks: Sequence[bytes], entries: Sequence[Entry]) -> list[Prefix]:
    """The calls at these entries' slots. Their metadata is the entries'."""
    prefixes = []
    for entry in entries:
        number, at = divmod(entry.slot, _BLOCK_CALLS)
        texts, floats = _opened(blocks[number])
        first, *rest = texts[at].split(_MARK)
        packed = _MARK.join([first, *map(bytes.__add__, floats[at].tolist(), rest)])
        prefixes.append(_prefix_of(entry, *msgpack.unpackb(packed[:-8])))
    return prefixes


def _prefix_of(
    entry: Entry, reason: str | None, limit: int | None, spans: list[int], logprobs: list[float], reply: bytes
) -> Prefix:
    assert entry.extent is not None
    ids = [token for piece in pieces_in(reply) for token in piece.ids]
    metadata = entry.metadata() | ({} if entry.extent.ended is None else {"ended": entry.extent.ended})
    return Prefix(
        entry.call_id,
        np.zeros(0, np.uint32),
        np.array(ids, np.uint32),
        np.array(logprobs, np.float32),
        {COLUMN: np.frombuffer(reply, np.uint8)},
        reason,
        limit,
        {},
        metadata,
        spans,
        codec.pack(metadata),
    )
