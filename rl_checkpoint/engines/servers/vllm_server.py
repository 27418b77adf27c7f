"""Drives a server that says it is vLLM.

Outside its development mode, vLLM does not tell which model runner or `logprobs_mode` it uses. So we find out
from how it answers small requests of our own.
"""

import base64
import io
import logging
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from rl_checkpoint.engines.driver import Delta, Options, Submission
from rl_checkpoint.engines.logprobs import PROCESSED, RAW
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.engines.servers import replies
from rl_checkpoint.engines.servers.completions import STREAM, Completions
from rl_checkpoint.engines.servers.connection import RefusedError
from rl_checkpoint.engines.vllm_request import ONE_TOKEN, settings
from rl_checkpoint.errors import EngineError

log = logging.getLogger("rl_checkpoint")

# The hottest sampling that vLLM allows. An engine with `return_sampling_mask` needs some top-k.
_HOT = {"temperature": 2.0, "top_k": 1000, "seed": 1}
_PROBE_TOKENS = 12
_CONVINCING_LOGPROB = -30.0


class VLLMServer(Completions):
    """A vLLM server. `url` ends in /v1."""

    logprobs_advice = "start vLLM with --logprobs-mode raw_logprobs or processed_logprobs to match"

    @property
    def _root(self) -> str:
        return self._url.removesuffix("/v1")

    async def keys_noise(self) -> bool:
        return await self._connection.evidence(self._continues_a_sample)

    async def _continues_a_sample(self) -> bool:
        """Draws a sample, and then continues it from its first token with the same seed.

        The V2 runner repeats the rest. The V1 runner starts its generator over, and could only match by
        chance. At temperature 2 that chance is at most the square root of the probability that the matching
        tokens' log-probs add up to, so a match that counts happens by chance less than once in a million.
        """
        tokens = min(_PROBE_TOKENS, (self.facts.context_length or 2**32) - 2)
        first = await self._probe([0], _HOT | {"max_tokens": tokens + 1})
        again = await self._probe([0, *first.token_ids[:1]], _HOT | {"max_tokens": tokens})
        pairs = zip(first.token_ids[1:], again.token_ids, strict=False)
        matching = next((at for at, (one, other) in enumerate(pairs) if one != other), len(again.token_ids))
        return sum(again.logprobs[:matching]) < _CONVINCING_LOGPROB

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        return [await self._connection.evidence(self._logprobs_stage)]

    async def _logprobs_stage(self) -> str:
        """Under top-k 1, only processed log-probs rule out the second best token."""
        answer = await self._probe([0], ONE_TOKEN | {"logprobs": 2})
        return PROCESSED if any(-math.inf in row.values() for row in answer.top_logprobs) else RAW

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        if submission.request.sampling.sampling_mask:
            return self._stream_with_masks(submission)
        return super().stream(submission)

    async def _stream_with_masks(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        """Only vLLM's own route gives masks. An engine that gives them cannot have our logits processor."""
        asked = settings(submission) | {"detokenize": False}
        if asked["logprobs"]:  # On this route the sampled token takes up one of the places.
            asked["logprobs"] += 1
        body = self._common(submission.options) | STREAM
        body |= {"token_ids": submission.request.ids.tolist(), "sampling_params": asked}
        url = f"{self._root}/inference/v1/generate"
        try:
            async with aclosing(
                self._deltas(url, body, submission.options, asked["max_tokens"], _delta)
            ) as deltas:
                async for delta in deltas:
                    yield delta
        except RefusedError as error:
            raise EngineError(
                f"{error}; sampling_mask needs a server with --return-sampling-mask and --enable-scale-out"
            ) from None

    async def fetch_routes(self, ids: list[int], first: int, options: Options) -> Delta:
        """vLLM puts no routes into a stream of completions, so every turn gets them here."""
        body = self._completion(ids, options) | ONE_TOKEN | {"routed_experts_prompt_start": first}
        reply = await self._connection.post(f"{self._url}/completions", body, self._headers(options))
        with replies.parsing():
            (choice,) = reply["choices"]
            if choice.get("routed_experts") is None:
                if choice["finish_reason"] == "abort":
                    return Delta(finish_reason="abort")
                raise EngineError("the server gives no routes: start it with --enable-return-routed-experts")
            routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
        # Older releases ignore the start, and send every row.
        first = 0 if len(routes) == len(ids) else first
        return Delta(finish_reason=choice["finish_reason"], routes=routes, first_route=first)

    async def flush_cache(self) -> None:
        """`reset_external` also drops the KV that was offloaded to the CPU or to disk."""
        url = f"{self._root}/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        try:
            if await self._connection.post(url) == {"success": False}:
                raise EngineError("vLLM could not drop it")
        except EngineError as error:
            log.warning("reset the server's prefix cache yourself when its weights change: %s", error)


def _delta(choice: Any) -> Delta:
    ids, entries = choice.get("token_ids") or [], (choice.get("logprobs") or {}).get("content") or []
    logprobs = [entry["logprob"] for entry in entries]
    replies.check_tokens(ids, logprobs)
    top = [
        {one["token_id"]: replies.top_logprob(one["logprob"]) for one in entry.get("top_logprobs") or ()}
        for entry in entries
    ]
    masks = choice.get("sampling_mask") or ()
    return Delta(ids, logprobs, choice.get("finish_reason") or None, top_logprobs=top, masks=masks)
