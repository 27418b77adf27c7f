"""Implements `Checkpointer.save`: cuts all captures, joins their tables, and commits that with the state.

Invariant: the committed table lists each call once. With an *inventory* (the user's `calls=` argument) it
lists exactly those ids. Without one, it lists every call of every capture with something durable, or the save
fails.

A save waits for the store four times, and sends the requests of each stage together:

1. The captures put their batches, while the store is checked for a newer writer (the *fence*).
2. The state is written, and after a restart the kept manifests are read. The state waits for the first stage
   so that a fenced writer sends none, and so that it takes no bandwidth from the cuts, which are timed.
3. The manifest is created.
4. The fence is checked again, while the history and the *witness* are written. The witness is a small file by
   which a deleted manifest is noticed.
"""

import errno
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from rl_checkpoint.checkpoint.handles import CaptureHandle, SilentError
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.results import Saved
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.checkpoint.search import search
from rl_checkpoint.config import GRACE, GRACE_SHARE, LATER_VERSIONS
from rl_checkpoint.errors import CheckpointError, FencedError, InvalidValueError, SaveError, StorageError
from rl_checkpoint.format.batch import Batch
from rl_checkpoint.format.manifest import ForwardState, Manifest, StateFile
from rl_checkpoint.format.receipt import DEADLINE, UNKNOWN_CALL, ReceiptTable, absences, statuses, summary
from rl_checkpoint.format.step_log import StepLog
from rl_checkpoint.read.fetch import Damage, Fetcher
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.threads import Promise, spawn, wait_all
from rl_checkpoint.sinks.base import Sink, is_out_of_space, list_keys
from rl_checkpoint.store import history, state
from rl_checkpoint.store.garbage import NeededFiles
from rl_checkpoint.store.state_value import PreparedEntry

log = logging.getLogger("rl_checkpoint")

_ADVICE = "Nothing was committed, and the last checkpoint stands. With calls=, a save goes ahead without them"


@dataclass
class _CallsToSave:
    """The calls that a save is about to commit, and what it has learned about them."""

    table: ReceiptTable = field(default_factory=ReceiptTable)
    answered: dict[CaptureHandle, ReceiptTable] = field(default_factory=dict)
    """The table of each capture that answered."""
    failures: list[str] = field(default_factory=list)
    """Why captures did not answer, or why their calls could not be searched for."""
    out_of_space: bool = False
    unanswered: set[str] = field(default_factory=set)
    """The ids of the inventory that no capture answered for."""
    holders: list[Incarnation] = field(default_factory=list)
    """The silent incarnations that hold the unanswered calls, or may hold them."""
    problems: dict[str, str] = field(default_factory=dict)
    left_out: int = 0


