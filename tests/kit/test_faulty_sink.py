"""Each fault of `FaultySink` does what docs/reference/guarantees.md says, and is recorded."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from workload import grow

from rl_checkpoint import Capture, SaveConfig, open_sink
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.testing import FaultySink, ManualClock


@pytest.fixture
def batches():
    """Four batches of one size, which hold the calls a, b, c and d."""
    recorder = FaultySink()
    capture = Capture(recorder, SaveConfig(batch_size=1, max_in_flight=1))
    for call_id in "abcd":
        grow(capture, call_id, 1_000)
    capture.cut()
    return recorder.puts


def use(sink, method, batch):
    arguments = {"put": [batch], "get": [batch.key], "keys": [], "delete": [[batch.key]]}[method]
    return getattr(sink, method)(*arguments)


@pytest.mark.parametrize("method", ["get", "keys", "delete"])
@pytest.mark.parametrize("fault", ["raise_before", "raise_after", "hang", "land_late"])
def test_every_method_fails_and_hangs(batches, method, fault):
    clock, inner = ManualClock(), open_sink("memory://")
    sink = FaultySink(inner, clock=clock)
    sink.inject(fault, on=method)
    sink.put(batches[0])
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(use, sink, method, batches[0])
        if fault in ("hang", "land_late"):
            sink.wait_until_blocked()
            assert not outcome.done() and clock.now() == 3_600
            sink.release()
    assert isinstance(outcome.exception(), OSError) == (fault != "land_late")
    assert (not inner.keys()) == (method == "delete" and fault in ("raise_after", "land_late"))
    use(sink, method, batches[0])
    assert sink.fired == [f"{method}:{fault}"]


def test_a_schedule_repeats_until_it_is_replaced():
    sink = FaultySink()
    sink.inject(None, "raise_before", on="keys", repeat=True)
    for _ in range(3):
        assert sink.keys() == []
        with pytest.raises(OSError, match="injected"):
            sink.keys()
    sink.inject(on="keys")
    assert sink.keys() == sink.keys() == []
    assert sink.fired == ["keys:raise_before"] * 3


def test_what_makes_no_sense_is_refused():
    sink = FaultySink()
    with pytest.raises(ValueError, match="unknown method"):
        sink.inject("hang", on="list")
    with pytest.raises(ValueError, match="unknown fault 'lose' for get"):
        sink.inject("lose", on="get")
    with pytest.raises(ValueError, match="bandwidth"):
        sink.bandwidth = 0


def test_a_batch_with_a_refused_call_is_never_stored(batches):
    sink = FaultySink()
    sink.refused.add("a")
    for _ in range(2):
        with pytest.raises(OSError, match="refused"):
            sink.put(batches[0])
    sink.put(batches[1])
    assert (sink.keys(), sink.fired) == ([batches[1].key], ["refused"] * 2)


@pytest.mark.parametrize("method", ["put", "get", "keys", "delete"])
def test_a_delay_moves_a_manual_clock(batches, method):
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    sink.put(batches[0])
    sink.delays[method] = 40
    use(sink, method, batches[method == "put"])
    assert clock.now() == pytest.approx(40)
    assert sink.fired == ["slow" if method == "put" else f"{method}:slow"]


def test_a_delay_takes_real_time_without_a_manual_clock():
    sink, start = FaultySink(), time.monotonic()
    sink.delays["keys"] = 0.05
    sink.keys()
    assert time.monotonic() - start > 0.049 and sink.fired == ["keys:slow"]


class StoppedClock(ManualClock):
    """A manual clock that the sink cannot move, so that a test says when each put joins."""

    def advance(self, seconds):
        pass

    def tick(self, seconds):
        super().advance(seconds)


def start_put(pool, sink, batch):
    before = len(sink.fired)
    outcome = pool.submit(sink.put, batch)
    while len(sink.fired) == before:
        time.sleep(0.001)
    sink.wait_until_blocked(0)  # It returns once the put has let go of the sink's lock.
    return outcome


def test_concurrent_puts_share_the_bandwidth(batches):
    clock = StoppedClock()
    sink = FaultySink(clock=clock)
    sink.bandwidth = batches[0].nbytes / 10
    with ThreadPoolExecutor(2) as pool:
        first = start_put(pool, sink, batches[0])
        clock.tick(5)
        second = start_put(pool, sink, batches[1])
        for outcome, seconds in ((first, 10), (second, 5)):
            clock.tick(seconds - 0.1)
            assert not wait([outcome], 0.05).done
            clock.tick(0.1)
            outcome.result(60)
    assert sink.fired == ["slow"] * 2


@pytest.mark.parametrize("manual", [True, False])
def test_the_bandwidth_bounds_all_puts_together(batches, manual):
    clock = ManualClock() if manual else None
    now = clock.now if manual else time.monotonic
    sink, start = FaultySink(clock=clock), now()
    sink.bandwidth = sum(batch.nbytes for batch in batches) / 0.2
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sink.put, batches))
    assert now() - start == pytest.approx(0.2, abs=1e-4) if manual else now() - start > 0.199
    assert len(sink.keys()) == 4 and sink.fired == ["slow"] * 4


def test_release_ends_a_slow_put_at_once(batches):
    sink = FaultySink()
    sink.delays["put"] = 3_600
    with ThreadPoolExecutor(1) as pool:
        start_put(pool, sink, batches[0])
        sink.release()
        assert (sink.keys(), sink.fired) == ([batches[0].key], ["slow"])


def test_it_keeps_the_abilities_of_the_sink_that_it_wraps(tmp_path):
    inner = open_sink(tmp_path)
    assert abilities_of(FaultySink(inner)).location == abilities_of(inner).location is not None
