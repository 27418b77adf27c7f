"""Generates a request that is *recorded whole*, because it cannot be continued from its tokens.

The gateway stores the server's finished reply as raw bytes. After a break it sends the request again from the
start, as a client would. A stream that had begun goes on only if the second answer begins as the first did.

The store counts calls in tokens, so such a call holds a placeholder for each token of its reply. The first is
stored when the request is sent, so that a restart knows of a call that was cut off. The others are stored
with the reply, under the policy version that the server has by then.
"""

import asyncio
import math
from collections.abc import AsyncIterator

import aiohttp

from rl_checkpoint import Capture, config
from rl_checkpoint.errors import TransientError
from rl_checkpoint.gateway.entries import IndexEntry
from rl_checkpoint.gateway.error_replies import HTTPStatusError
from rl_checkpoint.gateway.outputs import SampleOutput, columns_of, truncate_call
from rl_checkpoint.gateway.overlap import DivergedError, StreamDeduplicator
from rl_checkpoint.gateway.routes.whole import WholeHandler
from rl_checkpoint.gateway.sample import SampleRunner
from rl_checkpoint.gateway.settings import GatewaySettings
from rl_checkpoint.wire import whole_replies
from rl_checkpoint.wire.client import for_any_client, passed_on
from rl_checkpoint.wire.streams import ErrorEventError, Json, Piece

_PLACEHOLDER_TOKEN = 0


