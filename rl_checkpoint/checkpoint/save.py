"""`Checkpointer.save`: cut every capture, make one table of the answers, and commit it with the state.

Invariant: the table answers each call once. With an inventory (the `calls=` argument) it answers exactly
those ids. Without one, every call of every capture is in it with something durable, or the save fails.

A save waits for the store four times, and makes the requests of each round at once:

1. The captures put their batches, while the fence is checked.
2. The state is written, and after a restart the kept manifests are read. The state waits for the first
   round so that a fenced writer sends none, and so that it takes no bandwidth from cuts, which are timed.
3. The manifest is created.
4. The fence is checked again, while the witness and the history are written.
"""

import errno
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from rl_checkpoint.checkpoint import copy_batches
from rl_checkpoint.checkpoint.handles import Handle, SilentError
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.results import Saved
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.checkpoint.search import search
from rl_checkpoint.config import GRACE, GRACE_SHARE, LATER_VERSIONS
from rl_checkpoint.errors import CheckpointError, FencedError, SaveError, StorageError
from rl_checkpoint.format import event
from rl_checkpoint.format.manifest import Forward, Manifest, StateFile
from rl_checkpoint.format.receipt import DEADLINE, UNKNOWN_CALL, Table, absences, statuses, summary
from rl_checkpoint.format.step_log import StepLog
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import Promise, finish, spawn
from rl_checkpoint.sinks.base import is_out_of_space, list_keys
from rl_checkpoint.store import state
from rl_checkpoint.store.garbage import Needs
from rl_checkpoint.store.state_value import Frozen

log = logging.getLogger("rl_checkpoint")

_ADVICE = "Nothing was committed, and the last checkpoint stands. With calls=, a save goes ahead without them"


@dataclass
class _Calls:
    """The calls that a save is to commit, and what it has to say about them."""

    table: Table = field(default_factory=Table)
    answered: dict[Handle, Table] = field(default_factory=dict)
    silences: list[str] = field(default_factory=list)
    """Why captures did not answer."""
    out_of_space: bool = False
    unanswered: set[str] = field(default_factory=set)
    """The ids of the inventory that no capture answered for."""
    holders: list[Incarnation] = field(default_factory=list)
    """The silent incarnations that hold those, or may."""
    problems: dict[str, str] = field(default_factory=dict)
    left_out: int = 0


def save(
    run: Run,
    step: int,
    handles: list[Handle],
    entries: dict[str, object],
    frozen: Promise[dict[str, Frozen]],
    inventory: list[str] | None,
    policy_version: int | None,
    deadline: Deadline,
) -> Saved:
    """`frozen` brings the state's changed entries, which the caller checks during the cuts."""
    started = run.clock.now()
    state.check_unchanged(entries, run.state_files)

    def write_state() -> dict[str, StateFile]:
        written = run.state.write(frozen.result(Deadline(run.clock, parent=deadline)))
        return {name: written[name] if name in written else run.state_files[name] for name in entries}

    def attempt(*, is_last: bool) -> tuple[Manifest, _Calls]:
        looking = spawn(_look_at_the_store, run, step, deadline)
        asking = spawn(_ask, run, handles, inventory is None, deadline)
        finish(looking, asking)
        calls = asking.result()
        if calls.out_of_space and not is_last:
            raise StorageError(errno.ENOSPC, "the sink is full")
        _make_table(run, calls, inventory, deadline)
        _check_versions(calls.table, policy_version)

        copying = [spawn(_copy_out, run, calls, looking.result(), deadline)] if run.copies else []
        files, kept = spawn(write_state), spawn(run.retention.kept_beside, step)
        finish(*copying, files, kept, spawn(run.history.prepare))
        deadline.check_not_cancelled()

        table, forward = calls.table, _forward(run, calls, policy_version)
        forward = replace(forward, steps=_steps(run, kept.result(), forward, table))
        manifest = Manifest(0, "", step, 0.0, kept.result(), files.result(), run.external, table, forward)
        with run.history.adding(
            event.SAVE,
            step=step,
            policy_version=policy_version,
            calls=int(np.count_nonzero(table.depths)),
            tokens=int(table.generated.sum()),
        ) as write_event:
            return run.retention.commit(manifest, write_event), calls

    try:
        try:
            manifest, calls = attempt(is_last=False)
        except StorageError as error:
            if not is_out_of_space(error):
                raise
            # The space may be taken by garbage: of calls released since, or of a sweep that is under way.
            _sweep_and_wait(run, Deadline(run.clock, max(deadline.remaining / 2, GRACE), deadline), Needs())
            manifest, calls = attempt(is_last=True)
    except CheckpointError as error:
        if not isinstance(error, FencedError):  # What it has written must not pile up.
            _sweep_and_wait(run, Deadline(run.clock, GRACE, deadline))
        raise
    run.checkpoint, run.state_files, run.later = manifest, manifest.state, manifest.forward.later
    run.catch_up.saved(manifest.forward.steps, policy_version)
    run.incarnations.go_on_from(calls.table, ExitStack())  # A commit is never undone.
    _let_go(run, manifest, calls.holders)
    run.sweep()
    if (calls.table.reasons.any() or calls.silences) and not run.is_cache:  # Its saver warns, once an outage.
        causes = "".join(f"; {cause}" for cause in [calls.table.error, *calls.silences[:3]] if cause)
        log.warning("step %d is saved, but not whole: %s%s", step, summary(calls.table), causes)
    return _outcome(step, calls, run.clock.now() - started)


