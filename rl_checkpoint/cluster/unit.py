"""A storage unit: the actor behind a `RaySink`.

Invariant: a unit keeps nothing. It answers only from a backing in which it has found its sink's
marker, so one that starts where the backing is another, or empty, never calls a batch absent.
"""

import asyncio
import socket
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import xxhash
from ray import cloudpickle

from rl_checkpoint.config import RESERVATION_TIMEOUT
from rl_checkpoint.errors import CheckpointError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import Batch, list_of_keys
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn_future
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.sinks.base import FolderSink, Sink, abilities_of, is_durable, reaching
from rl_checkpoint.sinks.directory import DirectoryFolder

MARKER_PREFIX = "ray-sink-"
_THREADS = 16


def shard_of(key: str, units: int) -> int:
    return xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) % units


class Failure(NamedTuple):
    """An error as a reply. One that is raised arrives wrapped in Ray's own, and without its errno."""

    kind: type[Exception]
    message: str
    errno: int | None = None

    def error(self) -> Exception:
        error = self.kind(self.message)
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


class _Room:
    """The bytes that are on their way to a unit, or in it. Writers get room in the order they asked."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken: dict[str, int] = {}
        self._leases: dict[str, asyncio.TimerHandle] = {}
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def reserve(self, size: int) -> str:
        async with self._turn:
            while self._taken and sum(self._taken.values()) + size > self._size:
                self._freed.clear()
                await self._freed.wait()
            ticket = keys.token()
            self._taken[ticket] = size
            self._leases[ticket] = asyncio.get_running_loop().call_later(
                RESERVATION_TIMEOUT, self.free, ticket
            )
            return ticket

    def enter(self, ticket: str, size: int) -> str:
        """The bytes have come. They count even if their lease ran out, or was a dead unit's."""
        self.free(ticket)
        ticket = keys.token()
        self._taken[ticket] = size
        return ticket

    def free(self, ticket: str) -> None:
        if lease := self._leases.pop(ticket, None):
            lease.cancel()
        self._taken.pop(ticket, None)
        self._freed.set()


class _Backing:
    """A unit's work on its backing. All of it blocks."""

    def __init__(self, pickled: bytes, marker: str) -> None:
        self._pickled, self._marker = pickled, marker

    def _open(self) -> Sink:
        backing: str | Sink = cloudpickle.loads(self._pickled)
        return FolderSink(open_folder(backing)) if isinstance(backing, str) else backing

    @cached_property
    def _sink(self) -> Sink:
        sink = self._open()
        absent = isinstance(folder := getattr(sink, "folder", None), DirectoryFolder) and not folder.exists()
        if absent or not isinstance(Fetcher(sink, Deadline(Clock())).batch(self._marker), Batch):
            raise StorageError(
                f"from {socket.gethostname()}, {sink!r} lacks what this RaySink wrote when it started. "
                "The backing must be shared by every node that a unit runs on, and must not be emptied"
            )
        abilities_of(sink).sync()  # This unit may have died between showing a name and syncing it.
        return sink

    def mark(self) -> None:
        """Write the marker through a separate opening. A backing in this process's memory then lacks it."""
        sink = self._open()
        if isinstance(folder := getattr(sink, "folder", None), DirectoryFolder):
            folder.make()
        sink.put(list_of_keys(self._marker))

    def unmark(self) -> None:
        self._open().delete([self._marker])

    def is_durable(self) -> bool:
        return is_durable(self._sink)

    def put(self, data: bytes) -> None:
        self._sink.put(Batch.from_bytes(data))

    def get(self, key: str) -> bytes | Failure:
        sink = self._sink
        try:
            return sink.get(key).to_bytes()
        except KeyError:
            return Failure(KeyError, key)

    def delete(self, names: list[str]) -> None:
        self._sink.delete(names)

    def names(self, shard: int, units: int) -> list[str]:
        """Each unit lists its own keys, since another node may be slow to see them."""
        listed = self._sink.keys()
        return [key for key in listed if shard_of(key, units) == shard and not key.startswith(MARKER_PREFIX)]

    def sync(self) -> None:
        abilities_of(self._sink).sync()

    def unfinished(self) -> list[str]:
        return abilities_of(self._sink).unfinished()

    def discard_unfinished(self, names: Collection[str]) -> None:
        abilities_of(self._sink).discard_unfinished(names)


class StorageUnit:
    """The actor. Its methods run on Ray's event loop, and hand the blocking work to threads."""

    def __init__(self, pickled_backing: bytes, marker: str, buffer_bytes: int) -> None:
        self._backing = _Backing(pickled_backing, marker)
        self._room = _Room(buffer_bytes)
        # Writes have slots of their own, so that a read never queues behind slow ones.
        self._writers, self._others = asyncio.Semaphore(_THREADS), asyncio.Semaphore(_THREADS)

    async def reserve(self, size: int) -> str:
        return await self._room.reserve(size)

    async def put(self, ticket: str, data: bytes) -> Any:
        ticket = self._room.enter(ticket, len(data))
        writing = asyncio.ensure_future(_in_slot(self._writers, self._backing.put, data))
        writing.add_done_callback(lambda _: self._room.free(ticket))
        return await asyncio.shield(writing)  # The bytes stay in memory even if their writer gives up.

    async def ask(self, verb: str, *args: object) -> Any:
        return await _in_slot(self._others, getattr(self._backing, verb), *args)


async def _in_slot(slots: asyncio.Semaphore, work: Callable[..., object], *args: object) -> object:
    async with slots:
        return await asyncio.wrap_future(spawn_future(_reply, work, *args))


def _reply(work: Callable[..., object], *args: object) -> object:
    try:
        with reaching("use a storage unit's backing"):
            return work(*args)
    except CheckpointError as error:
        return Failure(type(error), str(error), getattr(error, "errno", None))
