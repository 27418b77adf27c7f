"""What a timeout covers when the sink hangs, and that one capture's trouble is not another's."""

import subprocess
import sys
import textwrap

import pytest
from waiting import STUCK_TIMEOUT, outcome, returns, until
from workload import grow, kept, lengths

from rl_checkpoint import Capture, Checkpointer, SaveConfig, StorageError, open_sink, restore
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.testing import FaultySink, ManualClock

METHODS = ("put", "get", "keys", "delete")


class Job:
    """Step 1 has 2 tokens of "a". Its worker then made 3 more durable, and died."""

    def __init__(self, folder, sink):
        self.clock, self.store, self.sink = ManualClock(), folder / "store", sink
        self.run = Checkpointer(self.store, sink=sink, keep=1, clock=self.clock)
        self.live, self.dead = self.run.capture("live"), self.run.capture_spec("dead").open()
        grow(self.dead, "a", 2)
        self.run.save(1, [self.live, self.dead])
        wait_for_sweep(self.run)
        grow(self.dead, "a", 3)
        self.receipt = self.dead.cut()
        self.dead.close()

    def hang(self, *methods):
        for method in METHODS:
            self.sink.inject(*["hang"] * (method in methods), on=method, repeat=True)

    def heal(self):
        self.hang()
        self.sink.release()

    def within(self, work, first, later=1.5):
        """The first operation that hangs is given `first` seconds, and each later one only `later`."""
        task, seen = spawn(work), 0

        def tick():
            nonlocal seen
            if (fired := len(self.sink.fired)) > seen:
                self.clock.advance(later if seen else first)
                seen = fired

        until(lambda: task.done, tick)
        return task.result()


@pytest.fixture
def job(tmp_path, request):
    job = Job(tmp_path, FaultySink(open_sink(getattr(request, "param", tmp_path / "sink"))))
    yield job
    job.heal()
    job.run.close()


@pytest.mark.parametrize(
    ("methods", "met"),
    [(METHODS, {"hang", "keys:hang"}), (("put", "get", "delete"), {"hang", "get:hang"})],
    ids=["every method", "all but keys"],
)
@pytest.mark.parametrize(("timeout", "grace"), [(5, 1), (60, 6)])
def test_a_save_spends_its_timeout_once_on_a_sink_that_hangs(job, methods, met, timeout, grace):
    grow(job.live, "b", 1)
    job.hang(*methods)
    saved = job.within(
        lambda: job.run.save(2, [job.live, job.dead], calls=["a", "b"], timeout=timeout), timeout, grace + 0.5
    )
    assert met <= set(job.sink.fired) and (saved.tokens, list(saved.problems)) == (2, ["b"])
    job.heal()
    job.run.save(3, [job.live, job.dead], calls=["a", "b"])
    assert kept(job.store, sink=job.sink) == {3: {"a": 5, "b": 1}}


@pytest.mark.parametrize("job", ["memory://"], indirect=True)
def test_a_save_that_cannot_copy_from_a_memory_sink_raises_in_time(job):
    grow(job.live, "b", 1)
    job.hang("get")
    with pytest.raises(StorageError):
        job.within(lambda: job.run.save(2, [job.live], timeout=60), 61)
    assert "get:hang" in job.sink.fired and kept(job.store) == {1: {"a": 2}}


def test_closing_gives_up_on_a_sweep_that_hangs(job):
    job.run.recover("dead", [job.live], calls=["a"])
    job.live.release("a")
    job.hang("delete")
    for work in (lambda: job.run.save(2, [job.live]), job.run.close):
        task = spawn(work)
        until(
            lambda task=task: task.done and job.sink.fired, lambda: job.sink.fired and job.clock.advance(10)
        )
        task.result()


def reader(job):
    return Checkpointer(job.store, sink=job.sink, read_only=True, clock=job.clock)


READS = {
    "restore": (lambda job, timeout: job.run.restore([job.live], timeout=timeout), 2),
    "restore of a step": (lambda job, timeout: job.run.restore([job.live], 1, timeout=timeout), 2),
    "read-only": (lambda job, timeout: reader(job).restore(timeout=timeout), 2),
    "recover": (lambda job, timeout: job.run.recover("dead", [job.live], calls=["a"], timeout=timeout), 5),
    "function": (lambda job, timeout: restore(job.sink, job.receipt, timeout=timeout, clock=job.clock), 5),
}


@pytest.mark.parametrize(("read", "length"), READS.values(), ids=READS)
@pytest.mark.parametrize("methods", [METHODS, ["get"]], ids=["every method", "get"])
@pytest.mark.parametrize("timeout", [0, 20])
def test_a_read_that_makes_no_progress_raises_and_can_be_repeated(job, read, length, methods, timeout):
    job.hang(*methods)
    with pytest.raises(StorageError):
        job.within(lambda: read(job, timeout), timeout + 1.5)
    assert job.sink.fired and job.live.calls() == []
    job.heal()
    assert lengths(returns(read, job, timeout).prefixes) == {"a": length}


def test_a_read_that_lands_after_its_restore_gave_up_resumes_nothing(job):
    job.sink.inject("land_late", on="get")
    with pytest.raises(StorageError):
        job.within(lambda: job.run.restore([job.live], timeout=5), 6)
    job.sink.release()
    assert job.run.save(2, [job.live]).calls == 0 and job.live.calls() == []


