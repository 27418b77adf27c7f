"""`VerifiedCalls`: complete calls, held as arrays, as a restore produces them from their records.

From this form they become either `Prefix` objects or the live calls of a capture.

Invariant: nothing here changes once it is made. So a capture can keep these arrays without copying a token.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.arrays import Numbers, Objects
from rl_checkpoint.format.prefix import Prefix, PrefixOrigin, StoredChains, merge_maps, verified_prefix
from rl_checkpoint.format.receipt import NO_LIMIT
from rl_checkpoint.format.records import CallHeads

_IDS = np.dtype(np.uint32)


def _read_only_copy(values: NDArray[Any]) -> NDArray[Any]:
    """Returns a read-only copy whose `writeable` flag cannot be set again."""
    data = values.flatten().view(np.uint8).data.toreadonly()
    return np.frombuffer(data, values.dtype).reshape(values.shape)


class VerifiedCalls(NamedTuple):
    """Several complete calls that have passed all checks.

    `finish_reasons`, `metadata` and `columns` are keyed by a call's index in `call_ids`, and have entries
    only for the calls that have such a value.
    """

    call_ids: list[str]
    heads: CallHeads
    spans: Objects
    """For each call, a flat tuple of (start, policy version, loss mask) for each run of tokens that share a
    version and mask."""
    finish_reasons: Mapping[int, str]
    metadata: Mapping[int, list[bytes]]
    """The updates to a call's first metadata, oldest first, each as a msgpack map."""
    columns: Mapping[int, Mapping[str, NDArray[Any]]]
    ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]
    bounds: Numbers
    """Call `i` has the tokens from `bounds[i]` to `bounds[i + 1]`."""
    chains: StoredChains
    """Which stored records hold these calls."""

    def prefixes(
        self, sink_id: object, indices: slice = slice(None), *, copies: bool = False
    ) -> dict[str, Prefix]:
        """Returns the calls at `indices` as prefixes, by call id.

        Args:
            sink_id: Identifies the sink that holds the calls' records.
            indices: A range of calls. The default is all.
            copies: Whether to copy the arrays. Set it if a capture also holds these calls, because torch
                writes even into a read-only array.
        """
        view_or_copy = _read_only_copy if copies else np.ndarray.view
        first, end, _ = indices.indices(len(self.call_ids))
        tokens = slice(self.bounds[first], self.bounds[end])
        ids = view_or_copy(self.ids[tokens])
        logprobs = view_or_copy(self.logprobs[tokens])
        bounds = (self.bounds[first : end + 1] - self.bounds[first]).tolist()
        is_stored = np.diff(self.chains.bounds[first : end + 1]) > 0
        fields = [field.tolist() for field in (*self.heads.take(indices), self.spans[indices], is_stored)]
        calls = zip(range(first, end), bounds[:-1], bounds[1:], *fields, strict=True)
        prefixes = {}
        for index, start, stop, prompt, limit, sampling, first_metadata, first_rows, spans, stored in calls:
            call_id = self.call_ids[index]
            metadata = [first_metadata, *self.metadata.get(index, ())]
            columns = {}
            if index in self.columns:
                columns = {name: view_or_copy(rows) for name, rows in self.columns[index].items()}
            origin = PrefixOrigin(sink_id, self.chains, index, sampling, metadata, columns.copy())
            prefixes[call_id] = verified_prefix(
                {
                    "call_id": call_id,
                    "prompt_ids": np.frombuffer(memoryview(prompt).tobytes() if copies else prompt, _IDS),
                    "token_ids": ids[start:stop],
                    "logprobs": logprobs[start:stop],
                    "columns": columns,
                    "finish_reason": self.finish_reasons.get(index),
                    "max_new_tokens": None if limit == NO_LIMIT else limit,
                    "sampling": merge_maps((sampling,)),
                    "metadata": merge_maps(metadata),
                    "_spans": list(spans),
                    "_first_metadata": first_metadata,
                    "_first_rows": first_rows,
                    "_origin": origin if stored else None,
                }
            )
        return prefixes
