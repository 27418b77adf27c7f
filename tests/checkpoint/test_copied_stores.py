"""A store and its copy name the same batches in one outside sink."""

import shutil

import pytest
from workload import grow, kept

from rl_checkpoint import Checkpointer, open_sink
from rl_checkpoint.cli.main import main

FIRST = {1: {"a": 5}}


@pytest.fixture
def sink(tmp_path):
    return open_sink(tmp_path / "sink")


@pytest.fixture
def original(tmp_path, sink):
    with Checkpointer(tmp_path / "original", sink=sink) as run:
        capture = run.capture("w")
        grow(capture, "a", 5)
        run.save(1, [capture])
    return tmp_path / "original"


def copied(store, name="copy"):
    return shutil.copytree(store, store.with_name(name))


def move_on(store, sink, steps=(2, 3, 4)):
    """Save until the store needs nothing that it had, and say what it holds then."""
    with Checkpointer(store, sink=sink, keep=1) as run:
        capture = run.capture("w")
        assert not run.restore([capture]).problems
        for step in steps:
            for call_id in capture.calls():
                capture.release(call_id)
            grow(capture, f"{store.name}/{step}", step)
            run.save(step, [capture])
    return {steps[-1]: {f"{store.name}/{steps[-1]}": steps[-1]}}


def batches(sink):
    return [key for key in sink.keys() if not key.startswith("pin-")]  # noqa: SIM118


def test_a_copy_that_saves_leaves_the_originals_batches(original, sink):
    copy = copied(original)
    newest = move_on(copy, sink)
    assert kept(original, sink=sink) == FIRST and kept(copy, sink=sink) == newest


def test_a_copy_leaves_what_the_original_saved_after_the_copying(original, sink):
    copy = copied(original)
    with Checkpointer(original, sink=sink) as run:
        capture = run.capture("w")
        run.restore([capture])
        grow(capture, "a", 1), grow(capture, "b", 2)
        run.save(2, [capture])
    move_on(copy, sink), move_on(copy, sink, (5, 6))
    assert kept(original, sink=sink) == FIRST | {2: {"a": 6, "b": 2}}


def test_the_original_leaves_the_batches_of_a_copy_that_has_been_opened(original, sink):
    copy = copied(original)
    Checkpointer(copy, sink=sink).close()
    assert len(sink.keys()) == len(batches(sink)) + 1
    newest = move_on(original, sink)
    assert kept(copy, sink=sink) == FIRST and kept(original, sink=sink) == newest


def test_a_running_original_and_its_copy_save_in_turn(original, sink):
    with Checkpointer(original, sink=sink, keep=1) as first:
        ours = first.capture("w")
        first.restore([ours])
        copy = copied(original)
        with Checkpointer(copy, sink=sink, keep=1) as second:
            theirs = second.capture("w")
            second.restore([theirs])
            ours.release("a")
            for step in (2, 3, 4):
                grow(ours, "b", 2), grow(theirs, "a", 1)
                first.save(step, [ours]), second.save(step, [theirs])
    assert kept(original, sink=sink) == {4: {"b": 6}} and kept(copy, sink=sink) == {4: {"a": 8}}


@pytest.mark.parametrize("mover", range(3), ids=["original", "copy", "copy of the copy"])
def test_each_of_three_generations_is_safe_from_the_others(original, sink, mover):
    stores = [original]
    for name in ("copy", "copy of the copy"):
        stores.append(copied(stores[-1], name))
        with Checkpointer(stores[-1], sink=sink, keep=1) as run:
            capture = run.capture("w")
            run.restore([capture])
            grow(capture, "a", 1)
            run.save(1, [capture])
    expected = [{1: {"a": length}} for length in (5, 6, 7)]
    expected[mover] = move_on(stores[mover], sink)
    assert [kept(store, sink=sink) for store in stores] == expected


def test_a_copy_that_takes_the_originals_path_is_still_a_copy(original, sink):
    copy, aside = copied(original), original.with_name("aside")
    original.rename(aside), copy.rename(original)
    move_on(original, sink)
    assert kept(aside, sink=sink) == FIRST


@pytest.mark.parametrize("opened", [False, True], ids=["never opened", "opened"])
def test_gc_on_a_copy_leaves_the_originals_batches(original, sink, tmp_path, opened):
    Checkpointer(original, sink=sink).close(), Checkpointer(original, sink=sink).close()
    copy = copied(original)
    with Checkpointer(original, sink=sink) as run:
        capture = run.capture("w")
        run.restore([capture])
        grow(capture, "a", 1)
        run.save(2, [capture])
    for _ in range(3 * opened):
        Checkpointer(copy, sink=sink).close()
    assert main(["gc", str(copy), "--sink", str(tmp_path / "sink"), "--delete"]) == 0
    assert kept(original, sink=sink) == FIRST | {2: {"a": 6}}


def test_gc_on_the_original_leaves_the_batches_of_a_copy(original, sink, tmp_path):
    copy = copied(original)
    Checkpointer(copy, sink=sink).close()
    move_on(original, sink)
    Checkpointer(original, sink=sink).close()
    assert main(["gc", str(original), "--sink", str(tmp_path / "sink"), "--delete"]) == 0
    assert kept(copy, sink=sink) == FIRST


def test_both_still_sweep_their_own_garbage(original, sink):
    copy = copied(original)
    for steps in ((2, 3, 4), (5, 6, 7)):
        move_on(copy, sink, steps), move_on(original, sink, steps)
    assert len(batches(sink)) <= 3 and len(sink.keys()) <= len(batches(sink)) + 1


def test_a_moved_store_sweeps_as_before(original, sink):
    moved = original.rename(original.with_name("moved"))
    assert move_on(moved, sink) == kept(moved, sink=sink) and len(sink.keys()) == 1


def test_a_copy_with_batches_of_its_own_sweeps_them(tmp_path):
    with Checkpointer(tmp_path / "original") as run:
        capture = run.capture("w")
        grow(capture, "a", 5)
        run.save(1, [capture])
    copy = copied(tmp_path / "original")
    assert move_on(copy, None) == kept(copy) and len(list((copy / "batches").iterdir())) == 1
    assert kept(tmp_path / "original") == FIRST
