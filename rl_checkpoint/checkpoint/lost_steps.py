"""Decides whether a restarted trainer may reuse the rollouts of its *lost steps*.

A step is lost if its weights generated tokens, and the job died before it saved them. A trainer that restores
its checkpoint and is given the same batches trains its way back to those weights, which is *catching up*. It
reports each step, and `CatchUp` compares the report with the one in the step log from before the kill. There
is no I/O here, so the gateway, which stores its tokens in another way, uses this file too.

Invariant: the tokens of a lost step are reused only if those of all earlier ones were, and

1. the trainer has been given the same calls up to that step,
2. the job has the same identity (see `identity.py`),
3. the weights have the same fingerprint, where both fingerprints are known, and
4. the job has not died on that step too often in a row, since its batch may be what kills the job.
"""

import logging
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from rl_checkpoint.checkpoint.identity import TASKS, changed_parts
from rl_checkpoint.config import CATCH_UP_REPORTS, DEATHS_PER_STEP
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.step_log import StepLog, StepLogEntry

log = logging.getLogger("rl_checkpoint")

REPEATED_CRASH = f"the job has died {DEATHS_PER_STEP} times in a row on it"
CATCH_UP_METRICS = ("catch_up_steps_left", "catch_up_tokens", "catch_up_tokens_dropped")


class RestartLog(NamedTuple):
    """The step log as a restarted job finds it. The job has reached none of its entries yet."""

    steps: StepLog
    dropped: tuple[StepLogEntry, ...] = ()
    """The entries that were removed from the log, because they cannot be caught up with."""
    cause: str = ""
    """Why those entries were dropped."""
    changed: Sequence[str] = ()
    """The parts of the identity that have changed at this restart, other than the tasks."""

    def keeping(self, count: int, cause: str) -> "RestartLog":
        """Returns a copy with only the first `count` entries. The others are dropped for `cause`."""
        entries = self.steps.entries
        if count >= len(entries):
            return self
        steps = _shortened(self.steps, count)
        return self._replace(steps=steps, dropped=entries[count:] + self.dropped, cause=cause)


def log_after_restart(
    steps: StepLog, saved_version: int, identity: Mapping[str, str], *, has_dropped_work: bool = False
) -> RestartLog:
    """Turns a stored step log into that of a restarted job, and checks conditions 2 and 4.

    `has_dropped_work` says that stored tokens beyond the end of the log are being discarded.
    """
    version, deaths = steps.deaths
    # A job that died before its first report does not count as a death on any step.
    if steps.reached:
        last = max(steps.reached_versions, default=saved_version)
        deaths = 1 + (deaths if last == version else 0)
        version = last
    keeps_crashing = version > saved_version and deaths >= DEATHS_PER_STEP
    # The saved weights may have been reported after their save. That entry is not a lost step.
    entries = tuple(
        entry
        for index, entry in enumerate(steps.entries)
        if not (entry.is_update and entry.version <= saved_version and index < steps.reached)
    )
    changed = changed_parts(steps.identity, identity)
    # A store of a release that kept no identity shows no change.
    changed_job = [part for part in changed if part != TASKS and steps.identity]
    has_new_code = bool(changed_job)
    restart = RestartLog(
        StepLog(
            identity,
            entries,
            deaths=(version, 0 if keeps_crashing or changed else deaths),
            earlier={} if changed else steps.earlier,
            has_new_code=steps.has_new_code or has_new_code,
            drops=steps.drops + (has_dropped_work or has_new_code or keeps_crashing),
        ),
        changed=changed_job,
    )
    if changed:
        return restart.keeping(0, f"the job is not the same, since this has changed: {', '.join(changed)}")
    if keeps_crashing:
        return restart.keeping(sum(entry.version < version for entry in entries), REPEATED_CRASH)
    return restart


def digest_of(prefixes: Iterable[Prefix]) -> str:
    """Hashes the order, ids and tokens of these calls. With no calls, it returns an empty string."""
    digest = xxhash.xxh3_128()
    count = 0
    for prefix in prefixes:
        parts = prefix.call_id.encode(), prefix.prompt_ids.tobytes(), prefix.token_ids.tobytes()
        digest.update(struct.pack("<3Q", *map(len, parts)) + b"".join(parts))
        count += 1
    return digest.hexdigest() if count else ""


def _compare_ids(before: list[str], now: list[str]) -> tuple[int, int, int]:
    first = set(before)
    second = set(now)
    return len(first), len(second), len(first & second)


