"""Which steps count again after a restart, of those whose weights were served and never saved.

A trainer that restores its checkpoint, and is given the same batches, trains its way back to the lost
weights. Its reports go in here, and each is compared with the one that it made before it died. There is no
I/O, so the gateway, which keeps its tokens in another way, uses this too.

Invariant: a lost version counts only if all earlier ones do, and

1. the trainer has been given the same calls up to it,
2. the job has the same identity,
3. its weights have the same fingerprint, where both are known, and
4. the job has not died on it too often in a row.
"""

import logging
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from rl_checkpoint.checkpoint.identity import SOURCE, changed_parts
from rl_checkpoint.config import CATCH_UP_REPORTS, DEATHS_PER_STEP
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.step_log import Entry, StepLog

log = logging.getLogger("rl_checkpoint")

DEADLY = f"the job has died {DEATHS_PER_STEP} times in a row on it"
METRICS = ("catch_up_steps_left", "catch_up_tokens", "catch_up_tokens_dropped")


class Restart(NamedTuple):
    """A log as a restarted job finds it: all of its entries are lost."""

    steps: StepLog
    dropped: tuple[Entry, ...] = ()
    cause: str = ""
    """Why those were dropped."""
    changed: Sequence[str] = ()
    """The parts of the identity that have changed, if the checkpoint has one."""

    def keeping(self, count: int, cause: str) -> "Restart":
        """With only the first `count` entries."""
        entries = self.steps.entries
        if count >= len(entries):
            return self
        steps = _shortened(self.steps, count)
        return self._replace(steps=steps, dropped=entries[count:] + self.dropped, cause=cause)


def restarted(
    steps: StepLog, saved_version: int, identity: Mapping[str, str], *, is_cut: bool = False
) -> Restart:
    """Checks the conditions that need no report. `is_cut` says that work beyond the log has been dropped."""
    version, deaths = steps.deaths
    if steps.reached:
        last = max(steps.reached_versions, default=saved_version)
        version, deaths = last, 1 + (deaths if last == version else 0)
    is_deadly = version > saved_version and deaths >= DEATHS_PER_STEP
    # The saved weights may have been reported after their save. They are not lost.
    entries = tuple(
        entry
        for at, entry in enumerate(steps.entries)
        if not (entry.is_update and entry.version <= saved_version and at < steps.reached)
    )
    changed = changed_parts(steps.identity, identity)
    has_new_code = bool(is_cut or _updates(entries)) and any(part.startswith(SOURCE) for part in changed)
    restart = Restart(
        StepLog(
            identity,
            entries,
            deaths=(version, 0 if is_deadly or changed else deaths),
            earlier={} if changed else steps.earlier,
            has_new_code=steps.has_new_code or has_new_code,
            drops=steps.drops + (is_cut or has_new_code or is_deadly),
        ),
        changed=changed if steps.identity else (),
    )
    if changed:
        return restart.keeping(0, f"the job is not the same, since this has changed: {', '.join(changed)}")
    if is_deadly:
        return restart.keeping(sum(entry.version < version for entry in entries), DEADLY)
    return restart


def digest_of(prefixes: Iterable[Prefix]) -> str:
    """A hash of these calls' order, ids and tokens. It is empty for none."""
    digest, count = xxhash.xxh3_128(), 0
    for prefix in prefixes:
        parts = prefix.call_id.encode(), prefix.prompt_ids.tobytes(), prefix.token_ids.tobytes()
        digest.update(struct.pack("<3Q", *map(len, parts)) + b"".join(parts))
        count += 1
    return digest.hexdigest() if count else ""


def _compare_ids(before: list[str], now: list[str]) -> tuple[int, int, int]:
    first, second = set(before), set(now)
    return len(first), len(second), len(first & second)


