"""vLLM's `/v1/completions` and its own token route, and what its chat route shares with them."""

import dataclasses
import time
import uuid
from abc import abstractmethod
from typing import Any

import msgspec
import numpy as np

from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Exchange, NotRecordedError, Output, SampleSpec
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.upstreams import Caller, unless_unsupported
from rl_checkpoint.wire import probes, requests, tokenizer, vllm
from rl_checkpoint.wire.monitor import MODELS, Listing
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json, Stream, labelled_spans

NOT_IN_KEY = (
    *("model", "seed", "n", "stream", "stream_options", "output_kind"),
    *("cache_salt", "request_id", "priority", "user", "session_id"),
)
_DEFAULT_LIMIT = 16


class VLLMExchange(Exchange):
    """A request to vLLM."""

    def __init__(self, body: Json, caller: Caller) -> None:
        super().__init__(body, caller)
        request = msgspec.convert(body, requests.Request)
        options = request.stream_options or requests.StreamOptions()
        if request.stream_options and not self.streams:
            raise ValueError("stream_options needs a stream")
        self.gives_usage = bool(options.include_usage)
        self._counts_always = self.gives_usage and options.continuous_usage_stats
        self.request_id = caller.header("x-request-id") or request.request_id or uuid.uuid4().hex
        self.created = int(time.time())

    @abstractmethod
    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        """A reply or an event with these choices."""

    def openai_envelope(self, id_prefix: str, kind: str, outputs: list[Output], choices: list[Json]) -> Json:
        return {
            "id": f"{id_prefix}-{self.request_id}",
            "object": kind,
            "created": self.created,
            "model": self.model(outputs),
            "choices": choices,
        }

    def add_specs(self, prompt: object, body: Json, key: Json, sampling: requests.Sampling, n: int) -> None:
        """vLLM gives the samples of a prompt the seeds that follow the request's. The seed -1 is none."""
        request = requests.Request(msgspec.convert(body, requests.Request).model, self.request_id)
        spec = SampleSpec.of(prompt, body, key, request, sampling)
        seeds = [None] * n if spec.seed is None or spec.seed == -1 else range(spec.seed, spec.seed + n)
        self.specs += [dataclasses.replace(spec, seed=seed) for seed in seeds]

    async def decode(self, spec: SampleSpec, ids: list[int]) -> str:
        return await tokenizer.decode_on_vllm(self.caller.json, ids, spec.model)

    async def kind(self) -> str | None:
        return Listing.of(await self.caller.page(MODELS)).kind

    async def keys_noise(self, spec: SampleSpec) -> bool:
        async def probe() -> bool:
            return await probes.keys_noise(await self.caller.client(spec.model), spec.model)

        try:
            return await self.kind() == VLLM and await self.caller.upstreams.findings.get("keys_noise", probe)
        except EngineError:  # A new seed is right on every server.
            return False

    async def missing_fields(self, output: Output) -> Json | None:
        """vLLM gives routes whether or not a request asks, but not in a stream of completions."""
        spec = output.spec
        if vllm.Fields.of(output.last_fields).routed_experts or await self.kind() != VLLM:
            return None

        async def routes(ids: np.ndarray, first: int) -> Any:
            body = vllm.routes_request(ids.tolist(), first)
            body |= {"model": spec.model, "cache_salt": spec.body.get("cache_salt")}
            return vllm.routes_of(await self.caller.json(vllm.Completions.path, body, ids, spec.model))[0]

        async def probe() -> bool:
            with unless_unsupported():
                return bool(await routes(np.array(probes.START), 0))
            return False

        if not await self.caller.upstreams.findings.get("gives_routes", probe):
            return None
        first = spec.body.get("sampling_params", spec.body).get("routed_experts_prompt_start") or 0
        return {"routed_experts": await routes(output.all_ids()[:-1], first)}

    def model(self, outputs: list[Output]) -> Any:
        first = outputs[0].pieces[0].fields if outputs[0].pieces else None
        return self.body.get("model") or vllm.Fields.of(first).model

    def usage(self, outputs: list[Output]) -> Json:
        """The samples of one prompt share its ids, and it is counted once."""
        prompts = sum({id(output.spec.ids): len(output.spec.ids) for output in outputs}.values())
        tokens = sum(output.sent_tokens for output in outputs)
        details = vllm.Fields.of(outputs[-1].last_fields).prompt_tokens_details
        usage = {"prompt_tokens": prompts, "completion_tokens": tokens, "total_tokens": prompts + tokens}
        return usage | ({"prompt_tokens_details": details} if details else {})

    def reply(self, outputs: list[Output], choices: list[Json], notes: list[Json]) -> Json:
        reply = self.envelope(outputs, choices, is_chunk=False) | {"usage": self.usage(outputs)}
        if fingerprint := vllm.Fields.of(outputs[0].last_fields).system_fingerprint:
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
        spans = labelled_spans(output.pieces, fields, output.newest_version)
        has_logprobs = output.spec.body["sampling_params"].get("logprobs") is not None
        return {"index": output.index} | vllm.Tokens.choice(piece, fields, spans, has_logprobs=has_logprobs)

    def _prompt(self, output: Output) -> Json:
        return {"prompt_token_ids": output.spec.ids.tolist()} if self.body.get("return_token_ids") else {}

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = [await self.choice(output, is_last=True) for output in outputs]
        return self.reply(outputs, choices, notes) | self._prompt(outputs[0])

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        prompt = {} if output.sent else self._prompt(output)
        return [self.chunk(output, await self.choice(output, is_last=note is not None), note) | prompt]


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
                prompt = await tokenizer.encode(self.caller.json, prompt, body)
            self.add_specs(prompt, body, key, sampling, n)
        self._offsets = [0] * len(self.specs)

    def stream(self, output: Output, seed: int | None) -> Stream:
        body = output.spec.body | exchange.rest_of(output, seed)
        body |= {"prompt": output.all_ids().tolist(), "return_token_ids": True}
        return vllm.Completions(body, body["max_tokens"], is_first=not output.tokens)

    async def missing_fields(self, output: Output) -> Json | None:
        return None if self.streams else await super().missing_fields(output)

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        return self.openai_envelope("cmpl", "text_completion", outputs, choices)

    async def _choice(self, output: Output, *, is_last: bool) -> Json:
        is_first, piece = not output.sent, await self.unsent(output, is_last=is_last)
        fields = vllm.Fields.of(output.last_fields if is_last else None)
        gives_ids = self.body.get("return_token_ids")
        logprobs = None
        if self.body.get("logprobs") is not None:
            offset = self._offsets[output.index]
            logprobs, self._offsets[output.index] = vllm.Completions.logprobs_object(piece, offset)
        return {
            "index": output.index,
            "text": piece.text or "",
            "logprobs": logprobs,
            "finish_reason": fields.finish_reason,
            "stop_reason": fields.stop_reason,
            "prompt_token_ids": output.spec.ids.tolist() if gives_ids and is_first else None,
            "token_ids": piece.ids if gives_ids else None,
        }

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = []
        for output in outputs:
            routes = vllm.Fields.of(output.last_fields).routed_experts
            choices.append(
                await self._choice(output, is_last=True) | {"prompt_logprobs": None, "routed_experts": routes}
            )
        return self.reply(outputs, choices, notes)

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        return [self.chunk(output, await self._choice(output, is_last=note is not None), note)]
