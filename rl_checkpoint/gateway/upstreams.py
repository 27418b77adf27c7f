"""A replica's requests to the upstreams: which one gets a request, and when another is tried.

Invariant: every request is a *flight*, and a flight does not outlast its upstream's use. It is ended when
that upstream is down or removed, and when it has stalled, or was paused around us, and another could take
the request.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import aiohttp
import numpy as np

from rl_checkpoint import config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.errors import CheckpointError, TransientError, WeightsError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.balancing import Balancer
from rl_checkpoint.gateway.chunks import Chunks
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.members import Activity
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.gateway.suspects import Suspects, Suspicion
from rl_checkpoint.weights.leases import Evidence, Leases
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import (
    BROKEN,
    Answer,
    Client,
    Message,
    RefusedError,
    header,
    json_object,
    open_session,
    send,
)
from rl_checkpoint.wire.streams import ErrorEventError

T = TypeVar("T")

_PATIENCE = 20
"""A suspect that would show its tokens gets this many times the head start over its probe."""
_MOST_SERVER_ERRORS = 2
"""A POST that has got a 5xx from this many upstreams goes to no other: it may be what breaks them."""


class MovedError(aiohttp.ClientError):
    """We have ended an upstream request, or a pause has. Send it again at once."""


class Needs(NamedTuple):
    """Which upstreams can take a request."""

    weights: bool = True
    """Without it, any will do that is reachable."""
    model: str | None = None
    since: int = 0
    """The version of the tokens from which it goes on."""
    ids: np.ndarray | None = None
    """Its prompt, by which it finds its prefix cache."""
    only: str | None = None
    """The upstream to whose own address it has come."""


@dataclass(eq=False)
class _Flight:
    root: str
    needs: Needs
    suspicion: Suspicion | None
    credential: str
    scope: asyncio.Timeout
    is_sent: bool = False
    ended_for: str | None = None
    looking: asyncio.Task[None] | None = None
    """It looks for another upstream, once this one has stalled."""


def _without_weights(cause: object) -> AnswerError:
    advice = f"Send a weight update, or POST to {CONTROL}confirm if you know that the weights are right"
    return refusal(503, f"no upstream is known to hold the right weights ({cause}). {advice}")


class Upstreams:
    """The servers, as the replica of that name uses them. They are started alike."""

    def __init__(self, replica: str, fleet: Fleet, counts: Counter[tuple[str, str]]) -> None:
        self._fleet = fleet
        self.counts = counts
        self.session = open_session()
        self.leases = Leases(Evidence(fleet.check, fleet.compare))
        self.findings = self.leases.findings
        self.suspects = Suspects(replica, fleet)
        self.chunks = Chunks(self.session)
        self.aborting: set[asyncio.Task[None]] = set()
        self._balancer = Balancer()
        self._flights: set[_Flight] = set()
        self._tokens: Counter[str] = Counter()
        self._token_at: dict[str, float] = {}
        self._waiting = 0
        self._was_serving = False
        self._unhealthy_until = 0.0

    @property
    def view(self) -> View:
        return self.leases.view

    def show(self, view: View) -> None:
        if not self.leases.show(view):
            return
        if view.refusal() and self._was_serving:
            self._unhealthy_until = time.monotonic() + config.UNHEALTHY_SECONDS
        self._was_serving = bool(view.known()) or (self._was_serving and not view.refusal())
        staying = {root for root in view.responsive() if not view.servers[root].says_paused}
        for flight in self._flights:
            if flight.root not in staying and not flight.ended_for and (why := self._why_ended(flight)):
                flight.ended_for = why
                flight.scope.reschedule(0)

    def _why_ended(self, flight: _Flight) -> str | None:
        needs, server = flight.needs, self.view.servers.get(flight.root)
        if server is None:
            return "removed"
        if not needs.weights:
            return None if flight.root in self._candidates(needs) else status.state_of(server)[0]
        if not server.is_up or server.problem:
            return "unconfirmed" if server.is_up else "down"
        if flight.suspicion and not flight.suspicion.may_leave_a_stall:
            return None
        if self._candidates(needs):
            return status.state_of(server)[0]
        if not flight.looking or flight.looking.done():
            flight.looking = asyncio.create_task(self._look_for_another(flight))
        return None

    async def _look_for_another(self, flight: _Flight) -> None:
        """A server that has just joined serves once its fingerprint is compared, which this brings about."""
        with suppress(CheckpointError):
            await self.leases.serving(flight.needs.model, flight.credential, flight.needs.since)

    def activity(self) -> Activity:
        return Activity(+self._balancer.load, dict(self._tokens), self._waiting + self.suspects.waiting)

    def note_tokens(self, root: str, count: int) -> None:
        if count:
            self._tokens[root] += count
            self._token_at[root] = time.monotonic()

    def note(self, ids: np.ndarray, root: str) -> None:
        """The next turn of these ids should go to `root`."""
        self._balancer.note(ids, root)

    def check_health(self) -> None:
        """Raises while no upstream can generate, now or at the end of a pause.

        It does not raise for good for unknown weights, since a trainer that starts waits for `/health` before
        it sends any.
        """
        view = self.view
        if cause := view.refusal():
            if time.monotonic() < self._unhealthy_until:
                raise _without_weights(cause)
        elif not (view.is_updating or any(not view.servers[root].is_draining for root in view.responsive())):
            raise refusal(503, f"no upstream serves: {status.of_fleet(view)}")

    async def close(self) -> None:
        await self.leases.close()
        await self.chunks.close()
        await self.session.close()

    async def serving(self, model: str | None, credential: str, since: int = 0) -> list[str]:
        """Waits for upstreams on which a call of this model may go on from tokens of version `since`."""
        self._waiting += 1
        try:
            async with asyncio.timeout(config.UPSTREAM_WAIT):
                return await self.leases.serving(model, credential, since)
        except WeightsError as error:
            self._unhealthy_until = time.monotonic() + config.UNHEALTHY_SECONDS
            raise _without_weights(error) from None
        except RefusedError as error:
            raise refusal(error.status, str(error)) from None
        except TimeoutError:
            why = status.of_fleet(self.view)
            raise refusal(503, f"no upstream has served for {config.UPSTREAM_WAIT:.0f} s: {why}") from None
        finally:
            self._waiting -= 1

    def _candidates(self, needs: Needs) -> list[str]:
        view = self.view
        if needs.weights:
            return view.serving(needs.model, needs.since)
        if needs.only:
            return [needs.only] if needs.only in view.servers else []
        up = [root for root, server in view.servers.items() if server.is_up]
        return view.responsive() or view.known() or up or list(view.servers)

    @asynccontextmanager
    async def request(
        self,
        message: Message,
        needs: Needs,
        suspicion: Suspicion | None = None,
        *,
        on_send: Callable[[str], None] | None = None,
        silence: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the response of the first upstream that takes the request.

        An error that another upstream might not give is raised as it came, once the others have given it too.
        `on_send` is told each upstream that is tried, and `silence` limits each read. If the response does
        not come to its end, one of `BROKEN` is raised. Ask again with the same `suspicion`.
        """
        refused: dict[str, Answer] = {}
        credential = header(message.headers, "authorization")
        failures = 0
        while failures < DEFAULT_RETRIES + len(self.view.servers):
            if suspicion:
                self.suspects.raise_if_deadly(suspicion)
            roots = await self.serving(needs.model, credential, needs.since) if needs.weights else None
            if not (roots := [root for root in roots or self._candidates(needs) if root not in refused]):
                break
            is_given = False
            try:
                async with self._flight(roots, needs, suspicion, credential) as flight:
                    if on_send:
                        on_send(flight.root)
                    if response := await self._try(flight, message, silence, refused):
                        is_given = True
                        async with response, self._examined(flight.root):
                            yield response
                        return
            except MovedError:
                if is_given:
                    raise
                continue
            failures += 1
            errors = sum(answer.status >= 500 for answer in refused.values())
            if errors >= _MOST_SERVER_ERRORS and message.method != "GET":
                break
            if not (needs.weights or any(server.is_up for server in self.view.servers.values())):
                break
        if suspicion:
            self.suspects.raise_if_deadly(suspicion)
        if not (refused or self.view.servers):
            raise refusal(503, f"no upstream serves: {status.of_fleet(self.view)}")
        raise AnswerError(refused.popitem()[1]) if refused else refusal(502, "no upstream answers")

    async def probe(self, credential: str, ask: Callable[[Client], Awaitable[T]]) -> T:
        """Runs a probe that makes its own requests on one upstream. It starts over if that is given up."""
        while True:
            roots = await self.serving(None, credential)
            with suppress(MovedError):
                async with self._flight(roots, Needs(), None, credential) as flight:
                    try:
                        return await ask(Client(self.session, flight.root, credential))
                    except TransientError:
                        await self._fleet.ask_if_paused(flight.root)
                        await self.leases.check(flight.root)
                        if flight.root in self._candidates(flight.needs):
                            raise

    @asynccontextmanager
    async def _flight(
        self, roots: list[str], needs: Needs, suspicion: Suspicion | None, credential: str
    ) -> AsyncIterator[_Flight]:
        """Takes one of these upstreams. It raises `MovedError` if that is given up, or none is to be had."""
        suspect = suspicion if suspicion and suspicion.faults else None
        async with AsyncExitStack() as trial:
            if suspect:
                root = await self._begin_trial(trial, roots, needs, suspect)
            else:
                root = await self._pick(roots, needs, suspicion)
            restarts, load = self.view.servers[root].restarts, self._balancer.load
            flight = _Flight(root, needs, suspicion, credential, asyncio.timeout(None))
            began = time.monotonic()
            # A health check is no load. If it were, an idle server would be probed, perhaps in its sleep.
            load[root] += needs.weights
            try:
                async with flight.scope:
                    self._flights.add(flight)
                    if suspect:
                        await self._prepare_trial(trial, flight, suspect)
                    yield flight
            except TimeoutError:
                if not flight.scope.expired():
                    raise
                self.counts["moves", str(flight.ended_for)] += 1
                raise MovedError(f"{root} is {flight.ended_for}") from None
            finally:
                self._flights.discard(flight)
                load[root] -= needs.weights
                if flight.looking:
                    flight.looking.cancel()
                if suspicion and flight.is_sent and (server := self.view.servers.get(root)):
                    if not server.is_up or server.restarts > restarts:
                        suspicion.server_died()
                    elif server.is_stalled:
                        suspicion.server_stalled(
                            has_timed_out=time.monotonic() > began + config.SERVER_SILENCE_TIMEOUT
                        )

    async def _pick(self, roots: list[str], needs: Needs, suspicion: Suspicion | None) -> str:
        """Our own requests may go to a reserved server, since a suspect may be waiting for one of them."""
        if not needs.weights:
            return roots[0]
        if not (free := [root for root in roots if not (suspicion and self.suspects.has_reserved(root))]):
            self._waiting += 1
            try:
                await asyncio.sleep(config.TRIAL_POLL)
            finally:
                self._waiting -= 1
            raise MovedError
        return free[0] if len(self.view.servers) == 1 else self._balancer.choose(free, needs.ids)

    async def _begin_trial(
        self, trial: AsyncExitStack, roots: list[str], needs: Needs, suspect: Suspicion
    ) -> str:
        ruled_out = set(self._candidates(needs)) - set(roots)

        def candidates() -> list[str]:
            usable = (root for root in self._candidates(needs) if root not in ruled_out)
            return sorted(usable, key=self._balancer.load.__getitem__)

        root = await trial.enter_async_context(self.suspects.trial(suspect, candidates))
        self.suspects.raise_if_deadly(suspect)
        trial.push_async_callback(self.suspects.report_if_deadly, suspect)
        if root is None or root not in self._candidates(needs):
            raise MovedError
        return root

    async def _prepare_trial(self, trial: AsyncExitStack, flight: _Flight, suspect: Suspicion) -> None:
        """Servers often die together, so one must be seen to be alive before a suspect is blamed for it."""
        root = flight.root
        if self._token_at.get(root, 0) < max(suspect.faulted_at, time.monotonic() - config.GRACE):
            if await self._fleet.probe(root) is False:
                await self.leases.check(root, after_a_fault=True)
            if root not in self._candidates(flight.needs):  # It is down, or an update has begun meanwhile.
                raise MovedError

        async def probe_behind() -> None:
            """A server takes requests in turn, so the suspect has had its tokens when a later probe has."""
            await asyncio.sleep(config.TRIAL_LEAD * (_PATIENCE if suspect.shows_tokens else 1))
            while suspect.faults and await self._fleet.probe(root) is False:
                await asyncio.sleep(config.TRIAL_LEAD)
            suspect.gained(config.TRIAL_TOKENS)

        trial.callback(asyncio.create_task(probe_behind()).cancel)

    async def _try(
        self, flight: _Flight, message: Message, silence: float | None, refused: dict[str, Answer]
    ) -> aiohttp.ClientResponse | None:
        root = flight.root
        flight.is_sent = True
        try:
            response = await send(self.session, root, message, silence)
            if response.status < 500 and response.status not in (404, 429):
                return response
            answer = await Answer.read(response)
        except BROKEN as error:
            flight.is_sent = not isinstance(error, aiohttp.ClientConnectorError)
            await self.leases.check(root, after_a_fault=True)
            return None
        if flight.needs.weights and admin.says_paused(json_object(answer.body) or {}):
            await self._sit_out_pause(root)
        if (
            answer.status < 500
            or await self.leases.check(root, after_a_fault=True)
            or message.method == "GET"
        ):
            refused[root] = answer
        return None

    @asynccontextmanager
    async def _examined(self, root: str) -> AsyncIterator[None]:
        """After a fault in a response, the view says whether its upstream is still up."""
        try:
            yield
        except ErrorEventError as error:
            if admin.says_paused(error.event):
                await self._sit_out_pause(root)
            if error.status >= 500:
                await self.leases.check(root, after_a_fault=True)
            raise
        except BROKEN:
            await self.leases.check(root, after_a_fault=True)
            raise

    async def _sit_out_pause(self, root: str) -> None:
        await asyncio.gather(self._fleet.ask_if_paused(root), asyncio.sleep(config.UPSTREAM_POLL_DOWN))
        raise MovedError(f"{root} is paused")
