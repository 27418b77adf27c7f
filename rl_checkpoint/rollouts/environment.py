"""An episode's sandbox: made when it is first needed, rebuilt after a restart, and closed at the end.

Invariants:

1. Its calls run one at a time, and each is numbered as it starts. So running the recorded ones again, in
   that order, gives it the state that it had.
2. Whatever goes wrong in making, rebuilding or saving it is an `InfrastructureError`, and so never a reward.
"""

import asyncio
import itertools
import logging
import math
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from rl_checkpoint import config
from rl_checkpoint.errors import InfrastructureError, InvalidTypeError, InvalidValueError
from rl_checkpoint.rollouts import plain_data, user_code
from rl_checkpoint.rollouts.journal import Entry, Journal
from rl_checkpoint.rollouts.user_code import Outcome

log = logging.getLogger("rl_checkpoint")

_ID_PARAMETER = "environment_id"
_SNAPSHOT = "episode_snapshot/"


class Owner(NamedTuple):
    """Whose environments these are: a run's, in one of its starts, on one worker."""

    run: str
    start: int
    worker: str


class Leftovers:
    """Gives a worker's environments ids that name their owner, and releases those of dead owners."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._numbers = itertools.count()
        self._dead: Collection[str] = ()
        self._releases: dict[int, asyncio.Task[None]] = {}

    def new_id(self) -> str:
        return "-".join(map(str, ["rlc", *self._owner, next(self._numbers)]))

    def note_dead(self, workers: Collection[str]) -> None:
        if len(workers) > len(self._dead):
            self._dead = workers
            self._releases = {}

    async def release(self, kind: object) -> None:
        """Calls the class's `release_abandoned` once after each start, and after each death of a worker."""
        if release := getattr(kind, "release_abandoned", None):
            if id(kind) not in self._releases:
                self._releases[id(kind)] = asyncio.create_task(
                    _clean_up(partial(release, self._is_abandoned))
                )
            await asyncio.shield(self._releases[id(kind)])

    def _is_abandoned(self, name: object) -> bool:
        found = re.search(rf"rlc-{self._owner.run}-(\d+)-([0-9a-f]+)-\d", str(name))
        return found is not None and (int(found[1]) < self._owner.start or found[2] in self._dead)


async def _clean_up(call: Callable[[], Any], thread: user_code.OwnThread | None = None) -> None:
    """A clean-up that fails or hangs takes nothing from an episode, so it is only a warning."""
    _, error = await user_code.within(config.DEFAULT_TIMEOUT, user_code.anywhere(call, thread))
    if error is not None:
        log.warning("a sandbox may be left behind: %s raised %r", user_code.name_of(call), error)


