"""Injects what can go wrong during one operation: faults of the sink, and Ctrl-C at a chosen point.

The state machine's rules draw a `FaultSchedule` or an `InterruptSchedule` from the strategies here.
"""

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
from rl_checkpoint.testing.machine.job import JobUnderTest

T = TypeVar("T")

# A cut cannot see that a put which succeeded has lost or damaged its batch. The rule `damage` covers those.
_VISIBLE_FAULTS: list[Fault] = ["raise_before", "raise_after", "hang", "land_late"]
_RESUME = dis.opmap["RESUME"]
_SINK_CODE = {getattr(FaultySink, method).__code__ for method in METHODS}


@dataclass(frozen=True)
class FaultSchedule:
    """The arguments of one `FaultySink.inject`. The default has no faults."""

    schedule: Sequence[Fault | None] = ()
    on: Method = "put"
    repeat: bool = False


NO_FAULTS = FaultSchedule()
_ANY_VISIBLE_FAULT = st.sampled_from(_VISIBLE_FAULTS)
PUT_FAULTS = st.builds(FaultSchedule, strategies.fault_schedules(_VISIBLE_FAULTS))
FAILING_PUTS = st.just(FaultSchedule(["raise_before"], repeat=True)) | st.builds(
    lambda first, rest: FaultSchedule([first, *rest]),
    _ANY_VISIBLE_FAULT,
    strategies.fault_schedules(_VISIBLE_FAULTS),
)
"""Schedules in which the very first put has a fault."""
READ_FAULTS = st.builds(
    FaultSchedule,
    st.tuples(_ANY_VISIBLE_FAULT) | st.tuples(st.none(), _ANY_VISIBLE_FAULT),
    st.sampled_from(["keys", "get"]),
    st.booleans(),
)
DELETE_FAULTS = st.builds(FaultSchedule, st.tuples(_ANY_VISIBLE_FAULT), st.just("delete"), st.booleans())


class FaultInjector:
    """Runs one operation under a schedule of faults, and tells afterwards which of them fired."""

    def __init__(self, job: JobUnderTest, faults: FaultSchedule) -> None:
        self._job = job
        self._faults = faults
        self._fired_before = len(job.sink.fired)

    @property
    def fired(self) -> list[str]:
        """The faults that have fired since this injector was made."""
        return self._job.sink.fired[self._fired_before :]

    def hung(self) -> bool:
        """Returns whether any of those faults has blocked an operation."""
        return any(fault.endswith(("hang", "land_late")) for fault in self.fired)

    def run(self, operation: Callable[[], T], what: str) -> T:
        """Runs the operation under the faults, and returns its result. `what` names it in a failure.

        Blocked puts stay blocked afterwards, so that they can land during a later step. Any other blocked
        operation is released.
        """
        job = self._job
        faults = self._faults
        job.make_room_for_puts()
        job.sink.inject(*faults.schedule, on=faults.on, repeat=faults.repeat)
        try:
            result = job.run_with_watchdog(operation, f"{what} under {faults}", self.hung)
            if faults.on in ("keys", "delete"):  # A save's sweep must meet the faults too.
                job.wait_for_sweep(self.hung)
            return result
        finally:
            job.sink.inject(on=faults.on)
            if faults.on != "put":
                job.finish_pending_io()


@dataclass(frozen=True)
class InterruptSchedule:
    """Where the tries of one operation are interrupted: at point `first`, and then ever later."""

    first: int
    percent: int
    """By what percentage each try gets further than the one before."""

    def points(self) -> Iterator[int]:
        """Yields the `point` to pass to `interrupt` for each try, without end."""
        point = self.first
        while True:
            yield point
            point += 1 + point * self.percent // 100


INTERRUPTS = st.builds(InterruptSchedule, st.integers(1, 100), st.integers(20, 80))


class _InjectedInterrupt(KeyboardInterrupt):
    """Stands for Ctrl-C. A real Ctrl-C is not of this class, so it still ends the test."""


@dataclass(frozen=True)
class OperationResult(Generic[T]):
    """What an operation returned. The wrapper tells a result of None from an interrupted operation."""

    value: T


def _is_interruptible(frame: FrameType, event: str) -> bool:
    """Returns whether a real signal could be handled at this event of a profile function."""
    # CPython looks for signals in the opcode RESUME. A generator that is being closed is entered without it.
    if event != "c_return" and (event != "call" or frame.f_code.co_code[frame.f_lasti] != _RESUME):
        return False
    return frame.f_code is not interrupt.__code__


def _is_in_the_sink(frame: FrameType | None) -> bool:
    """Returns whether one of the sink's methods is running. A sink need not survive an interrupt there."""
    while frame and frame.f_code is not interrupt.__code__:
        if frame.f_code in _SINK_CODE:
            return True
        frame = frame.f_back
    return False


def interrupt(operation: Callable[[], T], point: int) -> OperationResult[T] | None:
    """Runs the operation, and raises `KeyboardInterrupt` in it at the `point`th place where Ctrl-C could.

    Returns None if the operation was interrupted, and its result if it ended before that place. Outside the
    main thread, nothing is interrupted.

    CPython runs a signal's handler in the main thread, when a function is entered and after a C function has
    returned. A profile function sees both events, so it can raise exactly where a real signal could.
    """
    if threading.current_thread() is not threading.main_thread():
        return OperationResult(operation())
    points_passed = 0
    is_raised = False

    def profile(frame: FrameType, event: str, argument: object) -> None:
        nonlocal points_passed, is_raised
        if not is_raised and _is_interruptible(frame, event):
            points_passed += 1
            if points_passed >= point and not _is_in_the_sink(frame):
                is_raised = True
                raise _InjectedInterrupt

    def on_unraisable(unraisable: Any) -> None:
        # Python discards an interrupt that is raised in a finalizer, and the operation goes on.
        nonlocal is_raised
        if isinstance(unraisable.exc_value, _InjectedInterrupt):
            is_raised = False
        else:
            earlier_hook(unraisable)

    earlier_hook = sys.unraisablehook
    earlier_profiler = sys.getprofile()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # A collection would run the finalizers of other code in the middle of the operation.
    sys.unraisablehook = on_unraisable
    try:
        sys.setprofile(profile)
        value = operation()
    except _InjectedInterrupt:
        return None
    finally:
        sys.setprofile(earlier_profiler)
        sys.unraisablehook = earlier_hook
        if was_gc_enabled:
            gc.enable()
    assert not is_raised, "all or nothing: an interrupt was swallowed"
    return OperationResult(value)
