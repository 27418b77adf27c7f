"""Generates a capture's calls on an SGLang server."""

from typing import Any

from rl_checkpoint import Capture, config
from rl_checkpoint.engines import DEFAULT_CONCURRENCY, DEFAULT_RETRIES
from rl_checkpoint.engines.driver import Driver
from rl_checkpoint.engines.servers.engine import RouteShape, ServerEngine
from rl_checkpoint.engines.servers.sglang_server import SGLangServer
from rl_checkpoint.wire.client import checked_url

__all__ = ["SGLangEngine"]


class SGLangEngine(ServerEngine):
    """Generates the calls of `capture` through the server's own `/generate`. Use it in `async with`.

    `url` is the server's root. Only stop strings need a `tokenizer`. With `server_versions`, each token gets
    the server's weight version, so a trainer may update the weights without `weight_update`.
    """

    def __init__(
        self,
        url: str,
        capture: Capture,
        *,
        tokenizer: Any = None,
        policy_version: int = 0,
        server_versions: bool = False,
        lora: str | None = None,
        routes: RouteShape = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        retries: int = DEFAULT_RETRIES,
        timeout: float = config.SERVER_SILENCE_TIMEOUT,
    ) -> None:
        super().__init__(
            checked_url(url, "http://localhost:30000"),
            capture,
            tokenizer=tokenizer,
            policy_version=policy_version,
            lora=lora,
            routes=routes,
            concurrency=concurrency,
            retries=retries,
            timeout=timeout,
        )
        self._follows_labels = server_versions

    async def _identify(self) -> Driver:
        return await SGLangServer.at(self._client, self._facts, self._routes, self._follows_labels)
