"""The gateway's HTTP server. Each replica has one, and every client request enters here.

It checks the key and the limits, and then sends the request one of these ways:

- The gateway's own routes, under `/rl-checkpoint/` and `/workers`, are answered by the control.
- Admin requests, such as pauses and weight updates, go through the control's `Fleet` to the servers.
- Generations are recorded by the replica, if they can be.
- Anything else passes through to an upstream server.
"""

import asyncio
import logging
import re
import socket
from contextlib import suppress
from functools import partial

from aiohttp import web

from rl_checkpoint import config
from rl_checkpoint.gateway import access, control_routes, settings, worker_routes
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.error_replies import HTTPStatusError, error_answer, refusal
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.replies import ReplyWriter, response_of
from rl_checkpoint.gateway.routes.base import NotContinuedError, RouteHandler, with_ids_as_arrays
from rl_checkpoint.gateway.routes.whole import GENERATION_PATHS, WholeHandler
from rl_checkpoint.gateway.suspects import CrashRecord
from rl_checkpoint.gateway.traffic import TrafficClassifier
from rl_checkpoint.gateway.upstreams import RoutingNeeds
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, HttpReply, HttpRequest, json_object, passed_on
from rl_checkpoint.wire.settings import only_scores

log = logging.getLogger("rl_checkpoint")

_WORKER_ADDRESS = re.compile(r"/workers/([A-Za-z0-9.-]+)(/.*)")
"""A path that is meant for one server: that server's id, and then the path on the server."""
_HEALTH_PATHS = ("/health", "/health_generate")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
"""What aiohttp puts in the place of a byte that is not UTF-8."""


