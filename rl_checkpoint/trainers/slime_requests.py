"""Hooks into slime's HTTP client, to mark its requests to the gateway and to read their call ids.

The gateway adds the id of each stored call to its reply, and slime itself drops that field.

Invariant: each request carries the name of its rollout or evaluation in the scope header. The scope is a part
of the key by which the gateway finds a stored call, so a call goes only to the rollout that first asked for
it. Otherwise a later evaluation, or the next epoch, could get answers of older weights even without a
restart.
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
"""Finds call ids in a reply without parsing it, since it has megabytes of log-probs.

Generated text cannot match, because the quotes in it are escaped.
"""


class SlimeRequestHooks:
    """Installs the hooks in `http_utils`, which is slime's module.

    `on_stray` is called with a reason when a request to the gateway belongs to no rollout, or has bypassed
    the hooks.
    """

    def __init__(self, client: GatewayClient, http_utils: Any, on_stray: Callable[[str], None]) -> None:
        self._client = client
        self._on_stray = on_stray
        self._name: str | None = None
        self._sent = 0
        self._call_ids: list[str] = []
        if (session := http_utils._http_client) is not None:  # noqa: SLF001
            session.event_hooks["request"].append(self._on_request)
            session.event_hooks["response"].append(self._on_response)
        actors = http_utils._post_actors  # noqa: SLF001
        actors[:] = [
            SimpleNamespace(do_post=SimpleNamespace(remote=partial(self._post_through_actor, actor)))
            for actor in actors
        ]

    @contextmanager
    def named(self, name: str) -> Iterator[list[str]]:
        """Gives the requests in the block the scope `name`.

        It yields a list that collects their call ids, except those of streamed replies.
        """
        before = self._gateway_request_count()
        self._sent = 0
        self._call_ids = []
        self._name = name
        try:
            yield self._call_ids
        finally:
            self._name = None
        if before is not None and (self._gateway_request_count() or 0) - before > self._sent:
            self._on_stray("the gateway gets requests that do not come from slime's own HTTP client")

    def label(self) -> str | None:
        """Returns the `weight_version` that the servers have now, or None if none of them says."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            suppress(OSError, HTTPException, ValueError, KeyError),
            opener.open(f"{self._client.url}/model_info", timeout=config.UPSTREAM_POLL_TIMEOUT) as response,
        ):
            return str(json.load(response)["weight_version"])
        return None

    def _gateway_request_count(self) -> int | None:
        """Returns how many requests the gateway has recorded from any client, or None if it is down."""
        with suppress(GatewayError):
            counts = self._client.status()["counts"].get("requests", {})
            return int(counts.get("continued", 0) + counts.get("whole", 0))
        return None

    def _is_for_gateway(self, url: object) -> bool:
        given = urlsplit(str(url))
        gateway = urlsplit(self._client.url)
        return (given.hostname, given.port or 80) == (gateway.hostname, gateway.port or 80)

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
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        if is_json and self._is_for_gateway(response.url):
            self._call_ids += [found.decode() for found in _CALL_ID.findall(await response.aread())]

    async def _post_through_actor(self, actor: Any, url: str, *arguments: Any, headers: Any = None) -> Any:
        """Sends a request through one of the Ray actors that slime uses with --use-distributed-post."""
        headers = {**(headers or {}), **self._headers_for(url)}
        reply = await actor.do_post.remote(url, *arguments, headers=headers)
        for item in reply if isinstance(reply, list) else [reply]:
            self._call_ids += call_ids_in(item)
        return reply