class Call(NamedTuple):
    """A call of one of an environment's methods."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    key: Callable[[], str]
    """Gives its idempotency key."""


def class_of(make: Callable[..., Any]) -> Any:
    """The class of which this is the constructor or a class method. Any other function stands for itself."""
    function = user_code.unwrapped(make)
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) else function


class Environment:
    """One `episode.environment` block. `make` makes the user's object, with its arguments bound."""

    def __init__(self, make: Callable[..., Any], place: str, journal: Journal, leftovers: Leftovers) -> None:
        self._make, self.place, self._journal, self._leftovers = make, place, journal, leftovers
        self.kind = class_of(make)
        self.name = user_code.name_of(self.kind)
        self._snapshot_key = _SNAPSHOT + place.partition("/")[2]
        self._snapshot = journal.recorded.get(self._snapshot_key)
        self._calls = self._calls_in_snapshot = self._snapshot["calls"] if self._snapshot else 0
        """How many calls have started; how many of them the last snapshot covers."""
        self._skipped: dict[int, tuple[Call, Entry]] = {}
        self._thread = user_code.OwnThread()
        self._one_at_a_time = asyncio.Lock()
        self._making: asyncio.Task[Any] | None = None
        self._preparing: asyncio.Task[Any] | None = None
        self._closing: asyncio.Task[None] | None = None

    def skip(self, call: Call, entry: Entry) -> None:
        """Notes a call that a replay has answered from the journal."""
        if entry.get("call", -1) >= self._calls_in_snapshot:
            self._skipped[entry["call"]] = call, entry
            self._calls = max(self._calls, entry["call"] + 1)

    def prepare(self) -> asyncio.Task[Any]:
        """Starts to make and rebuild it. The task gives the user's object."""
        if self._closing:
            raise InvalidValueError(f"{self.name} is used after the end of its `async with` block")
        self._preparing = self._preparing or asyncio.create_task(self._prepare())
        return self._preparing

    async def run(self, call: Call, entry: Entry, seconds: float) -> Outcome:
        """Runs a new call, and notes in its entry what a rebuild must know."""
        instance = await asyncio.shield(self.prepare())
        async with self._one_at_a_time:
            await self._thread.until_idle()
            self._journal.keep_failures()  # A call that failed may have changed what this one works on.
            entry["call"], self._calls = self._calls, self._calls + 1
            clock = asyncio.get_running_loop().time
            began = clock()
            try:
                result, error = await user_code.within(seconds, self._call(instance, call))
            except asyncio.CancelledError:
                entry["cut_after"] = clock() - began
                raise
            if isinstance(error, TimeoutError) and math.isfinite(seconds):
                entry["cut_after"] = seconds
        if isinstance(error, ConnectionError):
            raise InfrastructureError(f"{self.name}.{call.method} raised {error!r}") from error
        return result, error

    async def take_snapshot(self) -> None:
        """Records one if there have been calls since the last, and none is running."""
        is_idle = self._preparing and self._preparing.done() and not self._one_at_a_time.locked()
        is_idle = is_idle and not self._thread.is_busy
        if not (is_idle and not self._closing and self._calls > self._calls_in_snapshot):
            return
        instance = await self.prepare()
        if hasattr(instance, "snapshot"):
            if not hasattr(self.kind, "restore"):
                raise InfrastructureError(
                    f"{self.name} is no class with `restore`, so its snapshots are of no use"
                )
            async with self._one_at_a_time:
                data = await self._must(instance.snapshot)
                try:
                    snapshot = {"calls": self._calls, "data": plain_data.stored("it", data)}
                    self._journal.write({self._snapshot_key: snapshot})
                except (InvalidTypeError, InvalidValueError) as error:
                    raise InfrastructureError(
                        f"a snapshot of {self.name} cannot be stored: {error}"
                    ) from None
                self._calls_in_snapshot = self._calls

    def drop_snapshot(self) -> None:
        """The block has ended well, so no replay will run a new call."""
        if self._calls_in_snapshot:
            self._journal.note(self._snapshot_key, None)

    def close(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _prepare(self) -> Any:
        await self._leftovers.release(self.kind)
        make = self._make
        if self._snapshot:
            make = partial(self.kind.restore, plain_data.loaded(self._snapshot["data"]))
        make = user_code.with_keyword(make, _ID_PARAMETER, self._leftovers.new_id)
        # It is shielded, since a sandbox that is given up half made must still be closed.
        self._making = asyncio.create_task(self._must(make))
        instance = await asyncio.shield(self._making)
        for _, (call, entry) in sorted(self._skipped.items()):
            _, error = await user_code.within(entry.get("cut_after", math.inf), self._call(instance, call))
            await self._thread.until_idle()
            if error is not None and ("result" in entry or isinstance(error, ConnectionError)):
                raise InfrastructureError(
                    f"{self.name} could not be rebuilt: its recorded {call.method} now raises {error!r}"
                ) from error
        self._skipped = {}
        return instance

    async def _call(self, instance: object, call: Call) -> Outcome:
        if not callable(method := getattr(instance, call.method, None)):
            raise InvalidValueError(f"{self.name} has no method {call.method!r}")
        bound = partial(method, *call.arguments, **call.keywords)
        return await user_code.anywhere(
            user_code.with_keyword(bound, "idempotency_key", call.key), self._thread
        )

    async def _must(self, call: Callable[[], Any]) -> Any:
        result, error = await user_code.anywhere(call, self._thread)
        if error is not None:
            what = user_code.name_of(call)
            raise InfrastructureError(
                f"the environment {self.name} failed: {what} raised {error!r}"
            ) from error
        return result

    async def _close(self) -> None:
        if self._preparing:
            self._preparing.cancel()
            await asyncio.gather(self._preparing, return_exceptions=True)
        await self._leftovers.release(self.kind)
        if self._making:
            (instance,) = await asyncio.gather(self._making, return_exceptions=True)
            if self._thread.is_busy:  # A call that hangs must not keep the sandbox open.
                self._thread.end()
            if not isinstance(instance, BaseException) and hasattr(instance, "close"):
                await _clean_up(instance.close, self._thread)
        self._thread.end()
