"""Generates a capture's calls on an OpenAI-compatible completions server, using token ids."""

import dataclasses
import json
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from rl_checkpoint import Capture
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.engines.async_engine import Delta, StreamingEngine, TransientError
from rl_checkpoint.engines.plan import PROBE, PROBE_ANSWER, PROCESSOR_KEY, processor_arguments, settings
from rl_checkpoint.engines.resume import ModelFacts, Request, decoder
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.runtime import checks

__all__ = ["OpenAIEngine"]

_KEY_VARIABLE = "OPENAI_API_KEY"
_CONNECT_SECONDS = 10.0
_MAX_EVENT_BYTES = 2**26
_SHOWN_CHARACTERS = 400


class OpenAIEngine(StreamingEngine):
    """Generates the calls of `capture` on a server. Use it in `async with`.

    `url` ends in /v1. Only stop strings need a `tokenizer`. A request that receives no data for `timeout`
    seconds is retried.
    """

    def __init__(
        self,
        url: str,
        model: str,
        capture: Capture,
        *,
        tokenizer: Any = None,
        policy_version: int = 0,
        concurrency: int = 256,
        retries: int = DEFAULT_RETRIES,
        timeout: float = 600.0,
    ) -> None:
        super().__init__(capture, policy_version=policy_version, concurrency=concurrency, retries=retries)
        self._url = checked_url(url)
        self._name = checks.name("the model's name", model)
        if not 0 < checks.seconds("timeout", timeout) < 2**32:
            raise InvalidValueError(f"timeout must be above 0 and finite, not {timeout}")
        self._timeout = timeout
        self._key = os.environ.get(_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidValueError(f"{_KEY_VARIABLE} holds characters that no key has")
        eos = getattr(tokenizer, "eos_token_id", None)
        ends = frozenset(() if eos is None else [eos])
        self._facts = ModelFacts(eos_token_ids=ends, decode=decoder(tokenizer))
        self._listed = False
        self._open: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        self._open = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # `concurrency` already limits the connections.
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=self._timeout),
        )
        try:
            await self.model_facts()
        except BaseException:
            await self._open.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    @property
    def _session(self) -> aiohttp.ClientSession:
        if self._open is None or self._open.closed:
            raise InvalidValueError("use an OpenAIEngine inside `async with`")
        return self._open

    async def model_facts(self) -> ModelFacts:
        """Reads the context length from the server's list of models, if the server reports it."""
        if self._listed:
            return self._facts
        timeout = aiohttp.ClientTimeout(total=min(_CONNECT_SECONDS, self._timeout))
        asking = self._session.get(f"{self._url}/models", timeout=timeout, allow_redirects=False)
        try:
            async with asking as response:
                body = await response.read()
            self._listed = response.status not in (429, 502, 503, 504)
        except (aiohttp.ClientError, TimeoutError) as error:
            self._listed, body = not isinstance(error, aiohttp.ClientConnectorError), b""
        with suppress(ValueError, TypeError, LookupError):
            entry = {model["id"]: model for model in json.loads(body)["data"]}[self._name]
            length = checks.whole_number("max_model_len", entry["max_model_len"], 1)
            self._facts = dataclasses.replace(self._facts, context_length=length)
        return self._facts

    async def has_processor(self, request: Request) -> bool:
        """Sends a probe request that only our logits processor answers correctly.

        The result is not cached, because the server may be replaced at any time.
        """
        probe = {
            "prompt": request.ids[:1].tolist(),
            "max_tokens": len(PROBE_ANSWER),
            "ignore_eos": True,
            "vllm_xargs": {PROCESSOR_KEY: PROBE},
        }
        async with aclosing(self._choices(probe)) as choices:
            deltas = [_delta(choice) async for choice in choices]
        if not any(delta.finish_reason in ("stop", "length") for delta in deltas):
            raise TransientError("the stream ended before the probe for the logits processor did")
        return tuple(token for delta in deltas for token in delta.token_ids) == PROBE_ANSWER

    async def stream(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Holds the newest token back, since only the next event shows whether it ends the response."""
        if request.max_tokens is None:
            raise EngineError("it needs max_new_tokens, as the server does not say how long its context is")
        asked = {"prompt": request.ids.tolist(), "vllm_xargs": processor_arguments(request)}
        ids: list[int] = []
        logprobs: list[float] = []
        async with aclosing(self._choices(asked | settings(request))) as choices:
            async for choice in choices:
                new = _delta(choice)
                ids += new.token_ids
                logprobs += new.logprobs
                if new.finish_reason is not None:
                    yield Delta(ids, logprobs, new.finish_reason)
                    return
                if len(ids) > 1:
                    yield Delta(ids[:-1], logprobs[:-1])
                    del ids[:-1], logprobs[:-1]

    async def _choices(self, asked: dict[str, Any]) -> AsyncGenerator[Any, None]:
        body = {"model": self._name, "stream": True, "logprobs": 0, "return_token_ids": True} | asked
        url = f"{self._url}/completions"
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise self._failure(response.status, await response.text(errors="replace"))
                async with aclosing(_events(response)) as events:
                    async for event in events:
                        if event.get("error") or event.get("object") == "error":
                            raise self._failure(None, json.dumps(event))
                        for choice in event.get("choices") or ():
                            yield choice
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(f"{url}: {self._shown(str(error) or type(error).__name__)}") from None

    def _failure(self, status: int | None, text: str) -> EngineError:
        """The exception for an error reply. Inside a stream, its `code` stands in for the HTTP status."""
        with suppress(ValueError, AttributeError):
            body = json.loads(text)
            error = body.get("error") or body
            text = str(error if isinstance(error, str) else error.get("message") or text)
            status = status or int(str(error.get("code")))
        hint = f" (check {_KEY_VARIABLE})" if status in (401, 403) else ""
        hint = " (check that the URL ends in /v1, and the model's name)" if status == 404 else hint
        kind = TransientError if status is None or status >= 500 or status in (408, 429) else EngineError
        return kind(f"{self._url} answered {status or 'with an error'}: {self._shown(text)}{hint}")

    def _shown(self, text: str) -> str:
        """Shortens text for an error message, and masks the API key, which a server may echo."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:_SHOWN_CHARACTERS]


def checked_url(url: str) -> str:
    try:
        parts = urlsplit(checks.name("the server's URL", url))
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username is not None or parts.query or parts.fragment:
        raise InvalidValueError(
            f"the server's URL must be like http://localhost:8000/v1; a key goes in {_KEY_VARIABLE}"
        )
    return url.rstrip("/")


async def _events(response: aiohttp.ClientResponse) -> AsyncGenerator[dict[str, Any], None]:
    """Yields the server-sent events, which are one line each. A truncated last line is dropped."""
    if response.content_type in ("application/json", "text/html"):
        raise EngineError(f"the server answered with {response.content_type}, not with a stream")
    rest = b""
    async for data in response.content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if payload == b"[DONE]":
                return
            try:
                event = dict(json.loads(payload))
            except (ValueError, TypeError):
                raise TransientError("the server sent an event that is not a JSON object") from None
            yield event
        if len(rest) > _MAX_EVENT_BYTES:
            raise EngineError("the server sent an event without an end")


def _delta(choice: Any) -> Delta:
    try:
        ids, reason = choice.get("token_ids"), choice.get("finish_reason") or None
        logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or []
        if ids is None and (logprobs or (choice.get("text") and reason is None)):
            raise EngineError("the server gives no token ids: it must support return_token_ids")
        ids = ids or []
        sound = len(ids) == len(logprobs) and all(type(value) in (int, float) for value in logprobs)
        sound = sound and all(type(token) is int and 0 <= token < 2**32 for token in ids)
    except (AttributeError, TypeError):
        sound = False
    if not sound:
        raise EngineError("the server must give a valid id and a log-prob for each token")
    return Delta(ids, logprobs, reason)
