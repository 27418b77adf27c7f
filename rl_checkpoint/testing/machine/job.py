"""The training job under test: a `Checkpointer`, its workers, a faulty sink and a manual clock.

Each worker has a *capture*, which holds its calls (generations) and writes them to the sink in batches. A
worker is *silent* when it does not answer the driver, because it is dead or frozen. To *recover* it is to
move its calls to other workers. The *sweep* is the garbage collection that follows a save. A *pick* is a
number that Hypothesis has drawn.
"""

import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar
from unittest import mock

from rl_checkpoint import Capture, CaptureSpec, Checkpointer, SaveConfig, Sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.testing.faults import METHODS, FaultySink, ManualClock
from rl_checkpoint.testing.machine.oracle import CallHistory, Oracle
from rl_checkpoint.testing.model import ModelCall

T = TypeVar("T")

TIMEOUT = 100.0
"""The timeout of cuts, saves, restores and recoveries, on the manual clock."""
STUCK_TIMEOUT = 120.0
"""The real seconds after which an operation counts as stuck. A test that passes never waits this long."""


def _never() -> bool:
    return False


@dataclass(eq=False)
class WorkerUnderTest:
    """One opening of a capture, with the history of each call that it holds."""

    capture: Capture
    spec: CaptureSpec
    calls: dict[str, CallHistory] = field(default_factory=dict)
    dead: bool = False
    """Whether the capture is closed. A silent worker that is not dead is frozen, and may wake."""

    def record_state(self) -> None:
        """Records the present state of each of its calls, which a save is about to see."""
        for history in self.calls.values():
            history.record_state()


