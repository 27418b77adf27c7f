"""Running a user's function so that nothing it does can stop the worker's event loop or its engine."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from rl_checkpoint.runtime.pool import spawn_future

Outcome = tuple[Any, BaseException | None]
"""A result and None, or None and an error. An error is a value here, since asyncio mistakes some kinds."""


def name_of(function: Callable[..., Any]) -> str:
    """A name that is the same in every process. A module's name is not: a script's is `__main__`."""
    function = _unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


def code_of(function: Callable[..., Any]) -> int:
    """Tells functions apart, but not the closures or bound methods that are made anew from one."""
    function = _unwrapped(function)
    return id(getattr(function, "__code__", function if isinstance(function, type) else type(function)))


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


async def result_of(value: Any) -> Any:
    """A user's functions may be written with or without `async`."""
    return await value if inspect.isawaitable(value) else value


async def on_the_loop(call: Callable[[], Any]) -> Outcome:
    """It raises only if its own task is cancelled."""
    try:
        return await result_of(call()), None
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (
            isinstance(error, asyncio.CancelledError)
            and (task := asyncio.current_task())
            and task.cancelling()
        ):
            raise
        return None, error


async def anywhere(call: Callable[[], Any]) -> Outcome:
    """A function that may block gets a thread of its own. Engines need those of asyncio's small pool."""
    if inspect.iscoroutinefunction(call):
        return await on_the_loop(call)

    def block() -> Outcome:
        try:
            return call(), None
        except BaseException as error:
            return None, error

    result, error = await asyncio.wrap_future(spawn_future(contextvars.copy_context().run, block))
    return await on_the_loop(lambda: result) if error is None else (None, error)


def stems_from(error: BaseException | None, causes: list[BaseException]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(stems_from(one, causes) for one in error.exceptions)
    return error is not None and (error in causes or stems_from(error.__cause__, causes))
