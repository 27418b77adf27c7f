"""The gateway's store: its own state, and saves that never hold up the serving for long."""

import asyncio
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

from rl_checkpoint import Checkpointer, Prefix, config
from rl_checkpoint.errors import (
    CheckpointError,
    FencedError,
    FormatVersionError,
    InvalidValueError,
    SaveError,
)
from rl_checkpoint.gateway.holder import STATE_CALL
from rl_checkpoint.gateway.settings import Settings
from rl_checkpoint.gateway.weights import Weights
from rl_checkpoint.runtime.pool import spawn_future
from rl_checkpoint.site.profile import load_profile
from rl_checkpoint.store.reader import NoStoreError, open_reader

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("rl_checkpoint")

LAYOUT = 1
"""The version of what the gateway keeps in its calls' metadata and in their column."""
_TRIES = 3
"""A save fails if it meets a call on two replicas, or a weight update. Neither lasts."""


class State(NamedTuple):
    """What a start of the gateway begins with."""

    start: int
    weights: Weights
    confirmed: list[str]
    """The upstreams that were known to hold the newest weights."""


def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, it lets the process exit while the store hangs."""
    return asyncio.wrap_future(spawn_future(function, *args, **kwargs))


def _check_before_fencing(settings: Settings) -> None:
    """A start that is refused must not stop the job or the gateway that is using the store."""
    try:
        newest = open_reader(settings.store).log.newest()
    except NoStoreError:
        return
    if newest and STATE_CALL not in newest.table.rows:
        raise InvalidValueError(f"{settings.store} is not a gateway's store: give it one of its own")
    if settings.replay and (last := Checkpointer(settings.store, read_only=True).restore()):
        state = last.prefixes.get(STATE_CALL)
        if STATE_CALL in last.problems or (state and state.metadata["weights"]["was_updated"]):
            raise InvalidValueError(
                f"--replay needs unchanged weights, but {settings.store} has seen a weight update: "
                "have the trainer say which checkpoint it has restored, or use a new store"
            )


class Storage:
    """Opening it fences any other gateway on the store."""

    def __init__(self, settings: Settings) -> None:
        _check_before_fencing(settings)
        streaming = dataclasses.replace(load_profile(None).config, stream_every=settings.stream_every)
        self._location, self.run = settings.store, Checkpointer(settings.store, keep=2, config=streaming)
        self._capture = self.run.capture("state")
        self._version = 0
        self.reports = 0
        """How many saves the trainer has reported. It is the step of our own saves."""
        self._saving = asyncio.Lock()
        self._waiting: asyncio.Task[bool] | None = None
        self._tasks: set[asyncio.Task[bool]] = set()
        self._fenced: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.salt = os.urandom(16)
        self.error: str | None = None
        """Why the last save failed, if it did."""

    async def restore(self, captures: list[object]) -> tuple[State, list[Prefix]]:
        """Resumes the calls of the last save on the captures. It returns those that began after it."""
        last, state, later = await in_thread(self.run.restore, captures), State(0, Weights(), []), []
        if last is not None:
            for call_id, problem in last.problems.items():
                log.warning("call %s is not restored whole: %s", call_id, problem)
            later, self.reports = list(last.later.values()), last.step
            if STATE_CALL in last.problems:  # No stored token can be matched to weights.
                version = (last.policy_version or 0) + 1
                state = State(
                    int.from_bytes(os.urandom(4)), Weights(version, {version: 0}, was_updated=True), []
                )
            else:
                state = self._read(last.prefixes[STATE_CALL].metadata)
        self._capture.begin(
            STATE_CALL, [], metadata={"layout": LAYOUT, "salt": self.salt, "start": state.start}
        )
        return state, later

    def _read(self, stored: Mapping[str, Any]) -> State:
        if stored["layout"] > LAYOUT:
            raise FormatVersionError(f"a newer release's gateway has written {self._location}")
        self.salt, weights = stored["salt"], Weights.from_stored(stored["weights"])
        # A report rolls forward, but the release of its trained calls does not. It counts once it is saved.
        if stored["reports"] > self.reports:
            weights = dataclasses.replace(weights, saved=None)
        # An update may have passed while the store was down, so the weights get a number of their own.
        weights = weights.renumbered(weights.version + 1)
        # While no gateway was watching, an upstream may have restarted on its first weights.
        was_watched = abs(time.time() - stored["alive"]) < config.SERVER_EVIDENCE_LIFETIME
        return State(stored["start"] + 1, weights, stored["confirmed"] if was_watched else [])

    def note(self, weights: Weights, confirmed: list[str], is_updating: bool) -> None:
        """If the gateway dies during an update, nobody knows which upstreams have taken it."""
        self._version = weights.version
        state = {"weights": weights.to_stored(), "confirmed": [] if is_updating else confirmed}
        self._capture.update(STATE_CALL, metadata=state | {"reports": self.reports, "alive": time.time()})

    async def keep_heartbeat(self) -> None:
        while True:
            await asyncio.sleep(config.GATEWAY_HEARTBEAT)
            self._capture.update(STATE_CALL, metadata={"alive": time.time()})

    async def until_due(self) -> None:
        """Waits for the next timed save. It raises once another writer has taken the store."""
        await asyncio.wait([self._fenced], timeout=config.GATEWAY_SAVE_EVERY)
        if self._fenced.done():
            self._fenced.result()

    async def save(self, captures: Callable[[], list[object]]) -> None:
        async with self._saving:
            if self._waiting is asyncio.current_task():
                self._waiting = None
            for tries_left in reversed(range(_TRIES)):
                try:
                    saved = await in_thread(
                        self.run.save,
                        self.reports,
                        [self._capture, *captures()],
                        policy_version=self._version,
                    )
                    break
                except SaveError:
                    if not tries_left:
                        raise
            if saved.behind:
                raise SaveError(f"{saved.behind:,} calls are behind: {saved.error or 'the store is slow'}")

    async def save_or_warn(self, captures: Callable[[], list[object]], *, is_patient: bool = False) -> bool:
        """Whether a save that began after this call has succeeded in time. It goes on if it is late."""
        if self._waiting is None:  # Saves do not pile up behind a store that hangs.
            self._waiting = asyncio.create_task(self._save_or_warn(captures))
            self._tasks.add(self._waiting)
            self._waiting.add_done_callback(self._tasks.discard)
        patience = 2 * config.DEFAULT_TIMEOUT if is_patient else config.GATEWAY_SAVE_WAIT
        done, _ = await asyncio.wait([saving := self._waiting], timeout=patience)
        if not done:
            self.error = self.error or f"a save has taken over {patience:.0f} s"
        return bool(done) and saving.result()

    async def _save_or_warn(self, captures: Callable[[], list[object]]) -> bool:
        try:
            await self.save(captures)
        except (CheckpointError, OSError) as error:
            if isinstance(error, FencedError) and not self._fenced.done():
                self._fenced.set_exception(error)
            elif self.error is None:
                log.warning("a save failed, so the newest tokens may not survive a restart: %s", error)
            self.error = str(error)
            return False
        self.error = None
        return True

    async def recover(self, name: str, survivors: list[object], call_ids: list[str]) -> Mapping[str, str]:
        """Which survivor has each call now. Calls that cannot be read are generated anew."""
        with suppress(CheckpointError):
            return (await in_thread(self.run.recover, name, survivors, calls=call_ids)).assignment
        log.warning("the calls of %s could not be recovered", name)
        return {}

    async def metrics(self, captures: list[object]) -> dict[str, float]:
        return await in_thread(self.run.metrics, captures)
