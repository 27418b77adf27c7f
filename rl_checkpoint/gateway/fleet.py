"""The control's record of the inference servers: which there are, and what state each is in.

The gateway has one `Control`, and one or more replicas that serve HTTP. The control's `Fleet` holds all that
the replicas must agree on about the servers: their weights, stalls, weight updates and the trials of suspect
requests. It also carries out an operator's requests to add, drain, remove or confirm a server.

A server is named by its `root`, which is its base URL. On Ray, replicas call the fleet through a proxy. So
each method that they use is a coroutine, and takes only positional arguments that can be pickled.
"""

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
from rl_checkpoint.gateway.error_replies import ERROR_TYPE, refusal
from rl_checkpoint.gateway.replica_set import ReplicaSet
from rl_checkpoint.gateway.settings import CONTROL, MAX_UPSTREAMS, TRAFFIC_LOG, GatewaySettings, worker_id
from rl_checkpoint.gateway.stalls import StallDetector
from rl_checkpoint.gateway.suspects import Quarantine, SuspectTrial
from rl_checkpoint.gateway.updates import UpdateCoordinator
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.versions import Versions
from rl_checkpoint.weights.view import View
from rl_checkpoint.weights.watcher import Watcher
from rl_checkpoint.wire import admin
from rl_checkpoint.wire.client import HttpReply, HttpRequest, ServerClient, json_object
from rl_checkpoint.wire.streams import Json

log = logging.getLogger(TRAFFIC_LOG)


