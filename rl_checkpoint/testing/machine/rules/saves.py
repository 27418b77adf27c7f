"""The rules for what a trainer does: it saves, reads its checkpoints, crashes and restarts."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import strategies as st

from rl_checkpoint import Checkpoint, Checkpointer, DamagedError, FencedError, SaveConfig
from rl_checkpoint.checkpoint.hooks import start_over
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.injection import (
    DELETE_FAULTS,
    FAILING_PUTS,
    INTERRUPTS,
    NO_FAULTS,
    PUT_FAULTS,
    READ_FAULTS,
    FaultSchedule,
    InterruptSchedule,
)
from rl_checkpoint.testing.machine.job import TIMEOUT, JobUnderTest
from rl_checkpoint.testing.machine.oracle import is_stale
from rl_checkpoint.testing.machine.rules import CONFIGS, PICKS, rule

_STATES = st.sampled_from(["none", "new", "same"])


@rule(advance=st.booleans(), faults=PUT_FAULTS, names_calls=st.booleans(), state=_STATES)
def save(
    job: JobUnderTest, advance: bool, faults: FaultSchedule, names_calls: bool, state: operations.StateChoice
) -> None:
    """Saves a checkpoint, at a new step or at the same one again."""
    operations.save(job, faults, advance=advance, names_calls=names_calls, state=state)


@rule(pick=PICKS, faults=DELETE_FAULTS | READ_FAULTS | FAILING_PUTS, names_calls=st.booleans())
def save_into_a_fault(job: JobUnderTest, pick: int, faults: FaultSchedule, names_calls: bool) -> None:
    """Saves with enough new work that the save, or its sweep, meets the fault."""
    worker = job.pick_worker(pick)
    if faults.on == "delete":  # This leaves a batch that no receipt names, so the sweep has work.
        operations.grow(job, worker)
        operations.cut(job, worker, FaultSchedule(["raise_after"]))
    operations.grow(job, worker)
    operations.save(job, faults, names_calls=names_calls)


@rule()
def read_every_kept_step(job: JobUnderTest) -> None:
    """Checks that each checkpoint which the store keeps still restores as it was saved."""
    operations.read_every_kept_step(job)


def _save_leaves_no_garbage(job: JobUnderTest) -> None:
    """Checks that after a save with no faults, the sink holds only the batches that are needed."""
    while job.retired:
        job.retired.pop().capture.close()
    if job.config.stream_every:  # A background put may land after the sweep, unless nothing is left to put.
        for worker in job.workers:
            operations.cut(job, worker)
    job.finish_pending_io()
    operations.save(job, names_calls=False)
    job.finish_pending_io()
    needed = operations.read_every_kept_step(job)
    # A silent worker's batches must stay. And if the sink is not durable, the reader has read the store's
    # copies, so `needed` says nothing of the sink.
    if job.sink.durable and not job.silent:
        assert job.stored_keys() == needed | job.protected_batches(), (
            "bounded: a batch that nobody needs is left"
        )


def _save_in_a_copy_of_the_store(job: JobUnderTest) -> None:
    """Checks that the sweep of a copied store does not harm the original.

    The copy shares the sink, and keeps none of the original's steps.
    """
    if not (job.sink.durable and job.oracle.kept):
        return
    job.finish_pending_io()
    with tempfile.TemporaryDirectory(prefix="rl-checkpoint-machine-") as copy:
        shutil.copytree(job.store, copy, dirs_exist_ok=True)
        with Checkpointer(copy, keep=1, sink=job.sink, config=job.config, clock=job.clock) as run:
            start_over(run, version=0, identity=None)
            run.save(job.oracle.step + 1)
    operations.read_every_kept_step(job)


def _hide_the_newest_manifest(job: JobUnderTest) -> None:
    """Checks that a restore reports the loss of the newest manifest, which is a checkpoint's commit record.

    This saves first. After a restart, the newest manifest only records that the store was opened, and its
    loss costs nothing.
    """
    operations.save(job)
    job.finish_pending_io()
    newest = max(Path(job.store, "manifests").glob("[0-9]*"))
    data = newest.read_bytes()
    newest.unlink()
    try:
        with job.reader() as reader:
            reader.restore()
    except DamagedError:
        job.tally["damages"] += 1
    else:
        raise AssertionError("no going back: the newest manifest is gone, and restore does not say so")
    finally:
        newest.write_bytes(data)


_STORE_CHECKS = {
    "garbage": _save_leaves_no_garbage,
    "copy": _save_in_a_copy_of_the_store,
    "lost manifest": _hide_the_newest_manifest,
}


@rule(check=st.sampled_from(["garbage", *_STORE_CHECKS]))
def check_the_store(job: JobUnderTest, check: str) -> None:
    """Makes one of the checks of the store. The check for garbage is drawn twice as often as the others."""
    _STORE_CHECKS[check](job)


@rule(
    config=CONFIGS,
    count=st.integers(1, 4),
    older_step=st.none() | PICKS,
    version=st.none() | st.integers(0, 4),
    staleness=st.none() | st.integers(0, 2),
    faults=st.just(NO_FAULTS) | READ_FAULTS | INTERRUPTS,
)
def crash(
    job: JobUnderTest,
    config: SaveConfig,
    count: int,
    older_step: int | None,
    version: int | None,
    staleness: int | None,
    faults: FaultSchedule | InterruptSchedule,
) -> None:
    """Restarts the job with `count` workers, and checks the restore and that the old job is fenced off.

    The restore may go back to an older step, or bound the tokens' staleness. The old job's puts may still
    land.
    """
    old_run = job.run
    old_captures = job.captures
    oracle = job.oracle
    others = [worker.capture for worker in job.silent + job.retired]
    if not job.sink.durable:
        job.finish_pending_io()
        job.sink.delete(job.stored_keys())
    job.open(config, count)
    step = None if older_step is None or not oracle.kept else list(oracle.kept)[older_step % len(oracle.kept)]
    _restore(job, step, version, None if version is None else staleness, faults)
    try:
        old_run.save(oracle.step + 1, old_captures)
    except FencedError:
        job.tally["restarts"] += 1
    else:
        raise AssertionError("one writer: the old writer was not fenced")
    for capture in old_captures + others:
        capture.close()
    old_run.close()


def _restore(
    job: JobUnderTest,
    step: int | None,
    version: int | None,
    staleness: int | None,
    faults: FaultSchedule | InterruptSchedule,
) -> None:
    """Restores `step`, or the newest step, and checks every call that comes back."""
    oracle = job.oracle
    committed = oracle.newest if step is None else oracle.kept[step]
    present = committed.present

    def restore() -> Checkpoint | None:
        return job.run.restore(
            job.captures, step, policy_version=version, max_staleness=staleness, timeout=TIMEOUT
        )

    finished = operations.restore_or_recover(job, restore, "a restore", faults, job.workers, present)
    assert not finished or (finished.value is None) == (not oracle.kept), "no false start"
    if not oracle.kept:
        return
    oracle.step = list(oracle.kept)[-1] if step is None else step
    moved = operations.newly_resumed(job.workers)
    stale = {call_id for call_id, call in present.items() if is_stale(call, version, staleness)}
    oracle.commit(committed, stale)
    assert moved.keys() == present.keys(), "whole: a restore resumed other calls than were saved"
    if finished and (last := finished.value):
        assert (last.step, last.state) == (oracle.step, committed.state), "exact: another step or state"
        assert last.problems.keys() == (committed.calls.keys() - present.keys()) | stale, (
            f"loud: a restore names other problems: {last.problems}"
        )
        operations.check_assignment(moved, last.assignment, last.prefixes)
    for call_id, worker in moved.items():
        call = present[call_id].as_begun() if call_id in stale else present[call_id]
        prefix = worker.capture.prefix(call_id)
        assert call.matches(prefix), (
            f"exact: {prefix} is not the call as it {'began' if call_id in stale else 'was saved'}"
        )
        operations.track_resumed(job, worker, call, durable=call_id not in stale)
