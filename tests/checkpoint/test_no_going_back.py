"""A later checkpoint or recovery never holds less of a call, unless the caller asked for that."""

import threading
from contextlib import suppress

import pytest
from waiting import returns, until
from workload import grow, lengths

from rl_checkpoint import (
    Capture,
    Checkpointer,
    SaveConfig,
    SaveError,
    StorageError,
    open_sink,
    restore,
    sweep,
)
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.testing import FaultySink, ManualClock


class Job:
    """A run that keeps one checkpoint, so that each save sweeps what the one before needed."""

    def __init__(self, folder, durable=True):
        self.clock, self.store, self.step = ManualClock(), folder / "store", 0
        self.backing = open_sink(folder / "sink" if durable else "memory://")
        self.sink = FaultySink(self.backing, clock=self.clock)
        self.run = Checkpointer(
            self.store, sink=self.sink, keep=1, config=SaveConfig(retries=0), clock=self.clock
        )
        self.survivor, self.worker = self.run.capture("survivor"), self.run.capture_spec("w").open()

    def save(self, *captures, calls=("a",)):
        self.step += 1
        return returns(self.run.save, self.step, [self.survivor, *captures], calls=calls)

    def heal(self):
        for method in ("put", "get", "keys", "delete"):
            self.sink.inject(on=method)
        self.sink.down = False
        self.sink.lost.clear()
        self.sink.release()

    def newest(self):
        """What a restart would get, once the sweep has ended."""
        self.heal()
        returns(wait_for_sweep, self.run)
        last = Checkpointer(self.store, sink=self.backing, read_only=True, clock=ManualClock()).restore()
        assert not last.problems
        return lengths(last.prefixes)

    def recover(self, name="w", onto=None):
        moved = returns(self.run.recover, name, [onto or self.survivor], calls=["a"])
        assert not moved.problems
        return lengths(moved.prefixes)


@pytest.fixture
def job(tmp_path, request):
    job = Job(tmp_path, getattr(request, "param", True))
    yield job
    job.heal()
    job.run.close()


def stream_and_die(job):
    """Save 1 has 10 tokens, and save 2 finds that the dead worker had streamed 1,500."""
    grow(job.worker, "a", 10)
    job.save(job.worker)
    for _ in range(2):
        grow(job.worker, "a", 745)
        job.worker.cut()
    job.worker.close()
    assert job.save(job.worker).tokens == 1_500 and job.newest() == {"a": 1_500}


TROUBLES = {
    "listings fail": lambda sink: sink.inject("raise_before", on="keys", repeat=True),
    "listings hang": lambda sink: sink.inject("hang", on="keys", repeat=True),
    "reads fail": lambda sink: sink.inject("raise_before", on="get", repeat=True),
    "reads hang": lambda sink: sink.inject("hang", on="get", repeat=True),
    "all is hidden": lambda sink: sink.lost.update(sink.keys()),
    "the newest is hidden": lambda sink: sink.lost.add(max(sink.keys())),
    "it is down": lambda sink: setattr(sink, "down", True),
}
troubles = pytest.mark.parametrize("trouble", TROUBLES)


@troubles
@pytest.mark.parametrize("job", [True, False], ids=["durable", "copied"], indirect=True)
def test_a_save_keeps_what_the_last_one_found_of_a_dead_worker(job, trouble):
    stream_and_die(job)
    TROUBLES[trouble](job.sink)
    saved = job.save(job.worker)
    assert job.sink.fired or not trouble.startswith("listings")  # It need not read the same batches again.
    assert (saved.tokens, saved.behind) == (1_500, 1) and job.newest() == {"a": 1_500}
    assert job.save().tokens == 1_500 and job.newest() == job.recover() == {"a": 1_500}


@troubles
def test_a_recovery_gives_no_less_than_the_last_save_or_says_why(job, trouble):
    stream_and_die(job)
    TROUBLES[trouble](job.sink)
    try:
        moved = returns(job.run.recover, "w", [job.survivor], calls=["a"])
    except StorageError:
        job.heal()
        assert job.survivor.calls() == [] and job.recover() == {"a": 1_500}
    else:
        assert "hidden" in trouble and "missing" in moved.problems["a"]


def test_a_recovery_is_not_fooled_by_a_listing_that_lags(job, monkeypatch):
    stream_and_die(job)
    listed = sorted(job.backing.keys())
    monkeypatch.setattr(job.sink, "keys", lambda: listed[:1])
    assert len(listed) > 1 and job.recover() == {"a": 1_500}


@troubles
def test_a_recovered_call_outlasts_its_second_workers_death(job, trouble):
    stream_and_die(job)
    second = job.run.capture_spec("second").open()
    job.recover(onto=second)
    second.close()
    TROUBLES[trouble](job.sink)
    assert job.save(second).tokens == 1_500 and job.newest() == job.recover("second") == {"a": 1_500}


