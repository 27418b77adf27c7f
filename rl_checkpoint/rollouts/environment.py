"""The sandbox behind `Episode.environment`: created on demand, rebuilt after a restart, and then closed.

The sandbox is an object of a user's class, and dies with the job. A replay answers its recorded method calls
from the journal, and creates the object only when a new call needs it.

Invariants:

1. Method calls run one at a time, and each is numbered as it starts. So running the recorded calls again in
   that order brings a new sandbox to the state that the old one had.
2. Any failure to create, rebuild or snapshot a sandbox is an `InfrastructureError`. That fails the episode,
   so the failure cannot turn into a low reward.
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
from rl_checkpoint.rollouts.journal import Journal, JournalEntry
from rl_checkpoint.rollouts.user_code import Outcome

log = logging.getLogger("rl_checkpoint")

_ID_PARAMETER = "environment_id"
_SNAPSHOT = "episode_snapshot/"
"""The prefix of the metadata keys that hold snapshots."""


class EnvironmentOwner(NamedTuple):
    """The worker that has created an environment. These fields are part of the environment's id."""

    run: str
    """A name for the run that no copy of its store shares."""
    start: int
    """A number that rises each time the job starts."""
    worker: str
    """The worker's random id."""


class EnvironmentTracker:
    """Gives a worker's environments ids that name their owner, and cleans up those whose owner is dead."""

    def __init__(self, owner: EnvironmentOwner) -> None:
        self._owner = owner
        self._numbers = itertools.count()
        self._dead: Collection[str] = ()
        self._releases: dict[int, asyncio.Task[None]] = {}

    def new_id(self) -> str:
        """Returns an `environment_id` that no other sandbox has had."""
        return "-".join(map(str, ["rlc", *self._owner, next(self._numbers)]))

    def note_dead(self, workers: Collection[str]) -> None:
        """Takes the ids of all workers that have died. After a new death, each class cleans up again."""
        if len(workers) > len(self._dead):
            self._dead = workers
            self._releases = {}

    async def release(self, kind: object) -> None:
        """Calls the class's `release_abandoned`, once after the job starts and once after each worker's
        death.
        """
        if release := getattr(kind, "release_abandoned", None):
            if id(kind) not in self._releases:
                self._releases[id(kind)] = asyncio.create_task(
                    _clean_up(partial(release, self._is_abandoned))
                )
            await asyncio.shield(self._releases[id(kind)])

    def _is_abandoned(self, name: object) -> bool:
        """Whether `name` holds an environment's id from an earlier start of this run, or a dead worker."""
        found = re.search(rf"rlc-{self._owner.run}-(\d+)-([0-9a-f]+)-\d", str(name))
        return found is not None and (int(found[1]) < self._owner.start or found[2] in self._dead)


async def _clean_up(call: Callable[[], Any], thread: user_code.DedicatedThread | None = None) -> None:
    """Runs a user's clean-up function. A failure or a hang does not affect the episode, so it only warns."""
    _, error = await user_code.with_timeout(
        config.DEFAULT_TIMEOUT, user_code.run_without_blocking(call, thread)
    )
    if error is not None:
        log.warning("a sandbox may be left behind: %s raised %r", user_code.name_of(call), error)


class MethodCall(NamedTuple):
    """A call of one of an environment's methods."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    key: Callable[[], str]
    """Returns the call's idempotency key."""


def class_of(make: Callable[..., Any]) -> Any:
    """Returns the class of a constructor or a class method. For any other function, returns that function."""
    function = user_code.unwrapped(make)
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) else function


