"""Work in a thread that never holds up the process's exit, as a pool's threads would."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from rl_checkpoint.errors import StorageError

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


def result_of(future: Future[T], patience: float = math.inf) -> T:
    """The result, waited for in short stretches so that an interrupt gets through on every platform.

    `patience` is for work on a sink, which may hang. The work goes on after it has run out.
    """
    deadline = time.monotonic() + patience
    while not future.done():
        if time.monotonic() > deadline:
            raise StorageError(f"the sink did not answer within {patience:.3g} s")
        try:
            future.exception(0.05)
        except TimeoutError:
            continue
    return future.result()
