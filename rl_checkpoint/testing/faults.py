"""`FaultySink`, which slows, hangs or fails on demand, and `ManualClock`, which a test moves by hand.

Together they let a test reach any timeout at once, with no real waiting.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.batch import Batch
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks import open_sink
from rl_checkpoint.sinks.base import Sink, abilities_of, is_durable

Fault = Literal["raise_before", "raise_after", "hang", "land_late", "lose", "damage"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
Method = Literal["put", "get", "keys", "delete"]
METHODS: tuple[Method, ...] = get_args(Method)

_HANG_SECONDS = 3_600.0
"""How far an operation that blocks moves a manual clock."""
_BLOCKING_TIMEOUT = 60.0
"""The real seconds after which `wait_until_blocked` gives up."""
_CLOCK_STEPS = 20
"""In how many steps a slow operation moves a manual clock, so that a deadline on the way is noticed."""
_ROUNDING = 1e-6
"""Seconds too few to wait for. Without this margin, rounding could keep an operation from ending."""


class ManualClock(Clock):
    """A clock that starts at zero, and moves only when it is told to.

    Pass it as `clock=` to `Capture`, `Checkpointer`, `restore` or `FaultySink`. Deadlines and background
    saves then follow `advance`, and the pauses between retries take no real time.
    """

    poll = 0.002

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._now = 0.0

    def now(self) -> float:
        """Returns the seconds by which the clock has been moved so far."""
        return self._now

    def advance(self, seconds: float) -> None:
        """Moves the clock forward. Any thread may call this.

        Args:
            seconds: How far to move it.
        """
        with self._lock:
            self._now += seconds

    def sleep(self, seconds: float) -> None:
        """Moves the clock forward by `seconds`, and returns at once."""
        self.advance(seconds)


@dataclass(eq=False)
class _SinkOperation:
    """One call of a sink's method, with the time and the bytes that it still has to wait for."""

    delay: float
    nbytes: int
    blocked: bool = False
    released: bool = False

    def __post_init__(self) -> None:
        self.delay_left = self.delay
        self.bytes_left = float(self.nbytes)


class _SimulatedLink:
    """Simulates a slow network link. Each operation waits out its delay, and then shares the bandwidth.

    This class only keeps count of what each operation has left. `FaultySink` does the waiting.
    """

    def __init__(self, clock: Clock) -> None:
        self.bandwidth: float | None = None
        self.waiting: list[_SinkOperation] = []
        self._clock = clock
        self._updated_at = clock.now()

    def _bandwidth_each(self) -> float:
        senders = sum(not operation.delay_left for operation in self.waiting)
        return (self.bandwidth or float("inf")) / max(senders, 1)

    def seconds_to_next_event(self, steps: int = 1) -> float:
        """Returns the seconds until the next delay or transfer ends.

        With `steps`, each delay and transfer is cut into that many equal parts, and the end of a part counts
        too.
        """
        bandwidth = self._bandwidth_each()

        def seconds_for(operation: _SinkOperation) -> float:
            if operation.delay_left:
                return min(operation.delay_left, operation.delay / steps)
            return min(operation.bytes_left, operation.nbytes / steps) / bandwidth

        return min(map(seconds_for, self.waiting))

    def update(self) -> None:
        """Credits the time since the last call to the waiting operations, and drops those that are done."""
        now = self._clock.now()
        elapsed = now - self._updated_at
        self._updated_at = now
        self.waiting = [operation for operation in self.waiting if not operation.released]
        while self.waiting and (step := self.seconds_to_next_event()) <= elapsed + _ROUNDING:
            self._elapse(step)
            elapsed -= step
        if elapsed > 0:
            self._elapse(elapsed)

    def _elapse(self, seconds: float) -> None:
        bandwidth = self._bandwidth_each()
        for operation in self.waiting:
            if operation.delay_left:
                operation.delay_left = max(0.0, operation.delay_left - seconds)
            elif operation.bytes_left / bandwidth <= seconds:
                operation.bytes_left = 0.0
            else:
                operation.bytes_left -= seconds * bandwidth
        self.waiting = [
            operation for operation in self.waiting if operation.delay_left or operation.bytes_left
        ]


