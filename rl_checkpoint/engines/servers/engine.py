"""What the engines on a server share: the connection's lifetime, and finding out what the server is."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any, Self

from rl_checkpoint import Capture
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import Driver, Options, TransientError
from rl_checkpoint.engines.model_facts import ModelFacts, decoder, media_of_tokenizer, token_ids
from rl_checkpoint.engines.servers.connection import Connection
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.runtime import checks

RouteShape = bool | tuple[int, int]
"""Whether to record expert routes. `(layers, experts per token)` also gives the shape, which SGLang omits."""


class ServerEngine(StreamingEngine):
    """The base class of the engines on a server. Use it in `async with`."""

    def __init__(
        self, capture: Capture, *, tokenizer: Any, routes: RouteShape, timeout: float, **options: Any
    ) -> None:
        super().__init__(capture, **options)
        if not isinstance(routes, bool):
            if not isinstance(routes, tuple | list) or len(routes) != 2:
                raise InvalidTypeError(
                    f"routes must be a bool or (layers, experts per token), not {routes!r}"
                )
            routes = checks.whole_number("layers", routes[0], 1), checks.whole_number("experts", routes[1], 1)
        self._routes = routes
        self._last_driver: Driver | None = None
        self._connection = Connection(timeout)
        self._facts = ModelFacts(
            eos_token_ids=token_ids(getattr(tokenizer, "eos_token_id", None)),
            decode=decoder(tokenizer),
            media_token_ids=media_of_tokenizer(tokenizer),
        )

    async def __aenter__(self) -> Self:
        self._connection.open()
        try:
            with suppress(TransientError):  # The server may not be up yet. Each call then tries again.
                await self.driver()
        except BaseException:
            await self._connection.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.close()

    async def driver(self) -> Driver:
        self._last_driver = await self._connection.evidence(self._identify)
        return self._last_driver

    @abstractmethod
    async def _identify(self) -> Driver:
        """Asks the server what it is."""

    async def _end_requests(self) -> None:
        await super()._end_requests()
        await self._connection.wait_for_hang_ups()

    async def _flush_cache(self) -> None:
        """An update may have replaced the server. If that cannot be told now, it is taken to be the same."""
        self._connection.forget_evidence()
        if self._connection.is_open:
            with suppress(TransientError):
                await self.driver()
            if self._last_driver:
                await self._last_driver.flush_cache()

    async def _attempt(self, call_id: str, keep_open: bool, options: Options) -> str:
        try:
            return await super()._attempt(call_id, keep_open, options)
        except TransientError:
            self._connection.forget_evidence()
            raise
