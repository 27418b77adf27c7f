"""The state machine meets every kind of event, and its checks fail when they should."""

import sys
import time

import pytest

from rl_checkpoint import Ack, Capture, SaveConfig, open_sink
from rl_checkpoint.testing import FaultySink, ModelCall, Turn, machine, run_state_machine
from rl_checkpoint.testing.machine.injection import OperationResult, interrupt
from rl_checkpoint.testing.machine.oracle import CallHistory

EVENTS = {"saves", "restarts", "recoveries", "rewinds", "interrupts", "streams", "raise_before", "hang"}
RARE_EVENTS = {
    *("saves_while_silent", "replacements", "skews", "rewrites", "damages", "tokens_rolled_forward"),
    "steps_caught_up",
    *("raise_after", "land_late", "refused", "slow"),
    *(f"{method}:{fault}" for method in ("get", "keys", "delete") for fault in ("raise_before", "hang")),
}


@pytest.mark.slow
@pytest.mark.soak
def test_the_state_machine_meets_every_kind_of_event(rounds):
    """Which events a few runs meet changes with the version of Hypothesis, so it plays until it has them."""
    events = rounds(EVENTS, EVENTS | RARE_EVENTS)
    tally, seed = run_state_machine(FaultySink, runs=5), 0
    while tally["steps"] < rounds(0, 100_000) or (seed < 20 and not events <= (+tally).keys()):
        seed += 1
        sink = FaultySink()
        sink.durable = seed % 2 == 1
        tally += run_state_machine(
            lambda sink=sink: sink, runs=rounds(5, 50), steps=rounds(40, 60), seed=seed
        )
    print(dict(tally))
    assert events <= (+tally).keys()


def test_a_config_may_stream():
    assert run_state_machine(FaultySink, config=SaveConfig(stream_every=0.5), runs=4)["streams"]


def test_it_leaves_the_process_as_it_found_it():
    before = sys.getprofile(), sys.unraisablehook, time.time, time.time_ns
    sink = open_sink("memory://")
    run_state_machine(lambda: sink, runs=3, steps=20, seed=1)
    assert (sys.getprofile(), sys.unraisablehook, time.time, time.time_ns) == before
    assert not sink.keys()


class GetConsumes(FaultySink):
    def get(self, key):
        batch = super().get(key)
        self.delete([key])
        return batch


def test_it_fails_a_broken_sink():
    with pytest.raises(AssertionError):
        run_state_machine(GetConsumes, shrink=False)


def test_it_names_a_lack_of_progress(monkeypatch):
    cut = Capture.cut
    monkeypatch.setattr(Capture, "cut", lambda self, timeout, calls=None: cut(self, 0, calls))
    with pytest.raises(AssertionError, match=r"^progress"):
        run_state_machine(FaultySink, config=SaveConfig(), shrink=False)


@pytest.mark.slow
def test_it_names_a_step_that_reaches_only_some_calls(monkeypatch):
    def one_by_one(self, call_ids, token_ids, logprobs):
        for call_id, token, logprob in zip(call_ids, token_ids, logprobs, strict=True):
            self.append_context(call_id, [])  # More points for an interrupt to strike between two calls.
            self.append(call_id, [token], [logprob])

    monkeypatch.setattr(Capture, "append_step", one_by_one)
    # Among all the rules, how soon it comes up would change with each new one.
    monkeypatch.setattr(machine, "RULES", {name: machine.RULES[name] for name in ("begin", "append_step")})
    with pytest.raises(AssertionError, match=r"^all or nothing"):
        run_state_machine(FaultySink, runs=200, shrink=False)


@pytest.fixture
def history_and_prefixes():
    """A call that grows to one token and to three, and is then rewound to two."""
    capture = Capture(open_sink("memory://"))
    history, prefixes = CallHistory(ModelCall("a", [1]).begin(capture)), []
    for change in (
        lambda call: call.append(capture, Turn([2], [-0.5])),
        lambda call: call.append(capture, Turn([3, 4], [-0.5, -0.5])),
        lambda call: call.rewind(capture, 2),
    ):
        history.current = change(history.current)
        history.record_state()
        prefixes.append(capture.prefix("a"))
    return history, prefixes


def test_a_rewind_is_no_going_back(history_and_prefixes):
    history, prefixes = history_and_prefixes
    for prefix in prefixes:
        assert history.check_held(prefix, "a checkpoint", knows_acks=True).matches(prefix)


@pytest.mark.parametrize("is_absent", [True, False])
def test_an_earlier_state_or_none_is_going_back(history_and_prefixes, is_absent):
    history, (first, second, _) = history_and_prefixes
    history.check_held(second, "a checkpoint", knows_acks=True)
    with pytest.raises(AssertionError, match=r"^no going back: a recovery"):
        history.check_held(None if is_absent else first, "a recovery", knows_acks=False)


def test_an_ack_binds_a_save_only_if_it_could_know(history_and_prefixes):
    history, (first, second, _) = history_and_prefixes
    history.check_ack(Ack("behind", 3, "deadline"), second)
    history.check_held(first, "a checkpoint", knows_acks=False)
    with pytest.raises(AssertionError, match=r"^durable"):
        history.check_held(first, "a checkpoint", knows_acks=True)


def test_an_interrupt_strikes_on_entry_and_after_each_c_call():
    def outcome(point):
        done = []

        def operation():
            done.append(1)
            done.append(2)
            return "whole"

        return interrupt(operation, point), done

    assert list(map(outcome, range(1, 5))) == [
        (None, []),
        (None, [1]),
        (None, [1, 2]),
        (OperationResult("whole"), [1, 2]),
    ]


def test_an_interrupt_spares_the_sink():
    class Counting(FaultySink):
        begun = ended = 0

        def keys(self):
            self.begun += 1
            found = super().keys()
            self.ended += 1
            return found

    inner = Counting()
    sink, point = FaultySink(inner), 1
    while not interrupt(lambda: len(sink.keys()), point):
        point += 1
    assert point > 2 and inner.begun == inner.ended
