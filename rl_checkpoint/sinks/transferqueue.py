"""A sink in TransferQueue, the in-memory data store that trainers such as verl run on Ray.

It needs the `transferqueue` extra. Each batch is one row, and counts as stored only once its row has been
given a tag, which is the last step of a put.

TransferQueue first turns a key into a row number, moves the data afterwards, and gives a cleared row's number
to the next put. So every read and write ends by checking that the row still belongs to its key, and a row is
not cleared while its put may be under way.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError, wait
from typing import Any, TypeVar

import ray
from tensordict import NonTensorStack, TensorDict

from rl_checkpoint.config import REMOTE_SINK_TIMEOUT, TRANSFERQUEUE_POLL
from rl_checkpoint.errors import DamagedError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import Batch
from rl_checkpoint.format.codec import Bytes
from rl_checkpoint.runtime import checks, versions
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn_or_raise
from rl_checkpoint.sinks.base import Blobs, FolderSink, as_storage_error, check_same, digest_of

with versions.importing("transfer_queue"):
    from transfer_queue import StorageKeyNotFoundError  # type: ignore[import-untyped]
    from transfer_queue.client import AsyncTransferQueueClient  # type: ignore[import-untyped]

__all__ = ["TransferQueueSink"]

T = TypeVar("T")

_FIELD = "rl_checkpoint_batch"


class TransferQueueSink(FolderSink):
    """A sink in one partition of the TransferQueue that runs on this Ray cluster.

    TransferQueue keeps its data in memory, so the sink is not durable, and `Checkpointer.save` copies its
    batches into the store. The sink never starts or ends TransferQueue, and reconnects if that is restarted.
    It can be pickled, and used from any thread of any process on the cluster.

    Args:
        partition: The partition's name. Nothing else may write to it.
        timeout: After how many seconds without an answer a request raises `StorageError`, or None for never.

    Raises:
        ValueError: An argument is invalid.
        StorageError: This process is not connected to Ray, or no TransferQueue runs there or answers.
    """

    def __init__(
        self, partition: str = "rl_checkpoint", *, timeout: float | None = REMOTE_SINK_TIMEOUT
    ) -> None:
        self._rows = _PartitionBlobs(checks.name("partition", partition), checks.seconds("timeout", timeout))
        super().__init__(self._rows)
        # This first request makes a missing deployment raise now, and not at the first cut.
        self._rows.names()

    def get(self, key: str) -> Batch:
        batch = super().get(key)
        if batch.key != key:
            raise DamagedError(f"TransferQueue holds batch {batch.key} in the row of {key}")
        return batch

    def __repr__(self) -> str:
        return f"<TransferQueueSink in partition {self._rows.partition!r}>"


class _PartitionBlobs(Blobs):
    """One partition of TransferQueue, as `Blobs`.

    Data goes straight to the client's storage manager, because the client's own `put` and `get_data` would
    change the number of threads that torch uses in the engine's process.
    """

    durable = False

    def __init__(self, partition: str, timeout: float) -> None:
        self.partition = partition
        self._timeout = timeout
        self.location = f"transferqueue://{keys.token()}"
        self._unfinished: dict[str, Deadline] = {}
        """For each row without a tag, the time by which its put must have given up."""

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        data = TensorDict({_FIELD: NonTensorStack(b"".join(parts))}, batch_size=[1])

        async def write(client: Any) -> bool:
            row = await client.async_kv_retrieve_meta([name], self.partition, create=True)
            if any(tag.get(_FIELD) for tag in row.get_all_custom_meta()):
                return False
            await client.storage_manager.put_data(data, row)
            # `put_data` returns normally even if the controller never heard of the data.
            if not await self._still_holds(client, name, row):
                raise StorageError(f"TransferQueue did not record batch {name}")
            row.update_custom_meta([{_FIELD: True}])
            await client.async_set_custom_meta(row)
            return True

        if not self._run(f"write batch {name} to", write):
            check_same(self, name, digest_of(parts))

    def get(self, name: str) -> bytes:
        async def read(client: Any) -> bytes | None:
            row = await self._filled_row(client, name)
            if row is None:
                return None
            try:
                data = (await client.storage_manager.get_data(row))[_FIELD][0]
            except StorageKeyNotFoundError:
                data = None
            if not await self._still_holds(client, name, row):
                return None
            if not isinstance(data, bytes):
                raise DamagedError(f"TransferQueue lists batch {name}, and has lost its bytes")
            return data

        found = self._run(f"read batch {name} from", read)
        if found is None:
            raise KeyError(name)
        return found

    def delete(self, names: Iterable[str]) -> None:
        self._clear(set(names).intersection(self.names()))

    def names(self) -> list[str]:
        return [name for name, tag in self._tags().items() if tag.get(_FIELD)]

    def unfinished(self) -> list[str]:
        """Returns the rows that have been without a tag for so long that their puts have given up."""
        known = self._unfinished
        new_deadline = Deadline(Clock(), 2 * self._timeout)
        self._unfinished = {
            name: known.get(name, new_deadline) for name, tag in self._tags().items() if not tag
        }
        return [name for name, deadline in self._unfinished.items() if deadline.expired]

    def discard_unfinished(self, names: Collection[str]) -> None:
        self._clear(set(names))

    def __getstate__(self) -> dict[str, Any]:
        # The deadlines are on this host's clock, and mean nothing on another.
        return {**self.__dict__, "_unfinished": {}}

    def _tags(self) -> dict[str, dict[str, Any]]:
        listed = self._run("list", lambda client: client.async_kv_list(self.partition))
        return dict(listed.get(self.partition, {}))

    def _clear(self, names: set[str]) -> None:
        async def clear(client: Any) -> None:
            rows = await client.async_kv_retrieve_meta(sorted(names), self.partition)
            if rows.size:
                await client.async_clear_samples(rows)

        if names:
            self._run("delete from", clear)

    async def _filled_row(self, client: Any, name: str) -> Any:
        row = await client.async_kv_retrieve_meta([name], self.partition)
        return row.select_fields([_FIELD]) if row.size and _FIELD in row.field_names else None

    async def _still_holds(self, client: Any, name: str, row: Any) -> bool:
        current = await self._filled_row(client, name)
        return current is not None and list(current.global_indexes) == list(row.global_indexes)

    def _run(self, what: str, work: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        with as_storage_error(f"{what} TransferQueue"):
            return _connection.run(work, Deadline(Clock(), self._timeout))


def _controller() -> Any:
    if not ray.is_initialized():  # Else Ray would start a new cluster.
        raise StorageError("TransferQueue is out of reach: call ray.init() first")
    try:
        return ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        raise StorageError("no TransferQueue runs on this Ray cluster: call transfer_queue.init()") from None


def _connect(controller: Any, deadline: Deadline) -> Any:
    """Returns a new client of the deployment that this controller belongs to."""
    config = None
    # The controller has no config until the storage units are up.
    while config is None:
        try:
            config = controller.get_config.remote().future().result(min(deadline.remaining, 1e9))
        except TimeoutError:
            raise StorageError("TransferQueue did not finish starting in time") from None
        if config is None:
            deadline.clock.sleep(TRANSFERQUEUE_POLL)
    client = AsyncTransferQueueClient(
        f"rl_checkpoint_{os.getpid()}", config.controller.zmq_info, zmq_io_threads=1
    )
    backend = config.backend.storage_backend
    client.initialize_storage_manager(backend, config.backend[backend])
    return client


class _QueueConnection:
    """This process's client, on an event loop of its own. It reconnects if the deployment is restarted.

    TransferQueue's own global client will not do. It is the trainer's to close, it outlives a restart of the
    deployment, two threads can make it at once, and it waits for a dead controller for ever.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._controller: Any = None
        self._client: Any = None

    def run(self, work: Callable[[Any], Coroutine[Any, Any, T]], deadline: Deadline) -> T:
        """Runs `work(client)` on the current deployment. A timeout or a restart raises `StorageError`."""
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                spawn_or_raise(loop.run_forever)
                self._loop = loop
            controller = _controller()
            if controller != self._controller:
                old = self._client
                self._client = _connect(controller, deadline)
                self._controller = controller
                if old:
                    self._loop.call_soon_threadsafe(old.close)
            future = asyncio.run_coroutine_threadsafe(work(self._client), self._loop)
        try:
            while not future.done() and not wait([future], TRANSFERQUEUE_POLL).done:
                if _controller() != controller:
                    raise CancelledError
                if deadline.expired:
                    raise StorageError(f"TransferQueue did not answer within {deadline.seconds:.3g} s")
            return future.result()
        except CancelledError:
            raise StorageError("TransferQueue was restarted before it answered") from None
        finally:
            future.cancel()


_connection = _QueueConnection()
