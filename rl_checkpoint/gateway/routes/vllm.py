"""What vLLM's three routes share: its sampling settings, its streams and its usage."""

import dataclasses
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_checkpoint import config
from rl_checkpoint.engines.driver import BadStreamError
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.servers.connection import Connection
from rl_checkpoint.engines.servers.vllm_server import VLLMServer
from rl_checkpoint.engines.vllm_request import ONE_TOKEN
from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.answers import AnswerError, Json
from rl_checkpoint.gateway.pieces import Piece
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Ask, Exchange, NotRecordedError, Output, Reader
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.upstreams import Caller

NOT_IN_KEY = (
    *("model", "seed", "n", "stream", "stream_options", "output_kind"),
    *("cache_salt", "request_id", "priority", "user", "session_id"),
)
_CANNOT_CONTINUE = {
    "media": ("prompt_embeds", "features", "content_parts"),
    "grammar": ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    "penalty": ("presence_penalty", "frequency_penalty"),
    "setting": (
        *("echo", "suffix", "use_beam_search", "best_of", "truncate_prompt_tokens", "bad_words"),
        *("prompt_logprob_token_ids", "repetition_detection", "return_prompt_text"),
        *("kv_transfer_params", "ec_transfer_params"),
    ),
}
_ENDING = ("finish_reason", "stop_reason", "routed_experts", "weight_versions")


def check_continuable(values: Json) -> None:
    exchange.pass_through_if(values, _CANNOT_CONTINUE)
    if (values.get("response_format") or {}).get("type", "text") != "text":
        raise NotRecordedError("grammar")
    if any(values.get(name) is not None for name in ("prompt_logprobs", "thinking_token_budget")):
        raise NotRecordedError("setting")


class Events(Reader):
    """A stream of choices. `rows_of` gives a choice's lists that have an entry for each token."""

    def __init__(self, body: Json, request: Request, rows_of: Callable[[Json], list[Any]]) -> None:
        super().__init__(body, request)
        self._rows_of = rows_of

    def read(self, events: list[Json]) -> Piece:
        ids: list[int] = []
        texts, parts, fields = [], [], {}
        if self.is_first and not self.count:
            fields["model"] = events[0].get("model")
        for event in events:
            for choice in event.get("choices") or ():
                if (new := choice.get("token_ids")) is not None:
                    ids += new
                elif choice.get("text") and not choice.get("finish_reason"):
                    raise NotRecordedError("no_token_ids")
                if "text" in choice:
                    texts.append(choice["text"] or "")
                if choice.get("logprobs") or choice.get("sampling_mask"):
                    parts.append(self._rows_of(choice))
                if choice.get("finish_reason"):
                    fields |= {name: choice[name] for name in _ENDING if name in choice}
                    self.is_over = True
        self.count += len(ids)
        usage = events[-1].get("usage") or {}
        if (counted := usage.get("completion_tokens") or None) not in (None, self.count):
            raise BadStreamError(f"the stream brought {self.count} tokens, but counts {counted}", self.sound)
        self.sound = counted or self.sound
        if self.is_over:
            fields |= {name: events[-1][name] for name in ("system_fingerprint",) if events[-1].get(name)}
            fields |= {name: usage[name] for name in ("prompt_tokens_details",) if usage.get(name)}
        rows = [[entry for part in column for entry in part or ()] for column in zip(*parts, strict=True)]
        return Piece(ids, "".join(texts) if texts else None, rows, fields or None)


