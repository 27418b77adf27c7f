"""The library's threads. All are daemons, so storage that hangs never keeps the process from exiting.

Each task has a thread of its own, because a task that hangs must not hold up another.

Ctrl-C can strike the main thread between any two calls, also inside `threading.Condition`, which it
then leaves locked. So starting a task and waiting for it use only calls that are atomic.

A process can run out of threads. The task then fails with that error, so whoever waits for it must wait for
its result. For work that nobody waits for in that way, use `spawn_or_raise`.
"""

import _thread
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
"""For `map_at_once`. Each request holds a file or a socket, and a process may often open only 1,024."""

_ITEMS_PER_TURN = 32


class Promise(Generic[T]):
    """A result that one thread gives, and another waits for."""

    def __init__(self) -> None:
        self.done = False
        self._value: T | None = None
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def give(self, value: T | None, error: BaseException | None = None) -> None:
        self._value = value
        self._error = error
        self.done = True
        self._pending.release()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def wait(self, deadline: Deadline | None = None) -> bool:
        """Whether the result came in time."""
        while not self.done:
            if deadline is None:
                self._pending.acquire(timeout=Clock.poll)
            elif remaining := deadline.remaining:
                self._pending.acquire(timeout=min(deadline.clock.poll, remaining))
            else:
                return False
        return True

    def result(self, deadline: Deadline | None = None) -> T:
        """The value, or its exception. Raises `TimedOutError` at the deadline, and the work goes on.

        Only the first caller gets the exception's traceback. Later ones get a copy without it.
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
        except Exception:  # Its constructor does not take its own `args`.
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
        _thread.start_new_thread(start, ())  # `Thread.start` waits on a `Condition`.
    except RuntimeError as error:
        give(None, error)


def spawn(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Task[T]:
    task: Task[T] = Task()
    _run_in_thread(lambda: function(*args, **kwargs), task.give)
    return task


def spawn_or_raise(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Task[T]:
    """`spawn`, but it returns only once the thread runs, and raises if it cannot be started."""
    started: Promise[None] = Promise()
    task: Task[T] = Task()

    def work() -> T:
        started.give(None)
        return function(*args, **kwargs)

    def give(value: Any, error: BaseException | None) -> None:
        (task if started.done else started).give(value, error)

    _run_in_thread(work, give)
    started.result()
    return task


def spawn_future(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """`spawn` for an event loop: give the result to `asyncio.wrap_future`."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def give(value: Any, error: BaseException | None) -> None:
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)

    _run_in_thread(lambda: function(*args, **kwargs), give)
    return future


def finish(*tasks: Promise[Any]) -> None:
    """Wait for all the tasks, and only then raise the first one's exception, so that no write outlives it."""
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
    """`map`, for requests that should share one round trip. It ends as `finish` does."""
    tasks: list[Task[R]] = []
    for item in items:
        if len(tasks) >= MOST_AT_ONCE:
            tasks[-MOST_AT_ONCE].wait()
            if tasks[-MOST_AT_ONCE].failed:
                break
        tasks.append(spawn(function, item))
    finish(*tasks)
    return [task.result() for task in tasks]


def map_ahead(function: Callable[[T], R], items: Iterable[T], width: int, deadline: Deadline) -> Iterator[R]:
    """`map`, at most `width` items ahead of the consumer. Each result renews the deadline."""
    deadline.renew()
    upcoming = (spawn(function, item) for item in items)
    pending = deque(islice(upcoming, width))
    while pending:
        result = pending.popleft().result(deadline)
        deadline.check_not_cancelled()
        pending += islice(upcoming, 1)
        yield result
        deadline.renew()  # Only now, since the consumer's time does not count against the sink.


def sharing_the_gil(items: Iterable[T]) -> Iterator[T]:
    """The same items, for a long loop. Between some of them, a thread that waits for the GIL gets it.

    A decode step gives up the GIL at each array operation. While another thread runs Python code, it then
    waits for the interpreter's switch interval, 5 ms, every time.
    """
    for count, item in enumerate(items, 1):
        yield item
        if not count % _ITEMS_PER_TURN:
            time.sleep(0)
