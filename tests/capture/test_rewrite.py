import pytest
from workload import grow, lengths

from rl_checkpoint import Capture, SaveConfig, restore
from rl_checkpoint.testing import FaultySink, ManualClock


def batches_read(sink, receipt, expected):
    sink.gets.clear()
    assert lengths(restore(sink, receipt).prefixes) == expected
    return len(sink.gets)


def mostly_dead(sink, clock=None):
    """A capture whose one call lies in a batch that is otherwise dead."""
    capture = Capture(sink, SaveConfig(retries=0), clock=clock)
    for number in range(20):
        grow(capture, str(number), 1_000)
    capture.cut()
    for number in range(1, 20):
        capture.release(str(number))
    grow(capture, "0", 5)
    return capture


def test_a_chain_and_its_receipt_stay_short():
    sink = FaultySink()
    capture, sizes = Capture(sink), []
    for _ in range(300):
        grow(capture, "a", 1)
        receipt = capture.cut()
        sizes.append(len(receipt.to_bytes()))
    assert batches_read(sink, receipt, {"a": 300}) <= 17
    assert max(sizes[200:]) <= max(sizes[:100]) + 16


def test_rewriting_costs_a_constant_times_what_is_new():
    sink = FaultySink()
    capture = Capture(sink)
    for _ in range(400):
        grow(capture, "a", 2_000)
        capture.cut()
    metrics = capture.metrics()
    assert metrics["calls_rewritten"] and metrics["bytes_saved"] < 8 * 8 * 800_000


def test_a_straggler_leaves_a_mostly_dead_batch_after_the_new_tokens_are_safe():
    sink = FaultySink()
    receipt = mostly_dead(sink).cut()
    assert [[len(record) for record in batch.records] for batch in sink.puts[1:]] == [[5], [1_008]]
    assert batches_read(sink, receipt, {"0": 1_005}) == 1


@pytest.mark.parametrize("fault", ["raise_before", "raise_after", "hang", "land_late"])
def test_a_rewrite_that_fails_leaves_the_old_chain_and_a_whole_receipt(fault):
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    capture = mostly_dead(sink, clock)
    sink.inject(None, fault)
    receipt = capture.cut()
    sink.release()
    assert sink.fired == [fault] and receipt.complete and receipt.error is None
    assert batches_read(sink, receipt, {"0": 1_005}) == 2
    grow(capture, "0", 1)
    assert batches_read(sink, capture.cut(), {"0": 1_006}) == 1
