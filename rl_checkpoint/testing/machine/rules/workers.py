"""Workers die, freeze and wake, are replaced under their old name, and are recovered."""

from dataclasses import dataclass

from hypothesis import strategies as st

from rl_checkpoint import Recovered
from rl_checkpoint.capture.capture import interface_of
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.job import TIMEOUT, Job, Worker
from rl_checkpoint.testing.machine.rules import PICKS, rule
from rl_checkpoint.testing.machine.trouble import (
    FAILING_PUTS,
    INTERRUPTS,
    NO_TROUBLE,
    READ_TROUBLE,
    Interrupts,
    Trouble,
)
from rl_checkpoint.testing.model import ModelCall, Turn

_DAY = 86_400
_AFTER_WAKING = Turn([], [], metadata={"zombie": True})
"""What a recovered worker adds to its calls. No state in the oracle has it."""


@dataclass(frozen=True)
class Replacement:
    """How a capture is opened under the name of a silent one."""

    before_recovery: bool
    same_spec: bool
    skew: int
    """How many seconds its wall clock is ahead of the driver's."""
    works: bool
    """It begins a call and makes it durable at once."""
    takes_calls: bool
    """It is among the survivors."""


_SKEWS = st.sampled_from([0, -_DAY, _DAY])
_REPLACEMENTS = st.none() | st.builds(Replacement, skew=_SKEWS)
_RECOVERY_TROUBLE = st.just(NO_TROUBLE) | READ_TROUBLE | INTERRUPTS


@rule(skew=_SKEWS)
def add_a_worker(job: Job, skew: int) -> None:
    if len(job.workers) < 4:
        _begin_a_call(job, job.add_worker(skew=skew))


@rule(
    pick=PICKS,
    dies=st.booleans(),
    last_cut=st.none() | st.just(NO_TROUBLE) | FAILING_PUTS,
    saves=st.lists(st.just(NO_TROUBLE) | READ_TROUBLE, max_size=3),
)
def fall_silent(job: Job, pick: int, dies: bool, last_cut: Trouble | None, saves: list[Trouble]) -> None:
    """A worker dies or freezes, and the trainer goes on saving. It has not seen the worker's last receipt."""
    worker = job.worker(pick)
    if last_cut:
        operations.grow(job, worker)
        operations.cut(job, worker, last_cut)
    _silence(job, worker, dies)
    for trouble in saves:
        operations.save(job, trouble)


@rule(pick=PICKS, then=st.none() | FAILING_PUTS)
def wake(job: Job, pick: int, then: Trouble | None) -> None:
    """A frozen worker answers again, before anybody has recovered or replaced it."""
    names = [worker.capture.name for worker in job.workers + job.silent]
    frozen = [worker for worker in job.silent if not worker.dead and names.count(worker.capture.name) == 1]
    if frozen:
        worker = frozen[pick % len(frozen)]
        job.silent.remove(worker)
        job.workers.append(worker)
        if then:
            operations.save(job, then)


@rule(pick=PICKS, replacement=_REPLACEMENTS, trouble=_RECOVERY_TROUBLE)
def recover(job: Job, pick: int, replacement: Replacement | None, trouble: Trouble | Interrupts) -> None:
    if job.silent:
        _recover(job, job.silent[pick % len(job.silent)], replacement, trouble)


@rule(pick=PICKS, dies=st.booleans(), replacement=_REPLACEMENTS, trouble=_RECOVERY_TROUBLE)
def lose_a_worker(
    job: Job, pick: int, dies: bool, replacement: Replacement | None, trouble: Trouble | Interrupts
) -> None:
    """A worker falls silent, and is recovered at once."""
    worker = job.worker(pick)
    _silence(job, worker, dies)
    _recover(job, worker, replacement, trouble)


def _begin_a_call(job: Job, worker: Worker) -> None:
    job.begin(ModelCall(f"drawn/{job.tally['steps']}", [1, 2, 3]), worker)
    operations.grow(job, worker, 3)


def _silence(job: Job, worker: Worker, dies: bool) -> None:
    # A search of the sink may meet the earlier call of an id that was used twice, so these are given up.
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


def _replace(job: Job, silent: Worker, how: Replacement) -> Worker:
    worker = job.add_worker(silent, same_spec=how.same_spec, skew=how.skew)
    job.tally["replacements"] += 1
    if how.works:
        _begin_a_call(job, worker)
        operations.cut(job, worker)
    return worker


def _recover(
    job: Job, silent: Worker, replacement: Replacement | None, trouble: Trouble | Interrupts
) -> None:
    takers = list(job.workers)
    if replacement and replacement.before_recovery:
        worker = _replace(job, silent, replacement)
        takers += [worker] * replacement.takes_calls

    def recover() -> Recovered:
        survivors = [worker.capture for worker in takers]
        return job.run.recover(silent.capture.name, survivors, calls=list(silent.calls), timeout=TIMEOUT)

    due = [key for key, call in silent.calls.items() if (call.acked, call.committed) != (None, None)]
    finished = operations.hand_over(job, recover, "a recovery", trouble, takers, due)
    moved = operations.arrivals(takers)
    job.silent.remove(silent)
    if all(history.acked is None for history in silent.calls.values()):
        job.spared[interface_of(silent.capture).source] = job.stored()
    for call_id, history in silent.calls.items():
        prefix = moved[call_id].capture.prefix(call_id) if call_id in moved else None
        if call := history.check_held(prefix, "a recovery", knows_acks=True):
            operations.adopt(job, moved[call_id], call)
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
            history.now.append(silent.capture, _AFTER_WAKING)
        job.zombies.append(silent)
    else:
        silent.capture.close()
    if replacement and not replacement.before_recovery:
        _replace(job, silent, replacement)
