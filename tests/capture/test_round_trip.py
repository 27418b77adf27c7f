import dataclasses
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_checkpoint import Capture, SaveConfig, open_sink, restore
from rl_checkpoint.testing import FaultySink, strategies


@pytest.fixture
def sink():
    return FaultySink()


@pytest.fixture
def capture(sink):
    capture = Capture(sink)
    capture.begin(
        "a", [1, 2], max_new_tokens=8, sampling={"seed": 1, "bias": {7: -1.0}}, metadata={"group": "g"}
    )
    return capture


def saved(sink, capture, **arguments):
    return restore(sink, capture.cut(), **arguments).prefixes["a"]


@settings(max_examples=60)
@given(
    st.lists(strategies.calls(), min_size=1, max_size=5, unique_by=lambda call: call.call_id),
    st.lists(
        st.tuples(st.integers(0, 4), strategies.turns() | st.sampled_from(["cut", "finish"])), max_size=20
    ),
)
def test_what_is_restored_depends_on_neither_batch_size_nor_cuts(calls, events):
    results = []
    for batch_size, cuts in ((1, True), (2, True), (256, True), (256, False)):
        sink = open_sink("memory://")
        capture = Capture(sink, SaveConfig(batch_size=batch_size))
        models = [call.begin(capture) for call in calls]
        for pick, event in events:
            at = pick % len(models)
            if event == "cut":
                assert not cuts or capture.cut().complete
            elif event == "finish":
                models[at] = models[at].finish(capture, "stop")
            elif models[at].takes(len(event.token_ids)):
                models[at] = models[at].append(capture, event)
        results.append(restore(sink, capture.cut()))
        assert all(model.matches(results[-1].prefixes[model.call_id]) for model in models)
    assert all(result == results[0] and not result.problems for result in results)


@pytest.mark.parametrize("wrap", [list, tuple, np.array, torch.tensor])
def test_every_kind_of_array_is_taken(sink, capture, wrap):
    capture.append("a", wrap([0, 2**32 - 1]), wrap([-0.5, -2.0]))
    capture.append_step(["a"], wrap([5]), wrap([-1.0]))
    capture.append("a", wrap([]), wrap([]))
    prefix = saved(sink, capture)
    assert (prefix.token_ids.tolist(), prefix.logprobs.tolist()) == ([0, 2**32 - 1, 5], [-0.5, -2.0, -1.0])


def test_inputs_are_copied_however_they_are_laid_out(sink, capture):
    ids, rows, metadata = np.arange(4, dtype=">i8"), np.arange(6, dtype=">i2").reshape(2, 3), {"list": [1]}
    logprobs = torch.tensor([-0.5, -1.5], dtype=torch.bfloat16, requires_grad=True)
    capture.append("a", ids[::2], logprobs, columns={"rows": rows.T, "teacher": logprobs}, metadata=metadata)
    ids[:], rows[:], metadata["list"][0] = 9, 9, 9
    prefix = saved(sink, capture)
    assert (prefix.token_ids.tolist(), prefix.logprobs.tolist()) == ([0, 2], [-0.5, -1.5])
    assert {name: rows.tolist() for name, rows in prefix.columns.items()} == {
        "rows": [[0, 3], [1, 4], [2, 5]],
        "teacher": [-0.5, -1.5],
    }
    assert prefix.metadata == {"group": "g", "list": [1]}
    assert prefix.sampling == {"seed": 1, "bias": {7: -1.0}}


def test_special_log_probs_keep_their_bits(sink, capture):
    logprobs = np.array([-np.inf, np.nan, -0.0, 1e-45, 0], np.float32)
    logprobs.view(np.uint32)[4] = 0x7FA00001  # A signalling NaN with a payload.
    capture.append("a", range(5), logprobs, metadata={"reward": np.float32("nan")})
    assert saved(sink, capture).logprobs.tobytes() == logprobs.tobytes()
    assert saved(sink, capture) == capture.prefix("a")


def test_tool_output_between_restarts_keeps_every_array_one_length(sink, capture):
    capture.append("a", [1, 2, 3], [-1, -1, -1], policy_version=2)
    capture.append_context("a", [7, 7], metadata={"turn": 2})
    second = Capture(sink)
    second.resume(saved(sink, capture))
    second.append("a", [4, 5], [-2, -2], policy_version=4)
    prefix = saved(sink, second)
    assert prefix.token_ids.tolist() == [1, 2, 3, 7, 7, 4, 5]
    assert prefix.logprobs.tolist() == [-1, -1, -1, 0, 0, -2, -2]
    assert prefix.loss_mask.tolist() == [1, 1, 1, 0, 0, 1, 1]
    assert prefix.policy_versions.tolist() == [2, 2, 2, 2, 2, 4, 4]
    assert (prefix.remaining, prefix.metadata) == (3, {"group": "g", "turn": 2})
    assert [len(record) for record in sink.puts[-1].records] == [2]


