"""Generates one sample of a client's request, on one upstream server after another until it ends.

The replica makes a `SampleRunner` for each sample. `ContinuedRunner` streams the tokens, saves them in the
capture, and after any break sends prompt and tokens to a server again for the rest. whole_sample.py has the
runner for requests that cannot be continued.

Each upstream request holds a `Lease`, which names the policy version of the server's weights. A trainer may
update a server without telling the gateway. So a token is *verified* only once the server has been seen to
have the same weights after sending it.

Invariant: the capture holds a prefix of `output.pieces`, each under the version that sampled it. Where a
server can be updated without the gateway, a piece is stored only once it is verified. Storing it at once and
taking it back later would not do, since a kill in between would leave it in the store under a wrong version.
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
from rl_checkpoint.gateway.chunks import ChunkPacer
from rl_checkpoint.gateway.entries import IndexEntry
from rl_checkpoint.gateway.error_replies import HTTPStatusError, refusal
from rl_checkpoint.gateway.outputs import SampleOutput, columns_of, pieces_within, truncate_call
from rl_checkpoint.gateway.routes.base import ContinuedHandler, RouteHandler
from rl_checkpoint.gateway.settings import GatewaySettings
from rl_checkpoint.gateway.suspects import CrashRecord
from rl_checkpoint.gateway.text_boundary import TextBoundary
from rl_checkpoint.gateway.upstreams import MovedError, RoutingNeeds
from rl_checkpoint.weights.leases import Lease
from rl_checkpoint.wire.client import BROKEN, HttpReply, HttpRequest, passed_on, read_pieces
from rl_checkpoint.wire.probes import Chunking
from rl_checkpoint.wire.streams import ErrorEventError, Piece, Stream, parsing

log = logging.getLogger("rl_checkpoint")

_CHUNKS_PER_STALL = 10
"""At least this many chunks fit into `--stall-seconds`, so that the silence between two chunks never has
a server examined for a stall."""


class SampleRunner(ABC):
    """Generates one sample into `output`, and records it in the capture as the call of `entry`.

    Attributes:
        on_progress: Called when there may be something new to send to the client.
        on_break: Called when an upstream request has ended before the sample has.
        attempts: Runs and retries the upstream requests. Interrupting it ends only the present request.
        hides_aborts: Whether the sample goes on after its server aborts it. Otherwise the client sees the
            abort.
        may_be_aborted: Whether an abort has passed through the gateway since the present request was sent.
        lease: The lease of the present upstream request, or None between requests.
        continuations: How many upstream requests have continued from earlier tokens.
        tokens_generated: How many tokens were generated for this request, and did not come from the store.
    """

    def __init__(
        self,
        capture: Capture,
        settings: GatewaySettings,
        handler: RouteHandler,
        output: SampleOutput,
        entry: IndexEntry,
    ) -> None:
        self._capture = capture
        self._settings = settings
        self._handler = handler
        self._upstreams = handler.caller.upstreams
        self.output = output
        self._entry = entry
        self.on_progress: Callable[[], None] = lambda: None
        self.on_break: Callable[[], None] = lambda: None
        self.attempts = Attempts(DEFAULT_RETRIES)
        self.hides_aborts = settings.hide_aborts
        self.may_be_aborted = False
        self.lease: Lease | None = None
        self.continuations = 0
        self.tokens_generated = 0
        self._failure: Exception | None = None
        self._request_has_tokens = False
        streams_tokens = isinstance(handler, ContinuedHandler) or handler.is_streamed
        self._crash_record = CrashRecord(entry.key, entry.call_id, streams_tokens=streams_tokens)

    async def run(self) -> None:
        """Generates what the sample still lacks.

        Raises:
            HTTPStatusError: An upstream or the gateway has refused the request.
            EngineError: The upstreams have failed too often without progress, or sent an unreadable reply.
            DivergedError: A stream that was sent again has a different answer.
        """

        async def attempt() -> None:
            while True:
                self.raise_if_failed()
                with suppress(MovedError):
                    try:
                        return await self._attempt()
                    except BaseException:
                        self.on_break()
                        raise

        # The watcher warns once of a server that fails, so each of its calls logs only at the level INFO.
        await self.attempts.run(attempt, lambda: self.output.tokens, log.info)

    @abstractmethod
    async def _attempt(self) -> None:
        """Tries once to finish the sample.

        Raises:
            TransientError: The try has failed, and another may succeed.
            MovedError: The request was taken off its server. That does not count as a failure.
        """

    @abstractmethod
    async def resume(self, pieces: list[Piece]) -> None:
        """Starts the output from a stored call. It is called before `run`.

        Args:
            pieces: What the capture holds of the call.
        """

    @abstractmethod
    async def runs_through_update(self) -> bool:
        """Tells the runner that the weights are about to change.

        Returns:
            Whether its upstream request must be left running. If not, the caller must interrupt it at once.
        """

    def fail(self, error: Exception) -> None:
        """Makes the runner raise `error` in the place of its next upstream request."""
        self._failure = error

    def raise_if_failed(self) -> None:
        """Raises the error that `fail` was given, if any."""
        if self._failure:
            raise self._failure

    async def _seed(self) -> int | None:
        """Returns the call's seed.

        On a server with keyed noise a call without a seed gets one, so that lost tokens come out the same
        again.
        """
        entry = self._entry
        if entry.seed is None and await self._handler.traits.has_keyed_noise():
            return derived_seed(round(entry.began * 1e6), entry.call_id, 0)
        return entry.seed

    @asynccontextmanager
    async def _request(
        self, message: HttpRequest, prompt_ids: np.ndarray | None, read_timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a response with the status 200. A fault that a retry may mend raises `TransientError`."""
        upstreams = self._upstreams
        output = self.output
        needs = RoutingNeeds(
            model=output.spec.model, min_version=output.newest_version, prompt_ids=prompt_ids
        )
        self._crash_record.has_had_tokens |= output.reused_tokens > 0
        try:
            async with upstreams.request(
                message, needs, self._crash_record, on_send=self._on_send, read_timeout=read_timeout
            ) as response:
                if response.status != 200:
                    raise HTTPStatusError(await HttpReply.read(response))
                yield response
        except ErrorEventError as error:
            # The client gets the error if its request is the likely cause: the error is a 4xx, or a server
            # that is still up has failed before the first token.
            assert self.lease is not None
            root = self.lease.root
            if error.status < 500 or (root in upstreams.view.known() and not self._request_has_tokens):
                raise HTTPStatusError(HttpReply.of(error.event, error.status), came_in_stream=True) from None
            raise TransientError(f"{root} ended a stream with an error") from None
        except MovedError:
            raise
        except BROKEN as error:
            assert self.lease is not None
            raise TransientError(f"the stream from {self.lease.root} broke: {type(error).__name__}") from None

    def _count_progress(self, tokens: int) -> None:
        """Counts new tokens, which show that the server is not stalled and that the request is harmless."""
        assert self.lease is not None
        self._request_has_tokens |= tokens > 0
        self._upstreams.add_tokens(self.lease.root, tokens)
        self._crash_record.add_tokens(tokens)

    def _on_send(self, root: str) -> None:
        """Takes a lease on the server `root`, just before the request is sent there."""
        self._release_lease()
        self.may_be_aborted = False
        self._request_has_tokens = False
        is_labelled = isinstance(self._handler, ContinuedHandler) and self._handler.stream_type.is_labelled
        self.lease = Lease(self._upstreams.leases, root, self.output.spec.model, is_labelled=is_labelled)

    def _release_lease(self) -> Lease | None:
        lease = self.lease
        self.lease = None
        if lease:
            lease.release()
        return lease


