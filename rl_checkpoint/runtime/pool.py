"""The library's threads. All are daemons, so storage that hangs never keeps the process from exiting.

Each task has a thread of its own, because a task that hangs must not hold up another.

Ctrl-C can strike the main thread between any two calls, also inside `threading.Condition`, which it
then leaves locked. So starting a task and waiting for it use only calls that are atomic.
"""

import _thread
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Generic, ParamSpec, TypeVar, cast

from rl_checkpoint.errors import TimedOutError
from rl_checkpoint.runtime.clock import Clock, Deadline

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class Task(Generic[T]):
    """A function call that runs in the background."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.done = False
        self._value: T | None = None
        self._errors: list[BaseException] = []
        self._running = threading.Lock()
        self._running.acquire()
        if threading.get_ident() == threading.main_thread().ident:
            _thread.start_new_thread(self._start, (work,))  # `Thread.start` waits on a `Condition`.
        else:
            self._start(work)

    def _start(self, work: Callable[[], T]) -> None:
        try:
            threading.Thread(target=self._run, args=(work,), name="rl-checkpoint", daemon=True).start()
        except RuntimeError as error:  # The process has run out of threads.
            self._errors.append(error)
            self._end()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._errors.append(error)
        self._end()

    def _end(self) -> None:
        self.done = True
        self._running.release()

    def wait(self, deadline: Deadline | None = None) -> bool:
        """Whether the task ended in time. If it did not, it goes on."""
        while not self.done:
            if deadline is None:
                self._running.acquire(timeout=Clock.poll)
            elif remaining := deadline.remaining:
                self._running.acquire(timeout=min(deadline.clock.poll, remaining))
            else:
                return False
        return True

    def result(self, deadline: Deadline | None = None, waiting_for: str = "the sink") -> T:
        """The function's value, or its exception. Raises `TimedOutError` at the deadline.

        Ask only once: the task lets go of the exception, whose traceback would else keep both alive.
        """
        if not self.wait(deadline) and deadline:
            raise TimedOutError(f"{waiting_for} did not answer within {deadline.seconds:.3g} s")
        if self._errors:
            raise self._errors.pop()
        return cast(T, self._value)


def spawn(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Task[T]:
    return Task(lambda: function(*args, **kwargs))


def map_ahead(function: Callable[[T], R], items: Iterable[T], width: int, deadline: Deadline) -> Iterator[R]:
    """`map`, at most `width` items ahead of the consumer. Each result renews the deadline."""
    upcoming = (spawn(function, item) for item in items)
    pending = deque(islice(upcoming, width))
    while pending:
        result = pending.popleft().result(deadline)
        deadline.renew()
        if deadline.cancelled:
            raise TimedOutError("the operation was cancelled")
        pending += islice(upcoming, 1)
        yield result
        deadline.renew()  # The consumer's own time is no silence of the sink.