class CatchUp:
    """Holds a job's step log, and tracks the job's way through the lost steps in it.

    Args:
        record: Writes the outcome of a catch-up into the store's history. It is called with keywords.
        limit: How many weight updates after a save are logged.
        compare: Takes two `trained` lists, and returns how many calls each has and how many both have.
    """

    def __init__(
        self,
        record: Callable[..., None],
        limit: int,
        compare: Callable[[list[str], list[str]], tuple[int, int, int]] = _compare_ids,
    ) -> None:
        self._record = record
        self._compare = compare
        self._limit = limit
        self.steps = StepLog()
        self.version = -1
        """The newest version that was reported or restored."""
        self.is_full = False
        """Whether logging has stopped until the next save, because of the limit or a full disk."""
        self.restart = RestartLog(self.steps)
        """What the last restore found."""
        self._reused_steps: list[StepLogEntry] = []
        """The lost steps whose tokens have been reused in this catch-up."""
        self._trained_again: list[str] = []
        """The ids in the reports that have matched since the checkpoint."""
        self._last_fingerprint: Fingerprint | None = None
        self._totals = dict.fromkeys(CATCH_UP_METRICS, 0)

    @property
    def is_active(self) -> bool:
        """Whether there are lost entries that the trainer has not reached yet."""
        return self.steps.reached < len(self.steps.entries)

    @property
    def template(self) -> Fingerprint | None:
        """An earlier fingerprint, whose probe tokens the next one must score for the two to be comparable."""
        return next(
            (entry.fingerprint for entry in self.steps.lost if entry.fingerprint), self._last_fingerprint
        )

    def begin(self, restart: RestartLog, saved_version: int) -> None:
        """Starts from the log of a job that has just restored the weights of `saved_version`."""
        self.steps = restart.steps
        self.version = saved_version
        self.is_full = False
        self.restart = restart
        self._reused_steps = []
        self._trained_again = []
        if updates := _updates(self.steps.entries):
            log.warning(
                "catching up from step %d to step %d: %s tokens of unsaved weights can be used again",
                saved_version,
                updates[-1].version,
                f"{_tokens(updates):,}",
            )
        self._report_dropped(restart.dropped, restart.cause)

    def report(self, entry: StepLogEntry, max_staleness: int = 0) -> StepLogEntry | None:
        """Logs a trainer's report. If it matches the next lost entry, returns that entry.

        A report that differs from the lost one ends the catch-up. The ids in the two may differ by
        `max_staleness` steps' worth of calls. The given `entry.is_update` is ignored, and worked out here.
        """
        expected = next(iter(self.steps.lost), None)
        # The restored version itself can be a lost entry, if the job was killed between saving and reporting
        # it.
        is_awaited = expected is not None and expected.is_update and expected.version == entry.version
        entry = entry._replace(is_update=entry.version > self.version or is_awaited)
        self.version = max(self.version, entry.version)
        self._last_fingerprint = entry.fingerprint or self._last_fingerprint
        if not (entry.is_update or entry.trained or entry.digest):
            self._add_fingerprint(entry)
            return None
        if expected and (cause := self._difference(expected, entry, max_staleness)):
            self.end(cause)
        elif expected:
            return self._match(expected, entry)
        if entry.is_update and not self.is_full and len(_updates(self.steps.entries)) >= self._limit:
            log.log(
                logging.WARNING if self._limit else logging.INFO,  # With 0, the user wants no catch-up.
                "%d steps have passed since the last save, so a restart will not catch up with step %d or "
                "later ones: save more often, or raise catch_up_steps",
                self._limit,
                entry.version,
            )
            self.is_full = True
            self.steps = replace(self.steps, earlier={})
        self.is_full |= len(self.steps.entries) >= CATCH_UP_REPORTS
        if not self.is_full:
            entries = (*self.steps.entries, entry)
            self.steps = replace(self.steps, entries=entries, reached=len(entries))
        return None

    def end(self, cause: str) -> None:
        """Ends the catch-up: drops the lost steps that have not been reached, and logs `cause`."""
        if lost := self.steps.lost:
            self.steps = _shortened(self.steps, self.steps.reached)
            self._report_dropped(lost, cause)

    def batches_swept(self) -> None:
        """Notes that the batches since the checkpoint were deleted to free a full disk.

        The batches of lost steps are never deleted in this way, so a running catch-up goes on.
        """
        self.steps = replace(self.steps, earlier={})
        if not self.is_active and _updates(self.steps.entries):
            self.steps = replace(self.steps, entries=(), reached=0)
            self.is_full = True

    def log_for_save(self, version: int | None, previous_step: int | None = None) -> StepLog:
        """Returns the step log to store in a checkpoint of `version`. Pass it to `saved` after the commit.

        With `previous_step`, the present log is kept too, for a restart that goes back to that checkpoint.
        """
        if version is None or any(entry.version < version for entry in _updates(self.steps.lost)):
            self.end("the trainer has gone past it without reporting it")
        earlier = {} if previous_step is None or self.is_full else dict(self.steps.earlier)
        if previous_step is not None and not self.is_full:
            earlier[previous_step] = len(self.steps.reached_versions)
        while sum(earlier.values()) > self._limit:
            del earlier[next(iter(earlier))]
        return replace(self.steps, entries=self.steps.lost, reached=0, earlier=earlier, has_new_code=False)

    def saved(self, steps: StepLog, version: int | None) -> None:
        """Continues with the log of a checkpoint of `version` that has just been committed."""
        self.steps = steps
        self.is_full = False
        # A gateway may hear of a save after later steps, which then stay in the log.
        self._trained_again = [call for entry in steps.entries[: steps.reached] for call in entry.trained]
        if self.version < 0 and version is not None:
            self.version = version

    def metrics(self) -> dict[str, int]:
        """Returns the values of `CATCH_UP_METRICS`."""
        return self._totals | {"catch_up_steps_left": len(_updates(self.steps.lost))}

    def _add_fingerprint(self, entry: StepLogEntry) -> None:
        """Adds a fingerprint to a step that was logged without one, as when the server was asleep."""
        entries = list(self.steps.entries)
        for index, old in enumerate(entries[: self.steps.reached]):
            if entry.fingerprint and old.is_update and old.version == entry.version and not old.fingerprint:
                entries[index] = old._replace(fingerprint=entry.fingerprint)
                self.steps = replace(self.steps, entries=tuple(entries))

    def _difference(self, lost: StepLogEntry, entry: StepLogEntry, max_staleness: int) -> str | None:
        """Returns why a new report does not match the lost one, or None if it does."""
        if lost.is_update != entry.is_update or (lost.is_update and lost.version != entry.version):
            return "the trainer serves its weights at other steps than before"
        if lost.digest != entry.digest or not self._are_close(lost.trained, entry.trained, max_staleness):
            return "the trainer was given other rollouts than before"
        if lost.fingerprint and entry.fingerprint and lost.fingerprint.differs(entry.fingerprint):
            distance = lost.fingerprint.distance(entry.fingerprint)
            return (
                f"the fingerprint of the rebuilt weights lies {distance:.3f} nats from that of the lost ones"
            )
        return None

    def _are_close(self, lost: list[str], trained: list[str], max_staleness: int) -> bool:
        """Compares all calls trained since the save, because an asynchronous trainer's batches shift."""
        if not (lost or trained):
            return True
        reached = self.steps.entries[: self.steps.reached]
        earlier = [call for entry in reached for call in entry.trained]
        before, now, both = self._compare(earlier + lost, self._trained_again + trained)
        return max(before, now) - both <= max_staleness * before / (len(reached) + 1)

    def _match(self, lost: StepLogEntry, entry: StepLogEntry) -> StepLogEntry:
        """Moves past a lost entry that a report has matched.

        The log keeps the old entry, so that a further restart also compares with the weights that drew the
        tokens.
        """
        self.steps = replace(self.steps, reached=self.steps.reached + 1)
        self._trained_again += entry.trained
        if lost.is_update:
            self._reused_steps.append(lost)
            self._totals["catch_up_tokens"] += lost.tokens
            if left := _updates(self.steps.lost):
                log.info("catching up: at step %d of %d", lost.version, left[-1].version)
            else:
                log.warning(
                    "caught up to step %d: the store had %s tokens of the unsaved steps",
                    lost.version,
                    f"{_tokens(self._reused_steps):,}",
                )
                self._record_outcome([], None)
        return lost

    def _report_dropped(self, entries: Sequence[StepLogEntry], cause: str) -> None:
        if updates := _updates(entries):
            log.warning(
                "the lost step %d and all later ones are generated again (%s tokens): %s",
                updates[0].version,
                f"{_tokens(updates):,}",
                cause,
            )
            self._totals["catch_up_tokens_dropped"] += _tokens(updates)
            self._record_outcome(updates, cause)

    def _record_outcome(self, dropped: Sequence[StepLogEntry], cause: str | None) -> None:
        reused = self._reused_steps
        self._reused_steps = []
        self._record(
            steps=[entry.version for entry in reused],
            tokens=_tokens(reused),
            dropped_steps=[entry.version for entry in dropped],
            dropped_tokens=_tokens(dropped),
            cause=cause,
        )


def _shortened(steps: StepLog, count: int) -> StepLog:
    drops = steps.drops + any(entry.calls.call_ids for entry in steps.entries[count:])
    return replace(steps, entries=steps.entries[:count], drops=drops)


def _updates(entries: Iterable[StepLogEntry]) -> list[StepLogEntry]:
    return [entry for entry in entries if entry.is_update]


def _tokens(entries: Iterable[StepLogEntry]) -> int:
    return sum(entry.tokens for entry in entries)
