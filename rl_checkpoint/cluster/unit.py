"""The storage unit: a Ray actor that writes a `RaySink`'s batches to the real storage, its *backing*.

Invariant: a unit keeps no data, so it can be restarted on any node. When a `RaySink` starts, it writes a
small *marker* blob to the backing, and a unit serves only after it has found that marker. So a unit on a node
where the path is another directory raises an error, and never reports a batch as absent.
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
from rl_checkpoint.format.batch import Batch, key_list_batch
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn_future
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.sinks.base import FolderSink, Sink, abilities_of, as_storage_error, is_durable
from rl_checkpoint.sinks.directory import DirectoryFolder

MARKER_PREFIX = "ray-sink-"
_THREADS = 16


def shard_of(key: str, units: int) -> int:
    """Returns the index of the unit that serves this key."""
    return xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) % units


class UnitFailure(NamedTuple):
    """An error that a unit returns as a value.

    Raising it would wrap it in Ray's error, and lose its errno.
    """

    kind: type[Exception]
    message: str
    errno: int | None = None

    def error(self) -> Exception:
        """Rebuilds the error, for the client to raise."""
        error = self.kind(self.message)
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


class _ByteBudget:
    """Limits the bytes that are in a unit or on their way to it.

    Writers are served in the order they asked.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._reserved: dict[str, int] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._queue_lock = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve(self, size: int) -> str:
        """Waits until there is room, and returns a ticket. It expires, since its writer may have died."""
        async with self._queue_lock:
            while self._reserved and sum(self._reserved.values()) + size > self._size:
                self._freed.clear()
                await self._freed.wait()
            ticket = keys.token()
            self._reserved[ticket] = size
            self._expiries[ticket] = asyncio.get_running_loop().call_later(
                RESERVATION_TIMEOUT, self.free, ticket
            )
            return ticket

    def enter(self, ticket: str, size: int) -> str:
        """Counts bytes that have arrived, and returns a ticket that does not expire.

        The bytes count even if their reservation has expired, or was made before the unit was restarted.
        """
        self.free(ticket)
        ticket = keys.token()
        self._reserved[ticket] = size
        return ticket

    def free(self, ticket: str) -> None:
        if expiry := self._expiries.pop(ticket, None):
            expiry.cancel()
        self._reserved.pop(ticket, None)
        self._freed.set()


class _UnitBacking:
    """A unit's operations on its backing. They all block, so the unit runs them in threads."""

    def __init__(self, pickled: bytes, marker: str) -> None:
        self._pickled = pickled
        self._marker = marker

    def _open(self) -> Sink:
        backing: str | Sink = cloudpickle.loads(self._pickled)
        return FolderSink(open_folder(backing)) if isinstance(backing, str) else backing

    @cached_property
    def _sink(self) -> Sink:
        """The backing, once the marker has been found in it."""
        sink = self._open()
        absent = isinstance(folder := getattr(sink, "folder", None), DirectoryFolder) and not folder.exists()
        if absent or not isinstance(Fetcher(sink, Deadline(Clock())).batch(self._marker), Batch):
            raise StorageError(
                f"from {socket.gethostname()}, {sink!r} lacks what this RaySink wrote when it started. "
                "The backing must be shared by every node that a unit runs on, and must not be emptied"
            )
        # Before a restart, this unit may have died after naming a file and before syncing that name.
        abilities_of(sink).sync()
        return sink

    def mark(self) -> None:
        """Writes the marker through a separate opening, so a backing in process memory fails the check."""
        sink = self._open()
        if isinstance(folder := getattr(sink, "folder", None), DirectoryFolder):
            folder.make()
        sink.put(key_list_batch(self._marker))

    def unmark(self) -> None:
        self._open().delete([self._marker])

    def is_durable(self) -> bool:
        return is_durable(self._sink)

    def put(self, data: bytes) -> None:
        self._sink.put(Batch.from_bytes(data))

    def get(self, key: str) -> bytes | UnitFailure:
        sink = self._sink
        try:
            return sink.get(key).to_bytes()
        except KeyError:
            return UnitFailure(KeyError, key)

    def delete(self, names: list[str]) -> None:
        self._sink.delete(names)

    def names(self, shard: int, units: int) -> list[str]:
        """Lists only this unit's own keys, since a node may be slow to see what other nodes have written."""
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
        self._backing = _UnitBacking(pickled_backing, marker)
        self._budget = _ByteBudget(buffer_bytes)
        # Writes have slots of their own, so that a read never queues behind slow ones.
        self._writers = asyncio.Semaphore(_THREADS)
        self._others = asyncio.Semaphore(_THREADS)

    async def reserve(self, size: int) -> str:
        """Waits until there is room for `size` bytes, and returns the ticket to pass to `put`."""
        return await self._budget.reserve(size)

    async def put(self, ticket: str, data: bytes) -> Any:
        """Writes a serialized batch to the backing. Returns None, or a `UnitFailure`."""
        ticket = self._budget.enter(ticket, len(data))
        writing = asyncio.ensure_future(_in_slot(self._writers, self._backing.put, data))
        writing.add_done_callback(lambda _: self._budget.free(ticket))
        # The write is shielded: its bytes stay in memory, and must stay counted, even if the writer gives up.
        return await asyncio.shield(writing)

    async def ask(self, method: str, *args: object) -> Any:
        """Calls a method of `_UnitBacking` by name. Returns its result, or a `UnitFailure`."""
        return await _in_slot(self._others, getattr(self._backing, method), *args)


async def _in_slot(slots: asyncio.Semaphore, work: Callable[..., object], *args: object) -> object:
    async with slots:
        return await asyncio.wrap_future(spawn_future(_reply, work, *args))


def _reply(work: Callable[..., object], *args: object) -> object:
    try:
        with as_storage_error("use a storage unit's backing"):
            return work(*args)
    except CheckpointError as error:
        return UnitFailure(type(error), str(error), getattr(error, "errno", None))
