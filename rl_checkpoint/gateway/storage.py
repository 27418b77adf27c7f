"""The gateway's store: its own state, and saves that never hold up the serving for long."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

from rl_checkpoint import Checkpoint, Checkpointer, Prefix, Saved, config
from rl_checkpoint.errors import CheckpointError, FormatVersionError, InvalidValueError, SaveError
from rl_checkpoint.gateway.settings import Settings
from rl_checkpoint.jobs.saver import Saver
from rl_checkpoint.runtime.pool import spawn_future
from rl_checkpoint.site.profile import load_profile
from rl_checkpoint.store.reader import NoStoreError, open_reader

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("rl_checkpoint")

NAME = "gateway"
"""The entry of a checkpoint's state that is the gateway's. In layout 1 it was the id of a call."""
_LAYOUT = 2
"""The version of that entry, of the calls' metadata, and of their column."""
_TRIES = 3
"""A save fails if it meets a call on two replicas, or a weight update. Neither lasts."""


class State(NamedTuple):
    """What the gateway stores beside its calls."""

    salt: bytes
    """The store's secret for its hashes, since credentials go into them."""
    start: int
    """How often a gateway has started on this store before."""
    weights: Mapping[str, Any] | None
    """What `Tracker.to_stored` gave."""
    lent_seeds: list[tuple[str, int]]

    @classmethod
    def new(cls, start: int = 0, weights: Mapping[str, Any] | None = None) -> Self:
        return cls(os.urandom(16), start, weights, [])

    @classmethod
    def after(cls, last: Checkpoint | None, store: str) -> Self:
        """The state for the start that follows this checkpoint."""
        if last is None:
            return cls.new()
        if stored := last.state.get(NAME):
            if stored["layout"] > _LAYOUT:
                raise FormatVersionError(f"a newer release's gateway has written {store}")
            return cls(stored["salt"], stored["start"] + 1, stored["weights"], stored["lent_seeds"])
        if NAME in last.problems:  # No stored token can be matched to weights.
            version = (last.policy_version or 0) + 1
            unknown = {"version": version, "depths": [(version, 0)], "was_updated": True, "saved": None}
            return cls.new(int.from_bytes(os.urandom(4)), {"versions": unknown})
        stored = last.prefixes[NAME].metadata
        # A report rolled forward, but the release of its trained calls did not. It counts if it was saved.
        versions = stored["weights"] | ({"saved": None} if stored["reports"] > last.step else {})
        return cls(stored["salt"], stored["start"] + 1, {"versions": versions}, [])


def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, it lets the process exit while the store hangs."""
    return asyncio.wrap_future(spawn_future(function, *args, **kwargs))


def _check_before_fencing(settings: Settings) -> None:
    """A start that is refused must not stop the job or the gateway that is using the store."""
    try:
        newest = open_reader(settings.store).log.newest()
    except NoStoreError:
        return
    if newest and NAME not in newest.state and NAME not in newest.table.rows:
        raise InvalidValueError(f"{settings.store} is not a gateway's store: give it one of its own")
    if settings.replay:
        weights = State.after(Checkpointer(settings.store, read_only=True).restore(), settings.store).weights
        if weights and weights["versions"]["was_updated"]:
            raise InvalidValueError(
                f"--replay needs unchanged weights, but {settings.store} has seen a weight update: "
                "have the trainer say which checkpoint it has restored, or use a new store"
            )


class Storage:
    """Opening it fences any other gateway on the store."""

    def __init__(self, settings: Settings) -> None:
        _check_before_fencing(settings)
        streaming = dataclasses.replace(load_profile(None).config, stream_every=settings.stream_every)
        self._location = settings.store
        self.run = Checkpointer(settings.store, keep=2, config=streaming)
        self.saver = Saver(self._save, config.GATEWAY_SAVE_EVERY)
        self.reports = 0
        """How many saves the trainer has reported. It is the step of our own saves."""
        self._is_late = False

    async def restore(self, captures: list[object]) -> tuple[State, list[Prefix]]:
        """Resumes the calls of the last save on the captures. It returns those that began after it."""
        last = await in_thread(self.run.restore, captures)
        if last is None:
            return State.new(), []
        for call_id, problem in last.problems.items():
            log.warning("call %s is not restored whole: %s", call_id, problem)
        self.reports = last.step
        return State.after(last, self._location), list(last.later.values())

    async def start_saving(self, contents: Callable[[], tuple[State, list[object]]]) -> None:
        """Saves once, so that a store that fails is noticed now. `contents` is called from other threads."""
        self._contents = contents
        await in_thread(self._save)
        self.saver.__enter__()

    def _save(self) -> Saved:
        """The state is read before the calls are cut, so a report never counts before its calls are gone."""
        for tries_left in reversed(range(_TRIES)):
            state, captures = self._contents()
            assert state.weights is not None
            entries = {NAME: state._asdict() | {"layout": _LAYOUT}}
            version = state.weights["versions"]["version"]
            try:
                saved = self.run.save(self.reports, captures, state=entries, policy_version=version)
                break
            except SaveError:
                if not tries_left:
                    raise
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

    async def recover(self, name: str, survivors: list[object], call_ids: list[str]) -> Mapping[str, str]:
        """Which survivor has each call now. Calls that cannot be read are generated anew."""
        with suppress(CheckpointError):
            return (await in_thread(self.run.recover, name, survivors, calls=call_ids)).assignment
        log.warning("the calls of %s could not be recovered", name)
        return {}

    async def metrics(self, captures: list[object]) -> dict[str, float]:
        return await in_thread(self.run.metrics, captures)
