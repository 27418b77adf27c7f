"""Who holds which call: what a `Checkpointer` knows of the captures of its epoch.

An *incarnation* is one opening of a capture. Several may have the same name, such as a dead worker and its
replacement. They are told apart by the calls that they hold, and by whether they were opened after a
recovery, but never by a clock.

An incarnation ends in one of three ways. A recovery that moves calls of it *retires* it. One that was closed
or let go is *presumed dead*, and retired some saves later unless it answers. A retired one is forgotten at
the first commit that holds no call of it. And a restore *supersedes* those that it was not given.

Invariants:

1. Whatever an incarnation's calls need, now or later, is in its last receipt, or was handed to it since,
   or has a sequence number from that receipt's mark on.
2. What is known to be durable of a call is replaced only by a newer record. So no save or recovery holds
   less than an earlier one, even if the sink cannot be searched this time.
"""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.capture.interface import Report
from rl_checkpoint.checkpoint.spec import RecoveryCount
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import CLOSED, NEVER, Position, Suspicion
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.streamed_records import Streamed
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.undo import set_undoably


@dataclass(eq=False)
class Incarnation:
    """What is known of one opening of a capture."""

    source: str
    tag: str
    receipt: Table = field(default_factory=Table)
    """Its last answer."""
    heard: int = 0
    """Which answer that was, counted over the whole run."""
    position: Position = field(default_factory=Position)
    """Where it stood at that answer."""
    has_written: bool = False
    streamed: Table = field(default_factory=Table)
    """The chains that were found in the sink, and are newer than those in the receipt."""
    handed: set[str] = field(default_factory=set)
    """The batches of calls that were sent to it, and that it has not confirmed."""
    retired: bool = False
    """A recovery has moved calls of it, so its answers count no more."""
    moved: frozenset[str] = frozenset()
    """The calls that have gone on elsewhere. Its others can still be saved or recovered."""
    superseded: bool = False
    """A restore has begun another history. It counts again if it answers."""
    presumed_dead: bool = False
    """It was closed, or `recover(name, calls=[])` named it, and it has not answered since."""
    missed_step: int | None = None
    """The first step that was saved without it while it was presumed dead."""

    @property
    def durable(self) -> Table:
        return self.receipt.overlaid(self.streamed)

    def learn(self, found: Table) -> None:
        self.streamed = self.streamed.overlaid(self.newer(found, self.durable))

    def newer(self, these: Table, those: Table) -> Table:
        """The rows of `these` whose last record this incarnation wrote after that of the call in `those`."""

        def sequence(table: Table, call_id: str) -> int:
            key = keys.parse(table.last_key(table.rows[call_id]) or "") if call_id in table.rows else None
            return key.sequence if key and key.source == self.source else -1

        return these.only({one for one in these.call_ids if sequence(these, one) > sequence(those, one)})

    def holds(self, call_ids: Iterable[str]) -> set[str]:
        return {one for one in call_ids if one in self.receipt.rows or one in self.streamed.rows} - self.moved


class Search(NamedTuple):
    """What a search of the sink has found."""

    streamed: Streamed
    heard: dict[Incarnation, int]
    """Whose batches were searched, and each one's last answer at that time."""

    def apply(self) -> None:
        for one, heard in self.heard.items():
            if one.heard == heard:  # After a newer answer, what was found may have been swept.
                one.learn(self.streamed.tables[one.source])


@dataclass(eq=False)
class _Recovery:
    """A recovery, as far as it matters for captures that answer later."""

    tag: str
    recoveries_before: int
    call_ids: set[str]
    unclaimed: set[str]
    """The calls whose holder was not known. If it was only frozen, it will show itself by holding them."""
    taken: set[str]
    """Those of them that another capture has held since."""
    cleared: set[str]
    """The incarnations of that name that are known not to be the holder."""

    def suspects(self, report: Report) -> bool:
        return (
            keys.tag_of(report.table.name) == self.tag
            and report.recoveries_before <= self.recoveries_before
            and report.table.source not in self.cleared
        )


