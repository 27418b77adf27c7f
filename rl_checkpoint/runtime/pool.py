"""The library's threads. All are daemons, so storage that hangs never keeps the process from exiting.

Each task has a thread of its own, because a task that hangs must not hold up another.

Ctrl-C can strike the main thread between any two calls, also inside `threading.Condition`, which it
then leaves locked. So starting a task and waiting for it use only calls that are atomic.
"""

import _thread
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, ParamSpec, TypeVar, cast

from rl_checkpoint.errors import TimedOutError
from rl_checkpoint.runtime.clock import Clock, Deadline

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

MOST_AT_ONCE = 256
"""For `map_at_once`. Each request holds a file or a socket, and a process may often open only 1,024."""


class Promise(Generic[T]):
    """A result that one thread gives, and another waits for."""

    def __init__(self) -> None:
        self.done = False
        self._value: T | None = None
        self._errors: list[BaseException] = []
        self._pending = threading.Lock()
        self._pending.acquire()

    def give(self, value: T | None, error: BaseException | None = None) -> None:
        self._value, self._errors = value, [] if error is None else [error]
        self.done = True
        self._pending.release()

    @property
    def failed(self) -> bool:
        """Whether it holds an exception that `result` has not raised yet."""
        return bool(self._errors)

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

        An exception is raised only once. Keeping it would make a reference cycle through its traceback.
        """
        if not self.wait(deadline) and deadline:
            raise TimedOutError(
                f"the sink did not answer within {deadline.seconds:.3g} s (a slow one needs a longer timeout)"
            )
        if self._errors:
            raise self._errors.pop()
        return cast(T, self._value)


class Task(Promise[T]):
    """A function call that runs in the background."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        if threading.get_ident() == threading.main_thread().ident:
            _thread.start_new_thread(self._start, (work,))  # `Thread.start` waits on a `Condition`.
        else:
            self._start(work)

    def _start(self, work: Callable[[], T]) -> None:
        try:
            threading.Thread(target=self._run, args=(work,), name="rl-checkpoint", daemon=True).start()
        except RuntimeError as error:  # The process has run out of threads.
            self.give(None, error)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self.give(work())
        except BaseException as error:
            self.give(None, error)


def spawn(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Task[T]:
    return Task(lambda: function(*args, **kwargs))


def spawn_future(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """`spawn` for an event loop: give the result to `asyncio.wrap_future`."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    spawn(run)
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
            with suppress(Exception):  # An exception that stayed in its task would be a reference cycle.
                task.result()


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
