"""Keeps an answer's text right at the point where one upstream request ends and the next continues it.

The second request has the tokens so far in its prompt. So its server would miss a stop string that began in
those tokens, and would garble a character whose first bytes are among them. When either can happen,
`ContinuedRunner` asks for one token per request until the text is unambiguous again. For those tokens the
gateway decodes the text and looks for stop strings itself.

The first server may also have held back some text that never reached the gateway. That text is decoded here,
and put in front of the second request's text.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rl_checkpoint.errors import TransientError
from rl_checkpoint.gateway.error_replies import HTTPStatusError, suppress_unsupported
from rl_checkpoint.gateway.outputs import SampleOutput
from rl_checkpoint.gateway.routes.base import ContinuedHandler
from rl_checkpoint.wire.streams import Piece

_ANCHOR_CHARACTERS = 16
"""To align a decoding with the text received so far, we search it for this many of that text's last
characters."""


class TextBoundary:
    """The point after an output's present tokens. Pass each piece of the next request through `correct`.

    Attributes:
        is_ambiguous: Whether the text ends inside a character or inside a possible stop string. The next
            request must then be for a single token.
    """

    def __init__(self, output: SampleOutput, handler: ContinuedHandler) -> None:
        self._output = output
        self._handler = handler
        self._text = handler.text_rules(handler.caller, output.spec)
        self._held_back_text = ""
        self.is_ambiguous = False

    @classmethod
    async def after(cls, output: SampleOutput, handler: ContinuedHandler) -> Self:
        """Examines the end of the output's text. It raises `TransientError` if the server fails to decode."""
        boundary = cls(output, handler)
        if output.tokens and (output.spec.stop_strings or output.has_text):
            with boundary._skip_without_tokenizer():
                ids = output.answer_ids()
                boundary.is_ambiguous = await boundary._text.ends_ambiguously(ids)
                if output.has_text and not boundary.is_ambiguous:
                    boundary._held_back_text = boundary._missing_text(await boundary._text.decode(ids))
        return boundary

    async def correct(self, piece: Piece) -> Piece:
        """Returns a piece of the next request, with the text and the ending of an uninterrupted answer."""
        if not self.is_ambiguous:
            if self._held_back_text:
                piece = piece._replace(text=self._held_back_text + (piece.text or ""))
                self._held_back_text = ""
            return piece
        output = self._output
        stream_type = self._handler.stream_type
        reason, _ = stream_type.ending(piece.fields)
        if piece.ids:
            ids = output.answer_ids() + piece.ids
            piece = await self._handler.with_logprob_texts(output, piece)
            if stop := await self._text.completed_stop_string(ids, has_end_token=reason == "stop"):
                piece = piece._replace(fields=(piece.fields or {}) | stream_type.ended("stop", stop))
            elif reason == "length" and len(ids) != output.spec.max_tokens:
                # The request has reached our limit of one token, and not the client's limit.
                piece = piece._replace(fields=None)
        if piece.ends:
            return await self.with_final_text(piece)
        # The server's text for this token may be garbled. A later piece gets it as held-back text.
        return piece._replace(text=None if piece.text is None else "")

    async def with_final_text(self, piece: Piece) -> Piece:
        """Returns the piece that ends the answer, with all the text that the earlier pieces lack."""
        if self._output.has_text:
            with self._skip_without_tokenizer():
                ids = self._output.answer_ids() + piece.ids
                text = await self._text.final_text(ids, *self._handler.stream_type.ending(piece.fields))
                return piece._replace(text=self._missing_text(text))
        return piece

    @contextmanager
    def _skip_without_tokenizer(self) -> Iterator[None]:
        """Leaves the block if the server has no tokenizer. It then refuses to decode, and sends no text."""
        try:
            with suppress_unsupported():
                yield
        except HTTPStatusError as error:
            if error.from_gateway:
                raise
            if self._output.spec.stop_strings or any(piece.text for piece in self._output.pieces):
                raise TransientError(
                    f"the upstream answers {error.answer.status} when asked to decode"
                ) from None

    def _missing_text(self, decoded: str) -> str:
        """Returns the end of `decoded` that comes after the text of the output's pieces."""
        received = "".join(piece.text or "" for piece in self._output.pieces)
        if decoded.startswith(received):
            return decoded[len(received) :]
        # A tokenizer that tidies spaces decodes a whole answer differently than the server's stream did.
        search_end = len(received) + _ANCHOR_CHARACTERS
        _, anchor, after_anchor = decoded[:search_end].rpartition(received[-_ANCHOR_CHARACTERS:])
        return after_anchor + decoded[search_end:] if anchor else ""
