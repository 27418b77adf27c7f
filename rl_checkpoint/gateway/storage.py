"""The gateway's store: its own state, and saves that never hold up the serving for long."""

import asyncio
import dataclasses
import errno
import logging
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import Checkpointer, Prefix, Saved, config
from rl_checkpoint.checkpoint.checkpointer import add_to_history, run_of, use_as_cache
from rl_checkpoint.checkpoint.lost_steps import METRICS
from rl_checkpoint.errors import (
    DamagedError,
    FormatVersionError,
    InvalidValueError,
    SaveError,
    StorageError,
)
from rl_checkpoint.format.event import CATCH_UP
from rl_checkpoint.gateway.archive import LAYOUT, Archive
from rl_checkpoint.gateway.entries import EntryTable, pair_of
from rl_checkpoint.gateway.settings import Settings
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.jobs.saver import Saver
from rl_checkpoint.runtime.pool import spawn_future
from rl_checkpoint.site.profile import load_profile
from rl_checkpoint.store import state
from rl_checkpoint.store.reader import Kept, NoStoreError, Reader, open_reader
from rl_checkpoint.weights.versions import Versions

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("rl_checkpoint")

NAME = "gateway"
"""The entry of a checkpoint's state that is the gateway's. In layout 1 it was the id of a call."""
_ENTRIES = (NAME, "gateway_copy")
"""Each is a file. Without its state the gateway can use no call, so that is stored twice."""
_TRIES = 3
"""A save fails if it meets a call on two replicas, or a weight update. Neither lasts."""
_NO_SEEDS = np.zeros(0, np.uint64)
_UNKNOWN = "the store is damaged, and no longer says which weights the servers should hold"


class State(NamedTuple):
    """What the gateway stores beside its calls."""

    salt: bytes
    """The store's secret for its hashes, since credentials go into them."""
    start: int
    """How often a gateway has started on this store before."""
    weights: Mapping[str, Any] | None
    """What `Tracker.to_stored` gave."""
    steps: Mapping[str, Any] | None = None
    """What `Steps.to_stored` gave."""


class Stored(NamedTuple):
    """All of the gateway's entry in a checkpoint."""

    state: State
    lent_seeds: NDArray[np.uint64] = _NO_SEEDS
    packs: Mapping[int, bytes] = {}
    """What `Archive.contents` gave."""


class Restored(NamedTuple):
    """What a start finds in the store."""

    state: State
    lent_seeds: NDArray[np.uint64]
    table: EntryTable
    """The calls in packs."""
    holders: Mapping[str, str]
    """The capture that has resumed each call of the last save."""
    later: list[Prefix]
    """The calls that began after that save."""
    has_lost_a_pack: bool
    """Whether unknown calls are missing. They had ended early, so the rest would be too long a sample."""


