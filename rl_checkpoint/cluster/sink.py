"""`RaySink`, a sink for workers that have no shared file system and no credentials for a bucket.

Workers send their batches to *storage units*, which are Ray actors (`unit.py`). Only the units need to reach
the real storage, which is called the *backing*.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, cast

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_checkpoint.cluster.unit import MARKER_PREFIX, StorageUnit, UnitFailure, shard_of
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
    """A sink whose batches go through Ray actors, which write them to a backing before they answer.

    It is a context manager, and can be pickled and sent to any worker. It is durable if its backing is. The
    actors, called units, are restarted if they die. They end with `close`, or with the process that made
    them.

    Args:
        backing: A path or URL that only the units open, or a sink that can be pickled. All units must reach
            the same storage through it.
        units: How many units to start. Any number of units can read what another number wrote.
        nodes: The ids of the Ray nodes that can reach the backing. The units are placed on them in turn. By
            default they are spread over the cluster.
        buffer_bytes: How many bytes one unit accepts at a time. Further writers wait, and a larger batch goes
            in alone.
        timeout: After how many seconds a unit that has not answered is a `StorageError`, or None for never.

    Raises:
        ValueError: An argument is invalid, the backing is "memory://" or cannot be pickled, or this process
            is not connected to Ray.
        StorageError: A unit cannot reach the backing, sees other storage than the first unit, or does not
            answer.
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
        timeout = checks.seconds("timeout", timeout)
        pickled = _pickled(backing)
        if not ray.is_initialized():
            raise InvalidValueError("a RaySink needs a Ray cluster: call ray.init() first")
        strategies = _scheduling_strategies(nodes)
        marker = MARKER_PREFIX + keys.token()
        unit_class: Any = ray.remote(StorageUnit)
        actors = tuple(
            unit_class.options(
                scheduling_strategy=strategies[index % len(strategies)], **_UNIT_OPTIONS
            ).remote(pickled, marker, buffer_bytes)
            for index in range(count)
        )
        self._units = _UnitBlobs(actors, marker, timeout)
        self._owns_units = True
        super().__init__(self._units)
        try:
            self._units.start()
        except BaseException:
            self.close()
            raise

    @property
    def actors(self) -> tuple[Any, ...]:
        """The Ray handles of the units."""
        return self._units.actors

    def close(self) -> None:
        """Ends the units.

        What they wrote stays in the backing. Closing a pickled copy leaves them running.
        """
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
    """Checks the user's `backing` argument, and pickles it for the units."""
    if backing == "memory://" or isinstance(getattr(backing, "folder", None), MemoryFolder):
        raise InvalidValueError("units cannot share memory://: give a RaySink a shared directory or S3")
    if isinstance(backing, str | os.PathLike):
        backing = os.fspath(backing)
        if isinstance(backing, str) and backing and ":/" not in backing:
            # The path is made absolute here, since the units have other working and home directories.
            backing = os.path.abspath(os.path.expanduser(backing))
    else:
        checked_sink(backing)
    try:
        return cast(bytes, cloudpickle.dumps(backing))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise InvalidTypeError(f"the backing cannot be sent to the units: {describe(error)}") from error


def _scheduling_strategies(nodes: Iterable[str] | None) -> list[object]:
    if nodes is None:
        return ["SPREAD"]
    if isinstance(nodes, str) or not isinstance(nodes, Iterable):
        raise InvalidTypeError(f"nodes must be a list of Ray node ids, not {checks.shown(nodes)}")
    chosen = [checks.name("a node id", node) for node in nodes]
    alive = [node["NodeID"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    if not chosen or not set(chosen) <= set(alive):
        raise InvalidValueError(
            f"nodes must be ids of live Ray nodes ({checks.first_few(alive)}), not {checks.shown(chosen)}"
        )
    return [NodeAffinitySchedulingStrategy(node, soft=True) for node in chosen]


class _UnitBlobs(Blobs):
    """The client of the storage units, as `Blobs`. A hash of each name chooses its unit.

    Ray sends a request again if its unit is restarted, so every request is safe to repeat.
    """

    def __init__(self, actors: tuple[Any, ...], marker: str, timeout: float) -> None:
        self.actors = actors
        self._timeout = timeout
        self.location = marker
        self.durable = False

    def start(self) -> None:
        """Has the first unit write the marker, and checks that every unit sees it."""
        self._ask(0, "mark")
        self.durable = all(self._ask_all("is_durable"))

    def end(self) -> None:
        """Removes the marker, kills the units, and waits until they are dead."""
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
        index = shard_of(name, len(self.actors))
        # Room is reserved first, so that waiting bytes stay with their writer and out of Ray's object store.
        (ticket,) = self._call("reserve", {index: (sum(map(len, parts)),)}, self._timeout)
        self._call("put", {index: (ticket, b"".join(parts))}, self._timeout)

    def get(self, name: str) -> bytes:
        return cast(bytes, self._ask(shard_of(name, len(self.actors)), "get", name))

    def delete(self, names: Iterable[str]) -> None:
        shards: dict[int, list[str]] = {}
        for name in names:
            shards.setdefault(shard_of(name, len(self.actors)), []).append(name)
        self._call("ask", {index: ("delete", shard) for index, shard in shards.items()}, self._timeout)

    def names(self) -> list[str]:
        count = len(self.actors)
        shards = self._call("ask", {index: ("names", index, count) for index in range(count)}, self._timeout)
        return [name for shard in shards for name in shard]

    def sync(self) -> None:
        self._ask_all("sync")

    def unfinished(self) -> list[str]:
        return list(self._ask(0, "unfinished"))

    def discard_unfinished(self, names: Collection[str]) -> None:
        self._ask(0, "discard_unfinished", names)

    def _ask(self, index: int, *request: object) -> Any:
        return self._call("ask", {index: request}, self._timeout)[0]

    def _ask_all(self, *request: object) -> list[Any]:
        return self._call("ask", dict.fromkeys(range(len(self.actors)), request), self._timeout)

    def _call(self, method: str, requests: Mapping[int, tuple[object, ...]], timeout: float) -> list[Any]:
        """Calls a method on several units at once. `requests` has the arguments by each unit's index."""
        if not ray.is_initialized():  # Else Ray would start a new cluster.
            raise StorageError("this process is no longer connected to the RaySink's cluster")
        deadline = Deadline(Clock(), timeout)
        replies = []
        refs = {index: getattr(self.actors[index], method).remote(*args) for index, args in requests.items()}
        for index, ref in refs.items():
            try:
                # `ray.get` would log a warning if this runs in a thread of an asyncio actor.
                reply = ref.future().result(min(deadline.remaining, 1e9))
            except TimeoutError:
                for unanswered in refs.values():
                    ray.cancel(unanswered)
                raise StorageError(f"storage unit {index} did not answer within {timeout:.3g} s") from None
            except RayError as error:
                raise StorageError(
                    f"storage unit {index} is gone, as it is once the RaySink is closed or the process that "
                    f"made it has ended: {describe(error)}"
                ) from error
            if isinstance(reply, UnitFailure):
                raise reply.error()
            replies.append(reply)
        return replies
