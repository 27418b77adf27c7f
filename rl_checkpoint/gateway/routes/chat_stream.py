"""The choices of one sample in a chat's stream.

They are the server's own deltas for as long as those last. After a cut, derender tells the answer again from
its beginning, and the client gets what it lacks. So it does when the call has gone back to draw a part again.
"""

import time
from copy import deepcopy
from itertools import takewhile

from rl_checkpoint.gateway.answer_text import VLLMText
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.overlap import Overlap
from rl_checkpoint.gateway.routes.derender import Derenderer
from rl_checkpoint.wire import vllm, vllm_chat
from rl_checkpoint.wire.streams import Json, Piece

_DERENDER_SHARE = 0.1
"""Derender parses the whole answer again for each chunk. A stream gives it this share of its time."""
_LONGEST_PAUSE = 5.0


class ChatStream:
    """`chat` is the client's request."""

    def __init__(self, output: Output, chat: Json, derenderer: Derenderer, text: VLLMText) -> None:
        self._output = output
        self._chat = chat
        self._derenderer = derenderer
        self._text = text
        self._sent: list[Json] = []
        self.reasoning_tokens = 0
        """The server's running count, as far as its own deltas went."""
        self.next_at = 0.0
        """The time before which `choices` should wait for more tokens."""
        self._begin_telling(is_derendered=False)

    def _begin_telling(self, *, is_derendered: bool) -> None:
        self._overlap = Overlap({"choices": [choice]} for choice in self._sent) if self._sent else None
        self._is_derendered = is_derendered
        self._rewinds = self._output.rewinds
        self._pieces_told = 0
        self._ids_parsed = 0
        self._state: Json | None = None

    async def choices(self, *, is_last: bool) -> list[Json]:
        """Those that bring the client up to date. It raises `DivergedError` if none can."""
        output = self._output
        output.take_unsent()
        # The list only grows, or is replaced. So its first `end` pieces stay as they are while we wait.
        pieces, end = output.pieces, len(output.pieces)
        rewinds = output.rewinds
        if self._rewinds != rewinds:
            self._begin_telling(is_derendered=False)
        choices = []
        if not self._is_derendered:
            untold = pieces[self._pieces_told : end]
            own = list(takewhile(lambda piece: vllm_chat.deltas_of(piece) is not None, untold))
            deltas = [delta for piece in own for delta in vllm_chat.deltas_of(piece) or ()]
            choices += await self._tell(pieces, self._pieces_told + len(own), deltas)
            if own:
                self.reasoning_tokens = vllm_chat.reasoning_tokens_of(own[-1])
            if len(own) < len(untold):
                self._begin_telling(is_derendered=True)
                self._rewinds = rewinds
        if self._is_derendered and (deltas := await self._derendered(pieces[:end], is_last=is_last)):
            choices += await self._tell(pieces, end, deltas)
        if is_last:
            choices[-1:] = [(choices[-1] if choices else self._choice({})) | self._ending()]
        return choices

    def _choice(self, delta: Json) -> Json:
        unset = dict.fromkeys(("logprobs", "finish_reason", "token_ids"))
        if "tool_calls" in delta:
            delta = deepcopy(delta)
            vllm_chat.name_tool_calls(delta["tool_calls"] or [], self._output.call_id)
        return {"index": self._output.index, "delta": delta} | unset

    async def _tell(self, pieces: list[Piece], end: int, deltas: list[Json]) -> list[Json]:
        """The choices that bring this telling up to the piece `end`, less what the client has."""
        start, self._pieces_told = self._pieces_told, end
        if choices := list(map(self._choice, deltas)):
            choices[-1]["logprobs"] = await self._derenderer.logprobs(pieces, start, end)
            if self._chat.get("return_token_ids"):
                choices[-1]["token_ids"] = [token for piece in pieces[start:end] for token in piece.ids]
        if self._overlap:
            rests = [self._overlap.rest_of({"choices": [choice]}) for choice in choices]
            choices = [rest["choices"][0] for rest in rests if rest]
        self._sent += choices
        return choices

    async def _derendered(self, pieces: list[Piece], *, is_last: bool) -> list[Json]:
        """The deltas of the new tokens. There are none while those may be the beginning of a stop string."""
        output, text, began = self._output, self._text, time.monotonic()
        ids = [token for piece in pieces for token in piece.ids]
        if is_last:
            shown = await text.final_ids(ids, *vllm.Tokens.ending(output.last_fields))
        elif output.spec.stops and await text.is_unsettled(ids):
            return []
        else:
            shown = await text.without_skipped(ids)
        new = shown[self._ids_parsed :]
        self._ids_parsed = len(shown)
        # The last token comes alone, as on the chat route. A parser closes the last call of the final delta.
        chunks = [(new[:-1], False), (new[-1:], True)] if is_last and len(new) > 1 else [(new, is_last)]
        deltas = []
        for chunk, ends in chunks:
            delta, self._state = await self._derenderer.delta(chunk, self._state, is_last=ends)
            deltas.append(delta)
        self.next_at = began + min((time.monotonic() - began) / _DERENDER_SHARE, _LONGEST_PAUSE)
        return deltas

    def _ending(self) -> Json:
        reason, matched = vllm.Tokens.ending(self._output.last_fields)
        has_tool_calls = any(choice["delta"].get("tool_calls") for choice in self._sent)
        reason = vllm_chat.finish_reason(reason, self._chat, has_tool_calls=has_tool_calls)
        ending = {"finish_reason": reason, "stop_reason": matched}
        if self._overlap:  # It raises if the client has more than this answer.
            self._overlap.rest_of({"choices": [{"index": self._output.index} | ending]})
        return ending
