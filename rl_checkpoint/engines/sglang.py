"""Generates a capture's calls on an SGLang server."""

import dataclasses
import json
import math
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_CONCURRENCY, DEFAULT_RETRIES
from rl_checkpoint.engines.driver import Delta, Driver, Options, Submission
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.sampling import ADJUSTED, PROCESSED, TEMPERED, Sampling
from rl_checkpoint.engines.server import RouteShape, ServerEngine, check_adapter_name, delta_of
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.wire import probes
from rl_checkpoint.wire.client import Client, checked_url
from rl_checkpoint.wire.sglang import ONE_TOKEN, SERVER_INFO, Generate, ServerInfo
from rl_checkpoint.wire.streams import UNLABELLED, Piece, parsing

__all__ = ["SGLangEngine"]
_SAME_NAME = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class SGLangEngine(ServerEngine):
    """Generates the calls of `capture` through the server's own `/generate`. Use it in `async with`.

    `url` is the server's root. Only stop strings need a `tokenizer`. With `server_versions`, each token gets
    the server's weight version, so a trainer may update the weights without `weight_update`.
    """

    def __init__(
        self,
        url: str,
        capture: Capture,
        *,
        tokenizer: Any = None,
        policy_version: int = 0,
        server_versions: bool = False,
        lora: str | None = None,
        routes: RouteShape = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        retries: int = DEFAULT_RETRIES,
        timeout: float = config.SERVER_SILENCE_TIMEOUT,
    ) -> None:
        super().__init__(
            checked_url(url, "http://localhost:30000"),
            capture,
            tokenizer=tokenizer,
            policy_version=policy_version,
            lora=lora,
            routes=routes,
            concurrency=concurrency,
            retries=retries,
            timeout=timeout,
        )
        self._follows_labels = server_versions

    async def _identify(self) -> Driver:
        return await SGLangServer.at(self._client, self._facts, self._routes, self._follows_labels)


class SGLangServer(Driver):
    """An SGLang server. With `server_versions`, its weight version is the policy version."""

    labels_tokens = True
    penalises_prompt = False
    logprobs_advice = (
        "start SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=1 for raw ones; processed ones need a top_k"
    )

    def __init__(self, client: Client, facts: ModelFacts, routes: RouteShape, server_versions: bool) -> None:
        if routes is True:
            raise InvalidValueError(
                "SGLang omits the shape of routes: pass routes=(layers, experts per token)"
            )
        self._client = client
        self._route_shape = routes or ()
        self._findings = probes.Findings()
        self.facts = facts
        self.gives_routes = bool(routes)
        self.reports_versions = server_versions

    @classmethod
    async def at(cls, client: Client, facts: ModelFacts, routes: RouteShape, server_versions: bool) -> Self:
        """Reads the server's limits. Our calls end with the longest prompt that it takes."""
        info = ServerInfo.of(await client.page(SERVER_INFO))
        if routes and info.lacks_routes:
            raise EngineError("the server gives no routes: start it with --enable-return-routed-experts")
        facts = dataclasses.replace(facts, context_length=info.longest_prompt or facts.context_length)
        return cls(client, facts, routes, server_versions)

    def check(self, request: Request, options: Options) -> None:
        check_adapter_name(options.lora)
        _grammar(request.sampling)
        if request.sampling.sampling_mask and not request.sampling.top_k:
            raise EngineError("on SGLang, sampling_mask needs a top_k")

    async def keys_noise(self) -> bool:
        return True

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        """A server reports one stage by default. It adds the processed one to a request that gets masks."""
        usual = ADJUSTED if _is_greedy(sampling) else await self._usual_stage()
        return [usual, PROCESSED] if sampling.top_k else [usual]

    async def _usual_stage(self) -> str:
        """No page of the server says whether it leaves the temperature out, so we try two."""

        async def spread(temperature: float) -> float:
            body = _body(probes.START, ONE_TOKEN | {"temperature": temperature}, Options())
            answer = await self._client.whole(Generate(body | {"top_logprobs_num": 8}))
            with parsing():
                values = [value for value in Generate.top_logprobs(answer)[0].values() if value > -math.inf]
                return max(values) - min(values)

        async def probe() -> str:
            return TEMPERED if 0.75 * await spread(1.0) > await spread(2.0) else ADJUSTED

        return await self._findings.get("stage", probe)

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request, sampling = submission.request, submission.request.sampling
        params = {name: getattr(sampling, name) for name in _SAME_NAME} | _grammar(sampling)
        params |= {
            "sampling_seed": submission.seed,
            "top_k": sampling.top_k or -1,
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": request.min_tokens,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": sampling.ignore_eos,
            "logit_bias": sampling.logit_bias,
        }
        if _is_greedy(sampling):
            params["temperature"] = 0.0
        processed = submission.logprobs_stage == PROCESSED
        body = _body(request.ids.tolist(), params, submission.options)
        body |= self._routes_from(submission.first_route)
        body["top_logprobs_num"] = sampling.top_logprobs
        if processed or sampling.sampling_mask:
            body["return_sampling_mask"] = True
        return self._deltas(body, processed_at=sampling.temperature if processed else None)

    async def fetch_routes(self, ids: list[int], first: int, options: Options) -> Delta:
        stream = Generate(_body(ids, ONE_TOKEN, options) | self._routes_from(first))
        *_, last = [piece async for piece in self._client.pieces(stream)]
        return self._with_routes(Delta(finish_reason=stream.ending(last.fields)[0]), stream, last)

    def _routes_from(self, first: int) -> dict[str, Any]:
        return {"return_routed_experts": True, "routed_experts_start_len": first} if self.gives_routes else {}

    async def _deltas(
        self, body: dict[str, Any], processed_at: float | None = None
    ) -> AsyncGenerator[Delta, None]:
        scale = 1.0
        if processed_at and body["top_logprobs_num"]:
            # The top log-probs come at the usual stage, so their differences may lack the temperature.
            scale = 1.0 if await self._usual_stage() == TEMPERED else 1 / processed_at
        stream = Generate(body)
        async with aclosing(self._client.pieces(stream)) as pieces:
            async for piece in pieces:
                delta = delta_of(stream, piece) if processed_at is None else _processed(stream, piece, scale)
                delta = dataclasses.replace(delta, policy_version=self._version(piece.label))
                yield self._with_routes(delta, stream, piece)

    def _version(self, label: object) -> int | None:
        if not self.reports_versions or label == UNLABELLED:
            return None
        if not str(label).isdecimal():
            raise EngineError(f"with server_versions, the weight version must be a number, not {label!r}")
        return int(str(label))

    def _with_routes(self, delta: Delta, stream: Generate, piece: Piece) -> Delta:
        with parsing():
            values = stream.routes(piece) if self.gives_routes else None
        if values is None:
            return delta
        first = stream.body["routed_experts_start_len"]
        shape = (len(stream.body["input_ids"]) + stream.count - 1 - first, *self._route_shape)
        if len(values) != math.prod(shape):
            raise EngineError(
                f"got {len(values)} expert routes for {shape[0]} tokens: check routes={shape[1:]}"
            )
        return dataclasses.replace(delta, routes=values.reshape(shape), first_route=first)


