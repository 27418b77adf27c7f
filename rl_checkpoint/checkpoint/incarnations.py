"""Tracks which capture holds which call, and what is durable of it, while workers die and are replaced.

`save` and `recover` use this to account for the calls of a capture that does not answer, and the sweep uses
it to tell which batches are still needed.

An *incarnation* is one opening of a capture. Its *source* is its unique id, with which the keys of its
batches begin, and its *tag* is the hash of its name. Several incarnations may have the same name, such as a
dead worker and its replacement. They are told apart by the calls that they hold, and by whether they were
opened after a recovery, but never by a clock.

An incarnation ends in one of three ways:

- A recovery that moves any of its calls *retires* it. It is forgotten at the first commit that holds none of
  its calls.
- If it is closed, or named in `recover(name, calls=[])`, it is *presumed dead*. It is retired some saves
  later, unless it answers.
- A restore *supersedes* the incarnations that it was not given.

Invariants:

1. Every batch that an incarnation's calls need, now or later, is in its last receipt, or was handed to it
   since, or is not yet settled by that receipt (see `ReceiptTable.mark`). So all its other batches can be
   swept.
2. What is known to be durable of a call is replaced only by a newer record. So no save or recovery holds less
   than an earlier one, even if the sink cannot be searched this time.
"""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.capture.interface import CaptureReport
from rl_checkpoint.checkpoint.handles import RecoveryCount
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import CLOSED, NEVER, CapturePosition, SuspectedHolder
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.read.streamed_records import StreamedCalls
from rl_checkpoint.runtime import checks


def set_undoably(owner: object, attribute: str, value: object, undo: ExitStack) -> None:
    """Sets an attribute, and registers a callback on `undo` that restores its old value.

    A restore or a recovery must happen wholly or not at all. If it fails or is interrupted, its caller closes
    `undo`, which reverts the changes in reverse order.
    """
    undo.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)


@dataclass(eq=False)
class Incarnation:
    """What the driver knows of one opening of a capture."""

    source: str
    tag: str
    receipt: ReceiptTable = field(default_factory=ReceiptTable)
    """The table in its last report."""
    report_number: int = 0
    """The number of its last report, counted over all captures. It is 0 if it has never answered."""
    position: CapturePosition = field(default_factory=CapturePosition)
    """How far it had written at its last report."""
    has_written: bool = False
    streamed: ReceiptTable = field(default_factory=ReceiptTable)
    """The chains that a search found in the sink, and that are newer than those in the receipt."""
    handed: set[str] = field(default_factory=set)
    """The batches of calls that were sent to it, and whose adoption it has not confirmed."""
    retired: bool = False
    """Whether a recovery has moved any of its calls. Its reports are then ignored."""
    moved: frozenset[str] = frozenset()
    """The calls that recoveries have moved away. Its other calls can still be saved or recovered."""
    superseded: bool = False
    """Whether a restore was made without it. If it answers again, it is no longer superseded."""
    presumed_dead: bool = False
    """Whether it was closed or named in `recover(name, calls=[])`, and has not answered since."""
    missed_step: int | None = None
    """The first step that was saved without it while it was presumed dead."""

    @property
    def durable(self) -> ReceiptTable:
        """The newest known chain of each of its calls."""
        return self.receipt.overlaid(self.streamed)

    def add_streamed(self, found: ReceiptTable) -> None:
        """Remembers those chains from a search that are newer than the known ones."""
        self.streamed = self.streamed.overlaid(self.newer(found, self.durable))

    def newer(self, candidates: ReceiptTable, others: ReceiptTable) -> ReceiptTable:
        """Returns the `candidates` whose last record this incarnation wrote after the one in `others`."""

        def sequence(table: ReceiptTable, call_id: str) -> int:
            key = keys.parse(table.last_key(table.rows[call_id]) or "") if call_id in table.rows else None
            return key.sequence if key and key.source == self.source else -1

        newer = {call for call in candidates.call_ids if sequence(candidates, call) > sequence(others, call)}
        return candidates.only(newer)

    def holds(self, call_ids: Iterable[str]) -> set[str]:
        """Returns those of these calls that it is known to hold, and that no recovery has moved."""
        known = {call for call in call_ids if call in self.receipt.rows or call in self.streamed.rows}
        return known - self.moved


class SilentCaptureSearch(NamedTuple):
    """What a search of the sink has found for captures that did not answer."""

    streamed: StreamedCalls
    report_numbers: dict[Incarnation, int]
    """The incarnations that were searched for, each with the number of its last report at that time."""

    def apply(self) -> None:
        """Adds the chains that were found to their incarnations."""
        for incarnation, report_number in self.report_numbers.items():
            # If the capture has reported since, the batches that were found may have been swept.
            if incarnation.report_number == report_number:
                incarnation.add_streamed(self.streamed.tables[incarnation.source])


