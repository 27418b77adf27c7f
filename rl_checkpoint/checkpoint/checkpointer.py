"""`Checkpointer`: a run's checkpoints, from the trainer's side."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.checkpoint import copy_batches as staging
from rl_checkpoint.checkpoint.cut_all import follow
from rl_checkpoint.checkpoint.handles import members_of
from rl_checkpoint.checkpoint.handover import Handover
from rl_checkpoint.checkpoint.metrics import SaveCounts, totals
from rl_checkpoint.checkpoint.results import Checkpoint, Recovered, Saved
from rl_checkpoint.checkpoint.spec import CaptureSpec
from rl_checkpoint.checkpoint.writer import Writer
from rl_checkpoint.config import DEFAULT_TIMEOUT, SaveConfig, config_or_default
from rl_checkpoint.errors import DamagedError, InvalidValueError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import DEADLINE, Table
from rl_checkpoint.read.prefixes import Freshness, read_all
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks import Location
from rl_checkpoint.sinks.base import Sink, checked_sink, list_keys, place_of
from rl_checkpoint.site.profile import ProfileChoice, load_profile
from rl_checkpoint.store import state as state_files
from rl_checkpoint.store.history import History
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import Log
from rl_checkpoint.store.reader import MAX_OVERTAKINGS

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
    """

    def __init__(
        self,
        store: Location,
        *,
        keep: int = 3,
        sink: Sink | None = None,
        config: SaveConfig | None = None,
        profile: ProfileChoice = None,
        read_only: bool = False,
        clock: Clock | None = None,
    ) -> None:
        keep = checks.whole_number("keep", keep, minimum=1)
        self._config = config_or_default(config) if read_only else _config_of(config, profile)
        self._outside = None if sink is None else checked_sink(sink)
        self._clock = clock or Clock()
        self._store = Store(store, writable=not read_only)
        if self._outside is not None and place_of(self._outside) == place_of(self._store.batches):
            self._outside = None
        self._sink = self._store.batches if self._outside is None else self._outside
        self._writer = None if read_only else Writer(self._store, self._sink, keep, self._clock)
        self._log = self._writer.log if self._writer else Log(self._store, self._clock)
        self._history = History(self._store, self._log, self._sink, self._clock)
        self._lock = threading.Lock()
        self._names: set[str] = set()
        self._saves = SaveCounts()
        self._closed = False

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidValueError("the Checkpointer is closed")

    def _writing(self) -> Writer:
        self._check_open()
        if self._writer is None:
            raise InvalidValueError(f"{self._store.location} was opened read-only")
        return self._writer

    @contextmanager
    def _writer_alone(self) -> Iterator[Writer]:
        with self._lock, self._writing().log.unfenced():
            yield self._writing()

    def capture_spec(self, name: str) -> CaptureSpec:
        """What another process needs to open a capture of this run."""
        writer, name = self._writing(), checks.name("a capture's name", name)
        self._names.add(name)
        return CaptureSpec(name, self._config, self._sink, writer.run_id, writer.log.epoch, self._clock)

    def capture(self, name: str) -> Capture:
        """A new capture in this process. It is closed with the `Checkpointer`."""
        capture = self.capture_spec(name).open()
        with self._lock:
            self._writing().captures.append(capture)
            self._writing().roster.enrol(capture._loop.source)
        return capture

    def steps(self) -> list[int]:
        """The steps that are kept, in the order they were saved."""
        with self._lock:
            self._check_open()
            return list(self._history.steps())

    def save(
        self,
        step: int,
        captures: Iterable[object] = (),
        *,
        state: Mapping[str, Any] | None = None,
        calls: Iterable[str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Saved:
        """Cut every capture within `timeout` seconds, then commit their calls and `state` as one.

        `calls` names all that the trainer has drawn and not yet trained into the saved weights.
        Without it, begin and release nothing meanwhile; a silent capture, or a call with nothing
        durable, then raises `SaveError`. If this raises, an earlier checkpoint is never harmed.
        """
        deadline = self._clock.now() + checks.seconds("timeout", timeout)
        step, members = checks.whole_number("step", step), members_of(captures)
        inventory = None if calls is None else checks.inventory(calls)
        with self._saves.attempt(), self._writer_alone() as writer:
            entries = state_files.checked(state, writer.state_files)
            if writer.steps is None:
                newest = self._find(None)
                writer.steps = newest.steps if newest else {}
            return self._saves.count(writer.save(step, members, entries, inventory, deadline))

    def metrics(self, captures: Iterable[object] = (), timeout: float | None = 5.0) -> dict[str, float]:
        """A flat dict about the saves so far, with the totals of the captures that answer in time."""
        return self._saves.values | totals(members_of(captures), checks.seconds("timeout", timeout))

    def restore(
        self,
        captures: Iterable[object] = (),
        step: int | None = None,
        *,
        policy_version: int | None = None,
        max_staleness: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Checkpoint | None:
        """Resume every call of the newest checkpoint, or of `step`, on one of the captures.

        None means that nothing was ever saved. An older step is committed as the newest. A capture
        in another process may be silent for `timeout` seconds.
        """
        freshness, members = Freshness.checked(policy_version, max_staleness), members_of(captures)
        step = None if step is None else checks.whole_number("step", step)
        patience = checks.seconds("timeout", timeout)
        if self._writer is None and not members:
            self._check_open()
            return self._look(step, freshness)
        with self._writer_alone() as writer, Handover(writer.roster, members, patience) as handover:
            return self._restore(writer, handover, step, freshness)

    def _restore(
        self, writer: Writer, handover: Handover, step: int | None, freshness: Freshness
    ) -> Checkpoint | None:
        manifest = self._find(step)
        if manifest is None:
            return None
        table, source = manifest.table, self._source_of(manifest)
        handover.check_can_take(
            [call_id for call_id, depth in zip(table.call_ids, table.depths, strict=True) if depth]
        )
        state = self._state_of(manifest)
        if source is not self._sink:
            staging.copy_in(source, self._sink, table, self._clock)
        others = writer.roster.leads(list_keys(self._sink), lambda key: key.source not in handover.sources)
        given = handover.give(
            table, freshness, partial(read_all, source, freshness=freshness, clock=self._clock)
        )
        writer.log.check_fence()  # A newer writer's sweep must not pass for damage.
        if step is None:
            writer.follows(manifest)
        else:
            writer.steps = self._history.steps()
            writer.commit(manifest)
        writer.roster.supersede(others)
        return Checkpoint(given.prefixes, given.problems, given.assignment, manifest.step, state)

    def _look(self, step: int | None, freshness: Freshness) -> Checkpoint | None:
        """Read without a fence. A running job may sweep the checkpoint meanwhile, which is no damage."""
        for _ in range(MAX_OVERTAKINGS):
            numbers = self._log.numbers()
            try:
                manifest = self._find(step)
            except DamagedError:
                if self._log.numbers() == numbers:
                    raise
                continue
            if manifest is None:
                return None
            try:
                found = read_all(self._source_of(manifest), manifest.table, freshness, self._clock)
                state = self._state_of(manifest)
            except DamagedError:
                if manifest.number in self._history.steps().values():
                    raise
                continue
            if not found.problems or manifest.number in self._history.steps().values():
                return Checkpoint(found.prefixes, found.problems, {}, manifest.step, state)
        raise StorageError(
            f"a running job keeps replacing the checkpoint in {self._store.location}: read an older step"
        )

    def _find(self, step: int | None) -> Manifest | None:
        try:
            return self._history.find(step)
        except DamagedError as error:
            raise self._history.explained(error) from None

    def _state_of(self, manifest: Manifest) -> dict[str, Any]:
        try:
            return state_files.load(self._store.state, manifest.state, self._clock)
        except DamagedError as error:
            raise self._history.explained(error) from None

    def _source_of(self, manifest: Manifest) -> Sink:
        if not manifest.external:
            return self._store.batches
        if self._outside is None:
            raise InvalidValueError(
                f"the tokens of step {manifest.step} lie in a sink outside the store: pass it as sink="
            )
        return self._outside

    def recover(
        self,
        name: str,
        survivors: Iterable[object],
        *,
        calls: Iterable[str],
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Recovered:
        """Hand the last durable prefixes of a dead capture's `calls` to the survivors, and retire it.

        Ids in `problems` and not in `prefixes` have nothing durable: draw them again. If this raises,
        nothing has moved, and it can be called again.
        """
        name, members = checks.name("a capture's name", name), members_of(survivors)
        call_ids, patience = checks.inventory(calls), checks.seconds("timeout", timeout)
        with self._writer_alone() as writer:
            if name not in self._names:
                raise InvalidValueError(f"this Checkpointer has opened no capture named {name!r}")
            with Handover(writer.roster, members, patience) as handover:
                return self._recover(writer, handover, name, call_ids, patience)

    def _recover(
        self, writer: Writer, handover: Handover, name: str, call_ids: list[str], patience: float
    ) -> Recovered:
        handover.check_can_take(call_ids)
        tag, sink, clock = keys.tag_of(name), self._sink, self._clock
        leads = writer.roster.leads(
            list_keys(sink), lambda key: key.tag == tag and key.source not in handover.sources
        )
        if writer.copies:
            staging.copy_in(self._store.batches, sink, writer.committed.only(set(call_ids)), clock)
        found = follow(list(handover.statuses), sink, list(leads.values()), call_ids, patience, clock)
        nowhere = Table.absent([call_id for call_id in call_ids if call_id not in found.table.rows], DEADLINE)
        read = partial(read_all, sink, freshness=Freshness(), clock=clock)
        given = handover.give(Table.join([found.table, nowhere]), Freshness(), read)
        writer.retire(writer.roster.recovered(tag, call_ids, leads, found.holders))
        unsaved = dict.fromkeys(nowhere.call_ids, f"capture {name!r} had made nothing of it durable")
        return replace(given, problems={**given.problems, **unsaved, **found.problems})

    def close(self) -> None:
        """Close the captures that `capture` opened. It saves nothing."""
        with self._lock:
            self._closed = True
            for capture in self._writer.captures if self._writer else ():
                capture.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
