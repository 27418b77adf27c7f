"""Runs the garbage collector in a background thread after each save, so that no save waits for it.

A sweep that fails or is cut short loses nothing: the next one finds the same files.
"""

import atexit
import logging
import os
import threading

from rl_checkpoint.config import CLOSE_TIMEOUT, DEFAULT_TIMEOUT
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import Task, spawn
from rl_checkpoint.store import garbage
from rl_checkpoint.store.layout import Store

log = logging.getLogger("rl_checkpoint")


class Sweeper:
    """Runs one sweep at a time. Of the requests that come meanwhile, only the last runs: it covers all."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._lifetime = Deadline(clock)
        self._lock = threading.Lock()
        self._next: list[garbage.SweepTarget] | None = None
        self._task: Task[None] | None = None
        self._is_failing = False
        self.lacks_reserve = False
        """Set this to have the store's reserve file written again after the next sweep has freed space."""

    def request(self, targets: list[garbage.SweepTarget]) -> None:
        """Asks for these targets to be swept, and returns at once."""
        with self._lock:
            self._next = targets
            if self._task is None or self._task.done:
                _busy.add(self)
                self._task = spawn(self._run)

    def wait(self, deadline: Deadline) -> bool:
        """Waits for all sweeps requested so far, and returns whether they ended before the deadline."""
        task = self._task
        return task is None or task.wait(deadline)

    def stop(self) -> None:
        """Cancels the running sweep and all later ones."""
        self._lifetime.cancel()

    def _take_request(self) -> list[garbage.SweepTarget] | None:
        with self._lock:
            targets = self._next
            self._next = None
            if targets is None:
                self._task = None
                _busy.discard(self)
            return targets

    def _run(self) -> None:
        while targets := self._take_request():
            errors = garbage.collect(targets, Deadline(self._lifetime.clock, DEFAULT_TIMEOUT, self._lifetime))
            if errors and not (self._is_failing or self._lifetime.cancelled):
                log.warning("some old files stay until the next save: %s", "; ".join(map(str, errors)))
            self._is_failing = bool(errors)
            if self.lacks_reserve:
                self.lacks_reserve = not self._store.keep_reserve()


_busy: set[Sweeper] = set()
"""The sweepers that have work left, which the process waits for briefly when it exits."""
os.register_at_fork(after_in_child=_busy.clear)


@atexit.register
def _wait_for_sweeps() -> None:
    """Without this wait, a program that saves once and exits without `close` would never sweep."""
    deadline = Deadline(Clock(), CLOSE_TIMEOUT)
    for sweeper in list(_busy):
        sweeper.wait(deadline)
