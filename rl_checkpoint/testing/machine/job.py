"""The training job under test: a `Checkpointer`, its workers, a faulty sink and a manual clock."""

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
from rl_checkpoint.runtime.pool import spawn
from rl_checkpoint.testing.clock import ManualClock
from rl_checkpoint.testing.faults import METHODS, FaultySink
from rl_checkpoint.testing.machine.oracle import History, Oracle
from rl_checkpoint.testing.model import ModelCall

T = TypeVar("T")

TIMEOUT = 100.0
"""The timeout of cuts, saves and handovers, on the manual clock."""
STUCK_TIMEOUT = 120.0
"""The real seconds after which an operation counts as stuck. No passing run waits for it."""


def _never() -> bool:
    return False


@dataclass(eq=False)
class Worker:
    """One incarnation of a capture, with the histories of the calls that it holds."""

    capture: Capture
    spec: CaptureSpec
    calls: dict[str, History] = field(default_factory=dict)
    dead: bool = False
    """Its capture is closed. A silent worker that is not dead is frozen, and may wake."""

    def note(self) -> None:
        """A save may see each of its calls as it is now."""
        for history in self.calls.values():
            history.note()


class Job:
    """Holds the real objects beside their oracle, and waits for their threads."""

    def __init__(self, sink: Sink, config: SaveConfig | None, tally: Counter[str]) -> None:
        self.clock, self.oracle, self.tally = ManualClock(), Oracle(), tally
        self.sink = FaultySink(sink, clock=self.clock)
        self._strangers = set(self.sink.keys())
        self.store = tempfile.mkdtemp(prefix="rl-checkpoint-machine-")
        self.workers: list[Worker] = []
        """Those that answer. There is always one."""
        self.silent: list[Worker] = []
        """Those that are dead or frozen, and not yet recovered."""
        self.zombies: list[Worker] = []
        """Those that were recovered while frozen. Nothing that they do counts any more."""
        self.spared: dict[str, set[str]] = {}
        """For each capture that a recovery could not tell from a replacement, the batches stored by then."""
        self._fixed_config = config
        self._runs: list[Checkpointer] = []
        self._opened: list[Capture] = []

    @property
    def run(self) -> Checkpointer:
        return self._runs[-1]

    @property
    def captures(self) -> list[Capture]:
        return [worker.capture for worker in self.workers]

    @property
    def calls(self) -> dict[str, History]:
        """The trainer's inventory: all that it has drawn and not released."""
        return {key: call for worker in self.workers + self.silent for key, call in worker.calls.items()}

    def open(self, config: SaveConfig, count: int) -> None:
        """Start the job, or start it again, with `count` empty workers."""
        self.config = self._fixed_config or config
        self._runs.append(
            Checkpointer(
                self.store, keep=self.oracle.keep, sink=self.sink, config=self.config, clock=self.clock
            )
        )
        self.workers, self.silent, self.zombies = [], [], []
        self.spared.clear()
        self.oracle.used_ids.clear()
        for _ in range(count):
            self.add_worker()

    def add_worker(self, replaces: Worker | None = None, *, same_spec: bool = False, skew: int = 0) -> Worker:
        """Open a capture, on a host whose wall clock is `skew` seconds ahead of the driver's."""
        name = replaces.capture.name if replaces else f"worker-{len(self._opened)}"
        spec = replaces.spec if replaces and same_spec else self.run.capture_spec(name)
        is_local = not (same_spec or skew) and len(self._opened) % 2 == 0
        with _wall_clock_ahead(skew):
            self._opened.append(self.run.capture(name) if is_local else spec.open())
        self.workers.append(Worker(self._opened[-1], spec))
        self.tally["skews"] += bool(skew)
        return self.workers[-1]

    def view(self) -> FaultySink:
        """The sink, with records and damage of its own. The reads of an abandoned operation do not show."""
        return FaultySink(self.sink)

    def reader(self, sink: Sink | None = None) -> Checkpointer:
        return Checkpointer(self.store, sink=sink or self.sink, read_only=True, clock=self.clock)

    def worker(self, pick: int) -> Worker:
        return self.workers[pick % len(self.workers)]

    def call(self, pick: int) -> tuple[Worker, History] | None:
        """One of the calls of the workers that answer, if they have any."""
        calls = [(worker, call) for worker in self.workers for call in worker.calls.values()]
        return calls[pick % len(calls)] if calls else None

    def begin(self, call: ModelCall, worker: Worker) -> None:
        if call.call_id not in self.calls:
            history = History(call, reused_id=call.call_id in self.oracle.used_ids)
            self.oracle.used_ids.add(call.call_id)
            worker.calls[call.call_id] = history
            self.change(history, call.begin(worker.capture))

    def change(self, history: History, now: ModelCall) -> None:
        """The call has changed. A background save may see any state, and a cut only the one that it meets."""
        history.now = now
        if self.config.stream_every:
            history.note()

    def stored(self) -> set[str]:
        return set(self.sink.keys()) - self._strangers

    def kept_for_the_spared(self) -> set[str]:
        """The batches that may stay for a spared capture: what it may have held, and what it writes."""
        return {
            key
            for key in self.stored()
            if any(key in earlier or key.startswith(source) for source, earlier in self.spared.items())
        }

    def puts_running(self) -> int:
        return sum(int(capture.metrics()["puts_running"]) for capture in self._opened)

    def make_room_for_puts(self) -> None:
        """At the cap on abandoned puts, even a sink that works gets no new one."""
        if self.puts_running() >= min(self.config.max_abandoned / 2, 8):
            self.settle()

    def heal(self) -> None:
        """From now on the sink works. What is blocked in it stays blocked."""
        for method in METHODS:
            self.sink.inject(on=method)
        self.sink.refused.clear()
        self.sink.bandwidth = None

    def settle(self) -> None:
        """Let everything that is blocked land or fail, and wait for the puts and the sweep."""
        self.heal()
        self.sink.release()
        self.until(lambda: not self.puts_running(), "progress: a put never ends", self.sink.release)
        self.wait_for_sweep()

    def wait_for_sweep(self, hangs: Callable[[], bool] = _never) -> None:
        self.patiently(lambda: wait_for_sweep(self.run), "the sweep", hangs)

    def until(
        self, done: Callable[[], bool], complaint: str, meanwhile: Callable[[], object] = _never
    ) -> None:
        """Wait for background threads. How long they take in real time decides nothing."""
        give_up = time.monotonic() + STUCK_TIMEOUT
        while not done():
            assert time.monotonic() < give_up, complaint
            meanwhile()
            time.sleep(0.001)

    def patiently(self, operation: Callable[[], T], what: str, hangs: Callable[[], bool] = _never) -> T:
        """Do what may get stuck in another thread. While the sink `hangs`, time goes by."""

        def let_time_pass() -> None:
            if hangs():
                self.clock.advance(TIMEOUT)

        task = spawn(operation)
        complaint = f"progress: {what} never returns"
        self.until(lambda: task.wait(Deadline(Clock(), Clock.poll)), complaint, let_time_pass)
        return task.result()

    def close(self) -> None:
        """End every thread, and leave the sink as it was found."""
        self.heal()
        self.sink.release()
        try:
            if self._runs:
                self.patiently(self._close_all, "closing")
            self.sink.delete(self.stored())
        finally:
            shutil.rmtree(self.store, ignore_errors=True)

    def _close_all(self) -> None:
        for capture in self._opened:
            capture.close()
        for run in self._runs:
            run.close()
        self.settle()
        self.tally.update(self.sink.fired)
        for event, metric in (("rewrites", "calls_rewritten"), ("streams", "streams")):
            self.tally[event] += sum(int(capture.metrics()[metric]) for capture in self._opened)


@contextmanager
def _wall_clock_ahead(seconds: int) -> Iterator[None]:
    """Shift the wall clock for this thread only, so that the sink's own threads see the true time."""
    thread, time_ns = threading.get_ident(), time.time_ns

    def shifted() -> int:
        return time_ns() + seconds * 10**9 * (threading.get_ident() == thread)

    with mock.patch("time.time_ns", shifted), mock.patch("time.time", lambda: shifted() / 1e9):
        yield
