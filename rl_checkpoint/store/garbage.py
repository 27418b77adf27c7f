"""The garbage collector, which deletes the files that no kept checkpoint needs.

A save, the `gc` command and the public `sweep` all use it. They differ only in what they know, which each
puts into a `GarbageCriteria`. An *epoch* is one writer's time with the store, and a *source* is one opening
of one capture. Both are part of each batch's key.

Invariant: a file is garbage only if nobody needs it now, and nobody can come to need it. So the criteria stay
right however late they are applied, and whatever is written meanwhile:

- A later writer starts from the newest checkpoint, and all its own files carry a later epoch.
- The same writer's later state files and batches have higher sequence numbers than the criteria cover.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_checkpoint.errors import CheckpointError, InvalidTypeError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import ForwardState, Manifest
from rl_checkpoint.format.receipt import Receipt, table_of
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import map_ahead
from rl_checkpoint.sinks.base import FolderSink, Sink, abilities_of, as_storage_error, checked_sink
from rl_checkpoint.store import sharing, state
from rl_checkpoint.store.layout import Store, witnessed
from rl_checkpoint.store.manifest_log import number_of
from rl_checkpoint.store.sharing import RunIds

# Deletes run in parallel, since on a network file system one thread deletes more slowly than a hundred
# captures write.
_DELETES_AT_ONCE = 16
_LEAST_PER_DELETE = 16
_MOST_PER_DELETE = 256
_FAILURES_IN_A_ROW = 3


class NeededFiles(NamedTuple):
    """The names of the batches and state files that must not be deleted."""

    batches: frozenset[str] = frozenset()
    state: frozenset[str] = frozenset()

    @classmethod
    def of(cls, manifest: Manifest) -> "NeededFiles":
        """Returns the files that a checkpoint needs."""
        batches = frozenset(manifest.all_calls.keys).union(manifest.forward.steps.batches)
        return cls(batches, frozenset(file.name for file in manifest.state.values()))

    @classmethod
    def union(cls, needs: Iterable["NeededFiles"]) -> "NeededFiles":
        """Returns the files that any of these needs."""
        return cls(*(frozenset[str]().union(*names) for names in zip(*needs, strict=True)))


class SweepTarget(NamedTuple):
    """A folder or sink to collect garbage in, and the test that tells which of its names are garbage."""

    sink: Sink
    is_garbage: Callable[[str], bool]
    may_hold_pins: bool = False
    """Whether a copy of the store may have pinned batches here (see `sharing.py`)."""
    is_abandoned: Callable[[str], bool] | None = None
    """The test for the name of an unfinished write, if it differs from `is_garbage`."""


class GarbageFiles(NamedTuple):
    """The garbage that was found in one folder or sink."""

    sink: Sink
    names: list[str]
    unfinished: list[str]
    """The names of files whose writes were begun and never finished."""

    def only(self, wanted: Collection[str]) -> "GarbageFiles":
        """Returns the part that has these names."""
        names = [name for name in self.names if name in wanted]
        unfinished = [name for name in self.unfinished if name in wanted]
        return GarbageFiles(self.sink, names, unfinished)


@dataclass(frozen=True)
class GarbageCriteria:
    """Decides which files are garbage.

    A file is garbage if it is not in `needs` and is *settled*, which means that no later checkpoint can come
    to name it.
    """

    needs: NeededFiles
    epoch: float = 0
    """Every file of an earlier epoch is settled, because its writer can no longer commit."""
    marks: Mapping[str, float] = field(default_factory=dict)
    """For each source of this epoch, the sequence number below which its batches are settled."""
    state_mark: int = 0
    """This epoch's state files with a lower sequence number than this are settled."""
    newest: int = 0
    """The manifest number of the newest checkpoint."""
    kept: Collection[int] = ()
    """The manifest numbers of all kept checkpoints."""
    spared: Collection[ForwardState] = ()
    """The checkpoints that a restart may roll forward from. Any batch that follows one of them stays."""

    def targets(self, store: Store, ids: RunIds, outside: Sink | None) -> list[SweepTarget]:
        """Returns each folder of the store, and the sink `outside` it if there is one, with its test.

        Manifests come first, so that an interrupted sweep leaves no manifest without its files.
        """
        targets = [
            SweepTarget(
                FolderSink(store.manifests), self._is_old_manifest, is_abandoned=self._is_number_taken
            ),
            SweepTarget(FolderSink(store.ids), lambda name: 0 < (witnessed(name) or 0) < self.newest),
            SweepTarget(FolderSink(store.state), self._is_unused_state),
            SweepTarget(store.batches, lambda name: self.is_unused_batch(name, [*ids.own, *ids.inherited])),
        ]
        if outside is not None:
            # This store's pins are garbage once it needs no batch of the store that it was copied from.
            pins = [] if sharing.foreign(self.needs.batches, ids) else list(map(sharing.pin_of, ids.own))

            def is_garbage(name: str) -> bool:
                return name in pins or self.is_unused_batch(name, ids.own)

            targets.append(SweepTarget(outside, is_garbage, may_hold_pins=True))
        return targets

    def _is_old_manifest(self, name: str) -> bool:
        # The number before the newest stays, so that a reader whose listing lags still finds the newest.
        number = number_of(name)
        return number is not None and 0 < number < self.newest - 1 and number not in self.kept

    def _is_number_taken(self, name: str) -> bool:
        return 0 < (number_of(name) or 0) <= self.newest

    def _is_unused_state(self, name: str) -> bool:
        position = None if name in self.needs.state else state.parse_name(name)
        return position is not None and (1, 0) <= position < (self.epoch, self.state_mark)

    def is_unused_batch(self, name: str, run_ids: Collection[str]) -> bool:
        """Returns whether this is the key of a batch of one of these runs, and that batch is garbage."""
        key = None if name in self.needs.batches else keys.parse(name)
        if key is None or key.run not in run_ids:
            return False
        if any(forward.rolls and forward.precedes(key) for forward in self.spared):
            return False
        if key.source in self.marks:
            return key.sequence < self.marks[key.source]
        return key.epoch < self.epoch


