"""Running the garbage collector in the background, so that no save waits for it."""

import atexit
import logging
import os
import threading

from rl_checkpoint.config import CLOSE_TIMEOUT, DEFAULT_TIMEOUT
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import Task, spawn
from rl_checkpoint.store import garbage
from rl_checkpoint.store.layout import Store

log = logging.getLogger("rl_checkpoint")


class Sweeper:
    """Runs one sweep at a time. Of the requests that come meanwhile, the last covers the others."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._lifetime = store, Deadline(clock)
        self._lock = threading.Lock()
        self._next: list[garbage.Target] | None = None
        self._task: Task[None] | None = None
        self._is_failing = False
        self.lacks_reserve = False
        """Set it to have the store's reserve made again after the next sweep."""

    def request(self, targets: list[garbage.Target]) -> None:
        with self._lock:
            self._next = targets
            if self._task is None or self._task.done:
                _busy.add(self)
                self._task = spawn(self._run)

    def wait(self, deadline: Deadline) -> bool:
        """Whether all that was requested so far has been done in time."""
        task = self._task
        return task is None or task.wait(deadline)

    def stop(self) -> None:
        self._lifetime.cancel()

    def _take(self) -> list[garbage.Target] | None:
        with self._lock:
            targets, self._next = self._next, None
            if targets is None:
                self._task = None
                _busy.discard(self)
            return targets

    def _run(self) -> None:
        while targets := self._take():
            errors = garbage.collect(targets, Deadline(self._lifetime.clock, DEFAULT_TIMEOUT, self._lifetime))
            if errors and not (self._is_failing or self._lifetime.cancelled):
                log.warning("some old files stay until the next save: %s", "; ".join(map(str, errors)))
            self._is_failing = bool(errors)
            if self.lacks_reserve:
                self.lacks_reserve = not self._store.keep_reserve()


_busy: set[Sweeper] = set()
os.register_at_fork(after_in_child=_busy.clear)


@atexit.register
def _let_sweeps_end() -> None:
    """Without this, a program that saves once and exits without `close` would never sweep."""
    deadline = Deadline(Clock(), CLOSE_TIMEOUT)
    for sweeper in list(_busy):
        sweeper.wait(deadline)