class WholeRunner(SampleRunner):
    """Sends the client's request until it gets a complete reply, and stores that.

    A *frame* here is the raw bytes of one event of a stream, or the whole body of any other reply.
    """

    _handler: WholeHandler

    def __init__(
        self,
        capture: Capture,
        settings: GatewaySettings,
        handler: WholeHandler,
        output: SampleOutput,
        entry: IndexEntry,
    ) -> None:
        super().__init__(capture, settings, handler, output, entry)
        self._times_sent = 0
        self._newest_frames: dict[object, int] = {}
        """In a cumulative stream, the position of each choice's newest frame among the relayed frames."""

    async def runs_through_update(self) -> bool:
        # An interrupted request would start over, so a long one might never end between two updates.
        return True

    async def resume(self, pieces: list[Piece]) -> None:
        if pieces and pieces[-1].ends:
            self.output.set_pieces(pieces)
            self.output.reused_tokens = self.output.tokens

    async def _attempt(self) -> None:
        handler = self._handler
        if self.output.has_finish_reason:
            return
        message = handler.upstream_message(self.output, await self._seed())
        read_timeout = config.SERVER_SILENCE_TIMEOUT if handler.is_streamed else None
        try:
            async with self._request(message, None, read_timeout) as response:
                if not handler.relayed_frames:
                    handler.upstream_headers = passed_on(response.headers.items())
                self.on_progress()
                last_frames = await self._relay(response) if handler.is_streamed else [await response.read()]
            await self._finish(last_frames)
        except HTTPStatusError as error:
            # A request that the server refuses on its first try must not be stored as cut off.
            if error.answer.status < 500 and not error.from_gateway and self._times_sent == 1:
                self._clear_call()
            raise
        finally:
            self._release_lease()

    def _on_send(self, root: str) -> None:
        super()._on_send(root)
        assert self.lease is not None
        self._times_sent += 1
        if not self._handler.relayed_frames:
            self._clear_call()
            self._store(Piece([_PLACEHOLDER_TOKEN], None, [], None, self.lease.version))

    def _clear_call(self) -> None:
        truncate_call(self._capture, self.output.call_id, 0)
        self.output.set_pieces([])

    def _store(self, piece: Piece) -> None:
        logprobs = [math.nan] * len(piece.ids)
        reason = "stop" if piece.ends else None
        self._capture.append(
            self.output.call_id, piece.ids, logprobs, piece.version, columns_of(piece), reason
        )
        self.output.add(piece)

    async def _relay(self, response: aiohttp.ClientResponse) -> list[bytes]:
        """Relays a stream to the client. Returns its last frames, which wait until the call is stored."""
        handler = self._handler
        is_event_stream = response.content_type == "text/event-stream"
        deduplicator = None
        if handler.relayed_frames:
            if not is_event_stream:
                raise DivergedError
            sent = filter(None, map(whole_replies.event_of, handler.relayed_frames))
            deduplicator = StreamDeduplicator(sent, is_cumulative=handler.is_cumulative)
        held_frames = []
        async for frame in _read_frames(response, b"\n\n" if is_event_stream else b"\n"):
            event = whole_replies.event_of(frame)
            if event and whole_replies.error_in(event):
                raise ErrorEventError(event)
            self._count_progress(whole_replies.has_tokens(event) if event else not is_event_stream)
            if self.hides_aborts and self._was_aborted([frame]):
                raise TransientError("the upstream has aborted the request")
            if event and deduplicator:
                unsent = deduplicator.unsent_part(event)
                if unsent is None:
                    continue
                frame = whole_replies.with_event(frame, unsent)
            held_frames.append(frame)
            # A frame without JSON, such as `[DONE]`, stays behind any frame that is being held.
            must_wait = (
                whole_replies.may_be_last(event) if event else is_event_stream and len(held_frames) > 1
            )
            if not must_wait:
                self._add_relayed_frames(held_frames)
                held_frames = []
                self.on_progress()
        if is_event_stream and handler.has_known_last_event and not held_frames:
            raise aiohttp.ClientPayloadError("the stream ended before the answer did")
        return held_frames

    def _add_relayed_frames(self, frames: list[bytes]) -> None:
        relayed = self._handler.relayed_frames
        for frame in frames:
            # A cumulative frame repeats all before it, so keeping those too would take quadratic space.
            if self._handler.is_cumulative and (event := whole_replies.event_of(frame)):
                choice = event.get("index")
                if choice in self._newest_frames:
                    relayed[self._newest_frames[choice]] = b""
                self._newest_frames[choice] = len(relayed)
            relayed.append(frame)

    def _was_aborted(self, frames: list[bytes]) -> bool:
        """The Messages and Responses routes may not show an abort, so there any possible abort counts."""
        return whole_replies.was_aborted(frames) or (self.may_be_aborted and self._handler.has_typed_events)

    async def _finish(self, last_frames: list[bytes]) -> None:
        """Adds the complete reply to the output. It is stored unless it is aborted or has no version."""
        frames = self._handler.relayed_frames + last_frames
        is_aborted = self._was_aborted(frames)
        if is_aborted and self.hides_aborts:
            raise TransientError("the upstream has aborted the request")
        self._count_progress(1)
        version = await self._present_version()
        tokens = whole_replies.token_count(frames)
        # The first placeholder is stored already. If the version has changed since, another must show that.
        placeholders = max(tokens - 1, 0 if version == self.output.newest_version else 1)
        fields: Json = {
            "finish_reason": "stop",
            "headers": for_any_client(self._handler.upstream_headers),
            "reply": frames,
        }
        piece = Piece([_PLACEHOLDER_TOKEN] * placeholders, None, [], fields, version)
        self.tokens_generated += max(tokens, 1)
        if version is not None and not is_aborted:
            self._store(piece)
        else:  # The client gets the reply, and the store keeps the call as cut off.
            self.output.add(piece)

    async def _present_version(self) -> int | None:
        """Checks the server that has replied, and returns the version of its weights if that is known."""
        assert self.lease is not None
        root = self.lease.root
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                await self._upstreams.leases.check(root)
        except TimeoutError:  # The server has hung just after its reply.
            return None
        view = self._upstreams.view
        server = view.servers.get(root)
        if server is None or view.is_updating or (server.problem and server.is_up):
            return None
        return view.version_on(root, self.output.spec.model)


async def _read_frames(response: aiohttp.ClientResponse, separator: bytes) -> AsyncIterator[bytes]:
    incomplete = b""
    async for data in response.content.iter_any():
        *frames, incomplete = (incomplete + data).split(separator)
        for frame in frames:
            yield frame + separator
    if incomplete:
        yield incomplete