def _look_at_the_store(run: Run, step: int, deadline: Deadline) -> set[str]:
    """Check the fence, and find the kept steps. Returns the store's batches, if the save copies any to it."""
    fence, steps = spawn(run.log.check_fence), spawn(run.find_kept_steps, deadline)
    present = spawn(lambda: set(list_keys(run.store.batches) if run.copies else ()))
    try:
        finish(fence, steps, present)
    except BaseException:
        deadline.cancel()  # The save has failed, so it need not wait for a slow capture.
        raise
    _warn_if_not_restored(run, step, steps.result())
    return present.result()


def _sweep_and_wait(run: Run, deadline: Deadline, sparing: Needs | None = None) -> None:
    if run.retention.steps is None:  # Nothing can be told to be garbage.
        return
    with suppress(CheckpointError):
        run.sweep(sparing=sparing)
        run.sweeper.wait(deadline)


def _after_the_cuts(deadline: Deadline) -> Deadline:
    """The deadline of a later step on the sink. A frozen worker may have used up all of the save's."""
    return deadline.at_least(max(GRACE, GRACE_SHARE * deadline.seconds))


def _warn_if_not_restored(run: Run, step: int, steps: dict[int, int]) -> None:
    if steps and not run.has_begun:
        log.warning(
            "step %d is saved to %s without a restore. Its earlier steps %s will be deleted as new ones "
            "take their place (keep=%d). To continue from them, call restore first",
            step,
            run.store.location,
            ", ".join(map(str, steps)),
            run.retention.keep,
        )
    run.has_begun = True


def _make_table(run: Run, calls: _Calls, inventory: list[str] | None, deadline: Deadline) -> None:
    tables = list(calls.answered.values())
    if inventory is None:
        calls.table = _with_later(_joined(tables), run.later)
        _check_whole(calls)
        return
    wanted = set(inventory)
    calls.table = _joined([one if wanted.issuperset(one.call_ids) else one.only(wanted) for one in tables])
    calls.left_out = sum(len(table.call_ids) for table in tables) - len(calls.table.call_ids)
    if len(calls.table.call_ids) < len(wanted):
        _add_unanswered(run, calls, [one for one in inventory if one not in calls.table.rows], deadline)
    calls.table = _with_later(calls.table, run.later)


def _with_later(table: Table, later: Table) -> Table:
    """A call that has been drawn again, and has nothing durable yet, keeps what it had before the restart."""
    return table.overlaid(later.only(absences(table))).trimmed() if later.call_ids else table


