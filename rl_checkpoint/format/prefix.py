"""A prefix: one call's prompt and its response so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.columns import Numbers
from rl_checkpoint.format.receipt import numbers


class Stored(NamedTuple):
    """A durable batch, as a capture remembers it."""

    key: str
    digest: int
    nbytes: int
    alive: float = 1.0
    """The fraction of its records that the checkpoint still needed when it was read back."""


class Chains(NamedTuple):
    """The verified records that hold exactly some calls, call after call."""

    batches: Mapping[int, Stored]
    bounds: Numbers
    """Call `i` has the records from `bounds[i]` to `bounds[i + 1]`, which may be none."""
    links: Numbers
    sizes: Numbers

    def of(self, place: int) -> "Chains":
        """Those of one call."""
        first, end = self.bounds[place : place + 2].tolist()
        links = self.links[first:end]
        batches = {link: self.batches[link] for link in links.tolist()}
        return Chains(batches, numbers([0, end - first]), links, self.sizes[first:end])


class Origin(NamedTuple):
    """The verified records that a prefix was read from, so that resuming it need not write them again."""

    place: object
    """Which sink holds them."""
    chains: Chains
    row: int
    """The call's place in `chains`."""
    sampling: bytes
    metadata: list[bytes]
    columns: dict[str, NDArray[Any]]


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


def verified_prefix(fields: dict[str, Any]) -> Prefix:
    """A prefix of checked fields. It bypasses the frozen dataclass's constructor, which is slow."""
    prefix = Prefix.__new__(Prefix)
    object.__setattr__(prefix, "__dict__", fields)
    return prefix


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
