"""`SGLangEngine`, and the driver that speaks SGLang's own `/generate` route.

`OpenAIEngine` uses the same driver when its server turns out to be SGLang.
"""

import dataclasses
import json
import math
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_CONCURRENCY, DEFAULT_RETRIES
from rl_checkpoint.engines.driver import Delta, Driver, EngineOptions, Submission
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import ADJUSTED, PROCESSED, TEMPERED, Sampling
from rl_checkpoint.engines.server import RouteShape, ServerEngine, check_adapter_name, delta_of
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.wire import probes
from rl_checkpoint.wire.client import ServerClient, checked_url
from rl_checkpoint.wire.sglang import ONE_TOKEN, SERVER_INFO, GenerateStream, ServerInfo
from rl_checkpoint.wire.streams import UNLABELLED, Piece, parsing

__all__ = ["SGLangEngine"]

_SAME_NAME = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
"""The sampling settings for which SGLang has the same name as vLLM."""


class SGLangEngine(ServerEngine):
    """Generates the calls of a capture on an SGLang server, through its own `/generate` route.

    Use it in `async with`, from one event loop. The API key is read from `OPENAI_API_KEY`.

    Args:
        url: The server's root, such as http://localhost:30000.
        capture: Holds the calls, and gets their tokens.
        tokenizer: The model's Hugging Face tokenizer. Stop strings need it, and it lets the engine recognise
            end tokens and media placeholders.
        policy_version: The version of the weights that the server has now.
        server_versions: Whether each token gets the server's `weight_version`, which must be a whole number.
            A trainer may then update the server without `weight_update`.
        lora: The name of the LoRA adapter for calls that name none.
        routes: `(layers, experts per token)` to record expert routes, whose shape SGLang omits.
        concurrency: The most calls to keep on the server at once.
        retries: How often a failed request is retried while that brings no new token.
        timeout: After how many seconds without data a request is retried.

    Raises:
        ValueError: The URL or the API key is malformed, or a number is out of range. On entering the block,
            if `routes` is True and so gives no shape.
        TypeError: An argument has the wrong type.
        EngineError: On entering the block, if `routes` is set and the server was started without them.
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
        return await SGLangDriver.at(self._client, self._facts, self._routes, self._follows_labels)


class SGLangDriver(Driver):
    """Drives an SGLang server. With `server_versions`, its `weight_version` is the policy version."""

    labels_tokens = True
    penalises_prompt = False
    logprobs_advice = (
        "start SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=1 for raw ones; processed ones need a top_k"
    )

    def __init__(
        self, client: ServerClient, facts: ModelFacts, routes: RouteShape, server_versions: bool
    ) -> None:
        if routes is True:
            raise InvalidValueError(
                "SGLang omits the shape of routes: pass routes=(layers, experts per token)"
            )
        self._client = client
        self._route_shape = routes or ()
        self._probe_cache = probes.ProbeCache()
        self.facts = facts
        self.gives_routes = bool(routes)
        self.reports_versions = server_versions

    @classmethod
    async def at(
        cls, client: ServerClient, facts: ModelFacts, routes: RouteShape, server_versions: bool
    ) -> Self:
        """Reads the server's settings, and returns a driver for it.

        The context length is taken to be the longest prompt that the server accepts, so that a call can be
        resumed from any of its tokens.
        """
        info = ServerInfo.of(await client.page(SERVER_INFO))
        if routes and info.lacks_routes:
            raise EngineError("the server gives no routes: start it with --enable-return-routed-experts")
        facts = dataclasses.replace(facts, context_length=info.longest_prompt or facts.context_length)
        return cls(client, facts, routes, server_versions)

    def check(self, request: TurnRequest, options: EngineOptions) -> None:
        check_adapter_name(options.lora)
        _grammar(request.sampling)  # This raises for a grammar that SGLang cannot take.
        if request.sampling.sampling_mask and not request.sampling.top_k:
            raise EngineError("on SGLang, sampling_mask needs a top_k")

    async def keys_noise(self) -> bool:
        return True

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        """A server reports one stage by default. A request that gets masks also gets processed log-probs."""
        usual = ADJUSTED if _is_greedy(sampling) else await self._usual_stage()
        return [usual, PROCESSED] if sampling.top_k else [usual]

    async def _usual_stage(self) -> str:
        """Finds out whether the server's log-probs come after temperature, which none of its pages says.

        If they do, the spread of the top log-probs halves from temperature 1 to temperature 2.
        """

        async def spread(temperature: float) -> float:
            body = _body(probes.START, ONE_TOKEN | {"temperature": temperature}, EngineOptions())
            answer = await self._client.whole(GenerateStream(body | {"top_logprobs_num": 8}))
            with parsing():
                values = [
                    value for value in GenerateStream.top_logprobs(answer)[0].values() if value > -math.inf
                ]
                return max(values) - min(values)

        async def probe() -> str:
            return TEMPERED if 0.75 * await spread(1.0) > await spread(2.0) else ADJUSTED

        return await self._probe_cache.get("stage", probe)

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request = submission.request
        sampling = submission.request.sampling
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

    async def fetch_routes(self, ids: list[int], first: int, options: EngineOptions) -> Delta:
        stream = GenerateStream(_body(ids, ONE_TOKEN, options) | self._routes_from(first))
        *_, last = [piece async for piece in self._client.pieces(stream)]
        return self._with_routes(Delta(finish_reason=stream.ending(last.fields)[0]), stream, last)

    def _routes_from(self, first: int) -> dict[str, Any]:
        return {"return_routed_experts": True, "routed_experts_start_len": first} if self.gives_routes else {}

    async def _deltas(
        self, body: dict[str, Any], processed_at: float | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Sends the request. `processed_at` is the call's temperature, if it wants processed log-probs."""
        scale = 1.0
        if processed_at and body["top_logprobs_num"]:
            # The top log-probs come at the usual stage, so their differences may lack the temperature.
            scale = 1.0 if await self._usual_stage() == TEMPERED else 1 / processed_at
        stream = GenerateStream(body)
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

    def _with_routes(self, delta: Delta, stream: GenerateStream, piece: Piece) -> Delta:
        """Adds the expert routes to the delta, if the piece is the one that has them."""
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