def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, it lets the process exit while the store hangs."""
    return asyncio.wrap_future(spawn_future(function, *args, **kwargs))


def _read_state(settings: Settings, warn: Callable[[str], None]) -> Stored:
    """The state for this start. It writes nothing, and raises if the start is to be refused."""
    try:
        reader = open_reader(settings.store)
    except NoStoreError:
        return Stored(State(os.urandom(16), 0, None))
    found = reader.retrying(lambda kept: _state_in(reader, kept, settings, warn))
    if settings.replay and found.state.weights and found.state.weights["versions"]["was_updated"]:
        raise InvalidValueError(
            f"--replay needs unchanged weights, but {settings.store} has seen a weight update, or has lost "
            "its record of them: have the trainer say which checkpoint it has restored, or use a new store"
        )
    return found


def _state_in(reader: Reader, kept: Kept, settings: Settings, warn: Callable[[str], None]) -> Stored:
    newest = kept.newest
    manifests = [newest] if newest else reader.log.intact()
    if not manifests:
        if kept.error:  # Nothing says whose store it is.
            raise kept.error
        return Stored(State(os.urandom(16), 0, None))
    if NAME not in manifests[-1].state and NAME not in manifests[-1].table.rows:
        raise InvalidValueError(f"{settings.store} is not a gateway's store: give it one of its own")
    named = [newest.state[name] for name in _ENTRIES if name in newest.state] if newest else []
    for file in named if newest else state.newest_files(reader.store.state, len(_ENTRIES)):
        try:
            stored = state.load(reader.store.state, {NAME: file}, reader.deadline.clock)[NAME]
        except DamagedError as error:
            if newest:
                reader.check_still_kept(newest.number)
            warn(f"a copy of the gateway's state is lost: {error}")
            continue
        if stored["layout"] > LAYOUT:
            raise FormatVersionError(f"a newer release's gateway has written {settings.store}")
        if "salt" not in stored:  # It is a pack, of a save that was never committed.
            continue
        lent = stored["lent_seeds"]
        return Stored(
            State(stored["salt"], stored["start"] + 1, stored["weights"], stored.get("steps")),
            np.array([pair_of(*pair) for pair in lent], np.uint64) if stored["layout"] < 4 else lent,
            stored.get("packs", {}),
        )
    if newest and not newest.state and (found := _state_of_layout_1(settings.store)):
        return Stored(found)
    warn(f"{_UNKNOWN}. Its calls are dropped")
    last_version = manifests[-1].forward.policy_version or 0
    # Version 0 comes before any update, and with --replay the user says that there has been none.
    may_be_updated = not settings.replay and not (newest and last_version == 0)
    version = last_version + 1
    versions = Versions(version, {version: 0}, was_updated=may_be_updated)
    server = {"version": version, "base_version": 0, "problem": _UNKNOWN if may_be_updated else None}
    weights = {"versions": versions.to_stored(), "servers": dict.fromkeys(settings.upstreams, server)}
    return Stored(State(os.urandom(16), int.from_bytes(os.urandom(4)) // 2, weights))


def _state_of_layout_1(store: str) -> State | None:
    """None if damage has taken the call back to before the last save's weights."""
    last = Checkpointer(store, read_only=True).restore()
    assert last is not None
    stored = last.prefixes[NAME].metadata if NAME in last.prefixes else {}
    if "weights" not in stored or stored["weights"]["version"] < last.policy_version:
        return None
    # A report rolled forward, but the release of its trained calls did not. It counts if it was saved.
    versions = stored["weights"] | ({} if stored["reports"] == last.step else {"saved": None})
    return State(stored["salt"], stored["start"] + 1, {"versions": versions})


