"""`/v1/chat/completions` on vLLM, whose own routes turn a chat into ids and an answer's ids into a message.

vLLM's streaming derender reads the whole answer again for each chunk, so a stream gets the answer at its end.
"""

from typing import Any

import xxhash

from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import NotRecordedError, Output
from rl_checkpoint.gateway.routes.vllm import Tokens
from rl_checkpoint.wire.streams import Json, joined

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class Chat(Tokens):
    """It is generated on the route of `Tokens`."""

    path = "/v1/chat/completions"
    streams_as_it_goes = False

    async def prepare(self) -> None:
        exchange.check_continuable(self.body)
        contents = [message.get("content") for message in self.body["messages"]]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        if any(isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in parts):
            raise NotRecordedError("media")
        self._chat = exchange.without(self.body, "stream", "stream_options")
        try:
            self.prepare_from(await self.caller.json(f"{self.path}/render", self._chat))
        except AnswerError as error:
            status, names_a_model = error.answer.status, b"model" in error.answer.body
            if status in (403, 405, 501) or (status == 404 and not names_a_model):
                raise NotRecordedError("no_render") from None
            raise

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        return {
            "id": f"chatcmpl-{self.request_id}",
            "object": "chat.completion.chunk" if is_chunk else "chat.completion",
            "created": self.created,
            "model": self.model(outputs),
            "choices": choices,
        }

    def model(self, outputs: list[Output]) -> Any:
        return self.body.get("model") or self._served_model

    async def _message(self, output: Output) -> Json:
        """The choice that vLLM's chat route would give. Derender leaves several of its steps to us."""
        spec, piece = output.spec, joined(output.pieces)
        tokens = await self.choice(output, is_last=True)
        # An end token is no part of the text. Derender refuses an answer without tokens.
        ids = piece.ids[:-1] if self.hides_last(spec, piece) else piece.ids
        request = {"model": spec.model, "chat_request": self._chat, "prompt_token_ids": spec.ids.tolist()}
        given = {"choices": [tokens | {"token_ids": ids or spec.ids[-1:].tolist()}]}
        given["prompt_token_ids"] = request["prompt_token_ids"]
        reply = await self.caller.json(f"{self.path}/derender", request | {"generate_response": given})
        choice: Json = reply["choices"][0]
        message, self._served_model = choice["message"], reply["model"]
        if not ids:
            message["content"] = ""
        elif isinstance(tokens["stop_reason"], str) and not spec.keeps_stop:
            for name in [name for name in ("content", "reasoning") if message.get(name)][:1]:
                message[name] = await self.without_end(spec, piece, message[name])
        if tool_calls := message.get("tool_calls"):
            if self.body.get("parallel_tool_calls") is False:
                del tool_calls[1:]
            # A replay must give the same ids, since later prompts may hold them.
            for number, call in enumerate(tool_calls):
                call["id"] = f"chatcmpl-tool-{xxhash.xxh3_64_hexdigest(output.call_id.encode(), number)}"
            if not isinstance(self.body.get("tool_choice"), dict):
                choice["finish_reason"] = "tool_calls"
        if choice.get("token_ids") is not None:
            choice["token_ids"] = piece.ids
        if choice.get("logprobs"):
            self._mend_logprobs(choice["logprobs"]["content"], tokens["logprobs"]["content"])
        return choice | {"routed_experts": tokens["routed_experts"]}

    def _mend_logprobs(self, entries: list[Json], by_id: list[Json]) -> None:
        for entry, raw in zip(entries, by_id, strict=True):
            if (width := self.body.get("top_logprobs") or 0) >= 0:
                del entry["top_logprobs"][width:]
            if self.body.get("return_tokens_as_token_ids"):
                for shown, one in zip(
                    [entry, *entry["top_logprobs"]], [raw, *raw["top_logprobs"]], strict=False
                ):
                    shown["token"] = f"token_id:{one['token_id']}"
                for shown in entry["top_logprobs"]:
                    shown["bytes"] = list(shown["token"].encode())

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = [await self._message(output) for output in outputs]
        return self.reply(outputs, choices, notes) | self._prompt(outputs[0])

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        choice = await self._message(output)
        message = choice.pop("message")
        delta = {name: message[name] for name in ("content", "reasoning") if message.get(name)}
        if message.get("tool_calls"):
            delta["tool_calls"] = [
                call | {"index": index} for index, call in enumerate(message["tool_calls"])
            ]
        opening = {
            "index": output.index,
            "delta": {"role": message["role"], "content": ""},
            "finish_reason": None,
        }
        return [
            self.envelope([output], [opening], is_chunk=True) | self._prompt(output),
            self.chunk(output, choice | {"delta": delta}, note),
        ]
