"""Finds the upstreams that hold requests and make no progress, whatever their `/health` says.

Progress is a token for any request. Some requests show none until they end, and a long prefill has none yet.
So once a server has been silent for a while, a change in its own counts of its work is progress too, and so
is the answer to a probe. That probe stays on a stalled server, and tells us when it generates again.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass

from rl_checkpoint import config
from rl_checkpoint.gateway.members import Activity
from rl_checkpoint.weights.watcher import Watcher

log = logging.getLogger("rl_checkpoint")

_EXAMINED_AFTER = 0.25
"""The share of the allowed silence after which we ask a server what it is doing."""


@dataclass
class _Silence:
    """One server's silence. `mark` is its restarts and its tokens when that began."""

    mark: tuple[int, int]
    seconds: float = 0.0
    """For how long it has held requests since, outside a pause."""
    examination: asyncio.Task[None] | None = None


class Watchdog:
    """Call `tick` every `interval`, and `close` at the end. A silence of `limit` seconds is a stall."""

    def __init__(self, watcher: Watcher, limit: float) -> None:
        self._watcher = watcher
        self._tracker = watcher.tracker
        self._limit = limit
        self.interval = min(config.STALL_CHECK_EVERY, limit / 10)
        self._silences: dict[str, _Silence] = {}
        self._ticked_at = time.monotonic()
        self._has_demand = False
        self.stalls = 0

    def close(self) -> None:
        for root in list(self._silences):
            self._end_silence(root)

    async def tick(self, activity: Activity, late: Collection[str]) -> None:
        """`late` are the servers that owe a report or an admin request's answer, which no pause excuses."""
        tracker, now = self._tracker, time.monotonic()
        # If we ourselves have stood still, the servers' tokens may lie unread.
        passed, self._ticked_at = min(now - self._ticked_at, 2 * self.interval), now
        busy = {*activity.requests, *self._watcher.being_compared}
        self._has_demand = bool(activity.waiting or busy)
        for root in self._silences.keys() - tracker.servers.keys():
            self._end_silence(root)
        has_stalled = has_recovered = False
        for root, server in tracker.servers.items():
            mark = server.restarts, activity.tokens.get(root, 0)
            silence = self._silences.setdefault(root, _Silence(mark))
            if mark != silence.mark or (silence.examination and silence.examination.done()):
                self._end_silence(root)
                if server.is_stalled:
                    log.warning("%s generates again", root)
                has_recovered |= server.is_stalled or server.says_paused
                server.is_stalled = server.says_paused = False
                self._silences[root] = _Silence(mark)
                continue
            is_excused = server.is_paused or tracker.is_updating or not server.is_up
            if root in late or (root in busy and not is_excused):
                silence.seconds += passed
            if (
                silence.seconds >= _EXAMINED_AFTER * self._limit or server.says_paused
            ) and not silence.examination:
                silence.examination = asyncio.create_task(self._examine(root))
            if silence.seconds >= self._limit and not server.is_stalled:
                log.warning(
                    "%s is stalled: it holds requests, and has been silent for %g s", root, self._limit
                )
                server.is_stalled = has_stalled = True
                self.stalls += 1
        if has_stalled or has_recovered:
            await self._watcher.publish()
        if has_stalled:
            await self._watcher.stop_comparing()

    def _end_silence(self, root: str) -> None:
        if examination := self._silences.pop(root).examination:
            examination.cancel()

    async def _examine(self, root: str) -> None:
        """Returns once the server has shown progress, or its pause has ended."""
        server, watcher = self._tracker.servers[root], self._watcher
        probe: asyncio.Task[bool | None] | None = None
        first_work = None
        is_owed_a_probe = True
        try:
            while True:
                was_paused = server.says_paused
                work, _ = await asyncio.gather(watcher.work_done(root), watcher.ask_if_paused(root))
                first_work = work if first_work is None else first_work
                if (work is not None and work != first_work) or (was_paused and not server.says_paused):
                    return
                # A probe would crash a server that sleeps. So it needs requests, but for one after the stall.
                is_due = self._has_demand or (server.is_stalled and is_owed_a_probe)
                if probe is None and is_due and not (server.is_paused or self._tracker.is_updating):
                    probe = asyncio.create_task(watcher.probe(root))
                is_owed_a_probe &= not (probe and server.is_stalled)
                if probe is None or probe.done():
                    await asyncio.sleep(self.interval)
                else:
                    await asyncio.wait([probe], timeout=self.interval)
                if probe and probe.done():
                    if probe.result():
                        return
                    if probe.result() is False:
                        probe = None
                        await asyncio.sleep(self.interval)
                    elif server.is_stalled:  # It refuses probes, so only a request can show that it is back.
                        return await asyncio.sleep(self._limit)
        finally:
            if probe:
                probe.cancel()
