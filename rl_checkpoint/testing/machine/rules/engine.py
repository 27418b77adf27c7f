"""What an engine does to its calls."""

from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st

from rl_checkpoint import Capture, CheckpointError
from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.job import Job, Worker
from rl_checkpoint.testing.machine.rules import PICKS, rule
from rl_checkpoint.testing.machine.trouble import FAILING_PUTS, INTERRUPTS, Interrupts, Trouble, interrupt
from rl_checkpoint.testing.model import ModelCall, Turn

_BAD_REQUESTS: dict[str, Callable[[Any, str], object]] = {
    "rows that are a list": lambda capture, call_id: capture.rewind(call_id, 0, rows=[1]),
    "rows of an unknown column": lambda capture, call_id: capture.rewind(call_id, 0, rows={"typo": 1}),
    "a rewind past the end": lambda capture, call_id: capture.rewind(call_id, 2**40),
    "a timeout that is no float": lambda capture, _: capture.cut(10**400),
    "a version that is no integer": lambda capture, call_id: capture.append(call_id, [1], [-0.5], 0.0),
}


@rule(call=strategies.calls(), pick=PICKS)
def begin(job: Job, call: ModelCall, pick: int) -> None:
    job.begin(call, job.worker(pick))


@rule(pick=PICKS, turn=strategies.turns(), empty_column=st.booleans())
def append(job: Job, pick: int, turn: Turn, empty_column: bool) -> None:
    if not (picked := job.call(pick)):
        return
    worker, history = picked
    call, capture = history.now, worker.capture
    if empty_column:
        capture.update(call.call_id, columns={"routes": []})
        assert _holds(capture, call), "exact: a column with no rows changed the call"
    if not turn.token_ids or call.takes(0 if turn.logprobs is None else len(turn.token_ids)):
        job.change(history, call.append(capture, turn))
    else:
        _check_refused(lambda: call.append(capture, turn), "tokens past the end", capture, call)


@rule(pick=PICKS, request=st.sampled_from(list(_BAD_REQUESTS)))
def pass_a_bad_argument(job: Job, pick: int, request: str) -> None:
    if picked := job.call(pick):
        capture, call = picked[0].capture, picked[1].now
        _check_refused(lambda: _BAD_REQUESTS[request](capture, call.call_id), request, capture, call)


def _holds(capture: Capture, call: ModelCall) -> bool:
    return call.matches(capture.prefix(call.call_id))


def _check_refused(request: Callable[[], object], what: str, capture: Capture, call: ModelCall) -> None:
    try:
        request()
    except Exception as error:
        assert isinstance(error, CheckpointError), f"loud: {what} raised {error!r}, not a CheckpointError"
        assert _holds(capture, call), f"all or nothing: {what} was refused, and yet changed the call"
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
    job: Job, pick: int, token: int, logprob: float, times: int, interrupts: Interrupts | None
) -> None:
    worker = job.worker(pick)
    for step in range(times):
        _step(job, worker, token + step, logprob, interrupts if step in (0, times - 1) else None)


def _step(job: Job, worker: Worker, token: int, logprob: float, interrupts: Interrupts | None) -> None:
    calls = [history for history in worker.calls.values() if history.now.takes(1)]
    tokens = [(token + 7 * row) % 2**32 for row in range(len(calls))]
    after = [history.now.after(Turn([new], [logprob])) for history, new in zip(calls, tokens, strict=True)]

    def step() -> None:
        worker.capture.append_step([call.call_id for call in after], tokens, [logprob] * len(calls))

    def reached() -> bool:
        if all(_holds(worker.capture, history.now) for history in calls):
            return False
        assert all(_holds(worker.capture, call) for call in after), (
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
            if job.patiently(reached, "a capture after an interrupt of append_step"):
                break
    for history, call in zip(calls, after, strict=True):
        job.change(history, call)


@rule(pick=PICKS)
def finish(job: Job, pick: int) -> None:
    if picked := job.call(pick):
        worker, history = picked
        job.change(history, history.now.finish(worker.capture, "stop"))


@rule(pick=PICKS)
def release(job: Job, pick: int) -> None:
    if picked := job.call(pick):
        worker, history = picked
        worker.capture.release(history.now.call_id)
        del worker.calls[history.now.call_id]


@rule(pick=PICKS, drop=st.integers(0, 4), rows=st.none() | st.integers(1, 3), then=st.none() | FAILING_PUTS)
def rewind(job: Job, pick: int, drop: int, rows: int | None, then: Trouble | None) -> None:
    """With `then`, a save follows that may fail to write the call again."""
    if not (picked := job.call(pick)) or picked[1].now.finish_reason:
        return
    worker, history = picked
    call = history.now
    tokens = max(0, len(call.token_ids) - drop)
    job.change(history, call.rewind(worker.capture, tokens, rows if call.routes else None))
    job.tally["rewinds"] += 1
    if then:
        operations.save(job, then)


@rule(pick=PICKS, to=PICKS, then=st.none() | FAILING_PUTS)
def move_by_hand(job: Job, pick: int, to: int, then: Trouble | None) -> None:
    """Release a call and resume it. Until it is written again, its capture has no record of it."""
    if not (picked := job.call(pick)):
        return
    (worker, history), taker = picked, job.worker(to)
    call_id = history.now.call_id
    prefix = worker.capture.prefix(call_id)
    worker.capture.release(call_id)
    taker.capture.resume(prefix)
    taker.calls[call_id] = worker.calls.pop(call_id)
    history.fall_back_to(job.oracle.fallbacks.get(call_id))
    if then:
        operations.save(job, then)
