"""`/inference/v1/generate`, vLLM's route from token ids to token ids."""

from collections.abc import Sequence
from typing import Any

from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.servers.completions import STREAM
from rl_checkpoint.gateway.answers import Json
from rl_checkpoint.gateway.pieces import Piece
from rl_checkpoint.gateway.routes import exchange, vllm
from rl_checkpoint.gateway.routes.exchange import Ask, Output, Reader


def _rows_of(choice: Json) -> list[Any]:
    return [(choice.get("logprobs") or {}).get("content"), choice.get("sampling_mask")]


class Tokens(vllm.VLLMExchange):
    """Its sampling settings are an object of their own."""

    path = upstream_path = "/inference/v1/generate"

    async def prepare(self) -> None:
        self.prepare_from(self.body)

    def prepare_from(self, given: Json) -> None:
        body, params = exchange.without(given, "token_ids", "token_offsets"), given["sampling_params"]
        vllm.check_continuable(body)
        vllm.check_continuable(params)
        settings = exchange.key_settings(body, *vllm.NOT_IN_KEY)
        settings["sampling_params"] = exchange.key_settings(params, *vllm.NOT_IN_KEY)
        ids, n = exchange.as_ids(given["token_ids"]), exchange.sample_count(params.get("n"), 1)
        self.add_asks(ids, body, params, settings, params.get("max_tokens"), n)

    def reader(self, ask: Ask, request: Request, seed: int | None) -> Reader:
        params = ask.body["sampling_params"] | self.changes(ask, request, seed)
        body = ask.body | STREAM | {"token_ids": request.ids.tolist(), "sampling_params": params}
        return vllm.Events(exchange.without(body, "return_token_ids"), request, _rows_of)

    def logprobs(self, piece: Piece) -> Sequence[float]:
        return [entry["logprob"] for entry in piece.rows[0]] if piece.rows else ()

    async def missing_fields(self, output: Output) -> Json | None:
        """The stream has the routes, unless we ended it ourselves, at a stop string."""
        return await super().missing_fields(output) if output.ask.stops else None

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        mode = self.body.get("output_mode", "tokens")
        event = {"request_id": f"generate-tokens-{self.request_id}", "output_mode": mode, "choices": choices}
        return event if is_chunk else event | {"model": self.model(outputs), "created": self.created}

    async def choice(self, output: Output, *, is_last: bool) -> Json:
        piece = await self.unsent(output, is_last=is_last)
        fields = output.last_fields if is_last else {}
        content, masks = piece.rows or ([], [])
        has_logprobs = output.ask.body["sampling_params"].get("logprobs") is not None
        choice = {
            "index": output.index,
            "token_ids": piece.ids,
            "logprobs": {"content": content} if has_logprobs else None,
            "sampling_mask": masks or None,
            "weight_versions": output.labelled_spans(fields),
        } | {name: fields.get(name) for name in ("finish_reason", "stop_reason", "routed_experts")}
        return choice if piece.text is None else choice | {"text": piece.text}

    def _prompt(self, output: Output) -> Json:
        return {"prompt_token_ids": output.ask.ids.tolist()} if self.body.get("return_token_ids") else {}

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = [await self.choice(output, is_last=True) for output in outputs]
        return self.reply(outputs, choices, notes) | self._prompt(outputs[0])

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        prompt = {} if output.sent else self._prompt(output)
        return [self.chunk(output, await self.choice(output, is_last=note is not None), note) | prompt]
