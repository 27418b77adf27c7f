"""`/v1/chat/completions` on vLLM.

A call begins on the chat route itself, and a stream passes the server's own deltas on. After a cut it goes on
on the token route, and vLLM's derender route turns its tokens into deltas or a message.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from rl_checkpoint import config
from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.chat_stream import ChatStream
from rl_checkpoint.gateway.routes.derender import Derenderer
from rl_checkpoint.gateway.routes.exchange import NotContinuedError
from rl_checkpoint.gateway.routes.vllm import OnTokenRoute
from rl_checkpoint.gateway.traits import first_choice
from rl_checkpoint.wire import settings, tokenizer, vllm, vllm_chat
from rl_checkpoint.wire.client import Answer
from rl_checkpoint.wire.streams import SGLANG, Json, Stream
from rl_checkpoint.wire.vllm_grammar import Grammar

_GRAMMARS = ("response_format", "structured_outputs")
_MOST_REWINDS = 3
"""A call that has gone back this often runs on through the next update."""
_MOST_CHECKS = 3
"""If tokens keep coming while we look whether a grammar binds, we take it that it does."""


class Chat(OnTokenRoute):
    """Its samples' keys are made of what vLLM renders it to."""

    path = vllm_chat.PATH

    async def prepare(self) -> None:
        exchange.check_continuable(exchange.without(self.body, *_GRAMMARS))
        if (await self.traits.listing()).kind == SGLANG:
            raise exchange.without_token_ids()
        self._chat = exchange.without(self.body, "stream", "stream_options")
        try:
            rendered = exchange.compact(
                await self.caller.json(vllm_chat.RENDER, self._chat, is_the_clients=True)
            )
        except AnswerError as error:
            if vllm_chat.lacks_render(error.answer.status, error.answer.body):
                raise NotContinuedError("no_render", "an upstream without --enable-scale-out") from None
            raise
        exchange.check_continuable(exchange.without(rendered["sampling_params"], *_GRAMMARS))
        self._grammar = Grammar.of(rendered)
        if self._grammar:
            await self._check_grammar(self._grammar)
        # These decide what the chat route's pieces hold, and leave no trace in what is rendered.
        fields = ["return_weight_versions", *["return_tokens_as_token_ids"] * bool(self.body.get("logprobs"))]
        self.prepare_from(rendered, dict.fromkeys(filter(self.body.get, fields), True))
        self._derenderer = Derenderer(self.caller, self._chat, self.specs[0].ids)
        self._streams: dict[Output, ChatStream] = {}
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

    def may_come_in_chunks(self) -> bool:
        """A call goes back by whole pieces, so it would lose free tokens beside those of its grammar."""
        return super().may_come_in_chunks() and not self._grammar

    async def tokens_to_keep(self, output: Output) -> int:
        if not ((kept := await super().tokens_to_keep(output)) and self._grammar):
            return kept
        ids = output.answer_ids()
        # Each request of a bridge would start the grammar over.
        if output.spec.stops and await self.text(output.spec).is_unsettled(ids):
            return kept - 1
        if self._grammar.leaves_free(await tokenizer.decode_on_vllm(self.caller.json, ids)):
            return kept
        return self._grammar.free_tokens(*await self._derenderer.spelled(ids))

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
            _, reasoning = await self._derenderer.spelled(ids[:-1] if has_end_token else ids)
            self._reasoning_tokens[output.index] = len(reasoning)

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
        if "usage" in event:
            event["usage"].setdefault("completion_tokens_details", None)
        return event

    def prompt_details(self, output: Output) -> Json | None:
        details = super().prompt_details(output)
        media = {kind: sum(where["length"] for where in ranges) for kind, ranges in self.placeholders.items()}
        return {"multimodal_tokens": media} | details if details and media else details

    @property
    def _role(self) -> Any:
        if self.body.get("add_generation_prompt") is False:
            return self.body["messages"][-1]["role"]
        return (first_choice(self.example).get("message") or {}).get("role", "assistant")

    async def _message(self, output: Output) -> Json:
        output.take_unsent()
        await self._count_reasoning(output)
        fields, ids = vllm.Fields.of(output.last_fields), output.answer_ids()
        shown = await self.text(output.spec).final_ids(ids, fields.finish_reason, fields.stop_reason)
        derendered = await self._derenderer.choice(shown)
        message = derendered["message"] | {"role": self._role}
        if self._chat.get("parallel_tool_calls") is False:
            del message.get("tool_calls", [])[1:]
        vllm_chat.name_tool_calls(message.get("tool_calls") or [], output.call_id)
        choice = {
            "index": output.index,
            "message": message,
            "logprobs": await self._derenderer.logprobs(output.pieces),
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
        if output not in self._streams:
            self._streams[output] = ChatStream(output, self._chat, self._derenderer, self.text(output.spec))
        stream = self._streams[output]
        if not note and (pause := stream.next_at - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        if not note and output.has_ended:
            return b""
        choices = await stream.choices(is_last=bool(note))
        self._reasoning_tokens[output.index] = stream.reasoning_tokens
        if note:
            await self._count_reasoning(output)
            choices[-1] = self.with_spans(output, choices[-1], is_last=True)
        events = [self.chunk(output, choice, note if choice["finish_reason"] else None) for choice in choices]
        return exchange.framed(self._opening(output) + events)
