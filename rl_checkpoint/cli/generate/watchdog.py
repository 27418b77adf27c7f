"""Ends a `generate` that is asked to stop while its main thread is too busy to look."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Self

from rl_checkpoint.runtime.threads import in_thread
from rl_checkpoint.site.preemption import Preemption

_POLL_SECONDS = 0.05


class Watchdog:
    """Neither loading a model, nor a long step, nor a store that hangs can be interrupted safely.

    The store is safe against a kill at any moment, so this saves from its own thread and ends the process.
    """

    def __init__(self, preemption: Preemption, farewell: Callable[[], None]) -> None:
        self.save: Callable[[], None] | None = None
        """Set it, and then look at the `Preemption`, before the first token is generated."""
        self._preemption = preemption
        self._farewell = farewell
        self._left = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rl-checkpoint-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._thread.join()

    def _watch(self) -> None:
        preemption = self._preemption
        while not preemption.requested:
            if self._left.wait(_POLL_SECONDS):
                return
        if self.save is not None:
            if self._left.wait(preemption.timeout):
                return
            wait([in_thread(self.save)], 3 * preemption.timeout)
        if not self._left.is_set():
            # Whoever reads the output may hang too.
            wait([in_thread(self._farewell)], 2 * preemption.timeout)
            os._exit(preemption.exit_status)
