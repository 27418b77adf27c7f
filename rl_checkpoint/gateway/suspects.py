"""Keeps a request that crashes inference servers from crashing one after another.

The gateway sends a request elsewhere when its server dies. If the request caused the crash, that would take
down the whole fleet. So every request that a server held when it died is a *suspect*. A suspect gets a
*trial*: it runs on another server until it has `TRIAL_TOKENS` more tokens, and is then cleared. If that
server dies first, the request is *deadly*. It gets an error, and is banned for a while.

Invariants:

- A server has at most one suspect on trial, and gets no new request meanwhile, so that its death points to
  one request.
- Of the suspects that share a prompt, only one is on trial at a time, since each could crash a server.

So a deadly request costs two servers. It costs a third if `TRIAL_TOKENS` or more of its tokens died unsent
with the first, as they can in a chunk, because sampling those again clears it. A trial as long as a chunk
would prevent that, but trials run one at a time, so every recovery would take many times as long.

Each request has a `CrashRecord`, each replica a `SuspectQueue`, and the control has the one `Quarantine`.
"""

import asyncio
import hashlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

from rl_checkpoint import config
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.wire.client import HttpRequest, encoded

_MAX_BANS = 10_000
_DEADLY_MESSAGE = (
    "two servers have died under this request, with next to no progress between, so it is sent to no other"
)


class CrashRecord:
    """Counts the servers that have died or stalled under one request since it last made progress.

    Attributes:
        prompt_key: A hash of the request's prompt and settings.
        call_id: The id of the sample's call, if the request is recorded.
        streams_tokens: Whether the gateway sees the tokens as they come. Otherwise it sees only the end.
        has_had_tokens: Whether the request has ever had a token. If so, its prompt alone crashes no server.
        crashes: One makes the request a suspect, and two make it deadly.
        crashed_at: The monotonic time of the last crash.
        on_cleared: Called when the request has made enough progress to be no suspect any more.
    """

    def __init__(self, prompt_key: str, call_id: str | None = None, *, streams_tokens: bool) -> None:
        self.prompt_key = prompt_key
        self.call_id = call_id
        self.streams_tokens = streams_tokens
        self.has_had_tokens = False
        self.crashes = 0
        self.crashed_at = 0.0
        self.on_cleared: Callable[[], None] = lambda: None
        self._stalls = 0
        self._tokens_since_fault = 0

    @classmethod
    def of_message(cls, message: HttpRequest) -> Self:
        """Makes the record of a request that has no stored call. Its route and its body identify it."""
        body = message.body if message.value is None else encoded(message.value)
        key = hashlib.blake2b(message.target.encode() + body, digest_size=16).hexdigest()
        return cls(key, streams_tokens=False)

    @property
    def may_leave_stalled_server(self) -> bool:
        """False after two stalls in a row. The cause may be a long prefill, which must finish somewhere."""
        return not (self._stalls > 1 and self.crashes)

    def add_tokens(self, tokens: int) -> None:
        """Counts new tokens, and clears the request once there are enough."""
        self.has_had_tokens |= tokens > 0
        self._tokens_since_fault += tokens
        if self._tokens_since_fault >= config.TRIAL_TOKENS and (self.crashes or self._stalls):
            self.crashes = 0
            self._stalls = 0
            self.on_cleared()

    def add_crash(self) -> None:
        """Counts the death of the request's server."""
        self.crashes += 1
        self.crashed_at = time.monotonic()
        self._tokens_since_fault = 0

    def add_stall(self, *, has_timed_out: bool) -> None:
        """Counts a stall of the request's server. `has_timed_out` says that no prefill takes this long.

        The first stall makes no suspect, so that the calls of a hung server can all move at once. The second
        counts as a crash, and so does a timeout on the server where the request was then left.
        """
        if has_timed_out and not self.may_leave_stalled_server:
            self.add_crash()
            return
        self._stalls += 1
        self._tokens_since_fault = 0
        if self._stalls > 1 and not self.crashes:
            self.add_crash()


class SuspectTrial(NamedTuple):
    """Identifies one trial across replicas. Each replica numbers its own."""

    replica: str
    number: int
    prompt_key: str


class Quarantine:
    """Holds the running trials of all replicas, and admits only those that keep the module's invariants."""

    def __init__(self) -> None:
        self._trial_servers: dict[SuspectTrial, str] = {}

    def enter(self, trial: SuspectTrial, roots: list[str]) -> str | None:
        """Begins the trial on the first free one of these servers. Returns that, or None if it must wait."""
        if any(other.prompt_key == trial.prompt_key for other in self._trial_servers):
            return None
        taken = set(self._trial_servers.values())
        root = next((root for root in roots if root not in taken), None)
        if root:
            self._trial_servers[trial] = root
        return root

    def leave(self, trial: SuspectTrial) -> None:
        """Ends the trial, if it has begun."""
        self._trial_servers.pop(trial, None)

    def forget(self, replica: str) -> None:
        """Ends all trials of a replica that has died."""
        self._trial_servers = {
            trial: root for trial, root in self._trial_servers.items() if trial.replica != replica
        }


