"""`Checkpointer`: the trainer's view of a run. It checks arguments, and runs one operation at a time.

Each operation runs in a thread of its own while the caller waits. Ctrl-C therefore never strikes in the
middle of one: it cancels the operation's deadline, and what the operation has changed is taken back.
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
from rl_checkpoint.checkpoint.handles import Handle, handles_of
from rl_checkpoint.checkpoint.handover import GroupBy
from rl_checkpoint.checkpoint.identity import parts_of, with_sources_of
from rl_checkpoint.checkpoint.load import Wanted
from rl_checkpoint.checkpoint.lost_steps import METRICS, digest_of
from rl_checkpoint.checkpoint.metrics import SaveCounts, totals
from rl_checkpoint.checkpoint.recover import recover
from rl_checkpoint.checkpoint.restore import look, restore
from rl_checkpoint.checkpoint.results import Checkpoint, Recovered, Saved
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.checkpoint.save import save
from rl_checkpoint.checkpoint.spec import CaptureSpec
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
from rl_checkpoint.format.manifest import Forward
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.format.step_log import Entry
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.read.prefixes import reading_deadline
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import Promise, spawn
from rl_checkpoint.sinks import Location
from rl_checkpoint.sinks.base import Sink, checked_sink
from rl_checkpoint.site.profile import ProfileChoice, load_profile
from rl_checkpoint.store import state as state_files
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import ManifestLog
from rl_checkpoint.store.reader import Reader
from rl_checkpoint.store.state_value import Frozen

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
    """Commits the calls of all captures and the trainer's state as one, and brings them back.

    Opening for writing fences every earlier writer of the store. `keep` counts distinct steps.
    Batches go to the store, or to `sink`; from a sink that is not durable, `save` copies them.
    Without `config`, a writer takes that of the site's `profile`. A reader loads no profile.
    The tokens of at most `catch_up_steps` steps after a save are kept for catching up.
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
        self._clock, self._store, self._pid = clock or Clock(), Store(store), os.getpid()
        if read_only and not self._store.root.exists():
            raise StorageError(f"there is no store at {self._store.location}")
        self._run = None if read_only else Run(self._store, self._sink, keep, limit, self._clock)
        self._lock = threading.Lock()
        self._saves = SaveCounts()
        self._closed = False
        self._is_stuck = False
        """Whether an interrupted operation hangs in the store, and still holds the lock."""

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidValueError("the Checkpointer is closed")

    def _writing(self) -> Run:
        self._check_open()
        if self._run is None:
            raise InvalidValueError(f"{self._store.location} was opened read-only")
        return self._run

    def _reader(self, deadline: Deadline) -> Reader:
        self._check_open()
        if self._run:
            return self._run.reader(deadline)
        return Reader(self._store, ManifestLog(self._store, self._clock), self._sink, deadline)

    def _operate(
        self,
        operation: Callable[[Run, ExitStack], T],
        handles: list[Handle],
        deadline: Deadline,
        meanwhile: Callable[[], None] = lambda: None,
        *,
        checks_the_fence: bool = False,
    ) -> T:
        """Run an operation, and `meanwhile` in the caller's thread. If either raises, undo the operation."""
        self._writing()
        checks.same_process("the Checkpointer", self._pid)
        undo = ExitStack()

        def operate() -> T:
            with self._lock:
                self._is_stuck = False
                deadline.check_not_cancelled()
                run = self._writing()
                run.on_close |= {handle.host: handle.forget for handle in handles}
                try:
                    with run.log.unfenced():
                        if not checks_the_fence:
                            run.log.check_fence()
                        return operation(run, undo)
                except BaseException:
                    deadline.cancel()
                    undo.close()
                    raise

        def take_back() -> None:
            with self._lock:
                undo.close()

        task = None
        try:
            task = spawn(operate)
            meanwhile()
            return task.result()
        except BaseException as error:
            deadline.cancel()
            if not (task and task.done and isinstance(error, Exception)):  # Else it has undone itself.
                self._is_stuck = not spawn(take_back).wait(Deadline(self._clock, CLOSE_TIMEOUT))
            raise

    def capture_spec(self, name: str) -> CaptureSpec:
        """What another process needs to open a capture of this run."""
        run, name = self._writing(), checks.name("a capture's name", name)
        run.names.add(name)
        count = run.incarnations.recovery_count
        return CaptureSpec(name, self._config, run.sink, run.ids.own[0], run.log.epoch, self._clock, count)

    def capture(self, name: str) -> Capture:
        """A new capture in this process. It is closed with the `Checkpointer`."""
        capture = self.capture_spec(name).open()
        with self._lock:
            run, interface = self._writing(), interface_of(capture)
            run.local_captures.append(interface)
            run.incarnations.of(interface.source)
        return capture

    def steps(self) -> list[int]:
        """The steps that are kept, in the order they were saved."""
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
        """Cut every capture within `timeout` seconds, then commit their calls and `state` as one.

        `calls` names all that the trainer has drawn and not yet trained into the saved weights.
        Without it, begin and release nothing meanwhile; a silent capture, or a call with nothing
        durable, then raises `SaveError`. If this raises, an earlier checkpoint is never harmed.

        `policy_version` is that of the saved weights. With it, a restore also gets what these weights
        generate after the save, as far as it has been streamed or cut.
        """
        deadline = Deadline(self._clock, checks.seconds("timeout", timeout))
        step, handles = checks.whole_number("step", step), handles_of(captures)
        inventory = None if calls is None else checks.inventory(calls)
        version = None if policy_version is None else checks.whole_number("policy_version", policy_version)
        with self._saves.attempt():
            entries, frozen = state_files.checked(state), Promise[dict[str, Frozen]]()
            saved = self._operate(
                lambda run, _: save(run, step, handles, entries, frozen, inventory, version, deadline),
                handles,
                deadline,
                # The caller's thread knows the CUDA stream that the tensors were made on.
                lambda: frozen.give(state_files.freeze_changed(entries)),
                checks_the_fence=True,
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
        """Resume every call of the newest checkpoint, or of `step`, on one of the captures.

        None means that nothing was ever saved. The newest checkpoint rolls forward if it was saved with a
        `policy_version`. An older step is committed as the newest. It raises if a capture or the sink makes
        no progress for `timeout` seconds, and no capture then has any call of it.

        A job that calls `serving` catches up with the steps that it lost, if its `identity` is the same. That
        is plain data, in which a function or class stands for its source files. From an older step it catches
        up only with `catch_up=True`, and with False it never does.
        """
        freshness, handles = Freshness.checked(policy_version, max_staleness), handles_of(captures)
        step = None if step is None else checks.whole_number("step", step)
        deadline = reading_deadline(self._clock, timeout)
        if not isinstance(catch_up, bool | None):
            raise InvalidTypeError(f"catch_up must be True, False or None, not {checks.shown(catch_up)}")
        parts = partial(with_sources_of, parts_of(identity))
        wanted = Wanted(step, freshness.policy_version, catch_up, identity=parts)
        if self._run is None and not handles:
            return look(self._reader(deadline), wanted, freshness)
        self._writing().keeps_earlier_logs |= bool(catch_up)
        return self._operate(
            lambda run, undo: restore(run, handles, wanted, freshness, group_by, deadline, undo),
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
        """Report that the engines have the weights of `policy_version`, before they generate with them.

        `trained` is what these weights were trained on since the last report: prefixes, in order, or ids. Ids
        may differ from those before a restart by `max_staleness` steps' worth. `fingerprint` is an
        engine's, or a function that takes one on the probe of the fingerprint that it is given.

        If these weights had been served before a restart and never saved, and are found to be the same, it
        returns the calls that grew under them. Resume each in place of drawing it, or of its older copy in a
        capture. Otherwise it returns none. A store that fails is a warning.
        """
        self._writing().keeps_earlier_logs = True
        grown = report_step(
            self, policy_version, captures, trained, fingerprint, max_staleness=max_staleness or 0
        )
        return self._writing().prefixes(grown)

    @property
    def catching_up(self) -> bool:
        """Whether steps that were lost in a restart are still ahead."""
        return self._run is not None and self._run.catch_up.is_active

    def stop_catching_up(self, reason: str) -> None:
        """Drop the lost steps that are still ahead, for a reason that goes into the log and the history."""

        def stop(run: Run, _: ExitStack) -> None:
            run.catch_up.end(str(reason))
            catching_up.commit(run, deadline)

        deadline = Deadline(self._clock, DEFAULT_TIMEOUT)
        self._operate(stop, [], deadline, checks_the_fence=True)

    def recover(
        self,
        name: str,
        survivors: Iterable[object],
        *,
        calls: Iterable[str],
        group_by: GroupBy = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Recovered:
        """Hand the last durable prefixes of a dead capture's `calls` to the survivors, and retire it.

        Ids in `problems` and not in `prefixes` have nothing durable: draw them again. If this raises,
        nothing has moved, and it can be called again.
        """
        name, handles = checks.name("a capture's name", name), handles_of(survivors)
        call_ids, deadline = checks.inventory(calls), reading_deadline(self._clock, timeout)
        return self._operate(
            lambda run, undo: recover(run, name, handles, call_ids, group_by, deadline, undo),
            handles,
            deadline,
        )

    def metrics(
        self, captures: Iterable[object] = (), timeout: float | None = METRICS_TIMEOUT
    ) -> dict[str, float]:
        """A flat dict about the saves so far, with the totals of the captures that answer in time."""
        deadline = Deadline(self._clock, checks.seconds("timeout", timeout))
        checkpoint = self._run and self._run.checkpoint
        forward = checkpoint.forward if checkpoint else Forward()
        catch_up = self._run.catch_up.metrics() if self._run else dict.fromkeys(METRICS, 0)
        return self._saves.values | catch_up | totals(handles_of(captures), forward, deadline)

    def close(self) -> None:
        """Close the captures that `capture` opened, and let the last sweep end. It saves nothing."""
        run = self._run
        if run is None or os.getpid() != self._pid:  # A forked child leaves the run to its parent.
            self._closed = True
            return
        with nullcontext() if self._is_stuck else self._lock:
            self._closed = True
        for capture in run.local_captures:
            capture.close()
        deadline, forgetting, run.on_close = Deadline(self._clock, CLOSE_TIMEOUT), run.on_close.values(), {}
        spawn(lambda: [forget() for forget in forgetting]).wait(deadline)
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
) -> Table:
    """`serving` for a pool, which keeps a `note` with a report, and finds `sources` as it runs."""
    version, handles = checks.whole_number("policy_version", version), handles_of(captures)
    leeway = checks.whole_number("max_staleness", max_staleness)
    given = list(trained) if isinstance(trained, Iterable) and not isinstance(trained, str) else [None]
    ids, prefixes = (
        [one for one in given if isinstance(one, str)],
        [one for one in given if isinstance(one, Prefix)],
    )
    if max(len(ids), len(prefixes)) < len(given):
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
    entry = Entry(version, True, ids, digest_of(prefixes), known, note)
    deadline = Deadline(checkpointer._clock, DEFAULT_TIMEOUT)  # noqa: SLF001

    def report(run: Run, _: ExitStack) -> Table:
        steps = run.catch_up.steps
        if sources and sources.keys() - steps.identity.keys():
            run.catch_up.steps = replace(steps, identity={**sources, **steps.identity})
        call_ids = ids or [prefix.call_id for prefix in prefixes]
        return catching_up.report(run, entry, call_ids, leeway, handles, deadline)

    return checkpointer._operate(report, handles, deadline, checks_the_fence=True)  # noqa: SLF001


def run_of(checkpointer: Checkpointer) -> Run:
    """It is for `hooks`, whose functions are used between two operations."""
    return checkpointer._writing()  # noqa: SLF001


def add_to_history(checkpointer: Checkpointer, kind: str, **fields: object) -> None:
    """It is for the gateway, whose catch-up is not that of its store."""
    with checkpointer._lock:  # noqa: SLF001
        checkpointer._writing().history.add(kind, **fields)  # noqa: SLF001


def use_as_cache(checkpointer: Checkpointer) -> None:
    """It is for the gateway, which must serve whatever becomes of its store. See `Run.is_cache`."""
    checkpointer._writing().is_cache = True  # noqa: SLF001


def wait_for_sweep(checkpointer: Checkpointer) -> None:
    """Return once the background sweep has ended. It is for tests that look at the files after a save."""
    if run := checkpointer._run:  # noqa: SLF001
        run.sweeper.wait(Deadline(run.clock))
