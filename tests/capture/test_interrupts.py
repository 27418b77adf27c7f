"""Ctrl-C at each point where CPython can deliver it: as a function is entered, and after a C call."""

import gc
import itertools
import sys

import numpy as np
import pytest
from waiting import returns
from workload import grow, lengths, tokens_of

from rl_checkpoint import Capture, Checkpointer, SaveConfig, open_sink, restore
from rl_checkpoint.testing import ManualClock

# Python only reports an interrupt that strikes a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SMALL_BATCHES = SaveConfig(batch_size=2)


class Strike:
    """Raises `KeyboardInterrupt` at the nth such point of the calling thread."""

    def __init__(self, nth):
        self._left, self.where, self.raised = nth, None, False

    def _profile(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code is not Strike.run.__code__:
            self._left -= 1
            if self._left < 0:
                what = f"after {argument.__qualname__}" if event == "c_return" else "on entry"
                self.where = f"{what} in {frame.f_code.co_qualname}, line {frame.f_lineno}"
                raise KeyboardInterrupt  # This also ends the profiling.

    def run(self, function, *arguments, **options):
        gc.disable()  # Otherwise earlier tests' finalizers would absorb some of the interrupts.
        try:
            sys.setprofile(self._profile)
            function(*arguments, **options)
        except KeyboardInterrupt:
            self.raised = True
        finally:
            sys.setprofile(None)
            gc.enable()


def at_every_point(trial, stride=1):
    """Runs `trial` with the interrupt `stride` points later each time, until it comes after the end."""
    raised = misses = 0
    for nth in itertools.count(0, stride):
        strike = Strike(nth)
        try:
            trial(strike)
        except Exception as error:
            error.add_note(f"Ctrl-C struck {strike.where}")
            raise
        raised += strike.raised
        misses += strike.where is None
        if misses == 3:  # The number of points varies a little with the other threads' timing.
            break
    assert raised >= 2


def contents(capture):
    return {call_id: capture.prefix(call_id) for call_id in capture.calls()}


def assert_saves(sink, capture):
    receipt = returns(capture.cut, None)
    restored = restore(sink, receipt)
    assert receipt.complete and not restored.problems and restored.prefixes == contents(capture)


def step(capture, call_ids="abc", **options):
    capture.append_step(list(call_ids), [7] * len(call_ids), [-0.5] * len(call_ids), **options)


def busy_capture():
    """Calls that are saved, stepped, finished and new, so that a step takes each of its paths."""
    sink = open_sink("memory://")
    capture = Capture(sink, SMALL_BATCHES)
    for call_id in "abz":
        capture.begin(call_id, [1], columns={"routes": np.int8([1])})
    step(capture, "abz")
    capture.cut()
    capture.finish("z", "stop")
    step(capture, "ab")
    capture.begin("c", [2])
    return sink, capture


def a_prefix():
    other = Capture(open_sink("memory://"))
    grow(other, "r", 2)
    return other.prefix("r")


ROW, PREFIX = {"routes": np.int8([2])}, a_prefix()
CHANGES = {
    "step": step,
    "step of running calls": lambda capture: step(capture, "ab"),
    "step at a new version": lambda capture: step(capture, policy_version=1),
    "step with columns": lambda capture: step(capture, columns={"routes": np.int8([2, 3, 4])}),
    "begin": lambda capture: capture.begin("d", [1], columns=ROW),
    "append": lambda capture: capture.append("a", [8, 9], [-0.1, -0.2]),
    "last append": lambda capture: capture.append("a", [8], [-0.1], 1, ROW, "stop", {"reward": 1}),
    "append_context": lambda capture: capture.append_context("a", [8], columns=ROW),
    "update": lambda capture: capture.update("a", metadata={"reward": 1}, columns=ROW),
    "finish": lambda capture: capture.finish("a", "stop"),
    "rewind": lambda capture: capture.rewind("a", 1, rows={"routes": 0}),
    "release": lambda capture: capture.release("a"),
    "resume": lambda capture: capture.resume(PREFIX),
}


@pytest.mark.soak
@pytest.mark.parametrize("kind", CHANGES)
def test_an_interrupted_change_reaches_all_its_calls_or_none(kind, rounds):
    change = CHANGES[kind]
    _, model = busy_capture()
    before = contents(model)
    change(model)
    after = contents(model)
    step(model, "bc")

    def trial(strike):
        sink, capture = busy_capture()
        strike.run(change, capture)
        found = returns(contents, capture)
        assert found in (before, after)
        if found == before:
            assert strike.raised
            change(capture)
        step(capture, "bc")
        assert contents(capture) == contents(model)
        assert_saves(sink, capture)

    at_every_point(trial, 1 if kind in ("step", "append", "release") else rounds(7, 1))


@pytest.mark.parametrize("calls", [None, ["a", "c"]], ids=["all calls", "some calls"])
def test_an_interrupted_cut_changes_no_call_and_the_next_saves_all(calls):
    expected = contents(busy_capture()[1])

    def trial(strike):
        sink, capture = busy_capture()
        strike.run(capture.cut, None, calls)
        assert_saves(sink, capture)
        assert contents(capture) == expected

    at_every_point(trial)


@pytest.mark.soak
def test_an_interrupted_read_can_be_repeated(rounds):
    sink, capture = busy_capture()
    receipt = capture.cut()

    def trial(strike):
        strike.run(restore, sink, receipt)
        assert returns(restore, sink, receipt).prefixes == contents(capture)

    at_every_point(trial, rounds(3, 1))


class Run:
    """Step 1 has 2 tokens of each call, step 2 has 3, and 4 are durable."""

    IDS = ("a", "b")

    def __init__(self):
        self.run = Checkpointer("memory://", keep=2, config=SaveConfig(batch_size=1), clock=ManualClock())
        self.old, *self.new = map(self.run.capture, ["old", "x", "y"])
        for call_id in self.IDS:
            self.old.begin(call_id, [1], max_new_tokens=9)
            self.old.append(call_id, *tokens_of(call_id, 0, 1))
        for number in (1, 2):
            self.generate()
            self.run.save(number, [self.old])
        self.generate()
        self.old.cut()

    def generate(self):
        for call_id in self.IDS:
            grow(self.old, call_id, 1)

    def held(self):
        assert len({*self.new[0].calls(), *self.new[1].calls()}) == sum(len(one.calls()) for one in self.new)
        return lengths(contents(self.new[0]) | contents(self.new[1]))

    def newest(self):
        last = self.run.restore([self.run.capture("reader")])
        assert not last.problems
        return last.step, lengths(last.prefixes)


HANDOVERS = {
    "restore": (lambda job: job.run.restore(job.new, timeout=None), 3),
    "restore of an older step": (lambda job: job.run.restore(job.new, step=1, timeout=None), 2),
    "recover": (lambda job: job.run.recover("old", job.new, calls=job.IDS, timeout=None), 4),
}


@pytest.mark.slow
@pytest.mark.parametrize(("hand_over", "length"), HANDOVERS.values(), ids=HANDOVERS)
def test_an_interrupted_handover_moves_all_or_nothing_and_can_be_repeated(hand_over, length):
    expected = dict.fromkeys(Run.IDS, length)

    def trial(strike):
        job = Run()
        strike.run(hand_over, job)
        assert returns(job.held) in ({}, expected)
        if strike.raised:
            again = returns(hand_over, job)
            assert not again.problems and again.assignment.keys() == expected.keys()
        assert job.held() == expected
        assert returns(job.run.save, 3, job.new, timeout=None).tokens == 2 * length
        assert job.newest() == (3, expected)
        returns(job.run.close)

    at_every_point(trial)


@pytest.mark.soak
def test_an_interrupted_save_can_be_repeated_and_harms_no_earlier_one(rounds):
    def trial(strike):
        job = Run()
        job.generate()
        strike.run(job.run.save, 3, [job.old], timeout=None)
        assert returns(job.run.steps) in ([1, 2], [2, 3])
        assert returns(job.run.save, 3, [job.old], timeout=None).tokens == 10
        assert job.run.steps() == [2, 3] and job.newest() == (3, dict.fromkeys(Run.IDS, 5))
        earlier = job.run.restore([job.run.capture("second reader")], step=2)
        assert not earlier.problems and lengths(earlier.prefixes) == dict.fromkeys(Run.IDS, 3)
        returns(job.run.close)

    at_every_point(trial, rounds(3, 1))
