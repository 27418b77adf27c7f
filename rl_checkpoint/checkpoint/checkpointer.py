"""`Checkpointer`, through which a trainer saves and restores its rollouts and its own state.

The class checks arguments and runs one operation at a time. The work is done in `save.py`, `restore.py`,
`recover.py` and `catch_up.py`. The functions at the end give other parts of the library access to the run.

Each operation runs in a thread of its own while the caller waits. So Ctrl-C never strikes in the middle of an
operation: it cancels the operation's deadline, and the operation's changes are undone.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from rl_checkpoint.capture.capture import Capture, interface_of
from rl_checkpoint.checkpoint import catch_up as catching_up
from rl_checkpoint.checkpoint.handles import CaptureHandle, CaptureSpec, handles_of
from rl_checkpoint.checkpoint.handover import GroupBy
from rl_checkpoint.checkpoint.identity import parts_of, with_sources_of
from rl_checkpoint.checkpoint.load import RestoreOptions
from rl_checkpoint.checkpoint.lost_steps import CATCH_UP_METRICS, digest_of
from rl_checkpoint.checkpoint.metrics import SaveCounts, totals
from rl_checkpoint.checkpoint.recover import recover
from rl_checkpoint.checkpoint.restore import restore, restore_read_only
from rl_checkpoint.checkpoint.results import Checkpoint, Recovered, Saved
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.checkpoint.save import save
from rl_checkpoint.config import (
    CATCH_UP_STEPS,
    CLOSE_TIMEOUT,
    DEFAULT_TIMEOUT,
    METRICS_TIMEOUT,
    SaveConfig,
    config_or_default,
)
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError, StorageError
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.manifest import ForwardState
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.format.step_log import StepLogEntry
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.prefixes import reading_deadline
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import Promise, spawn
from rl_checkpoint.sinks import Location
from rl_checkpoint.sinks.base import Sink, checked_sink
from rl_checkpoint.site.profile import ProfileChoice, load_profile
from rl_checkpoint.store import state as state_files
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import ManifestLog
from rl_checkpoint.store.reader import StoreReader
from rl_checkpoint.store.state_value import PreparedEntry

T = TypeVar("T")
TakeFingerprint = Callable[[Any], Mapping[str, Any] | None]

log = logging.getLogger("rl_checkpoint")


def _config_of(config: SaveConfig | None, profile: ProfileChoice) -> SaveConfig:
    if config is not None:
        if profile is not None:
            log.info("profile %s does not apply: config= was given", load_profile(profile).name)
        return config_or_default(config)
    site = load_profile(profile)
    log.info("profile %s (%s) applies: %s", site.name, site.path or "no file", site.reason)
    return site.config


class Checkpointer:
    """Saves the calls of all captures together with the trainer's state, and restores them.

    A call is one generation, finished or not, and a capture holds the calls of one engine. A `Checkpointer`
    is a context manager. Its `save`, `restore`, `serving`, `recover`, `capture` and `steps` run one at a
    time. Opening a store for writing makes every earlier writer of that store raise `FencedError`.

    Args:
        store: The directory or bucket URL that holds the checkpoints. A writer creates it if it is absent.
        keep: How many distinct steps are kept. Older ones are deleted in the background.
        catch_up_steps: For how many steps after a save the generated tokens are kept, so that a restarted job
            can train on them again. See `serving`.
        sink: Where captures write their tokens. By default that is inside the store. If the sink is not
            durable, `save` copies the tokens into the store.
        config: How captures batch, retry and stream their writes. By default a writer uses the profile's.
        profile: The site profile, or its name or path. By default it is chosen for this machine. It is not
            used with `config` or `read_only`.
        read_only: Opens the store only to read it, which does not disturb a running job.
        clock: The source of time, which a test can replace.

    Raises:
        ValueError: An argument or the profile is invalid.
        StorageError: The store cannot be reached or written, or with `read_only` does not exist.
    """

    def __init__(
        self,
        store: Location,
        *,
        keep: int = 3,
        catch_up_steps: int = CATCH_UP_STEPS,
        sink: Sink | None = None,
        config: SaveConfig | None = None,
        profile: ProfileChoice = None,
        read_only: bool = False,
        clock: Clock | None = None,
    ) -> None:
        keep = checks.whole_number("keep", keep, minimum=1)
        limit = checks.whole_number("catch_up_steps", catch_up_steps, minimum=1)
        self._config = config_or_default(config) if read_only else _config_of(config, profile)
        self._sink = None if sink is None else checked_sink(sink)
        self._clock = clock or Clock()
        self._store = Store(store)
        self._pid = os.getpid()
        if read_only and not self._store.root.exists():
            raise StorageError(f"there is no store at {self._store.location}")
        self._run = None if read_only else WritableRun(self._store, self._sink, keep, limit, self._clock)
        self._lock = threading.Lock()
        self._saves = SaveCounts()
        self._closed = False
        self._is_stuck = False
        """Whether an interrupted operation hangs in the store, and so still holds the lock."""

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidValueError("the Checkpointer is closed")

    def _writable_run(self) -> WritableRun:
        self._check_open()
        if self._run is None:
            raise InvalidValueError(f"{self._store.location} was opened read-only")
        return self._run

    def _reader(self, deadline: Deadline) -> StoreReader:
        self._check_open()
        if self._run:
            return self._run.reader(deadline)
        return StoreReader(self._store, ManifestLog(self._store, self._clock), self._sink, deadline)

    def _operate(
        self,
        operation: Callable[[WritableRun, ExitStack], T],
        handles: list[CaptureHandle],
        deadline: Deadline,
        meanwhile: Callable[[], None] = lambda: None,
        *,
        checks_fence_itself: bool = False,
    ) -> T:
        """Runs `operation` in a new thread, and `meanwhile` in the caller's. If either raises, undoes both.

        The operation puts the callbacks that undo its changes on the `ExitStack` that it is given. Unless it
        `checks_fence_itself`, the store is first checked for a newer writer.
        """
        self._writable_run()
        checks.same_process("the Checkpointer", self._pid)
        undo = ExitStack()

        def operate() -> T:
            with self._lock:
                self._is_stuck = False
                deadline.check_not_cancelled()
                run = self._writable_run()
                run.on_close |= {handle.host: handle.remove_address for handle in handles}
                try:
                    with run.log.unfenced():
                        if not checks_fence_itself:
                            run.log.check_fence()
                        return operation(run, undo)
                except BaseException:
                    deadline.cancel()
                    undo.close()
                    raise

        def roll_back() -> None:
            with self._lock:
                undo.close()

        task = None
        try:
            task = spawn(operate)
            meanwhile()
            return task.result()
        except BaseException as error:
            deadline.cancel()
            # An operation that has raised by itself has already undone its changes.
            if not (task and task.done and isinstance(error, Exception)):
                self._is_stuck = not spawn(roll_back).wait(Deadline(self._clock, CLOSE_TIMEOUT))
            raise

    def capture_spec(self, name: str) -> CaptureSpec:
        """Returns a picklable recipe for a capture of this run, to be opened in any process.

        Args:
            name: The capture's name, such as "worker-0". A replacement worker may use the same name again.

        Returns:
            A `CaptureSpec`. Call its `open`, or pass it to a `CaptureActor`.

        Raises:
            ValueError: The name is not a non-empty string, or this `Checkpointer` is closed or read-only.
        """
        run = self._writable_run()
        name = checks.name("a capture's name", name)
        run.names.add(name)
        count = run.incarnations.recovery_count
        return CaptureSpec(name, self._config, run.sink, run.ids.own[0], run.log.epoch, self._clock, count)

    def capture(self, name: str) -> Capture:
        """Opens a capture of this run in this process.

        Args:
            name: The capture's name, such as "worker-0".

        Returns:
            A new, empty `Capture`. It is closed when the `Checkpointer` is.

        Raises:
            ValueError: The name is not a non-empty string, or this `Checkpointer` is closed or read-only.
        """
        capture = self.capture_spec(name).open()
        with self._lock:
            run = self._writable_run()
            interface = interface_of(capture)
            run.local_captures.append(interface)
            run.incarnations.of(interface.source)
        return capture

    def steps(self) -> list[int]:
        """Lists the checkpoints that can be restored.

        Returns:
            Their steps, in the order in which they were saved.

        Raises:
            ValueError: This `Checkpointer` is closed.
            StorageError: The store cannot be read.
            DamagedError: The newest manifest is damaged.
            FormatVersionError: A newer release wrote the newest manifest.
        """
        with self._lock:
            return list(self._reader(Deadline(self._clock, DEFAULT_TIMEOUT)).steps())

    def save(
        self,
        step: int,
        captures: Iterable[object] = (),
        *,
        state: Mapping[str, Any] | None = None,
        calls: Iterable[str] | None = None,
        policy_version: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Saved:
        """Commits the calls of all captures and the trainer's state as one checkpoint.

        The engines can keep decoding meanwhile. If this raises, the earlier checkpoints are unharmed.

        Args:
            step: The checkpoint's number. It replaces an earlier checkpoint of the same step.
            captures: `Capture` objects, or handles of `CaptureActor` actors.
            state: Named entries of plain data, arrays and tensors. Do not change them until this returns. An
                entry that is `UNCHANGED` stays as it was last saved or restored.
            calls: The ids of all calls that the trainer has begun and not yet trained into the saved weights.
                Exactly these are saved, as far as they are durable, even if a capture does not answer. By
                default every call of every capture is saved; then begin and release no call meanwhile.
            policy_version: The version of the saved weights. With it, a restore also gets the tokens that
                these weights generate after the save, as far as they were streamed or cut.
            timeout: How many seconds the captures get to write their tokens, or None for no limit. It does
                not bound the writing of `state` or the commit.

        Returns:
            A `Saved`, which says how much was committed and which calls need attention.

        Raises:
            SaveError: Nothing was committed, because two captures hold the same call, a call has tokens newer
                than `policy_version`, or a sink that is not durable has lost batches. Without `calls`, it is
                also raised if a capture does not answer, was restarted or retired with calls that were never
                recovered, or holds a call of which nothing is durable.
            FencedError: A newer `Checkpointer` has opened the store.
            StorageError: The store is down or full.
            DamagedError: The store's newest manifest is damaged, and no older step has been restored.
            ValueError: An argument is invalid, `state` holds something that cannot be stored, a capture
                belongs to another `Checkpointer`, or this one is closed or read-only. It is also raised if
                the store has an earlier run's checkpoints, and `restore` has not been called.
        """
        deadline = Deadline(self._clock, checks.seconds("timeout", timeout))
        step = checks.whole_number("step", step)
        handles = handles_of(captures)
        inventory = None if calls is None else checks.call_ids(calls)
        version = None if policy_version is None else checks.whole_number("policy_version", policy_version)
        with self._saves.attempt():
            entries = state_files.checked(state)
            frozen = Promise[dict[str, PreparedEntry]]()
            saved = self._operate(
                lambda run, _: save(run, step, handles, entries, frozen, inventory, version, deadline),
                handles,
                deadline,
                # The tensors are read in the caller's thread, which has the CUDA stream that made them.
                lambda: frozen.give(state_files.prepare_changed(entries)),
                checks_fence_itself=True,
            )
            return self._saves.count(saved)

    def restore(
        self,
        captures: Iterable[object] = (),
        step: int | None = None,
        *,
        policy_version: int | None = None,
        max_staleness: int | None = None,
        identity: object = None,
        catch_up: bool | None = None,
        group_by: GroupBy = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Checkpoint | None:
        """Loads a checkpoint, and resumes each of its calls on one of the captures.

        If the newest checkpoint was saved with a `policy_version`, it *rolls forward*: its calls also get the
        tokens that the saved weights generated after the save. If this raises, no capture has been given a
        call. A damaged batch of tokens raises nothing; its calls are named in the result's `problems`.

        Args:
            captures: `Capture` objects, or handles of `CaptureActor` actors. The calls are balanced over them
                by the tokens that remain. A read-only `Checkpointer` takes none.
            step: The step to restore. By default it is the newest. An older step is committed as the newest,
                so that a crash afterwards does not undo the rollback.
            policy_version: The version of the trainer's weights. A call that has tokens of a newer version
                goes back to its prompt, and is named in `problems`.
            max_staleness: The same happens to a call with tokens that are more than this many versions older
                than `policy_version`.
            identity: What must be unchanged for the job to catch up with its lost steps; see `serving`. It is
                plain data, such as hyperparameters, in which a function or class stands for its source files.
            catch_up: By default the job catches up only from the newest checkpoint. With True it does so from
                an older `step` too, and with False never.
            group_by: A function of a call's id. Calls for which it gives the same value go to one capture.
            timeout: How many seconds a capture or the sink may make no progress, or None for no limit.

        Returns:
            The `Checkpoint`, or None if nothing was ever saved.

        Raises:
            ValueError: An argument is invalid, `step` is not kept, there are calls and no capture for them, a
                capture already holds one of the calls or belongs to another `Checkpointer`, or this one is
                closed.
            StorageError: The store or the sink is down, full, or made no progress within `timeout`.
            DamagedError: The checkpoint's manifest or one of its state files is damaged.
            FormatVersionError: A newer release wrote the checkpoint.
            FencedError: A newer `Checkpointer` has opened the store.
            CheckpointError: A capture is dead or closed, or did not answer within `timeout`.
        """
        freshness = Freshness.checked(policy_version, max_staleness)
        handles = handles_of(captures)
        step = None if step is None else checks.whole_number("step", step)
        deadline = reading_deadline(self._clock, timeout)
        if not isinstance(catch_up, bool | None):
            raise InvalidTypeError(f"catch_up must be True, False or None, not {checks.shown(catch_up)}")
        parts = partial(with_sources_of, parts_of(identity))
        options = RestoreOptions(step, freshness.policy_version, catch_up, identity=parts)
        if self._run is None and not handles:
            return restore_read_only(self._reader(deadline), options, freshness)
        self._writable_run().keeps_earlier_logs |= bool(catch_up)
        return self._operate(
            lambda run, undo: restore(run, handles, options, freshness, group_by, deadline, undo),
            handles,
            deadline,
        )

    def serving(
        self,
        policy_version: int,
        captures: Iterable[object] = (),
        *,
        trained: Iterable[Prefix] | Iterable[str] = (),
        fingerprint: Mapping[str, Any] | TakeFingerprint | None = None,
        max_staleness: int | None = 0,
    ) -> Mapping[str, Prefix]:
        """Reports that the engines have new weights. Call it after each step, before they generate.

        A kill loses the weights of the steps since the last save. A restarted trainer that is given the same
        batches trains its way back to them, which is called *catching up*. These reports show whether it has
        done so. If it has, the rollouts of each lost step are returned, and need not be generated again.

        A store that cannot be written only logs a warning here.

        Args:
            policy_version: The version of the new weights, usually the training step.
            captures: The run's captures. They are asked which batches can be deleted once more than
                `catch_up_steps` steps have passed since the last save. By default they are those from
                `capture`.
            trained: What the weights were trained on since the last report: prefixes, in order, or call ids.
            fingerprint: An engine's fingerprint of the weights, or a function that takes one. The function is
                given an earlier fingerprint whose probe tokens it must score, or None.
            max_staleness: By how many steps' worth of calls the ids in `trained` may differ from those that
                were reported before the restart. An asynchronous trainer needs this, since its batches shift.

        Returns:
            The calls that grew under this version before the restart, by id. Resume each in place of
            generating it again, or in place of its older copy in a capture. It is empty unless the step was
            lost and its weights are found to be the same.

        Raises:
            ValueError: An argument is invalid, or this `Checkpointer` is closed or read-only.
            FencedError: A newer `Checkpointer` has opened the store.
        """
        self._writable_run().keeps_earlier_logs = True
        grown = report_step(
            self, policy_version, captures, trained, fingerprint, max_staleness=max_staleness or 0
        )
        return self._writable_run().prefixes(grown)

    @property
    def catching_up(self) -> bool:
        """Whether the trainer has yet to repeat steps that were lost in a restart. See `serving`."""
        return self._run is not None and self._run.catch_up.is_active

    def stop_catching_up(self, reason: str) -> None:
        """Drops the lost steps that the trainer has not reached yet. Their tokens must be generated again.

        Args:
            reason: Why they are dropped. It goes into the log and the store's history.

        Raises:
            ValueError: This `Checkpointer` is closed or read-only.
            FencedError: A newer `Checkpointer` has opened the store.
        """

        def stop(run: WritableRun, _: ExitStack) -> None:
            run.catch_up.end(str(reason))
            catching_up.commit(run, deadline)

        deadline = Deadline(self._clock, DEFAULT_TIMEOUT)
        self._operate(stop, [], deadline, checks_fence_itself=True)

    def recover(
        self,
        name: str,
        survivors: Iterable[object],
        *,
        calls: Iterable[str],
        group_by: GroupBy = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Recovered:
        """Resumes a dead worker's calls on the surviving captures, from their last durable tokens.

        The dead capture is retired: if it was only frozen and wakes up, its answers are ignored. If this
        raises, no call has moved, and it can be called again.

        Args:
            name: The name of the dead capture.
            survivors: The captures, or actor handles, that take the calls.
            calls: The ids of the calls that the dead capture held.
            group_by: A function of a call's id. Calls for which it gives the same value go to one capture.
            timeout: How many seconds a survivor or the sink may make no progress, or None for no limit.

        Returns:
            A `Recovered`. Ids that are in its `problems` and not in its `prefixes` have nothing durable, and
            must be generated again.

        Raises:
            ValueError: An argument is invalid, no capture of that name was opened, there are calls and no
                survivor, a survivor already holds one of the calls, an earlier recovery has moved one of
                them, or this `Checkpointer` is closed or read-only.
            StorageError: The store or the sink is down, full, or made no progress within `timeout`.
            FencedError: A newer `Checkpointer` has opened the store.
            CheckpointError: A survivor is dead or closed, or did not answer within `timeout`.
        """
        name = checks.name("a capture's name", name)
        handles = handles_of(survivors)
        call_ids = checks.call_ids(calls)
        deadline = reading_deadline(self._clock, timeout)
        return self._operate(
            lambda run, undo: recover(run, name, handles, call_ids, group_by, deadline, undo),
            handles,
            deadline,
        )

    def metrics(
        self, captures: Iterable[object] = (), timeout: float | None = METRICS_TIMEOUT
    ) -> dict[str, float]:
        """Returns the run's metrics: those of its saves and its catch-up, and the totals of the captures.

        Args:
            captures: The captures, or actor handles, whose metrics are added up.
            timeout: How many seconds they get to answer, or None for no limit. Those that do not answer are
                counted in `silent_captures`.

        Returns:
            A flat dict from each metric's name to its value.

        Raises:
            ValueError: An argument is invalid.
        """
        deadline = Deadline(self._clock, checks.seconds("timeout", timeout))
        checkpoint = self._run and self._run.checkpoint
        forward = checkpoint.forward if checkpoint else ForwardState()
        catch_up = self._run.catch_up.metrics() if self._run else dict.fromkeys(CATCH_UP_METRICS, 0)
        return self._saves.values | catch_up | totals(handles_of(captures), forward, deadline)

    def close(self) -> None:
        """Closes the captures that `capture` opened. It saves nothing.

        It waits a few seconds for the background deletion of old files to end. Closing twice does no harm.
        """
        run = self._run
        if run is None or os.getpid() != self._pid:  # A forked child leaves the run to its parent.
            self._closed = True
            return
        with nullcontext() if self._is_stuck else self._lock:
            self._closed = True
        for capture in run.local_captures:
            capture.close()
        deadline = Deadline(self._clock, CLOSE_TIMEOUT)
        callbacks = run.on_close.values()
        run.on_close = {}
        spawn(lambda: [callback() for callback in callbacks]).wait(deadline)
        if not run.sweeper.wait(deadline):
            run.sweeper.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def report_step(
    checkpointer: Checkpointer,
    version: int,
    captures: Iterable[object],
    trained: Iterable[Prefix] | Iterable[str] = (),
    fingerprint: Mapping[str, Any] | TakeFingerprint | None = None,
    *,
    max_staleness: int = 0,
    note: object = None,
    sources: Mapping[str, str] | None = None,
) -> ReceiptTable:
    """Works like `Checkpointer.serving`, for the rollout pool and the verl adapter. It returns a table.

    `note` is plain data that is stored with the report, and found in the lost step after a restart. `sources`
    adds parts to the job's identity, for source files that were found in use only while the job ran.
    """
    version = checks.whole_number("policy_version", version)
    handles = handles_of(captures)
    staleness_limit = checks.whole_number("max_staleness", max_staleness)
    is_collection = isinstance(trained, Iterable) and not isinstance(trained, str)
    given = list(trained) if is_collection else []
    ids = [item for item in given if isinstance(item, str)]
    prefixes = [item for item in given if isinstance(item, Prefix)]
    if not is_collection or max(len(ids), len(prefixes)) < len(given):
        raise InvalidTypeError(
            f"trained must be a list of prefixes or of call ids, not {checks.shown(trained)}"
        )
    if callable(fingerprint):
        like = run_of(checkpointer).catch_up.template
        fingerprint = fingerprint(like and like.to_stored())
    try:
        known = None if fingerprint is None else Fingerprint.from_stored(fingerprint)
    except (TypeError, KeyError, ValueError):
        raise InvalidTypeError(
            f"fingerprint must be what an engine gave, not {checks.shown(fingerprint)}"
        ) from None
    entry = StepLogEntry(version, True, ids, digest_of(prefixes), known, note)
    deadline = Deadline(checkpointer._clock, DEFAULT_TIMEOUT)  # noqa: SLF001

    def report(run: WritableRun, _: ExitStack) -> ReceiptTable:
        steps = run.catch_up.steps
        if sources and sources.keys() - steps.identity.keys():
            run.catch_up.steps = replace(steps, identity={**sources, **steps.identity})
        call_ids = ids or [prefix.call_id for prefix in prefixes]
        return catching_up.report(run, entry, call_ids, staleness_limit, handles, deadline)

    return checkpointer._operate(report, handles, deadline, checks_fence_itself=True)  # noqa: SLF001


def run_of(checkpointer: Checkpointer) -> WritableRun:
    """Returns a writer's internal state. No lock is taken, so use it only between two operations."""
    return checkpointer._writable_run()  # noqa: SLF001


def add_to_history(checkpointer: Checkpointer, kind: str, **fields: object) -> None:
    """Adds an event to the store's history. The gateway records its own catch-up in this way."""
    with checkpointer._lock:  # noqa: SLF001
        checkpointer._writable_run().history.add(kind, **fields)  # noqa: SLF001


def use_as_cache(checkpointer: Checkpointer) -> None:
    """Lets the gateway keep saving even if its last checkpoint is damaged. See `WritableRun.is_cache`."""
    run_of(checkpointer).is_cache = True


def wait_for_sweep(checkpointer: Checkpointer) -> None:
    """Returns once the background sweep has ended. Tests call it before they look at a store's files."""
    if run := checkpointer._run:  # noqa: SLF001
        run.sweeper.wait(Deadline(run.clock))
