import pytest
import torch
from workload import grow, kept, lengths

from rl_checkpoint import UNCHANGED, Checkpointer, SaveConfig, SaveError, StorageError, open_sink
from rl_checkpoint.checkpoint import handover
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.testing import FaultySink, ManualClock


@pytest.fixture
def run(tmp_path):
    with Checkpointer(tmp_path, clock=ManualClock()) as run:
        yield run


def test_survivors_get_all_that_was_durable_and_the_dead_count_no_more(run, tmp_path):
    survivor, dead = run.capture("survivor"), run.capture_spec("dead").open()
    grow(dead, "saved", 2)
    run.save(1, [survivor, dead])
    grow(dead, "saved", 2), grow(dead, "streamed", 3)
    dead.cut()
    grow(dead, "saved", 9), grow(dead, "unsaved", 1)
    moved = run.recover("dead", [survivor], calls=dead.calls())
    assert (lengths(moved.prefixes), list(moved.problems)) == ({"saved": 4, "streamed": 3}, ["unsaved"])
    run.save(2, [survivor, dead])
    assert kept(tmp_path)[2] == {"saved": 4, "streamed": 3}


def test_a_capture_that_never_wrote_is_retired_too_and_its_replacement_is_not(run, tmp_path):
    spec = run.capture_spec("w")
    survivor, cut_off = run.capture("survivor"), spec.open()
    grow(cut_off, "a", 5)
    assert list(run.recover("w", [survivor], calls=["a"]).problems) == ["a"]
    replacement = spec.open()
    grow(replacement, "a", 1)
    run.save(1, [survivor, cut_off, replacement])
    assert kept(tmp_path) == {1: {"a": 1}}


def test_a_replacement_that_is_already_at_work_is_spared(run, tmp_path):
    spec = run.capture_spec("w")
    survivor, dead, replacement = run.capture("survivor"), spec.open(), spec.open()
    for capture, call_id in ((dead, "old"), (replacement, "new")):
        grow(capture, call_id, 2)
        capture.cut()
    run.recover("w", [survivor], calls=["old"])
    run.save(1, [survivor, replacement])
    assert kept(tmp_path) == {1: {"old": 2, "new": 2}}


def test_a_retired_capture_with_other_calls_never_drops_them_silently(run):
    survivor, retired = run.capture("survivor"), run.capture("w")
    grow(retired, "old", 1), grow(retired, "forgotten", 1)
    retired.cut()
    run.recover("w", [survivor], calls=["old"])
    with pytest.raises(SaveError, match=r"retired.*'forgotten'"):
        run.save(1, [survivor, retired])
    assert list(run.save(1, [survivor, retired], calls=["old", "forgotten"]).problems) == ["forgotten"]


def test_a_closed_capture_can_be_recovered_after_a_save_without_it(run):
    survivor, closed = run.capture("survivor"), run.capture("w")
    grow(closed, "a", 4)
    closed.cut(), closed.close()
    run.save(1, [survivor])
    assert lengths(run.recover("w", [survivor], calls=["a"]).prefixes) == {"a": 4}


@pytest.mark.parametrize(
    "let_go",
    [lambda run, capture: capture.close(), lambda run, capture: run.recover(capture.name, [], calls=[])],
)
def test_captures_that_are_let_go_leave_nothing_behind(run, tmp_path, let_go):
    for step in range(12):
        capture = run.capture(str(step))
        grow(capture, "a", 1)
        run.save(step, [capture])
        let_go(run, capture)
    wait_for_sweep(run)
    assert len(list((tmp_path / "batches").iterdir())) <= 4


def test_tokens_of_a_history_that_was_rolled_back_are_never_recovered(tmp_path):
    clock, sink = ManualClock(), FaultySink(open_sink(tmp_path / "sink"))
    with Checkpointer(tmp_path / "store", sink=sink, config=SaveConfig(stream_every=1), clock=clock) as run:
        capture = run.capture("w")
        grow(capture, "a", 2)
        run.save(1, [capture])
        capture.append("a", [666], [0.0], policy_version=2)
        sink.inject("land_late")
        clock.advance(1)
        sink.wait_until_blocked()
        capture.release("a")
        run.restore([capture], step=1)
        sink.release()
        assert lengths(run.recover("w", [run.capture("survivor")], calls=["a"]).prefixes) == {"a": 2}


def test_a_worker_and_a_memory_sink_that_die_together_go_back_to_the_checkpoint(tmp_path):
    sink = open_sink("memory://")
    with Checkpointer(tmp_path, sink=sink, clock=ManualClock()) as run:
        dead = run.capture("w")
        grow(dead, "a", 3)
        run.save(1, [dead])
        sink.delete(sink.keys())
        assert lengths(run.recover("w", [run.capture("survivor")], calls=["a"]).prefixes) == {"a": 3}


def test_a_silent_capture_whose_batch_is_lost_does_not_block_saves(tmp_path):
    sink = FaultySink()
    with Checkpointer(tmp_path, sink=sink, clock=ManualClock()) as run:
        capture = run.capture("w")
        grow(capture, "a", 3)
        run.save(1, [capture])
        grow(capture, "a", 1), grow(capture, "b", 1)
        sink.inject("lose")
        with pytest.raises(SaveError):
            run.save(2, [capture])
        capture.close()
        assert run.save(2, [capture], calls=["a", "b"]).problems.keys() == {"a", "b"}
    last = Checkpointer(tmp_path, read_only=True).restore()
    assert (sink.fired, last.step, lengths(last.prefixes), list(last.problems)) == (
        ["lose"],
        2,
        {"a": 3},
        ["b"],
    )


def test_an_interrupted_recovery_moves_nothing_and_can_be_repeated(run, monkeypatch):
    survivor, dead = run.capture("survivor"), run.capture("w")
    grow(dead, "a", 2)
    dead.cut()
    distribute = handover.Handover.distribute

    def distribute_and_interrupt(*arguments):
        monkeypatch.undo()
        assert distribute(*arguments).assignment and survivor.calls() == ["a"]
        raise KeyboardInterrupt

    monkeypatch.setattr(handover.Handover, "distribute", distribute_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.recover("w", [survivor], calls=["a"])
    assert survivor.calls() == []
    assert lengths(run.recover("w", [survivor], calls=["a"]).prefixes) == {"a": 2}


def test_a_restore_that_fails_changes_nothing(tmp_path):
    class Unreadable(FaultySink):
        def get(self, key):
            raise ConnectionError("down")

    sink = Unreadable(open_sink(tmp_path / "sink"))
    with Checkpointer(tmp_path / "store", sink=sink) as run:
        capture = run.capture("w")
        grow(capture, "a", 1)
        for step in (1, 2):
            run.save(step, [capture], state={"model": torch.tensor(step)})
        with pytest.raises(StorageError):
            run.restore([run.capture("other")], step=1)
        assert run.steps() == [1, 2]
        run.save(3, state={"model": UNCHANGED})
        assert run.restore().state["model"] == 2
