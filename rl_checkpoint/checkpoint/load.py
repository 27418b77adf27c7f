"""What a restart gets from a checkpoint: its calls, all that rolls forward, and the lost steps after it.

Invariant: a batch counts for a lost version only if the job that wrote it had reported that version. Tokens
of weights that nobody has vouched for are never kept.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rl_checkpoint.checkpoint import roll_forward
from rl_checkpoint.checkpoint.handles import Handle
from rl_checkpoint.checkpoint.lost_steps import Restart, restarted
from rl_checkpoint.checkpoint.roll_forward import Extent
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.format.step_log import Entry, StepLog
from rl_checkpoint.read.streamed_records import Streamed
from rl_checkpoint.store.reader import Reader
from rl_checkpoint.store.sharing import RunIds

NO_VERSION = "no policy_version"
OLDER_STEP = "an older step was restored"
COPY = "the sink is another store's"


class Wanted(NamedTuple):
    """The arguments of a restore that decide what comes back."""

    step: int | None = None
    policy_version: int | None = None
    catch_up: bool | None = None
    reads_lost_steps: bool = True
    identity: Callable[[Mapping[str, str]], Mapping[str, str]] = dict
    """Gives the job's identity, from the one in the checkpoint. By default it is the same."""


class Loaded(NamedTuple):
    """A checkpoint, with all that rolls forward."""

    saved: Manifest
    manifest: Manifest
    restart: Restart
    hindrance: str | None
    """Why nothing can roll forward, if so."""
    problems: Mapping[str, str] = {}
    extent: Extent | None = None
    logged: int = 0
    """How many of the tokens that `extent` leaves out are in the lost steps."""
    damage: Mapping[str, str] = {}
    """What is wrong with each batch that follows the checkpoint and cannot be read."""

    @property
    def all_calls(self) -> Table:
        """Every call as it would be once the job has caught up."""
        calls = self.manifest.all_calls
        for entry in self.restart.steps.entries:
            calls = calls.overlaid(entry.calls)
        return calls.trimmed()


def load(
    reader: Reader,
    saved: Manifest,
    wanted: Wanted,
    workers_for: Callable[[Manifest], list[Handle]] = lambda _: [],
) -> Loaded:
    """The workers share the search. They must write to the sink that the checkpoint's captures did."""
    forward, identity = saved.forward, wanted.identity(saved.forward.steps.identity)
    newer, earlier = _chain(reader, saved, wanted)
    if hindrance := OLDER_STEP if newer is None else _hindrance(reader, saved):
        return Loaded(saved, saved, Restart(StepLog(identity, drops=forward.steps.drops + 1)), hindrance)
    assert newer is not None and forward.policy_version is not None
    version = min(one for one in (forward.policy_version, wanted.policy_version) if one is not None)
    catches_up = wanted.reads_lost_steps and version == forward.policy_version

    def search(start: Manifest, version: int) -> tuple[Manifest, Streamed]:
        steps = start.forward.steps
        for entry in steps.entries[: steps.reached]:
            if entry.version <= version:  # The saved weights were caught up with just after their save.
                start = roll_forward.advanced(start, entry.calls)
        later = [reached for reached in steps.reached_versions if reached > version and catches_up]
        return start, roll_forward.find_since(
            start, version, reader.sink_of(start), workers_for(start), later
        )

    start, streamed = search(saved, version)
    manifest = roll_forward.rolled(start, streamed)
    grown, damage = roll_forward.grown(start, streamed), dict(streamed.damage)
    steps = replace(forward.steps, earlier=earlier) if catches_up else StepLog(forward.steps.identity)
    for one in newer if catches_up else ():
        its = one.forward
        if _hindrance(reader, one) or its.policy_version is None or its.steps.identity != steps.identity:
            break
        for entry in its.steps.lost:  # That save came in a catch-up, just before the report of its weights.
            if entry.version <= its.policy_version:
                one = roll_forward.advanced(one, entry.calls)
        start, found = search(one, its.policy_version)
        grown += [(its.policy_version, roll_forward.rolled(start, found).all_calls.behind())]
        grown += roll_forward.grown(start, found)
        damage |= found.damage
        entries = steps.entries[: steps.reached] + its.steps.entries
        steps = replace(
            steps, entries=entries, reached=steps.reached + its.steps.reached, deaths=its.steps.deaths
        )

    filled = _filled(steps.entries, grown, manifest.all_calls, version)
    logged = max([version, *steps.reached_versions])
    is_beyond_the_log = forward.ends is not None or any(
        its.version > logged for its in streamed.passes.values()
    )
    restart = restarted(
        replace(steps, entries=filled), version, identity, is_cut=is_beyond_the_log or bool(damage)
    )
    if wanted.catch_up is False:
        restart = restart.keeping(0, "catch_up is False")
    if damage:
        since, problem = min(damage.values())
        restart = restart.keeping(sum(entry.version <= since for entry in restart.steps.entries), problem)
    return Loaded(
        saved,
        manifest,
        restart,
        None,
        {call_id: why for call_id, why in streamed.problems.items() if call_id in saved.table.rows},
        roll_forward.extent(forward, streamed),
        sum(entry.tokens for entry in filled) - sum(entry.tokens for entry in steps.entries),
        {key: problem for key, (_, problem) in damage.items()},
    )


def _hindrance(reader: Reader, saved: Manifest) -> str | None:
    if not saved.forward.rolls:
        return NO_VERSION
    return COPY if saved.external and saved.forward.run not in RunIds.of(reader.store).own else None


def _chain(reader: Reader, saved: Manifest, wanted: Wanted) -> tuple[list[Manifest] | None, dict[int, int]]:
    """The newer checkpoints to catch up through, or None for a rollback, and the log's new `earlier`."""
    kept = None if wanted.step is None else reader.retrying(lambda kept: kept)
    if kept is None or (kept.newest and kept.newest.number == saved.number):
        return [], dict(saved.forward.steps.earlier)
    earlier = kept.newest.forward.steps.earlier if kept.newest and wanted.catch_up else {}
    if not kept.newest or saved.step not in earlier:
        return None, {}
    order, newer = [*earlier, kept.newest.step], []
    at = order.index(saved.step)
    with suppress(DamagedError, KeyError):  # The catch-up then ends at the checkpoint before that one.
        for step in order[at + 1 :]:
            newer.append(reader.manifest(kept, step))
    return newer, {step: earlier[step] for step in order[:at]}


def _filled(
    entries: tuple[Entry, ...], grown: list[tuple[int, Table]], start: Table, saved_version: int
) -> tuple[Entry, ...]:
    """Gives each update the calls that grew under it, on top of those that an earlier restart gave it."""
    generated = dict(zip(start.call_ids, start.generated.tolist(), strict=True)) if entries else {}
    filled, previous = [], saved_version
    for entry in entries:
        if entry.is_update:
            calls = entry.calls
            for version, table in grown:
                if previous < version <= entry.version:
                    calls = calls.overlaid(table)
            now = dict(zip(calls.call_ids, calls.generated.tolist(), strict=True))
            tokens = sum(max(0, count - generated.get(call_id, 0)) for call_id, count in now.items())
            generated |= now
            previous = max(previous, entry.version)
            entry = entry._replace(calls=calls.trimmed(), tokens=tokens)
        filled.append(entry)
    return tuple(filled)
