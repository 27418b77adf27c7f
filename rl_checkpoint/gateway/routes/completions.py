"""`/v1/completions`, as vLLM serves it."""

from itertools import accumulate
from typing import Any

import msgspec

from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import NotRecordedError, Output
from rl_checkpoint.gateway.routes.vllm import NOT_IN_KEY, VLLMExchange
from rl_checkpoint.wire import requests, vllm
from rl_checkpoint.wire.streams import SGLANG, Json, Stream

_DEFAULT_LIMIT = 16


class Completions(VLLMExchange):
    """Its prompts are text or ids, one or a list."""

    path = vllm.Completions.path
    wire = vllm.Completions

    async def prepare(self) -> None:
        exchange.check_continuable(self.body)
        body = exchange.without(self.body, "prompt")
        prompts, _ = exchange.prompts_of(self.body["prompt"])
        sampling = msgspec.convert(body, requests.Sampling)
        sampling = msgspec.structs.replace(sampling, max_tokens=sampling.max_tokens or _DEFAULT_LIMIT)
        n = exchange.sample_count(sampling.n, len(prompts))
        if await self.kind() == SGLANG:
            raise NotRecordedError("no_token_ids")
        key = exchange.key_settings(body, *NOT_IN_KEY)
        for prompt in prompts:
            if isinstance(prompt, str):
                asked = {name: body[name] for name in ("model", "add_special_tokens") if name in body}
                prompt = (await self.caller.json("/tokenize", asked | {"prompt": prompt}))["tokens"]
            self.add_specs(prompt, body, key, sampling, n)
        self._offsets = [0] * len(self.specs)

    def stream(self, output: Output, seed: int | None) -> Stream:
        body = output.spec.body | exchange.rest_of(output, seed)
        body |= {"prompt": output.all_ids().tolist(), "return_token_ids": True}
        return vllm.Completions(body, body["max_tokens"], is_first=not output.tokens)

    async def missing_fields(self, output: Output) -> Json | None:
        return None if self.streams else await super().missing_fields(output)

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        return {
            "id": f"cmpl-{self.request_id}",
            "object": "text_completion",
            "created": self.created,
            "model": self.model(outputs),
            "choices": choices,
        }

    async def _choice(self, output: Output, *, is_last: bool) -> Json:
        is_first, piece = not output.sent, await self.unsent(output, is_last=is_last)
        fields, gives_ids = output.last_fields if is_last else {}, self.body.get("return_token_ids")
        logprobs = None
        if self.body.get("logprobs") is not None:
            logprobs = dict(zip(vllm.Completions.ROWS, piece.rows or ([], [], []), strict=True))
            offsets = list(accumulate(map(len, logprobs["tokens"]), initial=self._offsets[output.index]))
            self._offsets[output.index] = offsets.pop()
            logprobs["text_offset"] = offsets
        return {
            "index": output.index,
            "text": piece.text or "",
            "logprobs": logprobs,
            "finish_reason": fields.get("finish_reason"),
            "stop_reason": fields.get("stop_reason"),
            "prompt_token_ids": output.spec.ids.tolist() if gives_ids and is_first else None,
            "token_ids": piece.ids if gives_ids else None,
        }

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = []
        for output in outputs:
            routes = output.last_fields.get("routed_experts")
            choices.append(
                await self._choice(output, is_last=True) | {"prompt_logprobs": None, "routed_experts": routes}
            )
        return self.reply(outputs, choices, notes)

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        return [self.chunk(output, await self._choice(output, is_last=note is not None), note)]
