"""Cutting every capture, and making one receipt of their answers.

Invariant: the result answers each call once. With an inventory it answers exactly those ids; without
one, every call of every capture is in it with something durable, or the save fails.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rl_checkpoint.checkpoint.handles import Member, SilentError, ask_all
from rl_checkpoint.checkpoint.incarnations import Roster
from rl_checkpoint.errors import SaveError, StorageError
from rl_checkpoint.format.receipt import DEADLINE, UNKNOWN_CALL, Table, summary
from rl_checkpoint.read.streamed_records import Lead, Traced, trace
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import in_thread, result_of
from rl_checkpoint.sinks.base import Sink, list_keys

log = logging.getLogger("rl_checkpoint")

_NOTHING = Traced(Table(), {}, [])
_ADVICE = "Nothing was committed, and the last checkpoint stands. With calls=, a save goes ahead without them"


class Gathered(NamedTuple):
    table: Table
    silences: list[str]
    traced: Traced
    """The part that no capture answered for."""


def follow(
    members: Sequence[Member],
    sink: Sink,
    leads: list[Lead],
    call_ids: list[str],
    timeout: float,
    clock: Clock,
) -> Traced:
    """Trace on a worker if one is there, to keep tokens out of the driver."""
    if not leads:
        return _NOTHING
    for member in members[:1]:
        with suppress(SilentError):
            return member.trace(leads, call_ids, timeout)
    return trace(sink, leads, call_ids, clock)


class Gathering:
    """The cuts start when this is made, so that the caller can work meanwhile."""

    def __init__(self, members: list[Member], timeout: float, lost: list[str]) -> None:
        self._members, self.stop = members, threading.Event()
        deadline = time.monotonic() + timeout  # Asking a thousand captures takes a while itself.
        self._answers = ask_all(
            members, lambda member: member.cut(max(0.0, deadline - time.monotonic()), lost, self.stop)
        )

    def finish(
        self, roster: Roster, inventory: list[str] | None, sink: Sink, patience: float, clock: Clock
    ) -> Gathered:
        answered, silences = {}, []
        for member, answer in zip(self._members, self._answers, strict=True):
            try:
                table = result_of(answer)
            except SilentError as error:
                silences.append(str(error))
                continue
            if roster.heard(table):
                answered[member] = table
                if not roster.is_first_on(member.host, table.source):
                    silences.append(
                        f"{member.host} was restarted: recover the calls that {table.name!r} held"
                    )
            elif inventory is None and (orphans := roster.orphans(table)):
                raise SaveError(
                    f"capture {table.name!r} was retired by recover, yet holds {checks.some(orphans)}, which "
                    "recover was not given. Nothing was committed: leave it out of captures, or pass calls="
                )
            else:
                log.warning(
                    "capture %r was retired by recover, so its calls are left out of the save", table.name
                )
        tables = list(answered.values())
        if inventory is None:
            table = _joined(tables)
            _check_whole(table, silences)
            return Gathered(table, silences, _NOTHING)

        wanted = set(inventory)
        table = _joined(
            [table if wanted.issuperset(table.call_ids) else table.only(wanted) for table in tables]
        )
        if len(table.call_ids) == len(wanted):
            return Gathered(table, silences, _NOTHING)
        missing = [call_id for call_id in inventory if call_id not in table.rows]
        heard = {table.source for table in tables}

        def leads(stored: list[str]) -> list[Lead]:
            return list(roster.leads(stored, lambda key: key.source not in heard).values())

        try:
            stored = result_of(in_thread(list_keys, sink), patience)
            following = in_thread(follow, list(answered), sink, leads(stored), missing, patience, clock)
            found = result_of(following, patience)
        except StorageError as error:
            silences.append(f"what silent captures streamed since their last answer is left out: {error}")
            found = trace(sink, leads([]), missing, clock)
        nowhere = [call_id for call_id in missing if call_id not in found.table.rows]
        absent = Table.absent(nowhere, DEADLINE if silences else UNKNOWN_CALL)
        return Gathered(Table.join([table, found.table, absent]), silences, found)


def _joined(tables: list[Table]) -> Table:
    joined = Table.join(tables)
    if len(set(joined.call_ids)) < len(joined.call_ids):
        owners: dict[str, Table] = {}
        for table in tables:
            for call_id in table.call_ids:
                if (first := owners.setdefault(call_id, table)) is not table:
                    raise SaveError(
                        f"call {checks.shown(call_id)} has two owners, {first.name!r} and {table.name!r}. "
                        "Nothing was committed: release it on one of them"
                    )
    is_named = np.bincount(joined.links, minlength=len(joined.keys)) > 0
    return joined if is_named.all() else joined.take(np.arange(len(joined.call_ids)))


def _check_whole(table: Table, silences: list[str]) -> None:
    if silences:
        raise SaveError(
            f"{len(silences)} of the captures did not answer: {'; '.join(silences[:3])}. {_ADVICE}"
        )
    failed = [table.call_ids[row] for row in np.flatnonzero(table.depths == 0).tolist()]
    if failed:
        cause = f": {table.error}" if table.error else ""
        raise SaveError(f"nothing is durable of {checks.some(failed)}; {summary(table)}{cause}. {_ADVICE}")