class ContinuedRunner(SampleRunner):
    """Generates a sample that continues from its tokens after a break."""

    _handler: ContinuedHandler

    def __init__(
        self,
        capture: Capture,
        settings: GatewaySettings,
        handler: ContinuedHandler,
        output: SampleOutput,
        entry: IndexEntry,
    ) -> None:
        super().__init__(capture, settings, handler, output, entry)
        self._abort_piece: Piece | None = None
        """The end of the reply, if the upstream has aborted the request and the client is to see that."""
        self._is_recording = True
        """False once the answer has a token of unknown weights. Nothing from there on is stored."""
        self._knows_version = True
        """False once the request has been left running through a weight update."""
        self._stored_pieces = 0
        self._stored_tokens = 0
        self._last_root: str | None = None
        self._stream: Stream
        """The upstream request that is under way, or about to be sent."""
        self._chunking: Chunking | None = None
        """How the servers send chunks, if the sample may use them."""
        self._pacer: ChunkPacer | None = None

    async def resume(self, pieces: list[Piece]) -> None:
        output = self.output
        output.set_pieces(pieces)
        output.reused_tokens = output.tokens
        self._stored_tokens = output.tokens
        self._stored_pieces = len(pieces)
        # The gateway's storage layouts 1 and 2 have no `form`, and kept the stop string in the text. So the
        # text of their calls is decoded anew.
        has_old_layout = self._entry.form is None
        if (
            has_old_layout
            and output.has_text
            and output.spec.stop_strings
            and not output.spec.include_stop_text
        ):
            output.set_pieces([piece._replace(text="") for piece in pieces])
            if output.has_finish_reason:
                ending = Piece([], "", [], output.last_fields)
                ending = await TextBoundary(output, self._handler).with_final_text(ending)
                output.pieces[-1] = output.pieces[-1]._replace(text=ending.text)

    async def run(self) -> None:
        output = self.output
        await super().run()
        self._store_up_to(output.tokens)
        if self._abort_piece:  # An abort is not stored, so that a later request can continue the call.
            output.pieces.append(self._abort_piece)
            return
        fields = await self._handler.missing_fields(output)
        known_fields = output.last_fields
        if any(known_fields.get(name) != value for name, value in fields.items()):
            self._add_tokenless_piece(Piece([], None, [], fields))
        if self._last_root and len(self._upstreams.view.servers) > 1:
            self._upstreams.balancer.remember_prefix(output.all_ids(), self._last_root)

    async def runs_through_update(self) -> bool:
        keeps_running = await self._handler.must_run_through_update(self.output)
        if keeps_running:
            self._is_recording = False
            self._knows_version = False
            self.output.last_known_version = self.output.newest_version
        return keeps_running

    @property
    def _is_finished(self) -> bool:
        return self.output.has_finish_reason or self._abort_piece is not None

    # Sending upstream requests

    async def _attempt(self) -> None:
        """Sends one request for the rest of the answer, after any single-token ones that the text needs."""
        output = self.output
        handler = self._handler
        self._store_up_to(output.tokens)
        if self._is_finished:
            return
        if output.tokens == output.spec.max_tokens:  # The stream broke before it gave the finish reason.
            ending = Piece([], None, [], handler.stream_type.ended("length"))
            self._add_tokenless_piece(await TextBoundary(output, handler).with_final_text(ending))
            return
        is_first_request = True
        while not self._is_finished:
            while (kept := await handler.tokens_to_keep(output)) < output.tokens:
                self._rewind(kept)
            boundary = await TextBoundary.after(output, handler)
            tokens_before = output.tokens
            await self._send_request(boundary, counts_as_continuation=is_first_request)
            is_first_request = False
            has_single_token = boundary.is_ambiguous and output.tokens > tokens_before
            if not (self._is_finished or has_single_token):
                raise TransientError("the upstream has ended the request, and not the call")

    async def _send_request(self, boundary: TextBoundary, *, counts_as_continuation: bool) -> None:
        """Sends one upstream request, and reads its tokens into the output."""
        output = self.output
        handler = self._handler
        start = output.tokens
        seed = await self._seed()
        # A server that starts its random generator over with each request would repeat the prefix's noise.
        if seed is not None and start and not await handler.traits.has_keyed_noise():
            seed = derived_seed(seed, output.call_id, start)
        if handler.allows_chunks():
            self._chunking = None if boundary.is_ambiguous else await handler.traits.chunking()
        stream = handler.upstream_request(output, seed, one_token=boundary.is_ambiguous)
        self._stream = stream
        message = handler.caller.message(stream.path, stream.body)
        prompt_ids = stream.body.get(stream.PROMPT, output.spec.prompt_ids)
        try:
            async with self._request(message, prompt_ids, config.SERVER_SILENCE_TIMEOUT) as response:
                if not handler.upstream_headers:
                    handler.upstream_headers = passed_on(response.headers.items())
                self.on_progress()
                if counts_as_continuation and not stream.is_first:
                    self.continuations += 1
                if self._pacer and self._pacer.chunk_tokens > 1:
                    await self._read_chunks(response, stream, boundary)
                else:
                    await self._read(response, stream, boundary)
        except HTTPStatusError:
            stream.is_over = True
            raise
        except BadStreamError as error:
            self._discard_after(start + error.sound, are_wrong=not isinstance(error, WeightsChangedError))
            raise
        finally:
            if lease := self._release_lease():
                self._upstreams.aborts.abort_stream(lease.root, handler.caller.credential, stream)
                if lease.weights_changed:  # The server's weights have changed during the request.
                    self._discard_after(start + lease.verified, are_wrong=False)

    def _on_send(self, root: str) -> None:
        super()._on_send(root)
        assert self.lease is not None
        output = self.output
        self._last_root = root
        first_version = self._upstreams.view.versions.first_version
        if output.tokens and not first_version <= output.newest_version <= self.lease.version:
            if output.sent_pieces:
                raise refusal(503, f"{root} has other weights than those that began this answer")
            # The count is relative to the request's start, so this drops all tokens and the call starts over.
            raise BadStreamError(f"{root} has other weights than those that began the call", -output.tokens)
        if not self._handler.is_streamed:
            self._pacer = self._pacer_for(self.lease)
            chunk_tokens = self._pacer.chunk_tokens if self._pacer else 1
            self._stream.set_chunk_size(chunk_tokens)
            self.lease.expects_silence = chunk_tokens > 1

    async def _read(self, response: aiohttp.ClientResponse, stream: Stream, boundary: TextBoundary) -> None:
        """Adds each piece of the response to the output, and stores those whose version is verified."""
        lease = self.lease
        assert lease is not None
        start = self.output.tokens
        async with aclosing(read_pieces(response, stream)) as pieces:
            async for received in pieces:
                if received.ids or received.text or received.ends:
                    if pacer := self._pacer:
                        self._upstreams.counts["chunks", ""] += pacer.chunk_tokens > 1
                        pacer.observe(len(received.ids), time.monotonic())
                        if pacer.is_too_slow:
                            self._flush()
                    piece = await boundary.correct(received)
                    await lease.admit(len(piece.ids))
                    self._count_progress(len(piece.ids))
                    if self._knows_version:
                        piece = piece._replace(version=lease.version, label=piece.label or lease.label)
                    self._add_to_output(piece)
                    self._store_verified_tokens(lease, start)
                if received.ends:
                    break
        await lease.confirm()
        self._store_up_to(self.output.tokens)

    def _add_to_output(self, piece: Piece) -> None:
        stream_type = self._handler.stream_type
        output = self.output
        reason, _ = stream_type.ending(piece.fields)
        if reason == ABORT:
            # The tokens are kept as an ordinary piece. The text is not, since with an abort the server also
            # sends what it had held back as the possible start of a stop string.
            is_flush = self._pacer and self._pacer.is_flushed
            if not (self.hides_aborts or is_flush):
                self._abort_piece = Piece([], piece.text, [], piece.fields)
            if not piece.ids:
                return
            text = None if piece.text is None else ""
            piece = piece._replace(fields=None, text=text, rows=piece.rows[: len(stream_type.ROWS)])
            reason = None
        output.add(piece)
        # The last token is sent with the finish reason, once the sample is done and its version is verified.
        if reason is None and output.tokens != output.spec.max_tokens:
            self.on_progress()

    # Chunks, which chunks.py explains

    def _pacer_for(self, lease: Lease) -> ChunkPacer | None:
        """Returns a pacer if the request may come in chunks on the lease's server."""
        # Several API servers behind one URL give no start time, and a flush could reach the wrong one.
        has_one_api_server = self._upstreams.view.servers[lease.root].started is not None
        if not (self._chunking and has_one_api_server and lease.ends_before_updates):
            return None
        if self._crash_record.crashes:  # A suspect's trial counts single tokens.
            return None
        seconds = min(self._settings.stream_every, self._settings.stall_seconds / _CHUNKS_PER_STALL)
        return ChunkPacer(self._upstreams.paces, self._chunking, lease.root, seconds)

    async def _read_chunks(
        self, response: aiohttp.ClientResponse, stream: Stream, boundary: TextBoundary
    ) -> None:
        """Like `_read`, but if it is cancelled, it first fetches the tokens that the server has buffered."""
        start = self.output.tokens
        reading = asyncio.create_task(self._read(response, stream, boundary))
        try:
            await asyncio.wait([reading])
        except asyncio.CancelledError:
            await self._flush_and_wait(reading)
            if not reading.cancelled() and isinstance(error := reading.exception(), BadStreamError):
                self._discard_after(start + error.sound, are_wrong=False)
            raise
        reading.result()
        if self._pacer and self._pacer.is_flushed and not self.output.has_finish_reason:
            raise MovedError("its chunks take too long")

    async def _flush_and_wait(self, reading: asyncio.Task[None]) -> None:
        """Flushes the request until `reading` has ended, and cancels that task if no flush can succeed."""
        lease = self.lease
        assert lease is not None
        deadline = time.monotonic() + config.SERVER_CONNECT_TIMEOUT
        while not reading.done():
            view = self._upstreams.view
            was_removed = lease.root not in view.servers
            can_answer = was_removed or lease.root in view.responsive()
            # The first token is always sent at once, so nothing is buffered before it.
            if not (lease.count and can_answer):
                reading.cancel()
            elif time.monotonic() < deadline:
                self._flush()
            else:
                self._upstreams.counts["faults", "lost_chunk"] += 1
                reading.cancel()
            with suppress(asyncio.CancelledError):  # The caller raises the first cancellation afterwards.
                await asyncio.wait([reading], timeout=config.GRACE)

    def _flush(self) -> None:
        """Aborts the request, which makes the server send the tokens that it has buffered."""
        pacer = self._pacer
        request_id = self._stream.request_id
        if pacer and request_id and not self._stream.is_over:
            pacer.is_flushed = True
            credential = self._handler.caller.credential
            self._upstreams.aborts.abort_by_id(pacer.root, credential, pacer.abort_path, request_id)

    # Storing tokens, and dropping them

    def _store_verified_tokens(self, lease: Lease, start: int) -> None:
        """Stores the verified tokens of a request that began at `start`, and the rest after a check."""
        self._store_up_to(start + (lease.verified if lease.needs_checks else lease.count))
        if lease.needs_checks and lease.verified < lease.count and not lease.weights_changed:
            lease.after_next_check(partial(self._store_verified_tokens, lease, start))

    def _store_up_to(self, tokens: int) -> None:
        """Stores the new pieces that lie within the first `tokens` tokens, and counts them as generated."""
        stream_type = self._handler.stream_type
        output = self.output
        while self._stored_pieces < len(output.pieces):
            piece = output.pieces[self._stored_pieces]
            if self._stored_tokens + len(piece.ids) > tokens:
                break
            if self._is_recording:
                with parsing():
                    logprobs = stream_type.logprobs(piece) or [math.nan] * len(piece.ids)
                    reason, _ = stream_type.ending(piece.fields)
                    columns = columns_of(piece)
                    self._capture.append(output.call_id, piece.ids, logprobs, piece.version, columns, reason)
            self._stored_pieces += 1
            self._stored_tokens += len(piece.ids)
            self.tokens_generated += len(piece.ids)

    def _add_tokenless_piece(self, piece: Piece) -> None:
        """Adds and stores a last piece that has only text or fields. All earlier pieces must be stored."""
        piece = piece._replace(version=0)
        self.output.add(piece)
        self._stored_pieces += 1
        if self._is_recording:
            self._capture.update(self.output.call_id, columns=columns_of(piece))

    def _truncate_stored(self, tokens: int) -> list[Piece]:
        """Truncates the stored call to at most `tokens` tokens. Returns the output's pieces within them."""
        truncate_call(self._capture, self.output.call_id, tokens)
        kept = pieces_within(self.output.pieces, tokens)
        self._stored_pieces = min(self._stored_pieces, len(kept))
        self._stored_tokens = sum(len(piece.ids) for piece in kept[: self._stored_pieces])
        return kept

    def _rewind(self, tokens: int) -> None:
        """Drops all but the first `tokens` tokens, to sample them again. A stream skips what it has sent."""
        output = self.output
        output.set_pieces(self._truncate_stored(tokens))
        output.sent_pieces = min(output.sent_pieces, len(output.pieces))
        output.rewinds += 1

    def _discard_after(self, tokens: int, *, are_wrong: bool) -> None:
        """Drops the tokens after the first `tokens`, which either `are_wrong` or are of unknown weights.

        Tokens that the client has been sent cannot be dropped. If they are wrong, the sample fails. Otherwise
        they stay without a version, and the call is not stored beyond that point.
        """
        output = self.output
        if tokens >= output.tokens:
            return
        kept = self._truncate_stored(tokens)
        already_sent = output.pieces[len(kept) : output.sent_pieces]
        if already_sent:
            if are_wrong:
                raise EngineError("the upstream has miscounted tokens that were already passed on")
            self._store_up_to(tokens)
            self._is_recording = False
            output.last_known_version = already_sent[0].version or output.last_known_version
        output.set_pieces(kept + [piece._replace(version=None, label=None) for piece in already_sent])