def save(
    run: WritableRun,
    step: int,
    handles: list[CaptureHandle],
    entries: dict[str, object],
    frozen: Promise[dict[str, PreparedEntry]],
    inventory: list[str] | None,
    policy_version: int | None,
    deadline: Deadline,
) -> Saved:
    """Commits a checkpoint. If the disk is full, it deletes garbage and tries once more.

    `entries` is the user's state. The caller's thread checks its changed entries while the cuts run, and
    delivers them through `frozen`.
    """
    started = run.clock.now()
    state.check_unchanged(entries, run.state_files)

    def write_state() -> dict[str, StateFile]:
        written = run.state.write(frozen.result(Deadline(run.clock, parent=deadline)))
        return {name: written[name] if name in written else run.state_files[name] for name in entries}

    def attempt(*, is_last: bool) -> tuple[Manifest, _CallsToSave]:
        store_check = spawn(_check_store, run, step, deadline)
        cuts = spawn(_cut_all, run, handles, inventory is None, deadline)
        wait_all(store_check, cuts)
        calls = cuts.result()
        if calls.out_of_space and not is_last:
            raise StorageError(errno.ENOSPC, "the sink is full")
        _make_table(run, calls, inventory, deadline)
        _check_versions(calls.table, policy_version)

        copying = (
            [spawn(_copy_into_store, run, calls, store_check.result(), deadline)]
            if run.copies_batches
            else []
        )
        files = spawn(write_state)
        kept = spawn(run.retention.kept_beside, step)
        wait_all(*copying, files, kept, spawn(run.history.prepare))
        deadline.check_not_cancelled()

        table = calls.table
        forward = _forward_to_save(run, calls, policy_version)
        forward = replace(forward, steps=_step_log_to_save(run, kept.result(), forward, table))
        # The commit fills in the manifest's number, writer and time.
        manifest = Manifest(0, "", step, 0.0, kept.result(), files.result(), run.external, table, forward)
        with run.history.adding(
            history.SAVE,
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
            # Garbage may be taking the space: batches of calls that were released, or files that a running
            # sweep has not reached yet.
            _sweep_and_wait(
                run, Deadline(run.clock, max(deadline.remaining / 2, GRACE), deadline), NeededFiles()
            )
            manifest, calls = attempt(is_last=True)
    except CheckpointError as error:
        # The files of failed saves must not pile up.
        if not isinstance(error, FencedError):
            _sweep_and_wait(run, Deadline(run.clock, GRACE, deadline))
        raise
    run.checkpoint = manifest
    run.state_files = manifest.state
    run.later = manifest.forward.later
    run.catch_up.saved(manifest.forward.steps, policy_version)
    run.incarnations.set_checkpoint(calls.table, ExitStack())  # A commit is never undone.
    _forget_ended_captures(run, manifest, calls.holders)
    run.sweep()
    # The gateway, whose store is a cache, logs its own warning once for each outage.
    if (calls.table.reasons.any() or calls.failures) and not run.is_cache:
        causes = "".join(f"; {cause}" for cause in [calls.table.error, *calls.failures[:3]] if cause)
        log.warning("step %d is saved, but not whole: %s%s", step, summary(calls.table), causes)
    return _outcome(step, calls, run.clock.now() - started)


def _check_store(run: WritableRun, step: int, deadline: Deadline) -> set[str]:
    """Checks the fence, and finds the kept steps.

    If the save has to copy batches into the store, this returns the keys of those that are there already.
    """
    fence = spawn(run.log.check_fence)
    steps = spawn(run.find_kept_steps, deadline)
    present = spawn(lambda: set(list_keys(run.store.batches) if run.copies_batches else ()))
    try:
        wait_all(fence, steps, present)
    except BaseException:
        deadline.cancel()  # The save has failed, so it need not wait for a slow capture.
        raise
    _check_restored(run, step, steps.result())
    return present.result()


def _sweep_and_wait(run: WritableRun, deadline: Deadline, sparing: NeededFiles | None = None) -> None:
    # Without the kept steps, no file is known to be garbage.
    if run.retention.steps is None:
        return
    with suppress(CheckpointError):
        run.sweep(sparing=sparing)
        run.sweeper.wait(deadline)


def _deadline_after_cuts(deadline: Deadline) -> Deadline:
    """Extends the deadline for work on the sink, since a frozen worker may have used up the timeout."""
    return deadline.at_least(max(GRACE, GRACE_SHARE * deadline.seconds))


def _check_restored(run: WritableRun, step: int, steps: dict[int, int]) -> None:
    """Refuses to save over the checkpoints of an earlier run, which retention would then delete.

    The gateway goes on without a checkpoint that it cannot restore, so its store is not checked.
    """
    if steps and not (run.has_begun or run.is_cache):
        raise InvalidValueError(
            f"{run.store.location} has the steps {', '.join(map(str, steps))} of an earlier run, which saves "
            f"from step {step} on would delete. Nothing was committed: call restore first, or use a new store"
        )
    run.has_begun = True


def _make_table(
    run: WritableRun, calls: _CallsToSave, inventory: list[str] | None, deadline: Deadline
) -> None:
    """Joins the captures' tables into `calls.table`, limited to the inventory if there is one."""
    tables = list(calls.answered.values())
    if inventory is None:
        calls.table = _with_earlier_tokens(_joined(tables), run.later)
        _check_complete(calls)
        return
    wanted = set(inventory)
    calls.table = _joined(
        [table if wanted.issuperset(table.call_ids) else table.only(wanted) for table in tables]
    )
    calls.left_out = sum(len(table.call_ids) for table in tables) - len(calls.table.call_ids)
    if len(calls.table.call_ids) < len(wanted):
        _add_unanswered(
            run, calls, [call_id for call_id in inventory if call_id not in calls.table.rows], deadline
        )
    calls.table = _with_earlier_tokens(calls.table, run.later)


def _with_earlier_tokens(table: ReceiptTable, later: ReceiptTable) -> ReceiptTable:
    """Gives a resumed later call that has nothing durable yet its tokens from before the restart."""
    return table.overlaid(later.only(absences(table))).trimmed() if later.call_ids else table


def _check_versions(table: ReceiptTable, policy_version: int | None) -> None:
    if policy_version is not None and (newest := table.versions.max(initial=0)) > policy_version:
        newer = [table.call_ids[row] for row in np.flatnonzero(table.versions > policy_version).tolist()]
        raise SaveError(
            f"tokens of policy version {newest}, newer than the {policy_version} of the weights to be saved, "
            f"are in {checks.first_few(newer)}. Nothing was committed: "
            "save before the engines get newer weights"
        )


def _forward_to_save(run: WritableRun, calls: _CallsToSave, version: int | None) -> ForwardState:
    """Returns the part of the manifest that tells a restart what may roll forward.

    It lists the calls that the inventory left out as trained, so that they never come back. It also carries
    the later calls that the trainer has not asked for again, until they are too many versions old.
    """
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


def _step_log_to_save(
    run: WritableRun, kept: dict[int, int], forward: ForwardState, table: ReceiptTable
) -> StepLog:
    """Returns the step log for the manifest. During a catch-up, it carries the steps that are still lost."""
    previous = run.checkpoint.step if run.checkpoint and run.keeps_earlier_logs and forward.rolls else None
    steps = run.catch_up.log_for_save(forward.policy_version, previous)
    consumed = run.consumed.union(forward.trained) - table.rows.keys() if steps.entries else set()
    return replace(
        steps,
        entries=tuple(entry._replace(calls=entry.calls.without(consumed)) for entry in steps.entries),
        earlier={other: length for other, length in steps.earlier.items() if other in kept},
    )


def _cut_all(
    run: WritableRun, handles: list[CaptureHandle], must_be_complete: bool, deadline: Deadline
) -> _CallsToSave:
    """Cuts all captures at once, and records their reports and the reasons why any did not answer."""
    calls = _CallsToSave()
    reports = {}
    watched = run.later.call_ids + [
        call_id for entry in run.catch_up.steps.lost for call_id in entry.calls.call_ids
    ]
    for handle, cut in [
        (handle, spawn(handle.cut, deadline, run.lost_batches, watched)) for handle in handles
    ]:
        try:
            reports[handle] = cut.result(Deadline(run.clock, parent=deadline))
        except SilentError as error:
            name = run.incarnations.name_on(handle.host)
            calls.failures.append(f"{error} (it ran capture {name!r})" if name else str(error))
    tables = run.incarnations.record_reports(list(reports.values()))
    for (handle, report), table in zip(reports.items(), tables, strict=True):
        name = report.table.name
        calls.out_of_space |= report.out_of_space
        if table is not None:
            if report.released:
                run.later = run.later.without(report.released)
                run.consumed |= set(report.released)
            calls.answered[handle] = table
            if run.incarnations.note_host(handle.host, table.source) != table.source:
                calls.failures.append(f"{handle.host} was restarted: recover the calls that {name!r} held")
        elif must_be_complete and (orphans := run.incarnations.orphans(report.table)):
            raise SaveError(
                f"capture {name!r} was retired by recover, yet holds {checks.first_few(orphans)}, which "
                "recover was not given. Nothing was committed: leave it out of captures, or pass calls="
            )
        else:
            log.warning("capture %r was retired by recover, so its calls are left out of the save", name)
    if run.consumed:  # A call may have been released only to be resumed, perhaps on another capture.
        run.consumed.difference_update(*(table.call_ids for table in calls.answered.values()))
    return calls


def _add_unanswered(run: WritableRun, calls: _CallsToSave, missing: list[str], deadline: Deadline) -> None:
    """Adds what is durable of the inventory's calls that no capture has reported."""
    answered_sources = {table.source for table in calls.answered.values()}

    def is_silent(incarnation: Incarnation) -> bool:
        return incarnation.source not in answered_sources

    limit = _deadline_after_cuts(deadline)
    reading = Deadline(run.clock, max(deadline.seconds, GRACE))
    is_searched = True
    try:
        calls.problems = search(run, is_silent, missing, list(calls.answered), reading, limit)
    except StorageError as error:
        calls.failures.append(f"what silent captures streamed since the last search is left out: {error}")
        is_searched = False
    calls.unanswered = set(missing)
    silent = run.incarnations.select(is_silent)
    calls.holders = [incarnation for incarnation in silent if incarnation.holds(missing) or not is_searched]
    # If every capture has answered, a call that none holds was released, and must not come back.
    fall_back = bool(silent or calls.failures)
    found = run.incarnations.last_durable(calls.holders, calls.unanswered, fall_back=fall_back)
    owned = set[str]().union(
        *(incarnation.holds(missing) for incarnation in calls.holders if not incarnation.retired)
    )
    why = "no capture in use is known to hold it, so it stays as it was: recover it, or draw it again"
    calls.problems |= dict.fromkeys(found.rows.keys() - owned, why)
    not_found = [call_id for call_id in missing if call_id not in found.rows]
    absent = ReceiptTable.absent(not_found, DEADLINE if calls.failures else UNKNOWN_CALL)
    calls.table = ReceiptTable.join([calls.table, found, absent])


def _joined(tables: list[ReceiptTable]) -> ReceiptTable:
    """Joins the captures' tables, and raises `SaveError` if two of them hold the same call."""
    joined = ReceiptTable.join(tables)
    if len(tables) > 1 and len(set(joined.call_ids)) < len(joined.call_ids):
        owners: dict[str, ReceiptTable] = {}
        for table in tables:
            for call_id in table.call_ids:
                if (first := owners.setdefault(call_id, table)) is not table:
                    raise SaveError(
                        f"call {checks.shown(call_id)} has two owners, {first.name!r} and {table.name!r}. "
                        "Nothing was committed: release it on one of them"
                    )
    return joined.trimmed()


def _check_complete(calls: _CallsToSave) -> None:
    """Raises `SaveError` if a save without an inventory would lose a call."""
    table = calls.table
    failures = calls.failures
    if failures:
        raise SaveError(
            f"{len(failures)} of the captures did not answer: {'; '.join(failures[:3])}. {_ADVICE}"
        )
    if failed := list(absences(table)):
        cause = f": {table.error}" if table.error else ". A longer timeout may be enough"
        raise SaveError(
            f"nothing is durable of {checks.first_few(failed)}; {summary(table)}{cause}. {_ADVICE}"
        )


def _copy_batches(sink: Fetcher, store: Sink, present: set[str], table: ReceiptTable) -> dict[str, Damage]:
    """Copies the table's batches that are not `present` in the store. Returns those that the sink lost."""
    missing = [
        (key, digest) for key, digest in zip(table.keys, table.digests, strict=True) if key not in present
    ]
    lost = {}

    def put(batch: Batch | Damage) -> None:
        if isinstance(batch, Damage):
            lost[batch.name] = batch
        else:
            store.put(batch)

    # Only the reads are timed. Like every other write of a save to the store, the puts have no timeout.
    batches = sink.map(lambda key_and_digest: sink.batch(*key_and_digest), missing)
    for _ in Fetcher(store, Deadline(sink.deadline.clock, parent=sink.deadline)).map(put, batches):
        pass
    return lost


def _copy_into_store(run: WritableRun, calls: _CallsToSave, present: set[str], deadline: Deadline) -> None:
    """Copies the batches from a sink that is not durable, and deals with the calls of any that it lost."""
    table = calls.table
    lost = _copy_batches(Fetcher(run.sink, _deadline_after_cuts(deadline)), run.store.batches, present, table)
    run.lost_batches = list(lost)
    if not lost:
        return
    # `table.links` has the batch of every record, call after call, and `depths` each call's record count.
    is_lost = np.array([key in lost for key in table.keys])
    owners = np.repeat(np.arange(len(table.depths)), table.depths)
    affected = {table.call_ids[row] for row in owners[is_lost[table.links]].tolist()}
    if not affected <= calls.unanswered:
        raise SaveError(
            f"the sink has lost {len(lost)} batches ({lost[run.lost_batches[0]]}). Nothing was committed, "
            "and the last checkpoint stands. The next save writes their calls again"
        )
    # The capture of these calls is silent, so nobody can write them again. They stay as last committed.
    earlier = run.incarnations.committed.only(affected).behind()
    gone = ReceiptTable.absent(sorted(affected - earlier.rows.keys()), DEADLINE)
    calls.table = ReceiptTable.join([table.only(table.rows.keys() - affected), earlier, gone])
    calls.problems |= dict.fromkeys(
        affected, "its capture is silent, and the sink has lost its newest tokens"
    )


def _forget_ended_captures(run: WritableRun, manifest: Manifest, holders: list[Incarnation]) -> None:
    """Stops keeping the batches of captures that are retired, or are closed and no longer needed."""
    for capture in run.local_captures:
        if capture.closed:
            incarnation = run.incarnations.of(capture.source)
            incarnation.presumed_dead = True
            incarnation.retired |= incarnation not in holders and not capture.calls.ids()
    gone = run.incarnations.forget_retired(manifest.step, manifest.steps, holders)
    for capture in run.local_captures:
        if capture.source in gone:
            capture.stop_streaming()
    run.local_captures = [capture for capture in run.local_captures if capture.source not in gone]


def _outcome(step: int, calls: _CallsToSave, seconds: float) -> Saved:
    table = calls.table
    counts = statuses(calls.table)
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
