"""A `Member` in another process: both ends of each question."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rl_checkpoint import errors
from rl_checkpoint.checkpoint.handles import Adoption, Member, SilentError
from rl_checkpoint.cluster import channel
from rl_checkpoint.cluster.channel import Address, Answer
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.prefixes import Freshness
from rl_checkpoint.read.streamed_records import Lead, Traced
from rl_checkpoint.runtime.threads import in_thread, result_of
from rl_checkpoint.sinks.base import describe

_GRACE = 0.5  # For an answer that was made at the deadline to arrive.
_ERRORS = {kind.__name__: kind for kind in errors.CheckpointError.__subclasses__()}


class RemoteMember:
    def __init__(self, host: str, locate: Callable[[float], Address]) -> None:
        """`locate` gives the capture's address, or raises `SilentError` by the deadline that it is given."""
        self.host, self._locate = host, locate

    def _ask(self, method: str, timeout: float, *arguments: Any, may_work_on: bool = False) -> Any:
        deadline = time.monotonic() + timeout
        try:  # Ray's head may be dead, and then a look-up hangs.
            address = result_of(in_thread(self._locate, deadline + _GRACE), timeout + 2 * _GRACE)
        except errors.StorageError:
            raise SilentError(f"{self.host} could not be looked up: Ray's head does not answer") from None
        question = (method, max(0.0, deadline - time.monotonic()), arguments)
        try:
            limit = math.inf if may_work_on else deadline + _GRACE
            error, value = channel.ask(address, question, timeout + _GRACE, limit)
        except TimeoutError:
            raise SilentError(f"{self.host} did not answer within {timeout:.3g} s") from None
        except OSError as cause:
            where = f"{address.host}:{address.port}"
            raise SilentError(f"{self.host} is dead, or {where} cannot be reached ({cause})") from None
        if error:
            raise _ERRORS.get(error, errors.CheckpointError)(f"{self.host}: {value}")
        return value

    def status(self, timeout: float) -> Table:
        return Table.from_bytes(self._ask("status", timeout))

    def cut(self, timeout: float, lost: Sequence[str], stop: threading.Event) -> Table:
        return Table.from_bytes(self._ask("cut", timeout, lost))

    def adopt(self, table: Table, uses: dict[str, int], freshness: Freshness, timeout: float) -> Adoption:
        status, problems = self._ask("adopt", timeout, table.to_bytes(), uses, freshness, may_work_on=True)
        return Adoption(Table.from_bytes(status), problems, {})

    def metrics(self, timeout: float) -> dict[str, float]:
        return dict(self._ask("metrics", timeout))

    def release(self, call_ids: Sequence[str], timeout: float) -> None:
        self._ask("release", timeout, call_ids)

    def trace(self, leads: Sequence[Lead], call_ids: Sequence[str], timeout: float) -> Traced:
        packed = [(lead.source, lead.table.to_bytes(), lead.keys) for lead in leads]
        table, problems, holders = self._ask("trace", timeout, packed, call_ids, may_work_on=True)
        return Traced(Table.from_bytes(table), problems, holders)


def respond(member: Member, question: Any) -> Answer:
    try:
        value, undo = _answer(member, *question)
    except Exception as error:
        return Answer((type(error).__name__, describe(error)))
    return Answer((None, value), undo)


def _answer(member: Member, method: str, timeout: float, arguments: list[Any]) -> Answer:
    question: list[Any] = [method, *arguments]
    match question:
        case ["status"]:
            return Answer(member.status(timeout).to_bytes())
        case ["cut", lost]:
            return Answer(member.cut(timeout, lost, threading.Event()).to_bytes())
        case ["adopt", table, uses, freshness]:
            status, problems, prefixes = member.adopt(
                Table.from_bytes(table), uses, Freshness(*freshness), timeout
            )
            adopted = list(prefixes)
            return Answer((status.to_bytes(), problems), lambda: member.release(adopted, timeout))
        case ["metrics"]:
            return Answer(member.metrics(timeout))
        case ["release", call_ids]:
            member.release(call_ids, timeout)
            return Answer(None)
        case ["trace", packed, call_ids]:
            leads = [Lead(source, Table.from_bytes(table), keys) for source, table, keys in packed]
            found = member.trace(leads, call_ids, timeout)
            return Answer((found.table.to_bytes(), found.problems, found.holders))
    raise errors.CheckpointError(f"cannot answer {method!r}: driver and workers must run the same release")
