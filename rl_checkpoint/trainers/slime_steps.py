"""Turns slime's rollouts, evaluations and saves into reports for the gateway. It does not import slime.

The gateway counts steps, and slime counts rollouts. Step n is the weights that rollouts 0 to n - 1 have
trained, so slime's checkpoint n is step n + 1. A step is *served* once the servers hold its weights.

Invariants:

1. Weights are never reported as an earlier step than they are, so a restart never gets tokens of weights that
   it has not rebuilt.
2. A checkpoint is reported only once slime could restore it. Each has a unique name, so a missed report never
   brings a wrong call back.
"""

import logging
import uuid
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from rl_checkpoint.trainers.reporter import Reporter

log = logging.getLogger("rl_checkpoint")


class SlimeCheckpoint(NamedTuple):
    """One of slime's checkpoints, as the gateway knows it."""

    step: int
    name: str
    batches: str = ""
    """A digest of all the batches that were trained into it, if that is known."""


class SlimeStepReporter:
    """Follows slime's loop. Call `restore`, and then `begin` and `end` around each rollout and evaluation.

    A step is reported with a digest of the batches that led to it, in place of their call ids. slime drops
    some calls, and timing decides which of those have finished. Such a difference must not end a catch-up.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._served_step = 0
        self._label: str | None = None
        """The servers' `weight_version` when it was last read."""
        self._batches: dict[int, str] = {}
        """For each step from the served one on, the digest of the batches that lead to it."""
        self._calls: dict[int, list[str]] = {}
        """For each step, the ids of the calls that a restart from that step would no longer ask for."""
        self._unfinished_save: SlimeCheckpoint | None = None
        """The checkpoint that slime is still writing in the background."""
        self._unserved_save: SlimeCheckpoint | None = None
        """A checkpoint that was reported before its step was served. It is reported again after that."""
        self._has_rollout = False
        self.runs_ahead: bool | None = None
        """Whether each rollout starts before the previous one is trained. It is None until that shows."""
        self._has_given_up = False

    def restore(self, checkpoint: SlimeCheckpoint, label: str | None, identity: object) -> bool:
        """Reports the checkpoint that the servers hold. Returns whether there may be steps to catch up with.

        `label` is the servers' `weight_version`, if it is known.
        """
        self._served_step = checkpoint.step
        self._label = label
        self._batches = {checkpoint.step: checkpoint.batches or checkpoint.name}
        return self._reporter.restored(checkpoint.step, checkpoint.name, identity=identity)

    def begin(self, rollout_id: int, label: str | None, *, evaluation: bool) -> str:
        """Starts a rollout or an evaluation, and reports a new step if the servers have new weights.

        It returns the scope for the requests, which is the same when a restart repeats them. slime tells no
        hook when it pushes weights, so a change in the servers' `label` must show it. If the label is
        unknown, a push is assumed, which can only report the weights as a later step than they are.
        """
        was_pushed = self._has_rollout and (label is None or label != self._label)
        self._label = label or self._label
        if self._has_rollout and self.runs_ahead is None:
            self.runs_ahead = not was_pushed
        step = rollout_id + 1 if evaluation else rollout_id - bool(self.runs_ahead)
        if was_pushed and step > self._served_step:
            self._served_step = step
            self._batches = {
                known_step: digest for known_step, digest in self._batches.items() if known_step >= step
            }
            if not self._has_given_up:
                self._reporter.used([self.batches_of(step)])
                self._reporter.serving(step)
                if self._unserved_save:
                    self._report_finished(self._unserved_save)
        return (
            f"evaluation {rollout_id} of step {self._served_step}" if evaluation else f"rollout {rollout_id}"
        )

    def end(self, rollout_id: int, call_ids: Iterable[str], batch: str | None) -> None:
        """Ends a rollout or an evaluation.

        `batch` is the digest of what will be trained, or None if nothing.
        """
        self._calls.setdefault(rollout_id + 1, []).extend(call_ids)
        if batch is not None:
            self._has_rollout = True
            digest = xxhash.xxh3_128_hexdigest((self.batches_of(rollout_id) + batch).encode())
            self._batches[rollout_id + 1] = digest
        if self._has_given_up:
            self._invalidate_stored_calls()

    def checkpoint(self, rollout_id: int) -> SlimeCheckpoint:
        """Gives a new name to the checkpoint that slime has just saved. Store it, and pass it to `saved`."""
        return SlimeCheckpoint(rollout_id + 1, uuid.uuid4().hex, self.batches_of(rollout_id + 1))

    def saved(self, checkpoint: SlimeCheckpoint, *, is_finished: bool) -> None:
        """Reports the newest save that is complete.

        slime finishes a background save only when it begins the next, so that may be the previous checkpoint.
        """
        finished = checkpoint if is_finished else self._unfinished_save
        self._unfinished_save = None if is_finished else checkpoint
        if finished and not self._has_given_up:
            self._report_finished(finished)

    def give_up(self, cause: str) -> None:
        """Stops reporting steps, and warns once. From the next `end` on, a restart gets no stored call."""
        if not self._has_given_up:
            log.warning("a restart of this job will generate its rollouts anew: %s", cause)
        self._has_given_up = True

    def _report_finished(self, checkpoint: SlimeCheckpoint) -> None:
        """Reports a complete checkpoint.

        Its calls are listed only once its step is served. Before that, the gateway would count them as a part
        of that step's batch.
        """
        is_served = checkpoint.step <= self._served_step
        self._unserved_save = None if is_served else checkpoint
        self._report_save(checkpoint, [step for step in self._calls if is_served and step <= checkpoint.step])

    def _invalidate_stored_calls(self) -> None:
        """Reports a save under a name that no checkpoint has, so that any restore counts as a rollback."""
        self._report_save(SlimeCheckpoint(self._served_step, uuid.uuid4().hex), list(self._calls))

    def _report_save(self, checkpoint: SlimeCheckpoint, steps: list[int]) -> None:
        for step in steps:
            self._reporter.used(self._calls.pop(step), is_trained=False)
        self._reporter.saved(checkpoint.step, checkpoint.name)

    def batches_of(self, step: int) -> str:
        """Returns the digest of all batches that lead to a step. If one is unknown, the digest is random."""
        return self._batches.setdefault(step, uuid.uuid4().hex)
