"""Computes `Checkpointer.metrics`: the counts of the run's saves, and the totals of its captures."""

from collections.abc import Iterator
from contextlib import contextmanager

from rl_checkpoint.capture.interface import CaptureProgress
from rl_checkpoint.capture.protocol import COUNTERS, GAUGES
from rl_checkpoint.checkpoint.handles import CaptureHandle, SilentError
from rl_checkpoint.checkpoint.results import Saved
from rl_checkpoint.format.manifest import ForwardState
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.threads import spawn


class SaveCounts:
    """The metrics of the saves so far."""

    def __init__(self) -> None:
        nothing = Saved(step=0, calls=0, tokens=0, behind=0, problems={}, error=None, seconds=0)
        self.values: dict[str, float] = {"saves": 0, "save_failures": 0} | _last_save_metrics(nothing)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wraps a save, and counts it as a failure if it raises."""
        try:
            yield
        except Exception:
            self.values["save_failures"] += 1
            raise

    def count(self, saved: Saved) -> Saved:
        """Counts a save that has been committed, and returns its result unchanged."""
        self.values |= {"saves": self.values["saves"] + 1} | _last_save_metrics(saved)
        return saved


def _last_save_metrics(saved: Saved) -> dict[str, float]:
    return {
        "last_save_seconds": saved.seconds,
        "last_save_tokens": saved.tokens,
        "last_save_behind": saved.behind,
        "last_save_problems": len(saved.problems),
    }


def totals(handles: list[CaptureHandle], forward: ForwardState, deadline: Deadline) -> dict[str, float]:
    """Adds up the metrics of the captures that answer in time. `forward` is the last checkpoint's."""
    answers = []
    at_risk = 0
    for answer in [spawn(handle.progress, deadline) for handle in handles]:
        try:
            progress = answer.result()
        except SilentError:
            continue
        answers.append(progress.metrics)
        at_risk += _at_risk(progress, forward)
    return {name: sum(metrics[name] for metrics in answers) for name in (*COUNTERS, *GAUGES)} | {
        "last_cut_seconds": max((metrics["last_cut_seconds"] for metrics in answers), default=0.0),
        "silent_captures": len(handles) - len(answers),
        "tokens_at_risk": at_risk,
    }


def _at_risk(progress: CaptureProgress, forward: ForwardState) -> int:
    """Counts the tokens that a capture has generated, and that a restart now would not bring back.

    Tokens are safe if the checkpoint has them, or if a later cut or background save has written every call
    and holds only policy versions that were saved or reported.
    """
    position = forward.position(progress.source)
    safe = position.generated
    newest = max([forward.policy_version or 0, *forward.steps.reached_versions])
    for complete_pass in progress.complete_passes if forward.rolls else ():
        if complete_pass.number >= position.first_pass:
            if complete_pass.version > newest:
                break
            safe = complete_pass.generated
    return max(0, progress.generated - safe)
