"""Makes the deltas of one sample in a streamed chat, across breaks. `ChatHandler` wraps them in events.

While the sample is on the chat route, its pieces have the server's own deltas, which are passed on. After a
break it continues on the token route, whose pieces have only token ids. vLLM's derender route makes deltas of
those, but its parsers for reasoning and tool calls must see the answer from the beginning.

So the stream then begins a new *pass* over the whole answer, and a `StreamDeduplicator` removes what the
client already has. A new pass also begins when the sample has gone back to sample a part again.
"""

import time
from copy import deepcopy
from itertools import takewhile

from rl_checkpoint.gateway.answer_text import VLLMText
from rl_checkpoint.gateway.outputs import SampleOutput
from rl_checkpoint.gateway.overlap import StreamDeduplicator
from rl_checkpoint.gateway.routes.derender import Derenderer
from rl_checkpoint.wire import vllm, vllm_chat
from rl_checkpoint.wire.streams import Json, Piece

_DERENDER_TIME_SHARE = 0.1
"""Derender parses the whole answer again for each delta, so a stream pauses to keep it to this share of the
time."""
_MAX_PAUSE_SECONDS = 5.0


class ChatStream:
    """The choices of one sample's events. `chat` is the client's request.

    Attributes:
        reasoning_tokens: The server's running count of reasoning tokens, as far as its own deltas went.
        not_before: The monotonic time until which the caller should wait before the next `next_choices`.
    """

    def __init__(
        self, output: SampleOutput, chat: Json, derenderer: Derenderer, text_rules: VLLMText
    ) -> None:
        self._output = output
        self._chat = chat
        self._derenderer = derenderer
        self._text_rules = text_rules
        self._sent_choices: list[Json] = []
        self.reasoning_tokens = 0
        self.not_before = 0.0
        self._begin_pass(output.rewinds, uses_derender=False)

    def _begin_pass(self, rewinds: int, *, uses_derender: bool) -> None:
        """Starts again from the first piece of the answer as it is after that many rewinds."""
        sent_events = [{"choices": [choice]} for choice in self._sent_choices]
        self._deduplicator = StreamDeduplicator(sent_events) if sent_events else None
        self._uses_derender = uses_derender
        self._rewinds = rewinds
        self._pieces_done = 0
        self._ids_derendered = 0
        self._derender_state: Json | None = None

    async def next_choices(self, *, is_last: bool) -> list[Json]:
        """Returns the choices that bring the client up to date, and with `is_last` end the sample.

        Raises:
            DivergedError: The answer no longer begins with what the client has been sent.
        """
        output = self._output
        output.take_unsent()
        # The sample runs on while we wait. Its list only grows or is replaced, so these three are a snapshot.
        pieces = output.pieces
        end = len(pieces)
        rewinds = output.rewinds
        if self._rewinds != rewinds:
            self._begin_pass(rewinds, uses_derender=False)
        choices = []
        if not self._uses_derender:
            new_pieces = pieces[self._pieces_done : end]
            with_deltas = list(takewhile(lambda piece: vllm_chat.deltas_of(piece) is not None, new_pieces))
            deltas = [delta for piece in with_deltas for delta in vllm_chat.deltas_of(piece) or ()]
            choices += await self._advance(pieces, self._pieces_done + len(with_deltas), deltas)
            if with_deltas:
                self.reasoning_tokens = vllm_chat.reasoning_tokens_of(with_deltas[-1])
            if len(with_deltas) < len(new_pieces):
                self._begin_pass(rewinds, uses_derender=True)
        if self._uses_derender and (deltas := await self._derender(pieces[:end], is_last=is_last)):
            choices += await self._advance(pieces, end, deltas)
        if is_last:
            last_choice = choices.pop() if choices else self._choice({})
            choices.append(last_choice | self._finish_fields())
        return choices

    def _choice(self, delta: Json) -> Json:
        if "tool_calls" in delta:
            delta = deepcopy(delta)
            vllm_chat.name_tool_calls(delta["tool_calls"] or [], self._output.call_id)
        index = self._output.index
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, "token_ids": None}

    async def _advance(self, pieces: list[Piece], end: int, deltas: list[Json]) -> list[Json]:
        """Moves the pass on to the piece `end`. Returns the deltas as choices, less what the client has."""
        start = self._pieces_done
        self._pieces_done = end
        choices = [self._choice(delta) for delta in deltas]
        if choices:
            choices[-1]["logprobs"] = await self._derenderer.logprobs(pieces, start, end)
            if self._chat.get("return_token_ids"):
                choices[-1]["token_ids"] = [token for piece in pieces[start:end] for token in piece.ids]
        if self._deduplicator:
            events = [self._deduplicator.unsent_part({"choices": [choice]}) for choice in choices]
            choices = [event["choices"][0] for event in events if event]
        self._sent_choices += choices
        return choices

    async def _derender(self, pieces: list[Piece], *, is_last: bool) -> list[Json]:
        """Returns the deltas of the new tokens, or none while those may be the beginning of a stop string."""
        output = self._output
        began = time.monotonic()
        ids = [token for piece in pieces for token in piece.ids]
        if is_last:
            visible_ids = await self._text_rules.final_ids(
                ids, *vllm.TokenIdStream.ending(output.last_fields)
            )
        elif output.spec.stop_strings and await self._text_rules.ends_ambiguously(ids):
            return []
        else:
            visible_ids = await self._text_rules.without_skipped_tokens(ids)
        new_ids = visible_ids[self._ids_derendered :]
        self._ids_derendered = len(visible_ids)
        deltas = []
        if is_last and len(new_ids) > 1:
            # The last token goes alone, as on the chat route, since a parser closes only the last tool call
            # of the final delta.
            deltas.append(await self._next_delta(new_ids[:-1], is_last=False))
            new_ids = new_ids[-1:]
        deltas.append(await self._next_delta(new_ids, is_last=is_last))
        elapsed = time.monotonic() - began
        self.not_before = began + min(elapsed / _DERENDER_TIME_SHARE, _MAX_PAUSE_SECONDS)
        return deltas

    async def _next_delta(self, ids: list[int], *, is_last: bool) -> Json:
        delta, self._derender_state = await self._derenderer.delta(ids, self._derender_state, is_last=is_last)
        return delta

    def _finish_fields(self) -> Json:
        reason, matched = vllm.TokenIdStream.ending(self._output.last_fields)
        has_tool_calls = any(choice["delta"].get("tool_calls") for choice in self._sent_choices)
        reason = vllm_chat.finish_reason(reason, self._chat, has_tool_calls=has_tool_calls)
        fields = {"finish_reason": reason, "stop_reason": matched}
        if self._deduplicator:  # This raises `DivergedError` if the client has more than the whole answer.
            self._deduplicator.unsent_part({"choices": [{"index": self._output.index} | fields]})
        return fields
