import gc
import logging
import threading
import time

import pytest
from workload import grow, lengths

from rl_checkpoint import Capture, Checkpointer, SaveConfig, restore
from rl_checkpoint.testing import FaultySink, ManualClock

CONFIG = SaveConfig(stream_every=1, retries=0)


@pytest.fixture
def clock():
    return ManualClock()


def stream_once(capture, clock, seconds=1):
    before = capture.metrics()["streams"]
    clock.advance(seconds)
    while capture.metrics()["streams"] == before:
        time.sleep(0.001)


def test_a_cut_has_only_the_tail_to_write(clock):
    sink = FaultySink()
    with Capture(sink, CONFIG, clock=clock) as capture:
        grow(capture, "a", 100)
        assert capture.metrics()["unsaved_tokens"] == 100
        stream_once(capture, clock)
        stream_once(capture, clock)
        grow(capture, "a", 2)
        assert lengths(restore(sink, capture.cut()).prefixes) == {"a": 102}
    assert [[len(record) for record in batch.records] for batch in sink.puts] == [[103], [2]]


def test_a_dead_worker_loses_only_its_last_interval(tmp_path, clock):
    with Checkpointer(tmp_path, config=CONFIG, clock=clock) as run:
        capture = run.capture("w")
        for _ in range(40):
            grow(capture, "a", 3)
            stream_once(capture, clock)
        grow(capture, "a", 1)
        assert capture.metrics()["calls_rewritten"]
        assert lengths(run.recover("w", [run.capture("survivor")], calls=["a"]).prefixes) == {"a": 120}


def test_a_hanging_stream_holds_up_neither_append_nor_a_cut_nor_close(clock):
    sink = FaultySink()
    with Capture(sink, CONFIG, clock=clock) as capture:
        grow(capture, "a", 2)
        sink.inject("land_late", None, "hang")
        clock.advance(1)
        sink.wait_until_blocked()
        grow(capture, "a", 2)
        receipt = capture.cut()
        grow(capture, "a", 2)
        clock.advance(1)
        sink.wait_until_blocked(2)
    sink.release()
    assert sink.fired == ["land_late", "hang"]
    assert lengths(restore(sink, receipt).prefixes) == {"a": 4}


@pytest.mark.parametrize("fault", ["raise_before", "hang"])
def test_a_dead_sink_shows_once_in_the_log_and_always_in_the_counters(clock, caplog, fault):
    caplog.set_level(logging.INFO, "rl_checkpoint")
    sink = FaultySink()
    with Capture(sink, CONFIG, clock=clock) as capture:
        grow(capture, "a", 2)
        sink.inject(*[fault] * 3)
        for round_ in range(1, 4):
            if fault == "hang":
                clock.advance(round_ == 1)
                sink.wait_until_blocked(round_)
            stream_once(capture, clock, 1 + 30 * (fault == "hang"))
        while capture.metrics()["unsaved_tokens"]:
            stream_once(capture, clock)
        stream_once(capture, clock)
        assert capture.metrics()["stream_failures"] == len(sink.fired) == 3
    sink.release()
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_a_capture_that_is_dropped_stops_streaming():
    before = set(threading.enumerate())
    capture = Capture(FaultySink(), CONFIG)
    while not (started := set(threading.enumerate()) - before):
        time.sleep(0.001)
    (thread,) = started
    del capture
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_streams_saves_and_sweeps_race_without_harm(tmp_path):
    with Checkpointer(tmp_path, keep=1, config=SaveConfig(stream_every=0.001, batch_size=2)) as run:
        capture, expected = run.capture("w"), {}
        for step in range(150):
            for call_id in (str(step // 10), str(step // 3), "long"):
                grow(capture, call_id, 200)
                expected[call_id] = expected.get(call_id, 0) + 200
                time.sleep(0.0005)
            if step % 5 == 4:
                capture.release(oldest := next(call_id for call_id in expected if call_id != "long"))
                del expected[oldest]
                run.save(step, [capture])
                last = Checkpointer(tmp_path, read_only=True).restore()
                assert (lengths(last.prefixes), last.problems) == (expected, {})
        assert capture.metrics()["streams"] > 30
