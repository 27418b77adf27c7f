"""A replica's HTTP face: keys and limits, and whether a request is recorded, passed through or its own."""

import asyncio
import logging
import re
import socket
from contextlib import suppress
from functools import partial

from aiohttp import web

from rl_checkpoint import config
from rl_checkpoint.gateway import access, control_routes, settings, worker_routes
from rl_checkpoint.gateway.answers import AnswerError, error_answer, refusal
from rl_checkpoint.gateway.caller import Caller, suspicion_of
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.replies import Reply, response_of
from rl_checkpoint.gateway.routes.exchange import NotContinuedError, Recorded, compact
from rl_checkpoint.gateway.routes.whole import GENERATES, Whole
from rl_checkpoint.gateway.traffic import Traffic
from rl_checkpoint.gateway.upstreams import Needs
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, Answer, Message, json_object, passed_on
from rl_checkpoint.wire.settings import only_scores

log = logging.getLogger("rl_checkpoint")

_OWN_ADDRESS = re.compile(r"/workers/([A-Za-z0-9.-]+)(/.*)")
_HEALTH = ("/health", "/health_generate")
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What aiohttp puts in the place of a byte that is not UTF-8."""


class _Refuser(asyncio.Protocol):
    """Answers a connection that is over the limit."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        body = error_answer(
            503, f"the gateway has its limit of {settings.MAX_CONNECTIONS:,} connections"
        ).body
        head = b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nConnection: close\r\n"
        transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        # Closing at once, with the request unread, would reset the connection before the client sees this.
        asyncio.get_running_loop().call_later(config.GRACE, transport.close)


