"""Ctrl-C at a chosen point of an operation.

CPython runs a signal's handler in the main thread, when a function is entered and after a C function has
returned. A profile function sees both, so it can raise exactly where a real signal could.
"""

import dis
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, TypeVar

from hypothesis import strategies as st

from rl_checkpoint.testing.faults import METHODS, FaultySink

T = TypeVar("T")

_RESUME = dis.opmap["RESUME"]
_SINK_CODE = {getattr(FaultySink, method).__code__ for method in METHODS}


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
    """Run the operation, and raise `KeyboardInterrupt` in it at its `point`th chance. None if that struck."""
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
