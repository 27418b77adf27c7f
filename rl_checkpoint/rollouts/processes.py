"""Steps that run in a process of their own: on its main thread, and killed when they are given up."""

import asyncio
import inspect
import math
import os
import time
from collections.abc import Callable
from typing import Any

from rl_checkpoint.errors import InfrastructureError, InvalidValueError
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
            while True:  # An idle process may have been killed, which says nothing about this step.
                is_new = not self._idle
                if is_new:
                    executor = loky.ProcessPoolExecutor(
                        1, initializer=_exit_with_parent, initargs=(os.getpid(),)
                    )
                else:
                    executor = self._idle.pop()
                _, error = await _ask(executor, callable, call, math.inf)
                if error is None:
                    break
                if is_new:
                    raise InfrastructureError(f"a process could not take the step: {error!r}") from error
            outcome, error = await _ask(executor, _call, call, seconds)
            if error is not None:
                return None, error
            self._idle.append(executor)
            return outcome  # type: ignore[no-any-return]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().shutdown(kill_workers=True)


async def _ask(executor: Any, function: Callable[..., Any], call: object, seconds: float) -> Outcome:
    """Unless the process answers, it is killed."""
    is_sound = False
    try:
        answering = on_the_loop(lambda: asyncio.wrap_future(executor.submit(function, call)))
        answer, error = await within(seconds, answering)
        is_sound = error is None
        return answer, error
    finally:
        if not is_sound:
            await asyncio.wrap_future(spawn_future(executor.shutdown, kill_workers=True))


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
