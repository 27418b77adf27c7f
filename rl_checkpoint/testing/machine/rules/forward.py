"""Rolling forward: a save with a policy version, more work, and one or two crashes."""

from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from rl_checkpoint import Checkpoint, Prefix, SaveConfig
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.job import TIMEOUT, Job, Worker
from rl_checkpoint.testing.machine.oracle import Committed, History
from rl_checkpoint.testing.machine.rules import CONFIGS, PICKS, rule
from rl_checkpoint.testing.machine.trouble import PUT_TROUBLE, Trouble
from rl_checkpoint.testing.model import ModelCall, Turn

_KINDS = [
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
_EVENTS = st.lists(st.tuples(st.sampled_from(_KINDS), PICKS, PUT_TROUBLE), max_size=10)


@dataclass
class _Since:
    """What has happened since the save."""

    version: int
    saved: dict[str, ModelCall]
    histories: dict[str, History]
    """The calls that may come back, released ones included. Each is as of its worker's first newer token."""
    updated: list[Worker] = field(default_factory=list)
    begun: int = 0


@rule(events=_EVENTS, config=CONFIGS, counts=st.lists(st.integers(1, 3), min_size=1, max_size=2))
def roll_forward(
    job: Job, events: list[tuple[str, int, Trouble]], config: SaveConfig, counts: list[int]
) -> None:
    if job.silent or job.zombies or job.spared or not job.sink.durable:
        return
    version = max((call.now.version for call in job.calls.values()), default=0)
    job.settle()
    operations.save(job, policy_version=version)
    since = _Since(version, job.oracle.newest.present, dict(job.calls))
    for kind, pick, trouble in events:
        _play(job, since, kind, pick, trouble)
    last = operations.crash(job, config, counts[0])
    prefixes, later = dict(last.prefixes.items()), dict(last.later.items())
    held = _check(since, prefixes, later, last)
    for count in counts[1:]:  # The first job's late puts land, and must not count any more.
        job.settle()
        again = operations.crash(job, config, count)
        assert (dict(again.prefixes.items()), dict(again.later.items())) == (prefixes, later), (
            "durable: a second restart gets other calls than the first"
        )
    job.tally["tokens_rolled_forward"] += last.tokens_rolled_forward
    job.oracle.commit(Committed(held, job.oracle.newest.state))
    for call_id, worker in operations.arrivals(job.workers).items():
        operations.adopt(job, worker, held[call_id])
    operations.save(job, advance=False)  # The other rules expect a checkpoint that stays as it is.


def _play(job: Job, since: _Since, kind: str, pick: int, trouble: Trouble) -> None:
    worker = job.worker(pick)
    calls, is_updated = list(worker.calls.values()), worker in since.updated
    call = calls[pick % len(calls)] if calls and not is_updated else None
    if kind == "grow":
        operations.grow(job, worker)
    elif kind == "cut":
        job.make_room_for_puts()
        operations.cut(job, worker, trouble)
    elif kind == "begin":
        history = _begin(job, since, worker)
        since.histories |= {} if is_updated else {history.now.call_id: history}
    elif kind == "release" and call:
        worker.capture.release(call.now.call_id)
        del worker.calls[call.now.call_id]
    elif kind == "rewind" and call and call.now.finish_reason is None:
        job.change(call, call.now.rewind(worker.capture, len(call.now.token_ids) // 2))
    elif kind == "update" and not is_updated:
        history = _begin(job, since, worker)
        history.note()
        since.histories[history.now.call_id] = history
        for call_id, held in worker.calls.items():
            since.histories[call_id] = replace(held, states=list(held.states))
        since.updated.append(worker)
        job.change(history, history.now.append(worker.capture, Turn([1], [-1.0], since.version + 1)))
    elif kind == "recover" and not since.updated and len(job.workers) > 1:
        _recover_while_it_lives(job, worker)
    elif kind == "fail a save" and since.updated:  # Its sweep must spare what rolls forward.
        operations.refused_save(job, since.version)


def _begin(job: Job, since: _Since, worker: Worker) -> History:
    since.begun += 1
    call = ModelCall(f"later {job.tally['steps']}.{since.begun}", [since.begun])
    job.begin(call, worker)
    return worker.calls[call.call_id]


def _recover_while_it_lives(job: Job, worker: Worker) -> None:
    job.settle()
    operations.cut(job, worker)
    job.workers.remove(worker)
    job.run.recover(worker.capture.name, job.captures, calls=list(worker.calls), timeout=TIMEOUT)
    for call_id, holder in operations.arrivals(job.workers).items():
        holder.calls[call_id] = worker.calls[call_id]
        worker.capture.update(call_id, metadata={"written by": "a capture that was retired"})
    worker.capture.cut(TIMEOUT)
    worker.capture.close()


def _check(
    since: _Since, prefixes: dict[str, Prefix], later: dict[str, Prefix], last: Checkpoint
) -> dict[str, ModelCall]:
    """The state in which each call of the save has come back."""
    assert last.policy_version == since.version, "exact: another policy version"
    assert prefixes.keys() == since.saved.keys(), "whole: a restore resumed other calls than were saved"
    assert later.keys() <= since.histories.keys() - prefixes.keys(), "exact: a call of lost weights is back"
    held, gained = {}, 0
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
