"""A prefix: one call's prompt and its response so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Head
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.format.receipt import Numbers

_BLOCK_BYTES = 16 * 2**20


class Stored(NamedTuple):
    """A durable batch, as a capture remembers it."""

    key: str
    digest: int
    nbytes: int
    alive: float = 1.0
    """The fraction of its records that the checkpoint still needed when it was read back."""


class Origin(NamedTuple):
    """The verified records that a prefix was read from, so that resuming it need not write them again."""

    place: object
    """Which sink holds them."""
    batches: Sequence[Stored]
    sizes: Sequence[int]
    sampling: bytes
    metadata: list[bytes]
    columns: dict[str, NDArray[Any]]


class ColumnParts(NamedTuple):
    """A whole column, with its bytes in pieces."""

    dtype: str
    shape: tuple[int, ...]
    length: int
    pieces: list[Bytes]


class Parts(NamedTuple):
    """A whole call but for its tokens."""

    call_id: str
    head: Head
    spans: list[int]
    finish_reason: str | None
    metadata: Sequence[bytes]
    """Packed maps, each laid over the head's and those before it."""
    columns: Mapping[str, ColumnParts]
    length: int = 0


class Pieces(NamedTuple):
    """The tokens of some calls, as stretches of buffers. Laid end to end, they are the calls in order."""

    buffers: Mapping[int, tuple[Bytes, Bytes]]
    """Each holds ids, and their log-probs."""
    sources: Numbers
    offsets: Numbers
    """In bytes."""
    counts: Numbers


class Chains(NamedTuple):
    """The verified records that hold exactly some calls, call after call."""

    batches: Mapping[int, Stored]
    depths: Numbers
    """How many records each call has, which may be none."""
    links: Numbers
    sizes: Numbers


class Calls(NamedTuple):
    """Whole calls, on their way into prefixes or a capture."""

    parts: Sequence[Parts]
    pieces: Pieces | None = None
    chains: Chains | None = None


def merged(metadata: Sequence[bytes]) -> dict[Any, Any]:
    """Packed maps, each laid over those before it."""
    result: dict[Any, Any] = {}
    for packed in metadata:
        if packed != codec.EMPTY_MAP:
            result |= codec.typed(codec.unpack(packed), dict)
    return result


@dataclass(frozen=True, eq=False, repr=False)
class Prefix:
    """A call as of one instant. The arrays are read-only, and have one entry for each response token."""

    call_id: str
    prompt_ids: NDArray[np.uint32]
    token_ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]
    columns: dict[str, NDArray[Any]]
    finish_reason: str | None
    """None while the call is open."""
    max_new_tokens: int | None
    sampling: dict[Any, Any]
    metadata: dict[Any, Any]
    _spans: list[int]
    _first_metadata: bytes
    _first_rows: tuple[tuple[str, int], ...] = ()
    # Not an argument, so that a changed copy is never taken for what is stored.
    _origin: Origin | None = field(default=None, init=False)

    @cached_property
    def loss_mask(self) -> NDArray[np.bool_]:
        """True on generated tokens, False on context."""
        return self._spread(self._spans[2::3], np.bool_)

    @cached_property
    def policy_versions(self) -> NDArray[np.int64]:
        return self._spread(self._spans[1::3], np.int64)

    @property
    def remaining(self) -> int | None:
        """`max_new_tokens` less the generated tokens, or None without a limit."""
        if self.max_new_tokens is None:
            return None
        return self.max_new_tokens - len(self.token_ids) + context_tokens(self._spans, len(self.token_ids))

    def _spread(self, values: list[int], dtype: type[Any]) -> NDArray[Any]:
        lengths = np.diff([*self._spans[0::3], len(self.token_ids)])
        spread = np.repeat(np.array(values, dtype), lengths)
        spread.flags.writeable = False
        return spread

    def _bits(self) -> tuple[object, ...]:
        return (
            (self.call_id, self.finish_reason, self.max_new_tokens, self._spans),
            [values.tobytes() for values in (self.prompt_ids, self.token_ids, self.logprobs)],
            {name: (rows.dtype, rows.shape, rows.tobytes()) for name, rows in self.columns.items()},
        )

    def __eq__(self, other: object) -> bool:
        """Bit for bit, so NaN equals itself and -0.0 differs from 0.0."""
        if not isinstance(other, Prefix):
            return NotImplemented
        maps = ((self.sampling, other.sampling), (self.metadata, other.metadata))
        return self._bits() == other._bits() and all(a == b or _packed(a) == _packed(b) for a, b in maps)

    def __getstate__(self) -> dict[str, Any]:
        # Another process cannot tell whether its sink is the one that this was read from.
        return self.__dict__ | {"_origin": None}

    def __repr__(self) -> str:
        end = "open" if self.finish_reason is None else f"finished ({self.finish_reason})"
        return f"<Prefix {self.call_id!r}: {len(self.prompt_ids)} + {len(self.token_ids)} tokens, {end}>"


