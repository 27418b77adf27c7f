"""Runs a gateway on Ray, for `serve --replicas`: the control in one actor, and each replica in another.

The control and the replicas are the same classes as in `service.py`. Each is given a proxy in the place of
the other. A call such as `control.calls.claim(...)` on a proxy sends that dotted path to the actor, which
looks it up and awaits it. So only coroutine methods can be called across, with positional arguments only.
"""

import asyncio
import itertools
import logging
from contextlib import suppress
from operator import attrgetter
from typing import Any, cast

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_checkpoint.checkpoint.handles import CaptureSpec
from rl_checkpoint.cluster import CaptureActor
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.replica_set import ReplicaDiedError, ReplicaHandle
from rl_checkpoint.gateway.server import GatewayServer
from rl_checkpoint.gateway.service import prepare_process
from rl_checkpoint.gateway.settings import GatewaySettings
from rl_checkpoint.gateway.storage import Storage

log = logging.getLogger("rl_checkpoint")

# Ray gives its workers a low priority. On a busy node, every request would wait for the gateway's turn.
_AT_NORMAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}
# Any number of requests may wait inside an actor, for calls that only a further method call can free.
_ACTOR_OPTIONS = {"num_cpus": 0, "max_concurrency": 2**20, "runtime_env": _AT_NORMAL_PRIORITY}


class _ActorProxy:
    """Stands for the attribute at `path` in a `_ProxyTarget` actor.

    Its methods raise the errors of the real ones, or `ReplicaDiedError` if the actor has died.
    """

    def __init__(self, actor: Any, *path: str) -> None:
        self._actor = actor
        self._path = path

    def __getattr__(self, name: str) -> "_ActorProxy":
        return _ActorProxy(self._actor, *self._path, name)

    async def __call__(self, *arguments: Any) -> Any:
        try:
            return await self._actor.call_by_path.remote(".".join(self._path), *arguments)
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError as error:
            raise ReplicaDiedError(f"an actor of the gateway has died: {error}") from None


class _ProxyTarget:
    """The actor's end of an `_ActorProxy`."""

    async def call_by_path(self, path: str, *arguments: Any) -> Any:
        return await attrgetter(path)(self)(*arguments)


class _ReplicaActor(_ProxyTarget, CaptureActor):
    """Holds a `replica` and its HTTP `server`. It is a capture actor too, so saves reach its calls."""

    def __init__(self, spec: CaptureSpec, settings: GatewaySettings, control_actor: Any) -> None:
        super().__init__(spec)
        self._settings = settings
        self._control_actor = control_actor
        prepare_process()

    async def open(self) -> None:
        """Builds the replica and its server, which need the actor's running event loop."""
        control = cast(Control, _ActorProxy(self._control_actor, "control"))
        self.replica = Replica(self.capture, self._settings, control)
        self.server = GatewayServer(self.replica, self._settings)

    async def wait_forever(self) -> None:
        """Never returns, so that its caller gets an error as soon as the actor dies."""
        await asyncio.Event().wait()


class _ControlActor(_ProxyTarget):
    """Holds the `control`, and starts and replaces the replicas. Ray ends those when this actor ends."""

    def __init__(self, settings: GatewaySettings, command_node: str) -> None:
        self._settings = settings
        self._on_command_node = NodeAffinitySchedulingStrategy(command_node, soft=False)
        self._replica_numbers = itertools.count()
        prepare_process()
        self._actors: dict[int, tuple[str, Any]] = {}
        """The name and the actor of the replica in each position. A successor gets a new name."""

    async def _start_replica(self, position: int) -> tuple[str, ReplicaHandle]:
        # On loopback, clients can reach only the command's node. Otherwise only the first must be there.
        strategy = self._on_command_node if self._settings.is_local or position == 0 else "SPREAD"
        spec = self._storage.run.capture_spec(f"replica-{next(self._replica_numbers)}")
        actor_class = ray.remote(_ReplicaActor).options(scheduling_strategy=strategy, **_ACTOR_OPTIONS)
        actor = actor_class.remote(spec, self._settings, ray.get_runtime_context().current_actor)
        self._actors[position] = spec.name, actor
        await _ActorProxy(actor).open()
        return spec.name, ReplicaHandle(cast(Replica, _ActorProxy(actor, "replica")), actor)

    async def start(self) -> int:
        self._storage = Storage(self._settings)
        self.control = Control(self._settings, self._storage)
        positions = range(self._settings.replicas)
        self.control.replicas.update(await asyncio.gather(*map(self._start_replica, positions)))
        await self.control.start()
        self._port = self._settings.port
        # If the port is 0, the first replica picks one, and the rest share it.
        for _, actor in self._actors.values():
            self._port = await _ActorProxy(actor, "server").listen(self._port)
        return self._port

    async def run(self) -> None:
        self._supervisors = [asyncio.create_task(self._supervise(position)) for position in self._actors]
        await asyncio.gather(self.control.run(), *self._supervisors)

    async def _supervise(self, position: int) -> None:
        """Replaces the replica in this position each time that it dies."""
        while True:
            name, actor = self._actors[position]
            with suppress(ReplicaDiedError):
                await _ActorProxy(actor).wait_forever()
            log.warning("%s has died, and is being replaced", name)
            await self.control.replace(name, self._start_replica(position))
            _, successor = self._actors[position]
            await _ActorProxy(successor, "server").listen(self._port)

    async def drain(self) -> None:
        draining = [_ActorProxy(actor, "server").drain() for _, actor in self._actors.values()]
        await asyncio.gather(*draining, return_exceptions=True)

    async def stop(self) -> None:
        closing = [_ActorProxy(actor, "server").close() for _, actor in self._actors.values()]
        await asyncio.gather(*closing, return_exceptions=True)
        try:
            await self.control.last_save()
        finally:
            await self.control.close()


class RayService:
    """A gateway on the Ray cluster to which this process is connected. It has the methods of `Service`."""

    def __init__(self, settings: GatewaySettings) -> None:
        node = ray.get_runtime_context().get_node_id()
        on_this_node = NodeAffinitySchedulingStrategy(node, soft=False)
        actor_class = ray.remote(_ControlActor).options(scheduling_strategy=on_this_node, **_ACTOR_OPTIONS)
        self._actor: Any = actor_class.remote(settings, node)

    async def start(self) -> int:
        """Starts the replicas, restores the store's calls onto them and begins to serve. Returns the port."""
        return int(await _ActorProxy(self._actor).start())

    async def run(self) -> None:
        """Does the background work, and replaces each replica that dies."""
        await _ActorProxy(self._actor).run()

    async def warm_up(self) -> None:
        """Takes the fingerprint in advance, so that a harness's first request does not wait for it."""
        await _ActorProxy(self._actor, "control").warm_up()

    async def save(self) -> None:
        """Saves now, and waits a few seconds for that. A failure is only logged."""
        await _ActorProxy(self._actor, "control").save()

    async def drain(self) -> None:
        """Has each replica take no more generations, and gives the open requests a moment to end."""
        await _ActorProxy(self._actor).drain()

    async def stop(self) -> None:
        """Stops serving, saves a last time and ends the actors. Raises `SaveError` if that save fails."""
        try:
            await _ActorProxy(self._actor).stop()
        finally:
            ray.kill(self._actor)
