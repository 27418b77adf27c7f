"""Internal access to a `Checkpointer`'s catch-up, for the rollout pool and the trainer adapters.

*Lost steps* are those that a killed job had trained and not saved. The restarted job *catches up* by training
them again on their stored rollouts, which the *step log* lists. *Later calls* are those that began after the
restored checkpoint, and wait in the store until the trainer draws their prompts again. These functions take
no lock, so call them only between two operations of the `Checkpointer`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rl_checkpoint.checkpoint.checkpointer import Checkpointer, run_of
from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.checkpoint.lost_steps import CatchUp, RestartLog
from rl_checkpoint.format import keys
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.format.step_log import StepLog


def catch_up_of(checkpointer: Checkpointer) -> CatchUp:
    """Returns the run's catch-up state, from which the caller may read the lost steps."""
    return run_of(checkpointer).catch_up


def later_calls(checkpointer: Checkpointer, *, with_saved: bool = False) -> Mapping[str, Prefix]:
    """Returns the later calls that are still waiting. `with_saved` adds the checkpoint's own calls."""
    run = run_of(checkpointer)
    saved = run.checkpoint.table.behind() if run.checkpoint and with_saved else ReceiptTable()
    return run.prefixes(saved.overlaid(run.later))


def lost_calls(checkpointer: Checkpointer) -> dict[str, int]:
    """Returns, for each call that grew in a lost step, the last policy version under which it grew.

    Call it right after a restore. A lost step also lists calls that were only rewritten in it, so lengths are
    compared.
    """
    run = run_of(checkpointer)
    known = run.checkpoint.all_calls if run.checkpoint else ReceiptTable()
    lengths = dict(zip(known.call_ids, known.generated.tolist(), strict=True))
    versions = {}
    for entry in run.catch_up.steps.lost:
        for call_id, length in zip(entry.calls.call_ids, entry.calls.generated.tolist(), strict=True):
            if length != lengths.get(call_id, 0):
                lengths[call_id] = length
                versions[call_id] = entry.version
    return versions


def renew_later_calls(checkpointer: Checkpointer, is_wanted: Callable[[str], bool], version: int) -> None:
    """Counts the age of the wanted later calls from `version`, so that saves do not drop them as too old."""
    run = run_of(checkpointer)
    if run.later.call_ids:
        wanted = list(map(is_wanted, run.later.call_ids))
        run.later = replace(run.later, versions=np.where(wanted, version, run.later.versions))


def run_name_and_epoch(checkpointer: Checkpointer) -> tuple[str, int]:
    """Returns a name for the run that no copy of its store shares, and a number that rises at each start."""
    run = run_of(checkpointer)
    return keys.tag_of(f"{run.store.location}:{run.ids.own[0]}"), run.log.epoch


def start_over(checkpointer: Checkpointer, version: int, identity: object) -> None:
    """Drops the lost steps and the later calls, and begins a new step log at `version`.

    An adapter calls this when the trainer's weights are not those of the store's checkpoint. The adapter must
    save next, or new tokens would roll forward from the other weights' checkpoint. This also permits a save
    to a store that was not restored.
    """
    run = run_of(checkpointer)
    run.catch_up.end("the trainer has started from other weights")
    run.catch_up.begin(RestartLog(StepLog(parts_of(identity))), version)
    run.later = ReceiptTable()
    run.has_begun = True


def keep_later_calls(checkpointer: Checkpointer) -> None:
    """Makes `restore` keep the calls that began after the save, even if the job's identity has changed.

    An adapter calls this if it compares each call's prompt and settings itself, and computes rewards anew.
    """
    run_of(checkpointer).checks_own_inputs = True


def keep_earlier_logs(checkpointer: Checkpointer) -> None:
    """Keeps the step logs of older checkpoints too, so that a restart can catch up from one of them.

    An adapter that uses `report_step` calls this if the trainer's own save may not finish.
    """
    run_of(checkpointer).keeps_earlier_logs = True
