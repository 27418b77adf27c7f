"""Drives SGLang's own `/generate`."""

import base64
import dataclasses
import json
import math
import re
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

import numpy as np

from rl_checkpoint.engines.driver import Delta, Driver, Options, Submission, TransientError
from rl_checkpoint.engines.logprobs import ADJUSTED, PROCESSED, TEMPERED
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.engines.servers import replies
from rl_checkpoint.engines.servers.connection import Connection
from rl_checkpoint.engines.servers.engine import RouteShape
from rl_checkpoint.engines.servers.sglang_stream import Stream
from rl_checkpoint.errors import EngineError, InvalidValueError

_SAME_NAME = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_ONE_TOKEN = {"max_new_tokens": 1, "temperature": 1.0, "top_k": -1}


class SGLangServer(Driver):
    """An SGLang server at `root`. With `server_versions`, its weight version is the policy version."""

    penalises_prompt = False
    logprobs_advice = (
        "start SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=1 for raw ones; processed ones need a top_k"
    )

    def __init__(
        self, connection: Connection, root: str, facts: ModelFacts, routes: RouteShape, server_versions: bool
    ) -> None:
        if routes is True:
            raise InvalidValueError(
                "SGLang omits the shape of routes: pass routes=(layers, experts per token)"
            )
        self._connection, self._root, self._url = connection, root, f"{root}/generate"
        self.facts, self._route_shape = facts, routes or ()
        self.gives_routes, self.reports_versions = bool(routes), server_versions

    @classmethod
    async def at(
        cls, connection: Connection, root: str, facts: ModelFacts, routes: RouteShape, server_versions: bool
    ) -> Self:
        """Reads the server's limits.

        SGLang generates a few tokens further than the longest prompt that it takes. A call that was saved
        there could not be continued, so our calls end with that longest prompt.
        """
        info = await connection.info(f"{root}/server_info")
        if isinstance(info, dict):
            if isinstance(longest := info.get("max_req_input_len"), int):
                facts = dataclasses.replace(facts, context_length=longest)
            if routes and info.get("enable_return_routed_experts") is False:
                raise EngineError("the server gives no routes: start it with --enable-return-routed-experts")
        return cls(connection, root, facts, routes, server_versions)

    def check(self, request: Request, options: Options) -> None:
        replies.check_adapter_name(options.lora)
        _grammar(request.sampling)
        if request.sampling.sampling_mask and not request.sampling.top_k:
            raise EngineError("on SGLang, sampling_mask needs a top_k")

    async def keys_noise(self) -> bool:
        return True

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        """A server reports one stage by default. It adds the processed one to a request that gets masks."""
        usual = ADJUSTED if _is_greedy(sampling) else await self._connection.evidence(self._usual_stage)
        return [usual, PROCESSED] if sampling.top_k else [usual]

    async def _usual_stage(self) -> str:
        """No page of the server says whether it leaves the temperature out, so we try two."""
        found = []
        for temperature in (1.0, 2.0):
            body = _body([0], _ONE_TOKEN | {"temperature": temperature}, Options()) | {"top_logprobs_num": 8}
            (answer,) = await self._whole(body)
            values = [value for value in answer.top_logprobs[0].values() if value > -math.inf]
            found.append(max(values) - min(values))
        return TEMPERED if found[1] < 0.75 * found[0] else ADJUSTED

    async def _whole(self, body: dict[str, Any]) -> list[Delta]:
        deltas = [delta async for delta in self._deltas(body)]
        if not any(delta.token_ids for delta in deltas):
            raise TransientError("the stream ended before a probe of the server did")
        return [delta for delta in deltas if delta.token_ids]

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
        body = _body(ids, _ONE_TOKEN, options) | self._routes_from(first)
        deltas = [delta async for delta in self._deltas(body) if delta.finish_reason is not None]
        if not deltas:
            raise TransientError("the stream ended before the routes came")
        return deltas[0]

    def _routes_from(self, first: int) -> dict[str, Any]:
        return {"return_routed_experts": True, "routed_experts_start_len": first} if self.gives_routes else {}

    async def _deltas(
        self, body: dict[str, Any], processed_at: float | None = None
    ) -> AsyncGenerator[Delta, None]:
        scale = 1.0
        if processed_at and body["top_logprobs_num"]:
            # The top log-probs come at the usual stage, so their differences may lack the temperature.
            tempered = await self._connection.evidence(self._usual_stage) == TEMPERED
            scale = 1.0 if tempered else 1 / processed_at
        stream = Stream(body, processed=processed_at is not None, scale=scale, versions=self.reports_versions)
        meta: dict[str, Any] = {}

        async def abort() -> None:
            """If we only hung up, the request would run on for seconds, and keep a weight update from
            flushing the cache.
            """
            if not meta.get("finish_reason"):
                await self._connection.post(f"{self._root}/abort_request", {"rid": body["rid"]})

        async with aclosing(self._connection.events(self._url, body, abort=abort)) as events:
            async for event in events:
                with replies.parsing():
                    meta = event["meta_info"]
                    if status := (meta.get("finish_reason") or {}).get("status_code"):
                        raise self._connection.failure(self._url, status, json.dumps(meta["finish_reason"]))
                    deltas = stream.read(event)
                    if deltas and (encoded := meta.get("routed_experts")) and self.gives_routes:
                        deltas[-1] = self._with_routes(deltas[-1], encoded, body, meta["completion_tokens"])
                for delta in deltas:
                    yield delta

    def _with_routes(self, delta: Delta, encoded: str, body: dict[str, Any], tokens: int) -> Delta:
        first, values = body["routed_experts_start_len"], np.frombuffer(base64.b64decode(encoded), np.int32)
        shape = (len(body["input_ids"]) + tokens - 1 - first, *self._route_shape)
        if len(values) != math.prod(shape):
            raise EngineError(
                f"got {len(values)} expert routes for {shape[0]} tokens: check routes={shape[1:]}"
            )
        return dataclasses.replace(delta, routes=values.reshape(shape), first_route=first)


def _is_greedy(sampling: Sampling) -> bool:
    """SGLang would temper such a call's log-probs only in a batch where others sample."""
    return sampling.top_k == 1 or sampling.temperature < 1e-6


def _body(ids: list[int], params: dict[str, Any], options: Options) -> dict[str, Any]:
    """An abort hits all requests whose id begins with the given one, and may come late, so each id is new."""
    optional = {
        "lora_path": options.lora,
        "priority": options.priority,
        "cache_salt": options.cache_salt,
        "routed_dp_rank": options.data_parallel_rank,
    }
    body = {"rid": uuid.uuid4().hex, "input_ids": ids, "sampling_params": params}
    return (
        body | {"stream": True, "return_logprob": True} | {k: v for k, v in optional.items() if v is not None}
    )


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
