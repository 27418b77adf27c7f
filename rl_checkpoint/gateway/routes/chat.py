"""`/v1/chat/completions` on vLLM.

A call begins on the chat route itself, and a stream passes the server's own deltas on. After a cut it goes on
on the token route, and vLLM's derender route turns its tokens into deltas or a message.
"""

import asyncio
import dataclasses
import time
from collections import Counter, defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import takewhile
from typing import Any

from rl_checkpoint import config
from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.overlap import Overlap
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import NotContinuedError
from rl_checkpoint.gateway.routes.vllm import OnTokenRoute
from rl_checkpoint.gateway.traits import first_choice
from rl_checkpoint.wire import settings, tokenizer, vllm, vllm_chat
from rl_checkpoint.wire.client import Answer
from rl_checkpoint.wire.streams import SGLANG, Json, Piece, Stream
from rl_checkpoint.wire.vllm_grammar import Grammar

_GRAMMARS = ("response_format", "structured_outputs")
_MOST_REWINDS = 3
_MOST_CHECKS = 3
"""If tokens keep coming while we look whether a grammar binds, we take it that it does."""
_NAMING_CONTEXT = 4
"""Derender names a part of a character by this many tokens before it."""
_DERENDER_SHARE = 0.1
"""Derender parses the whole answer again for each chunk. A stream gives it this share of its time."""
_LONGEST_PAUSE = 5.0


@dataclasses.dataclass
class _Telling:
    """How far a sample's stream has come. Another begins when derender takes over or the call goes back."""

    sent: list[Json] = dataclasses.field(default_factory=list)
    """The choices that the client has."""
    overlap: Overlap | None = None
    rewinds: int = 0
    pieces: int = 0
    is_derendered: bool = False
    state: Json | None = None
    parsed: int = 0
    """How many ids derender has parsed."""
    next_at: float = 0.0

    @property
    def has_tool_calls(self) -> bool:
        return any(choice["delta"].get("tool_calls") for choice in self.sent)

    def again(self, rewinds: int, *, is_derendered: bool) -> "_Telling":
        overlap = Overlap({"choices": [choice]} for choice in self.sent)
        return _Telling(self.sent, overlap, rewinds, is_derendered=is_derendered)


