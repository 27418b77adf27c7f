"""Carries the requests of a `CaptureHandle` to a capture in another process.

`RemoteHandle` encodes each request in the driver, and `respond` decodes and answers it in the worker. The two
must agree on every field, so they are in one file. `channel.py` moves the bytes.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rl_checkpoint import errors
from rl_checkpoint.capture.interface import Adoption, CaptureProgress, CaptureReport
from rl_checkpoint.checkpoint.handles import CaptureHandle, SilentError
from rl_checkpoint.cluster import channel
from rl_checkpoint.cluster.channel import ChannelAddress, ChannelReply
from rl_checkpoint.config import ANSWER_GRACE
from rl_checkpoint.format.batch import SavePass
from rl_checkpoint.format.manifest import CapturePosition
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import StreamedCalls, StreamedQuery
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.sinks.base import describe

_ERRORS = {kind.__name__: kind for kind in (*errors.CheckpointError.__subclasses__(), errors.TimedOutError)}
"""The error types that the driver raises again by name. Any other becomes a `CheckpointError`."""

Locate = Callable[[Deadline, ChannelAddress | None], ChannelAddress]
"""Returns a capture's address, or raises `SilentError` by the deadline.

If it is given an address that has refused a connection, it waits for a new one while the host is being
restarted.
"""


class RemoteHandle:
    """The `CaptureHandle` of a capture in another process. `locate` finds its address for each request."""

    def __init__(self, host: str, locate: Locate, remove_address: Callable[[], None]) -> None:
        self.host = host
        self._locate = locate
        self.remove_address = remove_address

    def _ask(self, method: str, deadline: Deadline, *arguments: Any) -> Any:
        """Sends one request. Sockets wait in real time, so its deadlines are moved to the system's clock."""
        # A worker that reads from the sink may take any time while it makes progress, and applies the timeout
        # to the sink itself. Ctrl-C does not end the wait either, since the calls that the worker is adopting
        # can be released only after it has answered.
        is_reading = method in ("adopt", "find_streamed")
        clock = Clock()
        timeout = deadline.seconds if is_reading else deadline.remaining
        work_deadline = Deadline(clock, timeout)
        reply_deadline = Deadline(clock, timeout + ANSWER_GRACE, None if is_reading else deadline)
        refused = None
        while True:
            # The look-up runs in a thread, because it hangs if Ray's head node is dead.
            try:
                lookup = spawn(self._locate, reply_deadline, refused)
                address = lookup.result(Deadline(clock, reply_deadline.remaining + ANSWER_GRACE))
            except errors.TimedOutError:
                raise SilentError(f"{self.host} could not be looked up: Ray's head does not answer") from None
            question = (method, timeout if is_reading else work_deadline.remaining, arguments)
            try:
                error, value = channel.ask(
                    address,
                    question,
                    timeout + ANSWER_GRACE,
                    Deadline(clock, math.inf) if is_reading else reply_deadline,
                )
                break
            except TimeoutError:
                raise SilentError(f"{self.host} did not answer within {timeout:.3g} s") from None
            except OSError as cause:
                # Only `status` waits for a restarted worker, and only if that has a new address.
                if method != "status" or address == refused:
                    where = f"{address.host}:{address.port}"
                    raise SilentError(
                        f"{self.host} is dead, or {where} cannot be reached ({cause})"
                    ) from None
                refused = address
        if error:
            raise _ERRORS.get(error, errors.CheckpointError)(f"{self.host}: {value}")
        return value

    def status(self, deadline: Deadline, reset_releases: bool = False) -> CaptureReport:
        return _unpack_report(self._ask("status", deadline, reset_releases))

    def cut(self, deadline: Deadline, lost: Collection[str], watched: Sequence[str]) -> CaptureReport:
        return _unpack_report(self._ask("cut", deadline, list(lost), watched))

    def adopt(
        self, table: ReceiptTable, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        report, problems = self._ask("adopt", deadline, table.to_bytes(), uses, freshness)
        return Adoption(_unpack_report(report), problems, {})

    def release(self, call_ids: Sequence[str], deadline: Deadline) -> None:
        self._ask("release", deadline, call_ids)

    def progress(self, deadline: Deadline) -> CaptureProgress:
        metrics, source, generated, passes = self._ask("progress", deadline)
        return CaptureProgress(metrics, source, generated, list(map(SavePass.parse, passes)))

    def find_streamed(self, query: StreamedQuery, deadline: Deadline) -> StreamedCalls:
        question = query._replace(known=query.known.to_bytes())  # type: ignore[arg-type]
        tables, problems, passes, first_left_out, later, damage = self._ask(
            "find_streamed", deadline, *question
        )
        return StreamedCalls(
            {source: ReceiptTable.from_bytes(table) for source, table in tables.items()},
            problems,
            {key: SavePass.parse(fields) for key, fields in passes.items()},
            first_left_out,
            {
                source: [(version, ReceiptTable.from_bytes(table)) for version, table in found]
                for source, found in later.items()
            },
            {key: (version, problem) for key, (version, problem) in damage.items()},
        )


def _pack_report(report: CaptureReport) -> tuple[object, ...]:
    return report.table.to_bytes(), *report[1:]


def _unpack_report(packed: list[Any]) -> CaptureReport:
    table, carried, recoveries_before, position, *rest = packed
    return CaptureReport(
        ReceiptTable.from_bytes(table), carried, recoveries_before, CapturePosition(*position), *rest
    )


def respond(handle: CaptureHandle, clock: Clock, question: Any) -> ChannelReply:
    """Answers one question in the worker. An error is sent back as the name of its type and its text."""
    try:
        method, timeout, arguments = question
        value, undo = _answer(handle, [method, *arguments], Deadline(clock, timeout))
    except Exception as error:
        return ChannelReply((type(error).__name__, describe(error)))
    return ChannelReply((None, value), undo)


def _answer(handle: CaptureHandle, question: list[Any], deadline: Deadline) -> ChannelReply:
    match question:
        case ["status", reset_releases]:
            return ChannelReply(_pack_report(handle.status(deadline, reset_releases)))
        case ["cut", lost, watched]:
            return ChannelReply(_pack_report(handle.cut(deadline, lost, watched)))
        case ["adopt", table, uses, freshness]:
            report, problems, prefixes = handle.adopt(
                ReceiptTable.from_bytes(table), uses, Freshness(*freshness), deadline
            )
            adopted = list(prefixes)
            return ChannelReply((_pack_report(report), problems), lambda: handle.release(adopted, deadline))
        case ["progress"]:
            return ChannelReply(handle.progress(deadline))
        case ["release", call_ids]:
            handle.release(call_ids, deadline)
            return ChannelReply(None)
        case ["find_streamed", keys, call_ids, known, *versions]:
            found = handle.find_streamed(
                StreamedQuery(keys, call_ids, ReceiptTable.from_bytes(known), *versions), deadline
            )
            tables = {source: table.to_bytes() for source, table in found.tables.items()}
            later = {
                source: [(version, table.to_bytes()) for version, table in versions_found]
                for source, versions_found in found.later.items()
            }
            return ChannelReply(
                (tables, found.problems, found.passes, found.first_left_out, later, found.damage)
            )
    raise errors.CheckpointError(
        f"cannot answer {question[0]!r}: driver and workers must run the same release"
    )
