"""What a vLLM adds to a request or a reply by itself. No page says so, and so small requests of ours ask.

Each is asked once, until a server restarts. They name no model, so that one client's mistake spoils nothing.
"""

import re
import uuid
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.caller import Caller, unless_unsupported
from rl_checkpoint.wire import probes, vllm, vllm_chat
from rl_checkpoint.wire.client import (
    BROKEN,
    Answer,
    Client,
    Headers,
    RefusedError,
    for_any_client,
    json_object,
)
from rl_checkpoint.wire.monitor import MODELS, Listing
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json

T = TypeVar("T")

_COMPLETIONS = vllm.Completions.path
_MESSAGES = [{"role": "user", "content": "\0"}]
_PROBES: dict[str, Json] = {
    _COMPLETIONS: vllm.ONE_TOKEN | {"prompt": probes.START},
    vllm.Tokens.path: {"token_ids": probes.START, "sampling_params": vllm.ONE_TOKEN},
    vllm_chat.PATH: vllm.ONE_TOKEN | {"messages": _MESSAGES},
}
_PENALTY_PROBE_TOKENS = 48
_TIE = 1e-3


def first_choice(reply: Json) -> Json:
    choice: Json = (reply.get("choices") or [{}])[0]
    return choice


def with_nulls_of(example: Any, value: Any) -> Any:
    """The value, with each field that it lacks and that is null in the example."""
    if isinstance(example, dict) and isinstance(value, dict):
        nulls = {name: None for name, shown in example.items() if shown is None}
        return nulls | {name: with_nulls_of(example.get(name), inner) for name, inner in value.items()}
    return value