class Storage:
    """Opening it fences any other gateway on the store."""

    def __init__(self, settings: Settings) -> None:
        _read_state(settings, log.debug)  # A start that is refused must not stop whoever is using the store.
        streaming = dataclasses.replace(load_profile(None).config, stream_every=settings.stream_every)
        self._settings = settings
        self.run = Checkpointer(settings.store, keep=1, config=streaming)
        use_as_cache(self.run)
        self.archive = Archive(run_of(self.run).store.state)
        self.saver = Saver(self._save, config.GATEWAY_SAVE_EVERY)
        self.reports = 0
        """How many saves the trainer has reported. It is the step of our own saves."""
        self._is_late = False
        self._unrecovered: set[str] = set()
        """The replicas that have died, and whose calls no live replica has yet."""
        self._recovery_ended = threading.Condition()

    def restore(self, captures: list[object]) -> Restored:
        """Resumes the calls of the last save on the captures. Call it from a thread."""
        stored = _read_state(self._settings, log.warning)
        holders, later = self._restore_calls(captures)
        table, errors = self.archive.load(run_of(self.run).state_files, stored.packs)
        if errors:
            log.warning("the stored calls are dropped, since nothing says which a pack had: %s", errors[0])
        return Restored(stored.state, stored.lent_seeds, table, holders, later, bool(errors))

    def _restore_calls(self, captures: list[object]) -> tuple[Mapping[str, str], list[Prefix]]:
        try:
            last = self.run.restore(captures)
        except DamagedError as error:  # An older manifest may name calls that have been trained on since.
            log.warning("the stored calls are dropped: %s", error)
            return {}, []
        if last is None:
            return {}, []
        if problems := list(last.problems.values()):
            log.warning("up to %d calls are not restored whole: %s", len(problems), problems[0])
        self.reports = last.step
        with suppress(DamagedError):
            return last.assignment, list(last.later.values())
        # It is slower, and skips damaged calls.
        return last.assignment, list(read_later(last.later, last.later).values())

    async def start_saving(
        self, contents: Callable[[], tuple[State, NDArray[np.uint64], list[object]]]
    ) -> None:
        """`contents` is called from other threads.

        It saves twice. The second save warns if the store fails, and leaves the first manifest behind, which
        says whose store this is if the newest is damaged.
        """
        self._contents = contents
        with suppress(SaveError, StorageError):
            await in_thread(self._save)
        self.saver.__enter__().request()

    def _save(self) -> Saved:
        """The state is read before the calls are, so a report never counts before its calls are gone.

        The gateway's own entries are written last, which is how they are found if the manifest is damaged.
        """
        run = run_of(self.run)
        for tries_left in reversed(range(_TRIES)):
            with self._recovery_ended:
                if not self._recovery_ended.wait_for(lambda: not self._unrecovered, config.DEFAULT_TIMEOUT):
                    raise SaveError("the calls of a dead replica have not been recovered yet")
                ours, lent_seeds, captures = self._contents()
            assert ours.weights is not None
            packs, entries = self.archive.contents()
            own = ours._asdict() | {"layout": LAYOUT, "lent_seeds": lent_seeds, "packs": packs}
            entries |= dict.fromkeys(_ENTRIES, own)
            version = ours.weights["versions"]["version"]
            try:
                saved = self.run.save(self.reports, captures, state=entries, policy_version=version)
                break
            except (SaveError, StorageError) as error:
                is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
                if not (tries_left and (is_full or isinstance(error, SaveError))):
                    raise
            if is_full:  # The commit that drops the empty packs needs room, and they may have it.
                run.log.check_fence()
                empty = {name: file for name, file in run.state_files.items() if name not in entries}
                run.store.state.delete(
                    file.name for name, file in empty.items() if not name.endswith("index")
                )
        self.archive.saved(run.state_files)
        self._is_late = False
        return saved

    @property
    def error(self) -> str | None:
        """Why the last save has failed, if it has."""
        return self.saver.error or ("a save is taking long" if self._is_late else None)

    async def save(self, patience: float = config.GATEWAY_SAVE_WAIT, *, is_last: bool = False) -> bool:
        """Whether a save that began after this call has succeeded in time. It goes on if it is late."""
        saving = asyncio.wrap_future(self.saver.stop() if is_last else self.saver.request())
        await asyncio.wait([saving], timeout=patience)
        self._is_late = not saving.done()
        return saving.done() and saving.result()

    def begin_recovery(self, name: str) -> None:
        """Makes saves wait for `end_recovery`, since a checkpoint would lack this replica's calls."""
        with self._recovery_ended:
            self._unrecovered.add(name)

    def end_recovery(self, name: str) -> None:
        """Lets saves go on, unless they wait for another dead replica too."""
        with self._recovery_ended:
            self._unrecovered.discard(name)
            self._recovery_ended.notify_all()

    async def recover(self, name: str, survivors: list[object], call_ids: list[str]) -> Mapping[str, str]:
        """Which survivor has each call now. If it raises a `CheckpointError`, nothing has moved."""
        return (await in_thread(self.run.recover, name, survivors, calls=call_ids)).assignment

    def record_catch_up(self, **fields: object) -> None:
        """It writes in the background, since a save may have the store for long."""
        spawn_future(add_to_history, self.run, CATCH_UP, **fields)

    async def metrics(self, captures: list[object]) -> dict[str, float]:
        """Those of a catch-up are left out: the gateway has its own, and the store's never runs."""
        metrics = await in_thread(self.run.metrics, captures)
        return {name: value for name, value in metrics.items() if name not in METRICS}
