"""A network file system that hides files from one client: for a moment, or for good."""

import errno
import posixpath

import pytest
from model_disk import Disk, failure
from system_calls import mounted
from toy_job import KEEP, Job, assert_true_prefix, kept_ticks, lengths, tick_of

from rl_checkpoint import Checkpointer, DamagedError
from rl_checkpoint.testing import ManualClock

STORE = "/runs/a"


class Hiding:
    """Hides files until the client has paused for `seconds`. The server still refuses a taken name."""

    def __init__(self, paths, ways, clock, seconds):
        self._paths, self._ways, self._clock, self._seconds = set(paths), ways, clock, seconds
        self.fired = False

    def __call__(self, name, act, *arguments):
        result = act(*arguments)
        if self._clock.now() >= self._seconds:
            return result
        if name == "listdir" and "listings" in self._ways:
            shown = [entry for entry in result if f"{arguments[0]}/{entry}" not in self._paths]
            self.fired |= shown != result
            return shown
        if name == "read" and "reads" in self._ways and arguments[0] in self._paths:
            self.fired = True
            raise failure(errno.ENOENT, arguments[0])
        return result


def store_with(saves):
    disk = Disk()
    with mounted(disk):
        Job(STORE).open().restore().save(saves)
    return disk


def files_in(disk, folder):
    return sorted(path for path in disk.tree() if posixpath.dirname(path) == f"{STORE}/{folder}")


def restore_through(disk, paths, ways, seconds, read_only):
    """The checkpoint or the error, and whether anything was hidden from the client."""
    clock = ManualClock()
    hiding = Hiding(paths, ways, clock, seconds)
    try:
        with mounted(disk, hiding), Checkpointer(STORE, keep=KEEP, read_only=read_only, clock=clock) as run:
            return run.restore([] if read_only else [run.capture("worker")]), hiding.fired
    except DamagedError as error:
        return error, hiding.fired


WAYS = pytest.mark.parametrize("ways", ["listings", "reads", "listings and reads"])
SPANS = pytest.mark.parametrize("seconds", [0.1, float("inf")], ids=["for a moment", "for good"])
CLIENTS = pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])


@WAYS
@SPANS
@CLIENTS
def test_hidden_data_is_waited_for_or_named(ways, seconds, read_only):
    start = store_with(3)
    for folder in ("state", "batches", "id"):
        disk = start.after_kill()
        found, fired = restore_through(disk, files_in(disk, folder), ways, seconds, read_only)
        is_needed = folder != "id" and "reads" in ways
        assert fired or not is_needed
        if not is_needed or seconds < 1:
            assert tick_of(found) == 2
        elif folder == "state":
            assert isinstance(found, DamagedError) and "state file is missing" in str(found)
        else:
            assert found.problems.keys() == lengths(2, 4).keys()
            for prefix in found.prefixes.values():
                assert_true_prefix(prefix)
        with mounted(disk):
            assert kept_ticks(STORE) == (1, 2)


@WAYS
@SPANS
@CLIENTS
@pytest.mark.parametrize("which", ["newest", "all"])
def test_hidden_manifests_never_mean_an_empty_start(which, ways, seconds, read_only):
    for saves in (1, 3):
        disk = store_with(saves)
        paths = files_in(disk, "manifests")[-1 if which == "newest" else 0 :]
        found, fired = restore_through(disk, paths, ways, seconds, read_only)
        assert fired
        if isinstance(found, DamagedError):
            assert seconds > 1 and "missing" in str(found)
        else:
            assert tick_of(found) == saves - 1
        with mounted(disk):
            assert kept_ticks(STORE)[-1] == saves - 1


def test_a_hidden_run_id_costs_no_checkpoint():
    disk = store_with(3)
    hiding = Hiding(files_in(disk, "id"), "listings", ManualClock(), float("inf"))
    job = Job(STORE, [(1, 2)])
    with mounted(disk, hiding):
        job.open().restore().save()
    assert hiding.fired
    with mounted(disk):
        job.open().restore().save(2)
        assert kept_ticks(STORE) == (3, 5)