class Chat(OnTokenRoute):
    """Its samples' keys are made of what vLLM renders it to."""

    path = vllm_chat.PATH

    async def prepare(self) -> None:
        exchange.check_continuable(exchange.without(self.body, *_GRAMMARS))
        if (await self.traits.listing()).kind == SGLANG:
            raise exchange.without_token_ids()
        self._chat = exchange.without(self.body, "stream", "stream_options")
        try:
            rendered = exchange.compact(await self.caller.json(vllm_chat.RENDER, self._chat))
        except AnswerError as error:
            if vllm_chat.lacks_render(error.answer.status, error.answer.body):
                raise NotContinuedError("no_render", "an upstream without --enable-scale-out") from None
            raise
        exchange.check_continuable(exchange.without(rendered["sampling_params"], *_GRAMMARS))
        self._grammar = Grammar.of(rendered)
        if self._grammar:
            await self._check_grammar(self._grammar)
        names_by_id = self.body.get("logprobs") and self.body.get("return_tokens_as_token_ids")
        self.prepare_from(rendered, {"return_tokens_as_token_ids": True} if names_by_id else {})
        self._tellings: defaultdict[int, _Telling] = defaultdict(_Telling)
        self._reasoning_tokens: Counter[int] = Counter()
        self._has_opened = False
        await self.learn_form()
        choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
        self.keep_alive = exchange.framed(
            [self.envelope([Output(self.specs[0], 0, "")], [choice], is_chunk=True)]
        )

    async def _check_grammar(self, grammar: Grammar) -> None:
        if not await self.traits.keys_noise():
            raise NotContinuedError(
                settings.GRAMMAR, "a grammar, on an upstream that does not key its noise,"
            )
        if grammar.binds_at_once or (
            grammar.waits_for_reasoning and await self.traits.binds_while_reasoning()
        ):
            raise NotContinuedError(settings.GRAMMAR, "a grammar that binds from the first token")

    def stream(self, output: Output, seed: int | None, *, is_bridge: bool) -> Stream:
        if not output.tokens:
            body = self._chat | {"n": 1, "seed": seed, "return_token_ids": True}
            named = {} if output.spec.model is None else {"model": output.spec.model}
            return vllm_chat.Chat(body | named, output.spec.limit)
        stream = super().stream(output, seed, is_bridge=is_bridge)
        if self._grammar and self._grammar.waits_for_reasoning:
            stream.body["reasoning_ended"] = None  # The server then reads that from the tokens so far.
        return stream

    async def _derender(self, output: Output, ids: list[int], logprobs: list[Json] | None = None) -> Json:
        request = vllm_chat.derender_request(self._chat, output.spec.ids, ids, logprobs)
        return await self.caller.json(vllm_chat.DERENDER, request)

    async def _spelled(self, output: Output, ids: list[int]) -> tuple[list[str], range]:
        """The text of each token, and which tokens are the reasoning.

        A letter after them shows whether the reasoning is still open, where it has no text yet.
        """
        letter = partial(tokenizer.encode_fragment, self.caller.json, "x")
        asked = ids + await self.caller.upstreams.findings.get("a letter", letter)
        reply = await self._derender(output, asked, [{"token_id": token, "logprob": 0} for token in asked])
        (choice,) = reply["choices"]
        names = [entry["token"] for entry in choice["logprobs"]["content"]]
        span = vllm_chat.reasoning_span(names, choice["message"].get("reasoning"))
        return names[: len(ids)], range(len(ids))[span.start : span.stop]

    async def tokens_to_keep(self, output: Output) -> int:
        if not ((kept := await super().tokens_to_keep(output)) and self._grammar):
            return kept
        ids = output.answer_ids()
        # Each request of a bridge would start the grammar over.
        if output.spec.stops and await self.text(output.spec).is_unsettled(ids):
            return kept - 1
        if self._grammar.leaves_free(await tokenizer.decode_on_vllm(self.caller.json, ids)):
            return kept
        return self._grammar.free_tokens(*await self._spelled(output, ids))

    async def outlasts_an_update(self, output: Output) -> bool:
        """Other weights may draw a tool call otherwise than a stream has brought it.

        And a part that takes longer than the time between two updates would be drawn again for ever.
        """
        if not (self._grammar and (self.streams or output.rewinds >= _MOST_REWINDS)):
            return False
        with suppress(AnswerError, TimeoutError):
            async with asyncio.timeout(config.GATEWAY_SAVE_WAIT):
                for _ in range(_MOST_CHECKS):
                    if (tokens := output.tokens) and await self.tokens_to_keep(output) < tokens:
                        break
                    if output.tokens == tokens:
                        return False
        return True

    @property
    def _counts_reasoning(self) -> bool:
        return bool((self.example.get("usage") or {}).get("completion_tokens_details"))

    async def _count_reasoning(self, output: Output) -> None:
        """The count in vLLM's stream leaves out chunks without text, so it serves only for a stream."""
        own = vllm.Fields.of(output.last_fields).completion_tokens_details if self.streams else None
        if own:
            self._reasoning_tokens[output.index] = own.get("reasoning_tokens", 0)
        elif self._counts_reasoning and (self.gives_usage or not self.streams):
            ids, (reason, matched) = output.answer_ids(), self.wire.ending(output.last_fields)
            has_end_token = reason == "stop" and matched is None
            self._reasoning_tokens[output.index] = len(
                (await self._spelled(output, ids[: len(ids) - has_end_token]))[1]
            )

    # The reply

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        return self.openai_envelope("chatcmpl", kind, outputs, choices)

    def usage(self, outputs: list[Output]) -> Json:
        if not self._counts_reasoning:
            return super().usage(outputs)
        reasoning = sum(self._reasoning_tokens[output.index] for output in outputs)
        return super().usage(outputs) | {"completion_tokens_details": {"reasoning_tokens": reasoning}}

    def chunk(self, output: Output, choice: Json, note: Json | None) -> Json:
        event = super().chunk(output, choice, note)
        return (
            event | {"usage": {"completion_tokens_details": None} | event["usage"]}
            if "usage" in event
            else event
        )

    def prompt_details(self, output: Output) -> Json | None:
        details = super().prompt_details(output)
        media = {kind: sum(where["length"] for where in ranges) for kind, ranges in self.placeholders.items()}
        return {"multimodal_tokens": media} | details if details and media else details

    @property
    def _role(self) -> Any:
        if self.body.get("add_generation_prompt") is False:
            return self.body["messages"][-1]["role"]
        return (first_choice(self.example).get("message") or {}).get("role", "assistant")

    async def _logprobs(
        self, output: Output, pieces: list[Piece], start: int, end: int | None
    ) -> Json | None:
        """Those of the pieces from `start` to `end`. The token route's have ids, which derender names."""
        if not self.body.get("logprobs"):
            return None
        entries = [entry for piece in pieces[start:end] if piece.rows for entry in piece.rows[0]]
        if by_id := [entry for entry in entries if "token_id" in entry]:
            ids = [token for piece in pieces[:end] for token in piece.ids]
            context = ids[: len(ids) - len(by_id)][-_NAMING_CONTEXT:]
            asked = [{"token_id": token, "logprob": 0} for token in context] + by_id
            (choice,) = (await self._derender(output, [], asked))["choices"]
            pairs = zip(choice["logprobs"]["content"][len(context) :], by_id, strict=True)
            entries[-len(by_id) :] = [vllm_chat.as_the_chat_asks(*pair, self._chat) for pair in pairs]
        return {"content": entries}

    async def _message(self, output: Output) -> Json:
        output.take_unsent()
        await self._count_reasoning(output)
        fields, ids = vllm.Fields.of(output.last_fields), output.answer_ids()
        shown = await self.text(output.spec).final_ids(ids, fields.finish_reason, fields.stop_reason)
        (derendered,) = (await self._derender(output, shown))["choices"]
        message = derendered["message"] | {"role": self._role}
        if self._chat.get("parallel_tool_calls") is False:
            del message.get("tool_calls", [])[1:]
        vllm_chat.name_tool_calls(message.get("tool_calls") or [], output.call_id)
        choice = {
            "index": output.index,
            "message": message,
            "logprobs": await self._logprobs(output, output.pieces, 0, None),
            "finish_reason": vllm_chat.whole_finish_reason(fields.finish_reason, self._chat, derendered),
            "stop_reason": fields.stop_reason,
            "token_ids": ids if self.body.get("return_token_ids") else None,
            "routed_experts": fields.routed_experts,
        }
        return self.with_spans(output, choice, is_last=True)

    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        choices = [await self._message(output) for output in outputs]
        return self.reply(outputs, choices, notes, self.prompt_ids(outputs[0]))

    # The stream

    def _opening(self, output: Output) -> list[Json]:
        """vLLM gives the role of every sample with the first token of any."""
        events = []
        for index in range(0 if self._has_opened else len(self.specs)):
            choice = {"index": index, "logprobs": None, "finish_reason": None}
            event = self.chunk(
                Output(output.spec, index, ""), choice | {"delta": {"role": self._role, "content": ""}}, None
            )
            event["model"] = self.model([output])
            events.append({"prompt_token_ids": None, "prompt_text": None} | event | self.prompt_ids(output))
        self._has_opened = True
        return events

    async def frames(self, output: Output, note: Json | None) -> bytes:
        if not note and (pause := self._tellings[output.index].next_at - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        if not note and output.has_ended:
            return b""
        output.take_unsent()
        # The list only grows, or is replaced. So its first `end` pieces stay as they are while we wait.
        pieces, end, telling = output.pieces, len(output.pieces), self._tellings[output.index]
        if telling.rewinds != output.rewinds:
            telling = self._tellings[output.index] = telling.again(output.rewinds, is_derendered=False)
        choices = []
        if not telling.is_derendered:
            own = list(
                takewhile(lambda new: vllm_chat.deltas_of(new) is not None, pieces[telling.pieces : end])
            )
            deltas = [delta for piece in own for delta in vllm_chat.deltas_of(piece) or ()]
            choices += await self._tell(output, pieces, telling.pieces + len(own), deltas)
            if own:
                self._reasoning_tokens[output.index] = vllm_chat.reasoning_tokens_of(own[-1])
            if telling.pieces < end:
                telling = self._tellings[output.index] = telling.again(telling.rewinds, is_derendered=True)
        if telling.is_derendered:
            deltas = await self._deltas(output, pieces[:end], is_last=bool(note))
            choices += await self._tell(output, pieces, end, deltas) if deltas else []
        if note:
            await self._count_reasoning(output)
            choices[-1:] = [self._ending(output, choices[-1] if choices else self._choice(output, {}))]
        events = [self.chunk(output, choice, note if choice["finish_reason"] else None) for choice in choices]
        return exchange.framed(self._opening(output) + events)

    def _choice(self, output: Output, delta: Json) -> Json:
        return {
            "index": output.index,
            "delta": delta,
            "logprobs": None,
            "finish_reason": None,
            "token_ids": None,
        }

    async def _tell(self, output: Output, pieces: list[Piece], end: int, deltas: list[Json]) -> list[Json]:
        """The choices that bring the stream up to the piece `end`, less what the client has."""
        telling = self._tellings[output.index]
        choices = [
            self._choice(output, deepcopy(delta) if "tool_calls" in delta else delta) for delta in deltas
        ]
        if choices:
            choices[-1]["logprobs"] = await self._logprobs(output, pieces, telling.pieces, end)
            if self.body.get("return_token_ids"):
                choices[-1]["token_ids"] = [
                    token for new in pieces[telling.pieces : end] for token in new.ids
                ]
        telling.pieces = end
        for choice in choices:
            vllm_chat.name_tool_calls(choice["delta"].get("tool_calls") or [], output.call_id)
        if telling.overlap:
            rests = [telling.overlap.rest_of({"choices": [choice]}) for choice in choices]
            choices = [rest["choices"][0] for rest in rests if rest]
        telling.sent += [choice | {"logprobs": _counted(choice["logprobs"])} for choice in choices]
        return choices

    async def _deltas(self, output: Output, pieces: list[Piece], *, is_last: bool) -> list[Json]:
        """What derender makes of the new tokens. Nothing while they may be the beginning of a stop string."""
        telling, text, began = self._tellings[output.index], self.text(output.spec), time.monotonic()
        ids = [token for piece in pieces for token in piece.ids]
        if is_last:
            shown = await text.final_ids(ids, *self.wire.ending(output.last_fields))
        elif output.spec.stops and await text.is_unsettled(ids):
            return []
        else:
            shown = await text.without_skipped(ids)
        new = shown[telling.parsed :]
        # The last token comes alone, as on the chat route. A parser closes the last call of the final delta.
        chunks = [(new[:-1], False), (new[-1:], True)] if is_last and len(new) > 1 else [(new, is_last)]
        deltas = []
        for chunk, ends in chunks:
            request = vllm_chat.chunk_request(self._chat, output.spec.ids, chunk, telling.state, is_last=ends)
            reply = await self.caller.json(vllm_chat.DERENDER, request)
            telling.state = reply["stream_state"]
            deltas.append(
                exchange.without(vllm_chat.without_nulls(reply["chunk"]["choices"][0]["delta"]), "role")
            )
        telling.parsed = len(shown)
        telling.next_at = began + min((time.monotonic() - began) / _DERENDER_SHARE, _LONGEST_PAUSE)
        return deltas

    def _ending(self, output: Output, choice: Json) -> Json:
        telling, fields = self._tellings[output.index], vllm.Fields.of(output.last_fields)
        reason = vllm_chat.finish_reason(
            fields.finish_reason, self._chat, has_tool_calls=telling.has_tool_calls
        )
        ending = {"finish_reason": reason, "stop_reason": fields.stop_reason}
        if telling.overlap:  # It raises if the client has more than this answer.
            telling.overlap.rest_of({"choices": [{"index": output.index} | ending]})
        return self.with_spans(output, choice | ending, is_last=True)


def _counted(logprobs: Json | None) -> Json | None:
    return logprobs and {"content": [None] * len(logprobs["content"])}
