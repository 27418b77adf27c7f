import os
import threading
from collections import Counter
from itertools import count

import pytest
from waiting import STUCK_TIMEOUT
from workload import grow, kept, lengths

from rl_checkpoint import Checkpointer, FencedError, SaveConfig
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.sinks import directory
from rl_checkpoint.testing import FaultySink, ManualClock


class Job:
    """Save `step` holds a call named after the job, of `step` tokens, and says so in its state."""

    def __init__(self, store, name):
        self.name, self.saved = name, []
        config = SaveConfig(max_in_flight=1)
        self.run = Checkpointer(store, keep=2, config=config, clock=ManualClock())
        self.capture = self.run.capture("w")

    def restore(self, step=None):
        last = self.run.restore([self.capture], step)
        assert not last.problems and lengths(last.prefixes) == {last.state["call"]: last.step}
        return last.step

    def save(self, step):
        for call_id in self.capture.calls():
            self.capture.release(call_id)
        grow(self.capture, self.name, step)
        self.run.save(step, [self.capture], state={"call": self.name})
        self.saved.append(step)
        wait_for_sweep(self.run)


class StallingOs:
    """Stands for `os`. Before its `at`-th call, the caller stalls for as long as `meanwhile` takes."""

    def __init__(self, at, meanwhile):
        self.left, self.meanwhile, self.stalled_in = at, meanwhile, None

    def __getattr__(self, name):
        if name in ("open", "listdir", "link", "rename", "unlink"):
            self.left -= 1
            if self.left == -1:
                self.stalled_in = name
                self.meanwhile()
        return getattr(os, name)

    def fsync(self, descriptor):
        """No power is cut here."""


def race(store, monkeypatch, at, newcomer_saves, going_back):
    """The old job opens, restores and saves twice. At its `at`-th operation a new one comes."""
    jobs, seen, has_come = {}, [], threading.Event()

    def newcomer():
        returned = list(jobs["old"].saved) if "old" in jobs else []
        jobs["new"] = Job(store, "new")
        seen.append(jobs["new"].restore())
        assert seen[0] >= max(returned, default=0), "a save that had returned is lost"
        for step in range(20, 20 + newcomer_saves):
            jobs["new"].save(step)
        has_come.set()

    stalling = StallingOs(-1, newcomer)
    monkeypatch.setattr(directory, "os", stalling)
    first = Job(store, "first")
    for step in (1, 2, 3):
        first.save(step)
    stalling.left = at
    try:
        jobs["old"] = Job(store, "old")
        jobs["old"].restore(jobs["old"].run.steps()[0] if going_back else None)
        for step in (10, 11):
            jobs["old"].save(step)
    except FencedError:
        assert stalling.stalled_in
    stalling.left = -1
    if not stalling.stalled_in:
        return None
    assert has_come.wait(STUCK_TIMEOUT)  # It may have come while a background thread of the old job stalled.

    winners = []
    for job in jobs.values():
        before = kept(store)
        try:
            job.save(30)
            winners.append(job)
        except FencedError:
            assert kept(store) == before
    (winner,) = winners
    if winner.name == "new":
        assert all(step <= seen[0] for step in jobs["old"].saved), "a fenced save passed for a success"
    previous = winner.saved[-2] if len(winner.saved) > 1 else seen[0]
    assert list(kept(store)) == [previous, 30]
    assert kept(store)[30] == {winner.name: 30}
    assert Job(store, "third").restore() == 30
    return stalling.stalled_in, winner.name


@pytest.mark.parametrize(("newcomer_saves", "going_back"), [(0, False), (1, True), (4, False)])
@pytest.mark.slow
def test_an_old_writer_stalled_at_any_operation_harms_nothing(
    tmp_path, monkeypatch, newcomer_saves, going_back
):
    outcomes = Counter()
    for at in count():
        outcome = race(tmp_path / str(at), monkeypatch, at, newcomer_saves, going_back)
        if outcome is None:
            break
        outcomes[outcome] += 1
    assert {(name, "new") for name in ("open", "listdir", "link", "rename", "unlink")} <= outcomes.keys()


def test_a_stalled_writer_that_takes_a_deleted_number_is_fenced(tmp_path, monkeypatch):
    old, link, taken = Job(tmp_path, "old"), directory.DirectoryFolder.create, []
    old.save(1)

    def create(folder, name, parts):
        monkeypatch.undo()
        new = Job(tmp_path, "new")
        new.restore()
        for step in range(2, 7):
            new.save(step)
        taken.append(link(folder, name, parts))
        return taken[0]

    monkeypatch.setattr(directory.DirectoryFolder, "create", create)
    with pytest.raises(FencedError):
        old.save(50)
    assert taken == [True]
    assert kept(tmp_path) == {5: {"new": 5}, 6: {"new": 6}}


def test_a_fenced_writer_stays_fenced_and_says_what_to_do(tmp_path):
    old = Job(tmp_path, "old")
    old.save(1)
    Checkpointer(tmp_path)
    for act in (lambda: old.save(2), old.restore, lambda: old.run.recover("w", [], calls=[])):
        with pytest.raises(FencedError, match="read_only=True"):
            act()
    assert kept(tmp_path) == {1: {"old": 1}}


def test_a_reader_fences_nobody(tmp_path):
    job = Job(tmp_path, "job")
    for step in (1, 2):
        job.save(step)
        assert kept(tmp_path)[step] == {"job": step}


def test_a_reader_that_a_running_job_overtakes_reads_the_newer_checkpoint(tmp_path):
    class Overtaken(FaultySink):
        def get(self, key):
            if not self.gets:
                capture.release("a")
                grow(capture, "b", 2)
                run.save(2, [capture])
                wait_for_sweep(run)
            return super().get(key)

    sink = Overtaken()
    sink.durable = True
    with Checkpointer(tmp_path, keep=1, sink=sink) as run:
        capture = run.capture("w")
        grow(capture, "a", 1)
        run.save(1, [capture])
        last = Checkpointer(tmp_path, sink=sink, read_only=True, clock=ManualClock()).restore()
    assert (last.step, lengths(last.prefixes), last.problems) == (2, {"b": 2}, {})
