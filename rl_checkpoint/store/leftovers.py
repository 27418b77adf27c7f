"""Finds the garbage that a dead job has left in a store, for the `gc` command.

The command must not disturb a job that is running, so it does not open the store for writing, and can only
judge by the files. A writer's first act is to write an *opening*, a numbered file among the manifests.

If there is an opening above the newest checkpoint, no earlier writer can commit any more, and the new writer
starts from what that checkpoint keeps. So all other files of earlier writers are garbage, except for the
batches that a restore may roll forward or catch up with.

Without such an opening, the last writer may still be alive. It may have a save under way, or hold calls that
its last save left out, in batches of any age. No file shows that, so nothing is judged to be garbage.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.store import garbage
from rl_checkpoint.store.garbage import GarbageCriteria, GarbageFiles, NeededFiles
from rl_checkpoint.store.reader import KeptSteps, ReplacedError, StoreReader
from rl_checkpoint.store.sharing import RunIds

_WRITER_MAY_LIVE = (
    "the last writer may be alive, and may need them. Its next save, or that of the next job, deletes "
    "those that it does not. If no job is running, open a Checkpointer on the store, close it, and run "
    "gc again"
)


class LeftoverFiles(NamedTuple):
    """The files that no kept checkpoint needs."""

    garbage: list[GarbageFiles]
    """The files that are safe to delete."""
    unjudged: list[GarbageFiles]
    """The files that a live writer, or a step whose manifest is damaged, may need."""
    why: str
    """Why those files could not be judged, for the user."""
    unseen_sink: bool
    """Whether some tokens lie in a sink outside the store that the user did not name."""


def find_leftovers(reader: StoreReader) -> LeftoverFiles:
    """Sorts a store's unneeded files into garbage and files that cannot be judged. It deletes nothing.

    Raises:
        DamagedError: The newest manifest is damaged. Only that manifest says which checkpoints are kept.
    """
    return reader.retrying(lambda kept: _find(reader, kept))


def _find(reader: StoreReader, kept: KeptSteps) -> LeftoverFiles:
    if kept.error:
        raise DamagedError(f"{kept.error}. Without it nothing can be judged, and nothing was deleted")
    newest = max(kept.steps.values(), default=0)
    top = max(reader.log.numbers(), default=0)
    manifests = []
    why = _WRITER_MAY_LIVE
    can_judge = top > newest
    for step in kept.steps:
        try:
            manifests.append(reader.manifest(kept, step))
        except DamagedError as error:
            why = f"{error}, so what it needs is not known. The next save drops that step, and sweeps"
            can_judge = False
    # The numbers above `newest` were all openings only if that is still the newest checkpoint.
    if reader.steps() != kept.steps or top < newest:
        raise ReplacedError
    # A restart may roll forward from the newest step, and from the earlier ones whose step logs it keeps.
    logged = [kept.newest.step, *kept.newest.forward.steps.earlier] if kept.newest else []
    criteria = GarbageCriteria(
        NeededFiles.union(map(NeededFiles.of, manifests)),
        top,
        newest=newest,
        kept=set(kept.steps.values()),
        spared=[manifest.forward for manifest in manifests if manifest.step in logged],
    )
    ids = RunIds.of(reader.store)
    found = []
    unjudged = []
    # Each folder is listed once, with criteria that ignore epochs. The strict criteria then split the result.
    for certain, any_epoch in zip(
        criteria.targets(reader.store, ids, reader.outside),
        replace(criteria, epoch=math.inf).targets(reader.store, ids, reader.outside),
        strict=True,
    ):
        candidates = garbage.find(any_epoch, reader.deadline)
        deletable = {
            *filter(certain.is_garbage, candidates.names),
            *filter(certain.is_abandoned or certain.is_garbage, candidates.unfinished),
        }
        if not can_judge:
            deletable.clear()
        found.append(candidates.only(deletable))
        unjudged.append(candidates.only({*candidates.names, *candidates.unfinished} - deletable))
    unseen_sink = reader.outside is None and any(manifest.external for manifest in manifests)
    return LeftoverFiles(found, unjudged, why, unseen_sink)
