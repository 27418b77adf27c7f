"""A bad argument gets our error, before any work, and the same on every path."""

import asyncio
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from workload import grow

from rl_checkpoint import Capture, Checkpointer, CheckpointError, SaveConfig, open_sink, restore


@pytest.fixture
def capture():
    capture = Capture(open_sink("memory://"))
    capture.begin("a", [1])
    capture.append("a", [5, 6], [-0.1, -0.2], policy_version=1, columns={"routes": np.int8([1, 2])})
    return capture


def assert_refused(capture, act, match):
    before = capture.prefix("a")
    with pytest.raises(CheckpointError, match=match) as caught:
        act()
    assert isinstance(caught.value, ValueError | TypeError) and len(str(caught.value)) < 5_000
    assert capture.calls() == ["a"] and capture.prefix("a") == before
    return caught.value


@pytest.mark.parametrize(
    "rows",
    [[1], [], 1, 0, "routes", {"routes"}, [("routes", 1)], np.array([1, 2]), {"routes": 1.0}],
    ids=repr,
)
def test_rows_that_are_no_dict_of_counts_are_refused(capture, rows):
    assert_refused(capture, lambda: capture.rewind("a", 1, rows=rows), "rows")


@pytest.mark.parametrize("rows", [{"typo": 1}, {"typo": 0}, {"routes": 1, "typo": 1}], ids=repr)
def test_rows_of_a_column_that_the_call_lacks_are_refused_by_name(capture, rows):
    assert isinstance(assert_refused(capture, lambda: capture.rewind("a", 1, rows=rows), "typo"), ValueError)


TIMED = {
    "cut": lambda run, capture, timeout: capture.cut(timeout),
    "acut": lambda run, capture, timeout: asyncio.run(capture.acut(timeout)),
    "save": lambda run, capture, timeout: run.save(1, [capture], timeout=timeout),
    "restore": lambda run, capture, timeout: run.restore([capture], timeout=timeout),
    "recover": lambda run, capture, timeout: run.recover("dead", [capture], calls=[], timeout=timeout),
    "metrics": lambda run, capture, timeout: run.metrics([capture], timeout),
    "function": lambda run, capture, timeout: restore(open_sink("memory://"), capture.cut(), timeout=timeout),
    "config": lambda run, capture, timeout: SaveConfig(stream_every=timeout),
}


@pytest.mark.parametrize("act", TIMED.values(), ids=TIMED)
def test_a_time_that_no_float_holds_is_refused(act):
    with Checkpointer("memory://") as run:
        capture, _ = run.capture("w"), run.capture("dead")
        grow(capture, "a", 1)
        for timeout in (10**400, -(10**400), 10**5_000, Fraction(10**400, 3)):
            assert_refused(
                capture, lambda timeout=timeout: act(run, capture, timeout), "timeout|stream_every"
            )


@pytest.mark.parametrize("timeout", [1e300, 2**62, float("inf")])
def test_the_longest_times_that_a_float_holds_work(timeout):
    with Checkpointer("memory://") as run:
        capture, other, last = map(run.capture, "xyz")
        grow(capture, "a", 1)
        assert capture.cut(timeout).complete and run.save(1, [capture], timeout=timeout).tokens == 1
        assert run.metrics([capture], timeout)["tokens_saved"] == 1
        assert run.recover("x", [other], calls=["a"], timeout=timeout).assignment == {"a": "y"}
        assert run.restore([last], timeout=timeout).assignment == {"a": "z"}


HUGE = 10**5_000
"""Python refuses to print a huge integer, so a message that quotes one could itself raise."""
COUNTED = {
    "max_new_tokens": lambda capture: capture.begin("b", [1], max_new_tokens=HUGE),
    "prompt": lambda capture: capture.begin("b", [HUGE]),
    "call id": lambda capture: capture.begin(HUGE, [1]),
    "token": lambda capture: capture.append("a", [HUGE], [0.0]),
    "log-prob": lambda capture: capture.append("a", [1], [HUGE]),
    "version": lambda capture: capture.append("a", [1], [0.0], HUGE),
    "metadata": lambda capture: capture.update("a", metadata={"n": HUGE}),
    "rewind": lambda capture: capture.rewind("a", HUGE),
    "config": lambda capture: SaveConfig(batch_size=HUGE),
}


@pytest.mark.parametrize("act", COUNTED.values(), ids=COUNTED)
def test_a_number_too_long_to_print_is_refused(capture, act):
    assert_refused(capture, lambda: act(capture), None)


def doubled(leaf, times, pair):
    for _ in range(times):
        leaf = pair(leaf)
    return leaf


SHARED = {
    "lists": doubled(0, 26, lambda inner: [inner, inner]),
    "dicts": doubled(0, 26, lambda inner: {0: inner, 1: inner}),
    "tuples": doubled((), 26, lambda inner: (inner, inner)),
    "strings": ["x" * 2**16] * 2**11,
}
ENTRIES = {
    "begin": lambda capture, entries: capture.begin("b", [1], metadata=entries),
    "sampling": lambda capture, entries: capture.begin("b", [1], sampling=entries),
    "append": lambda capture, entries: capture.append("a", [1], [0.0], metadata=entries),
    "update": lambda capture, entries: capture.update("a", metadata=entries),
    "rewind": lambda capture, entries: capture.rewind("a", 1, metadata=entries),
}


@pytest.mark.parametrize(
    ("way", "shape"), [*((way, "lists") for way in ENTRIES), *(("update", shape) for shape in [*SHARED][1:])]
)
def test_a_small_value_that_unfolds_past_the_limit_is_refused_without_unfolding(capture, way, shape):
    tracemalloc.start()
    try:
        assert_refused(capture, lambda: ENTRIES[way](capture, {"x": SHARED[shape]}), "cannot be stored")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2**20


def test_a_value_that_holds_itself_is_refused_and_a_shared_one_is_taken(capture):
    loop = []
    loop += [loop, loop]
    assert_refused(capture, lambda: capture.update("a", metadata={"x": loop}), "cannot be stored")
    shared = doubled(0, 10, lambda inner: [inner, inner])
    capture.update("a", metadata={"x": shared})
    assert capture.prefix("a").metadata == {"x": shared}


VERSIONED = {
    "list": lambda capture, version: capture.append("a", [7], [0.0], version),
    "tuple": lambda capture, version: capture.append("a", (7,), (0.0,), version),
    "array": lambda capture, version: capture.append("a", np.array([7]), np.zeros(1), version),
    "step": lambda capture, version: capture.append_step(["a"], [7], [0.0], version),
    "context": lambda capture, version: capture.append_context("a", [7], policy_version=version),
}


@pytest.mark.parametrize("append", VERSIONED.values(), ids=VERSIONED)
def test_a_version_that_only_equals_an_integer_is_refused_on_every_path(capture, append):
    for version in (1.0, True, np.float32(1), Fraction(1), 1 + 0j, np.array([1])):
        assert_refused(capture, lambda version=version: append(capture, version), "policy version")
    append(capture, np.int64(1))
    assert capture.prefix("a").policy_versions.tolist() == [1, 1, 1]
