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
from rl_checkpoint.checkpoint import copy_batches as staging
from rl_checkpoint.checkpoint.cut_all import Gathered, Gathering
from rl_checkpoint.checkpoint.handles import Member
from rl_checkpoint.checkpoint.incarnations import Roster
from rl_checkpoint.checkpoint.results import Saved
from rl_checkpoint.checkpoint.retention import Retention
from rl_checkpoint.errors import CheckpointError, SaveError
from rl_checkpoint.format.manifest import Manifest, StateFile
from rl_checkpoint.format.receipt import DEADLINE, Table, statuses, summary
from rl_checkpoint.read.prefixes import absences
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Sink, is_durable
from rl_checkpoint.store import state
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import WritableLog

log = logging.getLogger("rl_checkpoint")

_LEAST_PATIENCE = 1.0  # Seconds that a sink gets to answer after the cuts, however short the timeout.


class Writer:
    def __init__(self, store: Store, sink: Sink, keep: int, clock: Clock) -> None:
        self._store, self._sink, self._clock = store, sink, clock
        self.log = WritableLog(store, clock)
        self.run_id = store.claim_run_id()
        self.roster = Roster(self.run_id, self.log.epoch)
        own = sink is store.batches
        self._external = not own and is_durable(sink)
        self.copies = not own and not self._external
        self._retention = Retention(store, self.log, [sink] if own else [store.batches, sink], keep)
        self.captures: list[Capture] = []
        self.steps: dict[int, int] | None = None
        """What the next commit may keep. None until the store has been read."""
        self.state_files: dict[str, StateFile] = {}
        self.committed = Table()
        self._lost: list[str] = []
        self._lacked_at: dict[str, int] = {}

    def save(
        self,
        step: int,
        members: list[Member],
        entries: Mapping[str, Any],
        calls: list[str] | None,
        deadline: float,
    ) -> Saved:
        started = self._clock.now()
        timeout = max(0.0, deadline - started)
        patience = max(timeout, _LEAST_PATIENCE)
        gathering = Gathering(members, timeout, self._lost)
        try:
            frames = {
                name: state.freeze(name, value)
                for name, value in entries.items()
                if value is not state.UNCHANGED
            }
            gathered = gathering.finish(self.roster, calls, self._sink, patience, self._clock)
        finally:
            gathering.stop.set()
        table, set_back = self._copy_out(gathered, patience) if self.copies else (gathered.table, {})
        files = {
            name: state.write(self._store.state, self.log.epoch, frames.pop(name))
            if name in frames
            else self.state_files[name]
            for name in entries
        }
        manifest = self.commit(Manifest(0, "", step, 0.0, {}, files, self._external, table))
        self._retire_closed(manifest, gathered.traced.holders)
        self._sweep(manifest, max(deadline - self._clock.now(), _LEAST_PATIENCE))
        if table.reasons.any() or gathered.silences:
            causes = "".join(f"; {cause}" for cause in [table.error, *gathered.silences[:3]] if cause)
            log.warning("step %d is saved, but not whole: %s%s", step, summary(table), causes)
        counts = statuses(table)
        problems = absences(table) | gathered.traced.problems | set_back
        return Saved(
            step,
            counts["saved"] + counts["behind"],
            int(table.tokens.sum()),
            counts["behind"],
            problems,
            table.error,
            self._clock.now() - started,
        )

    def _copy_out(self, gathered: Gathered, patience: float) -> tuple[Table, dict[str, str]]:
        """The table to commit, and the calls in it that had to go back."""
        table = gathered.table
        lost = staging.copy_out(self._sink, self._store.batches, table, patience, self._clock)
        self._lost = list(lost)
        if not lost:
            return table, {}
        is_lost = np.array([key in lost for key in table.keys])
        owners = np.repeat(np.arange(len(table.depths)), table.depths)
        hit = {table.call_ids[row] for row in owners[is_lost[table.links]].tolist()}
        if not hit <= gathered.traced.table.rows.keys():
            raise SaveError(
                f"the sink has lost {len(lost)} batches ({lost[self._lost[0]]}). Nothing was committed, and "
                "the last checkpoint stands. The next save writes their calls again"
            )
        # Their capture is silent, so nobody can write them again. They stay as they were last committed.
        earlier = self.committed.only(hit)
        earlier.reasons[:] = DEADLINE
        gone = Table.absent(sorted(hit - earlier.rows.keys()), DEADLINE)
        why = "its capture is silent, and the sink has lost its newest tokens"
        return Table.join([table.only(table.rows.keys() - hit), earlier, gone]), dict.fromkeys(hit, why)

    def commit(self, manifest: Manifest) -> Manifest:
        assert self.steps is not None
        kept = self._retention.kept_beside(manifest.step, self.steps)
        manifest = self.log.commit(replace(manifest, kept=kept, time=time.time()))
        self.follows(manifest)
        self._retention.committed(manifest)
        return manifest

    def follows(self, manifest: Manifest) -> None:
        """Go on from this checkpoint, which is the newest."""
        self.steps, self.state_files, self.committed = manifest.steps, manifest.state, manifest.table

    def _sweep(self, manifest: Manifest, patience: float) -> None:
        try:
            self._retention.sweep(manifest, self.roster, patience)
        except CheckpointError as error:
            log.warning("step %d is saved, but old files stay until the next save: %s", manifest.step, error)

    def _retire_closed(self, manifest: Manifest, still_needed: list[str]) -> None:
        """A closed capture's calls can be recovered while the step that first lacked them is kept."""
        done = set()
        for capture in self.captures:
            source = capture._loop.source
            if capture._calls.closed and source not in still_needed:
                lacked_at = self._lacked_at.setdefault(source, manifest.step)
                if not capture.calls() or lacked_at not in manifest.steps:
                    done.add(source)
        self.retire(done)

    def retire(self, sources: set[str]) -> None:
        self.roster.retire(sources)
        self._lacked_at = {source: step for source, step in self._lacked_at.items() if source not in sources}
        for capture in self.captures:
            if capture._loop.source in sources and capture._streamer:
                capture._streamer.stop()
        self.captures = [capture for capture in self.captures if capture._loop.source not in sources]
