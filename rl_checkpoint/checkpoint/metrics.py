"""A run's metrics: the `Checkpointer`'s own, and the totals of its captures."""

from collections.abc import Iterator
from contextlib import contextmanager

from rl_checkpoint.capture.counters import COUNTERS, GAUGES
from rl_checkpoint.capture.interface import Progress
from rl_checkpoint.checkpoint.handles import Handle, SilentError
from rl_checkpoint.checkpoint.results import Saved
from rl_checkpoint.format.manifest import Forward
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import spawn


class SaveCounts:
    """The metrics of the saves so far."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {"saves": 0, "save_failures": 0} | _last(
            Saved(0, 0, 0, 0, {}, None, 0)
        )

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.values["save_failures"] += 1
            raise

    def count(self, saved: Saved) -> Saved:
        self.values |= {"saves": self.values["saves"] + 1} | _last(saved)
        return saved


def _last(saved: Saved) -> dict[str, float]:
    return {
        "last_save_seconds": saved.seconds,
        "last_save_tokens": saved.tokens,
        "last_save_behind": saved.behind,
        "last_save_problems": len(saved.problems),
    }


def totals(handles: list[Handle], forward: Forward, deadline: Deadline) -> dict[str, float]:
    heard, at_risk = [], 0
    for answer in [spawn(handle.progress, deadline) for handle in handles]:
        try:
            progress = answer.result()
        except SilentError:
            continue
        heard.append(progress.metrics)
        at_risk += _at_risk(progress, forward)
    return {name: sum(one[name] for one in heard) for name in (*COUNTERS, *GAUGES)} | {
        "last_cut_seconds": max((one["last_cut_seconds"] for one in heard), default=0.0),
        "silent_captures": len(handles) - len(heard),
        "tokens_at_risk": at_risk,
    }


def _at_risk(progress: Progress, forward: Forward) -> int:
    """The tokens that a capture has generated, and that a restore would not bring back."""
    position = forward.position(progress.source)
    safe = position.generated
    newest = max([forward.policy_version or 0, *forward.steps.reached_versions])
    for one in progress.complete_passes if forward.rolls else ():
        if one.number >= position.first_pass:
            if one.version > newest:
                break
            safe = one.generated
    return max(0, progress.generated - safe)