class VLLMExchange(Exchange):
    """A request to vLLM."""

    def __init__(self, body: Json, caller: Caller) -> None:
        super().__init__(body, caller)
        options = body.get("stream_options") or {}
        if options and not self.streams:
            raise ValueError
        self.gives_usage = exchange.flag(options.get("include_usage"))
        self._counts_always = self.gives_usage and exchange.flag(options.get("continuous_usage_stats"))
        self.request_id = caller.header("x-request-id") or body.get("request_id") or uuid.uuid4().hex
        self.created = int(time.time())

    @abstractmethod
    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        """A reply or an event with these choices."""

    def add_asks(
        self, ids: np.ndarray, body: Json, params: Json, settings: Json, limit: int | None, n: int
    ) -> None:
        """vLLM gives the samples of a prompt the seeds that follow the request's."""
        seed = None if params.get("seed") == -1 else params.get("seed")
        stops, keeps_stop = exchange.stops_of(params.get("stop")), params.get("include_stop_str_in_output")
        least, model = params.get("min_tokens") or 0, body.get("model")
        ask = Ask(
            ids, body, settings, model, seed, limit, least, stops, exchange.flag(keeps_stop), self.request_id
        )
        self.asks += [
            dataclasses.replace(ask, seed=seed + k) if k and seed is not None else ask for k in range(n)
        ]

    def changes(self, ask: Ask, request: Request, seed: int | None) -> Json:
        """The sampling settings in which an upstream request differs from the client's."""
        changes: Json = {"n": 1}
        if seed is not None:
            changes["seed"] = seed
        if request.in_mid_turn and ask.limit is not None:
            changes["max_tokens"] = request.max_tokens
        if ask.min_tokens:
            changes["min_tokens"] = request.min_tokens
        if ask.stops:
            changes["include_stop_str_in_output"] = True
        return changes

    def reason(self, fields: Json) -> str | None:
        return fields.get("finish_reason")

    def matched(self, fields: Json) -> str | int | None:
        return fields.get("stop_reason")

    def ended(self, reason: str) -> Json:
        return {"finish_reason": reason, "stop_reason": None}

    def stopped(self, stop: str) -> Json:
        return {"finish_reason": "stop", "stop_reason": stop, "routed_experts": None, "weight_versions": None}

    async def decode(self, ask: Ask, ids: list[int]) -> str:
        return str((await self.caller.json("/detokenize", {"model": ask.model, "tokens": ids}))["prompt"])

    async def owner(self) -> str:
        models = (await self.caller.page("/v1/models")).get("data") or [{}]
        return str(models[0].get("owned_by"))

    async def keys_noise(self, ask: Ask) -> bool:
        upstreams = self.caller.upstreams

        async def probe() -> bool:
            key = self.caller.header("authorization").removeprefix("Bearer ")
            connection, root = Connection(config.SERVER_SILENCE_TIMEOUT, key), (await upstreams.serving())[0]
            connection.open()
            try:
                return await VLLMServer(connection, f"{root}/v1", ask.model or "", ModelFacts()).keys_noise()
            finally:
                await connection.close()

        try:
            return await self.owner() == "vllm" and await upstreams.fact("keys_noise", probe)
        except EngineError:  # A new seed is right on every server.
            return False

    async def missing_fields(self, output: Output) -> Json | None:
        """vLLM gives routes whether or not a request asks, but not in a stream of completions."""
        ask = output.ask
        if output.last_fields.get("routed_experts") or await self.owner() != "vllm":
            return None

        async def routes(ids: np.ndarray, first: int) -> Any:
            body = ONE_TOKEN | {
                "model": ask.model,
                "prompt": ids.tolist(),
                "routed_experts_prompt_start": first,
            }
            body["cache_salt"] = ask.body.get("cache_salt")
            return (await self.caller.json("/v1/completions", body, ids))["choices"][0].get("routed_experts")

        async def probe() -> bool:
            try:
                return bool(await routes(ask.ids[:1], 0))
            except AnswerError as error:
                if error.is_ours or error.answer.status in (401, 429):
                    raise
                return False

        if not await self.caller.upstreams.fact("gives_routes", probe):
            return None
        first = ask.body.get("sampling_params", ask.body).get("routed_experts_prompt_start") or 0
        return {"routed_experts": await routes(output.all_ids()[:-1], first)}

    def model(self, outputs: list[Output]) -> Any:
        first = outputs[0].pieces[0].fields if outputs[0].pieces else None
        return self.body.get("model") or (first or {}).get("model")

    def usage(self, outputs: list[Output]) -> Json:
        """The samples of one prompt share its ids, and it is counted once."""
        prompts = sum({id(output.ask.ids): len(output.ask.ids) for output in outputs}.values())
        tokens = sum(output.sent_tokens for output in outputs)
        details = outputs[-1].last_fields.get("prompt_tokens_details")
        usage = {"prompt_tokens": prompts, "completion_tokens": tokens, "total_tokens": prompts + tokens}
        return usage | ({"prompt_tokens_details": details} if details else {})

    def reply(self, outputs: list[Output], choices: list[Json], notes: list[Json]) -> Json:
        reply = self.envelope(outputs, choices, is_chunk=False) | {"usage": self.usage(outputs)}
        if fingerprint := outputs[0].last_fields.get("system_fingerprint"):
            reply["system_fingerprint"] = fingerprint
        return reply | {REPLY_FIELD: [call for note in notes for call in note[REPLY_FIELD]]}

    def chunk(self, output: Output, choice: Json, note: Json | None) -> Json:
        event = self.envelope([output], [choice], is_chunk=True)
        if self._counts_always:
            event["usage"] = self.usage([output])
        return event | note if note else event

    def last_events(self, outputs: list[Output]) -> list[Json]:
        if not self.gives_usage:
            return []
        return [self.envelope(outputs, [], is_chunk=True) | {"usage": self.usage(outputs)}]
