"""When the process has no thread left, or a task has failed, everyone who waits gets the error."""

import _thread
import asyncio
import contextlib
import errno
import gc
import threading
import weakref

import pytest
from waiting import until

from rl_checkpoint import Capture, Checkpointer, CheckpointError, SaveConfig, StorageError, open_sink
from rl_checkpoint.cluster import channel
from rl_checkpoint.jobs.saver import Saver
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn, spawn_future, spawn_or_raise, wait_all
from rl_checkpoint.sinks.objects import PART_BYTES, StreamingUpload
from rl_checkpoint.site.schedulers import TimeLimit

pytestmark = pytest.mark.timeout(30)
NO_THREAD = "can't start new thread"


@pytest.fixture
def refuse_threads(monkeypatch):
    """Yields a function that stops threads from starting. The test fails unless a start was refused."""
    refused = []

    def refuse(*_):
        refused.append(True)
        raise RuntimeError(NO_THREAD)

    yield lambda owner=threading.Thread, name="start": monkeypatch.setattr(owner, name, refuse)
    assert refused


@pytest.mark.parametrize("starter", [(threading.Thread, "start"), (_thread, "start_new_thread")])
@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda: spawn(int).result(), id="spawn"),
        pytest.param(lambda: spawn_future(int).result(), id="spawn_future"),
        pytest.param(lambda: spawn_or_raise(int), id="spawn_or_raise"),
        pytest.param(lambda: Capture(open_sink("memory://")).cut(), id="cut"),
        pytest.param(lambda: asyncio.run(Capture(open_sink("memory://")).acut()), id="acut"),
        pytest.param(lambda: Capture(open_sink("memory://"), SaveConfig(stream_every=1)), id="streaming"),
        pytest.param(lambda: Checkpointer("memory://"), id="store"),
        pytest.param(lambda: Saver(int, 1).__enter__(), id="saver"),
        pytest.param(lambda: StreamingUpload(list).take(memoryview(bytes(PART_BYTES + 1))), id="upload"),
        pytest.param(lambda: TimeLimit("flux"), id="time limit"),
    ],
)
def test_no_thread_is_an_error_and_not_a_hang(refuse_threads, starter, wait):
    refuse_threads(*starter)
    with pytest.raises(RuntimeError, match=NO_THREAD):
        wait()


def test_a_worker_with_no_thread_hangs_up_on_the_driver(refuse_threads):
    address = channel.serve("127.0.0.1", channel.ChannelReply)
    refuse_threads()
    with pytest.raises(ConnectionError):
        channel.ask(address, "question", 20, Deadline(Clock()))


def fail(error):
    raise error


@pytest.mark.parametrize("start", [spawn, spawn_or_raise])
def test_a_failed_task_raises_each_time_it_is_asked(start):
    error = StorageError(errno.ENOSPC, "full", "a file")
    task = start(fail, error)
    with pytest.raises(StorageError) as first:
        wait_all(task)
    assert first.value is error
    for _ in range(2):
        with pytest.raises(StorageError) as again:
            task.result()
        assert (again.value.errno, str(again.value)) == (errno.ENOSPC, str(error))


def test_an_error_that_cannot_be_copied_is_still_named():
    class OddError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    task = spawn(fail, OddError(code=7))
    with pytest.raises(OddError):
        task.result()
    with pytest.raises(CheckpointError, match="OddError: code 7"):
        task.result()


def test_a_failed_task_that_was_asked_twice_is_in_no_cycle():
    def ask_twice():
        task = spawn(lambda: 1 / 0)
        for _ in range(2):
            with contextlib.suppress(ZeroDivisionError):
                task.result()
        assert task.failed
        return weakref.ref(task)

    gc.disable()
    try:
        task = ask_twice()
        until(lambda: task() is None)
    finally:
        gc.enable()