class JobUnderTest:
    """Holds the real objects beside their oracle, and waits for their threads.

    `config` is the save settings of every start, or None to use those that each start draws. `tally` counts
    the events of all the jobs that one test plays.
    """

    def __init__(self, sink: Sink, config: SaveConfig | None, tally: Counter[str]) -> None:
        self.clock = ManualClock()
        self.oracle = Oracle()
        self.tally = tally
        self.sink = FaultySink(sink, clock=self.clock)
        self._keys_at_start = set(self.sink.keys())
        self.store = tempfile.mkdtemp(prefix="rl-checkpoint-machine-")
        self.workers: list[WorkerUnderTest] = []
        """The workers that answer the driver. There is always at least one."""
        self.silent: list[WorkerUnderTest] = []
        """The workers that are dead or frozen, and whose calls have not been recovered yet."""
        self.retired: list[WorkerUnderTest] = []
        """The workers that were recovered while they were frozen. No later write of theirs counts."""
        self.protected_sources: dict[str, set[str]] = {}
        """The recovered captures whose batches a sweep may keep.

        Such a capture had acknowledged nothing, so the `Checkpointer` may be unable to tell it from its
        replacement. Its *source*, the prefix of its keys, maps to the keys that the sink held at the
        recovery.
        """
        self._fixed_config = config
        self._runs: list[Checkpointer] = []
        """The `Checkpointer` of each start of the job, oldest first."""
        self._all_captures: list[Capture] = []

    @property
    def run(self) -> Checkpointer:
        """The `Checkpointer` of the job's latest start."""
        return self._runs[-1]

    @property
    def captures(self) -> list[Capture]:
        """The captures of the workers that answer."""
        return [worker.capture for worker in self.workers]

    @property
    def calls(self) -> dict[str, CallHistory]:
        """All calls that the trainer has begun and not released, silent workers' included."""
        return {key: call for worker in self.workers + self.silent for key, call in worker.calls.items()}

    def open(self, config: SaveConfig, count: int) -> None:
        """Starts the job, or starts it again, with `count` empty workers. Nothing is restored yet."""
        self.config = self._fixed_config or config
        self._runs.append(
            Checkpointer(
                self.store, keep=self.oracle.keep, sink=self.sink, config=self.config, clock=self.clock
            )
        )
        self.workers = []
        self.silent = []
        self.retired = []
        self.protected_sources.clear()
        self.oracle.used_ids.clear()
        for _ in range(count):
            self.add_worker()

    def add_worker(
        self, replaces: WorkerUnderTest | None = None, *, same_spec: bool = False, skew: int = 0
    ) -> WorkerUnderTest:
        """Opens a capture, on a host whose wall clock is `skew` seconds ahead of the driver's.

        The capture takes the name of the worker that it `replaces`, and with `same_spec` also that worker's
        spec, as an actor that Ray restarts does.
        """
        name = replaces.capture.name if replaces else f"worker-{len(self._all_captures)}"
        spec = replaces.spec if replaces and same_spec else self.run.capture_spec(name)
        # Every second capture is opened from its spec, as one in another process would be.
        is_local = not (same_spec or skew) and len(self._all_captures) % 2 == 0
        with _wall_clock_ahead(skew):
            self._all_captures.append(self.run.capture(name) if is_local else spec.open())
        self.workers.append(WorkerUnderTest(self._all_captures[-1], spec))
        self.tally["skews"] += bool(skew)
        return self.workers[-1]

    def sink_view(self) -> FaultySink:
        """Returns a new wrapper of the sink, with its own list of reads and its own damage.

        An operation that was abandoned may still be reading the sink, and its reads do not show in the
        wrapper.
        """
        return FaultySink(self.sink)

    def reader(self, sink: Sink | None = None) -> Checkpointer:
        """Opens the job's store read-only, on the job's sink or on the given one."""
        return Checkpointer(self.store, sink=sink or self.sink, read_only=True, clock=self.clock)

    def pick_worker(self, pick: int) -> WorkerUnderTest:
        """Returns the answering worker that a pick stands for."""
        return self.workers[pick % len(self.workers)]

    def pick_call(self, pick: int) -> tuple[WorkerUnderTest, CallHistory] | None:
        """Returns the call that a pick stands for, and its worker. Only answering workers count."""
        calls = [(worker, call) for worker in self.workers for call in worker.calls.values()]
        return calls[pick % len(calls)] if calls else None

    def begin(self, call: ModelCall, worker: WorkerUnderTest) -> None:
        """Begins a call on a worker, unless the job already has a call with that id."""
        if call.call_id not in self.calls:
            history = CallHistory(call, reused_id=call.call_id in self.oracle.used_ids)
            self.oracle.used_ids.add(call.call_id)
            worker.calls[call.call_id] = history
            self.change(history, call.begin(worker.capture))

    def change(self, history: CallHistory, current: ModelCall) -> None:
        """Notes a call's new state.

        A background save may see any state, so with streaming each one is recorded. A cut sees only the state
        that it meets, which is recorded just before the cut.
        """
        history.current = current
        if self.config.stream_every:
            history.record_state()

    def stored_keys(self) -> set[str]:
        """Returns the keys that this job has in the sink."""
        return set(self.sink.keys()) - self._keys_at_start

    def protected_batches(self) -> set[str]:
        """Returns the keys that `protected_sources` have written, and those that predate their recoveries."""
        prefixes = tuple(self.protected_sources)
        older_keys = set[str]().union(*self.protected_sources.values())
        return {key for key in self.stored_keys() if key in older_keys or key.startswith(prefixes)}

    def puts_running(self) -> int:
        """Returns how many puts are under way, also in the captures of the job's earlier starts."""
        return sum(int(capture.metrics()["puts_running"]) for capture in self._all_captures)

    def make_room_for_puts(self) -> None:
        """Lets blocked puts end if there are many, since a capture starts no put at `max_abandoned`."""
        if self.puts_running() >= min(self.config.max_abandoned / 2, 8):
            self.finish_pending_io()

    def clear_faults(self) -> None:
        """Makes the sink work from now on. Operations that are blocked in it stay blocked."""
        for method in METHODS:
            self.sink.inject(on=method)
        self.sink.refused.clear()
        self.sink.bandwidth = None

    def finish_pending_io(self) -> None:
        """Clears the faults, lets blocked operations land or fail, and waits for all puts and the sweep."""
        self.clear_faults()
        self.sink.release()
        self.wait_until(lambda: not self.puts_running(), "progress: a put never ends", self.sink.release)
        self.wait_for_sweep()

    def wait_for_sweep(self, hangs: Callable[[], bool] = _never) -> None:
        """Waits for the last sweep to end. `hangs` is as in `run_with_watchdog`."""
        self.run_with_watchdog(lambda: wait_for_sweep(self.run), "the sweep", hangs)

    def wait_until(
        self, done: Callable[[], bool], failure: str, meanwhile: Callable[[], object] = _never
    ) -> None:
        """Waits for background threads to make `done` true, and calls `meanwhile` between looks.

        How long they take in real time decides nothing, short of `STUCK_TIMEOUT`, which fails with the
        message `failure`.
        """
        deadline = time.monotonic() + STUCK_TIMEOUT
        while not done():
            assert time.monotonic() < deadline, failure
            meanwhile()
            time.sleep(0.001)

    def run_with_watchdog(
        self, operation: Callable[[], T], what: str, hangs: Callable[[], bool] = _never
    ) -> T:
        """Runs an operation in another thread and returns its result, or fails the test if it is stuck.

        `what` names the operation in that failure. While `hangs` says that the sink is blocked, the manual
        clock is moved on, so that the operation's timeouts pass.
        """

        def let_time_pass() -> None:
            if hangs():
                self.clock.advance(TIMEOUT)

        task = spawn(operation)
        failure = f"progress: {what} never returns"
        self.wait_until(lambda: task.wait(Deadline(Clock(), Clock.poll)), failure, let_time_pass)
        return task.result()

    def close(self) -> None:
        """Ends every thread, removes the store, and leaves the sink as it was found."""
        self.clear_faults()
        self.sink.release()
        try:
            if self._runs:
                self.run_with_watchdog(self._close_all, "closing")
            self.sink.delete(self.stored_keys())
        finally:
            shutil.rmtree(self.store, ignore_errors=True)

    def _close_all(self) -> None:
        for capture in self._all_captures:
            capture.close()
        for run in self._runs:
            run.close()
        self.finish_pending_io()
        self.tally.update(self.sink.fired)
        for event, metric in (("rewrites", "calls_rewritten"), ("streams", "streams")):
            self.tally[event] += sum(int(capture.metrics()[metric]) for capture in self._all_captures)


@contextmanager
def _wall_clock_ahead(seconds: int) -> Iterator[None]:
    """Shifts the wall clock for this thread only, so that the sink's own threads see the true time."""
    thread = threading.get_ident()
    time_ns = time.time_ns

    def shifted() -> int:
        return time_ns() + seconds * 10**9 * (threading.get_ident() == thread)

    with mock.patch("time.time_ns", shifted), mock.patch("time.time", lambda: shifted() / 1e9):
        yield
