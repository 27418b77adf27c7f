"""Steps that run in a process of their own: on its main thread, and killed when they are given up."""

import asyncio
import inspect
import os
import time
from collections.abc import Callable
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.rollouts.user_code import Outcome, on_the_loop, within
from rl_checkpoint.runtime.pool import spawn, spawn_future


class Processes:
    """A worker's helper processes. There is at most one for each core, and each serves many steps."""

    def __init__(self) -> None:
        self._idle: list[Any] = []
        self._slots: asyncio.Semaphore | None = None

    async def run(self, call: Callable[[], Any], seconds: float) -> Outcome:
        """The time limit covers neither the wait for a process, nor importing the function's modules."""
        try:
            import loky
        except ImportError:
            raise InvalidValueError(
                "process=True needs the extra: pip install 'rl-checkpoint[process]'"
            ) from None
        self._slots = self._slots or asyncio.Semaphore(loky.cpu_count())
        async with self._slots:
            if self._idle:
                executor = self._idle.pop()
            else:
                executor = loky.ProcessPoolExecutor(1, initializer=_exit_with_parent, initargs=(os.getpid(),))

            async def ask(function: Callable[..., Any]) -> Outcome:
                return await on_the_loop(lambda: asyncio.wrap_future(executor.submit(function, call)))

            is_sound = False
            try:
                answer, error = await ask(callable)
                if error is None:
                    answer, error = await within(seconds, ask(_call))
                is_sound = error is None
                return answer if is_sound else (None, error)
            finally:
                if is_sound:
                    self._idle.append(executor)
                else:
                    await asyncio.wrap_future(spawn_future(executor.shutdown, kill_workers=True))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().shutdown(kill_workers=True)


def _call(call: Callable[[], Any]) -> Outcome:
    try:
        return asyncio.run(call()) if inspect.iscoroutinefunction(call) else call(), None
    except BaseException as error:
        return None, error


def _exit_with_parent(parent: int) -> None:
    """Ends a helper process when its worker has been killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    spawn(watch)
