"""From a snapshot to batches: what changed, how it is grouped, and its records."""

from collections.abc import Iterable, Iterator, Sequence

from rl_checkpoint.batch import Draft
from rl_checkpoint.capture.call import Call, Mark, State
from rl_checkpoint.config import SaveConfig

_BATCH_OVERHEAD = 256

# A record to be: the call, the mark it goes on from, the length and state it reaches, and its size in
# tokens and (at most) in bytes. A plain tuple, because a cut makes one for each call.
Change = tuple[Call, Mark, int, State, int, int]


def changes(records: Iterable[tuple[Call, Mark, int, State]]) -> Iterator[Change]:
    """Those in which anything changed, sized."""
    for call, mark, length, state in records:
        tokens, since = length - mark[0], mark[1]
        size = call.overhead + 8 * tokens
        if since is not state:
            size += call.detail_size(since, state)
            if since is None:
                tokens += len(call.head.prompt) // 4
        elif not tokens:
            continue
        yield call, mark, length, state, tokens, size


def batches(records: Iterable[Change], config: SaveConfig) -> Iterator[list[Change]]:
    """Close a batch before a record that would take it past a limit, and on reaching one."""
    max_records, max_tokens = config.batch_size, config.batch_max_tokens
    max_bytes = config.batch_max_bytes - _BATCH_OVERHEAD
    batch: list[Change] = []
    tokens = size = 0
    for record in records:
        tokens += record[4]
        size += record[5]
        if batch and (tokens > max_tokens or size > max_bytes):
            yield batch
            batch, tokens, size = [], record[4], record[5]
        batch.append(record)
        if len(batch) >= max_records or tokens >= max_tokens or size >= max_bytes:
            yield batch
            batch, tokens, size = [], 0, 0
    if batch:
        yield batch


def draft(records: Sequence[Change]) -> Draft:
    """Copy the records out of their calls' buffers."""
    made = Draft()
    for row, (call, (start, since, _, parent), length, state, _, _) in enumerate(records):
        made.call_ids.append(call.call_id)
        made.parents.append(parent)
        made.starts.append(start)
        made.counts.append(length - start)
        made.ids.append(call.ids[start:length])
        made.logprobs.append(call.logprobs[start:length])
        if since is not state:
            made.details[row] = call.detail(since, state)
    return made
