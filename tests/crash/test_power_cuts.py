"""The real directory sink on a disk that forgets, with the power cut after every system call."""

import random
from collections import Counter
from typing import NamedTuple

import pytest
from model_disk import Disk, power_cuts
from system_calls import READS, mounted
from toy_job import SERIAL, Job, advance, assert_calls, kept_ticks

from rl_checkpoint import Capture, open_sink, restore
from rl_checkpoint.testing import ManualClock

STORE = "/runs/a"


class Moment(NamedTuple):
    call: str
    disk: Disk
    allowed: object


def moments(disk, act, allowed, skipped=lambda name, arguments: False):
    """The disk after each system call of `act` that can change it, and at the end."""
    found = []

    def tap(name, call, *arguments):
        result = None if skipped(name, arguments) else call(*arguments)
        if name not in READS and name != "close":
            found.append(Moment(name, disk.after_kill(), allowed()))
        return result

    with mounted(disk, tap):
        act()
    return [*found, Moment("end", disk.after_kill(), allowed())]


def outcomes(timeline, subsets):
    """Each distinct disk that a cut can leave. Those that differ only in temporary files count as one."""
    rng, seen = random.Random(0), set()
    for moment in timeline:
        for disk in power_cuts(moment.disk, rng, subsets):
            files = frozenset(item for item in disk.tree().items() if not item[0].endswith(".tmp"))
            if (files, moment.allowed) not in seen:
                seen.add((files, moment.allowed))
                yield disk, moment.allowed


def assert_recovers(disk, allowed):
    with mounted(disk):
        job = Job(STORE, allowed).open()
        kept = kept_ticks(STORE)
        assert kept in allowed
        job.allowed = (kept,)
        job.restore().save()
        assert kept_ticks(STORE) in job.allowed
    assert not [path for path in disk.tree() if path.endswith(".tmp") and "/id/" not in path]
    return kept


def store_with(saves):
    disk, job = Disk(), Job(STORE)
    if saves:
        with mounted(disk):
            job.open().restore().save(saves)
    return disk, job


# Saves beforehand, what the job then does, and the checkpoints that its cuts must end up with.
SCENES = {
    "new store": (0, lambda job: job.open().restore().save(), {(), (0,)}),
    "old store": (2, lambda job: job.open().restore(), {(1,)}),
    "unchanged state": (1, lambda job: job.save(), {(0,), (1,)}),
    "retention": (4, lambda job: job.save(), {(1, 3), (3, 4)}),
    "going back": (4, lambda job: job.open().go_back().save(), {(1, 3), (3, 1), (1, 2)}),
}


def timeline_of(scene, **options):
    saves, act, _ = SCENES[scene]
    disk, job = store_with(saves)
    return moments(disk, lambda: act(job), lambda: job.allowed, **options)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("scene", SCENES)
def test_a_power_cut_leaves_the_last_save_or_the_one_under_way(scene, rounds):
    timeline = timeline_of(scene)
    found = Counter(assert_recovers(*outcome) for outcome in outcomes(timeline, rounds(0, 50)))
    assert set(found) == SCENES[scene][2]
    print(f"{scene}: {len(timeline)} moments, {found.total()} distinct disks")


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(1_200)
@pytest.mark.parametrize("scene", SCENES)
def test_a_kill_then_a_restart_then_a_power_cut(scene, rounds):
    """The restart sees names that the killed writer never synced, and must not build on them."""
    calls = rounds({"link"}, {"link", "rename", "unlink", "mkdir"})
    kills = [moment for moment in timeline_of(scene) if moment.call in calls]
    assert any(kill.disk.unsynced_changes() for kill in kills)
    found = Counter(
        assert_recovers(*outcome)
        for kill in kills
        for outcome in outcomes(restarted(kill, saves=rounds(0, 1)), rounds(0, 3))
    )
    assert set(found) & SCENES[scene][2]
    print(f"{scene}: {len(kills)} kills, {found.total()} distinct disks")


def test_folders_that_a_killed_writer_made_are_synced_by_the_next():
    kills = [moment for moment in timeline_of("new store") if moment.call == "mkdir"]
    assert kills
    for kill in kills:
        end = restarted(kill, saves=1)[-1]
        assert assert_recovers(next(power_cuts(end.disk, random.Random(0), 0)), end.allowed) == (0,)


def restarted(kill, saves):
    job = Job(STORE, kill.allowed)
    return moments(kill.disk, lambda: job.open().restore().save(saves), lambda: job.allowed)


def test_every_receipt_of_a_bare_capture_survives_a_power_cut():
    receipts = []

    def act():
        capture = Capture(open_sink(STORE), SERIAL)
        for tick in range(3):
            advance(capture, tick)
            receipts.append(capture.cut())

    counts = set()
    for disk, count in outcomes(moments(Disk(), act, lambda: len(receipts)), 4):
        counts.add(count)
        with mounted(disk):
            sink = open_sink(STORE)
            for tick, receipt in enumerate(receipts[:count]):
                assert_calls(restore(sink, receipt, clock=ManualClock()), tick)
            stored = sink.keys()
            assert [sink.get(key).key for key in stored] == stored
            capture = Capture(sink)
            advance(capture, 9)
            assert_calls(restore(sink, capture.cut()), 9)
    assert counts == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", ["File", "Directory"])
def test_the_model_notices_a_missing_sync(kind):
    disk, job = store_with(1)

    def skipped(name, arguments):
        return name == "fsync" and type(disk.nodes[disk.descriptors[arguments[0]]]).__name__ == kind

    timeline = moments(disk, job.save, lambda: job.allowed, skipped)
    with pytest.raises((AssertionError, ValueError), match=r"damaged|\(0,\) in"):
        for outcome in outcomes(timeline[-1:], 0):
            assert_recovers(*outcome)
