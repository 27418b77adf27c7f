"""What a `Checkpointer` asks of a capture, wherever that runs. Only receipts cross this line."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import singledispatch
from typing import NamedTuple, Protocol, TypeVar

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.prefixes import Freshness, read
from rl_checkpoint.read.streamed_records import Lead, Traced, trace
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.threads import in_thread

T = TypeVar("T")


class SilentError(CheckpointError):
    """A capture is dead or closed, or did not answer in time."""


class Adoption(NamedTuple):
    status: Table
    """What is durable of all the capture's calls, the new ones included."""
    problems: dict[str, str]
    prefixes: dict[str, Prefix]
    """Those that were read in this process."""


class Member(Protocol):
    """Each method returns, or raises `SilentError`, in about `timeout` seconds unless it is busy reading."""

    host: str
    """What the capture lives in. That may be restarted, and then answers with another capture."""

    def status(self, timeout: float) -> Table: ...

    def cut(self, timeout: float, lost: Sequence[str], stop: threading.Event) -> Table: ...

    def adopt(self, table: Table, uses: dict[str, int], freshness: Freshness, timeout: float) -> Adoption:
        """Read these calls from the sink and resume them: all that can be read, or none."""

    def release(self, call_ids: Sequence[str], timeout: float) -> None: ...

    def metrics(self, timeout: float) -> dict[str, float]: ...

    def trace(self, leads: Sequence[Lead], call_ids: Sequence[str], timeout: float) -> Traced: ...


class LocalMember:
    """A capture in this process. An actor serves its own through one of these."""

    def __init__(self, capture: Capture) -> None:
        capture._calls.check_not_interrupted()
        self._capture, self.host = capture, capture._loop.source

    def _check_open(self) -> None:
        if self._capture._calls.closed:
            raise SilentError(f"capture {self._capture.name!r} is closed")

    def status(self, timeout: float) -> Table:
        self._check_open()
        return self._capture._loop.status(timeout)

    def cut(self, timeout: float, lost: Sequence[str], stop: threading.Event) -> Table:
        self._check_open()
        return self._capture._loop.cut(self._capture._clock.now(), timeout, None, stop, lost)

    def adopt(self, table: Table, uses: dict[str, int], freshness: Freshness, timeout: float) -> Adoption:
        self._check_open()
        capture, problems, prefixes = self._capture, {}, {}
        try:
            for call_id, prefix, problem in read(capture._sink, table, freshness, capture._clock, uses):
                if prefix:
                    capture._resume(prefix, inherit=True)
                    prefixes[call_id] = prefix
                if problem:
                    problems[call_id] = problem
        except BaseException:
            self.release(list(prefixes), timeout)
            raise
        return Adoption(capture._loop.status(timeout), problems, prefixes)

    def release(self, call_ids: Sequence[str], timeout: float) -> None:
        live = set(self._capture.calls())
        for call_id in live.intersection(call_ids):
            self._capture.release(call_id)

    def metrics(self, timeout: float) -> dict[str, float]:
        return self._capture.metrics()

    def trace(self, leads: Sequence[Lead], call_ids: Sequence[str], timeout: float) -> Traced:
        return trace(self._capture._sink, leads, call_ids, self._capture._clock)


@singledispatch
def member_of(capture: object) -> Member:
    """`rl_checkpoint.cluster` adds Ray's actor handles."""
    raise InvalidTypeError(
        f"{checks.shown(capture)} is neither a Capture nor the handle of an actor that derives from "
        "rl_checkpoint.cluster.CaptureActor (import that module first)"
    )


member_of.register(Capture, LocalMember)


def members_of(captures: Iterable[object]) -> list[Member]:
    if isinstance(captures, str) or not isinstance(captures, Iterable):
        raise InvalidTypeError(f"captures must be a list, not {checks.shown(captures)}")
    given = list(captures)
    members = [member_of(capture) for capture in given]
    if len(set(given)) < len(given):
        raise InvalidValueError("a capture stands twice in captures")
    return members


def ask_all(members: Iterable[Member], question: Callable[[Member], T]) -> list[Future[T]]:
    return [in_thread(question, member) for member in members]
