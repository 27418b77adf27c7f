"""Keeps a request that kills servers from killing more than two.

Every request that a server held when it died is a *suspect*, until it has made a little progress elsewhere.
A suspect under which another server dies is *deadly*, and gets an error.

Invariant: a server has at most one suspect *on trial*, and gets no new request meanwhile.
So a death blames no other. And of the suspects
that have one prompt only one is on trial, since each of them could kill a server of its own.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from rl_checkpoint import config
from rl_checkpoint.gateway.answers import refusal

_MOST_REMEMBERED = 10_000
_DEADLY = (
    "two servers have died under this request, with next to no progress between, so it is sent to no other"
)


class Suspicion:
    """What has befallen the servers under one request since it last made progress.

    `prompt` names its prompt and settings. `call_id` names the sample, if it is one that goes on from its
    tokens. A request that does not `show_tokens` shows nothing until it ends.
    """

    def __init__(self, prompt: str, call_id: str | None = None, *, shows_tokens: bool) -> None:
        self.prompt = prompt
        self.call_id = call_id
        self.shows_tokens = shows_tokens
        self.has_tokens = False
        """Whether it has ever had one. If so, its prompt alone kills no server."""
        self.faults = 0
        self.faulted_at = 0.0
        self._stalls = 0
        self._progress = 0
        self.on_cleared: Callable[[], None] = lambda: None

    @property
    def may_leave_a_stall(self) -> bool:
        """A prefill that stalls one server after another must be left to finish on the third."""
        return not (self._stalls > 1 and self.faults)

    def gained(self, tokens: int) -> None:
        self.has_tokens |= tokens > 0
        self._progress += tokens
        if self._progress >= config.TRIAL_TOKENS and (self.faults or self._stalls):
            self.faults = self._stalls = 0
            self.on_cleared()

    def server_died(self) -> None:
        self.faults += 1
        self.faulted_at = time.monotonic()
        self._progress = 0

    def server_stalled(self, *, has_timed_out: bool) -> None:
        """One stall makes no suspect, so that the calls of a hung server all move at once."""
        if has_timed_out and not self.may_leave_a_stall:
            return self.server_died()
        self._stalls += 1
        self._progress = 0
        if self._stalls > 1 and not self.faults:
            self.server_died()


class Trial(NamedTuple):
    """One suspect's turn on a server. `number` tells apart those of a replica."""

    replica: str
    number: int
    prompt: str


class Quarantine:
    """The trials of all replicas. The control has the only one."""

    def __init__(self) -> None:
        self._roots: dict[Trial, str] = {}

    def enter(self, trial: Trial, roots: list[str]) -> str | None:
        """The first of these servers on which the trial may begin now, if there is one."""
        if any(other.prompt == trial.prompt for other in self._roots):
            return None
        taken = set(self._roots.values())
        if root := next((root for root in roots if root not in taken), None):
            self._roots[trial] = root
        return root

    def leave(self, trial: Trial) -> None:
        self._roots.pop(trial, None)

    def forget(self, replica: str) -> None:
        self._roots = {trial: root for trial, root in self._roots.items() if trial.replica != replica}


class TrialInterface(Protocol):
    """What a replica's suspects need of the `Fleet`, which may be in another process."""

    async def begin_trial(self, trial: Trial, roots: list[str]) -> str | None: ...
    async def end_trial(self, trial: Trial) -> None: ...
    async def ban(self, prompt: str, call_id: str | None) -> None: ...


class Suspects:
    """Those of the replica of that name. They take their turns in the order in which they came."""

    def __init__(self, replica: str, fleet: TrialInterface) -> None:
        self._replica = replica
        self._fleet = fleet
        self._numbers = itertools.count()
        self._turn = asyncio.Lock()
        self._turns_of_prompts: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._trials: dict[Trial, str] = {}
        """The server of each."""
        self._has_ended = asyncio.Event()
        self._ending: set[asyncio.Task[None]] = set()
        self._banned_until: dict[str, float] = {}
        self.waiting = 0
        self._queued = 0
        """Those of the waiting ones that need only a server, and not the end of their prompt's trial."""
        self._reserved: set[str] = set()
        """The servers that have had a trial since suspects began to queue."""

    def has_reserved(self, root: str) -> bool:
        """A new request could kill the server under a suspect. It would also lengthen each trial."""
        return root in self._reserved or root in self._trials.values()

    def ban(self, name: str) -> None:
        """Clients retry an error, so a deadly request is refused for a while."""
        self._banned_until.pop(name, None)
        self._banned_until[name] = time.monotonic() + config.BAN_SECONDS
        if len(self._banned_until) > _MOST_REMEMBERED:
            del self._banned_until[next(iter(self._banned_until))]

    async def report_if_deadly(self, suspicion: Suspicion) -> None:
        """Call it before the trial ends, since the next may be of a suspect with the same prompt."""
        if suspicion.faults > 1:
            await self._fleet.ban(suspicion.prompt, suspicion.call_id if suspicion.has_tokens else None)

    def raise_if_deadly(self, suspicion: Suspicion) -> None:
        names = (suspicion.prompt, suspicion.call_id or "") if self._banned_until else ()
        if suspicion.faults > 1 or any(time.monotonic() < self._banned_until.get(name, 0) for name in names):
            raise refusal(422, _DEADLY)

    @asynccontextmanager
    async def trial(
        self, suspicion: Suspicion, candidates: Callable[[], Iterable[str]]
    ) -> AsyncIterator[str | None]:
        """Waits for a server among the `candidates`, best first. It yields None once there is no candidate.

        The trial lasts until the suspect is cleared, or the block ends.
        """
        trial = Trial(self._replica, next(self._numbers), suspicion.prompt)
        of_prompt = self._turns_of_prompts.setdefault(suspicion.prompt, asyncio.Lock())
        has_turn = False

        def end() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                of_prompt.release()
                self._trials.pop(trial, None)
                self._ending.add(task := asyncio.create_task(self._end(trial)))
                task.add_done_callback(self._ending.discard)

        try:
            self.waiting += 1
            try:
                has_turn = await of_prompt.acquire()
                root = await self._begin(trial, candidates)
            finally:
                self.waiting -= 1
            suspicion.on_cleared = end
            yield root
        finally:
            end()

    async def _begin(self, trial: Trial, candidates: Callable[[], Iterable[str]]) -> str | None:
        self._queued += 1
        try:
            async with self._turn:
                while roots := list(candidates()):
                    self._has_ended.clear()
                    if root := await self._fleet.begin_trial(trial, roots):
                        self._trials[trial] = root
                        self._reserved.add(root)
                        return root
                    with suppress(TimeoutError):
                        async with asyncio.timeout(config.TRIAL_POLL):
                            await self._has_ended.wait()
                return None
        finally:
            self._queued -= 1
            if not self._queued:
                self._reserved = set()

    async def _end(self, trial: Trial) -> None:
        await self._fleet.end_trial(trial)
        self._has_ended.set()
