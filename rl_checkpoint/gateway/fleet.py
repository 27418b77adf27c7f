"""The control's side of the upstreams: which there are, what state each is in, and what operators ask."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from yarl import URL

from rl_checkpoint import config
from rl_checkpoint.errors import TransientError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.answers import ERROR_TYPE, refusal
from rl_checkpoint.gateway.members import Members
from rl_checkpoint.gateway.settings import CONTROL, MAX_UPSTREAMS, TRAFFIC_LOG, Settings, worker_id
from rl_checkpoint.gateway.stalls import Watchdog
from rl_checkpoint.gateway.suspects import Quarantine, Trial
from rl_checkpoint.gateway.updates import Updates
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.versions import Versions
from rl_checkpoint.weights.view import View
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import Answer, Client, Message, json_object
from rl_checkpoint.wire.streams import Json

log = logging.getLogger(TRAFFIC_LOG)


class Fleet:
    """Load its `tracker`, `start` it, and `run` it. The replicas call the methods from `check` on.

    `announce` hands each new view to the replicas, and `commit` saves the gateway's state.
    """

    def __init__(
        self,
        settings: Settings,
        members: Members,
        announce: Callable[[View], Awaitable[None]],
        commit: Callable[[], Awaitable[object]],
    ) -> None:
        self._members = members
        self._commit = commit
        self.tracker = Tracker(settings.upstreams, Versions(), keep=settings.keep_versions)
        self.watcher = Watcher(self.tracker, announce)
        self.updates = Updates(self.watcher, members, commit)
        self.quarantine = Quarantine()
        self._watchdog = Watchdog(self.watcher, settings.stall_seconds)
        self._deadly: Counter[str] = Counter()

    async def start(self) -> None:
        await self.watcher.start()
        await self.forget_departed(with_restarted=True)

    async def forget_departed(self, *, with_restarted: bool = False) -> None:
        """Servers that have joined by themselves do so again when they restart, perhaps at other addresses.

        So those of an earlier start of the job are let go. Their addresses may be another job's by now.
        """
        for root, server in list(self.tracker.servers.items()):
            if server.has_joined and (not server.is_up or (with_restarted and server.restarts)):
                log.warning("%s has gone or restarted since it joined, and is forgotten", root)
                await self.watcher.remove(root)

    async def run(self) -> None:
        """Looks for stalls, and ends an update that the trainer has left unfinished."""

        async def end_updates() -> None:
            while True:
                await asyncio.sleep(config.UPSTREAM_POLL_DOWN)
                if self.tracker.is_updating:
                    await self.updates.end_if_over()

        async def find_stalls() -> None:
            while True:
                await asyncio.sleep(self._watchdog.interval)
                await self._watchdog.tick(
                    await self._members.activity(), self.updates.late | self.watcher.overdue.keys()
                )

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(end_updates())
            tasks.create_task(find_stalls())

    async def close(self) -> None:
        self._watchdog.close()
        await self.watcher.close()

    @property
    def counts(self) -> dict[tuple[str, str], int]:
        return {
            ("faults", "stall"): self._watchdog.stalls,
            ("faults", "deadly_request"): self._deadly.total(),
        }

    async def status(self) -> Json:
        activity = await self._members.activity()
        upstreams = [
            {"id": worker_id(root), "url": root, "requests": activity.requests.get(root, 0)}
            | status.of_upstream(server, self.watcher.why_down.get(root))
            for root, server in self.tracker.servers.items()
        ]
        return {"upstreams": upstreams, "waiting": activity.waiting}

    async def departed(self) -> set[str]:
        """The servers that have joined by themselves, and have gone down since."""
        servers = self.tracker.servers.items()
        return {
            root for root, server in servers if server.has_joined and server.was_seen and not server.is_up
        }

    # What a replica needs for its requests

    async def check(self, root: str, after_a_fault: bool) -> bool:
        return await self.watcher.check(root, after_a_fault)

    async def compare(self, model: str | None, credential: str, again: bool) -> None:
        await self.watcher.compare(model, credential, again)

    async def probe(self, root: str) -> bool | None:
        return await self.watcher.probe(root)

    async def ask_if_paused(self, root: str) -> None:
        await self.watcher.ask_if_paused(root)

    async def begin_trial(self, trial: Trial, roots: list[str]) -> str | None:
        return self.quarantine.enter(trial, roots)

    async def end_trial(self, trial: Trial) -> None:
        self.quarantine.leave(trial)

    async def ban(self, prompt: str, call_id: str | None) -> None:
        """A call that has had tokens is refused alone, unless another of its prompt was deadly too."""
        self._deadly[prompt] += 1
        name = call_id if call_id and self._deadly[prompt] == 1 else prompt
        log.warning("two servers have died under the request %s, which is refused from now on", name)
        await self._members.ask_all(lambda replica: replica.show_deadly(name))

    # What trainers and operators ask

    async def forward(self, route: admin.Route, path: str, message: Message, only: str | None) -> Answer:
        """Passes on an admin request. It is seen through even if its client hangs up."""
        if path in admin.ABORTS and (named := (json_object(message.body) or {}).get(admin.ABORTS[path])):
            request_ids = tuple(map(str, named if isinstance(named, list) else [named]))
            await self._members.ask_all(lambda replica: replica.show_aborts(request_ids))
            only = None  # A request that came to one server's own address may run on any.
        elif admin.aborts_all(path, message):
            await self._members.ask_all(lambda replica: replica.show_aborts(None))
        return await asyncio.shield(self.updates.forward(route, path, message, only))

    async def add(self, root: str) -> None:
        """Takes in a server, or ends its draining. It need not be up yet."""
        servers = self.tracker.servers
        if root not in servers and await self._is_gateway(root):
            raise refusal(400, f"{root} is a gateway, and no inference server")
        if root not in servers:
            if len(servers) >= MAX_UPSTREAMS:
                raise refusal(400, f"the gateway has its limit of {MAX_UPSTREAMS:,} upstreams")
            if twin := next((other for other in servers if worker_id(other) == worker_id(root)), None):
                raise refusal(409, f"{root} would have the id of {twin}")
            self.watcher.add(root)
            log.info("%s has joined", root)
        # The trainer may send it weights next, and only a label that we have seen can be seen to change.
        with suppress(TimeoutError):
            async with asyncio.timeout(config.SERVER_CONNECT_TIMEOUT):
                await self.watcher.check(root)
        if server := servers.get(root):
            server.is_draining = False
        await self._publish_and_commit()

    async def _is_gateway(self, root: str) -> bool:
        """A gateway that had itself as an upstream would send requests round in a circle."""
        with suppress(TransientError, TimeoutError):
            async with asyncio.timeout(config.GRACE):
                answer = await Client(self.watcher.session, str(URL(root).origin())).answer(CONTROL)
            return bool(re.search(rb'"type": ?"%b"' % ERROR_TYPE.encode(), answer.body))
        return False

    async def remove(self, name: str) -> str:
        """Its running calls go on elsewhere. `name` is its URL or its id, and the URL is returned."""
        await self.watcher.remove(root := self._named(name))
        log.info("%s has been removed", root)
        await self._commit()
        return root

    async def drain(self, name: str) -> Json:
        """The server finishes its running calls, and gets no others until it is added again."""
        self.tracker.servers[root := self._named(name)].is_draining = True
        await self._publish_and_commit()
        return {"draining": root, "requests": (await self._members.activity()).requests.get(root, 0)}

    async def confirm(self, name: str | None) -> Json:
        """The user vouches for the weights of one upstream, or of all that are up."""
        servers = self.tracker.servers
        roots = list(servers) if name is None else [self._named(name, 400)]
        await self.watcher.check_all(roots)
        for root in (up := sorted(root for root in roots if root in servers and servers[root].is_up)):
            self.tracker.confirm(root)
        await self.watcher.publish()
        return {"confirmed": up}

    def _named(self, name: str, status: int = 404) -> str:
        for root in self.tracker.servers:
            if name.rstrip("/") in (root, worker_id(root)):
                return root
        raise refusal(status, f"the upstreams are {', '.join(self.tracker.servers)[:1_000] or 'none'}")

    async def _publish_and_commit(self) -> None:
        await self.watcher.publish()
        await self._commit()
