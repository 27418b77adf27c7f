"""Small requests of our own, for what no page of a server says: how it seeds, and what its weights are."""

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
from rl_checkpoint.wire.client import Client, RefusedError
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
    """How a vLLM that sends chunks is made to flush one, and its seconds for each token of the probe."""

    abort_path: str
    pace: float


class Findings:
    """A cache of what probes have found. Callers that ask at the same time share one probe."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Any] = {}
        self._probing: dict[Hashable, asyncio.Lock] = {}

    async def get(self, name: Hashable, probe: Callable[[], Awaitable[T]]) -> T:
        """A probe that fails leaves nothing behind, since the fault may be its caller's."""
        found = self._found
        if name not in found:
            async with self._probing.setdefault(name, asyncio.Lock()):
                if name not in found:
                    found[name] = await probe()
        result: T = found[name]
        return result

    def clear(self) -> None:
        self._found = {}


async def complete(client: Client, model: str | None, ids: list[int], settings: Json) -> Piece:
    """The whole answer of `/v1/completions`, with its log-probs."""
    body = _PLAIN | vllm.Completions.IDS_ONLY | {"model": model, "prompt": ids, "logprobs": 0}
    return await client.whole(
        vllm.Completions(body | settings | {"ignore_eos": True}, settings["max_tokens"])
    )


async def keys_noise(client: Client, model: str | None, context_length: int | None = None) -> bool:
    """Whether vLLM continues a sample, from its first token and with the same seed, as it first drew it.

    The V2 runner does. The V1 runner starts its generator over, and could only match by chance. At
    temperature 2 that chance is at most the square root of the probability that the matching tokens'
    log-probs add up to, so a match that counts happens by chance less than once in a million.
    """
    tokens = min(_SEED_PROBE_TOKENS, (context_length or 2**32) - 2)
    hot = _WITH_MASKS | {"temperature": 2.0, "seed": 1}
    first = await complete(client, model, START, hot | {"max_tokens": tokens + 1})
    again = await complete(client, model, START + first.ids[:1], hot | {"max_tokens": tokens})
    pairs = zip(first.ids[1:], again.ids, strict=False)
    matching = next((at for at, (old, new) in enumerate(pairs) if old != new), len(again.ids))
    with parsing():
        return sum(vllm.Completions.logprobs(again)[:matching]) < _CONVINCING_LOGPROB


async def chunking(client: Client, context_length: int | None = None) -> Chunking | None:
    """None unless vLLM takes `stream_interval` in a request, and has a route that aborts one."""
    tokens = min(_CHUNK_PROBE_TOKENS, (context_length or 2**32) - len(START))
    body = _PLAIN | _WITH_MASKS | {"prompt": START, "max_tokens": tokens, "ignore_eos": True}
    stream = vllm.Completions(body | vllm.Completions.IDS_ONLY, tokens)
    stream.set_chunk_size(tokens)
    async with aclosing(client.pieces(stream)) as pieces:
        times = [time.monotonic() async for _ in pieces]
    if stream.count < tokens:
        raise TransientError("the server has aborted a probe")
    if not (stream.events <= 2 < tokens and stream.request_id):
        return None
    for path in vllm.ABORT_PATHS:
        answer = await client.answer(path, {"request_ids": [uuid.uuid4().hex]})
        if answer.status == 200:
            return Chunking(path, max((times[-1] - times[0]) / (tokens - 1), _LEAST_PACE))
        if answer.status in (401, 429, 502, 503, 504):  # Another try, or another client, may do better.
            raise client.failure(path, answer)
    return None


async def draw(
    client: Client, kind: str, model: str | None, tokens: int, seed: int
) -> tuple[list[int], Sequence[float]]:
    """Has the model write at temperature 1. Returns the tokens, and their log-probs as they were decoded."""
    if kind == SGLANG:
        params = _PLAIN | {"max_new_tokens": tokens, "sampling_seed": seed, "ignore_eos": True}
        body = {"input_ids": START, "sampling_params": params, "return_logprob": True, "lora_path": model}
        answer = await client.whole(sglang.Generate(body))
        with parsing():
            return answer.ids, sglang.Generate.logprobs(answer)
    settings = {"max_tokens": tokens, "seed": seed}
    try:
        answer = await complete(client, model, START, settings)
    except RefusedError:
        answer = await complete(client, model, START, settings | _WITH_MASKS)
    return answer.ids, vllm.Completions.logprobs(answer)


async def score(client: Client, kind: str, model: str | None, tokens: list[int]) -> list[float]:
    """The log-probs that the model gives to tokens that `draw` has returned, on this server or another."""
    ids = START + tokens
    with parsing():
        if kind == SGLANG:
            reply = await client.json(
                sglang.Generate.path, sglang.scoring_request(ids) | {"lora_path": model}
            )
            scores = sglang.scores_of(reply, ids)
        else:
            reply = await client.json(vllm.Completions.path, vllm.scoring_request(ids) | {"model": model})
            scores = vllm.scores_of(reply, ids)
        if not all(map(math.isfinite, scores)):
            raise ValueError("a log-prob is not finite")
    return scores
