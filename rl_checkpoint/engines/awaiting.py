"""Lets tasks of one event loop await the calls of an engine that works in blocking steps."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress


class Stepper:
    """Runs `step` in a worker thread while any task waits for a call, so that the event loop stays free.

    `step` returns the calls that ended, each with its reason. The engine is touched only between two steps.
    """

    def __init__(
        self, step: Callable[[], dict[str, str]], abort: Callable[[str], None], *, serving: bool
    ) -> None:
        self._step, self._abort = step, abort
        self.loop = asyncio.get_running_loop()
        self._between_steps = asyncio.Lock()
        self._pausing = asyncio.Lock()
        self._serving = asyncio.Event()
        if serving:
            self._serving.set()
        self._waiting: dict[str, asyncio.Future[str]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, call_id: str, submit: Callable[[], None]) -> str:
        async with self._between_steps:
            submit()
            self._waiting[call_id] = self.loop.create_future()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_awaited())
        try:
            return await self._waiting[call_id]
        except asyncio.CancelledError:
            await self._let_go()
            raise

    async def _let_go(self) -> None:
        """After this, a cancelled call gets no more tokens. So it ignores a second cancellation."""
        while True:
            with suppress(asyncio.CancelledError):
                async with self._between_steps:
                    return self._drop_cancelled()

    @asynccontextmanager
    async def paused(self, check: Callable[[], None], resume: Callable[[], None]) -> AsyncIterator[None]:
        """No step runs inside the block. If the block raises, none runs until a later block succeeds."""
        async with self._pausing:
            check()
            self._serving.clear()
            async with self._between_steps:
                pass
            yield
            resume()
            self._serving.set()

    async def _step_while_awaited(self) -> None:
        while self._waiting:
            await self._serving.wait()
            async with self._between_steps:
                self._drop_cancelled()
                if self._waiting and self._serving.is_set():
                    step = self.loop.run_in_executor(None, self._step)
                    try:
                        await asyncio.wait([step])
                    finally:  # A thread cannot be cancelled, so the lock is held until it has ended.
                        await asyncio.wait([step])
                        self._deliver(step)

    def _deliver(self, step: asyncio.Future[dict[str, str]]) -> None:
        """An error of a step fails every call that is awaited. Each stays open, with its tokens."""
        error = step.exception()
        for call_id in list(self._waiting) if error else step.result().keys() & self._waiting.keys():
            self._abort(call_id)
            if not (ended := self._waiting.pop(call_id)).cancelled():
                if error:
                    ended.set_exception(error)
                else:
                    ended.set_result(step.result()[call_id])

    def _drop_cancelled(self) -> None:
        for call_id in [call_id for call_id, ended in self._waiting.items() if ended.cancelled()]:
            self._abort(call_id)
            del self._waiting[call_id]
