"""Reads a store's checkpoints for restores and for the commands, even while a job is writing to it.

Invariant: a reader creates nothing, and does not lock the running job out. That job may delete a checkpoint
while it is being read, but only one that it has stopped keeping. So a missing file counts as damage only if
its checkpoint is still kept afterwards. Otherwise the read starts again.
"""

import errno
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import NamedTuple, TypeVar

from rl_checkpoint.config import DEFAULT_TIMEOUT
from rl_checkpoint.errors import CheckpointError, DamagedError, InvalidValueError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.read.fetch import DamagedFileError, Fetcher
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import map_at_once
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.sinks.base import Folder, FolderSink, Sink, abilities_of
from rl_checkpoint.store import state
from rl_checkpoint.store.layout import Store, names_in
from rl_checkpoint.store.manifest_log import ManifestLog

T = TypeVar("T")

_MAX_TRIES = 30
_MAX_FOLDERS_SEARCHED = 256
_MAX_STORES_NAMED = 8


class NoStoreError(CheckpointError):
    """The location can be reached, and holds no store."""


class ReplacedError(Exception):
    """A running job has replaced the checkpoint being read. `StoreReader.retrying` then starts again."""


class OptionNames(NamedTuple):
    """The names by which the user chooses a step and an outside sink, for use in error messages."""

    step: str = "restore(step=...)"
    sink: str = "sink="


class KeptSteps(NamedTuple):
    """The checkpoints that a store keeps at one moment."""

    steps: dict[int, int]
    """The manifest number of each step, oldest first."""
    newest: Manifest | None
    error: DamagedFileError | None
    """What is wrong with the newest manifest. If set, `steps` has the steps whose files are all there."""


class StoreReader:
    """One operation's view of a store. `outside` is the separate sink that the user named, if any."""

    def __init__(
        self,
        store: Store,
        log: ManifestLog,
        outside: Sink | None,
        deadline: Deadline,
        options: OptionNames | None = None,
    ) -> None:
        self.store = store
        self.log = log
        self.outside = outside
        self.deadline = deadline
        self._options = options or OptionNames()

    def retrying(self, read: Callable[[KeptSteps], T]) -> T:
        """Calls `read` with the kept steps, and starts again whenever it raises `ReplacedError`."""
        for _ in range(_MAX_TRIES):
            with suppress(ReplacedError):
                return read(self._read_kept())
        raise StorageError(
            f"a running job replaces the checkpoints in {self.store.location} faster than they can be read: "
            "read an older step"
        )

    def _read_kept(self) -> KeptSteps:
        numbers = self.log.numbers()
        try:
            newest = self.log.newest()
        except DamagedFileError as error:
            if self.log.numbers() != numbers:
                raise ReplacedError from None
            return KeptSteps(self._steps_with_all_files(), None, error)
        return KeptSteps(newest.steps if newest else {}, newest, None)

    def steps(self) -> dict[int, int]:
        """Returns the manifest number of each kept step, oldest first."""
        return self.retrying(lambda kept: kept.steps)

    def check_still_kept(self, number: int) -> None:
        """Raises `ReplacedError` if a checkpoint is no longer kept. Call this before reporting damage."""
        if number not in self.steps().values():
            raise ReplacedError

    def is_newest(self, manifest: Manifest) -> bool:
        """Returns whether this is the store's newest checkpoint at this moment."""
        return self.retrying(lambda kept: kept.newest is not None and kept.newest.number == manifest.number)

    def manifest(self, kept: KeptSteps, step: int) -> Manifest:
        """Returns the manifest of a kept step. Raises `DamagedFileError` if it cannot be read."""
        number = kept.steps[step]
        return kept.newest if kept.newest and kept.newest.number == number else self.log.read(number)

    def chosen(self, kept: KeptSteps, step: int | None) -> list[int]:
        """Returns the given step as a list, or all kept steps for None. Raises if the step is not kept."""
        if step is None:
            return list(kept.steps)
        if step not in kept.steps:
            cause = f" ({kept.error})" if kept.error else ""
            kind = DamagedError if kept.error else InvalidValueError
            raise kind(
                f"step {step} cannot be restored{cause}. {self._describe_restorable(list(kept.steps))}"
            )
        return [step]

    def read_step(self, step: int | None, read: Callable[[Manifest], T]) -> T | None:
        """Returns the result of `read` on a step's manifest, or on the newest if `step` is None.

        It returns None if nothing was ever saved. If a running job replaces the checkpoint meanwhile, `read`
        is called again.

        Raises:
            InvalidValueError: The step is not kept.
            DamagedError: A file that the step needs is damaged. The message lists the steps that still
                restore.
        """

        def attempt(kept: KeptSteps) -> T | None:
            if kept.error and step is None:
                raise self._with_restorable_steps(kept.error, kept)
            if not (steps := self.chosen(kept, step)):
                return None
            try:
                return read(self.manifest(kept, steps[-1]))
            except DamagedError as error:
                self.check_still_kept(kept.steps[steps[-1]])
                if isinstance(error, DamagedFileError):
                    raise self._with_restorable_steps(error, kept) from None
                raise

        return self.retrying(attempt)

    def tokens_of(self, manifest: Manifest) -> Fetcher:
        """Returns a fetcher for the checkpoint's own batches. If it has none, no outside sink is needed."""
        if not manifest.all_calls.keys:
            return Fetcher(self.store.batches, self.deadline)
        return self.sink_of(manifest)

    def sink_of(self, manifest: Manifest) -> Fetcher:
        """Returns a fetcher for the sink that the checkpoint's run wrote to, where later batches lie too.

        Raises `InvalidValueError` if that sink is outside the store and the user did not name it.
        """
        if not manifest.external:
            return Fetcher(self.store.batches, self.deadline)
        if self.outside is None:
            raise InvalidValueError(
                f"the tokens of step {manifest.step} lie in a sink outside the store: "
                f"name it with {self._options.sink}"
            )
        return Fetcher(self.outside, self.deadline)

    def checked_tokens_of(self, manifest: Manifest) -> Fetcher:
        """Like `tokens_of`, but a mistyped or unmounted sink raises `StorageError`, and is not damage."""
        fetcher = self.tokens_of(manifest)
        if fetcher.sink is not self.outside:
            return fetcher
        if _runs_in(manifest.all_calls.keys).isdisjoint(_runs_in(fetcher.listing())):
            self.check_still_kept(manifest.number)
            where = abilities_of(fetcher.sink).location
            raise StorageError(f"{where} holds no batch of this run: is it the right sink, and mounted?")
        return fetcher

    def _steps_with_all_files(self) -> dict[int, int]:
        """Returns the steps whose files all exist. It stands in for the newest manifest's list of steps."""
        files = set(self.store.state.names())
        batches = set(self.store.batches.keys())
        outside = set(Fetcher(self.outside, self.deadline).listing()) if self.outside is not None else set()
        steps: dict[int, int] = {}
        for manifest in self.log.intact():
            has_state = files.issuperset(file.name for file in manifest.state.values())
            if has_state and (outside if manifest.external else batches).issuperset(manifest.all_calls.keys):
                steps.pop(manifest.step, None)
                steps[manifest.step] = manifest.number
        return steps

    def _with_restorable_steps(self, error: DamagedFileError, kept: KeptSteps) -> DamagedError:
        """Returns the same error, with a list of the steps that can still be restored."""
        clock = self.deadline.clock
        whole = []
        for step, number in self._steps_with_all_files().items():
            with suppress(DamagedError):
                files = self.log.read(number).state.values()
                if kept.steps.get(step) == number and not any(
                    state.damage_to(self.store.state, file, clock) for file in files
                ):
                    whole.append(step)
        hidden = self.outside is None and any(manifest.external for manifest in self.log.intact())
        note = f" (steps whose tokens lie outside the store show only with {self._options.sink})"
        return DamagedError(f"{error}{note if hidden else ''}. {self._describe_restorable(whole)}")

    def _describe_restorable(self, steps: list[int]) -> str:
        if not steps:
            return "No step can still be restored"
        return f"Steps that can still be restored, with {self._options.step}: {', '.join(map(str, steps))}"


