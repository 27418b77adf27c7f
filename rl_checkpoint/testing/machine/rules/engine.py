"""The rules for what an inference engine does: it begins, extends, finishes, rewinds and releases calls."""

from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st

from rl_checkpoint import Capture, CheckpointError
from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.injection import (
    FAILING_PUTS,
    INTERRUPTS,
    FaultSchedule,
    InterruptSchedule,
    interrupt,
)
from rl_checkpoint.testing.machine.job import JobUnderTest, WorkerUnderTest
from rl_checkpoint.testing.machine.rules import PICKS, rule
from rl_checkpoint.testing.model import ModelCall, Turn

_BAD_REQUESTS: dict[str, Callable[[Any, str], object]] = {
    "rows that are a list": lambda capture, call_id: capture.rewind(call_id, 0, rows=[1]),
    "rows of an unknown column": lambda capture, call_id: capture.rewind(call_id, 0, rows={"typo": 1}),
    "a rewind past the end": lambda capture, call_id: capture.rewind(call_id, 2**40),
    "a timeout that is no float": lambda capture, _: capture.cut(10**400),
    "a version that is no integer": lambda capture, call_id: capture.append(call_id, [1], [-0.5], 0.0),
}


@rule(call=strategies.calls(), pick=PICKS)
def begin(job: JobUnderTest, call: ModelCall, pick: int) -> None:
    """Begins a call on a worker."""
    job.begin(call, job.pick_worker(pick))


@rule(pick=PICKS, turn=strategies.turns(), empty_column=st.booleans())
def append(job: JobUnderTest, pick: int, turn: Turn, empty_column: bool) -> None:
    """Appends a turn to a call. If the call has no room for it, the capture must refuse it."""
    if not (picked := job.pick_call(pick)):
        return
    worker, history = picked
    call = history.current
    capture = worker.capture
    if empty_column:
        capture.update(call.call_id, columns={"routes": []})
        assert _has_state(capture, call), "exact: a column with no rows changed the call"
    if not turn.token_ids or call.takes(0 if turn.logprobs is None else len(turn.token_ids)):
        job.change(history, call.append(capture, turn))
    else:
        _check_refused(lambda: call.append(capture, turn), "tokens past the end", capture, call)


@rule(pick=PICKS, request=st.sampled_from(list(_BAD_REQUESTS)))
def pass_a_bad_argument(job: JobUnderTest, pick: int, request: str) -> None:
    """Checks that a bad argument raises one of our errors, and changes nothing."""
    if picked := job.pick_call(pick):
        capture = picked[0].capture
        call = picked[1].current
        _check_refused(lambda: _BAD_REQUESTS[request](capture, call.call_id), request, capture, call)


def _has_state(capture: Capture, call: ModelCall) -> bool:
    return call.matches(capture.prefix(call.call_id))


def _check_refused(request: Callable[[], object], what: str, capture: Capture, call: ModelCall) -> None:
    try:
        request()
    except Exception as error:
        assert isinstance(error, CheckpointError), f"loud: {what} raised {error!r}, not a CheckpointError"
        assert _has_state(capture, call), f"all or nothing: {what} was refused, and yet changed the call"
    else:
        raise AssertionError(f"loud: the capture took {what}")


@rule(
    pick=PICKS,
    token=strategies.token_ids(),
    logprob=strategies.logprobs(),
    times=st.sampled_from([1, 3, 70]),
    interrupts=st.none() | INTERRUPTS,
)
def append_step(
    job: JobUnderTest, pick: int, token: int, logprob: float, times: int, interrupts: InterruptSchedule | None
) -> None:
    """Decodes `times` steps for all of a worker's open calls. The first and the last may be interrupted."""
    worker = job.pick_worker(pick)
    for step in range(times):
        _append_one_step(job, worker, token + step, logprob, interrupts if step in (0, times - 1) else None)


def _append_one_step(
    job: JobUnderTest,
    worker: WorkerUnderTest,
    token: int,
    logprob: float,
    interrupts: InterruptSchedule | None,
) -> None:
    calls = [history for history in worker.calls.values() if history.current.takes(1)]
    tokens = [(token + 7 * row) % 2**32 for row in range(len(calls))]
    after = [
        history.current.after(Turn([new], [logprob])) for history, new in zip(calls, tokens, strict=True)
    ]

    def step() -> None:
        worker.capture.append_step([call.call_id for call in after], tokens, [logprob] * len(calls))

    def has_reached_all_calls() -> bool:
        if all(_has_state(worker.capture, history.current) for history in calls):
            return False
        assert all(_has_state(worker.capture, call) for call in after), (
            "all or nothing: an interrupt of append_step left a part of the step"
        )
        return True

    if interrupts is None:
        step()
    else:
        for point in interrupts.points():
            if interrupt(step, point):
                break
            job.tally["interrupts"] += 1
            if job.run_with_watchdog(has_reached_all_calls, "a capture after an interrupt of append_step"):
                break
    for history, call in zip(calls, after, strict=True):
        job.change(history, call)


@rule(pick=PICKS)
def finish(job: JobUnderTest, pick: int) -> None:
    """Finishes a call."""
    if picked := job.pick_call(pick):
        worker, history = picked
        job.change(history, history.current.finish(worker.capture, "stop"))


@rule(pick=PICKS)
def release(job: JobUnderTest, pick: int) -> None:
    """Releases a call, as a trainer does once it has trained on it."""
    if picked := job.pick_call(pick):
        worker, history = picked
        worker.capture.release(history.current.call_id)
        del worker.calls[history.current.call_id]


@rule(
    pick=PICKS,
    drop=st.integers(0, 4),
    rows=st.none() | st.integers(1, 3),
    save_faults=st.none() | FAILING_PUTS,
)
def rewind(
    job: JobUnderTest, pick: int, drop: int, rows: int | None, save_faults: FaultSchedule | None
) -> None:
    """Takes back a call's last `drop` tokens.

    With `save_faults`, a save follows that may fail to write the shortened call.
    """
    if not (picked := job.pick_call(pick)) or picked[1].current.finish_reason:
        return
    worker, history = picked
    call = history.current
    tokens = max(0, len(call.token_ids) - drop)
    job.change(history, call.rewind(worker.capture, tokens, rows if call.routes else None))
    job.tally["rewinds"] += 1
    if save_faults:
        operations.save(job, save_faults)


@rule(pick=PICKS, recipient_pick=PICKS, save_faults=st.none() | FAILING_PUTS)
def move_by_hand(
    job: JobUnderTest, pick: int, recipient_pick: int, save_faults: FaultSchedule | None
) -> None:
    """Releases a call and resumes it on any worker, with no `Checkpointer` involved.

    Until the call is written again, its new capture has nothing durable of it. With `save_faults`, a save
    follows that may fail to write it.
    """
    if not (picked := job.pick_call(pick)):
        return
    (worker, history) = picked
    recipient = job.pick_worker(recipient_pick)
    call_id = history.current.call_id
    prefix = worker.capture.prefix(call_id)
    worker.capture.release(call_id)
    recipient.capture.resume(prefix)
    recipient.calls[call_id] = worker.calls.pop(call_id)
    history.fall_back_to(job.oracle.fallbacks.get(call_id))
    if save_faults:
        operations.save(job, save_faults)