class TrialCoordinator(Protocol):
    """The methods of `Fleet` that a `SuspectQueue` calls. The fleet may be in another process."""

    async def begin_trial(self, trial: SuspectTrial, roots: list[str]) -> str | None:
        """Tries to begin a trial.

        Args:
            trial: The trial.
            roots: The URLs of the servers that could run it, best first.

        Returns:
            The server that the trial has been given, or None if it must wait.
        """

    async def end_trial(self, trial: SuspectTrial) -> None:
        """Frees a trial's server and its prompt for the next suspect.

        Args:
            trial: The trial, which need not have begun.
        """

    async def ban(self, prompt_key: str, call_id: str | None) -> None:
        """Has every replica refuse a deadly request.

        Args:
            prompt_key: The hash of the request's prompt and settings.
            call_id: The request's call if it has had tokens, which shows that its prompt alone is harmless.
        """


class SuspectQueue:
    """Runs the trials of one replica's suspects in the order in which they came, and keeps its bans.

    Attributes:
        waiting: How many suspects wait for their trial.
    """

    def __init__(self, replica: str, fleet: TrialCoordinator) -> None:
        self._replica = replica
        self._fleet = fleet
        self._trial_numbers = itertools.count()
        self._prompt_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._queue_lock = asyncio.Lock()
        """Held by the suspect that is next in line for a server."""
        self._trial_servers: dict[SuspectTrial, str] = {}
        self._trial_ended = asyncio.Event()
        self._ending_tasks: set[asyncio.Task[None]] = set()
        self._banned_until: dict[str, float] = {}
        self.waiting = 0
        self._waiting_for_server = 0
        """How many of the waiting suspects need only a server, and not the end of their prompt's trial."""
        self._reserved: set[str] = set()
        """The servers that have had a trial since the queue was last empty."""

    def is_reserved(self, root: str) -> bool:
        """Whether new requests must keep off this server.

        A new request could crash it and get a suspect blamed. It would also make each trial take longer.
        """
        return root in self._reserved or root in self._trial_servers.values()

    def ban(self, name: str) -> None:
        """Refuses the requests with this prompt key or call id for a while, since clients retry an error."""
        self._banned_until.pop(name, None)
        self._banned_until[name] = time.monotonic() + config.BAN_SECONDS
        if len(self._banned_until) > _MAX_BANS:
            oldest = next(iter(self._banned_until))
            del self._banned_until[oldest]

    async def report_if_deadly(self, record: CrashRecord) -> None:
        """Has a deadly request banned. Call it before the trial ends, as the next may share its prompt."""
        if record.crashes > 1:
            await self._fleet.ban(record.prompt_key, record.call_id if record.has_had_tokens else None)

    def raise_if_deadly(self, record: CrashRecord) -> None:
        """Raises a 422 if the request has crashed two servers, or is banned."""
        if record.crashes > 1 or (self._banned_until and self._is_banned(record)):
            raise refusal(422, _DEADLY_MESSAGE)

    def _is_banned(self, record: CrashRecord) -> bool:
        names = (record.prompt_key, record.call_id or "")
        return any(time.monotonic() < self._banned_until.get(name, 0) for name in names)

    @asynccontextmanager
    async def trial(
        self, record: CrashRecord, candidates: Callable[[], Iterable[str]]
    ) -> AsyncIterator[str | None]:
        """Waits for the suspect's trial, which lasts until the suspect is cleared or the block ends.

        Args:
            record: The suspect's record.
            candidates: Returns the servers that could take the request now, best first.

        Yields:
            The URL of the trial's server, or None if no candidate is left.
        """
        trial = SuspectTrial(self._replica, next(self._trial_numbers), record.prompt_key)
        prompt_lock = self._prompt_locks.setdefault(record.prompt_key, asyncio.Lock())
        holds_prompt_lock = False

        def end_trial() -> None:
            nonlocal holds_prompt_lock
            if holds_prompt_lock:
                holds_prompt_lock = False
                prompt_lock.release()
                self._trial_servers.pop(trial, None)
                task = asyncio.create_task(self._report_end(trial))
                self._ending_tasks.add(task)
                task.add_done_callback(self._ending_tasks.discard)

        try:
            self.waiting += 1
            try:
                holds_prompt_lock = await prompt_lock.acquire()
                root = await self._wait_for_server(trial, candidates)
            finally:
                self.waiting -= 1
            record.on_cleared = end_trial
            yield root
        finally:
            end_trial()

    async def _wait_for_server(
        self, trial: SuspectTrial, candidates: Callable[[], Iterable[str]]
    ) -> str | None:
        self._waiting_for_server += 1
        try:
            async with self._queue_lock:
                while roots := list(candidates()):
                    self._trial_ended.clear()
                    if root := await self._fleet.begin_trial(trial, roots):
                        self._trial_servers[trial] = root
                        self._reserved.add(root)
                        return root
                    with suppress(TimeoutError):  # The end of another replica's trial sets no event here.
                        async with asyncio.timeout(config.TRIAL_POLL):
                            await self._trial_ended.wait()
                return None
        finally:
            self._waiting_for_server -= 1
            if not self._waiting_for_server:
                self._reserved = set()

    async def _report_end(self, trial: SuspectTrial) -> None:
        await self._fleet.end_trial(trial)
        self._trial_ended.set()
