"""Running a user's function so that nothing it does can stop the worker's event loop or its engine."""

import asyncio
import contextvars
import inspect
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from rl_checkpoint.runtime.pool import spawn_future, spawn_or_raise

Outcome = tuple[Any, BaseException | None]
"""A result and None, or None and an error. An error is a value here, since asyncio mistakes some kinds."""


def name_of(function: Callable[..., Any]) -> str:
    """A name that is the same in every process. A module's name is not: a script's is `__main__`."""
    function = unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


def code_of(function: Callable[..., Any]) -> int:
    """Tells functions apart, but not the closures or bound methods that are made anew from one."""
    function = unwrapped(function)
    return id(getattr(function, "__code__", function if isinstance(function, type) else type(function)))


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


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


class OwnThread:
    """Runs blocking functions one after another on one thread, which some clients insist on."""

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] | None = None
        self._last: Future[Outcome] | None = None

    @property
    def is_busy(self) -> bool:
        """A function runs on after its caller has given it up."""
        return self._last is not None and not self._last.done()

    async def until_idle(self) -> None:
        if self._last and self.is_busy:
            await asyncio.wrap_future(self._last)

    def submit(self, function: Callable[[], Outcome]) -> Future[Outcome]:
        if self._work is None:
            work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
            spawn_or_raise(_run_each, work)
            self._work = work
        future: Future[Outcome] = Future()
        future.set_running_or_notify_cancel()
        self._work.put(lambda: future.set_result(function()))
        self._last = future
        return future

    def end(self) -> None:
        """The thread ends after its present function. The next one gets a new thread."""
        if self._work is not None:
            self._work.put(None)
            self._work = None


def _run_each(work: SimpleQueue[Callable[[], None] | None]) -> None:
    for function in iter(work.get, None):
        function()


async def anywhere(call: Callable[[], Any], thread: OwnThread | None = None) -> Outcome:
    """A function that may block runs on `thread`, or on a new one. Engines need those of asyncio's pool."""
    if inspect.iscoroutinefunction(call):
        return await on_the_loop(call)

    def block() -> Outcome:
        try:
            return call(), None
        except BaseException as error:
            return None, error

    start: Callable[..., Future[Outcome]] = thread.submit if thread else spawn_future
    result, error = await asyncio.wrap_future(start(partial(contextvars.copy_context().run, block)))
    return await on_the_loop(lambda: result) if error is None else (None, error)


async def within(seconds: float, work: Awaitable[Outcome]) -> Outcome:
    try:
        async with asyncio.timeout(None if math.isinf(seconds) else seconds):
            return await work
    except TimeoutError:
        return None, TimeoutError(f"it did not end within {seconds:g} s")


def with_keyword(call: Callable[..., Any], name: str, value: Callable[[], str]) -> Callable[..., Any]:
    """Binds the keyword if the function has a parameter of that name."""
    try:
        return partial(call, **{name: value()}) if name in inspect.signature(call).parameters else call
    except ValueError:  # Some built-in functions have no signature.
        return call


def stems_from(error: BaseException | None, causes: list[BaseException]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(stems_from(one, causes) for one in error.exceptions)
    return error is not None and (error in causes or stems_from(error.__cause__, causes))
