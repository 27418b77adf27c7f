"""`Checkpointer.restore`: for a writer, onto its captures; for a reader, only to look."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import compress

from rl_checkpoint.checkpoint import copy_batches, roll_forward
from rl_checkpoint.checkpoint.handles import Handle
from rl_checkpoint.checkpoint.handover import GroupBy, Handover
from rl_checkpoint.checkpoint.load import COPY, NO_VERSION, OLDER_STEP, Loaded, Wanted, load
from rl_checkpoint.checkpoint.lost_steps import Restart
from rl_checkpoint.checkpoint.results import Checkpoint, Recovered, lazily
from rl_checkpoint.checkpoint.roll_forward import NO_PASS_COUNTS, Extent
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.errors import CheckpointError, StorageError
from rl_checkpoint.format import event
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.format.step_log import StepLog
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness, is_objection
from rl_checkpoint.read.prefixes import read_all
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.undo import set_undoably
from rl_checkpoint.sinks.base import is_out_of_space, place_of
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import Reader

log = logging.getLogger("rl_checkpoint")

_NEWER_WEIGHTS = "newer weights"
_ADVICE = {
    NO_VERSION: "pass policy_version= to save",
    OLDER_STEP: "restore the newest step and pass policy_version= to save, or call serving after each step "
    "and pass catch_up=True",
    COPY: "restore the original store, whose sink it is in",
}


def restore(
    run: Run,
    handles: list[Handle],
    wanted: Wanted,
    freshness: Freshness,
    group_by: GroupBy,
    deadline: Deadline,
    undo: ExitStack,
) -> Checkpoint | None:
    handover, reader = Handover(run, handles, deadline, undo, anew=True), run.reader(deadline)

    def workers_for(manifest: Manifest) -> list[Handle]:
        return handles if manifest.external == run.external and not run.copies else []

    def read(saved: Manifest) -> tuple[Loaded, dict[str, object], Fetcher]:
        entries = {} if run.is_cache else state.load(run.store.state, saved.state, run.clock)
        loaded = load(reader, saved, wanted, workers_for)
        table, tokens = loaded.manifest.table, reader.tokens_of(loaded.manifest)
        handover.check_can_take(list(compress(table.call_ids, table.depths.tolist())))
        return loaded, entries, tokens

    if (found := reader.read_step(wanted.step, read)) is None:
        run.catch_up.begin(Restart(StepLog(wanted.identity({}))), -1)
        handover.note_hosts()
        run.history.add(event.START, step=None)
        return None
    loaded, entries, tokens = found
    newest = loaded.saved
    if loaded.hindrance == OLDER_STEP:
        with suppress(CheckpointError):  # Damage to it may be why an older step is wanted.
            newest = reader.log.newest() or newest
    manifest, restart, sink = loaded.manifest, loaded.restart, Fetcher(run.sink, deadline)
    if place_of(tokens.sink) != place_of(run.sink):
        copy_batches.copy_in(tokens, sink, manifest.all_calls)
    if restart.steps.entries and place_of(reader.sink_of(manifest).sink) != place_of(run.sink):
        restart = restart.keeping(0, "its tokens lie in another sink")
    incarnations = run.incarnations
    incarnations.note_writers(sink.listing())
    others = incarnations.select(lambda one: one.source not in handover.sources)
    # What was known belongs to the history that ends here, and no adopted call may fall back to it.
    incarnations.go_on_from(Table(), undo)
    given = handover.give(manifest.table, freshness, tokens.sink, group_by)
    run.log.check_fence()  # A newer writer's sweep must not pass for damage.
    deadline.check_not_cancelled()
    incarnations.supersede(others, undo)
    restart = _go_on_from(
        run, manifest, restart, handover, None if wanted.step is None else reader.steps(), undo
    )
    # A call that was damaged or too stale must not fall back to the checkpoint's version of it.
    table = manifest.table
    whole = table.only(table.rows.keys() - given.problems.keys()) if given.problems else table
    incarnations.go_on_from(whole, undo)
    set_undoably(run, "state_files", manifest.state, undo)
    set_undoably(run, "has_begun", True, undo)
    handover.note_hosts()
    checkpoint = _checkpoint(loaded, entries, given, tokens, freshness)
    extent = loaded.extent or _left_behind(reader, newest, workers_for(newest))
    _report(run, loaded, restart, extent, given, checkpoint)
    run.spent = set()
    run.catch_up.begin(restart, -1 if checkpoint.policy_version is None else checkpoint.policy_version)
    return checkpoint


def _left_behind(reader: Reader, newest: Manifest, workers: list[Handle]) -> Extent:
    """What was written after the newest save. It only serves a warning, so a failure here fails nothing."""
    if newest.forward.epoch:
        with suppress(CheckpointError):
            streamed = roll_forward.find_since(newest, NO_PASS_COUNTS, reader.sink_of(newest), workers)
            return roll_forward.extent(newest.forward, streamed)
    return Extent(0, 0, False, 0.0)


def _go_on_from(
    run: Run,
    manifest: Manifest,
    restart: Restart,
    handover: Handover,
    steps: dict[int, int] | None,
    undo: ExitStack,
) -> Restart:
    """Make this epoch's captures the ones that follow the checkpoint. `steps` is given for a chosen step.

    It returns the lost steps that are kept. On a full disk, the newest of them make room for the commit.
    """
    old = manifest.forward
    trained = old.trained if old.epoch == run.log.epoch else []  # Only then can a capture still hold them.
    forward = replace(run.forward_from(old.policy_version, handover.sources), trained=trained)
    forward = replace(forward, later=old.later, gains=old.gains, steps=restart.steps)
    manifest = replace(manifest, forward=forward, external=manifest.external if run.copies else run.external)
    run.retention.steps = manifest.steps if steps is None else steps
    set_undoably(run, "later", old.later, undo)
    if run.is_cache or (steps is None and old.policy_version is None):
        set_undoably(run, "checkpoint", manifest, undo)
        return restart
    while True:
        try:
            run.commit_again(manifest)
        except StorageError as error:
            if not (is_out_of_space(error) and restart.steps.entries):
                raise
            restart = restart.keeping(len(restart.steps.entries) // 2, "the disk is full")
            manifest = replace(manifest, forward=replace(forward, steps=replace(restart.steps, earlier={})))
        else:
            assert run.checkpoint is not None
            return restart._replace(steps=run.checkpoint.forward.steps)


def _checkpoint(
    loaded: Loaded, entries: dict[str, object], given: Recovered, tokens: Fetcher, freshness: Freshness
) -> Checkpoint:
    forward = loaded.manifest.forward
    return Checkpoint(
        given.prefixes,
        {**loaded.problems, **given.problems},
        given.assignment,
        loaded.manifest.step,
        entries,
        forward.policy_version,
        lazily(forward.later, [], tokens, freshness, {}),
        roll_forward.tokens_beyond_the_save(forward, forward.gains.keys() - given.problems.keys()),
    )


def _report(
    run: Run, loaded: Loaded, restart: Restart, extent: Extent, given: Recovered, checkpoint: Checkpoint
) -> None:
    """Write the start into the history, and warn of work that could have been kept."""
    saved, manifest = loaded.saved, loaded.manifest
    discarded = _lost_calls(manifest.table, given.problems)
    kept = int(manifest.all_calls.generated.sum()) - discarded.total()
    gained = int(manifest.all_calls.generated.sum() - saved.all_calls.generated.sum())
    discarded[loaded.hindrance or _NEWER_WEIGHTS] += extent.left_out - loaded.logged
    discarded["released or rewound"] += extent.counted - gained if loaded.extent else 0
    run.history.add(
        event.START,
        step=manifest.step,
        policy_version=checkpoint.policy_version,
        downtime=max(0.0, run.clock.unix_time() - max(saved.time, extent.last_time)),
        calls=len(given.assignment),
        restored=kept - checkpoint.tokens_rolled_forward,
        rolled_forward=checkpoint.tokens_rolled_forward,
        to_catch_up=sum(entry.tokens for entry in restart.steps.entries),
        discarded=dict(+discarded),
    )
    if loaded.hindrance and extent.has_left_out:
        log.warning(
            "step %d is restored without what was streamed or cut after the last save (%d generated tokens). "
            "To keep such work, %s",
            manifest.step,
            extent.left_out,
            _ADVICE[loaded.hindrance],
        )


def _lost_calls(table: Table, problems: Mapping[str, str]) -> Counter[str]:
    """The generated tokens of the calls that have a problem, by its kind."""
    lost, generated = Counter[str](), table.generated
    for call_id, problem in problems.items():
        kind = "outside the accepted versions" if is_objection(problem) else "in damaged calls"
        lost[kind] += int(generated[table.rows[call_id]])
    return lost


def look(reader: Reader, wanted: Wanted, freshness: Freshness) -> Checkpoint | None:
    """Read a checkpoint without taking part in the run."""

    def read(saved: Manifest) -> Checkpoint:
        entries = state.load(reader.store.state, saved.state, reader.deadline.clock)
        loaded = load(reader, saved, wanted._replace(reads_lost_steps=False))
        tokens = reader.tokens_of(loaded.manifest)
        found = read_all(tokens, loaded.manifest.table, freshness)
        if found.problems or loaded.extent:  # A job that has saved again may have swept what we searched.
            reader.check_still_kept(saved.number)
        return _checkpoint(loaded, entries, Recovered(found.prefixes, found.problems, {}), tokens, freshness)

    return reader.read_step(wanted.step, read)
