"""One sample of a client's request. It goes on from its tokens, upstream after upstream, until it ends.

Invariant: the capture holds the first of `output.pieces`, each under the version of the weights that drew it.
It holds them all, unless the client was sent tokens whose weights then turned out to be unknown.
"""

import logging
import math
from collections.abc import Callable
from contextlib import aclosing

import aiohttp

from rl_checkpoint import Capture
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.engines.attempts import Attempts
from rl_checkpoint.engines.driver import ABORT
from rl_checkpoint.engines.plan import derived_seed
from rl_checkpoint.errors import BadStreamError, EngineError, TransientError, WeightsChangedError
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.routes.exchange import Exchange, Output
from rl_checkpoint.gateway.seam import Seam
from rl_checkpoint.gateway.stored_reply import columns_of, cut_back, first_tokens
from rl_checkpoint.weights.leases import Lease
from rl_checkpoint.wire.client import BROKEN, Answer, read_pieces
from rl_checkpoint.wire.streams import ErrorEventError, Json, Piece, Stream, parsing

log = logging.getLogger("rl_checkpoint")


class Sample:
    """Generates `output` with `seed`, and calls `wake` whenever it has grown."""

    def __init__(
        self, capture: Capture, exchange: Exchange, output: Output, seed: int | None, wake: Callable[[], None]
    ) -> None:
        self._capture = capture
        self._exchange = exchange
        self._upstreams = exchange.caller.upstreams
        self.output = output
        self._seed = seed
        self._wake = wake
        self.attempts = Attempts(DEFAULT_RETRIES)
        """Interrupting them ends the upstream request, and the call goes on in another."""
        self._failure: Exception | None = None
        self.aborted: Json | None = None
        """The fields of the reply, if the upstream has aborted the request and the client is to see that."""
        self._is_recorded = True
        self.hides_aborts = False
        self.lease: Lease | None = None
        """That of the upstream request which is under way."""
        self._last_root: str | None = None
        self.continuations = 0
        self.tokens_generated = 0

    async def run(self) -> None:
        """Generates what the call lacks."""
        output = self.output
        # The watcher warns once of an upstream that fails, so each of its calls need not.
        await self.attempts.run(self._attempt, lambda: output.tokens, log.info)
        if self.aborted:  # An abort is no part of the call, which stays open, so it is not stored.
            output.pieces.append(Piece([], None, [], self.aborted))
            return
        if fields := await self._exchange.missing_fields(output):
            self._add_fields(fields)
        if self._last_root:
            self._upstreams.note(output.all_ids(), self._last_root)

    def fail(self, error: Exception) -> None:
        """Its next upstream request raises this instead."""
        self._failure = error

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    async def _attempt(self) -> None:
        """Goes on with at most one upstream request."""
        self.raise_if_failed()
        output, exchange = self.output, self._exchange
        if output.has_ended or self.aborted:
            return
        if (start := output.tokens) == output.spec.limit:  # The stream broke before the server said so.
            return self._add_fields(exchange.wire.ended("length"))
        seed = self._seed
        # An upstream that starts its generator over with each request would repeat the prefix's draws.
        if seed is not None and start and not await exchange.keys_noise(output.spec):
            seed = derived_seed(seed, output.call_id, start)
        stream = exchange.stream(output, seed)
        seam = await Seam.after(output, exchange)
        try:
            await self._request(stream, seam)
        except BadStreamError as error:
            self._take_back(start + error.sound, are_wrong=not isinstance(error, WeightsChangedError))
            raise
        finally:
            if lease := self.lease:
                self.lease = None
                lease.release()
                exchange.caller.abort(lease.root, stream)
                if lease.is_void:
                    self._take_back(start + lease.sure, are_wrong=False)
        if not (output.has_ended or self.aborted):
            raise TransientError("the upstream has ended the request, and not the call")

    async def _request(self, stream: Stream, seam: Seam) -> None:
        output, upstreams = self.output, self._upstreams
        message = self._exchange.caller.message(stream.path, stream.body)
        model, since, ids = output.spec.model, output.newest_version, output.all_ids()
        try:
            async with upstreams.request(
                message, model=model, since=since, ids=ids, on_send=self._on_send
            ) as response:
                if response.status != 200:
                    stream.is_over = True
                    raise AnswerError(await Answer.read(response))
                self.continuations += not stream.is_first
                await self._read(response, stream, seam)
        except ErrorEventError as error:
            # It is passed on, unless the upstream is at fault and may do better.
            assert self.lease is not None
            is_healthy = error.status < 500 or await upstreams.leases.check(
                self.lease.root, after_a_fault=True
            )
            if error.status < 500 or (is_healthy and not self.lease.count):
                raise AnswerError(Answer.of(error.event, error.status)) from None
            raise TransientError(f"{self.lease.root} ended a stream with an error") from None
        except BROKEN as error:
            assert self.lease is not None
            await upstreams.leases.check(self.lease.root, after_a_fault=True)
            raise TransientError(f"the stream from {self.lease.root} broke: {type(error).__name__}") from None

    def _on_send(self, root: str) -> None:
        if self.lease:
            self.lease.release()
        self.lease = Lease(
            self._upstreams.leases, root, self.output.spec.model, is_labelled=self._exchange.wire.is_labelled
        )
        self._last_root = root
        first_version = self._upstreams.view.versions.first_version
        if self.output.tokens and not first_version <= self.output.newest_version <= self.lease.version:
            if self.output.sent:
                raise refusal(503, f"{root} has other weights than those that began this answer")
            raise BadStreamError(
                f"{root} has other weights than those that began the call", -self.output.tokens
            )

    async def _read(self, response: aiohttp.ClientResponse, stream: Stream, seam: Seam) -> None:
        lease = self.lease
        assert lease is not None
        async with aclosing(read_pieces(response, stream, lambda: seam.is_open)) as pieces:
            async for piece in pieces:
                if seam.is_open:
                    piece = await seam.mend(piece)
                if piece.ids or piece.text or piece.ends:
                    await lease.admit(len(piece.ids))
                    self._take(piece._replace(version=lease.version, label=piece.label or lease.label))
                if piece.ends:
                    break
        await lease.confirm()

    def _take(self, piece: Piece) -> None:
        wire, output = self._exchange.wire, self.output
        reason, _ = wire.ending(piece.fields)
        if reason == ABORT:
            self.aborted = None if self.hides_aborts else piece.fields
            piece, reason = piece._replace(fields=None), None
            if not piece.ids:
                return
        with parsing():
            logprobs = wire.logprobs(piece) or [math.nan] * len(piece.ids)
            if self._is_recorded:
                self._capture.append(
                    output.call_id, piece.ids, logprobs, piece.version, columns_of(piece), reason
                )
        output.add(piece)
        self.tokens_generated += len(piece.ids)
        if reason is None and output.tokens != output.spec.limit:
            self._wake()

    def _add_fields(self, fields: Json) -> None:
        self.output.add(piece := Piece([], None, [], fields, 0))
        if self._is_recorded:
            self._capture.update(self.output.call_id, columns=columns_of(piece))

    def _take_back(self, tokens: int, *, are_wrong: bool) -> None:
        """Drops the tokens after the first `tokens`, which are wrong, or else of unknown weights.

        Those that the client was sent cannot be dropped. If they are right, they lose their version.
        """
        output = self.output
        if tokens >= output.tokens:
            return
        cut_back(self._capture, output.call_id, tokens)
        kept = first_tokens(output.pieces, tokens)
        if sent := output.pieces[len(kept) : output.sent]:
            if are_wrong:
                raise EngineError("the upstream has miscounted tokens that were already passed on")
            self._is_recorded = False
            output.unknown_since = sent[0].version or output.unknown_since
        output.set_pieces(kept + [piece._replace(version=None, label=None) for piece in sent])
