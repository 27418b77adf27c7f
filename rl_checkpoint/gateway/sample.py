"""One call of a client's request. The engines' loop continues it from its prefix until it ends.

Invariant: `pieces` is what the capture holds of the call, and a client is only ever sent those.
"""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, cast

import aiohttp
import msgspec
import numpy as np

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import ABORT, BadStreamError, Delta, Driver, Submission, TransientError
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.servers import replies
from rl_checkpoint.engines.servers.connection import EventLines, is_error
from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.answers import Answer, AnswerError, Json
from rl_checkpoint.gateway.holder import cut_back
from rl_checkpoint.gateway.index import Entry
from rl_checkpoint.gateway.pieces import Piece, pieces_of
from rl_checkpoint.gateway.routes.exchange import Exchange, Output, Reader
from rl_checkpoint.gateway.seam import Seam
from rl_checkpoint.gateway.upstreams import BROKEN, send

log = logging.getLogger("rl_checkpoint")

_decode = msgspec.json.Decoder(list[dict[str, Any]]).decode
_aborting: set[asyncio.Task[None]] = set()


class _WithPrompt:
    """The capture as the engines' loop sees it. It adds the prompt, which is not stored."""

    def __init__(self, capture: Capture, output: Output) -> None:
        self._capture, self._output = capture, output
        self.append, self.finish, self.update = capture.append, capture.finish, capture.update

    def prefix(self, call_id: str) -> Prefix:
        return dataclasses.replace(self._capture.prefix(call_id), prompt_ids=self._output.ask.ids)

    def rewind(self, call_id: str, tokens: int, **_: Any) -> None:
        cut_back(self._capture, self._capture.prefix(call_id), tokens)
        self._output.pieces = pieces_of(self._capture.prefix(call_id))
        if self._output.sent > len(self._output.pieces):
            raise EngineError("the upstream has miscounted tokens that were already passed on")