def open_reader(location: str, sink: str | None = None) -> StoreReader:
    """Opens a reader for a command, given its STORE argument and its --sink option.

    Raises:
        NoStoreError: There is no store at `location`.
        StorageError: The storage is down, or there is no sink at `sink`.
    """
    try:
        store = Store(location)
    except InvalidValueError as error:
        raise NoStoreError(str(error)) from None
    if not store.root.durable or not store.root.exists():
        raise NoStoreError(f"there is no store at {store.location}")
    clock = Clock()
    log = ManifestLog(store, clock)
    try:
        # A store that has lost its manifests is still a store, and is reported as damaged.
        is_store = bool(log.numbers() or store.was_opened() or _runs_in(names_in(store.batch_folder)))
    except StorageError as error:
        if error.errno not in (errno.ENOTDIR, errno.EISDIR):
            raise
        is_store = False
    if not is_store:
        raise NoStoreError(f"{store.location} is no store: {_why_no_store(store.root)}")
    store.treat_removed_folders_as_empty()
    folder = None if sink is None else open_folder(sink)
    if folder is not None and not folder.exists():
        raise StorageError(f"there is no sink at {folder.location}")
    outside = None if folder is None else FolderSink(folder)
    return StoreReader(store, log, outside, Deadline(clock, DEFAULT_TIMEOUT), OptionNames("--step", "--sink"))


def _why_no_store(root: Folder) -> str:
    """Explains why a folder is no store, naming any stores up to two folders below it.

    Users often give a trainer's output folder, which has a store for each rank.
    """
    level = [root]
    found = []
    with suppress(StorageError):
        for _ in range(2):
            level = [folder.child(name) for folder in level for name in sorted(folder.children())]
            level = level[:_MAX_FOLDERS_SEARCHED]
            is_store = map_at_once(lambda folder: folder.child("manifests").exists(), level)
            if found := [folder.location for folder in compress(level, is_store)]:
                break
    if not found:
        return "it has no manifests"
    more = ", and others" if len(found) > _MAX_STORES_NAMED else ""
    return f"name one of those in it: {', '.join(found[:_MAX_STORES_NAMED])}{more}"


def _runs_in(batch_keys: list[str]) -> set[str]:
    return {key.run for key in map(keys.parse, batch_keys) if key} - {keys.NO_RUN}
