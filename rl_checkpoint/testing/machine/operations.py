"""The operations that the state machine's rules are made of: cuts, saves, restores and recoveries.

Each operation acts on the job under test, checks the result against the oracle, and updates the oracle.
"""

import importlib.util
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar

from rl_checkpoint import (
    UNCHANGED,
    Checkpoint,
    Prefix,
    Receipt,
    SaveConfig,
    Saved,
    SaveError,
    StorageError,
    restore,
)
from rl_checkpoint.testing.machine.injection import (
    NO_FAULTS,
    FaultInjector,
    FaultSchedule,
    InterruptSchedule,
    OperationResult,
    interrupt,
)
from rl_checkpoint.testing.machine.job import TIMEOUT, JobUnderTest, WorkerUnderTest
from rl_checkpoint.testing.machine.oracle import CallHistory, ExpectedCheckpoint
from rl_checkpoint.testing.model import ModelCall, Turn

T = TypeVar("T")
StateChoice = Literal["none", "new", "same"]
"""What a save passes as the trainer's state: nothing, new values, or `UNCHANGED` for the last ones."""

_HAS_TORCH = importlib.util.find_spec("torch") is not None


def grow(job: JobUnderTest, worker: WorkerUnderTest, tokens: int = 1) -> None:
    """Gives each call of the worker something new to save.

    An open call gets that many tokens, as context if it may generate no more. A finished call gets a row of a
    column.
    """
    for history in worker.calls.values():
        call = history.current
        ids = list(range(tokens))
        if call.finish_reason:
            turn = Turn([], [], routes=[[tokens, 0]])
        else:
            turn = Turn(ids, [-0.5] * tokens if call.takes(tokens) else None)
        job.change(history, call.append(worker.capture, turn))


def cut(
    job: JobUnderTest,
    worker: WorkerUnderTest,
    faults: FaultSchedule = NO_FAULTS,
    timeout: float = TIMEOUT,
    call_ids: list[str] | None = None,
) -> Receipt:
    """Cuts a worker's calls, or only `call_ids`, and checks each ack and what the receipt restores."""
    calls = worker.calls if call_ids is None else {call_id: worker.calls[call_id] for call_id in call_ids}
    for history in calls.values():
        history.record_state()
    injector = FaultInjector(job, faults)
    receipt = injector.run(lambda: worker.capture.cut(timeout, calls=call_ids), "a cut")
    assert receipt.acks.keys() == calls.keys(), "whole: the receipt answers other calls"
    if timeout and not (injector.fired or job.sink.refused or job.sink.bandwidth):
        assert receipt.complete, f"progress: a cut on a sink that works left something unsaved: {receipt}"
    sink = job.sink_view()
    restored = restore(sink, Receipt.from_bytes(receipt.to_bytes()), clock=job.clock)
    assert len(sink.gets) == len(set(sink.gets)), "a batch was read twice"
    for call_id, history in calls.items():
        prefix = restored.prefixes.get(call_id)
        assert (prefix is None) == (call_id in restored.problems), f"durable: {restored.problems}"
        history.check_ack(receipt.acks[call_id], prefix)
    return receipt


