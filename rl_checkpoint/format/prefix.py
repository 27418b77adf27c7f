"""`Prefix`, a call's prompt and its response so far, and the bookkeeping that travels with it.

A restored prefix remembers which stored records it was read from, so that a capture that resumes it need not
write those tokens again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format import codec
from rl_checkpoint.format.arrays import Numbers, numbers


class StoredBatch(NamedTuple):
    """What a capture remembers of a batch that is in the sink."""

    key: str
    digest: int
    nbytes: int
    alive: float = 1.0
    """The fraction of its records that the checkpoint still needed when it was read back."""


class StoredChains(NamedTuple):
    """The stored records of several calls. One call's records, oldest first, are its *chain*."""

    batches: Mapping[int, StoredBatch]
    """The batches, by the numbers that `links` uses."""
    bounds: Numbers
    """Call `i` has the records from `bounds[i]` to `bounds[i + 1]`, which may be none."""
    links: Numbers
    """For each record, the number of its batch."""
    sizes: Numbers
    """For each record, an upper bound on its size in bytes."""

    def of(self, index: int) -> "StoredChains":
        """Returns the chain of the call with this index."""
        first, end = self.bounds[index : index + 2].tolist()
        links = self.links[first:end]
        batches = {link: self.batches[link] for link in links.tolist()}
        return StoredChains(batches, numbers([0, end - first]), links, self.sizes[first:end])


class PrefixOrigin(NamedTuple):
    """The stored records that a prefix was read from, and what they said.

    The prefix's dicts can be changed by anyone, so `resume` compares them with the copies here.
    """

    sink_id: object
    """Identifies the sink that holds the records."""
    chains: StoredChains
    row: int
    """The call's index in `chains`."""
    sampling: bytes
    metadata: list[bytes]
    columns: dict[str, NDArray[Any]]


def merge_maps(metadata: Sequence[bytes]) -> dict[Any, Any]:
    """Decodes msgpack maps and merges them into one dict. Later entries replace earlier ones."""
    result: dict[Any, Any] = {}
    for packed in metadata:
        if packed != codec.EMPTY_MAP:
            result |= codec.typed(codec.unpack(packed), dict)
    return result


@dataclass(frozen=True, eq=False, repr=False)
class Prefix:
    """A copy of one call at one instant: its prompt, and its response so far.

    Get one from a restore or from `Capture.prefix`, and pass it to `Capture.resume` to continue the call. The
    arrays are read-only. Restored prefixes share large blocks of memory, so copy an array that you keep for
    long. Two prefixes are equal if they agree bit for bit.

    Attributes:
        call_id: The id that the call was begun with.
        prompt_ids: The prompt's token ids, as uint32.
        token_ids: The response's token ids, as uint32. They include context, such as a tool's output.
        logprobs: The log-prob of each response token, as float32. It is 0 for context.
        columns: The arrays that were attached to the call, by name. Each has a length of its own.
        finish_reason: Why the call ended, or None while it is open.
        max_new_tokens: The limit on generated tokens, or None if there is none.
        sampling: The sampling settings that the call was begun with.
        metadata: The call's metadata, with all updates applied.
    """

    call_id: str
    prompt_ids: NDArray[np.uint32]
    token_ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]
    columns: dict[str, NDArray[Any]]
    finish_reason: str | None
    max_new_tokens: int | None
    sampling: dict[Any, Any]
    metadata: dict[Any, Any]
    _spans: list[int]
    _first_metadata: bytes
    _first_rows: tuple[tuple[str, int], ...] = ()
    # The origin is not a constructor argument, so `dataclasses.replace` drops it. A changed copy is then
    # never mistaken for what is stored.
    _origin: PrefixOrigin | None = field(default=None, init=False)

    @cached_property
    def loss_mask(self) -> NDArray[np.bool_]:
        """For each response token, True if the policy generated it, and False if it is context."""
        return self._per_token(self._spans[2::3], np.bool_)

    @cached_property
    def policy_versions(self) -> NDArray[np.int64]:
        """For each response token, the version of the weights under which it was added, as int64."""
        return self._per_token(self._spans[1::3], np.int64)

    @property
    def remaining(self) -> int | None:
        """How many more tokens `max_new_tokens` allows, or None without a limit. Context uses none."""
        if self.max_new_tokens is None:
            return None
        return self.max_new_tokens - len(self.token_ids) + context_tokens(self._spans, len(self.token_ids))

    def _per_token(self, values: list[int], dtype: type[Any]) -> NDArray[Any]:
        """Expands one value for each span into one value for each token."""
        lengths = np.diff([*self._spans[0::3], len(self.token_ids)])
        per_token = np.repeat(np.array(values, dtype), lengths)
        per_token.flags.writeable = False
        return per_token

    def _bits(self) -> tuple[object, ...]:
        return (
            (self.call_id, self.finish_reason, self.max_new_tokens, self._spans),
            [values.tobytes() for values in (self.prompt_ids, self.token_ids, self.logprobs)],
            {name: (rows.dtype, rows.shape, rows.tobytes()) for name, rows in self.columns.items()},
        )

    def __eq__(self, other: object) -> bool:
        """Compares bit for bit, so NaN equals itself and -0.0 differs from 0.0."""
        if not isinstance(other, Prefix):
            return NotImplemented
        maps = ((self.sampling, other.sampling), (self.metadata, other.metadata))
        return self._bits() == other._bits() and all(a == b or _packed(a) == _packed(b) for a, b in maps)

    def __getstate__(self) -> dict[str, Any]:
        # Another process cannot tell whether its sink is the one that this prefix was read from.
        return self.__dict__ | {"_origin": None}

    def __repr__(self) -> str:
        end = "open" if self.finish_reason is None else f"finished ({self.finish_reason})"
        return f"<Prefix {self.call_id!r}: {len(self.prompt_ids)} + {len(self.token_ids)} tokens, {end}>"


class PrefixInternals(NamedTuple):
    """A prefix's private fields: how its call began, and where it was read from."""

    spans: list[int]
    """A flat list of (start, policy version, loss mask) for each run of tokens that share the last two."""
    first_metadata: bytes
    """The metadata that `begin` was given, as msgpack."""
    first_rows: tuple[tuple[str, int], ...]
    """How many rows of each column `begin` was given."""
    origin: PrefixOrigin | None


def internals_of(prefix: Prefix) -> PrefixInternals:
    """Returns a prefix's private fields, which are not part of the public API."""
    return PrefixInternals(prefix._spans, prefix._first_metadata, prefix._first_rows, prefix._origin)  # noqa: SLF001


def verified_prefix(fields: dict[str, Any]) -> Prefix:
    """Makes a prefix from fields that were already checked, bypassing the dataclass's slow constructor."""
    prefix = Prefix.__new__(Prefix)
    object.__setattr__(prefix, "__dict__", fields)
    return prefix


def _packed(values: dict[Any, Any]) -> dict[Any, bytes]:
    return {key: codec.pack(value) for key, value in values.items()}


def context_tokens(spans: Sequence[int], length: int) -> int:
    """Returns how many tokens of a response with these spans and this length were not generated."""
    masks = spans[2::3]
    if all(masks):
        return 0
    starts = spans[0::3]
    runs = zip(starts, [*starts[1:], length], masks, strict=True)
    return sum(end - start for start, end, generated in runs if not generated)