def test_a_dead_workers_call_that_one_save_leaves_out_is_whole_in_the_next(job):
    stream_and_die(job)
    job.save(calls=[])
    assert job.newest() == {}
    job.sink.inject("raise_before", on="keys", repeat=True)
    assert job.save().tokens == 1_500 and job.sink.fired and job.newest() == {"a": 1_500}


def recovered_in_part(job):
    """A dead worker had 10 tokens of "a" and "b" committed and 100 durable. Only "a" has been recovered."""
    grow(job.worker, "a", 10), grow(job.worker, "b", 10)
    job.save(job.worker, calls=["a", "b"])
    grow(job.worker, "a", 90), grow(job.worker, "b", 90)
    job.worker.cut(), job.worker.close()
    assert job.recover() == {"a": 100}


def test_a_save_keeps_the_calls_that_a_recovery_has_not_moved_yet(job):
    recovered_in_part(job)
    assert "recover it" in job.save(calls=["a", "b"]).problems["b"]
    assert job.newest() == {"a": 100, "b": 100}


def test_a_recovery_that_has_succeeded_is_not_repeated_onto_another_capture(job):
    recovered_in_part(job)
    other = job.run.capture("other")
    with pytest.raises(ValueError, match="earlier recovery has moved 'a' to 'survivor'"):
        job.run.recover("w", [other], calls=["a"])
    assert other.calls() == []


def test_a_recovered_call_that_is_moved_by_hand_stays_as_it_was_recovered(job):
    recovered_in_part(job)
    prefix, other = job.survivor.prefix("a"), job.run.capture("other")
    job.survivor.release("a"), other.resume(prefix)
    job.sink.inject("raise_before")
    assert job.save(other).behind == 1
    assert (job.sink.fired, job.newest()) == (["raise_before"], {"a": 100})


def test_a_call_that_is_moved_by_hand_to_a_capture_which_is_left_out_stays(job):
    grow(job.survivor, "a", 10)
    job.save(job.worker)
    job.worker.resume(job.survivor.prefix("a")), job.survivor.release("a")
    assert "no capture in use" in job.save().problems["a"] and job.newest() == {"a": 10}


def test_a_call_that_is_released_does_not_come_back_for_being_named(job):
    grow(job.survivor, "a", 10)
    job.save(job.worker)
    job.survivor.release("a")
    saved = job.save(job.worker)
    assert saved.tokens == 0 and "unknown_call" in saved.problems["a"]


def test_a_search_that_outlasts_one_save_serves_the_next(job):
    for _ in range(3):  # The receipt covers these, so the search reads them one after another.
        grow(job.worker, "a", 10)
        job.worker.cut()
    job.save(job.worker)
    grow(job.worker, "a", 70)
    job.worker.cut(), job.worker.close()
    get, save_has_ended = job.backing.get, threading.Event()

    def slow_get(key):
        if job.clock.now() < 60:
            job.clock.advance(35)
        else:
            save_has_ended.wait()
        return get(key)

    job.backing.get = slow_get
    assert job.save().tokens == 30
    save_has_ended.set()
    job.sink.inject("raise_before", on="keys", repeat=True)  # So that no new search can find them.
    assert job.save().tokens == 100 and "keys:raise_before" in job.sink.fired


def test_a_second_recovery_of_one_worker_gets_what_it_had_streamed(job):
    recovered_in_part(job)
    assert lengths(job.run.recover("w", [job.survivor], calls=["b"]).prefixes) == {"b": 100}


def test_a_closed_captures_batches_stay_while_the_sink_cannot_be_searched_for_its_calls(job):
    closed = job.run.capture("closed")
    grow(closed, "a", 500)
    closed.cut(), closed.close()
    job.sink.inject("raise_before", on="keys", repeat=True)
    job.save(closed), job.save(closed)
    assert job.sink.fired
    job.heal()
    assert job.save(closed).tokens == 500


def rewound(job, times=1):
    """1,000 tokens are durable, and the call goes back to 990."""
    grow(job.worker, "a", 1_000)
    job.save(job.worker)
    for left in reversed(range(times)):
        job.worker.rewind("a", 990 + left)


faults = pytest.mark.parametrize("fault", ["raise_before", "raise_after", "hang", "land_late"])


@faults
@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("calls", [["a"], None], ids=["with calls", "without"])
def test_a_rewound_calls_old_chain_stands_until_the_new_one_is_durable(job, fault, times, calls):
    rewound(job, times)
    job.sink.inject(fault, repeat=True)
    for _ in range(2):
        saved = job.save(job.worker, calls=calls)
        assert (saved.calls, saved.behind, saved.problems) == (1, 1, {})
    assert fault in job.sink.fired and job.newest() == {"a": saved.tokens} and saved.tokens >= 990
    assert not job.save(job.worker).behind and job.newest() == {"a": 990}
    assert len(job.backing.keys()) <= 2


