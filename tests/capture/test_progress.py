"""On a sink that works at all, repeated cuts or streaming save everything."""

import logging
import time

import pytest
from waiting import until
from workload import grow, kept, lengths

from rl_checkpoint import Capture, Checkpointer, SaveConfig, open_sink, restore
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.testing import FaultySink, ManualClock

TOKENS, TIMEOUT = 2_000, 30
ONE_CALL_A_BATCH = SaveConfig(batch_size=1)
# Eight batches at once need 4/3 of the timeout, though one alone would need a sixth.
BANDWIDTH = 8 * 8 * TOKENS / (4 / 3 * TIMEOUT)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def sink(clock, tmp_path):
    sink = FaultySink(open_sink(tmp_path / "sink"), clock=clock)
    yield sink
    sink.release()


def backlog(capture, calls, tokens=TOKENS):
    for number in range(calls):
        grow(capture, str(number), tokens)
    return {str(number): tokens for number in range(calls)}


def durable(sink, receipt):
    """Returns what the receipt acknowledges, after checking that it can be restored."""
    found = lengths(restore(sink, receipt).prefixes)
    assert found == {call_id: ack.tokens for call_id, ack in receipt.acks.items() if ack.status != "failed"}
    return found


def cut_until_whole(sink, capture, at_most):
    totals = []
    for _ in range(at_most):
        receipt = capture.cut(TIMEOUT)
        totals.append(sum(durable(sink, receipt).values()))
        if receipt.complete:
            assert totals == sorted(totals)
            return totals
    raise AssertionError(f"the cuts saved {totals} tokens")


def stream_until(condition, capture, clock):
    """While puts are under way, only those puts advance the clock."""
    until(condition, lambda: capture.metrics()["puts_running"] or clock.advance(1))


