"""Handing durable calls to captures, after a restart or a worker's death.

Invariant: it ends with each call that can be read on exactly one capture, or takes back all that it gave.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import numpy as np

from rl_checkpoint.checkpoint.assign import assign
from rl_checkpoint.checkpoint.handles import Adoption, Member, ask_all
from rl_checkpoint.checkpoint.incarnations import Roster
from rl_checkpoint.checkpoint.results import LazyPrefixes, Recovered
from rl_checkpoint.errors import CheckpointError, InvalidValueError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.prefixes import Freshness, Restored, absences, uses_of
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.threads import result_of


class Handover:
    def __init__(self, roster: Roster, members: list[Member], timeout: float) -> None:
        """Make sure that every capture is there, before anything changes."""
        self._roster, self._timeout = roster, timeout
        self._given: dict[Member, tuple[Table, Future[Adoption]]] = {}
        answers = ask_all(members, lambda member: member.status(timeout))
        self.statuses = {member: result_of(answer) for member, answer in zip(members, answers, strict=True)}
        names: set[str] = set()
        for status in self.statuses.values():
            if not roster.heard(status):
                raise InvalidValueError(f"capture {status.name!r} was retired by recover: open a new one")
            if status.name in names:
                raise InvalidValueError(f"two captures are named {status.name!r}")
            names.add(status.name)
        self.sources = {status.source for status in self.statuses.values()}

    def check_can_take(self, call_ids: list[str]) -> None:
        if call_ids and not self.statuses:
            raise InvalidValueError(
                f"{len(call_ids)} calls need a capture to go on in. "
                "To only look at them, open with read_only=True"
            )
        wanted = set(call_ids)
        for status in self.statuses.values():
            if held := [call_id for call_id in status.call_ids if call_id in wanted]:
                raise InvalidValueError(f"capture {status.name!r} already holds {checks.some(held)}")

    def give(self, table: Table, freshness: Freshness, read: Callable[[Table], Restored]) -> Recovered:
        problems = absences(table)
        table = table.take(np.flatnonzero(table.depths))
        assignment: dict[str, str] = {}
        loaded: dict[str, Prefix] = {}
        for share, adoption in self._adopt(table, freshness):
            problems |= adoption.problems
            loaded |= adoption.prefixes
            held = adoption.status.rows
            assignment |= {call_id: adoption.status.name for call_id in share.call_ids if call_id in held}
        return Recovered(LazyPrefixes(table.only(assignment), loaded, read, problems), problems, assignment)

    def _adopt(self, table: Table, freshness: Freshness) -> list[tuple[Table, Adoption]]:
        if not table.call_ids:
            return []
        rows = assign(table.remaining, [status.remaining for status in self.statuses.values()])
        shares = {
            member: table.take(its) for member, its in zip(self.statuses, rows, strict=True) if len(its)
        }
        for member, share in shares.items():
            self._roster.handing(self.statuses[member].source, share)
        uses = uses_of(table)

        def adopt(member: Member) -> Adoption:
            share = shares[member]
            return member.adopt(share, {key: uses[key] for key in share.keys}, freshness, self._timeout)

        self._given = dict(
            zip(shares, zip(shares.values(), ask_all(shares, adopt), strict=True), strict=True)
        )
        adoptions = [(share, result_of(answer)) for share, answer in self._given.values()]
        for share, adoption in adoptions:
            self._roster.heard(adoption.status)
            self._roster.handed(adoption.status.source, share)
        return adoptions

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Whatever fails or interrupts the work around it takes back what was given."""
        if kind is None:
            for member, status in self.statuses.items():
                self._roster.is_first_on(member.host, status.source)
        else:
            for taken in ask_all(self._given, self._take_back):
                result_of(taken)

    def _take_back(self, member: Member) -> None:
        share, answer = self._given[member]
        answer.exception()  # Wait: a release must not overtake the adoption.
        with suppress(CheckpointError):
            member.release(share.call_ids, self._timeout)
            self._roster.handed(self.statuses[member].source, share)
