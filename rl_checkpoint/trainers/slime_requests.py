"""Marks the requests that slime sends to the gateway, and notes their calls, which slime itself drops.

Invariant: each request carries the name of its rollout or evaluation as its scope. That is a part of a
call's key, so a stored call goes only to the rollout that first asked for it. Without it, a later
evaluation, or the next epoch, could get answers of older weights that no restart has asked for.
"""

import json
import re
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from rl_checkpoint import config
from rl_checkpoint.gateway import GatewayClient, GatewayError
from rl_checkpoint.gateway.settings import SCOPE_HEADER
from rl_checkpoint.trainers.reporter import call_ids_in

_CALL_ID = re.compile(rb'"call_id": ?"([\w-]+)"')
"""A reply has megabytes of log-probs, which need not be parsed twice. A quote in its text is escaped."""


class Requests:
    """Hooks into `http_utils`, slime's module. `on_stray` is told of requests that belong to no rollout."""

    def __init__(self, client: GatewayClient, http_utils: Any, on_stray: Callable[[str], None]) -> None:
        self._client, self._on_stray = client, on_stray
        self._name: str | None = None
        self._sent = 0
        self._call_ids: list[str] = []
        if (session := http_utils._http_client) is not None:  # noqa: SLF001
            session.event_hooks["request"].append(self._on_request)
            session.event_hooks["response"].append(self._on_response)
        actors = http_utils._post_actors  # noqa: SLF001
        actors[:] = [
            SimpleNamespace(do_post=SimpleNamespace(remote=partial(self._post_by, actor))) for actor in actors
        ]

    @contextmanager
    def named(self, name: str) -> Iterator[list[str]]:
        """Yields the list that gets the ids of the calls in the block, but for streamed ones."""
        before, self._sent, self._call_ids = self._recorded(), 0, []
        self._name = name
        try:
            yield self._call_ids
        finally:
            self._name = None
        if before is not None and (self._recorded() or 0) - before > self._sent:
            self._on_stray("the gateway gets requests that do not come from slime's own HTTP client")

    def label(self) -> str | None:
        """The `weight_version` that the servers have now, if one of them says."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            suppress(OSError, HTTPException, ValueError, KeyError),
            opener.open(f"{self._client.url}/model_info", timeout=config.UPSTREAM_POLL_TIMEOUT) as response,
        ):
            return str(json.load(response)["weight_version"])
        return None

    def _recorded(self) -> int | None:
        with suppress(GatewayError):
            counts = self._client.status()["counts"].get("requests", {})
            return int(counts.get("continued", 0) + counts.get("whole", 0))
        return None

    def _is_for_gateway(self, url: object) -> bool:
        given, own = urlsplit(str(url)), urlsplit(self._client.url)
        return (given.hostname, given.port or 80) == (own.hostname, own.port or 80)

    def _headers_for(self, url: object) -> dict[str, str]:
        if not self._is_for_gateway(url):
            return {}
        if self._name is None:
            self._on_stray("it generates between its rollouts")
            return {}
        self._sent += 1
        return {SCOPE_HEADER: self._name}

    async def _on_request(self, request: Any) -> None:
        if request.method == "POST":
            request.headers.update(self._headers_for(request.url))

    async def _on_response(self, response: Any) -> None:
        is_whole = response.headers.get("Content-Type", "").startswith("application/json")
        if is_whole and self._is_for_gateway(response.url):
            self._call_ids += [found.decode() for found in _CALL_ID.findall(await response.aread())]

    async def _post_by(self, actor: Any, url: str, *arguments: Any, headers: Any = None) -> Any:
        """With --use-distributed-post, Ray actors send the requests."""
        headers = {**(headers or {}), **self._headers_for(url)}
        reply = await actor.do_post.remote(url, *arguments, headers=headers)
        for one in reply if isinstance(reply, list) else [reply]:
            self._call_ids += call_ids_in(one)
        return reply
