"""A `Handle` to a capture in another process: both ends of each question."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rl_checkpoint import errors
from rl_checkpoint.capture.interface import Adoption, Progress, Report
from rl_checkpoint.checkpoint.handles import Handle, SilentError
from rl_checkpoint.cluster import channel
from rl_checkpoint.cluster.channel import Address, Answer
from rl_checkpoint.config import ANSWER_GRACE
from rl_checkpoint.format.batch import Pass
from rl_checkpoint.format.manifest import Position
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import Query, Streamed
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn
from rl_checkpoint.sinks.base import describe

_ERRORS = {kind.__name__: kind for kind in (*errors.CheckpointError.__subclasses__(), errors.TimedOutError)}

Locate = Callable[[Deadline, Address | None], Address]
"""Gives a capture's address, or raises `SilentError` by the deadline. If it is given an address that has
refused a connection, it waits for a new one while the host is being restarted."""


class RemoteHandle:
    """Asks over the channel. Sockets wait in real time, so deadlines are moved to the system's clock."""

    def __init__(self, host: str, locate: Locate, forget: Callable[[], None]) -> None:
        self.host, self._locate, self.forget = host, locate, forget

    def _ask(self, method: str, deadline: Deadline, *arguments: Any) -> Any:
        # A worker that reads may take any time while it makes progress, and times the sink itself. It is not
        # left on Ctrl-C either: only after its answer can the calls that it has taken be released.
        reads, clock = method in ("adopt", "find_streamed"), Clock()
        timeout = deadline.seconds if reads else deadline.remaining
        own = Deadline(clock, timeout)
        limit = Deadline(clock, timeout + ANSWER_GRACE, None if reads else deadline)
        refused = None
        while True:
            try:  # Ray's head may be dead, and then a look-up hangs.
                lookup = spawn(self._locate, limit, refused)
                address = lookup.result(Deadline(clock, limit.remaining + ANSWER_GRACE))
            except errors.TimedOutError:
                raise SilentError(f"{self.host} could not be looked up: Ray's head does not answer") from None
            question = (method, timeout if reads else own.remaining, arguments)
            try:
                error, value = channel.ask(
                    address, question, timeout + ANSWER_GRACE, Deadline(clock, math.inf) if reads else limit
                )
                break
            except TimeoutError:
                raise SilentError(f"{self.host} did not answer within {timeout:.3g} s") from None
            except OSError as cause:
                if method != "status" or address == refused:
                    where = f"{address.host}:{address.port}"
                    raise SilentError(
                        f"{self.host} is dead, or {where} cannot be reached ({cause})"
                    ) from None
                refused = address
        if error:
            raise _ERRORS.get(error, errors.CheckpointError)(f"{self.host}: {value}")
        return value

    def status(self, deadline: Deadline, anew: bool = False) -> Report:
        return _report_from(self._ask("status", deadline, anew))

    def cut(self, deadline: Deadline, lost: Collection[str], watched: Sequence[str]) -> Report:
        return _report_from(self._ask("cut", deadline, list(lost), watched))

    def adopt(
        self, table: Table, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        report, problems = self._ask("adopt", deadline, table.to_bytes(), uses, freshness)
        return Adoption(_report_from(report), problems, {})

    def release(self, call_ids: Sequence[str], deadline: Deadline) -> None:
        self._ask("release", deadline, call_ids)

    def progress(self, deadline: Deadline) -> Progress:
        metrics, source, generated, passes = self._ask("progress", deadline)
        return Progress(metrics, source, generated, list(map(Pass.parse, passes)))

    def find_streamed(self, query: Query, deadline: Deadline) -> Streamed:
        question = query._replace(known=query.known.to_bytes())  # type: ignore[arg-type]
        tables, problems, passes, first_left_out, later, damage = self._ask(
            "find_streamed", deadline, *question
        )
        return Streamed(
            {source: Table.from_bytes(table) for source, table in tables.items()},
            problems,
            {key: Pass.parse(fields) for key, fields in passes.items()},
            first_left_out,
            {
                source: [(at, Table.from_bytes(table)) for at, table in found]
                for source, found in later.items()
            },
            {key: (version, problem) for key, (version, problem) in damage.items()},
        )


def _packed(report: Report) -> tuple[object, ...]:
    return report.table.to_bytes(), *report[1:]


def _report_from(packed: list[Any]) -> Report:
    table, carried, recoveries_before, position, *rest = packed
    return Report(Table.from_bytes(table), carried, recoveries_before, Position(*position), *rest)


def respond(handle: Handle, clock: Clock, question: Any) -> Answer:
    """The worker's end. An error travels as its type's name and its text."""
    try:
        method, timeout, arguments = question
        value, undo = _answer(handle, [method, *arguments], Deadline(clock, timeout))
    except Exception as error:
        return Answer((type(error).__name__, describe(error)))
    return Answer((None, value), undo)


def _answer(handle: Handle, question: list[Any], deadline: Deadline) -> Answer:
    match question:
        case ["status", anew]:
            return Answer(_packed(handle.status(deadline, anew)))
        case ["cut", lost, watched]:
            return Answer(_packed(handle.cut(deadline, lost, watched)))
        case ["adopt", table, uses, freshness]:
            report, problems, prefixes = handle.adopt(
                Table.from_bytes(table), uses, Freshness(*freshness), deadline
            )
            adopted = list(prefixes)
            return Answer((_packed(report), problems), lambda: handle.release(adopted, deadline))
        case ["progress"]:
            return Answer(handle.progress(deadline))
        case ["release", call_ids]:
            handle.release(call_ids, deadline)
            return Answer(None)
        case ["find_streamed", keys, call_ids, known, *versions]:
            found = handle.find_streamed(Query(keys, call_ids, Table.from_bytes(known), *versions), deadline)
            tables = {source: table.to_bytes() for source, table in found.tables.items()}
            later = {
                source: [(at, table.to_bytes()) for at, table in its] for source, its in found.later.items()
            }
            return Answer((tables, found.problems, found.passes, found.first_left_out, later, found.damage))
    raise errors.CheckpointError(
        f"cannot answer {question[0]!r}: driver and workers must run the same release"
    )
