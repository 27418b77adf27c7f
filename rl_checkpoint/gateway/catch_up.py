"""Relates the trainer's steps to the versions of the weights, and runs the gateway's side of a catch-up.

`ReportHandler` feeds it the trainer's reports. It holds no tokens and does no I/O. A catch-up goes like this:

1. The trainer saves step 40, reports steps 41 and 42 as served, and dies.
2. It restores step 40. The versions of steps 41 and 42 become *pending*: their tokens stay in their calls,
   but no request is given them.
3. It trains step 41 again and reports it. `CatchUp` compares that report with the one from before.
4. If they match, the old version of step 41 counts as the present weights, and its tokens are given out. If
   not, all pending versions are lost for good.

In the step log, which is shared with the `Checkpointer`, an entry's `version` is the trainer's step.
Everywhere else in this file, a version is the gateway's own number for a set of weights.

Invariant: a pending version counts again only once the fingerprint of the rebuilt weights has been compared.
A fingerprint can be taken only beside a request, so a report may stay *unjudged* until one comes.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.checkpoint.lost_steps import CatchUp, log_after_restart
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.step_log import StepLog, StepLogEntry
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.gateway.trained import CallNumbers, TrainedCalls, count_overlap
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.view import BASE_MODEL

log = logging.getLogger("rl_checkpoint")


class TrainerCheckpoint(NamedTuple):
    """A checkpoint that the trainer says it has saved or restored."""

    step: int
    name: str | None
    """Tells two checkpoints of one step apart, if the trainer gives it."""
    identity: Mapping[str, str] | None
    """A digest of each part of what makes the job the same job, if the trainer gives it."""


class _ServingReport(NamedTuple):
    """A report that the servers hold the weights of `step`, which have the gateway's `version`."""

    step: int
    version: int
    trained: list[str]
    """The calls that this report was the first to list, as `TrainedCalls.to_names` gives them."""