def save(
    job: JobUnderTest,
    faults: FaultSchedule = NO_FAULTS,
    *,
    advance: bool = True,
    names_calls: bool = True,
    state: StateChoice = "none",
    policy_version: int | None = None,
) -> None:
    """Saves a checkpoint, reads it back, and checks it. The save may fail only if a fault gives it cause.

    With `advance`, the save has a new step. With `names_calls`, it passes the ids of all calls as `calls=`,
    which it always does while a worker is silent.
    """
    oracle = job.oracle
    calls = job.calls
    oracle.step += advance
    names_calls = names_calls or bool(job.silent)
    expected: dict[str, Any] = {}
    if _HAS_TORCH and state != "none":
        expected = oracle.newest.state if state == "same" else {"cursor": job.tally["steps"]}
    entries = dict.fromkeys(expected, UNCHANGED) if state == "same" else expected
    # A frozen worker lives in this process and would answer, so the save is not given it. A dead worker is
    # passed, and gives no answer.
    asked = job.workers + [worker for worker in job.silent if worker.dead]
    if names_calls:
        asked += job.retired
    for worker in job.workers:
        worker.record_state()
    injector = FaultInjector(job, faults)
    try:
        saved = injector.run(
            lambda: job.run.save(
                oracle.step,
                [worker.capture for worker in asked],
                state=entries,
                calls=list(calls) if names_calls else None,
                policy_version=policy_version,
                timeout=TIMEOUT,
            ),
            "a save",
        )
    except SaveError as error:
        at_risk = any(history.acked is None for history in calls.values())
        assert injector.fired and at_risk and not names_calls, f"progress: a save failed needlessly: {error}"
    except StorageError as error:
        # From a sink that is not durable, a save must read what it copies to the store.
        unreadable = injector.hung() or (injector.fired and faults.on in ("get", "keys"))
        assert unreadable and not job.sink.durable, f"progress: a save failed needlessly: {error}"
    else:
        oracle.commit(
            ExpectedCheckpoint(_check_saved(job, saved, is_fault_free=not injector.fired), expected)
        )
        assert names_calls or not saved.problems, "whole: a save without calls= went ahead without a call"
        job.tally["saves"] += 1
        job.tally["saves_while_silent"] += any(worker.calls for worker in job.silent)
    if injector.fired:  # The captures' own acks tell the oracle how far each call was saved.
        for worker in job.workers:
            cut(job, worker, timeout=0.0)


def refused_save(job: JobUnderTest, policy_version: int) -> None:
    """Checks that a save is refused if its policy version is older than some call's newest token."""
    job.finish_pending_io()
    for history in job.calls.values():
        history.record_state()
    try:
        job.run.save(job.oracle.step + 1, job.captures, policy_version=policy_version, timeout=TIMEOUT)
    except SaveError:
        job.wait_for_sweep()
    else:
        raise AssertionError("exact: a save took tokens that are newer than its weights")


def _check_saved(job: JobUnderTest, saved: Saved, *, is_fault_free: bool) -> dict[str, ModelCall | None]:
    """Checks the new checkpoint and what `save` said of it. Returns the state that it has of each call."""
    with job.reader() as reader:
        found = reader.restore()
    assert found and found.step == job.oracle.step, "durable: the save is not the newest checkpoint"
    prefixes = dict(found.prefixes.items())
    assert prefixes.keys() | found.problems.keys() == job.calls.keys(), "whole: a save holds other calls"
    held = {}
    behind = 0
    for worker in job.workers + job.silent:
        is_answering = worker in job.workers
        for call_id, history in worker.calls.items():
            prefix = prefixes.get(call_id)
            held[call_id] = history.check_held(
                prefix, "a checkpoint", knows_acks=is_answering or is_fault_free
            )
            if is_answering and is_fault_free:
                history.acked = len(history.states) - 1
                history.committed = history.acked
            is_whole = prefix is not None and history.current.matches(prefix)
            behind += prefix is not None and not is_whole
            assert is_whole or not (is_answering and is_fault_free), (
                f"progress: a save on a sink that works lacks the newest state of call {call_id[:20]!r}"
            )
    absent = held.keys() - prefixes.keys()
    assert found.problems.keys() == absent, f"bounded: a new checkpoint is damaged: {found.problems}"
    assert absent <= saved.problems.keys(), "loud: a save did not name a call that it lacks"
    # A call that was moved by hand to a worker which then fell silent has no known holder.
    without_holder = {
        key for worker in job.silent for key, call in worker.calls.items() if call.acked is None
    }
    assert saved.problems.keys() <= absent | without_holder or (job.silent and not is_fault_free), (
        f"loud: {saved.problems}"
    )
    tokens = sum(len(prefix.token_ids) for prefix in prefixes.values())
    assert (saved.calls, saved.tokens) == (len(prefixes), tokens), f"whole: {saved} miscounts"
    assert saved.behind >= behind, f"loud: {saved} hides calls that are behind"
    assert not saved.behind or job.silent or not is_fault_free, f"whole: {saved} miscounts"
    return held


