"""What the rules are made of: each does something to the job, and holds the outcome against the oracle."""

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
from rl_checkpoint.testing.machine.job import TIMEOUT, Job, Worker
from rl_checkpoint.testing.machine.oracle import Committed, History
from rl_checkpoint.testing.machine.trouble import (
    NO_TROUBLE,
    Exposure,
    Finished,
    Interrupts,
    Trouble,
    interrupt,
)
from rl_checkpoint.testing.model import ModelCall, Turn

T = TypeVar("T")
StateChoice = Literal["none", "new", "same"]

_HAS_TORCH = importlib.util.find_spec("torch") is not None


def grow(job: Job, worker: Worker, tokens: int = 1) -> None:
    """Give each call of the worker something new to save: tokens if it is open, else a row."""
    for history in worker.calls.values():
        call, ids = history.now, list(range(tokens))
        if call.finish_reason:
            turn = Turn([], [], routes=[[tokens, 0]])
        else:
            turn = Turn(ids, [-0.5] * tokens if call.takes(tokens) else None)
        job.change(history, call.append(worker.capture, turn))


def cut(
    job: Job,
    worker: Worker,
    trouble: Trouble = NO_TROUBLE,
    timeout: float = TIMEOUT,
    only: list[str] | None = None,
) -> Receipt:
    """Cut a worker's calls, or `only` these, and check each ack and what the receipt restores."""
    calls = worker.calls if only is None else {call_id: worker.calls[call_id] for call_id in only}
    for history in calls.values():
        history.note()
    exposure = Exposure(job, trouble)
    receipt = exposure.run(lambda: worker.capture.cut(timeout, calls=only), "a cut")
    assert receipt.acks.keys() == calls.keys(), "whole: the receipt answers other calls"
    if timeout and not (exposure.fired or job.sink.refused or job.sink.bandwidth):
        assert receipt.complete, f"progress: a cut on a sink that works left something unsaved: {receipt}"
    sink = job.view()
    restored = restore(sink, Receipt.from_bytes(receipt.to_bytes()), clock=job.clock)
    assert len(sink.gets) == len(set(sink.gets)), "a batch was read twice"
    for call_id, history in calls.items():
        prefix = restored.prefixes.get(call_id)
        assert (prefix is None) == (call_id in restored.problems), f"durable: {restored.problems}"
        history.check_ack(receipt.acks[call_id], prefix)
    return receipt


def save(
    job: Job,
    trouble: Trouble = NO_TROUBLE,
    *,
    advance: bool = True,
    inventory: bool = True,
    state: StateChoice = "none",
    policy_version: int | None = None,
) -> None:
    """Save, and read the checkpoint back. While a worker is silent, it always passes `calls=`."""
    oracle, calls = job.oracle, job.calls
    oracle.step += advance
    inventory = inventory or bool(job.silent)
    expected: dict[str, Any] = {}
    if _HAS_TORCH and state != "none":
        expected = oracle.newest.state if state == "same" else {"cursor": job.tally["steps"]}
    entries = dict.fromkeys(expected, UNCHANGED) if state == "same" else expected
    # A frozen worker would answer in this process, so it is left out. A dead one is asked in vain.
    asked = job.workers + [worker for worker in job.silent if worker.dead] + job.zombies * inventory
    for worker in job.workers:
        worker.note()
    exposure = Exposure(job, trouble)
    try:
        saved = exposure.run(
            lambda: job.run.save(
                oracle.step,
                [worker.capture for worker in asked],
                state=entries,
                calls=list(calls) if inventory else None,
                policy_version=policy_version,
                timeout=TIMEOUT,
            ),
            "a save",
        )
    except SaveError as error:
        at_risk = any(history.acked is None for history in calls.values())
        assert exposure.fired and at_risk and not inventory, f"progress: a save failed needlessly: {error}"
    except StorageError as error:
        # From a sink that is not durable, a save must read what it copies to the store.
        unreadable = exposure.hung() or (exposure.fired and trouble.on in ("get", "keys"))
        assert unreadable and not job.sink.durable, f"progress: a save failed needlessly: {error}"
    else:
        oracle.commit(Committed(_check_saved(job, saved, clean=not exposure.fired), expected))
        assert inventory or not saved.problems, "whole: a save without calls= went ahead without a call"
        job.tally["saves"] += 1
        job.tally["saves_while_silent"] += any(worker.calls for worker in job.silent)
    if exposure.fired:  # The captures' own acks say how far each got.
        for worker in job.workers:
            cut(job, worker, timeout=0.0)


def refused_save(job: Job, policy_version: int) -> None:
    """Save with a policy version that is older than some call's newest token."""
    job.settle()
    for history in job.calls.values():
        history.note()
    try:
        job.run.save(job.oracle.step + 1, job.captures, policy_version=policy_version, timeout=TIMEOUT)
    except SaveError:
        job.wait_for_sweep()
    else:
        raise AssertionError("exact: a save took tokens that are newer than its weights")


