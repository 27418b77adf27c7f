"""The gateway's one owner of the store. It starts the fleet, the kept calls and the reports, and joins them.

Invariant: only timers, news of the weights and the trainer's own reports cause a save. No reply does.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint import config
from rl_checkpoint.errors import SaveError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.catch_up import Steps
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.kept_calls import KeptCalls
from rl_checkpoint.gateway.members import Member, Members
from rl_checkpoint.gateway.packing import Packer
from rl_checkpoint.gateway.reports import Reports
from rl_checkpoint.gateway.settings import TRAFFIC_LOG, Settings
from rl_checkpoint.gateway.storage import State, Storage, in_thread
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire.streams import VLLM, Json

log = logging.getLogger(TRAFFIC_LOG)


class Control:
    """Use it from one event loop: add the `members`, `start` it, and `run` it."""

    def __init__(self, settings: Settings, storage: Storage) -> None:
        self._settings, self._storage = settings, storage
        self.members = Members()
        self.fleet = Fleet(settings, self.members, self._announce, self.save)
        self._tracker = self.fleet.tracker
        self._watcher = self.fleet.watcher
        self._steps = Steps(self._tracker, storage.record_catch_up, settings.catch_up_steps)
        self.calls = KeptCalls(settings, storage, self.members, self._tracker)
        self.reports = Reports(settings, storage, self.fleet, self.calls, self._steps)
        self.packer = Packer(self.calls, self.members, storage)

    async def start(self) -> None:
        """Restores the calls onto the members, and begins to watch the upstreams and to save."""
        settings, calls = self._settings, self.calls
        restored = await in_thread(self._storage.restore, self.members.captures)
        self._state = restored.state
        if self._state.weights:
            self._tracker.load(self._state.weights)
        replays = settings.replay or (bool(settings.command) and not self._tracker.versions.was_updated)
        self._tracker.is_pinned = replays
        if self._state.steps:
            self._steps.load(self._state.steps)
        self.reports.use_suffix(settings.adapter_suffix)
        await calls.start(restored)
        calls.index.needs_same_weights = replays
        calls.index.doubts_restart = replays and not settings.command
        calls.index.spare(self._steps.used())
        await self.fleet.start()
        await calls.take_stock(replay=replays)
        if restored.has_lost_a_pack:
            calls.index.remove(calls.table.rows(), "unreadable")
        await self._expire()
        await self._storage.start_saving(self._contents)
        log.info("%s", status.of_stored_calls(calls.table, replays=replays))

    async def run(self) -> None:
        """Watches the upstreams, and packs and expires calls, until another writer takes the store."""
        tasks = list(map(asyncio.create_task, (self.fleet.run(), self.packer.run(), self._keep_store())))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _keep_store(self) -> None:
        due = time.monotonic() + config.GATEWAY_SAVE_EVERY
        while True:
            await asyncio.sleep(config.UPSTREAM_POLL_DOWN)
            self._storage.saver.check()
            if time.monotonic() > due:
                due = time.monotonic() + config.GATEWAY_SAVE_EVERY
                await self._expire()
                if not self._storage.error:  # Until then, the store may still have calls that have expired.
                    await self.calls.forget_deliveries()

    async def _expire(self) -> None:
        updates = self._settings.keep_versions
        await self.calls.expire(updates, self._steps.needed(updates))

    async def warm_up(self) -> None:
        """Call it before a harness starts. SGLang is left alone: it may sleep, and would then crash."""
        view = self._tracker.view()
        if view.known() and not view.locked() and self._watcher.kinds == {VLLM}:
            await self.members.ask_all(lambda replica: replica.warm_up())

    async def save(self) -> None:
        await self._storage.save()

    async def last_save(self) -> None:
        if not await self._storage.save(2 * config.DEFAULT_TIMEOUT, is_last=True):
            raise SaveError(f"the last save failed: {self._storage.error}")

    async def close(self) -> None:
        await self.fleet.close()

    def _contents(self) -> tuple[State, NDArray[np.uint64], list[object]]:
        return self._state, self.calls.index.lent_seeds.to_stored(), self.members.captures

    async def _announce(self, _: View) -> None:
        """The news may settle a lost step, so the replicas get a newer view than the one that has come."""
        if dropped := self._steps.judge():
            self.calls.forget(dropped)
        state = self._state._replace(weights=self._tracker.to_stored(), steps=self._steps.to_stored())
        if state != self._state:
            self._state = state
            self._storage.saver.request()
        self.fleet.updates.review()
        view = self._tracker.view()
        await self.members.ask_all(lambda replica: replica.show(view, state.salt))
        await self.calls.release()

    async def replace(self, name: str, opening: Awaitable[tuple[str, Member]]) -> None:
        """Hands what is durable of a dead replica's calls to the others, and then takes in its successor."""
        self._storage.begin_recovery(name)
        del self.members[name]
        self.fleet.quarantine.forget(name)
        is_done = bool(self.members) and await self.calls.recover(name, is_last_try=False)
        if is_done:
            self._storage.end_recovery(name)
        self.members |= [await opening]
        await self._watcher.publish()
        if not is_done:
            await self.calls.recover(name, is_last_try=True)
            self._storage.end_recovery(name)

    async def status(self) -> Json:
        tracker, index = self._tracker, self.calls.index
        reports = await self.members.ask_all(lambda replica: replica.report())
        counts: dict[str, Any] = {}
        for (name, kind), count in sorted(sum(reports, index.counts + Counter(self.fleet.counts)).items()):
            counts.setdefault(name, {})[kind] = count
        return {
            "version": tracker.versions.version,
            "updating": tracker.is_updating,
            "saved_step": tracker.versions.saved and tracker.versions.saved.step,
            "step": self._steps.step,
            **self._steps.status(),
            **await self.fleet.status(),
            "replicas": len(reports),
            "replayable": int(np.count_nonzero(index.table["is_replayable"])),
            "kept": {"calls": len(index), "bytes": index.nbytes, "bytes_in_memory": index.bytes_in_memory},
            "counts": counts,
            "store": {"error": self._storage.error} | await self._storage.metrics(self.members.captures),
        }
