"""Checkpoints a `generate` run from a thread, while decoding goes on."""

import threading
from collections.abc import Mapping
from typing import Any, Self

from rl_checkpoint import UNCHANGED, Capture, Checkpointer
from rl_checkpoint.cli.generate.report import Report
from rl_checkpoint.config import DEFAULT_TIMEOUT
from rl_checkpoint.errors import CheckpointError, FencedError, SaveError
from rl_checkpoint.runtime.pool import spawn
from rl_checkpoint.site.preemption import Preemption

# The weights never change, so this is every checkpoint's step and policy version. Each replaces the last.
_STEP = 0


class Saver:
    """A context manager that saves on entry, every `seconds` while its block runs, and on any exit."""

    def __init__(
        self,
        run: Checkpointer,
        capture: Capture,
        state: Mapping[str, Any],
        seconds: float,
        preemption: Preemption,
        report: Report,
    ) -> None:
        self._run = run
        self._capture = capture
        self._state = dict(state)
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
            self._report(
                "warning", message=f"a checkpoint failed, so the newest tokens are not saved: {error}"
            )

    def _save(self) -> None:
        timeout = self._preemption.timeout if self._preemption.requested else DEFAULT_TIMEOUT
        # It lists no calls. One that began after the list was made would pass for trained, and be lost.
        saved = self._run.save(
            _STEP, [self._capture], state=self._state, policy_version=_STEP, timeout=timeout
        )
        self._state = dict.fromkeys(self._state, UNCHANGED)
        self._report("saved", tokens=saved.tokens, calls=saved.calls, seconds=saved.seconds)
        if saved.behind:
            raise SaveError(f"{saved.behind:,} samples are behind, because the store is slow or failing")
