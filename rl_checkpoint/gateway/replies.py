"""Writes the reply to a recorded request, whole or as a stream."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from aiohttp import web

from rl_checkpoint import config
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.generation import Generation
from rl_checkpoint.gateway.overlap import DivergedError
from rl_checkpoint.gateway.routes.exchange import Recorded
from rl_checkpoint.wire.client import Answer, json_object

_DIVERGED = "the answer was cut, and came out otherwise when it was drawn again: send the request again"


def response_of(answer: Answer) -> web.Response:
    return web.Response(status=answer.status, headers=answer.headers, body=answer.body)


class Reply:
    """A stream begins when an upstream's has, so that an error before that keeps its status."""

    def __init__(self, request: web.Request, exchange: Recorded, generation: Generation) -> None:
        self._request = request
        self._exchange = exchange
        self._generation = generation
        self._response: web.StreamResponse | None = None
        self._written_at = 0.0
        self._helpers: dict[object, asyncio.Task[None]] = {}
        generation.on_break = partial(self._start, self._keep_alive)
        generation.on_retry = partial(self._start, self._end_if_unread)

    def _start(self, helper: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if helper not in self._helpers:
            self._helpers[helper] = asyncio.create_task(helper())

    async def send(self) -> web.StreamResponse:
        try:
            return await (self._stream() if self._exchange.streams else self._send_whole())
        except Exception:
            if self._response and self._request.transport:  # No other reply can follow a part of a stream.
                self._request.transport.abort()
            raise
        finally:
            self._generation.on_break = self._generation.on_retry = lambda: None
            for helper in self._helpers.values():
                helper.cancel()

    async def _send_whole(self) -> web.StreamResponse:
        generation = self._generation
        try:
            notes = {output: note async for news in generation.news() for output, note in news if note}
        except AnswerError as error:
            if not error.was_event:
                raise
            if error.answer.status < 500:  # A server may word a refusal otherwise outside a stream.
                return response_of(
                    await self._exchange.caller.answer(self._exchange.path, self._exchange.body)
                )
            return response_of(error.answer._replace(headers=self._exchange.headers()))
        outputs = list(generation.tasks)
        response = response_of(await self._exchange.answer(outputs, [notes[output] for output in outputs]))
        async with generation.delivering():
            await response.prepare(self._request)
            await response.write_eof()
        return response

    async def _stream(self) -> web.StreamResponse:
        exchange, generation = self._exchange, self._generation
        left = len(generation.tasks)
        try:
            async with aclosing(generation.news()) as all_news:
                async for news in all_news:
                    frames = b""
                    for output, note in news:
                        if note or exchange.has_unsent(output):
                            frames += await exchange.frames(output, note)
                    if not (left := left - sum(note is not None for _, note in news)):
                        break
                    if frames or (exchange.opens_at_once and exchange.reply_headers and not self._response):
                        await self._write(frames)
        except DivergedError:
            return await self._fail(refusal(502, _DIVERGED))
        except AnswerError as error:
            if not (self._response or error.was_event):
                raise
            return await self._fail(error)
        async with generation.delivering():
            return await self._write(frames + exchange.last_frames(list(generation.tasks)), is_last=True)

    async def _fail(self, error: AnswerError) -> web.StreamResponse:
        event = json_object(error.answer.body) or {"error": {"code": error.answer.status}}
        return await self._write(self._exchange.error_frames(event), is_last=True)

    async def _write(self, data: bytes, *, is_last: bool = False) -> web.StreamResponse:
        if self._response is None:
            self._response = web.StreamResponse(headers=self._exchange.headers())
            await self._response.prepare(self._request)
        self._written_at = time.monotonic()
        await (self._response.write_eof(data) if is_last else self._response.write(data))
        return self._response

    async def _keep_alive(self) -> None:
        """After a break, a stream that has begun is never silent for long. Clients have idle timeouts."""
        with suppress(ConnectionError, RuntimeError):  # The client has gone, or the stream has just ended.
            while True:
                await asyncio.sleep(config.KEEP_ALIVE / 2)
                if self._response and time.monotonic() - self._written_at > config.KEEP_ALIVE:
                    await self._write(self._exchange.keep_alive)

    async def _end_if_unread(self) -> None:
        """A retry waits for these calls. It must not wait for a first try whose client no longer reads."""
        unread = 0
        while transport := self._request.transport:
            if 0 < unread <= transport.get_write_buffer_size():
                return transport.abort()
            unread = transport.get_write_buffer_size()
            await asyncio.sleep(config.GRACE)
