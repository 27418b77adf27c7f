"""The gateway's store: it restores the gateway at a start, and saves it without holding up the serving.

The store is an ordinary `Checkpointer`'s, which keeps one checkpoint. The calls of that checkpoint are those
in the replicas' memory. Its state has the packs (see `archive.py`) and the gateway's own entry. Tokens that
come between two saves are streamed to the store, and roll forward at a restart.

The gateway must serve whatever becomes of its store. So a failed save is only a warning, and damage drops the
calls that it affects rather than stopping the start.
"""

import asyncio
import dataclasses
import errno
import logging
import os
import threading
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import Checkpointer, Prefix, Saved, config
from rl_checkpoint.checkpoint.checkpointer import add_to_history, run_of, use_as_cache
from rl_checkpoint.checkpoint.lost_steps import CATCH_UP_METRICS
from rl_checkpoint.errors import (
    DamagedError,
    FormatVersionError,
    InvalidValueError,
    SaveError,
    StorageError,
)
from rl_checkpoint.gateway.archive import LAYOUT, Archive
from rl_checkpoint.gateway.entries import EntryTable, pair_of
from rl_checkpoint.gateway.settings import GatewaySettings
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.jobs.saver import Saver
from rl_checkpoint.runtime.threads import in_thread, spawn_future
from rl_checkpoint.site.profile import load_profile
from rl_checkpoint.store import state
from rl_checkpoint.store.history import CATCH_UP
from rl_checkpoint.store.reader import KeptSteps, NoStoreError, StoreReader, open_reader
from rl_checkpoint.weights.versions import Versions

log = logging.getLogger("rl_checkpoint")

NAME = "gateway"
"""The name of the gateway's own entry in a checkpoint's state. In layout 1 it was the id of a call."""
_OWN_ENTRIES = (NAME, "gateway_copy")
"""Without its own entry the gateway can use no call, so that is stored in two files."""
_SAVE_TRIES = 3
"""A save fails if it meets a call that is moving between replicas, or a weight update. Neither lasts."""
_NO_SEEDS = np.zeros(0, np.uint64)
_WEIGHTS_UNKNOWN = "the store is damaged, and no longer says which weights the servers should hold"


class GatewayState(NamedTuple):
    """What the gateway stores beside its calls. The fields are stored by name, so they cannot be renamed."""

    salt: bytes
    """A secret that goes into each hash of a request, so that a stored hash does not betray a credential."""
    start: int
    """How often a gateway has started on this store before."""
    weights: Mapping[str, Any] | None
    """What `Tracker.to_stored` gave, or None in a new store."""
    steps: Mapping[str, Any] | None = None
    """What `TrainerSteps.to_stored` gave."""


class _OwnEntry(NamedTuple):
    """All of the gateway's entry in a checkpoint's state."""

    state: GatewayState
    lent_seeds: NDArray[np.uint64] = _NO_SEEDS
    """What `LentSeeds.to_stored` gave."""
    packs: Mapping[int, bytes] = {}
    """The bitmap of each pack's filled slots."""


class RestoredGateway(NamedTuple):
    """What a start finds in the store."""

    state: GatewayState
    lent_seeds: NDArray[np.uint64]
    table: EntryTable
    """The calls in packs."""
    holders: Mapping[str, str]
    """For each call that was in memory at the last save, the replica that has now resumed it."""
    later: list[Prefix]
    """The calls that began after that save. No replica has them yet."""
    has_lost_a_pack: bool
    """Whether unknown calls are missing. They had finished early, so the rest favour long answers."""