def _processed(stream: Generate, piece: Piece, scale: float) -> Delta:
    """With the log-probs after truncation. `scale` is what temperature does to the usual ones."""
    delta = delta_of(stream, piece, stream.processed_logprobs(piece))
    rows = zip(
        delta.top_logprobs, map(set, delta.masks), stream.logprobs(piece), delta.logprobs, strict=False
    )
    top = [
        {
            token: final + (value - usual) * scale if token in kept else -math.inf
            for token, value in row.items()
        }
        for row, kept, usual, final in rows
    ]
    return dataclasses.replace(delta, top_logprobs=top)


def _is_greedy(sampling: Sampling) -> bool:
    """SGLang would temper such a call's log-probs only in a batch where others sample."""
    return sampling.top_k == 1 or sampling.temperature < 1e-6


def _body(ids: list[int], params: dict[str, Any], options: Options) -> dict[str, Any]:
    optional = {
        "lora_path": options.lora,
        "priority": options.priority,
        "cache_salt": options.cache_salt,
        "routed_dp_rank": options.data_parallel_rank,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    return given | {"input_ids": ids, "sampling_params": params, "return_logprob": True}


def _grammar(sampling: Sampling) -> dict[str, str]:
    """`structured_outputs` under SGLang's names."""
    given = {name: value for name, value in (sampling.structured_outputs or {}).items() if value}
    match list(given.items()):
        case []:
            return {}
        case [("json" | "structural_tag" as kind, value)]:
            name = "json_schema" if kind == "json" else kind
            return {name: value if isinstance(value, str) else json.dumps(value)}
        case [("json_object", _)]:
            return {"json_schema": '{"type": "object"}'}
        case [("regex", pattern)]:
            return {"regex": pattern}
        case [("choice", texts)]:
            return {"regex": "|".join(re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text) for text in texts)}
        case [("grammar", ebnf)]:
            return {"ebnf": ebnf}
    raise EngineError(f"SGLang takes no options in structured_outputs, but it has {', '.join(given)}")
