"""Faults that other RL systems have met, on a real directory."""

import ctypes
import errno
import os
from contextlib import contextmanager

import pytest
from system_calls import READS, mounted
from toy_job import SERIAL, Job, advance, assert_calls, kept_ticks, lengths

from rl_checkpoint import Capture, SaveError, StorageError, open_sink, restore, sweep
from rl_checkpoint.testing import ManualClock

_CAPABILITY_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1


@contextmanager
def bound_by_permissions():
    """Root ignores file modes, unless this thread (and so those that it starts) drops that privilege."""
    if os.geteuid():
        yield
        return
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~(1 << _CAP_DAC_OVERRIDE)
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0


@contextmanager
def unwritable(*folders):
    for folder in folders:
        folder.chmod(0o555)
    try:
        with bound_by_permissions():
            with pytest.raises(PermissionError):
                (folders[0] / "probe").touch()
            yield
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_an_unwritable_folder_shows_in_the_receipt_and_the_next_cut_works(tmp_path):
    sink = open_sink(tmp_path)
    capture = Capture(sink)
    advance(capture, 0)
    capture.cut()
    advance(capture, 1)
    with unwritable(tmp_path):
        receipt = capture.cut(timeout=30)
    assert "Permission denied" in receipt.error
    assert {call_id: (ack.status, ack.reason, ack.tokens) for call_id, ack in receipt.acks.items()} == {
        "slow0": ("behind", "sink_error", 3),
        "c1": ("behind", "sink_error", 4),
        "c2": ("failed", "sink_error", 0),
    }
    assert_calls(restore(sink, capture.cut()), 1)


@pytest.mark.parametrize("folder", ["batches", "state", "manifests"])
def test_an_unwritable_store_fails_the_save_and_the_next_one_works(tmp_path, folder):
    job = Job(tmp_path).open().restore().save(2)
    with unwritable(tmp_path / folder), pytest.raises((SaveError, StorageError), match="Permission denied"):
        job.save()
    assert kept_ticks(tmp_path) == (1,)
    job.save()
    assert kept_ticks(tmp_path) == (1, 2)


def test_a_reader_only_reads(tmp_path):
    Job(tmp_path).open().restore().save(3)
    (tmp_path / "manifests" / ".000000000001.0a.tmp").touch()
    calls = set()

    def tap(name, act, *arguments):
        calls.add(name)
        return act(*arguments)

    def snapshot():
        return {path: path.stat().st_ctime_ns for path in (tmp_path, *tmp_path.rglob("*"))}

    before = snapshot()
    with mounted(tap=tap):
        assert kept_ticks(tmp_path) == (1, 2)
    assert "read" in calls and calls <= READS
    assert snapshot() == before
    with unwritable(tmp_path, *tmp_path.iterdir()):
        assert kept_ticks(tmp_path) == (1, 2)


def cut_of(sink, shift):
    """A new capture's receipt for one call. Only the tokens depend on `shift`."""
    capture = Capture(sink, SERIAL)
    capture.begin("call", [1])
    capture.append("call", [shift, shift + 1], [0.0, 0.0])
    return capture.cut()


def test_a_receipt_of_deleted_data_never_gives_what_was_written_meanwhile(tmp_path):
    sink = open_sink(tmp_path)
    old, deleted = cut_of(sink, 10), []
    assert restore(sink, old).prefixes["call"].token_ids.tolist() == [10, 11]

    def tap(name, act, *arguments):
        if name == "writev":
            deleted.extend(sink.keys())
            sink.delete(deleted)
        return act(*arguments)

    with mounted(tap=tap):
        new = cut_of(sink, 20)
    assert restore(sink, new).prefixes["call"].token_ids.tolist() == [20, 21]
    (old_key,), (new_key,) = deleted, sink.keys()
    found = restore(sink, old, clock=ManualClock())
    assert not found.prefixes and f"{old_key} is missing" in found.problems["call"]
    (tmp_path / new_key).rename(tmp_path / old_key)  # As if the slot had been handed out again.
    found = restore(sink, old, clock=ManualClock())
    assert not found.prefixes and "not the batch that was written" in found.problems["call"]


def test_a_swept_receipt_names_its_calls_when_their_ids_are_in_use_again(tmp_path):
    sink = open_sink(tmp_path)
    captures = [Capture(sink), Capture(sink)]
    for capture in captures:
        advance(capture, 0)
    old, new = (capture.cut() for capture in captures)
    assert sweep(sink, [new], others=True)
    found = restore(sink, old, clock=ManualClock())
    assert not found.prefixes and found.problems.keys() == lengths(0, 4).keys()
    assert_calls(restore(sink, new), 0)


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO], ids=["the client resends", "the call fails"])
def test_a_commit_whose_reply_is_lost_counts_once(tmp_path, code):
    linked = []

    def tap(name, act, *arguments):
        result = act(*arguments)
        if name == "link":
            linked.append(os.path.basename(arguments[1]))
            raise OSError(code, os.strerror(code))
        return result

    with mounted(tap=tap):
        job = Job(tmp_path).open().restore().save(2)
    assert list(map(int, linked)) == [1, 2, 3]  # The opening and two saves.
    assert sorted(os.listdir(tmp_path / "manifests")) == linked[1:]
    assert kept_ticks(tmp_path) == (1,)
    job.save()
    assert kept_ticks(tmp_path) == (1, 2)