class Server:
    """It accepts connections between `listen` and `close`."""

    def __init__(self, replica: Replica, chosen: settings.Settings) -> None:
        self._replica, self._settings = replica, chosen
        self._connections: set[asyncio.BaseProtocol] = set()
        self._own_routes = dict.fromkeys(chosen.update_routes, admin.UPDATE)
        self._own_routes |= dict.fromkeys(chosen.broadcast_routes, admin.BROADCAST)
        self._open_requests = 0
        self._is_draining = False
        self._traffic = Traffic(replica.counts, requires_recording=chosen.require_recorded)

    async def listen(self, where: int | socket.socket) -> int:
        """Returns the port, which the system picks if it is 0. Replicas on one machine share theirs."""
        app = web.Application(client_max_size=settings.MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # aiohttp's own logger would quote the headers of a malformed request.
        quiet = logging.Logger("aiohttp", logging.CRITICAL)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=quiet,
            keepalive_timeout=config.CLIENT_KEEPALIVE,
            shutdown_timeout=config.GRACE,
        )
        await self._runner.setup()
        serve = partial(asyncio.get_running_loop().create_server, self._accept, backlog=settings.BACKLOG)
        if isinstance(where, socket.socket):
            self._listener = await serve(sock=where)
        else:
            self._listener = await serve(self._settings.host, where, reuse_port=self._settings.replicas > 1)
        return int(self._listener.sockets[0].getsockname()[1])

    def _accept(self) -> asyncio.BaseProtocol:
        assert self._runner.server is not None
        if len(self._connections) >= settings.MAX_CONNECTIONS:
            self._connections = set(self._runner.server.connections)
            if len(self._connections) >= settings.MAX_CONNECTIONS:
                return _Refuser()
        self._connections.add(handler := self._runner.server())
        return handler

    async def drain(self) -> None:
        """Takes no more generations, and gives the open requests a moment to end."""
        self._is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(config.DRAIN_SECONDS):
                while self._open_requests:
                    await asyncio.sleep(Clock.poll)

    async def close(self) -> None:
        """Breaks every connection, so that its client retries and finds its call after the restart."""
        self._listener.close()
        self._replica.is_closing = True
        for handler in self._runner.server.connections if self._runner.server else ():
            if handler.transport:
                handler.transport.abort()
        await self._runner.cleanup()
        await self._replica.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._open_requests += 1
        try:
            answer = await self._route(request)
        except AnswerError as error:
            answer = error.answer
        except Exception as error:
            if not isinstance(error, ConnectionError):
                log.exception("%s %s failed", request.method, request.path)
            answer = error_answer(500, f"the gateway failed: {type(error).__name__}")
        finally:
            self._open_requests -= 1
        return response_of(answer) if isinstance(answer, Answer) else answer

    async def _route(self, request: web.Request) -> web.StreamResponse | Answer:
        access.check(request, self._settings)
        path, target, replica = request.path, request.rel_url.raw_path_qs, self._replica
        headers = access.for_upstream(request, self._settings)
        if any(map(_UNDECODED.search, [*request.headers, *request.headers.values(), request.raw_path])):
            raise refusal(400, "a header or the path has bytes that are not UTF-8")
        only = None
        if own := _OWN_ADDRESS.fullmatch(request.rel_url.raw_path):
            only = self._upstream_with_id(own[1])
            path, target = path[own.start(2) :], target[own.start(2) :]
        message = Message(request.method, target, headers, await _body(request))
        if path.startswith(settings.CONTROL):
            route = path.removeprefix(settings.CONTROL)
            return await control_routes.answer(replica.control, replica.fleet, route, message)
        if not own and (
            path in worker_routes.OLDER_ROUTES or f"{path}/".startswith(f"{worker_routes.WORKERS}/")
        ):
            return await worker_routes.answer(replica.fleet, request.rel_url.raw_path, request.query, message)
        if (admin_route := self._own_routes.get(path, admin.route_of(path, message))) is not None:
            return await replica.fleet.forward(admin_route, path, message, only)
        if path == "/finish_session":  # SkyRL tells its router so after each episode.
            return Answer.of({})
        if path.endswith("/") and GENERATES.fullmatch(path.rstrip("/")):
            # The upstream's own redirect would send the client past the gateway.
            url = request.rel_url.with_path("/" + request.path.strip("/")).with_query(request.query)
            return Answer(307, [("Location", str(url))], b"")
        if request.method != "POST" or not GENERATES.fullmatch(path):
            return await self._pass_through(request, message, self._needs_of(request.method, path, only))
        self._refuse_if_draining()
        body, caller = json_object(message.body), Caller(replica.upstreams, headers, access.owner_of(request))
        if body and only_scores(body):  # Its reply is large, and costs only a prefill.
            replica.counts["passed_through", "scoring"] += 1
            return await caller.answer(target, body, is_the_clients=True)
        if not self._traffic.can_record(path, body):
            return await self._pass_through(request, message, Needs())
        assert body is not None
        del message  # A running request holds its prompt only once, as an array.
        return await self._record(request, Whole(path, target, compact(body), caller))

    def _upstream_with_id(self, name: str) -> str:
        for root in self._replica.upstreams.view.servers:
            if settings.worker_id(root) == name:
                return root
        raise refusal(404, f"no upstream has the id {name}: GET {worker_routes.WORKERS} lists them")

    def _refuse_if_draining(self) -> None:
        if self._is_draining:
            raise refusal(503, "the gateway is stopping")

    def _needs_of(self, method: str, path: str, only: str | None) -> Needs:
        """For a request that is neither a generation nor a known admin request. It may be refused."""
        upstreams = self._replica.upstreams
        if path in _HEALTH:
            self._refuse_if_draining()
            if not only:
                upstreams.check_health()
        only_reads = method in ("GET", "HEAD", "OPTIONS")
        runs_the_model = not only_reads and bool(admin.MODEL_ROUTES.fullmatch(path))
        is_known = only_reads or runs_the_model or bool(admin.TEXT_ROUTES.fullmatch(path))
        if not (is_known or only) and len(upstreams.view.servers) > 1:
            raise refusal(
                409, f"the gateway does not know {method} {path[:200]}, which could leave its servers with "
                "different weights, so it has sent it to none: name it in --update-route if it changes the "
                "weights, or else in --broadcast-route, or send it to one server's own address"
            )  # fmt: skip
        if method == "POST" and path.startswith("/v1/audio/"):
            self._traffic.passes(path, "audio", "a sound file")
        else:
            self._replica.counts["passed_through", "other_route"] += 1
        may_generate = runs_the_model or (not (is_known or only) and path.startswith("/v1/"))
        return Needs(may_generate, only=None if may_generate else only)

    async def _record(self, request: web.Request, whole: Whole) -> web.StreamResponse:
        try:
            return await self._reply(
                request, await self._traffic.continued(whole.path, whole.body, whole.caller)
            )
        except NotContinuedError as error:
            why = error.reason, error.cause
        return await self._reply(request, await self._traffic.whole(whole, *why))

    async def _reply(self, request: web.Request, exchange: Recorded) -> web.StreamResponse:
        async with self._replica.generating(exchange) as generation:
            return await Reply(request, exchange, generation).send()

    async def _pass_through(self, request: web.Request, message: Message, needs: Needs) -> web.StreamResponse:
        suspicion = suspicion_of(message) if message.method == "POST" and not needs.only else None
        response = web.StreamResponse()
        try:
            async with self._replica.upstreams.request(message, needs, suspicion) as given:
                response = web.StreamResponse(status=given.status, headers=passed_on(given.headers.items()))
                await response.prepare(request)
                async for data in given.content.iter_any():
                    await response.write(data)
        except BROKEN:  # The client must not take a part of the reply for the whole.
            if request.transport:
                request.transport.abort()
        return response


async def _body(request: web.Request) -> bytes:
    """`request.read` would keep it for as long as the request runs."""
    body = bytearray()
    try:
        while max(len(body), request.content_length or 0) <= settings.MAX_BODY_BYTES:
            if not (data := await request.content.readany()):
                return bytes(body)
            body += data
    except web.RequestPayloadError:
        raise refusal(400, "the request's body is cut short, or not in its Content-Encoding") from None
    raise refusal(413, f"a request's body may have {settings.MAX_BODY_BYTES:,} bytes")