class CatchUp:
    """A job's log of steps, and its way through the lost ones. `record` writes an event into the history.

    `compare` says how many calls each of two `trained` lists has, and how many both have.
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
        """Whether a step was not logged, because too many have passed since the last save."""
        self.restart = Restart(self.steps)
        """What the last restore found."""
        self._given: list[Entry] = []
        """The lost updates that have counted again in this catch-up."""
        self._trained_again: list[str] = []
        """The ids in the reports that have matched since the checkpoint."""
        self._last_fingerprint: Fingerprint | None = None
        self._totals = dict.fromkeys(METRICS, 0)

    @property
    def is_active(self) -> bool:
        return self.steps.reached < len(self.steps.entries)

    @property
    def template(self) -> Fingerprint | None:
        """A fingerprint on the probe that the next one must take too, if they are to be compared."""
        return next(
            (entry.fingerprint for entry in self.steps.lost if entry.fingerprint), self._last_fingerprint
        )

    def begin(self, restart: Restart, saved_version: int) -> None:
        """The job has restored the weights of `saved_version`."""
        self.steps, self.version = restart.steps, saved_version
        self.is_full = False
        self.restart = restart
        self._given, self._trained_again = [], []
        if updates := _updates(self.steps.entries):
            log.warning(
                "catching up from step %d to step %d: %s tokens of unsaved weights can be used again",
                saved_version,
                updates[-1].version,
                f"{_tokens(updates):,}",
            )
        self._drop(restart.dropped, restart.cause)

    def report(self, entry: Entry, max_staleness: int = 0) -> Entry | None:
        """Takes a report, and returns the lost entry that it has matched, if any. It sets `is_update`.

        Reports of ids may differ from the lost ones by `max_staleness` steps' worth of calls.
        """
        expected = next(iter(self.steps.lost), None)
        # A save may come before the report of its weights, and the kill between the two.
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
        """Gives up the lost steps that have not been reached."""
        if lost := self.steps.lost:
            self.steps = _shortened(self.steps, self.steps.reached)
            self._drop(lost, cause)

    def batches_swept(self) -> None:
        """The batches since the checkpoint are deleted to make room, but for those of lost steps."""
        self.steps = replace(self.steps, earlier={})
        if not self.is_active and _updates(self.steps.entries):
            self.steps = replace(self.steps, entries=(), reached=0)
            self.is_full = True

    def for_a_save(self, version: int | None, previous_step: int | None = None) -> StepLog:
        """The log of a checkpoint of that version. Pass it to `saved` once that is committed.

        With `previous_step`, the present log is kept too, for a restart that goes back to its checkpoint.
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
        self.steps = steps
        self.is_full = False
        # A gateway may hear of a save after later steps, which then stay in the log.
        self._trained_again = [call for entry in steps.entries[: steps.reached] for call in entry.trained]
        if self.version < 0 and version is not None:
            self.version = version

    def metrics(self) -> dict[str, int]:
        return self._totals | {"catch_up_steps_left": len(_updates(self.steps.lost))}

    def _add_fingerprint(self, entry: Entry) -> None:
        """A server may be asleep when it gets its weights, so their fingerprint can come later."""
        entries = list(self.steps.entries)
        for at, old in enumerate(entries[: self.steps.reached]):
            if entry.fingerprint and old.is_update and old.version == entry.version and not old.fingerprint:
                entries[at] = old._replace(fingerprint=entry.fingerprint)
                self.steps = replace(self.steps, entries=tuple(entries))

    def _difference(self, lost: Entry, entry: Entry, max_staleness: int) -> str | None:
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
        """An asynchronous trainer's batches shift a little, so all calls since the save are compared."""
        if not (lost or trained):
            return True
        reached = self.steps.entries[: self.steps.reached]
        earlier = [call for entry in reached for call in entry.trained]
        before, now, both = self._compare(earlier + lost, self._trained_again + trained)
        return max(before, now) - both <= max_staleness * before / (len(reached) + 1)

    def _match(self, lost: Entry, entry: Entry) -> Entry:
        """The entry stays as it was, so a later restart too compares with the weights that drew it."""
        self.steps = replace(self.steps, reached=self.steps.reached + 1)
        self._trained_again += entry.trained
        if lost.is_update:
            self._given.append(lost)
            self._totals["catch_up_tokens"] += lost.tokens
            if left := _updates(self.steps.lost):
                log.info("catching up: at step %d of %d", lost.version, left[-1].version)
            else:
                log.warning(
                    "caught up to step %d: %s tokens were not generated again",
                    lost.version,
                    f"{_tokens(self._given):,}",
                )
                self._note([], None)
        return lost

    def _drop(self, entries: Sequence[Entry], cause: str) -> None:
        if updates := _updates(entries):
            log.warning(
                "the lost step %d and all later ones are generated again (%s tokens): %s",
                updates[0].version,
                f"{_tokens(updates):,}",
                cause,
            )
            self._totals["catch_up_tokens_dropped"] += _tokens(updates)
            self._note(updates, cause)

    def _note(self, dropped: Sequence[Entry], cause: str | None) -> None:
        given, self._given = self._given, []
        self._record(
            steps=[entry.version for entry in given],
            tokens=_tokens(given),
            dropped_steps=[entry.version for entry in dropped],
            dropped_tokens=_tokens(dropped),
            cause=cause,
        )


def _shortened(steps: StepLog, count: int) -> StepLog:
    drops = steps.drops + any(entry.calls.call_ids for entry in steps.entries[count:])
    return replace(steps, entries=steps.entries[:count], drops=drops)


def _updates(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.is_update]


def _tokens(entries: Iterable[Entry]) -> int:
    return sum(entry.tokens for entry in entries)
