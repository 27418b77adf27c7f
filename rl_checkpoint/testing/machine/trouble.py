"""What goes wrong during one operation: faults of the sink, and Ctrl-C at a chosen point."""

import dis
import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, TypeVar

from hypothesis import strategies as st

from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.faults import METHODS, Fault, FaultySink, Method
from rl_checkpoint.testing.machine.job import Job

T = TypeVar("T")

# A put that lies is no fault that a cut can see. The rule `damage` covers those.
_SEEN: list[Fault] = ["raise_before", "raise_after", "hang", "land_late"]


_RESUME = dis.opmap["RESUME"]
_SINK_CODE = {getattr(FaultySink, method).__code__ for method in METHODS}


@dataclass(frozen=True)
class Trouble:
    """Arguments for `FaultySink.inject`. The default is no trouble."""

    schedule: Sequence[Fault | None] = ()
    on: Method = "put"
    repeat: bool = False


NO_TROUBLE = Trouble()
_FAULTS = st.sampled_from(_SEEN)
PUT_TROUBLE = st.builds(Trouble, strategies.fault_schedules(_SEEN))
FAILING_PUTS = st.just(Trouble(["raise_before"], repeat=True)) | st.builds(
    lambda first, rest: Trouble([first, *rest]), _FAULTS, strategies.fault_schedules(_SEEN)
)
"""Trouble that the very first put meets."""
READ_TROUBLE = st.builds(
    Trouble,
    st.tuples(_FAULTS) | st.tuples(st.none(), _FAULTS),
    st.sampled_from(["keys", "get"]),
    st.booleans(),
)
DELETE_TROUBLE = st.builds(Trouble, st.tuples(_FAULTS), st.just("delete"), st.booleans())


class Exposure:
    """Runs one operation on a sink that is in trouble, and tells afterwards what it met."""

    def __init__(self, job: Job, trouble: Trouble) -> None:
        self._job, self._trouble = job, trouble
        self._since = len(job.sink.fired)

    @property
    def fired(self) -> list[str]:
        return self._job.sink.fired[self._since :]

    def hung(self) -> bool:
        return any(fault.endswith(("hang", "land_late")) for fault in self.fired)

    def run(self, operation: Callable[[], T], what: str) -> T:
        job, trouble = self._job, self._trouble
        job.make_room_for_puts()
        job.sink.inject(*trouble.schedule, on=trouble.on, repeat=trouble.repeat)
        try:
            result = job.patiently(operation, f"{what} under {trouble}", self.hung)
            if trouble.on in ("keys", "delete"):  # A save's sweep is to meet the trouble too.
                job.wait_for_sweep(self.hung)
            return result
        finally:
            job.sink.inject(on=trouble.on)
            if trouble.on != "put":
                job.settle()


@dataclass(frozen=True)
class Interrupts:
    """Where the tries of one operation are interrupted: at point `first`, then ever later."""

    first: int
    percent: int
    """How much further than the one before each try gets."""

    def points(self) -> Iterator[int]:
        point = self.first
        while True:
            yield point
            point += 1 + point * self.percent // 100


INTERRUPTS = st.builds(Interrupts, st.integers(1, 100), st.integers(20, 80))


class _InjectedInterrupt(KeyboardInterrupt):
    """Stands for Ctrl-C. A real one is not of this class, so it still ends the test."""


@dataclass(frozen=True)
class Finished(Generic[T]):
    """The result of an operation that ended before the point of its interrupt."""

    value: T


def _can_strike(frame: FrameType, event: str) -> bool:
    # A generator that is being closed is entered too, but not through RESUME, which is what checks.
    if event != "c_return" and (event != "call" or frame.f_code.co_code[frame.f_lasti] != _RESUME):
        return False
    return frame.f_code is not interrupt.__code__


def _is_in_the_sink(frame: FrameType | None) -> bool:
    """A sink need not survive an interrupt inside its own methods."""
    while frame and frame.f_code is not interrupt.__code__:
        if frame.f_code in _SINK_CODE:
            return True
        frame = frame.f_back
    return False


def interrupt(operation: Callable[[], T], point: int) -> Finished[T] | None:
    """Run the operation, and raise `KeyboardInterrupt` in it at its `point`th chance. None if that struck.

    CPython runs a signal's handler in the main thread, when a function is entered and after a C function has
    returned. A profile function sees both, so it can raise exactly where a real signal could.
    """
    if threading.current_thread() is not threading.main_thread():
        return Finished(operation())
    chances, struck = 0, False

    def profile(frame: FrameType, event: str, argument: object) -> None:
        nonlocal chances, struck
        if not struck and _can_strike(frame, event):
            chances += 1
            if chances >= point and not _is_in_the_sink(frame):
                struck = True
                raise _InjectedInterrupt

    def drop(unraisable: Any) -> None:
        # Python discards an interrupt that strikes in a finalizer, and the operation goes on.
        nonlocal struck
        if isinstance(unraisable.exc_value, _InjectedInterrupt):
            struck = False
        else:
            hook(unraisable)

    hook, profiler, collects = sys.unraisablehook, sys.getprofile(), gc.isenabled()
    gc.disable()  # A collection would run the finalizers of other code in the midst of this.
    sys.unraisablehook = drop
    try:
        sys.setprofile(profile)
        value = operation()
    except _InjectedInterrupt:
        return None
    finally:
        sys.setprofile(profiler)
        sys.unraisablehook = hook
        if collects:
            gc.enable()
    assert not struck, "all or nothing: an interrupt was swallowed"
    return Finished(value)
