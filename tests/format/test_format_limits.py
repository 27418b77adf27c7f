"""Each limit in docs/format.md: the last value inside comes back, and the first outside changes nothing."""

import numpy as np
import pytest

from rl_checkpoint import Capture, Checkpointer, CheckpointError, open_sink


def nested(depth):
    value = 0
    for _ in range(depth - 1):
        value = [value]
    return {"k": value}


def of_size(size):
    return {"k": bytes(size - 8)}  # The map, its key and the value's length take 8 bytes.


def begin(capture, call_id="a", prompt=(1,), **arguments):
    capture.begin(call_id, prompt, **arguments)


def append(capture, **arguments):
    capture.append("there", [1], [0.0], **arguments)


LIMITS = {
    "call id": (65_536, lambda capture, n: begin(capture, "\U0001f600" * n)),
    "column name": (65_536, lambda capture, n: begin(capture, columns={"c" * n: [1]})),
    "finish reason": (65_536, lambda capture, n: append(capture, finish_reason="f" * n)),
    "token id": (2**32 - 1, lambda capture, n: begin(capture, prompt=[n])),
    "max_new_tokens": (2**62, lambda capture, n: begin(capture, max_new_tokens=n)),
    "policy version": (2**62, lambda capture, n: append(capture, policy_version=n)),
    "row dimensions": (16, lambda capture, n: begin(capture, columns={"c": np.ones([1] * (n + 1))})),
    "nesting of sampling": (100, lambda capture, n: begin(capture, sampling=nested(n))),
    "nesting of metadata": (100, lambda capture, n: append(capture, metadata=nested(n))),
    "integer in metadata": (2**64 - 1, lambda capture, n: begin(capture, metadata={"k": n})),
    "bytes of metadata": (64 * 2**20, lambda capture, n: begin(capture, metadata=of_size(n))),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_holds_at_its_edge(limit, tmp_path):
    edge, act = LIMITS[limit]
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        begin(capture, "there")
        before = capture.prefix("there")
        with pytest.raises(CheckpointError):
            act(capture, edge + 1)
        assert (capture.calls(), capture.prefix("there")) == (["there"], before)
        act(capture, edge)
        run.save(2**62, [capture])
        expected = {call_id: capture.prefix(call_id) for call_id in capture.calls()}
    last = Checkpointer(tmp_path, read_only=True).restore()
    assert (last.step, last.prefixes, last.problems) == (2**62, expected, {})
    for prefix in last.prefixes.values():
        Capture(open_sink("memory://")).resume(prefix)
