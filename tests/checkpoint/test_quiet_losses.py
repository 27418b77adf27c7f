"""Saves that are allowed, and drop something that the caller may have wanted, say so."""

import logging
import re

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


def test_the_first_save_without_a_restore_names_the_steps_that_will_go(used, caplog):
    with Checkpointer(used, keep=1) as run:
        run.save(1), run.save(2)
    (warning,) = warnings(caplog)
    assert "restore" in warning and {"700", "800", "900"} <= set(re.findall(r"\b\d+\b", warning))


def test_looking_at_the_steps_is_no_restore(used, caplog):
    with Checkpointer(used) as run:
        assert run.steps() == [700, 800, 900]
        run.save(1)
    (warning,) = warnings(caplog)
    assert re.search(r"\b700\b", warning)


def test_a_restore_that_raised_is_no_restore(used, caplog):
    with Checkpointer(used) as run:
        with pytest.raises(ValueError, match="step 5"):
            run.restore(step=5)
        run.save(1)
    assert len(warnings(caplog)) == 1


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
