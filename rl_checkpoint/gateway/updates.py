"""Passes a trainer's admin requests on to the servers, and counts the weight updates among them.

Admin requests are pauses, sleeps, cache resets, weight transfers and the like. `wire/admin.py` says what each
route does, and `Fleet` sends them here. A trainer posts one either to the gateway's root, which stands for
all servers, or to a server's *own address*, `/workers/ID`, which stands for that server alone.

One update makes one new policy version, but may take many requests. All requests between a pause and its
resume, or within one transfer, are one update. So are those that send the same weights to each own address.

Invariant: all tokens of one upstream generation request come from one version. Before the first request that
changes the weights, new generations are held and running ones are ended. They continue from their tokens once
the update is over.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.gateway.error_replies import error_answer
from rl_checkpoint.gateway.replica_set import Interruption, ReplicaSet
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.weights.view import BASE_MODEL
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import BROKEN, HttpReply, HttpRequest, json_object, send
from rl_checkpoint.wire.streams import Json

_REJECTED_STATUSES = (401, 403, 404, 405)
"""With these statuses, the request has not reached the server's handler. After any other failure it may
have changed weights."""


class UpdateCoordinator:
    """Forwards admin requests, and decides when a weight update begins and ends.

    Args:
        watcher: Polls the servers and publishes their states. Its tracker counts the versions.
        replicas: The live replicas, whose running requests an update ends.
        commit: Saves the gateway's state, and gives up soon if the store does not answer.
    """

    def __init__(
        self, watcher: Watcher, replicas: ReplicaSet, commit: Callable[[], Awaitable[object]]
    ) -> None:
        self._watcher = watcher
        self._tracker = watcher.tracker
        self._replicas = replicas
        self._commit = commit
        self._open_requests = 0
        self._last_answered_at = 0.0
        self._unanswered: dict[asyncio.Task[HttpReply | None], str] = {}
        """Each request that a server has not answered yet, and that server's URL."""
        self._late: set[asyncio.Task[HttpReply | None]] = set()
        self._addressed: Counter[str] = Counter()
        """How many of this update's changes each server has been sent at its own address."""
        self._applied: Counter[str] = Counter()
        """How many of those changes have succeeded on each server."""
        self._labels: dict[str, str] = {}
        """The label that this update has given each server's weights, with the newest last. A label is the
        trainer's own name for the weights, which the servers report as `weight_version`."""
        self._awaiting_label: set[str] = set()
        """The servers whose last update came without a label, so that the next label names those weights."""
        self._lock = asyncio.Lock()
        """Held while an update begins or ends."""

    @property
    def late_servers(self) -> set[str]:
        """The servers that have taken twice as long over a request as the first one that carried it out."""
        return {self._unanswered[task] for task in self._late}

    async def forward(
        self, route: admin.Route, path: str, message: HttpRequest, only: str | None
    ) -> HttpReply:
        """Sends an admin request to the servers, and records what it did to their weights.

        Args:
            route: What the request does to a server.
            path: The request's path.
            message: The request.
            only: The server to whose own address the request came. With None, all responsive servers get it.

        Returns:
            The first error among the servers' replies, or else the first reply.
        """
        tracker = self._tracker
        body = json_object(message.body) or {}
        if only is None and route.names_one_server and len(tracker.servers) > 1:
            return error_answer(
                409, f"{path} sets up or makes a transfer to one server, and the gateway has several: "
                "send it to each server's own address, /workers/ID, with the ids of GET /workers"
            )  # fmt: skip
        if only in tracker.servers and tracker.servers[only].is_stalled and only not in self._responsive():
            return error_answer(503, f"{only} is stalled")
        self._open_requests += 1
        try:
            if path not in admin.ABORTS:  # One of our probes, running beside it, could make the request fail.
                tracker.has_admin_request = True
                await asyncio.gather(self._watcher.stop_probing(), self._watcher.publish())
            if route.changes:
                await self._prepare_for_change(route, body)
            roots = [root for root in ([only] if only else self._responsive()) if root in tracker.servers]
            already_open = {root for root in roots if route.opens in tracker.servers[root].opened}
            # Marked first, since the generations that a pause aborts must not come straight back.
            if route.opens:
                tracker.set_open(roots, route.opens, is_open=True)
                await self._watcher.publish()
            answers = await self._send_to_all(roots, message)
            succeeded = {root for root, answer in answers.items() if answer and admin.has_succeeded(answer)}
            if route.opens:
                tracker.set_open(answers.keys() - succeeded - already_open, route.opens, is_open=False)
            if route.closes:
                tracker.set_open([only] if only else tracker.servers, route.closes, is_open=False)
            if path in admin.UNLOADS and succeeded:
                tracker.unloaded(str(body.get("lora_name")))
            if tracker.is_updating and not all(map(_was_rejected, answers.values())):
                self._record_change(route, body, answers, set() if route.spoils else succeeded, only)
        finally:
            self._open_requests -= 1
            self._last_answered_at = time.monotonic()
            await self.end_if_over()
        # A restarted gateway must know which servers sleep, since a generation would crash them.
        if admin.SLEEP in (route.opens, route.closes):
            await self._commit()
        replies = [answer for answer in answers.values() if answer]
        if not replies:
            return error_answer(502, "no upstream answers")
        return next((answer for answer in replies if answer.status != 200), replies[0])

    async def count_unseen_update(self) -> None:
        """Counts a new version for weights that the trainer reports, and that no server shows a sign of."""
        self._open_requests += 1
        try:
            await self._prepare_for_change(admin.UPDATE, {})
            self._tracker.updated(self._tracker.servers, is_whole=False)
        finally:
            self._open_requests -= 1
            await self.end_if_over()

    async def abandon(self) -> None:
        """Ends the update, pauses and transfers of a trainer that has restarted, and so never will."""
        for server in self._tracker.servers.values():
            server.opened = frozenset()
        for task in self._unanswered:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(config.CLOSE_TIMEOUT):
                while self._open_requests:
                    await asyncio.sleep(Clock.poll)
        self._last_answered_at = 0.0
        await self.end_if_over()

    def review(self) -> None:
        """Stops waiting for a server that was removed, or that is both late with its answer and stalled."""
        servers = self._tracker.servers
        for task, root in self._unanswered.items():
            if root not in servers or (servers[root].is_stalled and task in self._late):
                task.cancel()

    async def end_if_over(self) -> None:
        """Ends the update if no more of it is to come. It is called after each request, and on a timer."""
        tracker = self._tracker
        async with self._lock:
            if tracker.is_updating and not self._expects_more_requests():
                await self._watcher.check_all()
                if not self._open_requests:
                    self._end_update()
            if not self._open_requests:
                tracker.has_admin_request = False
            await self._watcher.publish()

    def _responsive(self) -> list[str]:
        """Returns the servers that get a request to all.

        A server that is down or stalled would hold up the others, so it is left out if there are any others.
        """
        servers = self._tracker.servers
        up = [root for root, server in servers.items() if server.is_up]
        return [root for root in up if not servers[root].is_stalled] or up or list(servers)

    async def _send_to_all(self, roots: list[str], message: HttpRequest) -> dict[str, HttpReply | None]:
        """Returns each server's reply, or None for a server that failed or was given up."""
        began = time.monotonic()
        tasks = {asyncio.create_task(self._send(root, message)): root for root in roots}
        self._unanswered |= tasks
        pending = set(tasks)
        try:
            # No timeout fits every admin request, so the first success shows how long this one should take.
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
                del self._unanswered[task]
                self._late.discard(task)
        return {root: _answer_of(task) for task, root in tasks.items()}

    async def _send(self, root: str, message: HttpRequest) -> HttpReply | None:
        try:
            return await HttpReply.read(await send(self._watcher.session, root, message))
        except BROKEN:
            await self._watcher.check(root, after_a_fault=True)
            return None

    async def _prepare_for_change(self, route: admin.Route, body: Json) -> None:
        """Begins an update unless one is running, and ends the generations whose weights will change."""
        async with self._lock:
            begins_update = not self._tracker.is_updating
            if begins_update:
                # An earlier change of a label must be seen now, or it would pass for a part of this update.
                await self._watcher.check_all()
                self._tracker.begin_update()
                await self._watcher.publish()
            is_paused = any(admin.PAUSE in server.opened for server in self._tracker.servers.values())
            if route.changes == admin.ADAPTER:
                interruption = Interruption(adapter=str(body.get("lora_name")))
            else:
                interruption = Interruption(only_waiting=route.lets_requests_end and not is_paused)
            await self._replicas.ask_all(lambda replica: replica.interrupt(interruption))
            if begins_update:
                await self._commit()

    def _record_change(
        self,
        route: admin.Route,
        body: Json,
        answers: dict[str, HttpReply | None],
        succeeded: set[str],
        only: str | None,
    ) -> None:
        """Tells the tracker what one request of an update has done to the weights."""
        tracker = self._tracker
        # After a request to one own address, the others may still get theirs, which `_end_update` checks.
        not_missed = succeeded | (tracker.servers.keys() - {only}) if only else succeeded
        has_changed = True
        if route.changes == admin.ADAPTER:
            # A load that failed everywhere changes nothing if the adapter is new, or was a duplicate.
            adapter = str(body.get("lora_name"))
            is_duplicate = all(answer and admin.was_already_loaded(answer) for answer in answers.values())
            has_changed = bool(succeeded) or (adapter in tracker.versions.adapters and not is_duplicate)
            if has_changed:
                tracker.updated(not_missed, adapter)
        elif route.changes == admin.BASE:
            tracker.updated(not_missed, BASE_MODEL, is_whole=route.is_whole)
            if route.is_whole and not route.names_one_server:
                # This request has loaded all the weights, so the earlier ones of the update no longer matter.
                tracker.forget_misses(succeeded)
                if not only:
                    self._addressed.clear()
                    self._applied.clear()
            self._awaiting_label |= answers.keys()
        elif route.closes == admin.TRANSFER:
            tracker.updated(not_missed, is_whole=False)
        elif route.changes == admin.LABEL and succeeded and not succeeded & self._awaiting_label:
            # A new label that follows no update names weights that went to the servers directly.
            tracker.updated(not_missed, is_whole=False)
        else:
            has_changed = False
        if only and has_changed:
            self._addressed[only] += 1
            self._applied.update(succeeded)
        label = body.get("new_version", body.get("weight_version"))
        if label is not None:
            for root in answers:
                self._labels.pop(root, None)
                self._labels[root] = str(label)
            self._awaiting_label -= answers.keys()

    def _expects_more_requests(self) -> bool:
        """Returns whether the running update is still incomplete."""
        servers = self._tracker.servers
        responsive = self._responsive()
        # A pause, a sleep or a transfer has begun and not ended. One on a dead server does not count.
        if self._open_requests or any(servers[root].opened for root in responsive):
            return True
        # The trainer may still be sending the update to the other servers' own addresses.
        most_applied = max(self._applied.values(), default=0)
        with_known_weights = [root for root in responsive if not servers[root].problem]
        is_recent = time.monotonic() < self._last_answered_at + config.UPDATE_SPREAD
        return is_recent and any(
            self._addressed[root] < most_applied for root in with_known_weights or responsive
        )

    def _end_update(self) -> None:
        tracker = self._tracker
        serving = {root for root in self._responsive() if not tracker.servers[root].problem}
        untouched = serving - self._addressed.keys()
        if self._addressed and untouched and not serving & self._applied.keys():
            # The update has only failed, or has only reached servers that serve nothing. So it makes no
            # version, and the untouched servers go on serving.
            tracker.call_off_update(self._addressed)
        else:
            most_applied = max(self._applied.values(), default=0)
            newest_label = next(reversed(self._labels.values()), None)
            incomplete = [root for root in tracker.servers if self._applied[root] < most_applied]
            with_other_label = [root for root, label in self._labels.items() if label != newest_label]
            tracker.end_update(incomplete + with_other_label)
        self._labels.clear()
        self._addressed.clear()
        self._applied.clear()


def _answer_of(task: asyncio.Task[HttpReply | None]) -> HttpReply | None:
    return None if task.cancelled() else task.result()


def _has_succeeded(task: asyncio.Task[HttpReply | None]) -> bool:
    answer = _answer_of(task)
    return answer is not None and admin.has_succeeded(answer)


def _was_rejected(answer: HttpReply | None) -> bool:
    return answer is not None and answer.status in _REJECTED_STATUSES
