"""Checkpoints a `generate` run from a thread, while decoding goes on."""

import threading
from typing import Self

from rl_checkpoint.cli.generate.ledger import Ledger
from rl_checkpoint.cli.generate.report import Report
from rl_checkpoint.config import DEFAULT_TIMEOUT
from rl_checkpoint.errors import CheckpointError, FencedError, SaveError
from rl_checkpoint.runtime.pool import spawn
from rl_checkpoint.site.preemption import Preemption


class Saver:
    """A context manager that saves on entry, every `seconds` while its block runs, and on any exit."""

    def __init__(self, ledger: Ledger, seconds: float, preemption: Preemption, report: Report) -> None:
        self._ledger = ledger
        self._seconds = min(seconds, threading.TIMEOUT_MAX)
        self._preemption = preemption
        self._report = report
        self._one_at_a_time = threading.Lock()
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        self._save()  # If the store cannot be written, this fails before any token is generated.
        self._saving = spawn(self._loop)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._saving.result()
        self.save_or_warn()

    def check(self) -> None:
        """Raises the error that ended the background saves, if any: another run took the store, say."""
        if self._saving.done:
            self._saving.result()

    def _loop(self) -> None:
        while not self._stop.wait(self._seconds):
            self.save_or_warn()

    def save_or_warn(self) -> None:
        """Saves a checkpoint. A failure is only a warning, unless another run has taken the store.

        A full disk may clear, and the output does not depend on the store, so the run can go on.
        """
        try:
            # The watchdog saves from a thread of its own.
            with self._one_at_a_time:
                self._save()
        except FencedError:
            raise
        except (CheckpointError, OSError) as error:
            self._report.warn(f"a checkpoint failed, so the newest tokens are not saved: {error}")

    def _save(self) -> None:
        timeout = self._preemption.timeout if self._preemption.requested else DEFAULT_TIMEOUT
        saved = self._ledger.save(timeout)
        self._report("saved", tokens=saved.tokens, calls=saved.calls, seconds=saved.seconds)
        if saved.behind:
            raise SaveError(f"{saved.behind:,} samples are behind, because the store is slow or failing")
