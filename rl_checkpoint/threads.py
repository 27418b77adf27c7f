"""Work in a thread that never holds up the process's exit, as a pool's threads would."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rl-checkpoint", daemon=True).start()
    return future


def result_of(future: Future[T]) -> T:
    """The result, waited for in short stretches so that an interrupt gets through on every platform."""
    while not future.done():
        try:
            future.exception(0.05)
        except TimeoutError:
            continue
    return future.result()
