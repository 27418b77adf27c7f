"""Cases in which keeping calls in a shared pool of pages could change what a user sees."""

import gc
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from workload import grow, lengths

from rl_checkpoint import Capture, Checkpointer, CheckpointError, SaveConfig, open_sink, restore

MIB = 2**20


@contextmanager
def traced():
    """Gives a function for the bytes that have been allocated in the block, and not freed."""

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield held
    finally:
        tracemalloc.stop()


def with_wide_rows(capture, count):
    for number in range(count):
        capture.begin(str(number), [1], columns={"x": np.zeros((MIB // 1_024, 1_024), np.uint8)})


def release_all(capture):
    for call_id in capture.calls():
        capture.release(call_id)


def test_memory_falls_after_a_burst_while_a_small_call_lives():
    capture = Capture(open_sink("memory://"))
    with traced() as held:
        capture.begin("small", [1], columns={"x": np.zeros((1, 1_024), np.uint8)})
        with_wide_rows(capture, 64)
        for number in range(64):
            capture.release(str(number))
        capture.cut()
        assert held() < 24 * MIB


def test_a_refused_step_does_not_keep_a_columns_memory():
    capture = Capture(open_sink("memory://"))
    with traced() as held:
        with_wide_rows(capture, 32)
        capture.begin("a", [1], columns={"y": np.zeros(1, np.int8)})
        with pytest.raises(ValueError, match="column 'y'"):
            capture.append_step(["a"], [1], [0], columns={"x": np.zeros((1, 1_024), np.uint8), "y": [0.5]})
        release_all(capture)
        assert held() < 8 * MIB


def test_dropping_a_restores_result_frees_the_calls_that_were_released(tmp_path):
    with Checkpointer(tmp_path) as run:
        with_wide_rows(capture := run.capture("w"), 32)
        run.save(1, [capture])
    with Checkpointer(tmp_path) as run, traced() as held:
        last = run.restore([capture := run.capture("w")])
        release_all(capture)
        del last
        gc.collect()
        run.save(2, [capture])
        assert held() < 8 * MIB


class Hooked:
    """A sink that calls `before_get` on each read."""

    def __init__(self, sink):
        self._sink, self.before_get = sink, lambda: None

    def get(self, key):
        self.before_get()
        return self._sink.get(key)

    def __getattr__(self, name):
        return getattr(self._sink, name)


def test_a_restores_prefixes_lack_what_an_engine_adds_meanwhile(tmp_path):
    sink, config = Hooked(open_sink(tmp_path / "sink")), SaveConfig(batch_size=100)
    with Checkpointer(tmp_path / "run", sink=sink, config=config) as run:
        capture = run.capture("w")
        for number in range(6_000):
            grow(capture, str(number), 1)
        run.save(1, [capture])
    with Checkpointer(tmp_path / "run", sink=sink) as run:
        capture = run.capture("w")
        sink.before_get = lambda: "0" in capture.calls() and capture.append_context("0", [9])
        last = run.restore([capture])
        assert len(capture.prefix("0").token_ids) > 1
        assert len(last.prefixes["0"].token_ids) == 1


def test_a_prefix_that_was_restored_onto_a_capture_is_not_written_again_outside_the_run(tmp_path):
    sink = open_sink(tmp_path / "sink")
    with Checkpointer(tmp_path / "run", sink=sink) as run:
        grow(capture := run.capture("w"), "a", 3)
        run.save(1, [capture])
    with Checkpointer(tmp_path / "run", sink=sink) as run:
        prefix = run.restore([run.capture("w")]).prefixes["a"]
    outside = Capture(sink)
    outside.resume(prefix)
    assert outside.cut().complete and outside.metrics()["tokens_saved"] == 0


@pytest.mark.parametrize(
    "fields",
    [
        *({"max_new_tokens": limit} for limit in (-1, True, 1.5, "9", 2**70, np.int64(9))),
        {"finish_reason": 3},
        {"call_id": 3},
    ],
    ids=str,
)
def test_a_prefix_with_an_odd_field_is_refused_or_saved_and_harms_no_other_call(fields):
    capture = Capture(sink := open_sink("memory://"))
    grow(capture, "a", 3)
    grow(capture, "b", 3)
    prefix = replace(capture.prefix("b"), **fields)
    capture.release("b")
    try:
        capture.resume(prefix)
    except CheckpointError:
        assert capture.calls() == ["a"]
    assert lengths(restore(sink, capture.cut()).prefixes) == dict.fromkeys(capture.calls(), 3)
