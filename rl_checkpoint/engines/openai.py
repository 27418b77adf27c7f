"""Generates a capture's calls on an OpenAI-compatible completions server, using token ids."""

import dataclasses
from contextlib import suppress
from typing import Any

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_CONCURRENCY, DEFAULT_RETRIES
from rl_checkpoint.engines.driver import Driver
from rl_checkpoint.engines.servers.completions import Completions
from rl_checkpoint.engines.servers.connection import checked_url
from rl_checkpoint.engines.servers.engine import RouteShape, ServerEngine
from rl_checkpoint.engines.servers.sglang_server import SGLangServer
from rl_checkpoint.engines.servers.vllm_server import VLLMServer
from rl_checkpoint.errors import EngineError
from rl_checkpoint.runtime import checks

__all__ = ["OpenAIEngine"]


class OpenAIEngine(ServerEngine):
    """Generates the calls of `capture` on a server. Use it in `async with`.

    `url` ends in /v1. Only stop strings need a `tokenizer`. A request that receives no data for `timeout`
    seconds is retried.
    """

    takes_any_logprobs = True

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
            capture,
            tokenizer=tokenizer,
            policy_version=policy_version,
            lora=lora,
            routes=routes,
            concurrency=concurrency,
            retries=retries,
            timeout=timeout,
        )
        self._url = checked_url(url)
        self._name = checks.name("the model's name", model)

    async def _identify(self) -> Driver:
        """The list of models says what kind of server this is, and how long the context is."""
        listing = await self._connection.info(f"{self._url}/models")
        models: dict[str, Any] = {}
        facts = self._facts
        with suppress(ValueError, TypeError, LookupError):
            models = {model["id"]: model for model in listing["data"]}
            entry = models[self._name]
            entry = models.get(entry.get("parent"), entry)  # A LoRA adapter names its base model.
            length = checks.whole_number("max_model_len", entry["max_model_len"], 1)
            facts = dataclasses.replace(facts, context_length=length)
        owners = [model.get("owned_by") for model in models.values()]
        if "sglang" in owners:
            self._lora = self._lora or _sglang_adapter(self._name, models)
            root = self._url.removesuffix("/v1")
            return await SGLangServer.at(self._connection, root, facts, self._routes, server_versions=False)
        if "vllm" in owners:
            driver = VLLMServer(self._connection, self._url, self._name, facts)
            driver.gives_routes = bool(self._routes)
            return driver
        if self._routes:
            raise EngineError(f"routes need vLLM or SGLang, and {self._url}/models names neither as owner")
        return Completions(self._connection, self._url, self._name, facts)


def _sglang_adapter(name: str, models: dict[str, Any]) -> str | None:
    """The LoRA adapter that a model's name selects: a listed adapter, or the end of `base:adapter`."""
    if name in models:
        return name if models[name].get("parent") else None
    return name.rpartition(":")[2] if ":" in name else None
