"""The rules for a capture's own saving, on a sink that fails, is slow, refuses a call or damages a batch.

A *cut* writes what is new in a capture's calls, up to a deadline. *Streaming* does the same in the
background, at intervals.
"""

import time
from collections.abc import Collection

from hypothesis import strategies as st

from rl_checkpoint import Receipt, restore
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.injection import (
    FAILING_PUTS,
    INTERRUPTS,
    PUT_FAULTS,
    FaultInjector,
    FaultSchedule,
    InterruptSchedule,
    interrupt,
)
from rl_checkpoint.testing.machine.job import TIMEOUT, JobUnderTest, WorkerUnderTest
from rl_checkpoint.testing.machine.rules import PICKS, rule

_BACKLOG_TOKENS = 500
_BYTES_PER_TOKEN = 8
_CUTS_WITHOUT_WAITING = 4
"""How many cuts follow each other at once. Each later cut waits for the puts of the one before."""
_STREAM_TIMEOUT = 30.0
"""How long a background save waits for its puts."""


@rule(
    pick=PICKS, faults=PUT_FAULTS, timeout=st.sampled_from([TIMEOUT, TIMEOUT, 0.0]), is_partial=st.booleans()
)
def cut(job: JobUnderTest, pick: int, faults: FaultSchedule, timeout: float, is_partial: bool) -> None:
    """Cuts a worker's calls, or every second one of them."""
    worker = job.pick_worker(pick)
    operations.cut(job, worker, faults, timeout, list(worker.calls)[::2] if is_partial else None)


@rule(pick=PICKS, faults=FAILING_PUTS)
def cut_into_a_fault(job: JobUnderTest, pick: int, faults: FaultSchedule) -> None:
    """Cuts new tokens into a failing put. Most other cuts have nothing to put, and so meet no fault."""
    if picked := job.pick_call(pick):
        operations.grow(job, picked[0])
        operations.cut(job, picked[0], faults)


@rule(pick=PICKS)
def cut_twice(job: JobUnderTest, pick: int) -> None:
    """Checks that a cut with nothing new writes nothing."""
    job.finish_pending_io()
    operations.cut(job, job.pick_worker(pick))
    job.finish_pending_io()
    job.sink.puts.clear()
    operations.cut(job, job.pick_worker(pick))
    ids = {record.call_id for batch in job.sink.puts for record in batch.records}
    assert ids.isdisjoint(job.pick_worker(pick).calls), "incremental: a cut with nothing new wrote something"


@rule(pick=PICKS, faults=PUT_FAULTS)
def grow_long_chains(job: JobUnderTest, pick: int, faults: FaultSchedule) -> None:
    """Cuts so often that the capture rewrites its calls, to shorten their chains of records.

    Each cut's first put is free of faults, so that the chains do grow.
    """
    worker = job.pick_worker(pick)
    faults = FaultSchedule([None, *faults.schedule])
    for _ in range(8):
        operations.grow(job, worker)
        worker.record_state()
        FaultInjector(job, faults).run(lambda: worker.capture.cut(TIMEOUT), "a cut")
    operations.grow(job, worker)
    operations.cut(job, worker, faults)


@rule(pick=PICKS, interrupts=INTERRUPTS)
def interrupt_cuts(job: JobUnderTest, pick: int, interrupts: InterruptSchedule) -> None:
    """Interrupts a cut ever later, and checks each time that the next cut saves everything."""
    worker = job.pick_worker(pick)
    job.make_room_for_puts()
    for point in interrupts.points():
        operations.grow(job, worker)
        worker.record_state()
        if interrupt(lambda: worker.capture.cut(TIMEOUT), point):
            break
        job.tally["interrupts"] += 1
        operations.cut(job, worker)


@rule()
def let_puts_land(job: JobUnderTest) -> None:
    """Lets the puts that earlier steps have left blocked land late, or fail."""
    job.finish_pending_io()


@rule(pick=PICKS, faults=PUT_FAULTS)
def stream(job: JobUnderTest, pick: int, faults: FaultSchedule) -> None:
    """Checks that streaming alone saves everything, once the sink's faults are past."""
    if job.config.stream_every:
        worker = job.pick_worker(pick)
        job.finish_pending_io()
        operations.grow(job, worker)
        job.sink.inject(*faults.schedule)
        _stream_until_saved(job, worker, worker.calls, "after faults that have ended")
        job.clear_faults()


@rule(pick=PICKS, by_streaming=st.booleans())
def refuse_a_call(job: JobUnderTest, pick: int, by_streaming: bool) -> None:
    """Has the sink refuse every batch that holds one call, which must not hold up the other calls."""
    if not (picked := job.pick_call(pick)) or len(picked[0].calls) < 2:
        return
    worker, history = picked
    job.finish_pending_io()
    job.sink.refused.add(history.current.call_id)
    operations.grow(job, worker)
    others = worker.calls.keys() - job.sink.refused
    _save_backlog(job, worker, others, "while the sink refuses another call", by_streaming)


