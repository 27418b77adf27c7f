"""A failure must not keep its batches alive in a cycle of frames: trainers turn the collector off."""

import gc
import tracemalloc
from contextlib import suppress

import pytest
from waiting import until
from workload import grow

from rl_checkpoint import Capture, Checkpointer, SaveConfig, SaveError, StorageError, restore
from rl_checkpoint.testing import FaultySink, ManualClock

CALLS, TOKENS = 4, 2**15
LIVE_BYTES = 8 * CALLS * TOKENS


@pytest.fixture(autouse=True)
def no_collector(caplog):
    caplog.set_level("CRITICAL", "rl_checkpoint")
    gc.disable()
    tracemalloc.start()
    yield
    tracemalloc.stop()
    gc.enable()


def fill(capture):
    for number in range(CALLS):
        grow(capture, str(number), TOKENS)


def assert_flat(sink, fail):
    def used():
        sink.puts.clear()
        return tracemalloc.get_traced_memory()[0]

    fail()
    before = used()
    for _ in range(30):
        fail()
    until(lambda: used() - before < LIVE_BYTES)  # A thread may still be letting go of its batch.


@pytest.mark.parametrize("batch_size", [1, 256])
def test_cuts_on_a_sink_that_raises(batch_size):
    sink = FaultySink()
    capture = Capture(sink, SaveConfig(batch_size=batch_size), clock=ManualClock())
    fill(capture)
    sink.down = True

    def fail():
        assert "down" in capture.cut().error

    assert_flat(sink, fail)


def test_cuts_whose_puts_raise_after_the_deadline():
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    capture = Capture(sink, SaveConfig(retries=0), clock=clock)
    fill(capture)

    def fail():
        sink.inject(*["hang"] * CALLS)
        assert not capture.cut().complete
        until(lambda: not capture.metrics()["puts_running"], sink.release)

    assert_flat(sink, fail)
    assert len(sink.fired) > 30


def test_streaming_to_a_sink_that_raises():
    clock, sink = ManualClock(), FaultySink()
    sink.down = True
    with Capture(sink, SaveConfig(stream_every=1), clock=clock) as capture:
        fill(capture)

        def fail():
            failures = capture.metrics()["stream_failures"]
            until(lambda: capture.metrics()["stream_failures"] > failures, lambda: clock.advance(1))

        assert_flat(sink, fail)


def test_saves_that_raise():
    sink = FaultySink()
    with Checkpointer("memory://", sink=sink, clock=ManualClock()) as run:
        capture = run.capture("w")
        fill(capture)
        sink.down = True

        def fail():
            with suppress(SaveError):
                run.save(1, [capture])

        assert_flat(sink, fail)
        assert run.metrics()["save_failures"] == 31


def test_reads_that_fail_at_the_last_batch():
    class LastIsUnreadable(FaultySink):
        def get(self, key):
            if key == max(self.keys()):
                raise ConnectionError("down")
            return super().get(key)

    sink, failures = LastIsUnreadable(), []
    capture = Capture(sink, SaveConfig(batch_size=1))
    fill(capture)
    receipt = capture.cut()

    def fail():
        try:
            restore(sink, receipt)
        except StorageError:
            failures.append(True)

    assert_flat(sink, fail)
    assert len(failures) == 31
