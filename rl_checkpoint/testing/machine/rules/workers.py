"""The rules for workers that fail: they die, freeze and wake, are replaced, and have their calls recovered.

A replacement is a new capture under the old one's name, as when Ray restarts an actor.
"""

from dataclasses import dataclass

from hypothesis import strategies as st

from rl_checkpoint import Recovered
from rl_checkpoint.capture.capture import interface_of
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.injection import (
    FAILING_PUTS,
    INTERRUPTS,
    NO_FAULTS,
    READ_FAULTS,
    FaultSchedule,
    InterruptSchedule,
)
from rl_checkpoint.testing.machine.job import TIMEOUT, JobUnderTest, WorkerUnderTest
from rl_checkpoint.testing.machine.rules import PICKS, rule
from rl_checkpoint.testing.model import ModelCall, Turn

_DAY = 86_400
_WRITTEN_AFTER_RETIREMENT = Turn([], [], metadata={"retired": True})
"""What a recovered worker adds to its calls. No state in the oracle has it."""


@dataclass(frozen=True)
class WorkerReplacement:
    """How a new capture is opened under a silent worker's name."""

    before_recovery: bool
    same_spec: bool
    skew: int
    """How many seconds the new capture's wall clock is ahead of the driver's."""
    begins_a_call: bool
    """Whether the new capture begins a call and makes it durable at once."""
    takes_calls: bool
    """Whether the new capture is among those that the recovery may give calls to."""


_SKEWS = st.sampled_from([0, -_DAY, _DAY])
_REPLACEMENTS = st.none() | st.builds(WorkerReplacement, skew=_SKEWS)
_RECOVERY_FAULTS = st.just(NO_FAULTS) | READ_FAULTS | INTERRUPTS


@rule(skew=_SKEWS)
def add_a_worker(job: JobUnderTest, skew: int) -> None:
    """Adds a worker with one call, unless the job has four."""
    if len(job.workers) < 4:
        _begin_a_call(job, job.add_worker(skew=skew))


@rule(
    pick=PICKS,
    dies=st.booleans(),
    last_cut=st.none() | st.just(NO_FAULTS) | FAILING_PUTS,
    saves=st.lists(st.just(NO_FAULTS) | READ_FAULTS, max_size=3),
)
def fall_silent(
    job: JobUnderTest, pick: int, dies: bool, last_cut: FaultSchedule | None, saves: list[FaultSchedule]
) -> None:
    """A worker dies or freezes, and the trainer goes on saving without having seen its last receipt."""
    worker = job.pick_worker(pick)
    if last_cut:
        operations.grow(job, worker)
        operations.cut(job, worker, last_cut)
    _make_silent(job, worker, dies)
    for faults in saves:
        operations.save(job, faults)


@rule(pick=PICKS, save_faults=st.none() | FAILING_PUTS)
def wake(job: JobUnderTest, pick: int, save_faults: FaultSchedule | None) -> None:
    """A frozen worker answers again, before anybody has recovered or replaced it."""
    names = [worker.capture.name for worker in job.workers + job.silent]
    frozen = [worker for worker in job.silent if not worker.dead and names.count(worker.capture.name) == 1]
    if frozen:
        worker = frozen[pick % len(frozen)]
        job.silent.remove(worker)
        job.workers.append(worker)
        if save_faults:
            operations.save(job, save_faults)


@rule(pick=PICKS, replacement=_REPLACEMENTS, faults=_RECOVERY_FAULTS)
def recover(
    job: JobUnderTest,
    pick: int,
    replacement: WorkerReplacement | None,
    faults: FaultSchedule | InterruptSchedule,
) -> None:
    """Recovers the calls of a worker that fell silent in an earlier step."""
    if job.silent:
        _recover(job, job.silent[pick % len(job.silent)], replacement, faults)


@rule(pick=PICKS, dies=st.booleans(), replacement=_REPLACEMENTS, faults=_RECOVERY_FAULTS)
def lose_a_worker(
    job: JobUnderTest,
    pick: int,
    dies: bool,
    replacement: WorkerReplacement | None,
    faults: FaultSchedule | InterruptSchedule,
) -> None:
    """A worker falls silent, and is recovered at once."""
    worker = job.pick_worker(pick)
    _make_silent(job, worker, dies)
    _recover(job, worker, replacement, faults)


def _begin_a_call(job: JobUnderTest, worker: WorkerUnderTest) -> None:
    job.begin(ModelCall(f"drawn/{job.tally['steps']}", [1, 2, 3]), worker)
    operations.grow(job, worker, 3)


def _make_silent(job: JobUnderTest, worker: WorkerUnderTest, dies: bool) -> None:
    # A search of the sink may meet the earlier call of an id that was used twice, so such calls are released.
    for call_id in [call_id for call_id, history in worker.calls.items() if history.reused_id]:
        worker.capture.release(call_id)
        del worker.calls[call_id]
    job.workers.remove(worker)
    job.silent.append(worker)
    if dies:
        worker.dead = True
        worker.capture.close()
    if not job.workers:
        job.add_worker()


def _replace(job: JobUnderTest, silent: WorkerUnderTest, replacement: WorkerReplacement) -> WorkerUnderTest:
    worker = job.add_worker(silent, same_spec=replacement.same_spec, skew=replacement.skew)
    job.tally["replacements"] += 1
    if replacement.begins_a_call:
        _begin_a_call(job, worker)
        operations.cut(job, worker)
    return worker


def _recover(
    job: JobUnderTest,
    silent: WorkerUnderTest,
    replacement: WorkerReplacement | None,
    faults: FaultSchedule | InterruptSchedule,
) -> None:
    """Moves a silent worker's calls to the others, and checks that all that was durable has arrived."""
    recipients = list(job.workers)
    if replacement and replacement.before_recovery:
        worker = _replace(job, silent, replacement)
        if replacement.takes_calls:
            recipients.append(worker)

    def recover() -> Recovered:
        survivors = [worker.capture for worker in recipients]
        return job.run.recover(silent.capture.name, survivors, calls=list(silent.calls), timeout=TIMEOUT)

    expected_ids = [key for key, call in silent.calls.items() if (call.acked, call.committed) != (None, None)]
    finished = operations.restore_or_recover(job, recover, "a recovery", faults, recipients, expected_ids)
    moved = operations.newly_resumed(recipients)
    job.silent.remove(silent)
    # With nothing acknowledged, the recovery may be unable to tell this capture from its replacement.
    if all(history.acked is None for history in silent.calls.values()):
        job.protected_sources[interface_of(silent.capture).source] = job.stored_keys()
    for call_id, history in silent.calls.items():
        prefix = moved[call_id].capture.prefix(call_id) if call_id in moved else None
        if call := history.check_held(prefix, "a recovery", knows_acks=True):
            operations.track_resumed(job, moved[call_id], call)
            job.oracle.fallbacks[call_id] = call
    if finished:
        result = finished.value
        operations.check_assignment(moved, result.assignment, result.prefixes)
        assert result.problems.keys() == silent.calls.keys() - moved.keys(), (
            f"loud: a recovery names other problems: {result.problems}"
        )
    job.tally["recoveries"] += 1
    if moved and not silent.dead:
        for history in silent.calls.values():
            history.current.append(silent.capture, _WRITTEN_AFTER_RETIREMENT)
        job.retired.append(silent)
    else:
        silent.capture.close()
    if replacement and not replacement.before_recovery:
        _replace(job, silent, replacement)
