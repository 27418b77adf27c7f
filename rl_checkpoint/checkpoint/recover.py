"""Implements `Checkpointer.recover`, which moves a dead capture's calls to the surviving captures.

It searches the sink for the newest records of each call, hands the calls over, and retires the dead capture.
If the last checkpoint rolls forward, the retirement is committed too. So a later restart keeps what the
capture had written by now, and ignores whatever it writes afterwards if it was only frozen.
"""

from contextlib import ExitStack
from dataclasses import replace

from rl_checkpoint.checkpoint import roll_forward
from rl_checkpoint.checkpoint.handles import CaptureHandle
from rl_checkpoint.checkpoint.handover import GroupBy, Handover, copy_to_sink
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.results import Recovered
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.checkpoint.search import search
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.streamed_records import sync
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.store import history


def recover(
    run: WritableRun,
    name: str,
    survivors: list[CaptureHandle],
    call_ids: list[str],
    group_by: GroupBy,
    deadline: Deadline,
    undo: ExitStack,
) -> Recovered:
    """Moves `call_ids` from the capture called `name` to the survivors. `undo` gets what reverses it."""
    if name not in run.names:
        raise InvalidValueError(f"this Checkpointer has opened no capture named {name!r}")
    handover = Handover(run, survivors, deadline, undo)
    incarnations = run.incarnations
    tag = keys.tag_of(name)
    handover.check_can_take(call_ids)

    def may_be_dead(incarnation: Incarnation) -> bool:
        return incarnation.tag == tag and incarnation.source not in handover.sources

    if run.copies_batches:  # A sink that is not durable may have died with the worker.
        committed = incarnations.committed.only(set(call_ids))
        copy_to_sink(Fetcher(run.store.batches, deadline), Fetcher(run.sink, deadline), committed)
    rolling = run.checkpoint if run.checkpoint and run.checkpoint.forward.rolls else None
    # The sink is listed before the search, so that a restart gets no late write that the survivors lack.
    listed = _durable_batches(Fetcher(run.sink, deadline), tag) if rolling else []
    problems = search(run, may_be_dead, call_ids, survivors, deadline)
    incarnations.check_not_recovered(name, call_ids)
    found = incarnations.last_durable(incarnations.select(may_be_dead), set(call_ids), fall_back=True)
    recovered = handover.distribute(found, Freshness(), run.sink, group_by)
    deadline.check_not_cancelled()
    intact = found.only(recovered.assignment.keys() - recovered.problems.keys())
    incarnations.recovered(tag, call_ids, handover.sources, intact, undo)
    if rolling:
        _commit_retired(run, rolling, listed)
    handover.note_hosts()
    run.history.add(
        history.RECOVERY, capture=name, calls=len(recovered.assignment), tokens=int(intact.generated.sum())
    )
    not_found = [call_id for call_id in call_ids if call_id not in found.rows]
    unsaved = dict.fromkeys(not_found, f"capture {name!r} had made nothing of it durable")
    return replace(recovered, problems={**recovered.problems, **unsaved, **problems})


def _durable_batches(fetcher: Fetcher, tag: str) -> list[keys.Key]:
    """Lists the batches of all captures with this tag, and syncs them, in case their writer died first."""
    listed = [key for key in map(keys.parse, fetcher.listing()) if key and key.tag == tag]
    if listed:
        sync(fetcher)
    return listed


def _commit_retired(run: WritableRun, checkpoint: Manifest, listed: list[keys.Key]) -> None:
    """Commits which batches of the retired captures roll forward. Any that they write later are ignored."""
    forward = roll_forward.with_retirement(checkpoint.forward, run.incarnations.retired(), listed)
    run.commit_again(replace(checkpoint, forward=replace(forward, suspicions=run.incarnations.suspicions())))
