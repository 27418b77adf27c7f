"""`Checkpointer.recover`: move a dead capture's calls to the survivors."""

from contextlib import ExitStack
from dataclasses import replace

from rl_checkpoint.checkpoint import copy_batches, roll_forward
from rl_checkpoint.checkpoint.handles import Handle
from rl_checkpoint.checkpoint.handover import GroupBy, Handover
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.results import Recovered
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.checkpoint.search import search
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import event, keys
from rl_checkpoint.format.progress import CLOSED
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import Streamed
from rl_checkpoint.runtime.clock import Deadline


def recover(
    run: Run,
    name: str,
    survivors: list[Handle],
    call_ids: list[str],
    group_by: GroupBy,
    deadline: Deadline,
    undo: ExitStack,
) -> Recovered:
    if name not in run.names:
        raise InvalidValueError(f"this Checkpointer has opened no capture named {name!r}")
    handover, incarnations, tag = (
        Handover(run, survivors, deadline, undo),
        run.incarnations,
        keys.tag_of(name),
    )
    handover.check_can_take(call_ids)

    def may_be_dead(one: Incarnation) -> bool:
        return one.tag == tag and one.source not in handover.sources

    if run.copies:  # A sink that is not durable may have died with the worker.
        committed = incarnations.committed.only(set(call_ids))
        copy_batches.copy_in(Fetcher(run.store.batches, deadline), Fetcher(run.sink, deadline), committed)
    # This search comes first, so that the checkpoint gets no late write that the survivors do not.
    streamed = _since_the_checkpoint(run, tag, handover, deadline)
    problems = search(run, may_be_dead, call_ids, survivors, deadline)
    incarnations.check_not_recovered(name, call_ids)
    found = incarnations.last_durable(incarnations.select(may_be_dead), set(call_ids), fall_back=True)
    given = handover.give(found, Freshness(), run.sink, group_by)
    deadline.check_not_cancelled()
    whole = found.only(given.assignment.keys() - given.problems.keys())
    incarnations.recovered(tag, call_ids, handover.sources, whole, undo)
    if streamed:
        _commit_retired(run, streamed)
    handover.note_hosts()
    run.history.add(
        event.RECOVERY, capture=name, calls=len(given.assignment), tokens=int(whole.generated.sum())
    )
    nowhere = [call_id for call_id in call_ids if call_id not in found.rows]
    unsaved = dict.fromkeys(nowhere, f"capture {name!r} had made nothing of it durable")
    return replace(given, problems={**given.problems, **unsaved, **problems})


def _since_the_checkpoint(run: Run, tag: str, handover: Handover, deadline: Deadline) -> Streamed | None:
    """What would roll forward from the captures that may be dead. None if the checkpoint does not roll."""
    if run.checkpoint is None or not run.checkpoint.forward.rolls:
        return None
    return roll_forward.find_since(
        run.checkpoint,
        run.checkpoint.forward.policy_version or 0,
        Fetcher(run.sink, deadline),
        list(handover.held),
        lambda key: key.tag == tag and key.source not in handover.sources,
    )


def _commit_retired(run: Run, streamed: Streamed) -> None:
    """Commit what the retired captures had streamed, and that nothing more of theirs counts."""
    assert run.checkpoint is not None
    retired = run.incarnations.retired()
    manifest = roll_forward.rolled(run.checkpoint, streamed, retired)
    positions = manifest.forward.positions | dict.fromkeys(retired, CLOSED)
    forward = replace(manifest.forward, positions=positions, suspicions=run.incarnations.suspicions())
    run.commit_again(replace(manifest, forward=forward))