@faults
def test_a_worker_that_dies_after_a_rewind_is_recovered_with_one_chain_or_the_other(job, fault):
    rewound(job)
    job.sink.inject(fault, repeat=True)
    job.save(job.worker)
    job.worker.close()
    assert job.sink.fired and job.newest()["a"] >= 990
    assert job.recover()["a"] in (990, 1_000)


def test_a_rewind_that_was_saved_is_not_undone_by_the_longer_old_chain(job):
    stream_and_die(job)
    second = job.run.capture_spec("second").open()
    job.recover(onto=second)
    second.rewind("a", 7)
    second.cut(), second.close()
    assert job.save(second).tokens == 7 and job.newest() == job.recover("second") == {"a": 7}


@pytest.mark.parametrize("dies", [False, True], ids=["lives", "dies"])
def test_a_put_from_before_a_rewind_that_lands_after_it_brings_nothing_back(job, dies):
    grow(job.worker, "a", 5)
    job.save(job.worker)
    job.worker.append("a", [666] * 20, [0.0] * 20)
    job.sink.inject("land_late")
    job.worker.cut()
    job.worker.rewind("a", 5)
    grow(job.worker, "a", 2)
    assert job.worker.cut().complete
    job.sink.release()
    until(lambda: not job.worker.metrics()["puts_running"])
    if dies:
        job.worker.close()
    assert job.save(job.worker).tokens == 7 and job.newest() == job.recover() == {"a": 7}
    assert job.sink.fired == ["land_late"]


def test_a_put_that_lands_after_a_later_one_takes_nothing_back(job):
    grow(job.worker, "a", 5)
    job.sink.inject("land_late")
    job.worker.cut()
    grow(job.worker, "a", 4)
    assert job.save(job.worker).tokens == 9
    job.sink.release()
    until(lambda: not job.worker.metrics()["puts_running"])
    job.sink.inject("raise_before", repeat=True)
    assert job.save(job.worker).tokens == 9 and job.newest() == job.recover() == {"a": 9}
    assert job.sink.fired[0] == "land_late"


@faults
def test_every_receipt_of_a_bare_capture_holds_a_rewound_call(fault):
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    capture = Capture(sink, SaveConfig(retries=0), clock=clock)
    grow(capture, "a", 1_000)
    capture.cut()
    capture.rewind("a", 990)
    grow(capture, "a", 4)
    assert capture.cut(calls=[]).acks == {}
    sink.inject(fault, repeat=True)
    for _ in range(2):
        receipt = capture.cut()
        sweep(sink, [receipt])
        assert receipt.acks["a"].status == "behind" and capture.metrics()["unsaved_tokens"] >= 0
        assert lengths(restore(sink, receipt).prefixes) == {"a": receipt.acks["a"].tokens}
        assert receipt.acks["a"].tokens >= 990
    sink.inject()
    sink.release()
    assert sink.fired and lengths(restore(sink, capture.cut()).prefixes) == {"a": 994}


def test_a_call_that_is_rewound_right_after_a_restart_keeps_the_chain_that_it_inherited(job):
    grow(job.worker, "a", 1_000)
    job.save(job.worker)
    job.run.restore([job.survivor])
    job.survivor.rewind("a", 990)
    job.sink.inject("raise_before", repeat=True)
    assert job.save().behind == 1 and job.sink.fired and job.newest()["a"] >= 990


def test_an_id_that_is_released_and_begun_again_does_not_get_the_old_chain(job):
    job.worker.begin("a", [9])
    job.worker.append("a", [666], [0.0])
    job.save(job.worker)
    job.worker.release("a")
    grow(job.worker, "a", 2)
    job.sink.inject("raise_before", repeat=True)
    assert list(job.save(job.worker).problems) == ["a"] and job.sink.fired


@pytest.mark.parametrize("job", [False], indirect=True)
def test_a_memory_sink_that_is_emptied_while_puts_fail_takes_no_committed_token(job):
    grow(job.worker, "a", 10)
    job.save(job.worker)
    grow(job.worker, "a", 5)
    job.worker.cut()
    job.backing.delete(job.backing.keys())
    job.sink.inject("raise_before", repeat=True)
    for _ in range(3):
        with suppress(SaveError):
            job.save(job.worker)
    assert job.sink.fired and job.newest()["a"] >= 10


def test_tokens_that_a_restore_has_refused_never_come_back_as_a_fallback(job):
    grow(job.worker, "a", 10, policy_version=5)
    job.save(job.worker)
    job.worker.close()
    restarted = job.run.capture("w")
    assert "newer" in job.run.restore([restarted], policy_version=3).problems["a"]
    restarted.close()
    assert not job.run.recover("w", [job.survivor], calls=["a"]).prefixes
