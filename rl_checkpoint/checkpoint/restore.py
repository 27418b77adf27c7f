"""Implements `Checkpointer.restore`, for a writer and for a read-only `Checkpointer`.

A writer's restore has four steps:

1. Read the trainer's state, and find all tokens that can be kept (`load.py`).
2. Hand the calls to the captures (`handover.py`).
3. Commit the checkpoint again with the tokens that rolled forward, so that a second kill loses nothing.
4. Record the restart in the store's history, and begin to catch up with the lost steps.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import compress

from rl_checkpoint.checkpoint import roll_forward
from rl_checkpoint.checkpoint.handles import CaptureHandle
from rl_checkpoint.checkpoint.handover import GroupBy, Handover, copy_to_sink
from rl_checkpoint.checkpoint.incarnations import set_undoably
from rl_checkpoint.checkpoint.load import COPY, NO_VERSION, OLDER_STEP, LoadedCheckpoint, RestoreOptions, load
from rl_checkpoint.checkpoint.lost_steps import RestartLog
from rl_checkpoint.checkpoint.results import Checkpoint, Recovered, lazy_prefixes
from rl_checkpoint.checkpoint.roll_forward import NO_PASS_COUNTS, TokensSinceSave
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.errors import CheckpointError, StorageError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.format.step_log import StepLog
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness, is_version_problem
from rl_checkpoint.read.prefixes import read_all
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.sinks.base import is_out_of_space, place_of
from rl_checkpoint.store import history, state
from rl_checkpoint.store.reader import StoreReader

log = logging.getLogger("rl_checkpoint")

_NEWER_WEIGHTS = "newer weights"
_ADVICE = {
    NO_VERSION: "pass policy_version= to save",
    OLDER_STEP: "restore the newest step and pass policy_version= to save, or call serving after each step "
    "and pass catch_up=True",
    COPY: "restore the original store, whose sink it is in",
}


def restore(
    run: WritableRun,
    handles: list[CaptureHandle],
    options: RestoreOptions,
    freshness: Freshness,
    group_by: GroupBy,
    deadline: Deadline,
    undo: ExitStack,
) -> Checkpoint | None:
    """Restores a checkpoint onto the captures, or returns None for an empty store.

    `undo` gets the callbacks that reverse its changes.
    """
    handover = Handover(run, handles, deadline, undo, reset_releases=True)
    reader = run.reader(deadline)

    def workers_for(manifest: Manifest) -> list[CaptureHandle]:
        """The captures can share the search only if their sink is the one that holds the batches."""
        return handles if manifest.external == run.external and not run.copies_batches else []

    def read(saved: Manifest) -> tuple[LoadedCheckpoint, dict[str, object], Fetcher]:
        state_entries = {} if run.is_cache else state.load(run.store.state, saved.state, run.clock)
        loaded = load(reader, saved, options, workers_for)
        table = loaded.manifest.table
        tokens = reader.tokens_of(loaded.manifest)
        with_records = list(compress(table.call_ids, table.depths.tolist()))
        handover.check_can_take(with_records)
        return loaded, state_entries, tokens

    if (found := reader.read_step(options.step, read)) is None:
        run.catch_up.begin(RestartLog(StepLog(options.identity({}))), -1)
        handover.note_hosts()
        run.history.add(history.START, step=None)
        return None
    loaded, state_entries, tokens = found
    if loaded.restart.changed and not run.checks_own_inputs:
        # A changed job would draw the calls that began after the save from other prompts or settings.
        forward = replace(loaded.manifest.forward, later=ReceiptTable())
        loaded = loaded._replace(manifest=replace(loaded.manifest, forward=forward))
    newest = loaded.saved
    if loaded.why_not_rolled == OLDER_STEP:
        # The newest manifest may be damaged, which may be why an older step is wanted.
        with suppress(CheckpointError):
            newest = reader.log.newest() or newest
    manifest = loaded.manifest
    restart = loaded.restart
    sink = Fetcher(run.sink, deadline)
    # The checkpoint's batches may lie elsewhere than in the sink that this run's captures use.
    if place_of(tokens.sink) != place_of(run.sink):
        copy_to_sink(tokens, sink, manifest.all_calls)
    if restart.steps.entries and place_of(reader.sink_of(manifest).sink) != place_of(run.sink):
        restart = restart.keeping(0, "its tokens lie in another sink")

    incarnations = run.incarnations
    incarnations.note_writers(sink.listing())
    others = incarnations.select(lambda incarnation: incarnation.source not in handover.sources)
    # An adopted call must not fall back to a chain that was known before this restore.
    incarnations.set_checkpoint(ReceiptTable(), undo)
    handed_over = handover.distribute(manifest.table, freshness, tokens.sink, group_by)
    # If a newer writer has swept batches meanwhile, raise `FencedError` and do not report them as damage.
    run.log.check_fence()
    deadline.check_not_cancelled()
    incarnations.supersede(others, undo)

    kept_steps = None if options.step is None else reader.steps()
    restart = _commit_restored(run, manifest, restart, handover, kept_steps, undo)
    # A call that was damaged or too stale must not fall back to the checkpoint's version of it.
    table = manifest.table
    intact = table.only(table.rows.keys() - handed_over.problems.keys()) if handed_over.problems else table
    incarnations.set_checkpoint(intact, undo)
    set_undoably(run, "state_files", manifest.state, undo)
    set_undoably(run, "has_begun", True, undo)
    handover.note_hosts()

    checkpoint = _make_result(loaded, state_entries, handed_over, tokens, freshness)
    since_save = loaded.since_save or _count_abandoned(reader, newest, workers_for(newest))
    _record_restart(run, loaded, restart, since_save, handed_over, checkpoint)
    run.consumed = set()
    run.catch_up.begin(restart, -1 if checkpoint.policy_version is None else checkpoint.policy_version)
    return checkpoint


def _count_abandoned(reader: StoreReader, newest: Manifest, workers: list[CaptureHandle]) -> TokensSinceSave:
    """Counts the tokens written after the newest save, when none of them can roll forward.

    The count only serves a warning, so a failure to read them is ignored.
    """
    if newest.forward.epoch:
        with suppress(CheckpointError):
            streamed = roll_forward.find_since(newest, NO_PASS_COUNTS, reader.sink_of(newest), workers)
            return roll_forward.count_since_save(newest.forward, streamed)
    return TokensSinceSave(counted=0, left_out=0, has_left_out=False, last_time=0.0)


def _commit_restored(
    run: WritableRun,
    manifest: Manifest,
    restart: RestartLog,
    handover: Handover,
    steps: dict[int, int] | None,
    undo: ExitStack,
) -> RestartLog:
    """Commits the checkpoint again, so that it rolls forward from this epoch's captures from now on.

    `steps` has the kept steps if the user chose a step, and is None otherwise. It returns the lost steps that
    are kept: on a full disk, the newest of them are dropped to make room for the commit.
    """
    old = manifest.forward
    # Only a capture of the same epoch can still hold the calls that the save left out as trained.
    trained = old.trained if old.epoch == run.log.epoch else []
    forward = replace(run.forward_from(old.policy_version, handover.sources), trained=trained)
    forward = replace(forward, later=old.later, gains=old.gains, steps=restart.steps)
    manifest = replace(
        manifest, forward=forward, external=manifest.external if run.copies_batches else run.external
    )
    run.retention.steps = manifest.steps if steps is None else steps
    set_undoably(run, "later", old.later, undo)
    # No commit is needed if the checkpoint is the newest already, and nothing can roll forward from it.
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


def _make_result(
    loaded: LoadedCheckpoint,
    state_entries: dict[str, object],
    handed_over: Recovered,
    tokens: Fetcher,
    freshness: Freshness,
) -> Checkpoint:
    forward = loaded.manifest.forward
    return Checkpoint(
        handed_over.prefixes,
        {**loaded.problems, **handed_over.problems},
        handed_over.assignment,
        loaded.manifest.step,
        state_entries,
        forward.policy_version,
        lazy_prefixes(forward.later, [], tokens, freshness, {}),
        roll_forward.tokens_beyond_the_save(forward, forward.gains.keys() - handed_over.problems.keys()),
    )


def _record_restart(
    run: WritableRun,
    loaded: LoadedCheckpoint,
    restart: RestartLog,
    since_save: TokensSinceSave,
    handed_over: Recovered,
    checkpoint: Checkpoint,
) -> None:
    """Writes the restart into the store's history, and warns of tokens that could have been kept."""
    saved = loaded.saved
    manifest = loaded.manifest
    discarded = _tokens_by_problem(manifest.table, handed_over.problems)
    kept = int(manifest.all_calls.generated.sum()) - discarded.total()
    gained = int(manifest.all_calls.generated.sum() - saved.all_calls.generated.sum())
    discarded[loaded.why_not_rolled or _NEWER_WEIGHTS] += since_save.left_out - loaded.logged
    discarded["released or rewound"] += since_save.counted - gained if loaded.since_save else 0
    run.history.add(
        history.START,
        step=manifest.step,
        policy_version=checkpoint.policy_version,
        downtime=max(0.0, run.clock.unix_time() - max(saved.time, since_save.last_time)),
        calls=len(handed_over.assignment),
        restored=kept - checkpoint.tokens_rolled_forward,
        rolled_forward=checkpoint.tokens_rolled_forward,
        to_catch_up=sum(entry.tokens for entry in restart.steps.entries),
        discarded={cause: tokens for cause, tokens in discarded.items() if tokens > 0},
    )
    if loaded.why_not_rolled and since_save.has_left_out:
        log.warning(
            "step %d is restored without what was streamed or cut after the last save (%d generated tokens). "
            "To keep such work, %s",
            manifest.step,
            since_save.left_out,
            _ADVICE[loaded.why_not_rolled],
        )