class Fleet:
    """All upstream servers. Load the `tracker`'s stored state, then call `start`, `run` and at last `close`.

    Args:
        settings: The gateway's settings.
        replicas: The live replicas.
        announce: Hands a new view of the servers to the replicas.
        commit: Saves the gateway's state.

    Attributes:
        tracker: Holds each server's state, and the policy version of its weights.
        watcher: Polls the servers for the tracker, and publishes each change through `announce`.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        replicas: ReplicaSet,
        announce: Callable[[View], Awaitable[None]],
        commit: Callable[[], Awaitable[object]],
    ) -> None:
        self._replicas = replicas
        self._commit = commit
        self.tracker = Tracker(settings.upstreams, Versions(), keep=settings.keep_versions)
        self.watcher = Watcher(self.tracker, announce)
        self.updates = UpdateCoordinator(self.watcher, replicas, commit)
        self.quarantine = Quarantine()
        self._stall_detector = StallDetector(self.watcher, settings.stall_seconds)
        self._deadly_requests: Counter[str] = Counter()
        """For each prompt key, how many of its requests have crashed two servers."""

    async def start(self) -> None:
        """Begins to poll the servers, and forgets the added ones that have gone since the last run."""
        await self.watcher.start()
        await self.forget_departed(with_restarted=True)

    async def forget_departed(self, *, with_restarted: bool = False) -> None:
        """Removes the added servers that are down, and with `with_restarted` those that have restarted.

        They belong to an earlier start of the job, and their addresses may be another job's by now. A server
        that adds itself does so again when it restarts, perhaps at another address.
        """
        for root, server in list(self.tracker.servers.items()):
            if server.has_joined and (not server.is_up or (with_restarted and server.restarts)):
                log.warning("%s has gone or restarted since it joined, and is forgotten", root)
                await self.watcher.remove(root)

    async def run(self) -> None:
        """Looks for stalls, and ends any weight update that the trainer leaves unfinished."""

        async def end_updates() -> None:
            while True:
                await asyncio.sleep(config.UPSTREAM_POLL_DOWN)
                if self.tracker.is_updating:
                    await self.updates.end_if_over()

        async def find_stalls() -> None:
            while True:
                await asyncio.sleep(self._stall_detector.interval)
                activity = await self._replicas.activity()
                overdue = self.updates.late_servers | self.watcher.overdue.keys()
                await self._stall_detector.tick(activity, overdue)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(end_updates())
            tasks.create_task(find_stalls())

    async def close(self) -> None:
        """Stops all polls and probes."""
        self._stall_detector.close()
        await self.watcher.close()

    @property
    def counts(self) -> dict[tuple[str, str], int]:
        """The fleet's part of the status's `counts`."""
        return {
            ("faults", "stall"): self._stall_detector.stalls,
            ("faults", "deadly_request"): self._deadly_requests.total(),
        }

    async def status(self) -> Json:
        """Returns the status's `upstreams` and `waiting`."""
        activity = await self._replicas.activity()
        upstreams = [
            {"id": worker_id(root), "url": root, "requests": activity.requests.get(root, 0)}
            | status.of_upstream(server, self.watcher.why_down.get(root))
            for root, server in self.tracker.servers.items()
        ]
        return {"upstreams": upstreams, "waiting": activity.waiting}

    async def departed(self) -> set[str]:
        """Returns the servers that were added at run time, have been up, and are down now."""
        servers = self.tracker.servers.items()
        return {
            root for root, server in servers if server.has_joined and server.was_seen and not server.is_up
        }

    # What a replica needs for its requests

    async def check(self, root: str, after_a_fault: bool) -> bool:
        """Polls a server now, and publishes any change. Returns whether the server has answered in full."""
        return await self.watcher.check(root, after_a_fault)

    async def compare(self, model: str | None, credential: str, again: bool) -> None:
        """Checks the fingerprints of the servers' weights. With `again`, it repeats earlier checks too."""
        await self.watcher.compare(model, credential, again)

    async def probe(self, root: str) -> bool | None:
        """Has a server generate a few tokens. Returns whether it has, or None if it refuses such probes."""
        return await self.watcher.probe(root)

    async def ask_if_paused(self, root: str) -> None:
        """Asks a server whether someone has paused it directly, and publishes any change."""
        await self.watcher.ask_if_paused(root)

    async def begin_trial(self, trial: SuspectTrial, roots: list[str]) -> str | None:
        """Gives a suspect the first free one of these servers, or returns None if it must wait."""
        return self.quarantine.enter(trial, roots)

    async def end_trial(self, trial: SuspectTrial) -> None:
        """Frees a trial's server and its prompt for the next suspect."""
        self.quarantine.leave(trial)

    async def ban(self, prompt_key: str, call_id: str | None) -> None:
        """Has every replica refuse a request that has crashed two servers.

        With `call_id`, only that call is banned, unless another call of its prompt was deadly too. Otherwise
        every request with the prompt is.
        """
        self._deadly_requests[prompt_key] += 1
        name = call_id if call_id and self._deadly_requests[prompt_key] == 1 else prompt_key
        log.warning("two servers have died under the request %s, which is refused from now on", name)
        await self._replicas.ask_all(lambda replica: replica.ban_request(name))

    # What trainers and operators ask

    async def forward(
        self, route: admin.Route, path: str, message: HttpRequest, only: str | None
    ) -> HttpReply:
        """Passes an admin request to all servers, or to the server `only`, and returns the client's reply.

        The request runs to its end even if its client hangs up.
        """
        aborted = (json_object(message.body) or {}).get(admin.ABORTS[path]) if path in admin.ABORTS else None
        if aborted:
            request_ids = tuple(map(str, aborted if isinstance(aborted, list) else [aborted]))
            await self._replicas.ask_all(lambda replica: replica.expect_aborts(request_ids))
            only = None  # A generation that was sent to one server's address may be running on any server.
        elif admin.aborts_all(path, message):
            await self._replicas.ask_all(lambda replica: replica.expect_aborts(None))
        return await asyncio.shield(self.updates.forward(route, path, message, only))

    async def add(self, root: str) -> None:
        """Adds a server, which need not be up yet, or ends its draining.

        Raises:
            HTTPStatusError: 400 if `root` is a gateway or there are too many servers. 409 if another server
                has the same id.
        """
        servers = self.tracker.servers
        if root not in servers and await self._is_gateway(root):
            raise refusal(400, f"{root} is a gateway, and no inference server")
        if root not in servers:  # Another request may have added it during that check.
            if len(servers) >= MAX_UPSTREAMS:
                raise refusal(400, f"the gateway has its limit of {MAX_UPSTREAMS:,} upstreams")
            for other in servers:
                if worker_id(other) == worker_id(root):
                    raise refusal(409, f"{root} would have the id of {other}")
            self.watcher.add(root)
            log.info("%s has joined", root)
        # The trainer may send the server weights next. To notice that, we must have seen its label before.
        with suppress(TimeoutError):
            async with asyncio.timeout(config.SERVER_CONNECT_TIMEOUT):
                await self.watcher.check(root)
        if server := servers.get(root):
            server.is_draining = False
        await self._publish_and_commit()

    async def remove(self, name: str) -> str:
        """Removes the server with this URL or id, and returns its URL. Its running calls go on elsewhere."""
        root = self._find_server(name)
        await self.watcher.remove(root)
        log.info("%s has been removed", root)
        await self._commit()
        return root

    async def drain(self, name: str) -> Json:
        """Lets the server with this URL or id finish its calls. It gets no more until it is added again."""
        root = self._find_server(name)
        self.tracker.servers[root].is_draining = True
        await self._publish_and_commit()
        activity = await self._replicas.activity()
        return {"draining": root, "requests": activity.requests.get(root, 0)}

    async def confirm(self, name: str | None) -> Json:
        """Takes the user's word that one server, or with None each that is up, has the newest weights."""
        servers = self.tracker.servers
        roots = list(servers) if name is None else [self._find_server(name, status_if_unknown=400)]
        await self.watcher.check_all(roots)
        confirmed = sorted(root for root in roots if root in servers and servers[root].is_up)
        for root in confirmed:
            self.tracker.confirm(root)
        await self.watcher.publish()
        return {"confirmed": confirmed}

    async def _is_gateway(self, root: str) -> bool:
        """A gateway that had itself as an upstream would send requests round in a circle."""
        with suppress(TransientError, TimeoutError):
            async with asyncio.timeout(config.GRACE):
                answer = await ServerClient(self.watcher.session, str(URL(root).origin())).answer(CONTROL)
            return bool(re.search(rb'"type": ?"%b"' % ERROR_TYPE.encode(), answer.body))
        return False

    def _find_server(self, name: str, status_if_unknown: int = 404) -> str:
        for root in self.tracker.servers:
            if name.rstrip("/") in (root, worker_id(root)):
                return root
        known = ", ".join(map(worker_id, self.tracker.servers))[:1_000] or "none"
        raise refusal(status_if_unknown, f"no upstream has that id or URL. The ids are: {known}")

    async def _publish_and_commit(self) -> None:
        await self.watcher.publish()
        await self._commit()
