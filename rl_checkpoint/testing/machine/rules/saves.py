"""What the trainer does: it saves, reads its checkpoints, crashes and restarts."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import strategies as st

from rl_checkpoint import Checkpoint, Checkpointer, DamagedError, FencedError, SaveConfig
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.job import TIMEOUT, Job
from rl_checkpoint.testing.machine.oracle import is_stale
from rl_checkpoint.testing.machine.rules import CONFIGS, PICKS, rule
from rl_checkpoint.testing.machine.trouble import (
    DELETE_TROUBLE,
    FAILING_PUTS,
    INTERRUPTS,
    NO_TROUBLE,
    PUT_TROUBLE,
    READ_TROUBLE,
    Interrupts,
    Trouble,
)

_STATES = st.sampled_from(["none", "new", "same"])


@rule(advance=st.booleans(), trouble=PUT_TROUBLE, inventory=st.booleans(), state=_STATES)
def save(job: Job, advance: bool, trouble: Trouble, inventory: bool, state: operations.StateChoice) -> None:
    operations.save(job, trouble, advance=advance, inventory=inventory, state=state)


@rule(pick=PICKS, trouble=DELETE_TROUBLE | READ_TROUBLE | FAILING_PUTS, inventory=st.booleans())
def save_into_a_fault(job: Job, pick: int, trouble: Trouble, inventory: bool) -> None:
    worker = job.worker(pick)
    if trouble.on == "delete":  # This leaves a batch that no receipt names, so the sweep has work.
        operations.grow(job, worker)
        operations.cut(job, worker, Trouble(["raise_after"]))
    operations.grow(job, worker)
    operations.save(job, trouble, inventory=inventory)


@rule()
def read_every_kept_step(job: Job) -> None:
    operations.read_every_kept_step(job)


def _save_leaves_no_garbage(job: Job) -> None:
    while job.zombies:
        job.zombies.pop().capture.close()
    if job.config.stream_every:  # A background put may land after the sweep, unless nothing is left to put.
        for worker in job.workers:
            operations.cut(job, worker)
    job.settle()
    operations.save(job, inventory=False)
    job.settle()
    needed = operations.read_every_kept_step(job)
    # A silent worker's batches must stay. Without a durable sink, the reader went to the store's copies.
    if job.sink.durable and not job.silent:
        assert job.stored() == needed | job.kept_for_the_spared(), (
            "bounded: a batch that nobody needs is left"
        )


def _save_in_a_copy_of_the_store(job: Job) -> None:
    """The copy shares the sink, and keeps none of the steps. Its sweep must not harm the original."""
    if not (job.sink.durable and job.oracle.kept):
        return
    job.settle()
    with tempfile.TemporaryDirectory(prefix="rl-checkpoint-machine-") as copy:
        shutil.copytree(job.store, copy, dirs_exist_ok=True)
        with Checkpointer(copy, keep=1, sink=job.sink, config=job.config, clock=job.clock) as run:
            run.save(job.oracle.step + 1)
    operations.read_every_kept_step(job)


def _hide_the_newest_manifest(job: Job) -> None:
    """It saves first, since after a restart the highest number is an opening, whose loss costs nothing."""
    operations.save(job)
    job.settle()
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
def check_the_store(job: Job, check: str) -> None:
    _STORE_CHECKS[check](job)


@rule(
    config=CONFIGS,
    count=st.integers(1, 4),
    back=st.none() | PICKS,
    version=st.none() | st.integers(0, 4),
    staleness=st.none() | st.integers(0, 2),
    trouble=st.just(NO_TROUBLE) | READ_TROUBLE | INTERRUPTS,
)
def crash(
    job: Job,
    config: SaveConfig,
    count: int,
    back: int | None,
    version: int | None,
    staleness: int | None,
    trouble: Trouble | Interrupts,
) -> None:
    """The job restarts on another number of captures. The old one's puts may still land."""
    old_run, old_captures, oracle = job.run, job.captures, job.oracle
    others = [worker.capture for worker in job.silent + job.zombies]
    if not job.sink.durable:
        job.settle()
        job.sink.delete(job.stored())
    job.open(config, count)
    step = None if back is None or not oracle.kept else list(oracle.kept)[back % len(oracle.kept)]
    _restore(job, step, version, None if version is None else staleness, trouble)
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
    job: Job, step: int | None, version: int | None, staleness: int | None, trouble: Trouble | Interrupts
) -> None:
    oracle = job.oracle
    committed = oracle.newest if step is None else oracle.kept[step]
    present = committed.present

    def restore() -> Checkpoint | None:
        return job.run.restore(
            job.captures, step, policy_version=version, max_staleness=staleness, timeout=TIMEOUT
        )

    finished = operations.hand_over(job, restore, "a restore", trouble, job.workers, present)
    assert not finished or (finished.value is None) == (not oracle.kept), "no false start"
    if not oracle.kept:
        return
    oracle.step = list(oracle.kept)[-1] if step is None else step
    moved = operations.arrivals(job.workers)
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
        call = present[call_id].at_its_prompt() if call_id in stale else present[call_id]
        prefix = worker.capture.prefix(call_id)
        assert call.matches(prefix), (
            f"exact: {prefix} is not the call as it {'began' if call_id in stale else 'was saved'}"
        )
        operations.adopt(job, worker, call, durable=call_id not in stale)