def find(target: SweepTarget, deadline: Deadline) -> GarbageFiles:
    """Lists a target, and returns its garbage without deleting any."""
    fetcher = Fetcher(target.sink, deadline)
    listing = fetcher.listing()
    names = set(filter(target.is_garbage, listing))
    if names and target.may_hold_pins:
        names -= sharing.pinned(fetcher, listing)
    with as_storage_error("list the sink"):
        unfinished = fetcher.call(abilities_of(target.sink).unfinished)
    return GarbageFiles(
        target.sink, sorted(names), sorted(filter(target.is_abandoned or target.is_garbage, unfinished))
    )


def delete(found: GarbageFiles, deadline: Deadline) -> None:
    """Deletes all of the garbage that can be deleted, and then raises the first error, if there was one."""
    size = min(max(math.ceil(len(found.names) / _DELETES_AT_ONCE), _LEAST_PER_DELETE), _MOST_PER_DELETE)
    chunks = [found.names[start : start + size] for start in range(0, len(found.names), size)]

    def attempt(names: list[str]) -> CheckpointError | None:
        try:
            with as_storage_error("delete from the sink"):
                found.sink.delete(names)
        except CheckpointError as error:
            return error
        return None

    def delete_chunk(names: list[str]) -> CheckpointError | None:
        error = attempt(names)
        if error and len(names) > 1:
            # Try the names one by one, so that one that cannot be deleted does not keep the others.
            failures = 0
            for name in names:
                failures = failures + 1 if attempt([name]) else 0
                if failures == _FAILURES_IN_A_ROW:
                    break
        return error

    errors = list(filter(None, map_ahead(delete_chunk, chunks, _DELETES_AT_ONCE, deadline)))
    if found.unfinished:
        with as_storage_error("delete from the sink"):
            discard = abilities_of(found.sink).discard_unfinished
            Fetcher(found.sink, deadline).call(lambda: discard(set(found.unfinished)))
    if errors:
        raise errors[0]


def collect(work: Iterable[SweepTarget | GarbageFiles], deadline: Deadline) -> list[CheckpointError]:
    """Deletes each item's garbage, finding it first for a target. Errors are returned, and stop nothing."""
    errors = []
    for item in work:
        try:
            delete(item if isinstance(item, GarbageFiles) else find(item, deadline), deadline)
        except CheckpointError as error:
            errors.append(error)
    return errors


def sweep(sink: Sink, keep: Iterable[Receipt], *, others: bool = False, dry_run: bool = False) -> list[str]:
    """Deletes the batches that none of the given receipts needs, from a sink that has no `Checkpointer`.

    Captures may go on writing meanwhile, provided that `keep` has a receipt from each of them that was cut
    after its last `resume`. A `Checkpointer`'s batches are never touched, since it deletes its own.

    Args:
        sink: The sink that the captures wrote to.
        keep: The receipts that must stay restorable.
        others: Whether to also delete what was written by captures that have no receipt in `keep`. Set it
            only if all of those are gone.
        dry_run: Whether to only find the batches, and delete none.

    Returns:
        The keys of the batches that were deleted, or with `dry_run` would be.

    Raises:
        StorageError: The sink cannot be listed, or a batch cannot be deleted.
        TypeError: `sink` is not a sink, or `keep` is not a collection of receipts.
    """
    receipts = list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(isinstance(receipt, Receipt) for receipt in receipts):
        raise InvalidTypeError("keep must be a list of Receipts")
    # With this order, the newest receipt of each capture says which of its batches are settled.
    tables = sorted(map(table_of, receipts), key=lambda table: table.mark)
    criteria = GarbageCriteria(
        NeededFiles(frozenset(key for table in tables for key in table.keys)),
        epoch=math.inf if others else 0,
        marks={table.source: table.mark for table in tables},
    )
    target = SweepTarget(checked_sink(sink), lambda name: criteria.is_unused_batch(name, [keys.NO_RUN]))
    no_limit = Deadline(Clock())
    found = find(target, no_limit)
    if not dry_run:
        delete(found, no_limit)
    return found.names
