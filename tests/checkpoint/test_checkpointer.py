import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_checkpoint import UNCHANGED, Capture, Checkpointer, CheckpointError, SaveConfig, SaveError, open_sink
from rl_checkpoint.checkpoint.assign import assign
from rl_checkpoint.testing import FaultySink, ManualClock


def look(store, **arguments):
    return Checkpointer(store, read_only=True, **arguments).restore()


def begin(capture, call_id, tokens=2, **arguments):
    capture.begin(call_id, [1], **arguments)
    capture.append(call_id, range(tokens), np.zeros(tokens))


def test_importing_loads_neither_ray_nor_torch():
    program = "import sys, rl_checkpoint; print({'ray', 'torch', 'hypothesis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_store_without_a_save_restores_none(tmp_path):
    for _ in range(2):
        with Checkpointer(tmp_path) as run:
            assert run.restore([run.capture("w")]) is None
    assert look(tmp_path) is None


def test_a_reader_does_not_take_a_wrong_path_for_an_empty_store(tmp_path):
    with pytest.raises(OSError, match="no store"):
        look(tmp_path / "typo")
    assert list(tmp_path.iterdir()) == []


def test_a_group_in_every_stage_comes_back_with_the_state(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("old")
        for call_id, tokens in (("done", 4), ("long", 3), ("short", 1), ("unstarted", 0), ("trained", 2)):
            begin(capture, call_id, tokens)
        capture.finish("done", "stop")
        capture.release("trained")
        saved = run.save(7, [capture], state={"model": {"w": torch.arange(3.0)}, "loader": 5})
        expected = {call_id: capture.prefix(call_id) for call_id in ("done", "long", "short", "unstarted")}
    assert (saved.step, saved.calls, saved.tokens, saved.behind, saved.problems) == (7, 4, 8, 0, {})
    with Checkpointer(tmp_path) as run:
        captures = {name: run.capture(name) for name in "ab"}
        last = run.restore(captures.values())
        assert (last.step, last.prefixes, last.problems, last.state["loader"]) == (7, expected, {}, 5)
        assert last.state["model"]["w"].tolist() == [0, 1, 2]
        assert {
            call_id: captures[name].prefix(call_id) for call_id, name in last.assignment.items()
        } == expected
        run.save(7, captures.values())
        assert [capture.metrics()["bytes_saved"] for capture in captures.values()] == [0, 0]
    assert look(tmp_path).prefixes == expected


def test_unchanged_state_is_not_written_again(tmp_path):
    with Checkpointer(tmp_path, keep=1) as run:
        run.save(1, [], state={"model": torch.ones(100_000), "loader": 1})
        run.save(1, [], state={"model": UNCHANGED, "loader": 2})
    (weights,) = [path for path in (tmp_path / "state").iterdir() if path.stat().st_size > 400_000]
    with Checkpointer(tmp_path, keep=1) as run:
        with pytest.raises(ValueError, match=r"'model'.*UNCHANGED"):
            run.save(2, [], state={"model": UNCHANGED})
        run.restore()
        run.save(2, [], state={"model": UNCHANGED, "loader": 3})
    state = look(tmp_path).state
    assert (state["model"].sum(), state["loader"]) == (100_000, 3)
    assert weights.exists() and len(list((tmp_path / "state").iterdir())) == 2


@pytest.mark.parametrize("value", [np.zeros(2, object), object(), lambda: 0, {"nested": UNCHANGED}])
def test_state_that_would_not_load_is_refused_at_save(tmp_path, value):
    with Checkpointer(tmp_path) as run:
        run.save(1, [], state={"rng": 1})
        with pytest.raises(TypeError, match=r"state\['rng'\]"):
            run.save(2, [], state={"rng": value})
        run.save(1, [], state={"rng": UNCHANGED})
    assert look(tmp_path).state == {"rng": 1}


def test_a_failed_call_fails_the_save_unless_there_is_an_inventory(tmp_path):
    sink = FaultySink()
    with Checkpointer(tmp_path, sink=sink, config=SaveConfig(retries=0)) as run:
        capture = run.capture("w")
        begin(capture, "old")
        run.save(1, [capture])
        capture.append("old", [5], [0.0])
        begin(capture, "new")
        sink.inject("raise_before", "raise_before")
        with pytest.raises(SaveError, match=r"'new'.*injected fault"):
            run.save(2, [capture])
        assert look(tmp_path).step == 1
        saved = run.save(2, [capture], calls=["old", "new", "ghost"])
    assert sink.fired == ["raise_before"] * 2
    last = look(tmp_path)
    assert saved.problems.keys() == last.problems.keys() == {"new", "ghost"}
    assert (last.step, saved.behind, len(last.prefixes["old"].token_ids)) == (2, 1, 2)


def test_the_inventory_leaves_out_what_was_trained(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        for call_id in "abc":
            begin(capture, call_id)
        run.save(1, [capture], calls=["b"])
        assert list(look(tmp_path).prefixes) == ["b"]
        run.save(2, [capture])
        assert list(look(tmp_path).prefixes) == ["a", "b", "c"]


def test_two_owners_fail_the_save(tmp_path):
    with Checkpointer(tmp_path) as run:
        captures = [run.capture("left"), run.capture("right")]
        for capture in captures:
            begin(capture, "a")
        for calls in (None, ["a"]):
            with pytest.raises(SaveError, match=r"'a' has two owners, 'left' and 'right'"):
                run.save(1, captures, calls=calls)
    assert look(tmp_path, clock=ManualClock()) is None


def test_captures_must_be_this_checkpointers_own(tmp_path):
    earlier = Checkpointer(tmp_path).capture("w")
    with Checkpointer(tmp_path) as run:
        own = run.capture("w")
        for captures, cause in (
            ([earlier], "not opened by this"),
            ([Capture(open_sink("memory://"))], "not opened by this"),
            ([own, own], "twice"),
            (own, "list"),
            (["w"], "neither a Capture"),
        ):
            with pytest.raises(CheckpointError, match=cause):
                run.save(1, captures)


def test_a_pickled_spec_opens_a_capture_of_the_run(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = pickle.loads(pickle.dumps(run.capture_spec("w"))).open()
        begin(capture, "a")
        run.save(1, [capture])
    assert look(tmp_path).prefixes == {"a": capture.prefix("a")}


def test_restore_never_leaves_a_call_without_an_owner_or_with_two(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        begin(capture, "a")
        run.save(1, [capture])
        with pytest.raises(ValueError, match="need a capture"):
            run.restore([])
        with pytest.raises(ValueError, match="already holds 'a'"):
            run.restore([run.capture("other"), capture])


def test_a_reader_cannot_write(tmp_path):
    Checkpointer(tmp_path).save(1)
    reader = Checkpointer(tmp_path, read_only=True)
    for act in (lambda: reader.save(2), lambda: reader.capture("w")):
        with pytest.raises(ValueError, match="read-only"):
            act()


@given(st.lists(st.integers(0, 50) | st.integers(0, 5_000), max_size=300), st.integers(1, 6))
def test_calls_are_shared_out_to_within_one_call(remaining, captures):
    remaining = np.array(remaining, np.int64)
    shares = assign(remaining, [remaining[:0]] * captures)
    assert sorted(np.concatenate(shares)) == list(range(len(remaining)))
    loads = [remaining[rows].sum() for rows in shares]
    assert max(loads) - min(loads) <= remaining.max(initial=0)


def test_neighbours_stay_together_and_a_busy_capture_gets_less():
    shares = assign(np.full(1_000, 100), [np.full(200, 100), np.zeros(0, np.int64), np.zeros(0, np.int64)])
    assert [len(rows) for rows in shares] == [200, 400, 400]
    assert all(np.count_nonzero(np.diff(rows) > 1) <= 1 for rows in shares)


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_are_saved(tmp_path):
    weights = torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8)
    Checkpointer(tmp_path).save(1, state={"model": weights})
    assert look(tmp_path).state["model"].dequantize().tolist() == [1, 1, 1]


def test_what_restore_and_recover_return_can_be_pickled(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("old")
        begin(capture, "a")
        run.save(1, [capture])
        for result in (run.restore([run.capture("w")]), run.recover("w", [run.capture("x")], calls=["a"])):
            assert pickle.loads(pickle.dumps(result)).prefixes == {"a": capture.prefix("a")}


def test_a_program_that_exits_without_closing_still_sweeps(tmp_path):
    program = """
import sys, rl_checkpoint
run = rl_checkpoint.Checkpointer(sys.argv[1], keep=1)
capture = run.capture("w")
if run.restore([capture]):
    capture.release("a")
capture.begin("a", [1])
run.save(1, [capture])
"""
    for _ in range(4):
        subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True)
    assert len(list((tmp_path / "batches").iterdir())) == 1
