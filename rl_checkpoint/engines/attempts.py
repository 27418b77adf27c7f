"""Sends a call's requests one after another, until one of them ends the call."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError, TransientError

T = TypeVar("T")


class Attempts:
    """Runs each request as a task of its own, so that `interrupt` can end it while its call goes on."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._running: set[asyncio.Task[Any]] = set()
        self.may_start = asyncio.Event()
        """While it is clear, calls wait between two requests."""
        self.may_start.set()

    async def run(
        self,
        attempt: Callable[[], Coroutine[Any, Any, T]],
        length: Callable[[], int],
        warn: Callable[[str], None],
    ) -> T:
        """Returns the result of the first attempt that is not interrupted, and raises no `TransientError`.

        A failure counts against `retries` only if the response's `length` is no more than it has been before.
        """
        failures = 0
        furthest = length()
        while True:
            while not self.may_start.is_set():
                await self.may_start.wait()
            task = asyncio.create_task(attempt())
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            try:
                return await task
            except asyncio.CancelledError:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
            except TransientError as error:
                failures = 0 if length() > furthest else failures + 1
                furthest = max(length(), furthest)
                if failures > self._retries:
                    raise EngineError(f"{error} (tried {failures} times)") from None
                warn(f"will go on from {length()} tokens: {error}")
                await asyncio.sleep(config.ENGINE_BACKOFF.pause(failures))

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def interrupt(self) -> None:
        """Cancels the requests, and waits until they have ended."""
        self.cancel()
        if self._running:
            await asyncio.wait(self._running)
