"""Passes admin requests on to the upstreams, and tells the tracker of the weight updates among them.

Invariant: all tokens of one upstream request come from one version. Before the first call that changes the
weights, new requests are held and running ones are ended. They go on from their prefixes afterwards.
Calls between a pause and its resume, or within one transfer, are one update.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rl_checkpoint.gateway.answers import error_answer
from rl_checkpoint.weights.view import BASE_MODEL
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, Answer, Message, json_object, send
from rl_checkpoint.wire.streams import Json

_NEVER_RAN = (401, 403, 404, 405)
"""The request has not reached the server's handler. After any other failure, it may have changed weights."""


class Interruption(NamedTuple):
    """Which running requests to end: all, or those of one adapter, or those that have no token yet."""

    adapter: str | None = None
    only_waiting: bool = False


class Updates:
    """`commit` saves the gateway's state, and gives up soon if the store does not answer."""

    def __init__(
        self,
        watcher: Watcher,
        interrupt: Callable[[Interruption], Awaitable[None]],
        commit: Callable[[], Awaitable[object]],
    ) -> None:
        self._watcher = watcher
        self._tracker = watcher.tracker
        self._interrupt = interrupt
        self._commit = commit
        self._open: set[str] = set()
        """The pauses, sleeps and transfers that have begun and not ended."""
        self._restarts: dict[str, int] = {}
        """How often each server had restarted when the last of them began."""
        self._abandoning: asyncio.Task[None] | None = None
        self._running = 0
        self._awaits_label = False
        """Whether the last update gave its weights no label, so that the next label is theirs."""
        self._turn = asyncio.Lock()

    async def forward(self, path: str, message: Message) -> Answer:
        """Sends a request to every upstream that is up. It answers with the first error, if there is one."""
        servers, route, body = self._tracker.servers, admin.ROUTES[path], json_object(message.body) or {}
        if route.names_one_server and len(servers) > 1:
            return error_answer(
                409, f"{path} sets up or makes a transfer to one server, and the gateway has several: "
                "update the weights by path, or run a gateway for each server"
            )  # fmt: skip
        self._running += 1
        try:
            if path not in admin.ABORTS:
                self._tracker.is_paused = True
                await asyncio.gather(self._watcher.stop_probing(), self._watcher.publish())
            if route.changes:
                await self._begin(route, body)
            roots = [root for root, server in servers.items() if server.is_up] or list(servers)
            answers = await asyncio.gather(*(self._send(root, message) for root in roots))
            self._note(path, route, body, dict(zip(roots, answers, strict=True)))
        finally:
            self._running -= 1
            await self._end_if_over()
        given = [answer for answer in answers if answer] or [error_answer(502, "no upstream answers")]
        return next((answer for answer in given if answer.status != 200), given[0])

    async def count_unseen(self) -> None:
        """The trainer says that the weights are new, and the servers have shown no sign of it."""
        self._running += 1
        try:
            await self._begin(admin.Route(admin.BASE), {})
            self._tracker.updated(self._tracker.servers, is_whole=False)
        finally:
            self._running -= 1
            await self._end_if_over()

    async def abandon(self) -> None:
        """The trainer has restarted, so it will not close what it had opened."""
        self._open.clear()
        await self._end_if_over()

    def review(self) -> None:
        """A pause, a sleep or a transfer ends with the processes that were in it."""
        servers = self._tracker.servers
        if self._open and all(servers[root].restarts > count for root, count in self._restarts.items()):
            self._open.clear()
            self._abandoning = asyncio.create_task(self._end_if_over())

    async def _send(self, root: str, message: Message) -> Answer | None:
        try:
            return await Answer.read(await send(self._watcher.session, root, message))
        except BROKEN:
            await self._watcher.check(root, after_a_fault=True)
            return None

    async def _begin(self, route: admin.Route, body: Json) -> None:
        async with self._turn:
            if is_first := not self._tracker.is_updating:
                await self._watcher.check_all()  # After this, a new label would pass for this update's.
                self._tracker.begin_update()
                await self._watcher.publish()
            if route.changes == admin.ADAPTER:
                await self._interrupt(Interruption(adapter=str(body.get("lora_name"))))
            else:
                only_waiting = route.lets_requests_end and admin.PAUSE not in self._open
                await self._interrupt(Interruption(only_waiting=only_waiting))
            if is_first:
                await self._commit()

    def _note(self, path: str, route: admin.Route, body: Json, answers: dict[str, Answer | None]) -> None:
        tracker, adapter = self._tracker, str(body.get("lora_name"))
        took = {root for root, answer in answers.items() if answer and admin.has_succeeded(answer)}
        self._open.discard(route.closes or "")
        if route.opens and took:
            self._open.add(route.opens)
            self._restarts = {root: tracker.servers[root].restarts for root in took}
        if path in admin.UNLOADS and took:
            tracker.unloaded(adapter)
        if not tracker.is_updating or all(
            answer and answer.status in _NEVER_RAN for answer in answers.values()
        ):
            return
        if route.changes == admin.ADAPTER:
            # If none took it, a new adapter changes nothing. Nor does one that all say is already loaded.
            is_loaded = all(answer and admin.was_already_loaded(answer) for answer in answers.values())
            if took or (adapter in tracker.versions.adapters and not is_loaded):
                tracker.updated(took, adapter)
        elif route.changes == admin.BASE:
            # Any method may change the weights, but only this one is known to replace them.
            is_whole = path != "/collective_rpc" or body.get("method") == "reload_weights"
            tracker.updated(took, BASE_MODEL, is_whole=is_whole)
            tracker.forget_misses(took if is_whole and not route.names_one_server else ())
            self._awaits_label = True
        elif route.closes == admin.TRANSFER:
            tracker.updated(took, is_whole=False)
        elif route.changes == admin.LABEL and took and not self._awaits_label:
            tracker.updated(took, is_whole=False)  # The weights themselves went around us.
        if body.get("new_version", body.get("weight_version")) is not None:
            self._awaits_label = False

    async def _end_if_over(self) -> None:
        async with self._turn:
            if self._tracker.is_updating and not self._open and not self._running:
                await self._watcher.check_all()
                if not self._running:
                    self._tracker.end_update()
            self._tracker.is_paused = bool(self._open or (self._running and self._tracker.is_paused))
            await self._watcher.publish()