def read_every_kept_step(job: JobUnderTest) -> set[str]:
    """Checks each checkpoint that the store keeps, and returns the keys that were read from the sink."""
    sink = job.sink_view()
    with job.reader(sink) as reader:
        assert reader.steps() == list(job.oracle.kept), "bounded: other steps are kept"
        for step, committed in job.oracle.kept.items():
            found = reader.restore(step=step)
            present = committed.present
            assert found and found.state == committed.state, "exact: a checkpoint holds another state"
            assert found.problems.keys() == committed.calls.keys() - present.keys(), (
                f"bounded: a kept checkpoint was swept: {found.problems}"
            )
            assert found.prefixes.keys() == present.keys(), "whole: a checkpoint holds other calls"
            assert all(call.matches(found.prefixes[call_id]) for call_id, call in present.items()), (
                "exact: a checkpoint has changed"
            )
    return set(sink.gets)


def restore_or_recover(
    job: JobUnderTest,
    operation: Callable[[], T],
    what: str,
    faults: FaultSchedule | InterruptSchedule,
    recipients: list[WorkerUnderTest],
    expected_ids: Collection[str],
) -> OperationResult[T] | None:
    """Runs a restore or a recovery onto `recipients`, and tries again while a failed try has moved nothing.

    `what` names the operation in a failure, and `expected_ids` are the calls that are sure to move. Returns
    the operation's result, or None if an interrupt came after all those calls had moved.
    """
    if isinstance(faults, FaultSchedule):
        injector = FaultInjector(job, faults)
        try:
            return OperationResult(injector.run(operation, what))
        except StorageError as error:
            assert injector.fired, f"progress: {what} failed on a sink that works: {error}"
        assert not newly_resumed(recipients), f"all or nothing: {what} failed, and yet moved calls"
        return OperationResult(job.run_with_watchdog(operation, f"{what} after a failed one"))
    for point in faults.points():
        if finished := interrupt(operation, point):
            return finished
        job.tally["interrupts"] += 1
        if moved := job.run_with_watchdog(
            lambda: newly_resumed(recipients), f"a capture after an interrupt of {what}"
        ):
            assert moved.keys() >= set(expected_ids), (
                f"all or nothing: an interrupt of {what} moved some calls"
            )
            break
    return None


def crash(job: JobUnderTest, config: SaveConfig, count: int) -> Checkpoint:
    """Restarts the job with `count` empty workers and no faults, and restores the newest checkpoint."""
    old_run = job.run
    old_captures = job.captures
    job.open(config, count)
    last = job.run.restore(job.captures, timeout=TIMEOUT)
    for capture in old_captures:
        capture.close()
    old_run.close()
    assert last and not last.problems, f"bounded: what rolls forward was swept: {last and last.problems}"
    return last


def newly_resumed(workers: list[WorkerUnderTest]) -> dict[str, WorkerUnderTest]:
    """Returns the calls that these captures hold and that have no history yet, each with its worker."""
    return {
        call_id: worker
        for worker in workers
        for call_id in worker.capture.calls()
        if call_id not in worker.calls
    }


def check_assignment(
    moved: Mapping[str, WorkerUnderTest], assignment: Mapping[str, str], prefixes: Mapping[str, Prefix]
) -> None:
    """Checks that the captures hold just the calls and prefixes that a restore or a recovery reported."""
    names = {call_id: worker.capture.name for call_id, worker in moved.items()}
    assert names == assignment, "whole: the captures hold other calls than were assigned to them"
    held = {call_id: worker.capture.prefix(call_id) for call_id, worker in moved.items()}
    assert held == dict(prefixes.items()), "exact: a capture holds another prefix than was reported"


def track_resumed(
    job: JobUnderTest, worker: WorkerUnderTest, call: ModelCall, *, durable: bool = True
) -> None:
    """Starts a new history for a call that the worker has resumed. `durable` says that it is in the sink."""
    job.oracle.used_ids.add(call.call_id)
    worker.calls[call.call_id] = CallHistory.resumed(call, durable=durable)
