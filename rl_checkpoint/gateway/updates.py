"""Passes admin requests on to the upstreams, and tells the tracker of the weight updates among them.

Invariant: all tokens of one upstream request come from one version. Before the first call that changes the
weights, new requests are held and running ones are ended. They go on from their prefixes afterwards.
Calls between a pause and its resume, or within one transfer, are one update. So are the calls by which a
trainer sends the same update to each server's own address.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.gateway.answers import error_answer
from rl_checkpoint.gateway.members import Interruption, Members
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.weights.view import BASE_MODEL
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, Answer, Message, json_object, send
from rl_checkpoint.wire.streams import Json

_NEVER_RAN = (401, 403, 404, 405)
"""The request has not reached the server's handler. After any other failure, it may have changed weights."""


class Updates:
    """`commit` saves the gateway's state, and gives up soon if the store does not answer."""

    def __init__(self, watcher: Watcher, members: Members, commit: Callable[[], Awaitable[object]]) -> None:
        self._watcher = watcher
        self._tracker = watcher.tracker
        self._members = members
        self._commit = commit
        self._running = 0
        self._sends: dict[asyncio.Task[Answer | None], str] = {}
        """Each request that an upstream has not answered yet, and that upstream."""
        self._late: set[asyncio.Task[Answer | None]] = set()
        self._sent: Counter[str] = Counter()
        """How many of this update's requests each upstream has had at its own address."""
        self._taken: Counter[str] = Counter()
        """How many of those have succeeded."""
        self._labels: dict[str, str] = {}
        """The label that those have given each upstream, with the newest last."""
        self._last_answered = 0.0
        self._awaits_label: set[str] = set()
        """The upstreams whose last update gave the weights no label, so that the next label is theirs."""
        self._turn = asyncio.Lock()

    @property
    def late(self) -> set[str]:
        """The upstreams that have taken twice as long over a request as the first one that carried it out."""
        return {self._sends[task] for task in self._late}

    async def forward(self, route: admin.Route, path: str, message: Message, only: str | None) -> Answer:
        """Sends a request to every upstream that responds, or to one. It answers with the first error."""
        tracker, body = self._tracker, json_object(message.body) or {}
        if only is None and route.names_one_server and len(tracker.servers) > 1:
            return error_answer(
                409, f"{path} sets up or makes a transfer to one server, and the gateway has several: "
                "send it to each server's own address, /workers/ID, with the ids of GET /workers"
            )  # fmt: skip
        if only in tracker.servers and tracker.servers[only].is_stalled and only not in self._responsive():
            return error_answer(503, f"{only} is stalled")
        self._running += 1
        try:
            if path not in admin.ABORTS:
                tracker.is_administered = True
                await asyncio.gather(self._watcher.stop_probing(), self._watcher.publish())
            if route.changes:
                await self._begin(route, body)
            roots = [root for root in ([only] if only else self._responsive()) if root in tracker.servers]
            was_open = {root for root in roots if route.opens in tracker.servers[root].opened}
            if route.opens:  # The requests that a pause aborts must not come straight back.
                tracker.set_open(roots, route.opens, is_open=True)
                await self._watcher.publish()
            answers = await self._send_to(roots, message)
            took = {root for root, answer in answers.items() if answer and admin.has_succeeded(answer)}
            if route.opens:
                tracker.set_open(answers.keys() - took - was_open, route.opens, is_open=False)
            if route.closes:
                tracker.set_open([only] if only else tracker.servers, route.closes, is_open=False)
            if path in admin.UNLOADS and took:
                tracker.unloaded(str(body.get("lora_name")))
            if tracker.is_updating and not all(map(_has_not_run, answers.values())):
                self._note(route, body, answers, set() if route.spoils else took, only)
        finally:
            self._running -= 1
            self._last_answered = time.monotonic()
            await self.end_if_over()
        if admin.SLEEP in (route.opens, route.closes):  # After our restart, a request could crash a sleeper.
            await self._commit()
        given = [answer for answer in answers.values() if answer] or [
            error_answer(502, "no upstream answers")
        ]
        return next((answer for answer in given if answer.status != 200), given[0])

    async def count_unseen(self) -> None:
        """The trainer says that the weights are new, and the servers have shown no sign of it."""
        self._running += 1
        try:
            await self._begin(admin.UPDATE, {})
            self._tracker.updated(self._tracker.servers, is_whole=False)
        finally:
            self._running -= 1
            await self.end_if_over()

    async def abandon(self) -> None:
        """The trainer has restarted, so it will not close what it had opened."""
        for server in self._tracker.servers.values():
            server.opened = frozenset()
        for task in self._sends:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(config.CLOSE_TIMEOUT):
                while self._running:
                    await asyncio.sleep(Clock.poll)
        self._last_answered = 0.0
        await self.end_if_over()

    def review(self) -> None:
        """Gives up on an upstream that was removed, or that has stalled over what the others have done."""
        servers = self._tracker.servers
        for task, root in self._sends.items():
            if root not in servers or (servers[root].is_stalled and task in self._late):
                task.cancel()

    def _responsive(self) -> list[str]:
        """A server that is down or stalled would hold up the others, so it is left out if there are any."""
        servers = self._tracker.servers
        up = [root for root, server in servers.items() if server.is_up]
        return [root for root in up if not servers[root].is_stalled] or up or list(servers)

    async def _send_to(self, roots: list[str], message: Message) -> dict[str, Answer | None]:
        began = time.monotonic()
        tasks = {asyncio.create_task(self._send(root, message)): root for root in roots}
        self._sends |= tasks
        pending = set(tasks)
        try:
            while pending and not any(map(_has_succeeded, tasks.keys() - pending)):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if pending:
                _, pending = await asyncio.wait(pending, timeout=time.monotonic() - began)
            if pending:
                self._late |= pending
                self.review()
                await asyncio.wait(pending)
        finally:
            for task in tasks:
                task.cancel()
                del self._sends[task]
                self._late.discard(task)
        return {root: _answer_of(task) for task, root in tasks.items()}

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
            is_paused = any(admin.PAUSE in server.opened for server in self._tracker.servers.values())
            if route.changes == admin.ADAPTER:
                which = Interruption(adapter=str(body.get("lora_name")))
            else:
                which = Interruption(only_waiting=route.lets_requests_end and not is_paused)
            await self._members.ask_all(lambda replica: replica.interrupt(which))
            if is_first:
                await self._commit()

    def _note(
        self,
        route: admin.Route,
        body: Json,
        answers: dict[str, Answer | None],
        took: set[str],
        only: str | None,
    ) -> None:
        tracker, adapter = self._tracker, str(body.get("lora_name"))
        # Whether the others get the same at their own addresses is judged at the update's end.
        not_missed = took | (tracker.servers.keys() - {only}) if only else took
        if route.changes == admin.ADAPTER:
            # If none took it, a new adapter changes nothing. Nor does one that all say is already loaded.
            is_loaded = all(answer and admin.was_already_loaded(answer) for answer in answers.values())
            if has_changed := bool(took) or (adapter in tracker.versions.adapters and not is_loaded):
                tracker.updated(not_missed, adapter)
        elif has_changed := route.changes == admin.BASE:
            tracker.updated(not_missed, BASE_MODEL, is_whole=route.is_whole)
            if route.is_whole and not route.names_one_server:
                tracker.forget_misses(took)
                if not only:
                    self._sent.clear()
                    self._taken.clear()
            self._awaits_label |= answers.keys()
        elif has_changed := route.closes == admin.TRANSFER:
            tracker.updated(not_missed, is_whole=False)
        elif has_changed := route.changes == admin.LABEL and bool(took) and not took & self._awaits_label:
            tracker.updated(not_missed, is_whole=False)  # The weights themselves went around us.
        if only and has_changed:
            self._sent[only] += 1
            self._taken.update(took)
        if (label := body.get("new_version", body.get("weight_version"))) is not None:
            for root in answers:
                self._labels.pop(root, None)
                self._labels[root] = str(label)
            self._awaits_label -= answers.keys()

    def _is_open(self) -> bool:
        """Whether a pause, a sleep or a transfer has begun and not ended. It ends with its server, too."""
        return any(self._tracker.servers[root].opened for root in self._responsive())

    def _is_on_its_way(self) -> bool:
        """Whether the trainer may still be sending this update to the other servers' own addresses."""
        responsive, most = self._responsive(), max(self._taken.values(), default=0)
        known = [root for root in responsive if not self._tracker.servers[root].problem]
        is_recent = time.monotonic() < self._last_answered + config.UPDATE_SPREAD
        return is_recent and any(self._sent[root] < most for root in known or responsive)

    async def end_if_over(self) -> None:
        """Call it after each request, and every so often."""
        tracker = self._tracker
        async with self._turn:
            if tracker.is_updating and not (self._running or self._is_open() or self._is_on_its_way()):
                await self._watcher.check_all()
                if not self._running:
                    self._end()
            tracker.is_administered &= self._running > 0
            await self._watcher.publish()

    def _end(self) -> None:
        tracker, most = self._tracker, max(self._taken.values(), default=0)
        known = {root for root in self._responsive() if not tracker.servers[root].problem}
        if self._sent and known - self._sent.keys() and not known & self._taken.keys():
            # It has only failed, or has only reached servers that serve nothing. The others are as they were.
            tracker.call_off_update(self._sent)
        else:
            newest = next(reversed(self._labels.values()), None)
            behind = [root for root in tracker.servers if self._taken[root] < most]
            tracker.end_update(behind + [root for root, label in self._labels.items() if label != newest])
        self._labels.clear()
        self._sent.clear()
        self._taken.clear()


def _answer_of(task: asyncio.Task[Answer | None]) -> Answer | None:
    return None if task.cancelled() else task.result()


def _has_succeeded(task: asyncio.Task[Answer | None]) -> bool:
    return (answer := _answer_of(task)) is not None and admin.has_succeeded(answer)


def _has_not_run(answer: Answer | None) -> bool:
    return answer is not None and answer.status in _NEVER_RAN
