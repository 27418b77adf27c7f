import threading

import pytest
from workload import grow, lengths

from rl_checkpoint import Capture, SaveConfig, restore
from rl_checkpoint.testing import FaultySink, ManualClock


def saved(sink, calls=12, cuts=3):
    capture = Capture(sink, SaveConfig(batch_size=4))
    for _ in range(cuts):
        for number in range(calls):
            grow(capture, str(number), 2)
        receipt = capture.cut()
    return receipt


def test_each_batch_is_read_once():
    sink = FaultySink()
    assert set(lengths(restore(sink, saved(sink)).prefixes).values()) == {6}
    assert sorted(sink.gets) == sorted(sink.keys())


def test_batches_are_read_in_parallel():
    class Meeting(FaultySink):
        barrier = threading.Barrier(3, timeout=30)

        def get(self, key):
            self.barrier.wait()
            return super().get(key)

    sink = Meeting()
    assert len(restore(sink, saved(sink, cuts=1)).prefixes) == 12


def test_some_calls_read_only_their_batches():
    sink = FaultySink()
    restored = restore(sink, saved(sink), calls=["5", "6", "ghost"])
    assert (lengths(restored.prefixes), list(restored.problems)) == ({"5": 6, "6": 6}, ["ghost"])
    assert len(sink.gets) == 3


def test_a_key_that_is_missing_for_a_moment_is_asked_for_again():
    class Late(FaultySink):
        def get(self, key):
            self.lost = set() if key in self.gets else {key}
            return super().get(key)

    sink = Late()
    restored = restore(sink, saved(sink, calls=1, cuts=1), clock=ManualClock())
    assert (lengths(restored.prefixes), restored.problems, len(sink.gets)) == ({"0": 2}, {}, 2)


def test_a_key_is_waited_for_late_in_a_long_read_but_not_after_many_are_lost():
    class SlowAndHiding(FaultySink):
        def get(self, key):
            if key not in self.gets:
                clock.advance(0.3)
            elif key == last:  # The batch becomes visible only after a pause.
                self.lost -= {last} if 0.05 in pauses else set()
            return super().get(key)

    clock, sink, pauses = ManualClock(), SlowAndHiding(), []
    clock.sleep = pauses.append
    receipt = saved(sink, calls=400, cuts=1)
    sink.lost = {last := max(sink.keys())}
    assert not restore(sink, receipt, clock=clock).problems and pauses == [0.05] and clock.now() > 20
    sink.delete(sink.keys())
    assert len(restore(sink, receipt, clock=clock).problems) == 400 and sum(pauses) < 20 * 0.6


@pytest.fixture
def versioned():
    sink = FaultySink()
    capture = Capture(sink)
    for count, version in ((2, 2), (2, 4), (8, 6)):
        grow(capture, "a", count, policy_version=version)
    grow(capture, "fresh", 1, policy_version=5)
    capture.finish("a", "stop")
    return sink, capture.cut()


def test_each_token_keeps_its_version(versioned):
    restored = restore(*versioned, policy_version=6, max_staleness=4)
    assert not restored.problems
    assert restored.prefixes["a"].policy_versions.tolist() == [2] * 2 + [4] * 2 + [6] * 8


@pytest.mark.parametrize(
    ("trainer", "why"),
    [
        ({"policy_version": 6, "max_staleness": 3}, "stale tokens of policy version 2"),
        ({"policy_version": 5}, "newer"),
    ],
)
def test_a_call_with_stale_or_future_tokens_goes_back_to_its_prompt(versioned, trainer, why):
    restored = restore(*versioned, **trainer)
    assert list(restored.problems) == ["a"] and why in restored.problems["a"]
    assert lengths(restored.prefixes) == {"a": 0, "fresh": 1}
    prefix = restored.prefixes["a"]
    assert (prefix.prompt_ids.tolist(), prefix.finish_reason) == ([1, 2, 3], None)
    capture = Capture(versioned[0])
    capture.resume(prefix)
    grow(capture, "a", 3, policy_version=trainer["policy_version"])
    assert lengths(restore(versioned[0], capture.cut(), **trainer).prefixes) == {"a": 3}
