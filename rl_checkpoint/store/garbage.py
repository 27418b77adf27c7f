"""Finding garbage from outside the job, without an epoch.

Invariant: a file is garbage only if no writer that can still commit needs it, or can come to. That
stays true for ever, so the deleting may stall for any time.

An opening above the newest checkpoint has fenced every earlier writer, and its own writer starts from
what that checkpoint keeps. All else of earlier epochs is garbage.

Without one, the newest checkpoint's writer may be alive, and knows what no file tells. Its captures may
hold calls that `calls=` left out, in batches of any epoch. Its commit may have raised and landed all the
same, so that it goes on from any manifest that it has not swept. Only state files of earlier epochs that
no manifest names are then beyond its reach.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.checkpoint.retention import Garbage, Needs, garbage_after
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Manifest, is_opening
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.store import state
from rl_checkpoint.store.layout import names_in
from rl_checkpoint.store.manifest_log import name_of, number_of
from rl_checkpoint.store.reader import MAX_OVERTAKINGS, View

_NO_CHECKPOINT = Manifest(0, "", 0, 0.0, {}, {}, False, Table())
_NOTHING = Garbage(lambda number: False, lambda name: False, lambda name: False)
_ALL_EPOCHS = 10**19
_WRITER_MAY_LIVE = (
    "the last writer may be alive, and may need them. Its next save, or that of the next job, deletes "
    "those that it does not. If no job is running, open a Checkpointer on the store, close it, and run "
    "gc again"
)


class Pile(NamedTuple):
    """Files of one folder."""

    folder: Folder
    names: list[str]
    unfinished: list[str]
    """The names that unfinished writes were meant for."""


@dataclass
class Plan:
    garbage: list[Pile] = field(default_factory=list)
    unjudged: list[Pile] = field(default_factory=list)
    """No kept checkpoint is known to need these, and something else may."""
    why: str = _WRITER_MAY_LIVE
    unseen_sink: bool = False
    """Whether tokens lie in a sink that was not given."""

    def delete(self) -> None:
        """Manifests go first, so that none is left without its files."""
        for folder, names, unfinished in self.garbage:
            folder.delete(names)
            if unfinished:
                folder.discard_partial(set(unfinished).__contains__)


def plan(view: View) -> Plan:
    """Raises `DamagedError` if the newest manifest is damaged, since it alone says what is kept."""
    for _ in range(MAX_OVERTAKINGS):
        numbers = view.log.numbers()
        kept = view.kept()
        if kept.damage:
            raise DamagedError(f"{kept.damage}. Without it nothing can be judged, and nothing was deleted")
        newest = kept.newest or _NO_CHECKPOINT
        result, garbage, unkept = _judge(view, newest, numbers)
        # A stalled writer may re-create a swept number. Its manifest is the newest in no steady listing.
        if view.log.numbers() == numbers and newest.number <= max(numbers, default=0):
            result.garbage = _piles(view, garbage)
            result.unjudged = _piles(view, _less(unkept, garbage))
            return result
    raise view.overtaken()


def _judge(view: View, newest: Manifest, numbers: list[int]) -> tuple[Plan, Garbage, Garbage]:
    """A plan without its piles; what is garbage; and what no kept checkpoint needs."""
    result, needs, top = Plan(), [Needs.of(newest)], max(numbers, default=0)
    external, is_known = newest.external, True
    for number in newest.kept.values():
        try:
            manifest = view.log.read(number)
            needs.append(Needs.of(manifest))
            external |= manifest.external
        except DamagedError as error:
            result.why = f"{error}, so what it needs is not known. The next save drops that step, and sweeps"
            is_known = False
    result.unseen_sink = external and view.outside is None
    run_ids = _run_ids(view)
    unkept = garbage_after(newest, needs, run_ids, _ALL_EPOCHS, lambda key, name: True)
    if not is_known:
        return result, _NOTHING, unkept
    if top > newest.number:
        return (
            result,
            garbage_after(newest, needs, run_ids, top - 1, lambda key, name: key.epoch < top),
            unkept,
        )
    return result, _beyond_a_live_writer(view, newest, needs, numbers), unkept


def _beyond_a_live_writer(view: View, newest: Manifest, needs: list[Needs], numbers: list[int]) -> Garbage:
    named = set[str]().union(*(need.state for need in needs))
    epochs = [key.epoch for key in map(keys.parse, newest.table.keys) if key]
    epochs += filter(None, map(state.epoch_of, named))
    for number in set(numbers).difference(newest.steps.values()):
        try:
            data = view.store.manifests.get(name_of(number))
            if is_opening(data, number):
                epochs.append(number)
            else:
                named |= Needs.of(Manifest.from_bytes(data)).state
        except (KeyError, DamagedError):
            return _NOTHING
    least_epoch = max(epochs, default=0)  # The writer's own is this or a later one.
    return _NOTHING._replace(
        state=lambda name: name not in named and 0 < (state.epoch_of(name) or 0) < least_epoch
    )


def _run_ids(view: View) -> list[str]:
    """Without an id, no batch is known to be this run's."""
    return view.store.run_ids() if view.store._ids.exists() else []


def _less(these: Garbage, those: Garbage) -> Garbage:
    return Garbage(
        lambda number: these.manifest(number) and not those.manifest(number),
        lambda name: these.state(name) and not those.state(name),
        lambda name: these.batch(name) and not those.batch(name),
    )


def _piles(view: View, tests: Garbage) -> list[Pile]:
    def is_manifest(name: str) -> bool:
        number = number_of(name)
        return bool(number and tests.manifest(number))

    sinks = {folder.location: folder for folder in (view.batches, view.outside) if folder is not None}
    return [
        _pile(view.store.manifests, is_manifest),
        _pile(view.store.state, tests.state),
        *(_pile(folder, tests.batch) for folder in sinks.values()),
    ]


def _pile(folder: Folder, test: Callable[[str], bool]) -> Pile:
    unfinished: list[str] = []

    def note(name: str) -> bool:
        unfinished.append(name)
        return False  # So nothing is discarded.

    names = names_in(folder)
    folder.discard_partial(note)
    return Pile(folder, sorted(filter(test, names)), sorted(filter(test, unfinished)))
