import pytest
from workload import grow, kept, lengths

from rl_checkpoint import Checkpointer, SaveConfig, SaveError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.testing import FaultySink, ManualClock


def files(store, folder):
    return sorted(path.name for path in (store / folder).iterdir())


def replace_calls(capture, call_id, count):
    for old in capture.calls():
        capture.release(old)
    grow(capture, call_id, count)


def test_keep_counts_distinct_steps_and_keeps_the_newest_save_of_each(tmp_path):
    with Checkpointer(tmp_path, keep=2) as run:
        capture = run.capture("w")
        for step in (1, 1, 2, 2, 2, 3, 3, 3):
            grow(capture, "a", 1)
            run.save(step, [capture])
    assert kept(tmp_path) == {2: {"a": 5}, 3: {"a": 8}}


def test_what_no_kept_step_needs_is_deleted(tmp_path):
    for restart in range(3):
        with Checkpointer(tmp_path, keep=2) as run:
            capture = run.capture("w")
            run.restore([capture])
            for step in range(5 * restart, 5 * restart + 5):
                replace_calls(capture, str(step), 3)
                run.save(step, [capture], state={"cursor": step})
    assert [len(files(tmp_path, folder)) for folder in ("batches", "state", "manifests")] == [2, 2, 2]
    assert kept(tmp_path) == {13: {"13": 3}, 14: {"14": 3}}


def test_an_older_step_becomes_the_newest(tmp_path):
    with Checkpointer(tmp_path, keep=3) as run:
        capture = run.capture("w")
        for step in (1, 2, 3):
            grow(capture, "a", 1)
            run.save(step, [capture], state={"cursor": step})
    with Checkpointer(tmp_path, keep=3) as run:
        with pytest.raises(ValueError, match=r"step 9 .*1, 2, 3"):
            run.restore([run.capture("w")], step=9)
        assert run.restore([run.capture("w")], step=1).state == {"cursor": 1}
    with Checkpointer(tmp_path, keep=3) as run:
        capture = run.capture("w")
        last = run.restore([capture])
        assert (last.step, last.state, lengths(last.prefixes)) == (1, {"cursor": 1}, {"a": 1})
        grow(capture, "a", 10)
        run.save(2, [capture])
    assert list(kept(tmp_path).items()) == [(3, {"a": 3}), (1, {"a": 1}), (2, {"a": 11})]


def test_a_capture_that_is_left_out_of_saves_keeps_its_batches(tmp_path):
    with Checkpointer(tmp_path, keep=1) as run:
        busy, idle = run.capture("busy"), run.capture_spec("idle").open()
        grow(idle, "saved once", 2)
        run.save(1, [busy, idle])
        grow(idle, "only cut", 3)
        assert idle.cut().complete
        for step in (2, 3):
            replace_calls(busy, "a", step)
            run.save(step, [busy])
        run.save(4, [busy, idle])
    assert kept(tmp_path) == {4: {"a": 3, "saved once": 2, "only cut": 3}}


def test_a_call_outside_the_inventory_keeps_its_batches(tmp_path):
    with Checkpointer(tmp_path, keep=1, config=SaveConfig(batch_size=1)) as run:
        capture = run.capture("w")
        grow(capture, "a", 1), grow(capture, "b", 2)
        run.save(1, [capture], calls=["a"])
        run.save(2, [capture])
    assert kept(tmp_path) == {2: {"a": 1, "b": 2}}


def test_a_batch_that_lands_between_the_cut_and_the_sweep_stays(tmp_path):
    class Racing(FaultySink):
        def keys(self):
            if len(self.puts) == 1:
                grow(capture, "a", 1)
                assert capture.cut().complete
            return super().keys()

    sink = Racing(open_sink(tmp_path / "sink"))
    with Checkpointer(tmp_path / "store", keep=1, sink=sink) as run:
        capture = run.capture("w")
        grow(capture, "a", 1)
        run.save(1, [capture])
        wait_for_sweep(run)
        assert len(sink.puts) == 2
        run.save(2, [capture])
    assert kept(tmp_path / "store", sink=sink) == {2: {"a": 2}}


def test_a_put_that_lands_late_is_swept(tmp_path):
    clock = ManualClock()
    sink = FaultySink(open_sink(tmp_path / "sink"), clock=clock)
    with Checkpointer(tmp_path / "store", sink=sink, clock=clock) as run:
        capture = run.capture("w")
        grow(capture, "a", 2)
        sink.inject("land_late")
        with pytest.raises(SaveError):
            run.save(1, [capture])
        run.save(1, [capture])
        wait_for_sweep(run)
        sink.release()
        assert sink.fired == ["land_late"] and len(sink.keys()) == 2
        run.save(1, [capture])
    assert sink.keys() == [sink.puts[1].key]
    assert kept(tmp_path / "store", sink=sink) == {1: {"a": 2}}


def test_runs_that_share_a_sink_leave_each_other_alone(tmp_path):
    sink = open_sink(tmp_path / "sink")
    for step in (1, 2, 3):
        for name in "ab":
            with Checkpointer(tmp_path / name, keep=1, sink=sink) as run:
                capture = run.capture("w")
                if run.restore([capture]):
                    capture.release(name)
                grow(capture, name, step)
                run.save(step, [capture])
    assert [kept(tmp_path / name, sink=sink) for name in "ab"] == [{3: {"a": 3}}, {3: {"b": 3}}]
    assert len(sink.keys()) == 2


def test_files_that_are_not_ours_stay(tmp_path):
    with Checkpointer(tmp_path, keep=1) as run:
        notes = [tmp_path / folder / "notes.txt" for folder in ("", "batches", "state", "manifests")]
        for path in notes:
            path.write_text("mine")
        for step in range(3):
            run.save(step, state={"cursor": step})
    assert all(path.exists() for path in notes)


def test_a_sweep_that_fails_does_not_fail_the_save(tmp_path, caplog):
    class Stubborn(FaultySink):
        refusals = 1

        def delete(self, keys):
            self.refusals -= 1
            if self.refusals == 0:
                raise PermissionError("no deleting")
            super().delete(keys)

    sink = Stubborn(open_sink(tmp_path / "sink"))
    with Checkpointer(tmp_path / "store", keep=1, sink=sink) as run:
        capture = run.capture("w")
        for step, stored in ((1, 1), (2, 2), (3, 1)):
            replace_calls(capture, "a", step)
            run.save(step, [capture])
            wait_for_sweep(run)
            assert len(sink.keys()) == stored
    assert "no deleting" in caplog.text


def test_a_sink_that_is_not_durable_is_copied_once_and_may_vanish(tmp_path):
    sink = FaultySink()
    with Checkpointer(tmp_path, sink=sink) as run:
        capture = run.capture("w")
        for step in (1, 2):
            grow(capture, "a", 2)
            run.save(step, [capture])
    assert sink.gets == [batch.key for batch in sink.puts]
    with Checkpointer(tmp_path, sink=open_sink("memory://")) as run:
        assert lengths(run.restore([run.capture("w")]).prefixes) == {"a": 4}


def test_a_batch_that_such_a_sink_loses_is_written_again(tmp_path):
    sink = FaultySink()
    with Checkpointer(tmp_path, sink=sink, clock=ManualClock()) as run:
        capture = run.capture("w")
        grow(capture, "a", 2)
        sink.inject("lose")
        with pytest.raises(SaveError, match="lost 1 batches"):
            run.save(1, [capture])
        run.save(1, [capture])
    assert sink.fired == ["lose"] and kept(tmp_path) == {1: {"a": 2}}
