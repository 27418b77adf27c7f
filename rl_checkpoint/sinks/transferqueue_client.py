"""This process's connection to the TransferQueue deployment of its Ray cluster.

The package's own global client will not do. It is the trainer's to close, it outlives a restart of the
deployment, two threads can make it at once, and it waits for a dead controller for ever.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, wait
from typing import Any, TypeVar

import ray

from rl_checkpoint.config import TRANSFERQUEUE_POLL
from rl_checkpoint.errors import StorageError
from rl_checkpoint.runtime import versions
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import spawn_or_raise

with versions.importing("transfer_queue"):
    from transfer_queue.client import AsyncTransferQueueClient  # type: ignore[import-untyped]

T = TypeVar("T")


def _controller() -> Any:
    if not ray.is_initialized():  # Else Ray would start a new cluster.
        raise StorageError("TransferQueue is out of reach: call ray.init() first")
    try:
        return ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        raise StorageError("no TransferQueue runs on this Ray cluster: call transfer_queue.init()") from None


def _join(controller: Any, deadline: Deadline) -> Any:
    config = None
    while config is None:  # The controller has none until the storage units are up.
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


class _Connection:
    """A client on an event loop of its own, made anew whenever the deployment is restarted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._controller: Any = None
        self._client: Any = None

    def run(self, work: Callable[[Any], Coroutine[Any, Any, T]], deadline: Deadline) -> T:
        """Await `work(client)` against the deployment that runs now."""
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                spawn_or_raise(loop.run_forever)
                self._loop = loop
            controller = _controller()
            if controller != self._controller:
                old, self._client = self._client, _join(controller, deadline)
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


connection = _Connection()
