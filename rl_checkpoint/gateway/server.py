"""A replica's HTTP face: keys and limits, and whether a request is recorded, passed through or its own."""

import asyncio
import hmac
import logging
import re
import socket
from functools import partial

from aiohttp import web

from rl_checkpoint import config
from rl_checkpoint.gateway import control_routes, settings
from rl_checkpoint.gateway.answers import AnswerError, error_answer, refusal
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.replies import Reply, response_of
from rl_checkpoint.gateway.routes.exchange import NotContinuedError, Recorded, compact
from rl_checkpoint.gateway.routes.whole import GENERATES, Whole
from rl_checkpoint.gateway.traffic import Traffic
from rl_checkpoint.gateway.upstreams import Caller
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, Answer, Message, json_object, passed_on
from rl_checkpoint.wire.settings import only_scores
from rl_checkpoint.wire.streams import Json

log = logging.getLogger("rl_checkpoint")

_KEY_HEADER = settings.KEY_HEADER.lower()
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
        try:
            answer = await self._route(request)
        except AnswerError as error:
            answer = error.answer
        except Exception as error:
            if not isinstance(error, ConnectionError):
                log.exception("%s %s failed", request.method, request.path)
            answer = error_answer(500, f"the gateway failed: {type(error).__name__}")
        return response_of(answer) if isinstance(answer, Answer) else answer

    async def _route(self, request: web.Request) -> web.StreamResponse | Answer:
        self._check_key(request)
        path, control = request.path, self._replica.control
        headers = [pair for pair in passed_on(request.headers.items()) if pair[0].lower() != _KEY_HEADER]
        if any(_UNDECODED.search(text) for pair in [*headers, (request.raw_path, "")] for text in pair):
            raise refusal(400, "a header or the path has bytes that are not UTF-8")
        message = Message(request.method, request.rel_url.raw_path_qs, headers, await _body(request))
        if path == "/health":
            self._replica.upstreams.check_health()
        if path.startswith(settings.CONTROL):
            return await control_routes.answer(control, path.removeprefix(settings.CONTROL), message)
        if path in admin.ROUTES:
            return await control.forward(path, message)
        generates = request.method != "GET" and path.startswith(("/v1/", "/invocations"))
        if path.endswith("/") and GENERATES.fullmatch(path.rstrip("/")):
            # The upstream's own redirect would send the client past the gateway.
            target = request.rel_url.with_path("/" + path.strip("/")).with_query(request.query)
            return Answer(307, [("Location", str(target))], b"")
        if request.method == "POST" and GENERATES.fullmatch(path):
            generates, body = True, json_object(message.body)
            if body and only_scores(body):  # Its reply is large, and costs only a prefill.
                self._replica.counts["passed_through", "scoring"] += 1
                return await Caller(self._replica.upstreams, headers).answer(message.target, body)
            if self._traffic.can_record(path, body):
                assert body is not None
                del message  # A running request holds its prompt only once, as an array.
                return await self._record(request, compact(body), Caller(self._replica.upstreams, headers))
        elif request.method == "POST" and path.startswith("/v1/audio/"):
            self._traffic.passes(path, "audio", "a sound file")
        else:
            self._replica.counts["passed_through", "other_route"] += 1
        return await self._pass_through(request, message, generates=generates)

    def _check_key(self, request: web.Request) -> None:
        if key := self._settings.key:
            bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
            given = request.headers.get(settings.KEY_HEADER, bearer or request.headers.get("X-Api-Key", ""))
            if not hmac.compare_digest(given.encode(errors="replace"), key.encode(errors="replace")):
                raise refusal(
                    401, f"the gateway needs its key, as a bearer token or in {settings.KEY_HEADER}"
                )

    async def _record(self, request: web.Request, body: Json, caller: Caller) -> web.StreamResponse:
        whole = Whole(request.path, request.rel_url.raw_path_qs, body, caller)
        try:
            return await self._reply(request, await self._traffic.continued(request.path, body, caller))
        except NotContinuedError as error:
            why = error.reason, error.cause
        return await self._reply(request, await self._traffic.whole(whole, *why))

    async def _reply(self, request: web.Request, exchange: Recorded) -> web.StreamResponse:
        async with self._replica.generating(exchange) as generation:
            return await Reply(request, exchange, generation).send()

    async def _pass_through(
        self, request: web.Request, message: Message, *, generates: bool
    ) -> web.StreamResponse:
        async with self._replica.upstreams.request(message, needs_weights=generates) as given:
            response = web.StreamResponse(status=given.status, headers=passed_on(given.headers.items()))
            await response.prepare(request)
            try:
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
