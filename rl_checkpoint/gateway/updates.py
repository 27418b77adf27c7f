"""Passes admin requests on to the upstreams, and counts the weight updates among them.

Invariant: all tokens of one upstream request come from one version. Before the first call that changes the
weights, new requests are held and running ones are ended. They go on from their prefixes afterwards.
Calls between a pause and its resume, or within one transfer, are one update.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rl_checkpoint.gateway.answers import Answer, Json, Message, json_object
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.upstreams import BROKEN, send
from rl_checkpoint.gateway.weights import Weights

BASE, ADAPTER = "base", "adapter"


class Route(NamedTuple):
    """What an admin route does."""

    changes: str | None = None
    opens: str | None = None
    closes: str | None = None
    names_one_server: bool = False
    lets_requests_end: bool = False
    """Unless it is paused, SGLang ends its running requests under the old weights first."""


_TRANSFER = Route(names_one_server=True)
_SGLANG_TRANSFER = Route(BASE, names_one_server=True, lets_requests_end=True)
ABORTS = {"/abort_request": "rid", "/abort_requests": "request_ids"}
"""The routes that abort requests, and their field that names which."""
ROUTES = {
    "/pause": Route(opens="pause"),
    "/resume": Route(closes="pause"),
    "/collective_rpc": Route(BASE),
    "/v1/load_lora_adapter": Route(ADAPTER),
    "/init_weight_transfer_engine": _TRANSFER,
    "/start_weight_update": Route(BASE, opens="transfer", names_one_server=True),
    "/update_weights": Route(BASE, names_one_server=True),
    "/finish_weight_update": Route(closes="transfer", names_one_server=True),
    "/pause_generation": Route(opens="pause"),
    "/continue_generation": Route(closes="pause"),
    "/update_weights_from_disk": Route(BASE, lets_requests_end=True),
    "/load_lora_adapter": Route(ADAPTER),
    "/load_lora_adapter_from_tensors": Route(ADAPTER, names_one_server=True),
    "/init_weights_update_group": _TRANSFER,
    "/begin_weight_update": _SGLANG_TRANSFER._replace(opens="transfer"),
    "/end_weight_update": Route(closes="transfer", names_one_server=True),
    "/plugin_weight_update": _SGLANG_TRANSFER,
    **{f"/update_weights_from_{way}": _SGLANG_TRANSFER for way in ("distributed", "tensor", "ipc")},
    **dict.fromkeys(("/v1/unload_lora_adapter", "/unload_lora_adapter", "/update_weight_version"), Route()),
    **dict.fromkeys(("/reset_prefix_cache", "/flush_cache", "/sleep", "/wake_up", *ABORTS), Route()),
    **dict.fromkeys(("/release_memory_occupation", "/resume_memory_occupation"), Route()),
}


class Interruption(NamedTuple):
    """Which running requests to end: all, or those of one adapter, or those that have no token yet."""

    adapter: str | None = None
    only_waiting: bool = False


@dataclasses.dataclass
class _Update:
    """An update that is under way."""

    before: Weights
    failures: dict[str, int]
    missed: set[str] = dataclasses.field(default_factory=set)
    has_changed: bool = False
    is_whole: bool = False
    """Whether it replaces all that earlier updates have changed."""


class Updates:
    """`commit` saves the gateway's state, and gives up soon if the store does not answer."""

    def __init__(
        self,
        fleet: Fleet,
        keep_versions: int,
        interrupt: Callable[[Interruption], Awaitable[None]],
        commit: Callable[[], Awaitable[object]],
    ) -> None:
        self._fleet, self._keep, self._interrupt, self._commit = fleet, keep_versions, interrupt, commit
        self._open: set[str] = set()
        self._running = 0
        self._update: _Update | None = None
        self._turn = asyncio.Lock()

    async def forward(self, path: str, message: Message) -> Answer:
        """Sends a request to every upstream that is up. It answers with the first error, if there is one."""
        fleet, route, body = self._fleet, ROUTES[path], json_object(message.body) or {}
        if route.names_one_server and len(fleet.roots) > 1:
            return Answer.error(
                409, f"{path} sets up or makes a transfer to one server, and the gateway has several: "
                "update the weights by path, or run a gateway for each server"
            )  # fmt: skip
        self._running += 1
        try:
            if route.changes:
                await self._begin(route, body)
            roots = [root for root in fleet.roots if root not in fleet.down] or fleet.roots
            answers = dict(
                zip(roots, await asyncio.gather(*(self._send(r, message) for r in roots)), strict=True)
            )
            self._note(path, route, body, answers)
        finally:
            self._running -= 1
            await self._end_if_over()
        given = [answer for answer in answers.values() if answer] or [
            Answer.error(502, "no upstream answers")
        ]
        return next((answer for answer in given if answer.status != 200), given[0])

    async def abandon(self) -> None:
        """The trainer has restarted, so it will not close what it had opened."""
        self._open.clear()
        await self._end_if_over()

    async def _send(self, root: str, message: Message) -> Answer | None:
        try:
            return await Answer.read(await send(self._fleet.session, root, message))
        except BROKEN:
            await self._fleet.check(root, True)
            return None

    async def _begin(self, route: Route, body: Json) -> None:
        fleet = self._fleet
        async with self._turn:
            if is_first := self._update is None:
                self._update = _Update(fleet.weights, dict(fleet.failures))
                fleet.weights, fleet.is_updating = fleet.weights.updated(self._keep), True
                await fleet.publish()
            if route.changes == ADAPTER:
                await self._interrupt(Interruption(adapter=str(body.get("lora_name"))))
            else:
                await self._interrupt(
                    Interruption(None, route.lets_requests_end and "pause" not in self._open)
                )
            if is_first:
                await self._commit()

    def _note(self, path: str, route: Route, body: Json, answers: dict[str, Answer | None]) -> None:
        fleet, update = self._fleet, self._update
        took = {root for root, answer in answers.items() if answer and answer.status == 200}
        if route.closes:
            self._open.discard(route.closes)
        if not took and all(answer and answer.status < 500 for answer in answers.values()):
            return  # Every upstream has refused it, so nothing has changed.
        if route.opens and took:
            self._open.add(route.opens)
        weights, name = fleet.weights, str(body.get("lora_name"))
        if update and (route.changes or route.closes == "transfer"):
            update.has_changed = True
            update.missed |= set(fleet.roots) - took
        if update and route.changes == ADAPTER:
            weights = dataclasses.replace(weights, adapters=weights.adapters | {name: weights.version})
            update.is_whole |= not weights.base_version
        elif update and route.changes:
            weights = dataclasses.replace(weights, base_version=weights.version)
            # Any method may change the weights, but only this one is known to replace them.
            update.is_whole |= path != "/collective_rpc" or body.get("method") == "reload_weights"
        elif path.endswith("/unload_lora_adapter"):
            weights = dataclasses.replace(
                weights, adapters={k: v for k, v in weights.adapters.items() if k != name}
            )
        if (label := body.get("new_version", body.get("weight_version"))) is not None:
            weights = dataclasses.replace(weights, label=str(label))
        fleet.weights = weights

    async def _end_if_over(self) -> None:
        fleet = self._fleet
        async with self._turn:
            if (update := self._update) and not self._open and not self._running:
                self._update, fleet.is_updating = None, False
                if not update.has_changed:
                    fleet.weights = dataclasses.replace(
                        update.before.renumbered(fleet.weights.version), saved=fleet.weights.saved
                    )
                for root in fleet.roots:
                    if root in update.missed:
                        fleet.doubt(root)
                    elif update.is_whole and fleet.failures[root] == update.failures[root]:
                        fleet.unconfirmed.discard(root)
            await fleet.publish()
