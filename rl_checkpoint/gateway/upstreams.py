"""Sends a replica's requests to the *upstreams*, which are the inference servers behind the gateway.

`Upstreams.request` waits for a server that can take a request, chooses one, and tries another if that fails.
A server is named by its `root`, which is its base URL. What the replica knows of the servers is its `View`: a
snapshot of each server's state and weights, which the control replaces whenever something changes.

Invariant: no request stays on a server that can no longer serve it. Every request is registered as in flight,
and a new view ends it with `MovedError` if its server is down, removed or has unknown weights. A request on a
server that has stalled, or was paused without the gateway, is ended only once another server could take it.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import aiohttp
import numpy as np

from rl_checkpoint import config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.errors import CheckpointError, EngineError, TransientError, WeightsError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.balancing import LoadBalancer
from rl_checkpoint.gateway.error_replies import HTTPStatusError, refusal
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.replica_set import Activity
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.gateway.suspects import CrashRecord, SuspectQueue
from rl_checkpoint.weights.leases import Leases, WatcherMethods
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import (
    BROKEN,
    HttpReply,
    HttpRequest,
    RefusedError,
    ServerClient,
    header,
    json_object,
    open_session,
    send,
)
from rl_checkpoint.wire.streams import ErrorEventError, Stream

T = TypeVar("T")

_STREAMING_LEAD_FACTOR = 20
"""A suspect that streams its tokens clears itself, so the probe behind it waits this many times as long."""
_MAX_SERVER_ERRORS = 2
"""A POST that has got a 5xx from this many servers goes to no other, since it may be what breaks them."""


class MovedError(aiohttp.ClientError):
    """The gateway or a pause has ended an upstream request. Send it again at once: it is no failed try."""


class RoutingNeeds(NamedTuple):
    """Says which servers can take a request."""

    weights: bool = True
    """Whether the server must be serving known weights. Otherwise any reachable server will do."""
    model: str | None = None
    min_version: int = 0
    """The policy version of the tokens that the request continues. No server with older weights gets it."""
    prompt_ids: np.ndarray | None = None
    """The prompt, which leads the request to the server that has it cached."""
    only: str | None = None
    """The one server that must get the request, because the client has named it by `/workers/ID`."""


@dataclass(eq=False)
class _InFlight:
    """One request on one server."""

    root: str
    needs: RoutingNeeds
    crash_record: CrashRecord | None
    credential: str
    cancel_scope: asyncio.Timeout
    """A timeout without a deadline around the request. Rescheduling it ends the request from another task."""
    has_reached_server: bool = False
    move_reason: str | None = None
    """The state of the server for which the request was ended, if it was."""
    replacement_search: asyncio.Task[None] | None = None


class BackgroundAborts:
    """Sends aborts to the servers in the background, so that the requests which they end need not wait."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._tasks: set[asyncio.Task[None]] = set()
        self._unsent_ids: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)

    def abort_stream(self, root: str, credential: str, stream: Stream) -> None:
        """Aborts an unfinished request that we have hung up on, if its server would go on generating."""
        if stream.abort and not stream.is_over:
            self._start(self._client(root, credential).abort(stream))

    def abort_by_id(self, root: str, credential: str, path: str, request_id: str) -> None:
        """Aborts a vLLM request through the route `path`.

        A weight update ends all requests at once, so the ids of one turn of the event loop share one POST.
        """
        destination = (root, credential, path)

        async def send_ids() -> None:
            request_ids = self._unsent_ids.pop(destination)
            with suppress(EngineError):
                await self._client(root, credential).json(path, {"request_ids": request_ids})

        if destination not in self._unsent_ids:
            self._start(send_ids())
        self._unsent_ids[destination].append(request_id)

    async def close(self) -> None:
        """Cancels the aborts that are under way."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _client(self, root: str, credential: str) -> ServerClient:
        return ServerClient(self._session, root, credential, config.SERVER_CONNECT_TIMEOUT)

    def _start(self, abort: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(abort)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class Upstreams:
    """One replica's connection to the inference servers, which all have the same model and settings.

    Args:
        replica: The replica's name.
        fleet: The control's `Fleet`, or on Ray a proxy of it.
        counts: The replica's counts, which the status shows.

    Attributes:
        leases: Tells which policy version sampled the tokens of each running request.
        findings: A cache of probe results, which is cleared when a server joins or restarts.
        suspects: The requests under which a server has died.
        paces: For each server, the estimated seconds per token, by which `ChunkPacer` sizes chunks.
    """

    def __init__(self, replica: str, fleet: Fleet, counts: Counter[tuple[str, str]]) -> None:
        self._fleet = fleet
        self.counts = counts
        self._session = open_session()
        self.leases = Leases(WatcherMethods(fleet.check, fleet.compare))
        self.findings = self.leases.findings
        self.suspects = SuspectQueue(replica, fleet)
        self.aborts = BackgroundAborts(self._session)
        self.balancer = LoadBalancer()
        self.paces: dict[str, float] = {}
        self._in_flight: set[_InFlight] = set()
        self._token_counts: Counter[str] = Counter()
        self._last_token_at: dict[str, float] = {}
        self._waiting = 0
        self._had_known_weights = False
        self._unhealthy_until = 0.0

    async def close(self) -> None:
        """Ends all background work, and closes the connections."""
        await self.leases.close()
        await self.aborts.close()
        await self._session.close()

    # The state of the servers

    @property
    def view(self) -> View:
        """The newest snapshot of the servers' states and weights."""
        return self.leases.view

    def update_view(self, view: View) -> None:
        """Adopts the view if it is the newest, and ends the requests that must leave their server."""
        if not self.leases.show(view):
            return
        if view.known():
            self._had_known_weights = True
        elif view.refusal() and self._had_known_weights:
            self._had_known_weights = False
            self._unhealthy_until = time.monotonic() + config.UNHEALTHY_SECONDS
        healthy = {root for root in view.responsive() if not view.servers[root].says_paused}
        for flight in self._in_flight:
            if flight.root not in healthy and not flight.move_reason:
                flight.move_reason = self._reason_to_move(flight)
                if flight.move_reason:
                    flight.cancel_scope.reschedule(0)

    def _reason_to_move(self, flight: _InFlight) -> str | None:
        """Returns the state of the request's unhealthy server, or None if the request should stay there."""
        needs = flight.needs
        server = self.view.servers.get(flight.root)
        if server is None:
            return "removed"
        state, _ = status.state_of(server)
        if not needs.weights:
            return None if flight.root in self._candidates(needs) else state
        if not server.is_up:
            return "down"
        if server.problem:
            return "unconfirmed"
        # The server is stalled or paused, and may yet finish the request.
        if flight.crash_record and not flight.crash_record.may_leave_stalled_server:
            return None
        if self._candidates(needs):
            return state
        if not flight.replacement_search or flight.replacement_search.done():
            flight.replacement_search = asyncio.create_task(self._search_for_replacement(flight))
        return None

    async def _search_for_replacement(self, flight: _InFlight) -> None:
        """Waits for a server, which starts the fingerprint check that a newly joined one needs."""
        with suppress(CheckpointError):
            await self.leases.serving(flight.needs.model, flight.credential, flight.needs.min_version)

    def activity(self) -> Activity:
        """Returns this replica's requests and tokens on each server, by which the control finds stalls."""
        running = +self.balancer.load  # The plus drops the servers with no request.
        return Activity(running, dict(self._token_counts), self._waiting + self.suspects.waiting)

    def add_tokens(self, root: str, count: int) -> None:
        """Counts tokens that have come from a server, which show that it is alive and not stalled."""
        if count:
            self._token_counts[root] += count
            self._last_token_at[root] = time.monotonic()

    def check_health(self) -> None:
        """Raises a 503 if no server can generate, now or at the end of a pause.

        Unknown weights raise only for a while, since a trainer that starts waits for `/health` before it
        sends any weights.
        """
        view = self.view
        if cause := view.refusal():
            if time.monotonic() < self._unhealthy_until:
                raise _unknown_weights_error(cause)
        elif not view.is_updating and all(view.servers[root].is_draining for root in view.responsive()):
            raise refusal(503, f"no upstream serves: {status.of_fleet(view)}")

    async def wait_for_servers(self, model: str | None, credential: str, min_version: int = 0) -> list[str]:
        """Waits until some servers serve `model` at `min_version` or later, and returns their URLs.

        Raises:
            HTTPStatusError: 503 if the weights of all live servers are unknown, or the wait has timed out.
                If the servers refuse the fingerprint check, as for a wrong credential, the status is theirs.
        """
        try:
            with self._counted_as_waiting():
                async with asyncio.timeout(config.UPSTREAM_WAIT):
                    return await self.leases.serving(model, credential, min_version)
        except WeightsError as error:
            self._unhealthy_until = time.monotonic() + config.UNHEALTHY_SECONDS
            raise _unknown_weights_error(error) from None
        except RefusedError as error:
            raise refusal(error.status, str(error)) from None
        except TimeoutError:
            cause = status.of_fleet(self.view)
            raise refusal(503, f"no upstream has served for {config.UPSTREAM_WAIT:.0f} s: {cause}") from None

    async def wait_until_one_is_up(self) -> None:
        """Waits until a server is up, whatever its weights, for at most as long as a generation would."""
        with self._counted_as_waiting(), suppress(TimeoutError):
            async with asyncio.timeout(config.UPSTREAM_WAIT):
                while not self._is_any_up():
                    await asyncio.sleep(config.UPSTREAM_POLL_DOWN)

    def _is_any_up(self) -> bool:
        return any(server.is_up for server in self.view.servers.values())

    @contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        """Counts a request in the status's `waiting` for the length of the block."""
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    def _candidates(self, needs: RoutingNeeds) -> list[str]:
        """Returns the servers that could take the request now."""
        view = self.view
        if needs.weights:
            return view.serving(needs.model, needs.min_version)
        if needs.only:
            return [needs.only] if needs.only in view.servers else []
        up = [root for root, server in view.servers.items() if server.is_up]
        return view.responsive() or view.known() or up or list(view.servers)

    # Sending requests

    @asynccontextmanager
    async def request(
        self,
        message: HttpRequest,
        needs: RoutingNeeds,
        crash_record: CrashRecord | None = None,
        *,
        on_send: Callable[[str], None] | None = None,
        read_timeout: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request to one server after another, until one takes it.

        Args:
            message: The request.
            needs: Which servers can take it.
            crash_record: The request's record, if it could be what crashes a server. Pass the same record
                when you send the request again.
            on_send: Called with a server's URL just before the request goes there.
            read_timeout: The most seconds to wait for each read.

        Yields:
            The response, whose body is still unread. Its status may be an error that any server would give.

        Raises:
            HTTPStatusError: No server can take the request, or it is deadly, or each server that was tried
                has answered 404, 429 or 5xx. In that case the error has the last such reply.
            MovedError: The request was taken off its server while the caller read the response.
            aiohttp.ClientError, TimeoutError: The response broke off.
        """
        error_replies: dict[str, HttpReply] = {}
        credential = header(message.headers, "authorization")
        failures = 0
        while failures < DEFAULT_RETRIES + len(self.view.servers):
            if crash_record:
                self.suspects.raise_if_deadly(crash_record)
            if needs.weights:
                roots = await self.wait_for_servers(needs.model, credential, needs.min_version)
            else:
                roots = self._candidates(needs)
            roots = [root for root in roots if root not in error_replies]
            if not roots:
                break
            has_yielded = False
            try:
                async with self._occupy_server(roots, needs, crash_record, credential) as flight:
                    if on_send:
                        on_send(flight.root)
                    if response := await self._send_once(flight, message, read_timeout, error_replies):
                        has_yielded = True
                        async with response, self._check_server_on_error(flight.root):
                            yield response
                        return
            except MovedError:
                if has_yielded:
                    raise
                continue
            failures += 1
            server_errors = sum(answer.status >= 500 for answer in error_replies.values())
            if server_errors >= _MAX_SERVER_ERRORS and message.method != "GET":
                break
            if not (needs.weights or self._is_any_up()):
                break
        if crash_record:
            self.suspects.raise_if_deadly(crash_record)
        if error_replies:
            _, last_reply = error_replies.popitem()
            raise HTTPStatusError(last_reply)
        if not self.view.servers:
            raise refusal(503, f"no upstream serves: {status.of_fleet(self.view)}")
        raise refusal(502, "no upstream answers")

    async def probe(self, credential: str, ask: Callable[[ServerClient], Awaitable[T]]) -> T:
        """Runs `ask`, which makes its own requests, on one server. It starts over if that stops serving."""
        while True:
            roots = await self.wait_for_servers(None, credential)
            with suppress(MovedError):
                async with self._occupy_server(roots, RoutingNeeds(), None, credential) as flight:
                    try:
                        return await ask(ServerClient(self._session, flight.root, credential))
                    except TransientError:
                        await self._fleet.ask_if_paused(flight.root)
                        await self.leases.check(flight.root)
                        if flight.root in self._candidates(flight.needs):
                            raise

    @asynccontextmanager
    async def _occupy_server(
        self, roots: list[str], needs: RoutingNeeds, crash_record: CrashRecord | None, credential: str
    ) -> AsyncIterator[_InFlight]:
        """Chooses one of the servers, and registers a request on it for the length of the block.

        It raises `MovedError` if none of them is free now, or if a new view ends the request.
        """
        suspect = crash_record if crash_record and crash_record.crashes else None
        async with AsyncExitStack() as trial_stack:
            if suspect:
                root = await self._begin_trial(trial_stack, roots, needs, suspect)
            else:
                root = await self._choose(roots, needs, avoids_trials=crash_record is not None)
            restarts_before = self.view.servers[root].restarts
            flight = _InFlight(root, needs, crash_record, credential, asyncio.timeout(None))
            began = time.monotonic()
            # A request that needs no weights, such as a health check, is no load. If it were, the stall
            # detector would probe an idle server, and a probe crashes one that was put to sleep.
            load = int(needs.weights)
            self.balancer.load[root] += load
            try:
                async with flight.cancel_scope:
                    self._in_flight.add(flight)
                    if suspect:
                        await self._prepare_trial(trial_stack, flight, suspect)
                    yield flight
            except TimeoutError:
                if not flight.cancel_scope.expired():
                    raise
                self.counts["moves", str(flight.move_reason)] += 1
                raise MovedError(f"{root} is {flight.move_reason}") from None
            finally:
                self._in_flight.discard(flight)
                self.balancer.load[root] -= load
                if flight.replacement_search:
                    flight.replacement_search.cancel()
                if crash_record and flight.has_reached_server and (server := self.view.servers.get(root)):
                    if not server.is_up or server.restarts > restarts_before:
                        crash_record.add_crash()
                    elif server.is_stalled:
                        has_timed_out = time.monotonic() > began + config.SERVER_SILENCE_TIMEOUT
                        crash_record.add_stall(has_timed_out=has_timed_out)

    async def _choose(self, roots: list[str], needs: RoutingNeeds, *, avoids_trials: bool) -> str:
        """Chooses a server for a request that is no suspect.

        The gateway's own requests do not avoid the servers with trials, since a suspect may be waiting for
        one.
        """
        if not needs.weights:
            return roots[0]
        if avoids_trials:
            roots = [root for root in roots if not self.suspects.is_reserved(root)]
        if not roots:
            with self._counted_as_waiting():
                await asyncio.sleep(config.TRIAL_POLL)
            raise MovedError
        return roots[0] if len(self.view.servers) == 1 else self.balancer.choose(roots, needs.prompt_ids)

    async def _send_once(
        self,
        flight: _InFlight,
        message: HttpRequest,
        read_timeout: float | None,
        error_replies: dict[str, HttpReply],
    ) -> aiohttp.ClientResponse | None:
        """Returns the server's response, or None if another try may do better.

        If the server has answered with an error and should not be tried again, that goes into
        `error_replies`.
        """
        root = flight.root
        flight.has_reached_server = True
        try:
            response = await send(self._session, root, message, read_timeout)
            if response.status < 500 and response.status not in (404, 429):
                return response
            answer = await HttpReply.read(response)
        except BROKEN as error:
            flight.has_reached_server = not isinstance(error, aiohttp.ClientConnectorError)
            await self.leases.check(root, after_a_fault=True)
            return None
        if flight.needs.weights and admin.says_paused(json_object(answer.body) or {}):
            await self._move_off_paused_server(root)
        # A POST that got its 5xx from a dying server may go there again after a restart.
        is_up = answer.status < 500 or await self.leases.check(root, after_a_fault=True)
        if is_up or message.method == "GET":
            error_replies[root] = answer
        return None

    @asynccontextmanager
    async def _check_server_on_error(self, root: str) -> AsyncIterator[None]:
        """Checks the server if the block fails, so that the view shows the caller whether it is still up."""
        try:
            yield
        except ErrorEventError as error:
            if admin.says_paused(error.event):
                await self._move_off_paused_server(root)
            if error.status >= 500:
                await self.leases.check(root, after_a_fault=True)
            raise
        except BROKEN:
            await self.leases.check(root, after_a_fault=True)
            raise

    async def _move_off_paused_server(self, root: str) -> None:
        """Has the control look at a server that says it is paused, and raises `MovedError` after a moment."""
        await asyncio.gather(self._fleet.ask_if_paused(root), asyncio.sleep(config.UPSTREAM_POLL_DOWN))
        raise MovedError(f"{root} is paused")

    # Trials of suspects, which suspects.py explains

    async def _begin_trial(
        self, trial_stack: AsyncExitStack, roots: list[str], needs: RoutingNeeds, suspect: CrashRecord
    ) -> str:
        """Waits for the suspect's trial, and returns its server. The trial ends with `trial_stack`."""
        ruled_out = set(self._candidates(needs)) - set(roots)

        def candidates() -> list[str]:
            usable = (root for root in self._candidates(needs) if root not in ruled_out)
            return sorted(usable, key=lambda root: self.balancer.load[root])

        root = await trial_stack.enter_async_context(self.suspects.trial(suspect, candidates))
        self.suspects.raise_if_deadly(suspect)  # The trial before it may have got its prompt banned.
        trial_stack.push_async_callback(self.suspects.report_if_deadly, suspect)
        if root is None or root not in self._candidates(needs):
            raise MovedError
        return root

    async def _prepare_trial(
        self, trial_stack: AsyncExitStack, flight: _InFlight, suspect: CrashRecord
    ) -> None:
        """Makes sure that the trial's server is alive, and schedules the probe that can clear the suspect."""
        root = flight.root
        # Servers often die together. A suspect must not be blamed for one that was dead before its trial.
        if self._last_token_at.get(root, 0) < max(suspect.crashed_at, time.monotonic() - config.GRACE):
            if await self._fleet.probe(root) is False:
                await self.leases.check(root, after_a_fault=True)
            if root not in self._candidates(flight.needs):  # It is down, or an update has begun meanwhile.
                raise MovedError

        async def clear_by_probe() -> None:
            # A server takes requests in order. So once a later probe has its tokens, the suspect has had as
            # many, even if it is not streamed and shows none.
            await asyncio.sleep(config.TRIAL_LEAD * (_STREAMING_LEAD_FACTOR if suspect.streams_tokens else 1))
            while suspect.crashes and await self._fleet.probe(root) is False:
                await asyncio.sleep(config.TRIAL_LEAD)
            suspect.add_tokens(config.TRIAL_TOKENS)

        trial_stack.callback(asyncio.create_task(clear_by_probe()).cancel)


def _unknown_weights_error(cause: object) -> HTTPStatusError:
    advice = f"Send a weight update, or POST to {CONTROL}confirm if you know that the weights are right"
    return refusal(503, f"no upstream is known to hold the right weights ({cause}). {advice}")
