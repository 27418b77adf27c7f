"""`RaySink`: storage-unit actors in front of a sink that only they need to reach."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, cast

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_checkpoint.cluster.unit import MARKER_PREFIX, Failure, StorageUnit, shard_of
from rl_checkpoint.config import CLOSE_TIMEOUT, REMOTE_SINK_TIMEOUT
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks import Location
from rl_checkpoint.sinks.base import Blobs, FolderSink, Sink, checked_sink, describe
from rl_checkpoint.sinks.memory import MemoryFolder

_UNIT_OPTIONS = {
    "num_cpus": 0,
    "memory": 1,  # Ray puts an actor that asks for nothing on a random node, whatever its soft placement.
    "max_restarts": -1,
    "max_task_retries": -1,
    "max_concurrency": 100_000,  # Writers that wait for room must never keep out the puts that free it.
}


class RaySink(FolderSink):
    """A sink whose batches go through `units` actors, which write them to `backing` before they answer.

    `backing` is a sink, or a path or URL that only the units open. All units must reach the same one.
    They take turns over `nodes` (Ray node ids), or spread over the cluster. Each admits `buffer_bytes`
    at a time, and further writers wait. A unit that is silent for `timeout` seconds is a `StorageError`.
    """

    def __init__(
        self,
        backing: Sink | Location,
        units: int = 2,
        *,
        nodes: Iterable[str] | None = None,
        buffer_bytes: int = 64 * 2**20,
        timeout: float | None = REMOTE_SINK_TIMEOUT,
    ) -> None:
        count = checks.whole_number("units", units, minimum=1)
        buffer_bytes = checks.whole_number("buffer_bytes", buffer_bytes, minimum=1)
        timeout, pickled = checks.seconds("timeout", timeout), _pickled(backing)
        if not ray.is_initialized():
            raise InvalidValueError("a RaySink needs a Ray cluster: call ray.init() first")
        places, marker = _places(nodes), MARKER_PREFIX + keys.token()
        unit: Any = ray.remote(StorageUnit)
        actors = tuple(
            unit.options(scheduling_strategy=places[at % len(places)], **_UNIT_OPTIONS).remote(
                pickled, marker, buffer_bytes
            )
            for at in range(count)
        )
        self._units, self._owns_units = _Units(actors, marker, timeout), True
        super().__init__(self._units)
        try:
            self._units.start()
        except BaseException:
            self.close()
            raise

    @property
    def actors(self) -> tuple[Any, ...]:
        """The units' actor handles."""
        return self._units.actors

    def close(self) -> None:
        """End the units. What they wrote stays in the backing. A pickled copy leaves them running."""
        if self._owns_units and ray.is_initialized():
            self._owns_units = False
            self._units.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_owns_units": False}

    def __repr__(self) -> str:
        return f"<RaySink of {len(self.actors)} units>"


def _pickled(backing: Sink | Location) -> bytes:
    if backing == "memory://" or isinstance(getattr(backing, "folder", None), MemoryFolder):
        raise InvalidValueError("units cannot share memory://: give a RaySink a shared directory or S3")
    if isinstance(backing, str | os.PathLike):
        backing = os.fspath(backing)
        if isinstance(backing, str) and backing and ":/" not in backing:
            backing = os.path.abspath(os.path.expanduser(backing))  # The units have folders of their own.
    else:
        checked_sink(backing)
    try:
        return cast(bytes, cloudpickle.dumps(backing))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise InvalidTypeError(f"the backing cannot be sent to the units: {describe(error)}") from error


def _places(nodes: Iterable[str] | None) -> list[object]:
    if nodes is None:
        return ["SPREAD"]
    if isinstance(nodes, str) or not isinstance(nodes, Iterable):
        raise InvalidTypeError(f"nodes must be a list of Ray node ids, not {checks.shown(nodes)}")
    chosen = [checks.name("a node id", node) for node in nodes]
    alive = [node["NodeID"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    if not chosen or not set(chosen) <= set(alive):
        raise InvalidValueError(
            f"nodes must be ids of live Ray nodes ({checks.some(alive)}), not {checks.shown(chosen)}"
        )
    return [NodeAffinitySchedulingStrategy(node, soft=True) for node in chosen]


class _Units(Blobs):
    """The units, as `Blobs`. Every request is safe to repeat."""

    def __init__(self, actors: tuple[Any, ...], marker: str, timeout: float) -> None:
        self.actors, self._timeout = actors, timeout
        self.location, self.durable = marker, False

    def start(self) -> None:
        self._ask(0, "mark")
        self.durable = all(self._ask_all("is_durable"))

    def end(self) -> None:
        with suppress(CheckpointError):
            self._call("ask", {0: ("unmark",)}, CLOSE_TIMEOUT)
        for actor in self.actors:
            ray.kill(actor)
        deadline = Deadline(Clock(), CLOSE_TIMEOUT)
        for actor in self.actors:  # `ray.kill` returns before the actor has died.
            with suppress(RayError):
                while left := deadline.remaining:
                    ray.get(actor.__ray_ready__.options(max_task_retries=0).remote(), timeout=left)

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        at = shard_of(name, len(self.actors))
        # Until there is room, the bytes stay with the writer and out of Ray's object store.
        (ticket,) = self._call("reserve", {at: (sum(map(len, parts)),)}, self._timeout)
        self._call("put", {at: (ticket, b"".join(parts))}, self._timeout)

    def get(self, name: str) -> bytes:
        return cast(bytes, self._ask(shard_of(name, len(self.actors)), "get", name))

    def delete(self, names: Iterable[str]) -> None:
        shards: dict[int, list[str]] = {}
        for name in names:
            shards.setdefault(shard_of(name, len(self.actors)), []).append(name)
        self._call("ask", {at: ("delete", shard) for at, shard in shards.items()}, self._timeout)

    def names(self) -> list[str]:
        count = len(self.actors)
        shards = self._call("ask", {at: ("names", at, count) for at in range(count)}, self._timeout)
        return [name for shard in shards for name in shard]

    def sync(self) -> None:
        self._ask_all("sync")

    def unfinished(self) -> list[str]:
        return list(self._ask(0, "unfinished"))

    def discard_unfinished(self, names: Collection[str]) -> None:
        self._ask(0, "discard_unfinished", names)

    def _ask(self, at: int, *request: object) -> Any:
        return self._call("ask", {at: request}, self._timeout)[0]

    def _ask_all(self, *request: object) -> list[Any]:
        return self._call("ask", dict.fromkeys(range(len(self.actors)), request), self._timeout)

    def _call(self, method: str, requests: Mapping[int, tuple[object, ...]], timeout: float) -> list[Any]:
        if not ray.is_initialized():  # Else Ray would start a new cluster.
            raise StorageError("this process is no longer connected to the RaySink's cluster")
        deadline, replies = Deadline(Clock(), timeout), []
        refs = {at: getattr(self.actors[at], method).remote(*args) for at, args in requests.items()}
        for at, ref in refs.items():
            try:
                # `ray.get` would complain in the threads of an asyncio actor.
                reply = ref.future().result(min(deadline.remaining, 1e9))
            except TimeoutError:
                for unanswered in refs.values():
                    ray.cancel(unanswered)
                raise StorageError(f"storage unit {at} did not answer within {timeout:.3g} s") from None
            except RayError as error:
                raise StorageError(
                    f"storage unit {at} is gone, as it is once the RaySink is closed or the process that "
                    f"made it has ended: {describe(error)}"
                ) from error
            if isinstance(reply, Failure):
                raise reply.error()
            replies.append(reply)
        return replies
