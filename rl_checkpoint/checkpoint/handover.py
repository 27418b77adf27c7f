"""Hands stored calls to captures, which read and resume (*adopt*) them. `restore` and `recover` use it.

Invariant: afterwards, each call that can be read is on exactly one capture. If the operation around the
handover fails or is interrupted, its `undo` stack makes the captures release all that they were given.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from itertools import repeat

import numpy as np

from rl_checkpoint.capture.interface import Adoption
from rl_checkpoint.checkpoint.assign import assign, assign_groups
from rl_checkpoint.checkpoint.handles import CaptureHandle
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.results import Recovered, lazy_prefixes
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.config import CLOSE_TIMEOUT
from rl_checkpoint.errors import CheckpointError, InvalidValueError
from rl_checkpoint.format.batch import Batch
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import ReceiptTable, absences
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.prefixes import batch_use_counts
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.threads import Task, spawn
from rl_checkpoint.sinks.base import Sink, as_storage_error

GroupBy = Callable[[str], Hashable] | None
"""Gives a call's group from its id. The calls of a group go to one capture."""


class Handover:
    """One handover to a set of captures.

    The constructor asks each capture for its status, so that a dead, retired or foreign capture raises before
    any call moves.
    """

    def __init__(
        self,
        run: WritableRun,
        handles: list[CaptureHandle],
        deadline: Deadline,
        undo: ExitStack,
        *,
        reset_releases: bool = False,
    ) -> None:
        self._incarnations = run.incarnations
        self._deadline = deadline
        self._undo = undo
        asked = [spawn(handle.status, deadline, reset_releases) for handle in handles]
        reports = [answer.result(Deadline(run.clock, parent=deadline)) for answer in asked]
        self.held = {handle: report.table for handle, report in zip(handles, reports, strict=True)}
        """The calls that each capture holds already."""
        names: set[str] = set()
        for table, durable in zip(self.held.values(), run.incarnations.record_reports(reports), strict=True):
            if durable is None:
                raise InvalidValueError(f"capture {table.name!r} was retired by recover: open a new one")
            if table.name in names:
                raise InvalidValueError(f"two captures are named {table.name!r}")
            names.add(table.name)
        self.sources = {table.source for table in self.held.values()}

    def check_can_take(self, call_ids: list[str]) -> None:
        """Raises `InvalidValueError` if there is no capture for these calls, or one already holds any."""
        if call_ids and not self.held:
            raise InvalidValueError(
                f"{len(call_ids)} calls need a capture to go on in. "
                "To only look at them, open with read_only=True"
            )
        for table in self.held.values():
            if table.call_ids and (held := list(filter(table.rows.__contains__, call_ids))):
                raise InvalidValueError(f"capture {table.name!r} already holds {checks.first_few(held)}")

    def distribute(
        self, table: ReceiptTable, freshness: Freshness, sink: Sink, group_by: GroupBy
    ) -> Recovered:
        """Balances the table's calls over the captures, and waits until they have adopted them.

        The result reads its prefixes from `sink` when they are asked for.
        """
        problems = absences(table)
        table = table.part(np.flatnonzero(table.depths))  # Only calls that have a record can be resumed.
        assignment: dict[str, str] = {}
        held: list[Mapping[str, Prefix]] = []
        for share, adoption in self._adopt(table, freshness, group_by):
            problems |= adoption.problems
            held.append(adoption.prefixes)
            after = adoption.report.table
            # Usually the capture has adopted its whole share, and lists it last. Checking that avoids
            # building an index of all the capture's calls.
            is_all = after.call_ids[-len(share.call_ids) :] == share.call_ids
            adopted_ids = share.call_ids if is_all else filter(after.rows.__contains__, share.call_ids)
            assignment.update(zip(adopted_ids, repeat(after.name)))
        table = table if len(assignment) == len(table.call_ids) else table.only(assignment)
        prefixes = lazy_prefixes(table, held, Fetcher(sink, self._deadline), freshness, problems)
        return Recovered(prefixes, problems, assignment)

    def note_hosts(self) -> None:
        """Records each host's capture, so that a later answer from another capture reveals a restart."""
        for handle, table in self.held.items():
            self._incarnations.note_host(handle.host, table.source)

    def _adopt(
        self, table: ReceiptTable, freshness: Freshness, group_by: GroupBy
    ) -> list[tuple[ReceiptTable, Adoption]]:
        if not table.call_ids:
            return []
        self._deadline.check_not_cancelled()
        self._deadline.renew()
        loads = [held.remaining for held in self.held.values()]
        uses = batch_use_counts(table)
        if group_by is None:
            rows = assign(table.remaining, loads)
        else:
            rows = assign_groups(table.remaining, list(map(group_by, table.call_ids)), loads)
        requests: list[tuple[CaptureHandle, Incarnation, ReceiptTable, Task[Adoption]]] = []
        self._undo.callback(self._release_all, requests)
        for (handle, held), capture_rows in zip(self.held.items(), rows, strict=True):
            if len(capture_rows):
                share = table.part(capture_rows)
                incarnation = self._incarnations.of(held.source)
                # These batches must not be swept: a capture that never answers may still have adopted them.
                incarnation.handed.update(share.keys)
                share_uses = {key: uses[key] for key in share.keys}
                requests.append(
                    (
                        handle,
                        incarnation,
                        share,
                        spawn(handle.adopt, share, share_uses, freshness, self._deadline),
                    )
                )
        adoptions = [(share, task.result()) for _, _, share, task in requests]
        self._incarnations.record_reports([adoption.report for _, adoption in adoptions])
        for _, incarnation, share, _ in requests:
            incarnation.handed.difference_update(share.keys)
        return adoptions

    def _release_all(
        self, requests: list[tuple[CaptureHandle, Incarnation, ReceiptTable, Task[Adoption]]]
    ) -> None:
        for release in [spawn(self._release, *request) for request in requests]:
            release.result()

    def _release(
        self, handle: CaptureHandle, incarnation: Incarnation, share: ReceiptTable, adoption: Task[Adoption]
    ) -> None:
        adoption.wait()  # A release that came before the adoption's end would miss some calls.
        with suppress(CheckpointError):
            handle.release(share.call_ids, Deadline(self._deadline.clock, CLOSE_TIMEOUT))
            incarnation.handed.difference_update(share.keys)


def copy_to_sink(store: Fetcher, sink: Fetcher, table: ReceiptTable) -> None:
    """Copies the table's batches from the store to a sink that lacks them, or holds damaged copies.

    Workers then adopt the calls from the sink, and need no access to the store.
    """
    present = set(sink.listing())

    def copy(key_and_digest: tuple[str, int]) -> None:
        key, digest = key_and_digest
        if key in present and isinstance(sink.batch(key, digest), Batch):
            return
        batch = store.batch(key, digest)
        # A batch that is damaged in the store too is skipped. The adopting capture reports its calls.
        if isinstance(batch, Batch):
            with as_storage_error(f"copy batch {key} into the sink"):
                if key in present:
                    sink.sink.delete([key])
                sink.sink.put(batch)

    for _ in sink.map(copy, zip(table.keys, table.digests, strict=True)):
        pass
