"""The bytes of a *pack*: some hundreds of idle calls, compressed into one file of the gateway's store.

A replica encodes a pack with `pack_of`, and the control decodes single calls from it with `prefixes_in`.

A stored reply has each log-prob several times, mixed with text, and as an eight-byte float of which half is
zeros. No general compressor does well on that. So each block of calls is encoded in three parts:

1. The *texts*: each call's msgpack, with the eight bytes of every float cut out.
2. The distinct floats of the block, in the order of their first use.
3. For each float that was cut out, which of the distinct ones it was.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
import zstandard
from numpy.typing import NDArray

from rl_checkpoint import Prefix
from rl_checkpoint.format import codec
from rl_checkpoint.format.prefix import internals_of
from rl_checkpoint.gateway.entries import RECORD, IndexEntry, Records
from rl_checkpoint.gateway.outputs import REPLY_COLUMN, token_ids_in

SPAN = np.dtype([("slot", "<u4"), ("version", "<u4"), ("tokens", "<u4")])
"""Says that the call in a slot has so many tokens of a version."""
_CALLS_PER_BLOCK = 64
"""Calls are compressed together in blocks, so reading one call decompresses only its own block."""
_ZSTD_LEVEL = 7
_FLOAT_MARK = b"\xcb"
"""The byte with which msgpack begins an eight-byte float."""
_FLOAT = re.compile(re.escape(_FLOAT_MARK) + rb"(.{8})", re.DOTALL)
"""Other bytes may look like a float. That does no harm, since whatever is cut out is put back."""
_PADDING = bytes(8)
"""Follows each call's msgpack, so that a `_FLOAT_MARK` at its very end has eight bytes after it too."""


class Pack(NamedTuple):
    """The tokens and replies of some calls. A call's position among them is its *slot*."""

    blocks: list[bytes]
    spans: NDArray[np.void]
    """A `SPAN` for each version in each call that has tokens of more than one."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.blocks))


class PackIndex(NamedTuple):
    """The part of a pack that a restart reads: all about its calls except their tokens and replies."""

    records: Records
    """One record for each slot."""
    spans: NDArray[np.void]
    nbytes: int
    """The size of the pack's blocks."""

    def to_stored(self) -> dict[str, Any]:
        """The index as an entry of a checkpoint's state."""
        return {"records": compressed(self.records), "spans": compressed(self.spans), "nbytes": self.nbytes}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Reads what `to_stored` gave."""
        records = decompressed(stored["records"], RECORD)
        spans = decompressed(stored["spans"], SPAN)
        return cls(records, spans, stored["nbytes"])


def compressed(values: NDArray[Any]) -> bytes:
    """Compresses an array. All first bytes go first, then all second bytes, so like bytes lie together."""
    byte_planes = values.view(np.uint8).reshape(-1, values.itemsize).T
    return zstandard.compress(byte_planes.tobytes(), _ZSTD_LEVEL)


def decompressed(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array of that type from which `compressed` has made `data`."""
    byte_planes = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(dtype.itemsize, -1)
    return np.frombuffer(byte_planes.T.tobytes(), dtype)


def pack_of(prefixes: Sequence[Prefix]) -> Pack:
    """Encodes these calls, each of which must have a token. Their slots are their positions in the list."""
    blocks = [
        _encode_block(prefixes[first : first + _CALLS_PER_BLOCK])
        for first in range(0, len(prefixes), _CALLS_PER_BLOCK)
    ]
    spans = [
        (slot, version, tokens)
        for slot, prefix in enumerate(prefixes)
        if prefix.policy_versions[0] != prefix.policy_versions[-1]
        for version, tokens in zip(*np.unique(prefix.policy_versions, return_counts=True), strict=True)
    ]
    return Pack(blocks, np.array(spans, SPAN))


def _encode_block(prefixes: Sequence[Prefix]) -> bytes:
    texts = []
    cut_floats = []
    for prefix in prefixes:
        fields = [
            prefix.finish_reason,
            prefix.max_new_tokens,
            internals_of(prefix).spans,
            prefix.logprobs.tolist(),
            prefix.columns[REPLY_COLUMN].tobytes(),
        ]
        parts = _FLOAT.split(msgpack.packb(fields) + _PADDING)  # Text and floats alternate in this list.
        texts.append(_FLOAT_MARK.join(parts[0::2]))
        cut_floats.append(b"".join(parts[1::2]))
    floats = np.frombuffer(b"".join(cut_floats), "<u8")
    _, first_uses, inverse = np.unique(floats, return_index=True, return_inverse=True)
    first_use_of_each = first_uses[inverse]
    is_first_use = first_use_of_each == np.arange(len(floats))
    positions = (np.cumsum(is_first_use) - 1)[first_use_of_each]
    # In the order of first use, a float's position is mostly one after the last, so the steps compress well.
    steps = np.diff(positions, prepend=0).astype("<i4")
    compressed_texts = zstandard.compress(msgpack.packb(texts), _ZSTD_LEVEL)
    return codec.pack([compressed_texts, compressed(floats[is_first_use]), compressed(steps)])


@lru_cache(maxsize=16)  # Calls that ended together share a block, and are mostly asked for together.
def _decode_block(block: bytes) -> tuple[list[bytes], list[NDArray[np.void]]]:
    """Each call's text, and each call's floats as eight raw bytes apiece."""
    compressed_texts, distinct_floats, steps = codec.unpack(block)
    texts = msgpack.unpackb(zstandard.decompress(compressed_texts))
    positions = np.cumsum(decompressed(steps, np.dtype("<i4")))
    floats = decompressed(distinct_floats, np.dtype("V8"))[positions]
    return texts, np.split(floats, np.cumsum([text.count(_FLOAT_MARK) for text in texts]))


def prefixes_in(blocks: Sequence[bytes], entries: Sequence[IndexEntry]) -> list[Prefix]:
    """Decodes the calls in these entries' slots of one pack. Each gets its metadata from its entry."""
    prefixes = []
    for entry in entries:
        block, position = divmod(entry.slot, _CALLS_PER_BLOCK)
        texts, floats = _decode_block(blocks[block])
        first_part, *later_parts = texts[position].split(_FLOAT_MARK)
        # Each later part gets back the float that stood at its beginning.
        padded = _FLOAT_MARK.join([first_part, *map(bytes.__add__, floats[position].tolist(), later_parts)])
        prefixes.append(_prefix_of(entry, *msgpack.unpackb(padded[: -len(_PADDING)])))
    return prefixes


def _prefix_of(
    entry: IndexEntry,
    finish_reason: str | None,
    max_new_tokens: int | None,
    spans: list[int],
    logprobs: list[float],
    reply: bytes,
) -> Prefix:
    """The reply holds the token ids, so a pack does not store them again. The gateway stores no prompt."""
    assert entry.extent is not None
    token_ids = token_ids_in(reply)
    metadata = entry.metadata()
    if entry.extent.ended is not None:
        metadata["ended"] = entry.extent.ended
    return Prefix(
        entry.call_id,
        np.zeros(0, np.uint32),
        np.array(token_ids, np.uint32),
        np.array(logprobs, np.float32),
        {REPLY_COLUMN: np.frombuffer(reply, np.uint8)},
        finish_reason,
        max_new_tokens,
        {},
        metadata,
        spans,
        codec.pack(metadata),
    )
