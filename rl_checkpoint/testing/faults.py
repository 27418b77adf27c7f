"""A sink that records what it is asked, and slows, hangs or fails on demand."""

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
from rl_checkpoint.testing.clock import ManualClock

Fault = Literal["raise_before", "raise_after", "hang", "land_late", "lose", "damage"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
Method = Literal["put", "get", "keys", "delete"]
METHODS: tuple[Method, ...] = get_args(Method)

_HANG_SECONDS = 3_600.0
_BLOCKING_TIMEOUT = 60.0
_STEPS = 20
"""In how many steps a slow operation moves a manual clock, so that a deadline on the way is noticed."""
_ROUNDING = 1e-6


@dataclass(eq=False)
class _Operation:
    """One call of a sink's method, with the time and the bytes that it still has to wait for."""

    delay: float
    nbytes: int
    blocked: bool = False
    released: bool = False

    def __post_init__(self) -> None:
        self.delay_left, self.bytes_left = self.delay, float(self.nbytes)


class _Link:
    """Keeps the accounts of slow operations. Each waits out its delay, and then shares the bandwidth."""

    def __init__(self, clock: Clock) -> None:
        self.bandwidth: float | None = None
        self.waiting: list[_Operation] = []
        self._clock, self._as_of = clock, clock.now()

    def _share(self) -> float:
        senders = sum(not operation.delay_left for operation in self.waiting)
        return (self.bandwidth or float("inf")) / max(senders, 1)

    def next_step(self, steps: int = 1) -> float:
        """Seconds until a delay or a transfer ends, but at most one of `steps` equal parts of any."""
        share = self._share()
        return min(
            min(operation.delay_left, operation.delay / steps)
            if operation.delay_left
            else min(operation.bytes_left, operation.nbytes / steps) / share
            for operation in self.waiting
        )

    def catch_up(self) -> None:
        """Credit the time since the last call to the waiting operations, and drop those that are done."""
        now = self._clock.now()
        elapsed, self._as_of = now - self._as_of, now
        self.waiting = [operation for operation in self.waiting if not operation.released]
        while self.waiting and (step := self.next_step()) <= elapsed + _ROUNDING:
            self._spend(step)
            elapsed -= step
        if elapsed > 0:
            self._spend(elapsed)

    def _spend(self, seconds: float) -> None:
        share = self._share()
        for operation in self.waiting:
            if operation.delay_left:
                operation.delay_left = max(0.0, operation.delay_left - seconds)
            elif operation.bytes_left / share <= seconds:
                operation.bytes_left = 0.0
            else:
                operation.bytes_left -= seconds * share
        self.waiting = [
            operation for operation in self.waiting if operation.delay_left or operation.bytes_left
        ]


class FaultySink:
    """Wraps a sink (by default a new one in memory). What `inject` can make a method do:

    - `raise_before`, `raise_after`: raise `OSError`, before or after doing its work;
    - `hang`, `land_late`: block until `release`, and then raise, or do its work;
    - `lose`, `damage` (only `put`): succeed, though the batch is absent, or reads back with a flipped bit.

    Given a `ManualClock`, an operation that blocks moves it on by an hour, so that deadlines pass at
    once, and a slow operation moves it on by the time that it takes.
    """

    def __init__(self, sink: Sink | None = None, *, clock: ManualClock | None = None) -> None:
        self._sink = open_sink("memory://") if sink is None else sink
        self._clock = clock
        self.durable = is_durable(self._sink)
        self.abilities = abilities_of(self._sink)
        self.puts: list[Batch] = []
        """Every batch that was put, whatever became of it."""
        self.gets: list[str] = []
        self.fired: list[str] = []
        """The faults that were met, in order: "hang" for a put, and "get:hang" for another method."""
        self.lost: set[str] = set()
        """Keys that seem absent. Add to it and take from it freely."""
        self.damaged: set[str] = set()
        """Keys that read back damaged. Add to it and take from it freely."""
        self.refused: set[str] = set()
        """Call ids. A put of a batch that holds one of them raises `OSError`, and fires "refused"."""
        self.delays: dict[Method, float] = {}
        """The seconds that each call of a method waits before its work. It fires "slow"."""
        self.down = False
        """While it is set, every method raises `ConnectionError`."""
        self._changed = threading.Condition()
        self._schedules: dict[Method, Iterator[Fault | None]] = {method: iter(()) for method in METHODS}
        self._held: list[_Operation] = []
        self._link = _Link(clock or Clock())

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second, shared equally by the puts that are under way. Each of them fires "slow"."""
        return self._link.bandwidth

    @bandwidth.setter
    def bandwidth(self, bandwidth: float | None) -> None:
        if bandwidth is not None and not bandwidth > 0:
            raise InvalidValueError(f"bandwidth must be positive or None, not {bandwidth!r}")
        with self._changed:
            self._link.catch_up()
            self._link.bandwidth = bandwidth
            self._changed.notify_all()

    def inject(self, *schedule: Fault | None, on: Method = "put", repeat: bool = False) -> None:
        """Say what the next calls of one method do, one entry for each: None succeeds.

        It replaces that method's last schedule. With `repeat`, the schedule starts over at its end.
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
        """Return once that many operations are blocked, whether they are puts or not."""

        def blocked() -> int:
            return sum(operation.blocked for operation in self._held)

        with self._changed:
            if not self._changed.wait_for(lambda: blocked() >= puts, _BLOCKING_TIMEOUT):
                raise AssertionError(f"{blocked()} operations are blocked, not {puts}")

    def release(self) -> None:
        """Let every blocked or slow operation go on at once, and wait until it has ended."""
        with self._changed:
            self._link.catch_up()
            for operation in self._held:
                operation.released = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not any(operation.released for operation in self._held))

    def put(self, batch: Batch) -> None:
        self.puts.append(batch)
        self._check_up()
        if self.refused and any(record.call_id in self.refused for record in batch.records):
            self._fire("put", "refused")
            raise OSError("injected fault: refused")
        with self._faults("put", batch.nbytes) as fault:
            if fault in ("lose", "damage"):
                (self.lost if fault == "lose" else self.damaged).add(batch.key)
            self._sink.put(batch)

    def get(self, key: str) -> Batch:
        self._check_up()
        self.gets.append(key)
        with self._faults("get"):
            if key in self.lost:
                raise KeyError(key)
            batch = self._sink.get(key)
        if key in self.damaged:
            data = bytearray(batch.to_bytes())
            data[len(data) // 2] ^= 1
            return Batch.from_bytes(data)
        return batch

    def delete(self, keys: Iterable[str]) -> None:
        self._check_up()
        with self._faults("delete"):
            self._sink.delete(keys)

    def keys(self) -> list[str]:
        self._check_up()
        with self._faults("keys"):
            stored = self._sink.keys()
            return [key for key in stored if key not in self.lost]

    def _check_up(self) -> None:
        if self.down:
            raise ConnectionError("injected fault: the sink is down")

    def _fire(self, method: Method, fault: str) -> None:
        self.fired.append(fault if method == "put" else f"{method}:{fault}")

    @contextmanager
    def _faults(self, method: Method, nbytes: int = 0) -> Iterator[Fault | None]:
        """Surround a method's work with its slowness and the next fault of its schedule."""
        operation = _Operation(self.delays.get(method, 0.0), nbytes if self.bandwidth else 0)
        try:
            with self._changed:
                fault = next(self._schedules[method], None)
                if fault:
                    self._fire(method, fault)
                if fault in ("hang", "land_late"):
                    self._block(operation)
                elif operation.delay > 0 or operation.nbytes:
                    self._fire(method, "slow")
                    self._slow_down(operation)
            if fault in ("raise_before", "hang"):
                raise OSError(f"injected fault: {fault}")
            yield fault
            if fault == "raise_after":
                raise OSError(f"injected fault: {fault}")
        finally:
            with self._changed:
                if operation in self._held:
                    self._held.remove(operation)
                    self._changed.notify_all()

    def _block(self, operation: _Operation) -> None:
        operation.blocked = True
        self._held.append(operation)
        if self._clock:
            self._clock.advance(_HANG_SECONDS)
        self._changed.notify_all()
        self._changed.wait_for(lambda: operation.released)

    def _slow_down(self, operation: _Operation) -> None:
        link = self._link
        link.catch_up()
        link.waiting.append(operation)
        self._held.append(operation)
        try:
            while operation in link.waiting:
                # The real pause before each step of a manual clock lets other threads start their puts.
                woken = self._changed.wait(self._clock.poll if self._clock else link.next_step())
                link.catch_up()
                if self._clock and not woken and link.waiting[:1] == [operation]:
                    self._clock.advance(max(link.next_step(_STEPS), _ROUNDING))
                    link.catch_up()
        finally:
            if operation in link.waiting:
                link.waiting.remove(operation)
