"""Implements `Checkpointer.serving`, by which a trainer reports each step between two checkpoints.

Each report goes into the step log. After a restart, `lost_steps.py` compares it with the report that was made
before the kill. If they match, the tokens that were generated at that step are used again.

The step log is a part of the newest manifest, which is committed again after each report. So the log is
fenced, kept and swept as a checkpoint is, and can never be paired with the wrong checkpoint.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl_checkpoint.capture.capture import capture_over
from rl_checkpoint.checkpoint.handles import CaptureHandle, LocalHandle, SilentError
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import ForwardState
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.format.step_log import StepLogEntry
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.threads import spawn

log = logging.getLogger("rl_checkpoint")


def report(
    run: WritableRun,
    entry: StepLogEntry,
    trained: Collection[str],
    max_staleness: int,
    handles: list[CaptureHandle],
    deadline: Deadline,
) -> ReceiptTable:
    """Logs a report. If it matches a lost step, returns the calls that grew in that step.

    The returned calls are added to `run.later` too. `trained` has the ids of the calls that were trained
    since the last report.
    """
    catch_up = run.catch_up
    is_new = entry.version > run.catch_up.version
    if not (run.checkpoint and run.checkpoint.forward.rolls):
        if not (run.log_is_behind or run.copies_batches):
            log.warning("a restart can catch up only from a save that was given a policy_version")
        run.log_is_behind = True
        return ReceiptTable()
    run.consumed = run.consumed.union(trained) if catch_up.is_active else set()
    grown = ReceiptTable()
    if matched := catch_up.report(entry, max_staleness):
        grown = matched.calls.without(run.consumed)
        grown = replace(grown, versions=np.full_like(grown.versions, matched.version))
    if run.later.call_ids or grown.call_ids:
        run.later = run.later.without(trained).overlaid(grown)
    # A trainer that takes its batch group by group reports many times under one version. The first of these
    # reports is committed at once, and the others at intervals that grow with the log's length.
    reached = catch_up.steps.entries[max(0, catch_up.steps.reached - 2) : catch_up.steps.reached]
    is_another_group = trained and len(reached) == 2 and not any(logged.is_update for logged in reached)
    pause = STREAM_EVERY * (1 + len(catch_up.steps.entries) / 1_000)
    if is_new or not is_another_group or run.clock.unix_time() >= run.checkpoint.time + pause:
        commit(run, deadline)
    if is_new:
        # Steps are no longer logged, so their batches can be deleted. Only a capture's receipt shows which of
        # its batches it still needs.
        if catch_up.is_full:
            handles = handles or [LocalHandle(capture_over(local)) for local in run.local_captures]
            _refresh_receipts(run, handles, deadline)
        with suppress(DamagedError, StorageError):
            run.sweep()
    return grown


def commit(run: WritableRun, deadline: Deadline) -> None:
    """Commits the step log if it has changed. A store that fails only warns, and the next commit retries."""
    checkpoint = run.checkpoint
    steps = run.catch_up.steps
    if checkpoint is None or not checkpoint.forward.rolls:
        return
    forward = checkpoint.forward
    # The saved weights' own tokens roll forward without a log entry, so a full log does not limit them.
    is_unsaved = run.catch_up.version > (forward.policy_version or 0)
    is_newly_full = run.catch_up.is_full and is_unsaved and forward.ends is None
    if steps is forward.steps and not is_newly_full:
        return
    try:
        ends = _end_sequences(forward, Fetcher(run.sink, deadline)) if is_newly_full else forward.ends
        forward = replace(forward, steps=steps, ends=ends)
        kept = run.retention.kept_beside(checkpoint.step)
        run.checkpoint = run.retention.commit(replace(checkpoint, forward=forward, kept=kept))
    except StorageError as error:
        if not run.log_is_behind:
            log.warning("a restart will not catch up with step %d: %s", run.catch_up.version, error)
        run.log_is_behind = True
    else:
        run.log_is_behind = False


def _end_sequences(forward: ForwardState, fetcher: Fetcher) -> dict[str, int]:
    """Returns, for each capture, the sequence number after its last batch. Later batches are not kept."""
    listed = sorted(key for key in map(keys.parse, fetcher.listing()) if key and forward.precedes(key))
    return {key.source: key.sequence + 1 for key in listed}


def _refresh_receipts(run: WritableRun, handles: list[CaptureHandle], deadline: Deadline) -> None:
    reports = []
    for answer in [spawn(handle.status, deadline) for handle in handles]:
        with suppress(SilentError):
            reports.append(answer.result())
    run.incarnations.record_reports(reports)
