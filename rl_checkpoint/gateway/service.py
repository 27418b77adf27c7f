"""Runs a gateway in this process: the control and one replica, on one event loop."""

import asyncio
import ctypes
import gc
import logging
import resource
import socket
from contextlib import suppress

from rl_checkpoint import config
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.members import Member
from rl_checkpoint.gateway.replica import Replica
from rl_checkpoint.gateway.server import Server
from rl_checkpoint.gateway.settings import MAX_CONNECTIONS, MAX_RUNNING, TRAFFIC_LOG, Settings
from rl_checkpoint.gateway.storage import Storage, in_thread

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 2**19, _M_TRIM_THRESHOLD: 2**23}
"""By itself, glibc keeps what each thread has freed, and large blocks too. That doubles our memory."""


def prepare_process() -> None:
    """Sets up the log, the sockets' limit, the allocator, and a garbage collector that runs less often."""
    logging.basicConfig(format="rl-checkpoint: %(message)s")
    logging.getLogger(TRAFFIC_LOG).setLevel(logging.INFO)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 2 * (MAX_CONNECTIONS + MAX_RUNNING)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard) if hard > 0 else wanted), hard)
        )
    with suppress(AttributeError):  # Other C libraries have no such function.
        for option, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


class Service:
    """Call `start`, which returns the port, then `run` until it is time to `stop`."""

    def __init__(self, settings: Settings, listener: socket.socket | None = None) -> None:
        self._settings = settings
        self._listener = listener

    async def start(self) -> int:
        self._storage = Storage(self._settings)
        self.control = Control(self._settings, self._storage)
        capture = self._storage.run.capture("replica-0")
        replica = Replica(capture, self._settings, self.control)
        self._server = Server(replica, self._settings)
        self.control.members[capture.name] = Member(replica, capture)
        try:
            await self.control.start()
            return await self._server.listen(self._listener or self._settings.port)
        except BaseException:
            await replica.close()
            await self._close()
            raise

    async def run(self) -> None:
        await self.control.run()

    async def warm_up(self) -> None:
        await self.control.warm_up()

    async def save(self) -> None:
        await self.control.save()

    async def drain(self) -> None:
        await self._server.drain()

    async def stop(self) -> None:
        """Stops serving, and saves a last time."""
        try:
            await self._server.close()
            await self.control.last_save()
        finally:
            await self._close()

    async def _close(self) -> None:
        await self.control.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(in_thread(self._storage.run.close), 2 * config.CLOSE_TIMEOUT)
