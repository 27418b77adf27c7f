"""How a `Checkpointer` reaches a capture, wherever that runs. Between processes, no tokens are sent."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import singledispatch
from typing import Protocol

from rl_checkpoint.capture.capture import Capture, interface_of
from rl_checkpoint.capture.interface import Adoption, CaptureInterface, Progress, Report
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import Query, Streamed, find_streamed
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Deadline


class SilentError(CheckpointError):
    """A capture is dead or closed, or did not answer in time."""


class Handle(Protocol):
    """Each method returns or raises by its deadline. Those that read go on while they make progress."""

    host: str
    """What the capture lives in. That may be restarted, and then answers with another capture."""
    forget: Callable[[], None]
    """Removes what the host has published about itself. It does not keep the host alive."""

    def status(self, deadline: Deadline, anew: bool = False) -> Report:
        """It waits for a host that is being restarted. With `anew`, earlier releases are forgotten."""

    def cut(self, deadline: Deadline, lost: Collection[str], watched: Sequence[str]) -> Report:
        """The report says which of the `watched` calls the capture has released."""

    def adopt(
        self, table: Table, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption: ...

    def release(self, call_ids: Sequence[str], deadline: Deadline) -> None: ...

    def progress(self, deadline: Deadline) -> Progress: ...

    def find_streamed(self, query: Query, deadline: Deadline) -> Streamed:
        """Search the sink for another capture's records, so that the driver need not read them."""


class LocalHandle:
    """A capture in this process. An actor serves its own through one of these."""

    def __init__(self, capture: Capture) -> None:
        self._capture = interface_of(capture)
        self._capture.check_caller()
        self.host = self._capture.source
        self.forget = lambda: None  # Nothing is published.

    def _open(self) -> CaptureInterface:
        if self._capture.closed:
            raise SilentError(f"capture {self._capture.name!r} is closed")
        return self._capture

    def status(self, deadline: Deadline, anew: bool = False) -> Report:
        if anew:
            self._capture.calls.watch(None)
        return self._open().status(deadline)

    def cut(self, deadline: Deadline, lost: Collection[str], watched: Sequence[str]) -> Report:
        return self._open().cut(deadline, lost)._replace(released=self._capture.calls.watch(watched))

    def adopt(
        self, table: Table, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        return self._open().adopt(table, uses, freshness, deadline)

    def release(self, call_ids: Sequence[str], deadline: Deadline) -> None:
        self._capture.release(call_ids)

    def progress(self, deadline: Deadline) -> Progress:
        return self._capture.progress()

    def find_streamed(self, query: Query, deadline: Deadline) -> Streamed:
        return find_streamed(Fetcher(self._capture.sink, deadline), query)


@singledispatch
def handle_of(capture: object) -> Handle:
    """`rl_checkpoint.cluster` adds Ray's actor handles."""
    if any(kind.__name__ == "ClientActorHandle" for kind in type(capture).__mro__):
        raise InvalidTypeError(
            "an actor's handle from Ray Client (ray://) cannot be used, since the driver must reach its "
            "workers' ports and the store: run the driver inside the cluster, for example as a Ray job"
        )
    raise InvalidTypeError(
        f"{checks.shown(capture)} is neither a Capture nor the handle of an actor that derives from "
        "rl_checkpoint.cluster.CaptureActor (import that module first)"
    )


handle_of.register(Capture, LocalHandle)


def handles_of(captures: Iterable[object]) -> list[Handle]:
    if isinstance(captures, str) or not isinstance(captures, Iterable):
        raise InvalidTypeError(f"captures must be a list, not {checks.shown(captures)}")
    given = list(captures)
    handles = [handle_of(capture) for capture in given]
    if len(set(given)) < len(given):
        raise InvalidValueError("a capture stands twice in captures")
    return handles
