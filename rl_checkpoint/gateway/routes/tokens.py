"""`/inference/v1/generate`, vLLM's route from token ids to token ids."""

from typing import Any

import msgspec

from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Output
from rl_checkpoint.gateway.routes.vllm import NOT_IN_KEY, VLLMExchange
from rl_checkpoint.wire import requests, vllm
from rl_checkpoint.wire.streams import Json, Stream


class Tokens(VLLMExchange):
    """Its sampling settings are an object of their own."""

    path = vllm.Tokens.path
    wire = vllm.Tokens

    async def prepare(self) -> None:
        self.prepare_from(self.body)

    def prepare_from(self, given: Json) -> None:
        body, params = exchange.without(given, "token_ids", "token_offsets"), given["sampling_params"]
        sampling = msgspec.convert(params, requests.Sampling)
        exchange.check_continuable(body)
        exchange.check_continuable(params)
        key = exchange.key_settings(body, *NOT_IN_KEY)
        key["sampling_params"] = exchange.key_settings(params, *NOT_IN_KEY)
        self.add_specs(given["token_ids"], body, key, sampling, exchange.sample_count(sampling.n, 1))

    def stream(self, output: Output, seed: int | None) -> Stream:
        body = exchange.without(output.spec.body, "return_token_ids")
        params = body["sampling_params"] | exchange.rest_of(output, seed)
        body |= {"token_ids": output.all_ids().tolist(), "sampling_params": params}
        return vllm.Tokens(body, params.get("max_tokens"), is_first=not output.tokens)

    async def missing_fields(self, output: Output) -> Json | None:
        """The stream has the routes, unless we ended it ourselves, at a stop string."""
        return await super().missing_fields(output) if output.spec.stops else None

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        mode = self.body.get("output_mode", "tokens")
        event = {"request_id": f"generate-tokens-{self.request_id}", "output_mode": mode, "choices": choices}
        return event if is_chunk else event | {"model": self.model(outputs), "created": self.created}

    async def choice(self, output: Output, *, is_last: bool) -> Json:
        piece = await self.unsent(output, is_last=is_last)
        fields = output.last_fields if is_last else {}
        content, masks = piece.rows or ([], [])
        has_logprobs = output.spec.body["sampling_params"].get("logprobs") is not None
        choice = {
            "index": output.index,
            "token_ids": piece.ids,
            "logprobs": {"content": content} if has_logprobs else None,
            "sampling_mask": masks or None,
            "weight_versions": output.labelled_spans(fields),
        } | {name: fields.get(name) for name in ("finish_reason", "stop_reason", "routed_experts")}
        return choice if piece.text is None else choice | {"text": piece.text}

    def _prompt(self, output: Output) -> Json:
        return {"prompt_token_ids": output.spec.ids.tolist()} if self.body.get("return_token_ids") else {}

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = [await self.choice(output, is_last=True) for output in outputs]
        return self.reply(outputs, choices, notes) | self._prompt(outputs[0])

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        prompt = {} if output.sent else self._prompt(output)
        return [self.chunk(output, await self.choice(output, is_last=note is not None), note) | prompt]