class Lineage(NamedTuple):
    """What a prefix knows beyond its public fields: how its call began, and where it was read from."""

    spans: list[int]
    """The start, policy version and loss mask of each run of tokens that share these, in one flat list."""
    first_metadata: bytes
    first_rows: tuple[tuple[str, int], ...]
    origin: Origin | None


def lineage_of(prefix: Prefix) -> Lineage:
    return Lineage(prefix._spans, prefix._first_metadata, prefix._first_rows, prefix._origin)  # noqa: SLF001


def verified_prefix(fields: dict[str, Any], lineage: Lineage) -> Prefix:
    """A prefix of checked fields. It bypasses the frozen dataclass's constructor, which is slow."""
    prefix = Prefix.__new__(Prefix)
    fields["_spans"], fields["_first_metadata"], fields["_first_rows"], fields["_origin"] = lineage
    vars(prefix).update(fields)
    return prefix


def note_origin(prefix: Prefix, place: object, batches: Sequence[Stored], sizes: Sequence[int]) -> None:
    """Say which records hold a prefix that has just been made."""
    sampling, metadata = codec.pack(prefix.sampling), codec.pack(prefix.metadata)
    vars(prefix)["_origin"] = Origin(place, batches, sizes, sampling, [metadata], prefix.columns.copy())


def _packed(values: dict[Any, Any]) -> dict[Any, bytes]:
    return {key: codec.pack(value) for key, value in values.items()}


def context_tokens(spans: Sequence[int], length: int) -> int:
    """How many of a response's tokens were not generated."""
    masks = spans[2::3]
    if all(masks):
        return 0
    starts = spans[0::3]
    stretches = zip(starts, [*starts[1:], length], masks, strict=True)
    return sum(end - start for start, end, generated in stretches if not generated)


class Arena:
    """Joins pieces into read-only arrays that lie side by side. An array keeps its whole block alive."""

    def __init__(self, expected_bytes: int) -> None:
        self._expected = expected_bytes
        self._open(0)

    def _open(self, nbytes: int) -> None:
        # Page faults cost more than copying, so the block comes from NumPy, which asks for huge pages.
        self._block, self._used = np.empty(nbytes, np.uint8).data, 0
        self._ids = np.frombuffer(self._block.toreadonly(), np.uint32)
        self._logprobs = self._ids.view(np.float32)

    def join(
        self, ids: Sequence[Bytes], logprobs: Sequence[Bytes], count: int
    ) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
        """Each list of pieces holds `count` values of four bytes."""
        if self._used + 8 * count > len(self._block):
            self._open(max(8 * count, min(self._expected, _BLOCK_BYTES)))
        block, at = self._block, self._used
        first = at // 4
        for piece in (*ids, *logprobs):
            start, at = at, at + len(piece)
            block[start:at] = piece
        self._used, self._expected = at, self._expected - 8 * count
        return self._ids[first : first + count], self._logprobs[first + count : at // 4]
