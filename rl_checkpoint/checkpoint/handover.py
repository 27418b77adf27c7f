"""Handing durable calls to captures, after a restart or a worker's death.

Invariant: it ends with each call that can be read on exactly one capture. If the operation around it fails
or is interrupted, `undo` takes back all that was given.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from itertools import repeat

import numpy as np

from rl_checkpoint.capture.interface import Adoption
from rl_checkpoint.checkpoint.assign import assign, assign_groups
from rl_checkpoint.checkpoint.handles import Handle
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.results import Recovered, lazily
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.config import CLOSE_TIMEOUT
from rl_checkpoint.errors import CheckpointError, InvalidValueError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table, absences
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.prefixes import uses_of
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import Task, spawn
from rl_checkpoint.sinks.base import Sink

GroupBy = Callable[[str], Hashable] | None
"""Gives a call's group from its id. The calls of a group go to one capture."""


class Handover:
    """The captures that are to take calls. Making it checks that each is there, before any call moves."""

    def __init__(
        self, run: Run, handles: list[Handle], deadline: Deadline, undo: ExitStack, *, anew: bool = False
    ) -> None:
        self._incarnations, self._deadline, self._undo = run.incarnations, deadline, undo
        asked = [spawn(handle.status, deadline, anew) for handle in handles]
        reports = [answer.result(Deadline(run.clock, parent=deadline)) for answer in asked]
        self.held = {handle: report.table for handle, report in zip(handles, reports, strict=True)}
        """What each capture holds already."""
        names: set[str] = set()
        for table, counted in zip(self.held.values(), run.incarnations.hear(reports), strict=True):
            if counted is None:
                raise InvalidValueError(f"capture {table.name!r} was retired by recover: open a new one")
            if table.name in names:
                raise InvalidValueError(f"two captures are named {table.name!r}")
            names.add(table.name)
        self.sources = {table.source for table in self.held.values()}

    def check_can_take(self, call_ids: list[str]) -> None:
        if call_ids and not self.held:
            raise InvalidValueError(
                f"{len(call_ids)} calls need a capture to go on in. "
                "To only look at them, open with read_only=True"
            )
        for table in self.held.values():
            if table.call_ids and (held := list(filter(table.rows.__contains__, call_ids))):
                raise InvalidValueError(f"capture {table.name!r} already holds {checks.some(held)}")

    def give(self, table: Table, freshness: Freshness, sink: Sink, group_by: GroupBy) -> Recovered:
        """Share the calls out. The result reads its prefixes from `sink`, when they are asked for."""
        problems = absences(table)
        table = table.part(np.flatnonzero(table.depths))
        assignment: dict[str, str] = {}
        held: list[Mapping[str, Prefix]] = []
        for share, adoption in self._adopt(table, freshness, group_by):
            problems |= adoption.problems
            held.append(adoption.prefixes)
            now = adoption.report.table
            # Comparing the lists spares an index of all the capture's calls.
            is_all = now.call_ids[-len(share.call_ids) :] == share.call_ids
            taken = share.call_ids if is_all else filter(now.rows.__contains__, share.call_ids)
            assignment.update(zip(taken, repeat(now.name)))
        table = table if len(assignment) == len(table.call_ids) else table.only(assignment)
        prefixes = lazily(table, held, Fetcher(sink, self._deadline), freshness, problems)
        return Recovered(prefixes, problems, assignment)

    def note_hosts(self) -> None:
        """From now on, a host that answers with another capture has been restarted."""
        for handle, table in self.held.items():
            self._incarnations.note_host(handle.host, table.source)

    def _adopt(self, table: Table, freshness: Freshness, group_by: GroupBy) -> list[tuple[Table, Adoption]]:
        if not table.call_ids:
            return []
        self._deadline.check_not_cancelled()
        self._deadline.renew()
        loads, uses = [held.remaining for held in self.held.values()], uses_of(table)
        if group_by is None:
            rows = assign(table.remaining, loads)
        else:
            rows = assign_groups(table.remaining, list(map(group_by, table.call_ids)), loads)
        given: list[tuple[Handle, Incarnation, Table, Task[Adoption]]] = []
        self._undo.callback(self._take_back_all, given)
        for (handle, held), its_rows in zip(self.held.items(), rows, strict=True):
            if len(its_rows):
                share, one = table.part(its_rows), self._incarnations.of(held.source)
                one.handed.update(share.keys)  # If it never confirms, it may have them all the same.
                its_uses = {key: uses[key] for key in share.keys}
                given.append(
                    (handle, one, share, spawn(handle.adopt, share, its_uses, freshness, self._deadline))
                )
        adoptions = [(share, task.result()) for _, _, share, task in given]
        self._incarnations.hear([adoption.report for _, adoption in adoptions])
        for _, one, share, _ in given:
            one.handed.difference_update(share.keys)
        return adoptions

    def _take_back_all(self, given: list[tuple[Handle, Incarnation, Table, Task[Adoption]]]) -> None:
        for taken in [spawn(self._take_back, *one) for one in given]:
            taken.result()

    def _take_back(self, handle: Handle, one: Incarnation, share: Table, adoption: Task[Adoption]) -> None:
        adoption.wait()  # A release that came before the adoption's end would miss some calls.
        with suppress(CheckpointError):
            handle.release(share.call_ids, Deadline(self._deadline.clock, CLOSE_TIMEOUT))
            one.handed.difference_update(share.keys)