class Sample(StreamingEngine, Driver):
    """It calls `wake` whenever its `output` has grown."""

    facts = ModelFacts()
    reports_versions = True

    def __init__(
        self, capture: Capture, entry: Entry, exchange: Exchange, output: Output, wake: Callable[[], None]
    ) -> None:
        super().__init__(cast(Capture, _WithPrompt(capture, output)))
        self.output, self._seed, self._exchange, self._wake = output, entry.seed, exchange, wake
        self._upstreams = exchange.caller.upstreams
        self.root: str | None = None
        """The upstream of the request that is under way."""
        self.has_tokens = False
        """Whether that request has brought a token."""
        self.continuations = 0
        self._failure: Exception | None = None
        self._aborted: Json | None = None
        self._keeps_seed, self._version, self._label = False, 0, cast(str | None, None)

    async def run(self) -> None:
        """Generates what the call lacks."""
        output = self.output
        reason = await self.generate(output.call_id)
        if reason == ABORT:
            output.pieces.append(Piece([], None, [], self._aborted))
            return
        if not output.has_ended:  # The limit came before the server's word.
            self._add_fields(self._exchange.ended(reason))
        if fields := await self._exchange.missing_fields(output):
            self._add_fields(fields)
        if self.root:
            self._upstreams.note(output.all_ids(), self.root)

    def _add_fields(self, fields: Json) -> None:
        self.output.pieces.append(piece := Piece([], None, [], fields))
        self.capture.update(self.output.call_id, columns=piece.columns())

    async def interrupt(self) -> None:
        """Ends the upstream request. The call goes on in another."""
        await self._end_requests()

    def fail(self, error: Exception) -> None:
        """Its next upstream request raises this instead."""
        self._failure = error

    def _warn(self, message: str) -> None:
        log.info(message)  # The control warns once of the upstream that failed.

    async def driver(self) -> Driver:
        if self._failure:
            raise self._failure
        return self

    async def keys_noise(self) -> bool:
        self._keeps_seed = self._seed is not None and await self._exchange.keys_noise(self.output.ask)
        return self._keeps_seed

    def _on_send(self, root: str) -> None:
        weights, pieces = self._upstreams.view.weights, self.output.pieces
        self.root, self.has_tokens, self._label = root, False, weights.label
        self._version = max(weights.version_of(self.output.ask.model), pieces[-1].version if pieces else 0)

    async def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request, exchange, output = submission.request, self._exchange, self.output
        self.root, self.has_tokens = None, False
        self.continuations += request.in_mid_turn
        # An upstream that starts its generator over with each request would repeat the prefix's draws.
        keeps_seed = self._seed is None or self._keeps_seed or not request.in_mid_turn
        reader = exchange.reader(output.ask, request, self._seed if keeps_seed else submission.seed)
        seam = await Seam.after(
            output.pieces, output.ask, partial(exchange.decode, output.ask), exchange.stopped
        )
        message = exchange.caller.message(exchange.upstream_path, reader.body)
        try:
            async with self._upstreams.request(
                message, ids=output.all_ids(), on_send=self._on_send
            ) as response:
                if response.status != 200:
                    reader.is_over = True
                    raise AnswerError(await Answer.read(response))
                async with aclosing(self._pieces(response, reader, seam)) as pieces:
                    async for piece in pieces:
                        yield self._take(piece, reader)
        except aiohttp.ServerTimeoutError:
            raise TransientError(f"{self.root} has gone silent") from None
        except BROKEN as error:
            await self._upstreams.check(cast(str, self.root), True)
            raise TransientError(f"the stream from {self.root} broke: {type(error).__name__}") from None
        finally:
            self._abort(reader)

    async def _pieces(
        self, response: aiohttp.ClientResponse, reader: Reader, seam: Seam
    ) -> AsyncGenerator[Piece, None]:
        """All events of one read make one piece, so a busy gateway spends less on each token.

        The last piece waits for the end of the stream, which has the final count and frees the connection.
        """
        lines, last = EventLines(), None
        try:
            async for data in response.content.iter_any():
                events, failure = _events(lines.feed(data))
                while events:
                    count = 1 if seam.is_open else len(events)
                    with replies.parsing():
                        piece = reader.read(events[:count])
                    del events[:count]
                    if last is not None:
                        last = last._replace(fields=(last.fields or {}) | (piece.fields or {}))
                        continue
                    if reader.is_over and (self._exchange.reason(piece.fields or {}) == "error"):
                        await self._fail({"error": (piece.fields or {})["finish_reason"]})
                    if seam.is_open:
                        piece = await seam.mend(
                            piece, hides_last=self._exchange.hides_last(self.output.ask, piece)
                        )
                    if reader.is_over:
                        last = piece
                    elif piece.ids or piece.text:
                        yield piece
                if failure:
                    await self._fail(failure)
        except BROKEN:
            if last is None:
                raise
        if last is None:
            raise aiohttp.ClientPayloadError
        yield last

    async def _fail(self, event: Json) -> None:
        """An error inside a stream is passed on, unless the upstream is at fault and may do better."""
        error = event["error"] if isinstance(event.get("error"), dict) else event
        code = error.get("code") or error.get("status_code")
        status = code if type(code) is int and 400 <= code < 600 else 500
        if status >= 500:
            is_healthy = await self._upstreams.check(cast(str, self.root), False)
            if self.has_tokens or not is_healthy:
                raise TransientError(f"{self.root} ended a stream with an error")
        raise AnswerError(Answer.of(event, status))

    def _take(self, piece: Piece, reader: Reader) -> Delta:
        """An abort is no part of the call, which stays open, so it is not stored."""
        reason = self._exchange.reason(piece.fields) if piece.fields and piece.ends else None
        if reader.limit is not None and reader.count > reader.limit:
            raise BadStreamError(
                f"the stream brought more than the {reader.limit} tokens asked for", reader.sound
            )
        if reason == ABORT:
            self._aborted = piece.fields
            piece = piece._replace(fields=None)
        piece = Piece(
            piece.ids, piece.text, piece.rows, piece.fields, self._version, piece.label or self._label
        )
        is_kept = bool(piece.ids) or reason != ABORT
        if is_kept:
            self.output.pieces.append(piece)
            self.has_tokens = True
            if reason is None and reader.count != reader.limit:
                self._wake()
        with replies.parsing():
            logprobs = self._exchange.logprobs(piece) or [np.nan] * len(piece.ids)
        columns = piece.columns() if is_kept else None
        return Delta(piece.ids, logprobs, reason, policy_version=self._version, columns=columns)

    def _abort(self, reader: Reader) -> None:
        """Hanging up ends a request on vLLM at once. SGLang would go on for seconds, so it is told."""
        if reader.is_over or self.root is None or reader.abort is None:
            return
        root, message = self.root, self._exchange.caller.message(*reader.abort)

        async def abort() -> None:
            with suppress(*BROKEN, RuntimeError):  # The session may have been closed.
                await Answer.read(await send(self._upstreams.session, root, message))

        _aborting.add(task := asyncio.create_task(abort()))
        task.add_done_callback(_aborting.discard)


def _events(payloads: list[bytes]) -> tuple[list[Json], Json | None]:
    """The events up to the first error, and that error."""
    try:
        events = _decode(b"[%b]" % b",".join(payloads))
    except (msgspec.DecodeError, ValueError):
        raise TransientError("the upstream sent an event that is not a JSON object") from None
    # An error ends a stream, so only the last event can be one.
    return (events[:-1], events[-1]) if events and is_error(events[-1]) else (events, None)
