"""Drives any server's `/v1/completions` with token ids, and assumes no more of it than that."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from rl_checkpoint.engines.driver import BadStreamError, Delta, Driver, Options, Submission, TransientError
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.servers import replies
from rl_checkpoint.engines.servers.connection import Connection, RefusedError
from rl_checkpoint.engines.vllm_request import (
    PROBE,
    PROBE_ANSWER,
    PROCESSOR_KEY,
    ProcessorArgument,
    check_limits,
    settings,
)
from rl_checkpoint.errors import EngineError

STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
"""Asks for a stream with the server's own count of the tokens so far in every event."""


class Completions(Driver):
    """A server that takes vLLM's fields on `url`/completions. It may well be vLLM behind a proxy."""

    def __init__(self, connection: Connection, url: str, model: str, facts: ModelFacts) -> None:
        self._connection, self._url, self._model = connection, url, model
        self.facts = facts

    def check(self, request: Request, options: Options) -> None:
        check_limits(request)
        replies.check_adapter_name(options.lora)
        if request.max_tokens is None:
            raise EngineError("it needs max_new_tokens, as the server does not say how long its context is")

    async def has_processor(self) -> bool:
        return await self._connection.evidence(self._answers_probe)

    async def _answers_probe(self) -> bool:
        """Sends a request that only our logits processor answers correctly."""
        asked = {"max_tokens": len(PROBE_ANSWER), "top_k": 1, "vllm_xargs": {PROCESSOR_KEY: PROBE}}
        return tuple((await self._probe([0], asked)).token_ids) == PROBE_ANSWER

    async def _probe(self, ids: list[int], asked: dict[str, Any]) -> Delta:
        """Sends a request of our own, and returns its whole answer."""
        asked = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0} | asked
        whole = Delta()
        async for delta in self._complete(ids, asked | {"ignore_eos": True}, Options()):
            whole = _joined(whole, delta)
        if whole.finish_reason not in ("stop", "length"):
            raise TransientError("the stream ended before a probe of the server did")
        return whole

    def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request = submission.request
        asked = settings(submission) | {"vllm_xargs": ProcessorArgument.of(request).extra_args()}
        return self._complete(request.ids.tolist(), asked, submission.options)

    def _complete(
        self, ids: list[int], asked: dict[str, Any], options: Options
    ) -> AsyncGenerator[Delta, None]:
        body = self._completion(ids, options) | STREAM | {"logprobs": 0} | asked
        return self._deltas(f"{self._url}/completions", body, options, asked["max_tokens"], _delta)

    def _completion(self, ids: list[int], options: Options) -> dict[str, Any]:
        ids_only = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return self._common(options) | ids_only | {"prompt": ids}

    def _common(self, options: Options) -> dict[str, Any]:
        fields = {"priority": options.priority, "cache_salt": options.cache_salt}
        given = {name: value for name, value in fields.items() if value is not None}
        return given | {"model": options.lora or self._model}

    def _headers(self, options: Options) -> dict[str, str]:
        rank = options.data_parallel_rank
        return {} if rank is None else {"X-data-parallel-rank": str(rank)}

    async def _deltas(
        self, url: str, body: dict[str, Any], options: Options, limit: int, parse: Callable[[Any], Delta]
    ) -> AsyncGenerator[Delta, None]:
        """Yields a stream's tokens, and checks them against the server's own count.

        The newest token is held back, since only a later event shows whether it ends the response. The last
        one waits for the final count, because a finished call could not be cut back.
        """
        held, received, counted = Delta(), 0, 0
        try:
            async with aclosing(self._connection.events(url, body, self._headers(options))) as events:
                async for event in events:
                    with replies.parsing():
                        for new in map(parse, event.get("choices") or ()):
                            held, received = _joined(held, new), received + len(new.token_ids)
                        count = (event.get("usage") or {}).get("completion_tokens") or None
                    if count not in (None, received) or received > limit:
                        told = f"{limit} were asked for" if received > limit else f"the server counts {count}"
                        raise BadStreamError(f"the stream brought {received} tokens, but {told}", counted)
                    counted = counted if count is None else count
                    if held.finish_reason is not None:
                        if count is not None:
                            break
                    elif len(held.token_ids) > 1:
                        yield _part(held, slice(-1))
                        held = _part(held, slice(-1, None))
        except RefusedError as error:
            hint = " (check that the URL ends in /v1, and the model's name)" if error.status == 404 else ""
            raise RefusedError(f"{error}{hint}", error.status) from None
        if held.finish_reason is not None:
            yield held


def _joined(first: Delta, second: Delta) -> Delta:
    return Delta(
        [*first.token_ids, *second.token_ids],
        [*first.logprobs, *second.logprobs],
        first.finish_reason or second.finish_reason,
        top_logprobs=[*first.top_logprobs, *second.top_logprobs],
        masks=[*first.masks, *second.masks],
    )


def _part(delta: Delta, part: slice) -> Delta:
    return Delta(
        delta.token_ids[part],
        delta.logprobs[part],
        top_logprobs=delta.top_logprobs[part],
        masks=delta.masks[part],
    )


def _delta(choice: Any) -> Delta:
    ids, reason = choice.get("token_ids"), choice.get("finish_reason") or None
    given = choice.get("logprobs") or {}
    logprobs = given.get("token_logprobs") or []
    if ids is None and (logprobs or (choice.get("text") and reason is None)):
        raise EngineError("the server gives no token ids: it must support return_token_ids")
    replies.check_tokens(ids or [], logprobs)
    top = [
        {
            int(token.removeprefix("token_id:")): replies.top_logprob(value)
            for token, value in (row or {}).items()
            if token.startswith("token_id:")
        }
        for row in given.get("top_logprobs") or ()
    ]
    return Delta(ids or [], logprobs, reason, top_logprobs=top)