class Environment:
    """One `async with episode.environment(...)` block.

    `make` creates the user's sandbox, and has its arguments bound. `entry_id` is that of the journal entry
    which records the opening of the block.
    """

    def __init__(
        self, make: Callable[..., Any], entry_id: str, journal: Journal, tracker: EnvironmentTracker
    ) -> None:
        self._make = make
        self.entry_id = entry_id
        self._journal = journal
        self._tracker = tracker
        self.kind = class_of(make)
        self.name = user_code.name_of(self.kind)
        self._snapshot_key = _SNAPSHOT + entry_id.partition("/")[2]
        self._snapshot = journal.recorded.get(self._snapshot_key)
        self._calls_in_snapshot = self._snapshot["calls"] if self._snapshot else 0
        """How many method calls the last snapshot covers."""
        self._calls = self._calls_in_snapshot
        """How many method calls have started."""
        self._skipped: dict[int, tuple[MethodCall, JournalEntry]] = {}
        """The replayed calls that a rebuild must run again, by their numbers."""
        self._thread = user_code.DedicatedThread()
        self._one_at_a_time = asyncio.Lock()
        self._making: asyncio.Task[Any] | None = None
        self._preparing: asyncio.Task[Any] | None = None
        self._closing: asyncio.Task[None] | None = None

    def skip(self, call: MethodCall, entry: JournalEntry) -> None:
        """Notes a call that a replay has answered from the journal, so that a rebuild runs it again."""
        if entry.get("call", -1) >= self._calls_in_snapshot:
            self._skipped[entry["call"]] = call, entry
            self._calls = max(self._calls, entry["call"] + 1)

    def prepare(self) -> asyncio.Task[Any]:
        """Starts to create and rebuild the sandbox, unless that has begun. The task returns the sandbox."""
        if self._closing:
            raise InvalidValueError(f"{self.name} is used after the end of its `async with` block")
        self._preparing = self._preparing or asyncio.create_task(self._prepare())
        return self._preparing

    async def run(self, call: MethodCall, entry: JournalEntry, seconds: float) -> Outcome:
        """Runs a new method call for at most `seconds`.

        The entry gets what a rebuild needs: the call's number, and under "cut_after" the time after which it
        was stopped, if it was.
        """
        instance = await asyncio.shield(self.prepare())
        async with self._one_at_a_time:
            await self._thread.until_idle()
            # A failed call may have changed the sandbox, so a rebuild must run it before this one.
            self._journal.keep_failures()
            entry["call"] = self._calls
            self._calls += 1
            clock = asyncio.get_running_loop().time
            began = clock()
            try:
                result, error = await user_code.with_timeout(seconds, self._call(instance, call))
            except asyncio.CancelledError:
                entry["cut_after"] = clock() - began
                raise
            if isinstance(error, TimeoutError) and math.isfinite(seconds):
                entry["cut_after"] = seconds
        if isinstance(error, ConnectionError):
            raise InfrastructureError(f"{self.name}.{call.method} raised {error!r}") from error
        return result, error

    async def take_snapshot(self) -> None:
        """Stores a snapshot if the sandbox supports it, is idle, and has had calls since the last one."""
        is_prepared = self._preparing is not None and self._preparing.done()
        is_busy = self._one_at_a_time.locked() or self._thread.is_busy
        if not is_prepared or is_busy or self._closing or self._calls <= self._calls_in_snapshot:
            return
        instance = await self.prepare()
        if hasattr(instance, "snapshot"):
            if not hasattr(self.kind, "restore"):
                raise InfrastructureError(
                    f"{self.name} is no class with `restore`, so its snapshots are of no use"
                )
            async with self._one_at_a_time:
                data = await self._run_or_fail(instance.snapshot)
                try:
                    snapshot = {"calls": self._calls, "data": plain_data.stored("it", data)}
                    self._journal.write({self._snapshot_key: snapshot})
                except (InvalidTypeError, InvalidValueError) as error:
                    raise InfrastructureError(
                        f"a snapshot of {self.name} cannot be stored: {error}"
                    ) from None
                self._calls_in_snapshot = self._calls

    def drop_snapshot(self) -> None:
        """Deletes the snapshot, which no replay needs once the block has ended normally."""
        if self._calls_in_snapshot:
            self._journal.note(self._snapshot_key, None)

    def close(self) -> asyncio.Task[None]:
        """Starts to close the sandbox, unless that has begun, and returns the task that does it."""
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _prepare(self) -> Any:
        await self._tracker.release(self.kind)
        make = self._make
        if self._snapshot:
            make = partial(self.kind.restore, plain_data.loaded(self._snapshot["data"]))
        make = user_code.with_keyword(make, _ID_PARAMETER, self._tracker.new_id)
        # The task is shielded, because a sandbox that is half created when we are cancelled must be closed.
        self._making = asyncio.create_task(self._run_or_fail(make))
        instance = await asyncio.shield(self._making)
        for _, (call, entry) in sorted(self._skipped.items()):
            _, error = await user_code.with_timeout(
                entry.get("cut_after", math.inf), self._call(instance, call)
            )
            await self._thread.until_idle()
            if error is not None and ("result" in entry or isinstance(error, ConnectionError)):
                raise InfrastructureError(
                    f"{self.name} could not be rebuilt: its recorded {call.method} now raises {error!r}"
                ) from error
        self._skipped = {}
        return instance

    async def _call(self, instance: object, call: MethodCall) -> Outcome:
        if not callable(method := getattr(instance, call.method, None)):
            raise InvalidValueError(f"{self.name} has no method {call.method!r}")
        bound = partial(method, *call.arguments, **call.keywords)
        return await user_code.run_without_blocking(
            user_code.with_keyword(bound, "idempotency_key", call.key), self._thread
        )

    async def _run_or_fail(self, call: Callable[[], Any]) -> Any:
        """Returns the result of a user's function, and turns its error into an `InfrastructureError`."""
        result, error = await user_code.run_without_blocking(call, self._thread)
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
        await self._tracker.release(self.kind)
        if self._making:
            (instance,) = await asyncio.gather(self._making, return_exceptions=True)
            if self._thread.is_busy:  # A call that hangs must not keep the sandbox open.
                self._thread.end()
            if not isinstance(instance, BaseException) and hasattr(instance, "close"):
                await _clean_up(instance.close, self._thread)
        self._thread.end()
