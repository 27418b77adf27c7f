"""A commit whose manifest is gone must not pass for one that was never made."""

import pytest
from workload import grow, kept, lengths

from rl_checkpoint import Checkpointer, DamagedError
from rl_checkpoint.cli.main import main
from rl_checkpoint.testing import ManualClock

CLIENTS = pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])


def saved_and_deleted(store, steps, deleted, keep=3):
    with Checkpointer(store, keep=keep) as run:
        capture = run.capture("w")
        for step in steps:
            grow(capture, "a", 1)
            run.save(step, [capture])
    for path in sorted((store / "manifests").iterdir())[-deleted:]:
        path.unlink()


def restored(store, read_only, step=None):
    with Checkpointer(store, read_only=read_only, clock=ManualClock()) as run:
        return run.restore([] if read_only else [run.capture("w")], step)


@CLIENTS
@pytest.mark.parametrize(("deleted", "left"), [(1, "70, 80"), (2, "70")])
def test_the_steps_that_still_restore_are_named_each_time(tmp_path, read_only, deleted, left):
    saved_and_deleted(tmp_path, (70, 80, 90), deleted)
    for _ in range(3):
        with pytest.raises(DamagedError, match=f"missing.*: {left}$"):
            restored(tmp_path, read_only)
    assert lengths(restored(tmp_path, read_only, 70).prefixes) == {"a": 1}


@CLIENTS
def test_a_store_whose_only_commit_is_gone_is_no_empty_store(tmp_path, read_only):
    saved_and_deleted(tmp_path, [70], 1)
    with pytest.raises(DamagedError, match="No step"):
        restored(tmp_path, read_only)


@CLIENTS
def test_the_commit_before_does_not_come_back_at_keep_1(tmp_path, read_only):
    saved_and_deleted(tmp_path, (70, 80, 90), 1, keep=1)
    with pytest.raises(DamagedError):
        restored(tmp_path, read_only)


def test_going_back_to_a_named_step_mends_the_store(tmp_path):
    saved_and_deleted(tmp_path, (70, 80, 90), 1)
    with pytest.raises(DamagedError):
        restored(tmp_path, False)
    restored(tmp_path, False, 80)
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        assert run.restore([capture]).step == 80
        grow(capture, "a", 5)
        run.save(90, [capture])
    assert kept(tmp_path) == {70: {"a": 1}, 80: {"a": 2}, 90: {"a": 7}}


def test_verify_reports_it_and_gc_deletes_nothing(tmp_path):
    saved_and_deleted(tmp_path, (70, 80, 90), 1)
    batches = set((tmp_path / "batches").iterdir())
    assert main(["verify", str(tmp_path)]) == 1
    Checkpointer(tmp_path, clock=ManualClock()).close()
    assert main(["gc", str(tmp_path), "--delete"]) == 1
    assert set((tmp_path / "batches").iterdir()) == batches
