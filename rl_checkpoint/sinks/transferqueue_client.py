"""This process's connection to the TransferQueue deployment of its Ray cluster.

The package's own global client will not do. It is the trainer's to close, it outlives a restart of the
deployment, two threads can make it at once, and it waits for a dead controller for ever.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, wait
from typing import Any, TypeVar

import ray
from transfer_queue.client import AsyncTransferQueueClient  # type: ignore[import-untyped]

from rl_checkpoint.errors import StorageError

T = TypeVar("T")

_LOOK_EVERY = 0.25


def _controller() -> Any:
    if not ray.is_initialized():  # Else Ray would start a new cluster.
        raise StorageError("TransferQueue is out of reach: call ray.init() first")
    try:
        return ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        raise StorageError("no TransferQueue runs on this Ray cluster: call transfer_queue.init()") from None


def _join(controller: Any, deadline: float) -> Any:
    config = None
    while config is None:  # The controller has none until the storage units are up.
        try:
            config = controller.get_config.remote().future().result(min(deadline - time.monotonic(), 1e9))
        except TimeoutError:
            raise StorageError("TransferQueue did not finish starting in time") from None
        if config is None:
            time.sleep(_LOOK_EVERY)
    client = AsyncTransferQueueClient(
        f"rl_checkpoint_{os.getpid()}", config.controller.zmq_info, zmq_io_threads=1
    )
    backend = config.backend.storage_backend
    client.initialize_storage_manager(backend, config.backend[backend])
    return client


class _Connection:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._controller: Any = None
        self._client: Any = None

    def run(self, work: Callable[[Any], Coroutine[Any, Any, T]], patience: float) -> T:
        """Await `work(client)` against the deployment that runs now."""
        deadline = time.monotonic() + patience
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="rl-checkpoint-tq", daemon=True).start()
            controller = _controller()
            if controller != self._controller:
                old, self._client = self._client, _join(controller, deadline)
                self._controller = controller
                if old:
                    self._loop.call_soon_threadsafe(old.close)
            future = asyncio.run_coroutine_threadsafe(work(self._client), self._loop)
        try:
            while not future.done() and not wait([future], _LOOK_EVERY).done:
                if _controller() != controller:
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise StorageError(f"TransferQueue did not answer within {patience:.3g} s")
            return future.result()
        except CancelledError:
            raise StorageError("TransferQueue was restarted before it answered") from None
        finally:
            future.cancel()


connection = _Connection()
