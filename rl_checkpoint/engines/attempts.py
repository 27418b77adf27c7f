"""The retry loop for a call's requests, which `StreamingEngine` and the gateway share.

A call may need several requests, because one fails or a weight update interrupts it. Each *attempt* sends one
request, which continues from the tokens that the earlier ones brought.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError, TransientError

T = TypeVar("T")


class Attempts:
    """Runs each attempt as a task of its own, so that `interrupt` can end it while its call goes on."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._running: set[asyncio.Task[Any]] = set()
        self.may_start = asyncio.Event()
        """Clear this event to make calls wait before their next attempt."""
        self.may_start.set()

    async def run(
        self,
        attempt: Callable[[], Coroutine[Any, Any, T]],
        length: Callable[[], int],
        warn: Callable[[str], None],
    ) -> T:
        """Repeats `attempt` until it returns, and returns its result.

        An interrupted attempt is always repeated. One that raises `TransientError` is repeated after a
        back-off.

        Args:
            attempt: Sends one request.
            length: Returns the call's number of tokens. A failure counts against the retries only if this has
                not reached a new high, so a call that makes progress is never given up.
            warn: Gets a message for each failure that is retried.

        Raises:
            EngineError: The retries are used up.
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
                # If only the attempt was cancelled, by `interrupt`, the loop goes on.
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
        """Cancels the running attempts without waiting for them. Their calls go on with new attempts."""
        for task in self._running:
            task.cancel()

    async def interrupt(self) -> None:
        """Cancels the running attempts, and waits until they have ended."""
        self.cancel()
        if self._running:
            await asyncio.wait(self._running)
