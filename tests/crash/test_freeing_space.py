"""Garbage goes when the disk is full, when deleting is slow, and when some of it cannot be deleted."""

import errno
import itertools
import os
import threading
from contextlib import suppress

import pytest
from model_disk import failure
from system_calls import mounted
from waiting import STUCK_TIMEOUT, returns, until
from workload import grow, kept

from rl_checkpoint import Checkpointer, SaveConfig, StorageError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cli.main import main
from rl_checkpoint.testing import FaultySink, ManualClock

BLOCK = 4_096


class SmallDisk:
    """A tap under which the files in a real folder share a number of blocks."""

    def __init__(self, folder):
        self._folder, self._lock = folder, threading.Lock()
        self.blocks, self.refusals = 10**6, 0

    def used(self):
        sizes = {}
        for folder, _, names in os.walk(self._folder):
            for name in names:
                with suppress(FileNotFoundError):
                    found = os.stat(f"{folder}/{name}")
                    sizes[found.st_ino] = found.st_size
        return sum(-(-size // BLOCK) for size in sizes.values())

    def leave(self, blocks):
        self.blocks = self.used() + blocks

    def __call__(self, name, act, *arguments):
        if name != "writev":
            return act(*arguments)
        with self._lock:
            if self.used() + -(-sum(map(len, arguments[1])) // BLOCK) > self.blocks:
                self.refusals += 1
                raise failure(errno.ENOSPC, None)
            return act(*arguments)


@pytest.fixture
def disk(tmp_path):
    disk = SmallDisk(tmp_path)
    with mounted(tap=disk):
        yield disk


def opened(store, **options):
    run = Checkpointer(store, keep=1, clock=options.pop("clock", ManualClock()), **options)
    capture = run.capture("w")
    run.restore([capture])
    return run, capture


def fill_with_released_calls(run, capture, disk, flush):
    """One save, then calls that are written and released until no block is left."""
    grow(capture, "a", 5)
    run.save(1, [capture])
    wait_for_sweep(run)
    disk.leave(12)
    for number in itertools.count():
        grow(capture, str(number), 1)
        flush()
        capture.release(str(number))
        if disk.refusals:
            break
    assert disk.used() == disk.blocks


def save_whole(run, step, capture, **options):
    assert not run.save(step, [capture], **options).behind


def test_a_disk_with_room_for_two_checkpoints_takes_saves_back_to_back(tmp_path, disk):
    def tap(name, act, *arguments):
        if name == "unlink" and ".tmp" not in arguments[0]:  # No sweep gets ahead of the next save.
            until(lambda: disk.refusals > refusals or step == 11)
        return disk(name, act, *arguments)

    run, capture = opened(tmp_path)
    disk.leave(2 * 21 + 10)
    with mounted(tap=tap), run:
        for step in range(12):
            refusals = disk.refusals
            grow(capture, str(step), 10_000)
            save_whole(run, step, capture)
            capture.release(str(step))
    assert disk.refusals and kept(tmp_path) == {11: {"11": 10_000}}


@pytest.mark.parametrize("streams", [False, True], ids=["cuts", "streaming"])
@pytest.mark.parametrize("calls", [None, ["a", "b"]], ids=["without calls", "with calls"])
def test_saves_go_on_after_released_calls_have_filled_the_disk(tmp_path, disk, streams, calls):
    def stream():
        until(lambda: disk.refusals or not capture.metrics()["unsaved_tokens"], lambda: clock.advance(0.1))

    clock = ManualClock()
    run, capture = opened(tmp_path, config=SaveConfig(stream_every=1 if streams else None), clock=clock)
    with run:
        fill_with_released_calls(run, capture, disk, stream if streams else capture.cut)
        grow(capture, "a", 1), grow(capture, "b", 1)
        save_whole(run, 2, capture, calls=calls)
    assert kept(tmp_path) == {2: {"a": 6, "b": 1}}


def test_a_job_restarts_on_the_disk_that_its_last_run_filled_again_and_again(tmp_path, disk):
    for restart in range(1, 4):
        run, capture = opened(tmp_path)
        with run:
            disk.refusals = 0
            fill_with_released_calls(run, capture, disk, capture.cut)
        assert kept(tmp_path) == {1: {"a": 5 * restart}}


def test_a_full_store_can_be_opened_and_collected(tmp_path, disk):
    run, capture = opened(tmp_path)
    with run:
        fill_with_released_calls(run, capture, disk, capture.cut)
    Checkpointer(tmp_path).close()
    assert main(["gc", str(tmp_path), "--delete"]) == 0
    assert len(os.listdir(tmp_path / "batches")) == 1 and kept(tmp_path) == {1: {"a": 5}}


@pytest.mark.parametrize("restarts", [False, True], ids=["same job", "next job"])
def test_saves_that_fail_half_way_do_not_use_up_the_space_that_comes_back(tmp_path, disk, restarts):
    state = {name: name * 20 * BLOCK for name in "xyz"}
    run, capture = opened(tmp_path)
    grow(capture, "a", 5)
    run.save(1, [capture], state=state)
    wait_for_sweep(run)
    disk.leave(50)  # For two entries of the three.
    for _ in range(3):
        with pytest.raises(StorageError, match="No space"):
            run.save(2, [capture], state=state)
    disk.blocks += 20
    if restarts:
        run.close()
        run, capture = opened(tmp_path)
    with run:
        for step in (2, 3, 4):
            save_whole(run, step, capture, state=state)
    assert kept(tmp_path) == {4: {"a": 5}}


def test_the_sweep_of_a_failed_save_spares_what_live_and_silent_captures_need(tmp_path, disk):
    run, capture = opened(tmp_path)
    with run:
        silent = run.capture_spec("silent").open()
        grow(capture, "a", 5)
        run.save(1, [capture, silent])
        grow(capture, "a", 1), grow(capture, "left out", 2), grow(silent, "b", 3)
        capture.cut(), silent.cut(), silent.close()
        wait_for_sweep(run)
        disk.leave(0)
        for _ in range(2):
            with pytest.raises(StorageError):
                run.save(2, [capture, silent], calls=["a"], state={"model": "x" * 2**22})
        assert disk.refusals and kept(tmp_path) == {1: {"a": 5}}
        disk.leave(100)
        run.save(2, [capture, silent], calls=["a", "left out", "b"])
    assert kept(tmp_path) == {2: {"a": 6, "left out": 2, "b": 3}}


def churn(run, capture, step, calls=1, **options):
    """Each call is in a batch of its own, and is garbage after the next such save."""
    for call_id in capture.calls():
        capture.release(call_id)
    for number in range(calls):
        grow(capture, f"{step}/{number}", 1)
    return returns(run.save, step, [capture], **options)


class StuckDeletes:
    """A tap that holds each deletion of a stored file in one folder, until the gate is opened."""

    def __init__(self, folder):
        self._folder, self.gate, self.held = str(folder), threading.Event(), []

    def __call__(self, name, act, *arguments):
        if name == "unlink" and arguments[0].startswith(self._folder) and "/." not in arguments[0]:
            self.held.append(arguments[0])
            self.gate.wait(2 * STUCK_TIMEOUT)
        return act(*arguments)


@pytest.mark.parametrize("folder", ["batches", "state", "manifests"])
def test_no_save_waits_for_a_sweep_and_none_is_forgotten(tmp_path, folder):
    stuck = StuckDeletes(tmp_path / folder)
    with mounted(tap=stuck), Checkpointer(tmp_path, keep=1) as run:
        capture = run.capture("w")
        try:
            for step in range(8):
                churn(run, capture, step, state={"step": step}, timeout=None)
                if step == 3:
                    until(lambda: stuck.held)
        finally:
            stuck.gate.set()
    assert kept(tmp_path) == {7: {"7/0": 1}}
    assert [len(os.listdir(tmp_path / name)) for name in ("batches", "state")] == [1, 1]
    assert len(os.listdir(tmp_path / "manifests")) <= 2


@pytest.mark.parametrize("method", ["keys", "delete"])
def test_no_save_waits_for_the_sweep_of_an_outside_sink(tmp_path, method):
    sink = FaultySink(open_sink(tmp_path / "sink"))
    with Checkpointer(tmp_path / "store", sink=sink, keep=1) as run:
        capture = run.capture("w")
        churn(run, capture, 0)
        wait_for_sweep(run)
        sink.inject("land_late", on=method)
        try:
            for step in range(1, 5):
                churn(run, capture, step, timeout=None)
                sink.wait_until_blocked()
        finally:
            sink.release()
    assert len(sink.keys()) == 1 and kept(tmp_path / "store", sink=sink) == {4: {"4/0": 1}}


def test_a_sweep_deletes_many_files_at_once_as_many_captures_create_them(tmp_path):
    stuck = StuckDeletes(tmp_path / "batches")
    with mounted(tap=stuck), Checkpointer(tmp_path, keep=1, config=SaveConfig(batch_size=1)) as run:
        capture = run.capture("w")
        try:
            churn(run, capture, 1, calls=100)
            churn(run, capture, 2, timeout=0, calls=0)
            until(lambda: len(stuck.held) >= 4)
        finally:
            stuck.gate.set()
    assert not os.listdir(tmp_path / "batches")


@pytest.mark.parametrize("folder", ["state", "batches", "manifests"])
def test_a_file_that_cannot_be_deleted_keeps_no_other(tmp_path, caplog, folder):
    def tap(name, act, *arguments):
        if name == "unlink" and arguments[0] in immortal:
            met.append(arguments[0])
            raise failure(errno.EPERM, arguments[0])
        if name == "listdir":
            return sorted(act(*arguments), key=lambda entry: f"{arguments[0]}/{entry}" not in immortal)
        return act(*arguments)

    immortal, met = [], []
    with mounted(tap=tap), Checkpointer(tmp_path, keep=1, config=SaveConfig(batch_size=1)) as run:
        capture = run.capture("w")
        for step in range(5):
            churn(run, capture, step, calls=20, state={"x": step, "y": step})
            wait_for_sweep(run)
            immortal[:] = immortal or [str(min((tmp_path / folder).iterdir()))]
    most = {"state": 2, "batches": 20, "manifests": 2}
    most[folder] += 1
    assert met and all(len(os.listdir(tmp_path / name)) <= count for name, count in most.items())
    assert immortal[0] in caplog.text and len(kept(tmp_path)[4]) == 20


def test_a_folder_named_like_a_state_file_stops_neither_the_sweep_nor_gc(tmp_path):
    with Checkpointer(tmp_path, keep=1) as run:
        (tmp_path / "state/1-abc").mkdir()
        capture = run.capture("w")
        for step in range(3):
            churn(run, capture, step)
        wait_for_sweep(run)
        assert len(os.listdir(tmp_path / "batches")) == 1
        grow(capture, "unsaved", 1)
        capture.cut()
    Checkpointer(tmp_path).close()
    main(["gc", str(tmp_path), "--delete"])
    assert len(os.listdir(tmp_path / "batches")) == 1 and kept(tmp_path) == {2: {"2/0": 1}}


@pytest.mark.parametrize("method", ["keys", "delete"])
def test_a_sink_that_cannot_be_swept_keeps_nothing_in_the_store(tmp_path, method):
    sink = FaultySink()
    sink.inject("raise_before", on=method, repeat=True)
    with Checkpointer(tmp_path, sink=sink, keep=1) as run:
        capture = run.capture("w")
        for step in range(4):
            churn(run, capture, step, state={"step": step})
        wait_for_sweep(run)
        assert sink.fired and [len(os.listdir(tmp_path / name)) for name in ("batches", "state")] == [1, 1]
        sink.inject(on=method)
        churn(run, capture, 4)
    assert len(sink.keys()) == 1
