"""One sample of a client's request. It is sent to upstream after upstream, until it ends.

Invariant: the capture holds the first of `output.pieces`, each under the version of the weights that drew it.
Where a server can be updated around us, a piece is stored only once a check has shown its weights: to store
it at once and take it back would not do, since a kill in between would make it last.
"""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import aiohttp
import numpy as np

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.engines.attempts import Attempts
from rl_checkpoint.engines.driver import ABORT
from rl_checkpoint.engines.plan import derived_seed
from rl_checkpoint.errors import BadStreamError, EngineError, TransientError, WeightsChangedError
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.chunks import Chunked
from rl_checkpoint.gateway.entries import Entry
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.routes.exchange import Exchange, Recorded
from rl_checkpoint.gateway.seam import Seam
from rl_checkpoint.gateway.stored_reply import columns_of, cut_back, first_tokens
from rl_checkpoint.gateway.suspects import Suspicion
from rl_checkpoint.gateway.upstreams import MovedError, Needs
from rl_checkpoint.weights.leases import Lease
from rl_checkpoint.wire.client import BROKEN, Answer, Message, passed_on, read_pieces
from rl_checkpoint.wire.probes import Chunking
from rl_checkpoint.wire.streams import ErrorEventError, Piece, Stream, parsing

log = logging.getLogger("rl_checkpoint")

_CHUNKS_IN_A_STALL = 10
"""A chunk takes at most this part of the silence that is a stall, so that a server which sends them is never
so much as examined."""


