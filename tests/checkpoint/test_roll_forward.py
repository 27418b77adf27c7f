import logging
import shutil

import pytest
from waiting import until
from workload import grow, lengths

from rl_checkpoint import Checkpointer, SaveConfig, SaveError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cli.main import main
from rl_checkpoint.config import LATER_VERSIONS
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store
from rl_checkpoint.testing import FaultySink, ManualClock


class Job:
    """One start of a job. A kill is that it is simply left behind."""

    def __init__(self, store, workers=1, step=None, restore=None, **options):
        self.store, self.options = store, options
        self.run = Checkpointer(store, **options)
        self.captures = [self.run.capture(f"w{number}") for number in range(workers)]
        self.capture = self.captures[0]
        self.last = self.run.restore(self.captures, step, **restore or {})

    def save(self, step, version=None, **options):
        saved = self.run.save(
            step, self.captures, policy_version=step if version is None else version, **options
        )
        wait_for_sweep(self.run)
        return saved

    def restart(self, **options):
        wait_for_sweep(self.run)
        return Job(self.store, **self.options | options)

    def add(self, call_id, tokens, version=1, capture=None, cut=True):
        capture = capture or self.capture
        grow(capture, call_id, tokens, policy_version=version)
        if cut:
            capture.cut()

    @property
    def found(self):
        return lengths(self.last.prefixes), lengths(self.last.later), self.last.tokens_rolled_forward


@pytest.fixture(params=["in the store", "outside"])
def job(request, tmp_path):
    sink = open_sink(tmp_path / "sink") if request.param == "outside" else None
    job = Job(tmp_path / "store", sink=sink, keep=2)
    job.add("a", 10)
    job.save(1)
    return job


def last_start(job):
    return [event for event in read_history(Store(job.store)) if event["event"] == "start"][-1]


@pytest.mark.parametrize("workers", [1, 3])
def test_all_that_was_cut_comes_back_and_new_calls_are_not_resumed(job, workers):
    job.add("a", 5)
    job.capture.append_context("a", [9, 9], metadata={"tool": "42"}, columns={"routes": [1]})
    job.capture.finish("a", "stop")
    job.add("b", 3)
    expected = {call_id: job.capture.prefix(call_id) for call_id in "ab"}
    job.add("b", 4, cut=False)
    again = job.restart(workers=workers)
    assert {**again.last.prefixes, **again.last.later} == expected
    assert (again.last.policy_version, again.last.tokens_rolled_forward) == (1, 8)
    assert [call_id for capture in again.captures for call_id in capture.calls()] == ["a"]
    assert {name: last_start(job)[name] for name in ("restored", "rolled_forward", "discarded")} == {
        "restored": 10,
        "rolled_forward": 8,
        "discarded": {},
    }


def test_a_pass_with_a_newer_token_counts_for_no_call_and_nor_does_any_after_it(tmp_path):
    job = Job(tmp_path, workers=2, config=SaveConfig(batch_size=1))
    job.add("a", 1), job.add("other", 1, capture=job.captures[1])
    job.save(1)
    job.add("a", 2)
    job.add("a", 4, cut=False), job.add("newer", 8, version=2)
    job.capture.release("newer")
    job.add("a", 16), job.add("other", 32, capture=job.captures[1])
    assert job.restart().found == ({"a": 3, "other": 33}, {}, 34)
    assert last_start(job)["discarded"] == {"newer weights": 28}


def test_such_a_pass_does_not_count_though_its_newer_token_never_landed(tmp_path):
    sink = FaultySink(open_sink(tmp_path / "sink"))
    job = Job(tmp_path / "store", sink=sink, config=SaveConfig(batch_size=1, retries=0, max_in_flight=1))
    job.add("a", 1)
    job.save(1)
    sink.refused.add("newer")
    job.add("a", 4, cut=False), job.add("newer", 8, version=2)
    assert sink.fired == ["refused"] and job.capture.metrics()["unsaved_tokens"] == 8
    assert job.restart().found == ({"a": 1}, {}, 0)


def test_a_save_refuses_tokens_that_are_newer_than_its_weights(job):
    job.add("a", 1, version=3)
    with pytest.raises(SaveError, match=r"policy version 3, newer than the 2 .* 'a'"):
        job.save(2)
    assert job.restart().found == ({"a": 10}, {}, 0)


def test_a_rewind_counts_and_a_release_does_not_even_after_a_failed_saves_sweep(job):
    job.add("a", 5), job.add("b", 6)
    job.capture.rewind("a", 3)
    job.add("a", 1)
    job.capture.release("a"), job.capture.release("b")
    job.add("newer", 1, version=9)
    with pytest.raises(SaveError):
        job.save(2)
    assert job.restart().found == ({"a": 4}, {"b": 6}, 6)


