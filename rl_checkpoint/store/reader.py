"""Reading a store's checkpoints, perhaps beside a running job. Restores and the commands both use this.

Invariant: it creates nothing and takes no epoch. What a checkpoint lacks counts as damage only if the
checkpoint is still kept afterwards, since a job sweeps only what it has stopped keeping. Otherwise the
read starts again.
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
from rl_checkpoint.read.damage import DamagedFileError
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import map_at_once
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
    """A running job has replaced what was being read. `Reader.retrying` then starts again."""


class Options(NamedTuple):
    """How the user chooses a step and names an outside sink, for error messages."""

    step: str = "restore(step=...)"
    sink: str = "sink="


class Kept(NamedTuple):
    """The checkpoints of a store, as of one moment."""

    steps: dict[int, int]
    """Step to manifest number, oldest first."""
    newest: Manifest | None
    error: DamagedFileError | None
    """What is wrong with the newest manifest. `steps` then has those whose files are all still there."""


class Reader:
    """One operation's view of a store. `outside` is the sink that the user gave, if any."""

    def __init__(
        self,
        store: Store,
        log: ManifestLog,
        outside: Sink | None,
        deadline: Deadline,
        options: Options | None = None,
    ) -> None:
        self.store, self.log, self.outside, self.deadline = store, log, outside, deadline
        self._options = options or Options()

    def retrying(self, read: Callable[[Kept], T]) -> T:
        """Call `read` with what is kept, and again whenever it raises `ReplacedError`."""
        for _ in range(_MAX_TRIES):
            with suppress(ReplacedError):
                return read(self._kept())
        raise StorageError(
            f"a running job replaces the checkpoints in {self.store.location} faster than they can be read: "
            "read an older step"
        )

    def _kept(self) -> Kept:
        numbers = self.log.numbers()
        try:
            newest = self.log.newest()
        except DamagedFileError as error:
            if self.log.numbers() != numbers:
                raise ReplacedError from None
            return Kept(self._survivors(), None, error)
        return Kept(newest.steps if newest else {}, newest, None)

    def steps(self) -> dict[int, int]:
        return self.retrying(lambda kept: kept.steps)

    def check_still_kept(self, number: int) -> None:
        """Call it before reporting that a checkpoint lacks something."""
        if number not in self.steps().values():
            raise ReplacedError

    def is_newest(self, manifest: Manifest) -> bool:
        return self.retrying(lambda kept: kept.newest is not None and kept.newest.number == manifest.number)

    def manifest(self, kept: Kept, step: int) -> Manifest:
        number = kept.steps[step]
        return kept.newest if kept.newest and kept.newest.number == number else self.log.read(number)

    def chosen(self, kept: Kept, step: int | None) -> list[int]:
        """That step, or all that are kept."""
        if step is None:
            return list(kept.steps)
        if step not in kept.steps:
            cause = f" ({kept.error})" if kept.error else ""
            kind = DamagedError if kept.error else InvalidValueError
            raise kind(f"step {step} cannot be restored{cause}. {self._offer(list(kept.steps))}")
        return [step]

    def read_step(self, step: int | None, read: Callable[[Manifest], T]) -> T | None:
        """Call `read` with a step's manifest, or the newest. None means that nothing was ever saved."""

        def attempt(kept: Kept) -> T | None:
            if kept.error and step is None:
                raise self._explained(kept.error, kept)
            if not (steps := self.chosen(kept, step)):
                return None
            try:
                return read(self.manifest(kept, steps[-1]))
            except DamagedError as error:
                self.check_still_kept(kept.steps[steps[-1]])
                if isinstance(error, DamagedFileError):
                    raise self._explained(error, kept) from None
                raise

        return self.retrying(attempt)

    def tokens_of(self, manifest: Manifest) -> Fetcher:
        """Reads from wherever the checkpoint's batches lie."""
        return (
            self.sink_of(manifest) if manifest.all_calls.keys else Fetcher(self.store.batches, self.deadline)
        )

    def sink_of(self, manifest: Manifest) -> Fetcher:
        """The same, also for a checkpoint that has no batch: others may have followed it there."""
        if not manifest.external:
            return Fetcher(self.store.batches, self.deadline)
        if self.outside is None:
            raise InvalidValueError(
                f"the tokens of step {manifest.step} lie in a sink outside the store: "
                f"name it with {self._options.sink}"
            )
        return Fetcher(self.outside, self.deadline)

    def checked_tokens_of(self, manifest: Manifest) -> Fetcher:
        """`tokens_of`, but a sink that is mistyped or not mounted raises, and does not pass for damage."""
        fetcher = self.tokens_of(manifest)
        if fetcher.sink is self.outside and _runs_in(manifest.all_calls.keys).isdisjoint(
            _runs_in(fetcher.listing())
        ):
            self.check_still_kept(manifest.number)
            where = abilities_of(fetcher.sink).location
            raise StorageError(f"{where} holds no batch of this run: is it the right sink, and mounted?")
        return fetcher

    def _survivors(self) -> dict[int, int]:
        """The checkpoints whose files are all there. Only the newest manifest can tell which were kept."""
        files, batches = set(self.store.state.names()), set(self.store.batches.keys())
        outside = set(Fetcher(self.outside, self.deadline).listing()) if self.outside is not None else set()
        steps: dict[int, int] = {}
        for manifest in self.log.intact():
            has_state = files.issuperset(file.name for file in manifest.state.values())
            if has_state and (outside if manifest.external else batches).issuperset(manifest.all_calls.keys):
                steps.pop(manifest.step, None)
                steps[manifest.step] = manifest.number
        return steps

    def _explained(self, error: DamagedFileError, kept: Kept) -> DamagedError:
        """The same error, with the steps that still restore."""
        clock, whole = self.deadline.clock, []
        for step, number in self._survivors().items():
            with suppress(DamagedError):
                files = self.log.read(number).state.values()
                if kept.steps.get(step) == number and not any(
                    state.damage_to(self.store.state, file, clock) for file in files
                ):
                    whole.append(step)
        hidden = self.outside is None and any(manifest.external for manifest in self.log.intact())
        note = f" (steps whose tokens lie outside the store show only with {self._options.sink})"
        return DamagedError(f"{error}{note if hidden else ''}. {self._offer(whole)}")

    def _offer(self, steps: list[int]) -> str:
        if not steps:
            return "No step can still be restored"
        return f"Steps that can still be restored, with {self._options.step}: {', '.join(map(str, steps))}"


