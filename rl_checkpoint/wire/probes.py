"""Probes: small generation requests that find out what no page of a server says.

They show how the server seeds its sampling, whether it can stream in chunks, and what log-probs its weights
give, for a fingerprint. The engines, the gateway and the weight watcher use them.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar

from rl_checkpoint.errors import TransientError
from rl_checkpoint.format import fingerprint
from rl_checkpoint.wire import sglang, vllm
from rl_checkpoint.wire.client import RefusedError, ServerClient
from rl_checkpoint.wire.streams import SGLANG, Json, Piece, parsing

T = TypeVar("T")

START = fingerprint.START
"""The prompt of every probe."""

# A server fills in missing settings from the model's generation config, so we give them all.
_PLAIN = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_WITH_MASKS = {"top_k": 1000}
"""A vLLM with `return_sampling_mask` needs some top-k."""
_SEED_PROBE_TOKENS = 12
_CONVINCING_LOGPROB = -30.0
_CHUNK_PROBE_TOKENS = 12
_LEAST_PACE = 1e-4


class Chunking(NamedTuple):
    """What a probe has found out about a vLLM that can stream several tokens in each event."""

    abort_path: str
    """The route that aborts a request, which makes vLLM send the tokens that it has held back."""
    pace: float
    """The seconds that each token of the probe took."""


class ProbeCache:
    """A cache of probe results. Callers that ask for the same result at the same time share one probe."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Any] = {}
        self._probing: dict[Hashable, asyncio.Lock] = {}

    async def get(self, name: Hashable, probe: Callable[[], Awaitable[T]]) -> T:
        """Returns the result under `name`, and runs `probe` if there is none.

        A failure is not cached, since it may be the caller's own, such as a wrong API key.
        """
        # If `clear` is called during the probe, its result goes into the old dict and is forgotten.
        found = self._found
        if name not in found:
            async with self._probing.setdefault(name, asyncio.Lock()):
                if name not in found:
                    found[name] = await probe()
        result: T = found[name]
        return result

    def clear(self) -> None:
        """Forgets all results, because the servers have changed."""
        self._found = {}


async def complete(client: ServerClient, model: str | None, ids: list[int], settings: Json) -> Piece:
    """Returns the whole answer of `/v1/completions` for these ids. `settings` must have `max_tokens`."""
    body = _PLAIN | vllm.CompletionsStream.IDS_ONLY | {"model": model, "prompt": ids, "logprobs": 0}
    return await client.whole(
        vllm.CompletionsStream(body | settings | {"ignore_eos": True}, settings["max_tokens"])
    )


async def keys_noise(client: ServerClient, model: str | None, context_length: int | None = None) -> bool:
    """Whether vLLM's sampling noise depends only on the seed and the position, so a call can keep its seed.

    The probe draws a sample, and then continues it from its first token with the same seed. The V2 runner
    gives the same tokens again. The V1 runner starts its generator over, and could match only by chance. At
    temperature 2 that chance is at most the square root of the matching tokens' probability. A match counts
    only if that probability is so low that the chance is under one in a million.
    """
    tokens = min(_SEED_PROBE_TOKENS, (context_length or 2**32) - 2)
    hot = _WITH_MASKS | {"temperature": 2.0, "seed": 1}
    first = await complete(client, model, START, hot | {"max_tokens": tokens + 1})
    again = await complete(client, model, START + first.ids[:1], hot | {"max_tokens": tokens})
    pairs = zip(first.ids[1:], again.ids, strict=False)
    matching = next((at for at, (old, new) in enumerate(pairs) if old != new), len(again.ids))
    with parsing():
        return sum(vllm.CompletionsStream.logprobs(again)[:matching]) < _CONVINCING_LOGPROB


async def chunking(client: ServerClient, context_length: int | None = None) -> Chunking | None:
    """Probes whether vLLM can stream in chunks.

    Returns None unless it takes `stream_interval` in a request, and has a route that aborts a request.
    """
    tokens = min(_CHUNK_PROBE_TOKENS, (context_length or 2**32) - len(START))
    body = _PLAIN | _WITH_MASKS | {"prompt": START, "max_tokens": tokens, "ignore_eos": True}
    stream = vllm.CompletionsStream(body | vllm.CompletionsStream.IDS_ONLY, tokens)
    stream.set_chunk_size(tokens)
    async with aclosing(client.pieces(stream)) as pieces:
        times = [time.monotonic() async for _ in pieces]
    if stream.count < tokens:
        raise TransientError("the server has aborted a probe")
    # With chunks, the first token comes in one event and all others in a second.
    if not (stream.events <= 2 < tokens and stream.request_id):
        return None
    for path in vllm.ABORT_PATHS:
        answer = await client.answer(path, {"request_ids": [uuid.uuid4().hex]})
        if answer.status == 200:
            return Chunking(path, max((times[-1] - times[0]) / (tokens - 1), _LEAST_PACE))
        if answer.status in (401, 429, 502, 503, 504):  # Another try, or another client's key, may succeed.
            raise client.failure(path, answer)
    return None


async def draw(
    client: ServerClient, kind: str, model: str | None, tokens: int, seed: int
) -> tuple[list[int], Sequence[float]]:
    """Has the model write a fingerprint's probe at temperature 1. Returns its tokens and their log-probs.

    `kind` is the kind of server, and `model` names the model or LoRA adapter.
    """
    if kind == SGLANG:
        params = _PLAIN | {"max_new_tokens": tokens, "sampling_seed": seed, "ignore_eos": True}
        body = {"input_ids": START, "sampling_params": params, "return_logprob": True, "lora_path": model}
        answer = await client.whole(sglang.GenerateStream(body))
        with parsing():
            return answer.ids, sglang.GenerateStream.logprobs(answer)
    settings = {"max_tokens": tokens, "seed": seed}
    try:
        answer = await complete(client, model, START, settings)
    except RefusedError:
        answer = await complete(client, model, START, settings | _WITH_MASKS)
    return answer.ids, vllm.CompletionsStream.logprobs(answer)


async def score(client: ServerClient, kind: str, model: str | None, tokens: list[int]) -> list[float]:
    """Returns the log-probs that the model gives to tokens that `draw` has returned, on any server."""
    ids = START + tokens
    with parsing():
        if kind == SGLANG:
            reply = await client.json(
                sglang.GenerateStream.path, sglang.scoring_request(ids) | {"lora_path": model}
            )
            scores = sglang.scores_of(reply, ids)
        else:
            reply = await client.json(
                vllm.CompletionsStream.path, vllm.scoring_request(ids) | {"model": model}
            )
            scores = vllm.scores_of(reply, ids)
        if not all(map(math.isfinite, scores)):
            raise ValueError("a log-prob is not finite")
    return scores