def _tokens_by_problem(table: ReceiptTable, problems: Mapping[str, str]) -> Counter[str]:
    """Counts the generated tokens of the calls that have a problem, by the kind of problem."""
    lost = Counter[str]()
    generated = table.generated
    for call_id, problem in problems.items():
        kind = "outside the accepted versions" if is_version_problem(problem) else "in damaged calls"
        lost[kind] += int(generated[table.rows[call_id]])
    return lost


def restore_read_only(
    reader: StoreReader, options: RestoreOptions, freshness: Freshness
) -> Checkpoint | None:
    """Reads a checkpoint as a writer would restore it, but resumes no call and writes nothing."""

    def read(saved: Manifest) -> Checkpoint:
        state_entries = state.load(reader.store.state, saved.state, reader.deadline.clock)
        loaded = load(reader, saved, options._replace(reads_lost_steps=False))
        tokens = reader.tokens_of(loaded.manifest)
        found = read_all(tokens, loaded.manifest.table, freshness)
        # A running job that has saved again may have swept the batches that were just searched.
        if found.problems or loaded.since_save:
            reader.check_still_kept(saved.number)
        return _make_result(
            loaded, state_entries, Recovered(found.prefixes, found.problems, {}), tokens, freshness
        )

    return reader.read_step(options.step, read)
