"""Turns slime's rollouts, evaluations and saves into reports for the gateway. It does not import slime.

Step n is the weights that rollouts 0 to n - 1 have trained, so slime's checkpoint n is step n + 1.

Invariant: weights are never reported as an earlier step than they are, and a checkpoint is reported only
once slime could restore it. Each has a name of its own, so a missed report never brings a wrong call back.
"""

import logging
import uuid
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from rl_checkpoint.trainers.reporter import Reporter

log = logging.getLogger("rl_checkpoint")


class Checkpoint(NamedTuple):
    """`batches` is a digest of all batches that went into it."""

    step: int
    name: str
    batches: str = ""


class Steps:
    """Call `restore`, and then `begin` and `end` around each rollout and evaluation.

    A step is reported with a digest of the batches that led to it, in place of their call ids. Which of
    the calls that slime drops have finished is a matter of timing, and must not end a catch-up.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._served = 0
        self._label: str | None = None
        self._batches: dict[int, str] = {}
        """For each step from the served one on, the digest of the batches that lead to it."""
        self._calls: dict[int, list[str]] = {}
        """For each step, the calls that a restart from it would no longer ask for."""
        self._unfinished: Checkpoint | None = None
        """One that is still being written in the background."""
        self._unserved: Checkpoint | None = None
        """One that was reported before the servers had come to its step."""
        self._has_rollout = False
        self.runs_ahead: bool | None = None
        """Whether each rollout starts before the last is trained. It is known once one follows another."""
        self._has_given_up = False

    def restore(self, checkpoint: Checkpoint, label: str | None, identity: object) -> bool:
        """The servers hold this checkpoint, under this label. Returns whether there are steps to catch up."""
        self._served, self._label = checkpoint.step, label
        self._batches = {checkpoint.step: checkpoint.batches or checkpoint.name}
        return self._reporter.restored(checkpoint.step, checkpoint.name, identity=identity)

    def begin(self, rollout_id: int, label: str | None, *, evaluation: bool) -> str:
        """Returns a name for its requests, which is the same when a restart repeats it.

        slime tells no hook of a push of weights, so the servers' `label` must show it. If that is unknown,
        a push is assumed, which can only make a step too late.
        """
        was_pushed = self._has_rollout and (label is None or label != self._label)
        self._label = label or self._label
        if self._has_rollout and self.runs_ahead is None:
            self.runs_ahead = not was_pushed
        step = rollout_id + 1 if evaluation else rollout_id - bool(self.runs_ahead)
        if was_pushed and step > self._served:
            self._served = step
            self._batches = {at: digest for at, digest in self._batches.items() if at >= step}
            if not self._has_given_up:
                self._reporter.used([self.batches_of(step)])
                self._reporter.serving(step)
                if self._unserved:
                    self._report_finished(self._unserved)
        return f"evaluation {rollout_id} of step {self._served}" if evaluation else f"rollout {rollout_id}"

    def end(self, rollout_id: int, call_ids: Iterable[str], batch: str | None) -> None:
        """`batch` is the digest of what will be trained, or None for an evaluation."""
        self._calls.setdefault(rollout_id + 1, []).extend(call_ids)
        if batch is not None:
            self._has_rollout = True
            digest = xxhash.xxh3_128_hexdigest((self.batches_of(rollout_id) + batch).encode())
            self._batches[rollout_id + 1] = digest
        if self._has_given_up:
            self._forget_everything()

    def checkpoint(self, rollout_id: int) -> Checkpoint:
        """A new name for what slime has just saved. Store it with that, and then pass it to `saved`."""
        return Checkpoint(rollout_id + 1, uuid.uuid4().hex, self.batches_of(rollout_id + 1))

    def saved(self, checkpoint: Checkpoint, *, is_finished: bool) -> None:
        """slime finishes a save in the background only when it begins the next one."""
        finished = checkpoint if is_finished else self._unfinished
        self._unfinished = None if is_finished else checkpoint
        if finished and not self._has_given_up:
            self._report_finished(finished)

    def give_up(self, cause: str) -> None:
        """From the next `end` on, a restart gets no stored call."""
        if not self._has_given_up:
            log.warning("a restart of this job will generate its rollouts anew: %s", cause)
        self._has_given_up = True

    def _report_finished(self, checkpoint: Checkpoint) -> None:
        """It lists its calls only once its step is served, or the gateway would add them to its batch."""
        is_served = checkpoint.step <= self._served
        self._unserved = None if is_served else checkpoint
        self._report_save(checkpoint, [at for at in self._calls if is_served and at <= checkpoint.step])

    def _forget_everything(self) -> None:
        """No checkpoint has this name, so any restore is a rollback."""
        self._report_save(Checkpoint(self._served, uuid.uuid4().hex), list(self._calls))

    def _report_save(self, checkpoint: Checkpoint, steps: list[int]) -> None:
        for step in steps:
            self._reporter.used(self._calls.pop(step), is_trained=False)
        self._reporter.saved(checkpoint.step, checkpoint.name)

    def batches_of(self, step: int) -> str:
        """The digest of all that leads to a step. After a skipped rollout, no other run has it."""
        return self._batches.setdefault(step, uuid.uuid4().hex)
