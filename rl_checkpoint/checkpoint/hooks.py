"""What the pool and the trainers' adapters ask of a run's catch-up, beyond a `Checkpointer`'s own methods."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rl_checkpoint.checkpoint.checkpointer import Checkpointer, run_of
from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.checkpoint.lost_steps import CatchUp, Restart
from rl_checkpoint.format import keys
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.format.step_log import StepLog


def catch_up_of(checkpointer: Checkpointer) -> CatchUp:
    """It is for looking at the lost steps."""
    return run_of(checkpointer).catch_up


def later_calls(checkpointer: Checkpointer, *, with_saved: bool = False) -> Mapping[str, Prefix]:
    """`Checkpoint.later` as saves and reports have left it. `with_saved` adds the checkpoint's calls."""
    run = run_of(checkpointer)
    saved = run.checkpoint.table.behind() if run.checkpoint and with_saved else Table()
    return run.prefixes(saved.overlaid(run.later))


def lost_calls(checkpointer: Checkpointer) -> dict[str, int]:
    """For each call that grew in the lost steps, the last version under which it did. Ask after a restore.

    A lost step also holds calls that were only written again in it, so their lengths are compared.
    """
    run = run_of(checkpointer)
    known = run.checkpoint.all_calls if run.checkpoint else Table()
    lengths, versions = dict(zip(known.call_ids, known.generated.tolist(), strict=True)), {}
    for entry in run.catch_up.steps.lost:
        for call_id, length in zip(entry.calls.call_ids, entry.calls.generated.tolist(), strict=True):
            if length != lengths.get(call_id, 0):
                lengths[call_id] = length
                versions[call_id] = entry.version
    return versions


def renew_later_calls(checkpointer: Checkpointer, is_wanted: Callable[[str], bool], version: int) -> None:
    """Has saves carry these later calls on as if they were of `version`, however long they have waited."""
    run = run_of(checkpointer)
    if run.later.call_ids:
        wanted = list(map(is_wanted, run.later.call_ids))
        run.later = replace(run.later, versions=np.where(wanted, version, run.later.versions))


def start_of(checkpointer: Checkpointer) -> tuple[str, int]:
    """A name for the run that no copy of its store shares, and a number that rises with each start."""
    run = run_of(checkpointer)
    return keys.tag_of(f"{run.store.location}:{run.ids.own[0]}"), run.log.epoch


def start_over(checkpointer: Checkpointer, version: int, identity: object) -> None:
    """It is for a trainer whose weights are not those of the store's checkpoint. It must save next.

    The lost steps and the later calls are dropped, and a new log of steps begins at `version`.
    """
    run = run_of(checkpointer)
    run.catch_up.end("the trainer has started from other weights")
    run.catch_up.begin(Restart(StepLog(parts_of(identity))), version)
    run.later = Table()
    run.has_begun = True


def keep_earlier_logs(checkpointer: Checkpointer) -> None:
    """It is for a trainer that calls `report_step`, and whose own save may not finish."""
    run_of(checkpointer).keeps_earlier_logs = True
