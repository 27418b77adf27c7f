"""Runs a user's function so that nothing it does can stop the worker's event loop or its engine.

Steps and the methods of environments run through here: on the event loop if they are `async`, and otherwise
on a thread. A step with `process=True` runs in a helper process. All three ways return an `Outcome`.
"""

import asyncio
import contextvars
import inspect
import math
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from rl_checkpoint.errors import InfrastructureError, InvalidValueError
from rl_checkpoint.runtime.threads import spawn, spawn_future, spawn_or_raise

Outcome = tuple[Any, BaseException | None]
"""`(result, None)` or `(None, error)`.

The error is returned and not raised, because asyncio takes some kinds, such as `CancelledError` and
`SystemExit`, as meant for itself.
"""


def name_of(function: Callable[..., Any]) -> str:
    """Returns a name that is the same in every process. It omits the module, which may be `__main__`."""
    function = unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


def code_of(function: Callable[..., Any]) -> int:
    """Returns an id for the function's code, which all closures and bound methods made from it share."""
    function = unwrapped(function)
    return id(getattr(function, "__code__", function if isinstance(function, type) else type(function)))


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function inside any number of `partial`s."""
    while isinstance(function, partial):
        function = function.func
    return function


async def result_of(value: Any) -> Any:
    """Awaits the value if it is awaitable, since a user's function may or may not be `async`."""
    return await value if inspect.isawaitable(value) else value


async def run_on_loop(call: Callable[[], Any]) -> Outcome:
    """Runs `call` on the event loop. Only a cancellation of the current task is raised and not returned."""
    try:
        return await result_of(call()), None
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        return None, error


class DedicatedThread:
    """Runs blocking functions one after another on the same thread, which some sandbox clients require."""

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] | None = None
        self._last: Future[Outcome] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a function is running. It runs on even after its caller has timed out."""
        return self._last is not None and not self._last.done()

    async def until_idle(self) -> None:
        """Waits until the last submitted function has ended."""
        if self._last and self.is_busy:
            await asyncio.wrap_future(self._last)

    def submit(self, function: Callable[[], Outcome]) -> Future[Outcome]:
        """Queues a function, and starts the thread if there is none."""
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
        """Lets the thread exit after its current function. The next `submit` starts a new thread."""
        if self._work is not None:
            self._work.put(None)
            self._work = None


def _run_each(work: SimpleQueue[Callable[[], None] | None]) -> None:
    for function in iter(work.get, None):
        function()


async def run_without_blocking(call: Callable[[], Any], thread: DedicatedThread | None = None) -> Outcome:
    """Runs `call` on the event loop if it is `async`, and otherwise on `thread` or on a new thread.

    asyncio's own thread pool is not used, because slow tools could fill it while the engines need it.
    """
    if inspect.iscoroutinefunction(call):
        return await run_on_loop(call)

    def block() -> Outcome:
        try:
            return call(), None
        except BaseException as error:
            return None, error

    start: Callable[..., Future[Outcome]] = thread.submit if thread else spawn_future
    result, error = await asyncio.wrap_future(start(partial(contextvars.copy_context().run, block)))
    return await run_on_loop(lambda: result) if error is None else (None, error)


async def with_timeout(seconds: float, work: Awaitable[Outcome]) -> Outcome:
    """Awaits `work`. After `seconds`, it cancels the work, and the outcome is a `TimeoutError`."""
    try:
        async with asyncio.timeout(None if math.isinf(seconds) else seconds):
            return await work
    except TimeoutError:
        return None, TimeoutError(f"it did not end within {seconds:g} s")


def with_keyword(call: Callable[..., Any], name: str, value: Callable[[], str]) -> Callable[..., Any]:
    """Binds the keyword `name` to `value()` if the function has a parameter of that name."""
    try:
        return partial(call, **{name: value()}) if name in inspect.signature(call).parameters else call
    except ValueError:  # Some built-in functions have no signature.
        return call


def stems_from(error: BaseException | None, causes: list[BaseException]) -> bool:
    """Whether `error` is one of `causes`, or has one among its causes or grouped errors."""
    if isinstance(error, BaseExceptionGroup):
        return any(stems_from(inner, causes) for inner in error.exceptions)
    return error is not None and (error in causes or stems_from(error.__cause__, causes))


class StepProcesses:
    """A worker's helper processes, for steps with `process=True`.

    There is at most one for each core, and each serves many steps. A step runs on the process's main thread,
    so it may use signals, and a timeout kills the process.
    """

    def __init__(self) -> None:
        self._idle: list[Any] = []
        self._slots: asyncio.Semaphore | None = None

    async def run(self, call: Callable[[], Any], seconds: float) -> Outcome:
        """Runs `call` in a helper process for at most `seconds`.

        The limit covers neither the wait for a process nor the import of the function's modules there. Raises
        `InfrastructureError` if a new process cannot load the function.
        """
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
                # Passing the call to `callable` makes the process unpickle it, which imports its modules.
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
        """Ends the idle processes."""
        while self._idle:
            self._idle.pop().shutdown(kill_workers=True)


async def _ask(executor: Any, function: Callable[..., Any], call: object, seconds: float) -> Outcome:
    """Runs `function(call)` in a helper process, and kills the process unless it answers in time."""
    has_answered = False
    try:
        answering = run_on_loop(lambda: asyncio.wrap_future(executor.submit(function, call)))
        answer, error = await with_timeout(seconds, answering)
        has_answered = error is None
        return answer, error
    finally:
        if not has_answered:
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
