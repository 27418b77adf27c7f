"""The one garbage collector. A save, the `gc` command and `sweep` differ only in what they know.

Invariant: a file is garbage only if nobody needs it now or can come to need it. So a judgement stays
right however late it is carried out, and beside any later work:

- A later writer starts from the newest checkpoint, and all its own files carry a later epoch.
- The same writer's later state files and batches have higher sequence numbers than the judgement covers.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Forward, Manifest
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import map_ahead
from rl_checkpoint.sinks.base import FolderSink, Sink, abilities_of, reaching
from rl_checkpoint.store import sharing, state
from rl_checkpoint.store.layout import Store, witnessed
from rl_checkpoint.store.manifest_log import number_of
from rl_checkpoint.store.sharing import RunIds

# On a network file system, one thread deletes more slowly than a hundred captures write.
_DELETES_AT_ONCE = 16
_LEAST_PER_DELETE, _MOST_PER_DELETE = 16, 256
_FAILURES_IN_A_ROW = 3


class Needs(NamedTuple):
    """The names of files that must stay."""

    batches: frozenset[str] = frozenset()
    state: frozenset[str] = frozenset()

    @classmethod
    def of(cls, manifest: Manifest) -> "Needs":
        batches = frozenset(manifest.all_calls.keys).union(manifest.forward.steps.batches)
        return cls(batches, frozenset(file.name for file in manifest.state.values()))

    @classmethod
    def union(cls, needs: Iterable["Needs"]) -> "Needs":
        return cls(*(frozenset[str]().union(*names) for names in zip(*needs, strict=True)))


class Target(NamedTuple):
    """A folder or sink to sweep, and the test of a name in it."""

    sink: Sink
    is_garbage: Callable[[str], bool]
    may_hold_pins: bool = False
    is_abandoned: Callable[[str], bool] | None = None
    """The test of an unfinished write's name, if that is another."""


class Pile(NamedTuple):
    """The garbage that was found in a target."""

    sink: Sink
    names: list[str]
    unfinished: list[str]
    """The names that unfinished writes were meant for."""

    def only(self, wanted: Collection[str]) -> "Pile":
        names, unfinished = (
            [name for name in some if name in wanted] for some in (self.names, self.unfinished)
        )
        return Pile(self.sink, names, unfinished)


@dataclass(frozen=True)
class Judgement:
    """What is known to be needed.

    Any other file is garbage once it is *settled*, which means that no later checkpoint can come to name it.
    """

    needs: Needs
    epoch: float = 0
    """Every file of an earlier epoch is settled, because its writer is fenced."""
    marks: Mapping[str, float] = field(default_factory=dict)
    """For each source of this epoch, the sequence number below which its batches are settled."""
    state_mark: int = 0
    """The same for this epoch's state files."""
    newest: int = 0
    """The number of the newest checkpoint."""
    kept: Collection[int] = ()
    spared: Collection[Forward] = ()
    """Of the checkpoints that a restart may roll forward from. It may need any batch that follows one."""

    def targets(self, store: Store, ids: RunIds, outside: Sink | None) -> list[Target]:
        """Manifests come first, so that none is left without its files."""
        targets = [
            Target(FolderSink(store.manifests), self._is_manifest, is_abandoned=self._is_taken),
            Target(FolderSink(store.ids), lambda name: 0 < (witnessed(name) or 0) < self.newest),
            Target(FolderSink(store.state), self._is_state),
            Target(store.batches, lambda name: self.is_batch(name, [*ids.own, *ids.inherited])),
        ]
        if outside is not None:
            pins = [] if sharing.foreign(self.needs.batches, ids) else list(map(sharing.pin_of, ids.own))
            targets.append(Target(outside, lambda name: name in pins or self.is_batch(name, ids.own), True))
        return targets

    def _is_manifest(self, name: str) -> bool:
        # The number before the newest stays, so that a reader whose listing lags still finds the newest.
        number = number_of(name)
        return number is not None and 0 < number < self.newest - 1 and number not in self.kept

    def _is_taken(self, name: str) -> bool:
        return 0 < (number_of(name) or 0) <= self.newest

    def _is_state(self, name: str) -> bool:
        place = None if name in self.needs.state else state.parse_name(name)
        return place is not None and (1, 0) <= place < (self.epoch, self.state_mark)

    def is_batch(self, name: str, run_ids: Collection[str]) -> bool:
        key = None if name in self.needs.batches else keys.parse(name)
        if key is None or key.run not in run_ids:
            return False
        if any(forward.rolls and forward.precedes(key) for forward in self.spared):
            return False
        if key.source in self.marks:
            return key.sequence < self.marks[key.source]
        return key.epoch < self.epoch


def find(target: Target, deadline: Deadline) -> Pile:
    fetcher = Fetcher(target.sink, deadline)
    listing = fetcher.listing()
    names = set(filter(target.is_garbage, listing))
    if names and target.may_hold_pins:
        names -= sharing.pinned(fetcher, listing)
    with reaching("list the sink"):
        unfinished = fetcher.call(abilities_of(target.sink).unfinished)
    return Pile(
        target.sink, sorted(names), sorted(filter(target.is_abandoned or target.is_garbage, unfinished))
    )


def delete(pile: Pile, deadline: Deadline) -> None:
    """Delete all of the pile that can be deleted, and then raise the first error, if there was one."""
    size = min(max(math.ceil(len(pile.names) / _DELETES_AT_ONCE), _LEAST_PER_DELETE), _MOST_PER_DELETE)
    chunks = [pile.names[start : start + size] for start in range(0, len(pile.names), size)]

    def attempt(names: list[str]) -> CheckpointError | None:
        try:
            with reaching("delete from the sink"):
                pile.sink.delete(names)
        except CheckpointError as error:
            return error
        return None

    def delete_chunk(names: list[str]) -> CheckpointError | None:
        error, failures = attempt(names), 0
        for name in names if error and len(names) > 1 else ():  # One key must not keep the others.
            failures = failures + 1 if attempt([name]) else 0
            if failures == _FAILURES_IN_A_ROW:
                break
        return error

    errors = list(filter(None, map_ahead(delete_chunk, chunks, _DELETES_AT_ONCE, deadline)))
    if pile.unfinished:
        with reaching("delete from the sink"):
            discard = abilities_of(pile.sink).discard_unfinished
            Fetcher(pile.sink, deadline).call(lambda: discard(set(pile.unfinished)))
    if errors:
        raise errors[0]


def collect(work: Iterable[Target | Pile], deadline: Deadline) -> list[CheckpointError]:
    """Delete each pile, or each target's garbage, whatever becomes of the others. Returns the errors."""
    errors = []
    for one in work:
        try:
            delete(one if isinstance(one, Pile) else find(one, deadline), deadline)
        except CheckpointError as error:
            errors.append(error)
    return errors
