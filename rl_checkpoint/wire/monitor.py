"""Asks a server which process it is, and what it calls its weights."""

import asyncio
import re
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from rl_checkpoint import config
from rl_checkpoint.errors import TransientError
from rl_checkpoint.wire.client import Answer, Client, json_object, open_session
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
"""Each server's page of counts, and those of them that change with every step, a part of a prefill too."""


class Listing(NamedTuple):
    """What `/v1/models` says. All of it is None on a server that does not have that page."""

    kind: str | None = None
    """The models' owner, which tells vLLM from SGLang."""
    base: str | None = None
    path: str | None = None
    """Where the base model came from."""
    context_length: int | None = None
    adapters: dict[str, str] | None = None
    """The path of each LoRA adapter, by its name."""

    @classmethod
    def of(cls, page: Json | None, model: str | None = None) -> "Listing":
        """Where the server has several base models, it describes that of `model`."""
        with suppress(AttributeError, LookupError, TypeError):
            cards = {card["id"]: card for card in (page or {})["data"]}
            bases = [card for card in cards.values() if not card.get("parent")]
            named = cards.get(model, {})
            base = cards.get(named.get("parent") or model) or bases[0]
            is_known = bool(named) or base.get("owned_by") in (VLLM, SGLANG)
            length = base.get("max_model_len") if is_known else None
            adapters = {name: str(card.get("root")) for name, card in cards.items() if card.get("parent")}
            length = length if isinstance(length, int) and length > 0 else None
            return cls(base.get("owned_by"), base["id"], base.get("root"), length, adapters)
        return cls()


class Report(NamedTuple):
    """What a server says of itself. A field is None if the server has not said."""

    is_same_connection: bool = False
    """Whether the connection of the last report has stayed open, so that this is the same process."""
    started: str | None = None
    """A value that differs between any two starts."""
    label: str | None = None
    """The `weight_version`."""
    path: str | None = None
    adapters: dict[str, str] | None = None
    is_complete: bool = True
    """It is false if the server was too busy to give its label."""
    is_locked: bool = False
    """Whether the server wants a key that we do not have, and so has said nothing."""


class Monitor:
    """Keeps one connection to the server at `root` open. Ask for one report at a time, every few seconds."""

    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self._session = session
        self._root = root
        self._watching = open_session(keepalive=config.CLIENT_KEEPALIVE)
        self._connection: object = None
        """That of the last report. It is None if the server said that it would close it."""
        self._was_closed_in_order = False
        self._has_failed = False
        self._started: str | None = None
        self._is_locked = False
        self._has_lora = False
        self._lacks_label_page = False
        """Whether this process has answered 404 for it, as a vLLM outside development mode does."""
        self.listing = Listing()

    def why_not_scored(self) -> str | None:
        """With LoRA, vLLM leaves an adapter's head out of a prompt's log-probs, and on a CPU it crashes."""
        if self.listing.kind == VLLM:
            return (
                "vLLM is not asked to when it has LoRA" if self._has_lora or self.listing.adapters else None
            )
        return None if self.listing.kind == SGLANG else "only vLLM and SGLang can"

    async def close(self) -> None:
        await self._watching.close()

    async def report(self, credential: str, *, after_a_fault: bool = False) -> Report:
        """Raises `TransientError` if the server is down."""
        client = Client(self._session, self._root, credential, config.UPSTREAM_POLL_TIMEOUT)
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
        """A value that changes while the server computes for anybody, or None if it gives none."""
        if self.listing.kind not in _WORK:
            return None
        path, counts = _WORK[self.listing.kind]
        with suppress(TransientError):
            return counts.findall((await self._hurried(credential).answer(path)).body) or None
        return None

    async def is_paused(self, credential: str) -> bool | None:
        """None if the server does not say. Its scheduler answers, so one that hangs never says yes."""
        client = self._hurried(credential)
        with suppress(TransientError):
            if self.listing.kind == VLLM:
                return bool((await client.page("/is_paused")).get("is_paused"))
            # SGLang is not ready in a pause, nor after a health check that it has failed.
            is_unready = self.listing.kind == SGLANG and (await client.answer("/ready")).status == 503
            return is_unready and bool(await client.page(SERVER_INFO))
        return None

    def _hurried(self, credential: str) -> Client:
        return Client(self._session, self._root, credential, config.GRACE)

    async def _report(self, client: Client, credential: str) -> Report:
        was_locked = self._is_locked
        asking = asyncio.create_task(self._weight_info(client))
        try:
            is_same = await self._list_models(credential)
            # vLLM gives its label between two steps. The connection would be closed if it sat idle that long.
            while not (await asyncio.wait([asking], timeout=config.UPSTREAM_POLL_UP))[0]:
                is_same &= await self._list_models(credential)
        finally:
            asking.cancel()
        if self._is_locked:
            return Report(is_same, is_locked=True)
        info = asking.result()
        if was_locked or self._has_failed or not is_same or self._connection is None:
            self._started, self._lacks_label_page = await self._start(client), False
            info = await self._weight_info(client)
        label = (info or {}).get("weight_version")
        path = (info or {}).get("model_path") if self.listing.kind == SGLANG else self.listing.path
        label = None if label is None else str(label)
        return Report(is_same, self._started, label, path, self.listing.adapters, info is not None)

    async def _list_models(self, credential: str) -> bool:
        """Returns whether nothing but the server's own word has ended the connection since the last time."""
        client = Client(self._watching, self._root, credential, config.UPSTREAM_POLL_TIMEOUT)
        with client.failing(MODELS):
            response = await client.send(MODELS, None)
            connection = response._protocol  # noqa: SLF001  `response.connection` is None once it is read.
            answer = await Answer.read(response)
        if answer.status in (502, 503, 504):
            raise client.failure(MODELS, answer)
        if answer.status == 200:
            self.listing = Listing.of(json_object(answer.body))
        self._is_locked = answer.status == 401
        is_same = connection is self._connection or (self._was_closed_in_order and not self._has_failed)
        self._was_closed_in_order = (
            response.headers.get("Connection") == "close" or response.version == aiohttp.HttpVersion10
        )
        self._connection = None if self._was_closed_in_order else connection
        return is_same

    async def _weight_info(self, client: Client) -> Json | None:
        """None if the server does not answer."""
        path = {VLLM: "/weight_info", SGLANG: "/model_info"}.get(self.listing.kind or "")
        if not path or self._lacks_label_page:
            return {}
        with suppress(TransientError):
            self._lacks_label_page = (answer := await client.answer(path)).status == 404
            return client.page_of(path, answer)
        return None

    async def _start(self, client: Client) -> str | None:
        if self.listing.kind == SGLANG:
            return ServerInfo.of(await client.page(SERVER_INFO)).started
        if self.listing.kind == VLLM:  # It lacks this metric if it has several API servers.
            metrics = (await client.answer("/metrics")).body
            self._has_lora = b"vllm:lora_requests_info" in metrics
            if found := re.search(rb"^process_start_time_seconds (\S+)", metrics, re.MULTILINE):
                return found[1].decode(errors="replace")
        return None
