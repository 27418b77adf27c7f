"""Whole calls as columns, on their way from their records into prefixes or a capture.

Invariant: nothing here changes once it is made. So a capture takes it over, and copies no token.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.columns import Numbers, Objects
from rl_checkpoint.format.prefix import Chains, Origin, Prefix, merged, verified_prefix
from rl_checkpoint.format.receipt import NO_LIMIT
from rl_checkpoint.format.records import Heads

_IDS = np.dtype(np.uint32)


def _copy_of(values: NDArray[Any]) -> NDArray[Any]:
    """It is read-only, and its flag cannot be set again."""
    return np.frombuffer(values.flatten().view(np.uint8).data.toreadonly(), values.dtype).reshape(
        values.shape
    )


class Calls(NamedTuple):
    """Some calls, of which all has been checked. A call's index here is its *place*."""

    call_ids: list[str]
    heads: Heads
    spans: Objects
    """A flat tuple of the start, policy version and loss mask of each run of tokens that share these."""
    finish_reasons: Mapping[int, str]
    metadata: Mapping[int, list[bytes]]
    """Packed maps, each laid over the head's and those before it."""
    columns: Mapping[int, Mapping[str, NDArray[Any]]]
    """These three have an entry only for the places of the calls that have any."""
    ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]
    bounds: Numbers
    """Call `i` has the tokens from `bounds[i]` to `bounds[i + 1]`."""
    chains: Chains

    def prefixes(
        self, sink: object, places: slice = slice(None), *, copies: bool = False
    ) -> dict[str, Prefix]:
        """`sink` says which one holds the calls' records.

        Ask for `copies` if a capture has these calls too, since torch writes even into a read-only array.
        """
        own = _copy_of if copies else np.ndarray.view
        first, end, _ = places.indices(len(self.call_ids))
        is_stored = np.diff(self.chains.bounds[first : end + 1]) > 0
        fields = (*self.heads.take(places), self.spans[places], is_stored)
        bounds, prefixes = (self.bounds[first : end + 1] - self.bounds[first]).tolist(), {}
        ids, logprobs = (
            own(block[self.bounds[first] : self.bounds[end]]) for block in (self.ids, self.logprobs)
        )
        for (
            place,
            start,
            stop,
            prompt,
            limit,
            sampling,
            first_metadata,
            first_rows,
            spans,
            has_records,
        ) in zip(
            range(first, end), bounds[:-1], bounds[1:], *(field.tolist() for field in fields), strict=True
        ):
            call_id, metadata = self.call_ids[place], [first_metadata, *self.metadata.get(place, ())]
            columns = {}
            if place in self.columns:
                columns = {name: own(rows) for name, rows in self.columns[place].items()}
            origin = Origin(sink, self.chains, place, sampling, metadata, columns.copy())
            prefixes[call_id] = verified_prefix(
                {
                    "call_id": call_id,
                    "prompt_ids": np.frombuffer(memoryview(prompt).tobytes() if copies else prompt, _IDS),
                    "token_ids": ids[start:stop],
                    "logprobs": logprobs[start:stop],
                    "columns": columns,
                    "finish_reason": self.finish_reasons.get(place),
                    "max_new_tokens": None if limit == NO_LIMIT else limit,
                    "sampling": merged((sampling,)),
                    "metadata": merged(metadata),
                    "_spans": list(spans),
                    "_first_metadata": first_metadata,
                    "_first_rows": first_rows,
                    "_origin": origin if has_records else None,
                }
            )
        return prefixes
