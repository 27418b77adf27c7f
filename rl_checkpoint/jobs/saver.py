"""Saves a job's checkpoints from a thread, on a timer and on request, while the job goes on.

The `generate` command and the gateway use it, since neither has a training loop that would call `save`.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from rl_checkpoint import Saved
from rl_checkpoint.errors import CheckpointError, FencedError
from rl_checkpoint.runtime.threads import spawn_or_raise

log = logging.getLogger("rl_checkpoint")


class Saver:
    """Calls `save` every `every` seconds while its `with` block runs, and once more when the block ends.

    A full disk or a store that is down may recover, so such a failure only calls `warn`, once for each
    outage. Any other error, such as that another writer has taken the store, ends the saving, and `check`
    raises it.
    """

    def __init__(
        self, save: Callable[[], Saved], every: float, warn: Callable[[str], None] = log.warning
    ) -> None:
        self._save = save
        self._every = min(every, threading.TIMEOUT_MAX)
        self._warn = warn
        self._condition = threading.Condition()
        self._requested: Future[bool] | None = None
        """The result of the save that has been requested, and has not begun."""
        self._is_stopping = False
        self._fatal_error: Exception | None = None
        self.error: str | None = None
        """Why the last save failed, if it did."""

    def __enter__(self) -> Self:
        self._thread = spawn_or_raise(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop().result()
        self.check()

    def request(self) -> Future[bool]:
        """Asks for a save that begins after this call. The future says whether it has succeeded.

        Requests that wait together share one save.
        """
        with self._condition:
            if self._requested is None:
                self._requested = Future()
                # The future is shared, so a waiter that gives up must not be able to cancel it.
                self._requested.set_running_or_notify_cancel()
            self._condition.notify()
            return self._requested

    def stop(self) -> Future[bool]:
        """As `request`, but that save is the last, and the thread then ends."""
        with self._condition:
            self._is_stopping = True
            return self.request()

    def check(self) -> None:
        """Raises the error that has ended the saving, if any."""
        if self._fatal_error:
            raise self._fatal_error

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._condition:
                self._condition.wait_for(lambda: self._requested, self._every)
                result = self.request()
                is_last = self._is_stopping
                if not is_last:  # After the last save, any further request gets its result.
                    self._requested = None
            try:
                result.set_result(self._fatal_error is None and self._save_or_warn())
            except Exception as error:  # The warning could not be given, as on a closed pipe.
                self._fatal_error = error
                result.set_result(False)

    def _save_or_warn(self) -> bool:
        """Saves once, and returns whether all calls were saved in full."""
        problem = None
        try:
            saved = self._save()
            if saved.behind:
                problem = f"{saved.behind:,} calls are behind: {saved.error or 'the store is slow'}"
        except Exception as error:
            problem = str(error)
            if isinstance(error, FencedError) or not isinstance(error, CheckpointError | OSError):
                self._fatal_error = error
        if problem and not (self.error or self._fatal_error):
            self._warn(f"a checkpoint failed, so the newest tokens may not survive a restart: {problem}")
        self.error = problem
        return problem is None