def test_a_read_that_keeps_making_progress_may_outlast_its_timeout(tmp_path):
    class Slow(FaultySink):
        def get(self, key):
            clock.advance(1)
            return super().get(key)

    clock, sink = ManualClock(), Slow(open_sink(tmp_path))
    ids = [str(number) for number in range(100)]
    with Checkpointer("memory://", sink=sink, config=SaveConfig(batch_size=1), clock=clock) as run:
        first, second, third = map(run.capture, "xyz")
        for call_id in ids:
            grow(first, call_id, 1)
        receipt = first.cut()
        assert len(restore(sink, receipt, timeout=40, clock=clock).prefixes) == 100
        assert len(run.recover("x", [second], calls=ids, timeout=40).assignment) == 100
        run.save(1, [second])
        assert len(run.restore([third], timeout=40).assignment) == 100
    assert clock.now() >= 300


def test_the_listing_after_a_resume_does_not_outlast_the_cut():
    clock = ManualClock()
    sink = FaultySink(clock=clock)
    first, second = Capture(sink, clock=clock), Capture(sink, clock=clock)
    grow(first, "a", 2)
    second.resume(restore(sink, first.cut()).prefixes["a"])
    sink.inject("hang", on="keys", repeat=True)
    assert returns(second.cut).acks["a"].tokens == 2 and "keys:hang" in sink.fired
    sink.release()


class ByCall(FaultySink):
    """Puts go through the `FaultySink` of their first record's call, if it has one."""

    def __init__(self, backing, call_ids):
        super().__init__(backing)
        self.of = {call_id: FaultySink(backing) for call_id in call_ids}

    def put(self, batch):
        self.of.get(batch.records[0].call_id, super()).put(batch)


@pytest.mark.parametrize("trouble", ["slow rewrite", "failed rewrite", "failed put"])
def test_one_captures_trouble_does_not_end_anothers_cut(tmp_path, trouble):
    clock, sink = ManualClock(), ByCall(open_sink(tmp_path / "sink"), ["a", "b"])
    with Checkpointer(tmp_path / "store", sink=sink, config=SaveConfig(retries=0), clock=clock) as run:
        troubled, slow = run.capture("troubled"), run.capture("slow")
        for call_id in ("a", *map(str, range(20))):
            grow(troubled, call_id, 1_000)
        troubled.cut()
        for number in range(20):
            troubled.release(str(number))  # So "a" keeps a dead batch alive, and is rewritten.
        grow(troubled, "a", 5), grow(slow, "b", 7)
        schedule = {"slow rewrite": [None, "land_late"], "failed rewrite": [None, "raise_before"]}
        sink.of["a"].inject(*schedule.get(trouble, ["raise_before"]))
        sink.of["b"].inject("land_late")

        saving = spawn(run.save, 1, [troubled, slow], timeout=4)
        until(lambda: sink.of["a"].fired and sink.of["b"].fired)
        clock.advance(3)
        until(lambda: troubled.metrics()["cuts"] == 2)
        sink.of["b"].release()
        assert outcome(saving).behind == (trouble == "failed put")
        sink.of["a"].release()
    assert kept(tmp_path / "store", sink=sink) == {
        1: {"a": 1_000 if trouble == "failed put" else 1_005, "b": 7}
    }


PROCESS = """
import os, signal, sys, threading
from rl_checkpoint import Checkpointer, StorageError, open_sink, restore
from rl_checkpoint.testing import FaultySink

sink = FaultySink(open_sink(sys.argv[1]))
run = Checkpointer("memory://", sink=sink)
live, dead = run.capture("live"), run.capture_spec("dead").open()
dead.begin("a", [1])
run.save(1, [live, dead])
dead.append("a", [5], [0.0])
receipt = dead.cut()
dead.close()
sink.inject("hang", on="get", repeat=True)
"""


def exits(tmp_path, script):
    command = [sys.executable, "-c", PROCESS + textwrap.dedent(script), tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=2 * STUCK_TIMEOUT)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.split()


def test_a_process_exits_though_its_reads_still_hang(tmp_path):
    script = """
        print(run.save(2, [live, dead], calls=["a"], timeout=0).behind)
        try:
            run.restore([live], timeout=0)
        except StorageError:
            sink.wait_until_blocked(2)
            print("hanging")
    """
    assert exits(tmp_path, script) == ["1", "hanging"]


def test_ctrl_c_ends_each_wait_for_a_read_that_hangs_and_the_process_exits(tmp_path):
    script = """
        def interrupt(blocked):
            sink.wait_until_blocked(blocked)
            os.kill(os.getpid(), signal.SIGINT)

        for work in (
            lambda: run.restore([live], timeout=None),
            lambda: run.recover("dead", [live], calls=["a"], timeout=None),
            lambda: run.save(2, [live, dead], calls=["a"], timeout=None),
            lambda: restore(sink, receipt),
        ):
            try:
                threading.Thread(target=interrupt, args=(len(sink.fired) + 1,)).start()
                work()
            except KeyboardInterrupt:
                print(len(live.calls()))
        run.close()
    """
    assert exits(tmp_path, script) == ["0"] * 4
