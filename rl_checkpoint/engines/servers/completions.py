"""Drives any server's `/v1/completions` with token ids, and assumes no more of it than that."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from rl_checkpoint.engines.driver import Delta, Driver, Options, Submission
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.vllm_request import (
    PROBE,
    PROBE_ANSWER,
    PROCESSOR_KEY,
    ProcessorArgument,
    check_limits,
    settings,
)
from rl_checkpoint.errors import EngineError, InvalidTypeError
from rl_checkpoint.runtime import checks
from rl_checkpoint.wire import probes, vllm
from rl_checkpoint.wire.client import Client, Headers
from rl_checkpoint.wire.streams import Json, Piece, Stream, joined, parsing

_ROUNDING = 1e-3
_FINISH_DELAY = 0.002
"""An event that only ends an answer follows its last token within this many seconds."""


class Completions(Driver):
    """A server that takes vLLM's fields on `/v1/completions`. It may well be vLLM behind a proxy."""

    _ends_with_a_token = False
    """Whether the server is known to say that an answer ends in the same event as its last token."""

    def __init__(self, client: Client, model: str, facts: ModelFacts) -> None:
        self._client = client
        self._model = model
        self.facts = facts
        self._findings = probes.Findings()

    def check(self, request: Request, options: Options) -> None:
        check_limits(request)
        check_adapter_name(options.lora)
        if request.max_tokens is None:
            raise EngineError("it needs max_new_tokens, as the server does not say how long its context is")

    async def has_processor(self) -> bool:
        """Sends a request that only our logits processor answers correctly."""

        async def probe() -> bool:
            asked = {"max_tokens": len(PROBE_ANSWER), "top_k": 1, "vllm_xargs": {PROCESSOR_KEY: PROBE}}
            answer = await probes.complete(self._client, self._model, probes.START, asked)
            return tuple(answer.ids) == PROBE_ANSWER

        return await self._findings.get("processor", probe)

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request = submission.request
        body = self._common(submission.options) | vllm.Completions.IDS_ONLY | settings(submission)
        body |= {"prompt": request.ids.tolist(), "vllm_xargs": ProcessorArgument.of(request).extra_args()}
        return self._deltas(vllm.Completions(body, request.max_tokens), submission.options)

    def _common(self, options: Options) -> Json:
        fields = {"priority": options.priority, "cache_salt": options.cache_salt}
        given = {name: value for name, value in fields.items() if value is not None}
        return given | {"model": options.lora or self._model}

    def _headers(self, options: Options) -> Headers:
        rank = options.data_parallel_rank
        return [] if rank is None else [("X-data-parallel-rank", str(rank))]

    async def _deltas(self, stream: Stream, options: Options) -> AsyncGenerator[Delta, None]:
        """Some servers say only in a later event that a token has ended the answer. On those the newest
        token is held back, so that no call goes on past an end token that we do not know.
        """
        held, arrived = Piece([], None, []), 0.0
        try:
            async with aclosing(self._client.pieces(stream, self._headers(options))) as pieces:
                async for piece in pieces:
                    self._ends_with_a_token |= stream.has_ended_with_a_token
                    piece = joined([held, piece]) if held.ids else piece
                    delta = delta_of(stream, piece)
                    held = Piece([], None, [])
                    if piece.ids and not (self._ends_with_a_token or piece.ends):
                        delta = delta_of(stream, _part(piece, slice(-1)))
                        held, arrived = _part(piece, slice(-1, None)), time.monotonic()
                    yield delta
        except asyncio.CancelledError as cancellation:
            # If a weight update dropped the held token, it would keep only those that end their answers.
            if held.ids and time.monotonic() - arrived > _FINISH_DELAY:
                try:
                    yield delta_of(stream, held)
                finally:
                    raise cancellation
            raise


def _part(piece: Piece, tokens: slice) -> Piece:
    return Piece(piece.ids[tokens], None, [row[tokens] for row in piece.rows])


def delta_of(stream: Stream, piece: Piece, logprobs: Sequence[float] | None = None) -> Delta:
    """The piece's tokens, with the stream's own log-probs unless others are given."""
    with parsing():
        logprobs = stream.logprobs(piece) if logprobs is None else logprobs
        top, masks = stream.top_logprobs(piece), stream.masks(piece)
    sound = len(piece.ids) == len(logprobs) and all(type(value) in (int, float) for value in logprobs)
    if not (sound and all(type(token) is int and 0 <= token < 2**32 for token in piece.ids)):
        raise EngineError("the server must give a valid id and a log-prob for each token")
    if not all(value <= _ROUNDING for value in logprobs):
        raise EngineError("the server gives log-probs that are NaN or above 0: does it report logits?")
    return Delta(piece.ids, logprobs, stream.ending(piece.fields)[0], top_logprobs=top, masks=masks)


def check_adapter_name(lora: object) -> None:
    if lora is not None and not isinstance(lora, str):
        raise InvalidTypeError(f"on a server, lora must be an adapter's name, not {checks.shown(lora)}")
    if lora is not None:
        checks.name("lora", lora)
