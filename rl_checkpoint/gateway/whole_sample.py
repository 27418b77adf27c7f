"""A call that is recorded whole. If it is cut, its request is sent again, as a client would.

The store holds a placeholder for each of its tokens. The first is recorded when the request is sent, so that
a restart knows of a call that was cut. The rest come with the reply, under the server's version by then.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp

from rl_checkpoint import Capture, config
from rl_checkpoint.errors import TransientError
from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.entries import Entry
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.overlap import DivergedError, Overlap
from rl_checkpoint.gateway.routes.whole import Whole
from rl_checkpoint.gateway.sample import Sample
from rl_checkpoint.gateway.stored_reply import columns_of, cut_back
from rl_checkpoint.wire import whole_replies
from rl_checkpoint.wire.client import for_any_client, passed_on
from rl_checkpoint.wire.streams import ErrorEventError, Json, Piece


class WholeSample(Sample):
    """A stream that was cut goes on if the second answer begins as the first did."""

    def __init__(self, capture: Capture, exchange: Whole, output: Output, entry: Entry) -> None:
        super().__init__(capture, exchange, output, entry)
        self._exchange = exchange
        self._sends = 0
        self._newest_frames: dict[object, int] = {}
        """Where each sample's last event lies, in a stream whose events hold all before them."""

    async def outlasts_an_update(self) -> bool:
        return True

    async def resume(self, pieces: list[Piece]) -> None:
        if pieces and pieces[-1].ends:
            self.output.set_pieces(pieces)
            self.output.reused = self.output.tokens

    async def _attempt(self) -> None:
        exchange, output = self._exchange, self.output
        if output.has_ended:
            return
        message = exchange.message(output, await self._seed())
        try:
            silence = config.SERVER_SILENCE_TIMEOUT if exchange.streams else None
            async with self._request(message, None, silence) as response:
                if not exchange.passed_on:
                    exchange.reply_headers = passed_on(response.headers.items())
                self.wake()
                rest = await self._pass_on(response) if exchange.streams else [await response.read()]
            await self._end(rest)
        except AnswerError as error:
            if error.answer.status < 500 and not error.is_ours and self._sends == 1:  # It was never cut.
                self._forget()
            raise
        finally:
            self._end_lease()

    def _on_send(self, root: str) -> None:
        super()._on_send(root)
        assert self.lease is not None
        self._sends += 1
        if not self._exchange.passed_on:
            self._forget()
            self._record(Piece([0], None, [], None, self.lease.version))

    def _forget(self) -> None:
        cut_back(self._capture, self.output.call_id, 0)
        self.output.set_pieces([])

    def _record(self, piece: Piece) -> None:
        logprobs, reason = [math.nan] * len(piece.ids), "stop" if piece.ends else None
        self._capture.append(
            self.output.call_id, piece.ids, logprobs, piece.version, columns_of(piece), reason
        )
        self.output.add(piece)

    async def _pass_on(self, response: aiohttp.ClientResponse) -> list[bytes]:
        """Returns the last events, which must wait until the call is recorded."""
        exchange, held, overlap = self._exchange, [], None
        is_events = response.content_type == "text/event-stream"
        if exchange.passed_on:
            if not is_events:
                raise DivergedError
            sent = filter(None, map(whole_replies.event_of, exchange.passed_on))
            overlap = Overlap(sent, is_cumulative=exchange.is_cumulative)
        async for frame in _frames(response, b"\n\n" if is_events else b"\n"):
            event = whole_replies.event_of(frame)
            if event and whole_replies.error_in(event):
                raise ErrorEventError(event)
            self._note_tokens(whole_replies.has_tokens(event) if event else not is_events)
            if self.hides_aborts and self._was_aborted([frame]):
                raise TransientError("the upstream has aborted the request")
            if event and overlap:
                if (rest := overlap.rest_of(event)) is None:
                    continue
                frame = whole_replies.with_event(frame, rest)
            held.append(frame)
            if not (whole_replies.may_be_last(event) if event else is_events and len(held) > 1):
                self._add_frames(held)
                held = []
                self.wake()
        if is_events and exchange.shows_its_end and not held:
            raise aiohttp.ClientPayloadError("the stream ended before the answer did")
        return held

    def _add_frames(self, frames: list[bytes]) -> None:
        passed_on = self._exchange.passed_on
        for frame in frames:
            if self._exchange.is_cumulative and (event := whole_replies.event_of(frame)):
                if (before := self._newest_frames.get(event.get("index"))) is not None:
                    passed_on[before] = b""
                self._newest_frames[event.get("index")] = len(passed_on)
            passed_on.append(frame)

    def _was_aborted(self, frames: list[bytes]) -> bool:
        """The Messages and Responses routes may end an aborted reply as they end any other."""
        return whole_replies.was_aborted(frames) or (self.may_be_aborted and self._exchange.has_typed_events)

    async def _end(self, rest: list[bytes]) -> None:
        exchange, lease = self._exchange, self.lease
        assert lease is not None
        frames = exchange.passed_on + rest
        if (is_aborted := self._was_aborted(frames)) and self.hides_aborts:
            raise TransientError("the upstream has aborted the request")
        self._note_tokens(1)
        is_checked = False
        with suppress(TimeoutError):  # The server has hung just after its reply.
            async with asyncio.timeout(self.stall_seconds):
                await self._upstreams.leases.check(lease.root)
                is_checked = True
        view = self._upstreams.view
        server = view.servers.get(lease.root) if is_checked else None
        is_known = server is not None and not (view.is_updating or (server.problem and server.is_up))
        version = view.version_on(lease.root, self.output.spec.model) if is_known else None
        count = whole_replies.token_count(frames)
        is_mixed = version != self.output.newest_version
        fields: Json = {
            "finish_reason": "stop",
            "headers": for_any_client(exchange.reply_headers),
            "reply": frames,
        }
        piece = Piece([0] * max(count - 1, is_mixed), None, [], fields, version)
        self.tokens_generated += max(count, 1)
        if is_known and not is_aborted:
            self._record(piece)
        else:  # The store keeps it as a call that was cut.
            self.output.add(piece)


async def _frames(response: aiohttp.ClientResponse, end: bytes) -> AsyncIterator[bytes]:
    unread = b""
    async for data in response.content.iter_any():
        *frames, unread = (unread + data).split(end)
        for frame in frames:
            yield frame + end
    if unread:
        yield unread