class Sample(ABC):
    """Generates `output` as the call `entry`. It calls `wake` as that grows, and `on_break`."""

    def __init__(self, capture: Capture, exchange: Recorded, output: Output, entry: Entry) -> None:
        self._capture = capture
        self._recorded = exchange
        self._upstreams = exchange.caller.upstreams
        self.output = output
        self._entry = entry
        self.wake: Callable[[], None] = lambda: None
        self.on_break: Callable[[], None] = lambda: None
        self.attempts = Attempts(DEFAULT_RETRIES)
        """Interrupting them ends the upstream request, and the call goes on in another."""
        self._failure: Exception | None = None
        self.hides_aborts = False
        self.stall_seconds = config.STALL_SECONDS
        self.stream_every = config.STREAM_EVERY
        self.may_be_aborted = False
        """Whether an abort has passed through the gateway since its upstream request was sent."""
        self.lease: Lease | None = None
        """That of the upstream request which is under way."""
        self._has_progressed = False
        """Whether that request has brought a token."""
        goes_on = isinstance(exchange, Exchange)
        self._suspicion = Suspicion(entry.key, entry.call_id, shows_tokens=goes_on or exchange.streams)
        self.continuations = 0
        self.tokens_generated = 0

    async def run(self) -> None:
        """Generates what the call lacks."""

        async def attempt() -> None:
            while True:
                self.raise_if_failed()
                with suppress(MovedError):
                    try:
                        return await self._attempt()
                    except BaseException:
                        self.on_break()
                        raise

        # The watcher warns once of an upstream that fails, so each of its calls need not.
        await self.attempts.run(attempt, lambda: self.output.tokens, log.info)

    @abstractmethod
    async def _attempt(self) -> None: ...

    @abstractmethod
    async def resume(self, pieces: list[Piece]) -> None:
        """Takes what the store has of the call."""

    @abstractmethod
    async def outlasts_an_update(self) -> bool:
        """Tells it that the weights are about to change. If it returns False, interrupt it at once."""

    def fail(self, error: Exception) -> None:
        """Its next upstream request raises this instead."""
        self._failure = error

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    async def _seed(self) -> int | None:
        """Where the server keys its noise, every call has one, so that what is drawn again is the same."""
        entry = self._entry
        if entry.seed is None and await self._recorded.traits.keys_noise():
            return derived_seed(round(entry.began * 1e6), entry.call_id, 0)
        return entry.seed

    @asynccontextmanager
    async def _request(
        self, message: Message, ids: np.ndarray | None, silence: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a response with the status 200. A fault that another try may mend is a `TransientError`."""
        upstreams, output = self._upstreams, self.output
        needs = Needs(True, output.spec.model, output.newest_version, ids)
        self._suspicion.has_tokens |= output.reused > 0
        try:
            async with upstreams.request(
                message, needs, self._suspicion, on_send=self._on_send, silence=silence
            ) as response:
                if response.status != 200:
                    raise AnswerError(await Answer.read(response))
                yield response
        except ErrorEventError as error:
            # It is passed on, unless the upstream is at fault and may do better.
            assert self.lease is not None
            root = self.lease.root
            if error.status < 500 or (root in upstreams.view.known() and not self._has_progressed):
                raise AnswerError(Answer.of(error.event, error.status), was_event=True) from None
            raise TransientError(f"{root} ended a stream with an error") from None
        except MovedError:
            raise
        except BROKEN as error:
            assert self.lease is not None
            raise TransientError(f"the stream from {self.lease.root} broke: {type(error).__name__}") from None

    def _note_tokens(self, count: int) -> None:
        """The upstream request has made progress."""
        assert self.lease is not None
        self._has_progressed |= count > 0
        self._upstreams.note_tokens(self.lease.root, count)
        self._suspicion.gained(count)

    def _on_send(self, root: str) -> None:
        self._end_lease()
        self.may_be_aborted = self._has_progressed = False
        is_labelled = isinstance(self._recorded, Exchange) and self._recorded.wire.is_labelled
        self.lease = Lease(self._upstreams.leases, root, self.output.spec.model, is_labelled=is_labelled)

    def _end_lease(self) -> Lease | None:
        lease, self.lease = self.lease, None
        if lease:
            lease.release()
        return lease


class ContinuedSample(Sample):
    """A sample that goes on from its tokens."""

    def __init__(self, capture: Capture, exchange: Exchange, output: Output, entry: Entry) -> None:
        super().__init__(capture, exchange, output, entry)
        self._exchange = exchange
        self._abort: Piece | None = None
        """The end of the reply, if the upstream has aborted the request and the client is to see that."""
        self._is_recorded = True
        self._stored = 0
        """How many pieces the capture holds, and `_stored_tokens` how many tokens."""
        self._stored_tokens = 0
        self._knows_version = True
        self._last_root: str | None = None
        self._stream: Stream
        """The upstream request that is under way, or about to be sent."""
        self._chunking: Chunking | None = None
        self._chunked: Chunked | None = None

    async def resume(self, pieces: list[Piece]) -> None:
        output = self.output
        output.set_pieces(pieces)
        output.reused = self._stored_tokens = output.tokens
        self._stored = len(pieces)
        if self._entry.form is None and output.has_text and output.spec.stops and not output.spec.keeps_stop:
            # Layouts 1 and 2 have the text with its stop string, so we make it anew.
            output.set_pieces([piece._replace(text="") for piece in pieces])
            if output.has_ended:
                ending = Piece([], "", [], output.last_fields)
                text = (await Seam(output, self._exchange).with_last_text(ending)).text
                output.pieces[-1] = output.pieces[-1]._replace(text=text)

    async def run(self) -> None:
        output = self.output
        await super().run()
        self._store(output.tokens)
        if self._abort:  # An abort is no part of the call, which stays open, so it is not stored.
            output.pieces.append(self._abort)
            return
        fields, known = await self._exchange.missing_fields(output) or {}, output.last_fields
        if any(known.get(name) != value for name, value in fields.items()):
            self._add_ending(Piece([], None, [], fields))
        if self._last_root and len(self._upstreams.view.servers) > 1:
            self._upstreams.note(output.all_ids(), self._last_root)

    async def outlasts_an_update(self) -> bool:
        if outlasts := await self._exchange.outlasts_an_update(self.output):
            self._is_recorded = self._knows_version = False
            self.output.unknown_since = self.output.newest_version
        return outlasts

    async def _attempt(self) -> None:
        """Goes on with at most one upstream request, and the bridges before it."""
        output, exchange = self.output, self._exchange
        self._store(output.tokens)
        if output.has_ended or self._abort:
            return
        if output.tokens == output.spec.limit:  # The stream broke before the server said so.
            ending = Piece([], None, [], exchange.wire.ended("length"))
            return self._add_ending(await Seam(output, exchange).with_last_text(ending))
        is_counted = False
        while not (output.has_ended or self._abort):
            while (kept := await exchange.tokens_to_keep(output)) < output.tokens:
                self._go_back(kept)
            seam, start = await Seam.after(output, exchange), output.tokens
            await self._go_on(seam, counts=not is_counted)
            is_counted = True
            if not (output.has_ended or self._abort or (seam.is_open and output.tokens > start)):
                raise TransientError("the upstream has ended the request, and not the call")

    async def _go_on(self, seam: Seam, *, counts: bool) -> None:
        output, exchange, start = self.output, self._exchange, self.output.tokens
        seed = await self._seed()
        # An upstream that starts its generator over with each request would repeat the prefix's draws.
        if seed is not None and start and not await exchange.traits.keys_noise():
            seed = derived_seed(seed, output.call_id, start)
        if exchange.may_come_in_chunks():
            self._chunking = None if seam.is_open else await exchange.traits.chunking()
        stream = self._stream = exchange.stream(output, seed, is_bridge=seam.is_open)
        message = exchange.caller.message(stream.path, stream.body)
        ids = stream.body.get(stream.PROMPT, output.spec.ids)
        try:
            silence = config.SERVER_SILENCE_TIMEOUT
            async with self._request(message, ids, silence) as response:
                exchange.reply_headers = exchange.reply_headers or passed_on(response.headers.items())
                self.wake()
                self.continuations += counts and not stream.is_first
                read = self._read_chunks if self._chunked and self._chunked.tokens > 1 else self._read
                await read(response, stream, seam)
        except AnswerError:
            stream.is_over = True
            raise
        except BadStreamError as error:
            self._take_back(start + error.sound, are_wrong=not isinstance(error, WeightsChangedError))
            raise
        finally:
            if lease := self._end_lease():
                exchange.caller.abort(lease.root, stream)
                if lease.is_void:
                    self._take_back(start + lease.sure, are_wrong=False)

    def _on_send(self, root: str) -> None:
        super()._on_send(root)
        assert self.lease is not None
        self._last_root = root
        first_version = self._upstreams.view.versions.first_version
        if self.output.tokens and not first_version <= self.output.newest_version <= self.lease.version:
            if self.output.sent:
                raise refusal(503, f"{root} has other weights than those that began this answer")
            raise BadStreamError(
                f"{root} has other weights than those that began the call", -self.output.tokens
            )
        if not self._exchange.streams:
            self._chunked = self._in_chunks(self.lease)
            self._stream.set_chunk_size(tokens := self._chunked.tokens if self._chunked else 1)
            self.lease.expects_silence = tokens > 1

    def _in_chunks(self, lease: Lease) -> Chunked | None:
        """A suspect must show each token. And of several API servers, an abort could reach the wrong one."""
        has_one_api_server = self._upstreams.view.servers[lease.root].started is not None
        if self._suspicion.faults or not (
            self._chunking and has_one_api_server and lease.is_warned_of_updates
        ):
            return None
        seconds = min(self.stream_every, self.stall_seconds / _CHUNKS_IN_A_STALL)
        return Chunked(self._upstreams.chunks, self._chunking, lease.root, seconds)

    async def _read_chunks(self, response: aiohttp.ClientResponse, stream: Stream, seam: Seam) -> None:
        """Like `_read`, but whatever cancels it, the tokens that wait on the server are taken first."""
        start, reading = self.output.tokens, asyncio.create_task(self._read(response, stream, seam))
        try:
            await asyncio.wait([reading])
        except asyncio.CancelledError:
            await self._read_what_waits(reading)
            if not reading.cancelled() and isinstance(error := reading.exception(), BadStreamError):
                self._take_back(start + error.sound, are_wrong=False)
            raise
        reading.result()
        if self._chunked and self._chunked.is_flushed and not self.output.has_ended:
            raise MovedError("its chunks take too long")

    async def _read_what_waits(self, reading: asyncio.Task[None]) -> None:
        """Returns once `reading` has ended. Nothing waits before the first token, which comes at once."""
        lease, deadline = self.lease, time.monotonic() + config.SERVER_CONNECT_TIMEOUT
        assert lease is not None
        while not reading.done():
            view = self._upstreams.view
            can_answer = lease.root in view.responsive() or lease.root not in view.servers
            if not (lease.count and can_answer):
                reading.cancel()
            elif time.monotonic() < deadline:
                self._flush()
            else:
                self._upstreams.counts["faults", "lost_chunk"] += 1
                reading.cancel()
            with suppress(asyncio.CancelledError):  # The caller raises the first one.
                await asyncio.wait([reading], timeout=config.GRACE)

    def _flush(self) -> None:
        if self._chunked and self._stream.request_id and not self._stream.is_over:
            self._chunked.flush(self._exchange.caller.credential, self._stream.request_id)

    async def _read(self, response: aiohttp.ClientResponse, stream: Stream, seam: Seam) -> None:
        lease = self.lease
        assert lease is not None
        start = self.output.tokens
        async with aclosing(read_pieces(response, stream)) as pieces:
            async for given in pieces:
                if given.ids or given.text or given.ends:
                    if chunked := self._chunked:
                        self._upstreams.counts["chunks", ""] += chunked.tokens > 1
                        chunked.note(len(given.ids), time.monotonic())
                        if chunked.is_too_slow:
                            self._flush()
                    piece = await seam.mend(given)
                    await lease.admit(len(piece.ids))
                    self._note_tokens(len(piece.ids))
                    if self._knows_version:
                        piece = piece._replace(version=lease.version, label=piece.label or lease.label)
                    self._take(piece)
                    self._store_what_is_sure(lease, start)
                if given.ends:
                    break
        await lease.confirm()
        self._store(self.output.tokens)

    def _store_what_is_sure(self, lease: Lease, start: int) -> None:
        self._store(start + (lease.sure if lease.needs_checks else lease.count))
        if lease.needs_checks and lease.sure < lease.count and not lease.is_void:
            lease.when_checked(partial(self._store_what_is_sure, lease, start))

    def _take(self, piece: Piece) -> None:
        wire, output = self._exchange.wire, self.output
        reason, _ = wire.ending(piece.fields)
        if reason == ABORT:
            # With an abort, the server gives up the text that it held back for a stop string.
            if not (self.hides_aborts or (self._chunked and self._chunked.is_flushed)):
                self._abort = Piece([], piece.text, [], piece.fields)
            piece, reason = (
                piece._replace(fields=None, text=piece.text and "", rows=piece.rows[: len(wire.ROWS)]),
                None,
            )
            if not piece.ids:
                return
        output.add(piece)
        if reason is None and output.tokens != output.spec.limit:
            self.wake()

    def _store(self, tokens: int) -> None:
        """Hands the capture the pieces that lie within the first `tokens` tokens, and counts them."""
        wire, output = self._exchange.wire, self.output
        while self._stored < len(output.pieces):
            piece = output.pieces[self._stored]
            if self._stored_tokens + len(piece.ids) > tokens:
                break
            if self._is_recorded:
                with parsing():
                    logprobs = wire.logprobs(piece) or [math.nan] * len(piece.ids)
                    reason, columns = wire.ending(piece.fields)[0], columns_of(piece)
                    self._capture.append(output.call_id, piece.ids, logprobs, piece.version, columns, reason)
            self._stored += 1
            self._stored_tokens += len(piece.ids)
            self.tokens_generated += len(piece.ids)

    def _add_ending(self, piece: Piece) -> None:
        self.output.add(piece := piece._replace(version=0))
        self._stored += 1
        if self._is_recorded:
            self._capture.update(self.output.call_id, columns=columns_of(piece))

    def _cut_back(self, tokens: int) -> list[Piece]:
        """Leaves the capture at most that many tokens. Returns the output's pieces that lie within them."""
        cut_back(self._capture, self.output.call_id, tokens)
        kept = first_tokens(self.output.pieces, tokens)
        self._stored = min(self._stored, len(kept))
        self._stored_tokens = sum(len(piece.ids) for piece in kept[: self._stored])
        return kept

    def _go_back(self, tokens: int) -> None:
        """Drops the tokens after the first `tokens`, to draw them again. A stream skips what it has sent."""
        output = self.output
        output.set_pieces(self._cut_back(tokens))
        output.sent = min(output.sent, len(output.pieces))
        output.rewinds += 1

    def _take_back(self, tokens: int, *, are_wrong: bool) -> None:
        """Drops the tokens after the first `tokens`, which are wrong, or else of unknown weights.

        Those that the client was sent cannot be dropped. If they are right, they lose their version.
        """
        output = self.output
        if tokens >= output.tokens:
            return
        kept = self._cut_back(tokens)
        if sent := output.pieces[len(kept) : output.sent]:
            if are_wrong:
                raise EngineError("the upstream has miscounted tokens that were already passed on")
            self._store(tokens)
            self._is_recorded = False
            output.unknown_since = sent[0].version or output.unknown_since
        output.set_pieces(kept + [piece._replace(version=None, label=None) for piece in sent])
