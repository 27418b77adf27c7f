"""The control's knowledge of the upstreams: which are reachable, and which hold the newest weights.

Invariant: once there has been a weight update, an upstream that may have restarted or has missed an update
is unconfirmed, and serves nothing. A restarted server answers as well as ever, but from its first weights.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import aiohttp

from rl_checkpoint import config
from rl_checkpoint.gateway.answers import Answer, Message
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.gateway.upstreams import BROKEN, open_session, send
from rl_checkpoint.gateway.weights import View, Weights

log = logging.getLogger("rl_checkpoint")

_POLL = aiohttp.ClientTimeout(total=config.UPSTREAM_POLL_TIMEOUT)


class Fleet:
    """`announce` hands a view to every replica, and returns once they all act on it."""

    def __init__(
        self,
        roots: tuple[str, ...],
        salt: bytes,
        weights: Weights,
        announce: Callable[[View], Awaitable[None]],
    ) -> None:
        self.roots, self._salt, self.weights, self._announce = roots, salt, weights, announce
        self.session = open_session()
        self.down: set[str] = set()
        self.unconfirmed: set[str] = set()
        self.failures = dict.fromkeys(roots, 0)
        self.is_updating = False
        self._serial = 0
        self._checks: dict[str, asyncio.Task[bool]] = {}

    async def publish(self) -> None:
        reachable = tuple(root for root in self.roots if root not in self.down)
        serving = tuple(root for root in reachable if root not in self.unconfirmed)
        self._serial += 1
        await self._announce(
            View(self._serial, self._salt, self.weights, reachable, serving, self.is_updating)
        )

    def doubt(self, root: str) -> None:
        self.failures[root] += 1
        if self.weights.was_updated and root not in self.unconfirmed:
            self.unconfirmed.add(root)
            log.warning(
                "%s may not hold the newest weights, so it serves nothing until an update reaches it. "
                "If you have loaded them yourself, POST to %sconfirm",
                root,
                CONTROL,
            )

    async def check(self, root: str, broke: bool) -> bool:
        """Whether an upstream is healthy. `broke` says that a reply of its has broken off."""
        if broke:
            self.doubt(root)
            await self.publish()
        if root not in self._checks or self._checks[root].done():
            self._checks[root] = asyncio.create_task(self._poll(root, "/health"))
        return await asyncio.shield(self._checks[root])

    async def poll(self, root: str) -> None:
        """SGLang generates a token to answer `/health`, so one that is up is asked for its models instead."""
        await self._poll(root, "/health" if root in self.down else "/v1/models")

    async def watch(self, root: str) -> None:
        waited = 0.0
        while True:
            await asyncio.sleep(config.UPSTREAM_POLL_DOWN)
            waited += config.UPSTREAM_POLL_DOWN
            if root in self.down or waited >= config.UPSTREAM_POLL_UP:
                await self.poll(root)
                waited = 0.0

    async def _poll(self, root: str, path: str) -> bool:
        try:
            answer = await Answer.read(await send(self.session, root, Message("GET", path, [], b""), _POLL))
            problem = f"it answers {answer.status}" if answer.status >= 500 and answer.status != 501 else None
        except BROKEN as error:
            problem = str(error) or "it does not answer"
        if (problem is None) == (root in self.down):
            if problem is None:
                log.warning("%s is up", root)
                self.down.remove(root)
            else:
                log.warning("%s is down: %s", root, problem)
                self.down.add(root)
                self.doubt(root)
            await self.publish()
        return problem is None