def _check_versions(table: Table, policy_version: int | None) -> None:
    if policy_version is not None and (newest := table.versions.max(initial=0)) > policy_version:
        newer = [table.call_ids[row] for row in np.flatnonzero(table.versions > policy_version).tolist()]
        raise SaveError(
            f"tokens of policy version {newest}, newer than the {policy_version} of the weights to be saved, "
            f"are in {checks.some(newer)}. Nothing was committed: save before the engines get newer weights"
        )


def _forward(run: Run, calls: _Calls, version: int | None) -> Forward:
    forward = run.forward_from(version, {table.source for table in calls.answered.values()})
    if version is None:
        return forward
    held = (call_id for table in calls.answered.values() for call_id in table.call_ids)
    trained = [call_id for call_id in held if call_id not in calls.table.rows] if calls.left_out else []
    ages = version - run.later.versions
    is_young = (ages <= LATER_VERSIONS) | run.catch_up.is_active
    later = run.later.take(np.flatnonzero((ages >= 0) & is_young))
    if later.call_ids:
        later = later.only(later.rows.keys() - calls.table.rows.keys() - set(trained))
    return replace(forward, trained=trained, later=later)


def _steps(run: Run, kept: dict[int, int], forward: Forward, table: Table) -> StepLog:
    """A save in the middle of a catch-up carries the steps that are still lost."""
    previous = run.checkpoint.step if run.checkpoint and run.keeps_earlier_logs and forward.rolls else None
    steps = run.catch_up.for_a_save(forward.policy_version, previous)
    spent = run.spent.union(forward.trained) - table.rows.keys() if steps.entries else set()
    return replace(
        steps,
        entries=tuple(entry._replace(calls=entry.calls.without(spent)) for entry in steps.entries),
        earlier={other: length for other, length in steps.earlier.items() if other in kept},
    )


def _ask(run: Run, handles: list[Handle], must_be_whole: bool, deadline: Deadline) -> _Calls:
    calls, reports = _Calls(), {}
    watched = run.later.call_ids + [one for entry in run.catch_up.steps.lost for one in entry.calls.call_ids]
    for handle, cut in [(handle, spawn(handle.cut, deadline, run.lost, watched)) for handle in handles]:
        try:
            reports[handle] = cut.result(Deadline(run.clock, parent=deadline))
        except SilentError as error:
            name = run.incarnations.name_on(handle.host)
            calls.silences.append(f"{error} (it ran capture {name!r})" if name else str(error))
    for (handle, report), table in zip(
        reports.items(), run.incarnations.hear([*reports.values()]), strict=True
    ):
        name = report.table.name
        calls.out_of_space |= report.out_of_space
        if table is not None:
            if report.released:
                run.later = run.later.without(report.released)
                run.spent |= set(report.released)
            calls.answered[handle] = table
            if run.incarnations.note_host(handle.host, table.source) != table.source:
                calls.silences.append(f"{handle.host} was restarted: recover the calls that {name!r} held")
        elif must_be_whole and (orphans := run.incarnations.orphans(report.table)):
            raise SaveError(
                f"capture {name!r} was retired by recover, yet holds {checks.some(orphans)}, which "
                "recover was not given. Nothing was committed: leave it out of captures, or pass calls="
            )
        else:
            log.warning("capture %r was retired by recover, so its calls are left out of the save", name)
    if run.spent:  # A call may have been released only to be resumed, perhaps on another capture.
        run.spent.difference_update(*(table.call_ids for table in calls.answered.values()))
    return calls


def _add_unanswered(run: Run, calls: _Calls, missing: list[str], deadline: Deadline) -> None:
    """Add what is durable of the calls that no capture answered for."""
    heard = {table.source for table in calls.answered.values()}

    def is_silent(one: Incarnation) -> bool:
        return one.source not in heard

    limit = _after_the_cuts(deadline)
    reading, is_searched = Deadline(run.clock, max(deadline.seconds, GRACE)), True
    try:
        calls.problems = search(run, is_silent, missing, list(calls.answered), reading, limit)
    except StorageError as error:
        calls.silences.append(f"what silent captures streamed since the last search is left out: {error}")
        is_searched = False
    calls.unanswered = set(missing)
    silent = run.incarnations.select(is_silent)
    calls.holders = [one for one in silent if one.holds(missing) or not is_searched]
    # If every capture has answered, a call that none holds was released, and must not come back.
    fall_back = bool(silent or calls.silences)
    found = run.incarnations.last_durable(calls.holders, calls.unanswered, fall_back=fall_back)
    owned = set[str]().union(*(one.holds(missing) for one in calls.holders if not one.retired))
    why = "no capture in use is known to hold it, so it stays as it was: recover it, or draw it again"
    calls.problems |= dict.fromkeys(found.rows.keys() - owned, why)
    nowhere = [call_id for call_id in missing if call_id not in found.rows]
    absent = Table.absent(nowhere, DEADLINE if calls.silences else UNKNOWN_CALL)
    calls.table = Table.join([calls.table, found, absent])


