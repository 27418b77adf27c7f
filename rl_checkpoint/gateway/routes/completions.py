"""`/v1/completions`, as vLLM serves it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.servers.completions import STREAM
from rl_checkpoint.gateway.answers import Json
from rl_checkpoint.gateway.pieces import Piece
from rl_checkpoint.gateway.routes import exchange, vllm
from rl_checkpoint.gateway.routes.exchange import Ask, NotRecordedError, Output, Reader

_DEFAULT_LIMIT = 16
_ROWS = ("token_logprobs", "tokens", "top_logprobs")


def _rows_of(choice: Json) -> list[Any]:
    return [choice["logprobs"].get(name) for name in _ROWS]


class Completions(vllm.VLLMExchange):
    """Its prompts are text or ids, one or a list."""

    path = upstream_path = "/v1/completions"

    async def prepare(self) -> None:
        vllm.check_continuable(self.body)
        body, (prompts, _) = exchange.without(self.body, "prompt"), exchange.prompts_of(self.body["prompt"])
        n = exchange.sample_count(body.get("n"), len(prompts))
        limit = _DEFAULT_LIMIT if body.get("max_tokens") is None else body["max_tokens"]
        if await self.owner() == "sglang":
            raise NotRecordedError("no_token_ids")
        settings = exchange.key_settings(body, *vllm.NOT_IN_KEY)
        for prompt in prompts:
            if isinstance(prompt, str):
                asked = {name: body[name] for name in ("model", "add_special_tokens") if name in body}
                prompt = (await self.caller.json("/tokenize", asked | {"prompt": prompt}))["tokens"]
            self.add_asks(exchange.as_ids(prompt), body, body, settings, limit, n)
        self._offsets = [0] * len(self.asks)

    def reader(self, ask: Ask, request: Request, seed: int | None) -> Reader:
        body = ask.body | STREAM | self.changes(ask, request, seed)
        return vllm.Events(
            body | {"prompt": request.ids.tolist(), "return_token_ids": True}, request, _rows_of
        )

    def logprobs(self, piece: Piece) -> Sequence[float]:
        return piece.rows[0] if piece.rows else ()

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
            logprobs = dict(zip(_ROWS, piece.rows or ([], [], []), strict=True))
            offsets = list(accumulate(map(len, logprobs["tokens"]), initial=self._offsets[output.index]))
            self._offsets[output.index] = offsets.pop()
            logprobs["text_offset"] = offsets
        return {
            "index": output.index,
            "text": piece.text or "",
            "logprobs": logprobs,
            "finish_reason": fields.get("finish_reason"),
            "stop_reason": fields.get("stop_reason"),
            "prompt_token_ids": output.ask.ids.tolist() if gives_ids and is_first else None,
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
