"""A loop of one's own that saves seldom, is killed, and trains its lost steps again."""

import errno
import logging
import os

import pytest
from workload import grow, lengths

from rl_checkpoint import Checkpointer, FencedError, StorageError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cli.main import main
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.store.history import read_history
from rl_checkpoint.store.layout import Store

TOKENS = 10


def fingerprint(weights):
    return {"probe": [[1, 2]], "logprobs": [-weights, -1.0], "noise": 0.0}


class Job:
    """One start of a job. Step n trains on call "n", which version n - 1 draws. A kill leaves it behind."""

    def __init__(self, store, restore=None, **options):
        self.store, self.options = store, options
        self.run = Checkpointer(store, **options)
        self.capture = self.run.capture("worker")
        last = self.run.restore([self.capture], **restore or {})
        self.step, self.later = (last.step, last.later) if last else (0, {})
        self.generated, self.weights = [], float
        if not last:
            self.save()

    def restart(self, **restore):
        wait_for_sweep(self.run)
        return Job(self.store, restore, **self.options)

    def save(self):
        self.run.save(self.step, [self.capture], policy_version=self.step)
        wait_for_sweep(self.run)

    def generate(self):
        call_id = str(self.step + 1)
        if call_id in self.later:
            self.capture.resume(self.later[call_id])
        else:
            grow(self.capture, call_id, TOKENS, policy_version=self.step)
            self.generated.append(self.step + 1)
        self.capture.cut()
        return self.capture.prefix(call_id)

    def train_to(self, step, *, every=None, saves_first=False):
        while self.step < step:
            batch = self.generate()
            self.capture.release(batch.call_id)
            self.step += 1
            is_due = every and self.step % every == 0
            if is_due and saves_first:
                self.save()
            weights = fingerprint(self.weights(self.step))
            self.later = self.run.serving(self.step, trained=[batch], fingerprint=weights)
            wait_for_sweep(self.run)
            if is_due and not saves_first:
                self.save()
        return self

    def events(self, kind="catch_up"):
        return [event for event in read_history(Store(self.store)) if event["event"] == kind]

    def batches(self):
        return sorted(os.listdir(self.store / "batches"))


@pytest.fixture
def killed(tmp_path):
    """Saved at step 2, and killed when the batch of step 7 had been generated."""
    job = Job(tmp_path / "store").train_to(2, every=2).train_to(6)
    job.generate()
    return job


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("is_outside", [False, True])
def test_no_token_is_generated_twice_and_the_log_and_history_say_so(tmp_path, caplog, is_outside):
    sink = {"sink": open_sink(tmp_path / "sink")} if is_outside else {}
    first = Job(tmp_path / "store", **sink).train_to(2, every=2).train_to(6)
    first.generate()
    assert first.run.metrics([first.capture])["tokens_at_risk"] == 0
    job = first.restart()
    assert job.step == 2 and job.run.catching_up and job.run.metrics()["catch_up_steps_left"] == 4
    assert job.train_to(8).generated == [8] and not job.run.catching_up
    assert job.run.metrics()["catch_up_tokens"] == 4 * TOKENS
    (event,) = job.events()
    assert (event["steps"], event["tokens"], event["cause"]) == ([3, 4, 5, 6], 4 * TOKENS, None)
    start = job.events("start")[-1]
    assert (start["rolled_forward"], start["to_catch_up"], start["discarded"]) == (TOKENS, 4 * TOKENS, {})
    begins, ends = warnings(caplog)
    assert "from step 2 to step 6" in begins and "caught up to step 6" in ends


def test_a_call_that_spans_versions_comes_back_as_each_left_it(tmp_path):
    job = Job(tmp_path)
    for version in range(4):
        job.run.serving(version)
        grow(job.capture, "long", TOKENS, policy_version=version)
        job.capture.cut()
    job = job.restart()
    assert lengths(job.later) == {"long": TOKENS}
    for version in range(1, 4):
        prefix = job.run.serving(version)["long"]
        assert prefix.policy_versions.tolist() == [one for one in range(version + 1) for _ in range(TOKENS)]


@pytest.mark.parametrize("reached", [2, 4, 6, 8])
def test_further_kills_lose_nothing(killed, reached):
    second = killed.restart().train_to(reached)
    third = second.restart().train_to(3)
    fourth = third.restart().train_to(9)
    assert second.generated + third.generated + fourth.generated == [8, 9]


@pytest.mark.parametrize("saves_first", [False, True])
def test_a_save_in_the_middle_carries_the_steps_that_are_still_lost(killed, saves_first):
    second = killed.restart().train_to(4, every=4, saves_first=saves_first)
    third = second.restart()
    assert third.step == 4 and list(third.later) == ["5"]
    assert third.train_to(8).generated == [8]


