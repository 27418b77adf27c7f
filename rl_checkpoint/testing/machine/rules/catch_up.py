"""The rule for catching up: steps are served and not saved, and the job crashes and trains them again.

A *lost step* is one whose weights the crash has taken. When the restarted trainer reports the same batch and
the same weights for it, `Checkpointer.serving` must give back the tokens that those weights had generated.
"""

from typing import Literal, NamedTuple

from hypothesis import strategies as st

from rl_checkpoint import Prefix, SaveConfig
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.injection import PUT_FAULTS, FaultSchedule
from rl_checkpoint.testing.machine.job import TIMEOUT, JobUnderTest
from rl_checkpoint.testing.machine.oracle import ExpectedCheckpoint
from rl_checkpoint.testing.machine.rules import CONFIGS, PICKS, rule
from rl_checkpoint.testing.model import ModelCall, Turn

CatchUpEnding = Literal["crash", "save", "another batch", "other weights"]

_STEPS = st.lists(st.tuples(PICKS, PUT_FAULTS), min_size=1, max_size=4)
_ENDINGS = st.sampled_from(["crash", "save", "another batch", "other weights"])
# Each restart has its number of workers, a pick of how many lost steps it replays, and what happens then.
# There are at most two, since a third crash on one step would end the catch-up there.
_RESTARTS = st.lists(st.tuples(st.integers(1, 3), PICKS, _ENDINGS), min_size=1, max_size=2)


class _ServedStep(NamedTuple):
    """One unsaved step: the call that it trained on, and the calls that its weights then added to."""

    version: int
    trained: list[Prefix]
    grown: dict[str, ModelCall]


def _fingerprint(weights: int) -> dict[str, object]:
    """Returns a made-up fingerprint of weights, which differs for each number."""
    return {"probe": [[1]], "logprobs": [-float(weights)], "noise": 0.0}


@rule(steps=_STEPS, config=CONFIGS, restarts=_RESTARTS)
def catch_up(
    job: JobUnderTest,
    steps: list[tuple[int, FaultSchedule]],
    config: SaveConfig,
    restarts: list[tuple[int, int, CatchUpEnding]],
) -> None:
    """Saves, serves some steps, and crashes. Each restart replays some of those steps.

    A restart then crashes again, saves, or leaves the old path by reporting another batch or other weights,
    which must end the catch-up.
    """
    if job.silent or job.retired or job.protected_sources or not job.sink.durable:
        return
    version = max([job.oracle.newest_version, *(call.current.version for call in job.calls.values())])
    job.finish_pending_io()
    operations.save(job, policy_version=version)
    saved = job.oracle.newest.present
    lost = [_serve_step(job, version + index, pick, faults) for index, (pick, faults) in enumerate(steps, 1)]
    job.oracle.newest_version = lost[-1].version

    for count, pick, ending in restarts:
        last = operations.crash(job, config, count)
        held = dict(saved)
        _check_prefixes(dict(last.prefixes.items()), held, "a restore that is to catch up")
        reached = pick % (len(lost) + 1)
        for step in lost[:reached]:
            assert job.run.catching_up, "durable: a catch-up has ended early"
            _replay_lost_step(job, step, held)
        assert job.run.catching_up == (reached < len(lost)), (
            "whole: a catch-up has other steps than were lost"
        )
        if ending == "save" and reached:
            job.run.save(
                job.oracle.step, job.captures, policy_version=lost[reached - 1].version, timeout=TIMEOUT
            )
            job.wait_for_sweep()
            saved = held
            lost = lost[reached:]
        elif ending not in ("crash", "save") and reached < len(lost):
            step = lost[reached]
            if ending == "another batch":
                given = job.run.serving(
                    step.version, trained=["other"], fingerprint=_fingerprint(step.version)
                )
            else:
                given = job.run.serving(step.version, trained=step.trained, fingerprint=_fingerprint(-1))
            assert not given and not job.run.catching_up, f"exact: a catch-up went on with {ending}"
            break

    job.oracle.commit(ExpectedCheckpoint(held, {}))
    for call_id, worker in operations.newly_resumed(job.workers).items():
        operations.track_resumed(job, worker, held[call_id], durable=False)
    job.run.stop_catching_up("the other rules expect a checkpoint that stays as it is")
    operations.save(job, advance=False)


def _serve_step(job: JobUnderTest, version: int, pick: int, faults: FaultSchedule) -> _ServedStep:
    """Trains on one call. The new weights then begin a call on each worker, and add to all open calls."""
    trained = []
    if picked := job.pick_call(pick):
        worker, history = picked
        trained.append(worker.capture.prefix(history.current.call_id))
        worker.capture.release(history.current.call_id)
        del worker.calls[history.current.call_id]
    given = job.run.serving(version, job.captures, trained=trained, fingerprint=_fingerprint(version))
    assert not given, "exact: a step that was never lost has rolled forward"
    job.wait_for_sweep()
    grown = {}
    for number, worker in enumerate(job.workers):
        job.begin(ModelCall(f"lost {job.tally['steps']}.{version}.{number}", [version]), worker)
        # The new call grows first, so that every background save which has any of these tokens is of this
        # version.
        for call_id, history in reversed(worker.calls.items()):
            if history.current.takes(1):
                turn = Turn([number], [-1.0], version - history.current.version)
                job.change(history, history.current.append(worker.capture, turn))
                grown[call_id] = history.current
        job.make_room_for_puts()
        operations.cut(job, worker, faults)
        job.finish_pending_io()
        operations.cut(job, worker)
    return _ServedStep(version, trained, grown)


def _replay_lost_step(job: JobUnderTest, step: _ServedStep, held: dict[str, ModelCall]) -> None:
    """Serves a lost step again, resumes what comes back in place of older copies, and updates `held`."""
    holders = operations.newly_resumed(job.workers)
    for prefix in step.trained:
        if held.pop(prefix.call_id, None):
            holders[prefix.call_id].capture.release(prefix.call_id)
    weights = _fingerprint(step.version)
    given = dict(
        job.run.serving(step.version, job.captures, trained=step.trained, fingerprint=weights).items()
    )
    job.wait_for_sweep()
    # A call that has not grown comes back too, if the capture had rewritten it during that step.
    _check_prefixes(
        given, {call_id: held[call_id] for call_id in given.keys() & held} | step.grown, "a lost step"
    )
    for call_id, prefix in given.items():
        capture = holders.get(call_id, job.workers[0]).capture
        if call_id in holders:
            capture.release(call_id)
        capture.resume(prefix)
    held |= step.grown
    job.tally["steps_caught_up"] += 1


def _check_prefixes(prefixes: dict[str, Prefix], expected: dict[str, ModelCall], what: str) -> None:
    assert prefixes.keys() == expected.keys(), f"whole: {what} gives other calls than it should"
    for call_id, prefix in prefixes.items():
        assert expected[call_id].matches(prefix), f"exact: {what} gives {prefix}, which is not as it was then"
