"""Which of the captures of one name a recovery retires, whatever their hosts' clocks say."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from workload import grow, kept, lengths

from rl_checkpoint import Checkpointer
from rl_checkpoint.testing import ManualClock

SKEWS = pytest.mark.parametrize("skew", [0, -86_400, 86_400], ids=["same clock", "behind", "ahead"])


@contextmanager
def skewed(seconds):
    """What happens in here happens on a host whose clock is off."""
    now, now_ns = time.time, time.time_ns
    with (
        patch.object(time, "time", lambda: now() + seconds),
        patch.object(time, "time_ns", lambda: now_ns() + seconds * 10**9),
    ):
        yield


@pytest.fixture
def run(tmp_path):
    with Checkpointer(tmp_path, keep=1, clock=ManualClock()) as run:
        yield run


def opened(spec, skew=0):
    with skewed(skew):
        return spec.open()


def assert_works_on(run, store, other, replacement, expected):
    grow(replacement, "new", 1)
    saved = run.save(2, [other, replacement], calls=list(expected))
    assert (saved.behind, saved.problems) == (0, {})
    run.save(3, [other, replacement])
    run.close()
    assert kept(store) == {3: expected}


@SKEWS
@pytest.mark.parametrize("replacement_has", ["saved", "cut", "written nothing"])
@pytest.mark.parametrize("dead_has", ["written nothing", "answered", "cut another call", "cut"])
def test_a_replacement_is_spared(run, tmp_path, dead_has, replacement_has, skew):
    other, spec = run.capture("other"), run.capture_spec("w")
    dead = opened(spec)
    if dead_has == "answered":
        run.save(0, [other, dead])
    if dead_has == "cut another call":
        grow(dead, "done", 1)
        dead.cut(), dead.release("done")
    grow(dead, "old", 3)
    if dead_has == "cut":
        dead.cut()
    replacement = opened(spec, skew)
    grow(replacement, "new", 500)
    if replacement_has == "saved":
        run.save(1, [other, replacement], calls=["old", "new"])
    if replacement_has == "cut":
        replacement.cut()
    moved = run.recover("w", [other], calls=["old"])
    old = {"old": 3} if dead_has == "cut" else {}
    assert lengths(moved.prefixes) == old and list(moved.problems) == ([] if old else ["old"])
    assert_works_on(run, tmp_path, other, replacement, {"new": 501} | old)


@SKEWS
def test_a_spared_replacement_that_dies_too_is_recovered_in_full(run, skew):
    other, spec = run.capture("other"), run.capture_spec("w")
    grow(opened(spec), "old", 3)
    replacement = opened(spec, skew)
    grow(replacement, "new", 500)
    replacement.cut()
    run.recover("w", [other], calls=["old"])
    assert run.save(1, [other], calls=["new"]).tokens == 500
    assert lengths(run.recover("w", [other], calls=["new"]).prefixes) == {"new": 500}


@SKEWS
@pytest.mark.parametrize("same_spec", [True, False], ids=["restarted", "new spec"])
def test_a_replacement_may_draw_again_the_call_that_was_lost(run, tmp_path, skew, same_spec):
    other, spec = run.capture("other"), run.capture_spec("w")
    grow(opened(spec), "new", 3)
    assert list(run.recover("w", [other], calls=["new"]).problems) == ["new"]
    replacement = opened(spec if same_spec else run.capture_spec("w"), skew)
    grow(replacement, "new", 1)
    assert_works_on(run, tmp_path, other, replacement, {"new": 2})


@SKEWS
@pytest.mark.parametrize("has_written", [False, True], ids=["never wrote", "wrote"])
def test_a_frozen_capture_that_wakes_counts_no_more(run, tmp_path, skew, has_written):
    other, frozen = run.capture("other"), opened(run.capture_spec("w"), skew)
    grow(frozen, "a", 2)
    if has_written:
        frozen.cut()
    run.recover("w", [other], calls=["a"])
    grow(other, "a", 1), grow(frozen, "a", 50)
    run.save(1, [other, frozen], calls=["a"])
    run.close()
    assert kept(tmp_path) == {1: {"a": 1 + 2 * has_written}}


@SKEWS
def test_a_call_that_returns_to_the_same_name_is_recovered_from_its_last_holder(run, skew):
    spec = run.capture_spec("w")
    first = opened(spec)
    grow(first, "a", 9)
    first.cut()
    second = opened(spec, skew)
    run.recover("w", [second], calls=["a"])
    second.rewind("a", 4)
    second.cut()
    grow(first, "a", 9)
    first.cut()
    assert lengths(run.recover("w", [opened(spec)], calls=["a"]).prefixes) == {"a": 4}


def test_a_replacement_that_misses_some_saves_is_still_spared(run, tmp_path):
    other, spec = run.capture("other"), run.capture_spec("w")
    dead, replacement = spec.open(), spec.open()
    grow(dead, "old", 3)
    dead.cut()
    run.save(0, [other, replacement], calls=["old"])
    run.recover("w", [other], calls=["old"])
    for step in (10, 11):
        run.save(step, [other])
    assert_works_on(run, tmp_path, other, replacement, {"old": 3, "new": 1})
