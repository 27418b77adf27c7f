"""Generates a capture's calls on an OpenAI-compatible completions server, using token ids."""

import dataclasses
from typing import Any

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_CONCURRENCY, DEFAULT_RETRIES
from rl_checkpoint.engines.driver import Driver
from rl_checkpoint.engines.servers.completions import Completions
from rl_checkpoint.engines.servers.engine import RouteShape, ServerEngine
from rl_checkpoint.engines.servers.sglang_server import SGLangServer
from rl_checkpoint.engines.servers.vllm_server import VLLMServer
from rl_checkpoint.errors import EngineError
from rl_checkpoint.runtime import checks
from rl_checkpoint.wire.client import checked_url
from rl_checkpoint.wire.monitor import MODELS, Listing
from rl_checkpoint.wire.streams import SGLANG, VLLM

__all__ = ["OpenAIEngine"]


class OpenAIEngine(ServerEngine):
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
        """The list of models says what kind of server this is, and how long the context is."""
        listing = Listing.of(await self._client.page(MODELS), self._name)
        facts = dataclasses.replace(self._facts, context_length=listing.context_length)
        if self._name in (listing.adapters or ()):
            self._adapter = self._name
        if listing.kind == SGLANG:
            if self._name != listing.base and ":" in self._name:  # It is of the form `base:adapter`.
                self._adapter = self._adapter or self._name.rpartition(":")[2]
            self._lora = self._lora or self._adapter
            return await SGLangServer.at(self._client, facts, self._routes, server_versions=False)
        if listing.kind == VLLM:
            driver = VLLMServer(self._client, self._name, facts)
            driver.gives_routes = bool(self._routes)
            return driver
        if self._routes:
            raise EngineError(f"routes need vLLM or SGLang, and {self._root}{MODELS} names neither as owner")
        return Completions(self._client, self._name, facts)
