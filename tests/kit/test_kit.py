"""The kit must find the faults that it is there for."""

import pytest
from workload import grow

from rl_checkpoint import Capture, SaveConfig, open_sink, restore
from rl_checkpoint.testing import FaultySink, ManualClock, SinkConformance


class DictSink:
    def __init__(self):
        self.batches = {}

    def put(self, batch):
        self.batches[batch.key] = batch

    def get(self, key):
        return self.batches[key]

    def delete(self, keys):
        for key in keys:
            self.batches.pop(key, None)

    def keys(self):
        return list(self.batches)


class TestAnyObjectWithFourMethods(SinkConformance):
    machine_runs = 2

    def make_sink(self, tmp_path):
        return DictSink()


class NoneForAbsent(DictSink):
    def get(self, key):
        return self.batches.get(key)


class OnePage(DictSink):
    def keys(self):
        return super().keys()[:10]


class StrictDelete(DictSink):
    def delete(self, keys):
        for key in keys:
            del self.batches[key]


class GetConsumes(DictSink):
    def get(self, key):
        return self.batches.pop(key)


@pytest.mark.parametrize(
    ("broken", "test"),
    [
        (NoneForAbsent, "test_a_new_sink_is_empty"),
        (OnePage, "test_keys_lists_each_batch_once"),
        (StrictDelete, "test_delete_removes_just_its_keys"),
        (GetConsumes, "test_a_batch_comes_back_bit_for_bit"),
    ],
)
def test_the_suite_fails_a_broken_sink(tmp_path, broken, test):
    suite = SinkConformance()
    suite.make_sink = lambda _: broken()
    with pytest.raises((AssertionError, KeyError)):
        getattr(suite, test)(tmp_path)


@pytest.mark.parametrize(
    ("fault", "status", "stored", "readable"),
    [
        ("raise_before", "failed", 0, False),
        ("raise_after", "failed", 1, False),
        ("hang", "failed", 0, False),
        ("land_late", "failed", 1, False),
        ("lose", "saved", 0, False),
        ("damage", "saved", 1, False),
        (None, "saved", 1, True),
    ],
)
def test_each_fault_does_what_it_says(fault, status, stored, readable):
    clock = ManualClock()
    sink = FaultySink(open_sink("memory://"), clock=clock)
    capture = Capture(sink, SaveConfig(retries=0), clock=clock)
    grow(capture, "a", 1)
    sink.inject(fault)
    receipt = capture.cut()
    sink.release()
    assert sink.fired == [fault] * bool(fault)
    assert (receipt.acks["a"].status, len(sink.keys())) == (status, stored)
    assert ("a" in restore(sink, receipt, clock=clock).prefixes) == readable
