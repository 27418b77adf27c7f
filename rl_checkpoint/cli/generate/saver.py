"""Checkpoints a `generate` run from a thread, while decoding goes on."""

import threading
from collections.abc import Mapping
from typing import Any, Self

from rl_checkpoint import UNCHANGED, Capture, Checkpointer
from rl_checkpoint.cli.generate.report import Report
from rl_checkpoint.config import DEFAULT_TIMEOUT
from rl_checkpoint.errors import CheckpointError, FencedError, SaveError
from rl_checkpoint.site.preemption import Preemption

# The weights never change, so every save is of one step, and each replaces the last.
_STEP = 0


class Saver:
    """As a context: saves on entry, every `seconds` within, and on any exit."""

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
        self._thread = threading.Thread(target=self._loop, name="rl-checkpoint-saver", daemon=True)
        self._fatal: Exception | None = None

    def __enter__(self) -> Self:
        self._save()  # A store that cannot be written is an error now, before any work is at stake.
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.check()
        self.save_or_warn()

    def check(self) -> None:
        """Raises what has ended the saving for good, such as another process taking the store."""
        if self._fatal is not None:
            raise self._fatal

    def _loop(self) -> None:
        try:
            while not self._stop.wait(self._seconds):
                self.save_or_warn()
        except Exception as error:
            self._fatal = error

    def save_or_warn(self) -> None:
        """A full disk may clear, and the output does not depend on the store, so the run goes on."""
        try:
            with self._one_at_a_time:  # Else an older list of calls could be committed after a newer one.
                self._save()
        except FencedError:
            raise
        except (CheckpointError, OSError) as error:
            self._report(
                "warning", message=f"a checkpoint failed, so the newest tokens are not saved: {error}"
            )

    def _save(self) -> None:
        timeout = self._preemption.timeout if self._preemption.requested else DEFAULT_TIMEOUT
        calls = self._capture.calls()  # Naming them leaves the engine free to begin others meanwhile.
        saved = self._run.save(_STEP, [self._capture], state=self._state, calls=calls, timeout=timeout)
        self._state = dict.fromkeys(self._state, UNCHANGED)
        self._report("saved", tokens=saved.tokens, calls=saved.calls, seconds=saved.seconds)
        if saved.problems:
            call_id, why = next(iter(saved.problems.items()))
            raise SaveError(f"{len(saved.problems):,} samples were not saved whole, such as {call_id}: {why}")
        if saved.behind:
            raise SaveError(f"{saved.behind:,} samples are behind, because the store is slow or failing")