class FaultySink:
    """A sink that wraps another, records what it is asked, and fails in the ways that a test chooses.

    `inject` schedules faults for the next calls of a method. The attributes `lost`, `damaged`, `refused`,
    `delays`, `bandwidth` and `down` are faults that last until the test changes them. `fired` lists the
    faults that have happened, so that a test can assert that its fault did.

    Args:
        sink: The sink that does the real work. The default is a new one in memory.
        clock: With a `ManualClock`, an operation that blocks moves it on by an hour, so that deadlines pass
            at once, and a slow operation moves it on by the time that it takes. Without one, delays take real
            time.
    """

    def __init__(self, sink: Sink | None = None, *, clock: ManualClock | None = None) -> None:
        self._sink = open_sink("memory://") if sink is None else sink
        self._clock = clock
        self.durable = is_durable(self._sink)
        self.abilities = abilities_of(self._sink)
        self.puts: list[Batch] = []
        """Every batch that was passed to `put`, also if that failed."""
        self.gets: list[str] = []
        """Every key that was passed to `get` while the sink was not `down`."""
        self.fired: list[str] = []
        """The faults that have fired, in order: "hang" for a put, and "get:hang" for another method."""
        self.lost: set[str] = set()
        """The keys whose batches seem absent. A test may add and remove keys."""
        self.damaged: set[str] = set()
        """The keys whose batches read back with a flipped bit. A test may add and remove keys."""
        self.refused: set[str] = set()
        """A put of a batch that holds any of these call ids raises `OSError`, and fires "refused"."""
        self.delays: dict[Method, float] = {}
        """By method, the seconds that each call waits before its work. Each such call fires "slow"."""
        self.down = False
        """While this is true, every method raises `ConnectionError`."""
        self._changed = threading.Condition()
        self._schedules: dict[Method, Iterator[Fault | None]] = {method: iter(()) for method in METHODS}
        self._waiting: list[_SinkOperation] = []
        """The operations that were blocked or slowed, and have not ended."""
        self._link = _SimulatedLink(clock or Clock())

    @property
    def bandwidth(self) -> float | None:
        """The bytes a second that the running puts share equally, or None for no limit.

        Each put under a limit fires "slow". Setting a value that is not positive raises `ValueError`.
        """
        return self._link.bandwidth

    @bandwidth.setter
    def bandwidth(self, bandwidth: float | None) -> None:
        if bandwidth is not None and not bandwidth > 0:
            raise InvalidValueError(f"bandwidth must be positive or None, not {bandwidth!r}")
        with self._changed:
            self._link.update()
            self._link.bandwidth = bandwidth
            self._changed.notify_all()

    def inject(self, *schedule: Fault | None, on: Method = "put", repeat: bool = False) -> None:
        """Says what the next calls of one method do, in place of that method's last schedule.

        Args:
            *schedule: An entry for each call, in order. None succeeds. "raise_before" and "raise_after" raise
                `OSError`, before or after doing the work. "hang" and "land_late" block until `release`, and
                then raise `OSError` or do the work, respectively. "lose" and "damage" are for `put` only,
                which succeeds, though the batch is then absent, or reads back with a flipped bit.
            on: The method: "put", "get", "keys" or "delete".
            repeat: Whether the schedule starts over at its end. Otherwise later calls succeed.

        Raises:
            ValueError: The method is unknown, or a fault is unknown for that method.
        """
        if on not in METHODS:
            raise InvalidValueError(f"unknown method {on!r}: choose from {', '.join(METHODS)}")
        known = [fault for fault in FAULTS if on == "put" or fault not in ("lose", "damage")]
        for fault in schedule:
            if fault is not None and fault not in known:
                raise InvalidValueError(f"unknown fault {fault!r} for {on}: choose from {', '.join(known)}")
        with self._changed:
            self._schedules[on] = itertools.cycle(schedule) if repeat else iter(schedule)

    def wait_until_blocked(self, puts: int = 1) -> None:
        """Waits until enough operations are blocked by "hang" or "land_late".

        Args:
            puts: How many operations to wait for. Those of any method count.

        Raises:
            AssertionError: Fewer are blocked after a minute of real time.
        """

        def blocked() -> int:
            return sum(operation.blocked for operation in self._waiting)

        with self._changed:
            if not self._changed.wait_for(lambda: blocked() >= puts, _BLOCKING_TIMEOUT):
                raise AssertionError(f"{blocked()} operations are blocked, not {puts}")

    def release(self) -> None:
        """Lets every blocked or slow operation go on at once, and waits until they have ended."""
        with self._changed:
            self._link.update()
            for operation in self._waiting:
                operation.released = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not any(operation.released for operation in self._waiting))

    def put(self, batch: Batch) -> None:
        """Does `Sink.put`, with the faults that are set for it."""
        self.puts.append(batch)
        self._raise_if_down()
        if self.refused and any(record.call_id in self.refused for record in batch.records):
            self._record_fault("put", "refused")
            raise OSError("injected fault: refused")
        with self._with_faults("put", batch.nbytes) as fault:
            if fault in ("lose", "damage"):
                (self.lost if fault == "lose" else self.damaged).add(batch.key)
            self._sink.put(batch)

    def get(self, key: str) -> Batch:
        """Does `Sink.get`, with the faults that are set for it."""
        self._raise_if_down()
        self.gets.append(key)
        with self._with_faults("get"):
            if key in self.lost:
                raise KeyError(key)
            batch = self._sink.get(key)
        if key in self.damaged:
            data = bytearray(batch.to_bytes())
            data[len(data) // 2] ^= 1
            return Batch.from_bytes(data)
        return batch

    def delete(self, keys: Iterable[str]) -> None:
        """Does `Sink.delete`, with the faults that are set for it."""
        self._raise_if_down()
        with self._with_faults("delete"):
            self._sink.delete(keys)

    def keys(self) -> list[str]:
        """Does `Sink.keys`, with the faults that are set for it. The keys in `lost` are left out."""
        self._raise_if_down()
        with self._with_faults("keys"):
            stored = self._sink.keys()
            return [key for key in stored if key not in self.lost]

    def _raise_if_down(self) -> None:
        if self.down:
            raise ConnectionError("injected fault: the sink is down")

    def _record_fault(self, method: Method, fault: str) -> None:
        self.fired.append(fault if method == "put" else f"{method}:{fault}")

    @contextmanager
    def _with_faults(self, method: Method, nbytes: int = 0) -> Iterator[Fault | None]:
        """Surrounds a method's work with its delay and with the next fault of its schedule."""
        operation = _SinkOperation(self.delays.get(method, 0.0), nbytes if self.bandwidth else 0)
        try:
            with self._changed:
                fault = next(self._schedules[method], None)
                if fault:
                    self._record_fault(method, fault)
                if fault in ("hang", "land_late"):
                    self._block(operation)
                elif operation.delay > 0 or operation.nbytes:
                    self._record_fault(method, "slow")
                    self._slow_down(operation)
            if fault in ("raise_before", "hang"):
                raise OSError(f"injected fault: {fault}")
            yield fault
            if fault == "raise_after":
                raise OSError(f"injected fault: {fault}")
        finally:
            with self._changed:
                if operation in self._waiting:
                    self._waiting.remove(operation)
                    self._changed.notify_all()

    def _block(self, operation: _SinkOperation) -> None:
        operation.blocked = True
        self._waiting.append(operation)
        if self._clock:
            self._clock.advance(_HANG_SECONDS)
        self._changed.notify_all()
        self._changed.wait_for(lambda: operation.released)

    def _slow_down(self, operation: _SinkOperation) -> None:
        link = self._link
        link.update()
        link.waiting.append(operation)
        self._waiting.append(operation)
        try:
            while operation in link.waiting:
                # The real pause before each step of a manual clock lets other threads start their puts.
                pause = self._clock.poll if self._clock else link.seconds_to_next_event()
                woken = self._changed.wait(pause)
                link.update()
                # Only the oldest operation moves the clock, or time would pass once for each of them.
                if self._clock and not woken and link.waiting[:1] == [operation]:
                    self._clock.advance(max(link.seconds_to_next_event(_CLOCK_STEPS), _ROUNDING))
                    link.update()
        finally:
            if operation in link.waiting:
                link.waiting.remove(operation)
