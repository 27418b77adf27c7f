"""A sink wrapper that records what it is asked, and fails on demand."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Literal, get_args

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format.batch import Batch
from rl_checkpoint.sinks import open_sink
from rl_checkpoint.sinks.base import Sink, is_durable
from rl_checkpoint.testing.clock import ManualClock

Fault = Literal["raise_before", "raise_after", "hang", "land_late", "lose", "damage"]
FAULTS: tuple[Fault, ...] = get_args(Fault)

_HANG_SECONDS = 3_600.0
_REAL_PATIENCE = 60.0


class FaultySink:
    """Wraps a sink (by default a new one in memory). What a put can be made to do:

    - `raise_before`, `raise_after`: raise `OSError`, before or after storing;
    - `hang`, `land_late`: block until `release`, and then raise, or store;
    - `lose`, `damage`: succeed, though the batch is absent, or reads back with a flipped bit.

    Given a `ManualClock`, a put that blocks moves it on by an hour, so that deadlines pass at once.
    """

    def __init__(self, sink: Sink | None = None, *, clock: ManualClock | None = None) -> None:
        self._sink = open_sink("memory://") if sink is None else sink
        self._clock = clock
        self.durable = is_durable(self._sink)
        self.puts: list[Batch] = []
        """Every batch that was put, whatever became of it."""
        self.gets: list[str] = []
        self.fired: list[Fault] = []
        """The injected faults that a put has met."""
        self.lost: set[str] = set()
        """Keys that seem absent. Add to it and take from it freely."""
        self.damaged: set[str] = set()
        """Keys that read back damaged. Add to it and take from it freely."""
        self.down = False
        """While it is set, every method raises `ConnectionError`."""
        self._changed = threading.Condition()
        self._schedule: deque[Fault | None] = deque()
        self._releases = 0
        self._blocked = 0

    def inject(self, *schedule: Fault | None) -> None:
        """Say what the next puts do, one entry for each: None succeeds. It replaces the last schedule."""
        for fault in schedule:
            if fault is not None and fault not in FAULTS:
                raise InvalidValueError(f"unknown fault {fault!r}: choose from {', '.join(FAULTS)}")
        with self._changed:
            self._schedule = deque(schedule)

    def wait_until_blocked(self, puts: int = 1) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._blocked >= puts, _REAL_PATIENCE):
                raise AssertionError(f"{self._blocked} puts are blocked, not {puts}")

    def release(self) -> None:
        """Let every blocked put go on, and wait until it has ended."""
        with self._changed:
            while self._blocked:
                self._releases += 1
                self._changed.notify_all()
                self._changed.wait(0.01)

    def _check_up(self) -> None:
        if self.down:
            raise ConnectionError("injected fault: the sink is down")

    def put(self, batch: Batch) -> None:
        with self._changed:
            self.puts.append(batch)
            self._check_up()
            fault = self._schedule.popleft() if self._schedule else None
            if fault:
                self.fired.append(fault)
            blocks = fault in ("hang", "land_late")
            if blocks:
                self._block()
        try:
            self._put(batch, fault)
        finally:
            with self._changed:
                self._blocked -= blocks
                self._changed.notify_all()

    def _block(self) -> None:
        self._blocked += 1
        releases = self._releases
        if self._clock:
            self._clock.advance(_HANG_SECONDS)
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._releases != releases)

    def _put(self, batch: Batch, fault: Fault | None) -> None:
        if fault in ("raise_before", "hang"):
            raise OSError(f"injected fault: {fault}")
        if fault in ("lose", "damage"):
            (self.lost if fault == "lose" else self.damaged).add(batch.key)
        self._sink.put(batch)
        if fault == "raise_after":
            raise OSError(f"injected fault: {fault}")

    def get(self, key: str) -> Batch:
        self._check_up()
        self.gets.append(key)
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
        self._sink.delete(keys)

    def keys(self) -> list[str]:
        self._check_up()
        stored = self._sink.keys()
        return [key for key in stored if key not in self.lost]