@pytest.mark.parametrize("calls", [8, 24])
def test_cuts_catch_up_on_a_shared_bandwidth(sink, clock, calls):
    capture = Capture(sink, ONE_CALL_A_BATCH, clock=clock)
    backlog(capture, calls)
    sink.bandwidth = BANDWIDTH
    totals = cut_until_whole(sink, capture, at_most=2 + calls // 2)
    assert "slow" in sink.fired and totals[0] < totals[-1] == calls * TOKENS


def test_cuts_catch_up_though_every_call_grows_between_them(sink, clock):
    capture = Capture(sink, ONE_CALL_A_BATCH, clock=clock)
    backlog(capture, 8)
    sink.bandwidth = BANDWIDTH
    for _ in range(6):
        backlog(capture, 8, 10)
        receipt = capture.cut(TIMEOUT)
    assert "slow" in sink.fired and receipt.complete
    assert list(durable(sink, receipt).values()) == [TOKENS + 60] * 8


@pytest.mark.parametrize("timeouts", [1.5, 3.5])
def test_cuts_save_a_batch_whose_put_always_outlasts_them(sink, clock, timeouts):
    capture = Capture(sink, clock=clock)
    backlog(capture, 1)
    sink.delays["put"] = timeouts * TIMEOUT
    assert cut_until_whole(sink, capture, at_most=8)[-1] == TOKENS and "slow" in sink.fired


def test_saves_catch_up_and_their_sweeps_spare_the_puts_that_land_late(sink, clock, tmp_path):
    with Checkpointer(tmp_path / "store", sink=sink, keep=1, config=ONE_CALL_A_BATCH, clock=clock) as run:
        capture = run.capture("w")
        expected = backlog(capture, 16)
        sink.bandwidth = BANDWIDTH
        for step in range(10):
            saved = run.save(step, [capture], calls=expected, timeout=TIMEOUT)
            wait_for_sweep(run)
            last = Checkpointer(
                tmp_path / "store", sink=open_sink(tmp_path / "sink"), read_only=True
            ).restore()
            assert sum(lengths(last.prefixes).values()) == saved.tokens
    assert "slow" in sink.fired and kept(tmp_path / "store", sink=sink) == {9: expected}


@pytest.mark.parametrize("slowness", ["bandwidth", 45, 200])
def test_streaming_catches_up_on_a_slow_sink(sink, clock, slowness):
    with Capture(sink, SaveConfig(batch_size=1, stream_every=1), clock=clock) as capture:
        expected = backlog(capture, 8)
        if slowness == "bandwidth":
            sink.bandwidth = BANDWIDTH
        else:
            sink.delays["put"] = slowness
        stream_until(lambda: not capture.metrics()["unsaved_tokens"] or len(sink.puts) > 200, capture, clock)
        assert "slow" in sink.fired and not capture.metrics()["unsaved_tokens"]
        assert durable(sink, capture.cut(0)) == expected


@pytest.mark.parametrize("batch_size", [256, 2, 1])
@pytest.mark.parametrize("max_in_flight", [8, 1])
@pytest.mark.parametrize("refused", ["0", "1", "4", "13"])
def test_a_record_that_is_always_refused_costs_only_its_own_call(
    sink, clock, batch_size, max_in_flight, refused
):
    capture = Capture(sink, SaveConfig(batch_size=batch_size, max_in_flight=max_in_flight), clock=clock)
    sink.refused.update(refused)
    for _ in range(8):
        backlog(capture, 5, 1)
        receipt = capture.cut()
    others = [call_id for call_id in capture.calls() if call_id not in refused]
    assert "refused" in sink.fired and durable(sink, receipt) == dict.fromkeys(others, 8)
    assert {receipt.acks[call_id].reason for call_id in refused} == {"sink_error"}
    assert "refused" in receipt.error

    grow(capture, "later", 1)
    assert capture.cut().acks["later"].status == "saved"
    sink.refused.clear()
    assert capture.cut().complete


def test_one_refused_call_among_many_is_found_and_then_costs_few_puts(sink, clock):
    capture = Capture(sink, clock=clock)
    sink.refused.add("77")
    for _ in range(12):
        backlog(capture, 300, 1)
        sink.puts.clear()
        receipt = capture.cut()
    assert list(durable(sink, receipt).values()) == [12] * 299 and len(sink.puts) <= 12


def test_a_call_that_is_refused_later_keeps_what_it_had_and_holds_up_no_other(sink, clock):
    capture = Capture(sink, clock=clock)
    backlog(capture, 5, 3)
    capture.cut()
    sink.refused.add("1")
    for _ in range(40):  # Long enough for the chains of the others to be rewritten.
        backlog(capture, 5, 1)
        receipt = capture.cut()
    assert durable(sink, receipt) == {"0": 43, "1": 3, "2": 43, "3": 43, "4": 43}
    assert receipt.acks["1"].status == "behind"


@pytest.mark.parametrize("refused", ["0", "1"])
def test_a_refusal_that_comes_only_after_the_deadline_costs_only_its_own_call(clock, refused):
    class SlowToRefuse(FaultySink):
        def put(self, batch):
            is_refused = any(record.call_id == refused for record in batch.records)
            (slow if is_refused else super()).put(batch)

    slow, sink = FaultySink(clock=clock), SlowToRefuse()
    slow.inject("hang", repeat=True)
    capture = Capture(sink, clock=clock)
    backlog(capture, 5, 1)
    for _ in range(20):
        receipt = capture.cut()
        until(lambda: not capture.metrics()["puts_running"], slow.release)
    assert slow.fired and durable(sink, receipt).keys() == set("01234") - {refused}


def test_streaming_saves_the_calls_beside_a_refused_one(sink, clock):
    sink.refused.add("1")
    with Capture(sink, SaveConfig(stream_every=1), clock=clock) as capture:
        backlog(capture, 5, 10)
        stream_until(lambda: capture.metrics()["unsaved_tokens"] == 10, capture, clock)
    assert "refused" in sink.fired


@pytest.mark.parametrize("batch_size", [256, 1])
def test_a_sink_that_is_down_costs_few_puts_and_its_return_brings_back_whole_batches(clock, batch_size):
    sink = FaultySink()
    config = SaveConfig(batch_size=batch_size)
    capture = Capture(sink, config, clock=clock)
    backlog(capture, 500, 1)
    sink.down = True
    for _ in range(12):
        assert "down" in capture.cut().error
    assert len(sink.puts) <= 12 * 2 * config.max_in_flight * (1 + config.retries)
    sink.down = False
    assert capture.cut().complete
    backlog(capture, 500, 1)
    sink.puts.clear()
    assert capture.cut().complete and len(sink.puts) <= 2 * -(-500 // batch_size)


def test_cuts_catch_up_on_a_sink_that_fails_two_puts_in_three(sink, clock):
    capture = Capture(sink, SaveConfig(batch_size=1, max_in_flight=1, retries=0), clock=clock)
    backlog(capture, 5, 1)
    sink.inject("raise_before", "raise_after", None, repeat=True)
    assert cut_until_whole(sink, capture, at_most=16)[-1] == 5 and len(sink.fired) >= 10


@pytest.mark.parametrize("cuts", [False, True], ids=["alone", "between cuts"])
def test_streaming_whose_puts_all_hang_warns_once_and_counts_it(clock, caplog, cuts):
    def said(words):
        return [record.levelno for record in caplog.records if words in record.getMessage()]

    caplog.set_level(logging.INFO, "rl_checkpoint")
    sink = FaultySink()
    sink.inject("hang", repeat=True)
    with Capture(sink, SaveConfig(stream_every=1), clock=clock) as capture:
        for second in range(60):
            grow(capture, "a", 1)
            clock.advance(1)
            until(lambda: sink.fired)
            time.sleep(0.005)  # The more rounds streaming gets, the more chances it has to err.
            if cuts and second % 6 in (3, 4):  # Cuts end both long rounds and short ones.
                cutting = spawn(capture.cut, 0.1)
                until(lambda task=cutting: task.done, lambda: clock.advance(0.02))
                assert not cutting.result().complete
        until(lambda: said("is behind"))
        assert capture.metrics()["stream_failures"] >= 1
        assert (said("is behind"), said("caught up")) == ([logging.WARNING], [])

        sink.inject()
        sink.release()
        stream_until(lambda: said("caught up") and not capture.metrics()["unsaved_tokens"], capture, clock)
        assert (said("is behind"), said("caught up")) == ([logging.WARNING], [logging.INFO])