def _processed(stream: GenerateStream, piece: Piece, scale: float) -> Delta:
    """Returns the piece's delta with processed log-probs, those after truncation.

    SGLang gives the processed log-prob only of the sampled token. Those of the other top tokens follow from
    their distance to it at the usual stage, times `scale`, which applies any temperature that is missing
    there.
    """
    delta = delta_of(stream, piece, stream.processed_logprobs(piece))
    rows = zip(
        delta.top_logprobs, map(set, delta.masks), stream.logprobs(piece), delta.logprobs, strict=False
    )
    top = [
        {
            token: processed + (value - usual) * scale if token in kept else -math.inf
            for token, value in row.items()
        }
        for row, kept, usual, processed in rows
    ]
    return dataclasses.replace(delta, top_logprobs=top)


def _is_greedy(sampling: Sampling) -> bool:
    """Whether a call is sent at temperature 0.

    Otherwise SGLang would temper its log-probs or not, depending on whether others in its batch sample.
    """
    return sampling.top_k == 1 or sampling.temperature < 1e-6


def _body(ids: list[int], params: dict[str, Any], options: EngineOptions) -> dict[str, Any]:
    optional = {
        "lora_path": options.lora,
        "priority": options.priority,
        "cache_salt": options.cache_salt,
        "routed_dp_rank": options.data_parallel_rank,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    return given | {"input_ids": ids, "sampling_params": params, "return_logprob": True}


def _grammar(sampling: Sampling) -> dict[str, str]:
    """Returns `structured_outputs` under SGLang's names. Raises `EngineError` if it has further options."""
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
