"""How a `Checkpointer` opens and reaches its captures, wherever they run.

A `CaptureSpec` opens a capture in any process. A `CaptureHandle` then carries the driver's requests to it:
directly for a capture in this process, and through `cluster/remote.py` for one in a Ray actor. Requests and
answers hold tables of calls. The tokens themselves go only through the sink.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Protocol

from rl_checkpoint.capture.capture import Capture, capture_over, interface_of
from rl_checkpoint.capture.interface import Adoption, CaptureInterface, CaptureProgress, CaptureReport
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format import keys
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import StreamedCalls, StreamedQuery, find_streamed
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink


@dataclass(eq=False)
class RecoveryCount:
    """Counts a run's recoveries, to tell without a clock whether a capture was opened after one of them.

    A spec shares the run's counter, and a pickled spec has the count as of its pickling. So a capture
    whose count is above that at a recovery was certainly opened after that recovery.
    """

    count: int = 0


@dataclass(frozen=True)
class CaptureSpec:
    """A picklable recipe for a capture of a run. `Checkpointer.capture_spec` makes it.

    Attributes:
        name: The capture's name.
        config: How the capture batches, retries and streams its writes.
    """

    name: str
    config: SaveConfig
    _sink: Sink = field(repr=False)
    _run_id: str = field(repr=False)
    _epoch: int = field(repr=False)
    _clock: Clock = field(repr=False)
    _recoveries: RecoveryCount = field(repr=False, compare=False)

    def open(self) -> Capture:
        """Opens the capture in this process. A spec can be opened again, as when Ray restarts an actor.

        Returns:
            A new, empty `Capture`, which shares no calls with earlier openings.
        """
        source = keys.new_source(self._clock.unix_time(), self._run_id, self._epoch, self.name)
        return capture_over(
            CaptureInterface(self._sink, self.config, self._clock, source, self.name, self._recoveries.count)
        )


class SilentError(CheckpointError):
    """A capture is dead or closed, or did not answer in time."""


class CaptureHandle(Protocol):
    """The requests that a `Checkpointer` makes of one capture.

    Each method returns or raises by its deadline. `adopt` and `find_streamed` read from the sink, and go on
    for as long as they make progress.
    """

    host: str
    """Names what the capture lives in, such as a Ray actor. A restarted host answers with a new capture."""
    remove_address: Callable[[], None]
    """Removes the address that the host has published. The function does not keep the host alive."""

    def status(self, deadline: Deadline, reset_releases: bool = False) -> CaptureReport:
        """Asks what is durable now, and writes nothing. It waits for a host that is being restarted.

        Args:
            deadline: When to give up.
            reset_releases: Makes the capture forget the releases that its next `cut` would report.

        Returns:
            The capture's report on all its calls.

        Raises:
            SilentError: The capture is dead or closed, or did not answer in time.
        """

    def cut(self, deadline: Deadline, lost: Collection[str], watched: Sequence[str]) -> CaptureReport:
        """Makes the capture write its unsaved tokens.

        Args:
            deadline: When the capture must answer, with whatever is durable by then.
            lost: The keys of batches that the sink has lost. Their calls are written again.
            watched: Call ids. The report says which of these the capture has released.

        Returns:
            The capture's report on all its calls.

        Raises:
            SilentError: The capture is dead or closed, or did not answer in time.
        """

    def adopt(
        self, table: ReceiptTable, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        """Makes the capture read calls from the sink, and resume them.

        Args:
            table: The calls, and the batches that hold them.
            uses: For each batch, how many calls it holds, counting those that go to other captures.
            freshness: The accepted policy versions. A call with other tokens goes back to its prompt.
            deadline: Bounds each wait for the sink.

        Returns:
            The capture's new report, and the problems of calls that were damaged or too stale.

        Raises:
            SilentError: The capture is dead or closed, or has stopped answering.
            StorageError: The sink is down, or made no progress. The capture then keeps none of the calls.
        """

    def release(self, call_ids: Sequence[str], deadline: Deadline) -> None:
        """Makes the capture drop calls, to undo `adopt`.

        Args:
            call_ids: The calls. Those that the capture does not hold are ignored.
            deadline: When to give up.

        Raises:
            SilentError: The capture's process is dead, or did not answer in time.
        """

    def progress(self, deadline: Deadline) -> CaptureProgress:
        """Asks for the capture's metrics.

        Args:
            deadline: When to give up.

        Returns:
            The metrics, and the counts from which `tokens_at_risk` is computed.

        Raises:
            SilentError: The capture's process is dead, or did not answer in time.
        """

    def find_streamed(self, query: StreamedQuery, deadline: Deadline) -> StreamedCalls:
        """Searches the sink for other captures' records, so that the driver need not read their tokens.

        Args:
            query: The batches to read, and the calls to look for.
            deadline: Bounds each wait for the sink.

        Returns:
            The newest chain of each call that was found.

        Raises:
            SilentError: The capture's process is dead, or has stopped answering.
            StorageError: The sink is down, or made no progress.
        """


class LocalHandle:
    """The handle of a capture in this process. A Ray actor answers the driver through one of these."""

    def __init__(self, capture: Capture) -> None:
        self._capture = interface_of(capture)
        self._capture.check_caller()
        self.host = self._capture.source
        self.remove_address = lambda: None  # A local capture publishes no address.

    def _open_capture(self) -> CaptureInterface:
        if self._capture.closed:
            raise SilentError(f"capture {self._capture.name!r} is closed")
        return self._capture

    def status(self, deadline: Deadline, reset_releases: bool = False) -> CaptureReport:
        if reset_releases:
            self._capture.calls.watch(None)
        return self._open_capture().status(deadline)

    def cut(self, deadline: Deadline, lost: Collection[str], watched: Sequence[str]) -> CaptureReport:
        return self._open_capture().cut(deadline, lost)._replace(released=self._capture.calls.watch(watched))

    def adopt(
        self, table: ReceiptTable, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        return self._open_capture().adopt(table, uses, freshness, deadline)

    def release(self, call_ids: Sequence[str], deadline: Deadline) -> None:
        self._capture.release(call_ids)

    def progress(self, deadline: Deadline) -> CaptureProgress:
        return self._capture.progress()

    def find_streamed(self, query: StreamedQuery, deadline: Deadline) -> StreamedCalls:
        return find_streamed(Fetcher(self._capture.sink, deadline), query)


@singledispatch
def handle_of(capture: object) -> CaptureHandle:
    """Returns the handle of an item in `captures=`.

    Importing `rl_checkpoint.cluster` registers Ray actors.
    """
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


def handles_of(captures: Iterable[object]) -> list[CaptureHandle]:
    """Checks a user's `captures=` argument, and returns a handle for each item."""
    if isinstance(captures, str) or not isinstance(captures, Iterable):
        raise InvalidTypeError(f"captures must be a list, not {checks.shown(captures)}")
    given = list(captures)
    handles = [handle_of(capture) for capture in given]
    if len(set(given)) < len(given):
        raise InvalidValueError("a capture stands twice in captures")
    return handles
