"""`OpenAIEngine`: generates a capture's calls on an OpenAI-compatible completions server, by token ids.

The engine finds out what kind of server it has, and picks a driver: `VLLMServerDriver`, `SGLangDriver`, or
`CompletionsDriver` for any other.
"""

import asyncio
import dataclasses
import hashlib
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_CONCURRENCY, DEFAULT_RETRIES
from rl_checkpoint.engines.driver import ABORT, Delta, Driver, EngineOptions, Submission
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import PROCESSED, RAW, Sampling
from rl_checkpoint.engines.server import RouteShape, ServerEngine, check_adapter_name, delta_of
from rl_checkpoint.engines.sglang import SGLangDriver
from rl_checkpoint.engines.vllm_request import (
    PROBE,
    PROBE_ANSWER,
    PROCESSOR_KEY,
    ProcessorArgument,
    check_limits,
    settings,
)
from rl_checkpoint.errors import EngineError
from rl_checkpoint.runtime import checks
from rl_checkpoint.wire import probes, vllm
from rl_checkpoint.wire.client import Headers, RefusedError, ServerClient, checked_url
from rl_checkpoint.wire.monitor import MODELS, ModelListing
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json, Piece, Stream, joined, parsing

__all__ = ["OpenAIEngine"]

_FINISH_DELAY = 0.002
"""An event that only ends an answer follows its last token within this many seconds."""

log = logging.getLogger("rl_checkpoint")


class OpenAIEngine(ServerEngine):
    """Generates the calls of a capture on vLLM's server, SGLang's, or any other with `/v1/completions`.

    Use it in `async with`, from one event loop. The API key is read from `OPENAI_API_KEY`.

    Args:
        url: The server's URL, ending in /v1.
        model: The name under which the server serves the model, or one of its LoRA adapters.
        capture: Holds the calls, and gets their tokens.
        tokenizer: The model's Hugging Face tokenizer. Stop strings need it, and it lets the engine recognise
            end tokens and media placeholders.
        policy_version: The version of the weights that the server has now.
        lora: The name of the LoRA adapter for calls that name none.
        routes: Whether to record expert routes. For SGLang, pass `(layers, experts per token)`.
        concurrency: The most calls to keep on the server at once.
        retries: How often a failed request is retried while that brings no new token.
        timeout: After how many seconds without data a request is retried.

    Raises:
        ValueError: The URL or the API key is malformed, or a number is out of range.
        TypeError: An argument has the wrong type.
        EngineError: On entering the block, if `routes` is set and the server is known not to give any.
    """

    def __init__(
        self,
        url: str,
        model: str,
        capture: Capture,
        *,
        tokenizer: Any = None,
        policy_version: int = 0,
        lora: str | None = None,
        routes: RouteShape = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        retries: int = DEFAULT_RETRIES,
        timeout: float = config.SERVER_SILENCE_TIMEOUT,
    ) -> None:
        super().__init__(
            checked_url(url),
            capture,
            tokenizer=tokenizer,
            policy_version=policy_version,
            lora=lora,
            routes=routes,
            concurrency=concurrency,
            retries=retries,
            timeout=timeout,
        )
        self._name = checks.name("the model's name", model)

    async def _identify(self) -> Driver:
        """Picks the driver by the list of models, which gives the kind of server and the context's length."""
        listing = ModelListing.of(await self._client.page(MODELS), self._name)
        facts = dataclasses.replace(self._facts, context_length=listing.context_length)
        if self._name in (listing.adapters or ()):
            self._adapter = self._name
        if listing.kind == SGLANG:
            if self._name != listing.base and ":" in self._name:  # The name has the form `base:adapter`.
                self._adapter = self._adapter or self._name.rpartition(":")[2]
            self._lora = self._lora or self._adapter
            return await SGLangDriver.at(self._client, facts, self._routes, server_versions=False)
        if listing.kind == VLLM:
            driver: CompletionsDriver = VLLMServerDriver(self._client, self._name, facts)
            driver.gives_routes = bool(self._routes)
        elif self._routes:
            raise EngineError(f"routes need vLLM or SGLang, and {self._root}{MODELS} names neither as owner")
        else:
            driver = CompletionsDriver(self._client, self._name, facts)
        # What looked like a restart may have been a broken connection, which leaves the old cache in place.
        if isinstance(self._last_driver, CompletionsDriver):
            driver.weights_salt = self._last_driver.weights_salt
        return driver


