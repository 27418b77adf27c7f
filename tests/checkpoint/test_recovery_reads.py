"""What a recovery reads, and what a restart then rolls forward from the capture that it retired."""

import pytest
from test_roll_forward import Job, last_start
from workload import grow, lengths

from rl_checkpoint import Checkpointer, SaveConfig, SaveError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cli.main import main
from rl_checkpoint.format.batch import contents_of
from rl_checkpoint.testing import FaultySink, ManualClock

CALLS = [f"call {number}" for number in range(8)]
PASSES = 300
READ_AHEAD = 8


class JobWithWorkers(Job):
    """A job of three workers, on a sink that counts its reads."""

    def __init__(self, folder, **options):
        self.sink = FaultySink(open_sink(folder / "sink"))
        super().__init__(folder / "store", workers=3, sink=self.sink, clock=ManualClock(), **options)

    def restart(self):
        wait_for_sweep(self.run)
        return Job(self.store, **self.options)

    def stream(self, capture, passes, call_ids=CALLS):
        for _ in range(passes):
            for call_id in call_ids:
                grow(capture, call_id, 1, policy_version=1)
            capture.cut()

    def recover(self, dead, survivor, call_ids):
        """The lengths of the calls that moved, and the keys that were read for it."""
        self.sink.gets.clear()
        moved = self.run.recover(dead.name, [survivor], calls=call_ids)
        reads = list(self.sink.gets)
        assert not moved.problems
        return lengths(moved.prefixes), reads

    def links(self, call_ids):
        """The batches that hold these calls' newest chains, as the puts themselves say."""
        chains = {}
        for batch in map(contents_of, self.sink.puts):
            for call_id in batch.rows.keys() & call_ids:
                chains[call_id, batch.key] = chains[call_id, None] = {batch.key} | (
                    chains[call_id, parent]
                    if (parent := batch.records.parents[batch.rows[call_id]])
                    else set()
                )
        return set().union(*(chains[call_id, None] for call_id in call_ids))


@pytest.fixture
def job(tmp_path):
    return JobWithWorkers(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, None])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_a_recovery_reads_its_calls_chains_and_not_all_that_was_streamed(tmp_path, version, batch_size):
    job = JobWithWorkers(tmp_path, config=SaveConfig(batch_size=batch_size))
    survivor, dead, _ = job.captures
    job.stream(dead, 1)
    job.run.save(1, job.captures, policy_version=version)
    job.stream(dead, PASSES)
    links = job.links(CALLS)
    moved, reads = job.recover(dead, survivor, CALLS)
    assert moved == dict.fromkeys(CALLS, 1 + PASSES) and len(links) < len(job.sink.puts) / 8
    assert len(reads) <= 2 * len(links) + READ_AHEAD  # Once to find a chain, and once to resume its call.
    assert lengths(job.restart().last.prefixes) == dict.fromkeys(CALLS, 1 + PASSES if version else 1)


@pytest.mark.slow
def test_a_second_death_reads_as_little_and_a_restart_then_loses_nothing(job):
    last, first, second = job.captures
    job.stream(first, 1, [*CALLS, "not named"])
    job.save(1)
    job.stream(first, 2, ["not named", "later"])
    job.stream(first, PASSES)
    job.recover(first, second, CALLS)
    job.stream(second, PASSES)
    links = job.links(CALLS)
    moved, reads = job.recover(second, last, CALLS)
    assert moved == dict.fromkeys(CALLS, 1 + 2 * PASSES) and len(reads) <= 2 * len(links) + READ_AHEAD
    job.add(CALLS[0], 1, capture=last)
    for retired in (first, second):
        job.stream(retired, 3, [*CALLS, "not named", "too late"])
    held = moved | {CALLS[0]: 2 + 2 * PASSES, "not named": 3}
    expected = (held, {"later": 2}, len(CALLS) * 2 * PASSES + 5)
    again = job.restart()
    assert again.found == expected and not again.last.problems and last_start(job)["discarded"] == {}
    assert again.restart().found == expected


def test_the_search_goes_back_as_far_as_the_call_that_has_rested_longest(job):
    survivor, dead, _ = job.captures
    job.save(1)
    job.stream(dead, 100)
    before = {batch.key for batch in job.sink.puts[:-READ_AHEAD]}
    job.add("rests", 5, capture=dead)
    job.stream(dead, 10)
    links = job.links([*CALLS, "rests"])
    moved, reads = job.recover(dead, survivor, [*CALLS, "rests"])
    assert moved == dict.fromkeys(CALLS, 110) | {"rests": 5} and before.intersection(reads) <= links


