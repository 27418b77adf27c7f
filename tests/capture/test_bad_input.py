import math

import numpy as np
import pytest
import torch

from rl_checkpoint import Capture, CheckpointError, SaveConfig, open_sink, restore


def nested(depth):
    return {"in": nested(depth - 1)} if depth else {}


BAD = {
    "unequal lengths": (lambda c: c.append("open", [1, 2], [0.0]), "open", "length"),
    "negative id": (lambda c: c.append("open", [1, -1], [0.0, 0.0]), "open", "-1"),
    "negative id in an array": (lambda c: c.append("open", np.array([-1]), [0.0]), "open", "-1"),
    "fractional id": (lambda c: c.append("open", [1.5], [0.0]), "open", "1.5"),
    "fractional tensor": (lambda c: c.append("open", torch.tensor([1.5]), [0.0]), "open", "integers"),
    "id over 32 bits": (lambda c: c.append("open", [2**32], [0.0]), "open", "4294967296"),
    "tensor over 32 bits": (lambda c: c.append("open", torch.tensor([2**32]), [0.0]), "open", "4294967296"),
    "None log-prob": (lambda c: c.append("open", [1, 2], [0.0, None]), "open", "None"),
    "None for log-probs": (lambda c: c.append("open", [1], None), "open", "log-probs"),
    "text for ids": (lambda c: c.append("open", "12", [0.0, 0.0]), "open", "token ids"),
    "2-D ids": (lambda c: c.append("open", np.ones((1, 1), int), [0.0]), "open", "dimension"),
    "2-D list": (lambda c: c.append("open", [[1]], [0.0]), "open", "dimension"),
    "unknown call": (lambda c: c.append("ghost", [1], [0.0]), "ghost", "unknown"),
    "unknown release": (lambda c: c.release("ghost"), "ghost", "unknown"),
    "unknown prefix": (lambda c: c.prefix("ghost"), "ghost", "unknown"),
    "begin on a live id": (lambda c: c.begin("open", [1]), "open", "already live"),
    "resume on a live id": (lambda c: c.resume(c.prefix("open")), "open", "already live"),
    "empty id": (lambda c: c.begin("", [1]), "", "characters"),
    "number for an id": (lambda c: c.begin(7, [1]), "7", "string"),
    "bad prompt": (lambda c: c.begin("new", [-1]), "new", "prompt"),
    "negative limit": (lambda c: c.begin("new", [1], max_new_tokens=-1), "new", "max_new_tokens"),
    "tokens after finish": (lambda c: c.append("done", [1], [0.0]), "done", "finished"),
    "context after finish": (lambda c: c.append_context("done", [1]), "done", "finished"),
    "another finish": (lambda c: c.finish("done", "length"), "done", "finished"),
    "finish without a reason": (lambda c: c.finish("open", None), "open", "reason"),
    "over the limit": (lambda c: c.append("open", [1, 2, 3], [0.0] * 3), "open", "max_new_tokens"),
    "lower version": (lambda c: c.append("open", [1], [0.0], policy_version=2), "open", "version"),
    "other dtype": (lambda c: c.append("open", [1], [0.0], columns={"r": np.ones((1, 2))}), "open", "dtype"),
    "other row shape": (
        lambda c: c.update("open", columns={"n": [1], "r": np.ones((1, 3), "i2")}),
        "open",
        "shape",
    ),
    "text column": (lambda c: c.update("open", columns={"t": ["a"]}), "open", "numbers"),
    "metadata object": (
        lambda c: c.append_context("open", [1], metadata={"a": object()}),
        "open",
        "metadata",
    ),
    "metadata tuple key": (lambda c: c.update("open", metadata={"a": {(1, 2): 3}}), "open", "metadata"),
    "metadata huge number": (lambda c: c.update("open", metadata={"a": 2**64}), "open", "metadata"),
    "metadata too deep": (lambda c: c.update("open", metadata=nested(101)), "open", "nested"),
    "sampling set": (lambda c: c.begin("new", [1], sampling={"stop": {1}}), "new", "sampling"),
    "step with an unknown call": (
        lambda c: c.append_step(["stepping", "ghost"], [1, 1], [0, 0]),
        "ghost",
        "unknown",
    ),
    "step with a finished call": (
        lambda c: c.append_step(["stepping", "done"], [1, 1], [0, 0]),
        "done",
        "finished",
    ),
    "step past a limit": (
        lambda c: c.append_step(["stepping", "full"], [1, 1], [0, 0]),
        "full",
        "max_new_tokens",
    ),
    "step with a bad id": (lambda c: c.append_step(["open", "stepping"], [1, -1], [0, 0]), "stepping", "-1"),
    "step with a lower version": (
        lambda c: c.append_step(["stepping", "open"], [1, 1], [0, 0], 0),
        "open",
        "version",
    ),
    "step with a call twice": (
        lambda c: c.append_step(["stepping"] * 2, [1, 1], [0, 0]),
        "stepping",
        "twice",
    ),
    "step with a new call twice": (lambda c: c.append_step(["open"] * 2, [1, 1], [0, 0]), "open", "twice"),
    "short step": (lambda c: c.append_step(["open", "stepping"], [1], [0]), "open", "length"),
    "short step column": (
        lambda c: c.append_step(["open"], [1], [0], columns={"n": [1, 2]}),
        "open",
        "length",
    ),
}


