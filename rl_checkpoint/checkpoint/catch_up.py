"""`Checkpointer.serving`: logging a trainer's step, and rolling forward through it if it was a lost one.

The log is a part of the newest manifest, which is committed again after each report. So it is fenced, kept
and swept as a checkpoint is, and it never speaks of another checkpoint than its own.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from rl_checkpoint.capture.capture import capture_over
from rl_checkpoint.checkpoint.handles import Handle, LocalHandle, SilentError
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Forward
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.format.step_log import Entry
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import spawn

log = logging.getLogger("rl_checkpoint")


def report(
    run: Run,
    entry: Entry,
    trained: Collection[str],
    max_staleness: int,
    handles: list[Handle],
    deadline: Deadline,
) -> Table:
    """Returns the calls that have rolled forward by this report. They are in `run.later` too."""
    catch_up, is_new = run.catch_up, entry.version > run.catch_up.version
    if not (run.checkpoint and run.checkpoint.forward.rolls):
        if not (run.log_is_behind or run.copies):
            log.warning("a restart can catch up only from a save that was given a policy_version")
        run.log_is_behind = True
        return Table()
    run.spent = run.spent.union(trained) if catch_up.is_active else set()
    grown = Table()
    if matched := catch_up.report(entry, max_staleness):
        grown = matched.calls.without(run.spent)
        grown = replace(grown, versions=0 * grown.versions + matched.version)
    if run.later.call_ids or grown.call_ids:
        run.later = run.later.without(trained).overlaid(grown)
    # A trainer that takes its batch group by group gets a commit for the first, and then one now and then:
    # the longer the log, the less often.
    reached = catch_up.steps.entries[max(0, catch_up.steps.reached - 2) : catch_up.steps.reached]
    is_further = trained and len(reached) == 2 and not any(one.is_update for one in reached)
    pause = STREAM_EVERY * (1 + len(catch_up.steps.entries) / 1_000)
    if is_new or not is_further or run.clock.unix_time() >= run.checkpoint.time + pause:
        commit(run, deadline)
    if is_new:
        if catch_up.is_full:  # Only a capture's answer shows which of its batches are garbage.
            _hear(
                run, handles or [LocalHandle(capture_over(local)) for local in run.local_captures], deadline
            )
        with suppress(DamagedError, StorageError):
            run.sweep()
    return grown


def commit(run: Run, deadline: Deadline) -> None:
    """Commits the log if it has changed. If the store fails, the next commit makes up for it."""
    checkpoint, steps = run.checkpoint, run.catch_up.steps
    if checkpoint is None or not checkpoint.forward.rolls:
        return
    forward = checkpoint.forward
    is_unsaved = run.catch_up.version > (forward.policy_version or 0)  # The saved weights' tokens all count.
    is_newly_full = run.catch_up.is_full and is_unsaved and forward.ends is None
    if steps is forward.steps and not is_newly_full:
        return
    try:
        ends = _ends(forward, Fetcher(run.sink, deadline)) if is_newly_full else forward.ends
        forward = replace(forward, steps=steps, ends=ends)
        kept = run.retention.kept_beside(checkpoint.step)
        run.checkpoint = run.retention.commit(replace(checkpoint, forward=forward, kept=kept))
    except StorageError as error:
        if not run.log_is_behind:
            log.warning("a restart will not catch up with step %d: %s", run.catch_up.version, error)
        run.log_is_behind = True
    else:
        run.log_is_behind = False


def _ends(forward: Forward, fetcher: Fetcher) -> dict[str, int]:
    listed = sorted(key for key in map(keys.parse, fetcher.listing()) if key and forward.precedes(key))
    return {key.source: key.sequence + 1 for key in listed}


def _hear(run: Run, handles: list[Handle], deadline: Deadline) -> None:
    reports = []
    for answer in [spawn(handle.status, deadline) for handle in handles]:
        with suppress(SilentError):
            reports.append(answer.result())
    run.incarnations.hear(reports)
