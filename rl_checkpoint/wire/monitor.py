"""Polls one inference server for signs that it has restarted, or that its weights have changed.

The `Watcher` in `weights/` has a `Monitor` for each server, and judges its reports. Neither vLLM nor SGLang
has a process id to ask for. So the monitor keeps one connection open: while that lasts, the process is the
same. When it has broken, the monitor reads the server's start time. A *label* is the server's own name for
its weights, its `weight_version`.
"""

import asyncio
import re
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from rl_checkpoint import config
from rl_checkpoint.errors import TransientError
from rl_checkpoint.wire.client import HttpReply, ServerClient, json_object, open_session
from rl_checkpoint.wire.sglang import SERVER_INFO, ServerInfo
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json

MODELS = "/v1/models"
_WORK = {
    VLLM: (
        "/metrics",
        re.compile(rb"^vllm:(?:generation_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE),
    ),
    SGLANG: ("/v1/loads", re.compile(rb'"(?:num_used_tokens|total_prefill_uncached_tokens)": ?\d+')),
}
"""For each kind of server, its page of counters, and those that change with every step of its engine.

They change during a chunked prefill too, when no token is generated.
"""


class ModelListing(NamedTuple):
    """What `/v1/models` says. Every field is None for a server that does not have that page."""

    kind: str | None = None
    """The models' owner, which tells vLLM from SGLang."""
    base: str | None = None
    """The base model's name."""
    path: str | None = None
    """Where the base model came from."""
    context_length: int | None = None
    adapters: dict[str, str] | None = None
    """The path of each LoRA adapter, by its name."""

    @classmethod
    def of(cls, page: Json | None, model: str | None = None) -> "ModelListing":
        """Parses the page. If the server has several base models, it describes the base of `model`."""
        with suppress(AttributeError, LookupError, TypeError):
            cards = {card["id"]: card for card in (page or {})["data"]}
            bases = [card for card in cards.values() if not card.get("parent")]
            named = cards.get(model, {})
            base = cards.get(named.get("parent") or model) or bases[0]
            # The context length of an unknown kind of server counts only if it lists the model by name.
            is_known = bool(named) or base.get("owned_by") in (VLLM, SGLANG)
            length = base.get("max_model_len") if is_known else None
            adapters = {name: str(card.get("root")) for name, card in cards.items() if card.get("parent")}
            length = length if isinstance(length, int) and length > 0 else None
            return cls(base.get("owned_by"), base["id"], base.get("root"), length, adapters)
        return cls()


class PollReport(NamedTuple):
    """What a server says of itself in one poll. A field is None if the server has not said."""

    is_same_connection: bool = False
    """Whether the connection of the last report has stayed open, so that this is the same process."""
    started: str | None = None
    """A value that differs between any two starts of the server."""
    label: str | None = None
    """The server's `weight_version`."""
    path: str | None = None
    """Where its base model came from."""
    adapters: dict[str, str] | None = None
    """The path of each LoRA adapter, by its name."""
    is_complete: bool = True
    """False if the server was too busy to give its label."""
    is_locked: bool = False
    """Whether the server wants a key that we do not have, and so has said nothing."""


class Monitor:
    """Polls the server at `root` over a connection that it keeps open.

    Ask for one report at a time, every few seconds, so that the connection does not time out. Each method
    takes the `credential` to send as the Authorization header.
    """

    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self._session = session
        self._root = root
        self._watching = open_session(keepalive=config.CLIENT_KEEPALIVE)
        """A session of its own, so that every poll uses the same connection."""
        self._connection: object = None
        """The connection of the last poll, or None if the server said that it would close it."""
        self._was_close_announced = False
        self._has_failed = False
        self._started: str | None = None
        self._is_locked = False
        self._has_lora = False
        self._lacks_label_page = False
        """Whether the server's process has answered 404 for its label, as vLLM does outside development mode.
        """
        self.listing = ModelListing()

    def why_not_scored(self) -> str | None:
        """Returns why the server is not asked to score a fingerprint's probe, or None if it can be.

        With LoRA, vLLM leaves an adapter's head out of a prompt's log-probs, and on a CPU it crashes.
        """
        if self.listing.kind == VLLM:
            return (
                "vLLM is not asked to when it has LoRA" if self._has_lora or self.listing.adapters else None
            )
        return None if self.listing.kind == SGLANG else "only vLLM and SGLang can"

    async def close(self) -> None:
        """Closes the monitor's own connection."""
        await self._watching.close()

    async def report(self, credential: str, *, after_a_fault: bool = False) -> PollReport:
        """Polls the server. Raises `TransientError` if it is down.

        `after_a_fault` says that a request to it has failed, so that its health is checked too.
        """
        client = ServerClient(self._session, self._root, credential, config.UPSTREAM_POLL_TIMEOUT)
        try:
            # SGLang generates a token to answer `/health`, so a server is asked that only after a fault.
            health = await client.answer("/health") if after_a_fault or self._has_failed else None
            if health and health.status >= 500 and health.status != 501:
                raise client.failure("/health", health)
            report = await self._report(client, credential)
        except TransientError:
            self._has_failed = True
            raise
        self._has_failed = False
        return report

    async def work_done(self, credential: str) -> list[bytes] | None:
        """Returns a value that changes while the server computes for any client, or None if it gives none."""
        if self.listing.kind not in _WORK:
            return None
        path, counts = _WORK[self.listing.kind]
        with suppress(TransientError):
            return counts.findall((await self._short_timeout_client(credential).answer(path)).body) or None
        return None

    async def is_paused(self, credential: str) -> bool | None:
        """Whether the server is paused, or None if it does not answer.

        The answer needs the server's scheduler, so a server that hangs is never taken for a paused one.
        """
        client = self._short_timeout_client(credential)
        with suppress(TransientError):
            if self.listing.kind == VLLM:
                return bool((await client.page("/is_paused")).get("is_paused"))
            # SGLang is unready in a pause, but also after a failed health check. Only in a pause does its
            # scheduler still answer for the page of settings.
            is_unready = self.listing.kind == SGLANG and (await client.answer("/ready")).status == 503
            return is_unready and bool(await client.page(SERVER_INFO))
        return None

    def _short_timeout_client(self, credential: str) -> ServerClient:
        return ServerClient(self._session, self._root, credential, config.GRACE)

    async def _report(self, client: ServerClient, credential: str) -> PollReport:
        was_locked = self._is_locked
        asking = asyncio.create_task(self._weight_info(client))
        try:
            is_same = await self._list_models(credential)
            # vLLM gives its label only between two steps, which can take long. The watched connection is kept
            # busy meanwhile, or the server would close it as idle.
            while not (await asyncio.wait([asking], timeout=config.UPSTREAM_POLL_UP))[0]:
                is_same &= await self._list_models(credential)
        finally:
            asking.cancel()
        if self._is_locked:
            return PollReport(is_same, is_locked=True)
        info = asking.result()
        # The process may be another one, so its start time is read, and then its label again.
        if was_locked or self._has_failed or not is_same or self._connection is None:
            self._started = await self._start_time(client)
            self._lacks_label_page = False
            info = await self._weight_info(client)
        label = (info or {}).get("weight_version")
        path = (info or {}).get("model_path") if self.listing.kind == SGLANG else self.listing.path
        label = None if label is None else str(label)
        return PollReport(is_same, self._started, label, path, self.listing.adapters, info is not None)

    async def _list_models(self, credential: str) -> bool:
        """Reads `/v1/models` on the watched connection. Returns whether that shows the same process.

        It does if the connection is still that of the last poll, or if the server had announced that it would
        close it.
        """
        client = ServerClient(self._watching, self._root, credential, config.UPSTREAM_POLL_TIMEOUT)
        with client.failing(MODELS):
            response = await client.send(MODELS, None)
            connection = response._protocol  # noqa: SLF001  `response.connection` is None once it is read.
            answer = await HttpReply.read(response)
        if answer.status in (502, 503, 504):
            raise client.failure(MODELS, answer)
        if answer.status == 200:
            self.listing = ModelListing.of(json_object(answer.body))
        self._is_locked = answer.status == 401
        is_same = connection is self._connection or (self._was_close_announced and not self._has_failed)
        self._was_close_announced = (
            response.headers.get("Connection") == "close" or response.version == aiohttp.HttpVersion10
        )
        self._connection = None if self._was_close_announced else connection
        return is_same

    async def _weight_info(self, client: ServerClient) -> Json | None:
        """Returns the page with the server's label, {} if it has none, or None if it does not answer."""
        path = {VLLM: "/weight_info", SGLANG: "/model_info"}.get(self.listing.kind or "")
        if not path or self._lacks_label_page:
            return {}
        with suppress(TransientError):
            self._lacks_label_page = (answer := await client.answer(path)).status == 404
            return client.page_of(path, answer)
        return None

    async def _start_time(self, client: ServerClient) -> str | None:
        """Returns a value that differs between any two starts of the server, if it gives one."""
        if self.listing.kind == SGLANG:
            return ServerInfo.of(await client.page(SERVER_INFO)).started
        if self.listing.kind == VLLM:  # vLLM lacks the start time if it has several API servers.
            metrics = (await client.answer("/metrics")).body
            self._has_lora = b"vllm:lora_requests_info" in metrics
            if found := re.search(rb"^process_start_time_seconds (\S+)", metrics, re.MULTILINE):
                return found[1].decode(errors="replace")
        return None
