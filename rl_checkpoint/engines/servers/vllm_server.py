"""Drives a server that says it is vLLM.

Outside its development mode, vLLM does not tell which model runner or `logprobs_mode` it uses. So we find out
from how it answers small requests of our own.
"""

import logging
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from rl_checkpoint.engines.driver import ABORT, Delta, Options, Submission
from rl_checkpoint.engines.logprobs import PROCESSED, RAW
from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.engines.servers.completions import Completions
from rl_checkpoint.engines.vllm_request import settings
from rl_checkpoint.errors import EngineError
from rl_checkpoint.wire import probes, vllm
from rl_checkpoint.wire.client import RefusedError
from rl_checkpoint.wire.streams import parsing

log = logging.getLogger("rl_checkpoint")


class VLLMServer(Completions):
    """A vLLM server."""

    logprobs_advice = "start vLLM with --logprobs-mode raw_logprobs or processed_logprobs to match"
    _ends_with_a_token = True

    async def keys_noise(self) -> bool:
        probe = partial(probes.keys_noise, self._client, self._model, self.facts.context_length)
        return await self._findings.get("keys_noise", probe)

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        return [await self._findings.get("stage", self._logprobs_stage)]

    async def _logprobs_stage(self) -> str:
        """Under top-k 1, only processed log-probs rule out the second best token."""
        answer = await probes.complete(
            self._client, self._model, probes.START, vllm.ONE_TOKEN | {"logprobs": 2}
        )
        with parsing():
            rows = vllm.Completions.top_logprobs(answer)
        return PROCESSED if any(-math.inf in row.values() for row in rows) else RAW

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        if submission.request.sampling.sampling_mask:
            return self._stream_with_masks(submission)
        return super().stream(submission)

    async def _stream_with_masks(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        """Only vLLM's own route gives masks. An engine that gives them cannot have our logits processor."""
        asked = settings(submission) | {"detokenize": False}
        if asked["logprobs"]:  # On this route the sampled token takes up one of the places.
            asked["logprobs"] += 1
        body = self._common(submission.options)
        body |= {"token_ids": submission.request.ids.tolist(), "sampling_params": asked}
        stream = vllm.Tokens(body, asked["max_tokens"])
        try:
            async with aclosing(self._deltas(stream, submission.options)) as deltas:
                async for delta in deltas:
                    yield delta
        except RefusedError as error:
            raise EngineError(
                f"{error}; sampling_mask needs a server with --return-sampling-mask and --enable-scale-out"
            ) from None

    async def fetch_routes(self, ids: list[int], first: int, options: Options) -> Delta:
        body = self._common(options) | vllm.routes_request(ids, first)
        reply = await self._client.json(vllm.Completions.path, body, self._headers(options))
        with parsing():
            encoded, reason = vllm.routes_of(reply)
            routes = None if encoded is None else vllm.decoded_routes(encoded)
        if routes is None and reason != ABORT:
            raise EngineError("the server gives no routes: start it with --enable-return-routed-experts")
        if routes is not None and len(routes) == len(ids):  # Older releases ignore the start.
            first = 0
        return Delta(finish_reason=reason, routes=routes, first_route=first)

    async def flush_cache(self) -> None:
        """`reset_external` also drops the KV that was offloaded to the CPU or to disk."""
        path = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        try:
            if await self._client.json(path, {}) == {"success": False}:
                raise EngineError("vLLM could not drop it")
        except EngineError as error:
            log.warning("reset the server's prefix cache yourself when its weights change: %s", error)
