"""Cuts and streaming, on a sink that fails, is slow, refuses a call or damages a batch."""

import time
from collections.abc import Collection

from hypothesis import strategies as st

from rl_checkpoint import Receipt, restore
from rl_checkpoint.testing.machine import operations
from rl_checkpoint.testing.machine.job import TIMEOUT, Job, Worker
from rl_checkpoint.testing.machine.rules import PICKS, rule
from rl_checkpoint.testing.machine.trouble import (
    FAILING_PUTS,
    INTERRUPTS,
    PUT_TROUBLE,
    Exposure,
    Interrupts,
    Trouble,
    interrupt,
)

_BACKLOG_TOKENS = 500
_BYTES_A_TOKEN = 8
_HASTY_CUTS = 4
"""How many cuts follow each other at once, before each waits for the puts of the one before."""
_STREAM_TIMEOUT = 30.0


@rule(pick=PICKS, trouble=PUT_TROUBLE, timeout=st.sampled_from([TIMEOUT, TIMEOUT, 0.0]), some=st.booleans())
def cut(job: Job, pick: int, trouble: Trouble, timeout: float, some: bool) -> None:
    worker = job.worker(pick)
    operations.cut(job, worker, trouble, timeout, list(worker.calls)[::2] if some else None)


@rule(pick=PICKS, trouble=FAILING_PUTS)
def cut_into_a_fault(job: Job, pick: int, trouble: Trouble) -> None:
    """Most cuts have nothing to put, and meet no fault. This one has."""
    if picked := job.call(pick):
        operations.grow(job, picked[0])
        operations.cut(job, picked[0], trouble)


@rule(pick=PICKS)
def cut_twice(job: Job, pick: int) -> None:
    job.settle()
    operations.cut(job, job.worker(pick))
    job.settle()
    job.sink.puts.clear()
    operations.cut(job, job.worker(pick))
    ids = {record.call_id for batch in job.sink.puts for record in batch.records}
    assert ids.isdisjoint(job.worker(pick).calls), "incremental: a cut with nothing new wrote something"


@rule(pick=PICKS, trouble=PUT_TROUBLE)
def grow_long_chains(job: Job, pick: int, trouble: Trouble) -> None:
    """So many cuts make the capture rewrite calls. Only each cut's first put is safe from trouble."""
    worker, trouble = job.worker(pick), Trouble([None, *trouble.schedule])
    for _ in range(8):
        operations.grow(job, worker)
        worker.note()
        Exposure(job, trouble).run(lambda: worker.capture.cut(TIMEOUT), "a cut")
    operations.grow(job, worker)
    operations.cut(job, worker, trouble)


@rule(pick=PICKS, interrupts=INTERRUPTS)
def interrupt_cuts(job: Job, pick: int, interrupts: Interrupts) -> None:
    worker = job.worker(pick)
    job.make_room_for_puts()
    for point in interrupts.points():
        operations.grow(job, worker)
        worker.note()
        if interrupt(lambda: worker.capture.cut(TIMEOUT), point):
            break
        job.tally["interrupts"] += 1
        operations.cut(job, worker)


@rule()
def let_puts_land(job: Job) -> None:
    job.settle()


@rule(pick=PICKS, trouble=PUT_TROUBLE)
def stream(job: Job, pick: int, trouble: Trouble) -> None:
    """Streaming alone saves everything, once the sink's faults are past."""
    if job.config.stream_every:
        worker = job.worker(pick)
        job.settle()
        operations.grow(job, worker)
        job.sink.inject(*trouble.schedule)
        _stream_until_saved(job, worker, worker.calls, "after faults that have ended")
        job.heal()


@rule(pick=PICKS, by_streaming=st.booleans())
def refuse_a_call(job: Job, pick: int, by_streaming: bool) -> None:
    """The sink takes no batch that holds one call. That must not hold up the others."""
    if not (picked := job.call(pick)) or len(picked[0].calls) < 2:
        return
    worker, history = picked
    job.settle()
    job.sink.refused.add(history.now.call_id)
    operations.grow(job, worker)
    others = worker.calls.keys() - job.sink.refused
    _catch_up(job, worker, others, "while the sink refuses another call", by_streaming)


