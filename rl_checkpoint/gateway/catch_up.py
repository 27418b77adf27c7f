"""The trainer's steps, and which of the weights' versions each had. It holds no tokens, and does no I/O.

After a restore, the versions of the lost steps are *pending*: their tokens stay in their calls, and are given
to nobody. `CatchUp` judges the trainer's new reports, and each step that it passes gets its versions back.

Invariant: a pending version counts again only once the fingerprint of the rebuilt weights has been compared.
That can be taken only beside a request, so a report may have to wait for it.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.checkpoint.lost_steps import CatchUp, restarted
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.step_log import Entry, StepLog
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.gateway.trained import Numbers, Trained, compare
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.view import BASE_MODEL

log = logging.getLogger("rl_checkpoint")


class Checkpoint(NamedTuple):
    """One that the trainer has saved or restored. `identity` has a digest for each part of its job."""

    step: int
    name: str | None
    identity: Mapping[str, str] | None


class _Report(NamedTuple):
    step: int
    version: int
    trained: list[str]


class Steps:
    """`record` writes a catch-up into the history. At most `limit` steps after a save are kept."""

    def __init__(self, tracker: Tracker, record: Callable[..., None], limit: int) -> None:
        self._tracker = tracker
        self._catch_up = CatchUp(record, limit, compare)
        self._step_of: dict[int, int] = {}
        """The step of each version that was reported or restored."""
        self._unjudged: list[_Report] = []
        self._earlier: tuple[Entry, ...] = ()
        """The steps that the last save has covered, for a trainer that goes back to the save before it."""
        self._released_from: list[int] | None = None
        """The number of the first call that the last save has listed as trained, and so released."""
        self._saved_early: list[str] = []
        """What the last save has listed as trained, if it came before the report of its step."""
        self._saved_fingerprint: Fingerprint | None = None
        """That of the last checkpoint's weights, if the servers have had them since it was reported."""
        self._max_staleness = 0
        self._trained: list[tuple[int, list[str]]] = []
        """For each report, its step and the calls that it was the first to list."""
        self.step: int | None = None
        """The last that was reported or restored."""
        self.is_reporting = False
        """Whether the trainer has reported a step since it last restored."""

    # What the trainer says

    def has_missed_update(self, step: int) -> bool:
        """Whether the weights of this step have the version of an earlier one. It raises for an old step."""
        if self.step is not None and step < self.step:
            raise refusal(
                409, f"step {self.step} was served last: to go back to {step}, POST to {CONTROL}restored"
            )
        return step != self.step and self._tracker.versions.version in self._numbers_of_step()

    def _numbers_of_step(self) -> list[int]:
        """The last step's version, and the later numbers of those weights, as from a gateway's restart."""
        depths = self._tracker.versions.depths
        last = max(
            (old for old, at in self._step_of.items() if at == self.step and old in depths), default=-1
        )
        return [old for old, depth in depths.items() if old >= last and depth == depths.get(last)]

    def serving(self, step: int, trained: Trained) -> None:
        """Call `judge` next."""
        versions = self._tracker.versions
        names = self._note_trained(step, trained)
        if versions.saved and versions.saved.step == step:
            names = self._saved_early + names
        self._saved_early = []
        # If no step lies between, a restart of the gateway has not hidden one that it could not store.
        if self.step == step - 1:
            for version in self._numbers_of_step():
                self._assign(version, step - 1)
        self._assign(versions.version, step)
        self._unjudged.append(_Report(step, versions.version, names))
        self.step = step
        self.is_reporting = True

    def _assign(self, version: int, step: int) -> None:
        self._step_of[version] = step
        versions = self._tracker.versions
        if versions.saved and versions.saved.step == step:
            self._tracker.versions = replace(versions, saved=versions.saved._replace(version=version))

    def _note_trained(self, step: int, trained: Trained) -> list[str]:
        if names := trained.only(~np.isin(trained.numbers, self.trained_until())).to_names():
            self._trained = [*self._trained, (step, names)]
        return names

    def lacks_a_report(self, step: int) -> bool:
        """Whether a trainer that reports its steps has left out one between its last save and `step`."""
        saved, reported = self._tracker.versions.saved, set(self._step_of.values())
        first = saved.step + 1 if saved else min(reported, default=step)
        return self.is_reporting and any(at not in reported for at in range(first, step + 1))

    def trained_until(self, step: float = math.inf) -> Numbers:
        return Trained.of_names(name for by, names in self._trained if by <= step for name in names).numbers

    def saved(self, checkpoint: Checkpoint, trained: Trained, first: list[int] | None) -> None:
        """First release `trained`, and the calls that were trained until the previous save.

        `first` is the number of the first call of `trained` that was still kept.
        """
        step, tracker, catch_up = checkpoint.step, self._tracker, self._catch_up
        versions, previous = tracker.versions, tracker.versions.saved
        if previous:
            self._trained = [(by, names) for by, names in self._trained if by > previous.step]
        self._released_from = first
        self._saved_fingerprint = None
        names = self._note_trained(step, trained)
        self._saved_early = names if self.step is not None and self.step < step else []
        # The servers may be at an earlier or a later step. Without reports, they are taken to be at this one.
        covered = (old for old, at in self._step_of.items() if at <= step and old in versions.depths)
        tracker.saved(step, checkpoint.name, max(covered, default=-1) if self.is_reporting else None)
        oldest = previous.step if previous and self.is_reporting else step
        self._step_of = {old: at for old, at in self._step_of.items() if at >= min(oldest, self.step or 0)}

        reached = catch_up.steps.entries[: catch_up.steps.reached]
        self._earlier = tuple(entry for entry in reached if entry.version <= step)
        later = reached[len(self._earlier) :]
        steps = catch_up.for_a_save(min([step, *(report.step for report in self._unjudged)]))
        identity = steps.identity if checkpoint.identity is None else checkpoint.identity
        catch_up.saved(
            replace(steps, identity=identity, entries=later + steps.entries, reached=len(later)), None
        )

    def spoiled_after(self, checkpoint: Checkpoint) -> list[int] | None:
        """The number after which a trainer that restores this checkpoint must get no call, if there is one.

        If it goes back past a save, the calls that this has released had ended early. The rest would be too
        long a sample, so all go that began after the first of those.
        """
        saved = self._tracker.versions.saved
        return self._released_from if saved and checkpoint.step < saved.step else None

    def restored(
        self, checkpoint: Checkpoint, tokens: Counter[int], max_staleness: int, *, catches_up: bool
    ) -> None:
        """First release the calls that are trained or spoiled. `tokens` counts the rest by version."""
        step, tracker, catch_up = checkpoint.step, self._tracker, self._catch_up
        steps, before = catch_up.steps, tracker.versions.saved_before
        if catches_up and before and before[:2] == checkpoint[:2]:
            tracker.versions = replace(tracker.versions, saved=before)
            self._saved_fingerprint = None
            entries = self._earlier + steps.entries
            steps = replace(steps, entries=entries, reached=len(self._earlier) + steps.reached)
        is_known = bool(tracker.versions.saved and tracker.versions.saved[:2] == checkpoint[:2])
        tracker.restored(step, checkpoint.name)
        self._explain(step, tokens, is_known=is_known)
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
        restart = restarted(self._with_tokens(steps, tokens), step, checkpoint.identity or {})
        if not is_known:
            restart = restart.keeping(0, "the trainer has rolled back")
        catch_up.begin(restart, step)
        lost = {entry.version for entry in catch_up.steps.lost if entry.is_update}
        version, stands = tracker.versions.version, tracker.versions.stands
        self._step_of = {old: at for old, at in self._step_of.items() if at in lost or stands(old)}
        pending = [old for old in self._step_of if not stands(old)]
        tracker.versions = replace(tracker.versions, pending=pending)
        tracker.template = catch_up.template or tracker.template
        self._step_of[version] = self.step = step
        if step in lost:  # The last catch-up saved this step, and died before it could be judged.
            self._unjudged.append(_Report(step, version, self._saved_early))
        self._earlier = ()
        self._released_from = None
        self._saved_early = []
        self._max_staleness = max_staleness
        self._trained = []
        self.is_reporting = False

    def _explain(self, step: int, tokens: Counter[int], *, is_known: bool) -> None:
        lost = sum(count for old, count in tokens.items() if not self._tracker.versions.stands(old))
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

    def _with_tokens(self, steps: StepLog, tokens: Counter[int]) -> StepLog:
        of_step: Counter[int] = Counter()
        for version, step in self._step_of.items():
            of_step[step] += tokens[version]
        entries = tuple(entry._replace(tokens=of_step[entry.version]) for entry in steps.entries)
        return replace(steps, entries=entries)

    # What follows from it

    def judge(self) -> set[int]:
        """Call it after any report, or news of the weights. Returns the versions that are lost for good."""
        tracker, catch_up = self._tracker, self._catch_up
        versions = tracker.versions
        if versions.saved is None:
            catch_up.end("the servers have another model")
        adapter = versions.newest_adapter
        is_present = not tracker.is_updating and versions.version in self._numbers_of_step()
        found = tracker.fingerprints.get(adapter) if is_present else None
        if found and adapter == BASE_MODEL and versions.saved and versions.saved.step == self.step:
            self._saved_fingerprint = found
        awaited = [entry for entry in catch_up.steps.lost if entry.version <= (self.step or 0)]
        expected = next((entry.fingerprint for entry in reversed(awaited) if entry.fingerprint), None)
        if self._unjudged and expected:
            view = tracker.view()
            if not (is_present and view.awake()) or view.uncompared(adapter):
                return self._forget_dropped()
            if found is None:
                catch_up.end("the fingerprint of the rebuilt weights could not be taken")
            elif self._unjudged[0].step != self.step and expected.differs(found):
                catch_up.end("no request came while it was served, and a later step's fingerprint differs")
        for step, version, trained in self._unjudged:
            fingerprint = found if step == self.step else None
            matched = catch_up.report(
                Entry(step, True, trained, fingerprint=fingerprint), self._max_staleness
            )
            if matched and matched.is_update:
                lost = [old for old in tracker.versions.pending if self._step_of.get(old) == step]
                tracker.versions = tracker.versions.rebuilt(lost, version)
        self._unjudged = []
        if found and self.is_reporting:  # It may come long after its step's report.
            catch_up.report(Entry(catch_up.version, False, [], fingerprint=found))
        return self._forget_dropped()

    def _forget_dropped(self) -> set[int]:
        versions = self._tracker.versions
        lost = {entry.version for entry in self._catch_up.steps.lost}
        if dropped := {old for old in versions.pending if self._step_of.get(old) not in lost}:
            self._tracker.versions = replace(
                versions, pending=[old for old in versions.pending if old not in dropped]
            )
            self._step_of = {old: at for old, at in self._step_of.items() if old not in dropped}
        return dropped

    def needed(self, keep: int) -> set[int]:
        """The versions in which a call may have begun that a restart would need, however old they are.

        They are those of the logged steps, and of the `keep` updates before.
        """
        versions, entries = self._tracker.versions, self._earlier + self._catch_up.steps.entries
        if not entries:
            return set()
        logged = {entry.version for entry in entries}
        newest = max((versions.now(old) for old, at in self._step_of.items() if at in logged), default=-1)
        since = versions.saved_depth - keep
        standing = {old for old, depth in versions.depths.items() if since <= depth and old <= newest}
        return standing | {old for old, new in versions.matched.items() if new in standing}

    def used(self) -> Numbers:
        """The calls that the trainer has reported as trained, also in the steps that it has lost."""
        lost = Trained.of_names(name for entry in self._catch_up.steps.lost for name in entry.trained)
        return np.append(self.trained_until(), lost.numbers)

    def pending_steps(self) -> dict[int, int]:
        """The step of each version that the trainer may yet rebuild."""
        return {old: self._step_of[old] for old in self._tracker.versions.pending}

    def status(self) -> dict[str, int]:
        return self._catch_up.metrics()

    # Storing

    def to_stored(self) -> dict[str, Any]:
        return {
            "log": self._catch_up.steps.to_stored(),
            "logged_step": self._catch_up.version,
            "step_of": list(self._step_of.items()),
            "unjudged": [list(report) for report in self._unjudged],
            "earlier": [entry.to_stored() for entry in self._earlier],
            "released_from": self._released_from,
            "saved_early": self._saved_early,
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
        self._unjudged = [_Report(*report) for report in stored["unjudged"]]
        self._earlier = tuple(map(Entry.from_stored, stored["earlier"]))
        self._released_from = stored["released_from"]
        self._saved_early = stored["saved_early"]
        if fingerprint := stored.get("saved_fingerprint"):
            self._saved_fingerprint = Fingerprint.from_stored(fingerprint)
        self._max_staleness = stored["max_staleness"]
        self._trained = stored.get("trained") or [  # Layouts 2 and 3 have each call's step.
            (step, [f"{call_id}@"]) for call_id, step in stored.get("trained_by", {}).items()
        ]
        self.step = stored["step"]
        self.is_reporting = stored["is_reporting"]
