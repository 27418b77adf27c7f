"""Works out all that a restart gets from a checkpoint. It only reads; `restore` and the CLI use it.

That is the checkpoint's own calls, the tokens that its weights generated after the save (`roll_forward.py`),
and the tokens of each later step whose weights were never saved (`lost_steps.py`).

Invariant: a batch counts for a lost version only if the job that wrote it had reported that version. Without
a report, a restart could not check that it has rebuilt the same weights.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rl_checkpoint.checkpoint import roll_forward
from rl_checkpoint.checkpoint.handles import CaptureHandle
from rl_checkpoint.checkpoint.lost_steps import RestartLog, log_after_restart
from rl_checkpoint.checkpoint.roll_forward import TokensSinceSave
from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.format.step_log import StepLog, StepLogEntry
from rl_checkpoint.read.streamed_records import StreamedCalls
from rl_checkpoint.store.reader import StoreReader
from rl_checkpoint.store.sharing import RunIds

# The reasons why nothing rolls forward. They are written into the store's history.
NO_VERSION = "no policy_version"
OLDER_STEP = "an older step was restored"
COPY = "the sink is another store's"


class RestoreOptions(NamedTuple):
    """The arguments of a restore that decide what comes back."""

    step: int | None = None
    policy_version: int | None = None
    catch_up: bool | None = None
    reads_lost_steps: bool = True
    identity: Callable[[Mapping[str, str]], Mapping[str, str]] = dict
    """Returns the parts of the job's identity, given those in the checkpoint. By default they are equal."""


class LoadedCheckpoint(NamedTuple):
    """A checkpoint, with all that rolls forward from it and the lost steps after it."""

    saved: Manifest
    """The checkpoint as it was committed."""
    manifest: Manifest
    """The checkpoint with the tokens that roll forward."""
    restart: RestartLog
    """The lost steps that the job can catch up with."""
    why_not_rolled: str | None
    """Why nothing can roll forward, or None if it can."""
    problems: Mapping[str, str] = {}
    """The saved calls whose newer tokens may lie in a damaged batch, each with its problem."""
    since_save: TokensSinceSave | None = None
    """How many tokens were generated after the save. It is None if nothing can roll forward."""
    logged: int = 0
    """How many of the tokens in `since_save.left_out` belong to lost steps, and so may still be used."""
    damage: Mapping[str, str] = {}
    """What is wrong with each batch that follows the checkpoint and cannot be read."""

    @property
    def all_calls(self) -> ReceiptTable:
        """Every call as it would be once the job has caught up."""
        calls = self.manifest.all_calls
        for entry in self.restart.steps.entries:
            calls = calls.overlaid(entry.calls)
        return calls.trimmed()


