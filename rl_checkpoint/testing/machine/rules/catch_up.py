"""Catching up: steps that are served and not saved, and crashes before and while they are trained again."""

from typing import Literal, NamedTuple

from hypothesis import strategies as st

from rl_checkpoint import Prefix, SaveConfig
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.job import TIMEOUT, Job
from rl_checkpoint.testing.machine.oracle import Committed
from rl_checkpoint.testing.machine.rules import CONFIGS, PICKS, rule
from rl_checkpoint.testing.machine.trouble import PUT_TROUBLE, Trouble
from rl_checkpoint.testing.model import ModelCall, Turn

Ending = Literal["crash", "save", "another batch", "other weights"]

_STEPS = st.lists(st.tuples(PICKS, PUT_TROUBLE), min_size=1, max_size=4)
_ENDINGS = st.sampled_from(["crash", "save", "another batch", "other weights"])
# A third crash on one step would end the catch-up there.
_LIVES = st.lists(st.tuples(st.integers(1, 3), PICKS, _ENDINGS), min_size=1, max_size=2)


class _Step(NamedTuple):
    """One version: the call that it was trained on, and the calls as they were when it was replaced."""

    version: int
    trained: list[Prefix]
    grown: dict[str, ModelCall]


def _fingerprint(weights: int) -> dict[str, object]:
    return {"probe": [[1]], "logprobs": [-float(weights)], "noise": 0.0}


@rule(steps=_STEPS, config=CONFIGS, lives=_LIVES)
def catch_up(
    job: Job, steps: list[tuple[int, Trouble]], config: SaveConfig, lives: list[tuple[int, int, Ending]]
) -> None:
    if job.silent or job.zombies or job.spared or not job.sink.durable:
        return
    version = max([job.oracle.newest_version, *(call.now.version for call in job.calls.values())])
    job.settle()
    operations.save(job, policy_version=version)
    saved = job.oracle.newest.present
    lost = [_serve(job, version + at, pick, trouble) for at, (pick, trouble) in enumerate(steps, 1)]
    job.oracle.newest_version = lost[-1].version

    for count, pick, ending in lives:
        last = operations.crash(job, config, count)
        held = dict(saved)
        _check(dict(last.prefixes.items()), held, "a restore that is to catch up")
        reached = pick % (len(lost) + 1)
        for step in lost[:reached]:
            assert job.run.catching_up, "durable: a catch-up has ended early"
            _reach(job, step, held)
        assert job.run.catching_up == (reached < len(lost)), (
            "whole: a catch-up has other steps than were lost"
        )
        if ending == "save" and reached:
            job.run.save(
                job.oracle.step, job.captures, policy_version=lost[reached - 1].version, timeout=TIMEOUT
            )
            job.wait_for_sweep()
            saved, lost = held, lost[reached:]
        elif ending not in ("crash", "save") and reached < len(lost):
            step = lost[reached]
            trained, weights = (
                (["a stranger"], step.version) if ending == "another batch" else (step.trained, -1)
            )
            given = job.run.serving(step.version, trained=trained, fingerprint=_fingerprint(weights))
            assert not given and not job.run.catching_up, f"exact: a catch-up went on with {ending}"
            break

    job.oracle.commit(Committed(held, {}))
    for call_id, worker in operations.arrivals(job.workers).items():
        operations.adopt(job, worker, held[call_id], durable=False)
    job.run.stop_catching_up("the other rules expect a checkpoint that stays as it is")
    operations.save(job, advance=False)


def _serve(job: Job, version: int, pick: int, trouble: Trouble) -> _Step:
    """Trains on one call, and has the new weights add to all that are open, and begin one on each worker."""
    trained = []
    if picked := job.call(pick):
        worker, history = picked
        trained.append(worker.capture.prefix(history.now.call_id))
        worker.capture.release(history.now.call_id)
        del worker.calls[history.now.call_id]
    given = job.run.serving(version, job.captures, trained=trained, fingerprint=_fingerprint(version))
    assert not given, "exact: a step that was never lost has rolled forward"
    job.wait_for_sweep()
    grown = {}
    for number, worker in enumerate(job.workers):
        job.begin(ModelCall(f"lost {job.tally['steps']}.{version}.{number}", [version]), worker)
        # The new call comes first, so that every pass which has any of these tokens is of this version.
        for call_id, history in reversed(worker.calls.items()):
            if history.now.takes(1):
                turn = Turn([number], [-1.0], version - history.now.version)
                job.change(history, history.now.append(worker.capture, turn))
                grown[call_id] = history.now
        job.make_room_for_puts()
        operations.cut(job, worker, trouble)
        job.settle()
        operations.cut(job, worker)
    return _Step(version, trained, grown)


def _reach(job: Job, step: _Step, held: dict[str, ModelCall]) -> None:
    """Serves a lost step again, and resumes what comes back in place of its older copies."""
    holders = operations.arrivals(job.workers)
    for prefix in step.trained:
        if held.pop(prefix.call_id, None):
            holders[prefix.call_id].capture.release(prefix.call_id)
    weights = _fingerprint(step.version)
    given = dict(
        job.run.serving(step.version, job.captures, trained=step.trained, fingerprint=weights).items()
    )
    job.wait_for_sweep()
    # A call that has not grown comes too if its records were written again.
    _check(given, {call_id: held[call_id] for call_id in given.keys() & held} | step.grown, "a lost step")
    for call_id, prefix in given.items():
        capture = holders.get(call_id, job.workers[0]).capture
        if call_id in holders:
            capture.release(call_id)
        capture.resume(prefix)
    held |= step.grown
    job.tally["steps_caught_up"] += 1


def _check(prefixes: dict[str, Prefix], expected: dict[str, ModelCall], what: str) -> None:
    assert prefixes.keys() == expected.keys(), f"whole: {what} gives other calls than it should"
    for call_id, prefix in prefixes.items():
        assert expected[call_id].matches(prefix), f"exact: {what} gives {prefix}, which is not as it was then"