def test_another_batch_ends_it_and_the_old_tokens_never_come_back(killed, caplog):
    job = killed.restart().train_to(3)
    job.later = {}
    grow(job.capture, "4", 1, policy_version=3)
    job.later = {"4": job.capture.prefix("4")}
    job.capture.release("4")
    assert job.train_to(5).generated == [5]
    assert "step 4 and all later ones" in warnings(caplog)[-1] and "other rollouts" in warnings(caplog)[-1]
    (event,) = job.events()
    assert (event["steps"], event["dropped_steps"], event["dropped_tokens"]) == ([3], [4, 5, 6], 3 * TOKENS)
    assert job.restart().train_to(7).generated == [6, 7]


def test_another_fingerprint_ends_it_and_one_within_the_noise_does_not(killed):
    job = killed.restart()
    job.weights = lambda step: step + (0.01 if step < 5 else 0.1)
    assert job.train_to(7).generated == [6, 7]
    assert "fingerprint" in job.events()[0]["cause"]


def test_another_identity_gets_no_call_that_began_after_the_save(tmp_path, capsys):
    first = Job(tmp_path, {"identity": {"lr": 1, "epochs": 1}}).train_to(3)
    assert first.restart(identity={"epochs": 1, "lr": 1}).run.catching_up
    with Checkpointer(tmp_path, read_only=True) as reader:
        assert "1" in reader.restore().later
    job = first.restart(identity={"lr": 2, "epochs": 1})
    assert not job.later
    job = job.restart(identity={"lr": 2, "epochs": 1})
    assert not job.run.catching_up and job.train_to(3).generated == [1, 2, 3]
    assert job.events()[-1]["cause"].endswith("has changed: lr")
    assert main(["history", str(tmp_path)]) == 0 and "  dropped steps 1 to 3" in capsys.readouterr().out


def test_a_step_on_which_the_job_dies_three_times_in_a_row_is_generated_anew(killed):
    second = killed.restart().train_to(6)
    third = second.restart().train_to(6)
    assert second.generated == third.generated == [] and "7" in third.later
    job = third.restart()
    assert "died 3 times" in job.events()[-1]["cause"]
    assert job.train_to(7).generated == [7]


def test_deaths_on_different_steps_do_not_add_up(killed):
    job = killed
    for step in (6, 5, 6, 6, 4, 6):
        job = job.restart().train_to(step)
    assert job.restart().train_to(7).generated == []


def test_ids_may_differ_by_the_staleness_and_no_more(tmp_path):
    def play(job, batches):
        for step, batch in enumerate(batches, 1):
            job.run.serving(step, trained=list(batch), max_staleness=1)
            yield job.run.catching_up

    first = Job(tmp_path)
    list(play(first, ["ab", "cd", "ef", "gh", "ij"]))
    assert list(play(first.restart(), ["ac", "be", "df", "hg"])) == [True] * 4
    assert list(play(first.restart(), ["ax", "cy", "ez"])) == [True, True, False]


def test_tokens_of_weights_that_were_never_reported_are_dropped(tmp_path):
    first = Job(tmp_path).train_to(1)
    first.generate()
    grow(first.capture, "2", 5, policy_version=2)
    first.capture.cut()
    job = first.restart().train_to(1)
    assert lengths(job.later) == {"2": TOKENS} and not job.run.catching_up
    assert job.events("start")[-1]["discarded"] == {"newer weights": 5}


def test_a_job_that_stops_reporting_drops_the_lost_steps_at_its_next_save(killed):
    job = killed.restart()
    job.step = 4
    job.save()
    assert not job.run.catching_up and "without reporting" in job.events()[0]["cause"]


@pytest.mark.parametrize("saves_first", [False, True])
def test_an_older_step_is_a_rollback_unless_the_caller_asks_to_catch_up(tmp_path, saves_first):
    def killed_at(name):
        job = Job(tmp_path / name, keep=5).train_to(7, every=2, saves_first=saves_first)
        job.generate()
        return job

    assert killed_at("a").restart(step=2).train_to(8).generated == [3, 4, 5, 6, 7, 8]
    second = killed_at("b").restart(step=2, catch_up=True).train_to(5, every=2, saves_first=saves_first)
    third = second.restart(step=2, catch_up=True).train_to(9)
    assert second.generated + third.generated == [9]


def test_after_a_rollback_no_step_of_the_abandoned_history_is_caught_up_with(tmp_path):
    first = Job(tmp_path, keep=5).train_to(6, every=2)
    second = first.restart(step=4)
    second.weights = lambda step: -step
    second.train_to(5)
    assert second.restart(step=2, catch_up=True).train_to(6).generated == [3, 4, 5, 6]


def test_with_catch_up_false_the_lost_steps_go(killed):
    assert killed.restart(catch_up=False).train_to(5).generated == [4, 5]
    assert killed.events()[0]["cause"] == "catch_up is False"


def growing_call(store, **options):
    """One call has grown by a token under each of the versions 0 to 3."""
    job = Job(store, {"catch_up": True}, **options)
    for version in range(4):
        job.run.serving(version)
        grow(job.capture, "long", 1, policy_version=version)
        job.capture.cut()
    return job