def load(
    reader: StoreReader,
    saved: Manifest,
    options: RestoreOptions,
    workers_for: Callable[[Manifest], list[CaptureHandle]] = lambda _: [],
) -> LoadedCheckpoint:
    """Searches the sink for what was written after the `saved` checkpoint, and sorts it by policy version.

    `workers_for` gives the captures that can share the search for a manifest. They must use the sink that its
    batches lie in. Without any, this process reads the batches.
    """
    forward = saved.forward
    identity = options.identity(forward.steps.identity)
    newer, earlier = _newer_checkpoints(reader, saved, options)
    why_not_rolled = OLDER_STEP if newer is None else _why_not_rolled(reader, saved)
    if why_not_rolled:
        empty_log = StepLog(identity, drops=forward.steps.drops + 1)
        return LoadedCheckpoint(saved, saved, RestartLog(empty_log), why_not_rolled)
    assert newer is not None and forward.policy_version is not None
    # A trainer whose weights are older than the checkpoint's gets no newer tokens, and cannot catch up.
    version = min(known for known in (forward.policy_version, options.policy_version) if known is not None)
    catches_up = options.reads_lost_steps and version == forward.policy_version

    def search(start: Manifest, version: int) -> tuple[Manifest, StreamedCalls]:
        """Returns the checkpoint that the search has started from, and what was written after it."""
        steps = start.forward.steps
        for entry in steps.entries[: steps.reached]:
            # The job had caught up with the saved weights' own step only just after it saved them.
            if entry.version <= version:
                start = roll_forward.with_newer_calls(start, entry.calls)
        later = [reached for reached in steps.reached_versions if reached > version and catches_up]
        found = roll_forward.find_since(start, version, reader.sink_of(start), workers_for(start), later)
        return start, found

    start, streamed = search(saved, version)
    manifest = roll_forward.apply_streamed(start, streamed)
    grown = roll_forward.calls_by_version(start, streamed)
    damage = dict(streamed.damage)
    steps = replace(forward.steps, earlier=earlier) if catches_up else StepLog(forward.steps.identity)

    # A catch-up from an older step leads through the newer checkpoints. The calls of each belong to a lost
    # step, and its step log is appended.
    for checkpoint in newer if catches_up else ():
        newer_version = checkpoint.forward.policy_version
        newer_steps = checkpoint.forward.steps
        if (
            _why_not_rolled(reader, checkpoint)
            or newer_version is None
            or newer_steps.identity != steps.identity
        ):
            break
        # If that checkpoint was saved during a catch-up, just before the report of its weights, the calls of
        # that step are still in its log.
        for entry in newer_steps.lost:
            if entry.version <= newer_version:
                checkpoint = roll_forward.with_newer_calls(checkpoint, entry.calls)
        start, found = search(checkpoint, newer_version)
        grown.append((newer_version, roll_forward.apply_streamed(start, found).all_calls.behind()))
        grown += roll_forward.calls_by_version(start, found)
        damage |= found.damage
        steps = replace(
            steps,
            entries=steps.entries[: steps.reached] + newer_steps.entries,
            reached=steps.reached + newer_steps.reached,
            deaths=newer_steps.deaths,
        )

    # Each logged step gets its calls, and then the steps that cannot be caught up with are dropped.
    filled = _with_grown_calls(steps.entries, grown, manifest.all_calls, version)
    newest_logged = max([version, *steps.reached_versions])
    has_unlogged_steps = forward.ends is not None or any(
        found_pass.version > newest_logged for found_pass in streamed.passes.values()
    )
    restart = log_after_restart(
        replace(steps, entries=filled), version, identity, has_dropped_work=has_unlogged_steps or bool(damage)
    )
    if options.catch_up is False:
        restart = restart.keeping(0, "catch_up is False")
    if damage:
        damaged_version, problem = min(damage.values())
        usable = sum(entry.version <= damaged_version for entry in restart.steps.entries)
        restart = restart.keeping(usable, problem)
    return LoadedCheckpoint(
        saved=saved,
        manifest=manifest,
        restart=restart,
        why_not_rolled=None,
        problems={call_id: why for call_id, why in streamed.problems.items() if call_id in saved.table.rows},
        since_save=roll_forward.count_since_save(forward, streamed),
        logged=sum(entry.tokens for entry in filled) - sum(entry.tokens for entry in steps.entries),
        damage={key: problem for key, (_, problem) in damage.items()},
    )


def _why_not_rolled(reader: StoreReader, saved: Manifest) -> str | None:
    if not saved.forward.rolls:
        return NO_VERSION
    return COPY if saved.external and saved.forward.run not in RunIds.of(reader.store).own else None


def _newer_checkpoints(
    reader: StoreReader, saved: Manifest, options: RestoreOptions
) -> tuple[list[Manifest] | None, dict[int, int]]:
    """Returns the newer checkpoints to catch up through, and the new value of the step log's `earlier`.

    The list is None if the restore is a rollback, which drops all newer work.
    """
    # The newest step log's `earlier` lists the older checkpoints from which a catch-up can start.
    kept = None if options.step is None else reader.retrying(lambda kept: kept)
    if kept is None or (kept.newest and kept.newest.number == saved.number):
        return [], dict(saved.forward.steps.earlier)
    earlier = kept.newest.forward.steps.earlier if kept.newest and options.catch_up else {}
    if not kept.newest or saved.step not in earlier:
        return None, {}
    order = [*earlier, kept.newest.step]
    newer = []
    position = order.index(saved.step)
    # If a checkpoint is damaged or no longer kept, the catch-up ends at the one before it.
    with suppress(DamagedError, KeyError):
        for step in order[position + 1 :]:
            newer.append(reader.manifest(kept, step))
    return newer, {step: earlier[step] for step in order[:position]}


def _with_grown_calls(
    entries: tuple[StepLogEntry, ...],
    grown: list[tuple[int, ReceiptTable]],
    start: ReceiptTable,
    saved_version: int,
) -> tuple[StepLogEntry, ...]:
    """Gives each logged weight update the calls that grew under it, and counts their new tokens.

    An entry keeps the calls that an earlier restart gave it. `start` has the calls before the first entry.
    """
    generated = dict(zip(start.call_ids, start.generated.tolist(), strict=True)) if entries else {}
    filled = []
    previous = saved_version
    for entry in entries:
        if entry.is_update:
            calls = entry.calls
            for version, table in grown:
                if previous < version <= entry.version:
                    calls = calls.overlaid(table)
            lengths = dict(zip(calls.call_ids, calls.generated.tolist(), strict=True))
            tokens = sum(max(0, count - generated.get(call_id, 0)) for call_id, count in lengths.items())
            generated |= lengths
            previous = max(previous, entry.version)
            entry = entry._replace(calls=calls.trimmed(), tokens=tokens)
        filled.append(entry)
    return tuple(filled)
