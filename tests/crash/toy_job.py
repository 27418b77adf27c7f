"""A job whose every token and state is a function of its tick, so that any checkpoint can be judged.

Two ticks make a step: the first saves new weights, the second leaves them UNCHANGED.
"""

import zlib

import numpy as np
import torch

from rl_checkpoint import UNCHANGED, Checkpointer, SaveConfig
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.testing import ManualClock

KEEP = 2
SERIAL = SaveConfig(batch_size=2, max_in_flight=1)
"""Several batches a save, and system calls in the same order each time."""


def tokens(call_id, start, end):
    ids = (zlib.crc32(call_id.encode()) + 7_919 * np.arange(start, end)) % 100_003
    return ids, (ids / -1_024).astype(np.float32)


def lengths(tick, size):
    """Two calls that live for two ticks, beside a straggler that pins their batches."""
    return {f"slow{tick // 16}": 3 * (tick % 16 + 1), f"c{tick}": 2 * size, f"c{tick + 1}": size}


def advance(capture, tick, size=4):
    wanted = lengths(tick, size)
    for call_id in set(capture.calls()) - set(wanted):
        capture.release(call_id)
    for call_id, length in wanted.items():
        if call_id not in capture.calls():
            capture.begin(call_id, tokens(call_id, -2, 0)[0])
        start = len(capture.prefix(call_id).token_ids)
        if start < length:
            capture.append(call_id, *tokens(call_id, start, length))


def assert_true_prefix(prefix):
    ids, logprobs = tokens(prefix.call_id, -2, len(prefix.token_ids))
    assert np.array_equal(prefix.prompt_ids, ids[:2])
    assert np.array_equal(prefix.token_ids, ids[2:]) and np.array_equal(prefix.logprobs, logprobs[2:])


def assert_calls(restored, tick, size=4):
    assert not restored.problems
    assert {key: len(prefix.token_ids) for key, prefix in restored.prefixes.items()} == lengths(tick, size)
    for prefix in restored.prefixes.values():
        assert_true_prefix(prefix)


def tick_of(checkpoint, size=4):
    """The tick of a checkpoint, which must be whole and exact."""
    tick = checkpoint.state["tick"]
    assert checkpoint.step == tick // 2
    assert checkpoint.state["model"].tolist() == [tick // 2] * 3
    assert_calls(checkpoint, tick, size)
    return tick


def kept_ticks(store, size=4):
    """The tick of every kept step, oldest first, as a reader finds them."""
    with Checkpointer(store, read_only=True, clock=ManualClock()) as reader:
        steps = reader.steps()
        if not steps:
            assert reader.restore() is None
            return ()
        found = [*(reader.restore(step=step) for step in steps[:-1]), reader.restore()]
        assert [checkpoint.step for checkpoint in found] == steps
        return tuple(tick_of(checkpoint, size) for checkpoint in found)


def after_commit(kept, tick):
    return (*(other for other in kept if other // 2 != tick // 2), tick)[-KEEP:]


class Job:
    """`allowed` holds what `kept_ticks` may give if the job ends now. `tell` hears of each change."""

    def __init__(self, store, allowed=((),), *, size=4, tell=lambda allowed: None):
        self.store, self.allowed, self.size, self._tell = store, tuple(allowed), size, tell

    def _allow(self, *allowed):
        self.allowed = allowed
        self._tell(allowed)

    def open(self, config=SERIAL, clock=None):
        self.run = Checkpointer(self.store, keep=KEEP, config=config, clock=clock or ManualClock())
        self.capture = self.run.capture("worker")
        return self

    def restore(self):
        last = self.run.restore([self.capture])
        self.tick = -1 if last is None else tick_of(last, self.size)
        found = [kept for kept in self.allowed if (-1, *kept)[-1] == self.tick]
        assert found, f"restored tick {self.tick}, where {self.allowed} were allowed"
        self._allow(found[0])  # What a writer has restored must not be lost again.
        return self

    def go_back(self):
        (kept,) = self.allowed
        self._allow(kept, after_commit(kept, kept[0]))
        self.tick = tick_of(self.run.restore([self.capture], step=kept[0] // 2), self.size)
        assert self.tick == kept[0]
        self._allow(self.allowed[-1])
        return self

    def generate(self):
        advance(self.capture, self.tick + 1, self.size)

    def save(self, times=1):
        for _ in range(times):
            self.generate()
            tick, kept = self.tick + 1, self.allowed[0]
            self._allow(kept, after_commit(kept, tick))
            model = UNCHANGED if tick % 2 else torch.full((3,), tick // 2)
            saved = self.run.save(tick // 2, [self.capture], state={"model": model, "tick": tick})
            self.tick, self.saved = tick, saved
            self._allow(self.allowed[-1])
            wait_for_sweep(self.run)
        return self
