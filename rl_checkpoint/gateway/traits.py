"""Finds out how the upstream servers behave, by sending them small probe requests.

A vLLM adds things to requests and replies by itself, depending on its release, its flags and the model's
generation config: default penalties, token limits, reply fields. No route lists them, and the gateway must
know them to continue an answer and to format a reply as the server would. The route handlers ask here.

All upstreams are started alike, so each result is cached until a server restarts or joins. The probes name no
model, so that one client's wrong model name cannot spoil the result for the others.
"""

import re
import uuid
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.error_replies import HTTPStatusError, suppress_unsupported
from rl_checkpoint.wire import probes, vllm, vllm_chat
from rl_checkpoint.wire.client import (
    BROKEN,
    Headers,
    HttpReply,
    RefusedError,
    ServerClient,
    for_any_client,
    json_object,
)
from rl_checkpoint.wire.monitor import MODELS, ModelListing
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json

T = TypeVar("T")

_COMPLETIONS = vllm.CompletionsStream.path
_PROBE_MESSAGES = [{"role": "user", "content": "\0"}]
_ONE_TOKEN_REQUESTS: dict[str, Json] = {
    _COMPLETIONS: vllm.ONE_TOKEN | {"prompt": probes.START},
    vllm.TokenIdStream.path: {"token_ids": probes.START, "sampling_params": vllm.ONE_TOKEN},
    vllm_chat.PATH: vllm.ONE_TOKEN | {"messages": _PROBE_MESSAGES},
}
_PENALTY_PROBE_TOKENS = 48
_LOGPROB_TOLERANCE = 1e-3


def first_choice(reply: Json) -> Json:
    """Returns the first choice of a reply, or an empty dict if it has none."""
    choice: Json = (reply.get("choices") or [{}])[0]
    return choice


def with_nulls_of(example: Any, value: Any) -> Any:
    """Returns `value` with each field, at any depth, that it lacks and that is null in the example reply."""
    if isinstance(example, dict) and isinstance(value, dict):
        nulls = {name: None for name, field in example.items() if field is None}
        return nulls | {name: with_nulls_of(example.get(name), field) for name, field in value.items()}
    return value