def open_reader(location: str, sink: str | None = None) -> Reader:
    """A reader for a command, given its STORE and its --sink."""
    try:
        store = Store(location)
    except InvalidValueError as error:
        raise NoStoreError(str(error)) from None
    if not store.root.durable or not store.root.exists():
        raise NoStoreError(f"there is no store at {store.location}")
    log = ManifestLog(store, clock := Clock())
    try:  # One that has lost its manifests is still a store, and a damaged one.
        is_store = bool(log.numbers() or store.was_opened() or _runs_in(names_in(store.batch_folder)))
    except StorageError as error:
        if error.errno not in (errno.ENOTDIR, errno.EISDIR):
            raise
        is_store = False
    if not is_store:
        raise NoStoreError(f"{store.location} is no store: {_why_no_store(store.root)}")
    store.take_removed_folders_for_empty()
    folder = None if sink is None else open_folder(sink)
    if folder is not None and not folder.exists():
        raise StorageError(f"there is no sink at {folder.location}")
    outside = None if folder is None else FolderSink(folder)
    return Reader(store, log, outside, Deadline(clock, DEFAULT_TIMEOUT), Options("--step", "--sink"))


def _why_no_store(root: Folder) -> str:
    """Names the stores up to two folders down, since a trainer's output folder has one for each rank."""
    level, found = [root], []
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
