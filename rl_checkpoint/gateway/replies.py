"""Collects the samples of one recorded request as they grow, and writes the HTTP reply to its client.

`Replica.generating` starts a task for each sample, and hands out a `Generation` that reports their progress.
A `ReplyWriter` waits on that, has the request's route handler format the samples, and writes them, either as
one reply or as a stream of server-sent events.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.entries import WHOLE
from rl_checkpoint.gateway.error_replies import HTTPStatusError, refusal
from rl_checkpoint.gateway.index import RequestEnding
from rl_checkpoint.gateway.kept_calls import ClaimedCall, KeptCalls
from rl_checkpoint.gateway.outputs import SampleOutput
from rl_checkpoint.gateway.overlap import DivergedError
from rl_checkpoint.gateway.routes.base import RouteHandler, no_token_ids_error
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.upstreams import Upstreams
from rl_checkpoint.wire.client import HttpReply, json_object
from rl_checkpoint.wire.streams import Json, NoTokenIdsError

_DIVERGED_MESSAGE = (
    "the answer was cut, and came out otherwise when it was drawn again: send the request again"
)


class Generation:
    """The samples of one request while they are generated. The replica fills it for a `ReplyWriter`.

    Attributes:
        claimed: The stored or new call of each sample, in the samples' order.
        tasks: Each sample's output, and the task that generates it.
        ending: How the request has ended: whether its reply was delivered, or its client gave up.
        held_back: The outputs whose stored tokens wait for the trainer to catch up with their step, or for
            their place in the order of replayed answers.
        on_break: Called when an upstream request has ended before its sample has.
        on_retry: Called when a retry of the request is waiting for these calls.
    """

    def __init__(self, upstreams: Upstreams, calls: KeptCalls) -> None:
        self._upstreams = upstreams
        self._calls = calls
        self.claimed: list[ClaimedCall] = []
        self.tasks: dict[SampleOutput, asyncio.Task[None]] = {}
        self.ending = RequestEnding()
        self.held_back: set[SampleOutput] = set()
        self.on_break: Callable[[], None] = lambda: None
        self.on_retry: Callable[[], None] = lambda: None
        self._changed_outputs: dict[SampleOutput, None] = {}
        """A set that keeps its order."""
        self._changed = asyncio.Event()

    def mark_changed(self, output: SampleOutput) -> None:
        """Wakes the reader of `changes`, because this output has grown or is done."""
        self._changed_outputs[output] = None
        self._changed.set()

    async def changes(self) -> AsyncGenerator[list[tuple[SampleOutput, Json | None]], None]:
        """Yields the outputs that have changed, until all are done. It raises the error of one that failed.

        Each output comes with None while it runs, and with the gateway's field for the reply once it is done.
        """
        running = len(self.tasks)
        while running:
            await self._changed.wait()
            self._changed.clear()
            outputs = self._changed_outputs
            self._changed_outputs = {}
            changes = [
                (output, self._gateway_field(output) if output.is_done else None) for output in outputs
            ]
            running -= sum(gateway_field is not None for _, gateway_field in changes)
            yield changes

    @asynccontextmanager
    async def delivering(self) -> AsyncGenerator[None, None]:
        """Marks the calls as delivered. Write the reply's last bytes inside this block.

        A request with neither a seed nor an idempotency key looks like a retry of any other with its prompt.
        So its delivery is logged first, or a restarted gateway could give the same answer out again.
        """
        entries = [claimed.entry for claimed in self.claimed]
        anonymous = [entry.call_id for entry in entries if entry.asked_seed is None and not entry.ticket]
        if anonymous:
            await self._calls.delivering(anonymous)
        yield
        self.ending = RequestEnding(delivered=True)

    def _gateway_field(self, output: SampleOutput) -> Json:
        """Returns the `rl_checkpoint` field for a sample that is done, or raises its task's error."""
        try:
            self.tasks[output].result()
        except NoTokenIdsError:
            raise no_token_ids_error() from None
        except EngineError as error:
            raise refusal(502, str(error)) from None
        versions = self._upstreams.view.versions
        spans = output.version_spans(versions.first_version)
        age = 0
        if spans:
            oldest = spans[0]["version"]
            age = versions.age(output.last_known_version if oldest is None else oldest)
        call = {
            "index": output.index,
            "call_id": output.call_id,
            "reused_tokens": output.reused_tokens,
            "age": age,
        }
        if self.claimed[output.index].entry.form == WHOLE:
            between = [spans[0]["version"], spans[-1]["version"]]
            return {REPLY_FIELD: [call | {"versions": [], "between_versions": between}]}
        return {REPLY_FIELD: [call | {"versions": spans}]}