def test_the_search_goes_on_past_a_chain_that_is_broken(job):
    survivor, dead, _ = job.captures
    job.add("a", 1, capture=dead)
    job.stream(dead, 30, ["b"])
    job.add("a", 2, capture=dead)
    job.sink.damaged.add(job.sink.puts[-1].key)
    job.stream(dead, 30, ["b"])
    job.add("a", 4, capture=dead)
    moved = job.run.recover(dead.name, [survivor], calls=["a", "b"])
    assert lengths(moved.prefixes) == {"a": 1, "b": 60}
    assert list(moved.problems) == ["a"] and "damaged" in moved.problems["a"]


def test_the_survivors_rewind_wins_over_the_retired_captures_longer_chain(job):
    last, first, second = job.captures
    job.add("a", 1, capture=first)
    job.save(1)
    job.add("a", 20, capture=first)
    first.rewind("a", 10), first.cut()
    job.recover(first, second, ["a"])
    second.rewind("a", 5), second.cut()
    job.recover(second, last, ["a"])
    assert lengths(Checkpointer(job.store, read_only=True, sink=job.sink).restore().prefixes) == {"a": 5}
    last.rewind("a", 3), last.cut()
    assert lengths(job.restart().last.prefixes) == {"a": 3}


def test_a_retired_captures_passes_count_only_up_to_newer_weights(job):
    survivor, dead, _ = job.captures
    job.add("a", 1, capture=dead)
    job.save(1)
    job.add("a", 2, capture=dead), job.add("newer", 4, version=2, capture=dead)
    job.add("a", 8, capture=dead)
    assert job.recover(dead, survivor, ["a", "newer"])[0] == {"a": 11, "newer": 4}
    assert job.restart().found == ({"a": 3}, {}, 2)


def test_a_put_that_lands_after_the_recovery_never_counts_though_a_later_one_does(tmp_path):
    job = JobWithWorkers(tmp_path, config=SaveConfig(retries=0))
    survivor, dead, _ = job.captures
    job.save(1)
    job.add("late", 4, capture=dead)
    job.add("a", 2, capture=dead)
    job.sink.lost.add(job.sink.puts[0].key)
    assert job.recover(dead, survivor, ["a"])[0] == {"a": 2}
    job.sink.lost.clear()
    assert len(job.sink.keys()) == 2 and job.restart().found == ({}, {"a": 2}, 2)


def test_a_batch_that_was_there_at_the_recovery_and_is_lost_is_named(job):
    survivor, dead, _ = job.captures
    job.add("a", 1, capture=dead)
    job.save(1)
    job.add("a", 2, capture=dead), job.add("a", 4, capture=dead)
    job.recover(dead, survivor, ["a"])
    job.sink.lost.add(job.sink.puts[-1].key)
    again = job.restart()
    assert list(again.last.problems) == ["a"] and lengths(again.last.prefixes) == {"a": 3}


def test_a_retired_captures_batches_are_spared_until_the_next_save(job, tmp_path):
    survivor, dead, _ = job.captures
    job.save(1)
    job.add("released", 3, capture=dead)
    dead.release("released")
    job.add("a", 2, capture=dead), job.add("newer", 1, version=9)
    with pytest.raises(SaveError):  # The capture answers, so that its receipt no longer holds the first call.
        job.save(2)
    job.recover(dead, survivor, ["a"])
    with pytest.raises(SaveError):
        job.save(2)
    wait_for_sweep(job.run)
    Checkpointer(job.store, sink=job.sink).close()
    assert main(["gc", str(job.store), "--delete", "--sink", str(tmp_path / "sink")]) == 0
    assert job.restart().found == ({}, {"released": 3, "a": 2}, 5)


def test_the_next_save_sweeps_them_though_the_step_before_is_kept(job):
    survivor, dead, _ = job.captures
    job.save(1)
    job.stream(dead, 100)
    job.recover(dead, survivor, CALLS)
    job.run.save(2, [survivor], policy_version=1)
    wait_for_sweep(job.run)
    assert job.run.steps() == [1, 2] and len(job.sink.keys()) < 30
    assert lengths(job.restart().last.prefixes) == dict.fromkeys(CALLS, 100)


def test_a_recovery_makes_the_batches_that_it_lists_durable_though_it_needs_none(job):
    survivor, dead, _ = job.captures
    job.add("a", 1, capture=dead)
    job.save(1)
    job.add("not named", 2, capture=dead)
    syncs = []
    job.sink.abilities = job.sink.abilities._replace(sync=lambda: syncs.append(job.sink.keys()))
    assert job.recover(dead, survivor, ["a"])[0] == {"a": 1}
    assert job.sink.puts[-1].key in syncs[0]