@dataclass(eq=False)
class _PastRecovery:
    """A recovery, remembered in case the capture that was taken for dead answers again."""

    tag: str
    recoveries_before: int
    call_ids: set[str]
    unclaimed: set[str]
    """The calls whose holder was not known. If the holder was only frozen, it will report them later."""
    held_elsewhere: set[str]
    """The unclaimed calls that another capture has held since."""
    cleared: set[str]
    """The incarnations of that name that are known not to be the holder."""

    def suspects(self, report: CaptureReport) -> bool:
        """Whether this report may come from the capture that the recovery took for dead."""
        return (
            keys.tag_of(report.table.name) == self.tag
            and report.recoveries_before <= self.recoveries_before
            and report.table.source not in self.cleared
        )


class Incarnations:
    """All incarnations of this epoch that have answered, or have written to the sink."""

    def __init__(self, run_id: str, epoch: int) -> None:
        self._run_id = run_id
        self._epoch = epoch
        self.recovery_count = RecoveryCount()
        self.committed = ReceiptTable()
        """The calls of the checkpoint that was last saved or restored."""
        self._fallback = ReceiptTable()
        """The committed calls, and what recoveries have found since. It serves calls with no new record."""
        self._known: dict[str, Incarnation] = {}
        self._forgotten: set[str] = set()
        """The sources that are retired for good. Nothing else is remembered of them."""
        self._recoveries: list[_PastRecovery] = []
        self._first_on_host: dict[str, Incarnation] = {}
        """For each host, the incarnation that was first met there."""
        self._report_count = 0

    def of(self, source: str) -> Incarnation:
        """Returns the incarnation with this source, and registers it if it is new."""
        if source not in self._known:
            key = keys.parse_source(source)
            assert key is not None
            self._known[source] = Incarnation(source, key.tag, retired=source in self._forgotten)
        return self._known[source]

    def set_checkpoint(self, checkpoint: ReceiptTable, undo: ExitStack) -> None:
        """Records the calls of the checkpoint that has just been saved or restored."""
        set_undoably(self, "committed", checkpoint, undo)
        set_undoably(self, "_fallback", checkpoint, undo)

    # Captures that answer.

    def record_reports(self, reports: list[CaptureReport]) -> list[ReceiptTable | None]:
        """Records captures' reports. Returns for each what is durable of its calls, or None if it is retired.

        It raises `InvalidValueError` for a capture that another `Checkpointer` has opened.
        """
        for report in reports:
            key = keys.parse_source(report.table.source)
            if key is None or not self._is_ours(key):
                raise InvalidValueError(
                    f"capture {report.table.name!r} was not opened by this Checkpointer: "
                    "use its capture() or capture_spec(), anew after each opening"
                )
        for recovery in self._recoveries:
            if recovery.unclaimed:
                self._find_holder(recovery, reports)
        return list(map(self._record_report, reports))

    def _record_report(self, report: CaptureReport) -> ReceiptTable | None:
        table = report.table
        incarnation = self.of(report.table.source)
        if incarnation.retired:
            return None
        self._report_count += 1
        incarnation.report_number = self._report_count
        incarnation.superseded = False
        incarnation.presumed_dead = False
        incarnation.missed_step = None
        incarnation.position = report.position
        # A carried call has no record in this capture yet, so it keeps its chain from the last checkpoint.
        incarnation.receipt = (
            table.overlaid(self._fallback.only(set(report.carried)).behind()) if report.carried else table
        )
        # A capture may not know that one of its puts has landed, though a search has found that batch and a
        # save has committed it. So what was found is kept for the calls that the capture reports as unsaved.
        unsaved = {
            call
            for call in incarnation.streamed.call_ids
            if call in table.rows and table.reasons[table.rows[call]]
        }
        incarnation.streamed = incarnation.newer(incarnation.streamed.only(unsaved), incarnation.receipt)
        return incarnation.durable

    def _find_holder(self, recovery: _PastRecovery, reports: list[CaptureReport]) -> None:
        """Retires a suspected capture if it holds a recovered call that another capture has held since."""
        counted = [report for report in reports if not self.of(report.table.source).retired]
        # The suspects come last, so that `held_elsewhere` is complete when they are judged.
        for report in sorted(counted, key=recovery.suspects):
            held = report.table.rows.keys() & recovery.unclaimed
            if not recovery.suspects(report):
                recovery.held_elsewhere |= held
            elif held & recovery.held_elsewhere:
                holder = self.of(report.table.source)
                holder.retired = True
                holder.moved |= recovery.call_ids
            elif not held:
                recovery.cleared.add(report.table.source)

    def note_host(self, host: str, source: str) -> str:
        """Returns the source of the first capture met on this host since the last recovery or restore.

        If that is not `source`, the host has been restarted.
        """
        return self._first_on_host.setdefault(host, self.of(source)).source

    def name_on(self, host: str) -> str | None:
        """Returns the name of the capture that was met on this host, if any."""
        return self._first_on_host[host].receipt.name if host in self._first_on_host else None

    def orphans(self, table: ReceiptTable) -> list[str]:
        """Returns the calls in a retired capture's table that no recovery was given."""
        moved = self._moved_from(keys.tag_of(table.name))
        return [call_id for call_id in table.call_ids if call_id not in moved]

    def check_not_recovered(self, name: str, call_ids: Collection[str]) -> None:
        """Raises `InvalidValueError` if a call was recovered before, and its new capture holds it."""
        tag = keys.tag_of(name)
        again = self._moved_from(tag).intersection(call_ids)
        for incarnation in self.select(lambda incarnation: incarnation.tag == tag):
            again -= incarnation.holds(again)
        for holder in self.select(lambda incarnation: not incarnation.retired):
            if held := holder.holds(again):
                named = checks.first_few(sorted(held))
                raise InvalidValueError(f"an earlier recovery has moved {named} to {holder.receipt.name!r}")

    def _moved_from(self, tag: str) -> set[str]:
        return set[str]().union(*(recovery.call_ids for recovery in self._recoveries if recovery.tag == tag))

    # Captures that do not answer.

    def _is_ours(self, key: keys.Key) -> bool:
        return (key.run, key.epoch) == (self._run_id, self._epoch)

    def select(self, wanted: Callable[[Incarnation], bool]) -> list[Incarnation]:
        """Returns the wanted incarnations that are neither superseded nor forgotten, latest report first."""
        found = [
            incarnation
            for incarnation in self._known.values()
            if not (incarnation.superseded or incarnation.source in self._forgotten) and wanted(incarnation)
        ]
        return sorted(found, key=lambda incarnation: (-incarnation.report_number, incarnation.source))

    def note_writers(self, listing: Iterable[str]) -> None:
        """Registers the incarnations whose batches are in a listing of the sink. Some may never answer."""
        for key in filter(None, map(keys.parse, listing)):
            if self._is_ours(key):
                self.of(key.source).has_written = True

    def unreported(self, listing: Iterable[str]) -> dict[str, list[str]]:
        """Returns, by source, the listed batches that its last receipt does not cover, oldest first."""
        ours = [key for key in map(keys.parse, listing) if key and self._is_ours(key)]
        for source in {key.source for key in ours}:
            self.of(source).has_written = True
        return keys.by_source(key for key in ours if key.sequence >= self.of(key.source).receipt.mark)

    def last_durable(
        self, holders: list[Incarnation], call_ids: Collection[str], *, fall_back: bool
    ) -> ReceiptTable:
        """Returns the newest durable chains of these calls. A call that has none is left out.

        `holders` must be in the order that `select` gives. If two of them have both reported a call, the
        later report counts. Otherwise the longer chain does. With `fall_back`, a call that no holder knows is
        returned as it was last committed or recovered.
        """
        best: dict[str, ReceiptTable] = {}  # For each call, the table that has its longest chain so far.
        answered: set[str] = set()
        for incarnation in holders:
            listed = (incarnation.receipt.rows.keys() & call_ids) - incarnation.moved
            table = incarnation.durable.only(incarnation.holds(call_ids) - (listed & answered)).behind()
            answered |= listed
            for call_id, row in table.rows.items():
                other = best.get(call_id)
                if other is None or other.tokens[other.rows[call_id]] < table.tokens[row]:
                    best[call_id] = table
        tables = [
            table.only({call_id for call_id in table.call_ids if best[call_id] is table})
            for table in dict.fromkeys(best.values())
        ]
        if fall_back:
            tables.append(self._fallback.only(set(call_ids) - answered - best.keys()).behind())
        return ReceiptTable.join(tables)

    # How incarnations end. Each change puts the callback that reverses it on `undo`.

    def supersede(self, others: list[Incarnation], undo: ExitStack) -> None:
        """Marks the captures that a restore was not given. Their calls belong to an abandoned history."""
        for incarnation in others:
            set_undoably(incarnation, "superseded", True, undo)
        set_undoably(self, "_first_on_host", {}, undo)

    def recovered(
        self,
        tag: str,
        call_ids: list[str],
        survivors: Collection[str],
        moved: ReceiptTable,
        undo: ExitStack,
    ) -> None:
        """Records a recovery of `call_ids`, of which the table `moved` has those that were read whole.

        The incarnations with this tag that held any of the calls are retired. The others are left alone,
        since they may be replacements. With no `call_ids`, they are all presumed dead.
        """
        unclaimed = set(call_ids)
        for incarnation in self.select(lambda known: known.tag == tag and known.source not in survivors):
            held = incarnation.holds(call_ids)
            unclaimed -= held
            if held:
                set_undoably(incarnation, "retired", True, undo)
                set_undoably(incarnation, "moved", incarnation.moved | set(call_ids), undo)
            elif not call_ids:
                set_undoably(incarnation, "presumed_dead", True, undo)
        held_elsewhere = unclaimed.intersection(moved.call_ids)
        cleared = set(survivors)
        recovery = _PastRecovery(
            tag, self.recovery_count.count, set(call_ids), unclaimed, held_elsewhere, cleared
        )
        self.recovery_count.count += 1
        set_undoably(self, "_fallback", self._fallback.overlaid(moved), undo)
        set_undoably(self, "_recoveries", [*self._recoveries, recovery], undo)
        other_hosts = {host: first for host, first in self._first_on_host.items() if first.tag != tag}
        set_undoably(self, "_first_on_host", other_hosts, undo)

    def forget_retired(
        self, step: int, kept_steps: Collection[int], needed: Collection[Incarnation]
    ) -> set[str]:
        """After the commit of `step`, forgets the retired incarnations that are not `needed` for its calls.

        It returns their sources. An incarnation that is presumed dead is retired once the first step that was
        saved without it is no longer kept. Until then, it can be recovered.
        """
        for incarnation in self._known.values():
            if incarnation in needed:
                incarnation.missed_step = None
            elif incarnation.presumed_dead:
                incarnation.missed_step = step if incarnation.missed_step is None else incarnation.missed_step
                incarnation.retired |= incarnation.missed_step not in kept_steps
        retired = {
            source
            for source, incarnation in self._known.items()
            if incarnation.retired and incarnation not in needed
        }
        self._forgotten |= retired
        self._known = {
            source: incarnation for source, incarnation in self._known.items() if source not in retired
        }
        # A capture in the driver's process is its own host, so its entry here goes too.
        self._first_on_host = {
            host: incarnation for host, incarnation in self._first_on_host.items() if host not in retired
        }
        return retired

    # Rolling forward.

    def positions(self, answered: Collection[str]) -> dict[str, CapturePosition]:
        """Returns, for each source, the position from which its batches may be added to a new checkpoint.

        `answered` has the sources that have just reported for that checkpoint. Any other capture may have
        released calls since its last report, and nothing says which. So it may only extend the checkpoint's
        own calls.
        """
        positions = dict.fromkeys(self._forgotten, CLOSED)
        for source, incarnation in self._known.items():
            is_in_use = incarnation.report_number or incarnation.has_written
            if incarnation.retired or (incarnation.superseded and is_in_use):
                positions[source] = CLOSED
            elif source in answered:
                positions[source] = incarnation.position
            elif is_in_use:
                positions[source] = incarnation.position._replace(first_pass=NEVER)
        return positions

    def retired(self) -> set[str]:
        """Returns the sources of the retired incarnations that are not forgotten yet."""
        return {source for source, incarnation in self._known.items() if incarnation.retired}

    def suspicions(self) -> list[SuspectedHolder]:
        """Returns the recoveries whose dead capture was never identified, in the form for a manifest."""
        return [
            SuspectedHolder(
                recovery.tag, recovery.recoveries_before, sorted(recovery.unclaimed), sorted(recovery.cleared)
            )
            for recovery in self._recoveries
            if recovery.unclaimed
        ]

    # Sweeping.

    def in_use(self) -> frozenset[str]:
        """Returns the keys of the batches that a capture needs, or that a call may fall back to."""
        return self.held().union(self._fallback.keys)

    def held(self) -> frozenset[str]:
        """Returns the keys of the batches that a capture needs."""
        lists = (
            batch_keys
            for incarnation in self._known.values()
            for batch_keys in (incarnation.receipt.keys, incarnation.streamed.keys, incarnation.handed)
        )
        return frozenset[str]().union(*lists)

    def marks(self) -> dict[str, float]:
        """Returns, for each source, the sequence number below which it needs only the batches `in_use`."""
        marks: dict[str, float] = {
            source: incarnation.receipt.mark for source, incarnation in self._known.items()
        }
        return marks | dict.fromkeys(self._forgotten, math.inf)