class CompletionsDriver(Driver):
    """Drives any server that takes vLLM's fields on `/v1/completions`, such as vLLM behind a proxy."""

    _ends_with_a_token = False
    """Whether the server is known to say that an answer ends in the same event as its last token."""

    def __init__(self, client: ServerClient, model: str, facts: ModelFacts) -> None:
        self._client = client
        self._model = model
        self.facts = facts
        self._probe_cache = probes.ProbeCache()
        self.weights_salt = ""
        """Keeps requests from the prefix cache of older weights, if that could not be reset."""

    def check(self, request: TurnRequest, options: EngineOptions) -> None:
        check_limits(request)
        check_adapter_name(options.lora)
        if request.max_tokens is None:
            raise EngineError("it needs max_new_tokens, as the server does not say how long its context is")

    async def has_processor(self) -> bool:
        """Sends a request that only our logits processor answers correctly."""

        async def probe() -> bool:
            params = {"max_tokens": len(PROBE_ANSWER), "top_k": 1, "vllm_xargs": {PROCESSOR_KEY: PROBE}}
            answer = await probes.complete(self._client, self._model, probes.START, params)
            return tuple(answer.ids) == PROBE_ANSWER

        return await self._probe_cache.get("processor", probe)

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request = submission.request
        body = (
            self._shared_fields(submission.options) | vllm.CompletionsStream.IDS_ONLY | settings(submission)
        )
        body |= {"prompt": request.ids.tolist(), "vllm_xargs": ProcessorArgument.of(request).extra_args()}
        return self._deltas(vllm.CompletionsStream(body, request.max_tokens), submission.options)

    async def flush_cache(self) -> None:
        """Gives later requests a new `cache_salt`, so that nothing in the prefix cache matches them."""
        self.weights_salt = secrets.token_hex(16)

    def _shared_fields(self, options: EngineOptions) -> Json:
        salt = options.cache_salt
        if self.weights_salt:  # The two salts are hashed together, because vLLM limits a salt's length.
            salt = hashlib.sha256(
                f"{self.weights_salt}{salt or ''}".encode(errors="surrogatepass")
            ).hexdigest()
        fields = {"priority": options.priority, "cache_salt": salt}
        given = {name: value for name, value in fields.items() if value is not None}
        return given | {"model": options.lora or self._model}

    def _headers(self, options: EngineOptions) -> Headers:
        rank = options.data_parallel_rank
        return [] if rank is None else [("X-data-parallel-rank", str(rank))]

    async def _deltas(self, stream: Stream, options: EngineOptions) -> AsyncGenerator[Delta, None]:
        """Sends the request, and yields its tokens.

        Some servers say only in a later event that a token has ended the answer. On those, the newest token
        is held back until the next event. Otherwise a checkpoint could hold an end token that we do not know
        as one, and the call would be continued past it.
        """
        held = Piece([], None, [])
        arrived = 0.0
        try:
            async with aclosing(self._client.pieces(stream, self._headers(options))) as pieces:
                async for piece in pieces:
                    self._ends_with_a_token |= stream.has_ended_with_a_token
                    piece = joined([held, piece]) if held.ids else piece
                    delta = delta_of(stream, piece)
                    held = Piece([], None, [])
                    if piece.ids and not (self._ends_with_a_token or piece.ends):
                        delta = delta_of(stream, _slice_of(piece, slice(-1)))
                        held = _slice_of(piece, slice(-1, None))
                        arrived = time.monotonic()
                    yield delta
        except asyncio.CancelledError as cancellation:
            # If a weight update dropped the held token, that would bias the sample: an end token is kept,
            # since its finish event follows at once, while any other token would be drawn again.
            if held.ids and time.monotonic() - arrived > _FINISH_DELAY:
                try:
                    yield delta_of(stream, held)
                finally:
                    raise cancellation
            raise


def _slice_of(piece: Piece, tokens: slice) -> Piece:
    """Returns a slice of the piece's tokens, without its text and fields."""
    return Piece(piece.ids[tokens], None, [row[tokens] for row in piece.rows])


class VLLMServerDriver(CompletionsDriver):
    """Drives a server that says it is vLLM.

    Outside its development mode, vLLM does not tell which model runner or `logprobs_mode` it uses. So the
    driver finds out from how it answers small probe requests.
    """

    logprobs_advice = "start vLLM with --logprobs-mode raw_logprobs or processed_logprobs to match"
    _ends_with_a_token = True

    async def keys_noise(self) -> bool:
        probe = partial(probes.keys_noise, self._client, self._model, self.facts.context_length)
        return await self._probe_cache.get("keys_noise", probe)

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        return [await self._probe_cache.get("stage", self._logprobs_stage)]

    async def _logprobs_stage(self) -> str:
        """Probes with top-k 1, under which only processed log-probs give the second best token -inf."""
        answer = await probes.complete(
            self._client, self._model, probes.START, vllm.ONE_TOKEN | {"logprobs": 2}
        )
        with parsing():
            rows = vllm.CompletionsStream.top_logprobs(answer)
        return PROCESSED if any(-math.inf in row.values() for row in rows) else RAW

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        if submission.request.sampling.sampling_mask:
            return self._stream_with_masks(submission)
        return super().stream(submission)

    async def _stream_with_masks(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        """Uses vLLM's token route, the only one that gives masks. Such a server cannot run `KeyedSampler`."""
        params = settings(submission) | {"detokenize": False}
        if params["logprobs"]:  # On this route the sampled token takes up one of the places.
            params["logprobs"] += 1
        body = self._shared_fields(submission.options)
        body |= {"token_ids": submission.request.ids.tolist(), "sampling_params": params}
        stream = vllm.TokenIdStream(body, params["max_tokens"])
        try:
            async with aclosing(self._deltas(stream, submission.options)) as deltas:
                async for delta in deltas:
                    yield delta
        except RefusedError as error:
            raise EngineError(
                f"{error}; sampling_mask needs a server with --return-sampling-mask and --enable-scale-out"
            ) from None

    async def fetch_routes(self, ids: list[int], first: int, options: EngineOptions) -> Delta:
        body = self._shared_fields(options) | vllm.routes_request(ids, first)
        reply = await self._client.json(vllm.CompletionsStream.path, body, self._headers(options))
        with parsing():
            encoded, reason = vllm.routes_of(reply)
            routes = None if encoded is None else vllm.decoded_routes(encoded)
        if routes is None and reason != ABORT:
            raise EngineError("the server gives no routes: start it with --enable-return-routed-experts")
        if routes is not None and len(routes) == len(ids):  # Older releases always start at row 0.
            first = 0
        return Delta(finish_reason=reason, routes=routes, first_route=first)

    async def flush_cache(self) -> None:
        """Resets the prefix cache. Only a vLLM in development mode can, so any other gets a new salt."""
        try:
            if not vllm.was_reset(await self._client.json(vllm.RESET_CACHE, {})):
                raise EngineError("vLLM could not drop it")
        except EngineError as error:
            log.info("the prefix cache was not reset, so later requests get a new cache_salt: %s", error)
            await super().flush_cache()
