"""The gateway's control: the one owner of its store, which builds and connects all that the replicas share.

- `fleet` has the upstream servers, their states, and the versions of their weights.
- `calls` decides which stored call a request gets, and knows where its tokens lie.
- `reports` carries out what the trainer says it has served, saved or restored.
- `packer` moves idle calls from memory into the store.

A *replica* serves clients. It calls these parts directly, or on Ray by their names through a proxy.

Invariant: only timers, news of the weights and the trainer's own reports cause a save. If a reply did, short
answers would survive a kill more often than long ones.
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
from rl_checkpoint.gateway.catch_up import TrainerSteps
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.kept_calls import KeptCalls
from rl_checkpoint.gateway.packing import Packer
from rl_checkpoint.gateway.replica_set import ReplicaHandle, ReplicaSet
from rl_checkpoint.gateway.reports import ReportHandler
from rl_checkpoint.gateway.settings import TRAFFIC_LOG, GatewaySettings
from rl_checkpoint.gateway.storage import GatewayState, Storage
from rl_checkpoint.runtime.threads import in_thread
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire.streams import VLLM, Json

log = logging.getLogger(TRAFFIC_LOG)


class Control:
    """The shared half of a gateway. On one event loop, add `replicas`, then call `start`, `run`, `close`."""

    def __init__(self, settings: GatewaySettings, storage: Storage) -> None:
        self._settings = settings
        self._storage = storage
        self.replicas = ReplicaSet()
        self.fleet = Fleet(settings, self.replicas, self._on_new_view, self.save)
        self._tracker = self.fleet.tracker
        self._watcher = self.fleet.watcher
        self._steps = TrainerSteps(self._tracker, storage.record_catch_up, settings.catch_up_steps)
        self.calls = KeptCalls(settings, storage, self.replicas, self._tracker)
        self.reports = ReportHandler(settings, storage, self.fleet, self.calls, self._steps)
        self.packer = Packer(self.calls, self.replicas, storage)

    async def start(self) -> None:
        """Restores the store's calls onto the replicas, and begins to watch the upstreams and to save."""
        settings = self._settings
        calls = self.calls
        restored = await in_thread(self._storage.restore, self.replicas.captures)
        self._state = restored.state
        if self._state.weights:
            self._tracker.load(self._state.weights)
        # A harness that the gateway runs restarts with it, so replay can open. But once the weights have been
        # updated, only the harness can say which weights it starts from.
        replays = settings.replay or (bool(settings.command) and not self._tracker.versions.was_updated)
        self._tracker.is_pinned = replays
        if self._state.steps:
            self._steps.load(self._state.steps)
        self.reports.set_adapter_suffix(settings.adapter_suffix)

        await calls.start(restored)
        calls.index.needs_same_weights = replays
        calls.index.is_restart_unproven = replays and not settings.command
        calls.index.protect_trained(self._steps.all_trained())
        await self.fleet.start()
        await calls.reconcile(replay=replays)
        if restored.has_lost_a_pack:
            calls.index.remove(calls.table.rows(), "unreadable")
        await self._expire()
        await self._storage.start_saving(self._contents_to_save)
        log.info("%s", status.of_stored_calls(calls.table, replays=replays))

    async def run(self) -> None:
        """Looks for stalls, and packs and expires calls. Raises `FencedError` if it loses the store."""
        tasks = [
            asyncio.create_task(self.fleet.run()),
            asyncio.create_task(self.packer.run()),
            asyncio.create_task(self._maintain_store()),
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _maintain_store(self) -> None:
        """Lets calls expire once for each timed save, and raises any error that has ended the saving."""
        due = time.monotonic() + config.GATEWAY_SAVE_EVERY
        while True:
            await asyncio.sleep(config.UPSTREAM_POLL_DOWN)
            self._storage.saver.check()
            if time.monotonic() > due:
                due = time.monotonic() + config.GATEWAY_SAVE_EVERY
                await self._expire()
                # While saves fail, the store still has calls that have expired, and needs their deliveries.
                if not self._storage.error:
                    await self.calls.forget_deliveries()

    async def _expire(self) -> None:
        keep = self._settings.keep_versions
        await self.calls.expire(keep, exempt=self._steps.needed_versions(keep))

    async def warm_up(self) -> None:
        """Probes vLLM upstreams before a harness starts. SGLang may be asleep, and a probe would crash it."""
        view = self._tracker.view()
        if view.known() and not view.locked() and self._watcher.kinds == {VLLM}:
            await self.replicas.ask_all(lambda replica: replica.warm_up())

    async def save(self) -> None:
        """Saves now, and waits a few seconds for that. A failure is only logged."""
        await self._storage.save()

    async def last_save(self) -> None:
        """Saves once more, and ends the background saves. Raises `SaveError` if that save fails."""
        if not await self._storage.save(2 * config.DEFAULT_TIMEOUT, is_last=True):
            raise SaveError(f"the last save failed: {self._storage.error}")

    async def close(self) -> None:
        """Stops watching the upstreams. It saves nothing."""
        await self.fleet.close()

    def _contents_to_save(self) -> tuple[GatewayState, NDArray[np.uint64], list[object]]:
        return self._state, self.calls.index.lent_seeds.to_stored(), self.replicas.captures

    async def _on_new_view(self, _: View) -> None:
        """Acts on news of the upstreams or the trainer: it judges the catch-up, saves, and tells replicas."""
        if dropped := self._steps.judge():
            self.calls.drop_versions(dropped)
        state = self._state._replace(weights=self._tracker.to_stored(), steps=self._steps.to_stored())
        if state != self._state:
            self._state = state
            self._storage.saver.request()
        self.fleet.updates.review()
        view = self._tracker.view()  # Judging may have changed the versions, so the given view is outdated.
        await self.replicas.ask_all(lambda replica: replica.show(view, state.salt))
        await self.calls.release()

    async def replace(self, name: str, successor: Awaitable[tuple[str, ReplicaHandle]]) -> None:
        """Recovers the calls of the dead replica `name`, and adds the one that `successor` starts.

        The survivors get the calls at once, since requests wait for them. If there is no survivor, or that
        fails, the recovery is tried once more when the successor is there.
        """
        self._storage.begin_recovery(name)
        del self.replicas[name]
        self.fleet.quarantine.forget(name)
        is_recovered = bool(self.replicas) and await self.calls.recover(name, is_last_try=False)
        if is_recovered:
            self._storage.end_recovery(name)
        new_name, handle = await successor
        self.replicas[new_name] = handle
        await self._watcher.publish()
        if not is_recovered:
            await self.calls.recover(name, is_last_try=True)
            self._storage.end_recovery(name)

    async def status(self) -> Json:
        """The reply to `GET /rl-checkpoint/status`."""
        tracker = self._tracker
        index = self.calls.index
        counts_of_replicas = await self.replicas.ask_all(lambda replica: replica.report())
        totals = sum(counts_of_replicas, index.counts + Counter(self.fleet.counts))
        counts: dict[str, Any] = {}
        for (name, kind), count in sorted(totals.items()):
            counts.setdefault(name, {})[kind] = count
        return {
            "version": tracker.versions.version,
            "updating": tracker.is_updating,
            "saved_step": tracker.versions.saved and tracker.versions.saved.step,
            "step": self._steps.step,
            **self._steps.status(),
            **await self.fleet.status(),
            "replicas": len(counts_of_replicas),
            "replayable": int(np.count_nonzero(index.table["is_replayable"])),
            "kept": {"calls": len(index), "bytes": index.nbytes, "bytes_in_memory": index.bytes_in_memory},
            "counts": counts,
            "store": {"error": self._storage.error} | await self._storage.metrics(self.replicas.captures),
        }