class _OverLimitProtocol(asyncio.Protocol):
    """Answers 503 on a connection that is over the limit, without reading its request."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        body = error_answer(
            503, f"the gateway has its limit of {settings.MAX_CONNECTIONS:,} connections"
        ).body
        head = b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nConnection: close\r\n"
        transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        # Closing at once, with the request unread, would reset the connection before the client sees this.
        asyncio.get_running_loop().call_later(config.GRACE, transport.close)


class GatewayServer:
    """Serves HTTP for one replica. Call `listen` to start it, and `drain` and then `close` to stop it."""

    def __init__(self, replica: Replica, gateway_settings: settings.GatewaySettings) -> None:
        self._replica = replica
        self._settings = gateway_settings
        self._connections: set[asyncio.BaseProtocol] = set()
        """The open connections, and closed ones too until the limit makes us count again."""
        self._custom_admin_routes = dict.fromkeys(gateway_settings.update_routes, admin.UPDATE)
        self._custom_admin_routes |= dict.fromkeys(gateway_settings.broadcast_routes, admin.BROADCAST)
        self._open_requests = 0
        self._is_draining = False
        self._traffic = TrafficClassifier(
            replica.counts, requires_recording=gateway_settings.require_recorded
        )

    async def listen(self, port_or_socket: int | socket.socket) -> int:
        """Starts to accept connections, and returns the port.

        With the port 0, the system picks a free one. Replicas on one machine share their port.
        """
        app = web.Application(client_max_size=settings.MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # aiohttp's own logger would quote the headers of a malformed request, which may hold a key.
        quiet_logger = logging.Logger("aiohttp", logging.CRITICAL)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=quiet_logger,
            keepalive_timeout=config.CLIENT_KEEPALIVE,
            shutdown_timeout=config.GRACE,
        )
        await self._runner.setup()
        serve = partial(asyncio.get_running_loop().create_server, self._accept, backlog=settings.BACKLOG)
        if isinstance(port_or_socket, socket.socket):
            self._listener = await serve(sock=port_or_socket)
        else:
            shares_port = self._settings.replicas > 1
            self._listener = await serve(self._settings.host, port_or_socket, reuse_port=shares_port)
        return int(self._listener.sockets[0].getsockname()[1])

    async def drain(self) -> None:
        """Refuses new generations from now on, and gives the open requests a moment to end."""
        self._is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(config.DRAIN_SECONDS):
                while self._open_requests:
                    await asyncio.sleep(Clock.poll)

    async def close(self) -> None:
        """Breaks every connection, so that its client retries and finds its call after the restart."""
        self._listener.close()
        self._replica.is_closing = True
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()
        await self._replica.close()

    def _accept(self) -> asyncio.BaseProtocol:
        assert self._runner.server is not None
        if len(self._connections) >= settings.MAX_CONNECTIONS:
            self._connections = set(self._runner.server.connections)
            if len(self._connections) >= settings.MAX_CONNECTIONS:
                return _OverLimitProtocol()
        connection = self._runner.server()
        self._connections.add(connection)
        return connection

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._open_requests += 1
        try:
            answer = await self._dispatch(request)
        except HTTPStatusError as error:
            answer = error.answer
        except Exception as error:
            if not isinstance(error, ConnectionError):
                log.exception("%s %s failed", request.method, request.path)
            answer = error_answer(500, f"the gateway failed: {type(error).__name__}")
        finally:
            self._open_requests -= 1
        return response_of(answer) if isinstance(answer, HttpReply) else answer

    async def _dispatch(self, request: web.Request) -> web.StreamResponse | HttpReply:
        access.check(request, self._settings)
        replica = self._replica
        path = request.path
        target = request.rel_url.raw_path_qs
        headers = access.upstream_headers(request, self._settings)
        if any(map(_UNDECODED_BYTE.search, [*request.headers, *request.headers.values(), request.raw_path])):
            raise refusal(400, "a header or the path has bytes that are not UTF-8")
        only_server = None
        if address := _WORKER_ADDRESS.fullmatch(request.rel_url.raw_path):
            only_server = self._upstream_with_id(address[1])
            path = path[address.start(2) :]
            target = target[address.start(2) :]
        message = HttpRequest(request.method, target, headers, await _read_body(request))

        if path.startswith(settings.CONTROL):
            route = path.removeprefix(settings.CONTROL)
            return await control_routes.answer(replica.control, replica.fleet, route, message)
        if not address and worker_routes.is_worker_route(path):
            return await worker_routes.answer(replica.fleet, request.rel_url.raw_path, request.query, message)
        admin_route = self._custom_admin_routes.get(path, admin.route_of(path, message))
        if admin_route is not None:
            return await replica.fleet.forward(admin_route, path, message, only_server)
        if path == "/finish_session":  # SkyRL posts this to its router after each episode.
            return HttpReply.of({})
        if path.endswith("/") and GENERATION_PATHS.fullmatch(path.rstrip("/")):
            # The upstream's own redirect would send the client past the gateway.
            url = request.rel_url.with_path("/" + request.path.strip("/")).with_query(request.query)
            return HttpReply(307, [("Location", str(url))], b"")
        if request.method != "POST" or not GENERATION_PATHS.fullmatch(path):
            needs = self._admit_other_request(request.method, path, only_server)
            # A harness often begins with one of these, and must not fail while its server is still loading.
            if not only_server and (path == "/v1/models" or admin.TEXT_ROUTES.fullmatch(path)):
                await replica.upstreams.wait_until_one_is_up()
            return await self._pass_through(request, message, needs)

        self._refuse_if_draining()
        body = json_object(message.body)
        caller = UpstreamCaller(replica.upstreams, headers, access.owner_of(request))
        if body and only_scores(body):  # Not worth storing: the reply is large, and costs only a prefill.
            replica.counts["passed_through", "scoring"] += 1
            return await caller.answer(target, body, is_client_input=True)
        if not self._traffic.can_record(path, body):
            return await self._pass_through(request, message, RoutingNeeds())
        assert body is not None
        del message  # This frees the raw body, so that a running request holds its prompt only as an array.
        return await self._record(request, WholeHandler(path, target, with_ids_as_arrays(body), caller))

    def _upstream_with_id(self, worker_id: str) -> str:
        for root in self._replica.upstreams.view.servers:
            if settings.worker_id(root) == worker_id:
                return root
        raise refusal(404, f"no upstream has the id {worker_id}: GET {worker_routes.WORKERS} lists them")

    def _refuse_if_draining(self) -> None:
        if self._is_draining:
            raise refusal(503, "the gateway is stopping")

    def _admit_other_request(self, method: str, path: str, only_server: str | None) -> RoutingNeeds:
        """Counts or refuses a request that is no generation and no known admin request. Returns its needs."""
        upstreams = self._replica.upstreams
        if path in _HEALTH_PATHS:
            self._refuse_if_draining()
            if not only_server:
                upstreams.check_health()
        only_reads = method in ("GET", "HEAD", "OPTIONS")
        runs_the_model = not only_reads and bool(admin.MODEL_ROUTES.fullmatch(path))
        is_harmless = only_reads or runs_the_model or bool(admin.TEXT_ROUTES.fullmatch(path))
        is_unknown = not (is_harmless or only_server)
        if is_unknown and len(upstreams.view.servers) > 1:
            raise refusal(
                409, f"the gateway does not know {method} {path[:200]}, which could leave its servers with "
                "different weights, so it has sent it to none: name it in --update-route if it changes the "
                "weights, or else in --broadcast-route, or send it to one server's own address"
            )  # fmt: skip
        if method == "POST" and path.startswith("/v1/audio/"):
            self._traffic.admit_pass_through(path, "audio", "a sound file")
        else:
            self._replica.counts["passed_through", "other_route"] += 1
        if runs_the_model or (is_unknown and path.startswith("/v1/")):
            return RoutingNeeds(weights=True)
        return RoutingNeeds(weights=False, only=only_server)

    async def _record(self, request: web.Request, whole: WholeHandler) -> web.StreamResponse:
        """Serves a generation as a continued request if it can be one, and otherwise through `whole`."""
        try:
            return await self._generate(
                request, await self._traffic.prepare_continued(whole.path, whole.body, whole.caller)
            )
        except NotContinuedError as error:
            # The request runs outside this block, so that the error's traceback is not kept alive meanwhile.
            reason = error.reason
            cause = error.cause
        await self._traffic.prepare_whole(whole, reason, cause)
        return await self._generate(request, whole)

    async def _generate(self, request: web.Request, handler: RouteHandler) -> web.StreamResponse:
        async with self._replica.generating(handler) as generation:
            return await ReplyWriter(request, handler, generation).send()

    async def _pass_through(
        self, request: web.Request, message: HttpRequest, needs: RoutingNeeds
    ) -> web.StreamResponse:
        """Relays a request to an upstream and its reply to the client, and records nothing."""
        crash_record = (
            CrashRecord.of_message(message) if message.method == "POST" and not needs.only else None
        )
        response = web.StreamResponse()
        try:
            async with self._replica.upstreams.request(message, needs, crash_record) as upstream_response:
                headers = passed_on(upstream_response.headers.items())
                response = web.StreamResponse(status=upstream_response.status, headers=headers)
                await response.prepare(request)
                async for data in upstream_response.content.iter_any():
                    await response.write(data)
        except BROKEN:  # The client must not take a part of the reply for the whole.
            if request.transport:
                request.transport.abort()
        return response


async def _read_body(request: web.Request) -> bytes:
    """Reads the body within its limit. `request.read` would keep a copy for as long as the request runs."""
    body = bytearray()
    try:
        while max(len(body), request.content_length or 0) <= settings.MAX_BODY_BYTES:
            data = await request.content.readany()
            if not data:
                return bytes(body)
            body += data
    except web.RequestPayloadError:
        raise refusal(400, "the request's body is cut short, or not in its Content-Encoding") from None
    raise refusal(413, f"a request's body may have {settings.MAX_BODY_BYTES:,} bytes")
