"""Saves a job's checkpoints from a thread, on a timer and on request, while the job goes on."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from rl_checkpoint import Saved
from rl_checkpoint.errors import CheckpointError, FencedError
from rl_checkpoint.runtime.pool import spawn_or_raise

log = logging.getLogger("rl_checkpoint")


class Saver:
    """Calls `save` every `every` seconds while its `with` block runs, and once more when the block ends.

    A full disk may clear, so a save that fails is a warning, which is given once for each outage. Any other
    error, such as that another writer has taken the store, ends the saving, and `check` raises it.
    """

    def __init__(
        self, save: Callable[[], Saved], every: float, warn: Callable[[str], None] = log.warning
    ) -> None:
        self._save = save
        self._every = min(every, threading.TIMEOUT_MAX)
        self._warn = warn
        self._wanted = threading.Condition()
        self._next: Future[bool] | None = None
        self._is_stopping = False
        self._fatal: Exception | None = None
        self.error: str | None = None
        """Why the last save failed, if it did."""

    def __enter__(self) -> Self:
        self._thread = spawn_or_raise(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop().result()
        self.check()

    def request(self) -> Future[bool]:
        """Whether a save that begins after this call succeeds. Requests that wait together share one save."""
        with self._wanted:
            if self._next is None:
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # One waiter that gives up must not cancel it.
            self._wanted.notify()
            return self._next

    def stop(self) -> Future[bool]:
        """Requests the last save."""
        with self._wanted:
            self._is_stopping = True
            return self.request()

    def check(self) -> None:
        """Raises the error that has ended the saving, if any."""
        if self._fatal:
            raise self._fatal

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._wanted:
                self._wanted.wait_for(lambda: self._next, self._every)
                result = self.request()
                is_last = self._is_stopping
                if not is_last:  # Later requests get the result of the last save.
                    self._next = None
            try:
                result.set_result(self._fatal is None and self._save_or_warn())
            except Exception as error:  # The warning could not be given, as on a closed pipe.
                self._fatal = error
                result.set_result(False)

    def _save_or_warn(self) -> bool:
        problem = None
        try:
            if behind := (saved := self._save()).behind:
                problem = f"{behind:,} calls are behind: {saved.error or 'the store is slow'}"
        except Exception as error:
            problem = str(error)
            if isinstance(error, FencedError) or not isinstance(error, CheckpointError | OSError):
                self._fatal = error
        if problem and not (self.error or self._fatal):
            self._warn(f"a checkpoint failed, so the newest tokens may not survive a restart: {problem}")
        self.error = problem
        return problem is None