def response_of(answer: HttpReply) -> web.Response:
    """Turns a complete reply into aiohttp's type."""
    return web.Response(status=answer.status, headers=answer.headers, body=answer.body)


class ReplyWriter:
    """Writes the reply to one recorded request.

    A stream's headers are sent only once an upstream's stream has begun, so that an earlier error can still
    reach the client with its own HTTP status.
    """

    def __init__(self, request: web.Request, handler: RouteHandler, generation: Generation) -> None:
        self._request = request
        self._handler = handler
        self._generation = generation
        self._stream: web.StreamResponse | None = None
        self._written_at = 0.0
        self._background_tasks: dict[object, asyncio.Task[None]] = {}
        generation.on_break = partial(self._start_once, self._send_keep_alives)
        generation.on_retry = partial(self._start_once, self._hang_up_if_unread)

    async def send(self) -> web.StreamResponse:
        """Writes the reply as the samples are generated, and returns it.

        Raises:
            HTTPStatusError: A sample has failed before anything was written.
            NotContinuedError: The upstream has turned out to give no token ids.
        """
        try:
            return await (self._send_stream() if self._handler.is_streamed else self._send_whole())
        except Exception:
            if self._stream and self._request.transport:  # No other reply can follow a part of a stream.
                self._request.transport.abort()
            raise
        finally:
            self._generation.on_break = lambda: None
            self._generation.on_retry = lambda: None
            for task in self._background_tasks.values():
                task.cancel()

    async def _send_whole(self) -> web.StreamResponse:
        handler = self._handler
        generation = self._generation
        try:
            fields = {
                output: field async for changes in generation.changes() for output, field in changes if field
            }
        except HTTPStatusError as error:
            if not error.came_in_stream:
                raise
            if error.answer.status < 500:
                # A server may word a refusal differently outside a stream, so it gets the client's request.
                return response_of(await handler.caller.answer(handler.path, handler.body))
            return response_of(error.answer._replace(headers=handler.reply_headers()))
        outputs = list(generation.tasks)
        response = response_of(await handler.whole_reply(outputs, [fields[output] for output in outputs]))
        async with generation.delivering():
            await response.prepare(self._request)
            await response.write_eof()
        return response

    async def _send_stream(self) -> web.StreamResponse:
        handler = self._handler
        generation = self._generation
        running = len(generation.tasks)
        try:
            async with aclosing(generation.changes()) as all_changes:
                async for changes in all_changes:
                    events = b""
                    for output, gateway_field in changes:
                        if gateway_field or handler.has_unsent(output):
                            events += await handler.next_events(output, gateway_field)
                    running -= sum(gateway_field is not None for _, gateway_field in changes)
                    if not running:  # The last events are written below, as the delivery.
                        break
                    if events or (
                        not self._stream and handler.sends_headers_early and handler.upstream_headers
                    ):
                        await self._write(events)
        except DivergedError:
            return await self._end_with_error(refusal(502, _DIVERGED_MESSAGE))
        except HTTPStatusError as error:
            if not (self._stream or error.came_in_stream):
                raise
            return await self._end_with_error(error)
        async with generation.delivering():
            return await self._write(events + handler.closing_events(list(generation.tasks)), is_last=True)

    async def _end_with_error(self, error: HTTPStatusError) -> web.StreamResponse:
        event = json_object(error.answer.body) or {"error": {"code": error.answer.status}}
        return await self._write(self._handler.error_events(event), is_last=True)

    async def _write(self, data: bytes, *, is_last: bool = False) -> web.StreamResponse:
        if self._stream is None:
            self._stream = web.StreamResponse(headers=self._handler.reply_headers())
            await self._stream.prepare(self._request)
        self._written_at = time.monotonic()
        await (self._stream.write_eof(data) if is_last else self._stream.write(data))
        return self._stream

    def _start_once(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if work not in self._background_tasks:
            self._background_tasks[work] = asyncio.create_task(work())

    async def _send_keep_alives(self) -> None:
        """Keeps a stream from falling silent after a break, since clients have idle timeouts."""
        with suppress(ConnectionError, RuntimeError):  # The client has gone, or the stream has just ended.
            while True:
                await asyncio.sleep(config.KEEP_ALIVE / 2)
                if self._stream and time.monotonic() - self._written_at > config.KEEP_ALIVE:
                    await self._write(self._handler.keep_alive_event)

    async def _hang_up_if_unread(self) -> None:
        """Breaks the connection if its client has stopped reading, so that a retry can have the calls."""
        unread_bytes = 0
        while transport := self._request.transport:
            if 0 < unread_bytes <= transport.get_write_buffer_size():
                transport.abort()
                return
            unread_bytes = transport.get_write_buffer_size()
            await asyncio.sleep(config.GRACE)
