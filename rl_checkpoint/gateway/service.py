"""Runs a gateway in this process: the control and one replica, on one event loop.

`rl-checkpoint serve` uses it unless it is given `--replicas`, for which `on_ray.py` has the same methods.
"""

import asyncio
import ctypes
import gc
import logging
import resource
import socket
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.replica_set import ReplicaHandle
from rl_checkpoint.gateway.server import GatewayServer
from rl_checkpoint.gateway.settings import MAX_CONNECTIONS, MAX_RUNNING, TRAFFIC_LOG, GatewaySettings
from rl_checkpoint.gateway.storage import Storage
from rl_checkpoint.runtime.threads import in_thread

# The numbers of the options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MALLOC_OPTIONS = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 2**19, _M_TRIM_THRESHOLD: 2**23}
"""By default, glibc keeps what each thread has freed, and large blocks too, which doubles our memory."""


def prepare_process() -> None:
    """Tunes a process for serving: its log, its limit on open files, `malloc` and the garbage collector."""
    logging.basicConfig(format="rl-checkpoint: %(message)s")
    logging.getLogger(TRAFFIC_LOG).setLevel(logging.INFO)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * (MAX_CONNECTIONS + MAX_RUNNING)  # Each client and each upstream request takes a socket.
    if hard > 0:  # A negative value stands for no limit.
        wanted = min(wanted, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    with suppress(AttributeError):  # Other C libraries have no such function.
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    # A collection holds up every stream, so it skips what was imported, and runs less often.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


class Service:
    """A gateway in this process. Call `start`, then `run` until it is time to `stop`.

    Args:
        settings: The user's choices.
        listener: A socket that is listening already. Without it, the gateway opens the port in `settings`.
    """

    def __init__(self, settings: GatewaySettings, listener: socket.socket | None = None) -> None:
        self._settings = settings
        self._listener = listener

    async def start(self) -> int:
        """Opens the store, restores its calls and begins to serve. Returns the port."""
        self._storage = Storage(self._settings)
        self.control = Control(self._settings, self._storage)
        capture = self._storage.run.capture("replica-0")
        replica = Replica(capture, self._settings, self.control)
        self._server = GatewayServer(replica, self._settings)
        self.control.replicas[capture.name] = ReplicaHandle(replica, capture)
        try:
            await self.control.start()
            return await self._server.listen(self._listener or self._settings.port)
        except BaseException:
            await replica.close()
            await self._close()
            raise

    async def run(self) -> None:
        """Does the background work until cancelled. Raises `FencedError` if it loses the store."""
        await self.control.run()

    async def warm_up(self) -> None:
        """Takes the fingerprint in advance, so that a harness's first request does not wait for it."""
        await self.control.warm_up()

    async def save(self) -> None:
        """Saves now, and waits a few seconds for that. A failure is only logged."""
        await self.control.save()

    async def drain(self) -> None:
        """Takes no more generations, and gives the open requests a moment to end."""
        await self._server.drain()

    async def stop(self) -> None:
        """Stops serving, and saves a last time. Raises `SaveError` if that save fails."""
        try:
            await self._server.close()
            await self.control.last_save()
        finally:
            await self._close()

    async def _close(self) -> None:
        await self.control.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(in_thread(self._storage.run.close), 2 * config.CLOSE_TIMEOUT)
