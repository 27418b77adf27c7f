"""The writing side of a `Checkpointer`: one epoch of a run.

Invariant: all that a manifest names is durable before the manifest is created, and nothing is deleted
until after.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.checkpoint import staging, state
from rl_checkpoint.checkpoint.gather import Gathered, Gathering
from rl_checkpoint.checkpoint.log import WritableLog
from rl_checkpoint.checkpoint.manifest import Manifest, StateFile
from rl_checkpoint.checkpoint.members import Member
from rl_checkpoint.checkpoint.results import Saved
from rl_checkpoint.checkpoint.retention import Retention
from rl_checkpoint.checkpoint.roster import Roster
from rl_checkpoint.checkpoint.store import Store
from rl_checkpoint.clock import Clock
from rl_checkpoint.errors import CheckpointError, SaveError
from rl_checkpoint.receipt import summary
from rl_checkpoint.restore import absences
from rl_checkpoint.sinks.base import Sink, is_durable

log = logging.getLogger("rl_checkpoint")


class Writer:
    def __init__(self, store: Store, sink: Sink, keep: int, clock: Clock) -> None:
        self._store, self._sink, self._clock = store, sink, clock
        self.log = WritableLog(store, clock)
        self.run_id = store.claim_run_id()
        self.roster = Roster(self.run_id, self.log.epoch)
        own = sink is store.batches
        self._external = not own and is_durable(sink)
        self._copies = not own and not self._external
        self._retention = Retention(store, self.log, [sink] if own else [store.batches, sink], keep)
        self.captures: list[Capture] = []
        self.steps: dict[int, int] | None = None
        """What the next commit may keep. None until the store has been read."""
        self.state_files: dict[str, StateFile] = {}
        self._lost: list[str] = []

    def save(
        self,
        step: int,
        members: list[Member],
        entries: Mapping[str, Any],
        calls: list[str] | None,
        deadline: float,
    ) -> Saved:
        started = self._clock.now()
        self.log.check_fence()
        gathering = Gathering(members, max(0.0, deadline - self._clock.now()), self._lost)
        try:
            frames = {
                name: state.freeze(name, value)
                for name, value in entries.items()
                if value is not state.UNCHANGED
            }
            gathered = gathering.finish(self.roster, calls, self._sink, self._clock)
        finally:
            gathering.stop.set()
        table = gathered.table
        if self._copies:
            self._copy_out(gathered)
        files = {
            name: state.write(self._store.state, self.log.epoch, frames.pop(name))
            if name in frames
            else self.state_files[name]
            for name in entries
        }
        manifest = self.commit(Manifest(0, "", step, 0.0, {}, files, self._external, table))
        self._retire_closed(gathered.consulted)
        self.sweep(manifest)
        if table.reasons.any() or gathered.silences:
            causes = "".join(f"; {cause}" for cause in [table.error, *gathered.silences[:3]] if cause)
            log.warning("step %d is saved, but not whole: %s%s", step, summary(table), causes)
        durable = table.depths > 0
        behind = int(np.count_nonzero(table.reasons[durable]))
        problems = absences(table) | gathered.problems
        return Saved(
            step,
            int(durable.sum()),
            int(table.tokens.sum()),
            behind,
            problems,
            table.error,
            self._clock.now() - started,
        )

    def _copy_out(self, gathered: Gathered) -> None:
        lost = staging.copy_out(self._sink, self._store.batches, gathered.table, self._clock)
        self._lost = list(lost)
        if lost:
            raise SaveError(
                f"the sink has lost {len(lost)} batches ({lost[self._lost[0]]}). Nothing was committed, and "
                "the last checkpoint stands. The next save writes their calls again"
            )

    def commit(self, manifest: Manifest) -> Manifest:
        assert self.steps is not None
        kept = self._retention.kept_beside(manifest.step, self.steps)
        manifest = self.log.commit(replace(manifest, kept=kept, time=time.time()))
        self.steps, self.state_files = manifest.steps, manifest.state
        self._retention.committed(manifest)
        return manifest

    def sweep(self, manifest: Manifest) -> None:
        try:
            self._retention.sweep(manifest, self.roster)
        except CheckpointError as error:
            log.warning("step %d is saved, but old files stay until the next save: %s", manifest.step, error)

    def _retire_closed(self, still_needed: set[str]) -> None:
        done = {capture._loop.source for capture in self.captures if capture._calls.closed} - still_needed
        self.retire(done)

    def retire(self, sources: set[str]) -> None:
        self.roster.retire(sources)
        for capture in self.captures:
            if capture._loop.source in sources and capture._streamer:
                capture._streamer.stop()
        self.captures = [capture for capture in self.captures if capture._loop.source not in sources]
