"""The handler of `/v1/chat/completions` on vLLM.

The chat route takes messages, and cannot continue from token ids. So three more of vLLM's routes help:

- *Render* turns the chat into a request for the token route, with the prompt's ids and all sampling settings.
  The key by which a stored call is found is made from that.
- A sample begins on the chat route itself. After a break it is continued on the *token route*.
- *Derender* turns the answer's tokens back into a message or into deltas, with reasoning and tool calls.

A chat may have a *grammar*, such as a schema for its tool calls, that constrains only a later part of the
answer. A new request starts its grammar from the beginning. So an answer that breaks inside such a part goes
back to where the part began, and samples it again with the same noise.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from rl_checkpoint import config
from rl_checkpoint.gateway.answer_text import VLLMText
from rl_checkpoint.gateway.error_replies import HTTPStatusError
from rl_checkpoint.gateway.outputs import SampleOutput
from rl_checkpoint.gateway.routes import base
from rl_checkpoint.gateway.routes.base import NotContinuedError
from rl_checkpoint.gateway.routes.chat_stream import ChatStream
from rl_checkpoint.gateway.routes.derender import Derenderer
from rl_checkpoint.gateway.routes.vllm import TokenRouteHandler
from rl_checkpoint.gateway.traits import first_choice
from rl_checkpoint.wire import settings, tokenizer, vllm, vllm_chat
from rl_checkpoint.wire.client import HttpReply
from rl_checkpoint.wire.streams import SGLANG, Json, Stream
from rl_checkpoint.wire.vllm_chat import Grammar

_GRAMMAR_FIELDS = ("response_format", "structured_outputs")
_MAX_REWINDS = 3
"""A sample that has gone back this often is left running through the next weight update."""
_MAX_GRAMMAR_CHECKS = 3
"""If new tokens overtake this many checks of whether the grammar applies, we assume that it does."""


class ChatHandler(TokenRouteHandler):
    """Handles one chat request."""

    path = vllm_chat.PATH

    # Parsing the request

    async def prepare(self) -> None:
        base.check_continuable(base.without(self.body, *_GRAMMAR_FIELDS))
        if (await self.traits.listing()).kind == SGLANG:
            raise base.no_token_ids_error()
        self._chat = base.without(self.body, "stream", "stream_options")
        rendered = await self._render()
        base.check_continuable(base.without(rendered["sampling_params"], *_GRAMMAR_FIELDS))
        self._grammar = Grammar.of(rendered)
        if self._grammar:
            await self._check_grammar(self._grammar)
        # These options decide what the stored pieces hold, and leave no trace in the rendered request.
        reply_options = {}
        if self.body.get("return_weight_versions"):
            reply_options["return_weight_versions"] = True
        if self.body.get("logprobs") and self.body.get("return_tokens_as_token_ids"):
            reply_options["return_tokens_as_token_ids"] = True
        self.add_specs_from(rendered, reply_options)
        self._derenderer = Derenderer(self.caller, self._chat, self.specs[0].prompt_ids)
        self._streams: dict[SampleOutput, ChatStream] = {}
        self._reasoning_tokens: Counter[int] = Counter()
        self._has_sent_roles = False
        await self.load_example_reply(self.path)
        empty_choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
        empty_event = self.envelope([SampleOutput(self.specs[0], 0, "")], [empty_choice], is_event=True)
        self.keep_alive_event = base.encode_events([empty_event])

    async def _render(self) -> Json:
        try:
            rendered = await self.caller.json(vllm_chat.RENDER, self._chat, is_client_input=True)
        except HTTPStatusError as error:
            if vllm_chat.lacks_render(error.answer.status, error.answer.body):
                raise NotContinuedError("no_render", "an upstream without --enable-scale-out") from None
            raise
        return base.with_ids_as_arrays(rendered)

    async def _check_grammar(self, grammar: Grammar) -> None:
        """Raises `NotContinuedError` unless an answer could go back to before the grammar, and repeat it."""
        if not await self.traits.has_keyed_noise():
            raise NotContinuedError(
                settings.GRAMMAR, "a grammar, on an upstream that does not key its noise,"
            )
        if grammar.binds_at_once or (
            grammar.waits_for_reasoning and await self.traits.constrains_reasoning()
        ):
            raise NotContinuedError(settings.GRAMMAR, "a grammar that binds from the first token")

    # Generating

    def upstream_request(self, output: SampleOutput, seed: int | None, *, one_token: bool) -> Stream:
        if not output.tokens:
            body = self._chat | {"n": 1, "seed": seed, "return_token_ids": True}
            if output.spec.model is not None:
                body["model"] = output.spec.model
            return vllm_chat.ChatCompletionsStream(body, output.spec.max_tokens)
        stream = super().upstream_request(output, seed, one_token=one_token)
        if self._grammar and self._grammar.waits_for_reasoning:
            stream.body["reasoning_ended"] = None  # The server then infers it from the tokens so far.
        return stream

    def allows_chunks(self) -> bool:
        # A sample goes back by whole pieces, so a chunk would take tokens from before the grammar with it.
        return super().allows_chunks() and not self._grammar

    async def tokens_to_keep(self, output: SampleOutput) -> int:
        kept = await super().tokens_to_keep(output)
        if not (kept and self._grammar):
            return kept
        ids = output.answer_ids()
        # An ambiguous end needs single-token requests, each of which would start the grammar over. So the
        # sample goes back by a token, and the runner asks again.
        if output.spec.stop_strings and await VLLMText(self.caller, output.spec).ends_ambiguously(ids):
            return kept - 1
        if self._grammar.leaves_free(await tokenizer.decode_on_vllm(self.caller.json, ids)):
            return kept
        token_texts, reasoning = await self._derenderer.token_texts_and_reasoning(ids)
        return self._grammar.free_tokens(token_texts, reasoning)

    async def must_run_through_update(self, output: SampleOutput) -> bool:
        # An interruption inside the grammar's part would have the new weights sample that part again. They
        # may write another tool call than a stream has already sent. And a part that takes longer than the
        # time between two updates would start over for ever.
        if not (self._grammar and (self.is_streamed or output.rewinds >= _MAX_REWINDS)):
            return False
        with suppress(HTTPStatusError, TimeoutError):
            async with asyncio.timeout(config.GATEWAY_SAVE_WAIT):
                for _ in range(_MAX_GRAMMAR_CHECKS):
                    tokens = output.tokens
                    if tokens and await self.tokens_to_keep(output) < tokens:
                        return True
                    if output.tokens == tokens:  # No token has come during the check, so it still holds.
                        return False
        return True

    # What whole replies and streams share

    def envelope(self, outputs: list[SampleOutput], choices: list[Json], *, is_event: bool) -> Json:
        object_type = "chat.completion.chunk" if is_event else "chat.completion"
        return self.openai_envelope("chatcmpl", object_type, outputs, choices)

    def usage(self, outputs: list[SampleOutput]) -> Json:
        usage = super().usage(outputs)
        if self._reports_reasoning_tokens:
            reasoning_tokens = sum(self._reasoning_tokens[output.index] for output in outputs)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage

    def prompt_tokens_details(self, output: SampleOutput) -> Json | None:
        details = super().prompt_tokens_details(output)
        media_tokens = {
            kind: sum(media["length"] for media in ranges) for kind, ranges in self.placeholders.items()
        }
        return {"multimodal_tokens": media_tokens} | details if details and media_tokens else details

    @property
    def _reports_reasoning_tokens(self) -> bool:
        return bool((self.example.get("usage") or {}).get("completion_tokens_details"))

    async def _count_reasoning_tokens(self, output: SampleOutput) -> None:
        """Sets a finished sample's count of reasoning tokens, for the usage."""
        # The count in vLLM's stream leaves out events without text, so it is right only for a streamed reply.
        streamed_details = vllm.Fields.of(output.last_fields).completion_tokens_details
        if self.is_streamed and streamed_details:
            self._reasoning_tokens[output.index] = streamed_details.get("reasoning_tokens", 0)
        elif self._reports_reasoning_tokens and (self.includes_usage or not self.is_streamed):
            ids = output.answer_ids()
            reason, matched = self.stream_type.ending(output.last_fields)
            has_end_token = reason == "stop" and matched is None
            _, reasoning = await self._derenderer.token_texts_and_reasoning(
                ids[:-1] if has_end_token else ids
            )
            self._reasoning_tokens[output.index] = len(reasoning)

    @property
    def _role(self) -> Any:
        """The role of the answer. Without a generation prompt, the answer continues the last message."""
        if self.body.get("add_generation_prompt") is False:
            return self.body["messages"][-1]["role"]
        return (first_choice(self.example).get("message") or {}).get("role", "assistant")

    # A whole reply

    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        choices = [await self._whole_choice(output) for output in outputs]
        return self.build_reply(outputs, choices, gateway_fields, self.prompt_fields(outputs[0]))

    async def _whole_choice(self, output: SampleOutput) -> Json:
        output.take_unsent()  # The usage counts the tokens that are marked as sent.
        await self._count_reasoning_tokens(output)
        fields = vllm.Fields.of(output.last_fields)
        ids = output.answer_ids()
        text_rules = VLLMText(self.caller, output.spec)
        visible_ids = await text_rules.final_ids(ids, fields.finish_reason, fields.stop_reason)
        derendered = await self._derenderer.choice(visible_ids)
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
        return self.with_weight_versions(output, choice)

    # A stream

    async def next_events(self, output: SampleOutput, gateway_field: Json | None) -> bytes:
        if output not in self._streams:
            text_rules = VLLMText(self.caller, output.spec)
            self._streams[output] = ChatStream(output, self._chat, self._derenderer, text_rules)
        stream = self._streams[output]
        is_last = bool(gateway_field)
        if not is_last:
            if (pause := stream.not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            if output.has_finish_reason:  # Its last tokens go out with the gateway's field, once it is done.
                return b""
        choices = await stream.next_choices(is_last=is_last)
        self._reasoning_tokens[output.index] = stream.reasoning_tokens
        if is_last:
            await self._count_reasoning_tokens(output)
            choices[-1] = self.with_weight_versions(output, choices[-1])
        events = [
            self.build_event(output, choice, gateway_field if choice["finish_reason"] else None)
            for choice in choices
        ]
        return base.encode_events(self._role_events(output) + events)

    def build_event(self, output: SampleOutput, choice: Json, gateway_field: Json | None) -> Json:
        event = super().build_event(output, choice, gateway_field)
        if "usage" in event:
            event["usage"].setdefault("completion_tokens_details", None)
        return event

    def _role_events(self, output: SampleOutput) -> list[Json]:
        """Returns the stream's first events. vLLM sends every sample's role with the first token of any."""
        if self._has_sent_roles:
            return []
        self._has_sent_roles = True
        events = []
        for index in range(len(self.specs)):
            delta = {"role": self._role, "content": ""}
            choice = {"index": index, "logprobs": None, "finish_reason": None, "delta": delta}
            event = self.build_event(SampleOutput(output.spec, index, ""), choice, None)
            event["model"] = self.model_name([output])
            events.append(
                {"prompt_token_ids": None, "prompt_text": None} | event | self.prompt_fields(output)
            )
        return events