def test_steps_mix_with_every_other_method():
    capture, rng = Capture(open_sink("memory://")), np.random.default_rng(0)
    expected = {str(number): [] for number in range(40)}
    for call_id in expected:
        capture.begin(call_id, [1])
    for step in range(400):
        ids = [call_id for call_id in expected if rng.random() < 0.9]
        tokens = rng.integers(0, 1000, len(ids))
        capture.append_step(ids, tokens, -tokens, policy_version=step // 150)
        for call_id, token in zip(ids, tokens.tolist(), strict=True):
            expected[call_id].append((token, -token, step // 150))
        if step % 7 == 0:
            capture.append(ids[0], [5], [-5])
            expected[ids[0]].append((5, -5, step // 150))
        if step % 31 == 0:
            capture.release(ids[1])
            capture.begin(ids[1], [2])
            expected[ids[1]] = []
    for call_id, rows in expected.items():
        prefix = capture.prefix(call_id)
        assert list(zip(prefix.token_ids, prefix.logprobs, prefix.policy_versions, strict=True)) == rows


@pytest.mark.parametrize("method", ["append", "append_step", "append_context"])
def test_an_interrupt_on_any_line_leaves_the_call_before_or_after(method):
    def started():
        capture = Capture(open_sink("memory://"))
        capture.begin("a", [1])
        for token in range(65 if method == "append_step" else 2):
            capture.append_step(["a"], [token], [-1.0])
        return capture

    def act(capture):
        if method == "append_context":
            capture.append_context("a", [7], columns={"r": [1]}, metadata={"turn": 1})
        else:
            getattr(capture, method)("a" if method == "append" else ["a"], [7], [-7.0])

    def carried_on(capture):
        capture.append_step(["a"], [8], [-8.0])
        capture.append_step(["a"], [9], [-9.0])
        return capture.prefix("a")

    done = started()
    act(done)
    allowed = [carried_on(started()), carried_on(done)]
    for nth in range(1, 1000):
        capture, returns = started(), []

        def interrupt(frame, event, argument, nth=nth, returns=returns):
            # The interpreter looks for signals as a call starts and as one into C returns.
            if event in ("call", "c_return") and "rl_checkpoint" in frame.f_code.co_filename:
                returns.append(event)
                if len(returns) == nth:
                    raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            act(capture)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert capture.cut().complete  # A cut raises if this thread still holds the lock.
        assert carried_on(capture) in allowed
    assert nth > (5 if method == "append" else 20)


def test_a_cut_from_a_signal_handler_in_mid_append_is_refused_and_does_not_hang(sink):
    class Interrupting:
        def __index__(self):
            with pytest.raises(ValueError, match="signal handler"):
                capture.cut()
            refused.append(True)
            return 1

    capture, refused = Capture(sink), []
    capture.begin("a", [1])
    capture.append("a", [2], [0.0])
    capture.append("a", [Interrupting()], [0.0])
    assert refused and capture.cut().acks["a"].tokens == 2


def test_calls_that_share_a_prompt_share_its_bytes(sink):
    capture = Capture(sink)
    for sample in range(16):
        capture.begin(f"p/{sample}", np.arange(10_000))
    assert all(
        prefix.prompt_ids.tolist() == list(range(10_000))
        for prefix in restore(sink, capture.cut()).prefixes.values()
    )
    assert 40_000 < len(sink.puts[0].to_bytes()) < 41_000


def test_a_later_cut_writes_only_what_is_new(sink):
    capture = Capture(sink)
    capture.begin("a", range(5_000), metadata={"answer": "x" * 50_000})
    capture.append("a", range(5_000), np.zeros(5_000), columns={"routes": np.zeros((5_000, 8), np.uint8)})
    capture.cut()
    capture.append(
        "a", range(100), np.zeros(100), columns={"routes": np.ones((100, 8), np.uint8)}, metadata={"turn": 2}
    )
    assert saved(sink, capture) == capture.prefix("a")
    assert 1_600 < len(sink.puts[1].to_bytes()) < 2_000


def test_a_prefix_from_the_same_directory_is_not_written_again(tmp_path):
    capture = Capture(open_sink(tmp_path))
    capture.begin("a", [1])
    second = Capture(open_sink(tmp_path))
    second.resume(restore(open_sink(tmp_path), capture.cut()).prefixes["a"])
    assert second.cut(timeout=0).complete


def edited(prefix):
    prefix.metadata["group"] = "other"
    return prefix


@pytest.mark.parametrize(
    "alter",
    [
        edited,
        lambda prefix: pickle.loads(pickle.dumps(prefix)),
        lambda prefix: dataclasses.replace(prefix, call_id="b"),
    ],
    ids=["edited", "pickled", "renamed"],
)
def test_a_prefix_that_may_differ_from_its_records_is_written_whole(sink, capture, alter):
    capture.append("a", [3], [-1.0])
    prefix = alter(saved(sink, capture))
    second = Capture(sink)
    second.resume(prefix)
    assert restore(sink, second.cut()).prefixes == {prefix.call_id: prefix}
    assert [len(record) for record in sink.puts[-1].records] == [3] and len(sink.puts) == 2


def test_a_prefix_from_another_sink_is_written_whole(sink, capture):
    other = FaultySink()
    second = Capture(other)
    second.resume(saved(sink, capture))
    assert saved(other, second) == capture.prefix("a")


def test_a_restored_prefix_cannot_be_changed_in_place(sink, capture):
    capture.append("a", [3], [-1.0], columns={"r": [1]})
    prefix = saved(sink, capture)
    for values in (
        prefix.prompt_ids,
        prefix.token_ids,
        prefix.logprobs,
        prefix.loss_mask,
        prefix.columns["r"],
    ):
        with pytest.raises(ValueError, match="read-only"):
            values[0] = 0
