"""Calls whose tokens follow from their id and position, so that any prefix can be checked on its own."""

import zlib

import numpy as np

from rl_checkpoint import Checkpointer
from rl_checkpoint.testing import ManualClock


def tokens_of(call_id, start, end):
    ids = (zlib.crc32(call_id.encode()) + 7_919 * np.arange(start, end)) % 150_000
    return ids, (-ids / 1_024).astype(np.float32)


def grow(capture, call_id, count, **arguments):
    """Begin the call if it is new, and give it `count` more tokens."""
    if call_id not in capture.calls():
        capture.begin(call_id, [1, 2, 3])
    start = len(capture.prefix(call_id).token_ids)
    capture.append(call_id, *tokens_of(call_id, start, start + count), **arguments)


def lengths(prefixes):
    """Each call's number of tokens, once they are seen to be the right ones."""
    for call_id, prefix in prefixes.items():
        ids, logprobs = tokens_of(call_id, 0, len(prefix.token_ids))
        assert np.array_equal(prefix.token_ids, ids) and np.array_equal(prefix.logprobs, logprobs), call_id
    return {call_id: len(prefix.token_ids) for call_id, prefix in prefixes.items()}


def kept(store, **arguments):
    """Step to the lengths of its calls, for every kept checkpoint. Each must be whole."""
    with Checkpointer(store, read_only=True, clock=ManualClock(), **arguments) as reader:
        found = {step: reader.restore(step=step) for step in reader.steps()}
    assert not any(checkpoint.problems for checkpoint in found.values())
    return {step: lengths(checkpoint.prefixes) for step, checkpoint in found.items()}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
