"""A save that would drop something that the caller may have wanted is refused, or says so."""

import logging

import pytest
from workload import grow, kept

from rl_checkpoint import Checkpointer


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def used(tmp_path):
    with Checkpointer(tmp_path) as run:
        for step in (700, 800, 900):
            run.save(step)
    return tmp_path


def failed_restore(run):
    with pytest.raises(ValueError, match="step 5"):
        run.restore(step=5)


@pytest.mark.parametrize("before", [id, Checkpointer.steps, failed_restore])
@pytest.mark.parametrize("step", [1, 900])
def test_a_save_without_a_restore_is_refused_and_deletes_nothing(used, before, step):
    with Checkpointer(used, keep=1) as run:
        before(run)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"steps 700, 800, 900 .* call restore first"):
                run.save(step, state={"new": True})
    with Checkpointer(used) as run:
        assert run.steps() == [700, 800, 900]
        assert run.restore().state == {}


def test_a_refused_save_leaves_what_rolls_forward(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("worker")
        capture.begin("a", [1])
        run.save(1, [capture], policy_version=1)
        capture.append("a", [2], [-0.5], policy_version=1)
        capture.cut()
    with Checkpointer(tmp_path) as run, pytest.raises(ValueError, match="call restore first"):
        run.save(2)
    with Checkpointer(tmp_path, read_only=True) as run:
        assert run.restore().prefixes["a"].token_ids.tolist() == [2]


@pytest.mark.parametrize("step", [None, 800])
def test_a_save_after_a_restore_does_not_warn(used, caplog, step):
    with Checkpointer(used, keep=1) as run:
        run.restore(step=step)
        run.save(901)
    assert not warnings(caplog)


def test_a_store_that_was_only_opened_does_not_warn(tmp_path, caplog):
    Checkpointer(tmp_path).close()
    with Checkpointer(tmp_path, keep=1) as run:
        run.save(1), run.save(2)
    assert not warnings(caplog)


def test_live_calls_that_are_left_out_are_counted(tmp_path):
    with Checkpointer(tmp_path, keep=1) as run:
        captures = [run.capture("x"), run.capture("y")]
        for capture, call_id in zip(captures * 3, "abcdef", strict=True):
            grow(capture, call_id, 1)
        captures[0].finish("c", "stop"), captures[0].release("e")
        assert run.save(1, captures).left_out == 0
        assert run.save(2, captures, calls=[*"abcdf", "unknown"]).left_out == 0
        assert run.save(3, captures, calls=[]).left_out == 5
        saved = run.save(4, captures, calls=["a", "b", "unknown"])
        assert (saved.calls, saved.left_out) == (2, 3)


def test_the_calls_of_a_retired_capture_are_not_counted_as_live(tmp_path):
    with Checkpointer(tmp_path) as run:
        survivor, woken = run.capture("survivor"), run.capture("woken")
        grow(woken, "a", 1)
        woken.cut()
        run.recover("woken", [survivor], calls=["a"])
        assert run.save(1, [survivor, woken], calls=["a"]).left_out == 0
    assert kept(tmp_path) == {1: {"a": 1}}
