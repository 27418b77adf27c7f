"""Keeps an answer's text right where one upstream request ends and the next goes on.

The second request takes the tokens so far for its prompt. So its server would miss a stop string that began
in them, and garble a character whose first bytes are in them. While either can happen, the seam is *open*:
the call goes on by one token for each request, and we make the text and look for stop strings ourselves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rl_checkpoint.errors import TransientError
from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.caller import unless_unsupported
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.routes.exchange import Exchange
from rl_checkpoint.wire.streams import Piece

_ANCHOR = 16
"""How many of the last characters that were given are looked for in a decoding that differs before them."""


class Seam:
    """The place after the output's tokens. Each piece of the next request must pass through `mend`."""

    def __init__(self, output: Output, exchange: Exchange) -> None:
        self._output = output
        self._exchange = exchange
        self._text = exchange.text(output.spec)
        self._held_back = ""
        self.is_open = False

    @classmethod
    async def after(cls, output: Output, exchange: Exchange) -> Self:
        seam = cls(output, exchange)
        if output.tokens and (output.spec.stops or output.has_text):
            with seam._if_there_is_a_tokenizer():
                seam.is_open = await seam._text.is_unsettled(ids := output.answer_ids())
                if output.has_text and not seam.is_open:
                    seam._held_back = seam._not_given(await seam._text.decoded(ids))
        return seam

    @contextmanager
    def _if_there_is_a_tokenizer(self) -> Iterator[None]:
        """A server without one refuses to decode, and gives no text either."""
        try:
            with unless_unsupported():
                yield
        except AnswerError as error:
            if error.is_ours:
                raise
            if self._output.spec.stops or any(piece.text for piece in self._output.pieces):
                raise TransientError(
                    f"the upstream answers {error.answer.status} when asked to decode"
                ) from None

    def _not_given(self, text: str) -> str:
        given = "".join(piece.text or "" for piece in self._output.pieces)
        if text.startswith(given):
            return text[len(given) :]
        # A tokenizer that tidies spaces decodes a whole answer otherwise than the server's stream did.
        _, found, rest = text[: len(given) + _ANCHOR].rpartition(given[-_ANCHOR:])
        return rest + text[len(given) + _ANCHOR :] if found else ""

    async def mend(self, piece: Piece) -> Piece:
        if not self.is_open:
            held_back, self._held_back = self._held_back, ""
            return piece._replace(text=held_back + (piece.text or "")) if held_back else piece
        output, wire = self._output, self._exchange.wire
        reason, _ = wire.ending(piece.fields)
        if piece.ids:
            ids = output.answer_ids() + piece.ids
            piece = await self._exchange.with_names(output, piece)
            if stop := await self._text.stop_at_end(ids, has_end_token=reason == "stop"):
                piece = piece._replace(fields=(piece.fields or {}) | wire.ended("stop", stop))
            elif reason == "length" and len(ids) != output.spec.limit:
                piece = piece._replace(fields=None)
        return await self.with_last_text(piece) if piece.ends else piece._replace(text=piece.text and "")

    async def with_last_text(self, piece: Piece) -> Piece:
        """A piece that ends the answer, with all the text that the client has not been given."""
        if self._output.has_text:
            with self._if_there_is_a_tokenizer():
                ids = self._output.answer_ids() + piece.ids
                text = await self._text.final(ids, *self._exchange.wire.ending(piece.fields))
                return piece._replace(text=self._not_given(text))
        return piece
