"""What vLLM's three routes share: its sampling settings and its usage."""

import dataclasses
import time
import uuid
from abc import abstractmethod
from typing import Any

import msgspec
import numpy as np

from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.routes.exchange import Exchange, Output, SampleSpec
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.upstreams import Caller
from rl_checkpoint.wire import probes, requests, vllm
from rl_checkpoint.wire.monitor import MODELS, Listing
from rl_checkpoint.wire.streams import VLLM, Json

NOT_IN_KEY = (
    *("model", "seed", "n", "stream", "stream_options", "output_kind"),
    *("cache_salt", "request_id", "priority", "user", "session_id"),
)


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

    def add_specs(self, prompt: object, body: Json, key: Json, sampling: requests.Sampling, n: int) -> None:
        """vLLM gives the samples of a prompt the seeds that follow the request's. The seed -1 is none."""
        request = requests.Request(msgspec.convert(body, requests.Request).model, self.request_id)
        spec = SampleSpec.of(prompt, body, key, request, sampling)
        seeds = [None] * n if spec.seed is None or spec.seed == -1 else range(spec.seed, spec.seed + n)
        self.specs += [dataclasses.replace(spec, seed=seed) for seed in seeds]

    async def decode(self, spec: SampleSpec, ids: list[int]) -> str:
        return str((await self.caller.json("/detokenize", {"model": spec.model, "tokens": ids}))["prompt"])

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
        if output.last_fields.get("routed_experts") or await self.kind() != VLLM:
            return None

        async def routes(ids: np.ndarray, first: int) -> Any:
            body = vllm.routes_request(ids.tolist(), first)
            body |= {"model": spec.model, "cache_salt": spec.body.get("cache_salt")}
            return vllm.routes_of(await self.caller.json(vllm.Completions.path, body, ids, spec.model))[0]

        async def probe() -> bool:
            try:
                return bool(await routes(np.array(probes.START), 0))
            except AnswerError as error:
                if error.is_ours or error.answer.status in (401, 429):
                    raise
                return False

        if not await self.caller.upstreams.findings.get("gives_routes", probe):
            return None
        first = spec.body.get("sampling_params", spec.body).get("routed_experts_prompt_start") or 0
        return {"routed_experts": await routes(output.all_ids()[:-1], first)}

    def model(self, outputs: list[Output]) -> Any:
        first = outputs[0].pieces[0].fields if outputs[0].pieces else None
        return self.body.get("model") or (first or {}).get("model")

    def usage(self, outputs: list[Output]) -> Json:
        """The samples of one prompt share its ids, and it is counted once."""
        prompts = sum({id(output.spec.ids): len(output.spec.ids) for output in outputs}.values())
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
