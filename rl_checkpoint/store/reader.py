"""A store as an onlooker sees it, perhaps beside a running job.

Invariant: it creates nothing and takes no epoch. What a checkpoint lacks counts as damage only if the
checkpoint is still kept afterwards, since a job sweeps only what it has stopped keeping.
"""

import errno
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from rl_checkpoint.errors import CheckpointError, DamagedError, InvalidValueError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.sinks.base import Folder, FolderSink
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.sinks.memory import MemoryFolder
from rl_checkpoint.store.history import History
from rl_checkpoint.store.layout import Store, names_in
from rl_checkpoint.store.manifest_log import Log

T = TypeVar("T")

MAX_OVERTAKINGS = 30
"""How often a reader starts again because a running job has swept what it was reading."""


class NoStoreError(CheckpointError):
    """The location could be asked, and holds no store."""


class Kept(NamedTuple):
    steps: dict[int, int]
    """Step to manifest number, oldest first."""
    newest: Manifest | None
    damage: str | None
    """What is wrong with the newest manifest. `steps` then has those whose files are all still there."""


class View:
    def __init__(self, location: str, sink: str | None = None) -> None:
        self.clock = Clock()
        try:
            root = open_folder(location)
        except InvalidValueError as error:
            raise NoStoreError(str(error)) from None
        if isinstance(root, MemoryFolder) or not root.exists():
            raise NoStoreError(f"there is no store at {root.location}")
        self.store = Store(location, writable=False)
        self.log = Log(self.store, self.clock)
        self.batches = root.child("batches")
        if not self._is_store():
            raise NoStoreError(f"{root.location} is no store: it has no manifests")
        self.store.state = _empty_if_removed(root, "state")
        self.batches = _empty_if_removed(root, "batches")
        self.store.batches = FolderSink(self.batches)
        self.outside = None if sink is None else open_folder(sink)
        if self.outside is not None and not self.outside.exists():
            raise StorageError(f"there is no sink at {self.outside.location}")

    def _is_store(self) -> bool:
        """One that has lost its manifests is a damaged store."""
        try:
            return bool(self.log.numbers() or self.store.was_opened() or _runs_in(self.batches))
        except StorageError as error:
            if error.errno not in (errno.ENOTDIR, errno.EISDIR):
                raise
            return False

    def kept(self) -> Kept:
        for _ in range(MAX_OVERTAKINGS):
            numbers = self.log.numbers()
            try:
                newest = self.log.newest()
            except DamagedError as error:
                if self.log.numbers() == numbers:
                    return self._survivors(str(error))
            else:
                return Kept(newest.steps if newest else {}, newest, None)
        raise self.overtaken()

    def _survivors(self, damage: str) -> Kept:
        if self.outside is None and any(manifest.external for manifest in self.log.intact()):
            damage += " (steps whose tokens lie outside the store show only with --sink)"
        history = History(self.store, self.log, FolderSink(self.outside or self.batches), self.clock)
        return Kept(history.steps(), None, damage)

    def is_kept(self, number: int) -> bool:
        return number in self.kept().steps.values()

    def manifest(self, kept: Kept, step: int) -> Manifest:
        number = kept.steps[step]
        return kept.newest if kept.newest and kept.newest.number == number else self.log.read(number)

    def chosen(self, kept: Kept, step: int | None) -> list[int]:
        """That step, or all that are kept."""
        if step is None:
            return list(kept.steps)
        if step in kept.steps:
            return [step]
        if kept.damage:
            raise DamagedError(f"{kept.damage}. {_offer(kept)}")
        raise InvalidValueError(f"step {step} is not kept in {self.store.location}. {_offer(kept)}")

    def reading(self, step: int | None, read: Callable[[Manifest], T]) -> T:
        """Read a step, or the newest. If `read` finds damage where a job has swept, it starts again."""
        for _ in range(MAX_OVERTAKINGS):
            kept = self.kept()
            if kept.damage and step is None:
                raise DamagedError(f"{kept.damage}. {_offer(kept)}")
            if not (steps := self.chosen(kept, step)):
                raise InvalidValueError(f"{self.store.location} has no checkpoint yet")
            try:
                return read(self.manifest(kept, steps[-1]))
            except DamagedError:
                if self.is_kept(kept.steps[steps[-1]]):
                    raise
        raise self.overtaken()

    def overtaken(self) -> StorageError:
        return StorageError(
            f"a running job replaces the checkpoints in {self.store.location} faster than they can be read"
        )

    def tokens_of(self, manifest: Manifest) -> Folder:
        """Where its batches lie. A sink that is mistyped or not mounted must not pass for damage."""
        if not manifest.external or not manifest.table.keys:
            return self.batches
        if self.outside is None:
            raise InvalidValueError(
                f"the tokens of step {manifest.step} lie in a sink outside the store: name it with --sink"
            )
        runs = {key.run for key in map(keys.parse, manifest.table.keys) if key}
        if runs.isdisjoint(_runs_in(self.outside)) and self.is_kept(manifest.number):
            raise StorageError(
                f"{self.outside.location} holds no batch of this run: is it the right sink, and mounted?"
            )
        return self.outside


def _runs_in(folder: Folder) -> set[str]:
    return {key.run for key in map(keys.parse, names_in(folder)) if key} - {keys.NO_RUN}


def _empty_if_removed(root: Folder, name: str) -> Folder:
    """A folder gone from a store has lost its files. A link that leads nowhere may be a lost mount."""
    folder = root.child(name)
    is_plain = isinstance(folder, DirectoryFolder) and folder.location == f"{root.location}/{name}"
    if not is_plain or folder.exists():
        return folder
    empty = MemoryFolder()
    empty.location = folder.location
    return empty


def _offer(kept: Kept) -> str:
    return f"Steps for --step: {', '.join(map(str, kept.steps)) or 'none'}"