def test_an_id_that_had_nothing_at_the_save_is_a_call_of_the_checkpoint(job):
    assert list(job.save(2, calls=["a", "drawn"]).problems) == ["drawn"]
    job.add("drawn", 3)
    again = job.restart()
    assert again.found == ({"a": 10, "drawn": 3}, {}, 3) and not again.last.problems


def test_a_call_that_the_save_left_out_never_comes_back(job):
    job.add("trained", 4)
    job.save(2, calls=["a"])
    job.capture.rewind("trained", 2)
    job.capture.cut()
    assert job.restart().found == ({"a": 10}, {}, 0)


def test_nor_does_one_that_was_released_before_the_save_and_is_in_a_late_put(tmp_path):
    clock = ManualClock()
    sink = FaultySink(open_sink(tmp_path / "sink"), clock=clock)
    job = Job(tmp_path / "store", sink=sink, clock=clock)
    sink.inject("land_late", "raise_before", "raise_before", "raise_before")
    job.add("trained", 4, cut=False), job.add("a", 2)
    job.capture.release("trained")
    assert list(job.save(1, calls=["a"]).problems) == ["a"]
    sink.release()
    until(lambda: not job.capture.metrics()["puts_running"])
    assert sink.fired[0] == "land_late" and job.restart().found == ({"a": 2}, {}, 2)


def test_a_second_death_loses_nothing_and_a_fenced_captures_writes_never_count(job):
    job.add("a", 5), job.add("b", 3)
    second = job.restart()
    job.add("a", 100), job.add("c", 100)
    second.add("a", 1)
    assert second.restart().restart().found == ({"a": 16}, {"b": 3}, 9)


def test_gc_spares_what_rolls_forward(job, tmp_path):
    job.add("a", 5), job.add("b", 3)
    Checkpointer(job.store, **job.options).close()
    sink = ["--sink", str(tmp_path / "sink")] if job.options["sink"] else []
    assert main(["gc", str(job.store), "--delete", *sink]) == 0
    assert job.restart().found == ({"a": 15}, {"b": 3}, 8)


def test_a_reader_sees_what_a_restart_would_get_and_commits_nothing(job):
    job.add("a", 5), job.add("b", 3)
    seen = Checkpointer(job.store, read_only=True, sink=job.options["sink"]).restore()
    assert (lengths(seen.prefixes), lengths(seen.later)) == ({"a": 15}, {"b": 3})
    job.save(2)


def test_a_retired_captures_work_counts_up_to_its_recovery(tmp_path):
    job = Job(tmp_path, workers=2)
    survivor, frozen = job.captures
    job.add("goes on", 1, capture=frozen), job.add("rests", 1, capture=frozen)
    job.save(1)
    for call_id in ("goes on", "rests", "new"):
        job.add(call_id, 2, capture=frozen)
    job.run.recover("w1", [survivor], calls=frozen.calls())
    job.add("goes on", 4)
    for call_id in ("goes on", "rests", "new", "never drawn"):
        job.add(call_id, 100, capture=frozen)
    assert job.restart().found == ({"goes on": 7, "rests": 3}, {"new": 2}, 10)


def test_a_frozen_capture_that_had_never_written_loses_to_the_one_that_took_over(job):
    frozen = job.run.capture_spec("frozen").open()
    job.add("b", 100, capture=frozen, cut=False)
    assert list(job.run.recover("frozen", job.captures, calls=["b"]).problems) == ["b"]
    job.add("b", 2, capture=job.run.capture_spec("frozen").open())
    frozen.cut()
    assert job.restart().found == ({"a": 10}, {"b": 2}, 2)


def test_a_call_that_was_begun_anew_on_another_capture_comes_from_there(tmp_path):
    job = Job(tmp_path, workers=2)
    job.add("a", 10)
    job.save(1)
    job.add("a", 5)
    job.capture.release("a")
    job.add("a", 2, capture=job.captures[1])
    assert job.restart().found == ({"a": 2}, {}, 0)


def test_saves_carry_later_until_it_is_taken_up_or_too_old(job):
    for call_id in ("resumed", "begun anew", "trained", "drawn", "idle"):
        job.add(call_id, 2)
    again = job.restart()
    again.capture.resume(again.last.later["resumed"])
    again.add("begun anew", 1)
    again.capture.resume(again.last.later["trained"])
    again.capture.release("trained")
    for step in (2, 3, 4):
        again.save(step, calls=["a", "resumed", "begun anew", "drawn"] if step == 2 else None)
        if step == 2:
            seen = Checkpointer(job.store, read_only=True, sink=job.options["sink"]).restore()
            assert lengths(seen.prefixes) == {"a": 10, "resumed": 2, "begun anew": 1, "drawn": 2}
    third = again.restart()
    assert lengths(third.last.later) == {"idle": 2}
    third.save(1 + LATER_VERSIONS)
    fourth = third.restart()
    assert list(fourth.last.later) == ["idle"]
    fourth.save(2 + LATER_VERSIONS)
    assert not fourth.restart().last.later