def _joined(tables: list[Table]) -> Table:
    joined = Table.join(tables)
    if len(tables) > 1 and len(set(joined.call_ids)) < len(joined.call_ids):
        owners: dict[str, Table] = {}
        for table in tables:
            for call_id in table.call_ids:
                if (first := owners.setdefault(call_id, table)) is not table:
                    raise SaveError(
                        f"call {checks.shown(call_id)} has two owners, {first.name!r} and {table.name!r}. "
                        "Nothing was committed: release it on one of them"
                    )
    return joined.trimmed()


def _check_whole(calls: _Calls) -> None:
    table, silences = calls.table, calls.silences
    if silences:
        raise SaveError(
            f"{len(silences)} of the captures did not answer: {'; '.join(silences[:3])}. {_ADVICE}"
        )
    if failed := list(absences(table)):
        cause = f": {table.error}" if table.error else ". A longer timeout may be enough"
        raise SaveError(f"nothing is durable of {checks.some(failed)}; {summary(table)}{cause}. {_ADVICE}")


def _copy_out(run: Run, calls: _Calls, present: set[str], deadline: Deadline) -> None:
    """Copy the batches from a sink that is not durable, and deal with those that it has lost."""
    table = calls.table
    lost = copy_batches.copy_out(
        Fetcher(run.sink, _after_the_cuts(deadline)), run.store.batches, present, table
    )
    run.lost = list(lost)
    if not lost:
        return
    is_lost = np.array([key in lost for key in table.keys])
    owners = np.repeat(np.arange(len(table.depths)), table.depths)
    hit = {table.call_ids[row] for row in owners[is_lost[table.links]].tolist()}
    if not hit <= calls.unanswered:
        raise SaveError(
            f"the sink has lost {len(lost)} batches ({lost[run.lost[0]]}). Nothing was committed, and "
            "the last checkpoint stands. The next save writes their calls again"
        )
    # Their capture is silent, so nobody can write them again. They stay as they were last committed.
    earlier = run.incarnations.committed.only(hit).behind()
    gone = Table.absent(sorted(hit - earlier.rows.keys()), DEADLINE)
    calls.table = Table.join([table.only(table.rows.keys() - hit), earlier, gone])
    calls.problems |= dict.fromkeys(hit, "its capture is silent, and the sink has lost its newest tokens")


def _let_go(run: Run, manifest: Manifest, holders: list[Incarnation]) -> None:
    """Stop keeping the batches of captures that are retired, or closed and no longer needed."""
    for capture in run.local_captures:
        if capture.closed:
            one = run.incarnations.of(capture.source)
            one.presumed_dead = True
            one.retired |= one not in holders and not capture.calls.ids()
    gone = run.incarnations.let_go(manifest.step, manifest.steps, holders)
    for capture in run.local_captures:
        if capture.source in gone:
            capture.stop_streaming()
    run.local_captures = [capture for capture in run.local_captures if capture.source not in gone]


def _outcome(step: int, calls: _Calls, seconds: float) -> Saved:
    table, counts = calls.table, statuses(calls.table)
    return Saved(
        step=step,
        calls=counts["saved"] + counts["behind"],
        tokens=int(table.tokens.sum()),
        behind=counts["behind"],
        problems=absences(table) | calls.problems,
        error=table.error,
        seconds=seconds,
        left_out=calls.left_out,
    )
