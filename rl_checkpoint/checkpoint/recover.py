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
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import sync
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
    rolling = run.checkpoint if run.checkpoint and run.checkpoint.forward.rolls else None
    # This listing comes before the search, so that a restart gets no late write that the survivors do not.
    listed = _durable_batches(Fetcher(run.sink, deadline), tag) if rolling else []
    problems = search(run, may_be_dead, call_ids, survivors, deadline)
    incarnations.check_not_recovered(name, call_ids)
    found = incarnations.last_durable(incarnations.select(may_be_dead), set(call_ids), fall_back=True)
    given = handover.give(found, Freshness(), run.sink, group_by)
    deadline.check_not_cancelled()
    whole = found.only(given.assignment.keys() - given.problems.keys())
    incarnations.recovered(tag, call_ids, handover.sources, whole, undo)
    if rolling:
        _commit_retired(run, rolling, listed)
    handover.note_hosts()
    run.history.add(
        event.RECOVERY, capture=name, calls=len(given.assignment), tokens=int(whole.generated.sum())
    )
    nowhere = [call_id for call_id in call_ids if call_id not in found.rows]
    unsaved = dict.fromkeys(nowhere, f"capture {name!r} had made nothing of it durable")
    return replace(given, problems={**given.problems, **unsaved, **problems})


def _durable_batches(fetcher: Fetcher, tag: str) -> list[keys.Key]:
    """The batches of the captures of one name."""
    listed = [key for key in map(keys.parse, fetcher.listing()) if key and key.tag == tag]
    if listed:
        sync(fetcher)
    return listed


def _commit_retired(run: Run, checkpoint: Manifest, listed: list[keys.Key]) -> None:
    """Commit which batches of the retired captures roll forward, and that nothing more of theirs counts."""
    forward = roll_forward.retiring(checkpoint.forward, run.incarnations.retired(), listed)
    run.commit_again(replace(checkpoint, forward=replace(forward, suspicions=run.incarnations.suspicions())))