class ServerTraits:
    """Answers questions about the upstream servers, and probes them with one client's credential if needed.

    Unless a method says otherwise, it raises `HTTPStatusError` if no server can be asked.
    """

    def __init__(self, caller: UpstreamCaller) -> None:
        self._caller = caller

    async def listing(self) -> ModelListing:
        """Returns what `/v1/models` says: whether the server is vLLM or SGLang, and its context length."""
        return ModelListing.of(await self._caller.page(MODELS))

    async def has_keyed_noise(self) -> bool:
        """Returns whether the sampling noise depends only on the seed and the token's position.

        On such a server, a continuation with the same seed gives the tokens of an uninterrupted request.
        """

        async def probe() -> bool:
            context_length = (await self.listing()).context_length
            return await self._on_one_server(lambda client: probes.keys_noise(client, None, context_length))

        try:
            return (await self.listing()).kind == SGLANG or await self._cached("keys", probe, False)
        except (EngineError, HTTPStatusError):  # False leads to a new seed, which is right on every server.
            return False

    async def chunking(self) -> probes.Chunking | None:
        """Returns how to use chunks, if the servers send them, can flush one and can repeat a lost one."""

        async def probe() -> probes.Chunking | None:
            context_length = (await self.listing()).context_length
            return await self._on_one_server(lambda client: probes.chunking(client, context_length))

        try:
            found = await self._cached("chunking", probe, None)
        except (
            EngineError,
            HTTPStatusError,
        ):  # None leads to single tokens, which are right on every server.
            return None
        return found if found and await self.has_keyed_noise() else None

    async def example_reply(self, path: str, *, is_streamed: bool) -> Json:
        """Returns a real reply on this route, or a stream's first event, which shows the server's fields."""

        async def probe() -> Json:
            answer = await self._caller.answer(path, _ONE_TOKEN_REQUESTS[path] | {"stream": is_streamed})
            if not is_streamed:
                return json_object(answer.body) or {}
            _, _, events = answer.body.partition(b"data:")
            first_event, _, _ = events.partition(b"\n")
            return json_object(first_event) or {}

        return await self._cached((path, is_streamed), probe, {})

    async def default_headers(self) -> Headers:
        """Returns the headers that the server adds to every reply, for a reply that comes from the store."""

        async def probe() -> Headers:
            with suppress_unsupported(403, 500):
                return for_any_client((await self._caller.answer(MODELS)).headers)
            return []

        request_id = self._caller.header("x-request-id") or uuid.uuid4().hex
        headers = await self._caller.upstreams.findings.get("headers", probe)
        return [(name, request_id if name.lower() == "x-request-id" else value) for name, value in headers]

    async def has_default_penalty(self, name: str) -> bool:
        """Returns whether the model's generation config gives completions the penalty of this name."""

        async def probe() -> bool:
            with suppress_unsupported(403):
                answer = await self._caller.answer(
                    f"{_COMPLETIONS}/render", _ONE_TOKEN_REQUESTS[_COMPLETIONS]
                )
                nonzero_penalty = rb'"%b": ?-?(0\.0*)?[1-9]' % name.encode()
                return bool(re.search(nonzero_penalty, answer.body))
            # Without the render route, a penalty shows when greedy decoding passes over the likeliest token.
            context_length = (await self.listing()).context_length or 2**32
            settings = {"presence_penalty": 0, "frequency_penalty": 0, "top_k": 1, "logprobs": 1}
            del settings[name]
            settings["max_tokens"] = min(_PENALTY_PROBE_TOKENS, context_length - 1)
            piece = await self._caller.probe(
                lambda client: probes.complete(client, None, probes.START, settings)
            )
            rows = zip(
                vllm.CompletionsStream.logprobs(piece),
                vllm.CompletionsStream.top_logprobs(piece),
                strict=False,
            )
            return any(
                max(top.values(), default=chosen) > chosen + _LOGPROB_TOLERANCE for chosen, top in rows
            )

        try:
            return await self._cached(name, probe, False)
        except (EngineError, *BROKEN):  # True has the call recorded whole, which is right on every server.
            return True

    async def max_tokens_cap(self) -> int | None:
        """Returns the most tokens that a completion gets, whatever it asks for, if that is known."""

        async def probe() -> int | None:
            # vLLM refuses a `min_tokens` above the capped `max_tokens`, and its error names the latter.
            context_length = (await self.listing()).context_length or 2
            body = {"prompt": probes.START, "max_tokens": context_length - 1, "min_tokens": context_length}
            try:
                await self._caller.answer(_COMPLETIONS, body)
            except HTTPStatusError as error:
                if not (found := re.search(rb"max_tokens=(\d+)", error.answer.body)):
                    raise
                return int(found[1])
            return None

        return await self._cached("highest limit", probe, None)

    async def default_max_tokens(self) -> int | None:
        """Returns the token route's default `max_tokens`, for a prompt that leaves room for it."""

        async def probe() -> int | None:
            rendered = await self._caller.json(vllm_chat.RENDER, {"messages": _PROBE_MESSAGES})
            limit: int | None = rendered["sampling_params"].get("max_tokens")
            room = ((await self.listing()).context_length or 0) - len(rendered["token_ids"])
            return None if limit == room else limit

        return await self._cached("default limit", probe, None) or await self.max_tokens_cap()

    async def is_special_token(self, token: int) -> bool:
        """Returns whether `skip_special_tokens` hides this token, by making the server generate it."""

        async def probe() -> bool:
            forced = {"allowed_token_ids": [token], "ignore_eos": True, "skip_special_tokens": True}
            reply = await self._caller.json(_COMPLETIONS, _ONE_TOKEN_REQUESTS[_COMPLETIONS] | forced)
            return bool(reply["choices"][0].get("text") == "")

        return await self._cached(("special", token), probe, False)

    async def constrains_reasoning(self) -> bool:
        """Returns whether a grammar applies to the model's reasoning too, and not only to what follows it."""

        async def probe() -> bool:
            # No model would begin with this text unless the grammar forced it to.
            params = vllm.ONE_TOKEN | {"max_tokens": 3, "structured_outputs": {"regex": "(7Q){9}"}}
            body = {"token_ids": probes.START, "sampling_params": params, "reasoning_ended": False}
            reply = await self._caller.json(vllm.TokenIdStream.path, body | {"output_mode": "text"})
            return bool(reply["choices"][0]["text"].startswith("7Q"))

        return await self._cached("binds while reasoning", probe, True)

    async def _cached(self, name: Hashable, probe: Callable[[], Awaitable[T]], default: T) -> T:
        """Returns the probe's cached result, or `default` if the server is not vLLM or refuses the probe."""
        upstreams = self._caller.upstreams

        async def probe_on_one_version() -> T:
            result = default
            while True:  # A weight update between two requests of a probe would mislead it.
                version = upstreams.view.versions.version
                with suppress_unsupported():
                    result = await probe()
                if upstreams.view.versions.version == version and not upstreams.view.is_updating:
                    return result

        if (await self.listing()).kind != VLLM:
            return default
        return await upstreams.findings.get(name, probe_on_one_version)

    async def _on_one_server(self, ask: Callable[[ServerClient], Awaitable[T]]) -> T:
        try:
            return await self._caller.probe(ask)
        except RefusedError as error:
            raise HTTPStatusError(HttpReply.of({}, error.status)) from None
