"""A replica's HTTP face: keys and limits, and whether a request is recorded, passed through or its own."""

import asyncio
import hmac
import logging
import re
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway import control_routes, settings
from rl_checkpoint.gateway.answers import AnswerError, error_answer, refusal
from rl_checkpoint.gateway.index import Ending
from rl_checkpoint.gateway.replica import Generation, Replica
from rl_checkpoint.gateway.routes.chat import Chat
from rl_checkpoint.gateway.routes.exchange import Exchange, NotRecordedError
from rl_checkpoint.gateway.routes.sglang import Generate
from rl_checkpoint.gateway.routes.vllm import Completions, Tokens
from rl_checkpoint.gateway.upstreams import Caller
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, Answer, Message, json_object, passed_on
from rl_checkpoint.wire.streams import Json

log = logging.getLogger("rl_checkpoint")

_RECORDED: dict[str, type[Exchange]] = {route.path: route for route in (Completions, Chat, Tokens, Generate)}
_EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
_DONE = b"data: [DONE]\n\n"
_KEY_HEADER = settings.KEY_HEADER.lower()
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What aiohttp puts in the place of a byte that is not UTF-8."""
_BACKLOG = 4_096
_MOST_WARNINGS = 100
_WHY_NOT_RECORDED = {
    "no_render": "chat requests pass through unrecorded: the upstream lacks vLLM's render route, "
    "which --enable-scale-out turns on",
    "no_token_ids": "/v1/completions passes through unrecorded: the upstream gives no token ids on it",
    "media": "requests with images, sound or embeddings pass through unrecorded",
    "grammar": "requests with a grammar or a forced tool pass through unrecorded",
    "penalty": "requests with a penalty that would forget their tokens so far pass through unrecorded",
    "setting": "requests with a setting that cannot be continued, such as echo, pass through unrecorded",
    "not_understood": "a request that the gateway cannot read passes through unrecorded, on ",
}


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
        self._warnings: set[str] = set()

    async def listen(self, port: int) -> int:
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
        self._listener = await asyncio.get_running_loop().create_server(
            self._accept, self._settings.host, port, backlog=_BACKLOG, reuse_port=self._settings.replicas > 1
        )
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
        return _response(answer) if isinstance(answer, Answer) else answer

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
        generates = request.method != "GET" and (
            path in _RECORDED or path.startswith(("/v1/", "/invocations"))
        )
        if generates and path in _RECORDED:
            try:
                return await self._record(request, await self._exchange(_RECORDED[path], message))
            except NotRecordedError as error:
                self._count_unrecorded(*error.args)
        else:
            self._replica.counts["passed_through", "other_route"] += 1
        return await self._pass_through(request, message, generates=generates)

    def _check_key(self, request: web.Request) -> None:
        if key := self._settings.key:
            bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
            given = request.headers.get(settings.KEY_HEADER, bearer)
            if not hmac.compare_digest(given.encode(errors="replace"), key.encode(errors="replace")):
                raise refusal(
                    401, f"the gateway needs its key, as a bearer token or in {settings.KEY_HEADER}"
                )

    def _count_unrecorded(self, reason: str, cause: str = "") -> None:
        warning = _WHY_NOT_RECORDED[reason] + cause
        if warning not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(warning)
            log.warning("%s", warning)
        self._replica.counts["passed_through", reason] += 1

    async def _exchange(self, route: type[Exchange], message: Message) -> Exchange:
        """A request that we cannot read goes to the upstream, which answers it or says what is wrong."""
        try:
            if (body := json_object(message.body)) is None:
                raise msgspec.ValidationError("it is not a JSON object")
            exchange = route(body, Caller(self._replica.upstreams, message.headers))
            await exchange.prepare()
            return exchange
        except AnswerError as error:
            if error.is_ours:
                raise
            cause = f"the upstream answers {error.answer.status} when asked for its prompt's ids"
        except (msgspec.ValidationError, KeyError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError, CheckpointError):
            # The text of these errors could quote the prompt.
            cause = "its prompt, its messages or its options do not have the form that the route takes"
        raise NotRecordedError("not_understood", f"{route.path}: {cause}")

    async def _record(self, request: web.Request, exchange: Exchange) -> web.StreamResponse:
        async with self._replica.generating(exchange) as generation:
            if exchange.streams:
                return await _stream(request, exchange, generation)
            notes = {output: note async for news in generation.news() for output, note in news if note}
            outputs = list(generation.tasks)
            response = _response(Answer.of(await exchange.whole(outputs, [notes[one] for one in outputs])))
            await response.prepare(request)
            await response.write_eof()
            generation.ending = Ending(delivered=True)
            return response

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
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= settings.MAX_BODY_BYTES:
            try:
                return await request.read()
            except web.RequestPayloadError:
                raise refusal(
                    400, "the request's body is cut short, or not in its Content-Encoding"
                ) from None
    raise refusal(413, f"a request's body may have {settings.MAX_BODY_BYTES:,} bytes")


def _response(answer: Answer) -> web.Response:
    return web.Response(status=answer.status, headers=answer.headers, body=answer.body)


def _encoded(events: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in events])


async def _stream(request: web.Request, exchange: Exchange, generation: Generation) -> web.StreamResponse:
    """The reply begins only with its first event, so that an error before that keeps its status."""
    response = web.StreamResponse(headers=_EVENT_STREAM)
    try:
        async with aclosing(generation.news()) as all_news:
            async for news in all_news:
                events = []
                for output, note in news:
                    if note or (output.sent < len(output.pieces) and not output.has_ended):
                        events += await exchange.events(output, note)
                if events:
                    await response.prepare(request)
                    await response.write(_encoded(events))
    except AnswerError as error:
        if not response.prepared:
            raise
        event = json_object(error.answer.body) or {"error": {"code": error.answer.status}}
        await response.write_eof(_encoded([event]) + _DONE)
        return response
    await response.write_eof(_encoded(exchange.last_events(list(generation.tasks))) + _DONE)
    generation.ending = Ending(delivered=True)
    return response
