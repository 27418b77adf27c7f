"""Ends a `generate` process that is asked to stop while its main thread is too busy to notice."""

import os
import threading
from collections.abc import Callable
from typing import Self

from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn
from rl_checkpoint.site.preemption import Preemption


class Watchdog:
    """Watches for a pre-emption from a background thread, for as long as its `with` block runs.

    Loading a model, a long decoding step and a store that hangs cannot be interrupted safely. The store
    survives a kill at any moment, though. So if the main thread does not leave the block in time, the
    watchdog saves a checkpoint, calls `report_stop` and ends the process.
    """

    def __init__(self, preemption: Preemption, report_stop: Callable[[], None]) -> None:
        self.save: Callable[[], None] | None = None
        """Saves a checkpoint. While it is None, a pre-emption ends the process at once.

        So set it first, then check `Preemption.requested`, and only then generate the first token.
        """
        self._preemption = preemption
        self._report_stop = report_stop
        self._clock = Clock()
        self._exited = threading.Event()

    def __enter__(self) -> Self:
        self._watching = spawn(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._exited.set()
        self._watching.result()

    def _watch(self) -> None:
        preemption = self._preemption
        while not preemption.requested:
            if self._exited.wait(self._clock.poll):
                return
        if self.save is not None:
            if self._exited.wait(preemption.timeout):
                return
            spawn(self.save).wait(Deadline(self._clock, 3 * preemption.timeout))
        if not self._exited.is_set():
            # Printing blocks if the program that reads the output hangs, so it needs a timeout too.
            spawn(self._report_stop).wait(Deadline(self._clock, 2 * preemption.timeout))
            os._exit(preemption.exit_status)
