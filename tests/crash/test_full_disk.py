"""A disk or quota that runs out at each write in turn."""

import errno
import itertools
import os
import random

import pytest
from model_disk import Disk, power_cuts
from system_calls import mounted
from toy_job import Job, kept_ticks

from rl_checkpoint import SaveError, StorageError

STORE = "/runs/a"


class Shortage:
    """From the nth call that can need space, `calls` such calls fail. A write first comes up short."""

    def __init__(self, code, nth, calls):
        self._code, self._failing = code, range(nth, nth + calls)
        self._count, self._writing = itertools.count(), set()
        self.fired = []

    def __call__(self, name, act, *arguments):
        creates = name == "open" and arguments[1] & os.O_CREAT
        flushes = name == "close" and arguments[0] in self._writing
        if not (creates or flushes or name in ("mkdir", "writev", "fsync", "link", "rename")):
            return act(*arguments)
        if next(self._count) in self._failing:
            self.fired.append(name)
            if flushes:
                act(*arguments)  # A close that fails still frees the descriptor.
            raise OSError(self._code, os.strerror(self._code))
        if name == "writev":
            data, first = b"".join(arguments[1]), arguments[0] not in self._writing
            self._writing.add(arguments[0])
            return act(arguments[0], [data[: len(data) // 2] if first else data])
        return act(*arguments)


def assert_stands(disk, job):
    assert not disk.descriptors
    assert not [path for path in disk.tree() if path.endswith(".tmp")]
    for state in (disk, next(power_cuts(disk, random.Random(0), 0))):
        with mounted(state):
            assert kept_ticks(STORE) in job.allowed


def old_store(saves):
    disk, job = Disk(), Job(STORE)
    with mounted(disk):
        job.open().restore().save(saves)
    return disk, job.allowed


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(
    ("code", "calls"), [(errno.EDQUOT, 1_000), (errno.ENOSPC, 1)], ids=["stays", "passes"]
)
def test_the_last_checkpoint_stands_and_the_same_step_then_commits(code, calls, rounds):
    fired, errors = set(), 0
    for saves in rounds([4], range(6)):
        start, allowed = old_store(saves)
        for nth in itertools.count():
            disk, shortage = start.after_kill(), Shortage(code, nth, calls)
            with mounted(disk):
                job = Job(STORE, allowed).open().restore()
            try:
                with mounted(disk, shortage):
                    job.save()
                assert job.saved.behind == 0
            except (StorageError, SaveError) as error:
                assert os.strerror(code) in str(error)
                assert isinstance(error, SaveError) or error.errno == code
                errors += 1
            assert_stands(disk, job)
            if job.tick < saves:
                with mounted(disk):
                    job.save()
                assert (job.tick, len(job.allowed)) == (saves, 1)
                assert_stands(disk, job)
            if not shortage.fired:
                break
            fired.add(shortage.fired[0])
    assert bool(errors) == (calls > 1)  # A save tries once more, so a shortage that passes fails none.
    assert fired == {"open", "writev", "fsync", "close", "rename", "link"}


@pytest.mark.parametrize("saves", [0, 2], ids=["new store", "old store"])
def test_opening_on_a_full_disk_raises_and_harms_nothing(saves):
    start, allowed = old_store(saves) if saves else (Disk(), [()])
    for nth in itertools.count():
        disk, shortage, job = start.after_kill(), Shortage(errno.ENOSPC, nth, 1_000), Job(STORE, allowed)
        try:
            with mounted(disk, shortage):
                job.open()
        except StorageError as error:
            assert error.errno == errno.ENOSPC
        else:
            if not shortage.fired:
                assert nth > 5
                break
            assert not saves  # Only a new store writes its reserve, and it opens without one too.
        with mounted(disk):
            job.open().restore().save()
        assert_stands(disk, job)
