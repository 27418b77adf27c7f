"""The rule for rolling forward: a save with a policy version, more work, and then one or two crashes.

To *roll forward* is to restore more than the checkpoint: also what its weights generated after the save, as
far as that had reached the sink. Tokens of newer weights must not come back.
"""

from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from rl_checkpoint import Checkpoint, Prefix, SaveConfig
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.injection import PUT_FAULTS, FaultSchedule
from rl_checkpoint.testing.machine.job import TIMEOUT, JobUnderTest, WorkerUnderTest
from rl_checkpoint.testing.machine.oracle import CallHistory, ExpectedCheckpoint
from rl_checkpoint.testing.machine.rules import CONFIGS, PICKS, rule
from rl_checkpoint.testing.model import ModelCall, Turn

_EVENT_KINDS = [
    "grow",
    "grow",
    "cut",
    "cut",
    "cut",
    "begin",
    "release",
    "rewind",
    "update",
    "recover",
    "fail a save",
]
_EVENTS = st.lists(st.tuples(st.sampled_from(_EVENT_KINDS), PICKS, PUT_FAULTS), max_size=10)


@dataclass
class _SinceTheSave:
    """What has happened since the save."""

    version: int
    """The policy version of the save."""
    saved: dict[str, ModelCall]
    histories: dict[str, CallHistory]
    """The calls that may come back, released ones included. Each stops at its worker's weight update."""
    updated: list[WorkerUnderTest] = field(default_factory=list)
    """The workers that have generated a token of a newer version. Nothing later of theirs may come back."""
    begun: int = 0


@rule(events=_EVENTS, config=CONFIGS, counts=st.lists(st.integers(1, 3), min_size=1, max_size=2))
def roll_forward(
    job: JobUnderTest, events: list[tuple[str, int, FaultSchedule]], config: SaveConfig, counts: list[int]
) -> None:
    """Saves, plays the events, and restarts once for each of `counts`, with that many workers."""
    if job.silent or job.retired or job.protected_sources or not job.sink.durable:
        return
    version = max((call.current.version for call in job.calls.values()), default=0)
    job.finish_pending_io()
    operations.save(job, policy_version=version)
    since = _SinceTheSave(version, job.oracle.newest.present, dict(job.calls))
    for kind, pick, faults in events:
        _play_event(job, since, kind, pick, faults)
    last = operations.crash(job, config, counts[0])
    prefixes = dict(last.prefixes.items())
    later = dict(last.later.items())
    held = _check_rolled_forward(since, prefixes, later, last)
    for count in counts[1:]:  # The first job's late puts land, and must not count any more.
        job.finish_pending_io()
        again = operations.crash(job, config, count)
        assert (dict(again.prefixes.items()), dict(again.later.items())) == (prefixes, later), (
            "durable: a second restart gets other calls than the first"
        )
    job.tally["tokens_rolled_forward"] += last.tokens_rolled_forward
    job.oracle.commit(ExpectedCheckpoint(held, job.oracle.newest.state))
    for call_id, worker in operations.newly_resumed(job.workers).items():
        operations.track_resumed(job, worker, held[call_id])
    operations.save(job, advance=False)  # The other rules expect a checkpoint that stays as it is.


def _play_event(job: JobUnderTest, since: _SinceTheSave, kind: str, pick: int, faults: FaultSchedule) -> None:
    """Plays one event between the save and the crash, if the job is in a state that allows it."""
    worker = job.pick_worker(pick)
    calls = list(worker.calls.values())
    is_updated = worker in since.updated
    call = calls[pick % len(calls)] if calls and not is_updated else None
    if kind == "grow":
        operations.grow(job, worker)
    elif kind == "cut":
        job.make_room_for_puts()
        operations.cut(job, worker, faults)
    elif kind == "begin":
        history = _begin_later_call(job, since, worker)
        if not is_updated:
            since.histories[history.current.call_id] = history
    elif kind == "release" and call:
        worker.capture.release(call.current.call_id)
        del worker.calls[call.current.call_id]
    elif kind == "rewind" and call and call.current.finish_reason is None:
        job.change(call, call.current.rewind(worker.capture, len(call.current.token_ids) // 2))
    elif kind == "update" and not is_updated:
        history = _begin_later_call(job, since, worker)
        history.record_state()
        since.histories[history.current.call_id] = history
        for call_id, held in worker.calls.items():
            since.histories[call_id] = replace(held, states=list(held.states))
        since.updated.append(worker)
        job.change(history, history.current.append(worker.capture, Turn([1], [-1.0], since.version + 1)))
    elif kind == "recover" and not since.updated and len(job.workers) > 1:
        _recover_a_live_worker(job, worker)
    elif kind == "fail a save" and since.updated:  # The failed save must not sweep what rolls forward.
        operations.refused_save(job, since.version)


def _begin_later_call(job: JobUnderTest, since: _SinceTheSave, worker: WorkerUnderTest) -> CallHistory:
    since.begun += 1
    call = ModelCall(f"later {job.tally['steps']}.{since.begun}", [since.begun])
    job.begin(call, worker)
    return worker.calls[call.call_id]


def _recover_a_live_worker(job: JobUnderTest, worker: WorkerUnderTest) -> None:
    """Recovers a worker that goes on writing afterwards. Those later writes must not roll forward."""
    job.finish_pending_io()
    operations.cut(job, worker)
    job.workers.remove(worker)
    job.run.recover(worker.capture.name, job.captures, calls=list(worker.calls), timeout=TIMEOUT)
    for call_id, holder in operations.newly_resumed(job.workers).items():
        holder.calls[call_id] = worker.calls[call_id]
        worker.capture.update(call_id, metadata={"written by": "a capture that was retired"})
    worker.capture.cut(TIMEOUT)
    worker.capture.close()


def _check_rolled_forward(
    since: _SinceTheSave, prefixes: dict[str, Prefix], later: dict[str, Prefix], last: Checkpoint
) -> dict[str, ModelCall]:
    """Checks what a restore gave, and returns the state in which each call of the save has come back."""
    assert last.policy_version == since.version, "exact: another policy version"
    assert prefixes.keys() == since.saved.keys(), "whole: a restore resumed other calls than were saved"
    assert later.keys() <= since.histories.keys() - prefixes.keys(), "exact: a call of lost weights is back"
    held = {}
    gained = 0
    for call_id, history in since.histories.items():
        prefix = prefixes.get(call_id) or later.get(call_id)
        state = history.check_held(prefix, "a checkpoint that was rolled forward", knows_acks=True)
        if state and call_id in since.saved:
            held[call_id] = state
            gained += max(0, sum(state.loss_mask) - sum(since.saved[call_id].loss_mask))
        elif state:
            gained += sum(state.loss_mask)
    assert last.tokens_rolled_forward == gained, "whole: tokens_rolled_forward miscounts"
    return held
