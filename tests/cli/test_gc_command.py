import shutil
from pathlib import Path

import pytest
from stores import Commands, files, nth, opened, sample, saved, spoil

from rl_checkpoint import UNCHANGED, Checkpointer, StorageError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.store import garbage
from rl_checkpoint.store.leftovers import find_leftovers
from rl_checkpoint.store.manifest_log import WritableLog
from rl_checkpoint.store.reader import open_reader


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Commands(capsys)


def crashed(store, **options):
    """A job that died with a batch that no checkpoint names."""
    run, capture = opened(store, **options)
    with run:
        capture.begin("kept", [1])
        run.save(1, [capture])
        capture.begin("unsaved", [2])
        capture.cut()


def test_a_dead_job_is_collected_once_the_store_has_been_opened_again(cli, tmp_path):
    crashed("store")
    orphan = nth(tmp_path / "store/batches", -1)
    strays = [orphan.with_name(f".{orphan.name}.ab.tmp"), tmp_path / "store/state/1-abc"]
    for path in [*strays, Path("store/batches/notes.txt")]:
        path.touch()
    report = cli.json("gc", "store", "--delete")
    assert report["garbage"] == [] and str(orphan) in report["unjudged"]
    assert "open a Checkpointer" in cli("gc", "store").out
    Checkpointer("store").close()
    before = files(tmp_path)
    assert "would delete 3 files" in cli("gc", "store").out
    assert files(tmp_path) == before
    assert cli.json("gc", "store", "--delete")["unjudged"] == []
    assert before.keys() - files(tmp_path).keys() == {orphan, *strays}
    cli("verify", "store")


def test_an_outside_sink_loses_only_this_runs_garbage(cli, tmp_path):
    for store in ("store", "neighbour"):
        crashed(store, sink=open_sink("sink"))
    Checkpointer("store").close()
    assert "--sink" in cli("gc", "store", "--delete").out
    assert len(cli.json("gc", "store", "--delete", "--sink", "sink")["garbage"]) == 1
    assert len(files("sink")) == 3
    cli("verify", "store", "--sink", "sink")


def test_a_call_that_no_checkpoint_names_keeps_its_inherited_batches(cli):
    run, capture = opened(saved("store"), keep=1)
    with run:
        run.restore([capture])
        for step in (3, 4, 5):
            run.save(step, [capture], calls=["a"])
        wait_for_sweep(run)
        assert len(cli.json("gc", "store", "--delete")["unjudged"]) == 2
        run.save(6, [capture])
    assert [row["tokens"] for row in cli.json("show", "store")["calls"]] == [2, 2]


def test_a_commit_that_raised_and_landed_leaves_unchanged_state_alone(cli, monkeypatch):
    with Checkpointer("store", keep=1) as run:
        run.save(1, state={"model": b"first"})
    commit = WritableLog.commit

    def land_and_raise(log, manifest):
        commit(log, manifest)
        raise StorageError("the reply was lost")

    with monkeypatch.context() as patch, Checkpointer("store", keep=1) as run:
        run.restore()
        patch.setattr(WritableLog, "commit", land_and_raise)
        for step in (2, 3, 4):
            with pytest.raises(StorageError, match="reply was lost"):
                run.save(step, state={"model": b"later"})
        patch.undo()
        Path("store/state/1-abc").touch()
        report = cli.json("gc", "store", "--delete")
        assert not report["garbage"] and "1-abc" in [Path(path).name for path in report["unjudged"]]
        run.save(5, state={"model": UNCHANGED})
    cli("verify", "store")


def test_gc_before_each_commit_and_a_stalled_one_harm_nothing(cli, monkeypatch):
    crashed("store")
    saved("store", steps=3)
    commit, plans = WritableLog.commit, []

    def collect_first(log, manifest):
        plans.append(find_leftovers(reader := open_reader("store")))
        for pile in (pile for plan in plans for pile in plan.garbage):
            garbage.delete(pile, reader.deadline)
        return commit(log, manifest)

    monkeypatch.setattr(WritableLog, "commit", collect_first)
    for older in (1, 4):
        run, capture = opened("store")
        with run:
            assert not run.restore([capture], step=older).problems
            for step in (4, 5):
                capture.append("a", [7], [-1.0])
                run.save(step, [capture], state={"model": b"weights"})
                cli("verify", "store")
    assert len(plans) == 6
    assert [row["tokens"] for row in cli.json("show", "store")["calls"]] == [4, 1]


@pytest.mark.parametrize(("manifest", "status"), [("000000000004", 1), ("000000000002", 0)])
def test_a_damaged_manifest_stops_all_deleting(cli, tmp_path, manifest, status):
    store = sample(tmp_path)
    Checkpointer(store).close()
    shutil.copy(nth(store / "state", 0), store / "state/1-abc")
    spoil(store / "manifests" / manifest)
    before = files(store)
    assert manifest in "".join(cli("gc", store, "--delete", status=status))
    assert files(store) == before