def test_a_stale_later_call_is_back_at_its_prompt(job):
    job.save(5)
    job.add("b", 3)
    again = job.restart(restore={"policy_version": 5, "max_staleness": 1})
    assert again.found[:2] == ({"a": 0}, {"b": 0})


@pytest.mark.parametrize("why", ["no policy_version", "an older step was restored"])
def test_what_is_left_behind_gets_one_warning(job, caplog, why):
    job.run.save(2, job.captures, policy_version=None if why == "no policy_version" else 2)
    job.add("a", 5), job.add("b", 3)
    with caplog.at_level(logging.WARNING):
        again = job.restart(step=None if why == "no policy_version" else 1)
    assert again.found == ({"a": 10}, {}, 0) and last_start(job)["discarded"] == {why: 8}
    (message,) = caplog.messages
    assert "8 generated tokens" in message and "pass policy_version= to save" in message


def test_nothing_left_behind_gets_none(job, caplog):
    job.run.save(2, job.captures)
    assert job.restart().last.policy_version is None and not caplog.messages


def test_the_search_reads_only_what_was_written_since_the_save(tmp_path):
    sink = FaultySink(open_sink(tmp_path / "sink"))
    job = Job(tmp_path / "store", sink=sink)
    for _ in range(5):
        job.add("a", 2)
    job.save(1)
    job.add("a", 1)
    for _ in range(40):
        job.add("newer", 1, version=2)
    job.restart()
    keys = [batch.key for batch in sink.puts]
    assert [sink.gets.count(key) for key in keys[:6]] == [1] * 5 + [2]  # Once more, to resume the call.
    assert len(set(sink.gets) & set(keys[6:])) < 20


def test_a_damaged_batch_costs_only_what_builds_on_it(tmp_path):
    sink = FaultySink(open_sink(tmp_path / "sink"))
    job = Job(tmp_path / "store", sink=sink)
    job.add("a", 1)
    job.save(1)
    job.add("a", 2), job.add("a", 4), job.add("a", 8)
    sink.damaged.add(sink.puts[-2].key)
    again = job.restart()
    assert again.found == ({"a": 3}, {}, 2) and "damaged" in again.last.problems["a"]


def test_a_copy_of_the_store_rolls_forward_unless_it_shares_the_sink(job, tmp_path):
    job.add("a", 5)
    copy = Job(shutil.copytree(job.store, tmp_path / "copy"), **job.options)
    assert lengths(copy.last.prefixes) == {"a": 10 if job.options["sink"] else 15}
    assert lengths(job.restart().last.prefixes) == {"a": 15}


def test_nothing_rolls_forward_from_a_sink_that_is_not_durable(tmp_path):
    job = Job(tmp_path, sink=open_sink("memory://"))
    job.add("a", 1)
    job.save(1)
    job.add("a", 2)
    assert job.run.metrics(job.captures)["tokens_at_risk"] == 2
    assert job.restart().found == ({"a": 1}, {}, 0)


def test_the_metric_says_what_a_kill_would_cost(job):
    def at_risk():
        return job.run.metrics(job.captures)["tokens_at_risk"]

    job.add("a", 3, cut=False)
    assert at_risk() == 3
    job.capture.cut()
    job.capture.append_context("a", [1] * 50)
    assert at_risk() == 0
    job.add("b", 4, version=2)
    job.capture.release("b")
    job.add("a", 8)
    assert at_risk() == 12
    job.save(2)
    assert at_risk() == 0
    job.run.save(3, job.captures)
    job.add("a", 5)
    assert at_risk() == 5


def test_groups_stay_on_one_capture(tmp_path):
    job = Job(tmp_path)
    for number in range(7 * 3):
        grow(job.capture, f"{number % 7}/{number}", 1)
    job.save(1)
    again = job.restart(workers=3, restore={"group_by": lambda call_id: call_id[0]})
    groups = [{call_id[0] for call_id in capture.calls()} for capture in again.captures]
    assert sorted(map(len, groups)) == [2, 2, 3]
    moved = again.run.recover(
        "w0", again.captures[1:], calls=again.capture.calls(), group_by=lambda one: one[0]
    )
    assert len({(call_id[0], name) for call_id, name in moved.assignment.items()}) == len(groups[0])