class Incarnations:
    """The incarnations that have answered, or written to the sink."""

    def __init__(self, run_id: str, epoch: int) -> None:
        self._run_id, self._epoch = run_id, epoch
        self.recovery_count = RecoveryCount()
        self.committed = Table()
        """The calls of the checkpoint that was last saved or restored."""
        self._fallback = Table()
        """Those, with what recoveries have found since. It stands in for a call that has no records."""
        self._known: dict[str, Incarnation] = {}
        self._gone: set[str] = set()
        """The sources that are retired for good, and of which nothing else is remembered."""
        self._recoveries: list[_Recovery] = []
        self._hosted: dict[str, Incarnation] = {}
        """For each host, the incarnation that was first met there."""
        self._answers = 0

    def of(self, source: str) -> Incarnation:
        if source not in self._known:
            key = keys.parse_source(source)
            assert key is not None
            self._known[source] = Incarnation(source, key.tag, retired=source in self._gone)
        return self._known[source]

    def go_on_from(self, checkpoint: Table, undo: ExitStack) -> None:
        set_undoably(self, "committed", checkpoint, undo)
        set_undoably(self, "_fallback", checkpoint, undo)

    # Answers.

    def hear(self, reports: list[Report]) -> list[Table | None]:
        """Note captures' answers. For each, give what is durable of its calls, or None if it is retired."""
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
        return list(map(self._hear, reports))

    def _hear(self, report: Report) -> Table | None:
        table, one = report.table, self.of(report.table.source)
        if one.retired:
            return None
        self._answers += 1
        one.heard, one.superseded, one.presumed_dead, one.missed_step = self._answers, False, False, None
        one.position = report.position
        one.receipt = (
            table.overlaid(self._fallback.only(set(report.carried)).behind()) if report.carried else table
        )
        # A capture may not know that a put has landed, which an earlier save has already committed.
        unsaved = {
            call for call in one.streamed.call_ids if call in table.rows and table.reasons[table.rows[call]]
        }
        one.streamed = one.newer(one.streamed.only(unsaved), one.receipt)
        return one.durable

    def _find_holder(self, recovery: _Recovery, reports: list[Report]) -> None:
        """Retire a suspect that holds a recovered call which has since gone on elsewhere."""
        counted = [report for report in reports if not self.of(report.table.source).retired]
        for report in sorted(counted, key=recovery.suspects):
            held = report.table.rows.keys() & recovery.unclaimed
            if not recovery.suspects(report):
                recovery.taken |= held
            elif held & recovery.taken:
                holder = self.of(report.table.source)
                holder.retired, holder.moved = True, holder.moved | recovery.call_ids
            elif not held:
                recovery.cleared.add(report.table.source)

    def note_host(self, host: str, source: str) -> str:
        """Remember the first capture met on a host since the last recovery or restore, and return it."""
        return self._hosted.setdefault(host, self.of(source)).source

    def name_on(self, host: str) -> str | None:
        return self._hosted[host].receipt.name if host in self._hosted else None

    def orphans(self, table: Table) -> list[str]:
        """The calls of a retired capture that no recovery has answered for."""
        moved = self._moved_from(keys.tag_of(table.name))
        return [call_id for call_id in table.call_ids if call_id not in moved]

    def check_not_recovered(self, name: str, call_ids: Collection[str]) -> None:
        """Refuse to recover calls a second time while the capture that they went to still has them."""
        tag = keys.tag_of(name)
        again = self._moved_from(tag).intersection(call_ids)
        for one in self.select(lambda one: one.tag == tag):
            again -= one.holds(again)
        for one in self.select(lambda one: not one.retired):
            if held := one.holds(again):
                raise InvalidValueError(
                    f"an earlier recovery has moved {checks.some(sorted(held))} to {one.receipt.name!r}"
                )

    def _moved_from(self, tag: str) -> set[str]:
        return set[str]().union(*(one.call_ids for one in self._recoveries if one.tag == tag))

    # Captures that do not answer.

    def _is_ours(self, key: keys.Key) -> bool:
        return (key.run, key.epoch) == (self._run_id, self._epoch)

    def select(self, wanted: Callable[[Incarnation], bool]) -> list[Incarnation]:
        """Those that are wanted and whose records still count, the most recently heard first."""
        found = [
            one
            for one in self._known.values()
            if not (one.superseded or one.source in self._gone) and wanted(one)
        ]
        return sorted(found, key=lambda one: (-one.heard, one.source))

    def note_writers(self, listing: Iterable[str]) -> None:
        """Get to know the incarnations that have written to the sink, and may never have answered."""
        for key in filter(None, map(keys.parse, listing)):
            if self._is_ours(key):
                self.of(key.source).has_written = True

    def unreported(self, listing: Iterable[str]) -> dict[str, list[str]]:
        """For each source, the batches in a listing that its last receipt does not cover, oldest first."""
        ours = [key for key in map(keys.parse, listing) if key and self._is_ours(key)]
        for source in {key.source for key in ours}:
            self.of(source).has_written = True
        return keys.by_source(key for key in ours if key.sequence >= self.of(key.source).receipt.mark)

    def last_durable(
        self, holders: list[Incarnation], call_ids: Collection[str], *, fall_back: bool
    ) -> Table:
        """What is durable of these calls in incarnations from `select`. Calls with nothing are left out.

        Of two that both answered for a call, the later answer counts. Otherwise the longer chain does.
        With `fall_back`, a call that none of them knows is as it was last committed or recovered.
        """
        best: dict[str, Table] = {}
        answered: set[str] = set()
        for one in holders:
            listed = (one.receipt.rows.keys() & call_ids) - one.moved
            table = one.durable.only(one.holds(call_ids) - (listed & answered)).behind()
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
        return Table.join(tables)

    # The ends of incarnations. `undo` gets what takes each change back.

    def supersede(self, others: list[Incarnation], undo: ExitStack) -> None:
        """After a restore, what the other captures hold belongs to another history."""
        for one in others:
            set_undoably(one, "superseded", True, undo)
        set_undoably(self, "_hosted", {}, undo)

    def recovered(
        self,
        tag: str,
        call_ids: list[str],
        survivors: Collection[str],
        moved: Table,
        undo: ExitStack,
    ) -> None:
        """Retire the incarnations of a name that held these calls. Its others may be replacements."""
        unclaimed = set(call_ids)
        for one in self.select(lambda one: one.tag == tag and one.source not in survivors):
            held = one.holds(call_ids)
            unclaimed -= held
            if held:
                set_undoably(one, "retired", True, undo)
                set_undoably(one, "moved", one.moved | set(call_ids), undo)
            elif not call_ids:
                set_undoably(one, "presumed_dead", True, undo)
        taken, cleared = unclaimed.intersection(moved.call_ids), set(survivors)
        recovery = _Recovery(tag, self.recovery_count.count, set(call_ids), unclaimed, taken, cleared)
        self.recovery_count.count += 1
        set_undoably(self, "_fallback", self._fallback.overlaid(moved), undo)
        set_undoably(self, "_recoveries", [*self._recoveries, recovery], undo)
        set_undoably(
            self, "_hosted", {host: one for host, one in self._hosted.items() if one.tag != tag}, undo
        )

    def let_go(self, step: int, kept_steps: Collection[int], needed: Collection[Incarnation]) -> set[str]:
        """After a commit, forget the retired that it did not need, and return their sources.

        One that is presumed dead can still be recovered for as long as the first step without it is kept.
        """
        for one in self._known.values():
            if one in needed:
                one.missed_step = None
            elif one.presumed_dead:
                one.missed_step = step if one.missed_step is None else one.missed_step
                one.retired |= one.missed_step not in kept_steps
        retired = {source for source, one in self._known.items() if one.retired and one not in needed}
        self._gone |= retired
        self._known = {source: one for source, one in self._known.items() if source not in retired}
        self._hosted = {host: one for host, one in self._hosted.items() if host not in retired}
        return retired

    # Rolling forward.

    def positions(self, answered: Collection[str]) -> dict[str, Position]:
        """For a commit that these sources have just answered: from where each source's batches count.

        One that was silent may have released calls since its last answer, and nothing says which. So only
        the checkpoint's own calls roll forward from it.
        """
        positions = dict.fromkeys(self._gone, CLOSED)
        for source, one in self._known.items():
            is_in_use = one.heard or one.has_written
            if one.retired or (one.superseded and is_in_use):
                positions[source] = CLOSED
            elif source in answered:
                positions[source] = one.position
            elif is_in_use:
                positions[source] = one.position._replace(first_pass=NEVER)
        return positions

    def retired(self) -> set[str]:
        return {source for source, one in self._known.items() if one.retired}

    def suspicions(self) -> list[Suspicion]:
        return [
            Suspicion(one.tag, one.recoveries_before, sorted(one.unclaimed), sorted(one.cleared))
            for one in self._recoveries
            if one.unclaimed
        ]

    # Sweeping.

    def in_use(self) -> frozenset[str]:
        """The batches that some capture or fallback needs."""
        return self.held().union(self._fallback.keys)

    def held(self) -> frozenset[str]:
        """The batches that some capture needs."""
        lists = (
            keys_
            for one in self._known.values()
            for keys_ in (one.receipt.keys, one.streamed.keys, one.handed)
        )
        return frozenset[str]().union(*lists)

    def marks(self) -> dict[str, float]:
        """For each source, the sequence number below which it needs no batch but those in use."""
        marks: dict[str, float] = {source: one.receipt.mark for source, one in self._known.items()}
        return marks | dict.fromkeys(self._gone, math.inf)