class TrainerSteps:
    """What the gateway knows of the trainer's steps since its checkpoint.

    Args:
        tracker: Has the versions of the weights, which this class marks as saved, pending or rebuilt.
        record: Writes the outcome of a catch-up into the store's history.
        limit: For how many steps after a save a catch-up is possible.
    """

    def __init__(self, tracker: Tracker, record: Callable[..., None], limit: int) -> None:
        self._tracker = tracker
        self._catch_up = CatchUp(record, limit, count_overlap)
        self._step_of: dict[int, int] = {}
        """The step of each version that was reported or restored."""
        self._unjudged: list[_ServingReport] = []
        """The reports that `CatchUp` has not been given yet."""
        self._covered_by_save: tuple[StepLogEntry, ...] = ()
        """The log's entries that the last save has covered, for a trainer that restores the one before it."""
        self._first_released: list[int] | None = None
        """The number of the oldest call that the last save has listed as trained, and so has released."""
        self._listed_by_early_save: list[str] = []
        """What the last save has listed as trained, if it came before the `serving` report of its step."""
        self._saved_fingerprint: Fingerprint | None = None
        """The fingerprint of the last checkpoint, if the servers have held its weights since its report."""
        self._max_staleness = 0
        self._trained: list[tuple[int, list[str]]] = []
        """For each report, its step and the calls that it was the first to list."""
        self.step: int | None = None
        """The last step that was reported or restored."""
        self.is_reporting = False
        """Whether the trainer has reported a step as served since it last restored."""

    # The trainer serves a step

    def has_missed_update(self, step: int) -> bool:
        """Whether `step` is new, yet we have seen no update since the last, so that both share a version.

        Raises a refusal with the status 409 if `step` is older than the last one.
        """
        if self.step is not None and step < self.step:
            raise refusal(
                409, f"step {self.step} was served last: to go back to {step}, POST to {CONTROL}restored"
            )
        return step != self.step and self._tracker.versions.version in self._versions_of_last_step()

    def _versions_of_last_step(self) -> list[int]:
        """The last step's version, and any later numbers of the same weights, as a restart gives them."""
        depths = self._tracker.versions.depths
        reported = max(
            (version for version, step in self._step_of.items() if step == self.step and version in depths),
            default=-1,
        )
        return [
            version
            for version, depth in depths.items()
            if version >= reported and depth == depths.get(reported)
        ]

    def serving(self, step: int, trained: TrainedCalls) -> None:
        """Notes that the newest version is that of `step`, trained on these calls. Call `judge` next."""
        versions = self._tracker.versions
        names = self._note_trained(step, trained)
        if versions.saved and versions.saved.step == step:
            names = self._listed_by_early_save + names
        self._listed_by_early_save = []
        # A restart of the gateway renumbers the weights, since it may have missed a step that it could not
        # store. If no step lies between, it has missed none, and the new numbers belong to the last step.
        if self.step == step - 1:
            for version in self._versions_of_last_step():
                self._set_step_of(version, step - 1)
        self._set_step_of(versions.version, step)
        self._unjudged.append(_ServingReport(step, versions.version, names))
        self.step = step
        self.is_reporting = True

    def _set_step_of(self, version: int, step: int) -> None:
        self._step_of[version] = step
        versions = self._tracker.versions
        if versions.saved and versions.saved.step == step:  # The step was saved before it had this version.
            self._tracker.versions = replace(versions, saved=versions.saved._replace(version=version))

    def _note_trained(self, step: int, trained: TrainedCalls) -> list[str]:
        """Records the calls that no earlier report has listed, and returns them as names."""
        names = trained.without(self.trained_until()).to_names()
        if names:
            # The list is replaced and not changed, since a save in another thread may be reading it.
            self._trained = [*self._trained, (step, names)]
        return names

    def trained_until(self, step: float = math.inf) -> CallNumbers:
        """The calls that the reports of this step and of earlier ones have listed as trained."""
        names = [name for listed_at, names in self._trained if listed_at <= step for name in names]
        return TrainedCalls.of_names(names).numbers

    # The trainer saves

    def lacks_a_report(self, step: int) -> bool:
        """Whether a trainer that reports its steps has left out one between its last save and `step`."""
        saved = self._tracker.versions.saved
        reported = set(self._step_of.values())
        first = saved.step + 1 if saved else min(reported, default=step)
        return self.is_reporting and any(each not in reported for each in range(first, step + 1))

    def saved(
        self, checkpoint: TrainerCheckpoint, trained: TrainedCalls, first_released: list[int] | None
    ) -> None:
        """Notes a save. First remove the calls in `trained`, and those trained up to the previous save.

        Args:
            checkpoint: What the trainer has saved.
            trained: The calls that the report of this save lists.
            first_released: The number of the oldest of those that was still kept, if any was.
        """
        step = checkpoint.step
        versions = self._tracker.versions
        previous = versions.saved
        if previous:
            self._trained = [(at, names) for at, names in self._trained if at > previous.step]
        self._first_released = first_released
        self._saved_fingerprint = None
        names = self._note_trained(step, trained)
        self._listed_by_early_save = names if self.step is not None and self.step < step else []

        # The servers may be at an earlier or a later step. Without reports, they are taken to be at this one.
        covered = (old for old, at in self._step_of.items() if at <= step and old in versions.depths)
        self._tracker.saved(step, checkpoint.name, max(covered, default=-1) if self.is_reporting else None)
        oldest_restorable = previous.step if previous and self.is_reporting else step
        oldest_needed = min(oldest_restorable, self.step or 0)
        self._step_of = {version: at for version, at in self._step_of.items() if at >= oldest_needed}
        self._start_log_at(checkpoint)

    def _start_log_at(self, checkpoint: TrainerCheckpoint) -> None:
        """Drops the steps that a new checkpoint covers from the log. Later ones, if reported before, stay."""
        catch_up = self._catch_up
        reached = catch_up.steps.entries[: catch_up.steps.reached]
        self._covered_by_save = tuple(entry for entry in reached if entry.version <= checkpoint.step)
        later = reached[len(self._covered_by_save) :]
        # A step whose report only waits for a fingerprint must not count as one that the trainer has skipped.
        steps = catch_up.log_for_save(min([checkpoint.step, *(report.step for report in self._unjudged)]))
        identity = steps.identity if checkpoint.identity is None else checkpoint.identity
        steps = replace(steps, identity=identity, entries=later + steps.entries, reached=len(later))
        catch_up.saved(steps, None)

    # The trainer restores

    def biased_after(self, checkpoint: TrainerCheckpoint) -> list[int] | None:
        """The call number after which a trainer that restores this checkpoint must get no call, if any.

        If the trainer goes back past its last save, the calls that this save has released are missing. Those
        had finished early, so keeping only the rest would favour long answers. So every call that began after
        the first of them is dropped.
        """
        saved = self._tracker.versions.saved
        return self._first_released if saved and checkpoint.step < saved.step else None

    def restored(
        self, checkpoint: TrainerCheckpoint, tokens: Counter[int], max_staleness: int, *, catches_up: bool
    ) -> None:
        """Notes a restore, and begins a catch-up. First remove the calls that are trained or `biased_after`.

        Args:
            checkpoint: What the trainer has restored.
            tokens: How many tokens of each version the remaining calls have, for the log and the status.
            max_staleness: By how many steps' worth of calls the trainer's new batches may differ.
            catches_up: Whether a restore of the checkpoint before the last one is no rollback.
        """
        step = checkpoint.step
        tracker = self._tracker
        steps = self._catch_up.steps
        saved_before = tracker.versions.saved_before
        if catches_up and saved_before and saved_before.is_checkpoint(step, checkpoint.name):
            # The last save is undone, so the steps that it had covered go back into the log.
            tracker.versions = replace(tracker.versions, saved=saved_before)
            self._saved_fingerprint = None
            covered = self._covered_by_save
            steps = replace(steps, entries=covered + steps.entries, reached=len(covered) + steps.reached)
        saved = tracker.versions.saved
        is_known = saved is not None and saved.is_checkpoint(step, checkpoint.name)
        tracker.restored(step, checkpoint.name)
        self._warn_of_lost_tokens(step, tokens, is_known=is_known)
        # A step's number alone does not name its weights: a job with another model also restores step 0.
        if not is_known:
            self._saved_fingerprint = None
        elif self._saved_fingerprint and tracker.versions.newest_adapter == BASE_MODEL:
            tracker.require(self._saved_fingerprint)

        # Nothing has vouched for the weights of a report that was not judged, unless they are saved.
        for report in self._unjudged:
            if report.step > step:
                self._step_of.pop(report.version, None)
        self._unjudged = [report for report in self._unjudged if is_known and report.step <= step]
        restart = log_after_restart(self._with_token_counts(steps, tokens), step, checkpoint.identity or {})
        if not is_known:
            restart = restart.keeping(0, "the trainer has rolled back")
        self._catch_up.begin(restart, step)
        self._mark_pending(step)

        self.step = step
        self.is_reporting = False
        self._covered_by_save = ()
        self._first_released = None
        self._listed_by_early_save = []
        self._max_staleness = max_staleness
        self._trained = []

    def _mark_pending(self, restored_step: int) -> None:
        """Makes the versions of the lost steps pending, and forgets the other lost versions."""
        tracker = self._tracker
        versions = tracker.versions
        lost_steps = {entry.version for entry in self._catch_up.steps.lost if entry.is_update}
        self._step_of = {
            version: step
            for version, step in self._step_of.items()
            if step in lost_steps or versions.led_to_present(version)
        }
        pending = [version for version in self._step_of if not versions.led_to_present(version)]
        tracker.versions = replace(versions, pending=pending)
        tracker.template = self._catch_up.template or tracker.template
        self._step_of[versions.version] = restored_step
        if restored_step in lost_steps:  # The last catch-up saved this step, and died before it was judged.
            self._unjudged.append(_ServingReport(restored_step, versions.version, self._listed_by_early_save))

    def _warn_of_lost_tokens(self, step: int, tokens: Counter[int], *, is_known: bool) -> None:
        versions = self._tracker.versions
        lost = sum(count for version, count in tokens.items() if not versions.led_to_present(version))
        if lost and not is_known:
            log.warning(
                "step %d is not the checkpoint that was last reported as saved, so no call is replayed", step
            )
        elif lost and not (self.is_reporting or self._catch_up.is_active):
            log.warning(
                "%s tokens of unsaved weights are generated again: to catch up with them, have the trainer "
                "POST each step to %sserving",
                f"{lost:,}",
                CONTROL,
            )

    def _with_token_counts(self, steps: StepLog, tokens_of_version: Counter[int]) -> StepLog:
        tokens_of_step: Counter[int] = Counter()
        for version, step in self._step_of.items():
            tokens_of_step[step] += tokens_of_version[version]
        entries = tuple(entry._replace(tokens=tokens_of_step[entry.version]) for entry in steps.entries)
        return replace(steps, entries=entries)

    # Judging the reports

    def judge(self) -> set[int]:
        """Judges the reports that can be judged now. Call it after any report, and any news of the weights.

        Returns the pending versions that are now lost for good.
        """
        tracker = self._tracker
        catch_up = self._catch_up
        versions = tracker.versions
        if versions.saved is None:
            catch_up.end("the servers have another model")
        adapter = versions.newest_adapter
        serves_last_step = not tracker.is_updating and versions.version in self._versions_of_last_step()
        found = tracker.fingerprints.get(adapter) if serves_last_step else None
        if found and adapter == BASE_MODEL and versions.saved and versions.saved.step == self.step:
            self._saved_fingerprint = found

        if self._unjudged and (expected := self._expected_fingerprint()):
            view = tracker.view()
            if not (serves_last_step and view.awake()) or view.uncompared(adapter):
                return self._drop_given_up_versions()  # The reports wait for the comparison.
            if found is None:
                catch_up.end("the fingerprint of the rebuilt weights could not be taken")
            elif self._unjudged[0].step != self.step and expected.differs(found):
                catch_up.end("no request came while it was served, and a later step's fingerprint differs")

        for step, version, trained in self._unjudged:
            fingerprint = found if step == self.step else None
            matched = catch_up.report(
                StepLogEntry(step, True, trained, fingerprint=fingerprint), self._max_staleness
            )
            if matched and matched.is_update:
                rebuilt = [old for old in tracker.versions.pending if self._step_of.get(old) == step]
                tracker.versions = tracker.versions.after_rebuild(rebuilt, version)
        self._unjudged = []
        if found and self.is_reporting:  # The fingerprint may come long after its step's report was logged.
            catch_up.report(StepLogEntry(catch_up.version, False, [], fingerprint=found))
        return self._drop_given_up_versions()

    def _expected_fingerprint(self) -> Fingerprint | None:
        """The newest fingerprint among the lost steps that the trainer has reported again, if any has one."""
        for entry in self._catch_up.steps.lost[::-1]:
            if entry.version <= (self.step or 0) and entry.fingerprint:
                return entry.fingerprint
        return None

    def _drop_given_up_versions(self) -> set[int]:
        """Forgets the pending versions whose steps the catch-up no longer waits for, and returns them."""
        versions = self._tracker.versions
        lost_steps = {entry.version for entry in self._catch_up.steps.lost}
        dropped = {version for version in versions.pending if self._step_of.get(version) not in lost_steps}
        if dropped:
            pending = [version for version in versions.pending if version not in dropped]
            self._tracker.versions = replace(versions, pending=pending)
            self._step_of = {version: at for version, at in self._step_of.items() if version not in dropped}
        return dropped

    # What the kept calls and the status need to know

    def needed_versions(self, keep: int) -> set[int]:
        """The versions whose calls must not expire however old they are, since a catch-up would need them.

        They are the versions of the logged steps, and of the `keep` updates before the checkpoint.
        """
        versions = self._tracker.versions
        logged_steps = {entry.version for entry in self._covered_by_save + self._catch_up.steps.entries}
        if not logged_steps:
            return set()
        logged = [version for version, step in self._step_of.items() if step in logged_steps]
        newest = max(map(versions.current_number, logged), default=-1)
        oldest_depth = versions.saved_depth - keep
        needed = {
            version
            for version, depth in versions.depths.items()
            if depth >= oldest_depth and version <= newest
        }
        return needed | {old for old, new in versions.matched.items() if new in needed}

    def all_trained(self) -> CallNumbers:
        """The calls that the trainer has reported as trained, also in the steps that it has lost."""
        lost = TrainedCalls.of_names(name for entry in self._catch_up.steps.lost for name in entry.trained)
        return np.append(self.trained_until(), lost.numbers)

    def pending_steps(self) -> dict[int, int]:
        """The step of each version that the trainer may yet rebuild."""
        return {version: self._step_of[version] for version in self._tracker.versions.pending}

    def status(self) -> dict[str, int]:
        """The catch-up's fields of the status, which the replies to reports have too."""
        return self._catch_up.metrics()

    # Storing

    def to_stored(self) -> dict[str, Any]:
        """The state as plain data, for the gateway's store."""
        return {
            "log": self._catch_up.steps.to_stored(),
            "logged_step": self._catch_up.version,
            "step_of": list(self._step_of.items()),
            "unjudged": [list(report) for report in self._unjudged],
            "earlier": [entry.to_stored() for entry in self._covered_by_save],
            "released_from": self._first_released,
            "saved_early": self._listed_by_early_save,
            "saved_fingerprint": self._saved_fingerprint and self._saved_fingerprint.to_stored(),
            "max_staleness": self._max_staleness,
            "trained": self._trained,
            "step": self.step,
            "is_reporting": self.is_reporting,
        }

    def load(self, stored: Mapping[str, Any]) -> None:
        """Goes on from what `to_stored` gave. Load the tracker first."""
        self._catch_up.saved(StepLog.from_stored(stored["log"]), stored["logged_step"])
        self._tracker.template = self._catch_up.template or self._tracker.template
        self._step_of = dict(stored["step_of"])
        self._unjudged = [_ServingReport(*report) for report in stored["unjudged"]]
        self._covered_by_save = tuple(map(StepLogEntry.from_stored, stored["earlier"]))
        self._first_released = stored["released_from"]
        self._listed_by_early_save = stored["saved_early"]
        if fingerprint := stored.get("saved_fingerprint"):
            self._saved_fingerprint = Fingerprint.from_stored(fingerprint)
        self._max_staleness = stored["max_staleness"]
        self._trained = stored.get("trained") or [  # Layouts 2 and 3 store each call's step instead.
            (step, [f"{call_id}@"]) for call_id, step in stored.get("trained_by", {}).items()
        ]
        self.step = stored["step"]
        self.is_reporting = stored["is_reporting"]
