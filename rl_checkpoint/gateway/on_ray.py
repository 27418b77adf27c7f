"""Runs a gateway on Ray: the control in one actor, and each replica as a capture actor."""

import asyncio
import itertools
import logging
from contextlib import suppress
from operator import attrgetter
from typing import Any, cast

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.cluster import CaptureActor
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.members import Member, ReplicaDiedError
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.server import Server
from rl_checkpoint.gateway.service import prepare_process
from rl_checkpoint.gateway.settings import Settings
from rl_checkpoint.gateway.storage import Storage

log = logging.getLogger("rl_checkpoint")

# Ray gives its workers a low priority. On a busy node, every request would wait for the gateway's turn.
_AT_NORMAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}
_OPTIONS = {"num_cpus": 0, "max_concurrency": 2**20, "runtime_env": _AT_NORMAL_PRIORITY}


class _Proxy:
    """An object in an actor, with the same parts and coroutine methods, which raise the same errors."""

    def __init__(self, actor: Any, *path: str) -> None:
        self._actor, self._path = actor, path

    def __getattr__(self, name: str) -> "_Proxy":
        return _Proxy(self._actor, *self._path, name)

    async def __call__(self, *arguments: Any) -> Any:
        try:
            return await self._actor.answer.remote(".".join(self._path), *arguments)
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError as error:
            raise ReplicaDiedError(f"an actor of the gateway has died: {error}") from None


class _Answering:
    async def answer(self, path: str, *arguments: Any) -> Any:
        return await attrgetter(path)(self)(*arguments)


class _ReplicaActor(_Answering, CaptureActor):
    def __init__(self, spec: CaptureSpec, settings: Settings, control: Any) -> None:
        super().__init__(spec)
        self._settings, self._control = settings, control
        prepare_process()

    async def open(self) -> None:
        self.replica = Replica(self.capture, self._settings, cast(Control, _Proxy(self._control, "control")))
        self.server = Server(self.replica, self._settings)

    async def live(self) -> None:
        """It never returns, so that its caller hears of the actor's death."""
        await asyncio.Event().wait()


class _ControlActor(_Answering):
    """It owns the replicas, so they end with it."""

    def __init__(self, settings: Settings, node: str) -> None:
        self._settings, self._here = settings, NodeAffinitySchedulingStrategy(node, soft=False)
        self._numbers = itertools.count()
        prepare_process()
        self._actors: dict[int, tuple[str, Any]] = {}

    async def _open(self, place: int) -> tuple[str, Member]:
        """On loopback all replicas must be where the clients are. Otherwise only the first is."""
        strategy = self._here if self._settings.is_local or not place else "SPREAD"
        spec = self._storage.run.capture_spec(f"replica-{next(self._numbers)}")
        actor_class = ray.remote(_ReplicaActor).options(scheduling_strategy=strategy, **_OPTIONS)
        actor = actor_class.remote(spec, self._settings, ray.get_runtime_context().current_actor)
        self._actors[place] = spec.name, actor
        await _Proxy(actor).open()
        return spec.name, Member(cast(Replica, _Proxy(actor, "replica")), actor)

    async def start(self) -> int:
        self._storage = Storage(self._settings)
        self.control = Control(self._settings, self._storage)
        self.control.members |= await asyncio.gather(*map(self._open, range(self._settings.replicas)))
        await self.control.start()
        self._port = self._settings.port
        for _, actor in self._actors.values():
            self._port = await _Proxy(actor, "server").listen(self._port)
        return self._port

    async def run(self) -> None:
        self._keepers = [asyncio.create_task(self._keep(place)) for place in self._actors]
        await asyncio.gather(self.control.run(), *self._keepers)

    async def _keep(self, place: int) -> None:
        while True:
            name, actor = self._actors[place]
            with suppress(ReplicaDiedError):
                await _Proxy(actor).live()
            log.warning("%s has died, and is being replaced", name)
            await self.control.replace(name, self._open(place))
            await _Proxy(self._actors[place][1], "server").listen(self._port)

    async def drain(self) -> None:
        draining = [_Proxy(actor, "server").drain() for _, actor in self._actors.values()]
        await asyncio.gather(*draining, return_exceptions=True)

    async def stop(self) -> None:
        closing = [_Proxy(actor, "server").close() for _, actor in self._actors.values()]
        await asyncio.gather(*closing, return_exceptions=True)
        try:
            await self.control.last_save()
        finally:
            await self.control.close()


class RayService:
    """It has the methods of `Service`. Connect to Ray first."""

    def __init__(self, settings: Settings) -> None:
        node = ray.get_runtime_context().get_node_id()
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actor: Any = (
            ray.remote(_ControlActor).options(scheduling_strategy=here, **_OPTIONS).remote(settings, node)
        )

    async def start(self) -> int:
        return int(await _Proxy(self._actor).start())

    async def run(self) -> None:
        await _Proxy(self._actor).run()

    async def warm_up(self) -> None:
        await _Proxy(self._actor, "control").warm_up()

    async def save(self) -> None:
        await _Proxy(self._actor, "control").save()

    async def drain(self) -> None:
        await _Proxy(self._actor).drain()

    async def stop(self) -> None:
        try:
            await _Proxy(self._actor).stop()
        finally:
            ray.kill(self._actor)