def test_a_call_that_moves_to_another_capture_goes_on_after_a_save_in_the_middle(tmp_path):
    job = growing_call(tmp_path).restart()
    other = job.run.capture("other")
    job.capture.resume(job.later["long"])
    longer = job.run.serving(1)["long"]
    job.capture.release("long")
    other.resume(longer)
    job.run.save(1, [job.capture, other], policy_version=1)
    assert [lengths(job.run.serving(version)) for version in (2, 3)] == [{"long": 3}, {"long": 4}]


def test_a_kill_between_a_save_and_its_report_takes_nothing_from_an_older_step(tmp_path):
    job = growing_call(tmp_path, keep=5).restart(step=0, catch_up=True)
    job.capture.resume(job.run.serving(1)["long"])
    job.step = 2
    job.save()
    job = job.restart(step=0, catch_up=True)
    assert [lengths(job.run.serving(version))["long"] for version in (1, 2, 3)] == [2, 3, 4]


def test_a_report_that_can_have_no_effect_warns_once(tmp_path, caplog):
    with Checkpointer(tmp_path) as run:
        assert run.serving(1) == run.serving(2, max_staleness=None) == {}
    (warning,) = warnings(caplog)
    assert "policy_version" in warning


def test_disk_is_bounded_by_the_save_interval(tmp_path):
    job, counts = Job(tmp_path, keep=1), []
    for step in range(1, 13):
        counts.append(len(job.train_to(step, every=4).batches()))
    assert counts == [1, 2, 3, 0] * 3
    assert len(os.listdir(tmp_path / "manifests")) <= 3


def test_beyond_the_cap_the_newest_steps_are_not_kept(tmp_path, caplog):
    first = Job(tmp_path, catch_up_steps=3).train_to(12)
    assert len(first.batches()) == 4 and sum("catch_up_steps" in line for line in warnings(caplog)) == 1
    assert first.restart().train_to(6).generated == [5, 6]


def test_a_damaged_batch_ends_it_at_that_step_and_verify_names_it(killed, capsys):
    assert main(["verify", str(killed.store)]) == 0
    path = killed.store / "batches" / killed.batches()[-2]  # It has the batch of step 6.
    path.write_bytes(path.read_bytes()[:-1])
    assert main(["verify", str(killed.store)]) == 1 and path.name in capsys.readouterr().out
    job = killed.restart()
    assert path.name in job.events()[0]["cause"]
    assert job.train_to(7).generated == [6, 7]


@pytest.fixture
def full_disk(monkeypatch):
    """While `is_full()`, no manifest can be written."""
    create = DirectoryFolder.create

    class Disk:
        refusals, is_full = 0, staticmethod(lambda: False)

    def create_if_there_is_room(folder, name, parts):
        if Disk.is_full():
            Disk.refusals += 1
            raise StorageError(errno.ENOSPC, "the disk is full")
        return create(folder, name, parts)

    monkeypatch.setattr(DirectoryFolder, "create", create_if_there_is_room)
    return Disk


def test_a_full_disk_ends_it_at_that_step_with_one_warning(tmp_path, full_disk, caplog):
    first = Job(tmp_path).train_to(3)
    full_disk.is_full = lambda: True
    first.train_to(6)
    assert full_disk.refusals and len(warnings(caplog)) == 1
    full_disk.is_full = lambda: False
    assert first.restart().train_to(6).generated == [5, 6]


def test_a_restart_on_a_full_disk_gives_up_the_newest_steps_to_make_room(killed, full_disk):
    run = Checkpointer(killed.store)
    full_disk.is_full = lambda: len(killed.batches()) > 3
    run.restore([run.capture("worker")])
    assert full_disk.refusals and killed.events()[0]["cause"] == "the disk is full"
    full_disk.is_full = lambda: False
    assert killed.restart().train_to(7).generated == [6, 7]


def test_gc_spares_the_log_and_show_and_export_see_it(killed, tmp_path, capsys):
    for job in (killed, killed.restart()):
        wait_for_sweep(job.run)
        Checkpointer(job.store).close()
        assert main(["gc", str(job.store), "--delete"]) == 0
        capsys.readouterr()
        assert main(["show", str(job.store)]) == 0
        assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[2:]] == list("34567")
        assert main(["export", str(job.store), "--out", str(tmp_path / "calls.jsonl")]) == 0
        assert len((tmp_path / "calls.jsonl").read_text().splitlines()) == 5
    job = killed.restart().train_to(4)
    job.run.stop_catching_up("the user has said so")
    assert job.generated == []
    assert main(["history", str(job.store)]) == 0
    assert "dropped steps 5 to 6 with 20 tokens: the user has said so" in capsys.readouterr().out


def test_a_fenced_job_cannot_report(killed):
    job = killed.restart()
    with pytest.raises(FencedError):
        killed.run.serving(7)
    assert job.train_to(7).generated == []


@pytest.mark.parametrize(
    "arguments", [{"trained": "ab"}, {"trained": [1]}, {"trained": 3}, {"fingerprint": {"probe": 1}}]
)
def test_a_bad_report_is_refused_and_changes_nothing(killed, arguments):
    job = killed.restart()
    with pytest.raises(InvalidTypeError, match=next(iter(arguments))):
        job.run.serving(3, **arguments)
    assert job.train_to(7).generated == []