class Storage:
    """Opens the store for writing, which makes any other gateway on it stop.

    Raises:
        InvalidValueError: The store is not a gateway's, or `--replay` is given after a weight update.
        FormatVersionError: A newer release has written the store.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        # The store is read first, since a start that is refused must not stop whoever is using the store.
        _read_own_entry(settings, log.debug)
        streaming = dataclasses.replace(load_profile(None).config, stream_every=settings.stream_every)
        self._settings = settings
        self.run = Checkpointer(settings.store, keep=1, config=streaming)
        use_as_cache(self.run)
        self.archive = Archive(run_of(self.run).store.state)
        self.saver = Saver(self._save, config.GATEWAY_SAVE_EVERY)
        self.trainer_saves = 0
        """How many saves the trainer has reported. Our own checkpoints have this number as their step."""
        self._is_save_late = False
        self._unrecovered: set[str] = set()
        """The replicas that have died, and whose calls no live replica has yet."""
        self._recovery_ended = threading.Condition()

    def restore(self, captures: list[object]) -> RestoredGateway:
        """Reads the store, and resumes the last save's calls on these captures. Call it from a thread."""
        own = _read_own_entry(self._settings, log.warning)
        holders, later = self._restore_calls(captures)
        table, errors = self.archive.load(run_of(self.run).state_files, own.packs)
        if errors:
            log.warning("the stored calls are dropped, since nothing says which a pack had: %s", errors[0])
        return RestoredGateway(own.state, own.lent_seeds, table, holders, later, bool(errors))

    def _restore_calls(self, captures: list[object]) -> tuple[Mapping[str, str], list[Prefix]]:
        """The `holders` and the `later` calls of a `RestoredGateway`."""
        try:
            last = self.run.restore(captures)
        except DamagedError as error:
            # An older manifest is no fallback, since it may name calls that have been trained on since.
            log.warning("the stored calls are dropped: %s", error)
            return {}, []
        if last is None:
            return {}, []
        if problems := list(last.problems.values()):
            log.warning("up to %d calls are not restored whole: %s", len(problems), problems[0])
        self.trainer_saves = last.step
        try:
            return last.assignment, list(last.later.values())
        except DamagedError:  # Reading the calls one by one is slower, but loses only the damaged ones.
            return last.assignment, list(read_later(last.later, last.later).values())

    async def start_saving(
        self, contents: Callable[[], tuple[GatewayState, NDArray[np.uint64], list[object]]]
    ) -> None:
        """Saves now, and from now on in the background.

        `contents` returns the state, the lent seeds and the replicas' captures. Each save calls it from
        another thread.
        """
        self._contents = contents
        with suppress(SaveError, StorageError):
            await in_thread(self._save)
        # A second save follows at once. It gives the warning if the store fails. It also leaves the first
        # manifest behind, which says whose store this is if the newest one is ever damaged.
        self.saver.__enter__().request()

    def _save(self) -> Saved:
        """Writes one checkpoint. It blocks, and runs in a thread."""
        for tries_left in reversed(range(_SAVE_TRIES)):
            # The state is read before the calls are, so a stored report always has its trained calls removed.
            with self._recovery_ended:
                if not self._recovery_ended.wait_for(lambda: not self._unrecovered, config.DEFAULT_TIMEOUT):
                    raise SaveError("the calls of a dead replica have not been recovered yet")
                gateway_state, lent_seeds, captures = self._contents()
            assert gateway_state.weights is not None
            packs, entries = self.archive.contents()
            own = gateway_state._asdict() | {"layout": LAYOUT, "lent_seeds": lent_seeds, "packs": packs}
            # The gateway's own entries are written last, which is how they are found without a manifest.
            entries |= dict.fromkeys(_OWN_ENTRIES, own)
            version = gateway_state.weights["versions"]["version"]
            try:
                saved = self.run.save(self.trainer_saves, captures, state=entries, policy_version=version)
                break
            except (SaveError, StorageError) as error:
                is_full = _is_disk_full(error)
                if not (tries_left and (is_full or isinstance(error, SaveError))):
                    raise
            if is_full:
                self._delete_dropped_packs(entries)
        self.archive.saved(run_of(self.run).state_files)
        self._is_save_late = False
        return saved

    def _delete_dropped_packs(self, needed: Container[str]) -> None:
        """Frees their disk before the commit that drops them, since that commit needs room itself.

        Their small indexes stay. If we die before the commit, those say which calls are missing.
        """
        run = run_of(self.run)
        run.log.check_fence()
        dropped = {name: file for name, file in run.state_files.items() if name not in needed}
        run.store.state.delete(file.name for name, file in dropped.items() if not name.endswith("index"))

    @property
    def error(self) -> str | None:
        """Why the last save has failed or is overdue, or None if all is well."""
        return self.saver.error or ("a save is taking long" if self._is_save_late else None)

    async def save(self, patience: float = config.GATEWAY_SAVE_WAIT, *, is_last: bool = False) -> bool:
        """Asks for a save that begins after this call, and returns whether it succeeds in `patience` seconds.

        A save that takes longer goes on in the background. With `is_last`, no other save follows it.
        """
        saving = asyncio.wrap_future(self.saver.stop() if is_last else self.saver.request())
        await asyncio.wait([saving], timeout=patience)
        self._is_save_late = not saving.done()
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
        """Resumes what is durable of the dead replica's calls on the survivors' captures.

        Returns the replica that now has each call. If it raises a `CheckpointError`, no call has moved.
        """
        return (await in_thread(self.run.recover, name, survivors, calls=call_ids)).assignment

    def record_catch_up(self, **fields: object) -> None:
        """Adds a catch-up to the store's history. It does not wait, since a save may hold the store long."""
        spawn_future(add_to_history, self.run, CATCH_UP, **fields)

    async def metrics(self, captures: list[object]) -> dict[str, float]:
        """The `Checkpointer`'s metrics, except those of a catch-up, which the gateway runs by itself."""
        metrics = await in_thread(self.run.metrics, captures)
        return {name: value for name, value in metrics.items() if name not in CATCH_UP_METRICS}


