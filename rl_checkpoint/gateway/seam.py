"""Keeps an answer's text right where one upstream request ends and the next goes on.

The second request takes the tokens so far for its prompt. So its server misses a stop string that began in
them, and garbles a character whose first bytes are in them. For the few tokens that this can affect, we make
the text ourselves, with the upstream's `/detokenize`.
"""

from functools import partial
from typing import Self

from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.routes.exchange import Exchange, Output, SampleSpec
from rl_checkpoint.wire.streams import Piece

_INCOMPLETE = "\ufffd"
_CONTEXT = 8
"""This many tokens hold a whole character. It is also how far back we look for the end of one."""


class Seam:
    """While it `is_open`, each of the new request's events must pass through `mend`, one at a time."""

    def __init__(self, spec: SampleSpec, exchange: Exchange) -> None:
        self._spec = spec
        self._exchange = exchange
        self._decode = partial(exchange.decode, spec)
        self._reach = max((len(stop.encode()) for stop in spec.stops), default=0)
        self._ids: list[int] = []
        self._tokens = self._seam = self._given = self._searched = 0
        self._has_text = self.is_open = False

    @classmethod
    async def after(cls, output: Output, exchange: Exchange) -> Self:
        seam, pieces = cls(output.spec, exchange), output.pieces
        if pieces and (output.spec.stops or pieces[0].text is not None):
            try:
                await seam._find_text(pieces)
            except AnswerError as error:  # Unless it is down, the upstream has no tokenizer, and so no text.
                if error.is_ours:
                    raise
        return seam

    async def _find_text(self, pieces: list[Piece]) -> None:
        """A server has given all text up to the last piece that ends with a whole character."""
        answer = [token for piece in pieces for token in piece.ids]
        first = max(0, len(answer) - self._reach - 2 * _CONTEXT)
        self._tokens, self._has_text = len(answer), pieces[0].text is not None
        self._ids = [*([] if first else self._spec.ids[-1:].tolist()), *answer[first:]]
        text = whole = await self._decode(self._ids)
        back, given = 0, 0
        for piece in reversed(pieces):
            if not whole.endswith(_INCOMPLETE) or back + len(piece.ids) >= len(self._ids) or back > _CONTEXT:
                break
            back, given = back + len(piece.ids), given + len(piece.text or "")
            whole = await self._decode(self._ids[: len(self._ids) - back])
        self._seam, self._given, self._searched = len(text), len(whole) + given, len(text.rstrip(_INCOMPLETE))
        self.is_open = bool(self._reach) or text.endswith(_INCOMPLETE)

    async def mend(self, piece: Piece) -> Piece:
        text, hides_last = None, self._exchange.hides_last(self._spec, piece)
        for count, token in enumerate(piece.ids[: len(piece.ids) - hides_last], 1):
            self._ids.append(token)
            self._tokens, self._reach = self._tokens + 1, self._reach - 1
            text = await self._decode(self._ids)
            if found := self._stop_across(text):
                end, stop = found
                fields = (piece.fields or {}) | self._exchange.wire.ended("stop", stop)
                rows = [row[:count] for row in piece.rows]
                return piece._replace(
                    ids=piece.ids[:count], text=self._new(text[:end]), rows=rows, fields=fields
                )
        text = await self._decode(self._ids) if text is None else text
        if text.endswith(_INCOMPLETE):
            return piece._replace(text=self._new(text[: self._given]))
        self.is_open = self._reach > 0
        if piece.ends and (
            ends := [
                text.index(stop, self._seam) + len(stop)
                for stop in self._spec.stops
                if stop in text[self._seam :]
            ]
        ):
            text = text[: min(ends)]
        return piece._replace(text=self._new(text))

    def _new(self, text: str) -> str | None:
        new, self._given = text[self._given :], max(self._given, len(text))
        return new if self._has_text else None

    def _stop_across(self, text: str) -> tuple[int, str] | None:
        """The end of a stop string that begins before the seam, and that the newest token completes."""
        searched, self._searched = self._searched, len(text.rstrip(_INCOMPLETE))
        starts = {stop: text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._spec.stops}
        found = [(start + len(stop), stop) for stop, start in starts.items() if 0 <= start < self._seam]
        return min(found) if found and self._tokens > self._spec.min_tokens else None
