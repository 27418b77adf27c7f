"""Starts the library's background threads, and waits for their results.

All threads are daemons, so storage that hangs never keeps the process from exiting. There is no thread pool:
each task gets a new thread, because a task that hangs must not hold up another.

Ctrl-C can raise `KeyboardInterrupt` in the main thread between any two function calls. Inside
`threading.Condition` that leaves the lock held for ever, so starting a task and waiting for it use only
atomic calls.

If the process has run out of threads, the task fails with that error, which only shows in its result. For a
task whose result nobody waits for, use `spawn_or_raise`.
"""

import _thread
import asyncio
import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, Generic, ParamSpec, TypeVar, cast

from rl_checkpoint.errors import CheckpointError, TimedOutError
from rl_checkpoint.runtime.clock import Clock, Deadline

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

MOST_AT_ONCE = 256
"""The most threads of a `map_at_once`. Each holds a file or socket, and a process can often open only 1,024.
"""

_ITEMS_BETWEEN_YIELDS = 32


class Promise(Generic[T]):
    """A result that one thread sets and another waits for. Unlike a `Future`, it is safe under Ctrl-C."""

    def __init__(self) -> None:
        self.done = False
        self._value: T | None = None
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def give(self, value: T | None, error: BaseException | None = None) -> None:
        """Sets the value, or the error, and wakes the waiting thread. Call it only once."""
        self._value = value
        self._error = error
        self.done = True
        self._pending.release()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def wait(self, deadline: Deadline | None = None) -> bool:
        """Waits for the result, and returns whether it came before the deadline."""
        while not self.done:
            if deadline is None:
                self._pending.acquire(timeout=Clock.poll)
            elif remaining := deadline.remaining:
                self._pending.acquire(timeout=min(deadline.clock.poll, remaining))
            else:
                return False
        return True

    def result(self, deadline: Deadline | None = None) -> T:
        """Waits for the value and returns it, or raises the error that was set.

        Only the first caller gets the error's traceback. Later callers get a copy without it.

        Raises:
            TimedOutError: The deadline came first. The work goes on in its thread.
        """
        if not self.wait(deadline) and deadline:
            raise TimedOutError(
                f"the sink did not answer within {deadline.seconds:.3g} s (a slow one needs a longer timeout)"
            )
        if self._error is not None:
            raise self.detach_error()
        return cast(T, self._value)

    def detach_error(self) -> BaseException:
        """Returns the exception of a failed promise, and keeps only a copy without a traceback.

        The traceback's frames refer to this promise. That cycle would keep whole batches in memory, since
        trainers often turn the garbage collector off.
        """
        error = self._error
        assert error is not None
        try:
            self._error = copy.copy(error)
        except Exception:  # This exception's constructor does not accept its own `args`.
            self._error = CheckpointError(f"{type(error).__name__}: {error}")
        return error


class Task(Promise[T]):
    """The result of a function call that runs in the background."""


def _run_in_thread(work: Callable[[], T], give: Callable[[T | None, BaseException | None], None]) -> None:
    """Calls `give` once: with the value of `work`, its exception, or the error that no thread could start."""

    def run() -> None:
        try:
            give(work(), None)
        except BaseException as error:
            give(None, error)

    def start() -> None:
        try:
            threading.Thread(target=run, name="rl-checkpoint", daemon=True).start()
        except RuntimeError as error:
            give(None, error)

    if threading.get_ident() != threading.main_thread().ident:
        start()
        return
    try:
        # `Thread.start` waits on a `Condition`, so the main thread has a low-level thread call it.
        _thread.start_new_thread(start, ())
    except RuntimeError as error:
        give(None, error)


def spawn(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Task[T]:
    """Calls the function in a new daemon thread, and returns a task that gets its result."""
    task: Task[T] = Task()
    _run_in_thread(lambda: function(*args, **kwargs), task.give)
    return task


def spawn_or_raise(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Task[T]:
    """Like `spawn`, but returns only once the thread is running, and raises if it cannot be started."""
    started: Promise[None] = Promise()
    task: Task[T] = Task()

    def work() -> T:
        started.give(None)
        return function(*args, **kwargs)

    def give(value: Any, error: BaseException | None) -> None:
        waiting: Promise[Any] = task if started.done else started
        waiting.give(value, error)

    _run_in_thread(work, give)
    started.result()
    return task


def spawn_future(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Like `spawn`, for use from an event loop: pass the result to `asyncio.wrap_future`."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def give(value: Any, error: BaseException | None) -> None:
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)

    _run_in_thread(lambda: function(*args, **kwargs), give)
    return future


def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
    """Runs blocking work off the event loop. Unlike `asyncio.to_thread`, a hang cannot block the exit."""
    return asyncio.wrap_future(spawn_future(function, *args, **kwargs))


def wait_all(*tasks: Promise[Any]) -> None:
    """Waits for all the tasks, and then raises the error of the first that failed, if any did.

    Raising any sooner would leave the other tasks writing after the caller has reported its failure.
    """
    for task in tasks:
        task.wait()
    try:
        for task in tasks:
            task.result()
    finally:
        for task in tasks:
            if task.failed:
                task.detach_error()


def map_at_once(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Calls the function on all items in parallel, so that storage requests share one round trip.

    Like `wait_all`, it raises only after every task that it started has ended.
    """
    tasks: list[Task[R]] = []
    for item in items:
        if len(tasks) >= MOST_AT_ONCE:
            tasks[-MOST_AT_ONCE].wait()
            if tasks[-MOST_AT_ONCE].failed:
                break
        tasks.append(spawn(function, item))
    wait_all(*tasks)
    return [task.result() for task in tasks]


def map_ahead(function: Callable[[T], R], items: Iterable[T], width: int, deadline: Deadline) -> Iterator[R]:
    """Yields the function's results in order, computing at most `width` of them ahead of the consumer.

    Each result renews the deadline, so `TimedOutError` is raised only if the work stops making progress.
    """
    deadline.renew()
    upcoming = (spawn(function, item) for item in items)
    pending = deque(islice(upcoming, width))
    while pending:
        result = pending.popleft().result(deadline)
        deadline.check_not_cancelled()
        pending += islice(upcoming, 1)
        yield result
        # The deadline is renewed after the yield, so the consumer's time does not count against the sink.
        deadline.renew()


def sharing_the_gil(items: Iterable[T]) -> Iterator[T]:
    """Yields the same items, and lets other threads take the GIL every few items. Use it in long loops.

    An engine's decode step gives up the GIL at each array operation. If another thread is running Python
    code, the engine then waits for the interpreter's switch interval, 5 ms, every time.
    """
    for count, item in enumerate(items, 1):
        yield item
        if not count % _ITEMS_BETWEEN_YIELDS:
            time.sleep(0)