@rule(pick=PICKS, by_streaming=st.booleans())
def narrow_the_link(job: JobUnderTest, pick: int, by_streaming: bool) -> None:
    """Limits the bandwidth until the new tokens need four thirds of a deadline.

    Puts that start together then all miss the deadline, and the capture must still make progress.
    """
    worker = job.pick_worker(pick)
    if growing := sum(not history.current.finish_reason for history in worker.calls.values()):
        for other in job.workers:
            operations.cut(job, other)
        job.finish_pending_io()
        deadline = _STREAM_TIMEOUT if by_streaming and job.config.stream_every else TIMEOUT
        job.sink.bandwidth = growing * _BACKLOG_TOKENS * _BYTES_PER_TOKEN / (deadline * 4 / 3)
        operations.grow(job, worker, _BACKLOG_TOKENS)
        _save_backlog(job, worker, worker.calls, "over a narrow link", by_streaming)


def _save_backlog(
    job: JobUnderTest, worker: WorkerUnderTest, expected_ids: Collection[str], when: str, by_streaming: bool
) -> None:
    """Cuts or streams until those calls are saved, and then clears the faults. `when` goes into a failure."""
    if by_streaming and job.config.stream_every:
        _stream_until_saved(job, worker, expected_ids, when)
    else:
        _cut_until_saved(job, worker, expected_ids, when)
    job.finish_pending_io()
    operations.cut(job, worker, timeout=0.0)


def _are_saved(receipt: Receipt, expected_ids: Collection[str]) -> bool:
    return all(receipt.acks[call_id].status == "saved" for call_id in expected_ids)


def _cut_until_saved(
    job: JobUnderTest, worker: WorkerUnderTest, expected_ids: Collection[str], when: str
) -> None:
    worker.record_state()
    cuts = 2 * _CUTS_WITHOUT_WAITING + len(worker.calls)
    for number in range(cuts):
        if _are_saved(
            job.run_with_watchdog(lambda: worker.capture.cut(TIMEOUT), f"a cut {when}"), expected_ids
        ):
            return
        # Without this wait, a sink that is slow in real time could miss the deadline of every cut.
        if number >= _CUTS_WITHOUT_WAITING:
            job.wait_until(lambda: not worker.capture.metrics()["puts_running"], "progress: a put never ends")
    raise AssertionError(f"progress: {cuts} cuts did not save all that they could {when}")


def _stream_until_saved(
    job: JobUnderTest, worker: WorkerUnderTest, expected_ids: Collection[str], when: str
) -> None:
    capture = worker.capture
    every = job.config.stream_every or 0.0
    tokens_of_other_calls = sum(
        len(history.current.token_ids) for key, history in worker.calls.items() if key not in expected_ids
    )
    streams_seen = -1.0
    clock_moved_at = 0.0

    def is_saved() -> bool:
        nonlocal streams_seen, clock_moved_at
        metrics = capture.metrics()
        if metrics["streams"] == streams_seen and time.monotonic() < clock_moved_at + 0.1:
            # A background save is under way, and moving the clock on would make it miss its deadline.
            return False
        # A cut with no time puts nothing, but it ends the background save, so the metric is checked first.
        if metrics["unsaved_tokens"] <= tokens_of_other_calls and _are_saved(capture.cut(0), expected_ids):
            return True
        streams_seen = metrics["streams"]
        clock_moved_at = time.monotonic()
        job.clock.advance(2 * every)
        if metrics["puts_running"] >= job.config.max_abandoned / 2 and not job.sink.bandwidth:
            job.sink.release()
        return False

    job.wait_until(is_saved, f"progress: streaming did not save all that it could {when}")


@rule(pick=PICKS, batch_pick=PICKS, lose=st.booleans())
def damage(job: JobUnderTest, pick: int, batch_pick: int, lose: bool) -> None:
    """Loses or damages one batch. A restore must name the calls that it costs, and give no wrong tokens."""
    if not (picked := job.pick_call(pick)):
        return
    receipt = operations.cut(job, picked[0], timeout=0.0)
    sink = job.sink_view()
    undamaged = restore(sink, receipt, clock=job.clock)
    if not sink.gets:
        return
    key = sorted(sink.gets)[batch_pick % len(sink.gets)]
    in_batch = {record.call_id for record in sink.get(key).records}
    (sink.lost if lose else sink.damaged).add(key)
    restored = restore(sink, receipt, clock=job.clock)
    damaged_calls = restored.problems.keys() - undamaged.problems.keys()
    assert damaged_calls and damaged_calls <= in_batch, "loud: the damage was not named, or cost other calls"
    for call_id, prefix in undamaged.prefixes.items():
        if call_id not in damaged_calls:
            assert restored.prefixes[call_id] == prefix, "loud: the damage changed another call"
        elif call_id in restored.prefixes:
            shorter = restored.prefixes[call_id].token_ids.tolist()
            assert shorter == prefix.token_ids.tolist()[: len(shorter)], "loud: wrong tokens"
    job.tally["damages"] += 1