class Traits:
    """Those of the upstreams, asked with the caller's key."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def listing(self) -> Listing:
        return Listing.of(await self._caller.page(MODELS))

    async def _found(self, name: Hashable, probe: Callable[[], Awaitable[T]], otherwise: T) -> T:
        """`otherwise` stands for a server that is no vLLM, or that refuses the probe."""

        async def ask() -> T:
            upstreams, found = self._caller.upstreams, otherwise
            while True:  # A weight update between two requests of a probe would mislead it.
                version = upstreams.view.versions.version
                with unless_unsupported():
                    found = await probe()
                if upstreams.view.versions.version == version and not upstreams.view.is_updating:
                    return found

        if (await self.listing()).kind != VLLM:
            return otherwise
        return await self._caller.upstreams.findings.get(name, ask)

    async def keys_noise(self) -> bool:
        """Whether the seed and the position decide each draw, so that a part can be drawn again."""

        async def probe() -> bool:
            return await self._probe(lambda client: probes.keys_noise(client, None, listing.context_length))

        try:
            return (listing := await self.listing()).kind == SGLANG or await self._found("keys", probe, False)
        except (EngineError, AnswerError):  # A new seed is right on every server.
            return False

    async def chunking(self) -> probes.Chunking | None:
        """None unless the servers send chunks, can flush one, and draw one that was lost the same again."""

        async def probe() -> probes.Chunking | None:
            context = (await self.listing()).context_length
            return await self._probe(lambda client: probes.chunking(client, context))

        try:
            found = await self._found("chunking", probe, None)
        except (EngineError, AnswerError):  # Single tokens are right on every server.
            return None
        return found if found and await self.keys_noise() else None

    async def _probe(self, ask: Callable[[Client], Awaitable[T]]) -> T:
        try:
            return await self._caller.probe(ask)
        except RefusedError as error:
            raise AnswerError(Answer.of({}, error.status)) from None

    async def example(self, path: str, *, is_streamed: bool) -> Json:
        """A reply of the server's own, or a stream's first event. It shows which fields this release adds."""

        async def probe() -> Json:
            body = (await self._caller.answer(path, _PROBES[path] | {"stream": is_streamed})).body
            return json_object(body.partition(b"data:")[2].partition(b"\n")[0] if is_streamed else body) or {}

        return await self._found((path, is_streamed), probe, {})

    async def usual_headers(self) -> Headers:
        """Those that any server adds to each reply. A reply that comes from the store gets them."""

        async def probe() -> Headers:
            with unless_unsupported(403, 500):
                return for_any_client((await self._caller.answer(MODELS)).headers)
            return []

        own = self._caller.header("x-request-id") or uuid.uuid4().hex
        given = await self._caller.upstreams.findings.get("headers", probe)
        return [(name, own if name.lower() == "x-request-id" else value) for name, value in given]

    async def has_default_penalty(self, name: str) -> bool:
        """Whether completions get this penalty from the model's generation config."""

        async def probe() -> bool:
            with unless_unsupported(403):
                answer = await self._caller.answer(f"{_COMPLETIONS}/render", _PROBES[_COMPLETIONS])
                return bool(re.search(rb'"%b": ?-?(0\.0*)?[1-9]' % name.encode(), answer.body))
            # Without render, it shows in a greedy answer: a token is drawn that is not the likeliest.
            others = {"presence_penalty": 0, "frequency_penalty": 0, "top_k": 1, "logprobs": 1}
            del others[name]
            tokens = min(_PENALTY_PROBE_TOKENS, ((await self.listing()).context_length or 2**32) - 1)
            settings = others | {"max_tokens": tokens}
            answer = await self._caller.probe(
                lambda client: probes.complete(client, None, probes.START, settings)
            )
            rows = zip(vllm.Completions.logprobs(answer), vllm.Completions.top_logprobs(answer), strict=False)
            return any(max(top.values(), default=drawn) > drawn + _TIE for drawn, top in rows)

        try:
            return await self._found(name, probe, False)
        except (EngineError, *BROKEN):  # A call that is recorded whole is right on every server.
            return True

    async def highest_limit(self) -> int | None:
        """The most tokens that a completion gets, whatever it asks for. vLLM names it in a refusal."""

        async def probe() -> int | None:
            context = (await self.listing()).context_length or 2
            body = {"prompt": probes.START, "max_tokens": context - 1, "min_tokens": context}
            try:
                await self._caller.answer(_COMPLETIONS, body)
            except AnswerError as error:
                if not (found := re.search(rb"max_tokens=(\d+)", error.answer.body)):
                    raise
                return int(found[1])
            return None

        return await self._found("highest limit", probe, None)

    async def default_limit(self) -> int | None:
        """The most tokens for a request on the token route that names no limit, if the context has room."""

        async def probe() -> int | None:
            rendered = await self._caller.json(vllm_chat.RENDER, {"messages": _MESSAGES})
            limit: int | None = rendered["sampling_params"].get("max_tokens")
            room = ((await self.listing()).context_length or 0) - len(rendered["token_ids"])
            return None if limit == room else limit

        return await self._found("default limit", probe, None) or await self.highest_limit()

    async def is_special(self, token: int) -> bool:
        async def probe() -> bool:
            forced = {"allowed_token_ids": [token], "ignore_eos": True, "skip_special_tokens": True}
            reply = await self._caller.json(_COMPLETIONS, _PROBES[_COMPLETIONS] | forced)
            return bool(reply["choices"][0].get("text") == "")

        return await self._found(("special", token), probe, False)

    async def binds_while_reasoning(self) -> bool:
        """Whether the server holds the reasoning to a grammar too."""

        async def probe() -> bool:
            params = vllm.ONE_TOKEN | {"max_tokens": 3, "structured_outputs": {"regex": "(7Q){9}"}}
            body = {"token_ids": probes.START, "sampling_params": params, "reasoning_ended": False}
            reply = await self._caller.json(vllm.Tokens.path, body | {"output_mode": "text"})
            return bool(reply["choices"][0]["text"].startswith("7Q"))

        return await self._found("binds while reasoning", probe, True)
