"""What a dead job has left behind, as far as that can be judged from outside and without taking an epoch.

An opening above the newest checkpoint has fenced every earlier writer, and its own writer starts from
what that checkpoint keeps. So all else of earlier epochs is garbage, but for the batches that a restore
may roll forward or catch up with.

Without such an opening the last writer may be alive. It may then have a save under way, or hold calls
that `calls=` left out, in batches of any epoch. No file tells, so nothing is judged.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.store import garbage
from rl_checkpoint.store.garbage import Judgement, Needs, Pile
from rl_checkpoint.store.reader import Kept, Reader, ReplacedError
from rl_checkpoint.store.sharing import RunIds

_WRITER_MAY_LIVE = (
    "the last writer may be alive, and may need them. Its next save, or that of the next job, deletes "
    "those that it does not. If no job is running, open a Checkpointer on the store, close it, and run "
    "gc again"
)


class Leftovers(NamedTuple):
    """The files that no kept checkpoint needs."""

    garbage: list[Pile]
    unjudged: list[Pile]
    """Those that something else may need."""
    why: str
    unseen_sink: bool
    """Whether tokens lie in a sink that was not given."""


def find_leftovers(reader: Reader) -> Leftovers:
    """Raises `DamagedError` if the newest manifest is damaged, since it alone says what is kept."""
    return reader.retrying(lambda kept: _find(reader, kept))


def _find(reader: Reader, kept: Kept) -> Leftovers:
    if kept.error:
        raise DamagedError(f"{kept.error}. Without it nothing can be judged, and nothing was deleted")
    newest, top = max(kept.steps.values(), default=0), max(reader.log.numbers(), default=0)
    manifests, why, can_judge = [], _WRITER_MAY_LIVE, top > newest
    for step in kept.steps:
        try:
            manifests.append(reader.manifest(kept, step))
        except DamagedError as error:
            why = f"{error}, so what it needs is not known. The next save drops that step, and sweeps"
            can_judge = False
    # Only if the newest checkpoint is still the same were all the numbers above it openings.
    if reader.steps() != kept.steps or top < newest:
        raise ReplacedError
    logged = [kept.newest.step, *kept.newest.forward.steps.earlier] if kept.newest else []
    settled = Judgement(
        Needs.union(map(Needs.of, manifests)),
        top,
        newest=newest,
        kept=set(kept.steps.values()),
        spared=[manifest.forward for manifest in manifests if manifest.step in logged],
    )
    ids, found, unjudged = RunIds.of(reader.store), [], []
    for sure, any_epoch in zip(
        settled.targets(reader.store, ids, reader.outside),
        replace(settled, epoch=math.inf).targets(reader.store, ids, reader.outside),
        strict=True,
    ):
        pile = garbage.find(any_epoch, reader.deadline)
        gone = {
            *filter(sure.is_garbage, pile.names),
            *filter(sure.is_abandoned or sure.is_garbage, pile.unfinished),
        }
        gone = gone if can_judge else set()
        found.append(pile.only(gone))
        unjudged.append(pile.only({*pile.names, *pile.unfinished} - gone))
    unseen_sink = reader.outside is None and any(manifest.external for manifest in manifests)
    return Leftovers(found, unjudged, why, unseen_sink)