@rule(pick=PICKS, by_streaming=st.booleans())
def narrow_the_link(job: Job, pick: int, by_streaming: bool) -> None:
    """The backlog needs four thirds of a deadline. Puts that start together then all miss it."""
    worker = job.worker(pick)
    if growing := sum(not history.now.finish_reason for history in worker.calls.values()):
        for other in job.workers:
            operations.cut(job, other)
        job.settle()
        deadline = _STREAM_TIMEOUT if by_streaming and job.config.stream_every else TIMEOUT
        job.sink.bandwidth = growing * _BACKLOG_TOKENS * _BYTES_A_TOKEN / (deadline * 4 / 3)
        operations.grow(job, worker, _BACKLOG_TOKENS)
        _catch_up(job, worker, worker.calls, "over a narrow link", by_streaming)


def _catch_up(job: Job, worker: Worker, due: Collection[str], when: str, by_streaming: bool) -> None:
    """Cut or stream until the calls that are `due` are saved, and then heal the sink."""
    if by_streaming and job.config.stream_every:
        _stream_until_saved(job, worker, due, when)
    else:
        _cut_until_saved(job, worker, due, when)
    job.settle()
    operations.cut(job, worker, timeout=0.0)


def _are_saved(receipt: Receipt, due: Collection[str]) -> bool:
    return all(receipt.acks[call_id].status == "saved" for call_id in due)


def _cut_until_saved(job: Job, worker: Worker, due: Collection[str], when: str) -> None:
    worker.note()
    cuts = 2 * _HASTY_CUTS + len(worker.calls)
    for number in range(cuts):
        if _are_saved(job.patiently(lambda: worker.capture.cut(TIMEOUT), f"a cut {when}"), due):
            return
        if number >= _HASTY_CUTS:  # Else a sink that is slow in real time could miss them all.
            job.until(lambda: not worker.capture.metrics()["puts_running"], "progress: a put never ends")
    raise AssertionError(f"progress: {cuts} cuts did not save all that they could {when}")


def _stream_until_saved(job: Job, worker: Worker, due: Collection[str], when: str) -> None:
    capture, every = worker.capture, job.config.stream_every or 0.0
    excused = sum(len(history.now.token_ids) for key, history in worker.calls.items() if key not in due)
    rounds, moved_at = -1.0, 0.0

    def is_saved() -> bool:
        nonlocal rounds, moved_at
        metrics = capture.metrics()
        if metrics["streams"] == rounds and time.monotonic() < moved_at + 0.1:
            return False  # A round is under way, and moving the clock on would make it miss its deadline.
        # A cut with no time puts nothing, but it ends the round, so the cheaper sign comes first.
        if metrics["unsaved_tokens"] <= excused and _are_saved(capture.cut(0), due):
            return True
        rounds, moved_at = metrics["streams"], time.monotonic()
        job.clock.advance(2 * every)
        if metrics["puts_running"] >= job.config.max_abandoned / 2 and not job.sink.bandwidth:
            job.sink.release()
        return False

    job.until(is_saved, f"progress: streaming did not save all that it could {when}")


@rule(pick=PICKS, which=PICKS, lose=st.booleans())
def damage(job: Job, pick: int, which: int, lose: bool) -> None:
    if not (picked := job.call(pick)):
        return
    receipt, sink = operations.cut(job, picked[0], timeout=0.0), job.view()
    whole = restore(sink, receipt, clock=job.clock)
    if not sink.gets:
        return
    key = sorted(sink.gets)[which % len(sink.gets)]
    in_batch = {record.call_id for record in sink.get(key).records}
    (sink.lost if lose else sink.damaged).add(key)
    restored = restore(sink, receipt, clock=job.clock)
    hit = restored.problems.keys() - whole.problems.keys()
    assert hit and hit <= in_batch, "loud: the damage was not named, or cost other calls"
    for call_id, prefix in whole.prefixes.items():
        if call_id not in hit:
            assert restored.prefixes[call_id] == prefix, "loud: the damage changed another call"
        elif call_id in restored.prefixes:
            shorter = restored.prefixes[call_id].token_ids.tolist()
            assert shorter == prefix.token_ids.tolist()[: len(shorter)], "loud: wrong tokens"
    job.tally["damages"] += 1