def _is_disk_full(error: SaveError | StorageError) -> bool:
    """Looks at the text, since a `SaveError` carries no errno from the put that has failed in a capture."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


# Reading the gateway's own entry, from a store that may be new, damaged or of an earlier release


def _new_state() -> GatewayState:
    return GatewayState(salt=os.urandom(16), start=0, weights=None)


def _read_own_entry(settings: GatewaySettings, warn: Callable[[str], None]) -> _OwnEntry:
    """The entry with which this start begins. It writes nothing, and raises if the start is to be refused."""
    try:
        reader = open_reader(settings.store)
    except NoStoreError:
        return _OwnEntry(_new_state())
    found = reader.retrying(lambda kept: _find_own_entry(reader, kept, settings, warn))
    if settings.replay and found.state.weights and found.state.weights["versions"]["was_updated"]:
        raise InvalidValueError(
            f"--replay needs unchanged weights, but {settings.store} has seen a weight update, or has lost "
            "its record of them: have the trainer say which checkpoint it has restored, or use a new store"
        )
    return found


def _find_own_entry(
    reader: StoreReader, kept: KeptSteps, settings: GatewaySettings, warn: Callable[[str], None]
) -> _OwnEntry:
    """Tries each copy of the entry. If the newest manifest is damaged, it tries the newest state files."""
    newest = kept.newest
    manifests = [newest] if newest else reader.log.intact()
    if not manifests:
        if kept.error:  # With no intact manifest, nothing says whose store this is, so it is left alone.
            raise kept.error
        return _OwnEntry(_new_state())
    if NAME not in manifests[-1].state and NAME not in manifests[-1].table.rows:
        raise InvalidValueError(f"{settings.store} is not a gateway's store: give it one of its own")

    if newest:
        copies = [newest.state[name] for name in _OWN_ENTRIES if name in newest.state]
    else:
        copies = state.newest_files(reader.store.state, len(_OWN_ENTRIES))
    for file in copies:
        try:
            stored = state.load(reader.store.state, {NAME: file}, reader.deadline.clock)[NAME]
        except DamagedError as error:
            if newest:  # A running gateway may only have replaced the checkpoint. We then read the next one.
                reader.check_still_kept(newest.number)
            warn(f"a copy of the gateway's state is lost: {error}")
            continue
        if stored["layout"] > LAYOUT:
            raise FormatVersionError(f"a newer release's gateway has written {settings.store}")
        if "salt" in stored:  # Otherwise the file is a pack, from a save that was never committed.
            return _parse_own_entry(stored)

    if newest and not newest.state and (found := _state_of_layout_1(settings.store)):
        return _OwnEntry(found)
    warn(f"{_WEIGHTS_UNKNOWN}. Its calls are dropped")
    last_version = manifests[-1].forward.policy_version or 0
    # Version 0 comes before any update, and with --replay the user says that there has been none.
    may_be_updated = not settings.replay and not (newest and last_version == 0)
    return _OwnEntry(_state_after_loss(settings.upstreams, last_version + 1, may_be_updated=may_be_updated))


def _parse_own_entry(stored: Mapping[str, Any]) -> _OwnEntry:
    lent_seeds = stored["lent_seeds"]
    if stored["layout"] < 4:  # These layouts list each key and seed, and not their hashes.
        lent_seeds = np.array([pair_of(key, seed) for key, seed in lent_seeds], np.uint64)
    gateway_state = GatewayState(stored["salt"], stored["start"] + 1, stored["weights"], stored.get("steps"))
    return _OwnEntry(gateway_state, lent_seeds, stored.get("packs", {}))


def _state_after_loss(upstreams: tuple[str, ...], version: int, *, may_be_updated: bool) -> GatewayState:
    """A state for a store that has lost its own. No stored token is of its `version`, so none is used."""
    versions = Versions(version, {version: 0}, was_updated=may_be_updated)
    server = {"version": version, "base_version": 0, "problem": _WEIGHTS_UNKNOWN if may_be_updated else None}
    weights = {"versions": versions.to_stored(), "servers": dict.fromkeys(upstreams, server)}
    # The count of starts is lost too. A random one keeps new calls from getting the numbers of old ones.
    return GatewayState(salt=os.urandom(16), start=int.from_bytes(os.urandom(4)) // 2, weights=weights)


def _state_of_layout_1(store: str) -> GatewayState | None:
    """Layout 1 kept the state in a call's metadata. Returns None if damage has left only an outdated one."""
    last = Checkpointer(store, read_only=True).restore()
    assert last is not None
    stored = last.prefixes[NAME].metadata if NAME in last.prefixes else {}
    if "weights" not in stored or stored["weights"]["version"] < last.policy_version:
        return None
    # The trainer's report of a save rolled forward there, but the release of its trained calls did not. So
    # the report counts only if a checkpoint has followed it.
    versions = stored["weights"] | ({} if stored["reports"] == last.step else {"saved": None})
    return GatewayState(stored["salt"], stored["start"] + 1, {"versions": versions})