def filled(sink):
    capture = Capture(sink)
    capture.begin("open", [1], max_new_tokens=4)
    capture.append("open", [1, 2], [0.0, 0.0], policy_version=3, columns={"r": np.ones((1, 2), "i2")})
    capture.begin("done", [1])
    capture.append("done", [1], [0.0], finish_reason="stop")
    capture.begin("stepping", [1])
    capture.begin("full", [1], max_new_tokens=2)
    for _ in range(2):
        capture.append_step(["stepping", "full"], [1, 1], [0.0, 0.0])
    return capture


@pytest.mark.parametrize(("act", "call_id", "cause"), BAD.values(), ids=BAD)
def test_bad_input_is_named_and_changes_nothing(act, call_id, cause):
    sink = open_sink("memory://")
    capture, untouched = filled(sink), filled(sink)
    with pytest.raises(CheckpointError) as caught:
        act(capture)
    assert isinstance(caught.value, ValueError | TypeError)
    assert call_id in str(caught.value) and cause in str(caught.value)
    for one in (capture, untouched):
        one.append_step(["open", "stepping"], [8, 9], [-1.0, -2.0])
    assert restore(sink, capture.cut()).prefixes == {one: untouched.prefix(one) for one in untouched.calls()}


@pytest.mark.parametrize("name", ["batch_size", "batch_max_tokens", "batch_max_bytes", "max_in_flight"])
@pytest.mark.parametrize("value", [0, -1, 1.5, None, True])
def test_a_limit_must_be_a_whole_number_from_one(name, value):
    with pytest.raises(CheckpointError, match=name):
        SaveConfig(**{name: value})


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "1"])
def test_stream_every_must_be_a_positive_time(value):
    with pytest.raises(ValueError, match="stream_every"):
        SaveConfig(stream_every=value)


@pytest.mark.parametrize(
    "arguments", [{"timeout": math.nan}, {"timeout": -1}, {"calls": "open"}, {"calls": [1]}]
)
def test_a_cut_refuses_bad_arguments(arguments):
    sink = open_sink("memory://")
    with pytest.raises(CheckpointError, match=r"timeout|call"):
        filled(sink).cut(**arguments)
    assert sink.keys() == []


@pytest.mark.parametrize("call_id", ["../x", "a/b", "é😀", "x" * 1000, "\0", "\udc80"])
def test_an_id_is_just_text(call_id, tmp_path):
    sink = open_sink(tmp_path / "sink")
    capture = Capture(sink)
    capture.begin(call_id, [1])
    assert restore(sink, capture.cut()).prefixes == {call_id: capture.prefix(call_id)}
    assert [path.name for path in tmp_path.iterdir()] == ["sink"]


@pytest.mark.parametrize("location", ["", "hdfs://host/x", "file://host/x", "s3:/bucket", None])
def test_a_location_that_is_none_of_ours_is_refused(location):
    with pytest.raises(CheckpointError, match=r"location|cannot open"):
        open_sink(location)


def test_a_path_is_no_sink():
    with pytest.raises(TypeError, match="open_sink"):
        Capture("scratch/sink")


def test_a_closed_capture_can_only_be_read():
    capture = filled(open_sink("memory://"))
    capture.close()
    for act in (
        lambda: capture.append("open", [1], [0.0]),
        lambda: capture.append_step(["stepping"], [1], [0.0]),
        lambda: capture.begin("new", [1]),
        capture.cut,
    ):
        with pytest.raises(ValueError, match="closed"):
            act()
    assert len(capture.prefix("stepping").token_ids) == 2