def _check_saved(job: Job, saved: Saved, *, clean: bool) -> dict[str, ModelCall | None]:
    """The state in which the new checkpoint holds each call."""
    with job.reader() as reader:
        found = reader.restore()
    assert found and found.step == job.oracle.step, "durable: the save is not the newest checkpoint"
    prefixes = dict(found.prefixes.items())
    assert prefixes.keys() | found.problems.keys() == job.calls.keys(), "whole: a save holds other calls"
    held, behind = {}, 0
    for worker in job.workers + job.silent:
        answers = worker in job.workers
        for call_id, history in worker.calls.items():
            prefix = prefixes.get(call_id)
            held[call_id] = history.check_held(prefix, "a checkpoint", knows_acks=answers or clean)
            if answers and clean:
                history.acked = history.committed = len(history.states) - 1
            is_whole = prefix is not None and history.now.matches(prefix)
            behind += prefix is not None and not is_whole
            assert is_whole or not (answers and clean), (
                f"progress: a save on a sink that works lacks the newest state of call {call_id[:20]!r}"
            )
    absent = held.keys() - prefixes.keys()
    assert found.problems.keys() == absent, f"bounded: a new checkpoint is damaged: {found.problems}"
    assert absent <= saved.problems.keys(), "loud: a save did not name a call that it lacks"
    # A call that was moved by hand to a worker which then fell silent has no known holder.
    unowned = {key for worker in job.silent for key, call in worker.calls.items() if call.acked is None}
    assert saved.problems.keys() <= absent | unowned or (job.silent and not clean), f"loud: {saved.problems}"
    tokens = sum(len(prefix.token_ids) for prefix in prefixes.values())
    assert (saved.calls, saved.tokens) == (len(prefixes), tokens), f"whole: {saved} miscounts"
    assert saved.behind >= behind, f"loud: {saved} hides calls that are behind"
    assert not saved.behind or job.silent or not clean, f"whole: {saved} miscounts"
    return held


def read_every_kept_step(job: Job) -> set[str]:
    """Check each kept checkpoint, and return the keys that were read from the sink."""
    sink = job.view()
    with job.reader(sink) as reader:
        assert reader.steps() == list(job.oracle.kept), "bounded: other steps are kept"
        for step, committed in job.oracle.kept.items():
            found, present = reader.restore(step=step), committed.present
            assert found and found.state == committed.state, "exact: a checkpoint holds another state"
            assert found.problems.keys() == committed.calls.keys() - present.keys(), (
                f"bounded: a kept checkpoint was swept: {found.problems}"
            )
            assert found.prefixes.keys() == present.keys(), "whole: a checkpoint holds other calls"
            assert all(call.matches(found.prefixes[call_id]) for call_id, call in present.items()), (
                "exact: a checkpoint has changed"
            )
    return set(sink.gets)


def hand_over(
    job: Job,
    operation: Callable[[], T],
    what: str,
    trouble: Trouble | Interrupts,
    takers: list[Worker],
    due: Collection[str],
) -> Finished[T] | None:
    """Restore or recover onto `takers`, and try again for as long as a failed try has moved nothing.

    `due` are the calls that are sure to move. None means that an interrupt came after they all had.
    """
    if isinstance(trouble, Trouble):
        exposure = Exposure(job, trouble)
        try:
            return Finished(exposure.run(operation, what))
        except StorageError as error:
            assert exposure.fired, f"progress: {what} failed on a sink that works: {error}"
        assert not arrivals(takers), f"all or nothing: {what} failed, and yet moved calls"
        return Finished(job.patiently(operation, f"{what} after a failed one"))
    for point in trouble.points():
        if finished := interrupt(operation, point):
            return finished
        job.tally["interrupts"] += 1
        if moved := job.patiently(lambda: arrivals(takers), f"a capture after an interrupt of {what}"):
            assert moved.keys() >= set(due), f"all or nothing: an interrupt of {what} moved some calls"
            break
    return None


def crash(job: Job, config: SaveConfig, count: int) -> Checkpoint:
    """Restart on a sink that works, with `count` empty workers, and restore the newest checkpoint."""
    old_run, old_captures = job.run, job.captures
    job.open(config, count)
    last = job.run.restore(job.captures, timeout=TIMEOUT)
    for capture in old_captures:
        capture.close()
    old_run.close()
    assert last and not last.problems, f"bounded: what rolls forward was swept: {last and last.problems}"
    return last


def arrivals(workers: list[Worker]) -> dict[str, Worker]:
    """The calls that captures hold and the oracle has not yet been told of."""
    return {
        call_id: worker
        for worker in workers
        for call_id in worker.capture.calls()
        if call_id not in worker.calls
    }


def check_assignment(
    moved: Mapping[str, Worker], assignment: Mapping[str, str], prefixes: Mapping[str, Prefix]
) -> None:
    """What a handover reports must be what the captures hold."""
    names = {call_id: worker.capture.name for call_id, worker in moved.items()}
    assert names == assignment, "whole: the captures hold other calls than were assigned to them"
    held = {call_id: worker.capture.prefix(call_id) for call_id, worker in moved.items()}
    assert held == dict(prefixes.items()), "exact: a capture holds another prefix than was reported"


def adopt(job: Job, worker: Worker, call: ModelCall, *, durable: bool = True) -> None:
    job.oracle.used_ids.add(call.call_id)
    worker.calls[call.call_id] = History.resumed(call, durable=durable)
